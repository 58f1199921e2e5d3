"""A TDNN-F in PyTorch with carried state, torch.compile and a CUDA graph: the strongest GPU peer.

It has every advantage that nnet3c's interface rules out. Its streams are one dense batch that none
can join or leave, its inputs are already in place, and in float16 so are its outputs.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn.functional import linear

import nnet3c

BYPASS_SCALE = 0.66


def _read_taps(state, rows, slices):
    """Returns `slices` of `state` followed by `rows`, and keeps the last rows as the new state."""
    window = torch.cat([state, rows], 1)
    taps = [window[:, index] for index in slices]
    if state.shape[1]:
        state.copy_(window[:, -state.shape[1] :])
    return taps


def _run_affine(x, weights, bias, scale, offset):
    return torch.relu(linear(x, weights, bias)) * scale + offset


def _run_first_layer(state, frames, ivectors, slices, *affine):
    taps = _read_taps(state, frames, slices)
    return _run_affine(torch.cat([*taps, ivectors.expand(-1, taps[0].shape[1], -1)], 2), *affine)


def _run_tdnnf_layer(
    x, input_state, input_slices, projection, middle_state, middle_slices, *affine
):
    *taps, bypass = _read_taps(input_state, x, input_slices)
    middle = linear(torch.cat(taps, 2), projection)
    taps = _read_taps(middle_state, middle, middle_slices)
    return _run_affine(torch.cat(taps, 2), *affine) + BYPASS_SCALE * bypass


def _run_head(x, projection, affine, second_projection, weights, bias):
    return linear(
        linear(_run_affine(linear(x, projection), *affine), second_projection), weights, bias
    )


class StatefulTdnnf:
    """Runs a TDNN-F of `workloads`. Once its state has filled, its rows are nnet3c's.

    Each value has a grid of times, a range that moves by `frames_per_chunk` at each step.
    """

    def __init__(
        self,
        network: nnet3c.Network,
        frames_per_chunk: int,
        subsampling: int,
        precision: str,
        stream_count: int,
        device: str = "cuda",
    ) -> None:
        torch.set_float32_matmul_precision("highest")
        self._options = {"dtype": getattr(torch, precision), "device": device}
        self._fields = {name: component.fields for name, component in network.components.items()}
        self._frames_per_chunk, self._stream_count = frames_per_chunk, stream_count
        self._compile = partial(torch.compile, dynamic=False, disable=device != "cuda")
        self._layers: list[Callable] = []
        times = range(0, frames_per_chunk, subsampling)
        for name in reversed([n.removesuffix(".linear") for n in self._fields if ".linear" in n]):
            times = self._add_tdnnf_layer(name, times)
        input_dim = network.inputs["input"]
        input_times, state, slices = self._plan_reads(
            [_shift_times(times, n) for n in (-1, 0, 1)], input_dim
        )
        self.frames = self._create_zeros(frames_per_chunk, input_dim)
        self.ivectors = self._create_zeros(1, network.inputs["ivector"])
        arguments = state, self.frames, self.ivectors, slices, *self._get_affine("tdnn1")
        self._first_layer = partial(self._compile(_run_first_layer), *arguments)
        self.right_context = input_times.start
        self._add_head()
        self.rows = None

    def _to_tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, **self._options)

    def _create_zeros(self, row_count: int, dim: int) -> torch.Tensor:
        return torch.zeros(self._stream_count, row_count, dim, **self._options)

    def _get_weights(self, name: str) -> torch.Tensor:
        fields = self._fields[name]
        return self._to_tensor(fields.get("LinearParams", fields.get("Params")))

    def _get_affine(self, name: str) -> list[torch.Tensor]:
        """Returns the weights and the bias, and the batch norm as a scale and an offset."""
        norm, bias = self._fields[f"{name}.norm"], self._fields[f"{name}.affine"]["BiasParams"]
        scale = norm["TargetRms"] / np.sqrt(norm["StatsVar"] + norm["Epsilon"])
        vectors = map(self._to_tensor, (bias, scale, -norm["StatsMean"] * scale))
        return [self._get_weights(f"{name}.affine"), *vectors]

    def _plan_reads(self, reads: Sequence[range], dim: int) -> tuple[range, torch.Tensor, list]:
        """Returns the new times of a value that is read at `reads`, its state, and the slices."""
        first, last = min(read[0] for read in reads), max(read[-1] for read in reads)
        step = int(np.gcd.reduce([reads[0].step, *(read[0] - first for read in reads)]))
        times = range(last + step - self._frames_per_chunk, last + 1, step)
        first = min(first, times[0])
        slices = [
            slice((read[0] - first) // step, (read[-1] - first) // step + 1, read.step // step)
            for read in reads
        ]
        return times, self._create_zeros((times[0] - first) // step, dim), slices

    def _add_tdnnf_layer(self, name: str, times: range) -> range:
        """Returns the times of the layer's input."""
        projection, affine = self._get_weights(f"{name}.linear"), self._get_affine(name)
        offsets = {
            part: self._fields[f"{name}.{part}"]["TimeOffsets"] for part in ("linear", "affine")
        }
        middle_times, *middle = self._plan_reads(
            [_shift_times(times, n) for n in offsets["affine"]], len(projection)
        )
        reads = [*(_shift_times(middle_times, n) for n in offsets["linear"]), times]
        input_times, *inputs = self._plan_reads(reads, len(affine[0]))
        run_layer = self._compile(_run_tdnnf_layer)
        self._layers.insert(0, lambda x: run_layer(x, *inputs, projection, *middle, *affine))
        return input_times

    def _add_head(self) -> None:
        projection, second_projection, weights = map(
            self._get_weights, ("prefinal.in", "prefinal.out", "output.affine")
        )
        affine, run_head = self._get_affine("prefinal"), self._compile(_run_head)
        bias = self._to_tensor(self._fields["output.affine"]["BiasParams"])
        self._layers.append(
            lambda x: run_head(x, projection, affine, second_projection, weights, bias)
        )

    def set_inputs(self, frames: np.ndarray, ivector: np.ndarray) -> None:
        """Copies one chunk of inputs to every stream."""
        self.frames[...], self.ivectors[...] = self._to_tensor(frames), self._to_tensor(ivector)

    @torch.no_grad()
    def run_step(self) -> None:
        """Computes `rows` from `frames` and `ivectors`."""
        x = self._first_layer()
        for layer in self._layers:
            x = layer(x)
        self.rows = x

    def capture_step(self) -> Callable[[], None]:
        """Returns `run_step` as one CUDA graph."""
        with torch._dynamo.config.patch(recompile_limit=256):
            self.run_step()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.run_step()
        return graph.replay


def _shift_times(times: range, offset: int) -> range:
    return range(times.start + int(offset), times.stop + int(offset), times.step)
