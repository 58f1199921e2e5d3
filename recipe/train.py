"""Trains the network from a flat start."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from recipe.augment import Augmenter, Clip, Example
from recipe.loss import compute_loss
from recipe.network import Tdnnf


class Stage(NamedTuple):
    step_count: int
    fast_speech_probability: float
    """The fraction of examples that are time-compressed and tightly trimmed."""


STAGES = (Stage(3200, 0.0), Stage(1200, 0.45))
WARMUP_STEPS = 50
DECAY_STEPS = 1500
FROZEN_BATCH_NORM_STEPS = 500
"""Batches are sorted by length, so their statistics differ. The last steps use fixed ones."""
BATCH_SIZE = 48
BATCHES_PER_SORT = 40
SOURCE_WEIGHTS = {"espeak": 10, "flite": 24, "john": 18, "ljspeech": 12, "cori": 5, "kokoro": 31}


def generate_batches(
    clips_by_source: dict[str, list[Clip]], augmenter: Augmenter
) -> Iterator[list[Example]]:
    """Yields an endless sequence of batches, each with examples of similar length."""
    rng = augmenter.rng
    clip_lists = [clips_by_source[source_name] for source_name in SOURCE_WEIGHTS]
    probabilities = np.array([*SOURCE_WEIGHTS.values()]) / sum(SOURCE_WEIGHTS.values())
    while True:
        examples = []
        example_count = BATCHES_PER_SORT * BATCH_SIZE
        for source_index in rng.choice(len(clip_lists), example_count, p=probabilities):
            candidates = clip_lists[source_index]
            clip_count = rng.choice(3, p=[0.03, 0.85, 0.12])
            clips = [candidates[index] for index in rng.integers(len(candidates), size=clip_count)]
            is_long = sum(len(clip.spectra) for clip in clips) > 150
            examples.append(augmenter.create_example(clips[:1] if is_long else clips))
        examples.sort(key=lambda example: len(example.features))
        for batch_index in rng.permutation(BATCHES_PER_SORT):
            yield examples[BATCH_SIZE * batch_index :][:BATCH_SIZE]


def create_optimizers(network: Tdnnf) -> tuple[torch.optim.Optimizer, ...]:
    """Returns Muon for the matrices of the factorised layers, and AdamW for other parameters."""
    hidden_matrices = [
        parameter
        for module in (network.linears, network.layers)
        for parameter in module.parameters()
        if parameter.ndim > 1
    ]
    other_parameters = [
        parameter
        for parameter in network.parameters()
        if all(parameter is not matrix for matrix in hidden_matrices)
    ]
    return (
        torch.optim.Muon(hidden_matrices, 4e-3, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_parameters, 4e-3, (0.9, 0.98), weight_decay=0.1),
    )


def train_stage(network: Tdnnf, batches: Iterator[list[Example]], step_count: int) -> None:
    def compute_learning_rate_scale(step: int) -> float:
        return min((step + 1) / WARMUP_STEPS, 1, (step_count - step) / DECAY_STEPS)

    optimizers = create_optimizers(network)
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, compute_learning_rate_scale)
        for optimizer in optimizers
    ]
    losses = []
    for step in range(1, step_count + 1):
        network.train(step < step_count - FROZEN_BATCH_NORM_STEPS)
        network.zero_grad()
        loss = compute_loss(network, next(batches))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 5)
        for optimizer, scheduler in zip(optimizers, schedulers):
            optimizer.step()
            scheduler.step()
        losses.append(loss.item())
        if step % 200 == 0:
            print(f"step {step} of {step_count}: loss {np.mean(losses[-200:]):.3f}", flush=True)


def train_network(clips_by_source: dict[str, list[Clip]]) -> Tdnnf:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    augmenters = [
        Augmenter(np.random.default_rng(seed), stage.fast_speech_probability)
        for seed, stage in enumerate(STAGES)
    ]
    stage_batches = [generate_batches(clips_by_source, augmenter) for augmenter in augmenters]
    sample_features = [
        example.features for _ in range(BATCHES_PER_SORT) for example in next(stage_batches[0])
    ]
    network = Tdnnf(torch.from_numpy(np.concatenate(sample_features)))
    for stage, batches in zip(STAGES, stage_batches):
        train_stage(network, batches, stage.step_count)
    return network
