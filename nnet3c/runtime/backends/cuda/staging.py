"""Collects the work of one push into packets, each of which is one upload.

A packet overwrites the start of the staging buffer, whose address the graphs have built in. It
has the two `CopyList`s, the `Job`s and the `RowCopy`s of prelude.cuh. The first packet of a push
also has the frames and i-vectors that were on the host.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.runtime.backends.cuda.device import Device
from nnet3c.runtime.backends.cuda.source import ceil_divide
from nnet3c.runtime.backends.slot_group import SlotGroup, group_by_chunk, interpret_push
from nnet3c.runtime.chunk_schedule import Counts, PushRequest
from nnet3c.runtime.layout import Layout, Region
from nnet3c.runtime.memory import Slab

HEADER_WORDS, JOB_WORDS, COPY_WORDS = 4, 5, 6
"""A word is an int64."""

type PacketBuilder = Callable[[Ints, bool], Ints]
"""From a table of jobs, and whether it is the chunk's last, returns a packet in pinned memory."""


class ChunkJobs(NamedTuple):
    chunk_index: int
    slot_addresses: Ints
    output_addresses: Ints
    iterations: Ints


class PacketQueue(Protocol):
    memory: Device

    def reserve_staging(self, word_count: int) -> int:
        """Returns the staging buffer's address."""

    def submit_jobs(self, jobs: ChunkJobs, build_packet: PacketBuilder) -> None: ...

    def submit_copies(self, packet: Ints, slot_count: int) -> None: ...


class DeviceSlotGroup(SlotGroup):
    """Defers each chunk by one step, so that the frames left over after it share its packet."""

    def __init__(self, queue: PacketQueue, layout: Layout, slab: Slab, slots: int | Ints) -> None:
        self._queue, self._device, self.slots = queue, queue.memory, slots
        self._layout = layout
        self._addresses = slab.addresses[np.atleast_1d(slots)]

    def execute_push(
        self, request: PushRequest, sources: list[Floats | None], out: Floats, chunk_count: int
    ) -> None:
        if not len(self._addresses):
            return
        self._output_address = self._device.get_address(out)
        interpret_push(self._layout, self, request, self._stage_sources(sources))
        if self._deferred_jobs:
            self._queue.submit_jobs(self._deferred_jobs, self._build_packet)
        else:
            packet = self._build_packet(np.empty((0, JOB_WORDS), np.int64), True)
            self._queue.submit_copies(packet, len(self._addresses))
        self._device_arrays.clear()

    def _stage_sources(self, arrays: list[Floats | None]) -> list[int | None]:
        """Begins a push, and returns the address that each array has, or will have."""
        # A packet has the copies of at most two steps.
        slot_words = JOB_WORDS + 2 * len(arrays) * COPY_WORDS
        sizes = (ceil_divide(a.size, 2) if isinstance(a, np.ndarray) else 0 for a in arrays)
        table_words = HEADER_WORDS + len(self._addresses) * slot_words
        *offsets, self._first_packet_words = accumulate(sizes, initial=table_words)
        self._staging_address = self._queue.reserve_staging(self._first_packet_words)
        self._deferred_jobs: ChunkJobs | None = None
        self._leading_copies: list[Ints] = []
        self._trailing_copies: list[Ints] = []
        self._host_arrays: list[tuple[int, Floats]] = []
        self._device_arrays: list[Any] = []
        return list(map(self._add_source, arrays, offsets))

    def _add_source(self, array: Floats | None, offset: int) -> int | None:
        if array is None:
            return None
        if isinstance(array, np.ndarray):
            self._host_arrays.append((offset, array))
            return self._staging_address + 8 * offset
        self._device_arrays.append(self._device.import_array(array))
        return self._device.get_address(self._device_arrays[-1])

    def write_rows(
        self,
        region: Region,
        target_row: Counts,
        row_count: Counts,
        source: int | None,
        base_row: Counts,
        first_row: Counts,
        last_row: Counts,
    ) -> None:
        address, row_bytes = self._addresses + 4 * region.offset, 4 * region.dim
        target_address = address + target_row * row_bytes
        source_address = (address if source is None else source) + base_row * row_bytes
        copies = np.empty((len(address), COPY_WORDS), np.int64)
        for index, field in enumerate(
            (target_address, source_address, first_row, last_row, row_count, region.dim)
        ):
            copies[:, index] = field
        self._trailing_copies.append(copies)

    def run_chunk(self, *arguments: Counts) -> None:
        is_due, chunk_indexes, iterations, offsets = np.atleast_1d(*arguments)
        for index, due in group_by_chunk(is_due, chunk_indexes):
            copies, self._trailing_copies = self._trailing_copies, []
            if self._deferred_jobs:
                self._queue.submit_jobs(self._deferred_jobs, self._build_packet)
            self._leading_copies = copies
            outputs = self._output_address + 4 * offsets[due]
            self._deferred_jobs = ChunkJobs(index, self._addresses[due], outputs, iterations[due])

    def _build_packet(self, jobs: Ints, is_last: bool) -> Ints:
        trailing: Sequence[Ints] = self._trailing_copies if is_last else ()
        leading_count, trailing_count = (sum(map(len, c)) for c in (self._leading_copies, trailing))
        copies_start = HEADER_WORDS + jobs.size
        end = copies_start + (leading_count + trailing_count) * COPY_WORDS
        size = self._first_packet_words if self._host_arrays else end
        packet: Ints = self._device.allocate_pinned(size, np.int64)
        leading_address = self._staging_address + 8 * copies_start
        trailing_address = leading_address + 8 * COPY_WORDS * leading_count
        packet[:HEADER_WORDS] = leading_address, leading_count, trailing_address, trailing_count
        np.concatenate([jobs, *self._leading_copies, *trailing], None, packet[HEADER_WORDS:end])
        for offset, array in self._host_arrays:
            packet[offset:].view(np.float32)[: array.size].reshape(array.shape)[...] = array
        self._leading_copies, self._host_arrays = [], []
        return packet
