"""Word and phone symbol tables, stored as arrays so that large vocabularies stay compact."""

from __future__ import annotations

import shlex
import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.text import parse_numbered_lines
from nnet3c.jit import Array

MAX_LABEL = 2**31 - 1
_INDEX_BITS = 31


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Returns `(location, line)` for each non-blank line of `path`."""
    with add_error_context(path):
        data = path.read_bytes()
    return parse_numbered_lines(data, path)


def is_utf8(symbol: bytes) -> bool:
    return symbol.isascii() or symbol.decode(errors="ignore").encode() == symbol


def parse_label(text: str, location: str) -> int:
    if not (text.isdecimal() and len(text) < 11 and int(text) <= MAX_LABEL):
        cause = f"The label is {format_value(text)}; expected an integer from 0 to {MAX_LABEL:,}."
        raise Error(cause, "Correct the line.", location)
    return int(text)


def read_labels(path: Path) -> list[int]:
    """Reads integers separated by white space or colons, as in disambig_tid.int or silence.csl."""
    return [
        parse_label(field, location)
        for location, line in read_lines(path)
        for field in line.replace(":", " ").split()
    ]


def _hash_symbol(symbol: bytes) -> int:
    """Returns a hash that is equal in all processes, and whose low `_INDEX_BITS` bits are 0."""
    return zlib.crc32(symbol) << _INDEX_BITS


class SymbolTable(NamedTuple):
    labels: Ints
    """Sorted. A label occurs once for each of its symbols."""
    offsets: Ints
    """The symbol of `labels[i]` is `text[offsets[i]:offsets[i + 1]]`."""
    text: Array
    hash_index: Ints
    """Sorted. For each `i`, the `_hash_symbol` of its symbol plus `i`."""

    @staticmethod
    def from_entries(entries: Iterable[tuple[int, bytes]]) -> SymbolTable:
        """Builds a table from `(label, symbol)` pairs in any order."""
        labels = array("q")
        symbols = []
        for label, symbol in entries:
            labels.append(label)
            symbols.append(symbol)
        order = np.argsort(labels, kind="stable")
        symbols = [symbols[index] for index in order]
        text = np.frombuffer(b"".join(symbols), np.uint8)
        offsets = np.cumsum([0, *map(len, symbols)])
        hashes = np.fromiter(map(_hash_symbol, symbols), np.int64, len(symbols))
        hash_index = np.sort(hashes + np.arange(len(symbols)))
        return SymbolTable(np.array(labels)[order], offsets, text, hash_index)

    @staticmethod
    def from_file(path: Path) -> SymbolTable:
        def parse_entry(location: str, line: str) -> tuple[int, bytes]:
            *symbol, label = line.rsplit(maxsplit=1)
            encoded = "".join(symbol).encode(errors="surrogateescape")
            if not is_utf8(encoded):
                remedy = (
                    "Convert the file to UTF-8. If it is Latin-1, replace it with the output of "
                    f"`iconv -f latin1 -t utf-8 {shlex.quote(str(path))}`."
                )
                raise Error(f"The symbol {encoded[:60]!r} is not valid UTF-8.", remedy, location)
            return parse_label(label, location), encoded

        return SymbolTable.from_entries(parse_entry(*entry) for entry in read_lines(path))

    def add_symbol(self, symbol: str) -> tuple[SymbolTable, int]:
        """Returns a table that contains `symbol`, and its label. `self` is not modified."""
        if (index := self.find_index(symbol)) is not None:
            return self, int(self.labels[index])
        label = int(self.labels.max(initial=0)) + 1
        text = np.append(self.text, np.frombuffer(symbol.encode(), np.uint8))
        offsets = np.append(self.offsets, len(text))
        key = _hash_symbol(symbol.encode()) + len(self.labels)
        hash_index = np.insert(self.hash_index, self.hash_index.searchsorted(key), key)
        return SymbolTable(np.append(self.labels, label), offsets, text, hash_index), label

    def get_symbol(self, label: int) -> str:
        """Returns the first symbol of `label`, or `label` in decimal if it has no symbol."""
        index = self.labels.searchsorted(label)
        if index == len(self.labels) or self.labels[index] != label:
            return str(label)
        return self._get_bytes(int(index)).decode(errors="replace")

    def items(self) -> Iterator[tuple[int, bytes]]:
        text = self.text.tobytes()
        symbols = (text[start:end] for start, end in pairwise(self.offsets.tolist()))
        return zip(self.labels.tolist(), symbols)

    def find_index(self, symbol: str) -> int | None:
        """Returns the last index in `labels` that has `symbol`, or None. Takes logarithmic time."""
        encoded = symbol.encode(errors="backslashreplace")
        first_key = _hash_symbol(encoded)
        start, end = self.hash_index.searchsorted([first_key, first_key + 2**_INDEX_BITS - 1])
        for key in reversed(self.hash_index[start:end].tolist()):
            if self._get_bytes(key - first_key) == encoded:
                return int(key - first_key)
        return None

    def _get_bytes(self, index: int) -> bytes:
        return self.text[self.offsets[index] : self.offsets[index + 1]].tobytes()
