"""CUDA source for an expression: a matrix multiplication's epilogue, or a whole row-wise kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from nnet3c.compiler.instructions import Operand
from nnet3c.network import expressions as ex
from nnet3c.runtime.backends.cuda.source import emit_block, emit_unrolled_loop, format_float

_FUNCTIONS: dict[ex.Function, str] = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "max": "maximum({}, {})",
    "gate": "{} > 0.0f ? {} : 0.0f",
    "sqrt": "sqrtf({})",
    "exp": "expf({})",
    "log": "logf({})",
    "tanh": "tanhf({})",
}


@dataclass(frozen=True)
class BoundExpression:
    """An expression, and the positions of its leaves among the table entries of one row.

    Entry 0 is the destination, the operands follow, and the taps come last.
    """

    root: ex.Expr
    width: int
    parameter_offsets: Mapping[ex.Expr, int]
    operand_entries: Mapping[int, range]
    """By operand index. An operand has several entries only if its rows are summed."""
    entry_count: int
    lanes: int
    """The columns that one vector access covers: 4, or 1 if any row is misaligned."""


type ProductFormatter = Callable[[str, int], str]
"""From a column and a number of lanes, returns source for a pack of a multiplication's results."""


class ExpressionEmitter:
    """Emits code for one row, with `job` and `entries` in scope, and `rank` if threads share it."""

    def __init__(
        self, expression: BoundExpression, format_product: ProductFormatter | None
    ) -> None:
        self._expression, self._format_product = expression, format_product
        self._scalars: dict[ex.Expr, str] = {}

    def emit_prologue(self, group_size: int = 1) -> list[str]:
        """Declares the rows' pointers, and computes the values that all columns share."""
        lines = ["float* const out = locate_row(job, entries);"]
        lines += [
            f"const float* const p{index} = locate_row(job, entries + {entries.start});"
            for index, entries in self._expression.operand_entries.items()
        ]
        for expr in ex.walk(self._expression.root, lambda e: not ex.requires_leaf_args(e)):
            name = f"s{len(self._scalars)}"
            if isinstance(expr, ex.Reduce):
                lines += self._emit_reduction(expr, name, group_size)
            elif expr.width == 1 and not isinstance(expr, ex.Constant):
                evaluation = self.emit_columns(expr, "0", 1, f"{name} = {{}};")
                lines += [f"float {name};", *emit_block("", evaluation)]
            else:
                continue
            self._scalars[expr] = name
        return lines

    def _emit_reduction(self, expr: ex.Reduce, name: str, group_size: int) -> list[str]:
        (arg,), is_sum = expr.args, expr.function == "add"
        lanes = min(self._expression.lanes, arg.width)
        update = f"{name} = {_FUNCTIONS[expr.function].format(name, '{}')};"
        body = self.emit_columns(arg, "c", lanes, update)
        return [
            f"float {name} = {format_float(0 if is_sum else -np.inf)};",
            *emit_column_loop(arg.width, lanes, group_size, body),
            f"{name} = reduce_group<{group_size}, {str(is_sum).lower()}>({name});",
        ]

    def emit_columns(self, root: ex.Expr, column: str, lanes: int, statement: str) -> list[str]:
        """Evaluates `lanes` columns from `column`, and formats `statement` with each value."""
        names, loads, steps = dict(self._scalars), [], []
        for expr in ex.walk(root, lambda e: ex.is_elementwise(e) and e not in self._scalars):
            name = f"t{len(names)}"
            if expr in names:
                continue
            if isinstance(expr, ex.Apply):
                value = _FUNCTIONS[expr.function].format(*(names[arg] for arg in expr.args))
                steps.append(f"const float {name} = {value};")
            elif isinstance(expr, ex.Constant) and expr not in self._expression.parameter_offsets:
                name = format_float(expr.values[0])
            else:
                loads += self._emit_load(expr, name, column, lanes)
                name = f"{name}.v[i]"
            names[expr] = name
        return [*loads, *emit_unrolled_loop("i", lanes, [*steps, statement.format(names[root])])]

    def _emit_load(self, expr: ex.Expr, name: str, column: str, lanes: int) -> list[str]:
        if isinstance(expr, ex.MatMul):
            assert self._format_product
            return [f"const auto {name} = {self._format_product(column, lanes)};"]
        offsets = self._expression.parameter_offsets
        if isinstance(expr, ex.Constant):
            return [f"const auto {name} = load<{lanes}>(parameters + {offsets[expr]} + {column});"]
        operand = expr.args[0] if expr.args else expr
        assert isinstance(operand, Operand)
        if isinstance(expr, ex.Gather):
            index = f"__float_as_int(parameters[{offsets[expr]} + {column} + i])"
            gather = [f"{name}.v[i] = p{operand.index}[{index}];"]
            return [f"Pack<float, {lanes}> {name};", *emit_unrolled_loop("i", lanes, gather)]
        lines = [f"auto {name} = load<{lanes}>(p{operand.index} + {column});"]
        if isinstance(expr, ex.SumRows):
            entries = self._expression.operand_entries[operand.index]
            row = "locate_row(job, entries + e)"
            lines += emit_block(
                f"for (int e = {entries.start + 1}; e < {entries.stop}; ++e)",
                [f"{name} = add({name}, load<{lanes}>({row} + {column}));"],
            )
        return lines


def emit_column_loop(width: int, lanes: int, group_size: int, body: list[str]) -> list[str]:
    """A group of threads strides along a row, each with its own column `c`."""
    header = f"for (unsigned c = rank * {lanes}; c < {width}; c += {group_size * lanes})"
    return ["#pragma unroll 4", *emit_block(header, body)]
