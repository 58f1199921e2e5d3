"""The interface of a matrix multiplication algorithm, and the direct algorithm.

Every algorithm computes tiles. A tile multiplies a few rows of the pointer table by one panel of
weights, a few vectors wide, with all accumulators in registers. The direct algorithm broadcasts one
input of each row and multiplies it by the panel's next weights, in memory order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnet3c.arrays import Floats, Ints
from nnet3c.runtime.backends.native.ir import (
    FunctionBuilder,
    Module,
    Value,
    create_constant,
    format_vector_type,
)
from nnet3c.runtime.backends.native.target import Target
from nnet3c.runtime.precision import Precision, quantize_weights

type QuantizedWeights = tuple[Sequence[NDArray[Any]], Floats | None, list[Floats]]
"""The stored weights, each output's scale or None, and the corrections for `emit_outputs`."""


@dataclass(frozen=True)
class GemmAlgorithm:
    target: Target
    precision: Precision
    tap_widths: tuple[int, ...]

    accumulator_type = "float"

    @property
    def output_count(self) -> int:
        """The number of output rows that one table row computes."""
        return 1

    @property
    def accumulator_count(self) -> int:
        """The number of accumulators for each table row and panel vector."""
        return 1

    @property
    def load_count(self) -> int:
        """The number of weight vectors that one step loads for each panel vector."""
        return 1

    @property
    def depths(self) -> tuple[int, ...]:
        """The number of four-byte steps along each input pointer of a table row."""
        return self.tap_widths

    @property
    def vector_bytes(self) -> int:
        return self.target.lane_count * (2 if self.precision == "float16" else 4)

    @property
    def staged_bytes(self) -> int:
        """The size of the staging buffer for one table row."""
        return 0

    def count_reserved_registers(self, vector_count: int) -> int:
        """Returns the number of vector registers that a step needs besides its accumulators."""
        return vector_count + 1

    def build_table(self, outputs: Ints, taps: Ints) -> Ints:
        """Returns the address table for `outputs` [row, destination and operands] and `taps`."""
        return np.hstack([outputs, taps])

    def emit_staging_function(self, module: Module) -> str | None:
        """Emits f(table_inputs, table_bytes, stride, buffer) and returns its name, if needed.

        That function transforms each row's inputs into `buffer`, and points the row's first input
        there.
        """
        return None

    def quantize_matrices(self, matrices: Sequence[Floats]) -> QuantizedWeights:
        if self.precision == "float32":
            return matrices, None, []
        quantized, scales = quantize_weights(np.hstack(matrices), self.precision)
        return [quantized], scales, []

    def arrange_weights(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """Returns `matrix` as [output, step, load, element]."""
        return matrix[:, :, None, None]

    def load_weights(self, builder: FunctionBuilder, pointer: Value, index: int) -> Value:
        lane_count, offset = self.target.lane_count, index * self.vector_bytes
        if self.precision != "float16":
            return builder.load(
                format_vector_type(lane_count, self.accumulator_type), pointer, offset
            )
        if "f16c" in self.target.features or not self.target.is_x86:
            return builder.cast(
                "fpext",
                builder.load(format_vector_type(lane_count, "half"), pointer, offset),
                format_vector_type(lane_count),
            )
        # Without F16C, fpext is a library call. Shift the bits, and correct the exponent bias.
        bits = builder.cast(
            "sext",
            builder.load(format_vector_type(lane_count, "i16"), pointer, offset),
            format_vector_type(lane_count, "i32"),
        )
        shifted_bits = builder.and_(builder.shl(bits, 13), 0x8FFFE000 - 2**32)
        return builder.fmul(
            builder.cast("bitcast", shifted_bits, format_vector_type(lane_count)), 2.0**112
        )

    def broadcast_input(self, builder: FunctionBuilder, pointer: Value, offset: int = 0) -> Value:
        return builder.splat(
            builder.load(format_vector_type(1, self.accumulator_type), pointer, offset),
            self.target.lane_count,
        )

    def emit_multiply_add(
        self, builder: FunctionBuilder, x: Value, weights: Value, accumulator: Value
    ) -> Value:
        return builder.fma(x, weights, accumulator)

    def emit_step(
        self, builder: FunctionBuilder, inputs: list[Value], panel: Value, accumulators: list[Value]
    ) -> list[Value]:
        """Returns `accumulators`, a flattened [row, accumulator, vector], after one step."""
        vector_count = len(accumulators) // len(inputs)
        weights = [self.load_weights(builder, panel, index) for index in range(vector_count)]
        totals = iter(accumulators)
        broadcasts = (self.broadcast_input(builder, pointer) for pointer in inputs)
        return [
            self.emit_multiply_add(builder, x, weight, next(totals))
            for x in broadcasts
            for weight in weights
        ]

    def emit_outputs(
        self,
        builder: FunctionBuilder,
        accumulators: list[Value],
        staged_row: Value,
        corrections: list[Value],
    ) -> list[Value]:
        """Returns the unscaled outputs of one table row for one panel vector."""
        return accumulators

    def create_zero_vector(self) -> Value:
        return create_constant(format_vector_type(self.target.lane_count, self.accumulator_type), 0)
