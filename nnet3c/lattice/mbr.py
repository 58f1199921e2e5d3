"""Minimum Bayes risk decoding: the words with the fewest expected errors, and their confidences.

The method is that of Xu, Povey, Mangu and Zhu, "Minimum Bayes Risk decoding and system combination
based on a recursion for edit distance" (2011). The hypothesis is a sequence of confusion network
bins, with an epsilon bin on each side of every word. Each iteration aligns all paths with the
hypothesis, and then assigns each bin its most probable word.
"""

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.jit import Array, jit_allocating, jit_inline, jit_internal
from nnet3c.lattice.heap import create_heap, peek_priority, pop_item, push_item
from nnet3c.lattice.lattice import TIMED_LABEL

MAX_ITERATION_COUNT = 100
_SUBSTITUTION, _INSERTION, _DELETION = range(3)
_INSERTION_COST = 1 + 1e-5
"""Slightly above a substitution into an epsilon bin, so that the bin gets the word's posterior."""
_POSTERIOR, _START_SUM, _END_SUM = range(3)
"""The statistics of a bin and a word: the posterior, and its products with the word's times."""


@jit_allocating
def decode_mbr(arcs: Array, arc_weights: Floats, path: Ints, update_words: bool) -> Array:
    """Returns the MBR words with times and confidences, starting from the arc indexes `path`.

    If `update_words` is false, the words remain those of `path`.
    """
    vocabulary, arc_words = _index_words(arcs)
    bins = np.empty(len(path), np.int64)
    for index in range(len(path)):
        bins[index] = arc_words[path[index]]
    for _ in range(MAX_ITERATION_COUNT):
        bins = _interleave_epsilons(bins)
        edits = _find_edits(arcs, arc_weights, arc_words, bins)
        stats = np.zeros((len(bins), len(vocabulary), 3), np.float64)
        occupancies = np.zeros((arcs[-1]["target"] + 1, len(bins) + 1), np.float64)
        _accumulate_stats(arcs, arc_weights, arc_words, edits, occupancies, stats)
        if not (update_words and _update_bins(bins, stats)):
            break
    return _collect_words(bins, stats, vocabulary)


@jit_allocating
def _index_words(arcs: Array) -> tuple[Ints, Ints]:
    """Returns the sorted words of `arcs`, from epsilon, and each arc's index into them."""
    heap = create_heap(len(arcs))
    for index in range(len(arcs)):
        if arcs[index]["word"]:
            push_item(heap, np.float64(arcs[index]["word"]), index)
    vocabulary, arc_words = np.zeros(len(arcs) + 1, np.int64), np.zeros(len(arcs), np.int64)
    last_word = 0
    while peek_priority(heap) < np.inf:
        index = pop_item(heap)
        last_word += arcs[index]["word"] != vocabulary[last_word]
        vocabulary[last_word], arc_words[index] = arcs[index]["word"], last_word
    return vocabulary[: last_word + 1], arc_words


@jit_allocating
def _interleave_epsilons(words: Ints) -> Ints:
    """Returns the nonzero elements of `words`, with exactly one epsilon on each side of each."""
    bins = np.zeros(2 * len(words) + 1, np.int64)
    bin_count = 1
    for index in range(len(words)):
        if words[index]:
            bins[bin_count] = words[index]
            bin_count += 2
    return bins[:bin_count]


@jit_allocating
def _find_edits(arcs: Array, arc_weights: Floats, arc_words: Ints, bins: Ints) -> Ints:
    """The forward pass. Returns the best last edit for each arc and each prefix of `bins`."""
    column_count = len(bins) + 1
    edits = np.empty((len(arcs), column_count), np.int8)
    # The expected edit distance between the paths into each node and each prefix.
    distances = np.zeros((arcs[-1]["target"] + 1, column_count), np.float64)
    for column in range(column_count):
        distances[0, column] = column // 2
    row = np.empty(column_count, np.float64)
    for index in range(len(arcs)):
        source, target = arcs[index]["source"], arcs[index]["target"]
        _compute_distance_row(distances[source], arc_words[index], bins, row, edits[index])
        weight = arc_weights[index]
        for column in range(column_count):
            distances[target, column] += weight * row[column]
    return edits


@jit_inline
def _compute_distance_row(
    previous_row: Floats, word: int, bins: Ints, row: Floats, edits: Ints
) -> None:
    """Fills `row` with the edit distances after `word`, and `edits` with the best edits."""
    insertion_cost = _INSERTION_COST if word else 0.0
    distance = row[0] = previous_row[0] + insertion_cost
    edits[0] = _INSERTION
    for column in range(len(bins)):
        deletion = distance + (column & 1)
        insertion = previous_row[column + 1] + insertion_cost
        distance, edit = previous_row[column] + (word != bins[column]), _SUBSTITUTION
        if insertion < distance:
            distance, edit = insertion, _INSERTION
        if deletion < distance:
            distance, edit = deletion, _DELETION
        row[column + 1], edits[column + 1] = distance, edit


@jit_internal
def _accumulate_stats(
    arcs: Array,
    arc_weights: Floats,
    arc_words: Ints,
    edits: Ints,
    occupancies: Floats,
    stats: Floats,
) -> None:
    """The backward pass. Propagates the occupancy of each (node, prefix) along `edits`."""
    occupancies[-1, -1] = 1.0
    for index in range(len(arcs) - 1, -1, -1):
        arc, word, occupancy = arcs[index], arc_words[index], 0.0
        for column in range(len(stats), -1, -1):
            occupancy += arc_weights[index] * occupancies[arc["target"], column]
            if occupancy == 0:
                continue
            edit = edits[index, column]
            if edit == _DELETION:
                stats[column - 1, 0, _POSTERIOR] += occupancy
                continue
            if edit == _SUBSTITUTION:
                stats[column - 1, word, _POSTERIOR] += occupancy
                stats[column - 1, word, _START_SUM] += occupancy * arc["start_frame"]
                stats[column - 1, word, _END_SUM] += occupancy * arc["end_frame"]
            occupancies[arc["source"], column - (edit == _SUBSTITUTION)] += occupancy
            occupancy = 0.0
    occupancy = 0.0
    for column in range(len(stats), 0, -1):  # The bins deleted before the first arc.
        occupancy += occupancies[0, column]
        stats[column - 1, 0, _POSTERIOR] += occupancy


@jit_internal
def _update_bins(bins: Ints, stats: Floats) -> bool:
    """Assigns each bin its most probable word, and returns whether any bin changed."""
    has_changed = False
    for index in range(len(bins)):
        best_word = 0
        for word in range(stats.shape[1]):
            if stats[index, word, _POSTERIOR] > stats[index, best_word, _POSTERIOR]:
                best_word = word
        if stats[index, best_word, _POSTERIOR] > stats[index, bins[index], _POSTERIOR] + 1e-9:
            bins[index], has_changed = best_word, True
    return has_changed


@jit_allocating
def _collect_words(bins: Ints, stats: Floats, vocabulary: Ints) -> Array:
    words = np.empty(len(bins), TIMED_LABEL)
    word_count = 0
    for index in range(len(bins)):
        if bins[index]:
            word, posterior = words[word_count], stats[index, bins[index], _POSTERIOR]
            word["label"], word["confidence"] = vocabulary[bins[index]], min(posterior, 1.0)
            word["start_frame"] = stats[index, bins[index], _START_SUM] / max(posterior, 1e-300)
            word["end_frame"] = stats[index, bins[index], _END_SUM] / max(posterior, 1e-300)
            word_count += 1
    words = words[:word_count]
    _remove_overlaps(words)
    return words


@jit_internal
def _remove_overlaps(words: Array) -> None:
    """Splits each overlap of adjacent `words` at its midpoint, and makes the times monotonic.

    Adjacent words can overlap because their times are averages over different paths.
    """
    frame = 0.0
    for index in range(len(words)):
        word = words[index]
        if index + 1 < len(words) and words[index + 1]["start_frame"] < word["end_frame"]:
            midpoint = (word["end_frame"] + words[index + 1]["start_frame"]) / 2
            word["end_frame"] = words[index + 1]["start_frame"] = midpoint
        frame = word["start_frame"] = max(frame, word["start_frame"])
        frame = word["end_frame"] = max(frame, word["end_frame"])
