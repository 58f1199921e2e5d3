"""Features and i-vectors against real Kaldi's, and the conversion of sample types."""

import av
import kaldi_native_fbank as knf
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal

import nnet3c
from nnet3c.features import pitch
from nnet3c.features.cmvn import CmvnOptions
from nnet3c.features.network_inputs import compute_offline_inputs
from nnet3c.features.options import FeatureOptions
from nnet3c.features.pipeline import FrontEnd
from nnet3c.formats.audio import convert_to_mono, open_audio
from nnet3c.formats.kaldi.ivector import read_extractor
from nnet3c.formats.model_directory import FeatureFiles, ModelDirectory
from tests import toy_model
from tests.features.helpers import extract_frames, read_options

CLIP = toy_model.synthesize_pcm(toy_model.SENTENCE)


def compute_frames(
    samples, feature_type="mfcc", config=toy_model.MODEL / "conf/mfcc.conf", add_pitch=False
):
    return extract_frames(read_options(feature_type, config, add_pitch, dither=0), samples)


def test_a_files_features_and_online_ivectors_are_kaldis(tmp_path):
    soundfile.write(tmp_path / "clip.flac", CLIP, toy_model.RATE)
    directory = ModelDirectory.from_path(toy_model.MODEL)
    with open_audio(tmp_path / "clip.flac") as audio:
        utterance = FrontEnd(directory, nnet3c.load(directory.model_path)).compute_utterance(audio)
    assert_allclose(utterance.frames, toy_model.load_reference_arrays()["mfcc"], atol=5e-3)
    assert_allclose(
        utterance.online_ivectors, toy_model.load_reference_arrays()["ivectors"], atol=1e-3
    )
    assert utterance.online_ivector_period == 10


def test_filter_banks_are_kaldis(tmp_path):
    (config := tmp_path / "fbank.conf").write_text("--window-type=hamming\n--snip_edges=false\n")
    assert_allclose(
        compute_frames(CLIP[:16000], "fbank", config),
        toy_model.load_reference_arrays()["fbank"],
        atol=2e-3,
    )


def test_pitch_is_kaldis():
    errors = np.abs(
        compute_frames(CLIP, add_pitch=True)[:, 13:] - toy_model.load_reference_arrays()["pitch"]
    )
    assert np.mean(errors < 1e-3) > 0.98
    assert errors.max() < 0.0101  # Where two lags tie, one step of the lag.


def test_pitch_without_snipped_edges_has_the_reference_alignment(tmp_path):
    """The reference takes one block and is not flushed, so that it stays within its buffers."""
    times = np.arange(3 * toy_model.RATE) / toy_model.RATE
    samples = (9000 * np.sin(2 * np.pi * (150 * times + 8 * np.sin(5 * times)))).astype(np.int16)
    extraction, processing = knf.PitchExtractionOptions(), knf.ProcessPitchOptions()
    extraction.snip_edges, processing.add_raw_log_pitch = False, True
    reference = knf.OnlinePitch(extraction, processing)
    reference.accept_waveform(toy_model.RATE, samples.tolist())
    expected = np.array([reference.get_frame(index)[-1] for index in range(200)])
    (config := tmp_path / "mfcc.conf").write_text("--snip-edges=false\n")
    (pitch_config := tmp_path / "pitch.conf").write_text(
        "--snip-edges=false\n--add-raw-log-pitch\n"
    )
    options = FeatureOptions(FeatureFiles("mfcc", config, True, pitch_config, None, None))
    actual = extract_frames(options, samples)[:200, -1]
    assert np.mean(np.abs(actual - expected) < 1e-3) > 0.98


def test_restarting_the_pitch_tracker_loses_no_frame(monkeypatch):
    times = np.arange(8 * toy_model.RATE) / toy_model.RATE
    samples = 0.3 * np.sin(2 * np.pi * (150 * times + 8 * np.sin(5 * times)))
    expected = compute_frames(samples, add_pitch=True)
    monkeypatch.setattr(pitch, "RESTART_FRAME_COUNT", 300)
    monkeypatch.setattr(pitch, "OVERLAP_FRAME_COUNT", 200)
    actual = compute_frames(samples, add_pitch=True)
    assert_array_equal(actual[:, :13], expected[:, :13])
    errors = np.abs(actual - expected)[:, 13:]
    # Measured: the restarted tracker selects a neighbouring lag in 2 of the 798 frames. That moves
    # the log pitch by one step, 0.01, and the voicing feature by up to 0.115.
    assert np.count_nonzero(errors[:, 0] > 1e-3) <= 2
    assert errors[:, 0].max() < 0.12
    assert errors[:, 1:].max() < 0.0101  # An offset of one frame would give 0.04.


def test_online_cmvn_is_kaldis(tmp_path):
    base_config = (toy_model.MODEL / "ivector/online_cmvn.conf").read_text()
    (config := tmp_path / "cmvn.conf").write_text(base_config + "--norm-vars\n--skip-dims=2\n")
    cmvn = CmvnOptions.from_files(toy_model.MODEL / "ivector/global_cmvn.stats", config)
    actual, _ = compute_offline_inputs(cmvn, None, toy_model.load_reference_arrays()["mfcc"])
    assert_allclose(actual, toy_model.load_reference_arrays()["cmvn"], atol=1e-4)


def test_a_text_extractor_equals_the_binary_one():
    binary, text = map(
        read_extractor, (toy_model.MODEL / "ivector/final.ie", toy_model.DATA / "text.ie")
    )
    for expected, actual in zip(binary, text, strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "samples",
    [
        np.array([-32768, 0, 16384], np.int16),
        np.array([-(2**31), 0, 2**30], np.int32),
        np.array([-128, 0, 64], np.int8),
        np.array([0, 128, 192], np.uint8),
        np.array([-1, 0, 0.5], np.float32),
        np.array([[-1, -1], [0.5, -0.5], [1, 0]]),
        [-32768, 0, 16384],
    ],
)
def test_every_sample_type_is_converted_to_the_16_bit_scale(samples):
    assert_array_equal(
        convert_to_mono(samples), np.array([-32768, 0, 16384], np.float32), strict=True
    )


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (CLIP.astype(np.float32), "divide by 32768"),
        (np.array([0, np.nan]), "NaN"),
        (np.zeros((2, 8000)), "samples, channels"),
        (np.zeros(5, complex), "real numbers"),
        ("text", "real numbers"),
    ],
)
def test_ambiguous_samples_are_refused(samples, message):
    with pytest.raises(nnet3c.Error, match=message):
        convert_to_mono(samples)


def test_an_mp3_read_in_blocks_has_no_clicks(tmp_path):
    soundfile.write(path := tmp_path / "clip.mp3", np.tile(CLIP, 3), toy_model.RATE)
    with open_audio(path) as audio:
        actual = np.concatenate([*audio.blocks])[:, 0]
    with av.open(path) as container:
        expected = np.hstack([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert_allclose(actual, expected, atol=1e-6)
