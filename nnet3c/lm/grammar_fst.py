"""G, the language model FST that the search composes with the graph on the fly."""

from __future__ import annotations

import secrets
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.formats.openfst import ARC, Fst
from nnet3c.jit import Array, jit_inline, jit_internal, make_read_only, to_int64

STATE = np.dtype([("first_arc", "<i4"), ("first_word_arc", "<i4"), ("final_cost", "<f4")])
LOOKAHEAD = np.dtype([("cost", "<f4"), ("arc", "<i4")])
"""`arc` is the first arc whose label is in a label set, or `~arc` if there is no other."""
ARCS_PER_LEAF = 8


class WildcardArcs(NamedTuple):
    """The arcs from `start` to `end` in read-only arrays that many grammars share."""

    labels: Ints
    costs: Floats
    start: int
    end: int
    lookahead: Array
    """Their LOOKAHEAD for each label set."""


class Grammar(NamedTuple):
    """The arcs of each state are sorted by label, so its back-off (epsilon) arcs come first."""

    states: Array
    """Ends with a sentinel: `first_arc` is the arc count, and `first_word_arc` the start state."""
    labels: Ints
    costs: Floats
    targets: Ints
    words: Ints
    """The output labels. Empty for an acceptor, whose words are its `labels`."""
    probability_tree: Floats
    """A segment tree of sums. Each leaf is the total probability of `ARCS_PER_LEAF` arcs."""
    unigram_state: Ints
    """One element: the state with the most arcs, to which an n-gram model backs off."""
    unigram_lookahead: Array
    """The LOOKAHEAD of `unigram_state` for each label set, from `add_unigram_lookahead`.

    It is optional, and only pays for a grammar as large as the graph's vocabulary.
    """
    id: Ints
    """One random element, which tells grammars apart in a thread's look-ahead cache."""
    wildcard_state: Ints
    """One element: the state from `add_wildcard_state`, or -1."""
    wildcard_labels: Ints
    """The arcs of `wildcard_state` index this and `wildcard_costs`."""
    wildcard_costs: Floats
    wildcard_word: Ints
    """One element: the output label of every arc of `wildcard_state`."""

    @staticmethod
    def from_fst(fst: Fst) -> Grammar:
        state_count = len(fst.final_costs)
        arc_counts = np.diff(fst.arc_offsets)
        sources = np.repeat(np.arange(state_count), arc_counts)
        order = np.argsort(sources << 32 | fst.arcs["input"], kind="stable")
        labels, words, costs, targets = (fst.arcs[field][order] for field in ARC.names or ())
        backoff_counts = np.bincount(sources[labels == 0], minlength=state_count)
        states = np.zeros(state_count + 1, STATE)
        states["first_arc"] = fst.arc_offsets
        states["first_word_arc"] = np.append(fst.arc_offsets[:-1] + backoff_counts, fst.start_state)
        states["final_cost"][:-1] = fst.final_costs
        grammar = Grammar(
            states,
            labels,
            costs,
            targets,
            words=words[:0] if np.array_equal(words, labels) else words,
            probability_tree=_build_probability_tree(costs),
            unigram_state=np.append(arc_counts, 0).argmax(0, keepdims=True),
            unigram_lookahead=np.zeros(0, LOOKAHEAD),
            id=np.array([secrets.randbits(63)]),
            wildcard_state=np.array([-1]),
            wildcard_labels=labels[:0],
            wildcard_costs=costs[:0],
            wildcard_word=np.array([0]),
        )
        return Grammar._make(map(make_read_only, grammar))

    def add_wildcard_state(self, arcs: WildcardArcs, word: int) -> Grammar:
        """Returns a grammar with two more states, and copies nothing of `arcs`.

        The first is unreachable, and ends the arcs of the state before it. The second is the
        wildcard state, whose `arcs` all output `word` and lead to the start state.
        """
        arc_count, start_state, _ = self.states[-1].item()
        new_states = [
            (arc_count, arc_count, np.inf),
            (arcs.start, arcs.start, np.inf),
            (arcs.end, start_state, 0),
        ]
        wildcard_state = make_read_only(np.array([len(self.states)]))
        return self._replace(
            states=make_read_only(np.append(self.states[:-1], np.array(new_states, STATE))),
            unigram_state=wildcard_state,
            unigram_lookahead=arcs.lookahead,
            wildcard_state=wildcard_state,
            wildcard_labels=arcs.labels,
            wildcard_costs=arcs.costs,
            wildcard_word=make_read_only(np.array([word])),
        )


def _build_probability_tree(costs: Floats) -> Floats:
    level_start = len(costs) // ARCS_PER_LEAF
    tree = np.zeros(2 * level_start)
    with np.errstate(over="ignore"):
        probabilities = np.exp(-costs[: level_start * ARCS_PER_LEAF], dtype=float)
        tree[level_start:] = probabilities.reshape(-1, ARCS_PER_LEAF).sum(axis=1)
    while level_start > 1:
        parent_start = (level_start + 1) // 2
        children = tree[2 * parent_start : 2 * level_start]
        tree[parent_start:level_start] = children.reshape(-1, 2).sum(axis=1)
        level_start = parent_start
    return tree


NO_GRAMMAR = Grammar.from_fst(Fst(0, np.zeros(0), np.zeros(1, np.int64), np.zeros(0, ARC)))
"""Has only the sentinel state. With it the search runs on a static graph, without composition."""


@jit_inline
def get_label(grammar: Grammar, state: int, arc: int) -> int:
    is_wildcard = state == grammar.wildcard_state[0]
    return to_int64(grammar.wildcard_labels[arc] if is_wildcard else grammar.labels[arc])


@jit_inline
def get_arc_cost(grammar: Grammar, state: int, arc: int) -> float:
    is_wildcard = state == grammar.wildcard_state[0]
    return float(grammar.wildcard_costs[arc] if is_wildcard else grammar.costs[arc])


@jit_inline
def get_target_and_word(grammar: Grammar, state: int, arc: int) -> tuple[int, int]:
    if state == grammar.wildcard_state[0]:
        return to_int64(grammar.states[-1]["first_word_arc"]), to_int64(grammar.wildcard_word[0])
    word = grammar.words[arc] if len(grammar.words) else grammar.labels[arc]
    return to_int64(grammar.targets[arc]), to_int64(word)


@jit_internal
def sum_probabilities(costs: Floats, tree: Floats, start: int, end: int) -> float:
    """Returns `exp(-costs[start:end]).sum()` from `tree`, without prefix sums' cancellation."""
    total = 0.0
    while start < end and start % ARCS_PER_LEAF:
        total += np.exp(-np.float64(costs[start]))
        start += 1
    while start < end and end % ARCS_PER_LEAF:
        end -= 1
        total += np.exp(-np.float64(costs[end]))
    start = start // ARCS_PER_LEAF + len(tree) // 2
    end = end // ARCS_PER_LEAF + len(tree) // 2
    while start < end:
        total += (tree[start] if start & 1 else 0.0) + (tree[end - 1] if end & 1 else 0.0)
        start, end = (start + 1) >> 1, end >> 1
    return total
