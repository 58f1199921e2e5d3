"""The expression primitives in which every component is defined.

An expression computes `width` columns of one row. Width 1 broadcasts, as in NumPy. Besides
constants and element-wise functions there are four primitives: `MatMul` (over several taps),
`Reduce` (over columns), `SumRows` and `Gather`.

Only the leaf type differs by stage: `Slice` in a component, `Read` in the compiler's graph, and
`Operand` in a kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Floats, Ints
from nnet3c.errors import Error

type Function = Literal["add", "sub", "mul", "div", "max", "gate", "sqrt", "exp", "log", "tanh"]
type ExprLike = Expr | float | Floats


@dataclass(frozen=True, eq=False)
class Expr:
    """Expressions compare by identity, so one that is used twice is computed once."""

    width: int
    args: tuple[Expr, ...]

    __array_ufunc__ = None  # Makes `array * expr` dispatch to Expr instead of NumPy.

    def __add__(self, other: ExprLike) -> Expr:
        return apply_function("add", self, other)

    def __sub__(self, other: ExprLike) -> Expr:
        return apply_function("sub", self, other)

    def __mul__(self, other: ExprLike) -> Expr:
        return apply_function("mul", self, other)

    def __truediv__(self, other: ExprLike) -> Expr:
        return apply_function("div", self, other)


@dataclass(frozen=True, eq=False)
class Leaf(Expr):
    """An input of the expression."""


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    values: Floats = field(repr=False)


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """out[i] = function(args[0][i], ...)."""

    function: Function


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """The sum or the maximum over the columns of args[0]. `width` is 1."""

    function: Literal["add", "max"]


@dataclass(frozen=True, eq=False)
class MatMul(Expr):
    """out = sum of weights[j] @ args[j]. The arguments are leaves, and are called taps."""

    weights: tuple[Floats, ...] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Gather(Expr):
    """out[i] = args[0][index[i]]. The argument is a leaf."""

    index: Ints = field(repr=False)


@dataclass(frozen=True, eq=False)
class SumRows(Expr):
    """The sum over all positions of args[0], which is a leaf."""


def constant(values: ExprLike) -> Expr:
    """Converts `values` to a Constant. An Expr is returned unchanged."""
    if isinstance(values, Expr):
        return values
    array = np.array(values, np.float64, ndmin=1)
    if array.size == 0:
        raise Error("A vector of parameters is empty; expected at least one value.")
    return Constant(len(array), (), array)


def apply_function(function: Function, *terms: ExprLike) -> Expr:
    args = tuple(map(constant, terms))
    widths = sorted({arg.width for arg in args} - {1})
    if len(widths) > 1:
        raise Error(f"The operands of '{function}' have dimensions {widths}; expected equal ones.")
    return Apply(max(widths, default=1), args, function)


def combine_terms(function: Function, terms: Sequence[Expr]) -> Expr:
    """Reduces `terms` with a binary `function`, as a balanced tree to keep the depth small."""
    limits.MAX_OPERAND_COUNT.check(len(terms))
    if len(terms) == 1:
        return terms[0]
    midpoint = len(terms) // 2
    return apply_function(
        function,
        combine_terms(function, terms[:midpoint]),
        combine_terms(function, terms[midpoint:]),
    )


def maximum(x: Expr, y: ExprLike) -> Expr:
    return apply_function("max", x, y)


def select_if_positive(condition: Expr, x: ExprLike) -> Expr:
    """Returns `x` where `condition` is positive, and 0 elsewhere, even if `x` is NaN."""
    return apply_function("gate", condition, x)


def sqrt(x: Expr) -> Expr:
    return apply_function("sqrt", x)


def exp(x: Expr) -> Expr:
    return apply_function("exp", x)


def log(x: Expr) -> Expr:
    return apply_function("log", x)


def tanh(x: Expr) -> Expr:
    return apply_function("tanh", x)


def sigmoid(x: Expr) -> Expr:
    return apply_function("div", 1.0, exp(x * -1.0) + 1.0)


def row_sum(x: Expr) -> Expr:
    return Reduce(1, (x,), "add")


def row_max(x: Expr) -> Expr:
    return Reduce(1, (x,), "max")


def sum_rows(x: Leaf) -> Expr:
    return SumRows(x.width, (x,))


def gather_columns(x: Leaf, index: Ints) -> Expr:
    if index.size == 0:
        raise Error("The column map is empty; expected at least one column index.")
    invalid_indexes = index[(index < 0) | (index >= x.width)]
    if invalid_indexes.size:
        raise Error(f"A column index is {invalid_indexes[0]}; expected 0 to {x.width - 1}.")
    return Gather(index.size, (x,), index.ravel())


def build_matmul(matrix: Floats, *taps: Leaf) -> Expr:
    """Returns the product of `matrix` and the concatenation of `taps`."""
    limits.MAX_OPERAND_COUNT.check(len(taps))
    ends = np.cumsum([tap.width for tap in taps])
    if matrix.size == 0 or not taps or matrix.shape[1] != ends[-1]:
        input_dim = sum(tap.width for tap in taps)
        raise Error(f"The matrix has shape {matrix.shape}, but the input dimension is {input_dim}.")
    return MatMul(len(matrix), taps, tuple(np.split(matrix, ends[:-1], axis=1)))


def walk(root: Expr, should_descend: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """Returns the distinct subexpressions of `root` in post-order.

    The arguments of an expression are visited only if `should_descend` is true for it.
    """
    visited: dict[Expr, None] = {}
    _visit_expression(root, should_descend, visited)
    return list(visited)


def _visit_expression(
    expr: Expr, should_descend: Callable[[Expr], bool], visited: dict[Expr, None]
) -> None:
    # A closure would be a reference cycle, and would keep weights alive until garbage collection.
    if expr not in visited:
        for arg in expr.args if should_descend(expr) else ():
            _visit_expression(arg, should_descend, visited)
        visited[expr] = None


def find_instances[T](root: Expr, expr_type: type[T]) -> list[T]:
    return [expr for expr in walk(root) if isinstance(expr, expr_type)]


def is_elementwise(expr: Expr) -> bool:
    """Returns whether column i of `expr` depends only on column i of its arguments."""
    return isinstance(expr, Apply)


def requires_leaf_args(expr: Expr) -> bool:
    """Returns whether the arguments of `expr` must be leaves."""
    return isinstance(expr, MatMul | Gather | SumRows)


def replace_args(expr: Expr, args: Iterable[Expr]) -> Expr:
    args = tuple(args)
    if args == expr.args:
        return expr
    return (
        apply_function(expr.function, *args)
        if isinstance(expr, Apply)
        else replace(expr, args=args)
    )


def rewrite(
    root: Expr,
    transform: Callable[[Expr], Expr],
    should_descend: Callable[[Expr], bool] = lambda _: True,
) -> Expr:
    """Returns `root` with `transform` applied to every subexpression in post-order."""
    rewritten: dict[Expr, Expr] = {}
    for expr in walk(root, should_descend):
        rebuilt = (
            replace_args(expr, (rewritten[arg] for arg in expr.args))
            if should_descend(expr)
            else expr
        )
        rewritten[expr] = transform(rebuilt)
    return rewritten[root]
