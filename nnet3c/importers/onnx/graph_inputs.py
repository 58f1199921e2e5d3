"""The inputs of an ONNX graph, and the candidates for their time axis."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.inliner

from nnet3c.errors import Error
from nnet3c.importers.onnx.graph_converter import (
    find_live_nodes,
    iterate_nested_nodes,
)
from nnet3c.importers.onnx.node_names import to_printable

BATCH_AXIS_PATTERN = re.compile(r".*batch.*|b|bs|bsz", re.IGNORECASE)
TIME_AXIS_PATTERN = re.compile(r".*(time|seq|frame|len|sample).*|t", re.IGNORECASE)
FLOAT_TYPES = ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16")


@dataclass(frozen=True, slots=True)
class GraphInput:
    name: str
    is_float: bool
    sizes: tuple[int | str, ...]
    """A dynamic axis is represented by its name, which may be empty."""

    @staticmethod
    def from_proto(port: onnx.ValueInfoProto) -> "GraphInput":
        tensor_type = port.type.tensor_type
        sizes = (
            dim.dim_value if dim.dim_value > 0 else to_printable(dim.dim_param)
            for dim in tensor_type.shape.dim
        )
        floats = [onnx.TensorProto.DataType.Value(name) for name in FLOAT_TYPES]
        return GraphInput(port.name, tensor_type.elem_type in floats, tuple(sizes))

    def __str__(self) -> str:
        return f"{to_printable(self.name)} [{', '.join(str(size or '?') for size in self.sizes)}]"

    @property
    def dynamic_axes(self) -> dict[int, str]:
        return {axis: size for axis, size in enumerate(self.sizes) if isinstance(size, str)}

    @property
    def time_axis_candidates(self) -> list[int]:
        """The axes that may be the time axis, most likely first."""
        axes = [
            axis
            for axis, name in self.dynamic_axes.items()
            if not BATCH_AXIS_PATTERN.fullmatch(name)
        ][::-1]
        return [
            axis for axis in axes if TIME_AXIS_PATTERN.fullmatch(self.dynamic_axes[axis])
        ] or axes

    def match_time_axis(self, first: "GraphInput", time_axis: int) -> int | None:
        """Returns this input's time axis, given that `time_axis` is the time axis of `first`."""
        other_axis_names = {
            name for axis, name in first.dynamic_axes.items() if axis != time_axis and name
        }
        axes = [
            axis
            for axis in self.time_axis_candidates
            if self.dynamic_axes[axis] not in other_axis_names
        ]
        matching_axes = [axis for axis in axes if self.sizes[axis] == first.sizes[time_axis]]
        return (
            time_axis
            if time_axis in (matching_axes or axes)
            else next(iter(matching_axes or axes), None)
        )

    def normalize_time_axis(self, axis: int) -> int:
        rank = len(self.sizes)
        if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
            raise Error(
                f"time_axis is {axis!r}, but the input is {self}.",
                f"Pass an integer from {-rank} to {rank - 1}.",
            )
        return int(axis) % rank


def find_used_inputs(graph: onnx.GraphProto) -> list[GraphInput]:
    """Returns the inputs that an output depends on, excluding those with an initializer."""
    used_names = {
        name for node in iterate_nested_nodes(find_live_nodes(graph)) for name in node.input
    }
    used_names |= {port.name for port in graph.output}
    used_names -= {tensor.name for tensor in graph.initializer}
    inputs = [GraphInput.from_proto(port) for port in graph.input if port.name in used_names]
    if not inputs:
        raise Error("The model's outputs depend on no input.", "Export it again.")
    name, count = Counter(graph_input.name for graph_input in inputs).most_common(1)[0]
    if count > 1:
        cause = f"{count} inputs are named {to_printable(name)}; expected unique names."
        raise Error(cause, "Export the model again.")
    return inputs
