"""The entry points of the search. They take streams by address, so one call serves a batch."""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.decoder.best_path import ROW_COUNT, BestPath, trace_best_path
from nnet3c.decoder.endpoint_detection import NO_ENDPOINTS, EndpointDetector, find_max_relative_cost
from nnet3c.decoder.graph import GRAPH_PROTOTYPE, Graph
from nnet3c.decoder.lookahead import compute_final_cost
from nnet3c.decoder.raw_lattice import (
    FRAME_COUNT,
    NODE_COUNT,
    TOKEN_COUNT,
    compute_node_depths,
    prune_lattice,
)
from nnet3c.decoder.search_state import (
    SCRATCH_PROTOTYPE,
    STATE_PROTOTYPE,
    SUCCESS,
    PruningOptions,
    Scratch,
    SearchState,
)
from nnet3c.decoder.token_passing import decode_frames
from nnet3c.jit import Array, jit_internal, jit_kernel
from nnet3c.kernel_state import define_state_loader
from nnet3c.lattice.pruned_lattice import BOUNDARY_LABEL, LINK
from nnet3c.lm.grammar_fst import NO_GRAMMAR, Grammar

ENDPOINT, PATH_FULL = -1, -2
"""The status codes that `search_scores` adds to those of `decode_frames`."""


class Workspace(NamedTuple):
    """The data that all searches on one thread share."""

    graph: Graph
    pdf_ids: Ints
    scratch: Scratch


class Search(NamedTuple):
    """The search of one stream."""

    grammar: Grammar
    options: PruningOptions
    detector: EndpointDetector
    state: SearchState
    best_path: BestPath


WORKSPACE_PROTOTYPE = Workspace(GRAPH_PROTOTYPE, np.zeros(0, np.int32), SCRATCH_PROTOTYPE)
SEARCH_PROTOTYPE = Search(
    NO_GRAMMAR,
    PruningOptions(0.0, 0.0, 0, 0),
    NO_ENDPOINTS,
    STATE_PROTOTYPE,
    BestPath.from_capacity(0),
)
_load_workspace = define_state_loader(WORKSPACE_PROTOTYPE)
load_search = define_state_loader(SEARCH_PROTOTYPE)


@jit_kernel
def search_scores(
    workspace_address: int, addresses: Ints, scores: Floats, row_ranges: Ints, first_index: int
) -> tuple[int, int]:
    """Advances search i by the rows `row_ranges[i]` of `scores`, from `first_index` on.

    Stops at the first status other than SUCCESS, and returns that search's index and the status.
    The start of each range moves past the decoded rows, so a later call can resume.
    """
    graph, pdf_ids, scratch = _load_workspace(workspace_address)
    for index in range(first_index, len(addresses)):
        search = load_search(addresses[index])
        grammar, options, detector, state, best_path = search
        counts = state.lattice.counts
        rows = scores[row_ranges[index, 0] : row_ranges[index, 1]]
        if len(rows):
            first_frame = counts[FRAME_COUNT]
            status = decode_frames(graph, grammar, pdf_ids, options, scratch, state, rows)
            row_ranges[index, 0] += counts[FRAME_COUNT] - first_frame
            if status != SUCCESS:
                return index, status
        if best_path.counts[ROW_COUNT] == counts[FRAME_COUNT]:
            continue
        if not trace_best_path(state.lattice, best_path):
            return index, PATH_FULL
        max_cost = find_max_relative_cost(detector, best_path)
        if max_cost > -np.inf:
            best_cost, best_final_cost = _find_best_costs(graph, search)
            if best_final_cost - best_cost <= max_cost:
                return index, ENDPOINT
    return len(addresses), SUCCESS


@jit_internal
def _find_best_costs(graph: Graph, search: Search) -> tuple[float, float]:
    """Returns the lowest cost of an active token: without its final cost, and with it."""
    best_cost = best_final_cost = np.inf
    nodes, _, counts = search.state.lattice
    first_node = counts[NODE_COUNT] - counts[TOKEN_COUNT]
    for index, node in enumerate(nodes[first_node : counts[NODE_COUNT]]):
        final_cost = compute_final_cost(graph, search.grammar, search.state.tokens[index])
        best_cost = min(best_cost, node["cost"])
        best_final_cost = min(best_final_cost, node["cost"] + final_cost)
    return best_cost, best_final_cost


@jit_kernel
def extract_lattice(workspace_address: int, address: int) -> tuple[Array, Floats, Floats, Ints]:
    """Empties a search, and returns the arrays of its `PrunedLattice`, with final costs.

    The depths are empty if the lattice has a cycle.
    """
    graph, search = _load_workspace(workspace_address).graph, load_search(address)
    state, beam = search.state, search.options.lattice_beam
    best_cost, best_final_cost = _find_best_costs(graph, search)
    counts = state.lattice.counts
    nodes = state.lattice.nodes[counts[NODE_COUNT] - counts[TOKEN_COUNT] : counts[NODE_COUNT]]
    final_costs, token_extra_costs = np.zeros(len(nodes)), np.empty(len(nodes))
    final_count = 0
    for index, node in enumerate(nodes):
        if best_final_cost < np.inf:  # Otherwise all tokens count as final, as in Kaldi.
            final_costs[index] = compute_final_cost(graph, search.grammar, state.tokens[index])
            best_cost = best_final_cost
        token_extra_costs[index] = node["cost"] + final_costs[index] - best_cost
        final_count += token_extra_costs[index] <= beam

    extra_costs, inner_slacks, token_nodes = prune_lattice(state.lattice, token_extra_costs, beam)
    link_count = len(inner_slacks)
    links, slacks = np.zeros(link_count + final_count, LINK), np.empty(link_count + final_count)
    for index in range(link_count):
        links[index], slacks[index] = state.lattice.links[index], inner_slacks[index]
    depths = compute_node_depths(links[:link_count], len(extra_costs))
    for index, extra_cost in enumerate(token_extra_costs):
        if extra_cost <= beam:
            link, slacks[link_count] = links[link_count], extra_cost
            link["source"], link["target"] = token_nodes[index], len(extra_costs)
            link["word"], link["graph_cost"] = BOUNDARY_LABEL, final_costs[index]
            link_count += 1
    # The tokens no longer match the nodes, so an interrupted caller must not resume the search.
    counts[:], search.best_path.counts[:] = 0, 0
    return links, slacks, extra_costs, depths
