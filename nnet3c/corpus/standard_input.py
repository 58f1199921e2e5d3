"""Wraps standard input so that a stop signal acts as end of file."""

from __future__ import annotations

import io
import os
import select
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from nnet3c.corpus.signals import SignalHandler
from nnet3c.errors import Error

if TYPE_CHECKING:
    from collections.abc import Buffer

POLL_SECONDS = 0.1
PIPE_CAPACITY = 65536


class SignalledInput(io.RawIOBase):
    """After a signal, returns what is already in the pipe and then end of file."""

    def __init__(self, pipe: io.BufferedIOBase, handler: SignalHandler) -> None:
        self._pipe = pipe
        self._handler = handler
        self._drainable_bytes = PIPE_CAPACITY
        self._descriptor: int | None = None
        if os.name == "posix":  # On Windows, select takes only sockets.
            with suppress(io.UnsupportedOperation):
                self._descriptor = pipe.fileno()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        if self._drainable_bytes <= 0 or not self._wait_for_data():
            self._drainable_bytes = 0
            return 0
        view = memoryview(buffer)
        data = self._pipe.read1(len(view))
        view[: len(data)] = data
        if self._handler.signal_number:
            self._drainable_bytes -= len(data)
        return len(data)

    def _wait_for_data(self) -> bool:
        """Returns False if a signal has arrived and a read could block."""
        if self._descriptor is None:
            return not self._handler.signal_number
        while True:
            is_signalled = bool(self._handler.signal_number)
            if select.select([self._descriptor], [], [], POLL_SECONDS)[0]:
                return True
            if is_signalled:
                return False


def open_standard_input(handler: SignalHandler) -> io.BufferedReader:
    """Returns standard input, and makes the first signal to `handler` act as end of file."""
    if sys.stdin.isatty():
        remedy = "Pipe audio in, as in: arecord -f S16_LE -r 16000 | nnet3c decode MODEL -"
        raise Error("Standard input is a terminal; expected a pipe or a file.", remedy)
    handler.is_deferred = True
    return io.BufferedReader(SignalledInput(cast(io.BufferedIOBase, sys.stdin.buffer), handler))
