"""The NumPy back end: an interpreter that defines the semantics of a Program."""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnet3c.arrays import Floats, Ints
from nnet3c.compiler.instructions import Access, Chunk, Instruction, Operand
from nnet3c.compiler.program import Program
from nnet3c.network import expressions as ex
from nnet3c.network.evaluate import evaluate_expression
from nnet3c.runtime.backends.base import Backend
from nnet3c.runtime.backends.slot_group import (
    SlotGroup,
    SlotSelector,
    group_by_chunk,
    interpret_push,
)
from nnet3c.runtime.chunk_schedule import Counts, PushRequest
from nnet3c.runtime.layout import Layout, Region
from nnet3c.runtime.memory import Slab
from nnet3c.runtime.precision import (
    Precision,
    choose_kernel_precision,
    quantize_weights,
    simulate_int8_rows,
)

MAX_GROUP_FLOATS = 2**24
"""The approximate memory limit, in floats, of one group of streams or of frames."""


class NumpyBackend(Backend):
    def __init__(
        self,
        program: Program,
        precision: Precision = "float32",
        dtype: type[np.floating] = np.float32,
    ) -> None:
        self.program, self.dtype = program, dtype
        self._row_widths = [
            sum(expr.width for expr in ex.walk(kernel.expr)) for kernel in program.kernels
        ]
        self._matrices: dict[ex.Expr, tuple[Floats, Precision]] = {}
        for kernel in program.kernels:
            if kernel.matmul:
                matrix = np.hstack(kernel.matmul.weights)
                kernel_precision = choose_kernel_precision(kernel, precision)
                if kernel_precision != "float32":
                    quantized, scales = quantize_weights(matrix, kernel_precision)
                    matrix = quantized * scales[:, None]
                self._matrices[kernel.matmul] = matrix.astype(dtype, copy=False), kernel_precision

    def bind_slab(self, layout: Layout, slab: Slab) -> SlotSelector:
        return partial(_NumpySlotGroup, self, layout, slab)

    def run_slots(
        self,
        chunk_index: int,
        slab: Slab,
        slots: Ints,
        iterations: Ints,
        out: Floats,
        offsets: Ints,
    ) -> None:
        """Runs a chunk for `slots`, and writes each slot's output space at its offset in `out`."""
        program = self.program
        chunk = program.chunks[chunk_index]
        _, slot_start, scratch_start, output_start = program.space_starts
        size = output_start + chunk.output_size
        peak_size = size
        if len(slots) > 1:
            temporaries = (
                len(i.out.offsets) * self._count_row_values(i) for i in chunk.instructions
            )
            peak_size += max(temporaries, default=0)
        group_count = min(len(slots), 1 + len(slots) * peak_size // MAX_GROUP_FLOATS)
        for group in np.array_split(np.arange(len(slots)), group_count):
            # Scratch starts as NaN, which exposes reads of uninitialised memory.
            memory = np.full((len(group), size), np.nan, self.dtype)
            memory[:, :slot_start] = 0
            memory[:, slot_start:scratch_start] = [slab.rows[slot] for slot in slots[group]]
            self._run_chunk(chunk, memory, iterations[group])
            for row, slot, offset in zip(memory, slots[group], offsets[group]):
                slab.rows[slot][:] = row[slot_start:scratch_start]
                out.reshape(-1)[offset : offset + chunk.output_size] = row[output_start:]

    def _run_chunk(self, chunk: Chunk, memory: Floats, iterations: Ints) -> None:
        streams = np.arange(len(memory))[:, None, None]

        def locate_access(access: Access, rows: slice) -> tuple[Floats, tuple[Ints, Ints]]:
            """Returns a view and an index; `view[index]` is [stream, frame, position, column]."""
            windows = sliding_window_view(memory, access.width, axis=1, writeable=True)
            addresses = self.program.compute_addresses(access, iterations)
            return windows, (streams, addresses[..., rows, :])

        def load_operand(reads: tuple[Access, ...], rows: slice, leaf: ex.Leaf) -> Floats:
            assert isinstance(leaf, Operand)
            windows, index = locate_access(reads[leaf.index], rows)
            return windows[index]

        for instruction in chunk.instructions:
            expr = self.program.kernels[instruction.kernel].expr
            step = max(1, MAX_GROUP_FLOATS // self._count_row_values(instruction))
            for start in range(0, len(instruction.out.offsets), step):
                rows = slice(start, start + step)
                windows, index = locate_access(instruction.out, rows)
                load_rows = partial(load_operand, instruction.reads, rows)
                windows[index] = evaluate_expression(
                    expr, load_rows, self.dtype, self._multiply_matrix
                )

    def _count_row_values(self, instruction: Instruction) -> int:
        """Returns an upper bound on the temporary values for one frame of one stream."""
        position_count: int = max(
            access.offsets.shape[1] for access in (instruction.out, *instruction.reads)
        )
        return position_count * self._row_widths[instruction.kernel]

    def _multiply_matrix(self, matmul: ex.MatMul, taps: list[Floats]) -> Floats:
        matrix, precision = self._matrices[matmul]
        # One BLAS call for each stream, so that its rounding does not depend on the batch.
        rows = np.concatenate(taps, axis=-1).reshape(len(taps[0]), -1, matrix.shape[1])
        rows = simulate_int8_rows(rows) if precision == "int8" else rows
        return (rows @ matrix.T).reshape(*taps[0].shape[:-1], -1)


class _NumpySlotGroup(SlotGroup):
    def __init__(
        self, backend: NumpyBackend, layout: Layout, slab: Slab, slots: int | Ints
    ) -> None:
        self._backend, self._layout, self._slab, self.slots = backend, layout, slab, slots

    def execute_push(
        self, request: PushRequest, sources: list[Floats | None], out: Floats, chunk_count: int
    ) -> None:
        self._out = out
        interpret_push(self._layout, self, request, sources)
        del self._out

    def write_rows(
        self,
        region: Region,
        target_row: Counts,
        row_count: Counts,
        source: Floats | None,
        *rows: Counts,
    ) -> None:
        for slot, target, count, base, first, last in np.broadcast(
            self.slots, target_row, row_count, *rows
        ):
            view = region.get_view(self._slab.rows[slot])
            indexes = base + np.arange(first, first + count).clip(0, last)
            view[target : target + count] = (view if source is None else source)[indexes]

    def run_chunk(self, *arguments: Counts) -> None:
        slots, is_due, chunk_indexes, iterations, offsets = np.atleast_1d(self.slots, *arguments)
        for index, due in group_by_chunk(is_due, chunk_indexes):
            self._backend.run_slots(
                index, self._slab, slots[due], iterations[due], self._out, offsets[due]
            )
