"""Reads Kaldi's tokens, numbers, vectors and matrices, in binary or text.

Length fields are untrusted: memory is allocated only for bytes that the input contains.
"""

import codecs
import io
import math
import re
import struct

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.errors import Error, format_value
from nnet3c.formats.lfs import POINTER_PREFIX, check_not_lfs_pointer

DAMAGED_FILE_REMEDY = "The file is damaged or has another format. Download or write it again."
MAX_TOKEN_LENGTH = 4096
_MIN_READ_SIZE = 1 << 16
_MAX_READ_SIZE = 1 << 24
_WHITE_SPACE = re.compile(rb"\s*")
_TOKEN = re.compile(rb"\S{0,%d}" % MAX_TOKEN_LENGTH)
_PERCENTILE_CODES = np.array([0, 64, 192, 255], np.float32)
"""The byte values of a compressed column's 0th, 25th, 75th and 100th percentiles."""


class Reader:
    """Parses the buffer `data`, which is refilled from `stream` if one is given."""

    def __init__(self, data: bytes = b"", stream: io.BufferedIOBase | None = None) -> None:
        self.is_binary = False
        self._stream = stream
        self._buffer = data
        self._offset = 0
        self._buffer_start = stream.tell() if stream is not None and stream.seekable() else 0
        self._line_number = 1
        self._line_count_offset = 0

    @property
    def location(self) -> str:
        """The line number for text in memory, or else the byte offset."""
        if self.is_binary or self._stream is not None:
            return f"byte {self._buffer_start + self._offset}"
        self._line_number += self._buffer.count(b"\n", self._line_count_offset, self._offset)
        self._line_count_offset = self._offset
        return f"line {self._line_number}"

    def create_error(self, cause: str) -> Error:
        return Error(cause, DAMAGED_FILE_REMEDY, self.location)

    def _fill_buffer(self, size: int) -> bool:
        """Returns whether `size` more bytes exist. Never blocks on a pipe for more than `size`."""
        missing_size = size - (len(self._buffer) - self._offset)
        if missing_size <= 0 or self._stream is None:
            return missing_size <= 0
        if missing_size > _MAX_READ_SIZE and self._stream.seekable():
            position = self._stream.tell()
            file_size = self._stream.seek(0, io.SEEK_END)
            self._stream.seek(position)
            if position + missing_size > file_size:
                return False
        blocks = [self._buffer[self._offset :]]
        while missing_size > 0:
            block = self._stream.read1(min(max(missing_size, _MIN_READ_SIZE), _MAX_READ_SIZE))
            if not block:
                break
            blocks.append(block)
            missing_size -= len(block)
        self._buffer = b"".join(blocks)
        self._buffer_start += self._offset
        self._offset = 0
        return missing_size <= 0

    def _read_bytes(self, size: int) -> memoryview:
        if size < 0:
            raise self.create_error(f"A length field gives {size:,} bytes; expected 0 or more.")
        if not self._fill_buffer(size):
            raise self.create_error(f"The file ends early: expected {size:,} more bytes.")
        self._offset += size
        return memoryview(self._buffer)[self._offset - size : self._offset]

    def skip_prefix(self, prefix: bytes) -> bool:
        """Consumes `prefix` if the input continues with it, and returns whether it does."""
        for length in range(1, len(prefix) + 1):
            if not self._fill_buffer(length):
                return False
            if not self._buffer.startswith(prefix[:length], self._offset):
                return False
        self._offset += len(prefix)
        return True

    def _match_pattern(self, pattern: re.Pattern[bytes]) -> bytes:
        match = pattern.match(self._buffer, self._offset)
        assert match is not None
        return match[0]

    def skip_white_space(self) -> bool:
        """Returns whether any input remains after the white space."""
        while self._fill_buffer(1):
            self._offset += len(self._match_pattern(_WHITE_SPACE))
            if self._offset < len(self._buffer):
                return True
        return False

    def read_until(self, delimiter: bytes) -> bytes:
        """Returns the input before the next `delimiter` byte, and consumes the delimiter."""
        blocks = []
        while (index := self._buffer.find(delimiter, self._offset)) < 0:
            blocks.append(self._buffer[self._offset :])
            self._offset = len(self._buffer)
            if not self._fill_buffer(1):
                raise self.create_error(f"The file ends early: expected {delimiter.decode()!r}.")
        blocks.append(self._buffer[self._offset : index])
        self._offset = index + 1
        return b"".join(blocks)

    def read_header(self) -> None:
        """Sets `is_binary` from the start of a Kaldi object."""
        if self.skip_prefix(POINTER_PREFIX):
            check_not_lfs_pointer(POINTER_PREFIX)
        self.skip_prefix(codecs.BOM_UTF8)
        self.is_binary = self.skip_prefix(b"\0B")

    def peek_token(self) -> str:
        """Returns the next token without consuming it, or "" at the end of the input."""
        if not self.skip_white_space():
            return ""
        token = self._match_pattern(_TOKEN)
        while self._offset + len(token) == len(self._buffer) and self._fill_buffer(len(token) + 1):
            token = self._match_pattern(_TOKEN)
        if len(token) == MAX_TOKEN_LENGTH:
            raise self.create_error(f"A token reaches the limit of {MAX_TOKEN_LENGTH:,} bytes.")
        return token.decode(errors="surrogateescape")

    def read_token(self) -> str:
        token = self.peek_token()
        if not token:
            raise self.create_error("The file ends early: expected a token.")
        self._offset += len(token.encode(errors="surrogateescape"))
        if self._buffer.startswith((b" ", b"\t"), self._offset):
            self._offset += 1
        return token

    def accept_token(self, token: str) -> bool:
        """Consumes `token` if it is next, and returns whether it is."""
        is_next = self.peek_token() == token
        if is_next:
            self.read_token()
        return is_next

    def expect_token(self, expected: str) -> None:
        actual = self.peek_token()
        if not actual:
            raise self.create_error(f"The file ends early: expected {expected}.")
        if actual != expected:
            raise self.create_error(f"Expected {expected}, but found {format_value(actual)}.")
        self.read_token()

    def read_integer(self) -> int:
        if not self.is_binary:
            return int(self.read_integers(1)[0])
        size, value = struct.unpack("<bi", self._read_bytes(5))
        if size != 4:
            raise self.create_error(f"The size byte of an integer is {size}; expected 4.")
        return int(value)

    def read_integers(self, count: int) -> Ints:
        """Reads `count` consecutive integers, which have no length prefix."""
        if not self.is_binary:
            tokens = [self.read_token() for _ in range(count)]
            return self._parse_numbers(tokens, np.int32).astype(np.int64)
        items = np.frombuffer(self._read_bytes(5 * count), [("size", "i1"), ("value", "<i4")])
        invalid_sizes = items["size"][items["size"] != 4]
        if len(invalid_sizes):
            cause = f"The size byte of an integer is {invalid_sizes[0]}; expected 4."
            raise self.create_error(cause)
        return items["value"].astype(np.int64)

    def read_float(self) -> float:
        if not self.is_binary:
            return float(self._parse_numbers([self.read_token()], np.float64)[0])
        size = self._read_bytes(1)[0]
        if size not in (4, 8):
            raise self.create_error(f"The size byte of a float is {size}; expected 4 or 8.")
        return float(struct.unpack("<f" if size == 4 else "<d", self._read_bytes(size))[0])

    def read_boolean(self) -> bool:
        self.skip_white_space()
        if self.skip_prefix(b"T"):
            return True
        if self.skip_prefix(b"F"):
            return False
        raise self.create_error(f"Expected T or F, but found {format_value(self.peek_token())}.")

    def read_integer_list(self, column_count: int = 1) -> Ints:
        """Reads a list of integers, or a list of pairs if `column_count` is 2."""
        if self.is_binary:
            values = np.frombuffer(self._read_bytes(4 * column_count * self.read_integer()), "<i4")
        else:
            tokens = self._read_bracketed_text().replace(b",", b" ").split()
            values = self._parse_numbers(tokens, np.int32)
        if len(values) % column_count:
            raise self.create_error(f"The list has {len(values):,} integers; expected pairs.")
        return values.astype(np.int64).reshape((-1, column_count) if column_count > 1 else -1)

    def read_vector(self) -> Floats:
        array = self.read_array()
        if array.ndim == 2 and (self.is_binary or len(array) > 1):
            cause = f"Expected a vector, but found a matrix of shape {array.shape}."
            raise self.create_error(cause)
        return array.ravel()

    def read_matrix(self) -> Floats:
        array = self.read_array()
        if array.ndim == 1:
            cause = f"Expected a matrix, but found a vector of length {len(array):,}."
            raise self.create_error(cause)
        return array

    def read_array(self) -> Floats:
        """Reads a vector or a matrix as float32. A text vector is read as a matrix of one row."""
        with np.errstate(all="ignore"):
            return self._read_binary_array() if self.is_binary else self._read_text_matrix()

    def read_symmetric_matrix(self, dim: int) -> Floats:
        """Reads a `dim` by `dim` matrix that is stored as its lower triangle, as float64."""
        value_count = dim * (dim + 1) // 2
        expected = f"Expected a symmetric matrix of size {dim}"
        if self.is_binary:
            type_token = self.read_token()
            if type_token not in ("FP", "DP"):
                raise self.create_error(f"{expected}, but found {format_value(type_token)}.")
            actual_dim = self.read_integer()
            if actual_dim != dim:
                raise self.create_error(f"{expected}, but found size {actual_dim}.")
            values = self._read_values("<f4" if type_token == "FP" else "<f8", value_count)
        else:
            values = self._parse_numbers(self._read_bracketed_text().split(), np.float64)
        if len(values) != value_count:
            raise self.create_error(f"{expected}, but found {len(values):,} values.")
        lower_triangle = np.zeros((dim, dim))
        lower_triangle[np.tri(dim, dtype=bool)] = values
        return lower_triangle + np.tril(lower_triangle, -1).T

    def _read_binary_array(self) -> Floats:
        type_token = self.read_token()
        if type_token in ("CM", "CM2", "CM3"):
            return self._read_compressed_matrix(type_token)
        if type_token not in ("FV", "DV", "FM", "DM"):
            cause = f"Expected a vector or a matrix, but found {format_value(type_token)}."
            raise self.create_error(cause)
        dtype = "<f4" if type_token[0] == "F" else "<f8"
        shape = [self.read_integer() for _ in range(1 if type_token[1] == "V" else 2)]
        return self._read_values(dtype, *shape).astype("<f4", copy=False)

    def _read_values(self, dtype: str, *shape: int) -> Floats:
        """Reads an array of `shape`. As in Kaldi, every dimension of an empty array is 0."""
        if min(shape) < 0:
            raise self.create_error(f"The array's shape is {shape}; expected no negative length.")
        count = math.prod(shape)
        values = np.frombuffer(self._read_bytes(count * np.dtype(dtype).itemsize), dtype)
        return values.reshape(shape if count else (0,) * len(shape))

    def _read_compressed_matrix(self, type_token: str) -> Floats:
        minimum, value_range, row_count, column_count = struct.unpack("<ffii", self._read_bytes(16))

        def read_quantized(dtype: str, *shape: int) -> Floats:
            step = np.float32(value_range / np.iinfo(dtype).max)
            return self._read_values(dtype, *shape).astype(np.float32) * step + np.float32(minimum)

        if type_token != "CM":
            return read_quantized("<u2" if type_token == "CM2" else "u1", row_count, column_count)
        percentiles = read_quantized("<u2", column_count, 4)
        return _decode_columns(self._read_values("u1", column_count, row_count), percentiles)

    def _read_bracketed_text(self) -> bytes:
        if not (self.skip_white_space() and self.skip_prefix(b"[")):
            raise self.create_error(f"Expected '[', but found {format_value(self.peek_token())}.")
        return self.read_until(b"]")

    def _read_text_matrix(self) -> Floats:
        lines = self._read_bracketed_text().replace(b";", b"\n").splitlines()
        rows = [self._parse_numbers(line.split(), np.float32) for line in lines if line.strip()]
        lengths = {len(row) for row in rows}
        if len(lengths) > 1:
            cause = f"A matrix has rows of {min(lengths)} and of {max(lengths)} values."
            raise self.create_error(cause)
        return np.stack(rows) if rows else np.zeros((0, 0), np.float32)

    def _parse_numbers(self, tokens: list[bytes] | list[str], dtype: type[np.number]) -> Floats:
        try:
            return np.array(tokens, dtype)
        except (ValueError, OverflowError) as error:
            raise self.create_error(f"Expected numbers: {str(error)[:100]}.") from None


def _decode_columns(codes: Floats, percentiles: Floats) -> Floats:
    """Returns the matrix whose column `i` interpolates `codes[i]` between `percentiles[i]`."""
    if codes.size == 0:
        return np.zeros((0, 0), np.float32)
    intervals = (codes > 64).astype(np.int8) + (codes > 192)
    slopes = np.diff(percentiles) / np.diff(_PERCENTILE_CODES)
    interval_starts = np.take_along_axis(percentiles, intervals, 1)
    code_offsets = codes - _PERCENTILE_CODES[intervals]
    values = interval_starts + np.take_along_axis(slopes, intervals, 1) * code_offsets
    return np.ascontiguousarray(values.T)
