"""Exports the small models in this directory. Needs torch and onnxscript.

Usage: python -m tests.importers.onnx.data.make
"""

from pathlib import Path

import onnx
import torch
from torch import nn
from torch.nn import functional

from support import onnx_models

FEATURES = 6


class FunctionModule(nn.Module):
    """A module whose forward pass is `function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def run_deep_speech(x, convs, gru, head):
    y = convs(x.unsqueeze(1))
    batch, channels, bins, frames = y.shape
    y = gru(y.view(batch, channels * bins, frames).permute(2, 0, 1))[0]
    return head(y.reshape(frames * batch, -1)).view(frames, batch, -1).transpose(0, 1)


def run_conformer_module(x, norm, expand, depthwise, output_layers):
    y = functional.glu(expand(norm(x.transpose(1, 2)).transpose(1, 2)), 1)
    gate, value = depthwise(y).chunk(2, 1)
    y = output_layers(torch.cat([gate.sigmoid() * value.tanh(), functional.normalize(x)], 1))
    return (y - y.mean(1, keepdim=True)) / (y.std(1, keepdim=True) + 1) + x[..., -y.shape[-1] :]


def run_learned_state(x, lstm, state_layer):
    initial_state = state_layer.weight[:, None].expand(-1, x.shape[1], -1).contiguous()
    return lstm(x, (initial_state, 2 * initial_state))


def create_models():
    """Yields the name, module and input time axis of each model."""
    for name, model_class in onnx_models.MODELS.items():
        blocks = {"blocks": 3} if name in ("tcn", "separable") else {}
        yield name, model_class(FEATURES, 8, 3, **blocks), model_class.time_axis
    convs = nn.Sequential(
        nn.Conv2d(1, 4, (3, 5), (1, 2), (1, 2)),
        nn.BatchNorm2d(4),
        nn.Hardtanh(0, 20),
        nn.MaxPool2d((2, 3), (2, 1), (0, 1)),
        nn.Conv2d(4, 4, 3, padding="same", groups=2),
        nn.AvgPool2d((1, 2), ceil_mode=True),
    )
    head = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3), nn.Softmax(-1))
    yield "deep-speech", FunctionModule(run_deep_speech, convs, nn.GRU(12, 5), head), 2
    activations = nn.GELU(), nn.SiLU(), nn.PReLU(6), nn.Mish(), nn.Hardswish(), nn.Softplus(2)
    output_layers = nn.Sequential(nn.Conv1d(10, 6, 3), *activations, nn.Dropout(), nn.ELU())
    layers = (
        nn.LayerNorm(6),
        nn.Conv1d(6, 8, 1),
        nn.Conv1d(4, 8, 4, padding="same", groups=4),
        output_layers,
    )
    yield "conformer-module", FunctionModule(run_conformer_module, *layers), 2
    yield "learned-state", FunctionModule(run_learned_state, nn.LSTM(6, 5, 2), nn.Linear(5, 2)), 0


def export_model(module, time_axis, path, **options):
    example = torch.zeros(37, 2, FEATURES).movedim(0, time_axis)
    axes = (time_axis, int(time_axis == 0))
    if options["dynamo"]:
        options["dynamic_shapes"] = (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),)
    else:
        # Unnamed, so that the time axis must be inferred.
        options["dynamic_axes"] = {"x": sorted(axes)}
    torch.onnx.export(module, (example,), path, input_names=["x"], external_data=False, **options)
    model = onnx.load(path)
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        del part.metadata_props[:]  # Metadata contains local paths.
    del model.graph.value_info[:]
    onnx.save(model, path)


if __name__ == "__main__":
    torch.manual_seed(0)
    directory = Path(__file__).parent
    for name, module, time_axis in create_models():
        module = onnx_models.prepare_for_inference(module)
        opset = {"separable": 11, "deep-speech": 13, "conformer-module": 14}.get(name, 17)
        export_model(
            module, time_axis, directory / f"{name}.script.onnx", dynamo=False, opset_version=opset
        )
        if name in ("tcn", "separable", "conformer-module", "lstm"):
            export_model(module, time_axis, directory / f"{name}.dynamo.onnx", dynamo=True)
