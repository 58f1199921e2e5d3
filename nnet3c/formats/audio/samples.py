"""Arrays of audio, as mono float32 samples on the 16-bit scale that Kaldi uses."""

import math

import numpy as np
from numpy.typing import ArrayLike

from nnet3c.arrays import Floats
from nnet3c.errors import Error
from nnet3c.validation import to_numeric_array

type Samples = ArrayLike | bytes | bytearray | memoryview

FULL_SCALE = 32768
MIN_SAMPLE_RATE = 1_000
MAX_SAMPLE_RATE = 768_000
MAX_CHANNEL_COUNT = 64
MAX_FLOAT_MAGNITUDE = 16
"""Float samples may exceed 1, but a larger magnitude than this indicates another scale."""
INVERTED_CORRELATION = -0.5
"""A channel whose correlation coefficient with the mix is below this has inverted polarity."""


def validate_sample_rate(rate: float) -> int:
    is_number = isinstance(rate, int | float | np.number)
    if not (is_number and MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE and rate == int(rate)):
        expected = f"an integer from {MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,}"
        raise Error(f"The sample rate is {rate!r}; expected {expected}.", "Pass the rate in hertz.")
    return int(rate)


def convert_to_mono(samples: object) -> Floats:
    """Converts `samples` to one channel on the 16-bit scale."""
    return mix_channels(scale_samples(samples))


def scale_samples(samples: object) -> Floats:
    """Validates `samples` and converts them to float32 on the 16-bit scale, in the same shape.

    Floats range from -1 to 1, and integers over their type's range. Columns are channels.
    """
    array = to_numeric_array(samples, "The audio")
    if array.ndim not in (1, 2) or (
        array.ndim == 2 and not 0 < array.shape[1] <= MAX_CHANNEL_COUNT
    ):
        remedy = f"Pass one column for each of at most {MAX_CHANNEL_COUNT} channels."
        expected = "(samples,) or (samples, channels)"
        raise Error(f"The audio has the shape {array.shape}; expected {expected}.", remedy)
    # No recording has 64-bit samples: that is the type NumPy gives to a list of Python's integers.
    is_list = array.dtype.itemsize == 8
    is_float = array.dtype.kind == "f"
    if is_float or is_list:
        peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
        if not np.isfinite(peak):
            raise Error("The audio contains NaN or infinity.", "Check the source of the samples.")
        if peak > (MAX_FLOAT_MAGNITUDE if is_float else FULL_SCALE):
            remedy = "Pass floats from -1 to 1 (divide by 32768), or an array of int16 or int32."
            raise Error(
                f"The audio has samples of type {array.dtype} as large as {peak:g}.", remedy
            )
    scale = FULL_SCALE if is_float else 1 if is_list else 2.0 ** (16 - 8 * array.dtype.itemsize)
    values = np.multiply(array, scale, dtype=np.float32)
    if array.dtype.kind == "u":
        values -= FULL_SCALE
    return np.asarray(values)


def mix_channels(samples: Floats) -> Floats:
    """Averages the columns of `samples`, negating a channel that would cancel those before it."""
    if samples.ndim == 1:
        return samples
    total = samples[:, 0]
    for channel in samples.T[1:]:  # Column by column, which is several times faster than `mean`.
        product = float(total @ channel)
        is_inverted = product < 0 and product < INVERTED_CORRELATION * math.sqrt(
            float(total @ total) * float(channel @ channel)
        )
        total = total - channel if is_inverted else total + channel
    return total / np.float32(samples.shape[1])
