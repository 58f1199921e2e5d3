"""Sliding windows over time and other axes, shared by convolution and pooling."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnet3c import limits
from nnet3c.arrays import Ints
from nnet3c.errors import Error
from nnet3c.importers.onnx.length_samples import DECLARED_INDEX, ShapeMismatchError
from nnet3c.importers.onnx.operation import Operation
from nnet3c.importers.onnx.tensors import Tensor
from nnet3c.network.rows import ZEROS

IGNORED_PADDING = ZEROS - 1
"""The index map entry for padding that a maximum must ignore."""


@dataclass(frozen=True, eq=False)
class Window:
    """A sliding window along `axis`. `right` and `overhang` have one value per length sample."""

    axis: int
    size: int
    dilation: int
    step: int
    left: int
    right: Ints
    overhang: Ints
    """The extra right padding that `ceil_mode` adds for the last window."""

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def parse_windows(op: Operation, kernel: list[int]) -> list[Window]:
    """Returns a Window per axis of `kernel`, from the validated attributes of `op`."""
    x = op.x
    length_samples = op.layers.length_samples
    count = len(kernel)
    mode = op.get_choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    if x.rank != count + 2 or not count:
        raise ShapeMismatchError(
            f"The kernel has shape {kernel} and the input has {x.rank} axes; "
            "expected one kernel axis per input axis after the first two, and at least one."
        )
    if x.time_axis != 1:
        op.axis_roles.add("time" if x.time_axis else "batch")
    kernel = op.get_integer_vector("kernel_shape", count, 1, kernel)
    dilations = op.get_integer_vector("dilations", count, 1, [1] * count)
    strides = op.get_integer_vector("strides", count, 1, [1] * count)
    pads = [0] * 2 * count
    if mode == "NOTSET":
        pads = op.get_integer_vector("pads", 2 * count, 0, pads)
    windows = []
    for axis, size, dilation, step, left, right in zip(
        range(2, x.rank), kernel, dilations, strides, pads[:count], pads[count:], strict=True
    ):
        span = (size - 1) * dilation + 1
        right_pads = length_samples.broadcast_value(limits.MAX_TIME_OFFSET.check(right))
        limits.MAX_TIME_OFFSET.check(max(left, span - 1, step))
        if mode.startswith("SAME"):
            sizes = (
                x.view.row_counts
                if axis == x.time_axis
                else length_samples.broadcast_value(x.index_map.shape[axis])
            )
            total = np.maximum(span - 1 - (sizes - 1) % step, 0)
            left = _require_constant_padding(op, (total + (mode == "SAME_LOWER")) // 2)
            right_pads = total - left
        # The last window must start within the input or the padding on its left.
        overhang = np.clip(span - 1 - right_pads, 0, step - 1) * bool(
            op.get("ceil_mode") and not mode.startswith("SAME")
        )
        windows.append(Window(axis, size, dilation, step, left, right_pads, overhang))
    return windows


def _require_constant_padding(op: Operation, left_pads: Ints) -> int:
    """Returns the single left padding in `left_pads`.

    If it varies, fixes the input length at the declared one.
    """
    length_samples = op.layers.length_samples
    if length_samples.declared_length and length_samples.get_constant(left_pads) is None:
        length_samples.restrict_lengths(left_pads == left_pads[DECLARED_INDEX])
        length_samples.requires_declared_length = True
    if (left := length_samples.get_constant(left_pads)) is None:
        raise Error(
            f"auto_pad is {op.get('auto_pad')!r}, so the left padding depends on the final "
            "length. Export with explicit pads."
        )
    return left


def extract_patches(
    op: Operation, x: Tensor, windows: list[Window], for_maximum: bool = False
) -> Tensor:
    """Returns `x` with an additional axis per window.

    Padding is zeros or, with `for_maximum`, values that a maximum ignores.
    """
    for window in windows:
        if window.axis == x.time_axis:
            x = op.layers.pad_time(
                x, window.left, window.right + window.overhang, -np.inf if for_maximum else 0.0
            )
    for window in windows:
        if window.axis == x.time_axis:
            x = x.unfold_time(window.size, window.dilation, window.step)
            continue
        widths = [(0, 0)] * x.rank
        widths[window.axis] = window.left, int(window.right[0] + window.overhang[0])
        length = x.index_map.shape[window.axis] + sum(widths[window.axis])
        size = (
            x.index_map.size
            // x.index_map.shape[window.axis]
            * max(length, window.size * length // window.step)
        )
        limits.MAX_PATCH_VALUE_COUNT.check(size)
        index_map = np.pad(
            x.index_map, widths, constant_values=IGNORED_PADDING if for_maximum else ZEROS
        )
        index_map = sliding_window_view(index_map, window.span, window.axis)[
            ..., :: window.dilation
        ]
        x = x.with_index_map(
            index_map[(slice(None),) * window.axis + (slice(None, None, window.step),)]
        )
    op.layers.budget.record_computed(limits.MAX_PATCH_VALUE_COUNT.check(x.index_map.size))
    return x
