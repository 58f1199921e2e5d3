"""The inner loop of the search: token passing with the pruning of Kaldi's LatticeFasterDecoder.

`_decode_frame` runs `_select_survivors`, `_process_emitting` and `_process_nonemitting`. The steps
are inlined into one function, so their tuple arguments and stack records cost nothing.
"""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.decoder.candidates import add_candidates
from nnet3c.decoder.cutoff import find_maximum, get_cutoff
from nnet3c.decoder.frame import (
    INITIAL_PROGRESS,
    Frame,
    Transition,
    add_link,
    begin_frame,
    check_capacity,
    commit_frame,
    enqueue_token_if,
    find_or_add_token,
)
from nnet3c.decoder.graph import FLAG_BITS, IS_HEADER, IS_LAST_ARC, TARGET_HAS_EPSILONS, Graph
from nnet3c.decoder.lookahead import (
    AT_WORD_BOUNDARY,
    TOKEN,
    UNKNOWN_LM_ARC,
    match_output,
    reset_filter_state,
)
from nnet3c.decoder.prefetching import prefetch_arc_lists, prefetch_states, prefetch_targets
from nnet3c.decoder.raw_lattice import FRAME_COUNT, LINK_COUNT, TOKEN_COUNT, prune_lattice
from nnet3c.decoder.search_state import (
    LATTICE_FULL,
    NO_PATH,
    SCRATCH_FULL,
    SUCCESS,
    TOKENS_FULL,
    PruningOptions,
    Scratch,
    SearchState,
)
from nnet3c.jit import (
    Record,
    copy_to_stack,
    jit_inline,
    jit_internal,
    jit_kernel,
    prefetch,
    to_index,
    to_int64,
)
from nnet3c.lm.grammar_fst import LOOKAHEAD, Grammar, get_arc_cost, get_target_and_word

_BLOCK_SIZE = 32
"""The number of survivors whose candidates are collected, and then followed, together."""
_PREFETCH_DISTANCE = 8
_STATIC_TOKEN = np.zeros(1, TOKEN)
"""Without composition, tokens differ only in their `state`."""
_UNKNOWN_LOOKAHEAD = np.array([(0.0, UNKNOWN_LM_ARC)], LOOKAHEAD)


class _Source(NamedTuple):
    """The token whose arcs are being followed."""

    token: Record
    node: int
    cost: float


@jit_kernel
def decode_frames(
    graph: Graph,
    grammar: Grammar,
    pdf_ids: Ints,
    options: PruningOptions,
    scratch: Scratch,
    state: SearchState,
    scores: Floats,
) -> int:
    """Decodes the rows of `scores` until one fails, and returns the status code."""
    counts = state.lattice.counts
    first_frame = counts[FRAME_COUNT]
    while True:
        rows = scores[counts[FRAME_COUNT] - first_frame :]
        status = _decode_rows(graph, grammar, pdf_ids, options, scratch, state, rows)
        if status != LATTICE_FULL:
            return status
        unpruned_count = counts[LINK_COUNT]
        prune_lattice(state.lattice, np.zeros(counts[TOKEN_COUNT]), options.lattice_beam)
        # Surviving links are pruned again next time, so they must be a small part of the capacity.
        if counts[LINK_COUNT] == unpruned_count or 3 * counts[LINK_COUNT] > len(
            state.lattice.links
        ):
            return LATTICE_FULL


@jit_internal
def _decode_rows(
    graph: Graph,
    grammar: Grammar,
    pdf_ids: Ints,
    options: PruningOptions,
    scratch: Scratch,
    state: SearchState,
    scores: Floats,
) -> int:
    counts = state.lattice.counts
    if counts[TOKEN_COUNT] > len(scratch.tokens):
        return SCRATCH_FULL
    first_frame = counts[FRAME_COUNT]
    while counts[FRAME_COUNT] - first_frame < len(scores):
        row = scores[counts[FRAME_COUNT] - first_frame]
        frame = begin_frame(graph, grammar, pdf_ids, options, scratch, state, row)
        status = _decode_frame(frame, state)
        if status != SUCCESS:
            return status
    return SUCCESS


@jit_inline
def _decode_frame(frame: Frame, state: SearchState) -> int:
    """Decodes one frame or, if there are no tokens yet, creates the initial tokens.

    Returns a status code. A failure commits nothing, so it can be retried with larger arrays.
    """
    progress = copy_to_stack(INITIAL_PROGRESS[0])
    progress["link_count"] = frame.lattice.counts[LINK_COUNT]
    if len(frame.previous_tokens):
        survivor_count = _select_survivors(frame, progress)
        _process_emitting(frame, progress, survivor_count)
    else:
        _enqueue_start_token(frame, progress)
    _process_nonemitting(frame, progress)
    if progress["status"] != SUCCESS:
        return to_int64(progress["status"])
    if progress["token_count"] == 0:
        return NO_PATH
    if progress["token_count"] > len(state.tokens):
        return TOKENS_FULL
    commit_frame(frame, progress, state.tokens)
    return SUCCESS


@jit_inline
def _enqueue_start_token(frame: Frame, progress: Record) -> None:
    token, node = frame.scratch.tokens[0], frame.lattice.nodes[0]
    token["state"] = frame.graph.start_state
    token["lm_state"] = frame.grammar.states[-1]["first_word_arc"]
    reset_filter_state(token)
    node["cost"] = 0.0
    node["best_link"] = -1
    frame.scratch.queue[0] = 0
    progress["token_count"] = progress["queue_end"] = 1
    progress["next_cutoff_update"] = frame.options.min_active + 1
    progress["cutoff"] = frame.options.beam


@jit_inline
def _select_survivors(frame: Frame, progress: Record) -> int:
    """Lists the previous frame's tokens that survive pruning, and returns their number."""
    options, survivors = frame.options, frame.scratch.survivors
    nodes = frame.lattice.nodes[frame.previous_node_offset : frame.node_offset]
    best_index, cutoff, adaptive_beam = get_cutoff(nodes, options, frame.scratch.costs)
    survivors[0] = best_index  # Expanding the best token first gives the others a tight cutoff.
    survivor_count = 1
    for index in range(len(nodes)):
        survivors[to_index(survivor_count)] = index
        survivor_count += (nodes[index]["cost"] <= cutoff) & (index != best_index)
    progress["cutoff"] = np.inf
    progress["adaptive_beam"] = adaptive_beam
    # Within the beam, only `max_active` can give a tighter cutoff.
    is_widened = adaptive_beam > options.beam + options.beam_delta
    progress["next_cutoff_update"] = 1 + (options.min_active if is_widened else options.max_active)
    return survivor_count


@jit_inline
def _tighten_cutoff(frame: Frame, progress: Record) -> None:
    """Applies the next frame's pruning early. Kaldi creates tokens that it is certain to prune."""
    nodes = frame.lattice.nodes[frame.node_offset : frame.node_offset + progress["token_count"]]
    cutoff = get_cutoff(nodes, frame.options, frame.scratch.costs)[1]
    progress["cutoff"] = min(progress["cutoff"], cutoff + frame.options.beam_delta)
    progress["next_cutoff_update"] = len(nodes) + len(nodes) // 2


@jit_inline
def _process_emitting(frame: Frame, progress: Record, survivor_count: int) -> None:
    """Follows the emitting arcs of the survivors. The best one is a block of its own."""
    best_score = np.float32(find_maximum(frame.scores))
    start, end = 0, 1
    while start < survivor_count and progress["status"] == SUCCESS:
        if progress["token_count"] >= progress["next_cutoff_update"]:
            _tighten_cutoff(frame, progress)
        progress["candidate_count"] = 0
        next_end = min(end + min(end, _BLOCK_SIZE), survivor_count)
        prefetch_states(frame, end, next_end)
        if frame.is_composing:
            for source in frame.scratch.survivors[start:end]:
                _update_first_lm_arc(frame.grammar, frame.previous_tokens[to_index(source)])
            prefetch_arc_lists(frame, start, end)
        for position in range(start, end):
            add_candidates(
                frame, progress, to_int64(frame.scratch.survivors[to_index(position)]), best_score
            )
        _follow_candidates(frame, progress)
        start, end = end, next_end


@jit_inline
def _follow_candidates(frame: Frame, progress: Record) -> None:
    if progress["candidate_count"] >= len(frame.scratch.candidates):
        progress["status"] = SCRATCH_FULL
        return
    prefetch_targets(frame, progress["candidate_count"])
    for index in range(progress["candidate_count"]):
        candidate = frame.scratch.candidates[index]
        node = frame.previous_node_offset + candidate["source"]
        token = frame.previous_tokens[to_index(candidate["source"])]
        source = _Source(token, node, frame.lattice.nodes[to_index(node)]["cost"])
        arc = frame.graph.arcs[to_index(candidate["arc"])]
        _follow_arc(
            frame, progress, source, arc, -np.float64(candidate["score"]), candidate["lookahead"]
        )


@jit_inline
def _process_nonemitting(frame: Frame, progress: Record) -> None:
    """Follows the epsilon and back-off arcs of the tokens in the queue, which grows meanwhile."""
    if (
        progress["token_count"] > frame.options.max_active
        or progress["adaptive_beam"] > frame.options.beam
    ):
        progress["next_cutoff_update"] = frame.options.min_active + 1
    position = 0
    while position < progress["queue_end"] and progress["status"] == SUCCESS:
        if progress["token_count"] >= progress["next_cutoff_update"]:
            _tighten_cutoff(frame, progress)
        index = _dequeue_token(frame, progress, position)
        position += 1
        node, token = frame.node_offset + index, frame.scratch.tokens[to_index(index)]
        source = _Source(token, node, frame.lattice.nodes[to_index(node)]["cost"])
        if source.cost < progress["cutoff"]:
            if frame.is_composing:
                _update_first_lm_arc(frame.grammar, token)
            _follow_epsilon_arcs(frame, progress, source)
            if frame.is_composing and token["pending_label"] == AT_WORD_BOUNDARY:
                _follow_backoff_arcs(frame, progress, source)


@jit_inline
def _dequeue_token(frame: Frame, progress: Record, position: int) -> int:
    """Returns the token index at `position`. Prefetches for a later token to hide cache misses."""
    tokens, queue = frame.scratch.tokens, frame.scratch.queue
    later_position = min(position + _PREFETCH_DISTANCE, progress["queue_end"] - 1)
    later_token = tokens[to_index(queue[to_index(later_position)])]
    prefetch(frame.graph.arcs, later_token["state"])
    if frame.is_composing:
        prefetch(frame.grammar.states, later_token["lm_state"])
        prefetch(frame.grammar.labels, later_token["first_lm_arc"])
    index = to_int64(queue[to_index(position)])
    tokens[to_index(index)]["is_queued"] = False
    return index


@jit_inline
def _update_first_lm_arc(grammar: Grammar, token: Record) -> None:
    """Resets `first_lm_arc` at a word boundary, where every word arc of G can match."""
    if token["pending_label"] == AT_WORD_BOUNDARY:
        token["first_lm_arc"] = grammar.states[token["lm_state"]]["first_word_arc"]


@jit_inline
def _follow_epsilon_arcs(frame: Frame, progress: Record, source: _Source) -> None:
    arcs, index = frame.graph.arcs, to_index(source.token["state"])
    if not arcs[index]["input"] & IS_HEADER:
        return
    lookahead = copy_to_stack(_UNKNOWN_LOOKAHEAD[0])
    while not arcs[index]["input"] & IS_LAST_ARC:
        index = to_index(index + 1)
        if arcs[index]["input"] >> FLAG_BITS:  # The remaining arcs are emitting.
            break
        if source.cost + arcs[index]["cost"] < progress["cutoff"]:
            _follow_arc(frame, progress, source, arcs[index], np.float64(0), lookahead)


@jit_inline
def _follow_arc(
    frame: Frame,
    progress: Record,
    source: _Source,
    arc: Record,
    acoustic_cost: np.float64,
    lookahead: Record,
) -> None:
    """Takes the graph's `arc` together with each arc of G that matches it."""
    arc_input, output, graph_cost = (
        to_int64(arc["input"]),
        to_int64(arc["output"]),
        np.float64(arc["cost"]),
    )
    if not frame.is_composing:
        target = copy_to_stack(_STATIC_TOKEN[0])
        target["state"] = arc["target"]
        transition = Transition(source.node, arc_input, output, graph_cost, acoustic_cost)
        _pass_token(frame, progress, source.cost, target, transition)
        return
    target = copy_to_stack(source.token)
    target["state"] = arc["target"]
    sets, cache = frame.graph.label_sets, frame.scratch.lookahead_cache
    start, end = match_output(sets, frame.grammar, cache, target, output, lookahead)
    graph_cost = graph_cost + target["lookahead_cost"] - source.token["lookahead_cost"]
    transition = Transition(source.node, arc_input, to_int64(0), graph_cost, acoustic_cost)
    for lm_arc in range(start, end):
        _follow_lm_arc(frame, progress, source, target, transition, lm_arc)


@jit_inline
def _follow_backoff_arcs(frame: Frame, progress: Record, source: _Source) -> None:
    lm_state = frame.grammar.states[source.token["lm_state"]]
    target = copy_to_stack(source.token)
    transition = Transition(source.node, to_int64(0), to_int64(0), 0.0, 0.0)
    for lm_arc in range(to_int64(lm_state["first_arc"]), lm_state["first_word_arc"]):
        _follow_lm_arc(frame, progress, source, target, transition, lm_arc)


@jit_inline
def _follow_lm_arc(
    frame: Frame,
    progress: Record,
    source: _Source,
    target: Record,
    transition: Transition,
    lm_arc: int,
) -> None:
    """Takes `transition` together with `lm_arc` of G.

    `target` has the resulting graph state and filter state, and receives the state of G.
    """
    _, arc_input, word, graph_cost, acoustic_cost = transition
    if lm_arc >= 0:
        lm_state = source.token["lm_state"]
        graph_cost += get_arc_cost(frame.grammar, lm_state, lm_arc)
        target["lm_state"], word = get_target_and_word(frame.grammar, lm_state, lm_arc)
    composed = Transition(source.node, arc_input, word, graph_cost, acoustic_cost)
    _pass_token(frame, progress, source.cost, target, composed)


@jit_inline
def _pass_token(
    frame: Frame, progress: Record, source_cost: float, target: Record, transition: Transition
) -> None:
    """Creates or improves the token with the states of `target`, if it is within the cutoff."""
    cost = source_cost + transition.acoustic_cost + transition.graph_cost
    if not (cost < progress["cutoff"] and check_capacity(frame, progress)):
        return
    if transition.input >> FLAG_BITS:
        progress["cutoff"] = min(progress["cutoff"], cost + progress["adaptive_beam"])
    index = find_or_add_token(frame, progress, target)
    is_improved = add_link(frame, progress, transition, index, cost)
    can_back_off = frame.is_composing & (target["pending_label"] == AT_WORD_BOUNDARY)
    has_epsilons = (transition.input & TARGET_HAS_EPSILONS != 0) | can_back_off
    enqueue_token_if(frame, progress, index, is_improved & has_epsilons)
