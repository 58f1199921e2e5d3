"""Messages and progress, which go to standard error."""

import logging
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import typer

from nnet3c.atomic_file import get_partial_path
from nnet3c.corpus.journal import Journal
from nnet3c.corpus.signals import SignalHandler, SignalInterrupt, handle_signals

LOG_INTERVAL_SECONDS = 30


@contextmanager
def _suppress_stderr_errors() -> Iterator[None]:
    """Ignores a failed write to standard error, so that results are still written."""
    try:
        yield
    except OSError:
        # Otherwise the flush at exit would fail too, and change the exit status.
        with suppress(OSError), open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), sys.stderr.fileno())


def print_message(message: str) -> None:
    with _suppress_stderr_errors():
        print(f"nnet3c: {message}".replace("\n", "\n  "), file=sys.stderr)


def show_partial_text(text: str) -> None:
    if sys.stderr.isatty():  # Half the width, since many characters occupy two columns.
        width = shutil.get_terminal_size().columns // 2 - 1
        with _suppress_stderr_errors():
            print(f"\r\x1b[K{text[-width:]}", end="", file=sys.stderr, flush=True)
    elif text:
        print_message(f"partial: {text}")


@contextmanager
def print_log_messages() -> Iterator[None]:
    """Prints the records of the `nnet3c` logger to standard error inside the block."""

    class MessageHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            severity = "error" if record.levelno >= logging.ERROR else "note"
            print_message(f"{severity}: {record.getMessage()}")

    logger = logging.getLogger("nnet3c")
    handler = MessageHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def show_progress(
    unit: str, total: int | None, is_enabled: bool = True
) -> Iterator[Callable[..., None]]:
    """Yields a callback that takes the completed count and, optionally, a new total.

    Shows a bar if standard error is a terminal, and otherwise a line every `LOG_INTERVAL_SECONDS`.
    """
    if not (is_enabled and sys.stderr.isatty()):
        last_log_time = time.monotonic()

        def log_progress(count: int, total: int | None = total) -> None:
            nonlocal last_log_time
            if is_enabled and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                print_message(f"{count:,}{f' of {total:,}' if total else ''} {unit}")

        yield log_progress
        return
    from rich import console  # noqa: PLC0415 - slow to import
    from rich import progress as rich_progress  # noqa: PLC0415

    columns = (
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
        unit,
        rich_progress.TimeElapsedColumn(),
    )
    terminal = console.Console(stderr=True)
    bar = rich_progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=False)
    task = bar.add_task(unit, total=total)
    try:
        bar.start()
        yield lambda count, total=None: bar.update(task, completed=count, total=total)
    finally:
        with _suppress_stderr_errors():
            bar.stop()


@contextmanager
def exit_on_signal() -> Iterator[SignalHandler]:
    """Unwinds the block on SIGINT, SIGTERM or SIGHUP, and exits with 128 plus its number."""
    with handle_signals() as handler:
        try:
            yield handler
        except SignalInterrupt as interrupt:
            print_message(f"stopped by {signal.Signals(interrupt.signal_number).name}")
            raise typer.Exit(128 + interrupt.signal_number) from None


@contextmanager
def report_partial_files(outputs: Sequence[str]) -> Iterator[None]:
    """Prints the path of each partial file of `outputs` if the block raises."""
    try:
        yield
    except BaseException:
        for name in outputs:
            if (partial := get_partial_path(Path(name))).exists():
                print_message(f"note: {name} was not written. This run's results are in {partial}.")
        raise


@contextmanager
def guard_resumable_run(journal: Journal) -> Iterator[SignalHandler]:
    """Locks the outputs, handles signals, and reports resumed items and partial files."""
    with (
        exit_on_signal() as handler,
        journal.lock_outputs(),
        report_partial_files(journal.output_files),
    ):
        if journal.is_resuming:
            print_message(f"note: resuming; {journal.completed_count:,} are already done")
        try:
            yield handler
        except SignalInterrupt:
            if journal.path.exists():
                print_message("note: Repeat the command with --resume to continue.")
            raise


def format_table(rows: Sequence[Sequence[str]], first_numeric_column: int) -> str:
    """Returns `rows` as aligned text, right-aligned from column `first_numeric_column` on."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = (
        "  ".join(
            (cell.rjust if index >= first_numeric_column else cell.ljust)(widths[index])
            for index, cell in enumerate(row)
        )
        for row in rows
    )
    return "\n".join(f"  {line}".rstrip() for line in lines)


def format_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:.1f} kB"
