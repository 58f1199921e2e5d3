"""The result of a decoder: a track of float blocks from -1 to 1, with a column for each channel."""

import logging
import sys
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import soxr

from nnet3c.arrays import Floats
from nnet3c.formats.audio.samples import validate_sample_rate

BLOCK_SAMPLES = 1 << 15
UNKNOWN_LENGTH = sys.maxsize


class SeekableTrack(NamedTuple):
    rate: int
    sample_count: int
    read_block: Callable[[int, int], Floats]
    """The parameters are the index of the first sample and the number of samples."""


class SequentialTrack(NamedTuple):
    rate: int
    estimated_sample_count: int
    blocks: Iterator[Floats]


type Track = SeekableTrack | SequentialTrack


class Block(NamedTuple):
    rate: int
    samples: Floats


def join_blocks(blocks: Iterator[Block], seconds: float | None = None) -> SequentialTrack:
    """Builds a track at the rate of the first block. Concatenated files may differ in rate."""
    first_block = next(blocks)
    rate = validate_sample_rate(first_block.rate)
    sample_count = max(1, round(seconds * rate)) if seconds else UNKNOWN_LENGTH
    return SequentialTrack(rate, sample_count, _resample_blocks(chain([first_block], blocks), rate))


def _resample_blocks(blocks: Iterator[Block], rate: int) -> Iterator[Floats]:
    for (block_rate, channel_count), group in groupby(
        blocks, lambda block: (block.rate, block.samples.shape[1])
    ):
        if block_rate == rate:
            yield from (block.samples for block in group)
            continue
        resampler = soxr.ResampleStream(validate_sample_rate(block_rate), rate, channel_count)
        yield from (resampler.resample_chunk(np.ascontiguousarray(b.samples)) for b in group)
        yield resampler.resample_chunk(np.zeros((0, channel_count), np.float32), last=True)


def normalize_samples(samples: np.ndarray) -> Floats:
    """Converts integers from their type's range, and floats as they are, to float32 in [-1, 1]."""
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    values: Floats = np.multiply(samples, 2.0 ** (1 - 8 * samples.itemsize), dtype=np.float32)
    return values - np.float32(1) if samples.dtype.kind == "u" else values


def warn_truncated(name: str, seconds: float) -> None:
    logging.getLogger("nnet3c").warning(
        f"{name} is cut short or damaged. Using the {seconds:.1f} s that could be decoded."
    )
