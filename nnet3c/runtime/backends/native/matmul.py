"""A MatMul kernel's packed weight panels, and its function for each tile size."""

import itertools
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from nnet3c.arrays import Floats
from nnet3c.compiler.instructions import Kernel, Operand
from nnet3c.network import expressions as ex
from nnet3c.runtime.backends.native.expressions import emit_expression
from nnet3c.runtime.backends.native.ir import FunctionBuilder, Module, Value, format_vector_type
from nnet3c.runtime.backends.native.tiling import Tiling
from nnet3c.runtime.backends.parameters import fold_scales, is_vector_constant, walk_epilogue

TILE_ARGUMENT_TYPES = ("ptr", "i64", "i64", "ptr", "i64", "ptr", "ptr", "i64")
"""A tile function's argument types. `PackedMatMul.emit_tile` names the arguments."""


class PackedMatMul:
    """A panel holds its weights in step order, then a trailer with the epilogue's constants."""

    def __init__(self, kernel: Kernel, tiling: Tiling) -> None:
        assert kernel.matmul is not None
        self.kernel, self.tiling, self.algorithm = kernel, tiling, tiling.algorithm
        self.matmul: ex.Expr = kernel.matmul
        self.weights, scales, self.corrections = self.algorithm.quantize_matrices(
            kernel.matmul.weights
        )
        self.expr = fold_scales(kernel, scales)
        self.epilogue = walk_epilogue(self.expr)
        self.operands = [e for e in self.epilogue if isinstance(e, Operand)]
        self.constants = [
            expr
            for expr in self.epilogue
            if isinstance(expr, ex.Constant) and is_vector_constant(expr)
        ]
        self.trailer_vector_count = len(self.corrections) + len(self.constants)
        self.inputs_offset = 8 * self.algorithm.output_count * (1 + len(self.operands))

    @cached_property
    def signature(self) -> object:
        """A key that is equal for MatMuls whose tile functions are identical."""

        def describe_node(expr: ex.Expr) -> object:
            if isinstance(expr, ex.Apply):
                return expr.function, *map(self.epilogue.index, expr.args)
            if isinstance(expr, ex.Constant) and expr not in self.constants:
                return float(expr.values[0])
            return type(expr), expr.width == 1

        return self.algorithm, *map(describe_node, self.epilogue)

    def get_panel_bytes(self, column_count: int) -> int:
        algorithm = self.algorithm
        vector_count = -(-column_count // algorithm.target.lane_count)
        trailer = 4 * algorithm.target.lane_count * self.trailer_vector_count
        return vector_count * (
            sum(algorithm.depths) * algorithm.load_count * algorithm.vector_bytes + trailer
        )

    @property
    def size(self) -> int:
        full_panel_bytes = (self.tiling.panel_count - 1) * self.get_panel_bytes(
            self.tiling.panel_width
        )
        return full_panel_bytes + self.get_panel_bytes(self.tiling.last_panel_width)

    def pack_parameters(self, destination: NDArray[np.uint8]) -> None:
        """Writes the panels to `destination`, whose initial zeros pad the last panel."""
        weights = self.algorithm.arrange_weights(np.hstack(self.weights))
        with np.errstate(over="ignore"):
            trailer: Floats = np.array(
                [*self.corrections, *(constant.values for constant in self.constants)], "f4"
            )
        lane_count, width = self.algorithm.target.lane_count, self.tiling.panel_width
        stride = self.get_panel_bytes(width)
        for panel_index, start in enumerate(range(0, len(weights), width)):
            panel_weights = weights[start : start + width].transpose(1, 2, 0, 3)
            column_count = panel_weights.shape[2]
            padded_width = column_count + -column_count % lane_count
            memory = destination[panel_index * stride :][: self.get_panel_bytes(column_count)]
            body_size = panel_weights.nbytes // column_count * padded_width
            body = memory[:body_size].view(panel_weights.dtype)
            body = body.reshape(*panel_weights.shape[:2], padded_width, -1)
            body[:, :, :column_count] = panel_weights
            if len(trailer):
                constants = memory[body_size:].view(np.float32).reshape(-1, padded_width)
                constants[:, :column_count] = trailer[:, start : start + width]

    def emit_tile(
        self, module: Module, row_count: int, column_count: int, should_prefetch: bool
    ) -> str:
        algorithm = self.algorithm
        builder = FunctionBuilder(module, *TILE_ARGUMENT_TYPES)
        table, stride, last_row_offset, panel, column_offset, depths = builder.args[:6]
        prefetch_pointer, prefetch_step = builder.args[6:]
        lane_count = algorithm.target.lane_count
        vector_count = -(-column_count // lane_count)
        step_bytes = vector_count * algorithm.load_count * algorithm.vector_bytes
        # Rows past the end repeat the last one, so that few tile sizes are needed.
        entries = [table] + [
            builder.gep(table, builder.minimum(builder.mul(stride, row), last_row_offset))
            for row in range(1, row_count)
        ]
        if should_prefetch:  # The epilogue's rows are too far apart for the hardware prefetcher.
            for entry, pointer_offset in itertools.product(
                entries, range(0, self.inputs_offset, 8)
            ):
                start = builder.gep(builder.load("ptr", entry, pointer_offset), column_offset)
                for line in range(0, 4 * column_count, 64):
                    builder.prefetch(builder.gep(start, line))

        total_count = row_count * algorithm.accumulator_count * vector_count
        carried = [panel, prefetch_pointer] + [algorithm.create_zero_vector()] * total_count
        with builder.emit_loop(0, builder.load("i64", depths), 8, carried) as taps:
            inputs = [
                builder.load("ptr", builder.gep(entry, taps.index), self.inputs_offset)
                for entry in entries
            ]
            depth = builder.load("i64", builder.gep(depths, taps.index), 8)
            with builder.emit_loop(0, depth, 4, taps.carried) as steps:
                panel, prefetch_pointer, *accumulators = steps.carried
                for line in range(0, step_bytes, 64) if should_prefetch else ():
                    builder.prefetch(builder.gep(prefetch_pointer, line))
                pointers = [builder.gep(pointer, steps.index) for pointer in inputs]
                accumulators = algorithm.emit_step(builder, pointers, panel, accumulators)
                steps.carried = [
                    builder.gep(panel, step_bytes),
                    builder.gep(prefetch_pointer, prefetch_step),
                    *accumulators,
                ]
            taps.carried = steps.carried
        trailer, _, *accumulators = taps.carried
        self._emit_epilogues(builder, entries, accumulators, trailer, column_offset, column_count)
        return module.add_function(builder)

    def _emit_epilogues(
        self,
        builder: FunctionBuilder,
        entries: list[Value],
        accumulators: list[Value],
        trailer: Value,
        column_offset: Value,
        column_count: int,
    ) -> None:
        algorithm = self.algorithm
        lane_count = algorithm.target.lane_count
        vector_count = -(-column_count // lane_count)
        # Vectors are the outer loop, so that each constant is loaded once.
        for vector_index in range(vector_count):
            valid_lane_count = min(lane_count, column_count - vector_index * lane_count)
            constant_offsets = range(
                4 * lane_count * vector_index,
                4 * lane_count * vector_count * self.trailer_vector_count,
                4 * lane_count * vector_count,
            )
            constants = [
                builder.load(format_vector_type(lane_count), trailer, offset)
                for offset in constant_offsets
            ]
            offset = builder.add(column_offset, 4 * lane_count * vector_index)
            by_row = itertools.batched(
                accumulators[vector_index::vector_count], algorithm.accumulator_count
            )
            for entry, row_accumulators in zip(entries, map(list, by_row)):
                self._emit_epilogue(
                    builder, entry, row_accumulators, constants, offset, valid_lane_count
                )

    def _emit_epilogue(
        self,
        builder: FunctionBuilder,
        entry: Value,
        accumulators: list[Value],
        trailer: list[Value],
        offset: Value,
        lane_count: int,
    ) -> None:
        """Emits the epilogue and the store for one vector of one table row."""
        algorithm = self.algorithm
        correction_count = len(self.corrections)
        staged_row = builder.load("ptr", entry, self.inputs_offset)
        results = algorithm.emit_outputs(
            builder, accumulators, staged_row, trailer[:correction_count]
        )
        for output in reversed(range(algorithm.output_count)):
            first_entry = output * (1 + len(self.operands))
            out, *pointers = (
                builder.load("ptr", entry, 8 * (first_entry + i))
                for i in range(1 + len(self.operands))
            )
            values = zip(
                [self.matmul, *self.constants], [results[output], *trailer[correction_count:]]
            )
            emitted_values = {
                expr: builder.shuffle(value, range(lane_count)) for expr, value in values
            }
            for operand, pointer in zip(self.operands, pointers):
                if operand.width == 1:
                    emitted_values[operand] = builder.load(format_vector_type(1), pointer)
                else:
                    emitted_values[operand] = builder.load(
                        format_vector_type(lane_count), pointer, offset
                    )
            result = emit_expression(
                builder, self.expr, lane_count, emitted_values, emitted_values.__getitem__
            )
            builder.store(result, out, offset)
