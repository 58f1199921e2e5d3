"""Generates the IR module for a Program's kernels, and packs their parameters."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from nnet3c.compiler.instructions import Instruction, Kernel
from nnet3c.compiler.program import Program
from nnet3c.runtime.backends.native.driver import emit_driver
from nnet3c.runtime.backends.native.gemm import GemmAlgorithm
from nnet3c.runtime.backends.native.ir import Module
from nnet3c.runtime.backends.native.kernel_code import MatMulCode, RowwiseCode, encode_taps
from nnet3c.runtime.backends.native.matmul import PackedMatMul
from nnet3c.runtime.backends.native.rowwise import emit_rowwise_kernel
from nnet3c.runtime.backends.native.target import Target
from nnet3c.runtime.backends.native.tiling import choose_tiling
from nnet3c.runtime.memory import allocate_aligned_zeros
from nnet3c.runtime.precision import Precision, choose_kernel_precision

L2_BYTES, L3_BYTES = 1 << 20, 16 << 20
"""Weights up to these sizes stay in those caches."""
COMPUTE_BOUND_FMA_COUNT = 4
"""A tile with this many FMAs for each weight load has free load slots for prefetches."""


class KernelModule:
    """One IR module, and the layout of one parameter block in kernel order."""

    def __init__(self, program: Program, target: Target, precision: Precision) -> None:
        self.module = Module(target)
        self.entry_points = emit_driver(self.module)
        uses: dict[int, list[Instruction]] = defaultdict(list)
        # A kernel is tuned for the steady state, or for the prologue if only that uses it.
        for chunks in (program.steady_state, program.prologue):
            tuned_kernels = set(uses)
            for chunk in chunks:
                for instruction in chunk.instructions:
                    if instruction.kernel not in tuned_kernels:
                        uses[instruction.kernel].append(instruction)
        weight_count = sum(kernel.multiply_add_count for kernel in program.kernels)
        self._weight_bytes = weight_count * np.dtype(precision).itemsize
        self._tiles: dict[object, str] = {}
        self.codes = [
            self._generate_kernel(kernel, uses[i], precision)
            for i, kernel in enumerate(program.kernels)
        ]
        self.parameter_offsets = np.cumsum(
            [0, *(code.size + -code.size % 64 for code in self.codes)]
        )

    def _generate_kernel(
        self, kernel: Kernel, instructions: list[Instruction], precision: Precision
    ) -> RowwiseCode | MatMulCode:
        largest_instruction = max(instructions, key=lambda instruction: instruction.row_count)
        if kernel.matmul is None:
            pointer_counts = [
                read.offsets.size // largest_instruction.row_count
                for read in largest_instruction.reads
            ]
            return RowwiseCode(*emit_rowwise_kernel(self.module, kernel, pointer_counts))
        widths = tuple(tap.width for tap in kernel.matmul.args)
        precision = choose_kernel_precision(kernel, precision)
        taps = encode_taps(kernel, largest_instruction)
        tiling = choose_tiling(self.module.target, precision, kernel.width, widths, taps)
        packed_matmul = PackedMatMul(kernel, tiling)
        code = MatMulCode(packed_matmul, tiling.algorithm.emit_staging_function(self.module))
        sizes = {tiling.max_row_count}
        for instruction in {i.row_count: i for i in instructions}.values():
            sizes.update(tiling.choose_tile_sizes(len(code.build_table(instruction)))[1])
        max_column_count = tiling.panel_width if tiling.panel_count > 1 else tiling.last_panel_width
        for row_count in sorted(sizes, reverse=True):
            code.tiles[row_count] = (
                self._get_tile_function(code, row_count, max_column_count),
                self._get_tile_function(code, row_count, tiling.last_panel_width),
            )
        return code

    def _get_tile_function(self, code: MatMulCode, row_count: int, column_count: int) -> str:
        key = code.packed.signature, row_count, column_count
        if key not in self._tiles:
            should_prefetch = self._should_prefetch(code.packed.algorithm, row_count)
            self._tiles[key] = code.packed.emit_tile(
                self.module, row_count, column_count, should_prefetch
            )
        return self._tiles[key]

    def _should_prefetch(self, algorithm: GemmAlgorithm, row_count: int) -> bool:
        """Returns whether a tile should prefetch its weights.

        Prefetches occupy load slots, and a Zen core's hardware prefetcher streams floats from L3.
        """
        has_hardware_prefetch = (
            algorithm.target.cpu.startswith("znver") and algorithm.precision != "int8"
        )
        is_compute_bound = (
            row_count * algorithm.accumulator_count
            >= COMPUTE_BOUND_FMA_COUNT * algorithm.load_count
        )
        return self._weight_bytes > (
            L3_BYTES if has_hardware_prefetch and not is_compute_bound else L2_BYTES
        )

    def pack_parameters(self) -> NDArray[np.uint8]:
        block = allocate_aligned_zeros(int(self.parameter_offsets[-1]), np.uint8, huge_pages=True)
        for code, offset in zip(self.codes, self.parameter_offsets):
            code.pack_parameters(block[offset : offset + code.size])
        return block
