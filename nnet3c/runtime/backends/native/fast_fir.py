"""Fast FIR matrix multiplication over equally spaced frames: Toom-Cook, or Winograd's F(m, r).

A layer with r taps computes m adjacent outputs with m + r - 1 multiplications instead of m * r. The
inputs are transformed once, in a staging pass. The weights are transformed in registers by
additions that overlap the multiplications, so they need no extra memory or bandwidth.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnet3c.arrays import Floats, Ints
from nnet3c.runtime.backends.native.gemm import GemmAlgorithm
from nnet3c.runtime.backends.native.ir import FunctionBuilder, Module, Value, format_vector_type

_POINTS = (0, 1, -1, 2, -2)
OUTPUT_COUNTS = {2: (2, 3, 4), 3: (2, 3, 4)}
"""The values of m to try for each r."""


@cache
def compute_transforms(output_count: int, lag_count: int) -> tuple[Floats, Floats]:
    """Returns the input transform B and the output transform A of F(output_count, lag_count).

    With G the evaluation of `_transform_weights`, A @ (G(w) * (B @ x)) is y[i] = sum_j w[j] * x[i +
    j].
    """
    point_count = output_count + lag_count - 1

    def create_vandermonde(coefficient_count: int) -> Floats:
        """Returns the matrix that evaluates a polynomial at `_POINTS` and at infinity."""
        finite_rows = np.vander(
            np.array(_POINTS[: point_count - 1], float), coefficient_count, increasing=True
        )
        return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])

    input_transform = np.linalg.inv(create_vandermonde(point_count)).T
    return np.round(input_transform, 12), create_vandermonde(output_count).T


def _emit_linear_combination(
    builder: FunctionBuilder, coefficients: Floats, values: Sequence[Value]
) -> Value:
    terms = [term for term in zip(coefficients, values) if term[0]]
    terms.sort(key=lambda term: term[0] != 1)  # A leading 1 needs no multiplication.
    (coefficient, accumulator), *remaining_terms = terms
    if coefficient != 1:
        accumulator = builder.fmul(accumulator, coefficient)
    for coefficient, value in remaining_terms:
        if abs(coefficient) == 1:
            accumulator = builder.emit_binary(
                "fadd" if coefficient > 0 else "fsub", accumulator, value
            )
        else:
            accumulator = builder.fma(value, coefficient, accumulator)
    return accumulator


def _transform_weights(
    builder: FunctionBuilder, weights: list[Value], point_count: int
) -> Iterator[Value]:
    """Yields the polynomial with coefficients `weights` at `point_count` points, infinity last."""
    yield weights[0]
    even = builder.fadd(weights[0], weights[2]) if len(weights) == 3 else weights[0]
    at_one = builder.fadd(even, weights[1])
    yield at_one
    if point_count > 3:
        yield builder.fsub(even, weights[1])
    if point_count > 4 and len(weights) == 2:
        yield builder.fadd(at_one, weights[1])
    elif point_count > 4:
        even, odd = builder.fma(weights[2], 4.0, weights[0]), builder.fadd(weights[1], weights[1])
        yield from (
            builder.emit_binary(opcode, even, odd) for opcode in ("fadd", "fsub")[: point_count - 4]
        )
    yield weights[-1]


def find_consecutive_runs(taps: Ints) -> Iterator[list[int]]:
    """Partitions the rows of `taps` [row, lag, segment] into runs with a step of one lag."""
    index_by_prefix = {row[:-1].tobytes(): index for index, row in enumerate(taps)}
    unassigned_rows = set(range(len(taps)))
    for index in range(len(taps)):
        run: list[int] = []
        while index in unassigned_rows:
            unassigned_rows.remove(index)
            run.append(index)
            index = index_by_prefix.get(taps[index, 1:].tobytes(), -1)
        if run:
            yield run


@dataclass(frozen=True)
class FastFirGemm(GemmAlgorithm):
    """The taps are `lag_count` equal runs of segments. A convolution's heights are segments."""

    lag_count: int
    group_size: int

    @property
    def output_count(self) -> int:
        return self.group_size

    @property
    def accumulator_count(self) -> int:
        return self.group_size + self.lag_count - 1

    @property
    def load_count(self) -> int:
        return self.lag_count

    @property
    def depths(self) -> tuple[int, ...]:
        return (sum(self.tap_widths) // self.lag_count,)

    @property
    def _plane_bytes(self) -> int:
        # An odd number of cache lines, so that the planes do not compete for one set.
        return 64 * (-(-self.depths[0] // 16) | 1)

    @property
    def staged_bytes(self) -> int:
        return self.accumulator_count * self._plane_bytes

    def count_reserved_registers(self, vector_count: int) -> int:
        return vector_count * (self.lag_count + 1) + 1

    def build_table(self, outputs: Ints, taps: Ints) -> Ints:
        """Returns the table. A short group repeats its last row, whose correct value is stored
        last.
        """
        taps = taps.reshape(len(taps), self.lag_count, -1)
        groups = [
            run[start : start + self.group_size]
            for run in find_consecutive_runs(taps)
            for start in range(0, len(run), self.group_size)
        ]
        rows = np.array([group + group[-1:] * (self.group_size - len(group)) for group in groups])
        inputs = np.concatenate([taps[rows[:, 0], :-1], taps[rows, -1]], axis=1)
        return np.hstack([outputs[rows].reshape(len(rows), -1), inputs.reshape(len(rows), -1)])

    def emit_staging_function(self, module: Module) -> str:
        builder = FunctionBuilder(module, "ptr", "i64", "i64", "ptr")
        lane_count = self.target.lane_count
        table, end, stride, buffer = builder.args
        widths = self.tap_widths[: len(self.tap_widths) // self.lag_count]
        input_transform = compute_transforms(self.group_size, self.lag_count)[0]

        def emit_transform(
            sources: list[Value], destination: Value, column_offset: Value | int, column_count: int
        ) -> None:
            inputs = [
                builder.load(format_vector_type(column_count), source, column_offset)
                for source in sources
            ]
            for plane, coefficients in enumerate(input_transform):
                builder.store(
                    _emit_linear_combination(builder, coefficients, inputs),
                    builder.gep(destination, column_offset),
                    plane * self._plane_bytes,
                )

        with builder.emit_loop(0, end, stride, [buffer]) as rows:
            row, staged_row = builder.gep(table, rows.index), rows.carried[0]
            for segment, width in enumerate(widths):
                destination = builder.gep(staged_row, 4 * sum(widths[:segment]))
                vectorized_width = width - width % lane_count
                sources = [
                    builder.load("ptr", row, 8 * (i * len(widths) + segment))
                    for i in range(self.accumulator_count)
                ]
                if vectorized_width:
                    with builder.emit_loop(0, 4 * vectorized_width, 4 * lane_count) as columns:
                        emit_transform(sources, destination, columns.index, lane_count)
                if (
                    vectorized_width < width
                ):  # The last vector overlaps the one before it, if there is one.
                    emit_transform(
                        sources, destination, 4 * max(0, width - lane_count), min(width, lane_count)
                    )
            builder.store(staged_row, row)
            rows.carried = [builder.gep(staged_row, self.staged_bytes)]
        return module.add_function(builder)

    def arrange_weights(self, matrix: NDArray[Any]) -> NDArray[Any]:
        return matrix.reshape(len(matrix), self.lag_count, -1, 1).transpose(0, 2, 1, 3)

    def emit_step(
        self, builder: FunctionBuilder, inputs: list[Value], panel: Value, accumulators: list[Value]
    ) -> list[Value]:
        vector_count = len(accumulators) // (len(inputs) * self.accumulator_count)
        loaded_weights = [
            [
                self.load_weights(builder, panel, lag * vector_count + vector_index)
                for lag in range(self.lag_count)
            ]
            for vector_index in range(vector_count)
        ]
        accumulators = list(accumulators)
        transformed_weights = [
            _transform_weights(builder, lag_weights, self.accumulator_count)
            for lag_weights in loaded_weights
        ]
        for plane, weights in enumerate(zip(*transformed_weights)):
            for row, pointer in enumerate(inputs):
                x = self.broadcast_input(builder, pointer, plane * self._plane_bytes)
                for index, weight in enumerate(
                    weights, (row * self.accumulator_count + plane) * vector_count
                ):
                    accumulators[index] = builder.fma(x, weight, accumulators[index])
        return accumulators

    def emit_outputs(
        self,
        builder: FunctionBuilder,
        accumulators: list[Value],
        staged_row: Value,
        corrections: list[Value],
    ) -> list[Value]:
        return [
            _emit_linear_combination(builder, row, accumulators)
            for row in compute_transforms(self.group_size, self.lag_count)[1]
        ]
