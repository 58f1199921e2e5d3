"""The tokens and links of the frame that is being decoded."""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.decoder.graph import FLAG_BITS, Graph
from nnet3c.decoder.lookahead import HASH_MULTIPLIER
from nnet3c.decoder.raw_lattice import FRAME_COUNT, LINK_COUNT, NODE_COUNT, TOKEN_COUNT, RawLattice
from nnet3c.decoder.search_state import (
    LATTICE_FULL,
    SCRATCH_FULL,
    PruningOptions,
    Scratch,
    SearchState,
)
from nnet3c.jit import Array, Record, jit_inline, select_branchless, to_index, to_int64
from nnet3c.lm.grammar_fst import Grammar

INITIAL_PROGRESS = np.zeros(
    1,
    [
        ("status", "<i8"),
        ("token_count", "<i8"),
        ("link_count", "<i8"),
        ("candidate_count", "<i8"),
        ("queue_end", "<i8"),
        ("next_cutoff_update", "<i8"),  # The `token_count` at which the cutoff is tightened again.
        ("cutoff", "<f8"),  # New tokens must cost less.
        ("adaptive_beam", "<f8"),
    ],
)
"""The variables that change while one frame is decoded."""
_MAX_SERIAL_OFFSET = 1 << 30


class Frame(NamedTuple):
    """The values that are constant while one frame is decoded. New tokens go in `scratch`."""

    graph: Graph
    grammar: Grammar
    pdf_ids: Ints
    options: PruningOptions
    scratch: Scratch
    lattice: RawLattice
    scores: Floats
    is_composing: bool
    previous_tokens: Array
    previous_node_offset: int
    node_offset: int
    """Token i has the lattice node `node_offset + i`."""
    serial_offset: int
    """Token i has the serial number `serial_offset + i`. Lower numbers mark empty hash slots."""


class Transition(NamedTuple):
    """One step in the graph: an arc, or a self-loop without labels while G backs off."""

    source_node: int
    input: int
    """The transition id and flags, as in `Graph.arcs`."""
    word: int
    graph_cost: float
    acoustic_cost: float


@jit_inline
def begin_frame(
    graph: Graph,
    grammar: Grammar,
    pdf_ids: Ints,
    options: PruningOptions,
    scratch: Scratch,
    state: SearchState,
    scores: Floats,
) -> Frame:
    counts, hash_table = state.lattice.counts, scratch.hash_table
    if hash_table[-1] > _MAX_SERIAL_OFFSET:
        for slot in range(len(hash_table)):
            hash_table[slot] = 0
    hash_table[-1] += len(scratch.tokens)  # Empties the hash table in constant time.
    return Frame(
        graph,
        grammar,
        pdf_ids,
        options,
        scratch,
        state.lattice,
        scores,
        is_composing=len(grammar.states) > 1,
        previous_tokens=state.tokens[: counts[TOKEN_COUNT]],
        previous_node_offset=counts[NODE_COUNT] - counts[TOKEN_COUNT],
        node_offset=counts[NODE_COUNT],
        serial_offset=to_int64(hash_table[-1]),
    )


@jit_inline
def check_capacity(frame: Frame, progress: Record) -> bool:
    """Returns whether one more token and link fit. Sets the status if they do not."""
    tokens, queue = frame.scratch.tokens, frame.scratch.queue
    token_count = progress["token_count"]
    if token_count == len(tokens) or progress["queue_end"] == len(queue):
        progress["status"] = SCRATCH_FULL
        return False
    nodes, links, _ = frame.lattice
    if frame.node_offset + token_count == len(nodes) or progress["link_count"] == len(links):
        progress["status"] = LATTICE_FULL
        return False
    return True


@jit_inline
def get_hash_slot(frame: Frame, state: int, lm_state: int) -> int:
    key = (to_int64(lm_state) << 32) + state
    return key * HASH_MULTIPLIER >> 36 & len(frame.scratch.hash_table) - 2


@jit_inline
def find_or_add_token(frame: Frame, progress: Record, key: Record) -> int:
    """Returns the index of the token with the states of `key`. A new token has infinite cost."""
    tokens, hash_table = frame.scratch.tokens, frame.scratch.hash_table
    mask = len(hash_table) - 2
    slot = get_hash_slot(frame, key["state"], key["lm_state"])
    # Only a collision takes a branch, because whether the token exists is unpredictable.
    new_index = to_int64(progress["token_count"])
    tokens[to_index(new_index)]["is_queued"] = False
    frame.lattice.nodes[to_index(frame.node_offset + new_index)]["cost"] = np.inf
    while True:
        index = to_int64(hash_table[to_index(slot)] - frame.serial_offset)
        token = tokens[to_index(max(index, 0))]
        difference = (
            token["state"] ^ key["state"]
            | token["lm_state"] ^ key["lm_state"]
            | token["pending_label"] ^ key["pending_label"]
        )
        if select_branchless(index < 0, 0, difference) == 0:
            break
        slot = slot + 1 & mask
    progress["token_count"] += index < 0
    index = select_branchless(index < 0, new_index, index)
    hash_table[to_index(slot)] = frame.serial_offset + index
    token = tokens[to_index(index)]
    token["state"] = key["state"]
    token["lm_state"] = key["lm_state"]
    token["pending_label"] = key["pending_label"]
    token["label_set"] = key["label_set"]
    token["lookahead_cost"] = key["lookahead_cost"]
    token["first_lm_arc"] = key["first_lm_arc"]
    return index


@jit_inline
def add_link(
    frame: Frame, progress: Record, transition: Transition, index: int, cost: float
) -> bool:
    """Links to token `index` if `cost` is within the lattice beam. Returns whether it improved."""
    target_node = frame.node_offset + index
    node = frame.lattice.nodes[to_index(target_node)]
    link_index = progress["link_count"]
    progress["link_count"] += cost <= node["cost"] + frame.options.lattice_beam
    link = frame.lattice.links[to_index(link_index)]
    link["source"], link["target"] = transition.source_node, target_node
    link["transition_id"] = transition.input >> FLAG_BITS
    link["word"] = transition.word
    link["graph_cost"], link["acoustic_cost"] = transition.graph_cost, transition.acoustic_cost
    is_improved: bool = cost < node["cost"]
    node["cost"] = min(node["cost"], cost)
    node["best_link"] = select_branchless(is_improved, link_index, node["best_link"])
    return is_improved


@jit_inline
def enqueue_token_if(frame: Frame, progress: Record, index: int, condition: bool) -> None:
    """Queues token `index` for its epsilon arcs. `condition` is too random for a branch."""
    token = frame.scratch.tokens[to_index(index)]
    frame.scratch.queue[to_index(progress["queue_end"])] = index
    progress["queue_end"] += condition & (token["is_queued"] == 0)
    token["is_queued"] |= condition


@jit_inline
def commit_frame(frame: Frame, progress: Record, tokens: Array) -> None:
    """Replaces the stream's `tokens` by the new ones, and updates the lattice's counts."""
    for index in range(progress["token_count"]):
        tokens[to_index(index)] = frame.scratch.tokens[to_index(index)]
    counts = frame.lattice.counts
    counts[TOKEN_COUNT] = progress["token_count"]
    counts[NODE_COUNT] += progress["token_count"]
    counts[LINK_COUNT] = progress["link_count"]
    counts[FRAME_COUNT] += len(frame.previous_tokens) > 0
