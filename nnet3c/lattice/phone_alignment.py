"""The phones of a decoded word sequence, with word times that lie on phone boundaries.

MBR word times are averages over many paths, while phones exist only on a single path.
"""

import numpy as np

from nnet3c.arrays import Bools, Floats, Ints
from nnet3c.jit import Array, Record, jit_allocating, jit_internal, to_int64
from nnet3c.lattice.lattice import TIMED_LABEL
from nnet3c.lattice.phones import PhoneArrays


@jit_allocating
def align_phones(
    arcs: Array,
    transition_ids: Ints,
    arc_costs: Floats,
    best_path: Ints,
    words: Array,
    phone_arrays: PhoneArrays,
) -> Array:
    """Returns phones that cover every frame, and moves the times of `words` to their phones."""
    path = _find_path(arcs, arc_costs, words)
    has_path = len(path) > 0
    # MBR can combine words from several paths. Their arcs then overwrite the best path.
    path = path if has_path else best_path
    frame_ids = np.empty(arcs[-1]["end_frame"], np.int32)
    position = 0
    for index in range(len(path)):
        arc = arcs[path[index]]
        start = to_int64(arc["start_frame"])
        _write_ids(arc, start, transition_ids, phone_arrays.is_self_loop, frame_ids)
        if has_path and arc["word"]:
            word = words[position]
            word["start_frame"], word["end_frame"] = arc["start_frame"], arc["end_frame"]
            position += 1
    if not has_path:
        _splice_words(arcs, transition_ids, words, phone_arrays.is_self_loop, frame_ids)

    phones = _split_phones(frame_ids, phone_arrays)
    for index in range(len(words)):
        word = words[index]
        word["start_frame"] = _round_to_boundary(word["start_frame"], phones)
        word["end_frame"] = _round_to_boundary(word["end_frame"], phones)
    return phones


@jit_allocating
def _find_path(arcs: Array, arc_costs: Floats, words: Array) -> Ints:
    """Returns the arcs of the lowest-cost path whose words are `words`, if there is one."""
    # For each node and number of words matched: the best path's cost, and 1 + its last arc.
    final_node, width = arcs[-1]["target"], len(words) + 1
    costs = np.empty((final_node + 1) * width, np.float64)
    last_arcs = np.zeros(len(costs), np.int64)
    costs[0], last_arcs[0] = 0.0, -1
    for index in range(len(arcs)):
        arc = arcs[index]
        has_word = arc["word"] != 0
        for count in range(width - has_word):
            source, target = arc["source"] * width + count, arc["target"] * width + count + has_word
            if last_arcs[source] and (not has_word or arc["word"] == words[count]["label"]):
                cost = costs[source] + arc_costs[index]
                if not last_arcs[target] or cost < costs[target]:
                    costs[target], last_arcs[target] = cost, index + 1

    path = np.empty(final_node, np.int64)
    start, node, count = len(path), final_node, len(words)
    while last_arcs[node * width + count] > 0:
        index = last_arcs[node * width + count] - 1
        start -= 1
        path[start], node, count = index, arcs[index]["source"], count - (arcs[index]["word"] != 0)
    return path[start:]


@jit_internal
def _splice_words(
    arcs: Array, transition_ids: Ints, words: Array, is_self_loop: Bools, frame_ids: Ints
) -> None:
    """Writes the nearest arc of each of `words` to `frame_ids`, and gives the word its frames."""
    end = to_int64(0)
    for index in range(len(words)):
        word = words[index]
        arc = arcs[_find_nearest_arc(arcs, word)]
        start = max(arc["start_frame"], end)
        end = max(arc["end_frame"], start)
        _write_ids(arc, start, transition_ids, is_self_loop, frame_ids)
        word["start_frame"], word["end_frame"] = start, end


@jit_internal
def _find_nearest_arc(arcs: Array, word: Record) -> int:
    nearest, min_distance = 0, np.inf
    for index in range(len(arcs)):
        arc = arcs[index]
        distance = abs(arc["start_frame"] - word["start_frame"])
        distance += abs(arc["end_frame"] - word["end_frame"])
        if arc["word"] == word["label"] and distance < min_distance:
            nearest, min_distance = index, distance
    return nearest


@jit_internal
def _write_ids(
    arc: Record, frame: int, transition_ids: Ints, is_self_loop: Bools, frame_ids: Ints
) -> None:
    """Writes the ids of `arc` to `frame_ids`, from `frame` to the arc's end.

    If `frame` is after the arc's start, self-loops are dropped first, to keep its phones.
    """
    indexes = range(arc["id_offset"], arc["id_offset"] + arc["end_frame"] - arc["start_frame"])
    loop_count = arc["end_frame"] - frame
    for index in indexes:
        loop_count -= not is_self_loop[transition_ids[index]]
    for index in indexes:
        loop_count -= is_self_loop[transition_ids[index]]
        if frame < arc["end_frame"] and (
            loop_count >= 0 or not is_self_loop[transition_ids[index]]
        ):
            frame_ids[frame] = transition_ids[index]
            frame += 1


@jit_allocating
def _split_phones(frame_ids: Ints, phone_arrays: PhoneArrays) -> Array:
    phones = np.empty(len(frame_ids), TIMED_LABEL)
    last = -1
    for frame in range(len(frame_ids)):
        label = phone_arrays.phone_ids[frame_ids[frame]]
        if (
            not frame
            or phone_arrays.starts_phone[frame_ids[frame]]
            or label != phones[last]["label"]
        ):
            last += 1
            phone = phones[last]
            phone["label"], phone["start_frame"], phone["confidence"] = label, frame, 1.0
        phones[last]["end_frame"] = frame + 1
    return phones[: last + 1]


@jit_internal
def _round_to_boundary(frame: float, phones: Array) -> float:
    """Returns the nearest phone boundary. Without word_boundary.int, arcs can split phones."""
    for index in range(len(phones)):
        start, end = phones[index]["start_frame"], phones[index]["end_frame"]
        if frame <= end:
            return float(start if frame - start <= end - frame else end)
    return frame
