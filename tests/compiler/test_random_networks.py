"""Compares random networks with a naive evaluator. NNET3C_SEEDS=2000 tests more seeds."""

import os

import numpy as np
import pytest

import nnet3c
from nnet3c.compiler import PASSES, check_program
from nnet3c.compiler.streaming import StreamOptions, plan_stream
from tests.helpers import BACKENDS, assert_close, create_noise, stream_in_blocks
from tests.naive import RandomNetwork

SEEDS = range(int(os.environ.get("NNET3C_SEEDS", "60")))


def create_random_options(seed):
    rng = np.random.default_rng([seed, 1])
    return {
        "frames_per_chunk": int(rng.choice([1, 2, 3, 5, 8, 12, 24, 50])),
        "frame_subsampling_factor": int(rng.choice([1, 1, 2, 3])),
        "extra_left_context_initial": int(rng.choice([0, 0, 4])),
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_streamed_output_equals_whole_utterance_for_any_chunk_and_push_sizes(seed):
    reference = RandomNetwork(seed)
    rng = np.random.default_rng(seed)
    frames = create_noise(seed, rng.integers(1, 120), reference.dim)
    ivector = create_noise(seed + 1, reference.dim)
    ivector_arguments = {"ivector": ivector} if reference.has_ivector else {}
    model = nnet3c.compile(
        reference.network, backend=BACKENDS[seed % 2], **create_random_options(seed)
    )
    split_points = np.sort(rng.integers(0, len(frames) + 1, rng.integers(0, 30)))

    streamed_rows = stream_in_blocks(model, frames, split_points, **ivector_arguments)

    assert_close(streamed_rows, reference.evaluate(model, frames, [ivector] * 200, whole=True))
    np.testing.assert_array_equal(streamed_rows, model.run(frames, **ivector_arguments))


@pytest.mark.parametrize("seed", SEEDS)
def test_optional_future_and_changing_ivectors_follow_kaldis_rules_under_any_passes(seed):
    reference = RandomNetwork(seed, optional_future=True)
    rng = np.random.default_rng(seed)
    options = {**create_random_options(seed), "extra_right_context": int(rng.choice([0, 0, 3]))}
    passes = PASSES if seed % 3 else [name for name in PASSES if rng.random() < 0.5]
    frames, online_ivectors = (
        create_noise(seed, 130, reference.dim),
        create_noise(seed + 1, 300, reference.dim),
    )
    ivector_arguments = (
        {"online_ivectors": online_ivectors, "online_ivector_period": 1}
        if reference.has_ivector
        else {}
    )
    model = nnet3c.compile(reference.network, backend=BACKENDS[seed % 2], passes=passes, **options)
    chunk_ivectors = online_ivectors[
        model.frames_per_chunk + model.right_context :: model.frames_per_chunk
    ]

    assert_close(
        model.run(frames, **ivector_arguments), reference.evaluate(model, frames, chunk_ivectors)
    )
    check_program(plan_stream(reference.network, StreamOptions(**options)).compile(passes))


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_batched_stream_output_equals_single_stream_output(seed):
    """Streams begin and end at different times, through both batched interfaces."""
    reference = RandomNetwork(seed, optional_future=True)
    rng = np.random.default_rng(seed)
    backend = BACKENDS[seed % 2]
    model = nnet3c.compile(
        reference.network, backend=backend, extra_right_context=0, **create_random_options(seed)
    )
    batch = model.batch(capacity=7)
    open_streams = {}

    def assert_outputs_match(slots, list_outputs, batch_outputs, row_counts, run_single_stream):
        for slot, list_output, padded_output, row_count in zip(
            slots, list_outputs, batch_outputs, row_counts, strict=True
        ):
            expected = run_single_stream(slot)
            assert_close(list_output, expected, 0)
            assert_close(padded_output[:row_count], expected, 0)
            assert not padded_output[row_count:].any()

    for step in range(25):
        for slot in batch.open(rng.integers(0, 8 - len(open_streams))):
            open_streams[slot] = model.stream(), model.stream()
        slots = [slot for slot in open_streams if rng.random() < 0.8]
        frames = create_noise(step, 7, rng.integers(0, 30), reference.dim)
        ivectors = (
            create_noise(step, 7, reference.dim) if reference.has_ivector else np.full(7, None)
        )
        ivector_arguments = ivectors[slots] if reference.has_ivector else None
        list_outputs = model.push(
            [open_streams[slot][0] for slot in slots], frames[slots], ivector_arguments
        )
        assert_outputs_match(
            slots,
            list_outputs,
            *batch.push(slots, frames[slots], ivector_arguments),
            lambda slot, frames=frames, ivectors=ivectors: open_streams[slot][1].push(
                frames[slot], ivectors[slot]
            ),
        )
        finished_slots = [slot for slot in open_streams if rng.random() < 0.15]
        list_outputs = model.finish([open_streams[slot][0] for slot in finished_slots])
        assert_outputs_match(
            finished_slots,
            list_outputs,
            *batch.finish(finished_slots),
            lambda slot: open_streams.pop(slot)[1].finish(),
        )
