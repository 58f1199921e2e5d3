"""Kaldi's online pitch features, computed by kaldi-native-fbank."""

from pathlib import Path
from typing import Any

import kaldi_native_fbank as knf
import numpy as np

from nnet3c.arrays import Floats
from nnet3c.errors import Error
from nnet3c.formats.audio import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from nnet3c.formats.kaldi.option_file import OptionFile

# Each table maps Kaldi's option name to the library's attribute and, for a number, its safe bounds.
_SIGNED_BOUNDS = (-1e6, 1e6)
_FRAME_OPTIONS = {
    "sample-frequency": ("samp_freq", MIN_SAMPLE_RATE, MAX_SAMPLE_RATE),
    "frame-shift": ("frame_shift_ms", 1, 100),
    "frame-length": ("frame_length_ms", 5, 500),
    "preemphasis-coefficient": ("preemph_coeff", 0, 1),
    "snip-edges": ("snip_edges",),
}
_PITCH_OPTIONS = {
    "min-f0": ("min_f0", 20, 200),
    "max-f0": ("max_f0", 201, 2000),
    "soft-min-f0": ("soft_min_f0", 0, 20),
    "penalty-factor": ("penalty_factor", 0, 100),
    "delta-pitch": ("delta_pitch", 1e-3, 1),
    "nccf-ballast": ("nccf_ballast", 0, 1e9),
    "nccf-ballast-online": ("nccf_ballast_online",),
    "lowpass-cutoff": ("lowpass_cutoff", 100, 1e5),
    "lowpass-filter-width": ("lowpass_filter_width", 1, 100),
    "upsample-filter-width": ("upsample_filter_width", 1, 100),
    "resample-frequency": ("resample_freq", 1000, 1e5),
    "max-frames-latency": ("max_frames_latency", 0, 1000),
    "recompute-frame": ("recompute_frame", 0, 1e6),
}
_PITCH_PROCESSING_OPTIONS = {
    "pitch-scale": ("pitch_scale", *_SIGNED_BOUNDS),
    "pov-scale": ("pov_scale", *_SIGNED_BOUNDS),
    "pov-offset": ("pov_offset", *_SIGNED_BOUNDS),
    "delta-pitch-scale": ("delta_pitch_scale", *_SIGNED_BOUNDS),
    "delta-pitch-noise-stddev": ("delta_pitch_noise_stddev", 0, 1),
    "normalization-left-context": ("normalization_left_context", 0, 200),
    "normalization-right-context": ("normalization_right_context", 0, 200),
    "delta-window": ("delta_window", 1, 50),
    "delay": ("delay", 0, 50),
    "add-pov-feature": ("add_pov_feature",),
    "add-normalized-log-pitch": ("add_normalized_log_pitch",),
    "add-delta-pitch": ("add_delta_pitch",),
    "add-raw-log-pitch": ("add_raw_log_pitch",),
}
_IGNORED_PITCH_PREFIXES = ("frames-per-chunk", "simulate-first-pass-online")
_MAX_FILTER_SECONDS = 2
"""Bounds the delay from the window, the lags and the resampling filter, for all valid options."""
RESTART_FRAME_COUNT, OVERLAP_FRAME_COUNT = 6_000, 1_000
"""The library's pitch tracker retains all frames, so it is restarted to bound its memory."""


def _apply_options(options: OptionFile, table: dict[str, Any], target: Any) -> None:
    """Sets the attribute of `target` for each option of `table` that is in `options`."""
    getters: Any = {bool: options.get_boolean, int: options.get_integer, float: options.get_float}
    for name, (attribute, *bounds) in table.items():
        if name in options:
            default = getattr(target, attribute)
            setattr(target, attribute, getters[type(default)](name, default, *bounds))


def _read_options(path: Path | None, sample_rate: int, shift_ms: float) -> tuple[Any, Any]:
    """Returns the library's options for pitch extraction and for its post-processing."""
    extraction_table = _FRAME_OPTIONS | _PITCH_OPTIONS
    keys = {*extraction_table, *_PITCH_PROCESSING_OPTIONS}
    options = OptionFile.read(path, keys, _IGNORED_PITCH_PREFIXES)
    extraction, processing = knf.PitchExtractionOptions(), knf.ProcessPitchOptions()
    _apply_options(options, extraction_table, extraction)
    _apply_options(options, _PITCH_PROCESSING_OPTIONS, processing)
    processing.delta_pitch_noise_stddev = 0  # The library's noise is not repeatable.
    if (extraction.samp_freq, extraction.frame_shift_ms) != (sample_rate, shift_ms):
        cause = (
            f"The pitch options have --sample-frequency={extraction.samp_freq:g} and "
            f"--frame-shift={extraction.frame_shift_ms:g}, unlike the other features."
        )
        remedy = f"Set --sample-frequency={sample_rate} and --frame-shift={shift_ms:g}."
        raise Error(cause, remedy, str(path))
    nyquist = min(extraction.resample_freq, sample_rate) / 2
    if extraction.lowpass_cutoff >= nyquist:
        cause = f"--lowpass-cutoff is {extraction.lowpass_cutoff:g}; expected below {nyquist:g}."
        remedy = "Keep it below half of --sample-frequency and of --resample-frequency."
        raise Error(cause, remedy, str(path))
    if not processing.dim:
        cause = "Every --add-* option is false; expected at least one pitch feature."
        raise Error(cause, "Set one, such as --add-pov-feature, to true.", str(path))
    return extraction, processing


class PitchOptions:
    """The validated pitch options. The library aborts the process on some invalid values."""

    def __init__(self, path: Path | None, sample_rate: int, shift_ms: float) -> None:
        self.extraction, self.processing = _read_options(path, sample_rate, shift_ms)
        self.dim = int(self.processing.dim)
        self.max_delay: int = (
            int(_MAX_FILTER_SECONDS * 1000 / shift_ms)
            + self.extraction.max_frames_latency
            + self.processing.normalization_right_context
        )
        """The number of frames by which the pitch can lag the other features."""
        # Without snip_edges, the library reads out of bounds at the start of each block.
        # So it always snips, and the tracker pads the samples instead.
        extraction = self.extraction
        self.snip_edges, extraction.snip_edges = extraction.snip_edges, True
        rate = extraction.resample_freq
        max_lag = int(rate / extraction.min_f0 + extraction.upsample_filter_width / 2)
        size, shift = (int(rate * ms / 1000) for ms in (extraction.frame_length_ms, shift_ms))
        self.window_size = round(size * sample_rate / rate)
        self.first_start = round((shift // 2 - (size + max_lag) // 2) * sample_rate / rate)
        """Without `snip_edges`, the first sample of frame 0, which is centred with its lags."""

    def create_tracker(self, base_dim: int, samples_per_shift: int) -> "PitchTracker":
        return PitchTracker(self, base_dim, samples_per_shift)


class PitchTracker:
    """Appends pitch to one stream's frames, which it delays until their pitch is available."""

    def __init__(self, options: PitchOptions, base_dim: int, samples_per_shift: int) -> None:
        self._options = options
        self._samples_per_shift = samples_per_shift
        self._sample_count = 0
        self._delayed_frames: Floats = np.zeros((0, base_dim), np.float32)
        self._restart_tracker(np.zeros(0, np.float32), 0)

    def append_pitch(self, frames: Floats, samples: Floats, is_final: bool) -> Floats:
        """Takes a step's `frames` and its `samples` without dither. Returns the complete frames."""
        if not self._options.snip_edges:
            samples = self._pad_edges(samples, is_final)
        self._push_samples(samples)
        if is_final:
            self._tracker.input_finished()
        frames, start = np.concatenate([self._delayed_frames, frames]), self._next_frame
        count = max(min(len(frames), self._tracker.num_frames_ready - start), 0)
        rows = [self._tracker.get_frame(start + index) for index in range(count)]
        pitch = np.array(rows, np.float32).reshape(count, self._options.dim)
        self._delayed_frames = frames[count:]
        self._next_frame += count
        if self._next_frame > RESTART_FRAME_COUNT and not is_final:
            first_sample = (self._next_frame - OVERLAP_FRAME_COUNT) * self._samples_per_shift
            overlap = np.concatenate(self._sample_blocks)[first_sample:]
            self._restart_tracker(overlap, OVERLAP_FRAME_COUNT)
        return np.hstack([frames[:count], pitch])

    def _restart_tracker(self, samples: Floats, next_frame: int) -> None:
        self._next_frame = next_frame
        self._sample_blocks: list[Floats] = []
        self._tracker = knf.OnlinePitch(self._options.extraction, self._options.processing)
        self._push_samples(samples)

    def _push_samples(self, samples: Floats) -> None:
        self._sample_blocks.append(samples.copy())
        self._tracker.accept_waveform(self._options.extraction.samp_freq, samples.data)

    def _pad_edges(self, samples: Floats, is_final: bool) -> Floats:
        """Adds the zeros that give the frames of --snip-edges=false."""
        first_start, shift = self._options.first_start, self._samples_per_shift
        start, end = self._sample_count, self._sample_count + len(samples)
        self._sample_count = end
        left_count = max(-first_start, 0) if len(samples) and not start else 0
        frame_count = (end + shift // 2) // shift
        last_end = first_start + (frame_count - 1) * shift + self._options.window_size
        right_count = max(last_end - end, 0) if is_final and frame_count else 0
        return np.pad(samples[max(first_start - start, 0) :], (left_count, right_count))
