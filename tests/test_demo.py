"""End-to-end recognition with the bundled demo model."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import soxr

import nnet3c
from nnet3c.cli.demo import CLIP_PATH
from nnet3c.formats.model_directory import DEMO_DIRECTORY
from support.kaldi_decoding import transcribe_with_kaldi
from support.scoring import parse_reference_word
from tests.helpers import DATA

# The synthesiser input has "thank you" at the position of [unk].
REFERENCE = "turn left go forward four two seven [unk] stop"
SAMPLES, SAMPLE_RATE = soundfile.read(CLIP_PATH, dtype="float32")


@pytest.fixture(scope="module")
def recognizer():
    return nnet3c.Recognizer("demo")


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_demo_prints_partial_results_words_compiler_summary_and_speed(cli, recognizer):
    outcome = cli("demo")
    assert (outcome.status, outcome.err) == (0, "")
    partial_lines, word_lines, compiler_lines, speed_lines = map(
        str.splitlines, outcome.out.split("\n\n")
    )
    texts = [line.split(" s  ")[1] for line in partial_lines[1:]]
    assert texts[-1] == REFERENCE
    assert sum(REFERENCE.startswith(f"{text} ") for text in texts) > 3
    expected = [[word.word, f"{word.start:.2f}"] for word in recognizer.transcribe(CLIP_PATH).words]
    assert [line.split()[:2] for line in word_lines[1:]] == expected
    assert any("before optimisation" in line for line in compiler_lines)
    assert "times real time" in speed_lines[0]


def test_model_directory_is_under_3_mb_and_needs_no_default_settings(caplog):
    assert (
        sum(path.stat().st_size for path in DEMO_DIRECTORY.rglob("*") if path.is_file())
        <= 3_000_000
    )
    nnet3c.Recognizer("demo")
    assert nnet3c.compile(nnet3c.load("demo")).frame_subsampling_factor == 3
    # A warning about assumed settings lists them as --name=value.
    assert not [message for message in caplog.messages if "--" in message]


@pytest.mark.parametrize(
    "command",
    [
        ("info",),
        ("explain",),
        ("init", "copy.mdl"),
        ("compute", CLIP_PATH, "scores.npy"),
        ("decode", CLIP_PATH),
    ],
    ids=lambda command: command[0],
)
def test_commands_accept_demo_as_model_name(cli, command):
    by_name, by_path = (cli(command[0], model, *command[1:]) for model in ("demo", DEMO_DIRECTORY))
    assert by_name.status == 0
    assert by_name.out.replace(str(DEMO_DIRECTORY), "demo") == by_path.out.replace(
        str(DEMO_DIRECTORY), "demo"
    )


def test_local_path_named_demo_takes_precedence(cli, tmp_path, recognizer):
    shutil.copy(DATA / "tiny.mdl", "demo")
    assert nnet3c.load("demo").inputs == {"input": 2}
    (tmp_path / "demo").unlink()
    (tmp_path / "demo").mkdir()
    outcome = cli("decode", "demo", CLIP_PATH)
    assert outcome.status == 1
    assert f"shadows the bundled model of that name, which is {DEMO_DIRECTORY}" in outcome.err
    assert REFERENCE in cli("demo").out


def test_decode_prints_reference_text(cli):
    assert cli("decode", "demo", CLIP_PATH).out == f"{REFERENCE}\n"


@pytest.mark.parametrize("sample_rate", [8000, 16000, 44100])
@pytest.mark.parametrize("gain", [1, 0.02])
def test_text_is_independent_of_sample_rate_and_gain(recognizer, sample_rate, gain):
    samples = gain * soxr.resample(SAMPLES, SAMPLE_RATE, sample_rate)
    assert recognizer.transcribe(samples, sample_rate).text == REFERENCE


def test_word_intervals_cover_signal_energy(recognizer):
    is_in_word = np.zeros(len(SAMPLES), bool)
    for word in recognizer.transcribe(CLIP_PATH).words:
        is_in_word[round(word.start * SAMPLE_RATE) : round(word.end * SAMPLE_RATE)] = True
    assert np.sum(SAMPLES[is_in_word] ** 2) > 0.99 * np.sum(SAMPLES**2)
    assert is_in_word.mean() < 0.9


@pytest.mark.parametrize("amplitude", [0, 1e-4, 0.1])
def test_silence_and_noise_give_no_words(recognizer, amplitude):
    noise = amplitude * np.random.default_rng(0).standard_normal(10 * SAMPLE_RATE)
    assert recognizer.transcribe(noise, SAMPLE_RATE).text == ""


def test_trailing_silence_ends_utterance(recognizer):
    stream = recognizer.stream(SAMPLE_RATE)
    samples = np.tile(np.pad(SAMPLES, (0, 2 * SAMPLE_RATE)), 2)
    blocks = np.array_split(samples, 77)
    texts = [utterance.text for block in blocks for utterance in stream.push(block)]
    assert len(texts) >= 2
    assert " ".join(filter(None, texts)) == f"{REFERENCE} {REFERENCE}"
    assert stream.finish().text == ""


def test_human_speech_is_recognised(recognizer, shared):
    clips = sorted((shared / "speech/fsdd").glob("*.wav"))
    matches = [recognizer.transcribe(clip).text == parse_reference_word(clip) for clip in clips]
    assert np.mean(matches) >= 0.8


def test_best_path_matches_kaldi(kaldi, tmp_path):
    """Random noisy segments are often misrecognised, which exercises close path costs."""
    rng = np.random.default_rng(0)
    clips = [CLIP_PATH]
    for index in range(20):
        segment = SAMPLES[rng.integers(len(SAMPLES) - SAMPLE_RATE) :][: 2 * SAMPLE_RATE]
        clips.append(tmp_path / f"{index}.wav")
        soundfile.write(
            clips[-1], segment + rng.normal(0, 0.002 * index, len(segment)), SAMPLE_RATE
        )
    expected = transcribe_with_kaldi(kaldi, DEMO_DIRECTORY, clips)
    recognizer = nnet3c.Recognizer("demo", mbr=False, lm_scale=1, endpointing=False)
    assert [recognizer.transcribe(clip).text for clip in clips] == expected
    assert expected[0] == REFERENCE


def test_words_and_times_match_vosk(recognizer):
    vosk = pytest.importorskip("vosk")
    vosk_recognizer = vosk.KaldiRecognizer(vosk.Model(str(DEMO_DIRECTORY)), SAMPLE_RATE)
    vosk_recognizer.SetWords(True)
    vosk_recognizer.AcceptWaveform(soundfile.read(CLIP_PATH, dtype="int16")[0].tobytes())
    expected = json.loads(vosk_recognizer.FinalResult())["result"]
    words = recognizer.transcribe(CLIP_PATH).words
    assert [word.word for word in words] == [word["word"] for word in expected] == REFERENCE.split()
    times = [[word["start"], word["end"]] for word in expected]
    np.testing.assert_allclose([word[1:3] for word in words], times, atol=0.01)
