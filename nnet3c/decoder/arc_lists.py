"""A cache of the emitting arcs of high-degree states, in order of their look-ahead cost in G.

At a word's start a state has dozens of arcs, and G puts nearly all of them outside the beam. With a
sorted list the search stops at the first such arc. The states of one fan-out class
share one list for each state of G.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.decoder.fan_out import MAX_CLASS_DEGREE, FanOutIndex
from nnet3c.decoder.graph import IS_LAST_ARC, Graph
from nnet3c.decoder.lookahead import HASH_MULTIPLIER, copy_unigram_lookahead, has_lookahead_table
from nnet3c.jit import (
    Array,
    Record,
    jit_inline,
    jit_internal,
    prefetch,
    select_branchless,
    to_index,
    to_int64,
)
from nnet3c.lm.binary_search import find_lower_bound, find_lower_bound_exponential
from nnet3c.lm.grammar_fst import LOOKAHEAD, Grammar, sum_probabilities
from nnet3c.lm.lookahead import set_lookahead

LIST_ENTRY = np.dtype([("lookahead", LOOKAHEAD), ("position", "<i4")])
"""`position` counts from the state's first emitting arc. An infinite cost ends a list."""
_SLOT = np.dtype([("key", "<i8"), ("grammar_id", "<i8"), ("start", "<i8")])
_MATCH = np.dtype(
    [("probability", "<f8"), ("first_arc", "<i4"), ("arc_count", "<i4"), ("can_end", "<i8")]
)
"""The arcs of G that one arc of the graph reaches, and whether it reaches a final state of both."""
_ENTRIES_PER_SLOT = 8
_PREFETCH_SEGMENT_COUNT = 256
_CACHE_LINE_SIZE = 64
_SEGMENTS_PER_CACHE_LINE = _CACHE_LINE_SIZE // 4


class ArcListCache(NamedTuple):
    slots: Array
    """A direct-mapped index. A list's `start` is the value of `write_count` when it was written."""
    entries: Array
    """A ring buffer, with padding so that no list wraps around."""
    write_count: Ints
    matches: Array
    """By position. All zero between calls."""
    unsorted_entries: Array
    unsorted_costs: Floats

    @staticmethod
    def from_slot_count(slot_count: int) -> ArcListCache:
        return ArcListCache(
            np.zeros(slot_count, _SLOT),
            np.empty(slot_count * _ENTRIES_PER_SLOT + MAX_CLASS_DEGREE + 1, LIST_ENTRY),
            np.zeros(1, np.int64),
            np.zeros(MAX_CLASS_DEGREE, _MATCH),
            np.empty(MAX_CLASS_DEGREE + 1, LIST_ENTRY),
            np.empty(MAX_CLASS_DEGREE, np.float32),
        )


@jit_inline
def get_list_key(token: Record, fan_out_class: int) -> int:
    return to_int64(fan_out_class << 32 | token["lm_state"])


@jit_inline
def get_slot_index(grammar: Grammar, cache: ArcListCache, token: Record, fan_out_class: int) -> int:
    key = get_list_key(token, fan_out_class)
    return to_int64((key + grammar.id[0]) * HASH_MULTIPLIER >> 40 & len(cache.slots) - 1)


@jit_inline
def get_entry_index(cache: ArcListCache, slot: Record) -> int:
    return to_int64(slot["start"] & len(cache.slots) * _ENTRIES_PER_SLOT - 1)


@jit_inline
def get_arc_list(
    graph: Graph, grammar: Grammar, cache: ArcListCache, token: Record, fan_out_class: int
) -> int:
    """Returns the index in `cache.entries` of the token's list, valid until the next call."""
    ring_size = len(cache.slots) * _ENTRIES_PER_SLOT
    key = get_list_key(token, fan_out_class)
    slot = cache.slots[to_index(get_slot_index(grammar, cache, token, fan_out_class))]
    age = cache.write_count[0] - slot["start"]
    if slot["key"] != key or slot["grammar_id"] != grammar.id[0] or age > ring_size:
        slot["key"], slot["grammar_id"], slot["start"] = key, grammar.id[0], cache.write_count[0]
        entries = cache.entries[get_entry_index(cache, slot) :]
        cache.write_count[0] += _write_arc_list(graph, grammar, cache, token, entries)
    return get_entry_index(cache, slot)


@jit_internal
def _write_arc_list(
    graph: Graph, grammar: Grammar, cache: ArcListCache, token: Record, entries: Array
) -> int:
    """Writes the token's list to `entries`, and returns its length with the terminator."""
    if has_lookahead_table(grammar, token["lm_state"]):
        count = _collect_unigram_entries(graph, grammar, cache, token)
    else:
        count = _match_word_arcs(graph, grammar, cache, token)
        count = _match_final_state(graph, grammar, cache, token, count)
        _convert_matches(cache, count, grammar.states[token["lm_state"]]["final_cost"])
    _sort_entries(cache, count, entries)
    entries[count]["lookahead"]["cost"] = np.inf
    return count + 1


@jit_inline
def _collect_unigram_entries(
    graph: Graph, grammar: Grammar, cache: ArcListCache, token: Record
) -> int:
    """Fills `cache.unsorted_entries` from the grammar's table, and returns their number."""
    arcs = graph.arcs[graph.arcs[token["state"]]["target"] :]
    count = 0
    for position in range(MAX_CLASS_DEGREE):
        entry = cache.unsorted_entries[to_index(count)]
        entry["position"] = position
        copy_unigram_lookahead(
            grammar, token, to_int64(arcs[position]["output"]), entry["lookahead"]
        )
        count += entry["lookahead"]["cost"] < np.inf
        if arcs[position]["input"] & IS_LAST_ARC:
            break
    return count


@jit_inline
def _match_word_arcs(graph: Graph, grammar: Grammar, cache: ArcListCache, token: Record) -> int:
    """Intersects the sorted labels of the token's state of G with the segments of its class.

    Fills `cache.matches`, lists their positions in `cache.unsorted_entries`, and returns the count.
    """
    class_offsets, segment_ends, position_offsets, positions = graph.fan_out
    fan_out_class = graph.arcs[token["state"]]["output"]
    segment, segment_end = (
        to_int64(class_offsets[fan_out_class]),
        to_int64(class_offsets[fan_out_class + 1]),
    )
    labels, arc = grammar.labels, to_int64(token["first_lm_arc"])
    arc_end = to_int64(grammar.states[token["lm_state"] + 1]["first_arc"])
    _prefetch_segments(graph.fan_out, segment, min(segment_end, segment + _PREFETCH_SEGMENT_COUNT))
    count = 0
    while arc < arc_end:
        segment = find_lower_bound_exponential(
            segment_ends, segment, segment_end, labels[to_index(arc)] + 1
        )
        if segment == segment_end:
            break
        end = find_lower_bound_exponential(
            labels, arc + 1, arc_end, segment_ends[to_index(segment)]
        )
        first, last = position_offsets[to_index(segment)], position_offsets[to_index(segment + 1)]
        if first < last:
            probability = sum_probabilities(grammar.costs, grammar.probability_tree, arc, end)
            for index in range(first, last):
                match = cache.matches[positions[to_index(index)]]
                cache.unsorted_entries[to_index(count)]["position"] = positions[to_index(index)]
                count += match["arc_count"] == 0
                match["first_arc"] = select_branchless(
                    match["arc_count"] == 0, arc, match["first_arc"]
                )
                match["arc_count"] += end - arc
                match["probability"] += probability
        arc, segment = end, segment + 1
    return count


@jit_inline
def _prefetch_segments(fan_out: FanOutIndex, start: int, end: int) -> None:
    """Most classes are rarely used, and each search in one would wait for several cache misses."""
    for segment in range(start, end + _SEGMENTS_PER_CACHE_LINE - 1, _SEGMENTS_PER_CACHE_LINE):
        prefetch(fan_out.segment_ends, segment)
        prefetch(fan_out.position_offsets, segment)
    for index in range(
        fan_out.position_offsets[start], fan_out.position_offsets[end], _CACHE_LINE_SIZE
    ):
        prefetch(fan_out.positions, index)


@jit_inline
def _match_final_state(
    graph: Graph, grammar: Grammar, cache: ArcListCache, token: Record, count: int
) -> int:
    """Extends the `count` results of `_match_word_arcs` by the arcs that can end the utterance."""
    if grammar.states[token["lm_state"]]["final_cost"] == np.inf:
        return count
    class_offsets, segment_ends, position_offsets, positions = graph.fan_out
    fan_out_class = graph.arcs[token["state"]]["output"]
    start, end = to_int64(class_offsets[fan_out_class]), to_int64(class_offsets[fan_out_class + 1])
    segment = find_lower_bound(segment_ends, start, end, graph.label_sets.final_label + 1)
    for index in range(position_offsets[segment], position_offsets[min(segment + 1, end)]):
        match = cache.matches[positions[index]]
        match["can_end"] = True
        if match["arc_count"] == 0:
            match["first_arc"] = grammar.states[token["lm_state"] + 1]["first_arc"]
            cache.unsorted_entries[count]["position"] = positions[index]
            count += 1
    return count


@jit_inline
def _convert_matches(cache: ArcListCache, count: int, final_cost: float) -> None:
    """Sets the LOOKAHEAD of the first `count` unsorted entries, and zeroes their matches."""
    for index in range(count):
        entry = cache.unsorted_entries[index]
        match = cache.matches[to_index(entry["position"])]
        end_cost = final_cost if match["can_end"] else np.inf
        set_lookahead(
            entry["lookahead"],
            match["probability"],
            match["first_arc"],
            match["arc_count"],
            end_cost,
        )
        match["probability"] = match["arc_count"] = match["can_end"] = 0


@jit_inline
def _sort_entries(cache: ArcListCache, count: int, entries: Array) -> None:
    """Copies the unsorted entries to `entries` by a stable rank sort, which vectorises."""
    costs = cache.unsorted_costs
    for index in range(count):
        costs[index] = cache.unsorted_entries[index]["lookahead"]["cost"]
    for index in range(count):
        rank = np.int32(0)
        for other in range(count):
            is_earlier_tie = (costs[other] == costs[index]) & (np.int32(other) < np.int32(index))
            rank = np.int32(rank + ((costs[other] < costs[index]) | is_earlier_tie))
        entries[rank] = cache.unsorted_entries[index]
