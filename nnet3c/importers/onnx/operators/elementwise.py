"""Activations, arithmetic and comparisons. A boolean is 0 or 1."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from nnet3c.errors import Error
from nnet3c.importers.onnx.operation import Operation
from nnet3c.importers.onnx.operators.registry import register_operator
from nnet3c.importers.onnx.tensors import Tensor
from nnet3c.network import expressions as ex
from nnet3c.network.expressions import Expr, ExprLike, apply_function, maximum, select_if_positive

MAX_UNROLLED_EXPONENT = 64
"""Integer exponents up to this value are computed by repeated multiplication."""
FLOAT32_MAX = float(np.finfo(np.float32).max)
_ERFC_COEFFICIENTS = (
    *(0.282076981, 0.282564838, 0.24153341, 0.209711308, -0.0452392811),
    *(0.308104678, -0.516148719, 0.299871954, -0.0624753537),
)
"""A least-squares fit of erfc(x) * exp(x * x) / t as a polynomial in t = 1 / (1 + x / 2).
Its relative error is below 2e-7 for 0 <= x <= 10, beyond which erfc underflows."""


def negative(x: ExprLike) -> Expr:
    return apply_function("mul", x, -1.0)


def absolute(x: Expr) -> Expr:
    return maximum(x, negative(x))


def minimum(x: Expr, y: ExprLike) -> Expr:
    return negative(maximum(negative(x), negative(y)))


def clip(x: Expr, low: ExprLike, high: ExprLike) -> Expr:
    return minimum(maximum(x, low), high)


def complement(x: Expr) -> Expr:
    return apply_function("sub", 1.0, x)


def _sign(x: Expr) -> Expr:
    return select_if_positive(x, 1.0) - select_if_positive(negative(x), 1.0)


def _where(condition: Expr, a: Expr, b: Expr) -> Expr:
    return select_if_positive(condition, a) + select_if_positive(complement(condition), b)


def _is_number(x: Expr) -> Expr:
    """Returns 0 for NaN, and otherwise a positive value."""
    return absolute(x) + 1.0


def _compare_at_least(a: Expr, b: Expr) -> Expr:
    # b - a is NaN both for equal infinities, which compare true, and for a NaN operand.
    return select_if_positive(
        _is_number(a) * _is_number(b), complement(select_if_positive(b - a, 1.0))
    )


def _compare_equal(a: Expr, b: Expr) -> Expr:
    return select_if_positive(
        _is_number(a) * _is_number(b), complement(select_if_positive(absolute(a - b), 1.0))
    )


def _evaluate_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """`coefficients[0]` is the constant term."""
    value = ex.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


def _parametric_relu(x: Expr, slope: ExprLike) -> Expr:
    return maximum(x, 0.0) + select_if_positive(negative(x), x * slope)


def _leaky_relu(x: Expr, slope: float) -> Expr:
    return maximum(x, x * slope) if 0 < slope <= 1 else _parametric_relu(x, slope)


def _expm1(x: Expr) -> Expr:
    """Returns exp(x) - 1 for x <= 0, with no cancellation near 0."""
    half_tanh = ex.tanh(x * 0.5)
    return half_tanh / (half_tanh * -0.5 + 0.5)


def _log1p(x: Expr) -> Expr:
    """Returns log(1 + x) for 0 <= x <= 1, as the series of 2 * atanh(x / (2 + x))."""
    ratio = x / (x + 2.0)
    return ratio * _evaluate_polynomial(ratio * ratio, [2 / k for k in range(1, 15, 2)])


def _elu(x: Expr, alpha: float, scale: float = 1.0) -> Expr:
    exponent = x * scale
    # Only Celu with a negative alpha has a positive exponent.
    below_zero = _expm1(exponent) if scale > 0 else negative(_expm1(x * -scale)) * ex.exp(exponent)
    return maximum(x, 0.0) + select_if_positive(negative(x), below_zero * alpha)


def _get_celu_scale(op: Operation) -> float:
    alpha: float = op.get("alpha")
    if alpha == 0:
        raise Error(f"alpha is {alpha}; expected a non-zero number.")
    return 1 / alpha


def _softplus(x: Expr) -> Expr:
    return maximum(x, 0.0) + _log1p(ex.exp(negative(absolute(x))))


def _compute_absolute_erfc(x: Expr) -> Expr:
    """Returns erfc(|x|), with a small relative error in the tail too."""
    t = apply_function("div", 1.0, absolute(x) * 0.5 + 1.0)
    return _evaluate_polynomial(t, _ERFC_COEFFICIENTS) * t * ex.exp(negative(x * x))


def _erf(x: Expr) -> Expr:
    # Below 0.5, 1 - erfc(|x|) cancels, and the Maclaurin series converges quickly.
    square = x * x
    terms = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(6)]
    is_large = select_if_positive(square - 0.25, 1.0)
    tail_value = complement(_compute_absolute_erfc(x)) * _sign(x)
    return _where(is_large, tail_value, x * _evaluate_polynomial(square, terms))


def _gelu(x: Expr, op: Operation) -> Expr:
    if op.get_choice("approximate", ("none", "tanh")) == "tanh":
        return x * ex.sigmoid((x * x * 0.044715 + 1.0) * x * math.sqrt(8 / math.pi))
    tail = _compute_absolute_erfc(x * math.sqrt(0.5)) * 0.5
    return x * (select_if_positive(x, tail * -2.0 + 1.0) + tail)


def _shrink(x: Expr, op: Operation) -> Expr:
    limit, bias = op.get("lambd"), op.get("bias")
    return select_if_positive(x - limit, x - bias) + select_if_positive(
        negative(x) - limit, x + bias
    )


def _clip(x: Expr, op: Operation) -> Expr:
    low, high = op.get("min"), op.get("max")
    x = x if low is None else maximum(x, np.asarray(low).item())
    return x if high is None else minimum(x, np.asarray(high).item())


UNARY_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "Abs": absolute,
    "Erf": _erf,
    "Exp": ex.exp,
    "HardSwish": lambda x: x * clip(x * (1 / 6) + 0.5, 0.0, 1.0),
    "Log": ex.log,
    "Mish": lambda x: x * ex.tanh(_softplus(x)),
    "Neg": negative,
    "Reciprocal": lambda x: apply_function("div", 1.0, x),
    "Relu": lambda x: maximum(x, 0.0),
    "Sigmoid": ex.sigmoid,
    "Sign": _sign,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (absolute(x) + 1.0),
    "Sqrt": ex.sqrt,
    "Tanh": ex.tanh,
}
_PARAMETERIZED_FUNCTIONS: dict[str, Callable[[Expr, Operation], Expr]] = {
    "Celu": lambda x, op: _elu(x, op.get("alpha"), _get_celu_scale(op)),
    "Clip": _clip,
    "Elu": lambda x, op: _elu(x, op.get("alpha")),
    "Gelu": _gelu,
    "HardSigmoid": lambda x, op: clip(x * op.get("alpha") + op.get("beta"), 0.0, 1.0),
    "LeakyRelu": lambda x, op: _leaky_relu(x, op.get("alpha")),
    "Selu": lambda x, op: _elu(x, op.get("alpha")) * op.get("gamma"),
    "Shrink": _shrink,
    "Swish": lambda x, op: x * ex.sigmoid(x * op.get("alpha")),
    "ThresholdedRelu": lambda x, op: select_if_positive(x - op.get("alpha"), x),
}
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "Add": Expr.__add__,
    "Div": Expr.__truediv__,
    "Max": lambda *terms: ex.combine_terms("max", terms),
    "Mean": lambda *terms: ex.combine_terms("add", terms) * (1 / len(terms)),
    "Min": lambda *terms: negative(ex.combine_terms("max", list(map(negative, terms)))),
    "Mul": Expr.__mul__,
    "PRelu": _parametric_relu,
    "Sub": Expr.__sub__,
    "Sum": lambda *terms: ex.combine_terms("add", terms),
    "Where": _where,
}
_LOGIC: dict[str, Callable[..., Expr]] = {
    "And": lambda a, b: a * b,
    "Equal": _compare_equal,
    "Greater": lambda a, b: select_if_positive(a - b, 1.0),
    "GreaterOrEqual": _compare_at_least,
    "Less": lambda a, b: select_if_positive(b - a, 1.0),
    "LessOrEqual": lambda a, b: _compare_at_least(b, a),
    "Not": complement,
    "Or": maximum,
    "Xor": lambda a, b: absolute(a - b),
}


@register_operator(*UNARY_FUNCTIONS, *_ARITHMETIC, *_LOGIC)
def convert_elementwise(op: Operation) -> Tensor:
    y = op.layers.apply_elementwise((UNARY_FUNCTIONS | _ARITHMETIC | _LOGIC)[op.type], *op.operands)
    return replace(y, is_boolean=op.type in _LOGIC)


@register_operator(*_PARAMETERIZED_FUNCTIONS)
def convert_activation(op: Operation) -> Tensor:
    return op.layers.apply_elementwise(lambda x: _PARAMETERIZED_FUNCTIONS[op.type](x, op), op.x)


def _power(x: Expr, exponent: float) -> Expr:
    if exponent < 0:
        return apply_function("div", 1.0, _power(x, -exponent))
    if exponent in (0, 0.5, 1):
        return ex.sqrt(x) if exponent == 0.5 else x if exponent else ex.constant(1.0)
    if not exponent.is_integer():
        # -inf is the one negative base that has a fractional power, which is that of +inf.
        base = x * (select_if_positive(negative(x) - FLOAT32_MAX, -2.0) + 1.0)
        return ex.exp(ex.log(base) * exponent)
    if exponent > MAX_UNROLLED_EXPONENT:
        return ex.exp(ex.log(absolute(x)) * exponent) * (_sign(x) if exponent % 2 else 1.0)
    half = _power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@register_operator("Pow")
def convert_pow(op: Operation) -> Tensor:
    base, exponent = op.operands
    if isinstance(base, np.ndarray) and base.dtype.kind == "f" and np.all(base > 0):
        return op.layers.apply_elementwise(
            lambda a, b: ex.exp(select_if_positive(absolute(a), b * a)),
            np.log(base.astype(float)),
            exponent,
        )
    if isinstance(exponent, Tensor):
        raise Error("The exponent Y is streamed, so the base X must be a positive constant.")
    if len(values := np.unique(exponent).tolist()) > 8:
        raise Error(f"The exponent Y has {len(values)} distinct values; expected at most 8.")

    def compute(x: Expr, *masks: Expr) -> Expr:
        powers = [_power(x, float(value)) for value in values]
        return (
            powers[0]
            if len(values) == 1
            else ex.combine_terms("add", list(map(select_if_positive, masks, powers)))
        )

    return op.layers.apply_elementwise(compute, base, *(exponent == value for value in values))


@register_operator("Identity", "Dropout")
def convert_identity(op: Operation) -> list[Tensor]:
    if op.get("training_mode", False) and op.get("ratio", 0.5):
        raise Error("training_mode is true; expected false. Call model.eval() before exporting.")
    x, view = op.x, op.x.view
    if op.output_count == 1:
        return [x]
    return [
        x,
        op.layers.broadcast_over_time(
            np.ones(x.index_map.shape, bool), view.row_counts, x.time_axis, view.stride
        ),
    ]


@register_operator("Cast", "CastLike")
def convert_cast(op: Operation) -> Tensor:
    """Converts a cast to bool or a floating-point type. All are computed in float32."""
    if op.type == "Cast":
        if op.get("to") not in TensorProto.DataType.values():
            raise Error(f"to is {op.get('to')}; expected a TensorProto.DataType value.")
        type_name = TensorProto.DataType.Name(op.get("to")).lower().replace("double", "float64")
    elif isinstance(target := op.operands[1], Tensor):
        type_name = "bool" if target.is_boolean else "float"
    else:
        type_name = target.dtype.name
    if type_name == "bool":
        y = (
            op.x
            if op.x.is_boolean
            else op.layers.apply_elementwise(
                lambda x: complement(_compare_equal(x, ex.constant(0.0))), op.x
            )
        )
        return replace(y, is_boolean=True)
    if type_name not in ("float", "float16", "bfloat16", "float32", "float64"):
        raise Error(f"The target type is {type_name}; expected bool or a floating-point type.")
    return replace(op.x, is_boolean=False)
