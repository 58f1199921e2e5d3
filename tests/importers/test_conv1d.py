import numpy as np
import pytest

import nnet3c
from nnet3c.compiler import check_program
from nnet3c.compiler.streaming import StreamOptions, plan_stream
from tests.helpers import BACKENDS, assert_close, create_noise, stream_in_blocks
from tests.importers.conv1d_cases import Conv1dCase


@pytest.mark.parametrize("seed", range(40))
def test_streams_and_batches_match_the_definition_for_any_push_sizes(seed):
    case = Conv1dCase(seed)
    rng = np.random.default_rng(seed)
    x = case.x[0]
    frames_per_chunk = int(rng.integers(1, 20))
    x = x[: rng.integers(1, 6)] if seed % 5 == 0 and case.padding != "same" else x
    network = nnet3c.conv1d(
        case.to_weight_layout(case.weights), case.bias, *case.options, length=len(x)
    )
    check_program(plan_stream(network, StreamOptions(frames_per_chunk)).compile())
    model = nnet3c.compile(network, frames_per_chunk, backend=BACKENDS[seed % 3 == 0])
    expected = case.compute_expected(x)
    for _ in range(2):  # The second stream reuses the first one's memory.
        split_points = np.sort(rng.integers(0, len(x), 4))
        assert_close(stream_in_blocks(model, x, split_points), expected)
    batch = model.batch(1)
    for _ in range(2):
        slots = batch.open(1)
        parts = batch.push(slots, x[None]), batch.finish(slots)
        assert_close(np.concatenate([rows[0, : count[0]] for rows, count in parts]), expected)


def test_causal_convolution_has_no_latency():
    model = nnet3c.compile(
        nnet3c.conv1d(create_noise(0, 3, 2, 5), dilation=300, padding="causal"), 1
    )
    stream = model.stream()
    assert [len(stream.push(frame[None])) for frame in create_noise(1, 4, 2)] == [1] * 4
    assert len(stream.finish()) == 0


def test_strided_same_padding_requires_and_enforces_length():
    weights = create_noise(0, 3, 2, 5)
    with pytest.raises(nnet3c.Error, match="length="):
        nnet3c.conv1d(weights, stride=2, padding="same")
    stream = nnet3c.compile(nnet3c.conv1d(weights, stride=2, padding="same", length=10)).stream()
    stream.push(create_noise(1, 9, 2))
    with pytest.raises(nnet3c.Error, match="has 9 frames; its padding is for 10"):
        stream.finish()
    stream.push(create_noise(1, 1, 2))
    assert len(stream.finish()) == 5
    model = nnet3c.compile(nnet3c.conv1d(weights[:2], stride=2, padding="same"))
    assert len(model.run(create_noise(1, 9, 2))) == 5


def test_extra_left_context_is_rejected():
    with pytest.raises(nnet3c.Error, match="pads with zeros"):
        nnet3c.compile(nnet3c.conv1d(create_noise(0, 3, 2, 5)), extra_left_context_initial=2)


def test_saving_as_kaldi_model_is_rejected(tmp_path):
    with pytest.raises(nnet3c.Error, match="not made of Kaldi's components"):
        nnet3c.save(nnet3c.conv1d(create_noise(0, 3, 2, 5)), tmp_path / "conv.raw")
    assert not list(tmp_path.iterdir())
