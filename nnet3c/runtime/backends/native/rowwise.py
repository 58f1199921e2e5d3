"""Emits a kernel that has no MatMul."""

from collections.abc import Iterator

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.compiler.instructions import Kernel, Operand
from nnet3c.network import expressions as ex
from nnet3c.runtime.backends.native.expressions import emit_expression
from nnet3c.runtime.backends.native.ir import (
    FunctionBuilder,
    Module,
    Value,
    create_constant,
    format_vector_type,
)
from nnet3c.runtime.backends.parameters import ParameterBlock


def emit_rowwise_kernel(
    module: Module, kernel: Kernel, pointer_counts: list[int]
) -> tuple[str, Floats]:
    """Emits f(table, table_bytes, parameters), and returns its name and the parameters.

    A table row is the destination pointer, followed by `pointer_counts[i]` pointers for operand i.
    """
    return _RowwiseEmitter(module, kernel, pointer_counts).emit_function()


class _RowwiseEmitter:
    def __init__(self, module: Module, kernel: Kernel, pointer_counts: list[int]) -> None:
        self.builder = FunctionBuilder(module, "ptr", "i64", "ptr")
        self.kernel, self.pointer_counts = kernel, pointer_counts
        self.entry_offsets = (8 * np.cumsum([1, *pointer_counts])).tolist()
        self.parameters = ParameterBlock(alignment=16, index_scale=4)
        self.scalars: dict[ex.Expr, Value] = {}
        self.pointers: dict[int, Value] = {}

    def emit_function(self) -> tuple[str, Floats]:
        builder, root = self.builder, self.kernel.expr
        with builder.emit_loop(0, builder.args[1], self.entry_offsets[-1]) as rows:
            self.row = builder.gep(builder.args[0], rows.index)
            out = builder.load("ptr", self.row)
            for operand in ex.find_instances(root, Operand):
                self.pointers[operand.index] = builder.load(
                    "ptr", self.row, self.entry_offsets[operand.index]
                )
            for expr in ex.walk(root, lambda e: not ex.requires_leaf_args(e)):
                if isinstance(expr, ex.Reduce):
                    self.scalars[expr] = self._emit_reduction(expr)
                elif expr.width == 1:
                    self.scalars[expr] = self._emit_columns(expr, 0, 1)
            for column_offset, lane_count, _ in self._iterate_columns(
                self.kernel.width, builder.target.lane_count
            ):
                builder.store(
                    self._emit_columns(root, column_offset, lane_count), out, column_offset
                )
        return builder.module.add_function(builder), self.parameters.to_array()

    def _iterate_columns(
        self, width: int, lane_count: int, initial_value: float | None = None
    ) -> Iterator[tuple[Value | int, int, list[Value]]]:
        """Emits a loop over the full vectors of `width` columns, and then the remainder.

        Yields (byte offset, lane count, loop-carried values) for each of the two.
        """

        def create_carried(lane_count: int) -> list[Value]:
            if initial_value is None:
                return []
            return [create_constant(format_vector_type(lane_count), initial_value)]

        remainder = width % lane_count
        end = 4 * (width - remainder)
        if end:
            with self.builder.emit_loop(0, end, 4 * lane_count, create_carried(lane_count)) as loop:
                yield loop.index, lane_count, loop.carried
        if remainder:
            yield end, remainder, create_carried(remainder)

    def _emit_reduction(self, expr: ex.Reduce) -> Value:
        builder = self.builder
        (arg,) = expr.args
        is_sum = expr.function == "add"

        def combine(a: Value, b: Value) -> Value:
            return builder.fadd(a, b) if is_sum else builder.maximum(a, b)

        accumulators = []
        # Two registers form independent dependency chains, which hides the latency.
        for column_offset, lane_count, carried in self._iterate_columns(
            arg.width, 2 * builder.target.lane_count, 0 if is_sum else -np.inf
        ):
            carried[0] = combine(self._emit_columns(arg, column_offset, lane_count), carried[0])
            accumulators.append(carried[0])
        totals = [
            builder.reduce_lanes(value, "fadd" if is_sum else "maximum") for value in accumulators
        ]
        return combine(*totals) if len(totals) == 2 else totals[0]

    def _emit_columns(self, root: ex.Expr, column_offset: Value | int, lane_count: int) -> Value:
        builder, llvm_type = self.builder, format_vector_type(lane_count)

        def load_leaf(expr: ex.Expr) -> Value:
            if isinstance(expr, ex.Constant):
                return builder.load(llvm_type, self._get_parameter_pointer(expr), column_offset)
            operand = expr.args[0] if expr.args else expr
            assert isinstance(operand, Operand)
            if isinstance(expr, ex.Gather):
                return self._emit_gather(
                    expr, self.pointers[operand.index], column_offset, lane_count
                )
            if isinstance(expr, ex.SumRows):
                first, end = self.entry_offsets[operand.index : operand.index + 2]
                with builder.emit_loop(first, end, 8, [create_constant(llvm_type, 0)]) as rows:
                    term = builder.load(
                        llvm_type, builder.load("ptr", self.row, rows.index), column_offset
                    )
                    rows.carried = [builder.fadd(rows.carried[0], term)]
                return rows.carried[0]
            return builder.load(llvm_type, self.pointers[operand.index], column_offset)

        return emit_expression(builder, root, lane_count, dict(self.scalars), load_leaf)

    def _get_parameter_pointer(self, expr: ex.Expr) -> Value:
        return self.builder.gep(self.builder.args[2], 4 * self.parameters.add_parameter(expr))

    def _emit_gather(
        self, expr: ex.Gather, source: Value, column_offset: Value | int, lane_count: int
    ) -> Value:
        builder = self.builder
        offsets = builder.gep(self._get_parameter_pointer(expr), column_offset)
        value = Value(format_vector_type(lane_count), "poison")
        for lane in range(lane_count):
            element = builder.load(
                "float", source, builder.cast("zext", builder.load("i32", offsets, 4 * lane), "i64")
            )
            value = builder.emit_instruction(
                value.type, f"insertelement {value}, {element}, i32 {lane}"
            )
        return value
