"""Sends signals to subprocesses. Each test waits for an event, never for a fixed time."""

import gzip
import io
import json
import os
import signal
import struct
import subprocess
import sys
import threading
import weakref
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import soundfile

from nnet3c.asr.stream import RecognitionStream
from nnet3c.corpus import generate
from nnet3c.formats.kaldi.writer import Writer
from support.wavenet_loop import create_random_weights
from tests import toy_model
from tests.helpers import DATA, create_noise, read_table, write_table
from tests.toy_model import MODEL

if os.name != "posix":
    pytest.skip("needs POSIX signals", allow_module_level=True)

TIMEOUT_SECONDS = 300
SAMPLES = toy_model.synthesize_pcm("two wonder . drei 넷")
RAW_AUDIO = SAMPLES.tobytes()
# arecord does not know the length, and states 2 GiB.
ARECORD_HEADER = (
    struct.pack("<4sI4s", b"RIFF", 2**31 + 36, b"WAVE")
    + struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, toy_model.RATE, 2 * toy_model.RATE, 2, 16)
    + struct.pack("<4sI", b"data", 2**31)
)
EXPECTED_TEXT = "two wonder\ndrei 넷\n"


@pytest.fixture(autouse=True)
def recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("talk.wav", SAMPLES, toy_model.RATE)
    soundfile.write("short.wav", toy_model.synthesize_pcm("two"), toy_model.RATE)


@pytest.fixture
def start_decode():
    """Starts `decode` in its own process group, with standard input left open."""
    with ExitStack() as stack:

        def start_process(*arguments, stderr=subprocess.PIPE, wrapper=()):
            command = [*wrapper, sys.executable, "-m", "nnet3c", "decode", MODEL, *arguments]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
            process = subprocess.Popen(command, bufsize=0, start_new_session=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_process


@pytest.fixture
def signal_after_first_utterance(monkeypatch):
    """Raises SIGTERM in this process, in the block after the one that ends "two wonder"."""
    push = RecognitionStream.push
    ended_streams = set()
    test_ended = threading.Event()

    def push_and_signal(stream, samples):
        if stream in ended_streams:
            monkeypatch.setattr(RecognitionStream, "push", push)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            test_ended.wait(TIMEOUT_SECONDS)  # Stops a job's thread from finishing the file.
        if (transcript := push(stream, samples)).text == "two wonder":
            ended_streams.add(stream)
        return transcript

    monkeypatch.setattr(RecognitionStream, "push", push_and_signal)
    yield
    test_ended.set()


def encode_audio(audio_format):
    soundfile.write(file := io.BytesIO(), SAMPLES, toy_model.RATE, format=audio_format)
    return file.getvalue()


def send_audio(process, data):
    """Returns once the last utterance has a partial result, with the pipe still open."""
    process.stdin.write(data)
    assert any("partial: drei" in line.decode() for line in process.stderr)


def stop_process(process, signal_number):
    os.killpg(process.pid, signal_number)
    return process.wait(TIMEOUT_SECONDS)


@pytest.mark.parametrize(
    ("signal_name", "suffix", "data"),
    [
        pytest.param("SIGINT", "txt", ARECORD_HEADER + RAW_AUDIO, id="SIGINT-wav"),
        pytest.param("SIGTERM", "jsonl", RAW_AUDIO, id="SIGTERM-raw"),
        pytest.param("SIGHUP", "srt", encode_audio("MP3"), id="SIGHUP-mp3"),
    ],
)
def test_signal_ends_blocked_input_like_end_of_file(
    cli, monkeypatch, start_decode, signal_name, suffix, data
):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert cli("decode", MODEL, "-", "-o", f"expected.{suffix}").status == 0
    process = start_decode("-", "-o", f"actual.{suffix}")
    send_audio(process, data)
    process.send_signal(signal.Signals[signal_name])  # `timeout` sends it twice.
    assert stop_process(process, signal.Signals[signal_name]) == 0
    actual = Path(f"actual.{suffix}").read_text("utf-8")
    assert actual == Path(f"expected.{suffix}").read_text("utf-8")
    assert "넷" in actual


def test_output_command_outlives_ctrl_c(start_decode):
    process = start_decode("-", "-o", "| gzip -c > out.gz")
    send_audio(process, RAW_AUDIO)
    assert stop_process(process, signal.SIGINT) == 0
    assert gzip.decompress(Path("out.gz").read_bytes()).decode() == EXPECTED_TEXT


def test_results_are_written_after_the_terminal_closes(start_decode):
    controller, terminal = os.openpty()
    process = start_decode("-", "-o", "out.txt", stderr=terminal)
    os.close(terminal)
    process.stdin.write(RAW_AUDIO)
    with open(controller, "rb", buffering=0) as controller_file:
        terminal_output = b""
        while b"drei" not in terminal_output:
            terminal_output += controller_file.read(4096)
    assert stop_process(process, signal.SIGHUP) == 0
    assert Path("out.txt").read_text("utf-8") == EXPECTED_TEXT


def test_second_run_is_rejected_until_the_first_is_killed(cli, start_decode):
    process = start_decode("-", "-o", "out.txt")
    send_audio(process, RAW_AUDIO)
    os.symlink("out.txt", "link.txt")
    for flags in (["-o", "out.txt"], ["-o", "link.txt", "--overwrite"], ["--lattices=out.txt"]):
        status, _, err = cli("decode", MODEL, "short.wav", *flags)
        assert (status, "Another run" in err) == (1, True)
    stop_process(process, signal.SIGKILL)
    assert "unfinished run" in cli("decode", MODEL, "short.wav", "-o", "out.txt").err
    assert Path("out.txt.partial").read_text() == "two wonder\n"
    assert cli("decode", MODEL, "short.wav", "-o", "out.txt", "--overwrite").status == 0
    assert [path.name for path in Path().glob("*out*")] == ["out.txt"]


def test_runs_can_share_an_output_directory_and_nohup_is_respected(cli, start_decode):
    process = start_decode("-", "-f", "jsonl", "--output-dir=out", wrapper=["nohup"])
    send_audio(process, RAW_AUDIO)
    process.send_signal(signal.SIGHUP)
    assert cli("decode", MODEL, "short.wav", "--output-dir=out").status == 0
    process.communicate(RAW_AUDIO * 2, TIMEOUT_SECONDS)
    assert json.loads(Path("out/-.jsonl").read_bytes())["text"].count("넷") == 3
    assert Path("out/short.txt").read_text() == "two\n"


def test_ctrl_c_during_a_blocked_read_keeps_finished_files(start_decode):
    os.mkfifo("blocked.wav")
    process = start_decode("short.wav", "blocked.wav", "-o", "out.txt")
    with open("blocked.wav", "wb"):  # Returns once the process has opened it too.
        assert stop_process(process, signal.SIGINT) == 130
    assert b"--resume" in process.stderr.read()
    assert Path("out.txt.partial").read_text() == "short two\n"


@pytest.mark.parametrize(
    ("flags", "partial_name", "partial_text", "name"),
    [
        (["-o", "out.txt"], "out.txt.partial", "short two\ntalk two wonder\n", "out.txt"),
        (["--output-dir=."], "talk.txt.partial", "two wonder\n", "talk.txt"),
    ],
)
def test_interrupted_file_keeps_finished_utterances_and_resumes(
    cli, signal_after_first_utterance, flags, partial_name, partial_text, name
):
    command = ["decode", MODEL, "short.wav", "talk.wav", *flags]
    status, _, err = cli(*command)
    assert (status, partial_name in err, Path(name).exists()) == (143, True, False)
    assert "unfinished run" in cli(*command).err
    assert Path(partial_name).read_text() == partial_text
    assert cli(*command, "--resume").status == 0
    assert Path(name).read_text("utf-8") == partial_text[:-1] + " drei 넷\n"
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize("output_format", ["text", "jsonl", "ctm", "srt", "vtt"])
def test_interrupted_file_prints_finished_utterances(
    cli, signal_after_first_utterance, output_format, jobs
):
    status, out, _ = cli("decode", MODEL, "talk.wav", "-f", output_format, "--jobs", jobs)
    assert (status, "wonder" in out, "drei" in out) == (143, True, False)


@pytest.mark.parametrize("is_discarded", [False, True])
def test_interrupted_compute_keeps_only_complete_entries(cli, monkeypatch, is_discarded):
    write_table("ark:feats.ark", {key: create_noise(0, 9, 2) for key in "abc"})
    write_token = Writer.write_token

    def signal_after_second_key(writer, token, **options):
        write_token(writer, token, **options)
        if token == "b" and is_discarded:  # An exception cannot leave a weak reference's callback.
            weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
        elif token == "b":
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Writer, "write_token", signal_after_second_key)
    assert cli("compute", DATA / "tiny.mdl", "feats.ark", "ark:out").status == 143
    assert list(read_table("ark:out.partial")) == ["a"]


@pytest.mark.parametrize("name", ["out.npy", "out.wav"])
def test_interrupted_generation_leaves_a_readable_file(cli, monkeypatch, name):
    weights = create_random_weights(0, [1, 2], 8, 12, 256)
    np.savez("weights.npz", **weights)
    np.save("conditioning.npy", create_noise(0, 2 * generate.BLOCK_SIZE, *weights["Bh"].shape))
    command = ["generate", "weights.npz", name, "--conditioning=conditioning.npy"]
    read_block = generate._read_block

    def signal_at_second_block(name, start):
        if start:
            signal.raise_signal(signal.SIGHUP)
        return read_block(name, start)

    def read_samples(path):
        return (np.load(path) if name == "out.npy" else soundfile.read(path)[0]).tolist()

    with monkeypatch.context() as patch:
        patch.setattr(generate, "_read_block", signal_at_second_block)
        assert cli(*command).status == 129
    assert "unfinished run" in cli(*command).err
    partial_samples = read_samples(f"{name}.partial")
    assert cli(*command, "--overwrite").status == 0
    assert partial_samples == read_samples(name)[: generate.BLOCK_SIZE]
