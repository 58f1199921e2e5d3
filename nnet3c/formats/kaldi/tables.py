"""Tables of matrices by key: Kaldi's archives and script files, and single .npy files."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO

from nnet3c.arrays import Floats
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.kaldi.reader import Reader
from nnet3c.formats.kaldi.specifiers import (
    Opener,
    is_command,
    is_regular_output,
    list_referenced_paths,
    open_input,
    open_output,
    parse_table_specifier,
    read_input_bytes,
    reject_command,
)
from nnet3c.formats.kaldi.writer import Writer
from nnet3c.formats.npy import map_npy, to_float32, write_npy_header
from nnet3c.formats.text import parse_keyed_lines

_SCRIPT_ENTRY = re.compile(r"(.*?)(?::(\d{1,18}))?(?:\[([\d:, ]{0,80})\])?", re.DOTALL)
_MAX_ROW_OVERRUN = 3
"""As in Kaldi, a row range may end this many rows after the end of the matrix."""

type WriteMatrix = Callable[[str, tuple[int, int], Iterable[Floats]], None]
"""The parameters are the key, the shape, and the rows in any number of blocks."""


@dataclass(frozen=True, slots=True)
class LazyArray:
    """A callable that returns the array of one table entry, or raises that entry's error."""

    read: Callable[[], Floats]
    identity: str | Floats
    """Identifies the entry without further I/O: its file name and offset, or the loaded array."""

    def __call__(self) -> Floats:
        return self.read()


@dataclass
class InputTable:
    specifier: str
    check_entry: Callable[[str], None] = reject_command
    """Called with the file name or command of a script file entry, before it is opened."""

    def __post_init__(self) -> None:
        self.flags, self.filename = parse_table_specifier(self.specifier)
        if {"ark", "scp"} <= self.flags:
            cause = f"{format_value(self.specifier)} has both ark and scp; an input has one."
            raise Error(cause, "Use ark:FILE or scp:FILE.")

    @cached_property
    def _script_lines(self) -> list[tuple[str, str, str]]:
        return (
            list(parse_keyed_lines(read_input_bytes(self.filename), self.filename))
            if "scp" in self.flags
            else []
        )

    @property
    def entry_count(self) -> int | None:
        """The number of entries, or None for an archive, which has no index."""
        return None if "ark" in self.flags else len(self._script_lines) or 1

    def list_input_paths(self) -> list[str]:
        """Returns the paths that reading the table may open."""
        filenames = {_split_entry(entry)[0] for _, _, entry in self._script_lines}
        return list_referenced_paths({self.filename, *filenames})

    def __iter__(self) -> Iterator[tuple[str, LazyArray]]:
        if "npy" in self.flags:
            key = "_".join(Path(self.filename).stem.split())
            yield key, LazyArray(partial(_read_npy, self.filename), self.filename)
        elif "scp" in self.flags:
            for location, key, entry in self._script_lines:
                yield key, LazyArray(partial(self._read_script_entry, location, entry), entry)
        else:
            yield from _read_archive(self.filename)

    def _read_script_entry(self, location: str, entry: str) -> Floats:
        filename, offset, ranges = _split_entry(entry)
        with add_error_context(location):
            self.check_entry(filename)
            if filename.lower().endswith(".npy"):
                return _apply_ranges(_read_npy(filename), ranges)
            with open_input(filename) as stream, add_error_context(filename):
                if offset:
                    stream.seek(int(offset))
                array = _read_object(Reader(stream=stream))
                if is_command(filename):
                    stream.read()  # Drains the pipe, so that the command exits normally.
            return _apply_ranges(array, ranges)


def _read_npy(filename: str) -> Floats:
    return to_float32(map_npy(filename))


def _read_object(reader: Reader) -> Floats:
    reader.read_header()
    return reader.read_array()


def _read_archive(filename: str) -> Iterator[tuple[str, LazyArray]]:
    with open_input(filename) as stream:
        reader = Reader(stream=stream)
        reader.skip_prefix(codecs.BOM_UTF8)
        while True:
            with add_error_context(filename):
                if not reader.skip_white_space():
                    return
                key = reader.read_token()
                if "\0" in key:
                    raise reader.create_error(
                        f"The file is not an archive: the key {format_value(key)} has a NUL byte."
                    )
                with add_error_context(f"key {format_value(key)}"):
                    array = _read_object(reader)
            yield key, LazyArray(array.view, array)


def _split_entry(entry: str) -> tuple[str, str | None, str | None]:
    """Splits `FILE:OFFSET[RANGES]`, in which the offset and the ranges are optional."""
    match = _SCRIPT_ENTRY.fullmatch(entry)
    assert match is not None
    return match[1], match[2], match[3]


def _apply_ranges(array: Floats, ranges: str | None) -> Floats:
    """Slices `array` by Kaldi's inclusive `ranges`: first:last for rows, then for columns."""
    slices = []
    for axis, text in enumerate(ranges.replace(" ", "").split(",") if ranges else []):
        bounds = re.fullmatch(r"(\d+):(\d+)|:?", text)
        if bounds and axis < array.ndim:
            size = array.shape[axis]
            first, last = int(bounds[1] or 0), int(bounds[2] or size - 1)
            if first <= last < size + (_MAX_ROW_OVERRUN if axis == 0 else 0):
                slices.append(slice(first, last + 1))
                continue
        cause = f"The range [{ranges}] does not fit an array of shape {array.shape}."
        raise Error(cause, "Write [first:last] or [first:last,first:last], counting from 0.")
    return array[tuple(slices)]


class RandomAccessTable:
    """Random access to `table` by key, which reads the table only as far as the requested key.

    Unless `retain_entries` is set, an archive's entry is released when another key is requested,
    which bounds the memory for a long archive.
    """

    def __init__(self, table: InputTable, retain_entries: bool) -> None:
        self._table = table
        self._entries = iter(table)
        self._retains_entries = retain_entries or "ark" not in table.flags
        self._cache: dict[str, LazyArray] = {}
        self._previous_key = ""

    def find_entry(self, key: str) -> LazyArray | None:
        if "npy" in self._table.flags:  # The file's one array is the entry of every key.
            return next(iter(self._table))[1]
        if not self._retains_entries and key != self._previous_key:
            self._cache.pop(self._previous_key, None)
        self._previous_key = key
        while key not in self._cache and (entry := next(self._entries, None)):
            entry_key, array = entry
            self._cache[entry_key] = array
        return self._cache.get(key)


@dataclass
class OutputTable:
    specifier: str

    def __post_init__(self) -> None:
        self.flags, filename = parse_table_specifier(self.specifier)
        self.filenames = filename.split(",", 1) if {"ark", "scp"} <= self.flags else [filename]
        if "scp" in self.flags and (
            len(self.filenames) < 2 or not is_regular_output(self.filenames[0])
        ):
            remedy = "Write ark,scp:ARK,SCP, where ARK is a regular file."
            cause = "The scp flag requires an archive in a regular file, whose offsets it lists."
            raise Error(cause, remedy, self.specifier)

    def check_capacity(self, utterance_count: int) -> None:
        if "npy" in self.flags and utterance_count > 1:
            cause = f"A .npy file holds one utterance, but there are {utterance_count:,} or more."
            raise Error(cause, "Write an archive instead, such as ark:out.ark.")

    @contextmanager
    def open(self, opener: Opener = open_output) -> Iterator[WriteMatrix]:
        with ExitStack() as stack:
            # The script file is opened first, so that it is renamed after the archive.
            script = stack.enter_context(opener(self.filenames[1])) if "scp" in self.flags else None
            archive = stack.enter_context(opener(self.filenames[0]))
            yield partial(self._write_entry, archive, script)

    def _write_entry(
        self,
        archive: IO[bytes],
        script: IO[bytes] | None,
        key: str,
        shape: tuple[int, int],
        row_blocks: Iterable[Floats],
    ) -> None:
        writer = Writer(archive)
        with add_error_context(self.filenames[0]):
            if "npy" in self.flags:
                self.check_capacity(2 if archive.tell() else 1)
                write_npy_header(archive, "<f4", shape)
                for block in row_blocks:
                    writer.write_values(block)
            else:
                writer.write_token(key)
                if script is not None:
                    Writer(script).write_token(
                        f"{key} {self.filenames[0]}:{archive.tell()}", end="\n"
                    )
                if "t" in self.flags:
                    writer.write_text_matrix(shape, row_blocks)
                else:
                    writer.write_binary_matrix(shape, row_blocks)
            archive.flush()
