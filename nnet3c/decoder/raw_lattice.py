"""The state-level lattice that the search records, with its traceback and pruning."""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.jit import Array, jit_allocating, jit_inline, jit_internal, select_branchless, to_index

NODE = np.dtype([("cost", "<f8"), ("best_link", "<i4")])
TOKEN_COUNT, NODE_COUNT, LINK_COUNT, FRAME_COUNT = range(4)
"""The indexes of `RawLattice.counts`."""


class RawLattice(NamedTuple):
    """One node for each token of each frame, and the links between them, in time order.

    The last `counts[TOKEN_COUNT]` nodes are those of the active tokens.
    """

    nodes: Array
    links: Array
    counts: Ints


@jit_allocating
def prune_lattice(
    lattice: RawLattice, token_extra_costs: Floats, beam: float
) -> tuple[Floats, Floats, Ints]:
    """Removes, in place, the nodes and links whose extra cost exceeds `beam`.

    As in Kaldi, the extra cost is that of the best path through a node or link, relative to the
    best path into the same active token, plus that token's element of `token_extra_costs`.
    Returns each remaining node's extra cost, each remaining link's slack, and each active token's
    new node index, which is undefined if the token was pruned.
    """
    node_count = lattice.counts[NODE_COUNT]
    first_active_node = node_count - len(token_extra_costs)
    extra_costs = np.full(node_count, np.inf)
    for index, extra_cost in enumerate(token_extra_costs):
        extra_costs[first_active_node + index] = extra_cost if extra_cost <= beam else np.inf
    # Only the ends of these arrays are written, so little of them becomes resident.
    kept_links = np.empty(lattice.counts[LINK_COUNT], np.int32)
    slacks = np.empty(len(kept_links))
    first_kept = _propagate_extra_costs(lattice, extra_costs, kept_links, slacks, beam)
    new_indexes = np.empty(node_count, np.int32)
    _compact_lattice(lattice, extra_costs, kept_links[first_kept:], new_indexes)
    return (
        extra_costs[: lattice.counts[NODE_COUNT]],
        slacks[first_kept:],
        new_indexes[first_active_node:],
    )


@jit_inline
def _relax_link(lattice: RawLattice, extra_costs: Floats, index: int, beam: float) -> float:
    """Lowers the extra cost of the link's source. Returns its slack, or infinity if it is pruned.

    The slack is the cost of the target through that link, minus the target's best cost.
    """
    link = lattice.links[to_index(index)]
    source, target = to_index(link["source"]), to_index(link["target"])
    if extra_costs[target] > beam:
        return np.inf
    nodes = lattice.nodes
    slack = (
        nodes[source]["cost"] - nodes[target]["cost"] + link["graph_cost"] + link["acoustic_cost"]
    )
    slack = max(float(slack), 0.0) * (nodes[target]["best_link"] != index)
    if extra_costs[target] + slack > beam:
        return np.inf
    extra_costs[source] = min(extra_costs[source], extra_costs[target] + slack)
    return float(slack)


@jit_inline
def _relax_epsilon_links(lattice: RawLattice, extra_costs: Floats, end: int, beam: float) -> int:
    """Relaxes the run of epsilon links before `end`, which is unsorted. Returns the run's start."""
    links = lattice.links
    while True:
        index, has_changed = end, False
        while index > 0 and links[to_index(index - 1)]["transition_id"] == 0:
            index -= 1
            source = to_index(links[to_index(index)]["source"])
            previous_cost = extra_costs[source]
            _relax_link(lattice, extra_costs, index, beam)
            has_changed |= extra_costs[source] < previous_cost
        if not has_changed:
            return index


@jit_internal
def _propagate_extra_costs(
    lattice: RawLattice, extra_costs: Floats, kept_links: Ints, slacks: Floats, beam: float
) -> int:
    """Fills `extra_costs` backwards in time, for the paths within `beam`.

    Lists their links in `kept_links` and `slacks`, from the returned index to the end.
    """
    first_kept = epsilon_start = len(kept_links)
    for index in range(len(kept_links) - 1, -1, -1):
        if (index < epsilon_start) & (lattice.links[to_index(index)]["transition_id"] == 0):
            epsilon_start = _relax_epsilon_links(lattice, extra_costs, index + 1, beam)
        slack = _relax_link(lattice, extra_costs, index, beam)
        if slack < np.inf:
            first_kept -= 1
            kept_links[to_index(first_kept)], slacks[to_index(first_kept)] = index, slack
    return first_kept


@jit_internal
def _compact_lattice(
    lattice: RawLattice, extra_costs: Floats, kept_links: Ints, new_indexes: Ints
) -> None:
    """Moves the remaining nodes and links to the array starts, and fills `new_indexes`."""
    nodes, links, counts = lattice
    node_count = 0
    for node in range(len(extra_costs)):
        if extra_costs[node] < np.inf:
            nodes[to_index(node_count)] = nodes[node]
            extra_costs[to_index(node_count)] = extra_costs[node]
            new_indexes[node] = node_count
            node_count += 1
    for new_index in range(len(kept_links)):
        index = kept_links[new_index]
        links[new_index] = links[to_index(index)]
        link = links[new_index]
        link["source"] = new_indexes[to_index(link["source"])]
        link["target"] = new_indexes[to_index(link["target"])]
        target = nodes[to_index(link["target"])]
        target["best_link"] = select_branchless(
            target["best_link"] == index, new_index, target["best_link"]
        )
    counts[NODE_COUNT], counts[LINK_COUNT] = node_count, len(kept_links)


@jit_allocating
def compute_node_depths(links: Array, node_count: int) -> Ints:
    """Returns a topological sort key for each node, or an empty array if `links` have a cycle.

    The key is `frame << 32 | epsilon_depth`, so it also sorts the nodes by time.
    """
    depths = np.zeros(node_count, np.int64)
    for _ in range(node_count + 1):
        has_changed = False
        for link in links:
            depth = depths[link["source"]]
            min_depth = (depth >> 32) + 1 << 32 if link["transition_id"] else depth + 1
            if depths[link["target"]] < min_depth:
                depths[link["target"]] = min_depth
                has_changed = True
        if not has_changed:
            return depths
    return depths[:0]
