"""Data augmentation: filter banks of a clip with a random speaker, room, noise and channel.

Every step operates on power spectra, which is much cheaper than operating on samples.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from recipe.voices import SAMPLE_RATE
from recipe.words import WORD_PHONES

MEL_BIN_COUNT = 32
# The telephone band, so that 8 kHz audio loses no features.
LOW_FREQUENCY, HIGH_FREQUENCY = 60, 3800
FREQUENCIES = np.arange(160) * SAMPLE_RATE / 512
SILENCE, UNCONSTRAINED, SPEECH = range(3)
"""Frame classes, which constrain the alignment to silence or to speech phones."""


class Clip(NamedTuple):
    labels: list[str]
    spectra: np.ndarray
    attenuation_db: np.ndarray
    """The energy of each frame, in dB below the maximum."""

    @staticmethod
    def from_samples(labels: list[str], samples: np.ndarray) -> "Clip":
        spectra = compute_power_spectra(np.pad(samples, 400))
        energy = (spectra / (100 + FREQUENCIES)).sum(1) + 1e-9
        attenuation_db = 10 * np.log10(energy.max() / energy)
        first_frame, last_frame = np.flatnonzero(attenuation_db < 45)[[0, -1]]
        active_frames = slice(first_frame, last_frame + 1)
        normalized_spectra = (spectra[active_frames] / spectra.max()).astype("f4")
        return Clip(labels, normalized_spectra, attenuation_db[active_frames])


class Example(NamedTuple):
    labels: list[str]
    features: np.ndarray
    frame_classes: np.ndarray


def compute_power_spectra(samples: np.ndarray) -> np.ndarray:
    """Returns a spectrum for each frame, with Kaldi's framing, pre-emphasis and Povey window."""
    frames = np.lib.stride_tricks.sliding_window_view(samples[1:] - 0.97 * samples[:-1], 400)[::160]
    return np.abs(np.fft.rfft(frames * np.hanning(400) ** 0.85, 512)[:, : len(FREQUENCIES)]) ** 2


def create_mel_filters(frequencies: np.ndarray) -> np.ndarray:
    centres, step = np.linspace(
        *np.log([700 + LOW_FREQUENCY, 700 + HIGH_FREQUENCY]), MEL_BIN_COUNT + 2, retstep=True
    )
    distances = np.abs(np.log(700 + frequencies)[:, None] - centres[1:-1]) / step
    return np.maximum(1 - distances, 0).astype("f4")


def create_silence(frame_count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros((frame_count, MEL_BIN_COUNT)), np.full(frame_count, SILENCE)


class Augmenter:
    def __init__(self, rng: Generator, fast_speech_probability: float) -> None:
        self.rng = rng
        self.fast_speech_probability = fast_speech_probability
        self.warped_filters = [
            create_mel_filters(FREQUENCIES * self._draw_frequency_warp()) for _ in range(2000)
        ]
        noise_spectra = compute_power_spectra(rng.standard_normal(60 * SAMPLE_RATE))
        noise_power = noise_spectra @ create_mel_filters(FREQUENCIES)
        self.white_noise = noise_power / noise_power.mean(0)

    def create_example(self, clips: list[Clip]) -> Example:
        """Returns the augmented concatenation of `clips`, or only noise if `clips` is empty."""
        rng = self.rng
        is_fast = self.fast_speech_probability > 0 and rng.random() < self.fast_speech_probability
        segments = [create_silence(rng.integers(1, 50) if clips else 100)]
        for clip in clips:
            segments += [self._perturb_speech(clip, is_fast), create_silence(rng.integers(1, 50))]
        power, frame_classes = map(np.concatenate, zip(*segments))
        power = self._add_environment(power)
        peak_power = power.max() if clips else 0.1
        log_power = np.log(power / peak_power + 1e-20) + rng.uniform(14, 28)
        self._mask_frequencies(log_power)

        # A recording may start or end at a speech boundary, inside speech, or in digital silence.
        start, end = 0, len(log_power)
        if clips:
            speech_start, speech_end = len(segments[0][0]), end - len(segments[-1][0])
            start, end = self._draw_crop(end, speech_start, speech_end, is_fast)
        if rng.random() < 0.15:
            log_power[:start] = log_power[end:] = 0
            start, end = 0, len(log_power)

        is_near_speech = np.convolve(frame_classes, np.ones(7), "same") > 0
        frame_classes[(frame_classes == SILENCE) & is_near_speech] = UNCONSTRAINED
        labels = [label for clip in clips for label in clip.labels]
        return Example(labels, log_power[start:end].astype("f4"), frame_classes[start:end])

    def _draw_crop(
        self, frame_count: int, speech_start: int, speech_end: int, is_fast: bool
    ) -> tuple[int, int]:
        """Returns a frame range in which neither, one or both ends are at the speech boundary."""
        start, end = 0, frame_count
        selector = self.rng.random() * (0.6 if is_fast else 1)
        if selector < 0.45:
            start = max(speech_start + self.rng.integers(-4, 3), 0)
        if 0.1 < selector < 0.55:
            end = max(speech_end - self.rng.integers(-5, 3), start + 1)
        return start, end

    def _mask_frequencies(self, log_power: np.ndarray) -> None:
        width = self.rng.integers(4)
        first_bin = self.rng.integers(MEL_BIN_COUNT - 3)
        log_power[:, first_bin : first_bin + width] = log_power.mean(1, keepdims=True)

    def _draw_frequency_warp(self) -> np.ndarray:
        """Returns a scale for each frequency: a vocal tract length, and a shift per formant."""
        shifts = self.rng.uniform(-0.15, 0.15) + self.rng.normal(0, 0.04, 5)
        return np.exp(np.interp(FREQUENCIES, [300, 700, 1400, 2300, 3500], shifts))

    def _draw_curve(self, length: int, spacing: float) -> np.ndarray:
        """Returns `length` values that interpolate standard normal knots `spacing` apart."""
        positions = np.arange(length) / spacing + self.rng.random()
        knot_count = int(length / spacing) + 2
        return np.interp(positions, np.arange(knot_count), self.rng.standard_normal(knot_count))

    def _draw_pattern(self, frame_count: int, frame_spacing: int, bin_spacing: int) -> np.ndarray:
        """Returns a smooth random time-frequency pattern of rank 1."""
        time_curve = self._draw_curve(frame_count, frame_spacing)
        return np.outer(time_curve, self._draw_curve(MEL_BIN_COUNT, bin_spacing))

    def _draw_time_warp(self, clip: Clip, is_fast: bool) -> np.ndarray:
        """Returns the indexes of the frames of `clip` when it is trimmed and changes tempo."""
        rng = self.rng
        trim_threshold_db = rng.uniform(15, 35) if is_fast else rng.uniform(22, 50)
        first_frame, last_frame = np.flatnonzero(clip.attenuation_db < trim_threshold_db)[[0, -1]]
        log_speed = rng.uniform(-0.3, 0.45)
        if is_fast:
            phone_count = sum(len(WORD_PHONES[word]) + 1 for word in clip.labels)
            frame_count = rng.uniform(5, 10) * phone_count
            log_speed = np.log(np.clip((last_frame - first_frame) / frame_count, 0.9, 2.2))
        speeds = np.exp(log_speed + 0.3 * self._draw_curve(3 * len(clip.spectra), 10))
        frame_indexes = (first_frame + np.cumsum(speeds) - speeds[0]).astype(int)
        return frame_indexes[frame_indexes <= last_frame]

    def _perturb_speech(self, clip: Clip, is_fast: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mel power and frame classes of `clip` at a random tempo and timbre."""
        rng = self.rng
        frame_indexes = self._draw_time_warp(clip, is_fast)
        filters = self.warped_filters[rng.integers(len(self.warped_filters))]
        log_power = np.log(clip.spectra[frame_indexes] @ filters + 1e-8)
        frame_means = log_power.mean(1, keepdims=True)
        spectral_contrast = rng.uniform(0.75, 1.25) * (log_power - frame_means)
        log_power = spectral_contrast + rng.uniform(0.7, 1.3) * frame_means
        # Speakers and microphones differ most in the gain of fricatives.
        spectral_tilt = log_power[:, :12].mean(1) - log_power[:, -6:].mean(1)
        fricative_weights = 1 / (1 + np.exp(spectral_tilt + 1))
        gains = rng.uniform(-3, 1) * fricative_weights + 0.5 * self._draw_curve(len(log_power), 12)
        log_power += gains[:, None]
        for _ in range(3):
            log_power += 0.4 * self._draw_pattern(len(log_power), 10, 6)
        frame_classes = np.where(clip.attenuation_db[frame_indexes] < 15, SPEECH, UNCONSTRAINED)
        return np.exp(log_power - log_power.max()), frame_classes

    def _add_environment(self, power: np.ndarray) -> np.ndarray:
        """Returns `power` with background speech, reverberation, noise and a channel response."""
        rng = self.rng
        if rng.random() < 0.25:
            gain = 10 ** -rng.uniform(2.8, 5)
            power = power + gain * np.roll(power[::-1], rng.integers(len(power)), 0)
        if rng.random() < 0.5:
            power = self._add_reverberation(power)
        noise = self._draw_noise(len(power))
        if rng.random() < 0.95:
            power = power + noise
        return power * self._draw_channel_response()

    def _add_reverberation(self, power: np.ndarray) -> np.ndarray:
        times = np.arange(len(power))
        decay = np.exp(-0.138 / self.rng.uniform(0.15, 0.8))
        impulse_response = np.r_[0, (1 - decay) * decay**times]
        reverberation = impulse_response[np.maximum(times[:, None] - times, 0)] @ power
        gain = 10 ** self.rng.uniform(-2.2, 0)
        return power + gain * reverberation * self._draw_white_noise(len(power))

    def _draw_white_noise(self, frame_count: int) -> np.ndarray:
        start = self.rng.integers(len(self.white_noise) - frame_count)
        return self.white_noise[start : start + frame_count]

    def _draw_noise(self, frame_count: int) -> np.ndarray:
        rng = self.rng
        log_spectrum = self._draw_curve(MEL_BIN_COUNT, 6) + 0.4 * self._draw_curve(MEL_BIN_COUNT, 1)
        spectrum = np.exp(log_spectrum + np.linspace(0, rng.uniform(-3, 4), MEL_BIN_COUNT))
        log_envelope = rng.uniform(0, 1) ** 2 * self._draw_curve(frame_count, rng.uniform(3, 30))
        gains = np.outer(np.exp(log_envelope), spectrum / spectrum.max())
        noise = self._draw_white_noise(frame_count) * gains
        noise *= 10 ** -rng.uniform(2.2, 6.5)
        if rng.random() < 0.3:  # Artifacts of a codec or a noise suppressor.
            artifacts = sum(self._draw_pattern(frame_count, 5, 3) for _ in range(3))
            noise *= np.exp(0.6 * artifacts.clip(max=3) - 1)
        for _ in range(rng.poisson(frame_count / 120)):
            noise += self._draw_transient(frame_count)
        return noise

    def _draw_transient(self, frame_count: int) -> np.ndarray:
        """Returns a short noise burst, such as a click or a breath."""
        rng = self.rng
        distances = np.abs(np.arange(frame_count) - rng.integers(frame_count))
        envelope = np.exp(-np.minimum(distances / 10 ** rng.uniform(-0.5, 0.9), 50))
        burst = np.outer(envelope, np.exp(self._draw_curve(MEL_BIN_COUNT, 8)))
        return 10 ** -rng.uniform(2, 5.5) * burst * self._draw_white_noise(frame_count)

    def _draw_channel_response(self) -> np.ndarray:
        rng = self.rng
        bins = np.arange(MEL_BIN_COUNT)
        gains = 0.8 * self._draw_curve(MEL_BIN_COUNT, 8) + 0.4 * self._draw_curve(MEL_BIN_COUNT, 2)
        gains += rng.normal(0, 1.5) * bins / MEL_BIN_COUNT
        if rng.random() < 0.3:  # High-pass filter.
            gains -= rng.uniform(0, 1.2) * np.maximum(rng.uniform(0, 7) - bins, 0)
        if rng.random() < 0.3:  # Low-pass filter.
            gains -= rng.uniform(0, 1.2) * np.maximum(bins - rng.uniform(25, 31), 0)
        return np.exp(gains - gains.max())
