"""The counters of a model's slots, and the one entry through which all pushes reach a back end."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.errors import Error
from nnet3c.runtime.backends.base import Backend
from nnet3c.runtime.backends.slot_group import SlotGroup
from nnet3c.runtime.chunk_schedule import Counts, PushRequest, get_frame_range, get_maximum
from nnet3c.runtime.inputs import InputValidator
from nnet3c.runtime.layout import Layout
from nnet3c.runtime.memory import Slab

_VALIDITY_ROWS = np.array([[1], [0]], np.float32)

type OutputAllocator = Callable[[Counts], tuple[Floats, Counts]]
"""From each slot's chunk count, returns the output spaces and each slot's first index in them."""


# Plain tuples, since named ones would add a sixth to the cost of a small push.
type FrameRows = tuple[Sequence[Floats | None], Counts, Counts, Counts]
"""A matrix for each input, then the `base_row`, `row_count` and `first_row` of a PushRequest."""
type IvectorRows = tuple[Floats | None, Counts, Counts, Counts]
"""A matrix, then the `ivector_base_row`, `ivector_count` and `ivector_period` of a PushRequest."""

_NO_IVECTORS: IvectorRows = None, 0, 0, 1


def _get_elements(array: Any, slots: Counts) -> Counts:
    return array.item(slots) if type(slots) is int else array[slots]


class ChunkScheduler:
    """Owns a slab of at most `capacity` slots, and their counters.

    Calls for different slots may run concurrently. Each belongs inside `memory.use_device()`.
    """

    def __init__(self, layout: Layout, backend: Backend, capacity: int) -> None:
        self.layout, self.memory = layout, backend.memory
        self.validator = InputValidator(layout, backend.memory.to_array)
        self.slab = Slab(layout.slot_size, backend.dtype, backend.memory)
        self.select_slots = backend.bind_slab(layout, self.slab)
        # Zeros take memory only where they are written.
        self._frame_counts = np.zeros(capacity, np.int64)
        self._lacks_ivector = np.zeros(capacity, np.int8)

    def reset_counters(self, slots: int | Ints) -> None:
        self._frame_counts[slots] = 0
        self._lacks_ivector[slots] = self.layout.ivector is not None

    def require_ivectors(self, slots: Counts, frame_count: Counts) -> None:
        """Call it when no i-vector is given. Raises unless the slots with frames have had one."""
        if get_maximum(_get_elements(self._lacks_ivector, slots) & (frame_count > 0)):
            raise Error(
                f"The network needs an i-vector of {self.layout.ivector_dim} values, "
                "and none was given.",
                "Pass one with the first frames (ivector=, or --ivectors or --online-ivectors).",
            )

    def finish_slots(
        self, group: SlotGroup, ivectors: IvectorRows | None, allocate: OutputAllocator
    ) -> tuple[Floats, Counts]:
        """Pads each slot with its last frame. Returns the output spaces and the row counts."""
        layout, frame_count = self.layout, _get_elements(self._frame_counts, group.slots)
        # The newest frame is still in the slot, among those of its chunk.
        chunk_start, _ = get_frame_range(layout, layout.count_chunks(frame_count - 1))
        frames = [None] * len(layout.inputs), frame_count - 1 - chunk_start, 0, 0
        padding = layout.count_padding_frames(frame_count)
        spaces, _ = self.advance_slots(group, padding, frames, ivectors, allocate)
        return spaces, layout.count_pending_rows(frame_count)

    def advance_slots(
        self,
        group: SlotGroup,
        frame_count: Counts,
        frames: FrameRows,
        ivectors: IvectorRows | None,
        allocate: OutputAllocator,
    ) -> tuple[Floats, Counts]:
        """Gives each slot `frame_count` frames, and runs every chunk that becomes complete.

        Returns the chunks' output spaces, and the number of chunks that each slot ran.
        """
        layout, slots = self.layout, group.slots
        start = _get_elements(self._frame_counts, slots)
        stop = start + frame_count
        chunk_count = layout.count_chunks(stop) - layout.count_chunks(start)
        spaces, space_index = allocate(chunk_count)
        self._frame_counts[slots] = stop
        if ivectors and get_maximum(lacks_ivector := _get_elements(self._lacks_ivector, slots)):
            self._lacks_ivector[slots] = lacks_ivector & (ivectors[2] == 0)
        ivectors = ivectors or _NO_IVECTORS
        fields = start, stop, space_index * layout.output_size, *frames[1:], *ivectors[1:]
        sources = [*frames[0], layout.validity_mask and _VALIDITY_ROWS, ivectors[0]]
        group.execute_push(PushRequest._make(fields), sources, spaces, get_maximum(chunk_count))
        return spaces, chunk_count
