"""Evaluates expressions with NumPy, which defines the semantics of each primitive."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.network import expressions as ex

UFUNCS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "gate": lambda condition, x: np.where(condition > 0, x, 0),
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
}

type MatMulFunction = Callable[[ex.MatMul, list[Floats]], Floats]


def _multiply_taps(matmul: ex.MatMul, taps: list[Floats]) -> Floats:
    return np.tensordot(np.concatenate(taps, axis=-1), np.hstack(matmul.weights), (-1, -1))


def evaluate_expression(
    root: ex.Expr,
    load: Callable[[ex.Leaf], Floats],
    dtype: type[np.floating] = np.float32,
    multiply: MatMulFunction = _multiply_taps,
) -> Floats:
    """Returns the value of `root`. `load` returns each leaf as (..., positions, width)."""
    values: dict[ex.Expr, Floats] = {}
    with np.errstate(all="ignore"):  # As in Kaldi, overflow gives infinities without a warning.
        for expr in ex.walk(root):
            args = [values[arg] for arg in expr.args]
            match expr:
                case ex.Leaf():
                    value = load(expr)
                case ex.Constant():
                    value = expr.values.astype(dtype)
                case ex.Apply():
                    value = UFUNCS[expr.function](*args)
                case ex.Reduce():
                    value = UFUNCS[expr.function].reduce(args[0], axis=-1, keepdims=True)
                case ex.SumRows():
                    value = args[0].sum(axis=-2, keepdims=True)
                case ex.Gather():
                    value = args[0][..., expr.index]
                case ex.MatMul():
                    value = multiply(expr, args)
            values[expr] = value
    return values[root]
