"""The audio on which the advisor times a recognizer."""

from itertools import islice

import numpy as np
import pytest
import soundfile

import nnet3c
from nnet3c.advisor import workload


def write_noise(path, seconds, rate=8000):
    rng = np.random.default_rng(list(path.name.encode()))
    samples = rng.integers(-3000, 3000, round(seconds * rate), np.int16)
    soundfile.write(path, samples, rate)
    return samples


def test_long_audio_is_split_at_pauses_without_change(tmp_path):
    samples = write_noise(tmp_path / "a.wav", 25)
    pause_times = [2, 7, 16]  # The first would end a segment that is too short.
    for seconds in pause_times:
        samples[8000 * seconds - 800 : 8000 * seconds + 800] = 0
    soundfile.write(tmp_path / "a.wav", np.stack([samples, samples], axis=1), 8000)
    speech = workload.read_speech([str(tmp_path / "a.wav")], 60)
    segments = list(islice(workload.generate_stream_audio(speech), 3))
    assert np.cumsum(list(map(len, segments))) / 8000 == pytest.approx([7, 16, 25], abs=0.1)
    np.testing.assert_array_equal(np.concatenate(segments), samples)


def test_each_repetition_of_a_clip_has_its_own_speed():
    speech = workload.read_speech([workload.BUNDLED_CLIP] * 3, 100)
    lengths = [len(samples) for samples in islice(workload.generate_stream_audio(speech), 100)]
    assert (speech.paths, len(set(lengths))) == ([workload.BUNDLED_CLIP], 100)
    assert lengths == pytest.approx([soundfile.info(workload.BUNDLED_CLIP).frames] * 100, rel=0.09)


def test_reading_stops_at_the_duration_limit(tmp_path):
    paths = [tmp_path / f"{index}.wav" for index in range(5)]
    for path in paths:
        write_noise(path, 40, rate=1000)
    speech = workload.read_speech(list(map(str, paths)), 60)
    assert (len(speech.paths), speech.seconds) == (2, 60)


def test_files_are_converted_to_the_rate_of_most_of_the_audio(tmp_path):
    write_noise(tmp_path / "a.wav", 1, rate=44100)
    write_noise(tmp_path / "b.flac", 3)
    speech = workload.read_speech([str(tmp_path / "a.wav"), str(tmp_path / "b.flac")], 60)
    assert (speech.sample_rate, speech.seconds) == (8000, 4)


def test_audio_that_is_too_short_is_rejected(tmp_path):
    write_noise(tmp_path / "a.wav", 0.5)
    with pytest.raises(nnet3c.Error, match=r"lasts 0\.50 s; expected at least 1 s"):
        workload.read_speech([str(tmp_path / "a.wav")], 60)
