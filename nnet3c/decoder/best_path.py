"""The traceback of the search's best path, for partial results, endpoints and silence weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.decoder.raw_lattice import FRAME_COUNT, LINK_COUNT, NODE_COUNT, TOKEN_COUNT, RawLattice
from nnet3c.jit import jit_internal

ROW_COUNT, WORD_COUNT = range(2)
"""The indexes of `BestPath.counts`."""


class BestPath(NamedTuple):
    """The path to the best active token, without final costs. All arrays have one capacity."""

    transition_ids: Ints
    prefix_costs: Floats
    """The path's cost before each row. Two paths have equal costs on their common prefix."""
    reversed_words: Ints
    reversed_word_rows: Ints
    """The number of rows before the link of each of `reversed_words`."""
    counts: Ints

    @staticmethod
    def from_capacity(capacity: int) -> BestPath:
        transition_ids, words, word_rows = np.empty((3, capacity), np.int32)
        return BestPath(transition_ids, np.empty(capacity), words, word_rows, np.zeros(2, np.int64))

    def get_transition_ids(self) -> Ints:
        return self.transition_ids[: self.counts[ROW_COUNT]]

    def get_words(self) -> Ints:
        return self.reversed_words[: self.counts[WORD_COUNT]][::-1]

    def get_word_rows(self) -> Ints:
        return self.reversed_word_rows[: self.counts[WORD_COUNT]][::-1]


@jit_internal
def trace_best_path(lattice: RawLattice, path: BestPath) -> bool:
    """Overwrites `path`. Returns False if its capacity is too small."""
    nodes, links, counts = lattice
    row, word_count = counts[FRAME_COUNT], 0
    if row > len(path.transition_ids):
        return False
    node = counts[NODE_COUNT] - 1
    for candidate in range(counts[NODE_COUNT] - counts[TOKEN_COUNT], counts[NODE_COUNT]):
        node = candidate if nodes[candidate]["cost"] < nodes[node]["cost"] else node
    for _ in range(counts[LINK_COUNT]):  # Bounded, because the graph may have an epsilon cycle.
        if nodes[node]["best_link"] < 0:
            break
        link = links[nodes[node]["best_link"]]
        node = link["source"]
        if link["transition_id"]:
            row -= 1
            path.transition_ids[row] = link["transition_id"]
            path.prefix_costs[row] = nodes[node]["cost"]
        if link["word"]:
            if word_count == len(path.reversed_words):
                return False
            path.reversed_words[word_count], path.reversed_word_rows[word_count] = link["word"], row
            word_count += 1
    # After an epsilon cycle the earlier rows were not reached, and must still be valid indexes.
    path.transition_ids[:row] = 0
    path.counts[ROW_COUNT], path.counts[WORD_COUNT] = counts[FRAME_COUNT], word_count
    return True
