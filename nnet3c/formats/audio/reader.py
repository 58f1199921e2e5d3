"""Opens a file, a segment of one, or a pipe, as blocks of samples."""

import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from nnet3c.arrays import Floats
from nnet3c.errors import Error, add_error_context
from nnet3c.formats.audio.byte_stream import ByteStream, Readable, spool_to_file
from nnet3c.formats.audio.decoders import open_archive_track, open_file_track, open_stream_track
from nnet3c.formats.audio.sample_cache import SampleCache
from nnet3c.formats.audio.samples import mix_channels, validate_sample_rate
from nnet3c.formats.audio.tracks import (
    BLOCK_SAMPLES,
    UNKNOWN_LENGTH,
    SeekableTrack,
    SequentialTrack,
    Track,
)
from nnet3c.formats.audio.wav import decode_raw_pcm

MAX_SEGMENT_OVERSHOOT = 0.5
"""Seconds by which a segment may end after its recording, as in Kaldi."""


class Audio(NamedTuple):
    rate: int
    start: float
    sample_count: int
    """For progress only: it may be an estimate, or UNKNOWN_LENGTH."""
    blocks: Iterator[Floats]
    """Floats from -1 to 1, of shape (samples,) or (samples, channels)."""


class AudioFile:
    """One channel or all channels of an open file, whose segments threads may read concurrently."""

    def __init__(self, track: Track, channel: int | None, stack: ExitStack) -> None:
        self._track = track
        self._channel = channel
        self._lock = threading.Lock()
        self._cache: SampleCache | None = None
        self._read_block: Callable[[int, int], Floats]
        if isinstance(track, SequentialTrack):
            blocks = map(mix_channels, _select_channel(track.blocks, channel))
            file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._cache = SampleCache(blocks, file)
            self._channel = None
            self._read_block = self._cache.read_block
        else:
            self._read_block = track.read_block

    @staticmethod
    def open(
        source: Path | IO[bytes], channel: int | None, offset: int | None, stack: ExitStack
    ) -> "AudioFile":
        """Takes the arguments of `open_audio`. The file is closed with `stack`."""
        return AudioFile(_open_track(source, offset, stack, needs_seeking=True), channel, stack)

    @property
    def cache_bytes(self) -> int:
        return self._cache.size_bytes if self._cache else 0

    def read_segment(self, start: float = 0.0, end: float | None = None) -> Audio:
        """Returns the audio from `start` to `end` seconds."""
        rate = self._track.rate
        first = round(start * rate)
        last = UNKNOWN_LENGTH if end is None else round(end * rate)
        sample_count = self._count_samples(max(first + 1, last))
        seconds = sample_count / rate
        starts_late = first > 0 and first >= sample_count
        if starts_late or (end or 0) > seconds + MAX_SEGMENT_OVERSHOOT:
            bound = f"starts at {start:g}" if starts_late else f"ends at {end:g}"
            remedy = "Use the segments of this recording, in seconds. An end of -1 is its end."
            raise Error(f"The segment {bound} s, but the audio ends at {seconds:g} s.", remedy)
        last = min(last, sample_count)
        blocks = _select_channel(self._read_blocks(first, last), self._channel)
        return Audio(rate, start, last - first, blocks)

    def _count_samples(self, required_count: int) -> int:
        """Returns the length of the track, or any number from `required_count` up to it."""
        if isinstance(self._track, SeekableTrack):
            return self._track.sample_count
        assert self._cache is not None
        with self._lock:
            return self._cache.decode_until(required_count)

    def _read_blocks(self, first: int, last: int) -> Iterator[Floats]:
        for index in range(first, last, BLOCK_SAMPLES):
            with self._lock:
                block = self._read_block(index, min(BLOCK_SAMPLES, last - index))
            if not len(block):
                return
            yield block


@contextmanager
def open_audio(
    source: Path | IO[bytes],
    start: float = 0.0,
    end: float | None = None,
    channel: int | None = None,
    offset: int | None = None,
) -> Iterator[Audio]:
    """Opens `source` from `start` to `end` seconds. The caller adds its name to errors.

    An open `source` must have a file descriptor. `offset` locates an entry of a Kaldi archive.
    """
    with ExitStack() as stack:
        if start or end is not None:
            yield AudioFile.open(source, channel, offset, stack).read_segment(start, end)
        else:
            yield _read_track(_open_track(source, offset, stack), channel, stack)


@contextmanager
def open_audio_stream(
    pipe: Readable, raw_rate: float, name: str = "Standard input", channel: int | None = None
) -> Iterator[Audio]:
    """Decodes `pipe` as it arrives. Only a format that needs seeking is read to its end first.

    Input in no known format is mono 16-bit little-endian PCM at `raw_rate`. `name` is for warnings.
    """
    with ExitStack() as stack:
        stream = ByteStream.from_file(pipe)
        track = open_stream_track(stream, name, stack) or SequentialTrack(
            validate_sample_rate(raw_rate), UNKNOWN_LENGTH, decode_raw_pcm(stream)
        )
        yield _read_track(track, channel, stack)


def _open_track(
    source: Path | IO[bytes], offset: int | None, stack: ExitStack, needs_seeking: bool = False
) -> Track:
    if not isinstance(source, Path):
        return open_file_track(source, None, "The audio", stack, needs_seeking)
    if "\0" in (name := str(source)):
        raise Error("The file name contains a NUL byte.")
    if source.is_dir():
        raise Error("The path is a directory; expected a file.", "Specify a file in the directory.")
    with add_error_context(""):
        file: IO[bytes] = stack.enter_context(source.open("rb"))
        if is_pipe := not file.seekable():
            file = stack.enter_context(spool_to_file(file))
        if offset is not None:
            return open_archive_track(file, offset, f"{name}:{offset}", stack)
        return open_file_track(file, None if is_pipe else source, name, stack, needs_seeking)


def _read_track(track: Track, channel: int | None, stack: ExitStack) -> Audio:
    if isinstance(track, SeekableTrack):
        return AudioFile(track, channel, stack).read_segment()
    blocks = _select_channel(filter(len, track.blocks), channel)
    return Audio(track.rate, 0.0, track.estimated_sample_count, blocks)


def _select_channel(blocks: Iterable[Floats], channel: int | None) -> Iterator[Floats]:
    for block in blocks:
        if channel is not None and not 0 <= channel < block.shape[1]:
            remedy = f"Specify a channel from 0 to {block.shape[1] - 1}."
            raise Error(f"The audio has no channel {channel}.", remedy)
        yield block if channel is None else block[:, channel]
