"""Selects the time axis of an ONNX model, converts its graph and builds the Network."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner

from nnet3c import limits
from nnet3c.errors import Error, add_error_context
from nnet3c.importers.builder import Signal
from nnet3c.importers.onnx.constant_folding import AllocationBudget
from nnet3c.importers.onnx.graph_converter import (
    GraphConverter,
)
from nnet3c.importers.onnx.graph_inputs import (
    FLOAT_TYPES,
    TIME_AXIS_PATTERN,
    GraphInput,
    find_used_inputs,
)
from nnet3c.importers.onnx.layer_builder import LayerBuilder
from nnet3c.importers.onnx.length_samples import LengthSamples
from nnet3c.importers.onnx.model_file import list_external_files, parse_model
from nnet3c.importers.onnx.node_names import NodeNames, to_printable
from nnet3c.importers.onnx.operation import FinalState
from nnet3c.importers.onnx.placeholders import Placeholder
from nnet3c.importers.onnx.tensors import Tensor
from nnet3c.network import Network, StreamingConfig

_TIME_AXIS_REMEDY = "Specify the input's time axis with time_axis (--time-axis)."


def read_model(data: bytes, path: Path, time_axis: int | None) -> Network:
    graph, opset = parse_model(data)
    inputs = find_used_inputs(graph)
    for file in list_external_files(graph, path.parent):
        if os.path.islink(file) or not os.path.isfile(file):
            remedy = "Copy that file, not a link to it, into the model's directory."
            actual = "a symbolic link" if os.path.islink(file) else "missing"
            cause = f"The external data file {to_printable(file)} is {actual}; expected a file."
            raise Error(cause, remedy)

    def convert_with_axes(axes: list[int | None]) -> GraphConverter:
        with np.errstate(all="ignore"):
            return _convert_graph(graph, opset, path.parent, dict(zip(inputs, axes)))

    first = next(
        (graph_input for graph_input in inputs if graph_input.time_axis_candidates), inputs[0]
    )
    if time_axis is None:
        return _build_network(graph, *_convert_with_inferred_axis(convert_with_axes, inputs, first))
    return _build_network(
        graph, _convert_with_explicit_axis(convert_with_axes, inputs, first, time_axis), ""
    )


def _convert_with_explicit_axis(
    convert_with_axes: Callable[[list[int | None]], GraphConverter],
    inputs: list[GraphInput],
    first: GraphInput,
    time_axis: int,
) -> GraphConverter:
    """Converts along `time_axis`. Raises Error if the layers use another axis as time."""
    converter = convert_with_axes(
        [graph_input.normalize_time_axis(time_axis) for graph_input in inputs]
    )
    if "time" in converter.axis_roles:
        return converter
    for axis in first.dynamic_axes.keys() - {first.normalize_time_axis(time_axis)}:
        if (
            "time"
            in convert_with_axes(
                [graph_input.match_time_axis(first, axis) for graph_input in inputs]
            ).axis_roles
        ):
            cause = f"time_axis is {time_axis}, but the layers run along axis {axis} of {first}."
            raise Error(cause, "Count the axes of the model's input, or omit time_axis.")
    return converter


def _convert_with_inferred_axis(
    convert_with_axes: Callable[[list[int | None]], GraphConverter],
    inputs: list[GraphInput],
    first: GraphInput,
) -> tuple[GraphConverter, str]:
    """Returns the conversion along the most likely time axis, and a note that names the axis."""
    attempts = []
    for axis in first.time_axis_candidates:
        converter = convert_with_axes(
            [graph_input.match_time_axis(first, axis) for graph_input in inputs]
        )
        note = f"\nThe inferred time axis is axis {axis} of {first}. {_TIME_AXIS_REMEDY}"
        if "time" in converter.axis_roles:
            return converter, note
        if "batch" not in converter.axis_roles or TIME_AXIS_PATTERN.fullmatch(
            first.dynamic_axes[axis]
        ):
            attempts.append((converter, note))
    if not attempts:
        raise Error(
            f"The input {first} has no dynamic axis other than the batch.", _TIME_AXIS_REMEDY
        )
    # Batch elements are independent, so an axis along which a node is rejected must be time.
    return max(attempts, key=lambda attempt: bool(attempt[0].errors))


def _convert_graph(
    graph: onnx.GraphProto, opset: int, directory: Path, axes: dict[GraphInput, int | None]
) -> GraphConverter:
    lengths = [graph_input.sizes[axis] for graph_input, axis in axes.items() if axis is not None]
    declared_length = lengths[0] if isinstance(lengths[0], int) else None
    names = NodeNames(
        [graph_input.name for graph_input in axes], [port.name for port in graph.output]
    )
    layers = LayerBuilder(
        LengthSamples(declared_length and limits.MAX_DECLARED_LENGTH.check(declared_length)),
        names,
        AllocationBudget(),
    )
    converter = GraphConverter(opset, directory, layers)
    for graph_input, axis in axes.items():
        if cause := _find_input_error(graph_input, axis, declared_length):
            converter.record_error(f"{graph_input} (input)", cause, [graph_input.name])
            converter.values[graph_input.name] = Placeholder()
        elif axis is not None:
            shape = [
                1 if index == axis or isinstance(size, str) else size
                for index, size in enumerate(graph_input.sizes)
            ]
            signal = layers.builder.add_input(
                names.get_name(graph_input.name), limits.MAX_DIM.check(math.prod(shape))
            )
            layers.reference_input = layers.reference_input or signal
            converter.values[graph_input.name] = layers.wrap_signal(signal, shape, axis)
    if layers.reference_input:
        converter.convert_graph(graph)
    return converter


def _find_input_error(
    graph_input: GraphInput, axis: int | None, declared_length: int | None
) -> str:
    """Returns why `graph_input` cannot be streamed along `axis`, or "" if it can."""
    if (
        axis is None
        or (None if axis in graph_input.dynamic_axes else graph_input.sizes[axis])
        != declared_length
    ):
        return "The input does not have the time axis. Export without lengths or state as inputs."
    if len(graph_input.dynamic_axes.keys() - {axis}) > 1:
        return (
            f"Axes {list(graph_input.dynamic_axes)} are dynamic; "
            "expected at most the time and batch axes."
        )
    max_rank = limits.MAX_TENSOR_RANK.maximum
    if len(graph_input.sizes) > max_rank:
        return f"The input has {len(graph_input.sizes)} axes; expected at most {max_rank}."
    return (
        ""
        if graph_input.is_float
        else f"The input's element type is not one of {', '.join(FLOAT_TYPES)}."
    )


def _build_network(graph: onnx.GraphProto, converter: GraphConverter, note: str) -> Network:
    layers = converter.layers
    streamed_outputs = {}
    omitted_outputs = []
    for name in dict.fromkeys(port.name for port in graph.output if layers.reference_input):
        with add_error_context(f"output {to_printable(name)}", "Export it again."):
            value = converter.get_value(name)
        if isinstance(value, Tensor):
            streamed_outputs[name] = value
        elif isinstance(value, FinalState) or not converter.errors:
            omitted_outputs.append((to_printable(name), isinstance(value, FinalState)))
    errors = list(converter.errors)
    for name, is_state in [] if streamed_outputs else omitted_outputs:
        cause = (
            "comes from a recurrence's final state" if is_state else "does not depend on the frames"
        )
        errors.append(f"{name} (output): The output {cause}, so it has no time axis.")
    if errors:
        remedy = f"Replace these nodes, or export the part of the model before them.{note}"
        raise Error("\n  ".join(["This model cannot be streamed.", *errors]), remedy)
    if omitted_outputs:
        names = ", ".join(name for name, _ in omitted_outputs)
        logging.getLogger("nnet3c").warning(
            f"These outputs have no time axis and are omitted: {names}"
        )
    outputs: dict[str, Signal] = {}
    for name, tensor in streamed_outputs.items():
        layers.begin_node(layers.names.get_name(name), "Output")
        with add_error_context(
            f"output {to_printable(name)}", "Export the model without that padding or crop."
        ):
            outputs[layers.names.outputs[name] if outputs else "output"] = layers.flatten_tensor(
                tensor
            )
    frames = (
        layers.length_samples.declared_length
        if layers.length_samples.requires_declared_length
        else None
    )
    network = layers.builder.build_network(outputs, StreamingConfig(fixed_frame_count=frames))
    return replace(network, files=list_external_files(graph, converter.directory))
