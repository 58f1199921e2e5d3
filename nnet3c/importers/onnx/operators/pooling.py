"""MaxPool and AveragePool, over time and any other axes."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnet3c.arrays import Floats
from nnet3c.errors import Error
from nnet3c.importers.onnx.operation import Operation
from nnet3c.importers.onnx.operators.registry import register_operator
from nnet3c.importers.onnx.operators.sliding_windows import (
    IGNORED_PADDING,
    Window,
    extract_patches,
    parse_windows,
)
from nnet3c.importers.onnx.tensors import Tensor
from nnet3c.network import expressions as ex


@register_operator("MaxPool", "AveragePool")
def convert_pool(op: Operation) -> Tensor:
    layers = op.layers
    windows = parse_windows(op, op.get_integers("kernel_shape"))
    for window in windows:
        if (
            padding := max(window.left, int(window.right[layers.length_samples.valid].max()))
        ) >= window.span:
            raise Error(
                f"pads is {padding} on axis {window.axis}; "
                f"expected less than the span, {window.span}."
            )
    window_axes = tuple(range(op.x.rank, op.x.rank + len(windows)))
    x = extract_patches(op, op.x, windows, for_maximum=op.type == "MaxPool")
    if op.type == "MaxPool":
        if IGNORED_PADDING in (valid_index := x.index_map.max(window_axes, keepdims=True)):
            raise Error(
                f"With pads={op.get_integers('pads')}, a pooling window contains only padding."
            )
        # Repeating a valid element does not change a maximum.
        x = x.with_index_map(np.where(x.index_map == IGNORED_PADDING, valid_index, x.index_map))
        return layers.reduce_axes("max", x, window_axes).squeeze(window_axes)
    y = layers.reduce_axes("add", x, window_axes).squeeze(window_axes)
    for window in windows:
        y = layers.apply_elementwise(
            lambda total, scale: total * scale, y, _compute_average_scale(op, window, y.rank)
        )
    return y


def _compute_average_scale(op: Operation, window: Window, rank: int) -> Tensor | Floats:
    """Returns the reciprocal of the number of elements that each `window` averages."""
    layers, x = op.layers, op.x
    left, right, counted_padding = (
        window.left,
        window.right + window.overhang,
        layers.length_samples.broadcast_value(0),
    )
    if op.get("count_include_pad"):
        left, right, counted_padding = 0, window.overhang, window.left + window.right
    if not left and not layers.length_samples.is_ever_true(right > 0):
        return np.array(1 / window.size)
    if window.axis != x.time_axis:
        ones = np.pad(
            np.ones(x.index_map.shape[window.axis] + counted_padding[0]), (left, right[0])
        )
        counts = sliding_window_view(ones, window.span)[:: window.step, :: window.dilation].sum(
            axis=1
        )
        return np.reshape(1 / counts, [-1] + [1] * (rank - 1 - window.axis))
    mask = layers.broadcast_over_time(
        np.ones([1] * rank), x.view.row_counts + counted_padding, x.time_axis, x.view.stride
    )
    mask = layers.pad_time(mask, left, right).unfold_time(window.size, window.dilation, window.step)
    count = layers.reduce_axes("add", mask, [rank]).squeeze([rank])
    return layers.apply_elementwise(
        lambda count: ex.apply_function("div", 1.0, ex.maximum(count, 1.0)), count
    )
