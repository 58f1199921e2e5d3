"""Reads constant tensors, and evaluates the nodes that do not depend on the frames."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from nnet3c import limits
from nnet3c.errors import Error
from nnet3c.importers.onnx.length_samples import (
    Array,
    DynamicSize,
    LengthSamples,
    ShapeMismatchError,
)
from nnet3c.importers.onnx.node_names import to_printable

DATA_MOVEMENT_OPERATORS = {
    "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze",
    "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
ELEMENTWISE_OPERATORS = {
    "Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf",
    "Exp", "Floor", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "Log",
    "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal", "Relu", "Round", "Sigmoid",
    "Sign", "Sin", "Softplus", "Sqrt", "Sub", "Sum", "Tanh", "Where", "Xor",
}  # fmt: skip
REDUCTION_OPERATORS = {
    "ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum",
    "ReduceSumSquare",
}  # fmt: skip
FOLDABLE_OPERATORS = DATA_MOVEMENT_OPERATORS | ELEMENTWISE_OPERATORS | REDUCTION_OPERATORS | {
    "ConstantOfShape", "CumSum", "DequantizeLinear", "EyeLike", "Gemm", "LogSoftmax", "MatMul",
    "Pad", "Range", "ScatterND", "Softmax", "Trilu",
}  # fmt: skip
"""Operators whose run time is small relative to the size of their inputs and outputs."""
MAX_INFERENCE_INPUT_SIZE = 1024
"""Shape inference receives only the type of a constant with more elements than this."""
COMPUTED_VALUES_PER_WEIGHT = 16
"""Values that may be computed per weight in the file, in addition to MAX_COMPUTED_VALUE_COUNT."""

Shape = tuple[int, ...]


class AllocationBudget:
    """Bounds the values read and computed, so that a small file cannot exhaust memory."""

    def __init__(self) -> None:
        self._read_count = self._computed_count = 0
        self._remaining_capacity: dict[Path, int] = {}

    def record_read(self, count: int) -> None:
        self._read_count = limits.MAX_LOADED_WEIGHT_COUNT.check(self._read_count + count)

    def record_external_read(self, count: int, file: Path) -> None:
        """Records `count` values read from `file`.

        Values beyond the file's capacity are duplicates, and count as computed.
        """
        # The narrowest element type has 4 bits.
        remaining = self._remaining_capacity.setdefault(file, 2 * file.stat().st_size)
        self._remaining_capacity[file] = max(0, remaining - count)
        self.record_read(min(count, remaining))
        self.record_computed(max(0, count - remaining))

    def record_computed(self, count: int) -> None:
        limits.MAX_COMPUTED_VALUE_COUNT.check(
            max(0, self._computed_count + count - COMPUTED_VALUES_PER_WEIGHT * self._read_count)
        )
        self._computed_count += count


def read_tensor(tensor: onnx.TensorProto, directory: Path, budget: AllocationBudget) -> Array:
    """Returns the values of `tensor`, and records their count in `budget`.

    onnx reads external data only from regular files under `directory`, and follows no symbolic
    link.
    """
    locations = [entry.value for entry in tensor.external_data if entry.key == "location"]
    is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
    try:
        with warnings.catch_warnings(action="ignore"):
            array = numpy_helper.to_array(tensor, str(directory))
    except (onnx.checker.ValidationError, ValueError, TypeError, KeyError, RuntimeError) as error:
        raise Error(
            f"The tensor {to_printable(tensor.name)} cannot be read: {format_exception(error)}"
        ) from None
    if array.dtype.kind in "cOSU":
        raise Error(
            f"The tensor {to_printable(tensor.name)} has type {array.dtype}; expected real numbers."
        )
    if is_external and locations:
        budget.record_external_read(array.size, (directory / locations[-1]).resolve())
    else:
        budget.record_read(array.size)
    return array


def format_exception(error: Exception) -> str:
    """Returns the message of `error` as one printable sentence."""
    return f"{to_printable(' '.join(str(error).split())).rstrip('.')}."


@dataclass(frozen=True, slots=True)
class TensorType:
    """The element type and shape of a tensor whose values are unknown."""

    element_type: int
    shape: Shape


def infer_output_types(
    node: onnx.NodeProto, opset: int, inputs: Sequence[Array | TensorType | None]
) -> list[TensorType | None]:
    """Returns the type of each output of `node`, or None where its shape cannot be inferred."""
    types, data = {}, {}
    try:
        for name, value in zip(node.input, inputs):
            if isinstance(value, np.ndarray):
                if value.size <= MAX_INFERENCE_INPUT_SIZE:
                    data[name] = numpy_helper.from_array(value, name)
                value = TensorType(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            if value is not None:
                types[name] = helper.make_tensor_type_proto(value.element_type, value.shape)
        schema, opsets = onnx.defs.get_schema(node.op_type, opset), [helper.make_opsetid("", opset)]
        output_types = onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, None, opsets
        )
    except Exception as error:  # The C++ bindings raise many exception types.
        raise ShapeMismatchError(f"Shape inference failed: {format_exception(error)}") from None
    return [
        _parse_tensor_type(output_types[name].tensor_type) if name in output_types else None
        for name in node.output
    ]


def _parse_tensor_type(tensor_type: onnx.TypeProto.Tensor) -> TensorType | None:
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor_type.shape.dim
    )
    return (
        TensorType(tensor_type.elem_type, sizes)
        if tensor_type.HasField("shape") and min(sizes, default=0) >= 0
        else None
    )


def fold_constants(
    node: onnx.NodeProto, opset: int, inputs: Sequence[Array | None], budget: AllocationBudget
) -> list[Array]:
    if node.op_type not in FOLDABLE_OPERATORS:
        raise ShapeMismatchError(
            f"{to_printable(node.op_type)} is not supported on constant inputs."
        )
    for output in infer_output_types(node, opset, inputs):
        if output is None:
            raise ShapeMismatchError(
                "The output shape cannot be inferred from the constant inputs."
            )
        size = math.prod(max(1, size) for size in output.shape)
        budget.record_computed(size + _estimate_fold_work(node, inputs, size))
    return _evaluate_node(node, opset, inputs)


def _estimate_fold_work(node: onnx.NodeProto, inputs: Sequence[Array | None], size: int) -> int:
    """Returns the cost of `node` besides writing its `size` results, in values written."""
    arrays = [array for array in inputs if array is not None]
    if node.op_type in ("Gemm", "MatMul"):
        inner_dim = min(max(array.shape[-2:], default=1) for array in arrays[:2])
        uses_blas = arrays[0].dtype in (np.float32, np.float64)
        return size * inner_dim // (500 if uses_blas else 10)
    if node.op_type in REDUCTION_OPERATORS:
        return arrays[0].size // 4
    return size * max(0, len(arrays) - 2) // 4 if node.op_type in ELEMENTWISE_OPERATORS else 0


def _evaluate_node(node: onnx.NodeProto, opset: int, inputs: Sequence[Array | None]) -> list[Array]:
    # A repeated input name may have a different value at each position.
    names = ["" if value is None else str(index) for index, value in enumerate(inputs)]
    renamed_node = onnx.NodeProto(
        op_type=node.op_type, input=names, output=node.output, attribute=node.attribute
    )
    # The evaluator applies the opset only to a graph, not to a node.
    graph = onnx.GraphProto(node=[renamed_node], output=[{"name": name} for name in node.output])
    try:
        with warnings.catch_warnings(action="ignore"):
            evaluator = ReferenceEvaluator(graph, opsets={"": opset})
            results = evaluator.run(None, {name: x for name, x in zip(names, inputs) if name})
    except Exception as error:  # The evaluator has no exception class.
        raise ShapeMismatchError(f"Constant folding failed: {format_exception(error)}") from None
    return [np.asarray(result) for result in results]


def fold_sizes(
    node: onnx.NodeProto,
    opset: int,
    inputs: Sequence[Array | DynamicSize | None],
    length_samples: LengthSamples,
    budget: AllocationBudget,
) -> list[Array | DynamicSize]:
    """Evaluates `node`, whose `inputs` depend on the sequence length, at every sampled length."""
    present_inputs = [value for value in inputs if value is not None]
    data = (
        present_inputs
        if node.op_type not in DATA_MOVEMENT_OPERATORS | REDUCTION_OPERATORS
        or node.op_type == "Concat"
        else present_inputs[:1]
    )
    other_inputs = inputs[len(data) :]
    constants = [value for value in other_inputs if not isinstance(value, DynamicSize)]
    if (
        node.op_type not in DATA_MOVEMENT_OPERATORS | ELEMENTWISE_OPERATORS | {"ReduceProd"}
        or len(constants) < len(other_inputs)
        or node.op_type == "Clip"
    ):
        raise Error(
            "The output is data that depends on the length of the sequence; expected only "
            "arithmetic on shapes."
        )
    sampled_inputs = [length_samples.broadcast_value(value) for value in data]
    limits.MAX_SHAPE_ELEMENT_COUNT.check(sum(array[..., 0].size for array in sampled_inputs))
    if node.op_type in DATA_MOVEMENT_OPERATORS:
        table = np.concatenate(
            [array.reshape(-1, len(length_samples.frames)) for array in sampled_inputs]
        )
        ends = np.cumsum([array[..., 0].size for array in sampled_inputs])
        element_indexes = [
            np.arange(end - array[..., 0].size, end).reshape(array.shape[:-1])
            for array, end in zip(sampled_inputs, ends)
        ]
        selected_indexes = fold_constants(node, opset, [*element_indexes, *constants], budget)
        limits.MAX_SHAPE_ELEMENT_COUNT.check(sum(index.size for index in selected_indexes))
        return [length_samples.simplify_values(table[index]) for index in selected_indexes]
    (example_output,) = fold_constants(
        node,
        opset,
        [
            *(array[..., length_samples.reference_indexes[0]] for array in sampled_inputs),
            *constants,
        ],
        budget,
    )
    limits.MAX_SHAPE_ELEMENT_COUNT.check(example_output.size)
    if node.op_type in ELEMENTWISE_OPERATORS:
        return [length_samples.simplify_values(_evaluate_node(node, opset, sampled_inputs)[0])]
    if example_output.size > 1:
        raise Error(
            f"The output has shape {example_output.shape} and depends on the length of the "
            "sequence; expected a single size."
        )
    return [
        length_samples.simplify_values(
            sampled_inputs[0]
            .reshape(-1, len(length_samples.frames))
            .prod(0)
            .reshape(*example_output.shape, -1)
        )
    ]
