"""Arc probabilities by the forward-backward algorithm, and the words of given paths."""

import math

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.jit import Array, jit_allocating, jit_internal
from nnet3c.lattice.lattice import TIMED_LABEL


@jit_allocating
def compute_arc_weights(arcs: Array, arc_costs: Floats) -> Floats:
    """Returns the probability of each arc, given that the path goes through its target."""
    log_alphas = np.empty(arcs[-1]["target"] + 1, np.float64)
    for node in range(len(log_alphas)):
        log_alphas[node] = -np.inf if node else 0.0
    for index in range(len(arcs)):
        source, target = arcs[index]["source"], arcs[index]["target"]
        log_alphas[target] = np.logaddexp(log_alphas[target], log_alphas[source] - arc_costs[index])
    weights = np.empty(len(arcs), np.float64)
    for index in range(len(arcs)):
        source, target = arcs[index]["source"], arcs[index]["target"]
        weights[index] = math.exp(log_alphas[source] - arc_costs[index] - log_alphas[target])
    return weights


@jit_allocating
def label_arcs(arcs: Array, arc_weights: Floats, arc_indexes: Ints) -> Array:
    """Returns the word, frames and confidence of each of `arc_indexes`, including epsilon arcs."""
    posteriors = np.empty(len(arcs), np.float64)
    occupancies = np.zeros(arcs[-1]["target"] + 1, np.float64)
    occupancies[-1] = 1.0
    for index in range(len(arcs) - 1, -1, -1):
        posteriors[index] = arc_weights[index] * occupancies[arcs[index]["target"]]
        occupancies[arcs[index]["source"]] += posteriors[index]

    words = np.empty(len(arc_indexes), TIMED_LABEL)
    confidences = np.zeros(len(arcs), np.float64)  # Paths share most of their arcs.
    for position in range(len(arc_indexes)):
        index, word = arc_indexes[position], words[position]
        arc = arcs[index]
        if arc["word"] and not confidences[index]:
            confidences[index] = _compute_confidence(arcs, posteriors, index)
        word["label"], word["confidence"] = arc["word"], confidences[index]
        word["start_frame"], word["end_frame"] = arc["start_frame"], arc["end_frame"]
    return words


@jit_internal
def _compute_confidence(arcs: Array, posteriors: Floats, index: int) -> float:
    """Sums the posteriors of the arcs with the word of `arcs[index]` at its middle frame."""
    word, frame = arcs[index]["word"], (arcs[index]["start_frame"] + arcs[index]["end_frame"]) // 2
    total = 0.0
    for other in range(len(arcs)):
        arc = arcs[other]
        if arc["word"] == word and (
            other == index or arc["start_frame"] <= frame < arc["end_frame"]
        ):
            total += posteriors[other]
    return min(total, 1.0)
