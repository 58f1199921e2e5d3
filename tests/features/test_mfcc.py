"""Every option of MFCCs and filter banks, against kaldi-native-fbank."""

import kaldi_native_fbank as knf
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.features.helpers import create_options, extract_frames

# Each row: Kaldi's option, the library's attribute, and the values to draw from.
FRAME_OPTIONS = [
    ("sample-frequency", "samp_freq", [8000, 16_000, 48_000]),
    ("frame-shift", "frame_shift_ms", [10, 3.125, 40]),
    ("frame-length", "frame_length_ms", [25, 19.25, 32, 230]),
    ("snip-edges", "snip_edges", [True, False]),
    ("round-to-power-of-two", "round_to_power_of_two", [True, False]),
    ("remove-dc-offset", "remove_dc_offset", [True, False]),
    ("preemphasis-coefficient", "preemph_coeff", [0.97, 0, 0.5]),
    ("blackman-coeff", "blackman_coeff", [0.42, 0.3]),
    ("window-type", "window_type", "povey hamming hanning rectangular sine blackman".split()),  # noqa: SIM905
]
MEL_OPTIONS = [
    ("num-mel-bins", "num_bins", [17, 23, 40]),
    ("low-freq", "low_freq", [0, 20, 300]),
    ("high-freq", "high_freq", [0, -400, 3700]),
]
ENERGY_OPTIONS = [
    ("use-energy", "use_energy", [True, False]),
    ("energy-floor", "energy_floor", [0, 1e6]),
    ("raw-energy", "raw_energy", [True, False]),
    ("htk-compat", "htk_compat", [True, False]),
]
MFCC_OPTIONS = [
    ("num-ceps", "num_ceps", [1, 13, 17]),
    ("cepstral-lifter", "cepstral_lifter", [0, 22]),
]
FBANK_OPTIONS = [
    ("use-log-fbank", "use_log_fbank", [True, False]),
    ("use-power", "use_power", [True, False]),
]


def compute_reference(options, samples):
    computer = (knf.OnlineMfcc if isinstance(options, knf.MfccOptions) else knf.OnlineFbank)(
        options
    )
    computer.accept_waveform(options.frame_opts.samp_freq, samples.tolist())
    computer.input_finished()
    frames = [*map(computer.get_frame, range(computer.num_frames_ready))]
    return np.array(frames).reshape(-1, computer.dim)


@pytest.mark.parametrize("feature_type", ["mfcc", "fbank"])
@pytest.mark.parametrize("seed", range(40))
def test_random_options_give_the_reference_frames(feature_type, seed, tmp_path):
    rng, is_mfcc = np.random.default_rng([seed, len(feature_type)]), feature_type == "mfcc"
    options = knf.MfccOptions() if is_mfcc else knf.FbankOptions()
    options.frame_opts.dither, config_text = 0, "--dither=0"
    for target, table in [
        (options.frame_opts, FRAME_OPTIONS),
        (options.mel_opts, MEL_OPTIONS),
        (options, ENERGY_OPTIONS + (MFCC_OPTIONS if is_mfcc else FBANK_OPTIONS)),
    ]:
        for name, attribute, values in table:
            setattr(target, attribute, value := values[rng.integers(len(values))])
            config_text += f" --{name}={str(value).lower()}"
    sample_count = int(options.frame_opts.samp_freq * rng.uniform(0.3, 0.9))
    samples = rng.normal(3, np.geomspace(1, 3000, sample_count)).astype(np.int16)
    actual = extract_frames(create_options(tmp_path, feature_type, config_text), samples)
    assert_allclose(actual, compute_reference(options, samples), rtol=2e-4, atol=2e-3)


@pytest.mark.parametrize("snip_edges", [True, False])
@pytest.mark.parametrize("sample_count", [0, 1, 79, 80, 199, 399, 400, 3200, 3280])
def test_a_short_stream_has_the_reference_edges(snip_edges, sample_count, tmp_path):
    options = knf.FbankOptions()
    options.frame_opts.dither, options.frame_opts.snip_edges = 0, snip_edges
    samples = np.random.default_rng(0).integers(-999, 999, sample_count, np.int16)
    config_text = f"--dither=0 --snip-edges={str(snip_edges).lower()}"
    actual = extract_frames(create_options(tmp_path, "fbank", config_text), samples)
    assert_allclose(actual, compute_reference(options, samples), atol=2e-3)
