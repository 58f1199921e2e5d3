"""Decodes with libsndfile, which seeks exactly and reads research formats that FFmpeg lacks."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
import soundfile

from nnet3c.arrays import Floats
from nnet3c.errors import Error
from nnet3c.formats.audio.samples import validate_sample_rate
from nnet3c.formats.audio.tracks import (
    BLOCK_SAMPLES,
    SeekableTrack,
    SequentialTrack,
    Track,
    warn_truncated,
)

_MIN_PLACEHOLDER_SIZE = 1 << 30


class _SoundFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Prevents the seek that soundfile makes after each read of a seekable file."""
        return False


def open_track(file: IO[bytes], path: Path | None, name: str, stack: ExitStack) -> Track | None:
    """Returns None if libsndfile cannot read all of `file`, so that FFmpeg can be tried."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    stated_size = _get_stated_size(file.read(1024))
    source: str | bytes | int
    # The suffix identifies headerless formats such as VOX. With .mp3, libmpg123 writes to stderr.
    if path and path.suffix.lower() != ".mp3":
        source = str(path) if sys.platform == "win32" else os.fsencode(path)
    else:
        os.lseek(source := os.dup(file.fileno()), 0, os.SEEK_SET)
    try:
        sound_file = _SoundFile(source)
    except (soundfile.SoundFileError, TypeError):  # The suffix .raw raises a TypeError.
        return None
    if not _is_reliable(sound_file):
        sound_file.close()
        return None
    stack.enter_context(sound_file)
    rate, position = validate_sample_rate(sound_file.samplerate), 0
    if file_size < stated_size < _MIN_PLACEHOLDER_SIZE:
        warn_truncated(name, sound_file.frames / rate)

    def read_block(index: int, sample_count: int) -> Floats:
        nonlocal position
        try:
            if index != position:
                sound_file.seek(index)
            block = np.asarray(sound_file.read(sample_count, "float32", always_2d=True))
        except soundfile.SoundFileError:
            position = -1
            cause = f"The audio is damaged after {index / rate:.1f} s."
            raise Error(
                cause, "Download it again, or repair it: ffmpeg -i FILE out.flac."
            ) from None
        position = index + len(block)
        return block

    if soundfile.SoundFile.seekable(sound_file):
        return SeekableTrack(rate, sound_file.frames, read_block)
    indexes = range(0, sound_file.frames, BLOCK_SAMPLES)
    blocks = (
        read_block(position, min(BLOCK_SAMPLES, sound_file.frames - index)) for index in indexes
    )
    return SequentialTrack(rate, max(1, sound_file.frames), blocks)


def _is_reliable(sound_file: _SoundFile) -> bool:
    """Returns False if the length is estimated, missing, or beyond the end of a FLAC file."""
    if sound_file.format == "OGG" or sound_file.subtype.startswith("MPEG") or not sound_file.frames:
        return False
    if sound_file.format == "FLAC":
        try:
            sound_file.seek(sound_file.frames - 1)
            sound_file.seek(0)
        except soundfile.SoundFileError:
            return False
    return True


def _get_stated_size(head: bytes) -> int:
    """Returns the file size that an AIFF, AU or Wave64 header states, or else 0."""
    if head.startswith(b"FORM"):
        return 7 + int.from_bytes(head[4:8])  # The last pad byte is optional.
    if head.startswith(b".snd"):
        return int.from_bytes(head[4:8]) + int.from_bytes(head[8:12])
    return int.from_bytes(head[16:24], "little") - 7 if head.startswith(b"riff") else 0
