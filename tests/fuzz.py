"""Fuzzes the Kaldi and NumPy parsers. Each input must load or raise nnet3c.Error.

Usage: python -m tests.fuzz COUNT [SEED]. The limits are 5 s of CPU per input and 2 GB of memory.
"""

import io
import os
import random
import re
import resource
import signal
import struct
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import kaldi_native_io
import numpy as np

import nnet3c
from nnet3c.formats.kaldi.option_file import OptionFile
from nnet3c.formats.kaldi.tables import InputTable
from tests.helpers import CONFIGS, DATA, SHARED, create_noise, write_table

BOUNDARY_VALUES = [0, -1, 1, 2, 3, 7, 999, 9999, 10**5, 10**6, 2**31 - 1, -(2**31)]
INVALID_TOKENS = [
    b"nan",
    b"inf",
    b"1e999",
    b"9" * 5000,
    b"",
    b"(" * 999,
    b"[",
    b"]",
    b"\xff",
    b"=",
    b"'",
]


def mutate_bytes(data, rng):
    start, end = sorted(rng.randrange(len(data) + 1) for _ in range(2))
    flipped_byte = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start : start + 1])
    tokens = re.findall(rb"[\w.<>/-]+", data)
    integer = rng.choice(BOUNDARY_VALUES)

    def replace_random_match(pattern, replacement):
        match = rng.choice([*re.finditer(pattern, data, re.DOTALL)] or [re.match(b"", data)])
        return data[: match.start()] + replacement + data[match.end() :]

    return rng.choice([
        lambda: data[:start],
        lambda: data[:start] + rng.randbytes(1) + data[start + 1 :],
        lambda: data[:start] + flipped_byte + data[start + 1 :],
        lambda: data[:start] + data[min(end, start + 40) :],
        lambda: data[:end] + data[start:],
        lambda: replace_random_match(rb"(?<=\x04)...[\x00\xff]", struct.pack("<i", integer)),
        lambda: replace_random_match(rb"(?<![\w.])-?\d+(?![\w.])", b"%d" % integer),
        lambda: replace_random_match(rb"[\w.<>/-]+", rng.choice(INVALID_TOKENS)),
        lambda: replace_random_match(rb"[a-zA-Z<][\w.<>/-]+", rng.choice(tokens or INVALID_TOKENS)),
    ])()  # fmt: skip


def load_network(path):
    network = nnet3c.load(path)
    # A network that loads must also compile and run, or raise nnet3c.Error.
    model = nnet3c.compile(network, 6, backend="numpy", extra_right_context=0)
    model.run(
        create_noise(0, 3, model.input_dim),
        create_noise(0, model.ivector_dim) if model.ivector_dim else None,
    )


def read_option_file(path):
    OptionFile.read(path, ("a", "c")).get_integers("a")


def read_entries(path):
    for _, read_array in InputTable(str(path)):
        read_array()


def generate_seed_inputs(directory):
    """Yields (suffix, contents, parser) for each valid seed input."""
    nnet3c.save(nnet3c.load(DATA / "every-component.config"), directory / "binary.raw")
    models = [directory / "binary.raw", CONFIGS / "tiny.config", *sorted(DATA.glob("*.[cmt]*"))]
    corpus = sorted(SHARED.glob("conformance/[cdl]*/[mn][oe]*"))
    for path in models * max(1, len(corpus) // len(models)) + corpus:
        yield path.suffix, path.read_bytes(), load_network
    matrices = {"a": create_noise(0, 9, 3), "b": create_noise(1, 2, 3)}
    write_table(f"ark,scp:{directory}/binary.ark,{directory}/index.scp", matrices)
    write_table(f"ark,t:{directory}/text.ark", matrices)
    with kaldi_native_io.CompressedMatrixWriter(f"ark:{directory}/compressed.ark") as writer:
        for method in ("kSpeechFeature", "kTwoByteAuto", "kOneByteAuto"):
            writer.write(method, matrices["a"], getattr(kaldi_native_io.CompressionMethod, method))
    with (directory / "index.scp").open("a") as script:
        script.write(f"c {directory}/binary.ark:2[1:3,0:1]\n")
    np.save(directory / "array.npy", matrices["a"])
    for name in ["binary.ark", "text.ark", "compressed.ark", "index.scp", "array.npy"] * (
        1 + len(corpus) // 30
    ):
        yield Path(name).suffix, (directory / name).read_bytes(), read_entries
    yield ".conf", b"--a=1 # b\n--c\n", read_option_file


def raise_timeout(*_):
    # Not an Exception, which a parser might catch.
    raise SystemExit("The input exceeded the timeout of 5 s.")


def main(count, seed=0):
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    signal.signal(signal.SIGVTALRM, raise_timeout)
    sys.stdin = io.TextIOWrapper(io.BytesIO())
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", nnet3c.RandomWeightsWarning)
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as directory_name:
        seed_inputs = list(generate_seed_inputs(Path(directory_name)))
        for case_seed in range(seed, seed + count):
            rng = random.Random(case_seed)
            suffix, data, parse = rng.choice(seed_inputs)
            for _ in range(rng.choice([1, 1, 2, 4])):
                data = mutate_bytes(data, rng)
            path = Path(directory_name, f"input{suffix}")
            path.write_bytes(data)
            signal.setitimer(signal.ITIMER_VIRTUAL, 5)
            try:
                parse(path)
                outcomes["loaded"] += 1
            except nnet3c.Error:
                outcomes["rejected"] += 1
            except (Exception, SystemExit):
                outcomes["failures"] += 1
                print(f"Input {case_seed} ({suffix}):\n{traceback.format_exc(limit=-3)}")
    print(dict(outcomes))
    return outcomes["failures"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
