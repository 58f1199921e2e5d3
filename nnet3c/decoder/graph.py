"""HCLG or HCLr, in a layout where the search reads one contiguous memory range per token.

There is no state table. A state is the index of its first arc, and its last arc has a flag.
Its emitting arcs come last, sorted by cost. Any epsilon arcs precede them.

A state starts with a header pseudo-arc if it is final, has epsilon arcs, has no emitting arc, or
has a fan-out class (see `fan_out`). The header's `cost` is the final cost, its `output` is the
class or 0, and its `target` is the index of the first emitting arc, or -1.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.decoder.fan_out import MAX_CLASS_DEGREE, MIN_CLASS_DEGREE, FanOutIndex
from nnet3c.formats.openfst import ARC, Fst, LabelReachability
from nnet3c.jit import Array, copy_to_stack, jit_internal, jit_kernel, make_read_only
from nnet3c.limits import Limit
from nnet3c.lm.lookahead import LabelSets

IS_LAST_ARC, IS_HEADER, TARGET_HAS_EPSILONS = 1, 2, 4
"""Flags in the low `FLAG_BITS` bits of an arc's `input`. The high bits are the transition id."""
FLAG_BITS = 3
MAX_INPUT_LABEL = Limit("An input label", 2**28 - 1)


class Graph(NamedTuple):
    arcs: Array
    """A negative `output` is the negated index of the label set that the arc's target reaches."""
    label_sets: LabelSets
    fan_out: FanOutIndex
    start_state: int
    max_transition_id: int

    @staticmethod
    def from_fst(fst: Fst, epsilon_labels: Sequence[int], use_lookahead: bool) -> Graph:
        """Converts `fst`, and replaces the input labels in `epsilon_labels` by 0."""
        reachability = fst.reachability if use_lookahead else None
        if reachability is None:
            empty = np.zeros(0, np.int32)
            state_to_set = np.zeros(len(fst.final_costs), np.int32)
            reachability = LabelReachability(state_to_set, empty, empty, 0)
        max_label = MAX_INPUT_LABEL.check(int(fst.arcs["input"].max()))
        label_map = np.arange(max_label + 1, dtype=np.int32)
        label_map[[label for label in epsilon_labels if label <= max_label]] = 0
        arcs, offsets, max_transition_id = _pack_arcs(
            fst.final_costs, fst.arc_offsets, fst.arcs, label_map, reachability.state_to_set
        )
        label_sets = LabelSets(
            make_read_only(reachability.set_offsets),
            make_read_only(reachability.bounds),
            reachability.final_label,
        )
        class_states = offsets if len(label_sets.offsets) else offsets[:1]
        fan_out = FanOutIndex.from_outputs(*_assign_fan_out_classes(arcs, class_states), label_sets)
        start_state = int(offsets[fst.start_state])
        return Graph(make_read_only(arcs), label_sets, fan_out, start_state, max_transition_id)

    def to_arrays(self) -> list[Array]:
        header = np.array([self.start_state, self.max_transition_id, self.label_sets.final_label])
        return [header, self.arcs, self.label_sets.offsets, self.label_sets.bounds, *self.fan_out]

    @staticmethod
    def from_arrays(arrays: Iterator[Array]) -> Graph:
        """Inverts `to_arrays`, and consumes only those elements of `arrays`."""
        start_state, max_transition_id, final_label = next(arrays).tolist()
        arcs, offsets, bounds = next(arrays), next(arrays), next(arrays)
        fan_out = FanOutIndex._make(next(arrays) for _ in FanOutIndex._fields)
        return Graph(
            arcs, LabelSets(offsets, bounds, final_label), fan_out, start_state, max_transition_id
        )


_NO_LABELS = make_read_only(np.zeros(0, np.int32))
GRAPH_PROTOTYPE = Graph(
    make_read_only(np.zeros(0, ARC)),
    LabelSets(_NO_LABELS, _NO_LABELS, 0),
    FanOutIndex(_NO_LABELS, _NO_LABELS, _NO_LABELS, make_read_only(np.zeros(0, np.uint8))),
    0,
    0,
)


@jit_kernel
def _pack_arcs(
    final_costs: Floats, arc_offsets: Ints, arcs: Array, label_map: Ints, state_to_set: Ints
) -> tuple[Array, Ints, int]:
    """Returns `Graph.arcs`, the offset of each state in it, and the largest transition id."""
    state_count = len(final_costs)
    offsets = np.zeros(state_count + 1, np.int32)
    flags = np.zeros(state_count, np.uint8)
    max_transition_id = 0
    for state in range(state_count):
        arc_count = arc_offsets[state + 1] - arc_offsets[state]
        for index in range(arc_offsets[state], arc_offsets[state + 1]):
            transition_id = label_map[arcs[index]["input"]]
            flags[state] |= 0 if transition_id else TARGET_HAS_EPSILONS
            max_transition_id = max(max_transition_id, transition_id)
        has_class = state_to_set[state] > 0 and arc_count >= MIN_CLASS_DEGREE
        has_header = final_costs[state] < np.inf or flags[state] > 0 or arc_count == 0 or has_class
        offsets[state + 1] = offsets[state] + arc_count + has_header
    packed_arcs = np.zeros(offsets[state_count], ARC)
    for state in range(state_count):
        state_arcs = arcs[arc_offsets[state] : arc_offsets[state + 1]]
        end = offsets[state + 1]
        start = offset = first_emitting = end - len(state_arcs)
        for is_emitting in (False, True):
            first_emitting = offset
            for arc in state_arcs:
                transition_id = label_map[arc["input"]]
                if (transition_id > 0) == is_emitting:
                    packed = packed_arcs[offset]
                    packed["input"] = transition_id << FLAG_BITS | flags[arc["target"]]
                    packed["output"] = arc["output"] or -state_to_set[arc["target"]]
                    packed["cost"] = arc["cost"]
                    packed["target"] = offsets[arc["target"]]
                    offset += 1
        _sort_by_cost(packed_arcs[first_emitting:end])
        if start > offsets[state]:
            header = packed_arcs[offsets[state]]
            header["input"], header["cost"] = IS_HEADER, final_costs[state]
            header["target"] = first_emitting if first_emitting < end else -1
        packed_arcs[end - 1]["input"] |= IS_LAST_ARC
    return packed_arcs, offsets, max_transition_id


@jit_internal
def _sort_by_cost(arcs: Array) -> None:
    """Shell sort, which is an insertion sort for the few arcs that most states have."""
    gap = len(arcs)
    while gap > 1:
        gap = gap // 3 + 1
        for start in range(gap, len(arcs)):
            arc, index = copy_to_stack(arcs[start]), start
            while index >= gap and arcs[index - gap]["cost"] > arc["cost"]:
                arcs[index] = arcs[index - gap]
                index -= gap
            arcs[index] = arc


@jit_kernel
def _assign_fan_out_classes(arcs: Array, offsets: Ints) -> tuple[Ints, Ints]:
    """Writes each state's class to its header. Returns the outputs and degrees of the classes."""
    hash_table = np.zeros(2 * len(offsets), np.int32)
    first_arcs, degrees = np.zeros(len(offsets), np.int32), np.zeros(len(offsets), np.int32)
    outputs = np.empty(len(arcs), np.int32)
    class_count, output_count = 1, 0
    for state in range(len(offsets) - 1):
        header = arcs[offsets[state]]
        start, end = header["target"], offsets[state + 1]
        if not (
            header["input"] & IS_HEADER
            and start > 0
            and MIN_CLASS_DEGREE <= end - start <= MAX_CLASS_DEGREE
        ):
            continue
        hash_code = 0
        for index in range(start, end):
            hash_code = (hash_code + arcs[index]["output"]) * 0x2545F491 & 0xFFFFFFFF
        slot = hash_code % len(hash_table)
        while hash_table[slot] and not _have_same_outputs(
            arcs, first_arcs[hash_table[slot]], start
        ):
            slot = (slot + 1) % len(hash_table)
        if not hash_table[slot]:
            hash_table[slot] = class_count
            first_arcs[class_count], degrees[class_count] = start, end - start
            class_count += 1
            for index in range(start, end):
                outputs[output_count] = arcs[index]["output"]
                output_count += 1
        header["output"] = hash_table[slot]
    return outputs[:output_count], degrees[:class_count]


@jit_internal
def _have_same_outputs(arcs: Array, first: int, second: int) -> bool:
    """Compares the arcs from the indexes `first` and `second` to the ends of their states."""
    while arcs[first]["output"] == arcs[second]["output"]:
        if (arcs[first]["input"] | arcs[second]["input"]) & IS_LAST_ARC:
            return bool(arcs[first]["input"] & arcs[second]["input"] & IS_LAST_ARC)
        first, second = first + 1, second + 1
    return False
