"""Runs all stages from pruned lattices to timed words, for a batch, without the GIL."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.jit import Array, jit_kernel
from nnet3c.kernel_state import StateHandle, define_state_loader
from nnet3c.lattice.determinize import determinize_lattice
from nnet3c.lattice.mbr import decode_mbr
from nnet3c.lattice.nbest import find_best_paths
from nnet3c.lattice.phone_alignment import align_phones
from nnet3c.lattice.phones import PhoneArrays, load_phone_arrays
from nnet3c.lattice.posteriors import compute_arc_weights, label_arcs
from nnet3c.lattice.pruned_lattice import LINK, PrunedLattice
from nnet3c.lattice.word_align import align_words


class LatticeRequest(NamedTuple):
    pruned: PrunedLattice
    lm_scale: float
    alternative_count: int
    use_mbr: bool
    needs_phones: bool


class DecodedLattice(NamedTuple):
    """The word-aligned lattice of a request, and its hypotheses as TIMED_LABEL arrays."""

    arcs: Array
    transition_ids: Ints
    words: Array
    phones: Array
    alternative_costs: Floats
    alternative_offsets: Ints
    alternative_words: Array
    """Alternative i is from `alternative_offsets[i]` to the next offset, and has epsilons."""


_PROTOTYPE = LatticeRequest(
    PrunedLattice(np.empty(0, LINK), np.empty(0), np.empty(0), np.empty(0, np.int64), 0.0),
    lm_scale=0.0,
    alternative_count=0,
    use_mbr=False,
    needs_phones=False,
)
_load_request = define_state_loader(_PROTOTYPE)


def decode_lattices(
    requests: Iterable[LatticeRequest], phones: StateHandle[PhoneArrays]
) -> list[DecodedLattice]:
    handles = [StateHandle(_PROTOTYPE, request) for request in requests]
    addresses = np.array([handle.address for handle in handles], np.int64)
    return _decode_requests(addresses, phones.address) if handles else []


@jit_kernel
def _decode_requests(addresses: Ints, phone_address: int) -> list[DecodedLattice]:
    """A stage that rescores belongs between determinisation and word alignment."""
    phone_arrays = load_phone_arrays(phone_address)
    results = []
    for address in addresses:
        pruned, lm_scale, alternative_count, use_mbr, needs_phones = _load_request(address)
        arcs, transition_ids = determinize_lattice(pruned)
        arcs, transition_ids = align_words(arcs, transition_ids, phone_arrays.boundary_types)
        arc_costs = np.empty(len(arcs), np.float64)
        for index in range(len(arcs)):
            arc_costs[index] = lm_scale * arcs[index]["graph_cost"] + arcs[index]["acoustic_cost"]
        costs, offsets, arc_indexes = find_best_paths(arcs, arc_costs, max(alternative_count, 1))
        best_path = arc_indexes[: offsets[1]]
        arc_weights = compute_arc_weights(arcs, arc_costs)
        words = decode_mbr(arcs, arc_weights, best_path, use_mbr)
        phones = alternative_words = words[:0]
        if needs_phones:
            phones = align_phones(arcs, transition_ids, arc_costs, best_path, words, phone_arrays)
        if alternative_count:
            alternative_words = label_arcs(arcs, arc_weights, arc_indexes)
        costs = costs[:alternative_count]
        results.append(
            DecodedLattice(arcs, transition_ids, words, phones, costs, offsets, alternative_words)
        )
    return results
