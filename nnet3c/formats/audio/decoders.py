"""Chooses the decoder for a file or a pipe. A decoder's resources are closed with `stack`."""

import io
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from nnet3c.errors import Error
from nnet3c.formats.audio import wav
from nnet3c.formats.audio.byte_stream import ByteStream, spool_to_file
from nnet3c.formats.audio.signatures import (
    HEADER_BYTES,
    SEEKING_FORMATS,
    SIGNATURES,
    detect_format,
    match_signature,
    skip_id3_tags,
)
from nnet3c.formats.audio.tracks import Track, join_blocks
from nnet3c.formats.lfs import check_not_lfs_pointer

_SNDFILE_FORMATS = (None, "wav", "au", "aiff", "other")


def open_file_track(
    file: IO[bytes], path: Path | None, name: str, stack: ExitStack, needs_seeking: bool = False
) -> Track:
    """Opens a seekable `file`. `needs_seeking` prefers a decoder that returns a SeekableTrack."""
    if not (file_size := file.seek(0, os.SEEK_END)):
        raise Error("The file is empty; expected an audio header.", "Record or download it again.")
    stream = _rewind_stream(file)
    check_not_lfs_pointer(stream.peek(HEADER_BYTES))
    if (format_name := detect_format(stream)) == "wav":
        header = wav.read_header(stream)
        if not wav.is_size_exact(file, header):
            wav.read_header(stream := _rewind_stream(file))
            return _open_wav_stream(stream, header, name, stack, file_size)
        if header.is_pcm:
            return wav.open_pcm(file, header)
    prefers_sndfile = format_name in _SNDFILE_FORMATS
    if format_name == "flac" and needs_seeking:  # libsndfile cannot seek in concatenated files.
        prefers_sndfile = not _rewind_stream(file, 1).skip_to(SIGNATURES["flac"], HEADER_BYTES)
    return _open_with_library(file, path, format_name, name, stack, prefers_sndfile)


def open_archive_track(file: IO[bytes], offset: int, name: str, stack: ExitStack) -> Track:
    """Opens the WAV file at `offset` of a Kaldi archive."""
    file_size = file.seek(0, os.SEEK_END)
    stream = _rewind_stream(file, min(offset, file_size))
    if match_signature(stream.peek(HEADER_BYTES)) != "wav":
        cause = f"No WAV header starts at byte {offset} of the {file_size}-byte archive."
        raise Error(cause, "Use the script file that wav-copy wrote with this archive.")
    header = wav.read_header(stream)
    if header.is_pcm and offset + header.data_offset + header.data_size <= file_size:
        return wav.open_pcm(file, header, offset)
    return _open_wav_stream(
        ByteStream.from_chunks(stream.read_chunks(header.data_size)), header, name, stack
    )


def open_stream_track(stream: ByteStream, name: str, stack: ExitStack) -> Track | None:
    """Opens a `stream` that cannot seek. Returns None, and consumes nothing, for raw samples."""
    has_tag = skip_id3_tags(stream)
    if (format_name := detect_format(stream)) is None and not has_tag:
        return None
    if format_name == "wav":
        return _open_wav_stream(stream, wav.read_header(stream), name, stack)
    if format_name is None or format_name in SEEKING_FORMATS:
        return open_file_track(stack.enter_context(spool_to_file(stream)), None, name, stack)
    from nnet3c.formats.audio import ffmpeg  # noqa: PLC0415 - loads FFmpeg

    return ffmpeg.open_track(stream, format_name, name, stack, is_live=True)


def _open_wav_stream(
    stream: ByteStream, header: wav.WavHeader, name: str, stack: ExitStack, file_size: int = 0
) -> Track:
    if header.is_pcm:
        seconds = file_size / header.frame_bytes / header.rate
        return join_blocks(wav.read_pcm_blocks(stream, header, name), seconds)
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    wav.write_repaired(stream, header, name, copy)
    return _open_with_library(copy, None, "wav", name, stack, prefers_sndfile=True)


def _open_with_library(
    file: IO[bytes],
    path: Path | None,
    format_name: str | None,
    name: str,
    stack: ExitStack,
    prefers_sndfile: bool,
) -> Track:
    # The libraries move the descriptor's position, which the buffer of `file` depends on.
    file.flush()
    raw_file = stack.enter_context(io.FileIO(file.fileno(), closefd=False))
    stack.callback(raw_file.seek, raw_file.tell())
    if prefers_sndfile:
        from nnet3c.formats.audio import sndfile  # noqa: PLC0415 - loads libsndfile

        if track := sndfile.open_track(raw_file, path, name, stack):
            return track
    from nnet3c.formats.audio import ffmpeg  # noqa: PLC0415 - loads FFmpeg

    # FFmpeg takes the suffix of `name` as a hint, which headerless formats such as G.722 need.
    raw_file.name = f"audio{path.suffix if path and path.suffix.isascii() else ''}"
    raw_file.seek(0)
    # Frames of MP3 or AAC may be inside a container that only FFmpeg's probe identifies.
    demuxer = "ogg" if format_name == "ogg" else None
    return ffmpeg.open_track(raw_file, demuxer, name, stack)


def _rewind_stream(file: IO[bytes], offset: int = 0) -> ByteStream:
    file.seek(offset)
    return ByteStream.from_file(file)
