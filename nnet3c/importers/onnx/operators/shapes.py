"""Operators that transpose, reshape or repeat a tensor."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Ints
from nnet3c.errors import Error
from nnet3c.importers.onnx.length_samples import DECLARED_INDEX, ShapeMismatchError
from nnet3c.importers.onnx.operation import Operation
from nnet3c.importers.onnx.operators.registry import register_operator
from nnet3c.importers.onnx.tensors import Tensor


def _format_time_axis_error(x: Tensor, shape: Sequence[int | None]) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in shape)
    return (
        f"The output shape [{sizes}] does not preserve time (input axis {x.time_axis}) as one axis."
    )


def require_constant_size(op: Operation, sizes: Ints) -> int:
    if (size := op.layers.length_samples.get_constant(sizes)) is None:
        raise Error(
            f"A feature axis has a size from {sizes.min()} to {sizes.max()}, depending on the "
            "sequence length; expected a constant."
        )
    return size


@register_operator("Transpose")
def convert_transpose(op: Operation) -> Tensor:
    permutation = op.get_axes("perm", op.x.rank, range(op.x.rank)[::-1])
    if len(permutation) != op.x.rank:
        raise ShapeMismatchError(f"perm is {permutation}; expected {op.x.rank} axes.")
    return op.x.transpose(permutation)


@register_operator("Unsqueeze")
def convert_unsqueeze(op: Operation) -> Tensor:
    rank = limits.MAX_TENSOR_RANK.check(op.x.rank + len(op.get_integers("axes")))
    return op.x.unsqueeze(op.get_axes("axes", rank))


@register_operator("Squeeze")
def convert_squeeze(op: Operation) -> Tensor:
    unit_axes = [
        axis
        for axis, size in enumerate(op.x.index_map.shape)
        if size == 1 and axis != op.x.time_axis
    ]
    return op.x.squeeze(op.get_axes("axes", op.x.rank, unit_axes))


@register_operator("Flatten")
def convert_flatten(op: Operation) -> Tensor:
    x, shape = op.x, op.x.index_map.shape
    if not -x.rank <= (axis := op.get("axis")) <= x.rank:
        cause = f"axis is {axis}; expected an integer from {-x.rank} to {x.rank}."
        raise ShapeMismatchError(cause)
    sizes = [math.prod(shape[:axis]), math.prod(shape[axis:])]
    time_axis = int(x.time_axis >= len(shape[:axis]))
    if sizes[time_axis] > 1:
        raise Error(_format_time_axis_error(x, sizes))
    return x.with_index_map(x.index_map.reshape(sizes), time_axis)


@register_operator("Reshape")
def convert_reshape(op: Operation) -> Tensor:
    """Converts Reshape, which may also stack consecutive frames into the axes after time."""
    x = op.x
    length_samples = op.layers.length_samples
    sizes = op.get_sizes("shape").copy()
    row_counts, leading_size = x.view.row_counts, math.prod(x.index_map.shape[: x.time_axis])
    limits.MAX_TENSOR_RANK.check(len(sizes))
    for axis, size in enumerate(sizes):
        if length_samples.get_constant(size) == 0 and not op.get("allowzero"):
            size[:] = row_counts if axis == x.time_axis else x.index_map.shape[axis]
    constant_sizes = [length_samples.get_constant(size) for size in sizes]
    if None not in constant_sizes and (length_samples.declared_length or -1 not in constant_sizes):
        return _reshape_fixed_length(
            x, [size or 0 for size in constant_sizes], length_samples.declared_length is not None
        )
    if -1 in constant_sizes:
        known_size = -sizes.prod(axis=0)
        sizes[constant_sizes.index(-1)] = row_counts * x.index_map.size // np.maximum(known_size, 1)
    is_size_equal = sizes.prod(axis=0) == row_counts * x.index_map.size
    dynamic_axes = [
        axis for axis, size in enumerate(sizes) if length_samples.get_constant(size) is None
    ]
    shape = [
        1 if axis in dynamic_axes else require_constant_size(op, size)
        for axis, size in enumerate(sizes)
    ]
    frames_per_row, remainder = divmod(math.prod(shape), x.index_map.size)
    if (
        len(dynamic_axes) != 1
        or remainder
        or frames_per_row < 1
        or math.prod(shape[: dynamic_axes[0]]) != leading_size
    ):
        raise Error(_format_time_axis_error(x, constant_sizes))
    if not length_samples.is_always_true(is_size_equal | (row_counts % frames_per_row > 0)):
        raise ShapeMismatchError(_format_time_axis_error(x, constant_sizes))
    if frames_per_row > 1:
        op.axis_roles.add("time")
        x = x.unfold_time(frames_per_row, 1, frames_per_row)
        x = x.with_index_map(np.moveaxis(x.index_map, -1, x.time_axis))
    return x.with_index_map(x.index_map.reshape(shape), dynamic_axes[0])


def _reshape_fixed_length(x: Tensor, shape: list[int], is_declared: bool) -> Tensor:
    """Reshapes `x` to a `shape` that contains the exporter's example length.

    The axis of that size is the time axis.
    """
    row_count = (
        int(x.view.row_counts[DECLARED_INDEX])
        if is_declared
        else math.prod(shape) // x.index_map.size
    )
    shape = [
        row_count * x.index_map.size // -math.prod(shape) if size == -1 else size for size in shape
    ]
    for axis, size in enumerate(shape):
        if size == row_count and math.prod(shape[:axis]) == math.prod(
            x.index_map.shape[: x.time_axis]
        ):
            return x.with_index_map(
                x.index_map.reshape([*shape[:axis], 1, *shape[axis + 1 :]]), axis
            )
    raise Error(_format_time_axis_error(x, shape))


@register_operator("Expand", "Tile", "ConstantOfShape")
def convert_repeat(op: Operation) -> Tensor:
    length_samples = op.layers.length_samples
    sizes = op.get_sizes(
        {"Expand": "shape", "Tile": "repeats", "ConstantOfShape": "input"}[op.type]
    )
    x = op.inputs[0]
    if op.type == "ConstantOfShape":
        x = op.get("value", np.zeros(1)).reshape(())
    if not isinstance(x, Tensor | np.ndarray):
        raise Error(
            "Input 0 is data that depends on the length of the sequence; expected a constant or "
            "a streamed tensor."
        )
    rank = limits.MAX_TENSOR_RANK.check(
        max(len(sizes), x.rank if isinstance(x, Tensor) else x.ndim)
    )
    sizes = np.vstack([length_samples.broadcast_value(np.ones(rank - len(sizes), np.int64)), sizes])
    if isinstance(x, Tensor):
        x = x.expand_to_rank(rank)
        time_axis, array, row_counts = x.time_axis, x.index_map, x.view.row_counts
        has_same_length = length_samples.is_always_true(sizes[time_axis] == row_counts) or (
            length_samples.declared_length
            and length_samples.get_constant(sizes[time_axis]) == row_counts[DECLARED_INDEX]
        )
        if length_samples.get_constant(sizes[time_axis]) != 1 and not (
            has_same_length and op.type == "Expand"
        ):
            raise ShapeMismatchError(
                f"The output's time axis ({time_axis}) repeats the sequence or has another "
                "length; expected the input's length."
            )
    else:
        time_axis = [length_samples.get_constant(size) for size in sizes].index(None)
        array = x.reshape((1,) * (rank - x.ndim) + x.shape)
        if array.shape[time_axis] > 1:
            raise Error(
                f"The constant has size {array.shape[time_axis]} on axis {time_axis}, which is "
                "repeated by the length of the sequence; expected size 1."
            )
    counts = [
        1 if axis == time_axis else require_constant_size(op, size)
        for axis, size in enumerate(sizes)
    ]
    shape = (
        [a * b for a, b in zip(counts, array.shape)]
        if op.type == "Tile"
        else np.broadcast_shapes(counts, array.shape)
    )
    limits.MAX_DIM.check(math.prod(max(1, size) for size in shape))
    array = np.tile(array, counts) if op.type == "Tile" else np.broadcast_to(array, shape)
    if isinstance(x, Tensor):
        return replace(x, index_map=array)
    return op.layers.broadcast_over_time(
        array, sizes[time_axis], time_axis, length_samples.estimate_stride(sizes[time_axis])
    )
