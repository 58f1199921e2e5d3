"""Softmax and the normalization operators, over axes other than time."""

from collections.abc import Sequence

import numpy as np

from nnet3c.errors import Error
from nnet3c.importers.onnx.length_samples import Array
from nnet3c.importers.onnx.operation import Operation
from nnet3c.importers.onnx.operators.reductions import build_reduction
from nnet3c.importers.onnx.operators.registry import register_operator
from nnet3c.importers.onnx.tensors import OverTimeError, Tensor
from nnet3c.network import expressions as ex
from nnet3c.network.components.elementwise import log_softmax, softmax
from nnet3c.network.expressions import Expr


def _get_trailing_axes(op: Operation) -> range:
    return range(op.get_axes("axis", op.x.rank)[0], op.x.rank)


@register_operator("Softmax", "LogSoftmax")
def convert_softmax(op: Operation) -> Tensor:
    axes = op.x.normalize_feature_axes(
        op.get_axes("axis", op.x.rank) if op.opset >= 13 else _get_trailing_axes(op),
        "takes a softmax",
    )
    return op.layers.apply_along_axes(softmax if op.type == "Softmax" else log_softmax, op.x, axes)


def _compute_mean(row: Expr) -> Expr:
    return ex.row_sum(row) * (1 / row.width)


def _compute_inverse_rms(op: Operation, row: Expr) -> Expr:
    return ex.apply_function("div", 1.0, ex.sqrt(_compute_mean(row * row) + op.get("epsilon")))


def _normalize_axes(
    op: Operation, x: Tensor, axes: Sequence[int], subtract_mean: bool = True
) -> Tensor:
    def normalize_row(row: Expr) -> Expr:
        row = row - _compute_mean(row) if subtract_mean else row
        return row * _compute_inverse_rms(op, row)

    return op.layers.apply_along_axes(
        normalize_row, x, x.normalize_feature_axes(axes, "normalises")
    )


def _scale_and_shift(op: Operation, x: Tensor, scale: Array, offset: Array) -> Tensor:
    return op.layers.apply_elementwise(lambda x, a, b: x * a + b, x, scale, offset)


def _reshape_per_channel(x: Tensor, values: Array) -> Array:
    if x.time_axis == 1:
        raise Error("The time axis is the channel axis (1); expected a spatial axis.")
    return values.astype(np.float64).reshape(-1, *[1] * (x.rank - 2))


@register_operator("LayerNormalization", "RMSNormalization")
def convert_layer_norm(op: Operation) -> list[Tensor]:
    layers, x = op.layers, op.x
    axes = _get_trailing_axes(op)
    y = _normalize_axes(op, x, axes, subtract_mean=op.type == "LayerNormalization")
    y = layers.apply_elementwise(lambda x, a, b=0.0: x * a + b, y, *op.operands[1:])
    if op.output_count == 1:
        return [y]
    inverse = layers.apply_along_axes(
        lambda row: _compute_inverse_rms(op, row - _compute_mean(row)), x, axes, reduces=True
    )
    return [y, layers.apply_along_axes(_compute_mean, x, axes, reduces=True), inverse]


@register_operator("InstanceNormalization")
def convert_instance_norm(op: Operation) -> Tensor:
    y = _normalize_axes(op, op.x, range(2, op.x.rank))
    return _scale_and_shift(
        op, y, *(_reshape_per_channel(y, op.get(name)) for name in ("scale", "B"))
    )


@register_operator("GroupNormalization")
def convert_group_norm(op: Operation) -> Tensor:
    x = op.x
    batch_size, channel_count, *spatial_shape = x.index_map.shape
    if x.time_axis:
        raise OverTimeError("normalises")
    if (group_count := op.get("num_groups")) < 1 or channel_count % group_count:
        raise Error(f"num_groups is {group_count}; expected a positive divisor of {channel_count}.")
    y = _normalize_axes(op, x.with_index_map(x.index_map.reshape(batch_size, group_count, -1)), [2])
    y = y.with_index_map(y.index_map.reshape(batch_size, channel_count, *spatial_shape))
    # Before opset 21 there is a value for each group.
    vectors = (
        op.get(name).repeat(channel_count // op.get(name).size) for name in ("scale", "bias")
    )
    return _scale_and_shift(op, y, *(_reshape_per_channel(y, vector) for vector in vectors))


@register_operator("BatchNormalization")
def convert_batch_norm(op: Operation) -> Tensor:
    for name, expected in (("training_mode", 0), ("spatial", 1)):
        if bool(value := op.get(name, expected)) != expected:
            raise Error(f"{name} is {value}; expected {expected}. Export after model.eval().")
    if op.output_count > 1:
        raise Error(
            f"The node has {op.output_count} outputs; expected 1. Export after model.eval()."
        )
    names = ("scale", "B", *(("input_mean", "input_var") if op.opset >= 14 else ("mean", "var")))
    scale, offset, mean, variance = (_reshape_per_channel(op.x, op.get(name)) for name in names)
    scale = scale / np.sqrt(variance + op.get("epsilon"))
    return _scale_and_shift(op, op.x, scale, offset - mean * scale)


@register_operator("LpNormalization")
def convert_lp_norm(op: Operation) -> Tensor:
    axes = op.x.normalize_feature_axes(op.get_axes("axis", op.x.rank), "normalises")
    norm = build_reduction(op, {1: "ReduceL1", 2: "ReduceL2"}[op.get_choice("p", (1, 2))], axes)
    return op.layers.apply_elementwise(
        lambda x, size: ex.select_if_positive(size, x / size), op.x, norm
    )
