"""Bandwidth extension: estimates the mel bins that upsampled audio lacks, from CMVN statistics."""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.features.mfcc import compute_mel_edges, compute_projection
from nnet3c.features.options import FeatureOptions
from nnet3c.jit import jit_allocating


class BandwidthExtension(NamedTuple):
    """Raises the missing log mel energies to their mean given the frame's other bins.

    The training data's MFCCs are taken to be independent Gaussians. The conditional mean is then
    the least-squares fit of the missing bins to the mean MFCCs, weighted by inverse variance.
    """

    mean: Floats
    """The mean MFCCs of the training data."""
    projection: Floats
    """Maps `mean - mfccs` to the change in each missing bin."""
    basis: Floats
    """Maps those changes to changes in the MFCCs."""


NO_EXTENSION = BandwidthExtension(np.empty(0), np.empty((0, 0)), np.empty((0, 0)))


@jit_allocating
def extend_frames(extension: BandwidthExtension, frames: Floats) -> None:
    """Extends `frames` in place. Columns after the MFCCs, which hold pitch, are unchanged."""
    mean, projection, basis = extension
    deviations = np.empty(len(mean))
    for row in range(len(frames)):
        for column in range(len(mean)):
            deviations[column] = mean[column] - frames[row, column]
        for index in range(len(basis)):
            delta = 0.0
            for column in range(len(mean)):
                delta += deviations[column] * projection[column, index]
            for column in range(len(mean)):
                frames[row, column] += max(delta, 0.0) * basis[index, column]


def create_extension(
    options: FeatureOptions, moments: Floats, input_rate: int
) -> BandwidthExtension | None:
    """Returns None if audio at `input_rate` covers every mel bin, or the features are not MFCCs.

    `moments` has the mean and the mean square of the training data's features as its rows.
    """
    is_missing = compute_mel_edges(options)[2:] > input_rate / 2
    if not options.is_mfcc or options.htk_compat or not is_missing.any():
        return None
    mean, mean_square = moments[:, : options.base_dim]
    stddev = np.sqrt(np.maximum(mean_square - mean**2, 1e-10))
    basis = compute_projection(options)[is_missing]
    projection = np.linalg.pinv(basis / stddev) / stddev[:, None]
    return BandwidthExtension(mean, np.ascontiguousarray(projection), basis)


def compute_divergence(expected_scores: Floats, actual_scores: Floats) -> float:
    """Returns the mean Kullback-Leibler divergence between the softmax of corresponding rows."""
    expected, actual = (
        scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
        for scores in (expected_scores, actual_scores)
    )
    return float((np.exp(expected) * (expected - actual)).sum(axis=1).mean())
