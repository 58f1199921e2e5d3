"""Many streams as arrays, with no Python work for each."""

from threading import RLock

import numpy as np
from numpy.typing import ArrayLike

from nnet3c import limits
from nnet3c.arrays import Floats, Ints
from nnet3c.errors import Error
from nnet3c.runtime.backends.base import Backend
from nnet3c.runtime.inputs import Frames
from nnet3c.runtime.layout import Layout
from nnet3c.runtime.outputs import Outputs, reshape_to_rows
from nnet3c.runtime.stream_state import ChunkScheduler, IvectorRows
from nnet3c.validation import to_numeric_array, validate_integer


class Batch:
    """Made by `Model.batch`. Its streams are numbered slots. Its calls run one at a time."""

    def __init__(self, layout: Layout, backend: Backend, capacity: int) -> None:
        self.capacity = validate_integer("capacity", capacity, 1, limits.MAX_BATCH_CAPACITY)
        self._layout, self._memory = layout, backend.memory
        self._scheduler = ChunkScheduler(layout, backend, self.capacity)
        try:
            with self._memory.use_device():
                self._slot_memory = self._scheduler.slab.add_slots(self.capacity)
        except (MemoryError, OSError):
            cause = f"{capacity:,} streams need {4 * layout.slot_size * capacity:,} bytes."
            raise Error(cause, "Use a smaller capacity.") from None
        self._lock = RLock()  # Kernels use the slots by address, without the GIL.
        self._is_open = np.zeros(self.capacity, bool)
        self._has_device_outputs = False

    def open(self, count: int) -> Ints:
        """Starts `count` streams, and returns their slots."""
        with self._lock:
            slots = np.flatnonzero(~self._is_open)[: validate_integer("count", count, 0)]
            if len(slots) < count:
                cause = (
                    f"count is {count}, but only {len(slots)} of {self.capacity} slots are free."
                )
                raise Error(cause, "Finish some streams, or make a batch of greater capacity.")
            if self._layout.needs_zeroed_slot:
                with self._memory.use_device():
                    self._slot_memory[slots] = 0
            self._scheduler.reset_counters(slots)
            self._is_open[slots] = True
            return slots

    def push(
        self, slots: ArrayLike, frames: Frames, ivectors: ArrayLike | None = None
    ) -> tuple[Outputs, Ints]:
        """Takes [slot, frame, value]. Slot i's rows are `rows[i, :counts[i]]`, and zeros follow."""
        with self._lock:
            scheduler, slots = self._scheduler, self._validate_slots(slots)
            with self._memory.use_device(lambda: self._is_open.put(slots, False)):
                arrays, matrix = scheduler.validator.validate_push(frames, ivectors, slots.shape)
                frame_count = arrays[0].shape[1]
                if matrix is None:
                    scheduler.require_ivectors(slots, frame_count)
                matrices = [array.reshape(-1, array.shape[2]) for array in arrays]
                spaces, chunk_counts = scheduler.advance_slots(
                    scheduler.select_slots(slots),
                    frame_count,
                    (matrices, frame_count * np.arange(len(slots)), frame_count, 0),
                    _to_ivector_rows(matrix),
                    self._allocate_outputs,
                )
                _zero_padding(spaces, chunk_counts)
            self._has_device_outputs = self._memory.is_on_device(frames)
            rows = reshape_to_rows(self._layout, self._transfer_outputs(spaces, slots))
            return rows, chunk_counts * self._layout.outputs[0].row_count

    def finish(self, slots: ArrayLike, ivectors: ArrayLike | None = None) -> tuple[Outputs, Ints]:
        """Ends streams, returns their last rows as `push` does, and frees their slots."""
        with self._lock:
            scheduler, slots = self._scheduler, self._validate_slots(slots)
            with self._memory.use_device(lambda: self._is_open.put(slots, False)):
                matrix = scheduler.validator.validate_ivector(ivectors, slots.shape)
                spaces, counts = scheduler.finish_slots(
                    scheduler.select_slots(slots), _to_ivector_rows(matrix), self._allocate_outputs
                )
                self._is_open[slots] = False
                spaces = self._transfer_outputs(spaces, slots)
                rows = reshape_to_rows(self._layout, spaces, int(counts.max(initial=0)))
                for array in rows.values() if self._layout.has_named_outputs else [rows]:
                    _zero_padding(array, counts)
            return rows, counts

    def close(self, slots: ArrayLike) -> None:
        """Frees slots without computing their last rows."""
        with self._lock:
            self._is_open[self._validate_slots(slots)] = False

    def _allocate_outputs(self, chunk_counts: Ints) -> tuple[Floats, Ints]:
        slot_count, max_count = len(chunk_counts), int(chunk_counts.max(initial=0))
        shape = slot_count, max_count, self._layout.output_size
        return self._memory.allocate_array(shape, np.float32), max_count * np.arange(slot_count)

    def _transfer_outputs(self, spaces: Floats, slots: Ints) -> Floats:
        """Copies `spaces` to the host, unless the latest frames were on the device."""
        if self._has_device_outputs:
            return spaces
        return self._memory.to_host(spaces, lambda: self._is_open.put(slots, False))

    def _validate_slots(self, value: ArrayLike) -> Ints:
        array = to_numeric_array(value, "slots")
        remedy = "Pass slots from batch.open that have not been finished, each once."
        if array.ndim != 1 or (array.size and array.dtype.kind == "f"):
            cause = (
                f"slots has shape {array.shape} and type {array.dtype}; expected integers in 1-D."
            )
            raise Error(cause, remedy)
        slots = array.astype(np.int64)
        is_open = (slots >= 0) & (slots < self.capacity) & self._is_open.take(slots, mode="clip")
        if not is_open.all():
            raise Error(f"Slot {slots[~is_open][0]} is not open.", remedy)
        ordered = np.sort(slots)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise Error(f"Slot {repeated[0]} is given twice.", remedy)
        return slots


def _to_ivector_rows(matrix: Floats | None) -> IvectorRows | None:
    """`matrix` has a row for each slot, or one row that they share."""
    return None if matrix is None else (matrix, np.arange(len(matrix)), 1, 1)


def _zero_padding(rows: Floats, row_counts: Ints) -> None:
    """Zeroes `rows[i, row_counts[i]:]` by index. A mask would make the host wait for a GPU."""
    if row_counts.min(initial=rows.shape[1]) < rows.shape[1]:
        rows[np.nonzero(np.arange(rows.shape[1]) >= row_counts[:, None])] = 0
