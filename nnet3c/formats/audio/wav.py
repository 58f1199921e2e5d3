"""Parses WAV, including files whose header states an incorrect data size.

A program that writes to a pipe states a placeholder, and one that is killed leaves 0 or a stale
size. The samples therefore end where metadata chunks, another WAV file or the end of input begin.
"""

import io
import os
import re
import struct
from collections.abc import Iterator
from functools import cache
from typing import IO, NamedTuple

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.errors import Error
from nnet3c.formats.audio.byte_stream import ByteStream
from nnet3c.formats.audio.samples import MAX_CHANNEL_COUNT, validate_sample_rate
from nnet3c.formats.audio.tracks import Block, SeekableTrack, normalize_samples, warn_truncated

_PCM, _FLOAT, _ALAW, _ULAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
_SAMPLE_WIDTHS = {_PCM: (1, 2, 3, 4), _FLOAT: (4, 8), _ALAW: (1,), _ULAW: (1,)}
_MIN_PLACEHOLDER_SIZE = 1 << 30
_MAX_METADATA_BYTES = 1 << 24
_MAX_FORMAT_BYTES = 1 << 16
_FILE_HEADER = re.compile(rb"(RIFF|RF64|BW64)....WAVE", re.DOTALL)
_FILE_HEADER_BYTES = 12
_CHUNK_ID = re.compile(rb"[ -~]{4}")
_KNOWN_TRAILER = re.compile(
    rb"(LIST|id3 |ID3 |cue |bext|iXML|_PMX|smpl|JUNK|PEAK|fact)...\0"
    rb"|ID3[\x02-\x04]\0\0|APETAGEX|RIFF....WAVE",
    re.DOTALL,
)
_ID3V1_BYTES = 128


class WavHeader(NamedTuple):
    format_chunk: bytes
    encoding: int
    channel_count: int
    rate: int
    frame_bytes: int
    data_offset: int
    data_size: int

    @property
    def is_pcm(self) -> bool:
        """Whether `decode_pcm` supports the encoding."""
        width, remainder = divmod(self.frame_bytes, self.channel_count)
        (bit_count,) = struct.unpack_from("<H", self.format_chunk, 14)
        is_packed = not remainder and width == (bit_count + 7) // 8
        return is_packed and width in _SAMPLE_WIDTHS.get(self.encoding, ())


def read_header(stream: ByteStream) -> WavHeader:
    """Consumes `stream` up to the first sample."""
    remedy = "Record or download the file again."
    offset = len(stream.read_exactly(_FILE_HEADER_BYTES))
    format_chunk = b""
    long_size = None
    while len(chunk_header := stream.read_exactly(8)) == 8:
        chunk_id, size = struct.unpack("<4sI", chunk_header)
        offset += 8
        if chunk_id == b"data":
            break
        if chunk_id == b"fmt ":
            format_chunk = stream.peek(min(size, _MAX_FORMAT_BYTES))
        elif chunk_id == b"ds64":
            long_size = int.from_bytes(stream.peek(8, 8), "little")
        offset += sum(map(len, stream.read_chunks(size)))
        if size % 2 and not _CHUNK_ID.match(stream.peek(4)):  # Some writers omit the pad byte.
            offset += len(stream.read_exactly(1))
    else:
        raise Error(f"The WAV header ends at byte {offset} with no data chunk.", remedy)
    if len(format_chunk) < 16:
        cause = f"The WAV fmt chunk has {len(format_chunk)} bytes; expected at least 16."
        raise Error(cause, remedy)
    encoding, channel_count, rate, _, frame_bytes = struct.unpack_from("<HHIIH", format_chunk)
    if encoding == _EXTENSIBLE:
        encoding = int.from_bytes(format_chunk[24:26], "little")
    if not 1 <= channel_count <= MAX_CHANNEL_COUNT:
        cause = (
            f"The WAV header states {channel_count} channels; expected 1 to {MAX_CHANNEL_COUNT}."
        )
        raise Error(cause, remedy)
    size = size if long_size is None else long_size
    rate = validate_sample_rate(rate)
    return WavHeader(format_chunk, encoding, channel_count, rate, frame_bytes, offset, size)


def is_size_exact(file: IO[bytes], header: WavHeader) -> bool:
    """Returns whether `file` has all `header.data_size` bytes, and only metadata after them."""
    data_end = header.data_offset + header.data_size
    if not 0 <= file.seek(0, os.SEEK_END) - data_end <= _MAX_METADATA_BYTES:
        return False
    file.seek(data_end)
    stream = ByteStream.from_file(file)
    return _is_data_end(stream, header) and not stream.skip_to(_FILE_HEADER, _FILE_HEADER_BYTES)


def open_pcm(file: IO[bytes], header: WavHeader, file_offset: int = 0) -> SeekableTrack:
    """Opens the WAV file at `file_offset` of `file`, whose `header.data_size` is exact."""

    def read_block(index: int, sample_count: int) -> Floats:
        file.seek(file_offset + header.data_offset + index * header.frame_bytes)
        return decode_pcm(file.read(sample_count * header.frame_bytes), header)

    return SeekableTrack(header.rate, header.data_size // header.frame_bytes, read_block)


def read_pcm_blocks(stream: ByteStream, header: WavHeader, name: str) -> Iterator[Block]:
    """Decodes the samples that follow `header`, and those of any concatenated WAV files."""
    while True:
        yield Block(header.rate, decode_pcm(b"", header))
        for block in decode_pcm_chunks(_read_data(stream, header, name), header):
            yield Block(header.rate, block)
        if not stream.skip_to(_FILE_HEADER, _FILE_HEADER_BYTES):
            return
        if not (header := read_header(stream)).is_pcm:
            cause = f"A concatenated WAV file has the encoding {header.encoding}; expected PCM."
            raise Error(cause, "Specify the files separately.")


def decode_raw_pcm(stream: ByteStream) -> Iterator[Floats]:
    """Decodes headerless mono 16-bit little-endian samples."""
    return decode_pcm_chunks(iter(stream.read, b""), WavHeader(b"", _PCM, 1, 0, 2, 0, 0))


def decode_pcm_chunks(chunks: Iterator[bytes], header: WavHeader) -> Iterator[Floats]:
    data = b""
    for chunk in chunks:
        data += chunk
        if len(block := decode_pcm(data, header)):
            data = data[len(block) * header.frame_bytes :]
            yield block


def decode_pcm(data: bytes, header: WavHeader) -> Floats:
    """Decodes the complete frames of `data`."""
    width = header.frame_bytes // header.channel_count
    count = len(data) // header.frame_bytes * header.channel_count
    if header.encoding in (_ALAW, _ULAW):
        samples = _get_g711_table(header.encoding)[np.frombuffer(data, np.uint8, count)]
    elif width == 3:
        padded_bytes = np.zeros((count, 4), np.uint8)
        padded_bytes[:, 1:] = np.frombuffer(data, np.uint8, 3 * count).reshape(count, 3)
        samples = padded_bytes.view("<i4")
    else:
        kind = "f" if header.encoding == _FLOAT else "u" if width == 1 else "i"
        samples = np.frombuffer(data, f"<{kind}{width}", count)
    return normalize_samples(samples).reshape(-1, header.channel_count)


def write_repaired(stream: ByteStream, header: WavHeader, name: str, output: IO[bytes]) -> None:
    """Copies the samples that follow `header` to `output`, as a WAV file with exact sizes."""
    format_chunk = header.format_chunk + bytes(len(header.format_chunk) % 2)
    chunks = b"WAVEfmt " + struct.pack("<I", len(format_chunk)) + format_chunk + b"data"
    output.seek(8 + len(chunks) + 4)
    size = sum(map(output.write, _read_data(stream, header, name)))
    riff_size = min(len(chunks) + 4 + size, 0xFFFFFFFF)
    output.seek(0)
    output.write(b"RIFF" + struct.pack("<I", riff_size) + chunks)
    output.write(struct.pack("<I", riff_size - len(chunks) - 4))


@cache
def _get_g711_table(encoding: int) -> np.ndarray:
    import soundfile  # noqa: PLC0415 - loads libsndfile

    subtype, codes = "ALAW" if encoding == _ALAW else "ULAW", io.BytesIO(bytes(range(256)))
    options = {"samplerate": 8000, "channels": 1, "format": "RAW", "subtype": subtype}
    return np.asarray(soundfile.read(codes, dtype="int16", **options)[0])


def _read_data(stream: ByteStream, header: WavHeader, name: str) -> Iterator[bytes]:
    """Consumes the bytes of the samples, whatever `header.data_size` is."""
    if header.data_size < _MIN_PLACEHOLDER_SIZE:
        size = 0
        for chunk in stream.read_chunks(header.data_size):
            size += len(chunk)
            yield chunk
        if size < header.data_size:
            (bytes_per_second,) = struct.unpack_from("<I", header.format_chunk, 8)
            warn_truncated(name, size / max(bytes_per_second, 1))
        if _is_data_end(stream, header):
            return
    while window := stream.peek_available(2 * _FILE_HEADER_BYTES):
        if trailer := _KNOWN_TRAILER.search(window):
            yield stream.read_exactly(trailer.start())
            if _is_metadata(stream, 0):
                return
            yield stream.read_exactly(1)
        else:  # A trailer may start in the last bytes of the window.
            yield stream.read_exactly(max(len(window) - _FILE_HEADER_BYTES, _FILE_HEADER_BYTES))


def _is_data_end(stream: ByteStream, header: WavHeader) -> bool:
    """Returns whether `stream`, positioned after `header.data_size` bytes, has no more samples."""
    return any(
        _KNOWN_TRAILER.match(stream.peek(_FILE_HEADER_BYTES, offset))
        or _is_metadata(stream, offset)
        for offset in range(1 + header.data_size % 2)
    )


def _is_metadata(stream: ByteStream, offset: int) -> bool:
    """Returns whether chunks or tags fill `stream` from `offset` to its end or the next file."""
    while (head := stream.peek(_FILE_HEADER_BYTES, offset)) and not _FILE_HEADER.match(head):
        if head.startswith((b"ID3\x02", b"ID3\x03", b"ID3\x04", b"APETAGEX")):
            return True
        if head.startswith(b"TAG") and len(stream.peek(_ID3V1_BYTES + 1, offset)) == _ID3V1_BYTES:
            return True
        size = int.from_bytes(head[4:8], "little")
        offset += 8 + size
        if not (_CHUNK_ID.match(head) and offset <= _MAX_METADATA_BYTES):
            return False
        if not (last_bytes := stream.peek(2, offset - 1)):
            return False
        offset += size % 2 == 1 and last_bytes[1:] == b"\0"
    return True
