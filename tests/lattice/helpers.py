"""Builds small pruned lattices, and enumerates the paths of decoded ones."""

import math
from collections import defaultdict
from itertools import count

import numpy as np

from nnet3c.kernel_state import StateHandle
from nnet3c.lattice.decode import LatticeRequest, decode_lattices
from nnet3c.lattice.phones import NONWORD_START, PHONE_PROTOTYPE, WORD_START, PhoneArrays
from nnet3c.lattice.pruned_lattice import BOUNDARY_LABEL, LINK, PrunedLattice

NO_PHONES = StateHandle(PHONE_PROTOTYPE, PHONE_PROTOTYPE)
# Phone p has the forward transition id 2p - 1 and the self-loop 2p.
# Phone 1 is silence, and each other phone is a word.
_IDS = np.arange(13, dtype=np.int32)
BOUNDARY_TYPES = np.where(_IDS == 1, NONWORD_START, WORD_START * (_IDS % 2)).astype(np.int8)
PHONES = StateHandle(
    PHONE_PROTOTYPE, PhoneArrays((_IDS + 1) // 2, _IDS % 2 == 1, _IDS % 2 == 0, BOUNDARY_TYPES)
)


def join_paths(paths):
    """Returns links for disjoint `paths`, each a cost and a list of (transition id, word)."""
    links, nodes = [], count(1)
    for cost, labels in paths:
        source = 0
        for transition_id, word in labels:
            links.append((source, source := next(nodes), transition_id, word, 0, 0))
        links.append((source, -1, 0, BOUNDARY_LABEL, cost, 0))
    return links


def create_pruned_lattice(rows, beam=100.0):
    """`rows` are LINK tuples, sorted by topologically numbered source. Target -1 is final."""
    links = np.array(rows, LINK)
    final_node = links["source"].max() + 1
    links["target"][links["target"] < 0] = final_node
    sources, targets = links["source"], links["target"]
    costs = links["graph_cost"].astype(float) + links["acoustic_cost"]
    forward_costs, backward_costs = np.full((2, final_node + 1), math.inf)
    forward_costs[0] = backward_costs[-1] = 0
    depths = np.zeros(final_node + 1, np.int64)
    for source, target, cost, label in zip(sources, targets, costs, links["transition_id"]):
        forward_costs[target] = min(forward_costs[target], forward_costs[source] + cost)
        depth = (depths[source] >> 32) + 1 << 32 if label else depths[source] + 1
        depths[target] = max(depths[target], depth)
    for source, target, cost in zip(sources[::-1], targets[::-1], costs[::-1]):
        backward_costs[source] = min(backward_costs[source], backward_costs[target] + cost)
    slacks = forward_costs[sources] + costs - forward_costs[targets]
    extra_costs = forward_costs + backward_costs - forward_costs[-1]
    return PrunedLattice(links, slacks, extra_costs[:-1], depths[:-1], beam)


def decode_lattice(pruned, phones, alternative_count=0, needs_phones=False):
    request = LatticeRequest(pruned, 1.0, alternative_count, True, needs_phones)
    return decode_lattices([request], phones)[0]


def enumerate_paths(decoded):
    """Returns (cost, [(word, start frame, end frame)], transition ids) by increasing cost."""
    paths = defaultdict(list, {0: [(0.0, [], ())]})
    for source, target, word, start, end, offset, *costs in decoded.arcs.tolist():
        arc_ids = tuple(decoded.transition_ids[offset : offset + end - start].tolist())
        paths[target] += [
            (cost + sum(costs), [*spans, (word, start, end)] if word else spans, ids + arc_ids)
            for cost, spans, ids in paths[source]
        ]
    return sorted(paths[target])


def list_paths(pruned):
    """Returns (cost, words, transition ids) for each path of `pruned` after determinisation."""
    paths = enumerate_paths(decode_lattice(pruned, NO_PHONES))
    return [(cost, tuple(span[0] for span in spans), ids) for cost, spans, ids in paths]
