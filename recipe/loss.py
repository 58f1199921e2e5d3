"""The lattice-free MMI loss, with the decoding graph itself as the denominator."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recipe.augment import SILENCE, SPEECH, Example
from recipe.network import CONTEXT, SUBSAMPLING_FACTOR, Tdnnf
from recipe.words import PHONES, WORD_PHONES

WORD_PROBABILITY = 1 / len(WORD_PHONES)


class PhoneGraph(NamedTuple):
    """An HMM with one state for each phone. Self-loops are implicit."""

    initial_weights: Tensor
    transition_weights: Tensor
    final_weights: Tensor


def build_denominator_graph() -> PhoneGraph:
    """Returns a loop over all words, with optional silence (phone 0) between them."""
    initial_weights, final_weights = torch.zeros(2, len(PHONES), dtype=torch.float64)
    initial_weights[[phones[0] for phones in WORD_PHONES.values()]] = WORD_PROBABILITY
    final_weights[[phones[-1] for phones in WORD_PHONES.values()]] = 1
    initial_weights[0] = final_weights[0] = 1
    within_word_weights = torch.diag(1 - final_weights[:-1], 1)
    transition_weights = torch.outer(final_weights, initial_weights) + within_word_weights
    transition_weights[0, 0] = 0
    return PhoneGraph(initial_weights, transition_weights, final_weights)


def build_numerator_graphs(transcripts: list[list[str]]) -> tuple[Tensor, PhoneGraph]:
    """Returns each transcript's padded phone sequence with optional silences, and its graph."""
    sequences = [
        [0, *(phone for word in words for phone in (*WORD_PHONES[word], 0))]
        for words in transcripts
    ]
    state_count = max(map(len, sequences))
    phones = torch.tensor(
        [sequence + [0] * (state_count - len(sequence)) for sequence in sequences]
    )
    states = torch.arange(state_count)
    last_states = torch.tensor([[len(sequence) - 1] for sequence in sequences])
    is_valid = states <= last_states
    distances = states - states[:, None]
    skips_silence = (distances == 2) & (phones.roll(-1, 1) == 0)[..., None]
    has_transition = ((distances == 1) | skips_silence) & is_valid[:, None]
    is_initial = (states < 2) & is_valid
    is_final = (states >= last_states - 1) & is_valid
    return phones, PhoneGraph(is_initial.double(), has_transition.double(), is_final.double())


def compute_log_likelihood(probabilities: Tensor, graph: PhoneGraph, row_counts: Tensor) -> Tensor:
    """Runs the forward algorithm, and returns the total log probability of each example.

    `probabilities` has the axes (example, row, state, 2): the forward pdf and the self-loop pdf.
    """
    entry_weights = graph.initial_weights
    alpha = 0
    alphas, scales = [], []
    for forward_pdf, self_loop_pdf in zip(*(pdf.unbind(1) for pdf in probabilities.unbind(3))):
        alpha = entry_weights * forward_pdf + alpha * self_loop_pdf
        scales.append(alpha.sum(1, keepdim=True).detach() + 1e-200)
        alpha = alpha / scales[-1]
        alphas.append(alpha)
        entry_weights = (alpha[:, None] @ graph.transition_weights)[:, 0]
    last_rows = (row_counts - 1, torch.arange(len(row_counts)))
    final_probabilities = (torch.stack(alphas)[last_rows] * graph.final_weights).sum(1)
    log_scales = torch.stack(scales).log().cumsum(0)[last_rows][:, 0]
    return (final_probabilities + 1e-200).log() + log_scales


def compute_loss(network: Tdnnf, batch: list[Example]) -> Tensor:
    row_counts = torch.tensor(
        [math.ceil(len(example.features) / SUBSAMPLING_FACTOR) for example in batch]
    )
    # Padding to a multiple of 4 rows limits the number of kernel shapes. Edge frames are
    # repeated, as in Kaldi.
    frame_count = SUBSAMPLING_FACTOR * (4 * math.ceil(row_counts.max() / 4) - 1) + 1
    input_times = np.arange(-CONTEXT, frame_count + CONTEXT)
    output_times = range(0, frame_count, SUBSAMPLING_FACTOR)
    features = np.stack([example.features.take(input_times, 0, mode="clip") for example in batch])
    classes = np.stack([example.frame_classes.take(output_times, mode="clip") for example in batch])
    scores = network(torch.from_numpy(features))
    probabilities = scores.softmax(2).double().unflatten(2, (-1, 2))

    phones, graphs = build_numerator_graphs([example.labels for example in batch])
    phone_indexes = phones[:, None, :, None].expand(-1, scores.shape[1], -1, 2)
    excluded_classes = torch.where(phones == 0, SPEECH, SILENCE)
    is_excluded = torch.from_numpy(classes)[..., None] == excluded_classes[:, None]
    penalties = torch.where(is_excluded, 1e-3, 1)[..., None]
    numerator = compute_log_likelihood(
        probabilities.gather(2, phone_indexes) * penalties, graphs, row_counts
    )
    denominator = compute_log_likelihood(probabilities, build_denominator_graph(), row_counts)
    lm_log_probability = math.log(WORD_PROBABILITY) * sum(len(example.labels) for example in batch)
    # The regularisers are the numerator's likelihood, as in CTC, and an L2 penalty on the scores.
    loss = (denominator - numerator).sum() - lm_log_probability - 0.1 * numerator.sum()
    return loss / len(batch) + 0.01 * scores.square().mean()
