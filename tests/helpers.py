"""Paths, data builders and assertions that the tests share."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from nnet3c.loading import parse_network_files

ROOT = Path(__file__).parent.parent
CONFIGS = ROOT / "configs"
DATA = ROOT / "tests" / "data"
SHARED = Path(os.environ.get("NNET3C_SHARED", ROOT.parent / "shared"))
BACKENDS = ["numpy", "native"]


def parse_network(config, seed=0):
    return parse_network_files([(Path("test.config"), config.encode())], seed)


def format_layer(name, component_type, options, source):
    return (
        f"component name={name} type={component_type}Component {options}\n"
        f"component-node name={name} component={name} input={source}\n"
    )


def create_noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=1e-4):
    """Asserts that the largest error is at most `tolerance` times max(1, max(|expected|))."""
    assert actual.shape == expected.shape
    assert actual.dtype == np.float32
    error = np.abs(actual - expected).max(initial=0) / np.abs(expected).max(initial=1)
    assert error <= tolerance


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def import_kaldi_io():
    """Imports kaldi_native_io on demand, because GPU machines run tests without it."""
    return pytest.importorskip("kaldi_native_io")


def read_table(specifier):
    """Reads a table of matrices with kaldi_native_io, which is independent of nnet3c."""
    with import_kaldi_io().SequentialFloatMatrixReader(specifier) as reader:
        return {key: value.copy() for key, value in reader}


def write_table(specifier, arrays):
    kaldi_io = import_kaldi_io()
    has_vectors = next(iter(arrays.values())).ndim == 1
    writer_class = kaldi_io.FloatVectorWriter if has_vectors else kaldi_io.FloatMatrixWriter
    with writer_class(specifier) as writer:
        for key, array in arrays.items():
            writer.write(key, array)
    return specifier


def run_program(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, check=False, **options)
    output = (process.stdout + process.stderr).decode(errors="replace")
    assert process.returncode == 0, output[-2000:]
    return process.stdout


def stream_in_blocks(model, frames, split_indexes, **ivector):
    stream = model.stream()
    outputs = [stream.push(block, **ivector) for block in np.split(frames, split_indexes)]
    return np.concatenate([*outputs, stream.finish()])
