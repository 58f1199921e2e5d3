"""Sequential input with look-ahead, for parsers that cannot seek."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Protocol

READ_SIZE = 1 << 16


class Readable(Protocol):
    def read(self, size: int = ..., /) -> bytes:
        """Returns at most `size` bytes, and b"" only at the end of the input."""


class ByteStream:
    """Blocks only for the bytes that a call requires, so that a live source is not delayed."""

    def __init__(self, read_source: Callable[[int], bytes]) -> None:
        self._read_source = read_source
        self._buffer = bytearray()
        self._has_ended = False

    @staticmethod
    def from_file(file: Readable) -> "ByteStream":
        # A buffered file's `read` blocks until it has the full size, and `read1` does not.
        return ByteStream(getattr(file, "read1", file.read))

    @staticmethod
    def from_chunks(chunks: Iterator[bytes]) -> "ByteStream":
        return ByteStream(lambda _: next(filter(None, chunks), b""))

    def peek(self, size: int, offset: int = 0) -> bytes:
        """Returns `size` bytes at `offset` without consuming them, or fewer at the end."""
        while len(self._buffer) < offset + size and not self._has_ended:
            data = self._read_source(READ_SIZE)
            self._buffer += data
            self._has_ended = not data
        return bytes(self._buffer[offset : offset + size])

    def peek_available(self, min_size: int) -> bytes:
        """Returns the bytes that have arrived: at least `min_size`, except at the end."""
        self.peek(min_size)
        return bytes(self._buffer[: max(min_size, READ_SIZE)])

    def read(self, size: int = READ_SIZE, /) -> bytes:
        """Consumes at most `size` bytes, and blocks only if none has arrived."""
        self.peek(1)
        return self.read_exactly(min(size, len(self._buffer)))

    def read_exactly(self, size: int) -> bytes:
        """Consumes `size` bytes, or fewer at the end."""
        data = self.peek(size)
        del self._buffer[:size]
        return data

    def read_chunks(self, size: int) -> Iterator[bytes]:
        """Consumes `size` bytes as they arrive, or fewer at the end."""
        while size and (data := self.read(min(size, READ_SIZE))):
            size -= len(data)
            yield data

    def skip_to(self, pattern: re.Pattern[bytes], match_size: int) -> bool:
        """Consumes the bytes before the next match of `pattern`. Returns whether there is one."""
        while len(window := self.peek_available(match_size)) >= match_size:
            if match := pattern.search(window):
                self.read_exactly(match.start())
                return True
            self.read_exactly(len(window) - match_size + 1)
        return False


@contextmanager
def spool_to_file(stream: Readable, head: bytes = b"") -> Iterator[IO[bytes]]:
    """Copies `head` and `stream` to a temporary file, for a decoder that must seek."""
    with tempfile.TemporaryFile() as file:
        file.write(head)
        shutil.copyfileobj(stream, file)
        yield file
