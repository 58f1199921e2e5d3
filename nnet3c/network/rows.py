"""The rows of a component: its input, its output and its intermediate results.

An expression may be evaluated at several *positions* of one row, such as the heights of a
convolution or the heads of attention. Each leaf then has a start column for every position.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Ints
from nnet3c.errors import Error
from nnet3c.network import expressions as ex

ZEROS = -1
"""A start column that makes its position read zeros."""
_EXPRESSION_NODE_SIZE = 100


@dataclass(frozen=True, eq=False)
class RowSegment:
    """row[starts[p] : starts[p] + width] = expr at position p, for every p."""

    starts: Ints
    width: int
    expr: ex.Expr


@dataclass(frozen=True, eq=False)
class Slice(ex.Leaf):
    """At position p: `width` columns of `source` from starts[p], at time t + shifts[p]."""

    source: Rows
    starts: Ints
    shifts: Ints


@dataclass(frozen=True, eq=False)
class Rows:
    """One row of `dim` values per frame, defined by `segments`. A component's input has none."""

    dim: int
    segments: tuple[RowSegment, ...] = ()

    def __post_init__(self) -> None:
        if limits.MAX_DIM.check(self.dim) < 1:
            raise Error(f"The dimension is {self.dim}; expected at least 1.")

    def slice_columns(self, starts: Ints | int, width: int, shifts: Ints | int = 0) -> Slice:
        starts, shifts = (array.ravel() for array in np.broadcast_arrays(starts, shifts))
        if width < 1 or starts.size == 0 or starts.max() + width > self.dim:
            end = starts.max(initial=0) + width
            raise Error(
                f"A slice has {starts.size} positions of width {width} and ends at column {end}; "
                f"expected a non-empty slice of a row of {self.dim} values."
            )
        return Slice(width, (), self, starts, shifts)

    def slice_row(self, shift: int = 0) -> Slice:
        return self.slice_columns(0, self.dim, shift)

    def split_columns(self, *widths: int) -> list[Slice]:
        starts = np.cumsum([0, *widths])
        return [self.slice_columns(start, width) for start, width in zip(starts, widths)]

    def split_blocks(self, width: int) -> Slice:
        """Returns a Slice with one position for each consecutive block of `width` columns."""
        if width < 1 or self.dim % width:
            raise Error(f"The dimension {self.dim} is not a multiple of the block size {width}.")
        return self.slice_columns(np.arange(0, self.dim, width), width)


def count_positions(expr: ex.Expr) -> int:
    leaves = ex.walk(expr, should_descend=lambda inner: not isinstance(inner, ex.SumRows))
    return max((len(leaf.starts) for leaf in leaves if isinstance(leaf, Slice)), default=1)


def count_row_values(segment: RowSegment) -> int:
    """Returns the number of values that evaluating `segment` reads and computes for one row."""
    exprs = (expr for expr in ex.walk(segment.expr) if not isinstance(expr, ex.Constant))
    return sum(
        expr.width * len(expr.starts if isinstance(expr, Slice) else segment.starts)
        for expr in exprs
    )


def count_expanded_values(segment: RowSegment) -> int:
    """Returns the size of the indexes, constants and expression nodes of `segment`, in values."""
    count = len(segment.starts)
    for expr in ex.walk(segment.expr):
        count += _EXPRESSION_NODE_SIZE
        if isinstance(expr, Slice):
            count += 2 * len(expr.starts)
        elif isinstance(expr, ex.Constant | ex.Gather):
            count += expr.width
    return count


def store_expression(expr: ex.Expr) -> Rows:
    """Returns Rows that hold the value of `expr`, with its positions concatenated."""
    dim = limits.MAX_DIM.check(expr.width * count_positions(expr))
    return Rows(dim, (RowSegment(np.arange(0, dim, expr.width), expr.width, expr),))


def concatenate_expressions(*exprs: ex.Expr) -> Rows:
    """Returns Rows that hold the concatenation of `exprs` at each position."""
    limits.MAX_OPERAND_COUNT.check(len(exprs))
    stride = sum(expr.width for expr in exprs)
    dim = limits.MAX_DIM.check(stride * count_positions(exprs[0]))
    segments = []
    start = 0
    for expr in exprs:
        # Readers can use a separately stored operand directly, which often avoids this copy.
        operand = (
            expr if isinstance(expr, Slice) else store_expression(expr).split_blocks(expr.width)
        )
        segments.append(RowSegment(np.arange(start, dim, stride), expr.width, operand))
        start += expr.width
    return Rows(dim, tuple(segments))


def sort_stages(output: Rows) -> list[Rows]:
    """Returns the Rows that `output` is computed from, sources first, excluding the input."""
    visited: dict[Rows, None] = {}
    stack = [output]
    while stack:  # A long CompositeComponent is too deep for recursion.
        rows = stack[-1]
        sources = (
            leaf.source
            for segment in rows.segments
            for leaf in ex.find_instances(segment.expr, Slice)
        )
        if unvisited := [source for source in sources if source.segments and source not in visited]:
            stack.extend(unvisited)
        else:
            visited[stack.pop()] = None
    return list(visited)
