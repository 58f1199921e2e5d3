"""Converts SIGINT, SIGTERM and SIGHUP to an exception or a flag, so that results are saved."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

STOP_SIGNALS = [
    number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")
]
DUPLICATE_SIGNAL_SECONDS = 2.0
"""`timeout`, process wrappers and a closing terminal deliver one request as several signals."""


class SignalInterrupt(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class SignalHandler:
    """Raises `SignalInterrupt` in the main thread.

    While `is_deferred`, the first signal only sets `signal_number`. A later one always raises,
    so that a blocked write can be aborted.
    """

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self.is_deferred = False
        self._received_at = 0.0

    def __call__(self, signal_number: int, _frame: object) -> None:
        if self.signal_number is None:
            self.signal_number, self._received_at = signal_number, time.monotonic()
            if not self.is_deferred:
                self.raise_if_signalled()
        elif time.monotonic() - self._received_at > DUPLICATE_SIGNAL_SECONDS:
            self.raise_if_signalled()

    def raise_if_signalled(self) -> None:
        """Raises a pending interrupt. Loops poll this, since C callbacks discard exceptions."""
        if self.signal_number is not None:
            raise SignalInterrupt(self.signal_number)

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Postpones `SignalInterrupt` to the end of the block."""
        self.is_deferred = True
        try:
            yield
        finally:
            self.is_deferred = False
        self.raise_if_signalled()


@contextmanager
def handle_signals() -> Iterator[SignalHandler]:
    """Installs a handler for each of `STOP_SIGNALS` that is not ignored, as under `nohup`."""
    handler = SignalHandler()
    previous_hook = sys.unraisablehook

    def report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if not isinstance(unraisable.exc_value, SignalInterrupt):
            previous_hook(unraisable)

    with ExitStack() as stack:
        sys.unraisablehook = report_unraisable
        stack.callback(setattr, sys, "unraisablehook", previous_hook)
        for signal_number in STOP_SIGNALS:
            if signal.getsignal(signal_number) != signal.SIG_IGN:
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, handler))
        yield handler


def raise_pending_signal() -> None:
    """Raises `SignalInterrupt` again if a callback or a finalizer has discarded it."""
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, SignalHandler) and not handler.is_deferred:
        handler.raise_if_signalled()
