"""Kaldi's online i-vectors, in which a frame's weight can be revised after accumulation.

Gaussians are selected when frames are pushed, and accumulated when the i-vector is estimated.
"""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.features.cmvn import CmvnState, normalize_frames
from nnet3c.features.ivector_extractor import IvectorExtractor
from nnet3c.features.simd import (
    VECTOR_SIZE,
    apply_affine,
    copy_elements,
    load_vector,
    multiply_add,
    store_vector,
)
from nnet3c.jit import jit_allocating, jit_internal, jit_vectorized

_SPLICE_ROW_COUNT, SELECTED_COUNT = range(2)
"""Indexes of `IvectorState.counts`. Splicing delays the selected frames by the right context."""


class FrameHistory(NamedTuple):
    """Ring buffers of the recent frames, whose weights can still change."""

    features: Floats
    """The frames after LDA, padded to whole vectors."""
    gaussians: Ints
    """Each frame's best Gaussians, best first."""
    scores: Floats
    """Their log-likelihoods."""
    weight_deltas: Floats
    """The changes in weight that have not been accumulated."""


class IvectorState(NamedTuple):
    cmvn: CmvnState
    splice_rows: Floats
    """The frames that remain to be spliced: [0] without CMVN, and [1] with it."""
    history: FrameHistory
    stats: Floats
    """The linear term, the quadratic term's lower triangle, and the total count."""
    solution: Floats
    counts: Ints

    @staticmethod
    def from_extractor(
        extractor: IvectorExtractor, max_frame_count: int, history_length: int
    ) -> "IvectorState":
        """`max_frame_count` bounds one push. `history_length` covers all unaccumulated frames."""
        dim, selection_shape = extractor.dim, (history_length, extractor.num_gselect)
        splice_capacity = extractor.left_context + max_frame_count + 2 * extractor.right_context
        return IvectorState(
            CmvnState.from_options(extractor.cmvn),
            np.zeros((2, splice_capacity, extractor.cmvn.dim), np.float32),
            FrameHistory(
                np.zeros((history_length, len(extractor.lda) * VECTOR_SIZE), np.float32),
                np.zeros(selection_shape, np.int32),
                np.zeros(selection_shape, np.float32),
                np.zeros(history_length, np.float32),
            ),
            np.zeros(dim + dim * (dim + 1) // 2 + 1),
            extractor.prior_offset * np.eye(1, dim)[0],
            np.zeros(2, np.int64),
        )


@jit_internal
def _select_best(scores: Floats, best_gaussians: Ints, best_scores: Floats) -> None:
    best_gaussians[:], best_scores[:] = 0, -3e38
    threshold = best_scores[-1]
    for gaussian, score in enumerate(scores):
        if score > threshold:
            rank = len(best_scores) - 1
            while rank > 0 and score > best_scores[rank - 1]:
                best_gaussians[rank] = best_gaussians[rank - 1]
                best_scores[rank] = best_scores[rank - 1]
                rank -= 1
            best_gaussians[rank], best_scores[rank] = gaussian, score
            threshold = best_scores[-1]


@jit_internal
def _append_splice_rows(
    state: IvectorState, frames: Floats, left_context: int, padding_count: int
) -> int:
    """Appends `frames`, then `padding_count` copies of the last frame. Returns the row count."""
    rows, start = state.splice_rows, state.counts[_SPLICE_ROW_COUNT]
    is_first = state.cmvn.frame_count[0] == 0
    if is_first and not len(frames):
        return 0
    start = left_context if is_first else start
    end = start + len(frames)
    for row in range(len(frames)):
        copy_elements(frames[row], rows[0, start + row])
        copy_elements(frames[row], rows[1, start + row])
    normalize_frames(state.cmvn, rows[1, start:end])
    for version in range(2):
        for row in range(left_context if is_first else 0):
            copy_elements(rows[version, start], rows[version, row])
        for row in range(end, end + padding_count):
            copy_elements(rows[version, end - 1], rows[version, row])
    return end + padding_count


@jit_allocating
def push_frames(
    extractor: IvectorExtractor, state: IvectorState, frames: Floats, is_final: bool
) -> None:
    """Splices `frames` and selects their Gaussians. `is_final` pads the right context."""
    rows, history, counts = state.splice_rows, state.history, state.counts
    left, right, lda_dim = extractor.left_context, extractor.right_context, extractor.lda_dim
    row_count = _append_splice_rows(state, frames, left, right if is_final else 0)
    count = max(row_count - left - right, 0)
    features = np.empty((count, history.features.shape[1]), np.float32)
    terms = np.empty((count, 2 * lda_dim), np.float32)
    scores = np.empty((count, len(extractor.ubm) * VECTOR_SIZE), np.float32)
    apply_affine(rows[1], count, extractor.lda, features)
    for row in range(count):
        for column in range(lda_dim):
            value = features[row, column]
            terms[row, column], terms[row, lda_dim + column] = value, value * value
    apply_affine(terms, count, extractor.ubm, scores)
    if not extractor.has_normalized_stats:
        apply_affine(rows[0], count, extractor.lda, features)
    for row in range(count):
        index = (counts[SELECTED_COUNT] + row) % len(history.features)
        copy_elements(features[row], history.features[index])
        frame_scores = scores[row, : len(extractor.quadratic)]
        _select_best(frame_scores, history.gaussians[index], history.scores[index])
    for version in range(2):
        copy_elements(rows[version, count:], rows[version, : row_count - count])
    counts[_SPLICE_ROW_COUNT] = row_count - count
    counts[SELECTED_COUNT] += count


@jit_internal
def _compute_posteriors(scores: Floats, threshold: float, posteriors: Floats) -> int:
    """Fills `posteriors` for the first of `scores`, as Kaldi prunes them. Returns their number."""
    count, total = 0, 0.0
    while count < len(scores):
        posteriors[count] = np.exp(scores[count] - scores[0])
        if posteriors[count] <= threshold:
            break
        total += posteriors[count]
        count += 1
    threshold *= total
    while count > 1 and posteriors[count - 1] < threshold:
        count -= 1
        total -= posteriors[count]
    for rank in range(count):
        posteriors[rank] /= total
    return count


@jit_allocating
def _add_weighted_rows(matrix: Floats, rows: Ints, factors: Floats, totals: Floats) -> None:
    """Adds `factors @ matrix[rows]` to `totals`. The length of `rows` is a multiple of 4."""
    width = matrix.shape[1]
    sums = np.zeros((1, width), np.float32)
    for first in range(0, len(rows), 4):  # Reading 4 rows at a time overlaps their cache misses.
        for column in range(0, width, VECTOR_SIZE):
            total = load_vector(sums, column)
            for offset in range(4):
                vector = load_vector(matrix, rows[first + offset] * width + column)
                total = multiply_add(factors[first + offset], vector, total)
            store_vector(sums, column, total)
    for column in range(len(totals)):
        totals[column] += sums[0, column]


@jit_allocating
def accumulate_stats(
    extractor: IvectorExtractor, history: FrameHistory, start: int, end: int, stats: Floats
) -> None:
    """Adds the frames from `start` to `end` to `stats`, and clears their weight deltas."""
    gaussian_count, lda_dim, dim = len(extractor.quadratic), extractor.lda_dim, extractor.dim
    width = history.features.shape[1]
    # Frames are summed for each Gaussian first, so that its large matrices are read only once.
    slots = np.zeros(gaussian_count, np.int64)
    gaussians = np.zeros(gaussian_count + 4, np.int64)
    occupancies = np.zeros(gaussian_count + 4, np.float32)
    feature_sums = np.empty((gaussian_count, width), np.float32)
    posteriors = np.empty(extractor.num_gselect)
    slot_count = 0
    for frame in range(start, end):
        index = frame % len(history.features)
        weight = history.weight_deltas[index]
        if weight == 0:
            continue
        history.weight_deltas[index] = 0
        threshold = min(0.99, extractor.min_post / abs(weight))
        for rank in range(_compute_posteriors(history.scores[index], threshold, posteriors)):
            gaussian = history.gaussians[index, rank]
            if slots[gaussian] == 0:  # Slots are stored plus 1.
                gaussians[slot_count] = gaussian
                feature_sums[slot_count][:] = 0
                slots[gaussian] = slot_count = slot_count + 1
            slot = slots[gaussian] - 1
            posterior = posteriors[rank] * extractor.posterior_scale * weight
            occupancies[slot] += posterior
            for column in range(0, width, VECTOR_SIZE):
                vector = load_vector(history.features, index * width + column)
                total = load_vector(feature_sums, slot * width + column)
                total = multiply_add(posterior, vector, total)
                store_vector(feature_sums, slot * width + column, total)
    rows = np.zeros((slot_count * lda_dim + 3) // 4 * 4, np.int64)
    factors = np.zeros(len(rows), np.float32)
    for slot in range(slot_count):
        stats[-1] += occupancies[slot]
        for column in range(lda_dim):
            rows[slot * lda_dim + column] = gaussians[slot] * lda_dim + column
            factors[slot * lda_dim + column] = feature_sums[slot, column]
    _add_weighted_rows(extractor.linear, rows, factors, stats[:dim])
    used_gaussians = gaussians[: (slot_count + 3) // 4 * 4]
    _add_weighted_rows(extractor.quadratic, used_gaussians, occupancies, stats[dim:-1])


@jit_vectorized
def solve_ivector(
    stats: Floats, solution: Floats, prior_offset: float, max_count: float, iteration_count: int
) -> None:
    """Refines `solution` in place by `iteration_count` steps of conjugate gradients.

    Kaldi stops before convergence, so an exact solution would not agree with it.
    """
    dim, total_count = len(solution), stats[-1]
    if total_count <= 0:
        solution[:] = 0
        solution[0] = prior_offset
        return
    prior_scale = max(total_count / max_count, 1.0) if max_count else 1.0
    matrix = np.empty((dim, dim))
    offset = dim
    for row in range(dim):
        for column, value in enumerate(stats[offset : offset + row + 1]):
            matrix[row, column] = matrix[column, row] = value
        matrix[row, row] += prior_scale
        offset += row + 1
    residual, direction, product = np.empty(dim), np.empty(dim), np.empty(dim)
    copy_elements(stats, residual)
    copy_elements(solution, direction)
    residual[0] += prior_scale * prior_offset
    squared_norm = 1.0
    for iteration in range(iteration_count + 1):  # Iteration 0 only computes the residual.
        curvature = new_squared_norm = 0.0
        for row in range(dim):
            total = 0.0
            for column in range(dim):
                total += matrix[row, column] * direction[column]
            product[row] = total
            curvature += total * direction[row]
        if iteration and not curvature > 0:
            return
        step_size = squared_norm / curvature if iteration else 1.0
        for row in range(dim):
            solution[row] += step_size * direction[row] if iteration else 0.0
            residual[row] -= step_size * product[row]
            new_squared_norm += residual[row] ** 2
        for row in range(dim):
            direction[row] = residual[row] + (
                new_squared_norm / squared_norm * direction[row] if iteration else 0.0
            )
        squared_norm = new_squared_norm


@jit_internal
def reset_stats(extractor: IvectorExtractor, state: IvectorState) -> None:
    """Clears the statistics and the pending weights, so that adaptation restarts."""
    state.history.weight_deltas[:] = 0
    state.stats[:] = 0
    state.solution[:] = 0
    state.solution[0] = extractor.prior_offset
