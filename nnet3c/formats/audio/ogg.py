"""Splits a chained Ogg stream into links, since FFmpeg stops at a change of codec or rate."""

import re
from collections.abc import Iterator

from nnet3c.formats.audio.byte_stream import ByteStream

_PAGE_HEADER = re.compile(rb"OggS\0.{22}", re.DOTALL)
_PAGE_HEADER_BYTES = 27
_FLAGS_OFFSET = 5
_BEGINS_STREAM, _ENDS_STREAM = 2, 4


class OggChain:
    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self.is_truncated = False
        """Whether some link that was read lacks its last page."""

    def read_links(self) -> Iterator[ByteStream]:
        while self._peek_page():
            pages = self._read_pages()
            yield ByteStream.from_chunks(pages)
            for _ in pages:  # The decoder may have stopped early.
                pass

    def _read_pages(self) -> Iterator[bytes]:
        """Consumes one link: a first page for each multiplexed stream, then their other pages."""
        has_data, has_ended = False, False
        while page := self._peek_page():
            is_first = bool(page[_FLAGS_OFFSET] & _BEGINS_STREAM)
            if is_first and has_data:
                break
            has_data, has_ended = has_data or not is_first, bool(page[_FLAGS_OFFSET] & _ENDS_STREAM)
            yield self._stream.read_exactly(len(page))
        self.is_truncated |= not has_ended

    def _peek_page(self) -> bytes:
        """Skips any bytes that are not a page. Returns the next complete page, or b""."""
        stream = self._stream
        if not stream.skip_to(_PAGE_HEADER, _PAGE_HEADER_BYTES):
            return b""
        segment_count = stream.peek(_PAGE_HEADER_BYTES)[-1]
        segment_sizes = stream.peek(segment_count, _PAGE_HEADER_BYTES)
        size = _PAGE_HEADER_BYTES + segment_count + sum(segment_sizes)
        return page if len(page := stream.peek(size)) == size else b""
