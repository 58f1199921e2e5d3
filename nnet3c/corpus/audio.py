"""Opens the recordings of a corpus, including segments and the output of commands."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from nnet3c.arrays import Floats
from nnet3c.corpus.script_commands import check_command_allowed
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.audio import Audio, AudioFile, open_audio, spool_to_file
from nnet3c.formats.kaldi.specifiers import open_input
from nnet3c.formats.kaldi.wav_scp import Recording

# Kaldi sorts segments by speaker, so those of several recordings may alternate.
MAX_IDLE_FILE_COUNT = 16
MAX_IDLE_BYTES = 1 << 30
"""Limit on the temporary files of idle recordings: command output and decoded samples."""


@dataclass
class _SharedFile:
    """A recording that stays open between its segments."""

    stack: ExitStack = field(default_factory=ExitStack)
    open_lock: threading.Lock = field(default_factory=threading.Lock)
    audio_file: AudioFile | None = None
    command_output_bytes: int = 0
    reader_count: int = 0

    @property
    def temporary_bytes(self) -> int:
        return self.command_output_bytes + (self.audio_file.cache_bytes if self.audio_file else 0)


class AudioReader:
    """A thread-safe reader. `close` aborts reads in progress, so that Ctrl-C is not delayed."""

    def __init__(self, allow_commands: bool) -> None:
        self._allow_commands = allow_commands
        self._closed = False
        self._lock = threading.Lock()
        self._shared_files: dict[tuple[str, int | None], _SharedFile] = {}
        """Keyed by source and channel, ordered from the least to the most recently opened."""

    @contextmanager
    def open(self, recording: Recording) -> Iterator[Audio]:
        """Opens `recording`, and prefixes its location to errors raised inside the block."""
        if recording.error:
            raise recording.error
        location = (
            f"{recording.location}: {format_value(recording.key)}" if recording.location else ""
        )
        with add_error_context(location), ExitStack() as stack:
            if recording.parent_key:
                audio = self._open_segment(recording, stack)
            else:
                source, offset = self._open_source(recording, stack)
                stack.enter_context(add_error_context(recording.source))
                span = (recording.start, recording.end, recording.channel)
                audio = stack.enter_context(open_audio(source, *span, offset))
            yield audio._replace(blocks=self._read_until_closed(audio))

    def _open_source(
        self, recording: Recording, stack: ExitStack
    ) -> tuple[Path | IO[bytes], int | None]:
        """Returns the file or the command's output, and the offset of an archive's entry."""
        if not recording.is_command:
            path, offset = recording.split_offset()
            return Path(path), offset
        check_command_allowed(recording.source, self._allow_commands)
        with open_input(recording.source) as pipe:
            return stack.enter_context(spool_to_file(pipe)), None

    def _open_segment(self, recording: Recording, stack: ExitStack) -> Audio:
        shared_file = stack.enter_context(self._share_file((recording.source, recording.channel)))
        with shared_file.open_lock, ExitStack() as file_stack:
            if not shared_file.audio_file:
                source, offset = self._open_source(recording, file_stack)
                shared_file.command_output_bytes = 0 if isinstance(source, Path) else source.tell()
                with add_error_context(recording.source):
                    shared_file.audio_file = AudioFile.open(
                        source, recording.channel, offset, file_stack
                    )
                shared_file.stack = file_stack.pop_all()
        stack.enter_context(add_error_context(recording.source))
        return shared_file.audio_file.read_segment(recording.start, recording.end)

    @contextmanager
    def _share_file(self, key: tuple[str, int | None]) -> Iterator[_SharedFile]:
        with self._lock:
            shared_file = self._shared_files[key] = self._shared_files.pop(key, _SharedFile())
            shared_file.reader_count += 1
            self._evict_idle_files()
        try:
            yield shared_file
        finally:
            with self._lock:
                shared_file.reader_count -= 1
                if self._closed:
                    self._evict_idle_files()

    def _evict_idle_files(self) -> None:
        """Closes the least recently used files beyond the limits, or all after `close`."""
        idle_keys = [
            key for key, shared_file in self._shared_files.items() if not shared_file.reader_count
        ]
        total_bytes = 0
        for count, key in enumerate(reversed(idle_keys), 1):
            total_bytes += self._shared_files[key].temporary_bytes
            if self._closed or count > MAX_IDLE_FILE_COUNT or total_bytes > MAX_IDLE_BYTES:
                self._shared_files.pop(key).stack.close()

    def _read_until_closed(self, audio: Audio) -> Iterator[Floats]:
        for block in audio.blocks:
            if self._closed:
                raise Error("The audio reader was closed before the recording ended.")
            yield block

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._evict_idle_files()
