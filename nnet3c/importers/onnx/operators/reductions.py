"""Reduce operators and global pooling, over axes other than time."""

import math
from collections.abc import Callable, Sequence

from nnet3c.importers.onnx.operation import Operation
from nnet3c.importers.onnx.operators.elementwise import FLOAT32_MAX, absolute, clip, negative
from nnet3c.importers.onnx.operators.registry import register_operator
from nnet3c.importers.onnx.tensors import Tensor
from nnet3c.network import expressions as ex
from nnet3c.network.expressions import Expr

Function = Callable[[Expr], Expr]


def _square(x: Expr) -> Expr:
    return x * x


# The element-wise prologue, the reduction function and the epilogue.
_REDUCTIONS: dict[str, tuple[Function | None, ex.Function, Function | None]] = {
    "ReduceL1": (absolute, "add", None),
    "ReduceL2": (_square, "add", ex.sqrt),
    "ReduceLogSum": (None, "add", ex.log),
    "ReduceMax": (None, "max", None),
    "ReduceMin": (negative, "max", negative),
    "ReduceProd": (None, "mul", None),
    "ReduceSum": (None, "add", None),
    "ReduceSumSquare": (_square, "add", None),
}


def _log_sum_exp(x: Expr) -> Expr:
    row_maximum = clip(ex.row_max(x), -FLOAT32_MAX, FLOAT32_MAX)
    return ex.log(ex.row_sum(ex.exp(x - row_maximum))) + row_maximum


def build_reduction(op: Operation, op_type: str, axes: Sequence[int]) -> Tensor:
    layers, x = op.layers, op.x
    if op_type == "ReduceLogSumExp":
        return layers.apply_along_axes(_log_sum_exp, x, axes, reduces=True)
    if op_type == "ReduceMean":
        count = math.prod(x.index_map.shape[axis] for axis in axes)
        return layers.apply_elementwise(
            lambda y: y * (1 / count), layers.reduce_axes("add", x, axes)
        )
    prologue, function, epilogue = _REDUCTIONS[op_type]
    y = layers.reduce_axes(function, layers.apply_elementwise(prologue, x) if prologue else x, axes)
    return layers.apply_elementwise(epilogue, y) if epilogue else y


@register_operator(*_REDUCTIONS, "ReduceMean", "ReduceLogSumExp")
def convert_reduce(op: Operation) -> Tensor:
    default_axes = () if op.get("noop_with_empty_axes") else range(op.x.rank)
    axes = op.x.normalize_feature_axes(op.get_axes("axes", op.x.rank) or default_axes, "reduces")
    y = build_reduction(op, op.type, axes)
    return y if op.get("keepdims") else y.squeeze(axes)


@register_operator("GlobalAveragePool", "GlobalMaxPool")
def convert_global_pool(op: Operation) -> Tensor:
    axes = op.x.normalize_feature_axes(range(2, op.x.rank), "pools")
    return build_reduction(op, "ReduceMax" if op.type == "GlobalMaxPool" else "ReduceMean", axes)
