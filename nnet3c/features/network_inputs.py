"""Converts one stream's frames to the network's inputs: normalised frames and an i-vector."""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Bools, Floats, Ints
from nnet3c.features.cmvn import CmvnOptions, CmvnState, normalize_frames
from nnet3c.features.ivector import (
    SELECTED_COUNT,
    IvectorState,
    accumulate_stats,
    push_frames,
    reset_stats,
    solve_ivector,
)
from nnet3c.features.ivector_extractor import IvectorExtractor
from nnet3c.features.silence_weighting import REVISION_ROW_COUNT, SilenceWeighting, update_weights
from nnet3c.jit import jit_kernel, make_read_only
from nnet3c.kernel_state import StateHandle, define_state_loader

IVECTOR_RESET_ROW_COUNT = 20_000
"""The i-vector statistics are reset at the first endpoint after this number of rows. Otherwise
they would outweigh all new audio."""
_FRAME_COUNT, _ACCUMULATED_COUNT, _FIRST_ROW, _RESET_ROW = range(4)
_NO_SILENCE = make_read_only(np.empty(0, bool))


class ChunkLayout(NamedTuple):
    """Tells when the network needs a new i-vector, and how far its rows lag the frames."""

    frames_per_chunk: int
    right_context: int
    frame_subsampling_factor: int


class _State(NamedTuple):
    cmvn: CmvnState
    extractor: IvectorExtractor
    estimator: IvectorState
    weighting: SilenceWeighting
    layout: ChunkLayout
    reset_row_count: int
    counts: Ints


def _create_state(
    cmvn: CmvnOptions | None,
    extractor: IvectorExtractor | None,
    max_frame_count: int,
    layout: ChunkLayout,
    is_silence: Bools,
    silence_weight: float,
) -> _State:
    extractor, factor = extractor or IvectorExtractor(), layout.frame_subsampling_factor
    undecoded_count = layout.right_context + layout.frames_per_chunk
    unaccumulated_count = undecoded_count + max_frame_count + extractor.right_context
    history_length = (REVISION_ROW_COUNT + 3) * factor + undecoded_count + unaccumulated_count
    return _State(
        CmvnState.from_options(cmvn),
        extractor,
        IvectorState.from_extractor(extractor, max_frame_count, history_length),
        SilenceWeighting.from_capacity(is_silence, silence_weight, history_length // factor),
        layout,
        IVECTOR_RESET_ROW_COUNT,
        np.zeros(4, np.int64),
    )


_PROTOTYPE = _create_state(None, None, 0, ChunkLayout(1, 0, 1), _NO_SILENCE, 1.0)
_load_state = define_state_loader(_PROTOTYPE)


class NetworkInputs(StateHandle[_State]):
    """The state for `prepare_network_inputs`, which takes up to `max_frame_count` frames a call."""

    def __init__(
        self,
        cmvn: CmvnOptions | None,
        extractor: IvectorExtractor | None,
        max_frame_count: int,
        layout: ChunkLayout,
        is_silence: Bools = _NO_SILENCE,
        silence_weight: float = 1.0,
    ) -> None:
        state = _create_state(cmvn, extractor, max_frame_count, layout, is_silence, silence_weight)
        super().__init__(_PROTOTYPE, state)

    def count_state_bytes(self) -> int:
        """Returns the size of the buffers that this stream owns."""
        cmvn, _, estimator, weighting, *_ = self.state
        arrays = cmvn.ring, estimator.cmvn.ring, estimator.splice_rows, estimator.stats
        return sum(array.nbytes for array in (*arrays, *estimator.history, weighting.rows))


@jit_kernel
def prepare_network_inputs(
    address: int,
    frames: Floats,
    is_final: bool,
    first_row: int,
    transition_ids: Ints,
    prefix_costs: Floats,
    ivector: Floats,
) -> None:
    """Normalises `frames` in place, and writes the i-vector of all weighted frames to `ivector`.

    `transition_ids` and `prefix_costs` are the best path of the utterance that starts at the
    stream's row `first_row`. The i-vector changes only when the frames complete a chunk.
    """
    cmvn, extractor, estimator, weighting, layout, reset_row_count, counts = _load_state(address)
    frames_per_chunk, right_context, factor = layout
    if extractor.dim:
        if first_row != counts[_FIRST_ROW]:
            counts[_FIRST_ROW], weighting.counts[:] = first_row, 0
            if first_row - counts[_RESET_ROW] > reset_row_count:
                counts[_RESET_ROW] = first_row
                reset_stats(extractor, estimator)
        start = estimator.counts[SELECTED_COUNT]
        push_frames(extractor, estimator, frames, is_final)
        end, deltas = estimator.counts[SELECTED_COUNT], estimator.history.weight_deltas
        if weighting.silence_weight == 1:
            for frame in range(start, end):
                deltas[frame % len(deltas)] = 1
        else:
            row_count, first_frame = -(-end // factor) - first_row, first_row * factor
            update_weights(
                weighting, transition_ids, prefix_costs, row_count, first_frame, factor, deltas
            )
        chunk_count = max(counts[_FRAME_COUNT] - right_context, 0) // frames_per_chunk
        counts[_FRAME_COUNT] += len(frames)
        is_due = (counts[_FRAME_COUNT] - right_context) // frames_per_chunk > chunk_count
        if (is_final or is_due) and counts[_ACCUMULATED_COUNT] < end:
            counts[_ACCUMULATED_COUNT] = end
            # The last row's weight can extend past `end`, which shortens the ring's history.
            start = max(end + factor - len(deltas), 0)
            accumulate_stats(extractor, estimator.history, start, end, estimator.stats)
            solve_ivector(
                estimator.stats,
                estimator.solution,
                extractor.prior_offset,
                extractor.max_count,
                extractor.iteration_count,
            )
        for index, value in enumerate(estimator.solution):
            ivector[index] = value if index else value - extractor.prior_offset
    normalize_frames(cmvn, frames)


def compute_offline_inputs(
    cmvn: CmvnOptions | None, extractor: IvectorExtractor | None, frames: Floats
) -> tuple[Floats, Floats]:
    """Returns a normalised copy of `frames`, and the i-vectors of ivector-extract-online2."""
    extractor, frames = extractor or IvectorExtractor(), np.array(frames, np.float32, order="C")
    period, context = min(extractor.period, len(frames)), extractor.right_context
    # The i-vector of frame t covers the frames up to t, which are spliced with their right context.
    ends = range(1 + context, 1 + context + len(frames), period) if period else range(0)
    ivectors = np.empty((len(ends) + 1, extractor.dim), np.float32)
    max_frame_count = period + context + 1 if period else 0
    inputs = NetworkInputs(cmvn, extractor, max_frame_count, ChunkLayout(1, 0, 1))
    if period:
        blocks = np.split(padded := np.pad(frames, ((0, context), (0, 0)), "edge"), ends)
        frames = padded[: len(frames)]
    else:
        blocks = [frames]
    transition_ids, costs = np.empty(0, np.int32), np.empty(0)
    for block, ivector in zip(blocks, ivectors):
        prepare_network_inputs(inputs.address, block, False, 0, transition_ids, costs, ivector)
    return frames, ivectors[:-1]
