"""The best-first subset construction of pruned lattice determinisation.

It carries no strings of transition ids. A subset's members are raw lattice nodes that have outgoing
word links. An edge leads to each member from the member of the previous subset that reaches it at
the lowest cost. The links of an edge are a chain of steps, from the last link to the word's link.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from nnet3c.arrays import Ints
from nnet3c.jit import Array, Record, jit_allocating, jit_inline, jit_internal, to_int64
from nnet3c.lattice.heap import create_heap, peek_priority, pop_item, push_item

TOLERANCE = 1 / 1024
"""Subsets are merged if their residual costs differ by less."""
MAX_STEP_COUNT, MAX_EDGE_COUNT = 1_000_000, 30_000
"""Above either count, the construction stops as soon as it has a complete path."""

SORTED_LINK = np.dtype(
    [(field, "<i4") for field in ("source", "target", "word", "raw_link")] + [("slack", "<f8")]
)
SORTED_NODE = np.dtype(
    [("extra_cost", "<f8"), ("cost", "<f8")]
    + [(field, "<i4") for field in ("frame", "first_link", "end_link", "is_word_source")]
    + [(field, "<i4") for field in ("first_subset", "member", "origin", "best_link", "step")],
    align=True,
)
"""`first_subset` heads the chain of subsets whose first member is this node, and `member` is the
node's index in the subset being expanded. `cost`, `origin` (a member), `best_link` and `step`
describe the best path to the node in the current word's epsilon closure."""
_MEMBER = np.dtype([("node", "<i8"), ("residual", "<f8")])
_SUBSET = np.dtype(
    [(field, "<i4") for field in ("first_member", "end_member", "next_subset", "is_expanded")]
    + [("forward_cost", "<f8")]
)
_STEP = np.dtype([("link", "<i4"), ("previous_step", "<i4")])
_EDGE = np.dtype([(field, "<i4") for field in ("source", "target", "target_node", "last_step")])
_SUBSET_COUNT, _MEMBER_COUNT, _STEP_COUNT, _EDGE_COUNT, _PENDING_COUNT = range(5)


class _Workspace(NamedTuple):
    """Every subset, member and edge has a step of its own, so `steps` is the first to fill."""

    subsets: Array
    members: Array
    steps: Array
    edges: Array
    counts: Ints
    pending_bits: Ints
    """One bit for each node that has a finite `cost`. A closure visits few nodes of its range."""


@jit_allocating
def build_subsets(nodes: Array, links: Array, beam: float) -> tuple[Array, Array, int]:
    """Returns the edges, the steps and the number of members. Member 0 is the start.

    `nodes` are in topological order, from an initial node with one word link to the final node.
    """
    capacity = min(64 * len(nodes), MAX_STEP_COUNT + 4 * len(nodes))
    while True:
        workspace = _Workspace(
            np.empty(capacity, _SUBSET),
            np.empty(capacity, _MEMBER),
            np.empty(capacity, _STEP),
            np.empty(capacity, _EDGE),
            np.zeros(5, np.int64),
            np.zeros(len(nodes) // 64 + 1, np.int64),
        )
        queue, word_links = create_heap(capacity), create_heap(len(links))
        if _expand_subsets(nodes, links, beam + TOLERANCE, workspace, queue, word_links):
            counts = workspace.counts
            return workspace.edges[: counts[_EDGE_COUNT]], workspace.steps, counts[_MEMBER_COUNT]
        capacity *= 4


@jit_internal
def _expand_subsets(
    nodes: Array, links: Array, beam: float, workspace: _Workspace, queue: Array, word_links: Array
) -> bool:
    """Expands the subsets within `beam`, best first. Returns false if `workspace` is too small."""
    subsets, members, steps, _, counts, _ = workspace
    _initialize_workspace(nodes, workspace, queue)
    has_complete_path = False
    while peek_priority(queue) < np.inf:
        is_too_large = counts[_STEP_COUNT] > MAX_STEP_COUNT or counts[_EDGE_COUNT] > MAX_EDGE_COUNT
        if has_complete_path and is_too_large:
            break
        subset = subsets[pop_item(queue)]
        if subset["is_expanded"]:
            continue
        subset["is_expanded"] = True
        has_complete_path |= members[subset["first_member"]]["node"] == len(nodes) - 1
        for member in range(subset["first_member"], subset["end_member"]):
            _push_word_links(nodes[members[member]["node"]], member, links, word_links)
        while peek_priority(word_links) < np.inf:
            if counts[_STEP_COUNT] + len(nodes) >= len(steps):
                return False
            first_node, extra_cost = _follow_word(nodes, links, workspace, word_links)
            if subset["forward_cost"] + extra_cost > beam:
                _discard_pending_nodes(nodes, first_node, workspace)
                continue
            end_member, cost = _compute_closure(nodes, links, first_node, workspace)
            successor = _intern_subset(nodes, end_member, workspace)
            if subset["forward_cost"] + cost < subsets[successor]["forward_cost"]:
                subsets[successor]["forward_cost"] = subset["forward_cost"] + cost
                push_item(queue, subset["forward_cost"] + extra_cost, successor)
            _add_edges(nodes, subsets[successor], workspace)
    return True


@jit_inline
def _initialize_workspace(nodes: Array, workspace: _Workspace, queue: Array) -> None:
    """Queues the subset whose only member is the initial node."""
    for node in range(len(nodes)):
        nodes[node]["cost"], nodes[node]["first_subset"] = np.inf, -1
    workspace.members[0]["node"], workspace.members[0]["residual"] = 0, 0.0
    subset = _intern_subset(nodes, to_int64(1), workspace)
    workspace.subsets[subset]["forward_cost"] = 0.0
    push_item(queue, 0.0, subset)


@jit_inline
def _push_word_links(node: Record, member: int, links: Array, word_links: Array) -> None:
    """Adds the links of `node` that have a word to the heap `word_links`, ordered by word."""
    node["member"] = member
    for link in range(node["first_link"], node["end_link"]):
        if links[link]["word"]:
            push_item(word_links, np.float64(links[link]["word"]), to_int64(link))


@jit_inline
def _follow_word(
    nodes: Array, links: Array, workspace: _Workspace, word_links: Array
) -> tuple[int, float]:
    """Pops and relaxes the links of the lowest word in `word_links`.

    Returns their lowest target, and the lowest extra cost of a path through them.
    """
    word = peek_priority(word_links)
    first_node, extra_cost = len(nodes), np.inf
    while peek_priority(word_links) == word:
        index = pop_item(word_links)
        link = links[index]
        member = nodes[link["source"]]["member"]
        cost = workspace.members[member]["residual"] + link["slack"]
        _relax_link(nodes, to_int64(link["target"]), index, member, cost, workspace)
        first_node = min(first_node, link["target"])
        extra_cost = min(extra_cost, cost + nodes[link["target"]]["extra_cost"])
    return first_node, extra_cost


@jit_inline
def _relax_link(
    nodes: Array, target: int, link: int, origin: int, cost: float, workspace: _Workspace
) -> None:
    node = nodes[target]
    if cost < node["cost"]:
        workspace.counts[_PENDING_COUNT] += node["cost"] == np.inf
        workspace.pending_bits[target >> 6] |= 1 << (target & 63)
        node["cost"], node["origin"], node["best_link"] = cost, origin, link


@jit_inline
def _pop_pending_node(first_node: int, workspace: _Workspace) -> int:
    """Removes and returns the lowest pending node, which must be at least `first_node`."""
    bits, index = workspace.pending_bits, first_node >> 6
    while not bits[index]:
        index += 1
    node = 64 * index + trailing_zeros(bits[index])  # type: ignore[call-arg]
    bits[index] &= bits[index] - 1
    workspace.counts[_PENDING_COUNT] -= 1
    return int(node)


@jit_inline
def _discard_pending_nodes(nodes: Array, node_index: int, workspace: _Workspace) -> None:
    while workspace.counts[_PENDING_COUNT]:
        node_index = _pop_pending_node(node_index, workspace)
        nodes[node_index]["cost"] = np.inf


@jit_inline
def _compute_closure(
    nodes: Array, links: Array, node_index: int, workspace: _Workspace
) -> tuple[int, float]:
    """Follows the links without a word, and writes a candidate subset after the last member.

    Returns the candidate's end index, and the cost that was subtracted from its residuals.
    """
    _, members, steps, _, counts, _ = workspace
    end_member, min_cost = counts[_MEMBER_COUNT], np.inf
    while counts[_PENDING_COUNT]:
        node_index = _pop_pending_node(node_index, workspace)
        node = nodes[node_index]
        incoming, step = links[node["best_link"]], steps[counts[_STEP_COUNT]]
        step["link"] = node["best_link"]
        step["previous_step"] = -1 if incoming["word"] else nodes[incoming["source"]]["step"]
        node["step"] = counts[_STEP_COUNT]
        counts[_STEP_COUNT] += 1
        for index in range(node["first_link"], node["end_link"]):
            if not links[index]["word"]:
                target, cost = (
                    to_int64(links[index]["target"]),
                    node["cost"] + links[index]["slack"],
                )
                _relax_link(nodes, target, to_int64(index), node["origin"], cost, workspace)
        if node["is_word_source"] or node_index == len(nodes) - 1:
            members[end_member]["node"], members[end_member]["residual"] = node_index, node["cost"]
            min_cost = min(min_cost, node["cost"])
            end_member += 1
        node["cost"] = np.inf
    for member in range(counts[_MEMBER_COUNT], end_member):
        members[member]["residual"] -= min_cost
    return end_member, min_cost


@jit_internal
def _intern_subset(nodes: Array, end_member: int, workspace: _Workspace) -> int:
    """Returns the subset that equals the candidate before `end_member`, adding it if it is new."""
    subsets, members, _, _, counts, _ = workspace
    first_member = counts[_MEMBER_COUNT]
    node = nodes[members[first_member]["node"]]
    index = to_int64(node["first_subset"])
    while index >= 0:
        if _has_members(subsets[index], members, first_member, end_member):
            return index
        index = subsets[index]["next_subset"]
    index = counts[_SUBSET_COUNT]
    subset = subsets[index]
    subset["first_member"], subset["end_member"] = first_member, end_member
    subset["forward_cost"], subset["is_expanded"] = np.inf, False
    subset["next_subset"], node["first_subset"] = node["first_subset"], index
    counts[_SUBSET_COUNT], counts[_MEMBER_COUNT] = index + 1, end_member
    return int(index)


@jit_inline
def _has_members(subset: Record, members: Array, first_member: int, end_member: int) -> bool:
    """Returns whether the members of `subset` equal `members[first_member:end_member]`."""
    shift = subset["first_member"] - first_member
    if subset["end_member"] != end_member + shift:
        return False
    for index in range(first_member, end_member):
        member, other = members[index], members[index + shift]
        difference = abs(member["residual"] - other["residual"])
        if member["node"] != other["node"] or difference >= TOLERANCE:
            return False
    return True


@jit_inline
def _add_edges(nodes: Array, subset: Record, workspace: _Workspace) -> None:
    """Adds an edge to each member of `subset`, along its best path in the last closure."""
    _, members, _, edges, counts, _ = workspace
    for member in range(subset["first_member"], subset["end_member"]):
        edge, node = edges[counts[_EDGE_COUNT]], members[member]["node"]
        edge["source"], edge["target"] = nodes[node]["origin"], member
        edge["target_node"], edge["last_step"] = node, nodes[node]["step"]
        counts[_EDGE_COUNT] += 1
