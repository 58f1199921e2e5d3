"""Filters a token's emitting arcs by a lower bound on their cost, before any token is made.

Whether an arc passes is unpredictable, so each is written, and only the count depends on the test.
"""

import numpy as np

from nnet3c.decoder.arc_lists import get_arc_list
from nnet3c.decoder.frame import Frame
from nnet3c.decoder.graph import FLAG_BITS, IS_HEADER, IS_LAST_ARC
from nnet3c.decoder.lookahead import UNKNOWN_LM_ARC
from nnet3c.jit import Record, jit_inline, to_index, to_int64


@jit_inline
def add_candidates(frame: Frame, progress: Record, source: int, best_score: np.float32) -> None:
    """Appends the arcs of `frame.previous_tokens[source]` that may be within the cutoff."""
    token = frame.previous_tokens[to_index(source)]
    source_cost = frame.lattice.nodes[to_index(frame.previous_node_offset + source)]["cost"]
    slack = np.float32(progress["cutoff"] - source_cost)
    header = frame.graph.arcs[to_index(token["state"])]
    has_header = header["input"] & IS_HEADER != 0
    first_arc = to_int64(header["target"] if has_header else token["state"])
    if has_header & (header["output"] > 0) & (token["pending_label"] <= 0):
        fan_out_class = to_int64(header["output"])
        _scan_arc_list(frame, progress, source, fan_out_class, first_arc, slack, best_score)
    elif first_arc >= 0:
        _scan_arcs(frame, progress, source, first_arc, slack, best_score)


@jit_inline
def _scan_arcs(
    frame: Frame,
    progress: Record,
    source: int,
    arc_index: int,
    slack: np.float32,
    best_score: np.float32,
) -> None:
    while True:
        arc = frame.graph.arcs[to_index(arc_index)]
        candidate = _add_candidate_if_within(frame, progress, source, arc_index, slack)
        candidate["lookahead"]["arc"] = UNKNOWN_LM_ARC
        if (arc["input"] & IS_LAST_ARC != 0) | (arc["cost"] >= slack + best_score):
            break
        arc_index += 1


@jit_inline
def _scan_arc_list(
    frame: Frame,
    progress: Record,
    source: int,
    fan_out_class: int,
    first_arc: int,
    slack: np.float32,
    best_score: np.float32,
) -> None:
    token, cache = frame.previous_tokens[to_index(source)], frame.scratch.arc_lists
    index = get_arc_list(frame.graph, frame.grammar, cache, token, fan_out_class)
    slack += token["lookahead_cost"]
    max_lookahead_cost = slack + best_score - frame.graph.arcs[to_index(first_arc)]["cost"]
    while cache.entries[to_index(index)]["lookahead"]["cost"] < max_lookahead_cost:
        entry = cache.entries[to_index(index)]
        arc_index, arc_slack = first_arc + entry["position"], slack - entry["lookahead"]["cost"]
        candidate = _add_candidate_if_within(frame, progress, source, arc_index, arc_slack)
        candidate["lookahead"]["cost"] = entry["lookahead"]["cost"]
        candidate["lookahead"]["arc"] = entry["lookahead"]["arc"]
        index += 1


@jit_inline
def _add_candidate_if_within(
    frame: Frame, progress: Record, source: int, arc_index: int, slack: np.float32
) -> Record:
    """Writes and returns the next candidate, which counts if its costs are less than `slack`."""
    arc, candidates = frame.graph.arcs[to_index(arc_index)], frame.scratch.candidates
    score = frame.scores[to_index(frame.pdf_ids[to_index(arc["input"] >> FLAG_BITS)])]
    # The mask keeps an overflow within the array. The caller detects it from the count.
    candidate = candidates[to_index(progress["candidate_count"] & len(candidates) - 1)]
    candidate["source"], candidate["arc"], candidate["score"] = source, arc_index, score
    progress["candidate_count"] += arc["cost"] - score < slack
    return candidate
