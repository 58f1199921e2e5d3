"""Four causal PyTorch networks, for whole sequences and for chunks with explicit state."""

import io
import warnings
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

FORMS = {
    "conv": lambda frames: frames.T[None],
    "conv2d": lambda frames: frames.T[None, :, None],
    "gemm": lambda frames: frames,
}
"""Formulations of a streaming Conv1d, each with a function that converts frames to its layout.

The fastest in ONNX Runtime depends on the layers.
"""


class StreamingState:
    """Supplies each layer's previous state, or zeros, and collects its next state."""

    def __init__(self, form: str, states: tuple[Tensor, ...]) -> None:
        self.form = form
        self.previous_states = iter(states)
        self.next_states = []
        self.time_axis = 0 if form == "gemm" else -1

    def prepend_context(self, x: Tensor, context: int, axis: int) -> Tensor:
        if not context:
            return x
        shape = list(x.shape)
        shape[axis] = context
        previous_state = next(self.previous_states, None)
        x = torch.cat([torch.zeros(shape) if previous_state is None else previous_state, x], axis)
        self.next_states.append(x.narrow(axis, int(x.shape[axis]) - context, context))
        return x

    def run_conv(self, layer: nn.Conv1d, x: Tensor) -> Tensor:
        """Runs `layer` on `x`.

        Depending on `form`, `x` is [1, channel, time], [1, channel, 1, time] or [time, channel].
        """
        (size,), (step,), (dilation,) = layer.kernel_size, layer.stride, layer.dilation
        weight, bias = layer.weight.detach(), layer.bias.detach()
        frame_count = int(x.shape[self.time_axis])
        x = self.prepend_context(x, (size - 1) * dilation, self.time_axis)
        if self.form == "conv":
            return functional.conv1d(x, weight, bias, step, 0, dilation, layer.groups)
        if self.form == "conv2d":
            kernel = weight[:, :, None]
            return functional.conv2d(x, kernel, bias, (1, step), 0, (1, dilation), layer.groups)
        if layer.groups > 1:
            return functional.conv1d(x.T[None], weight, bias, step, 0, dilation, layer.groups)[0].T
        taps = torch.arange(0, frame_count, step)[:, None] + torch.arange(size) * dilation
        patches = x if size == step == 1 else x[taps].flatten(1)
        return functional.linear(patches, weight.transpose(1, 2).flatten(1), bias)

    def run_batch_norm(self, layer: nn.BatchNorm1d, x: Tensor) -> Tensor:
        statistics = layer.running_mean, layer.running_var
        return functional.batch_norm(x, *statistics, layer.weight, layer.bias)

    def run_recurrent(self, layer: nn.LSTM | nn.GRU, x: Tensor) -> Tensor:
        """Runs the single recurrent `layer` on `x`, of shape [time, 1, feature]."""
        count = 2 if isinstance(layer, nn.LSTM) else 1
        zeros = torch.zeros(1, 1, layer.hidden_size)
        previous_state = [next(self.previous_states, zeros) for _ in range(count)]
        y, next_state = layer(x, tuple(previous_state) if count == 2 else previous_state[0])
        self.next_states += next_state if count == 2 else [next_state]
        return y


class Tcn(nn.Module):
    """The TCN of Bai, Kolter and Koltun, with weight norm and right-cropped padding."""

    time_axis, forms = 2, FORMS

    def __init__(self, features: int, width: int, outputs: int, blocks: int = 6) -> None:
        super().__init__()
        self.first, self.last = nn.Conv1d(features, width, 1), nn.Conv1d(width, outputs, 1)
        dilations = [2**block for block in range(blocks) for _ in range(2)]
        convs = (nn.Conv1d(width, width, 3, padding=2 * d, dilation=d) for d in dilations)
        self.convs = nn.ModuleList(map(nn.utils.parametrizations.weight_norm, convs))

    def _run_layers(self, x: Tensor, conv) -> Tensor:
        x = conv(self.first, x)
        for first_conv, second_conv in zip(self.convs[::2], self.convs[1::2]):
            x = (x + conv(second_conv, conv(first_conv, x).relu()).relu()).relu()
        return conv(self.last, x)

    def forward(self, x: Tensor) -> Tensor:
        return self._run_layers(x, lambda layer, x: layer(x)[:, :, : -layer.padding[0] or None])

    def forward_chunk(self, x: Tensor, state: StreamingState) -> Tensor:
        return self._run_layers(x, state.run_conv)


class Separable(nn.Module):
    """Depthwise and pointwise convolutions with batch norm. Two have a stride of 2."""

    time_axis, forms = 2, FORMS

    def __init__(self, features: int, width: int, outputs: int, blocks: int = 6) -> None:
        super().__init__()
        convs = [nn.Conv1d(features, width, 5, 2)]
        for block in range(blocks):
            convs.append(nn.Conv1d(width, width, 9, 1 + (block == blocks // 2), groups=width))
            convs.append(nn.Conv1d(width, width, 1))
        self.convs, self.last = nn.ModuleList(convs), nn.Conv1d(width, outputs, 1)
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in convs)

    def forward(self, x: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms):
            context = conv.kernel_size[0] - 1
            x = norm(conv(functional.pad(x, (context, 0)) if context else x)).relu()
        return self.last(x)

    def forward_chunk(self, x: Tensor, state: StreamingState) -> Tensor:
        for conv, norm in zip(self.convs, self.norms):
            x = state.run_conv(nn.utils.fuse_conv_bn_eval(conv, norm), x).relu()
        return state.run_conv(self.last, x)


class CnnGru(nn.Module):
    """Two 3 x 3 convolutions over time and frequency, each of which halves the frequencies."""

    time_axis = 1
    forms: ClassVar = {"gru": lambda frames: frames[None, None]}

    def __init__(self, features: int, width: int, outputs: int) -> None:
        super().__init__()
        filters = max(2, width // 4)
        self.convs = nn.ModuleList(nn.Conv2d(n, filters, 3, (1, 2), (0, 1)) for n in (1, filters))
        self.norms = nn.ModuleList(nn.BatchNorm2d(filters) for _ in self.convs)
        self.gru, self.last = nn.GRU(filters * -(-features // 4), width), nn.Linear(width, outputs)

    def _run_layers(self, x: Tensor, extend, run_recurrence) -> Tensor:
        for conv, norm in zip(self.convs, self.norms):
            x = norm(conv(extend(x))).relu()
        return self.last(run_recurrence(x.permute(2, 0, 1, 3).flatten(2))).log_softmax(-1)

    def forward(self, x: Tensor) -> Tensor:
        y = self._run_layers(
            x[:, None], lambda x: functional.pad(x, (0, 0, 2, 0)), lambda x: self.gru(x)[0]
        )
        return y.transpose(0, 1)

    def forward_chunk(self, x: Tensor, state: StreamingState) -> Tensor:
        def run_recurrence(x: Tensor) -> Tensor:
            return state.run_recurrent(self.gru, x).flatten(1)

        return self._run_layers(x, lambda x: state.prepend_context(x, 2, 2), run_recurrence)


class Lstm(nn.Module):
    time_axis = 1
    forms: ClassVar = {"lstm": lambda frames: frames[:, None]}

    def __init__(self, features: int, width: int, outputs: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(features, width, 2, batch_first=True)
        self.last = nn.Linear(width, outputs)
        self.layers = [nn.LSTM(size, width) for size in (features, width)]
        for layer, weights in zip(self.layers, self.lstm.all_weights):
            for parameter, shared in zip(layer.requires_grad_(False).parameters(), weights):
                parameter.data = shared.data

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.lstm(x)[0])

    def forward_chunk(self, x: Tensor, state: StreamingState) -> Tensor:
        for layer in self.layers:
            x = state.run_recurrent(layer, x)
        return self.last(x.flatten(1))


MODELS = {"tcn": Tcn, "separable": Separable, "cnn-gru": CnnGru, "lstm": Lstm}


def prepare_for_inference(model: nn.Module) -> nn.Module:
    """Returns `model` in inference mode, with random batch norm statistics."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.1, 0.4)
    return model.eval().requires_grad_(False)


def _export_model(model: nn.Module, example: tuple[Tensor, ...], **options: object) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, example, file, dynamo=False, **options)
    return file.getvalue()


def export_sequence_model(model: nn.Module, features: int) -> bytes:
    example = torch.zeros(1, 40, features).movedim(1, model.time_axis)
    axes = {"input": {0: "batch", model.time_axis: "time"}}
    return _export_model(model, (example,), input_names=["input"], dynamic_axes=axes)


class _ChunkModule(nn.Module):
    def __init__(self, model: nn.Module, form: str) -> None:
        super().__init__()
        self.run, self.form = model.forward_chunk, form

    def forward(self, frames: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        state = StreamingState(self.form, states)
        return self.run(frames, state), *state.next_states


def export_chunk_model(
    model: nn.Module, form: str, x: Tensor
) -> tuple[bytes, list[tuple[str, str]]]:
    """Returns a fixed-shape ONNX model for chunk `x`, and its (input, output) state names."""
    step = _ChunkModule(model, form).eval()
    _, *states = step(x)
    state_inputs, state_outputs = (
        [f"{prefix}{index}" for index in range(len(states))] for prefix in ("old", "new")
    )
    names = {"input_names": ["input", *state_inputs], "output_names": ["output", *state_outputs]}
    return _export_model(step, (x, *map(torch.zeros_like, states)), **names), list(
        zip(state_inputs, state_outputs)
    )
