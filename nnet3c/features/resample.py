"""Upsampling with Kaldi's filter: a Hann-windowed sinc, cut off at the input's Nyquist frequency.

A model that was trained on upsampled audio depends on the spectral images that this short filter
leaves above the cutoff, so a better filter gives it more errors.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.jit import jit_no_allocation

ZERO_CROSSING_COUNT = 6
"""On each side of the filter's centre, as in Kaldi's online feature extraction."""
_TAP_COUNT = 2 * ZERO_CROSSING_COUNT
_HISTORY_LENGTH = _TAP_COUNT - 1
_START, _PHASE = range(2)


class Upsampler(NamedTuple):
    weights: Floats
    stride: int
    """Each output advances the phase by this, which is below `len(weights)`."""
    buffer: Floats
    """The last samples of the previous block, and then the current block."""
    position: Ints
    """The index in `buffer` of the next output's first tap, and its phase."""

    @staticmethod
    def from_rates(input_rate: int, output_rate: int, max_block_size: int) -> "Upsampler":
        divisor = math.gcd(input_rate, output_rate)
        return Upsampler(
            _design_filter(output_rate // divisor),
            input_rate // divisor,
            np.zeros(_HISTORY_LENGTH + max_block_size + ZERO_CROSSING_COUNT, np.float32),
            np.array([ZERO_CROSSING_COUNT, 0]),
        )

    def get_input_buffer(self) -> Floats:
        """Returns the view to which the caller writes each block."""
        return self.buffer[_HISTORY_LENGTH:]


@lru_cache(8)
def _design_filter(phase_count: int) -> Floats:
    """Row p holds the taps for an output that is `p / phase_count` of a sample after an input."""
    tap_offsets = np.arange(1 - ZERO_CROSSING_COUNT, ZERO_CROSSING_COUNT + 1)
    distances = tap_offsets - np.arange(phase_count)[:, None] / phase_count
    window = (1 + np.cos(np.pi * distances / ZERO_CROSSING_COUNT)) / 2
    return np.asarray(window * np.sinc(distances), np.float32)


@jit_no_allocation
def upsample_block(upsampler: Upsampler, block_size: int, is_final: bool, output: Floats) -> int:
    """Writes the samples that the block completes to `output`, and returns their number."""
    weights, stride, buffer, position = upsampler
    if is_final:
        buffer[_HISTORY_LENGTH + block_size :] = 0
        block_size += ZERO_CROSSING_COUNT
    start, phase, count = position[_START], position[_PHASE], 0
    while start < block_size:
        window, taps = buffer[start:], weights[phase]
        total = np.float32(0)
        for tap in range(_TAP_COUNT):
            total += taps[tap] * window[tap]
        output[count] = total
        count, phase = count + 1, phase + stride
        if phase >= len(weights):
            start, phase = start + 1, phase - len(weights)
    position[_START], position[_PHASE] = start - block_size, phase
    for index in range(_HISTORY_LENGTH):
        buffer[index] = buffer[block_size + index]
    return count
