"""Operators that slice, gather, split or concatenate tensors."""

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Ints
from nnet3c.errors import Error
from nnet3c.importers.onnx.length_samples import DECLARED_INDEX, Array, ShapeMismatchError
from nnet3c.importers.onnx.operation import Operation, TensorSequence, Value
from nnet3c.importers.onnx.operators.registry import register_operator
from nnet3c.importers.onnx.operators.shapes import require_constant_size
from nnet3c.importers.onnx.tensors import OverTimeError, Tensor


@register_operator("Slice")
def convert_slice(op: Operation) -> Tensor:
    x, starts, ends = op.x, op.get_sizes("starts"), op.get_sizes("ends")
    axes = op.get_axes("axes", x.rank, range(len(starts)))
    steps = op.get_integers("steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if axis == x.time_axis:
            x = _slice_time(op, x, start, end, step)
        else:
            # With a negative step, ONNX clamps start to 0, where Python selects nothing.
            first = max(require_constant_size(op, start), -x.index_map.shape[axis])
            x = x.with_index_map(
                x.index_map[
                    (slice(None),) * axis + (slice(first, require_constant_size(op, end), step),)
                ]
            )
    return x


def _slice_time(op: Operation, x: Tensor, start: Ints, end: Ints, step: int) -> Tensor:
    length_samples, row_counts = op.layers.length_samples, x.view.row_counts
    if step < 1:
        raise Error(
            f"steps is {step} on the time axis; "
            "expected at least 1. Reversing time needs the last frame first."
        )
    if length_samples.declared_length and (last := length_samples.get_constant(end)) is not None:
        if last >= min(row_counts[DECLARED_INDEX], length_samples.declared_length // x.view.stride):
            # `last` is the exporter's example length.
            end = row_counts - max(0, row_counts[DECLARED_INDEX] - last)
    start, end = (
        np.clip(np.where(bound < 0, bound + row_counts, bound), 0, row_counts)
        for bound in (start, end)
    )
    longest, half = length_samples.reference_indexes
    first, dropped_counts = int(start[longest]), row_counts - end
    is_proportional = (
        start[half] != first
        or abs(dropped_counts[longest] - dropped_counts[half]) > limits.MAX_TIME_OFFSET.maximum
    )
    if is_proportional or length_samples.is_ever_true((start != first) & (end > start)):
        raise Error(
            "starts and ends select a fixed number or a fraction of the frames; "
            "expected fixed offsets from the first and last frame."
        )
    if first or step > 1 or length_samples.is_ever_true(dropped_counts > 0):
        op.axis_roles.add("time")
    return x.crop_time(first, -((first - end) // limits.MAX_STRIDE.check(step)), step)


@register_operator("Split")
def convert_split(op: Operation) -> list[Tensor]:
    (axis,) = op.x.normalize_feature_axes(op.get_axes("axis", op.x.rank), "splits")
    size, count = op.x.index_map.shape[axis], op.output_count
    equal_sizes = np.diff(np.minimum(np.arange(count + 1) * -(-size // count), size)).tolist()
    if (
        sum(sizes := op.get_integers("split") or equal_sizes) != size
        or min(sizes) < 0
        or len(sizes) != count
    ):
        raise ShapeMismatchError(
            f"split is {sizes}; expected {count} non-negative sizes that sum to {size}."
        )
    return [
        op.x.with_index_map(index_map)
        for index_map in np.split(op.x.index_map, np.cumsum(sizes)[:-1], axis)
    ]


@register_operator("SplitToSequence")
def convert_split_to_sequence(op: Operation) -> TensorSequence:
    x, sizes = op.operands[0], op.get("split")
    array = x.index_map if isinstance(x, Tensor) else x
    (axis,) = op.get_axes("axis", array.ndim)
    if isinstance(x, Tensor) and axis == x.time_axis:
        raise Error(
            f"axis is {axis}, the time axis, as in an unrolled recurrence. Export with "
            "dynamo=False."
        )
    if sizes is not None and sizes.ndim:
        ends = np.cumsum(sizes)[:-1]
    else:
        ends = np.arange(0, array.shape[axis], 1 if sizes is None else sizes)[1:]
    limits.MAX_OPERAND_COUNT.check(len(ends))
    sections = np.split(array, ends, axis)
    squeezed_axes = (axis,) if sizes is None and not op.get("keepdims") else ()
    if isinstance(x, Tensor):
        return TensorSequence(
            [x.with_index_map(section).squeeze(squeezed_axes) for section in sections]
        )
    return TensorSequence([section.squeeze(squeezed_axes) for section in sections])


@register_operator("SequenceAt")
def convert_sequence_at(op: Operation) -> Value:
    if not isinstance(sequence := op.inputs[0], TensorSequence):
        raise ShapeMismatchError("input_sequence is a tensor; expected a sequence.")
    return sequence.items[op.get_integers("position")[0]]


@register_operator("Gather")
def convert_gather(op: Operation) -> Tensor:
    x = op.x
    (axis,) = op.get_axes("axis", op.x.rank)
    if axis == x.time_axis:
        raise Error(f"axis is {axis}, the time axis; gathering single frames cannot be streamed.")
    indices = op.get("indices")
    limits.MAX_DIM.check(x.index_map.size // x.index_map.shape[axis] * indices.size)
    return x.with_index_map(
        x.index_map.take(indices, axis), x.time_axis + (indices.ndim - 1) * (axis < x.time_axis)
    )


@register_operator("Concat")
def convert_concat(op: Operation) -> Tensor:
    layers = op.layers
    operands = [operand for operand in op.operands if isinstance(operand, Tensor) or operand.size]
    x = next(operand for operand in operands if isinstance(operand, Tensor))
    (axis,) = op.get_axes("axis", x.rank)
    if axis == x.time_axis:
        return _concatenate_over_time(op, x, operands)
    limits.MAX_DIM.check(
        sum(operand.index_map.size for operand in operands if isinstance(operand, Tensor))
    )
    tensors = layers.align_tensors(
        operand
        if isinstance(operand, Tensor)
        else layers.broadcast_over_time(
            layers.collapse_time_axis(operand, x), x.view.row_counts, x.time_axis, x.view.stride
        )
        for operand in operands
    )
    limits.MAX_DIM.check(sum(operand.index_map.size for operand in tensors))
    return tensors[0].with_index_map(
        np.concatenate([operand.index_map for operand in tensors], axis)
    )


def _concatenate_over_time(op: Operation, x: Tensor, operands: list[Tensor | Array]) -> Tensor:
    """Converts a concatenation of `x` and constants over time to padding."""
    op.axis_roles.add("time")
    constants = [operand for operand in operands if not isinstance(operand, Tensor)]
    fills = {value for operand in constants for value in np.unique(operand)[:2].tolist()}
    if len(constants) < len(operands) - 1:
        raise OverTimeError("joins sequences")
    if len(fills) > 1:
        raise Error(
            f"The constant frames contain the values {sorted(fills)}; expected a single value."
        )
    position = [operand is x for operand in operands].index(True)
    sizes = [operand.shape[x.time_axis] for operand in constants]
    return op.layers.pad_time(
        x, sum(sizes[:position]), sum(sizes[position:]), float(next(iter(fills), 0))
    )
