"""One stream of frames."""

from collections.abc import Iterator
from threading import RLock

import numpy as np
from numpy.typing import ArrayLike

from nnet3c.arrays import Floats
from nnet3c.errors import Error
from nnet3c.runtime.inputs import Frames, Utterance, ValidInputs
from nnet3c.runtime.outputs import Outputs, reshape_to_rows
from nnet3c.runtime.stream_state import ChunkScheduler


class Stream:
    """Made by `Model.stream`. Calls from several threads run one at a time."""

    _is_open = False
    _has_device_outputs = False
    """Whether its latest frames were on the GPU, where its rows then stay."""

    def __init__(self, scheduler: ChunkScheduler) -> None:
        self._scheduler, self._layout = scheduler, scheduler.layout
        self._lock = RLock()  # Kernels use the slot by address, without the GIL.
        self._slot = scheduler.slab.allocate_slot()
        self._is_open = True
        if self._layout.needs_zeroed_slot:
            scheduler.slab.rows[self._slot][...] = 0
        scheduler.reset_counters(self._slot)
        self._group = scheduler.select_slots(self._slot)

    def push(self, frames: Frames, ivector: ArrayLike | None = None) -> Outputs:
        """Takes any number of frames, and returns the rows that are now ready."""
        with self._lock:
            return reshape_to_rows(self._layout, self._push_frames(frames, ivector))

    def finish(self, ivector: ArrayLike | None = None) -> Outputs:
        """Ends the stream, padding it as the network expects, and returns the last rows."""
        with self._lock:
            return reshape_to_rows(self._layout, *self._finish_frames(ivector))

    def close(self) -> None:
        """Releases the stream without computing its last rows. Dropping it does the same."""
        with self._lock:
            self._release_slot()

    def _release_slot(self) -> None:
        if self._is_open:
            self._is_open = False
            self._scheduler.slab.release_slot(self._slot)

    __del__ = _release_slot

    def __reduce__(self) -> str:
        raise TypeError("A stream cannot be copied or pickled: its state is in its model.")

    def _require_open(self) -> None:
        if not self._is_open:
            raise Error("The stream has finished.", "Open another with model.stream().")

    def _validate_push(self, frames: Frames, ivector: ArrayLike | None) -> ValidInputs:
        self._require_open()
        inputs = matrices, ivectors = self._scheduler.validator.validate_push(frames, ivector)
        if ivectors is None and self._layout.ivector:
            self._scheduler.require_ivectors(self._slot, len(matrices[0]))
        return inputs

    def _validate_finish(self, ivector: ArrayLike | None) -> ValidInputs:
        self._require_open()
        return [], self._scheduler.validator.validate_ivector(ivector)

    def _validate_utterance(self, utterance: Utterance) -> tuple[ValidInputs, int]:
        (matrices, ivectors), period = self._scheduler.validator.validate_utterance(utterance)
        if ivectors is None:
            self._scheduler.require_ivectors(self._slot, len(matrices[0]))
        return (matrices, ivectors), period

    def _allocate_outputs(self, chunk_count: int) -> tuple[Floats, int]:
        shape = chunk_count, self._layout.output_size
        return self._scheduler.memory.allocate_array(shape, np.float32), 0

    def _push_frames(self, frames: Frames, ivector: ArrayLike | None) -> Floats:
        matrices, ivectors = self._validate_push(frames, ivector)
        count = len(matrices[0])
        return self._scheduler.advance_slots(
            self._group,
            count,
            (matrices, 0, count, 0),
            None if ivectors is None else (ivectors, 0, 1, 1),
            self._allocate_outputs,
        )[0]

    def _finish_frames(self, ivector: ArrayLike | None) -> tuple[Floats, int]:
        _, matrix = self._validate_finish(ivector)
        ivectors = None if matrix is None else (matrix, 0, 1, 1)
        result = self._scheduler.finish_slots(self._group, ivectors, self._allocate_outputs)
        self._release_slot()
        return result

    def _run_utterance(self, utterance: Utterance, piece_chunk_count: int) -> Iterator[Outputs]:
        """Yields at least one piece of rows, each from at most `piece_chunk_count` chunks."""
        layout, memory = self._layout, self._scheduler.memory
        with memory.use_device():
            (matrices, matrix), period = self._validate_utterance(utterance)
            is_on_device = memory.is_on_device(utterance.frames)
            count, piece_size = len(matrices[0]), piece_chunk_count * layout.frames_per_chunk
            row_count, total = layout.count_rows(count), count + layout.count_padding_frames(count)
            # Converted once here, or each piece would convert them again.
            matrices, ivectors = list(map(memory.import_array, matrices)), None
            if matrix is not None:
                ivectors = memory.import_array(matrix), 0, len(matrix), period
        for start in range(0, total or 1, piece_size):
            frames, size = (matrices, 0, count, start), min(piece_size, total - start)
            with memory.use_device():
                spaces, chunk_count = self._scheduler.advance_slots(
                    self._group, size, frames, ivectors, self._allocate_outputs
                )
            yield reshape_to_rows(
                layout, spaces if is_on_device else memory.to_host(spaces), row_count
            )
            row_count -= chunk_count * layout.outputs[0].row_count


class DeviceStream(Stream):
    """A stream whose slot is on a GPU. Its rows go to wherever its latest frames came from."""

    def __init__(self, scheduler: ChunkScheduler) -> None:
        self._memory = scheduler.memory
        with self._memory.use_device():
            super().__init__(scheduler)

    def _push_frames(self, frames: Frames, ivector: ArrayLike | None) -> Floats:
        with self._memory.use_device(self.close):
            spaces = super()._push_frames(frames, ivector)
        self._has_device_outputs = self._memory.is_on_device(frames)
        return self._transfer_outputs(spaces)

    def _finish_frames(self, ivector: ArrayLike | None) -> tuple[Floats, int]:
        with self._memory.use_device(self.close):
            spaces, row_count = super()._finish_frames(ivector)
        return self._transfer_outputs(spaces), row_count

    def _transfer_outputs(self, spaces: Floats) -> Floats:
        return spaces if self._has_device_outputs else self._memory.to_host(spaces, self.close)
