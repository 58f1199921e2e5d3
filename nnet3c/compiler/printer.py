"""Formats instructions and requests as text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.compiler.instructions import Access, Chunk, Instruction, Kernel, Operand, Port, Space
from nnet3c.network import expressions as ex

_INFIX_OPERATORS = {"add": (1, "+"), "sub": (1, "-"), "mul": (2, "*"), "div": (2, "/")}
"""The precedence and the symbol of each infix function."""
_ATOM_PRECEDENCE = 3
_REDUCTION_NAMES = {"add": "row_sum", "max": "row_max"}
_MAX_LIST_LENGTH = 12


class _Formatted(NamedTuple):
    text: str
    precedence: int = _ATOM_PRECEDENCE

    def parenthesize_below(self, precedence: int) -> str:
        return f"({self.text})" if self.precedence < precedence else self.text


def format_times(times: Ints) -> str:
    """Returns `times` in a form such as `-2..5`, `0..21 by 3` or `0,1,4`."""
    steps = np.diff(times)
    if len(times) > 2 and np.all(steps == steps[0]) and steps[0]:
        return f"{times[0]}..{times[-1]}" + (f" by {steps[0]}" if steps[0] != 1 else "")
    return _join_truncated([str(t) for t in times.tolist()], ",")


def format_named_times(times_by_name: Mapping[str, Ints]) -> str:
    return ", ".join(f"{name}[{format_times(times)}]" for name, times in times_by_name.items())


def format_listing(
    kernels: Sequence[Kernel],
    chunks: Sequence[Chunk],
    zeroed: Sequence[Access],
    loop_start: int,
    loop_frames: int,
) -> str:
    """Returns the listing of the Program that has these fields.

    `name[times]` denotes rows of a value, and `?` marks a read of which some rows are absent.
    """
    dims = _infer_value_dims(chunks)
    lines = [f"zeros at first: {_format_access(access, dims)}" for access in zeroed]
    if loop_start:
        lines.append("prologue:")
    for index, chunk in enumerate(chunks):
        if index == loop_start:
            lines.append(f"loop, {loop_frames} frames later each time:")
        inputs, outputs = _format_ports(chunk.inputs), _format_ports(chunk.outputs)
        lines.append(f"  chunk {index + 1}: {inputs} -> {outputs}")
        for instruction in chunk.instructions:
            text = _format_instruction(instruction, kernels[instruction.kernel], dims)
            lines.append(f"    {text}")
    return "\n".join(lines)


def _infer_value_dims(chunks: Sequence[Chunk]) -> dict[str, int]:
    dims = {port.value: port.dim for port in chunks[0].inputs.values()}
    for out in (instruction.out for chunk in chunks for instruction in chunk.instructions):
        dims[out.value] = max(dims.get(out.value, 0), int(out.columns.max()) + out.width)
    return dims


def _join_truncated(items: list[str], separator: str) -> str:
    if len(items) > _MAX_LIST_LENGTH:
        items = [*items[:8], "...", items[-1]]
    return separator.join(items)


def _format_ports(ports: Mapping[str, Port]) -> str:
    return format_named_times({name: port.times for name, port in ports.items()})


def _format_access(access: Access, dims: Mapping[str, int]) -> str:
    is_present = access.spaces != Space.ZEROS
    if not is_present.any():
        return "zeros"
    text = format_times(np.unique(access.times[is_present]))
    if len(access.columns) > 1:
        text += f"; {len(access.columns)} x {access.width}"
    elif access.width != dims.get(access.value):
        text += f"; {access.columns[0]}:{access.columns[0] + access.width}"
    return f"{access.value}[{text}]" + ("" if is_present.any(axis=1).all() else "?")


def _format_instruction(instruction: Instruction, kernel: Kernel, dims: Mapping[str, int]) -> str:
    destination = _format_access(instruction.out, dims)
    if kernel.is_carry:
        return f"carry {destination}"
    operands = [_format_access(read, dims) for read in instruction.reads]
    return f"{destination} = {_format_expression(kernel.expr, operands)}"


def _format_expression(root: ex.Expr, operands: list[str]) -> str:
    """Returns `root` as text, with its common subexpressions in a `where` clause."""
    exprs = ex.walk(root)
    use_counts = Counter(arg for expr in exprs for arg in expr.args)
    formatted_exprs: dict[ex.Expr, _Formatted] = {}
    definitions: list[str] = []
    for expr in exprs:
        formatted_exprs[expr] = _format_node(
            expr, [formatted_exprs[arg] for arg in expr.args], operands
        )
        if use_counts[expr] > 1 and expr.args:
            name = f"e{len(definitions) + 1}"
            definitions.append(f"{name} = {formatted_exprs[expr].text}")
            formatted_exprs[expr] = _Formatted(name)
    return formatted_exprs[root].text + (f" where {', '.join(definitions)}" if definitions else "")


def _format_node(expr: ex.Expr, args: list[_Formatted], operands: list[str]) -> _Formatted:
    arg_texts = [arg.text for arg in args]
    match expr:
        case ex.Apply() if expr.function in _INFIX_OPERATORS:
            precedence, symbol = _INFIX_OPERATORS[expr.function]
            left = args[0].parenthesize_below(precedence)
            right = args[1].parenthesize_below(precedence + 1 if symbol in "-/" else precedence)
            return _Formatted(f"{left} {symbol} {right}", precedence)
        case ex.Constant():
            return _Formatted(f"{expr.values[0]:.4g}" if expr.width == 1 else f"v{expr.width}")
        case ex.MatMul():
            input_dim = sum(tap.width for tap in expr.args)
            return _Formatted(f"W{expr.width}x{input_dim}({_join_truncated(arg_texts, ', ')})")
        case Operand():
            return _Formatted(operands[expr.index])
        case ex.Apply():
            name: str = expr.function
        case ex.Reduce():
            name = _REDUCTION_NAMES[expr.function]
        case _:
            name = "take" if isinstance(expr, ex.Gather) else "total"
    return _Formatted(f"{name}({', '.join(arg_texts)})")
