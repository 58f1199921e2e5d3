"""Converts a graph's nodes in order, and records an error for each that cannot be streamed."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from nnet3c import limits
from nnet3c.errors import Error
from nnet3c.importers.onnx import constant_folding
from nnet3c.importers.onnx.layer_builder import LayerBuilder
from nnet3c.importers.onnx.length_samples import Array, DynamicSize, ShapeMismatchError
from nnet3c.importers.onnx.node_names import to_printable
from nnet3c.importers.onnx.operation import (
    AxisRole,
    FinalState,
    Operation,
    Result,
    TensorSequence,
    Value,
    parse_attributes,
)
from nnet3c.importers.onnx.operators import OPERATORS, check_operator_support
from nnet3c.importers.onnx.placeholders import Placeholder, create_placeholders, get_shape
from nnet3c.importers.onnx.tensors import Tensor

STANDARD_DOMAINS = ("", "ai.onnx")
type NodeValue = Result | Placeholder
_LOAD_TIME_OPERATORS = constant_folding.FOLDABLE_OPERATORS | {"Shape", "Size", "If"}
_OPTIONAL_OUTPUTS = ("Dropout", "LayerNormalization", "MaxPool")
_MALFORMED_NODE_ERRORS = (ValueError, IndexError, KeyError, TypeError, ArithmeticError)
"""The exceptions that NumPy raises for inconsistent shapes, axes or types."""


class GraphConverter:
    def __init__(self, opset: int, directory: Path, layers: LayerBuilder) -> None:
        self.opset = opset
        self.directory = directory
        self.layers = layers
        self.values: dict[str, NodeValue | onnx.TensorProto] = {}
        self.errors: list[str] = []
        self.axis_roles: set[AxisRole] = set()
        self._tainted_names: set[str] = set()
        """The names of the tensors that depend on a rejected node."""

    def record_error(self, location: str, cause: str, outputs: Iterable[str]) -> None:
        self.errors.append(f"{location}: {cause}")
        self._tainted_names.update(outputs)

    def get_value(self, name: str) -> NodeValue:
        if name not in self.values:
            raise Error(
                f"The tensor {to_printable(name)} is not an input, an initializer or an earlier "
                "node's output."
            )
        if isinstance(value := self.values[name], onnx.TensorProto):
            value = self.values[name] = self._read_tensor(value)
        return value

    def _read_tensor(self, tensor: onnx.TensorProto) -> Array:
        return constant_folding.read_tensor(tensor, self.directory, self.layers.budget)

    def convert_graph(self, graph: onnx.GraphProto, depth: int = 0) -> None:
        limits.MAX_NESTING_DEPTH.check(depth)
        self.values |= {tensor.name: tensor for tensor in graph.initializer}
        for node in find_live_nodes(graph):
            self._visit_node(node, depth)

    def _visit_node(self, node: onnx.NodeProto, depth: int) -> None:
        outputs = [name for name in node.output if name]
        if is_tainted := not self._tainted_names.isdisjoint(node.input):
            self._tainted_names.update(outputs)
        self.layers.begin_node(self.layers.names.get_name(outputs[0]), to_printable(node.op_type))
        inputs: list[NodeValue | None] = []
        try:
            inputs = [self.get_value(name) if name else None for name in node.input]
            for name in outputs:
                if name in self.values:
                    raise Error(f"The output name {to_printable(name)} is already defined.")
            self._define_outputs(node, inputs, depth)
        except Error as error:
            if not (is_tainted and isinstance(error, ShapeMismatchError)):
                node_name = to_printable(node.name or outputs[0])
                location = f"{node_name} ({to_printable(node.op_type)})"
                self.record_error(location, error.cause, outputs)
            self.values |= zip(
                node.output, create_placeholders(node, self.opset, inputs, self.layers)
            )

    def _define_outputs(
        self, node: onnx.NodeProto, inputs: Sequence[NodeValue | None], depth: int
    ) -> None:
        """Converts `node`, and stores its results in `self.values`."""
        try:
            results = self._convert_node(node, inputs, depth)
            if (output_count := len(node.output)) > len(results):
                cause = f"The node has {output_count} outputs; expected at most {len(results)}."
                raise Error(cause)
            self.values |= {
                name: self._register_value(name, result)
                for name, result in zip(node.output, results)
                if name
            }
        except _MALFORMED_NODE_ERRORS as error:
            detail = constant_folding.format_exception(error)
            raise ShapeMismatchError(f"The inputs or attributes are invalid: {detail}") from None

    def _register_value(self, name: str, value: NodeValue) -> NodeValue:
        """Records the size of `value` in the budget, and names its node if it is streamed."""
        if isinstance(value, DynamicSize):
            self.layers.budget.record_computed(value.values.size)
        if not isinstance(value, Tensor):
            return value
        if value.index_map.size == 0:
            raise Error(
                f"The output {to_printable(name)} has shape {value.index_map.shape}; "
                "expected no axis of size 0."
            )
        self.layers.budget.record_computed(
            limits.MAX_DIM.check(value.index_map.size) + value.view.row_counts.size
        )
        return self.layers.name_tensor(value, self.layers.names.get_name(name))

    def _convert_node(
        self, node: onnx.NodeProto, input_values: Sequence[NodeValue | None], depth: int
    ) -> Sequence[NodeValue]:
        op_type = node.op_type
        if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(op_type, self.opset):
            raise Error(
                f"Operator {to_printable(op_type)} of domain {to_printable(node.domain)!r} is not "
                f"in the standard opset {self.opset}."
            )
        schema = onnx.defs.get_schema(op_type, self.opset)
        attributes: dict[str, Any] = {
            name: self._read_tensor(value) if isinstance(value, onnx.TensorProto) else value
            for name, value in parse_attributes(node, schema).items()
        }
        _check_input_count(node, schema)
        is_streamed = any(isinstance(value, Tensor | TensorSequence) for value in input_values)
        if any(isinstance(value, FinalState) for value in input_values):
            if is_streamed:
                raise Error(
                    "An input is a recurrence's final state, which needs the whole sequence."
                )
            return [FinalState()] * len(node.output)
        results = self._convert_metadata_node(op_type, attributes, input_values, depth)
        if results is not None:
            return results
        inputs = [
            value for value in input_values if not isinstance(value, Placeholder | FinalState)
        ]
        has_placeholder = len(inputs) < len(input_values)
        if not has_placeholder and (results := self._fold_node(node, inputs)) is not None:
            return results
        if is_streamed or op_type not in _LOAD_TIME_OPERATORS:
            check_operator_support(op_type, attributes)
        if has_placeholder:
            raise ShapeMismatchError("An input is the output of a rejected node.")
        arguments = attributes | {
            formal_input.name: value for formal_input, value in zip(schema.inputs, inputs)
        }
        op = Operation(
            op_type, self.opset, inputs, arguments, len(node.output), self.layers, self.axis_roles
        )
        operator_result = OPERATORS[op_type](op)
        return operator_result if isinstance(operator_result, Sequence) else [operator_result]

    def _convert_metadata_node(
        self,
        op_type: str,
        attributes: dict[str, Any],
        input_values: Sequence[NodeValue | None],
        depth: int,
    ) -> Sequence[NodeValue] | None:
        """Converts a node that reads only a shape, a type or a constant.

        Returns None for any other node.
        """
        length_samples = self.layers.length_samples
        match op_type, input_values:
            case "Constant", _:
                ((name, value),) = attributes.items()
                return [
                    value if name == "value" else np.array(value, "i8" if "int" in name else "f4")
                ]
            case "Shape" | "Size", [x] if (sizes := get_shape(x, length_samples)) is not None:
                selected_sizes = sizes[attributes.get("start") : attributes.get("end")]
                return [
                    length_samples.simplify_values(
                        selected_sizes if op_type == "Shape" else sizes.prod(axis=0)
                    )
                ]
            case "If", [np.ndarray() as condition]:
                branch = attributes["then_branch" if condition.item() else "else_branch"]
                self.convert_graph(branch, depth + 1)
                return [self.get_value(output.name) for output in branch.output]
            case "CastLike", [np.ndarray() as constant, Tensor() as target]:
                return [constant.astype(bool if target.is_boolean else np.float32)]
        return None

    def _fold_node(
        self, node: onnx.NodeProto, inputs: Sequence[Value | None]
    ) -> Sequence[Result] | None:
        """Returns the folded outputs of `node`, or None if they have a time axis."""
        sizes = [value for value in inputs if not isinstance(value, Tensor | TensorSequence)]
        constants = [value for value in sizes if not isinstance(value, DynamicSize)]
        if node.op_type == "SplitToSequence":
            return None
        if len(constants) == len(inputs):
            return constant_folding.fold_constants(node, self.opset, constants, self.layers.budget)
        is_broadcast = node.op_type == "ConstantOfShape" or (
            node.op_type in ("Expand", "Tile") and isinstance(inputs[0], np.ndarray)
        )
        if len(sizes) < len(inputs) or is_broadcast:
            return None
        return constant_folding.fold_sizes(
            node, self.opset, sizes, self.layers.length_samples, self.layers.budget
        )


def _check_input_count(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> None:
    if not schema.min_input <= len(node.input) <= schema.max_input:
        expected = f"{schema.min_input} to {schema.max_input}"
        raise Error(f"The node has {len(node.input)} inputs; expected {expected}.")
    for index, name in enumerate(node.input[: schema.min_input]):
        if not name:
            raise Error(f"Input {index} is omitted, but is required.")


def find_live_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Returns the nodes that an output depends on, with unused optional outputs removed."""
    used_names = {output.name for output in graph.output}
    live_nodes = []
    for node in reversed(graph.node):
        used_names.discard("")
        if not used_names.isdisjoint(node.output):
            live_nodes.append(node)
            while node.op_type in _OPTIONAL_OUTPUTS and node.output[-1] not in used_names:
                node.output.pop()
            for inner in iterate_nested_nodes([node]):
                used_names.update(inner.input)
                used_names.update(
                    port.name for attribute in inner.attribute for port in attribute.g.output
                )
    return live_nodes[::-1]


def iterate_nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields `nodes` and, recursively, the nodes of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from iterate_nested_nodes(graph.node)
