"""The generated functions, parameters and address tables of one kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from nnet3c.arrays import Floats, Ints
from nnet3c.compiler.instructions import Access, Instruction, Kernel
from nnet3c.runtime.backends.native.descriptors import SPACE_BITS, InstructionDescriptor
from nnet3c.runtime.backends.native.matmul import PackedMatMul

STAGING_BLOCK_BYTES = 192 * 1024
"""Inputs are staged in blocks of about this size, to stay in the second-level cache."""


def _encode_entries(access: Access, row_count: int) -> Ints:
    return (access.offsets.astype(np.int64) << SPACE_BITS + 2 | access.spaces).reshape(
        row_count, -1
    )


def _encode_table(instruction: Instruction, accesses: list[Access]) -> Ints:
    return np.hstack([_encode_entries(access, instruction.row_count) for access in accesses])


@dataclass
class RowwiseCode:
    function: str
    parameters: Floats
    staged_bytes: int = 0
    row_cost: int = 0

    def __str__(self) -> str:
        return "element-wise"

    @property
    def size(self) -> int:
        return self.parameters.nbytes

    def pack_parameters(self, destination: NDArray[np.uint8]) -> None:
        destination[:] = self.parameters.view(np.uint8)

    def build_table(self, instruction: Instruction) -> Ints:
        return _encode_table(instruction, [instruction.out, *instruction.reads])

    def create_descriptor(
        self, get_address: Callable[[str], int], retain_array: Callable[[Ints], int]
    ) -> InstructionDescriptor:
        return InstructionDescriptor(rowwise_function=get_address(self.function))


@dataclass
class MatMulCode:
    packed: PackedMatMul
    staging_function: str | None
    tiles: dict[int, tuple[str, str]] = field(default_factory=dict)
    """Maps row counts, in descending order, to the functions for a full and the last panel."""

    def __str__(self) -> str:
        algorithm, tiling = self.packed.algorithm, self.packed.tiling
        shape = f"{tiling.column_count}x{sum(algorithm.tap_widths)}"
        fir = (
            f" FIR({algorithm.output_count},{algorithm.load_count})"
            if algorithm.output_count > 1
            else ""
        )
        return (
            f"{shape} {algorithm.precision}{fir} tile {tiling.max_row_count}x{tiling.vector_count}"
        )

    @property
    def size(self) -> int:
        return self.packed.size

    @property
    def row_cost(self) -> int:
        """The estimated time for one row, in float32 multiply-adds."""
        speedup = 3 if self.packed.algorithm.precision == "int8" else 1
        return self.packed.kernel.multiply_add_count // speedup

    @property
    def block_rows(self) -> int:
        tile_rows = self.packed.tiling.max_row_count
        row_bytes = self.packed.algorithm.staged_bytes
        return (
            tile_rows * max(4, STAGING_BLOCK_BYTES // (tile_rows * row_bytes))
            if row_bytes
            else 2**24
        )

    @property
    def staged_bytes(self) -> int:
        return self.block_rows * self.packed.algorithm.staged_bytes

    def pack_parameters(self, destination: NDArray[np.uint8]) -> None:
        self.packed.pack_parameters(destination)

    def build_table(self, instruction: Instruction) -> Ints:
        outputs = [
            instruction.out,
            *(instruction.reads[operand.index] for operand in self.packed.operands),
        ]
        taps = encode_taps(self.packed.kernel, instruction)
        return self.packed.algorithm.build_table(_encode_table(instruction, outputs), taps)

    def create_descriptor(
        self, get_address: Callable[[str], int], retain_array: Callable[[Ints], int]
    ) -> InstructionDescriptor:
        tiling, algorithm = self.packed.tiling, self.packed.algorithm
        tile_count = 3 * tiling.max_row_count
        sizes = [
            tiling.choose_tile_sizes(remaining, tuple(self.tiles))[1][0]
            for remaining in range(1, tile_count + 1)
        ]
        return InstructionDescriptor(
            staging_function=get_address(self.staging_function) if self.staging_function else 0,
            inputs_offset=self.packed.inputs_offset,
            block_bytes=self.block_rows,  # The linker multiplies this by the stride.
            tiles=retain_array(
                np.array([[*map(get_address, self.tiles[size]), size] for size in sizes])
            ),
            tile_count=tile_count,
            max_tile_rows=tiling.max_row_count,
            depths=retain_array(
                np.array([8 * len(algorithm.depths), *(4 * depth for depth in algorithm.depths)])
            ),
            end_panel=tiling.panel_count,
            last_panel=tiling.panel_count - 1,
            panel_bytes=self.packed.get_panel_bytes(tiling.panel_width),
            panel_row_bytes=4 * tiling.panel_width,
            step_bytes=tiling.vector_count * algorithm.load_count * algorithm.vector_bytes,
        )


def encode_taps(kernel: Kernel, instruction: Instruction) -> Ints:
    return _encode_table(instruction, [instruction.reads[index] for index in kernel.taps])
