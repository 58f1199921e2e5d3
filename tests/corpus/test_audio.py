"""`decode` and `compute` give identical output for audio with --jobs, --ray and --resume."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose

import nnet3c
from nnet3c.corpus.audio import AudioReader
from nnet3c.formats.kaldi.wav_scp import Recording
from tests import toy_model
from tests.helpers import read_table
from tests.toy_model import MODEL

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")

TEXTS = ["two wonder . drei 넷", "<b>& two", "", "oh oh two", "drei", "넷 . . two", "wonder"]
COMMAND = [sys.executable, "-m", "nnet3c"]
DECODE = ["decode", MODEL, "wav.scp", "--allow-commands"]
DECODE_SEGMENTS = ["decode", MODEL, "--wav-scp=long.scp", "--segments=segments", "--allow-commands"]
RUNS = {
    "jsonl": [*DECODE, "-f", "jsonl", "-o", "out/a", "--lattices=out/b", "--word-table=out/c"],
    "directory": [*DECODE, "-f", "srt", "--output-dir=out"],
    "segments": [*DECODE_SEGMENTS, "-f", "vtt", "-o", "out/a"],
    "compute": ["compute", MODEL, "wav.scp", "ark,scp:out/a,out/b", "--allow-commands"],
}


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    """Writes wav.scp. If the file `crash` exists, entry 4 removes it and kills its reader."""
    monkeypatch.chdir(tmp_path)
    lines = []
    for index, text in enumerate(TEXTS):
        soundfile.write(f"{index}.wav", toy_model.synthesize_pcm(text, noise=0.05), toy_model.RATE)
        crash_command = "rm crash 2>/dev/null && kill -9 $PPID;" if index == 4 else ""
        lines.append(f"u{index} {crash_command} echo {index} >> read; cat {index}.wav |\n")
    Path("wav.scp").write_text("".join(lines))
    soundfile.write(
        "long.wav", toy_model.synthesize_pcm(" . ".join(["two drei"] * 4)), toy_model.RATE
    )
    Path("long.scp").write_text("talk cat long.wav |\n")
    Path("segments").write_text("".join(f"c{n} talk {3.3 * n} {3.3 * n + 2}\n" for n in range(4)))
    Path("out").mkdir()


def read_and_clear_outputs():
    outputs = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    shutil.rmtree("out")
    Path("out").mkdir()
    return outputs


def run_serially(cli, run_name):
    assert cli(*RUNS[run_name]).status == 0
    Path("read").unlink(missing_ok=True)
    return read_and_clear_outputs()


@pytest.mark.parametrize("run_name", RUNS)
def test_output_is_independent_of_job_count(run_name, cli):
    expected = run_serially(cli, run_name)
    assert cli(*RUNS[run_name], "--jobs=3").status == 0
    assert read_and_clear_outputs() == expected


def test_missing_file_is_reported_with_parallel_jobs(cli):
    status, out, err = cli("decode", MODEL, "4.wav", "missing.wav", "6.wav", "--jobs=2")
    assert (status, out, "error: missing.wav: No such" in err) == (1, "4 drei\n6 wonder\n", True)


@pytest.mark.parametrize("run_name", ["jsonl", "directory", "compute"])
def test_killed_run_resumes_without_repeating_items(run_name, cli):
    expected = run_serially(cli, run_name)
    Path("crash").touch()
    assert subprocess.run([*COMMAND, *RUNS[run_name]], check=False).returncode == -signal.SIGKILL
    assert "other options" in cli(*RUNS[run_name], "--resume", "--acoustic-scale=0.9").err
    result = cli(*RUNS[run_name], "--resume", "--jobs=2")
    assert (result.status, "4 are already done" in result.err) == (0, True)
    assert read_and_clear_outputs() == expected
    assert [Path("read").read_text().count(str(index)) for index in range(4)] == [1] * 4


def test_resumed_subtitles_have_one_header_and_continuous_numbering(cli, monkeypatch):
    expected = run_serially(cli, "segments")
    original_open = AudioReader.open

    def open_or_interrupt(reader, recording):
        if recording.key == "c2":
            signal.raise_signal(signal.SIGINT)
        return original_open(reader, recording)

    with monkeypatch.context() as patch:
        patch.setattr(AudioReader, "open", open_or_interrupt)
        assert "with --resume" in cli(*RUNS["segments"]).err
    with open("out/a.partial", "ab") as file:
        file.write(b"3\n00:00:06.900 --> 00:")
    assert cli(*RUNS["segments"], "--resume").status == 0
    assert read_and_clear_outputs() == expected
    assert b"\n4\n00:00:10" in expected["a"]


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra `ray`")
def test_local_ray_retries_the_item_of_a_killed_worker(cli):
    arguments = [*DECODE, "-f", "jsonl", "--lattices=out/b"]
    expected = cli(*arguments).out.encode(), read_and_clear_outputs()
    Path("crash").touch()
    stdout = subprocess.check_output([*COMMAND, *arguments, "--ray=local", "--jobs=2"])
    assert (stdout, read_and_clear_outputs()) == expected
    assert not Path("crash").exists()


def test_closing_the_reader_aborts_a_read_in_progress():
    reader = AudioReader(allow_commands=False)
    with reader.open(Recording("long", "long.wav", "long.wav")) as audio:
        next(audio.blocks)
        reader.close()
        with pytest.raises(nnet3c.Error, match="ended"):
            next(audio.blocks)


def test_compute_on_audio_matches_scores_from_kaldi_features_and_ivectors(cli):
    soundfile.write("clip.flac", toy_model.synthesize_pcm(toy_model.SENTENCE), toy_model.RATE)
    soundfile.write("short.wav", np.zeros(100), toy_model.RATE)
    status, _, err = cli("compute", MODEL, "short.wav", "clip.flac", "ark:out/a")
    assert (status, "short.wav: The audio is shorter than one frame" in err) == (1, True)
    expected = nnet3c.compile(nnet3c.load(MODEL)).run(
        toy_model.load_reference_arrays()["mfcc"],
        online_ivectors=toy_model.load_reference_arrays()["ivectors"],
        online_ivector_period=10,
    )
    assert_allclose(read_table("ark:out/a")["clip"], expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([MODEL / "am/final.mdl", "0.wav", "out/a.npy"], "audio needs a model directory"),
        ([MODEL, "0.wav", "out/a.npy", "--ivectors=ark:iv"], "not audio"),
        ([MODEL, "0.wav", "1.wav"], "not a valid table specifier"),
        ([MODEL, "wav.scp", "ark:0.wav"], "would destroy"),
        ([MODEL, "wav.scp", "ark,scp:out/a,wav.scp"], "would destroy"),
        ([MODEL, "0.wav", f"ark:{MODEL}/am/final.mdl"], "would destroy"),
    ],
)
def test_compute_rejects_invalid_arguments_with_audio(arguments, message, cli):
    result = cli("compute", *arguments)
    assert (result.status, message in result.err) == (1, True), result.err
