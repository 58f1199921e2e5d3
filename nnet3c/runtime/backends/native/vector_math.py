"""Vectorised exp, tanh and log, accurate to a few ULP. NaN propagates."""

import math

from nnet3c.runtime.backends.native.ir import (
    FunctionBuilder,
    Value,
    create_constant,
    format_vector_type,
)

_ROUNDING_BIAS = 1.5 * 2**23
"""Adding this to a float32 leaves the nearest integer in the low mantissa bits."""
_LN2_HIGH = 355 / 512  # Has 9 significant bits, so n * _LN2_HIGH is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH


def _emit_polynomial(builder: FunctionBuilder, x: Value, coefficients: list[float]) -> Value:
    """Returns the sum of `coefficients[i] * x**i`, by Horner's rule."""
    value = create_constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = builder.fma(value, x, coefficient)
    return value


def emit_exp(builder: FunctionBuilder, x: Value) -> Value:
    """Returns exp(x) as 2**n * exp(r), where |r| <= ln(2)/2. Subnormal results flush to zero."""
    x = builder.maximum(builder.minimum(x, 88.8), -87.3)
    biased_exponent = builder.fma(x, 1 / math.log(2), _ROUNDING_BIAS)
    n = builder.fsub(biased_exponent, _ROUNDING_BIAS)
    remainder = builder.fma(n, -_LN2_LOW, builder.fma(n, -_LN2_HIGH, x))
    # Twice the series times 2**(n-1), because 2**128 overflows float32.
    series = _emit_polynomial(builder, remainder, [2 / math.factorial(k) for k in range(7)])
    exponent = builder.add(
        builder.cast("bitcast", biased_exponent, format_vector_type(x.lane_count, "i32")), 126
    )
    return builder.fmul(series, builder.cast("bitcast", builder.shl(exponent, 23), x.type))


def emit_tanh(builder: FunctionBuilder, x: Value) -> Value:
    divisor = builder.fadd(emit_exp(builder, builder.fadd(x, x)), 1.0)
    closed_form = builder.fadd(builder.fdiv(create_constant(x.type, -2.0), divisor), 1.0)
    # Near zero that formula suffers cancellation, so the Taylor series replaces it.
    square = builder.fmul(x, x)
    taylor_series = builder.fmul(
        x, _emit_polynomial(builder, square, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    )
    return builder.select(builder.compare("olt", square, 1 / 16), taylor_series, closed_form)


def emit_log(builder: FunctionBuilder, x: Value) -> Value:
    """Returns log(x) as n*ln(2) + 2*atanh((m-1)/(m+1)), where x = m * 2**n, 0.71 < m < 1.41."""
    is_subnormal = builder.compare("olt", x, 2.0**-126)
    bits = builder.cast(
        "bitcast",
        builder.select(is_subnormal, builder.fmul(x, 2.0**24), x),
        format_vector_type(x.lane_count, "i32"),
    )
    exponent = builder.ashr(builder.sub(bits, 0x3F3504F3), 23)
    mantissa = builder.cast("bitcast", builder.sub(bits, builder.shl(exponent, 23)), x.type)
    n = builder.cast(
        "sitofp", builder.select(is_subnormal, builder.sub(exponent, 24), exponent), x.type
    )
    ratio = builder.fdiv(builder.fsub(mantissa, 1.0), builder.fadd(mantissa, 1.0))
    series = _emit_polynomial(builder, builder.fmul(ratio, ratio), [2 / k for k in (1, 3, 5, 7, 9)])
    value = builder.fma(n, math.log(2), builder.fmul(ratio, series))
    value = builder.select(builder.compare("olt", x, math.inf), value, x)
    special_value = builder.select(
        builder.compare("oeq", x, 0.0), create_constant(x.type, -math.inf), math.nan
    )
    return builder.select(builder.compare("ogt", x, 0.0), value, special_value)
