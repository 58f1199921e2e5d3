"""Lowers the i-vector weight of the frames that the current best path labels as silence."""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Bools, Floats, Ints
from nnet3c.jit import jit_internal

REVISION_ROW_COUNT = 100
"""A change in the best path changes the weights of at most this number of earlier rows."""
_PATH_LENGTH, _WEIGHT_COUNT = range(2)
_ROW = np.dtype([("cost", "<f8"), ("transition_id", "<i4"), ("weight", "<f4")])


class SilenceWeighting(NamedTuple):
    """The weights of the recent rows of one utterance."""

    is_silence: Bools
    """Indexed by transition id."""
    silence_weight: float
    rows: np.ndarray
    """A ring buffer of the previous best path and weights."""
    counts: Ints
    """Zeros start an utterance."""

    @staticmethod
    def from_capacity(
        is_silence: Bools, silence_weight: float, row_capacity: int
    ) -> "SilenceWeighting":
        rows, counts = np.zeros(row_capacity, _ROW), np.zeros(2, np.int64)
        return SilenceWeighting(is_silence, silence_weight, rows, counts)


@jit_internal
def update_weights(
    weighting: SilenceWeighting,
    transition_ids: Ints,
    costs: Floats,
    row_count: int,
    first_frame: int,
    frames_per_row: int,
    frame_deltas: Floats,
) -> None:
    """Weights the first `row_count` rows of the utterance that starts at `first_frame`.

    `transition_ids` is the best path, and `costs` its cost before each row. Rows after the path's
    end take the weight of its last row. The changes are added to the ring buffer `frame_deltas`.
    """
    is_silence, silence_weight, rows, counts = weighting
    old_count = counts[_WEIGHT_COUNT]
    start = max(old_count - REVISION_ROW_COUNT, 0)
    path_end = min(len(transition_ids), start + len(rows) - 1)
    # Kaldi stops its traceback at the token where the old and new paths diverge, and so keeps
    # the old label for the following row. Vosk's words in noise depend on that.
    is_common_prefix = True
    for index in range(start, path_end):
        row = rows[index % len(rows)]
        is_common_prefix &= index < counts[_PATH_LENGTH] and row["cost"] == costs[index]
        if not is_common_prefix:
            row["cost"], row["transition_id"] = costs[index], transition_ids[index]
    counts[_PATH_LENGTH], counts[_WEIGHT_COUNT] = path_end, max(row_count, old_count)
    weight = rows[(start - 1) % len(rows)]["weight"] if start else np.float32(silence_weight)
    for index in range(start, counts[_WEIGHT_COUNT]):
        row = rows[index % len(rows)]
        if index < path_end:
            weight = np.float32(silence_weight if is_silence[row["transition_id"]] else 1)
        delta = weight - row["weight"] if index < old_count else weight
        row["weight"] = weight
        if delta:
            for frame in range(index * frames_per_row, (index + 1) * frames_per_row):
                frame_deltas[(first_frame + frame) % len(frame_deltas)] += delta
