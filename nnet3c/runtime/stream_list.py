"""Runs a list of streams of one model as a batch, whatever their ages and their frame counts."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from nnet3c.arrays import Floats, Ints
from nnet3c.errors import Error
from nnet3c.runtime.inputs import Frames, Utterance, ValidInputs
from nnet3c.runtime.outputs import Outputs, split_by_stream, truncate_rows
from nnet3c.runtime.stream import Stream
from nnet3c.runtime.stream_state import ChunkScheduler, FrameRows, IvectorRows


class StreamList:
    """Serves one call. If any stream's input is refused, no stream is changed."""

    def __init__(self, scheduler: ChunkScheduler, streams: Sequence[Stream]) -> None:
        self._scheduler, self._streams, self._memory = scheduler, streams, scheduler.memory
        self._group = scheduler.select_slots(np.array([stream._slot for stream in streams]))
        self._boundaries: list[int] = []

    def push(self, frames: Sequence[Frames], ivectors: Sequence[ArrayLike | None]) -> list[Outputs]:
        with self._memory.use_device(self._close_streams):
            inputs = self._validate_streams(Stream._validate_push, frames, ivectors)
            _, _, frame_counts, _ = rows = self._concatenate_frames(inputs)
            spaces = self._advance_slots(frame_counts, rows, self._concatenate_ivectors(inputs))
        return self._transfer_outputs(spaces, frames)

    def finish(self, ivectors: Sequence[ArrayLike | None]) -> list[Outputs]:
        with self._memory.use_device(self._close_streams):
            rows = self._concatenate_ivectors(
                self._validate_streams(Stream._validate_finish, ivectors)
            )
            spaces, counts = self._scheduler.finish_slots(self._group, rows, self._allocate_outputs)
        self._close_streams()
        return list(map(truncate_rows, self._transfer_outputs(spaces), counts.tolist()))

    def run_utterances(self, utterances: Sequence[Utterance]) -> list[Outputs]:
        """Runs one whole utterance on each stream, which must be new."""
        layout = self._scheduler.layout
        with self._memory.use_device():
            inputs, periods = zip(*map(Stream._validate_utterance, self._streams, utterances))
            _, _, frame_counts, _ = rows = self._concatenate_frames(inputs)
            padded_counts = frame_counts + layout.count_padding_frames(frame_counts)
            ivectors = self._concatenate_ivectors(inputs, np.array(periods))
            spaces = self._advance_slots(padded_counts, rows, ivectors)
        outputs = self._transfer_outputs(spaces, [utterance.frames for utterance in utterances])
        return list(map(truncate_rows, outputs, layout.count_rows(frame_counts).tolist()))

    def _close_streams(self) -> None:
        for stream in self._streams:
            stream.close()

    def _validate_streams(
        self, validate: Callable[..., ValidInputs], *arguments: Sequence[object]
    ) -> list[ValidInputs]:
        inputs: list[ValidInputs] = []
        try:
            inputs.extend(map(validate, self._streams, *arguments))
        except Error as error:
            raise Error(error.cause, error.remedy, f"stream {len(inputs)}") from None
        return inputs

    def _concatenate_frames(self, inputs: Sequence[ValidInputs]) -> FrameRows:
        by_input = list(zip(*(matrices for matrices, _ in inputs)))
        counts = np.fromiter(map(len, by_input[0]), np.int64)
        return list(map(self._memory.concatenate, by_input)), counts.cumsum() - counts, counts, 0

    def _concatenate_ivectors(
        self, inputs: Sequence[ValidInputs], periods: int | Ints = 1
    ) -> IvectorRows | None:
        if not (matrices := [matrix for _, matrix in inputs if matrix is not None]):
            return None
        counts = np.array([0 if matrix is None else len(matrix) for _, matrix in inputs])
        return self._memory.concatenate(matrices), counts.cumsum() - counts, counts, periods

    def _advance_slots(
        self, counts: Ints, frames: FrameRows, ivectors: IvectorRows | None
    ) -> Floats:
        allocate = self._allocate_outputs
        return self._scheduler.advance_slots(self._group, counts, frames, ivectors, allocate)[0]

    def _allocate_outputs(self, chunk_counts: Ints) -> tuple[Floats, Ints]:
        ends = chunk_counts.cumsum()
        self._boundaries = [0, *ends.tolist()]
        shape = self._boundaries[-1], self._scheduler.layout.output_size
        return self._memory.allocate_array(shape, np.float32), ends - chunk_counts

    def _transfer_outputs(self, spaces: Floats, frames: Sequence[Frames] = ()) -> list[Outputs]:
        """Sends each stream's rows to wherever its latest frames came from, in one transfer."""
        layout = self._scheduler.layout
        if self._memory.is_host:
            return split_by_stream(layout, spaces, self._boundaries)
        for stream, stream_frames in zip(self._streams, frames):
            stream._has_device_outputs = self._memory.is_on_device(stream_frames)
        is_on_device = [stream._has_device_outputs for stream in self._streams]
        if all(is_on_device):
            return split_by_stream(layout, spaces, self._boundaries)
        host_spaces = self._memory.to_host(spaces, self._close_streams)
        outputs = split_by_stream(layout, host_spaces, self._boundaries)
        if any(is_on_device):
            for index, rows in enumerate(split_by_stream(layout, spaces, self._boundaries)):
                if is_on_device[index]:
                    outputs[index] = rows
        return outputs
