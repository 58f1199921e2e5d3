"""Checks that a graph's transition ids follow each other as the acoustic model allows.

A graph does not record the model that it was built for. With another model its ids denote other
phones, so consecutive ids break the HMM topology or the order of phones in a word. A sample of
consecutive pairs is cached with the graph, so the check never reads the graph's arcs.
"""

import numpy as np

from nnet3c.arrays import Bools, Ints
from nnet3c.decoder.graph import FLAG_BITS, IS_HEADER, IS_LAST_ARC, Graph
from nnet3c.jit import Array, jit_no_allocation
from nnet3c.lattice.phones import PhoneTable

MAX_BOUNDARY_VIOLATION_RATE = 0.05
"""Allows for a few lexicon entries with wrong position markers, which Kaldi also decodes."""


def sample_transition_pairs(graph: Graph) -> Ints:
    """Returns rows of two consecutive transition ids: a predecessor and a successor of each id."""
    ids = np.arange(graph.max_transition_id + 1, dtype=np.int32)
    predecessors, successors = np.zeros_like(ids), np.zeros_like(ids)
    _find_neighbours(graph.arcs, np.zeros(len(graph.arcs), np.int32), predecessors, successors)
    pairs = np.concatenate([np.c_[predecessors, ids], np.c_[ids, successors]])
    return np.unique(pairs[pairs.all(axis=1)], axis=0)


@jit_no_allocation
def _find_neighbours(arcs: Array, incoming: Ints, predecessors: Ints, successors: Ints) -> None:
    """Fills `predecessors` and `successors`. `incoming[state]` is the last id on a path to it."""
    for _ in range(3):  # Each pass carries `incoming` over at least one more epsilon arc.
        state = 0
        for index in range(len(arcs)):
            arc, previous = arcs[index], incoming[state]
            transition_id, is_header = arc["input"] >> FLAG_BITS, arc["input"] & IS_HEADER
            if transition_id and previous:
                predecessors[transition_id] = previous
            if not is_header and arc["target"] != state:
                if transition_id and previous:
                    successors[previous] = transition_id
                if not incoming[arc["target"]]:
                    incoming[arc["target"]] = transition_id or previous
            if arc["input"] & IS_LAST_ARC:
                state = index + 1


def find_contradiction(pairs: Ints, phones: PhoneTable) -> tuple[str, str] | None:
    """Returns the graph and model clauses of an error message, or None if `pairs` are valid."""
    first, second = (phones.transitions[ids] for ids in pairs.T)
    is_same_state = first["transition_state"] == second["transition_state"]
    is_next_state = np.isin(first["hmm_arc"] << 32 | second["state"], phones.next_states)
    is_within_phone = is_next_state & (first["phone"] == second["phone"])
    is_between_phones = first["can_end_phone"] & second["can_start_phone"]

    # Self-loops follow their state's forward transition, or precede it with --reorder=false.
    is_loop: Bools = min(
        (second["is_self_loop"], first["is_self_loop"]),
        key=lambda loops: np.count_nonzero(loops & ~is_same_state),
    )
    is_valid = np.where(is_loop, is_same_state, is_within_phone | is_between_phones)
    if not is_valid.all():
        index = int(is_valid.argmin())
        states = (
            f"state {row['state']} of phone {row['phone']}" for row in (first[index], second[index])
        )
        return _describe_pair(
            pairs[index]
        ), f"maps them to {' and '.join(states)}, which its topology does not connect"

    if not phones.positions:
        return None
    is_boundary = ~is_loop & ~is_within_phone
    first_is_inside_word = phones.create_transition_mask(
        _select_phones(phones, "begin", "internal")
    )[pairs[:, 0]]
    second_is_inside_word = phones.create_transition_mask(
        _select_phones(phones, "internal", "end")
    )[pairs[:, 1]]
    violations = np.flatnonzero(is_boundary & (first_is_inside_word != second_is_inside_word))
    if len(violations) <= MAX_BOUNDARY_VIOLATION_RATE * np.count_nonzero(is_boundary):
        return None
    pair = pairs[violations[0]]
    positions = (
        f"{phone} ({phones.positions[phone]})" for phone in phones.phone_ids[pair].tolist()
    )
    return _describe_pair(pair), (
        f"maps them to the phones {' and '.join(positions)}, which cannot be consecutive with "
        f"the word positions in {phones.positions_path}"
    )


def _select_phones(phones: PhoneTable, *positions: str) -> list[int]:
    return [phone for phone, position in phones.positions.items() if position in positions]


def _describe_pair(pair: Ints) -> str:
    return f"has the transition id {pair[1]} after {pair[0]}"
