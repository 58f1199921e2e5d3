"""Channels are averaged, unless one would cancel another."""

import numpy as np
import soundfile
from numpy.testing import assert_array_equal

import nnet3c
from nnet3c.formats.audio import convert_to_mono
from tests import toy_model

SAMPLES = toy_model.synthesize_pcm(toy_model.SENTENCE) // 2


def test_independent_channels_are_averaged():
    channels = np.random.default_rng(0).integers(-9000, 9000, (4000, 2), np.int16)
    assert_array_equal(convert_to_mono(channels), channels.mean(axis=1))


def test_an_inverted_channel_is_negated():
    assert_array_equal(
        convert_to_mono(np.column_stack([SAMPLES, -SAMPLES, SAMPLES, -SAMPLES])), SAMPLES
    )


def test_inverted_stereo_decodes_with_any_input_type(tmp_path):
    noise = np.random.default_rng(0).integers(-300, 300, (len(SAMPLES), 2), np.int16)
    stereo, recognizer = (
        np.column_stack([SAMPLES, -SAMPLES]) + noise,
        nnet3c.Recognizer(toy_model.MODEL),
    )
    soundfile.write(path := tmp_path / "inverted.wav", stereo, toy_model.RATE)
    transcript, stream = recognizer.transcribe(stereo), recognizer.stream()
    push_results = [
        result for block in np.array_split(stereo, 701) for result in stream.push(block)
    ]
    assert transcript.text == toy_model.SENTENCE
    assert (
        [*push_results, *stream.finish()] == list(transcript) == list(recognizer.transcribe(path))
    )
