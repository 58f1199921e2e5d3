"""The stages of decoding, each run for a group of streams by one call that releases the GIL.

A step is what Vosk does with each 0.2 s of audio: compute its features, weight them by the current
best path for the i-vector, run the network on every complete chunk, search, and test for an
endpoint. A stream that fails gets an `error`, and the others in its group continue.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.asr.model import RecognizerModel
from nnet3c.asr.result_builder import build_results
from nnet3c.asr.stream_decoder import AudioDecoder, FeatureDecoder, UtteranceDecoder
from nnet3c.decoder.best_path import ROW_COUNT
from nnet3c.decoder.search_kernels import load_search
from nnet3c.errors import Error
from nnet3c.features.frame_stream import compute_frames
from nnet3c.features.network_inputs import prepare_network_inputs
from nnet3c.jit import jit_kernel
from nnet3c.runtime.ragged_push import PendingRows, RaggedPush

STAGES = ("features", "ivectors", "network", "search", "lattice")
_ALL_STREAMS = slice(None)

type StageCallback = Callable[[str | None], None]
"""Is called with each of `STAGES` when it begins, and with None when the thread's work ends."""


class RaggedFrames(NamedTuple):
    matrix: Floats
    offsets: Ints
    """Stream i has the rows from `offsets[i]` to `offsets[i + 1]`."""


class PendingStep(NamedTuple):
    """A group whose network has been started, and whose scores have not been searched."""

    decoders: Sequence[FeatureDecoder]
    pending_rows: list[PendingRows]
    is_final: bool


class Pipeline:
    """Runs stages on the calling thread. With `use_thread_pool`, the network may use others."""

    def __init__(
        self, model: RecognizerModel, on_stage: StageCallback, use_thread_pool: bool = True
    ) -> None:
        self._model, self._on_stage, self._use_thread_pool = model, on_stage, use_thread_pool
        self._ivector_dim = model.front_end.extractor.dim if model.front_end.extractor else 0

    def compute_features(self, decoders: Sequence[AudioDecoder], is_final: bool) -> RaggedFrames:
        """Consumes one step of each stream's audio or, if `is_final`, flushes its features."""
        self._on_stage("features")
        addresses, max_frame_count = [], 0
        for decoder in decoders:
            frame_stream = decoder.frame_stream
            if is_final:
                frame_stream.load_final_step()
            else:
                frame_stream.load_step()
            decoder.pending_step_count -= 1
            decoder.audio_seconds = frame_stream.audio_seconds
            max_frame_count += frame_stream.max_frame_count
            addresses.append(frame_stream.address)
        matrix = np.empty((max_frame_count, self._model.acoustic_model.input_dim), np.float32)
        offsets = np.zeros(len(decoders) + 1, np.int64)
        frame_count = _compute_ragged_frames(np.array(addresses), matrix, offsets)
        return RaggedFrames(matrix[:frame_count], offsets)

    def start_step(
        self, decoders: Sequence[FeatureDecoder], frames: RaggedFrames, is_final: bool
    ) -> PendingStep:
        """Starts the network on `frames`, which it overwrites."""
        self._on_stage("ivectors")
        table = np.array([(d.inputs.address, d.search.address, d.first_row) for d in decoders])
        ivectors = np.empty((len(decoders), self._ivector_dim), np.float32)
        _prepare_ragged_inputs(table, frames.matrix, frames.offsets, is_final, ivectors)

        self._on_stage("network")
        try:
            push = RaggedPush([d.network_stream for d in decoders], self._use_thread_pool)
            pending_rows = [push.start_push(frames.matrix, frames.offsets, ivectors)]
            if is_final:
                pending_rows.append(push.start_finish())
        except Error as error:  # The network has no result for any stream, as when a GPU is full.
            for decoder in decoders:
                decoder.error = error
            pending_rows = []
        return PendingStep(decoders, pending_rows, is_final)

    def complete_step(self, step: PendingStep, indexes: slice = _ALL_STREAMS) -> None:
        """Waits for the scores, and searches those of the streams `step.decoders[indexes]`."""
        decoders = step.decoders[indexes]
        ended_decoders: Sequence[UtteranceDecoder] = ()
        for wait_for_rows in step.pending_rows:
            self._on_stage("network")
            scores, row_ranges = wait_for_rows()
            ended_decoders = self.search_scores(decoders, scores, row_ranges[indexes])
        if step.is_final or ended_decoders:
            self.end_utterances(decoders if step.is_final else ended_decoders)

    def search_scores(
        self, decoders: Sequence[UtteranceDecoder], scores: Floats, row_ranges: Ints
    ) -> list[UtteranceDecoder]:
        """Searches the rows `row_ranges[i]` in `decoders[i]`. Returns those at an endpoint."""
        self._on_stage("search")
        searches = [decoder.search for decoder in decoders]
        indexes, errors = self._model.search_space.advance_searches(searches, scores, row_ranges)
        for index, error in errors.items():
            decoders[index].error = decoders[index].error or error
        return [decoders[index] for index in indexes]

    def end_utterances(self, decoders: Iterable[UtteranceDecoder]) -> None:
        """Appends each stream's current utterance, unless it has no rows, to its transcript."""
        decoders = [d for d in decoders if not d.error and d.search.row_count]
        if not decoders:
            return
        self._on_stage("lattice")
        lattices, contexts, transcripts = [], [], []
        for decoder in decoders:
            context, row_count = decoder.create_context(), decoder.search.row_count
            try:
                lattices.append(decoder.search.finish())
            except Error as error:
                decoder.error = error
                continue
            decoder.first_row += row_count
            contexts.append(context)
            transcripts.append(decoder.transcript)
        if lattices:
            for transcript, result in zip(
                transcripts, build_results(self._model, lattices, contexts)
            ):
                transcript.append(result)


@jit_kernel
def _compute_ragged_frames(addresses: Ints, matrix: Floats, offsets: Ints) -> int:
    """Fills `matrix` and `offsets[1:]` from the frame streams. Returns the number of frames."""
    frame_count = 0
    for index, address in enumerate(addresses):
        frame_count += compute_frames(address, matrix[frame_count:])
        offsets[index + 1] = frame_count
    return frame_count


@jit_kernel
def _prepare_ragged_inputs(
    table: Ints, matrix: Floats, offsets: Ints, is_final: bool, ivectors: Floats
) -> None:
    """Normalises `matrix` in place, and fills `ivectors`.

    A row of `table` has a stream's `NetworkInputs` address, search address and first row.
    """
    for index in range(len(table)):
        path = load_search(table[index, 1]).best_path
        row_count = path.counts[ROW_COUNT]
        prepare_network_inputs(
            table[index, 0],
            matrix[offsets[index] : offsets[index + 1]],
            is_final,
            table[index, 2],
            path.transition_ids[:row_count],
            path.prefix_costs[:row_count],
            ivectors[index],
        )
