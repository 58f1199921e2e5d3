"""Matrix multiplication in int8, with four values in a lane and a scale for each input row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnet3c.arrays import Floats
from nnet3c.runtime.backends.native.gemm import GemmAlgorithm, QuantizedWeights
from nnet3c.runtime.backends.native.ir import (
    FunctionBuilder,
    Module,
    Value,
    create_constant,
    format_vector_type,
)
from nnet3c.runtime.precision import INT8_STEP_COUNT, MIN_SCALE

_ROUNDING_BIAS = 2.0**23
"""Adding this to a small float32 leaves the nearest integer in the low byte."""


_GAIN_OFFSET, _ZERO_POINT_OFFSET, _SCALE_OFFSET, _BIAS_OFFSET = -16, -12, -8, -4
"""The header before a staged row. A byte represents byte * scale + bias; gain is 1 / scale."""


@dataclass(frozen=True)
class Int8Gemm(GemmAlgorithm):
    """Stages each input row as a header and its quantised bytes."""

    accumulator_type = "i32"

    @property
    def depths(self) -> tuple[int, ...]:
        return (-(-sum(self.tap_widths) // 4),)

    @property
    def staged_bytes(self) -> int:
        return 64 * (1 + -(-self.depths[0] // 16) | 1)

    @property
    def _dot_intrinsic(self) -> str | None:
        features, lane_count = self.target.features, self.target.lane_count
        if ("avx512vnni" if lane_count == 16 else "avxvnni") in features:
            return f"llvm.x86.avx512.vpdpbusd.{32 * lane_count}"
        return "llvm.aarch64.neon.sdot.v4i32.v16i8" if "dotprod" in features else None

    @property
    def _has_signed_inputs(self) -> bool:
        return "dotprod" in self.target.features

    def count_reserved_registers(self, vector_count: int) -> int:
        return vector_count + 1 if self._dot_intrinsic else 2 * vector_count + 3

    def quantize_matrices(self, matrices: Sequence[Floats]) -> QuantizedWeights:
        (quantized,), scales, _ = super().quantize_matrices(matrices)
        return [quantized], scales, [quantized.sum(axis=1, dtype=np.int32).astype(np.float32)]

    def arrange_weights(self, matrix: NDArray[Any]) -> NDArray[Any]:
        return super().arrange_weights(
            np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % 4))).view(np.int32)
        )

    def emit_staging_function(self, module: Module) -> str:
        builder = FunctionBuilder(module, "ptr", "i64", "i64", "ptr")
        table, end, stride, buffer = builder.args
        # Two passes, so that one row's scalar dependency chain overlaps the next row's loads.
        for emit_pass in (self._emit_range_pass, self._emit_quantization_pass):
            with builder.emit_loop(0, end, stride, [builder.gep(buffer, 64)]) as rows:
                row, staged_row = builder.gep(table, rows.index), rows.carried[0]
                emit_pass(
                    builder,
                    [builder.load("ptr", row, 8 * i) for i in range(len(self.tap_widths))],
                    staged_row,
                )
                if emit_pass == self._emit_quantization_pass:
                    builder.store(staged_row, row)
                rows.carried = [builder.gep(staged_row, self.staged_bytes)]
        return module.add_function(builder)

    def _iterate_spans(
        self,
        builder: FunctionBuilder,
        taps: list[Value],
        initialize: Callable[[int], list[Value]],
        visit: Callable[[list[Value], Value, Value], list[Value]],
    ) -> list[list[Value]]:
        """Calls visit(carried, x, column) for spans of up to four vectors, which may overlap.

        Returns the final loop-carried values for each span width. `initialize` creates the first.
        """
        carried_by_width: dict[int, list[Value]] = {}
        for tap, width, first_column in zip(
            taps, self.tap_widths, accumulate((0, *self.tap_widths))
        ):
            lane_count = min(4 * self.target.lane_count, 1 << width.bit_length() - 1)
            carried = carried_by_width.get(lane_count) or initialize(lane_count)
            with builder.emit_loop(0, width - width % lane_count, lane_count, carried) as loop:
                x = builder.load(format_vector_type(lane_count), tap, builder.shl(loop.index, 2))
                loop.carried = carried = visit(
                    loop.carried, x, builder.add(loop.index, first_column)
                )
            if width % lane_count:
                x = builder.load(format_vector_type(lane_count), tap, 4 * (width - lane_count))
                carried = visit(
                    carried, x, create_constant("i64", first_column + width - lane_count)
                )
            carried_by_width[lane_count] = carried
        return list(carried_by_width.values())

    def _emit_range_pass(
        self, builder: FunctionBuilder, taps: list[Value], staged_row: Value
    ) -> None:
        def update_bounds(bounds: list[Value], x: Value, _: Value) -> list[Value]:
            return [builder.minimum(x, bounds[0]), builder.maximum(x, bounds[1])]

        minima, maxima = zip(
            *self._iterate_spans(
                builder,
                taps,
                lambda span_width: [create_constant(format_vector_type(span_width), 0)] * 2,
                update_bounds,
            )
        )
        minimum = reduce(
            builder.minimum, (builder.reduce_lanes(bound, "minimum") for bound in minima)
        )
        maximum = reduce(
            builder.maximum, (builder.reduce_lanes(bound, "maximum") for bound in maxima)
        )
        scale = builder.maximum(
            builder.fmul(builder.fsub(maximum, minimum), 1 / INT8_STEP_COUNT), MIN_SCALE
        )
        gain = builder.fdiv(create_constant(scale.type, 1.0), scale)
        # The zero point, rounded up to an integer, plus the rounding bias.
        zero_point = builder.fadd(
            builder.fma(builder.fmul(minimum, -1.0), gain, 0.5), _ROUNDING_BIAS
        )
        offset = builder.fsub(
            create_constant(scale.type, _ROUNDING_BIAS + 128 * self._has_signed_inputs), zero_point
        )
        bias = builder.fmul(offset, scale)
        builder.store(gain, staged_row, _GAIN_OFFSET)
        builder.store(zero_point, staged_row, _ZERO_POINT_OFFSET)
        builder.store(scale, staged_row, _SCALE_OFFSET)
        builder.store(bias, staged_row, _BIAS_OFFSET)

    def _emit_quantization_pass(
        self, builder: FunctionBuilder, taps: list[Value], staged_row: Value
    ) -> None:
        gain, zero_point, scale = (
            builder.load(format_vector_type(1), staged_row, offset)
            for offset in (_GAIN_OFFSET, _ZERO_POINT_OFFSET, _SCALE_OFFSET)
        )
        zero_point = builder.fadd(zero_point, 128.0) if self._has_signed_inputs else zero_point

        def quantize_span(bit_unions: list[Value], x: Value, column: Value) -> list[Value]:
            rounded_x = builder.fma(
                x, builder.splat(gain, x.lane_count), builder.splat(zero_point, x.lane_count)
            )
            bits = builder.cast("bitcast", rounded_x, bit_unions[0].type)
            builder.store(
                builder.cast("trunc", bits, format_vector_type(x.lane_count, "i8")),
                staged_row,
                column,
            )
            return [builder.or_(bit_unions[0], bits)]

        # A byte cannot hold NaN, so the scale does. Bit 29 is set in NaN and in no rounded value.
        for (bit_union,) in self._iterate_spans(
            builder,
            taps,
            lambda span_width: [create_constant(format_vector_type(span_width, "i32"), 0)],
            quantize_span,
        ):
            is_nan = builder.compare("ne", builder.and_(bit_union, 1 << 29), 0)
            scale = builder.select(
                builder.compare(
                    "eq", builder.cast("bitcast", is_nan, f"i{bit_union.lane_count}"), 0
                ),
                scale,
                np.nan,
            )
        builder.store(scale, staged_row, _SCALE_OFFSET)

    def emit_multiply_add(
        self, builder: FunctionBuilder, x: Value, weights: Value, accumulator: Value
    ) -> Value:
        lane_count = self.target.lane_count
        if self._dot_intrinsic:
            llvm_type = (
                format_vector_type(4 * lane_count, "i8")
                if self._has_signed_inputs
                else accumulator.type
            )
            return builder.call_external(
                self._dot_intrinsic,
                accumulator.type,
                accumulator,
                *(builder.cast("bitcast", v, llvm_type) for v in (x, weights)),
            )
        # Widens the even and odd bytes to 16 bits, in the pattern that LLVM lowers to pmaddwd.
        x, weights = (
            builder.cast("bitcast", v, format_vector_type(2 * lane_count, "i16"))
            for v in (x, weights)
        )
        even = builder.and_(x, 255), builder.ashr(builder.shl(weights, 8), 8)
        for pair in (even, (builder.lshr(x, 8), builder.ashr(weights, 8))):
            products = builder.mul(
                *(builder.cast("sext", v, format_vector_type(2 * lane_count, "i32")) for v in pair)
            )
            halves = (
                builder.shuffle(products, range(first, 2 * lane_count, 2)) for first in (0, 1)
            )
            accumulator = builder.add(accumulator, builder.add(*halves))
        return accumulator

    def emit_outputs(
        self,
        builder: FunctionBuilder,
        accumulators: list[Value],
        staged_row: Value,
        corrections: list[Value],
    ) -> list[Value]:
        lane_count = self.target.lane_count
        scale, bias = (
            builder.splat(builder.load(format_vector_type(1), staged_row, offset), lane_count)
            for offset in (_SCALE_OFFSET, _BIAS_OFFSET)
        )
        return [
            builder.fma(
                builder.cast("sitofp", accumulators[0], format_vector_type(lane_count)),
                scale,
                builder.fmul(bias, corrections[0]),
            )
        ]
