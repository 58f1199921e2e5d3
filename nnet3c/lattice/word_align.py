"""Aligns the arcs of a lattice with word boundaries, like Kaldi's lattice-align-words.

A graph can output a word long before or after its phones. A state of the alignment is therefore a
node of the input, together with the pending transition ids and words that are not yet matched.
"""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.jit import Array, Record, jit_allocating, jit_inline, jit_internal, jit_kernel, to_int64
from nnet3c.lattice.counting_sort import sort_by_key
from nnet3c.lattice.lattice import ARC
from nnet3c.lattice.phones import NONWORD_START

_STATE = np.dtype(
    [(field, "<i8") for field in ("first_id", "end_id", "first_word", "end_word", "frame")]
    + [(field, "<i8") for field in ("input_node", "node", "next_at_node", "next_in_bucket")]
)
"""The pending labels are ranges of `_Workspace.labels`, and the first id is that of `frame`."""
_STATE_COUNT, _NODE_COUNT, _ARC_COUNT, _LABEL_COUNT = range(4)
_LABELS_PER_ARC = 32
_HASH_MULTIPLIER = 1_000_003


class _Workspace(NamedTuple):
    states: Array
    """States 0 to n - 1 only head the `next_at_node` chains of the n input nodes."""
    buckets: Ints
    """The first state of each hash bucket, or 0."""
    last_states: Ints
    """The end of each input node's chain."""
    arcs: Array
    """The aligned arcs. A negative target is minus the index of a state."""
    labels: Ints
    counts: Ints


@jit_kernel
def align_path(arcs: Array, transition_ids: Ints, boundary_types: Ints) -> Array:
    """The Python entry point of `align_words`, for a best path. Returns only the arcs."""
    return align_words(arcs, transition_ids, boundary_types)[0]


@jit_allocating
def align_words(arcs: Array, transition_ids: Ints, boundary_types: Ints) -> tuple[Array, Ints]:
    """Returns an equivalent lattice, with each word on the arc that has its phones.

    If `boundary_types` is empty, a word extends to the next word label, as in the input.
    """
    node_count = arcs[-1]["target"] + 1
    sources = np.empty(len(arcs), np.int64)
    for index in range(len(arcs)):
        sources[index] = arcs[index]["source"]
    order, offsets = sort_by_key(sources, node_count)
    capacity = 8 * len(arcs) + len(transition_ids) // 8
    while True:
        workspace = _Workspace(
            np.empty(capacity, _STATE),
            np.zeros(capacity, np.int64),
            np.empty(node_count, np.int64),
            np.empty(capacity, ARC),
            np.empty(_LABELS_PER_ARC * capacity, np.int32),
            np.zeros(4, np.int64),
        )
        if _expand_states(arcs, transition_ids, order, offsets, boundary_types, workspace):
            return _sort_arcs(workspace)
        capacity *= 4


@jit_internal
def _expand_states(
    arcs: Array,
    transition_ids: Ints,
    order: Ints,
    offsets: Ints,
    boundary_types: Ints,
    workspace: _Workspace,
) -> bool:
    """Follows each arc from each state of its source. Returns false if `workspace` is too small."""
    states, _, last_states, _, _, counts = workspace
    _add_start_state(workspace)
    for input_node in range(len(last_states)):
        state = states[input_node]
        while state["next_at_node"]:
            state = states[state["next_at_node"]]
            state["node"] = counts[_NODE_COUNT]
            counts[_NODE_COUNT] += 1
            for index in range(offsets[input_node], offsets[input_node + 1]):
                arc = arcs[order[index]]
                if not _has_capacity(state, arc, workspace):
                    return False
                candidate = states[counts[_STATE_COUNT]]
                _append_labels(state, arc, transition_ids, candidate, workspace)
                last_arc = _add_segments(candidate, arc, boundary_types, workspace)
                last_arc["target"] = -_intern_state(workspace)
    return True


@jit_inline
def _add_start_state(workspace: _Workspace) -> None:
    states, _, last_states, _, _, counts = workspace
    for node in range(len(last_states)):
        states[node]["next_at_node"], last_states[node] = 0, node
    counts[_STATE_COUNT] = len(last_states)
    state = states[counts[_STATE_COUNT]]
    state["first_id"] = state["end_id"] = state["first_word"] = state["end_word"] = 0
    state["frame"] = state["input_node"] = 0
    _intern_state(workspace)


@jit_inline
def _has_capacity(state: Record, arc: Record, workspace: _Workspace) -> bool:
    """Following `arc` adds one state, and at most one arc for each pending label."""
    label_count = arc["end_frame"] - state["frame"] + state["end_word"] - state["first_word"] + 1
    return bool(
        workspace.counts[_STATE_COUNT] < len(workspace.states)
        and workspace.counts[_ARC_COUNT] + label_count <= len(workspace.arcs)
        and workspace.counts[_LABEL_COUNT] + label_count <= len(workspace.labels)
    )


@jit_inline
def _append_labels(
    state: Record, arc: Record, transition_ids: Ints, candidate: Record, workspace: _Workspace
) -> None:
    """Makes `candidate` the state that has the labels of `state`, and then those of `arc`."""
    labels = workspace.labels
    candidate["node"], candidate["frame"] = state["node"], state["frame"]
    candidate["input_node"] = arc["target"]
    end = candidate["first_id"] = workspace.counts[_LABEL_COUNT]
    end = _copy_labels(labels, state["first_id"], state["end_id"], labels, end)
    end_id = arc["id_offset"] + arc["end_frame"] - arc["start_frame"]
    end = _copy_labels(transition_ids, arc["id_offset"], end_id, labels, end)
    candidate["end_id"] = candidate["first_word"] = end
    end = _copy_labels(labels, state["first_word"], state["end_word"], labels, end)
    labels[end] = arc["word"]
    candidate["end_word"] = workspace.counts[_LABEL_COUNT] = end + (arc["word"] != 0)


@jit_internal
def _copy_labels(source: Ints, start: int, end: int, destination: Ints, offset: int) -> int:
    """Copies `source[start:end]` to `destination` at `offset`, and returns the offset after it."""
    for index in range(end - start):
        destination[offset + index] = source[start + index]
    return offset + end - start


@jit_inline
def _add_segments(
    candidate: Record, input_arc: Record, boundary_types: Ints, workspace: _Workspace
) -> Record:
    """Moves each complete word or non-word phone of `candidate` to a new arc.

    Adds at least one arc, the first with the costs of `input_arc`. Returns the last one.
    """
    _, _, last_states, arcs, labels, counts = workspace
    is_final = input_arc["target"] == len(last_states) - 1
    first_arc = counts[_ARC_COUNT]
    if not len(boundary_types):
        _add_arc(candidate, candidate["end_id"], input_arc["word"] != 0, first_arc, workspace)
    for end in range(candidate["first_id"] + 1, candidate["end_id"] + is_final):
        if end == candidate["end_id"] or boundary_types[labels[end]]:
            is_nonword = boundary_types[labels[candidate["first_id"]]] == NONWORD_START
            has_word = not is_nonword and candidate["first_word"] < candidate["end_word"]
            if not (is_nonword or has_word or is_final):
                break
            _add_arc(candidate, end, has_word, first_arc, workspace)
    leftover_count = candidate["end_word"] - candidate["first_word"] if is_final else 0
    for _ in range(max(leftover_count, counts[_ARC_COUNT] == first_arc)):
        _add_arc(candidate, candidate["first_id"], leftover_count > 0, first_arc, workspace)
    arcs[first_arc]["graph_cost"] = input_arc["graph_cost"]
    arcs[first_arc]["acoustic_cost"] = input_arc["acoustic_cost"]
    return arcs[counts[_ARC_COUNT] - 1]


@jit_inline
def _add_arc(
    candidate: Record, end_id: int, has_word: bool, first_arc: int, workspace: _Workspace
) -> None:
    """Moves the ids of `candidate` before `end_id`, and its first word if `has_word`, to an arc."""
    _, _, _, arcs, labels, counts = workspace
    if counts[_ARC_COUNT] > first_arc:
        candidate["node"] = arcs[counts[_ARC_COUNT] - 1]["target"] = counts[_NODE_COUNT]
        counts[_NODE_COUNT] += 1
    arc = arcs[counts[_ARC_COUNT]]
    counts[_ARC_COUNT] += 1
    arc["source"], arc["graph_cost"], arc["acoustic_cost"] = candidate["node"], 0.0, 0.0
    arc["word"] = labels[candidate["first_word"]] if has_word else 0
    arc["id_offset"], arc["start_frame"] = candidate["first_id"], candidate["frame"]
    arc["end_frame"] = candidate["frame"] = candidate["frame"] + end_id - candidate["first_id"]
    candidate["first_id"] = end_id
    candidate["first_word"] += has_word


@jit_internal
def _intern_state(workspace: _Workspace) -> int:
    """Returns the state that equals the candidate after the last state, adding it if it is new."""
    states, buckets, last_states, _, labels, counts = workspace
    candidate = states[counts[_STATE_COUNT]]
    key = candidate["input_node"]
    for index in range(candidate["first_id"], candidate["end_id"]):
        key = key * _HASH_MULTIPLIER + labels[index]
    for index in range(candidate["first_word"], candidate["end_word"]):
        key = key * _HASH_MULTIPLIER + labels[index]
    bucket = key % len(buckets)
    state = buckets[bucket]
    while state and not _are_states_equal(states[state], candidate, labels):
        state = states[state]["next_in_bucket"]
    if not state:
        state, node = counts[_STATE_COUNT], candidate["input_node"]
        counts[_STATE_COUNT] += 1
        candidate["next_in_bucket"], candidate["next_at_node"] = buckets[bucket], 0
        states[last_states[node]]["next_at_node"] = state
        buckets[bucket] = last_states[node] = state
    return int(state)


@jit_inline
def _are_states_equal(state: Record, other: Record, labels: Ints) -> bool:
    word_count = state["end_word"] - state["first_word"]
    if (state["input_node"], state["frame"]) != (other["input_node"], other["frame"]):
        return False
    is_equal = word_count == other["end_word"] - other["first_word"]
    for index in range(word_count if is_equal else 0):
        is_equal &= labels[state["first_word"] + index] == labels[other["first_word"] + index]
    for index in range(state["end_id"] - state["first_id"]):
        is_equal &= labels[state["first_id"] + index] == labels[other["first_id"] + index]
    return bool(is_equal)


@jit_allocating
def _sort_arcs(workspace: _Workspace) -> tuple[Array, Ints]:
    """Returns the aligned arcs sorted by target, and a compact copy of their transition ids."""
    states, _, _, unsorted_arcs, labels, counts = workspace
    targets = np.empty(counts[_ARC_COUNT], np.int64)
    id_count = 0
    for index in range(len(targets)):
        arc = unsorted_arcs[index]
        if arc["target"] < 0:
            arc["target"] = states[-arc["target"]]["node"]
        targets[index] = arc["target"]
        id_count += arc["end_frame"] - arc["start_frame"]
    order, _ = sort_by_key(targets, counts[_NODE_COUNT])
    arcs, transition_ids = np.empty(len(order), ARC), np.empty(id_count, np.int32)
    offset = to_int64(0)
    for index in range(len(order)):
        arcs[index] = unsorted_arcs[order[index]]
        arc = arcs[index]
        first_id, arc["id_offset"] = arc["id_offset"], offset
        end_id = first_id + arc["end_frame"] - arc["start_frame"]
        offset = _copy_labels(labels, first_id, end_id, transition_ids, offset)
    return arcs, transition_ids
