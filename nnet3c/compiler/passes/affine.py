"""Folds chains of constant scales and offsets."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.compiler.graph import Graph
from nnet3c.network import expressions as ex
from nnet3c.network.evaluate import UFUNCS

ONE, ZERO = np.ones(1), np.zeros(1)


class Affine(NamedTuple):
    """base * scale + offset, or only `offset` if `base` is None."""

    base: ex.Expr | None
    scale: Floats = ONE
    offset: Floats = ZERO

    def to_expression(self, width: int) -> ex.Expr:
        if self.base is None:
            return ex.constant(np.broadcast_to(self.offset, width))
        expr = self.base
        if expr.width < width or np.any(self.scale != 1):
            expr = expr * (np.broadcast_to(self.scale, width) if expr.width < width else self.scale)
        return expr + self.offset if self.offset.any() else expr


def decompose_affine(expr: ex.Expr) -> Affine:
    """Splits the outermost constant scales and offsets from `expr`."""
    if isinstance(expr, ex.Constant):
        return Affine(None, ZERO, expr.values)
    if isinstance(expr, ex.Apply) and expr.function in ("add", "sub", "mul"):
        first, second = expr.args
        if expr.function != "sub" and isinstance(first, ex.Constant):
            first, second = second, first
        if isinstance(second, ex.Constant):
            base, scale, offset = decompose_affine(first)
            with np.errstate(all="ignore"):
                scale = scale * second.values if expr.function == "mul" else scale
                offset = UFUNCS[expr.function](offset, second.values)
            if _fits_float32(scale) and _fits_float32(offset):
                return Affine(base, scale, offset)
    return Affine(expr)


def _fits_float32(values: Floats) -> bool:
    """Returns whether the folded constants `values` neither overflow nor underflow in float32."""
    magnitudes = np.abs(values[values != 0])
    float_info = np.finfo(np.float32)
    return bool(np.all((magnitudes >= float_info.smallest_normal) & (magnitudes <= float_info.max)))


def fold_constants(graph: Graph) -> Graph:
    """Reduces each chain of constant scales and offsets to one multiplication and one addition."""

    def fold_expression(expr: ex.Expr) -> ex.Expr:
        if not isinstance(expr, ex.Apply):
            return expr
        if all(isinstance(arg, ex.Constant) for arg in expr.args):
            with np.errstate(all="ignore"):
                return ex.constant(
                    UFUNCS[expr.function](*(decompose_affine(arg).offset for arg in expr.args))
                )
        return decompose_affine(expr).to_expression(expr.width)

    values = {
        name: value.rewrite_expressions(lambda expr: ex.rewrite(expr, fold_expression))
        for name, value in graph.values.items()
    }
    return replace(graph, values=values)
