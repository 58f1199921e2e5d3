"""A Program: immutable data that any back end can execute."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.compiler.instructions import Access, Chunk, Kernel, Space
from nnet3c.compiler.printer import format_listing


@dataclass(frozen=True, slots=True)
class Ring:
    """A ring buffer in the slot, for values that outlive one loop iteration.

    In iteration n, an offset addresses slot[start + (offset + n * step) % size], so no row is
    moved.
    """

    start: int
    step: int
    size: int


@dataclass(frozen=True, eq=False)
class Program:
    """Executes `chunks` in order, and then repeats those from `loop_start` on."""

    kernels: tuple[Kernel, ...]
    chunks: tuple[Chunk, ...]
    loop_start: int
    loop_frames: int
    """The time shift of one loop iteration."""
    rings: tuple[Ring, ...]
    slot_size: int
    zeros_size: int
    fixed_values: frozenset[str]
    """The values whose times do not shift with the loop."""
    zeroed: tuple[Access, ...]
    """The slot rows that are read before they are written. A new stream must zero them."""

    @property
    def prologue(self) -> tuple[Chunk, ...]:
        return self.chunks[: self.loop_start]

    @property
    def steady_state(self) -> tuple[Chunk, ...]:
        return self.chunks[self.loop_start :]

    @property
    def ring_period(self) -> int:
        """The number of iterations, a power of two, after which all ring addresses repeat."""
        return max((ring.size // ring.step for ring in self.rings), default=1)

    @cached_property
    def scratch_size(self) -> int:
        return max(chunk.scratch_size for chunk in self.chunks)

    @cached_property
    def space_starts(self) -> tuple[int, ...]:
        """The start addresses of the zeros, slot, scratch and output spaces when concatenated."""
        return tuple(accumulate((0, self.zeros_size, self.slot_size, self.scratch_size)))

    @cached_property
    def _space_table(self) -> Ints:
        rows = [(start, 0, 2**62) for start in self.space_starts]
        rows += [
            (self.space_starts[Space.SLOT] + ring.start, ring.step, ring.size)
            for ring in self.rings
        ]
        return np.array(rows).T

    def compute_addresses(self, access: Access, iteration: int | Ints) -> Ints:
        """Returns the addresses of `access` in the concatenated spaces, for each `iteration`."""
        start, step, size = self._space_table[:, access.spaces]
        addresses: Ints = start + (access.offsets + np.multiply.outer(iteration, step)) % size
        return addresses

    def count_multiply_adds(self, chunk: Chunk) -> int:
        return sum(
            instruction.row_count * self.kernels[instruction.kernel].multiply_add_count
            for instruction in chunk.instructions
        )

    def __str__(self) -> str:
        return format_listing(
            self.kernels, self.chunks, self.zeroed, self.loop_start, self.loop_frames
        )
