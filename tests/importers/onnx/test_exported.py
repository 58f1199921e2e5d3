"""Models from PyTorch's two exporters, made by data/make.py."""

import json
from pathlib import Path

import numpy as np
import pytest

import nnet3c
from tests.helpers import BACKENDS, assert_close, create_noise
from tests.importers.onnx.graphs import OnnxRuntimeReference, assert_matches_reference

DATA = Path(__file__).parent / "data"
# The time axes of the input and of the output.
TIME_AXES = {
    "tcn": (2, 2),
    "separable": (2, 2),
    "cnn-gru": (1, 1),
    "lstm": (1, 1),
    "deep-speech": (2, 1),
    "conformer-module": (2, 2),
    "learned-state": (0, 0),
}
FILES = sorted(DATA.glob("*.onnx"))
CAUSAL_FILES = [path for path in FILES if not path.name.startswith(("deep", "conformer"))]


def create_reference(path):
    return OnnxRuntimeReference(path, *TIME_AXES[path.name.partition(".")[0]])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_stream_matches_onnx_runtime_for_any_chunk_size_and_length(path, backend):
    network = nnet3c.load(path)
    expected = create_reference(path)
    for frames_per_chunk in (1, 7, 24) if backend == "numpy" else (8,):
        model = nnet3c.compile(network, frames_per_chunk, backend=backend)
        assert_matches_reference(model, expected, (1, 2, 3, 4, 5, 8, 9, 61))


@pytest.mark.parametrize("path", CAUSAL_FILES, ids=lambda path: path.stem)
def test_causal_model_has_no_right_context_or_mask(path):
    model = nnet3c.compile(nnet3c.load(path), 4, backend="numpy")
    assert (model.right_context, model._layout.validity_mask) == (0, None)
    assert len(model.stream().push(create_noise(0, 4, 6))) == 4 // model.frame_subsampling_factor


def test_batched_streams_may_have_different_lengths():
    path = DATA / "deep-speech.script.onnx"
    model = nnet3c.compile(nnet3c.load(path), 8)
    expected = create_reference(path)
    utterances = [create_noise(length, length, 6) for length in (3, 16, 29)]
    streams = [model.stream() for _ in utterances]
    for frames, *parts in zip(utterances, model.push(streams, utterances), model.finish(streams)):
        assert_close(np.concatenate(parts), expected(frames))


def test_commands_accept_onnx_file(cli, tmp_path):
    path = DATA / "separable.dynamo.onnx"
    frames = create_noise(0, 30, 6)
    info = json.loads(cli("info", path, "--json", "--time-axis=-1").out)
    assert (info["inputs"], info["outputs"]) == ({"input": 6}, {"output": 3})
    assert (info["right_context"], info["frame_subsampling_factor"]) == (0, 4)
    assert cli("advise", path, "--round=5", "--time-axis=2").out.startswith("8\n")
    assert "a prologue of" in cli("explain", path, "--frames-per-chunk=4").out
    np.save(tmp_path / "in.npy", frames)
    assert cli("compute", path, tmp_path / "in.npy", tmp_path / "out.npy", "--check").status == 0
    assert_close(np.load(tmp_path / "out.npy"), create_reference(path)(frames))
    result = cli("compute", path, tmp_path / "in.npy", tmp_path / "no.npy", "--time-axis=3")
    assert result.status == 1
    assert "time_axis is 3, but the input is x [" in result.err
