"""Reads and validates Kaldi's options for MFCCs and filter banks."""

from typing import TYPE_CHECKING

import numpy as np

from nnet3c.errors import Error
from nnet3c.formats.audio import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from nnet3c.formats.kaldi.option_file import OptionFile
from nnet3c.formats.model_config import DITHER_BOUNDS
from nnet3c.formats.model_directory import FeatureFiles

if TYPE_CHECKING:
    from nnet3c.features.pitch import PitchOptions

_COMMON_KEYS = (
    *("sample-frequency", "frame-shift", "frame-length", "snip-edges", "round-to-power-of-two"),
    *("dither", "remove-dc-offset", "preemphasis-coefficient", "window-type", "blackman-coeff"),
    *("num-mel-bins", "low-freq", "high-freq"),
    *("use-energy", "energy-floor", "raw-energy", "htk-compat"),
)
_KEYS_BY_FEATURE_TYPE = {
    "mfcc": {*_COMMON_KEYS, "num-ceps", "cepstral-lifter"},
    "fbank": {*_COMMON_KEYS, "use-log-fbank", "use-power"},
}
# Audio at any rate is resampled, and the other options have no effect on online features.
_IGNORED_PREFIXES = ("allow-", "vtln-", "debug-mel", "max-feature-vectors")
_WINDOW_TYPES = ("povey", "hamming", "hanning", "rectangular", "sine", "blackman")
_SIGNED_BOUNDS = (-1e6, 1e6)


class FeatureOptions:
    """The options of a feature config, with Kaldi's defaults."""

    def __init__(self, files: FeatureFiles, dither: float | None = None) -> None:
        """`dither` overrides the --dither of `files.config`."""
        self.is_mfcc = files.feature_type == "mfcc"
        keys = _KEYS_BY_FEATURE_TYPE[files.feature_type]
        options = OptionFile.read(files.config, keys, _IGNORED_PREFIXES)
        self.dither = options.get_float("dither", 1, *DITHER_BOUNDS) if dither is None else dither
        self._read_frame_options(options)
        self._read_mel_options(options)
        self._read_output_options(options)
        self.pitch: PitchOptions | None = None
        if files.add_pitch:
            from nnet3c.features import pitch  # noqa: PLC0415 - loads kaldi-native-fbank

            self.pitch = pitch.PitchOptions(files.pitch_config, self.sample_rate, self._shift_ms)
        self.dim = self.base_dim + (self.pitch.dim if self.pitch else 0)

    def _read_frame_options(self, options: OptionFile) -> None:
        rate = options.get_float("sample-frequency", 16_000, MIN_SAMPLE_RATE, MAX_SAMPLE_RATE)
        self.sample_rate = int(rate)
        # Kaldi stores the durations as float32, which can change the truncated sample counts.
        self._shift_ms = float(np.float32(options.get_float("frame-shift", 10, 1, 100)))
        length_ms = float(np.float32(options.get_float("frame-length", 25, 5, 500)))
        self.samples_per_shift = int(self.sample_rate * 0.001 * self._shift_ms)
        self.window_size = self.fft_size = int(self.sample_rate * 0.001 * length_ms)
        if options.get_boolean("round-to-power-of-two", True):
            self.fft_size = 1 << (self.window_size - 1).bit_length()
        elif self.fft_size % 2:
            remedy = f"That requires an even frame length, but a frame has {self.fft_size} samples."
            raise options.create_error("round-to-power-of-two", remedy)
        self.snip_edges = options.get_boolean("snip-edges", True)
        self.remove_dc_offset = options.get_boolean("remove-dc-offset", True)
        self.preemphasis = options.get_float("preemphasis-coefficient", 0.97, 0, 1)
        self.blackman_coefficient = options.get_float("blackman-coeff", 0.42, *_SIGNED_BOUNDS)
        self.window_type = options.get_string("window-type", "povey")
        if self.window_type not in _WINDOW_TYPES:
            raise options.create_error("window-type", f"Choose from: {', '.join(_WINDOW_TYPES)}.")

    def _read_mel_options(self, options: OptionFile) -> None:
        self.bin_count = options.get_integer("num-mel-bins", 23, 3, 1000)
        nyquist = self.sample_rate / 2
        low = options.get_float("low-freq", 20, 0, 1e6)
        high = options.get_float("high-freq", 0, *_SIGNED_BOUNDS)
        high = high if high > 0 else nyquist + high
        if not low < high <= nyquist:
            cause = (
                f"The mel bins range from {low:g} to {high:g} Hz; "
                f"expected an increasing range that ends at or below {nyquist:g} Hz."
            )
            raise Error(cause, "Correct --low-freq or --high-freq.", str(options.path))
        self.frequency_range = low, high

    def _read_output_options(self, options: OptionFile) -> None:
        self.use_energy = options.get_boolean("use-energy", self.is_mfcc)
        self.energy_floor = options.get_float("energy-floor", 0, *_SIGNED_BOUNDS)
        self.raw_energy = options.get_boolean("raw-energy", True)
        self.htk_compat = options.get_boolean("htk-compat", False)
        self.use_log = options.get_boolean("use-log-fbank", True)
        self.use_power = options.get_boolean("use-power", True)
        self.lifter = options.get_float("cepstral-lifter", 22, *_SIGNED_BOUNDS)
        cepstrum_count = options.get_integer("num-ceps", 13, 1, 1000)
        if self.is_mfcc and cepstrum_count > self.bin_count:
            cause = (
                f"--num-ceps is {cepstrum_count}, which exceeds --num-mel-bins={self.bin_count}."
            )
            raise Error(cause, "Lower --num-ceps or raise --num-mel-bins.", str(options.path))
        self.base_dim = cepstrum_count if self.is_mfcc else self.bin_count + self.use_energy
        """The number of columns before the pitch features."""
