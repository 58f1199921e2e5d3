"""The n best paths of a lattice, by A* search backwards from the final node.

The heuristic is each node's Viterbi forward cost, so only the best paths are expanded.
"""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.jit import Array, jit_allocating, jit_internal, to_int64
from nnet3c.lattice.heap import create_heap, pop_item, push_item

_NODE = np.dtype(
    [(field, "<i8") for field in ("first_arc", "end_arc", "visit_count")] + [("cost", "<f8")]
)
"""The range of a node's incoming arcs, and its forward cost."""
_SUFFIX = np.dtype(
    [(field, "<i8") for field in ("node", "arc", "next_suffix", "arc_count")] + [("cost", "<f8")]
)
"""A path from `node` to the final node: `arc`, and then the suffix `next_suffix`."""


class Paths(NamedTuple):
    """Path i has the cost `costs[i]` and the arcs `arc_indexes[offsets[i] : offsets[i + 1]]`."""

    costs: Floats
    offsets: Ints
    arc_indexes: Ints


@jit_allocating
def find_best_paths(arcs: Array, arc_costs: Floats, max_count: int) -> Paths:
    """Returns up to `max_count` paths, in order of increasing cost."""
    nodes = np.empty(arcs[-1]["target"] + 1, _NODE)
    path_suffixes = np.empty(max_count, np.int64)
    capacity = len(arcs) + 1
    while True:
        suffixes, queue = np.empty(capacity, _SUFFIX), create_heap(capacity)
        _initialize_nodes(arcs, arc_costs, nodes)
        path_count = _search_suffixes(arcs, arc_costs, nodes, suffixes, queue, path_suffixes)
        if path_count >= 0:
            return _collect_paths(suffixes, path_suffixes[:path_count])
        capacity *= 4


@jit_internal
def _initialize_nodes(arcs: Array, arc_costs: Floats, nodes: Array) -> None:
    start = nodes[0]
    start["first_arc"], start["end_arc"], start["visit_count"], start["cost"] = 0, 0, 0, 0.0
    for index in range(len(arcs)):
        arc = arcs[index]
        node = nodes[arc["target"]]
        if index == 0 or arcs[index - 1]["target"] != arc["target"]:
            node["first_arc"], node["visit_count"], node["cost"] = index, 0, np.inf
        node["end_arc"] = index + 1
        node["cost"] = min(node["cost"], nodes[arc["source"]]["cost"] + arc_costs[index])


@jit_internal
def _search_suffixes(
    arcs: Array, arc_costs: Floats, nodes: Array, suffixes: Array, queue: Array, path_suffixes: Ints
) -> int:
    """Fills `path_suffixes`, and returns the number of paths, or -1 if `suffixes` is too small."""
    suffixes[0]["node"], suffixes[0]["arc_count"], suffixes[0]["cost"] = len(nodes) - 1, 0, 0.0
    index, suffix_count, path_count = to_int64(0), to_int64(1), 0
    while index >= 0 and path_count < len(path_suffixes):
        suffix = suffixes[index]
        node = nodes[suffix["node"]]
        node["visit_count"] += 1
        if suffix["node"] == 0:
            path_suffixes[path_count] = index
            path_count += 1
        elif node["visit_count"] <= len(path_suffixes):
            if suffix_count + node["end_arc"] - node["first_arc"] > len(suffixes):
                return -1
            for arc in range(node["first_arc"], node["end_arc"]):
                longer, source = suffixes[suffix_count], arcs[arc]["source"]
                longer["node"], longer["arc"], longer["next_suffix"] = source, arc, index
                longer["arc_count"] = suffix["arc_count"] + 1
                longer["cost"] = arc_costs[arc] + suffix["cost"]
                path_cost = nodes[source]["cost"] + arc_costs[arc] + suffix["cost"]
                push_item(queue, path_cost, suffix_count)
                suffix_count += 1
        index = pop_item(queue)
    return path_count


@jit_allocating
def _collect_paths(suffixes: Array, path_suffixes: Ints) -> Paths:
    costs = np.empty(len(path_suffixes), np.float64)
    offsets = np.zeros(len(path_suffixes) + 1, np.int64)
    for path in range(len(path_suffixes)):
        suffix = suffixes[path_suffixes[path]]
        costs[path], offsets[path + 1] = suffix["cost"], offsets[path] + suffix["arc_count"]
    arc_indexes = np.empty(offsets[-1], np.int64)
    for path in range(len(path_suffixes)):
        suffix = suffixes[path_suffixes[path]]
        for index in range(offsets[path], offsets[path + 1]):
            arc_indexes[index] = suffix["arc"]
            suffix = suffixes[suffix["next_suffix"]]
    return Paths(costs, offsets, arc_indexes)
