"""MatMul, Gemm and Einsum, all as a contraction over labelled axes."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from nnet3c.errors import Error
from nnet3c.importers.onnx.layer_builder import LayerBuilder, Operand
from nnet3c.importers.onnx.length_samples import Array, ShapeMismatchError
from nnet3c.importers.onnx.operation import Operation
from nnet3c.importers.onnx.operators.registry import register_operator
from nnet3c.importers.onnx.tensors import OverTimeError, Tensor

Labels = Sequence[Hashable]


def _get_rank(x: Operand) -> int:
    return x.rank if isinstance(x, Tensor) else x.ndim


def _align_axes(x: Operand, labels: Labels, all_labels: Labels) -> Operand:
    """Transposes `x` from `labels` to `all_labels`, adding axes of size 1 where needed."""
    order = [labels.index(label) for label in all_labels if label in labels]
    missing_axes = tuple(axis for axis, label in enumerate(all_labels) if label not in labels)
    if isinstance(x, Tensor):
        return x.transpose(order).unsqueeze(missing_axes)
    return np.expand_dims(x.transpose(order), missing_axes)


def _contract_operands(
    layers: LayerBuilder,
    operands: Sequence[Operand],
    labels: Sequence[Labels],
    output_labels: Labels,
) -> Tensor:
    """Returns the product of two `operands`, summed over the labels not in `output_labels`."""
    summed_labels = [label for label in labels[0] if label not in output_labels]
    if {*labels[0], *labels[1]} != {*output_labels, *summed_labels} or not {*summed_labels} <= {
        *labels[1]
    }:
        raise Error(
            f"The operands have axes {labels[0]} and {labels[1]}, and the output {output_labels}; "
            "expected every summed axis in both operands."
        )
    a, b = (
        _align_axes(x, operand_labels, [*output_labels, *summed_labels])
        for x, operand_labels in zip(operands, labels)
    )
    x, weights = (a, b) if isinstance(a, Tensor) else (b, a)
    assert isinstance(x, Tensor)
    summed_axes = range(len(output_labels), x.rank)
    if x.time_axis in summed_axes:
        raise OverTimeError("sums")
    if isinstance(weights, Tensor):
        return layers.reduce_axes(
            "add", layers.apply_elementwise(lambda a, b: a * b, x, weights), summed_axes
        ).squeeze(summed_axes)
    return _contract_with_weights(
        layers,
        layers.make_contiguous(x, summed_axes),
        layers.collapse_time_axis(weights, x),
        len(output_labels),
    )


def _contract_with_weights(
    layers: LayerBuilder, x: Tensor, weights: Array, output_rank: int
) -> Tensor:
    """Returns `x * weights`, summed over all axes from `output_rank` on."""
    input_shape, weight_shape = x.index_map.shape, weights.shape
    if input_shape[output_rank:] != weight_shape[output_rank:]:
        raise ShapeMismatchError(
            f"The summed axes have shape {input_shape[output_rank:]} in the input, but "
            f"{weight_shape[output_rank:]} in the weights."
        )
    shape = np.broadcast_shapes(input_shape[:output_rank], weight_shape[:output_rank])
    groups = [
        axis for axis in range(output_rank) if input_shape[axis] > 1 and weight_shape[axis] > 1
    ]
    positions = [axis for axis in range(output_rank) if weight_shape[axis] == 1]
    order = [
        *groups,
        *positions,
        *(axis for axis in range(output_rank) if axis not in groups + positions),
    ]
    layout = (
        math.prod(input_shape[axis] for axis in groups),
        -1,
        math.prod(input_shape[output_rank:]),
    )
    index_map, matrices = (
        array.transpose(*order, *range(output_rank, x.rank)).reshape(layout)
        for array in (x.index_map, weights)
    )
    y = layers.multiply_matrix(x.with_index_map(index_map[None], 0), matrices)
    return y.with_index_map(
        y.index_map.reshape([shape[axis] for axis in order]).transpose(np.argsort(order)),
        x.time_axis,
    )


@register_operator("MatMul")
def convert_matmul(op: Operation) -> Tensor:
    a_rank, b_rank = map(_get_rank, op.operands)
    rows, columns = ["row"][: a_rank - 1], ["column"][: b_rank - 1]
    labels = [*range(2 - a_rank, 0), *rows, "inner"], [*range(2 - b_rank, 0), "inner", *columns]
    return _contract_operands(
        op.layers, op.operands, labels, [*range(2 - max(a_rank, b_rank), 0), *rows, *columns]
    )


@register_operator("Gemm")
def convert_gemm(op: Operation) -> Tensor:
    a, b, *bias = op.operands
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        raise Error("Only the bias C is streamed; expected a streamed A or B.")
    rows: list[Hashable] = [*range(_get_rank(a) - 1)]
    a_labels = [*rows[:-1], "inner", *rows[-1:]] if op.get("transA") else [*rows, "inner"]
    b_labels = ["column", "inner"] if op.get("transB") else ["inner", "column"]
    y = _contract_operands(op.layers, (a, b), (a_labels, b_labels), [*rows, "column"])
    alpha, beta = op.get("alpha"), op.get("beta")
    return op.layers.apply_elementwise(
        lambda y, letter=0.0: y * alpha + letter * beta, y, *(bias if beta else [])
    )


@register_operator("Einsum")
def convert_einsum(op: Operation) -> Tensor:
    terms, arrow, result = op.get("equation").replace(" ", "").partition("->")

    def parse_labels(term: str, rank: int) -> list[Hashable]:
        prefix, ellipsis, suffix = term.partition("...")
        return [*prefix, *range(len(prefix + suffix) - rank if ellipsis else 0, 0), *suffix]

    labels = [
        parse_labels(term, _get_rank(x))
        for term, x in zip(terms.split(","), op.operands, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(
            sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1)
        )
    ellipsis_rank = len(
        {label for operand_labels in labels for label in operand_labels if isinstance(label, int)}
    )
    output_labels = parse_labels(result, len(result.replace("...", "")) + ellipsis_rank)
    if len(labels) > 2 or any(
        len(set(operand_labels)) < len(operand_labels)
        for operand_labels in (*labels, output_labels)
    ):
        raise Error(
            f"equation is {op.get('equation')!r}; "
            "expected at most two operands and no repeated label in a term."
        )
    if len(labels) == 2:
        return _contract_operands(op.layers, op.operands, labels, output_labels)
    order = [*output_labels, *(label for label in labels[0] if label not in output_labels)]
    x = op.x.transpose([labels[0].index(label) for label in order])
    summed_axes = x.normalize_feature_axes(range(len(output_labels), x.rank), "sums")
    return op.layers.reduce_axes("add", x, summed_axes).squeeze(summed_axes) if summed_axes else x
