"""The modes "chunked" and "whole", against Kaldi's nnet3-compute."""

import numpy as np
import pytest

import nnet3c
from tests.data.offline.make import (
    BIDIRECTIONAL,
    CASES,
    DIRECTORY,
    SPEECH_ACTIVITY,
    STORED_COLUMN_COUNT,
    compute_with_kaldi,
    create_arguments,
)
from tests.helpers import BACKENDS, CONFIGS, DATA, assert_close, create_noise, read_table


def compute_table(cli, *arguments):
    result = cli("compute", *arguments)
    assert result.status == 0, result.err
    return read_table(arguments[-1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_output_equals_stored_output_of_nnet3_compute(case, backend, cli, tmp_path):
    config, mode, flags, frame_counts = CASES[case]
    arguments = create_arguments(nnet3c.load(config), frame_counts, tmp_path)
    actual = compute_table(cli, f"--mode={mode}", f"--backend={backend}", *flags, *arguments)
    with np.load(DIRECTORY / "nnet3-compute.npz") as stored:
        assert_close(np.vstack([*actual.values()])[:, :STORED_COLUMN_COUNT], stored[case])


@pytest.mark.parametrize("mode", ["chunked", "whole"])
def test_every_component_equals_nnet3_compute(mode, cli, kaldi, tmp_path):
    arguments = create_arguments(nnet3c.load(DATA / "every-component.txt"), (7, 130), tmp_path)
    expected = compute_with_kaldi(mode, arguments)
    (tmp_path / "out.ark").unlink()
    actual = compute_table(cli, f"--mode={mode}", "--check", *arguments)
    for key, matrix in expected.items():
        assert_close(actual[key], matrix)


@pytest.mark.parametrize(
    ("config", "mode", "should_warn"),
    [
        (SPEECH_ACTIVITY, None, True),
        (SPEECH_ACTIVITY, "looped", False),
        (SPEECH_ACTIVITY, "whole", False),
        (CONFIGS / "tdnn-lstm.config", None, False),
    ],
)
def test_default_mode_warns_only_of_omitted_future_frames(config, mode, should_warn, caplog):
    nnet3c.compile(nnet3c.load(config), backend="numpy", mode=mode)
    assert ("tdnn3.pooling" in caplog.text) == ("optional future" in caplog.text) == should_warn


def test_compute_prints_the_warning(cli, tmp_path):
    arguments = create_arguments(nnet3c.load(SPEECH_ACTIVITY), [5], tmp_path)
    assert "(--mode) to 'whole'" in cli("compute", "--backend=numpy", *arguments).err


@pytest.mark.parametrize("mode", ["chunked", "whole"])
def test_named_outputs_and_empty_utterances(mode):
    network, frames = nnet3c.load(SPEECH_ACTIVITY), create_noise(0, 70, 8)
    model = nnet3c.compile(network, backend="numpy", mode=mode, outputs=["output", "final"])
    expected = nnet3c.compile(network, backend="numpy", mode=mode).run(frames)
    assert_close(model.run(frames)["output"], expected)
    assert model.run(frames[:0])["final"].shape == (0, 3)


def test_invalid_arguments_raise_errors():
    network = nnet3c.load(BIDIRECTIONAL)
    model = nnet3c.compile(network, backend="numpy", mode="whole")
    with pytest.raises(nnet3c.Error, match="needs the complete utterance"):
        model.stream()
    with pytest.raises(nnet3c.Error, match="needs an i-vector"):
        model.run(create_noise(0, 5, 8))
    with pytest.raises(nnet3c.Error, match="frame count is 10,001"):
        model.run(create_noise(0, 10_001, 8), np.zeros(2))
    with pytest.raises(nnet3c.Error, match="extra_left_context is 5"):
        nnet3c.compile(network, extra_left_context=5)
    with pytest.raises(nnet3c.Error, match="no mode named 'all'"):
        nnet3c.compile(network, mode="all")
