"""Emits vector code for an element-wise expression."""

from collections.abc import Callable

from nnet3c.network import expressions as ex
from nnet3c.runtime.backends.native import vector_math
from nnet3c.runtime.backends.native.ir import (
    FunctionBuilder,
    Value,
    create_constant,
    format_vector_type,
)
from nnet3c.runtime.backends.parameters import is_vector_constant

_OPCODES = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_TRANSCENDENTALS = {
    "exp": vector_math.emit_exp,
    "tanh": vector_math.emit_tanh,
    "log": vector_math.emit_log,
}


def emit_expression(
    builder: FunctionBuilder,
    expr: ex.Expr,
    lane_count: int,
    values: dict[ex.Expr, Value],
    load_leaf: Callable[[ex.Expr], Value],
) -> Value:
    """Returns `lane_count` columns of `expr`, and caches its subexpressions in `values`.

    `load_leaf` emits every subexpression that is neither an Apply nor a uniform Constant.
    """
    if expr not in values:

        def emit_argument(arg: ex.Expr) -> Value:
            return emit_expression(builder, arg, lane_count, values, load_leaf)

        if isinstance(expr, ex.Apply):
            values[expr] = _emit_apply(builder, expr, emit_argument)
        elif isinstance(expr, ex.Constant) and not is_vector_constant(expr):
            values[expr] = create_constant(format_vector_type(lane_count), expr.values[0])
        else:
            values[expr] = load_leaf(expr)
    value = values[expr]
    return value if value.lane_count == lane_count else builder.splat(value, lane_count)


def _emit_apply(
    builder: FunctionBuilder, expr: ex.Apply, emit_argument: Callable[[ex.Expr], Value]
) -> Value:
    if expr.function == "add":  # Fused here and not by LLVM, so that every tile rounds alike.
        for term, addend in (expr.args, expr.args[::-1]):
            if isinstance(term, ex.Apply) and term.function == "mul":
                return builder.fma(
                    emit_argument(term.args[0]), emit_argument(term.args[1]), emit_argument(addend)
                )
    args = [emit_argument(arg) for arg in expr.args]
    if expr.function in _OPCODES:
        return builder.emit_binary(_OPCODES[expr.function], *args)
    if expr.function in _TRANSCENDENTALS:
        return _TRANSCENDENTALS[expr.function](builder, *args)
    if expr.function == "gate":
        return builder.select(builder.compare("ogt", args[0], 0.0), args[1], 0.0)
    return (
        builder.maximum(*args) if expr.function == "max" else builder.call_intrinsic("sqrt", *args)
    )
