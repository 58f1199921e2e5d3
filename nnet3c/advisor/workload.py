"""Prepares the speech on which the recognizer is timed, with different audio for every stream."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from nnet3c.arrays import Floats
from nnet3c.errors import Error, add_error_context
from nnet3c.formats.audio import convert_to_mono, open_audio
from nnet3c.formats.audio.samples import FULL_SCALE
from nnet3c.formats.model_directory import DEMO_DIRECTORY

BUNDLED_CLIP = str(DEMO_DIRECTORY / "clip.wav")
MIN_AUDIO_SECONDS = 1.0
MIN_EXCERPT_SECONDS = 30.0
"""A shorter excerpt of each file would overrepresent leading silence."""
MIN_SEGMENT_SECONDS, MAX_SEGMENT_SECONDS = 4, 12
PAUSE_SECONDS = 0.1
MAX_SPEED_CHANGE = 0.08
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True, slots=True)
class Speech:
    """Audio from `paths`, as mono `segments` on the 16-bit scale. Each is one stream's input."""

    paths: list[str]
    segments: list[Floats]
    sample_rate: int

    @property
    def seconds(self) -> float:
        return sum(map(len, self.segments)) / self.sample_rate


def read_speech(paths: Sequence[str], max_seconds: float, sample_rate: int | None = None) -> Speech:
    """Reads about `max_seconds` at most, from the starts of a fixed random selection of `paths`.

    `sample_rate` defaults to the rate that most of the audio has, so that resampling is timed too.
    """
    paths = list(dict.fromkeys(paths))
    for path in paths:  # A misspelt path is an error even if it is not selected.
        with add_error_context(path):
            Path(path).stat()
    excerpt_seconds = max(max_seconds / len(paths), MIN_EXCERPT_SECONDS)
    excerpts: dict[str, tuple[Floats, int]] = {}
    seconds_by_rate: dict[int, float] = defaultdict(float)
    for index in np.random.default_rng(0).permutation(len(paths)):
        samples, rate = excerpts[paths[index]] = _read_excerpt(paths[index], excerpt_seconds)
        seconds_by_rate[rate] += len(samples) / rate
        if sum(seconds_by_rate.values()) >= max_seconds:
            break
    if (seconds := sum(seconds_by_rate.values())) < MIN_AUDIO_SECONDS:
        cause = f"The audio lasts {seconds:.2f} s; expected at least {MIN_AUDIO_SECONDS:g} s."
        raise Error(cause, "Give more speech: a few minutes are best.")
    sample_rate = sample_rate or max(seconds_by_rate, key=seconds_by_rate.__getitem__)
    segments = [
        segment
        for samples, rate in excerpts.values()
        for segment in _split_at_pauses(soxr.resample(samples, rate, sample_rate), sample_rate)
    ]
    return Speech([path for path in paths if path in excerpts], segments, sample_rate)


def _read_excerpt(path: str, max_seconds: float) -> tuple[Floats, int]:
    """Returns the first `max_seconds` of the file `path`, and its sample rate."""
    with add_error_context(path), open_audio(Path(path)) as audio:
        max_sample_count = round(max_seconds * audio.rate)
        blocks, sample_count = [np.zeros(0, np.float32)], 0
        for block in audio.blocks:
            blocks.append(convert_to_mono(block))
            sample_count += len(block)
            if sample_count >= max_sample_count:
                break
    return np.concatenate(blocks)[:max_sample_count], audio.rate


def _split_at_pauses(samples: Floats, sample_rate: int) -> Iterator[Floats]:
    """Yields segments of up to MAX_SEGMENT_SECONDS, each ending at its point of least energy.

    A stream that starts or ends within a word costs more than a real one.
    """
    min_size, max_size = MIN_SEGMENT_SECONDS * sample_rate, MAX_SEGMENT_SECONDS * sample_rate
    window_size = round(PAUSE_SECONDS * sample_rate)
    while len(samples) > max_size:
        candidates = samples[min_size : min(max_size, len(samples) - min_size)]
        windows = sliding_window_view(candidates, window_size)[::window_size]
        end = min_size + int(windows.var(axis=1).argmin()) * window_size + window_size // 2
        yield samples[:end]
        samples = samples[end:]
    if len(samples):
        yield samples


def generate_stream_audio(speech: Speech) -> Iterator[NDArray[np.int16]]:
    """Yields the segments of `speech` as PCM, without end.

    Identical audio would find the graph's arcs already cached, so repetitions differ in speed.
    """
    for repetition in count():
        # Multiples of the golden ratio cover the range evenly. The first speed is 1.
        speed = 1 + MAX_SPEED_CHANGE * (2 * ((0.5 + repetition * _GOLDEN_RATIO) % 1) - 1)
        for segment in speech.segments:
            samples = soxr.resample(segment, speed, 1)
            yield samples.round().clip(-FULL_SCALE, FULL_SCALE - 1).astype(np.int16)
