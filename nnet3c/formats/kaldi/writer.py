"""Writes Kaldi's tokens, numbers, vectors and matrices in binary, and matrices in text."""

import struct
from collections.abc import Iterable
from typing import IO

import numpy as np

from nnet3c.arrays import Floats, Ints


class Writer:
    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream

    def write_header(self) -> None:
        self.stream.write(b"\0B")

    def write_token(self, token: str, end: str = " ") -> None:
        self.stream.write((token + end).encode(errors="surrogateescape"))

    def write_integer(self, value: int) -> None:
        self.stream.write(struct.pack("<bi", 4, value))

    def write_float(self, value: float) -> None:
        # Kaldi accepts either size anywhere, and a double preserves a value from a text file.
        with np.errstate(all="ignore"):
            is_float32 = float(np.float32(value)) == value
        data = struct.pack("<bf", 4, value) if is_float32 else struct.pack("<bd", 8, value)
        self.stream.write(data)

    def write_boolean(self, value: bool) -> None:
        self.stream.write(b"T" if value else b"F")

    def write_integer_list(self, values: Ints) -> None:
        self.write_integer(len(values))
        self.stream.write(values.astype("<i4").tobytes())

    def write_array(self, values: Floats) -> None:
        self._write_shape(values.shape if values.size else (0,) * values.ndim)
        self.write_values(values)

    def _write_shape(self, shape: tuple[int, ...]) -> None:
        self.write_token("FV" if len(shape) == 1 else "FM")
        for length in shape:
            self.write_integer(length)

    def write_values(self, values: Floats) -> None:
        """Writes `values` as raw float32, with no type or shape."""
        self.stream.write(np.ascontiguousarray(values, "<f4").ravel().data)

    def write_binary_matrix(self, shape: tuple[int, int], row_blocks: Iterable[Floats]) -> None:
        """Writes a matrix with its header, consuming `row_blocks` lazily."""
        self.write_header()
        self._write_shape(shape)
        for block in row_blocks:
            self.write_values(block)

    def write_text_matrix(self, shape: tuple[int, int], row_blocks: Iterable[Floats]) -> None:
        row_format = "\n  " + "%.9g " * shape[1]  # Nine digits round-trip every float32.
        self.stream.write(b" [")
        for block in row_blocks:
            self.stream.writelines((row_format % tuple(row.tolist())).encode() for row in block)
        self.stream.write(b"]\n")
