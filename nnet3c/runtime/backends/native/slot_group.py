"""Encodes a push as the table that the compiled chunk schedule reads."""

import struct
from ctypes import addressof, c_char

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.runtime.backends.native.executor import ChunkExecutor
from nnet3c.runtime.backends.native.scheduler import JOB, OUTPUT, CompiledSchedule
from nnet3c.runtime.backends.slot_group import SlotGroup
from nnet3c.runtime.chunk_schedule import PushRequest
from nnet3c.runtime.memory import Slab

_FLOAT32 = np.dtype(np.float32)
_view_first_byte = c_char.from_buffer


def _get_address(array: Floats) -> int:
    try:
        return addressof(_view_first_byte(array))  # Three times faster than `ctypes.data`.
    except (TypeError, ValueError):  # The array is read-only or empty.
        return array.ctypes.data


class NativeSlotGroup(SlotGroup):
    def __init__(
        self, executor: ChunkExecutor, schedule: CompiledSchedule, slab: Slab, slots: int | Ints
    ) -> None:
        self.slots, self._executor, self._schedule = slots, executor, schedule
        slot_count = 1 if isinstance(slots, int) else len(slots)
        self._table = np.empty((schedule.table_row_count, slot_count), np.int64)
        self._table[JOB] = slab.addresses[slots]
        self._row_format = f"{schedule.table_row_count - OUTPUT}q"
        self._table_buffer = self._table.data
        self._run_push = executor.bind_push_table(schedule, self._table)

    def disable_thread_pool(self) -> None:
        self._run_push = self._executor.bind_serial_push_table(self._schedule, self._table)

    def execute_push(
        self, request: PushRequest, sources: list[Floats | None], out: Floats, chunk_count: int
    ) -> None:
        rows = [_get_address(out) if chunk_count else 0, *request]
        matrices = []  # Keeps converted copies alive until the push returns.
        for source in sources:
            if source is None:
                rows.append(0)
            else:
                matrix = np.ascontiguousarray(source, _FLOAT32)
                matrices.append(matrix)
                rows.append(_get_address(matrix))
        if type(self.slots) is int:
            struct.pack_into(self._row_format, self._table_buffer, 8 * OUTPUT, *rows)
        elif len(self.slots):
            for index, row in enumerate(rows, OUTPUT):
                self._table[index] = row
        else:
            return
        self._run_push(chunk_count, out)
