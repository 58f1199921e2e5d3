import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Tests run in parallel processes.

import contextlib
import io
import signal
from collections import namedtuple

import pytest
from hypothesis import settings

import nnet3c
from nnet3c.cli import main
from support import peers
from tests import toy_model
from tests.helpers import ROOT, SHARED

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A run in the background ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Subprocesses import this checkout from any working directory, even if it is not installed.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

CommandResult = namedtuple("CommandResult", "status out err")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared or $NNET3C_SHARED")
    return SHARED


@pytest.fixture(scope="session")
def kaldi():
    if not (peers.KALDI_BIN_DIRECTORY / "kaldi-looped").exists():
        pytest.skip("needs real Kaldi: python -m support.peers")
    return peers.KALDI_BIN_DIRECTORY


def require_model(language, model_directory):
    if not model_directory.is_dir():
        pytest.skip(f"needs the trained {language} model: python -m support.peers")
    return model_directory


@pytest.fixture(scope="session")
def korean():
    return require_model("Korean", peers.KOREAN_MODEL_DIRECTORY)


@pytest.fixture(scope="session")
def english():
    return require_model("English", peers.ENGLISH_MODEL_DIRECTORY)


@pytest.fixture(scope="session")
def breton():
    return require_model("Breton", peers.BRETON_MODEL_DIRECTORY)


@pytest.fixture(scope="session")
def recognizer():
    return nnet3c.Recognizer(toy_model.MODEL)


@pytest.fixture
def cli():
    """Returns a function that runs `nnet3c` in this process, which must end in SystemExit."""

    def run_command(*arguments):
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        with (
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.raises(SystemExit) as exit_info,
        ):
            main([str(argument) for argument in arguments])
        texts = (stream.buffer.getvalue().decode(errors="replace") for stream in (out, err))
        return CommandResult(exit_info.value.code or 0, *texts)

    return run_command
