"""Random access to a sequential track, through a temporary file of its decoded samples.

Seeking in MP3, AAC or Opus is either inexact or a scan from the start. With this cache, any
number of segments in any order cost one pass, and have the samples of the whole recording.
"""

from collections.abc import Iterator
from typing import IO

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.errors import Error, add_error_context

_SAMPLE_BYTES = 4


class SampleCache:
    def __init__(self, mono_blocks: Iterator[Floats], file: IO[bytes]) -> None:
        self._blocks, self._file = mono_blocks, file
        self._error: Error | None = None
        self.size_bytes = 0

    def decode_until(self, sample_count: int) -> int:
        """Decodes at least `sample_count` samples, or all. Returns the number in the cache."""
        while self.size_bytes < sample_count * _SAMPLE_BYTES:
            if self._error:
                raise self._error
            try:
                if (block := next(self._blocks, None)) is None:
                    break
                with add_error_context("the temporary file of decoded samples"):
                    self._file.seek(self.size_bytes)
                    self.size_bytes += self._file.write(block.tobytes())
            except Error as error:  # A later segment must not treat this as the end of the audio.
                self._error = error
        return self.size_bytes // _SAMPLE_BYTES

    def read_block(self, index: int, sample_count: int) -> Floats:
        self._file.seek(index * _SAMPLE_BYTES)
        return np.frombuffer(self._file.read(sample_count * _SAMPLE_BYTES), np.float32)
