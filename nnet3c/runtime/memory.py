"""Aligned allocation, host memory, and the slab that stores a model's slots."""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nnet3c import limits
from nnet3c.arrays import Floats, Ints
from nnet3c.validation import to_numeric_array

HUGE_PAGE_BYTES = 2 * 1024 * 1024
MAX_BLOCK_BYTES = 16 * 1024 * 1024


def allocate_aligned_zeros(count: int, dtype: DTypeLike, huge_pages: bool = False) -> NDArray[Any]:
    """Returns `count` zeros aligned to a cache line. Large arrays are committed on first use."""
    size = count * np.dtype(dtype).itemsize
    if size < HUGE_PAGE_BYTES:
        buffer = np.zeros(size + 64, np.uint8)
        return buffer[-buffer.ctypes.data % 64 :][:size].view(dtype)
    mmap_options: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if os.name == "posix" else {}
    pages = mmap.mmap(-1, size + HUGE_PAGE_BYTES, **mmap_options)
    buffer = np.frombuffer(pages, np.uint8)
    start = -buffer.ctypes.data % HUGE_PAGE_BYTES
    if huge_pages and sys.platform == "linux":
        with suppress(OSError):  # Only full huge pages, so that none wastes memory.
            pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE_BYTES)
    return buffer[start : start + size].view(dtype)


def trim_heap() -> None:
    """Releases the heap that glibc retains after compilation: a third of a small model's size."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


class Memory:
    """The memory that holds a back end's slots and outputs. The base class is host memory."""

    is_host = True

    def use_device(
        self, on_out_of_memory: Callable[[], object] | None = None
    ) -> AbstractContextManager[None]:
        """Returns the context for any operation on this memory's arrays.

        If a device allocation fails inside it, `on_out_of_memory` is called.
        """
        return nullcontext()

    def allocate_zeros(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        return allocate_aligned_zeros(count, dtype, huge_pages=True)

    allocate_array: Callable[..., NDArray[Any]] = staticmethod(np.empty)
    to_array: Callable[[object, str], Floats] = staticmethod(to_numeric_array)

    def import_array(self, array: Floats) -> Floats:
        """Returns `array` as a contiguous array in this memory."""
        return np.ascontiguousarray(array)

    def concatenate(self, arrays: Sequence[Floats]) -> Floats:
        return np.concatenate(arrays)

    def get_address(self, array: NDArray[Any]) -> int:
        return array.ctypes.data

    def is_on_device(self, frames: object) -> bool:
        """Returns whether `frames`, an array or a dictionary of arrays, is in device memory."""
        return False

    def start_download(
        self, array: Floats, on_out_of_memory: Callable[[], object] | None = None
    ) -> Callable[[], Floats]:
        """Returns a function that waits for `array` to reach the host, and returns it."""
        return lambda: array

    def to_host(
        self, array: Floats, on_out_of_memory: Callable[[], object] | None = None
    ) -> Floats:
        return self.start_download(array, on_out_of_memory)()


HOST_MEMORY = Memory()


class Slab:
    """Allocates fixed-size slots. It grows by blocks, so a slot's address never changes."""

    def __init__(
        self, slot_size: int, dtype: type[np.floating], memory: Memory = HOST_MEMORY
    ) -> None:
        self.slot_size, self.dtype, self._memory = slot_size, dtype, memory
        self.rows: list[Floats] = []
        self.addresses: Ints = np.zeros(0, np.int64)
        self._free_slots: list[int] = []
        self._lock = threading.Lock()

    def allocate_slot(self) -> int:
        with self._lock:
            if not self._free_slots:
                slot_count = len(self.rows)
                limits.MAX_BATCH_CAPACITY.check(slot_count + 1)
                max_growth = MAX_BLOCK_BYTES // (4 * self.slot_size)
                self.add_slots(
                    min(slot_count, max_growth, limits.MAX_BATCH_CAPACITY.maximum - slot_count) or 1
                )
                self._free_slots += reversed(range(slot_count, len(self.rows)))
            return self._free_slots.pop()

    def release_slot(self, slot: int) -> None:
        self._free_slots.append(slot)  # No lock: the garbage collector may call this at any time.

    def add_slots(self, count: int) -> Floats:
        """Appends `count` zeroed slots, and returns them as one [slot, float] array."""
        block = self._memory.allocate_zeros(count * self.slot_size, self.dtype).reshape(count, -1)
        stride = self.slot_size * block.dtype.itemsize
        addresses = self._memory.get_address(block) + stride * np.arange(count, dtype=np.int64)
        self.rows += list(block)
        self.addresses = np.concatenate([self.addresses, addresses])
        return block
