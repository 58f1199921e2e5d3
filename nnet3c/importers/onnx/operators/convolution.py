"""Conv, over time and any other axes."""

import math

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Floats
from nnet3c.errors import Error
from nnet3c.importers.onnx.length_samples import ShapeMismatchError
from nnet3c.importers.onnx.operation import Operation
from nnet3c.importers.onnx.operators.registry import register_operator
from nnet3c.importers.onnx.operators.sliding_windows import (
    extract_patches,
    parse_windows,
)
from nnet3c.importers.onnx.tensors import Tensor
from nnet3c.network import expressions as ex


@register_operator("Conv")
def convert_conv(op: Operation) -> Tensor:
    layers = op.layers
    weights = op.get("W")
    if op.x.time_axis == 1:
        raise Error("The time axis is the channel axis (1); expected a spatial axis.")
    filter_count, depth, *kernel = weights.shape
    if (kernel_shape := op.get_integers("kernel_shape", kernel)) != kernel:
        raise ShapeMismatchError(f"kernel_shape is {kernel_shape}; expected {kernel}, as in W.")
    windows = parse_windows(op, kernel)
    batch_size, channel_count, *_ = op.x.index_map.shape
    if (group_count := op.get("group")) < 1 or filter_count % group_count:
        raise ShapeMismatchError(
            f"group is {group_count}; expected a positive divisor of {filter_count} filters."
        )
    if channel_count != depth * group_count:
        raise ShapeMismatchError(
            f"The input has {channel_count} channels; expected {depth * group_count}, from "
            f"group={group_count} and W of shape {weights.shape}."
        )
    x = extract_patches(op, layers.make_contiguous(op.x, [1]), windows)
    spatial_shape = x.index_map.shape[2 : 2 + len(kernel)]
    index_map = x.index_map.reshape(batch_size, group_count, depth, math.prod(spatial_shape), -1)
    weights = weights.reshape(group_count, filter_count // group_count, -1)
    bias = op.get("B", np.zeros(filter_count)).reshape(group_count, -1).astype(np.float64)
    if depth == 1 < group_count:
        y = _convolve_depthwise(op, x.with_index_map(index_map[None], 0), weights, bias)
        return y.with_index_map(
            y.index_map.reshape(batch_size, filter_count, *spatial_shape), x.time_axis
        )
    index_map = index_map.transpose(1, 0, 3, 2, 4).reshape(1, group_count, -1, weights.shape[2])
    y = layers.multiply_matrix(x.with_index_map(index_map, 0), weights, bias)
    index_map = y.index_map.reshape(
        group_count, batch_size, -1, filter_count // group_count
    ).transpose(1, 0, 3, 2)
    return y.with_index_map(
        index_map.reshape(batch_size, filter_count, *spatial_shape), x.time_axis
    )


def _convolve_depthwise(op: Operation, x: Tensor, weights: Floats, bias: Floats) -> Tensor:
    """Returns the depthwise convolution of `x`, of shape [time, batch, channel, 1, position, tap].

    Each channel's filters replace the axis of size 1.
    """
    count = limits.MAX_OPERAND_COUNT.check(weights.shape[2])

    def sum_weighted_taps(total: ex.Expr, *factors: ex.Expr) -> ex.Expr:
        terms = [a * b for a, b in zip(factors[:count], factors[count:])]
        sums = []
        for start in range(0, count, 8):  # Short chains become fused multiply-adds.
            sums.append(
                sum(
                    terms[start + 1 : start + 8],
                    terms[start] + total if not start else terms[start],
                )
            )
        return ex.combine_terms("add", sums)

    taps = np.moveaxis(weights, 2, 0)[..., None, None]
    return op.layers.apply_elementwise(
        sum_weighted_taps, bias[..., None, None], *x.unstack([5]), *taps
    )
