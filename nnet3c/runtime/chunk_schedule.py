"""Maps pushed frames to slot rows, and determines when each chunk of the program runs.

A slot's whole position follows from the number of frames that it has taken. The arithmetic has no
branch on a count, so the same code runs on integers and on arrays with an element for each slot,
and the native back end traces it into machine code.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from nnet3c.runtime.layout import Layout, Region

type Counts = Any
"""An integer, or an integer for each slot of a group."""


class PushRequest(NamedTuple):
    """A request to advance a slot's frame count from `start` to `stop`."""

    start: Counts
    stop: Counts
    output_offset: Counts
    """Of the first new chunk's output space, in floats."""
    base_row: Counts
    """The slot's first row in the matrices of frames."""
    row_count: Counts
    """Its rows there. The last is repeated as right padding; with 0, row `base_row` is."""
    first_row: Counts
    """The row of frame `start`, counted from `base_row`."""
    ivector_base_row: Counts
    ivector_count: Counts
    ivector_period: Counts
    """Frames for each of the `ivector_count` rows."""


class StepExecutor(Protocol):
    def write_rows(
        self,
        region: Region,
        target_row: Counts,
        row_count: Counts,
        source: Any,
        base_row: Counts,
        first_row: Counts,
        last_row: Counts,
        /,
    ) -> None:
        """region[target_row + i] = source[base_row + clip(first_row + i, 0, last_row)].

        If `source` is None, it is the region itself.
        """

    def run_chunk(
        self, is_due: Counts, chunk_index: Counts, iteration: Counts, output_offset: Counts, /
    ) -> None:
        """Runs `program.chunks[chunk_index]` for the slots that are due."""


def get_maximum(counts: Counts) -> int:
    return counts if type(counts) is int else int(counts.max(initial=0))


def get_frame_range(layout: Layout, chunk: Counts) -> tuple[Counts, Counts]:
    """Returns the frames that a stream's chunk number `chunk` takes. Chunk 0 has left context."""
    start = chunk * layout.frames_per_chunk + layout.right_context
    return start - (start + layout.left_context) * (chunk == 0), start + layout.frames_per_chunk


def count_steps(layout: Layout, request: PushRequest) -> int:
    """Returns the maximum number of chunks that one slot's frames overlap, and at least 1."""
    later_count = layout.count_chunks(request.stop - 1) - layout.count_chunks(request.start)
    return 1 + max(0, get_maximum(later_count))


def schedule_step(
    layout: Layout,
    executor: StepExecutor,
    request: PushRequest,
    sources: Sequence[Any],
    step: Counts,
) -> None:
    """Writes each slot's frames for its next chunk plus `step`, and runs the complete chunks.

    `sources` has a matrix for each input, then the rows [1] and [0] of the validity mask, and then
    the i-vectors or None.
    """
    start, stop, source_count = request.start, request.stop, request.row_count
    chunk = layout.count_chunks(start) + step
    chunk_start, chunk_end = get_frame_range(layout, chunk)
    # A stream's first frame also fills its left context.
    first_frame = start - layout.left_context * ((start == 0) & (stop > 0))
    frame = chunk_start + (first_frame - chunk_start) * (step == 0)
    is_due = stop >= chunk_end
    row_count = _clip_negative(stop - frame - (stop - chunk_end) * is_due)
    target_row, source_row = frame - chunk_start, frame - start + request.first_row
    last_row = _clip_negative(source_count - 1)
    for region, source in zip(layout.inputs, sources):
        executor.write_rows(
            region, target_row, row_count, source, request.base_row, source_row, last_row
        )
    if layout.validity_mask:
        mask_row = source_row + 1 - source_count
        executor.write_rows(
            layout.validity_mask, target_row, row_count, sources[-2], 0, mask_row, 1
        )
    if layout.ivector and sources[-1] is not None:
        # The i-vector for frame `chunk_end`, or else the last, goes to every row that is read.
        last_row = request.ivector_count - 1
        row = last_row - _clip_negative(last_row - chunk_end // request.ivector_period)
        later_count = layout.later_ivector_row_count
        row_count = later_count + (layout.ivector.row_count - later_count) * (chunk == 0)
        row_count = row_count * (last_row >= 0)
        executor.write_rows(
            layout.ivector, 0, row_count, sources[-1], request.ivector_base_row + row, 0, 0
        )
    iteration = _clip_negative(chunk - layout.loop_start) // layout.loop_length
    executor.run_chunk(
        is_due,
        chunk - iteration * layout.loop_length,
        iteration % layout.ring_period,
        request.output_offset + step * layout.output_size,
    )


def _clip_negative(count: Counts) -> Counts:
    return count * (count > 0)
