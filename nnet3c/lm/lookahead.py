"""Language model look-ahead: the cost, from a state of G, of all words in a label set."""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.jit import (
    Array,
    Record,
    jit_inline,
    jit_internal,
    jit_no_allocation,
    make_read_only,
    to_int64,
)
from nnet3c.lm.binary_search import find_lower_bound, find_lower_bound_exponential
from nnet3c.lm.grammar_fst import LOOKAHEAD, Grammar, sum_probabilities


class LabelSets(NamedTuple):
    """The sets of a graph's `LabelReachability`, as a tuple that kernels accept."""

    offsets: Ints
    bounds: Ints
    final_label: int


@jit_internal
def contains_label(sets: LabelSets, set_index: int, label: int) -> bool:
    start, end = to_int64(sets.offsets[set_index]), to_int64(sets.offsets[set_index + 1])
    return find_lower_bound(sets.bounds, start, end, label + 1) & 1 == 1


@jit_internal
def compute_lookahead(
    sets: LabelSets, grammar: Grammar, set_index: int, state: int, arc: int, result: Record
) -> None:
    """Writes to `result` the LOOKAHEAD of `state` for the label set `set_index`.

    As in OpenFst, the cost is the log-sum over the matching arcs, and infinite if there is none.
    No arc before `arc` may match.
    """
    labels, bounds = grammar.labels, sets.bounds
    arc_end = to_int64(grammar.states[state + 1]["first_arc"])
    bound, bound_end = to_int64(sets.offsets[set_index]), to_int64(sets.offsets[set_index + 1])
    probability = 0.0
    match_count = 0
    first_match = arc_end
    while bound < bound_end:  # Intersects the sorted labels with the sorted intervals.
        arc = find_lower_bound_exponential(labels, arc, arc_end, bounds[bound])
        if arc == arc_end:
            break
        if labels[arc] < bounds[bound + 1]:
            end = find_lower_bound_exponential(labels, arc, arc_end, bounds[bound + 1])
            probability += sum_probabilities(grammar.costs, grammar.probability_tree, arc, end)
            match_count += end - arc
            first_match = min(first_match, arc)
            arc = end
            bound += 2
        else:
            bound = find_lower_bound_exponential(bounds, bound, bound_end, labels[arc] + 1) & ~1
    final_cost = grammar.states[state]["final_cost"]
    can_end = final_cost < np.inf and contains_label(sets, set_index, sets.final_label)
    set_lookahead(result, probability, first_match, match_count, final_cost if can_end else np.inf)


@jit_inline
def set_lookahead(
    result: Record, probability: float, first_arc: int, arc_count: int, final_cost: float
) -> None:
    """Describes matching arcs of G. `final_cost` is infinite unless the label set can end."""
    result["cost"] = min(-np.log(probability), final_cost)
    result["arc"] = ~first_arc if (arc_count == 1) & (final_cost == np.inf) else first_arc


def add_unigram_lookahead(grammar: Grammar, sets: LabelSets) -> Grammar:
    """Returns `grammar` with `unigram_lookahead` computed for all of `sets`."""
    table = np.zeros(len(sets.offsets), LOOKAHEAD)
    _fill_unigram_lookahead(sets, grammar, table)
    return grammar._replace(unigram_lookahead=make_read_only(table))


@jit_no_allocation
def _fill_unigram_lookahead(sets: LabelSets, grammar: Grammar, table: Array) -> None:
    state = grammar.unigram_state[0]
    first_arc = to_int64(grammar.states[state]["first_word_arc"])
    for set_index in range(1, len(table) - 1):
        compute_lookahead(sets, grammar, set_index, state, first_arc, table[set_index])
