"""Cuts a stream's samples into frames: dither, DC offset removal, pre-emphasis and the window.

Models are trained on dithered features, so they have not seen the log energies that digital
silence or a codec's empty bands give. As in Kaldi, each frame gets its own noise, also where frames
overlap. It depends only on the frame's index and the sample's index in it, so it is repeatable.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.features.options import FeatureOptions
from nnet3c.jit import jit_internal, jit_vectorized

NOISE_PERIOD = 131_071
"""In samples. It is prime, so that this number of frames all start at different offsets."""


class Window(NamedTuple):
    weights: Floats
    noise: Floats
    """One period of scaled dither, and then enough of the next for a frame."""
    shift: int
    first_start: int
    """The index of the first sample of frame 0. It can be negative without `snip_edges`."""
    snip_edges: bool
    remove_dc_offset: bool
    preemphasis: float
    raw_energy: bool

    @staticmethod
    def from_options(options: FeatureOptions) -> "Window":
        size, shift = options.window_size, options.samples_per_shift
        return Window(
            _compute_weights(options).astype(np.float32),
            np.float32(options.dither) * np.resize(_create_noise(), NOISE_PERIOD + size),
            shift,
            0 if options.snip_edges else shift // 2 - size // 2,
            options.snip_edges,
            options.remove_dc_offset,
            options.preemphasis,
            options.raw_energy,
        )


_VECTOR = np.empty(0, np.float32)
WINDOW_PROTOTYPE = Window(_VECTOR, _VECTOR, 0, 0, False, False, 0.0, False)


@cache
def _create_noise() -> Floats:
    # Unlike Generator, RandomState gives the same values in every release of NumPy.
    return np.random.RandomState(0).standard_normal(NOISE_PERIOD).astype(np.float32)


def _compute_weights(options: FeatureOptions) -> Floats:
    angles = np.linspace(0, 2 * np.pi, options.window_size)
    hann: Floats = (1 - np.cos(angles)) / 2
    weights_by_type: dict[str, Floats] = {
        "hanning": hann,
        "povey": hann**0.85,
        "hamming": 0.08 + 0.92 * hann,
        "sine": np.sin(angles / 2),
        "rectangular": np.ones_like(hann),
        "blackman": hann + (0.5 - options.blackman_coefficient) * (np.cos(2 * angles) - 1),
    }
    return weights_by_type[options.window_type]


@jit_internal
def count_frames(window: Window, sample_count: int, is_final: bool) -> int:
    """Returns the number of frames that the first `sample_count` samples of a stream give."""
    if is_final and not window.snip_edges:
        return (sample_count + window.shift // 2) // window.shift
    return max((sample_count - window.first_start - len(window.weights)) // window.shift + 1, 0)


@jit_internal
def reflect_edges(samples: Floats, origin: int, start: int, end: int, sample_count: int) -> None:
    """Fills the indexes from `start` to `end` that lie outside a stream of `sample_count` samples.

    `origin` is the stream's index of `samples[0]`.
    """
    if start < 0 or end > sample_count:
        for index in range(start, end):
            phase = index % (2 * sample_count)
            samples[index - origin] = samples[min(phase, 2 * sample_count - 1 - phase) - origin]


@jit_vectorized
def apply_window(window: Window, frame_index: int, samples: Floats, buffers: Floats) -> float:
    """Writes the frame that starts at `samples[0]` to `buffers[0]`, and returns its energy."""
    weights, output, dithered = window.weights, buffers[0], buffers[1]
    size, preemphasis = len(weights), np.float32(window.preemphasis)
    noise = window.noise[frame_index * size % NOISE_PERIOD :]
    total = raw_energy = energy = np.float32(0)
    for index in range(size):
        dithered[index + 1] = value = samples[index] + noise[index]
        total += value
    dithered[0] = dithered[1]
    mean = np.float32(total / size if window.remove_dc_offset else 0)
    for index in range(size):
        value, previous = dithered[index + 1] - mean, dithered[index] - mean
        output[index] = weighted = (value - preemphasis * previous) * weights[index]
        raw_energy += value * value
        energy += weighted * weighted
    return raw_energy if window.raw_energy else energy  # type: ignore[return-value]
