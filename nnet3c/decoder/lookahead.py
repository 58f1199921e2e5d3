"""On-the-fly composition of the graph with G, by the rules of OpenFst's look-ahead filters.

The composed FST is never built. A token holds a graph state, a state of G and a filter state:

- A graph arc with a word matches the arcs of G for that word.
- An arc without a word adds the look-ahead cost of the words that are still reachable (weight
  pushing). If there is none, the cost is infinite. If there is only one, its arc in G is taken
  immediately, and its label is pending until the graph outputs it (label pushing).
- G backs off only at a word boundary, so that no path is found twice.
"""

import numpy as np

from nnet3c.decoder.graph import IS_HEADER, Graph
from nnet3c.jit import Array, Record, jit_inline, to_index, to_int64
from nnet3c.lm.binary_search import find_lower_bound_exponential
from nnet3c.lm.grammar_fst import LOOKAHEAD, Grammar, get_arc_cost, get_label
from nnet3c.lm.lookahead import LabelSets, compute_lookahead, contains_label

TOKEN = np.dtype(
    [
        ("state", "<i4"),
        ("lm_state", "<i4"),
        ("pending_label", "<i4"),  # AT_WORD_BOUNDARY, INSIDE_WORD, or a pushed label.
        ("label_set", "<i4"),  # The last arc's `output` if that is a label set, or NO_LABEL_SET.
        ("lookahead_cost", "<f4"),  # The pushed weight that the token's cost includes.
        ("first_lm_arc", "<i4"),  # Inside a word, the first arc of G that can still match.
        ("is_queued", "<i4"),
    ]
)
AT_WORD_BOUNDARY, INSIDE_WORD = 0, -1
NO_LABEL_SET = 1
NO_LM_ARC = -1
"""The index of an implicit self-loop of G, with no label and no cost."""
UNKNOWN_LM_ARC = -(2**31)
"""The `arc` of a LOOKAHEAD that has not been computed."""
CACHE_ENTRY = np.dtype([("key", "<i8"), ("grammar_id", "<i8"), ("lookahead", LOOKAHEAD)])
HASH_MULTIPLIER = 0x2545F4914F6CDD1D


@jit_inline
def match_output(
    sets: LabelSets, grammar: Grammar, cache: Array, token: Record, output: int, lookahead: Record
) -> tuple[int, int]:
    """Advances the filter state of `token` over a graph arc with the label `output`.

    Returns the half-open range of arcs of G that match: empty if the filter rejects the arc, and
    only NO_LM_ARC if the state of G does not change. `lookahead` is that of `output`, if known.
    """
    pending_label = token["pending_label"]
    start, end = NO_LM_ARC, NO_LM_ARC + 1
    if output > 0:
        reset_filter_state(token)
        if pending_label <= 0:
            start, end = _find_word_arcs(grammar, token, output)
        elif pending_label != output:
            end = start
    elif output != token["label_set"]:
        token["label_set"] = output
        if pending_label > 0:
            if not contains_label(sets, -output, pending_label):
                end = start
        elif output == 0:  # The graph has no label reachability data.
            token["pending_label"] = INSIDE_WORD
        else:
            if lookahead["arc"] == UNKNOWN_LM_ARC:
                lookahead = _get_lookahead(sets, grammar, cache, token, -output)
            if lookahead["arc"] >= 0:
                token["pending_label"] = INSIDE_WORD
                token["lookahead_cost"] = lookahead["cost"]
                token["first_lm_arc"] = lookahead["arc"]
            else:
                start = ~lookahead["arc"]
                end = start + 1
                token["pending_label"] = get_label(grammar, token["lm_state"], start)
                token["lookahead_cost"] = 0.0
    return start, end


@jit_inline
def copy_unigram_lookahead(grammar: Grammar, token: Record, output: int, result: Record) -> None:
    """Writes to `result` the tabulated LOOKAHEAD of `output`. For a word, only the cost is set."""
    if output > 0:
        start, end = _find_word_arcs(grammar, token, output)
        result["cost"] = np.inf
        for arc in range(start, end):
            result["cost"] = min(result["cost"], get_arc_cost(grammar, token["lm_state"], arc))
    else:
        lookahead = grammar.unigram_lookahead[-output]
        result["cost"], result["arc"] = lookahead["cost"], lookahead["arc"]


@jit_inline
def has_lookahead_table(grammar: Grammar, lm_state: int) -> bool:
    return len(grammar.unigram_lookahead) > 0 and lm_state == grammar.unigram_state[0]


@jit_inline
def reset_filter_state(token: Record) -> None:
    token["pending_label"] = AT_WORD_BOUNDARY
    token["label_set"] = NO_LABEL_SET
    token["lookahead_cost"] = 0.0


@jit_inline
def _find_word_arcs(grammar: Grammar, token: Record, label: int) -> tuple[int, int]:
    """Returns the half-open range of arcs that leave the token's state of G with `label`."""
    is_wildcard = token["lm_state"] == grammar.wildcard_state[0]
    labels = grammar.wildcard_labels if is_wildcard else grammar.labels
    first_arc = to_int64(token["first_lm_arc"])
    arc_end = to_int64(grammar.states[token["lm_state"] + 1]["first_arc"])
    # The unigram state has nearly every label, so the distance to the last label is a tight bound.
    start = arc_end - 1 - (labels[arc_end - 1] - label)
    if not (first_arc < start < arc_end and labels[start - 1] < label):
        start = first_arc
    start = end = find_lower_bound_exponential(labels, start, arc_end, label)
    while end < arc_end and labels[end] == label:
        end += 1
    return start, end


@jit_inline
def get_cache_index(grammar: Grammar, cache: Array, lm_state: int, set_index: int) -> int:
    # The arcs of one graph state have nearby set indexes, so their entries share cache lines.
    return to_int64(
        ((lm_state + grammar.id[0]) * HASH_MULTIPLIER >> 40) + set_index & len(cache) - 1
    )


@jit_inline
def _get_lookahead(
    sets: LabelSets, grammar: Grammar, cache: Array, token: Record, set_index: int
) -> Record:
    """Returns the LOOKAHEAD of the token's state of G, through the direct-mapped `cache`."""
    lm_state = to_int64(token["lm_state"])
    if has_lookahead_table(grammar, lm_state):
        return grammar.unigram_lookahead[set_index]
    entry = cache[to_index(get_cache_index(grammar, cache, lm_state, set_index))]
    key = set_index << 32 | lm_state
    if entry["key"] != key or entry["grammar_id"] != grammar.id[0]:
        entry["key"], entry["grammar_id"] = key, grammar.id[0]
        first_arc = to_int64(token["first_lm_arc"])
        compute_lookahead(sets, grammar, set_index, lm_state, first_arc, entry["lookahead"])
    return entry["lookahead"]


@jit_inline
def compute_final_cost(graph: Graph, grammar: Grammar, token: Record) -> float:
    """Returns the token's final cost in the composed FST, which is infinite if it is not final."""
    arc = graph.arcs[token["state"]]
    if token["pending_label"] > 0 or not arc["input"] & IS_HEADER:
        return np.inf
    lm_cost = grammar.states[token["lm_state"]]["final_cost"]
    return float(arc["cost"] + lm_cost - token["lookahead_cost"])
