"""Audio below the model's rate: Kaldi's filter, bandwidth extension, and the warning."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnet3c
from nnet3c.features.bandwidth import create_extension
from nnet3c.features.resample import Upsampler, upsample_block
from tests import toy_model
from tests.features.helpers import create_options, extract_frames

HIGH_RESOLUTION = "--num-mel-bins=40\n--high-freq=7600\n--use-energy=false\n"


def upsample_blocks(blocks, rate):
    upsampler = Upsampler.from_rates(rate, 16_000, max(map(len, blocks)))
    outputs = []
    for index, block in enumerate(blocks, 1):
        upsampler.get_input_buffer()[: len(block)] = block
        output = np.empty(16 * len(block) + 100, np.float32)
        count = upsample_block(upsampler, len(block), index == len(blocks), output)
        outputs.append(output[:count])
    return np.concatenate(outputs)


@pytest.mark.parametrize("rate", [1000, 8000, 11_025, 15_999])
@pytest.mark.parametrize("sample_count", [0, 1, 5, 500])
def test_upsampling_in_any_blocks_evaluates_the_windowed_sinc(rate, sample_count):
    rng = np.random.default_rng(rate)
    samples = rng.standard_normal(sample_count, np.float32)
    output_times = np.arange(-(-sample_count * 16_000 // rate)) * rate / 16_000
    distances = (output_times[:, None] - np.arange(sample_count)).clip(-6, 6)
    expected = (np.sinc(distances) * np.cos(np.pi * distances / 12) ** 2) @ samples
    blocks = np.split(samples, np.sort(rng.choice(500, 99)))
    actual = upsample_blocks(blocks, rate)
    assert_allclose(actual, expected, atol=1e-5)
    assert_array_equal(actual, upsample_blocks([samples], rate))


@pytest.mark.parametrize("rate", [8000, 11_025])
def test_upsampled_audio_has_vosks_path_cost(rate, tmp_path):
    vosk = pytest.importorskip("vosk")
    model = toy_model.copy_model(tmp_path)
    samples = toy_model.synthesize_pcm("two drei", rate=rate, noise=0.05)
    with (model / "conf/mfcc.conf").open("a") as config:
        config.write("--allow-upsample=true\n")

    def compute_cost(sample_rate, pcm):
        recognizer = vosk.KaldiRecognizer(vosk.Model(str(model)), sample_rate)
        recognizer.SetMaxAlternatives(1)
        recognizer.AcceptWaveform(pcm.astype(np.int16).tobytes())
        return json.loads(recognizer.FinalResult())["alternatives"][0]["confidence"]

    upsampled = upsample_blocks([samples], rate)
    expected = compute_cost(rate, samples)
    assert compute_cost(toy_model.RATE, upsampled.round()) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("lifter", [0, 22])
def test_extension_gives_the_conditional_mean_of_the_missing_bins(lifter, tmp_path):
    """The transform from log mel energies to MFCCs is fitted to the feature library's outputs."""
    rng = np.random.default_rng(0)
    samples = rng.normal(0, 0.01, 3 * 16_000)
    options = create_options(
        tmp_path, "mfcc", f"{HIGH_RESOLUTION}--num-ceps=40\n--cepstral-lifter={lifter}"
    )
    mfccs, energies = (
        extract_frames(feature_options, samples).astype(float)
        for feature_options in (options, create_options(tmp_path, "fbank", HIGH_RESOLUTION))
    )
    inverse_transform = np.linalg.lstsq(mfccs, energies)[0]
    mean, variance = mfccs.mean(axis=0), mfccs.var(axis=0) * rng.uniform(0.2, 5, 40)
    covariance = inverse_transform.T * variance @ inverse_transform
    present, missing = slice(30), slice(30, None)  # Bin 30 ends at 4,150 Hz.
    regression = np.linalg.solve(covariance[present, present], covariance[present, missing])
    expected = energies.copy()
    mean_energies = energies.mean(axis=0)
    estimates = mean_energies[missing] + (energies - mean_energies)[:, present] @ regression
    expected[:, missing] = np.maximum(energies[:, missing], estimates)
    moments = np.array([mean, variance + mean**2])
    extension = create_extension(options, moments, 8000)
    actual = extract_frames(options, samples, extension=extension) @ inverse_transform
    assert_allclose(actual, expected, atol=2e-3)
    assert create_extension(options, moments, 15_200) is None


def test_each_upsampled_rate_is_logged_once(caplog):
    recognizer = nnet3c.Recognizer(toy_model.MODEL)
    caplog.clear()
    for rate in (16_000, 44_100, 8000, 6000, 8000, 6000):
        assert (
            recognizer.transcribe(toy_model.synthesize_pcm("drei", rate=rate), rate).text == "drei"
        )
    assert caplog.messages == [
        "Upsampling audio from 8,000 Hz to the model's 16,000 Hz.",
        (
            "Upsampling audio from 6,000 Hz to the model's 16,000 Hz. "
            "It lacks the band from 3,000 to 3,800 Hz, so expect more errors."
        ),
    ]
