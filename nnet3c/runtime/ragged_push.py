"""Pushes one ragged matrix to a list of streams, with no validation and no call for each stream."""

from collections.abc import Callable, Sequence

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.runtime.chunk_schedule import Counts
from nnet3c.runtime.stream import Stream

type PendingRows = Callable[[], tuple[Floats, Ints]]
"""Waits for the output, and returns a host matrix and each stream's (start, end) rows in it."""


class RaggedPush:
    """Takes distinct open streams of one model, which has one input and one output."""

    def __init__(self, streams: Sequence[Stream], use_thread_pool: bool = True) -> None:
        self._scheduler = streams[0]._scheduler
        # With one stream, integers replace the arrays, which is ten times faster.
        self._is_scalar = len(streams) == 1
        if self._is_scalar and use_thread_pool:
            self._group = streams[0]._group
        else:
            slots = [stream._slot for stream in streams]
            self._group = self._scheduler.select_slots(
                slots[0] if self._is_scalar else np.array(slots)
            )
        if not use_thread_pool:
            self._group.disable_thread_pool()
        self._first_chunks: Counts = 0

    def start_push(self, frames: Floats, offsets: Ints, ivectors: Floats) -> PendingRows:
        """Pushes `frames[offsets[i] : offsets[i + 1]]` and `ivectors[i]` to stream i.

        `offsets` starts with 0. `ivectors` has no columns if there are none.
        """
        scheduler, layout = self._scheduler, self._scheduler.layout
        starts: Counts = 0 if self._is_scalar else offsets[:-1]
        counts: Counts = offsets.item(1) if self._is_scalar else offsets[1:] - starts
        ivector_rows = None
        if layout.ivector and ivectors.size:
            ivector_rows = ivectors, 0 if self._is_scalar else np.arange(len(ivectors)), 1, 1
        elif layout.ivector:
            scheduler.require_ivectors(self._group.slots, counts)
        frame_rows = [frames], starts, counts, 0
        with scheduler.memory.use_device():
            spaces, chunk_counts = scheduler.advance_slots(
                self._group, counts, frame_rows, ivector_rows, self._allocate_outputs
            )
        return self._start_download(spaces, chunk_counts * layout.outputs[0].row_count)

    def start_finish(self) -> PendingRows:
        """Computes the last rows of the streams, which the caller then closes."""
        with self._scheduler.memory.use_device():
            outputs = self._scheduler.finish_slots(self._group, None, self._allocate_outputs)
        return self._start_download(*outputs)

    def _allocate_outputs(self, chunk_counts: Counts) -> tuple[Floats, Counts]:
        chunk_count = chunk_counts
        if not self._is_scalar:
            ends = chunk_counts.cumsum()
            self._first_chunks, chunk_count = ends - chunk_counts, ends.item(-1)
        shape = chunk_count, self._scheduler.layout.output_size
        return self._scheduler.memory.allocate_array(shape, np.float32), self._first_chunks

    def _start_download(self, spaces: Floats, row_counts: Counts) -> PendingRows:
        output = self._scheduler.layout.outputs[0]
        wait_for_spaces = self._scheduler.memory.start_download(spaces)
        starts = self._first_chunks * output.row_count
        bounds = starts, starts + row_counts
        row_ranges = np.array([bounds]) if self._is_scalar else np.column_stack(bounds)
        return lambda: (wait_for_spaces().reshape(-1, output.dim), row_ranges)
