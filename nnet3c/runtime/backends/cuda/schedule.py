"""Converts each chunk of a Program into kernel launches. It needs no GPU.

Launches dominate a small batch, so a matrix multiplication and its epilogue are one kernel, and
all state stores are one more. Arithmetic dominates a large batch, which uses cuBLAS.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.compiler.instructions import Access, Chunk, Instruction, Kernel, Operand, Space
from nnet3c.compiler.memory import align_size
from nnet3c.compiler.program import Program
from nnet3c.runtime.backends.cuda import cublas_kernels, kernels
from nnet3c.runtime.backends.cuda.expressions import BoundExpression
from nnet3c.runtime.backends.cuda.source import BLOCK_SIZE, KernelCode, Module, encode_entries
from nnet3c.runtime.backends.cuda.storage import defer_state_stores
from nnet3c.runtime.backends.cuda.weights import Weights
from nnet3c.runtime.backends.parameters import fold_scales, pack_parameters, walk_epilogue
from nnet3c.runtime.precision import Precision


class Launch(NamedTuple):
    code: KernelCode
    table: Ints
    parameters: Floats
    buffer: Floats | Literal["taps", "sums"] | None = None
    """The kernel's weights, or the name of a buffer that it shares with cuBLAS."""


class Gemm(NamedTuple):
    """sums[p] = scale * taps[p] @ weights[p].T, with `row_count` rows for each stream."""

    weights: Floats
    row_count: int
    scale: float


INPUT_COPIES = [
    Launch(
        KernelCode(name, BLOCK_SIZE, 2 * BLOCK_SIZE), np.zeros(0, np.int32), np.zeros(0, np.float32)
    )
    for name in ("copy_leading_inputs", "copy_trailing_inputs")
]
"""The kernels of prelude.cuh that precede and follow each chunk."""


class Schedule(NamedTuple):
    """Sizes are in floats, for each stream."""

    steps: list[Launch | Gemm]
    scratch_size: int

    @property
    def taps_size(self) -> int:
        return self._get_max_size(excluded_axis=-2)

    @property
    def sums_size(self) -> int:
        return self._get_max_size(excluded_axis=-1)

    def _get_max_size(self, excluded_axis: int) -> int:
        gemms = (step for step in self.steps if isinstance(step, Gemm))
        sizes = (g.row_count * g.weights.nbytes // g.weights.shape[excluded_axis] for g in gemms)
        return align_size(max(sizes, default=0) // 4)


class _PreparedKernel:
    """What all instructions of one kernel share."""

    def __init__(self, kernel: Kernel, precision: Precision) -> None:
        self.weights = Weights(kernel.matmul, precision) if kernel.matmul else None
        self.root = fold_scales(kernel, self.weights.scales if self.weights else None)
        self.parameters, self.parameter_offsets = pack_parameters(self.root, alignment=4)


class LaunchPlanner:
    """Adds the kernels of each schedule to `module`."""

    def __init__(self, program: Program, precision: Precision) -> None:
        self.module = Module()
        self._program = program
        self._prepared = [_PreparedKernel(kernel, precision) for kernel in program.kernels]

    def schedule_small_batch(self, chunk: Chunk) -> Schedule:
        return self._schedule_chunk(defer_state_stores(self._program, chunk), use_cublas=False)

    def schedule_large_batch(self, chunk: Chunk) -> Schedule:
        return self._schedule_chunk(chunk, use_cublas=True)

    def _schedule_chunk(self, chunk: Chunk, use_cublas: bool) -> Schedule:
        steps: list[Launch | Gemm] = []
        runs = groupby(chunk.instructions, lambda i: self._program.kernels[i.kernel].is_carry)
        for is_state_store, instructions in runs:
            if is_state_store:
                steps.append(self._schedule_state_stores(list(instructions)))
            else:
                for instruction in instructions:
                    steps += self._schedule_instruction(instruction, use_cublas)
        return Schedule(steps, align_size(chunk.scratch_size))

    def _encode_table(self, accesses: list[Access], row_count: int) -> Ints:
        columns = [encode_entries(self._program, access, row_count) for access in accesses]
        return np.concatenate(columns, axis=1)

    def _schedule_state_stores(self, stores: list[Instruction]) -> Launch:
        table = np.concatenate([self._encode_table([i.out, *i.reads], i.row_count) for i in stores])
        widths = np.repeat([i.out.width for i in stores], [i.row_count for i in stores])
        code = kernels.generate_copy(self.module, len(table))
        return Launch(code, table, widths.astype(np.int32).view(np.float32))

    def _choose_lanes(self, accesses: list[Access], widths: list[int]) -> int:
        """Returns 4 if every row can be accessed 16 bytes at a time, and otherwise 1."""
        # Slots and scratch are aligned, but the streams' output spaces are contiguous.
        is_output_misaligned = self._program.chunks[0].output_size % 4 != 0
        misaligned = (
            a.offsets % 4 | (a.spaces == Space.OUTPUT) & is_output_misaligned for a in accesses
        )
        return 1 if any(width % 4 for width in widths) or any(map(np.any, misaligned)) else 4

    def _bind_expression(self, instruction: Instruction) -> tuple[BoundExpression, Ints]:
        """Returns the expression of `instruction`, and its table as [row, entry, field]."""
        kernel = self._program.kernels[instruction.kernel]
        prepared, row_count = self._prepared[instruction.kernel], instruction.row_count
        epilogue = walk_epilogue(prepared.root)
        accesses, operand_entries, end = [instruction.out], {}, 1
        for operand in (expr for expr in epilogue if isinstance(expr, Operand)):
            accesses.append(instruction.reads[operand.index])
            start, end = end, end + accesses[-1].offsets.size // row_count
            operand_entries[operand.index] = range(start, end)
        widths = [width for width in (kernel.width, *(e.width for e in epilogue)) if width > 1]
        lanes = self._choose_lanes([access for access in accesses if access.width > 1], widths)
        table = self._encode_table(
            accesses + [instruction.reads[t] for t in kernel.taps], row_count
        )
        expression = BoundExpression(
            prepared.root,
            kernel.width,
            prepared.parameter_offsets,
            operand_entries,
            table.shape[1],
            lanes,
        )
        return expression, table

    def _schedule_instruction(
        self, instruction: Instruction, use_cublas: bool
    ) -> Iterator[Launch | Gemm]:
        module, row_count = self.module, instruction.row_count
        prepared = self._prepared[instruction.kernel]
        parameters, weights = prepared.parameters, prepared.weights
        expression, table = self._bind_expression(instruction)
        if weights is None:
            yield Launch(kernels.generate_rowwise(module, expression, row_count), table, parameters)
            return
        taps = [instruction.reads[tap] for tap in self._program.kernels[instruction.kernel].taps]
        tap_lanes = self._choose_lanes(taps, weights.tap_widths)
        if not use_cublas:
            code = kernels.generate_direct_matmul(module, expression, weights, tap_lanes, row_count)
            yield Launch(code, table, parameters, weights.matrix)
            return
        is_paired = weights.can_pair_rows(table[:, -len(taps) :])
        code = cublas_kernels.generate_gather(
            module, expression, weights, tap_lanes, row_count, is_paired
        )
        yield Launch(code, table, parameters, "taps")
        if is_paired:
            yield Gemm(weights.paired_matrices, row_count // 2, 1.0)
        else:
            scale = cublas_kernels.FLOAT16_SUM_SCALE if weights.is_float16 else 1.0
            yield Gemm(weights.matrix, row_count, scale)
        code = cublas_kernels.generate_epilogue(module, expression, weights, row_count, is_paired)
        yield Launch(code, table, parameters, "sums")
