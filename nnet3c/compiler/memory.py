"""Allocates a stream's state and scratch memory."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Ints
from nnet3c.compiler.instructions import Space
from nnet3c.compiler.loop_detection import Loop, UnrolledChunks
from nnet3c.compiler.program import Ring

ALIGNMENT = 16
"""The row alignment in floats: one cache line."""


def align_size(size: int) -> int:
    return size + -size % ALIGNMENT


@dataclass(frozen=True, eq=False)
class StateLayout:
    """The addresses of the rows of a value that later chunks read."""

    space: int
    offsets: Ints
    """Indexed by time index. Undefined for a row that is not carried."""


def allocate_state(
    unrolled: UnrolledChunks, loop: Loop, start: int
) -> tuple[Mapping[str, StateLayout], tuple[Ring, ...], int]:
    """Allocates slot memory from offset `start` for the values that later chunks read.

    Returns each value's layout, the rings and the slot size. A row's index in its buffer is its
    rank among the value's carried rows modulo the capacity, so no row is moved. If one loop
    iteration fills the buffer, all iterations use the same addresses and no ring is needed.
    """
    layouts: dict[str, StateLayout] = {}
    rings: list[Ring] = []
    time_indexes = np.arange(unrolled.timeline.length)
    for name, value in unrolled.graph.values.items():
        definition_chunk = unrolled.computed[name].copy()
        last_use_chunk = unrolled.last_read[name]
        definition_chunk[unrolled.find_zeroed_indexes(name)] = -1
        carried_indexes = np.flatnonzero(
            (definition_chunk < loop.end) & (last_use_chunk > definition_chunk)
        )
        if len(carried_indexes) == 0:
            continue
        unrolled.timeline.count_work(4 * loop.end, len(carried_indexes) // 8)
        phases = np.unique(carried_indexes % loop.frame_shift)
        ranks = time_indexes // loop.frame_shift * len(phases) + np.searchsorted(
            phases, time_indexes % loop.frame_shift
        )
        live_ranks = (
            ranks[
                carried_indexes[
                    (definition_chunk[carried_indexes] <= chunk)
                    & (last_use_chunk[carried_indexes] > chunk)
                ]
            ]
            for chunk in range(-1, loop.end)
        )
        span = max(int(np.ptp(live)) + 1 for live in live_ranks if len(live))
        ring_period = 1 << ((span - 1) // len(phases)).bit_length()
        stride = align_size(value.dim)
        size = ring_period * len(phases) * stride
        offsets = ranks * stride % size
        if ring_period == 1:
            layouts[name] = StateLayout(Space.SLOT, start + offsets)
        else:
            layouts[name] = StateLayout(Space.FIRST_RING + len(rings), offsets)
            rings.append(Ring(start, size // ring_period, size))
        start = limits.MAX_STREAM_FLOATS.check(start + size)
    return layouts, tuple(rings), start


class ScratchAllocator:
    """A first-fit allocator, which reuses a few buffers so that they stay in the cache."""

    def __init__(self, reuse: bool) -> None:
        self.size = 0
        self._reuse = reuse
        self._allocated: list[tuple[int, int]] = []

    def allocate_buffer(self, size: int) -> int:
        start = 0 if self._reuse else self.size
        for begin, end in self._allocated:
            if begin - start >= size:
                break
            start = end
        if self._reuse:
            bisect.insort(self._allocated, (start, start + size))
        self.size = limits.MAX_STREAM_FLOATS.check(max(self.size, start + size))
        return start

    def free_buffer(self, start: int) -> None:
        self._allocated = [block for block in self._allocated if block[0] != start]
