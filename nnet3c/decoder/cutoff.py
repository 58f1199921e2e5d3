"""Selects the pruning cutoff from the beam, `min_active` and `max_active`, as Kaldi's GetCutoff."""

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.decoder.search_state import PruningOptions
from nnet3c.jit import Array, jit_internal, to_index


@jit_internal
def get_cutoff(nodes: Array, options: PruningOptions, costs: Floats) -> tuple[int, float, float]:
    """Returns the index of the best of `nodes`, the pruning cutoff, and the adaptive beam.

    Overwrites `costs`.
    """
    best_index, best_cost = 0, np.inf
    for index in range(len(nodes)):
        costs[index] = nodes[index]["cost"]
        if costs[index] < best_cost:
            best_index, best_cost = index, costs[index]
    active_count = 0
    for index in range(len(nodes)):
        active_count += costs[index] <= best_cost + options.beam
    if options.min_active < active_count <= options.max_active:
        return best_index, best_cost + options.beam, options.beam
    rank = options.max_active if active_count > options.max_active else options.min_active
    cutoff = _select_nth_smallest(costs, len(nodes), rank) if rank < len(nodes) else np.inf
    return best_index, cutoff, cutoff - best_cost + options.beam_delta


@jit_internal
def _select_nth_smallest(values: Floats, count: int, rank: int) -> float:
    """Returns `sorted(values[:count])[rank]` by branchless quickselect. Overwrites `values`."""
    while True:
        pivot = values[count >> 1]
        less_count = greater_count = 0
        for index in range(count):  # This loop vectorises, and the others then keep one side only.
            less_count += values[to_index(index)] < pivot
            greater_count += values[to_index(index)] > pivot
        if less_count <= rank < count - greater_count:
            return float(pivot)
        sign = 1.0 if rank < less_count else -1.0
        rank -= 0 if rank < less_count else count - greater_count
        kept_count = 0
        for index in range(count):
            value = values[to_index(index)]
            values[to_index(kept_count)] = value
            kept_count += sign * value < sign * pivot
        count = kept_count


@jit_internal
def find_maximum(scores: Floats) -> float:
    """Returns the largest of the float32 `scores`. Their bit patterns make the loop vectorise."""
    bits = scores.view(np.int32)
    highest = lowest = bits[0]
    for index in range(len(bits)):
        highest, lowest = max(highest, bits[index]), min(lowest, bits[index])
    # If all scores are negative, the largest one has the lowest bit pattern.
    return float(np.int32(highest if highest >= 0 else lowest).view(np.float32))
