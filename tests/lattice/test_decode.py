"""Compares the lattice kernels with the enumeration of every path of random lattices."""

import math
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnet3c.lattice.decode import LatticeRequest, decode_lattices
from nnet3c.lattice.pruned_lattice import BOUNDARY_LABEL
from tests.lattice.helpers import (
    BOUNDARY_TYPES,
    NO_PHONES,
    PHONES,
    create_pruned_lattice,
    decode_lattice,
    enumerate_paths,
    join_paths,
    list_paths,
)

SEEDS = range(20)


def create_random_links(rng, frame_count=6, width=2):
    """Returns a trellis with `width` nodes for each frame, whose words ignore its phones."""
    layers = [[0], *np.arange(1, 1 + frame_count * width).reshape(-1, width).tolist()]
    links = [
        (source, target, rng.integers(1, 7), rng.choice([0, 0, 0, 1, 2, 3]), *rng.random(2))
        for sources, targets in pairwise(layers)
        for source in sources
        for target in targets
    ]
    return links + [(node, -1, 0, BOUNDARY_LABEL, rng.random(), 0) for node in layers[-1]]


def find_best_alignments(links):
    """Returns the cost and transition ids of the best path of each word sequence."""
    paths = {0: [(0.0, (), ())]}
    for source, target, label, word, *costs in links:
        paths.setdefault(target, []).extend(
            (cost + sum(costs), words + (word,) * int(word > 0), ids + (label,) * int(label > 0))
            for cost, words, ids in paths[source]
        )
    return {words: (cost, ids) for cost, words, ids in sorted(paths[-1], reverse=True)}


def split_words(words, transition_ids):
    """Gives `words`, in order, the segments that are not silence, and then no frames."""
    starts = [frame for frame, label in enumerate(transition_ids) if BOUNDARY_TYPES[label]]
    end = len(transition_ids)
    spans = [span for span in pairwise(sorted({0, *starts, end})) if transition_ids[span[0]] != 1]
    return [(word, *span) for word, span in zip(words, spans + [(end, end)] * len(words))]


@pytest.mark.parametrize("seed", SEEDS)
def test_each_word_sequence_keeps_its_best_alignment_with_words_on_their_phones(seed):
    links = create_random_links(np.random.default_rng(seed))
    expected = find_best_alignments(links)
    paths = enumerate_paths(decode_lattice(create_pruned_lattice(links), PHONES))
    assert sorted(tuple(span[0] for span in spans) for _, spans, _ in paths) == sorted(expected)
    for cost, spans, transition_ids in paths:
        words = tuple(span[0] for span in spans)
        assert (cost, transition_ids) == (pytest.approx(expected[words][0]), expected[words][1])
        assert spans == split_words(words, transition_ids)


@pytest.mark.parametrize("alternative_count", [1, 7, 1000])
@pytest.mark.parametrize("seed", SEEDS)
def test_alternatives_are_the_best_paths_with_their_word_posteriors(seed, alternative_count):
    pruned = create_pruned_lattice(create_random_links(np.random.default_rng(seed)))
    decoded = decode_lattice(pruned, PHONES, alternative_count)
    paths = enumerate_paths(decoded)
    expected = paths[:alternative_count]
    assert decoded.alternative_costs == pytest.approx([path[0] for path in expected])
    total = sum(math.exp(-path[0]) for path in paths)

    def compute_posterior(word, frame):
        costs = [
            cost
            for cost, spans, _ in paths
            if any(label == word and start <= frame < end for label, start, end in spans)
        ]
        return sum(math.exp(-cost) for cost in costs) / total

    for (_, spans, _), bounds in zip(expected, pairwise(decoded.alternative_offsets), strict=True):
        words = [word for word in decoded.alternative_words[slice(*bounds)].tolist() if word[0]]
        assert [word[:3] for word in words] == spans
        for word, start, end, confidence in words:
            if start < end:
                assert confidence == pytest.approx(compute_posterior(word, (start + end) // 2))


def test_mbr_selects_the_most_probable_word_at_each_position():
    sentences = {(1, 2): 0.4, (3, 4): 0.35, (5, 4): 0.25}
    paths = [
        (-math.log(probability), [(2 * word + 1, word) for word in words])
        for words, probability in sentences.items()
    ]
    decoded = decode_lattice(create_pruned_lattice(join_paths(paths)), PHONES)
    assert np.array(decoded.words.tolist()) == pytest.approx(
        np.array([(1, 0, 1, 0.4), (4, 1, 2, 0.6)])
    )


def test_paths_outside_the_beam_are_pruned():
    paths = [(cost, [(3, 1), (5, word)]) for word, cost in [(2, 0.0), (3, 1.9), (4, 2.1)]]
    pruned = create_pruned_lattice(join_paths(paths), beam=2.0)
    assert [words for _, words, _ in list_paths(pruned)] == [(1, 2), (1, 3)]


def test_a_lattice_that_exceeds_the_size_limit_keeps_its_best_path():
    links = create_random_links(np.random.default_rng(0), frame_count=60, width=6)
    pruned = create_pruned_lattice(links)
    best_cost, node = 0.0, len(pruned.depths)
    while node:
        (link,) = pruned.links[(pruned.links["target"] == node) & (pruned.link_slacks == 0)]
        best_cost += float(link["graph_cost"]) + float(link["acoustic_cost"])
        node = link["source"]
    assert decode_lattice(pruned, NO_PHONES, 1).alternative_costs == pytest.approx([best_cost])


def test_a_batch_equals_its_requests_decoded_separately():
    rng = np.random.default_rng(0)
    requests = [
        LatticeRequest(
            create_pruned_lattice(create_random_links(rng, frame_count=1 + index)),
            lm_scale=rng.random(),
            alternative_count=index % 3,
            use_mbr=index % 2 == 0,
            needs_phones=index < 4,
        )
        for index in range(8)
    ]
    for request, actual in zip(requests, decode_lattices(requests, PHONES), strict=True):
        for actual_array, expected_array in zip(actual, decode_lattices([request], PHONES)[0]):
            assert_array_equal(actual_array, expected_array)
    assert decode_lattices([], PHONES) == []
