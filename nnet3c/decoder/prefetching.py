"""Prefetches what a block of tokens will read, so that its cache misses overlap.

The search mostly waits for memory. No function here changes a result, so each may guess wrongly.
"""

from nnet3c.decoder.arc_lists import get_entry_index, get_list_key, get_slot_index
from nnet3c.decoder.frame import Frame, get_hash_slot
from nnet3c.decoder.lookahead import get_cache_index
from nnet3c.jit import jit_inline, prefetch, to_index, to_int64

_ARCS_PER_CACHE_LINE = 4


@jit_inline
def prefetch_states(frame: Frame, start: int, end: int) -> None:
    """Prefetches the first arcs and the state of G for `survivors[start:end]`."""
    for position in range(start, end):
        token = frame.previous_tokens[to_index(frame.scratch.survivors[to_index(position)])]
        prefetch(frame.graph.arcs, token["state"])
        prefetch(frame.graph.arcs, token["state"] + _ARCS_PER_CACHE_LINE)
        if frame.is_composing:
            prefetch(frame.grammar.states, token["lm_state"])


@jit_inline
def prefetch_arc_lists(frame: Frame, start: int, end: int) -> None:
    """Prefetches the slots of `survivors[start:end]`, then their lists or the inputs of those."""
    cache = frame.scratch.arc_lists
    for has_slots in (False, True):
        for position in range(start, end):
            token = frame.previous_tokens[to_index(frame.scratch.survivors[to_index(position)])]
            fan_out_class = to_int64(frame.graph.arcs[to_index(token["state"])]["output"])
            index = get_slot_index(frame.grammar, cache, token, fan_out_class) * (fan_out_class > 0)
            if not has_slots:
                prefetch(cache.slots, index)
                continue
            slot = cache.slots[to_index(index)]
            prefetch(cache.entries, get_entry_index(cache, slot))
            if (fan_out_class > 0) & (slot["key"] != get_list_key(token, fan_out_class)):
                prefetch(frame.graph.fan_out.class_offsets, fan_out_class)
                prefetch(frame.grammar.labels, token["first_lm_arc"])
                prefetch(frame.grammar.costs, token["first_lm_arc"])


@jit_inline
def prefetch_targets(frame: Frame, candidate_count: int) -> None:
    """Prefetches the hash slot and look-ahead of each candidate, as if G stays in its state."""
    cache = frame.scratch.lookahead_cache
    for index in range(candidate_count):
        candidate = frame.scratch.candidates[to_index(index)]
        arc = frame.graph.arcs[to_index(candidate["arc"])]
        lm_state = 0
        if frame.is_composing:
            lm_state = frame.previous_tokens[to_index(candidate["source"])]["lm_state"]
            prefetch(cache, get_cache_index(frame.grammar, cache, lm_state, -arc["output"]))
        prefetch(frame.scratch.hash_table, get_hash_slot(frame, arc["target"], lm_state))
