"""Decodes compressed audio, and the audio of video files, with FFmpeg's libraries through PyAV."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import groupby
from typing import IO, cast

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer

from nnet3c.errors import Error
from nnet3c.formats.audio.byte_stream import ByteStream, spool_to_file
from nnet3c.formats.audio.ogg import OggChain
from nnet3c.formats.audio.tracks import (
    BLOCK_SAMPLES,
    Block,
    SequentialTrack,
    join_blocks,
    normalize_samples,
    warn_truncated,
)

# FFmpeg reads the input through a Python object. No protocol has this name, so a playlist or a
# reference inside the input can open no file and no URL.
_OPTIONS = {"protocol_whitelist": "none"}
# By default FFmpeg reads up to 5 s before it returns, to find streams that start late.
_SHORT_ANALYSIS = {"analyzeduration": "100000"}
_SINGLE_STREAM_FORMATS = ("aac", "ac3", "amr", "au", "eac3", "flac", "loas", "mp3")
_DURATION_TOLERANCES = {"flac": 0.0, "mov": 0.5}
"""Seconds, for the demuxers whose duration is stated in the file and not estimated."""
_TAG_PREFIXES = (b"ID3", b"TAG", b"APETAGEX")


class UnknownFormatError(Error):
    """No demuxer accepts the input."""


def open_track(
    source: IO[bytes] | ByteStream,
    format_name: str | None,
    name: str,
    stack: ExitStack,
    is_live: bool = False,
) -> SequentialTrack:
    """Opens the default audio stream of `source`. FFmpeg probes if `format_name` is None."""
    decoder = _Decoder(name, block_samples=1 if is_live else BLOCK_SAMPLES)
    blocks = stack.enter_context(closing(decoder.read_blocks(source, format_name)))
    track = join_blocks(blocks)
    if decoder.stated_seconds:
        sample_count = max(1, round(decoder.stated_seconds * track.rate))
        return track._replace(estimated_sample_count=sample_count)
    return track


class _Decoder:
    def __init__(self, name: str, block_samples: int) -> None:
        self._name, self._block_samples = name, block_samples
        self._decoded_seconds, self._has_opened, self._is_damaged = 0.0, False, False
        self.stated_seconds = 0.0

    def read_blocks(
        self, source: IO[bytes] | ByteStream, format_name: str | None
    ) -> Generator[Block]:
        """Yields at least one block, which may be empty."""
        if format_name == "ogg":
            yield from self._decode_ogg_chain(source)
        else:
            yield from self._decode_container(source, format_name)
        if not self._decoded_seconds and (self._is_damaged or not self._has_opened):
            raise Error("The audio is damaged: no sample could be decoded.", "Download it again.")
        if self._is_damaged:
            warn_truncated(self._name, self._decoded_seconds)

    def _decode_ogg_chain(self, source: IO[bytes] | ByteStream) -> Iterator[Block]:
        chain = OggChain(ByteStream.from_file(source))
        for link in chain.read_links():
            try:
                if isinstance(source, ByteStream):
                    yield from self._decode_container(link, "ogg")
                else:  # With a file, FFmpeg finds the duration and calls no Python code.
                    with spool_to_file(link) as file:
                        file.seek(0)
                        yield from self._decode_container(file, "ogg")
            except UnknownFormatError:
                if not self._has_opened:
                    raise
                self._is_damaged = True
        self._is_damaged |= chain.is_truncated

    def _decode_container(
        self, source: IO[bytes] | ByteStream, format_name: str | None
    ) -> Iterator[Block]:
        with _open_container(source, format_name) as container:
            stream = _select_stream(container)
            self._has_opened = True
            stream_seconds = float((stream.duration or 0) * (stream.time_base or 0))
            self.stated_seconds = stream_seconds or (container.duration or 0) / av.time_base
            for block in _merge_frames(self._decode_frames(container, stream), self._block_samples):
                self._decoded_seconds += len(block.samples) / block.rate
                yield block
            if not self._decoded_seconds and not self._is_damaged:
                yield Block(stream.codec_context.sample_rate, np.zeros((0, 1), np.float32))
            tolerance = _DURATION_TOLERANCES.get(container.format.name.partition(",")[0], np.inf)
            self._is_damaged |= self._decoded_seconds + tolerance + 1e-6 < stream_seconds

    def _decode_frames(
        self, container: InputContainer, stream: AudioStream
    ) -> Iterator[av.AudioFrame]:
        """Skips the packets that do not decode, and ends where the container does not parse."""
        try:
            for packet in container.demux(stream):
                try:
                    yield from packet.decode()
                except av.FFmpegError:
                    # Concatenated MP3 files have their tags between two frames.
                    self._is_damaged |= not bytes(packet).startswith(_TAG_PREFIXES)
        except (av.FFmpegError, OSError):
            self._is_damaged = True


class _PipeReader:
    """Stores a KeyboardInterrupt raised in `read`, which PyAV would treat as end of input."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._exception: BaseException | None = None

    def read(self, size: int) -> bytes:
        try:
            return b"" if self._exception else self._stream.read(size)
        except BaseException as exception:
            self._exception = exception
            return b""

    def raise_exception(self) -> None:
        if self._exception:
            raise self._exception


@contextmanager
def _open_container(
    source: IO[bytes] | ByteStream, format_name: str | None
) -> Iterator[InputContainer]:
    with ExitStack() as stack:
        file: object = source
        if isinstance(source, ByteStream):
            file = reader = _PipeReader(source)
            stack.callback(reader.raise_exception)
        options = _OPTIONS | (_SHORT_ANALYSIS if format_name in _SINGLE_STREAM_FORMATS else {})
        try:
            container = av.open(cast(IO[bytes], file), "r", format_name, container_options=options)
        except (av.FFmpegError, OSError) as error:  # A damaged header can cause an invalid seek.
            raise UnknownFormatError(
                f"The input is not audio in a format that can be read (FFmpeg: {error.strerror}).",
                "Specify an audio or video file, not a playlist. Raw samples go to standard input.",
            ) from None
        yield stack.enter_context(container)


def _select_stream(container: InputContainer) -> AudioStream:
    """Returns the first audio stream that is marked as the default, or else the first."""
    streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
    if not streams:
        cause = f"The {container.format.name} file has no audio stream that can be decoded."
        raise UnknownFormatError(cause, "Specify a file that has an audio stream.")
    return max(streams, key=lambda stream: av.stream.Disposition.default in stream.disposition)


def _merge_frames(frames: Iterable[av.AudioFrame], min_sample_count: int) -> Iterator[Block]:
    """Joins `frames` into blocks, which amortises the fixed cost of each later step."""
    for _, group in groupby(frames, _get_frame_format):
        fifo = av.AudioFifo()
        for frame in group:
            frame.pts = None  # The FIFO rejects a gap in the timestamps.
            fifo.write(frame)
            if fifo.samples >= min_sample_count and (merged_frame := fifo.read()):
                yield _convert_frame(merged_frame)
        if merged_frame := fifo.read():
            yield _convert_frame(merged_frame)


def _convert_frame(frame: av.AudioFrame) -> Block:
    samples = frame.to_ndarray()
    samples = samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)
    return Block(frame.sample_rate, normalize_samples(samples))


def _get_frame_format(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name
