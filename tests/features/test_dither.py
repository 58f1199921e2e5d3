"""Dither: Kaldi's distribution and default, but repeatable."""

import kaldi_native_fbank as knf
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal

import nnet3c
from tests import toy_model
from tests.features.helpers import create_options, extract_frames


def create_model(directory, dither_option):
    model = toy_model.copy_model(directory)
    config = model / "conf/mfcc.conf"
    config.write_text(config.read_text().replace("--dither=0", dither_option))
    return model


def extract_silence(recognizer):
    return recognizer.front_end.create_frame_stream(toy_model.RATE).extract_frames(
        [np.zeros(toy_model.RATE)]
    )


def test_overlapping_frames_have_independent_noise(tmp_path):
    """With noise added to the samples, frames that overlap by 96% would be almost equal."""
    frames = extract_frames(create_options(tmp_path, "fbank", "--frame-shift=1"), np.zeros(16_000))
    deviations = frames - frames.mean(axis=0)
    assert abs(np.corrcoef(deviations[1:].ravel(), deviations[:-1].ravel())[0, 1]) < 0.05


@pytest.mark.parametrize("rate", [8000, 16_000, 48_000])
@pytest.mark.parametrize(("config_text", "stddev"), [("", 1), ("--dither=3", 3)])
def test_zeros_have_the_feature_distribution_of_per_frame_dither(
    config_text, stddev, rate, tmp_path
):
    reference_options = knf.FbankOptions()
    reference_options.frame_opts.dither = stddev
    reference = knf.OnlineFbank(reference_options)
    reference.accept_waveform(16_000, [0.0] * 16_000 * 30)
    expected = np.array([*map(reference.get_frame, range(reference.num_frames_ready))])
    actual = extract_frames(
        create_options(tmp_path, "fbank", config_text), np.zeros(30 * rate), rate
    )
    assert_allclose(actual.mean(axis=0), expected.mean(axis=0), atol=0.15)
    assert_allclose(actual.std(axis=0), expected.std(axis=0), rtol=0.2)


@pytest.mark.parametrize(
    ("dither_option", "dither", "expected_dither"),
    [("", None, 1), ("--dither=0", None, 0), ("--dither=2", None, 2), ("", 0, 0), ("", 4, 4)],
)
def test_the_caller_overrides_the_model_which_overrides_the_default(
    dither_option, dither, expected_dither, tmp_path
):
    actual = nnet3c.Recognizer(create_model(tmp_path, dither_option), dither=dither)
    expected = nnet3c.Recognizer(toy_model.MODEL, dither=expected_dither)
    assert_array_equal(extract_silence(actual), extract_silence(expected))
    assert np.ptp(extract_silence(actual), axis=0).any() == bool(expected_dither)


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
@pytest.mark.parametrize("block_size", [333, 50_001])
def test_a_dithered_result_is_independent_of_block_size(rate, block_size):
    recognizer = nnet3c.Recognizer(toy_model.MODEL, dither=1000)
    samples = toy_model.synthesize_pcm(toy_model.SENTENCE, rate=rate)
    stream = recognizer.stream(rate)
    blocks = np.split(samples, range(block_size, len(samples), block_size))
    actual = [result for block in blocks for result in stream.push(block)] + stream.finish()
    assert actual == recognizer.transcribe(samples, rate)


def test_compute_uses_the_models_dither(cli, tmp_path):
    soundfile.write(audio := tmp_path / "zeros.wav", np.zeros(toy_model.RATE), toy_model.RATE)
    model = create_model(tmp_path, "")
    scores = []
    for index, directory in enumerate([model, model, toy_model.MODEL]):
        assert cli("compute", directory, audio, tmp_path / f"{index}.npy").status == 0
        scores.append(np.load(tmp_path / f"{index}.npy"))
    assert_array_equal(scores[0], scores[1])
    assert np.abs(scores[0] - scores[2]).max() > 1


def test_a_negative_dither_in_the_model_is_refused(tmp_path):
    with pytest.raises(nnet3c.Error, match=r"mfcc.conf:3.*dither"):
        nnet3c.Recognizer(create_model(tmp_path, "--dither=-1"))
