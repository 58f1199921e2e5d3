"""Kaldi's online mean and variance normalisation, over a window of past frames."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.errors import Error
from nnet3c.formats.kaldi.ivector import read_matrix
from nnet3c.formats.kaldi.option_file import OptionFile
from nnet3c.formats.kaldi.reader import DAMAGED_FILE_REMEDY
from nnet3c.jit import jit_internal

_OPTION_KEYS = (
    "cmn-window",
    "global-frames",
    "speaker-frames",
    "norm-vars",
    "norm-means",
    "skip-dims",
)


class CmvnOptions(NamedTuple):
    moments: Floats
    """The training data's mean and mean square, which smooth a window that is not yet full."""
    columns: Ints
    """The indexes of the columns to normalise."""
    window_size: int
    max_global_frames: int
    normalize_variance: bool

    @staticmethod
    def from_files(global_stats: Path, config: Path | None) -> "CmvnOptions":
        stats = read_matrix(global_stats).astype(float)
        options = OptionFile.read(config, _OPTION_KEYS)
        if len(stats) != 2 or stats[0, -1] <= 0:
            cause = (
                f"The matrix of shape {stats.shape} is not CMVN statistics; "
                "expected 2 rows, with a positive frame count at the end of the first."
            )
            raise Error(cause, DAMAGED_FILE_REMEDY, str(global_stats))
        columns = np.setdiff1d(np.arange(stats.shape[1] - 1), options.get_integers("skip-dims"))
        return CmvnOptions(
            np.ascontiguousarray(stats[:, :-1] / stats[0, -1]),
            columns if options.get_boolean("norm-means", True) else columns[:0],
            options.get_integer("cmn-window", 600, 1, 100_000),
            options.get_integer("global-frames", 200),
            options.get_boolean("norm-vars", False),
        )

    @property
    def dim(self) -> int:
        return int(self.moments.shape[1])


class CmvnState(NamedTuple):
    options: CmvnOptions
    ring: Floats
    """The frames of the window."""
    sums: Floats
    """Their sum and their sum of squares."""
    frame_count: Ints
    """One element."""

    @staticmethod
    def from_options(options: CmvnOptions | None) -> "CmvnState":
        """Without `options`, no column is normalised."""
        options = options or CmvnOptions(np.empty((2, 0)), np.empty(0, np.int64), 1, 0, False)
        ring = np.zeros((options.window_size, options.dim), np.float32)
        return CmvnState(options, ring, np.zeros((2, options.dim)), np.zeros(1, np.int64))


@jit_internal
def normalize_frames(state: CmvnState, frames: Floats) -> None:
    """Adds `frames` to the window, and normalises them in place."""
    (moments, columns, window_size, max_global_frames, normalize_variance), ring, sums, _ = state
    first_frame = state.frame_count[0]
    state.frame_count[0] += len(frames)
    for row in range(len(frames)):
        window_count = min(first_frame + row + 1, window_size)
        ring_index = (first_frame + row) % window_size
        global_count = min(max_global_frames, window_size - window_count)
        total_count = window_count + global_count
        for column in columns:
            value, evicted = np.float64(frames[row, column]), np.float64(ring[ring_index, column])
            ring[ring_index, column] = value
            sums[0, column] += value - evicted
            sums[1, column] += value * value - evicted * evicted
            mean = (sums[0, column] + global_count * moments[0, column]) / total_count
            frames[row, column] = value - mean
            if normalize_variance:
                mean_square = (sums[1, column] + global_count * moments[1, column]) / total_count
                frames[row, column] /= np.sqrt(max(mean_square - mean * mean, 1e-20))
