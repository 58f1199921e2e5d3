"""Checks that the search's filters and caches never change what the beams keep."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnet3c.decoder.cutoff import find_maximum, get_cutoff
from nnet3c.decoder.fan_out import FanOutIndex
from nnet3c.decoder.graph import IS_HEADER, Graph
from nnet3c.decoder.raw_lattice import LINK_COUNT, NODE, NODE_COUNT, TOKEN_COUNT
from nnet3c.decoder.search_state import SUCCESS, PruningOptions, Scratch, SearchState
from nnet3c.decoder.token_passing import decode_frames
from nnet3c.jit import jit_kernel, make_read_only
from nnet3c.lm.grammar_fst import Grammar
from nnet3c.lm.lookahead import LabelSets, add_unigram_lookahead
from tests.decoder.test_search import (
    PDF_IDS,
    compute_reachability,
    create_fst,
    create_random_arcs,
    create_random_grammar_arcs,
)


@jit_kernel
def compute_cutoff_and_maximum(nodes, options, scores):
    return get_cutoff(nodes, options, np.empty(len(nodes)))[1], find_maximum(scores)


@pytest.mark.parametrize("seed", range(30))
def test_cutoff_and_maximum_match_sorting(seed):
    rng = np.random.default_rng(seed)
    costs = rng.normal(rng.choice([-50, 0, 50]), 3, 200).round(1)
    nodes = np.zeros(len(costs), NODE)
    nodes["cost"] = costs
    options = PruningOptions(rng.uniform(2, 14), 1.0, 20, 120)
    scores = costs.astype(np.float32)
    expected = np.clip(costs.min() + options.beam, *np.sort(costs)[[20, 120]])
    assert compute_cutoff_and_maximum(nodes, options, scores) == (expected, scores.max())


def test_each_label_maps_to_the_arcs_that_reach_it():
    sets = LabelSets(np.array([0, 0, 4, 6], np.int32), np.array([1, 3, 6, 8, 2, 7], np.int32), 0)
    index = FanOutIndex.from_outputs(np.array([-1, 4, -2, 9, -1]), np.array([0, 3, 2]), sets)
    first_set, second_set = {1, 2, 6, 7}, {2, 3, 4, 5, 6}
    for fan_out_class, arcs in {1: [first_set, {4}, second_set], 2: [{9}, first_set]}.items():
        start, end = index.class_offsets[fan_out_class : fan_out_class + 2]
        for label in range(11):
            segment = start + index.segment_ends[start:end].searchsorted(label, "right")
            first, last = index.position_offsets[[segment, min(segment + 1, end)]]
            expected = [position for position, labels in enumerate(arcs) if label in labels]
            assert sorted(index.positions[first:last]) == expected


def decode_lattice(graph, grammar, scratch, scores, beam):
    state = SearchState.from_capacity(1 << 14)
    options = PruningOptions(beam, 2.0, 0, 9999)
    assert decode_frames(graph, grammar, PDF_IDS, options, scratch, state, scores) == SUCCESS
    return state.lattice


def create_search_inputs(seed):
    rng = np.random.default_rng(seed)
    arcs, final_costs = create_random_arcs(rng, 8, 60, 3)
    fst = create_fst(arcs, final_costs, compute_reachability(arcs, final_costs))
    graph = Graph.from_fst(fst, [], use_lookahead=True)
    grammars = []
    for _ in range(2):
        lm_arcs, lm_final_costs = create_random_grammar_arcs(rng)
        # Each state's probabilities sum to less than 1, so a look-ahead never lowers a cost.
        lm_arcs = [(*arc[:3], arc[3] + math.log(5) * (arc[1] > 0), arc[4]) for arc in lm_arcs]
        grammars.append(Grammar.from_fst(create_fst(lm_arcs, lm_final_costs)))
    grammars[0] = add_unigram_lookahead(grammars[0], graph.label_sets)
    return graph, grammars, rng.standard_normal((12, 4), np.float32)


@pytest.mark.parametrize("cache_size", [1, 4, 256])
@pytest.mark.parametrize("seed", range(5))
def test_a_scratch_that_grammars_share_gives_the_lattice_of_a_new_one(seed, cache_size):
    graph, grammars, scores = create_search_inputs(seed)
    shared_scratch = Scratch.from_capacity(1024, cache_size)
    shared_scratch.hash_table[-1] = 2**30 - 20_000  # The serial numbers restart during the test.
    for grammar in grammars * 2:
        expected = decode_lattice(graph, grammar, Scratch.from_capacity(1024), scores, 4.0)
        actual = decode_lattice(graph, grammar, shared_scratch, scores, 4.0)
        assert_array_equal(actual.counts, expected.counts)
        link_count = expected.counts[LINK_COUNT]
        assert_array_equal(actual.links[:link_count], expected.links[:link_count])


def list_costs_within_beam(lattice, beam):
    end = lattice.counts[NODE_COUNT]
    costs = np.sort(lattice.nodes["cost"][end - lattice.counts[TOKEN_COUNT] : end])
    return costs[costs < costs[0] + beam]


@pytest.mark.parametrize("seed", range(20))
def test_sorted_arc_lists_keep_the_tokens_that_testing_each_arc_keeps(seed):
    graph, grammars, scores = create_search_inputs(seed)
    arcs = graph.arcs.copy()
    is_header = arcs["input"] & IS_HEADER > 0
    assert arcs["output"][is_header].any()
    arcs["output"][is_header] = 0
    graph_without_classes = graph._replace(arcs=make_read_only(arcs))
    for grammar in grammars:
        actual, expected = (
            decode_lattice(variant, grammar, Scratch.from_capacity(1024), scores, 4.0)
            for variant in (graph, graph_without_classes)
        )
        expected_costs = list_costs_within_beam(expected, 3.0)
        assert list_costs_within_beam(actual, 3.0) == pytest.approx(expected_costs, abs=1e-4)
