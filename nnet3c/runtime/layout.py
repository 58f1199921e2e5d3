"""A Program's interface to streams: the regions of a slot, and the sizes of chunks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.compiler.program import Program
from nnet3c.compiler.streaming import StreamPlan
from nnet3c.compiler.times import Times
from nnet3c.errors import Error
from nnet3c.network.conventions import IVECTOR, VALIDITY_MASK, Length


class Region(NamedTuple):
    """The rows of one input in a slot, or of one output in a chunk's output space."""

    name: str
    offset: int
    row_count: int
    dim: int
    row_shape: tuple[int, ...] | None = None
    """A shape other than (dim,) in which a caller may pass each row."""

    def get_view(self, memory: Floats) -> Floats:
        """Returns [..., row, column], given slots or output spaces along the last axis."""
        flat = memory[..., self.offset : self.offset + self.row_count * self.dim]
        return flat.reshape(*memory.shape[:-1], self.row_count, self.dim)


@dataclass(frozen=True, slots=True)
class Layout:
    inputs: tuple[Region, ...]
    """Those for which the caller pushes frames."""
    validity_mask: Region | None
    """1 for pushed frames and 0 for right padding. None if no output depends on it."""
    ivector: Region | None
    """None if no output depends on an i-vector."""
    later_ivector_row_count: int
    """The rows of `ivector` that chunks after the first read. The first reads all."""
    ivector_dim: int
    outputs: tuple[Region, ...]
    has_named_outputs: bool
    output_size: int
    slot_size: int
    needs_zeroed_slot: bool
    left_context: int
    right_context: int
    frames_per_chunk: int
    length: Length
    declared_frame_count: int | None
    loop_start: int
    loop_length: int
    ring_period: int

    @classmethod
    def from_program(
        cls, program: Program, plan: StreamPlan, has_named_outputs: bool = False
    ) -> "Layout":
        first = program.chunks[0]
        shapes = plan.network.conventions.shapes
        inputs = {
            name: Region(name, port.offset, len(port.times), port.dim, shapes.get(name))
            for name, port in first.inputs.items()
        }
        ivector, validity_mask = inputs.pop(IVECTOR, None), inputs.pop(VALIDITY_MASK, None)
        used = {read.value for c in program.chunks for i in c.instructions for read in i.reads}
        times = first.inputs[next(iter(inputs))].times
        outputs = tuple(
            Region(name, port.offset, len(port.times), port.dim)
            for name, port in zip(plan.outputs, first.outputs.values())
        )
        later_chunks = program.chunks[min(1, program.loop_start) :] if ivector else ()
        return cls(
            inputs=tuple(inputs.values()),
            validity_mask=validity_mask if VALIDITY_MASK in used else None,
            ivector=ivector if IVECTOR in used else None,
            later_ivector_row_count=max(
                (len(chunk.inputs[IVECTOR].times) for chunk in later_chunks), default=0
            ),
            ivector_dim=ivector.dim if ivector else 0,
            outputs=outputs,
            has_named_outputs=has_named_outputs,
            output_size=first.output_size,
            slot_size=program.slot_size,
            needs_zeroed_slot=bool(program.zeroed),
            left_context=-int(times[0]),
            right_context=int(times[0]) + len(times) - plan.frames_per_chunk,
            frames_per_chunk=plan.frames_per_chunk,
            length=plan.length,
            declared_frame_count=plan.network.conventions.fixed_frame_count,
            loop_start=program.loop_start,
            loop_length=len(program.steady_state),
            ring_period=program.ring_period,
        )

    # Each method takes one stream's integer, or an array with an element for each stream.

    def count_chunks(self, frame_count: Times) -> Times:
        """Returns the number of chunks that are complete after `frame_count` frames."""
        chunk_count = (frame_count - self.right_context) // self.frames_per_chunk
        return chunk_count * (chunk_count > 0)

    def count_rows(self, frame_count: Times) -> Times:
        """Returns the number of output rows of a stream that ends after `frame_count` frames."""
        declared_count = self.declared_frame_count
        if declared_count is not None and np.any(
            (frame_count != declared_count) & (frame_count > 0)
        ):
            cause = f"The stream has {frame_count} frames; its padding is for {declared_count}."
            raise Error(cause, "Push that many frames, or declare the stream's real length.")
        return self.length.count_rows(frame_count)

    def count_padding_frames(self, frame_count: Times) -> Times:
        """Returns the number of copies of the last frame that complete a stream's last chunk."""
        chunk_count = -(-self.count_rows(frame_count) // self.outputs[0].row_count)
        padding = chunk_count * self.frames_per_chunk + self.right_context - frame_count
        return padding * (padding > 0) * (chunk_count > 0)

    def count_pending_rows(self, frame_count: Times) -> Times:
        """Returns the rows not yet returned by a stream that ends after `frame_count` frames."""
        returned_count = self.count_chunks(frame_count) * self.outputs[0].row_count
        return self.count_rows(frame_count) - returned_count
