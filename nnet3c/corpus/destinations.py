"""The outputs of `decode`: one stream or one file per item, and optional lattices."""

from __future__ import annotations

import logging
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING
from urllib.parse import quote

from nnet3c.atomic_file import (
    get_file_size,
    get_partial_path,
    lock_file,
    open_partial_file,
    write_atomically,
)
from nnet3c.corpus.journal import Journal, check_partial_files
from nnet3c.errors import Error, add_error_context
from nnet3c.formats.kaldi.specifiers import (
    check_output_paths,
    is_regular_output,
    list_referenced_paths,
    open_output,
)
from nnet3c.formats.kaldi.wav_scp import AUDIO_SUFFIXES, Recording
from nnet3c.formats.transcripts import SUBTITLE_FORMATS, TranscriptFormat, TranscriptWriter
from nnet3c.lattice.lattice import format_kaldi_lattice

if TYPE_CHECKING:
    from nnet3c.asr.recognizer import Recognizer
    from nnet3c.asr.results import Result

_DATA_SUFFIXES = (".scp", ".mdl", ".raw", ".fst", ".npy", ".onnx", ".conf")
_UNSAFE_CHARACTER = r'[/\\:*?"<>|%\x00]'


@dataclass(frozen=True, slots=True)
class Destinations:
    output_format: TranscriptFormat
    output: str
    output_directory: str | None
    lattices: str | None
    word_table: str | None
    per_utterance: bool
    has_key_prefix: bool
    """Whether each line of text in `output` starts with its key."""

    def check_outputs(self, recordings: Sequence[Recording] | None, inputs: list[str]) -> None:
        """Validates the outputs before decoding. `recordings` is None for a feature table."""
        self._check_option_conflicts()
        if self.output_format in SUBTITLE_FORMATS and not self.output_directory:
            _check_single_recording(recordings)
        item_paths = [
            str(self.get_path(item)) for item in recordings or () if self.output_directory
        ]
        output_names = [name for name in (self.output, self.lattices, self.word_table) if name]
        check_output_paths([*output_names, *dict.fromkeys(item_paths)], inputs)
        for name in filter(is_regular_output, output_names):
            _check_output_name(name, may_be_binary=name == self.lattices)

    def _check_option_conflicts(self) -> None:
        if self.output_directory and self.output != "-":
            raise Error("Both --output and --output-dir are given.", "Remove one of them.")
        outputs = {
            "--output": None if self.output_directory else self.output,
            "--lattices": self.lattices,
            "--word-table": self.word_table,
        }
        flags = [flag for flag, name in outputs.items() if name == "-"]
        if len(flags) > 1:
            cause = f"{' and '.join(flags)} would each write to standard output."
            raise Error(cause, "Specify a file name for all but one of them.")

    def get_path(self, recording: Recording) -> Path:
        """Returns the output file of `recording`, with its key escaped to a single file name."""
        name = re.sub(_UNSAFE_CHARACTER, lambda match: quote(match[0], ""), recording.key)
        return Path(
            self.output_directory or "",
            f"{name}.{'txt' if self.output_format == 'text' else self.output_format}",
        )

    def check_existing_files(self, recordings: Sequence[Recording], journal: Journal) -> None:
        """Raises if an output would replace a partial file, or a file in the audio directory."""
        if not self.output_directory or journal.overwrite:
            return
        if not journal.resume:
            check_partial_files(map(self.get_path, recordings), can_resume=True)
        sources = filter(
            os.path.isfile, list_referenced_paths({item.split_offset()[0] for item in recordings})
        )
        directories = {os.path.dirname(source) or os.curdir for source in sources}
        if not any(os.path.samefile(directory, self.output_directory) for directory in directories):
            return
        for recording in recordings:
            path = self.get_path(recording)
            if get_file_size(path) and recording.name not in journal.recorded_keys:
                cause = "The output exists in the audio directory, and may be a reference text."
                remedy = "Choose another --output-dir, or add --overwrite to replace it."
                raise Error(cause, remedy, str(path))

    def create_journal(
        self, settings: object, model_files: Sequence[str], resume: bool, overwrite: bool
    ) -> Journal:
        streams = [*filter(None, (None if self.output_directory else self.output, self.lattices))]
        output_settings = (
            self.output_format,
            self.per_utterance,
            self.has_key_prefix,
            self.output_directory and Path(self.output_directory),
        )
        return Journal(
            streams,
            (output_settings, settings),
            model_files,
            resume,
            self.output_directory,
            overwrite=overwrite,
        )

    @contextmanager
    def open(self, journal: Journal, recognizer: Recognizer) -> Iterator[ResultWriter]:
        with journal.track_run(), ExitStack() as stack:
            shared_writer = None
            if not self.output_directory:
                stream = stack.enter_context(journal.open(self.output))
                kept_lines = journal.read_resumed_lines(self.output)
                shared_writer = TranscriptWriter(
                    stream, self.output_format, self.has_key_prefix, self.per_utterance, kept_lines
                )
            lattices = stack.enter_context(journal.open(self.lattices)) if self.lattices else None
            if self.word_table:
                words = (
                    b"%s %d\n" % (word, label) for label, word in recognizer.iterate_word_table()
                )
                stack.enter_context(open_output(self.word_table)).writelines(words)
            yield ResultWriter(self, journal, shared_writer, lattices)


@dataclass(frozen=True, slots=True)
class ResultWriter:
    destinations: Destinations
    journal: Journal
    shared_writer: TranscriptWriter | None
    """None if each item has its own file."""
    lattice_stream: IO[bytes] | None

    def write_results(
        self, recording: Recording, results: list[Result], is_complete: bool = True
    ) -> None:
        """In an output directory, results that are not complete stay in a .partial file."""
        if self.shared_writer:
            with add_error_context(self.destinations.output):
                self.shared_writer.write(recording, results)
        else:
            self._write_item_file(recording, results, is_complete)
        if self.lattice_stream:
            self._write_lattices(self.lattice_stream, recording, results)
        self.journal.flush_outputs()

    def _write_item_file(
        self, recording: Recording, results: list[Result], is_complete: bool
    ) -> None:
        destinations, path = self.destinations, self.destinations.get_path(recording)
        open_file = write_atomically if is_complete else open_partial_file
        with lock_file(path), open_file(path) as file, add_error_context(path):
            writer = TranscriptWriter(
                file, destinations.output_format, False, destinations.per_utterance
            )
            writer.write(recording, results)
        if not is_complete:
            message = (
                f"The finished utterances of {recording.name} are in {get_partial_path(path)}."
            )
            logging.getLogger("nnet3c").warning(message)

    def _write_lattices(
        self, stream: IO[bytes], recording: Recording, results: list[Result]
    ) -> None:
        lines = format_kaldi_lattice(
            recording.key, (result.lattice for result in results if result.lattice)
        )
        with add_error_context(self.destinations.lattices):
            stream.writelines(line.encode(errors="surrogateescape") for line in lines)


def _check_single_recording(recordings: Sequence[Recording] | None) -> None:
    keys = {item.parent_key or item.key for item in recordings or () if not item.error}
    if recordings is None or len(keys) > 1:
        actual = "is a feature table" if recordings is None else f"has {len(keys)} recordings"
        cause = f"A subtitle file is for one recording, but the input {actual}."
        raise Error(cause, "Specify --output-dir DIR: a file for each recording or segment.")


def _check_output_name(name: str, may_be_binary: bool) -> None:
    """Rejects an output `name` that denotes audio or binary data, as after `-o *.wav`."""
    if name.lower().endswith(".gz"):
        command = f"| gzip -c > {shlex.quote(name)}"
        remedy = f"Write through a pipe, with this as the name: {shlex.quote(command)}"
        raise Error("The output name ends in .gz, but results are not compressed.", remedy, name)
    is_data_file = name.lower().endswith((*AUDIO_SUFFIXES, *_DATA_SUFFIXES))
    if not (is_data_file or may_be_binary) and os.path.isfile(name):
        with add_error_context(name), open(name, "rb") as file:
            is_data_file = b"\0" in file.read(4096)
    if is_data_file:
        cause = "The output name denotes audio or other data; expected a text file."
        raise Error(cause, "Specify the output file name directly after the option.", name)
