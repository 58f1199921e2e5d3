"""Pruned lattice determinisation, which keeps only the best path of each word sequence.

This module sorts the raw lattice for the subset construction, and converts the edges that it finds
to arcs. Tracing an edge's steps gives exactly the best alignment of its word.
"""

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.jit import Array, Record, jit_allocating, jit_internal
from nnet3c.lattice.counting_sort import sort_by_key
from nnet3c.lattice.lattice import ARC
from nnet3c.lattice.pruned_lattice import BOUNDARY_LABEL, PrunedLattice
from nnet3c.lattice.subsets import SORTED_LINK, SORTED_NODE, build_subsets


@jit_allocating
def determinize_lattice(pruned: PrunedLattice) -> tuple[Array, Ints]:
    """Returns the arcs and transition ids of the word lattice. An arc starts at its word's link."""
    nodes, links = _sort_lattice(pruned, _rank_nodes(pruned.depths))
    edges, steps, member_count = build_subsets(nodes, links, pruned.beam)
    order = _sort_connected_edges(edges, member_count, len(nodes))
    arcs = np.empty(len(order), ARC)
    id_count = _number_arcs(edges, order, nodes, arcs, np.zeros(member_count, np.int64))
    transition_ids = np.empty(id_count, np.int32)
    for index in range(len(order)):
        last_step = edges[order[index]]["last_step"]
        _trace_steps(pruned.links, links, steps, last_step, arcs[index], transition_ids)
    return arcs, transition_ids


@jit_allocating
def _rank_nodes(depths: Ints) -> Ints:
    """Returns each node's index in topological order, from 1, with the final node as the last."""
    keys = np.empty(len(depths), np.int64)
    for node in range(len(depths)):
        keys[node] = depths[node] & 0xFFFF_FFFF
    by_depth, _ = sort_by_key(keys, len(depths))
    for index in range(len(depths)):
        keys[index] = depths[by_depth[index]] >> 32
    by_frame, _ = sort_by_key(keys, len(depths))
    ranks = np.empty(len(depths) + 1, np.int64)
    for index in range(len(depths)):
        ranks[by_depth[by_frame[index]]] = index + 1
    ranks[-1] = len(ranks)
    return ranks


@jit_allocating
def _sort_lattice(pruned: PrunedLattice, ranks: Ints) -> tuple[Array, Array]:
    """Returns the nodes by rank and the links by source, after an initial node and its link."""
    sources = np.zeros(len(pruned.links) + 1, np.int64)
    for index in range(len(pruned.links)):
        sources[index + 1] = ranks[pruned.links[index]["source"]]
    order, offsets = sort_by_key(sources, len(ranks) + 1)
    nodes = np.zeros(len(ranks) + 1, SORTED_NODE)
    for index in range(len(nodes)):
        nodes[index]["first_link"], nodes[index]["end_link"] = offsets[index], offsets[index + 1]
    for index in range(len(pruned.depths)):
        node = nodes[ranks[index]]
        node["extra_cost"], node["frame"] = pruned.extra_costs[index], pruned.depths[index] >> 32
    nodes[-1]["frame"] = nodes[-2]["frame"]

    links = np.zeros(len(order), SORTED_LINK)
    links[0]["target"], links[0]["word"] = ranks[0], BOUNDARY_LABEL
    for index in range(1, len(order)):
        link, raw_index = links[index], order[index] - 1
        raw_link = pruned.links[raw_index]
        link["source"], link["target"] = ranks[raw_link["source"]], ranks[raw_link["target"]]
        link["word"], link["raw_link"] = raw_link["word"], raw_index
        link["slack"] = pruned.link_slacks[raw_index]
        nodes[link["source"]]["is_word_source"] |= link["word"] != 0
    return nodes, links


@jit_allocating
def _sort_connected_edges(edges: Array, member_count: int, node_count: int) -> Ints:
    """Returns the indexes of the edges that lead to the final node, in topological order."""
    keys = np.empty(len(edges), np.int64)
    for index in range(len(edges)):
        keys[index] = edges[index]["target"]
    by_member, _ = sort_by_key(keys, member_count)
    for index in range(len(edges)):
        keys[index] = edges[by_member[index]]["target_node"]
    order, _ = sort_by_key(keys, node_count)

    is_coaccessible = np.zeros(member_count, np.int64)
    is_coaccessible[edges[by_member[order[-1]]]["target"]] = True
    first_kept = len(order)
    for index in range(len(order) - 1, -1, -1):
        edge_index = by_member[order[index]]
        if is_coaccessible[edges[edge_index]["target"]]:
            is_coaccessible[edges[edge_index]["source"]] = True
            first_kept -= 1
            order[first_kept] = edge_index
    return order[first_kept:]


@jit_internal
def _number_arcs(edges: Array, order: Ints, nodes: Array, arcs: Array, last_arcs: Ints) -> int:
    """Sets the nodes, frames and id offsets of `arcs`, and returns the number of transition ids.

    `last_arcs` receives an arc into each member.
    """
    node, member, id_count = 0, 0, 0
    for index in range(len(arcs)):
        arc, edge = arcs[index], edges[order[index]]
        node += edge["target"] != member
        member = edge["target"]
        last_arcs[member] = index
        previous_arc = arcs[last_arcs[edge["source"]]]
        arc["source"] = previous_arc["target"] if edge["source"] else 0
        arc["start_frame"] = previous_arc["end_frame"] if edge["source"] else 0
        arc["target"], arc["end_frame"] = node, nodes[edge["target_node"]]["frame"]
        arc["id_offset"] = id_count
        id_count += arc["end_frame"] - arc["start_frame"]
    return id_count


@jit_internal
def _trace_steps(
    raw_links: Array, links: Array, steps: Array, step: int, arc: Record, transition_ids: Ints
) -> None:
    """Sets the word, costs and transition ids of `arc` from the links that end at `step`."""
    arc["word"], arc["graph_cost"], arc["acoustic_cost"] = 0, 0.0, 0.0
    id_index = arc["id_offset"] + arc["end_frame"] - arc["start_frame"]
    while step >= 0 and steps[step]["link"]:  # Link 0 leaves the initial node, and is empty.
        link = raw_links[links[steps[step]["link"]]["raw_link"]]
        arc["word"] = max(link["word"], 0)
        arc["graph_cost"] += link["graph_cost"]
        arc["acoustic_cost"] += link["acoustic_cost"]
        if link["transition_id"]:
            id_index -= 1
            transition_ids[id_index] = link["transition_id"]
        step = steps[step]["previous_step"]
