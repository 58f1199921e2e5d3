"""Kaldi's table specifiers (`ark,t:FILE`) and extended file names (a path, `-` or a pipe)."""

import io
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from nnet3c.atomic_file import get_partial_path, write_atomically
from nnet3c.errors import Error, add_error_context, format_value

type Opener = Callable[[str], AbstractContextManager[IO[bytes]]]

_TABLE_SUFFIXES = (".ark", ".scp", ".npy")
# Only ark, scp and t have an effect. Kaldi's other flags are hints on sorting, errors and flushing.
_FLAGS = {"ark", "scp", "t", "b", "s", "cs", "o", "p", "f", "bg", "ns", "ncs", "no", "np", "nf"}
_SIGPIPE_EXIT_STATUS = 128 + 13


def split_specifier(specifier: str) -> tuple[set[str], str]:
    """Returns the flags and the file name. With no ark: or scp: prefix, the flags are empty."""
    prefix, colon, filename = specifier.partition(":")
    flags = {flag.strip() for flag in prefix.split(",")}
    if colon and flags & {"ark", "scp"}:
        return flags, filename.strip()
    return set(), specifier


def is_table_specifier(text: str) -> bool:
    """Returns whether `text` has an ark: or scp: prefix, or the suffix of a table file."""
    flags, filename = split_specifier(text)
    return bool(flags) or filename.lower().endswith(_TABLE_SUFFIXES)


def parse_table_specifier(specifier: str) -> tuple[set[str], str]:
    """Returns the validated flags and the file name. A suffix implies the flag ark, scp or npy."""
    flags, filename = split_specifier(specifier)
    if flags and filename and flags <= _FLAGS:
        return flags, filename
    suffix = ".ark" if specifier == "-" else Path(specifier).suffix.lower()
    if flags or suffix not in _TABLE_SUFFIXES:
        raise Error(
            f"{format_value(specifier, 200)} is not a valid table specifier.",
            "Write ark:FILE, ark,t:FILE, scp:FILE, ark,scp:ARK,SCP or FILE.npy. FILE may be -.",
        )
    return {suffix[1:]}, specifier


def get_archive_filename(specifier: str) -> str:
    """Returns FILE from `FILE`, `ark:FILE` or `ark,t:FILE`."""
    flags, filename = split_specifier(specifier)
    if "scp" in flags or (flags and not filename):
        cause = f"The output is {format_value(specifier, 200)}; expected one text archive."
        raise Error(cause, "Specify FILE or ark,t:FILE.")
    return filename


def is_command(filename: str) -> bool:
    return filename.rstrip().endswith("|") or filename.lstrip().startswith("|")


def list_referenced_paths(filenames: Iterable[str]) -> list[str]:
    """Returns the paths that `filenames` may refer to, which include every word of a command."""
    paths: list[str] = []
    for filename in filenames:
        paths += re.split(r"[\s:,|<'\"=]+", filename) if is_command(filename) else [filename]
    return paths


def reject_command(entry: str, remedy: str = "Replace the command with a file name.") -> None:
    """Raises if `entry`, from a script file, is a command."""
    if is_command(entry):
        raise Error(f"The entry is a command, {format_value(entry)}, and was not run.", remedy)


@contextmanager
def _open_pipe(command: str, is_input: bool) -> Iterator[IO[bytes]]:
    """Runs `command` in a shell, and yields its stdout if `is_input`, or else its stdin."""
    if is_input:
        process = subprocess.Popen(command, shell=True, stdout=subprocess.PIPE)
    else:
        # Ctrl-C signals the whole process group, but the command must still read the last results.
        prefix = "trap '' INT TERM HUP; " if os.name == "posix" else ""
        process = subprocess.Popen(prefix + command, shell=True, stdin=subprocess.PIPE)
    pipe = process.stdout or process.stdin
    assert pipe is not None
    pipe_error: Exception | None = None
    try:
        yield pipe
        pipe.flush()
    except (Error, BrokenPipeError) as error:
        pipe_error = error
    finally:
        with suppress(BrokenPipeError):
            pipe.close()
        exit_status = process.wait()
    _check_command_result(command, exit_status, pipe_error)


def _check_command_result(command: str, exit_status: int, pipe_error: Exception | None) -> None:
    """Raises for a non-zero `exit_status`, or for `pipe_error` if that caused the signal."""
    location = repr(command.strip())
    remedy = "Run the command separately to find the cause."
    is_signalled = exit_status < 0 or exit_status == _SIGPIPE_EXIT_STATUS
    if exit_status and not (pipe_error and is_signalled):
        raise Error(f"The command ended with status {exit_status}.", remedy, location)
    if isinstance(pipe_error, BrokenPipeError):
        raise Error("The command ended before it had read all of its input.", remedy, location)
    if pipe_error:
        raise pipe_error


@contextmanager
def open_input(filename: str) -> Iterator[io.BufferedIOBase]:
    if filename == "-":
        yield cast(io.BufferedIOBase, sys.stdin.buffer)
    elif filename.rstrip().endswith("|"):
        with _open_pipe(filename.rstrip()[:-1], is_input=True) as pipe:
            yield cast(io.BufferedIOBase, pipe)
    else:
        with add_error_context(filename):
            if "\0" in filename:
                raise Error("The file name contains a NUL byte.")
            file = open(filename, "rb")  # noqa: SIM115
        with file:
            yield file


def read_input_bytes(filename: str) -> bytes:
    with open_input(filename) as stream, add_error_context(filename):
        return stream.read()


def is_regular_output(filename: str) -> bool:
    """Returns whether `filename` is a regular file or a new one, and not a pipe or a device."""
    if filename == "-" or is_command(filename) or filename.startswith(("/dev/std", "/dev/fd/")):
        return False
    return os.path.isfile(filename) or not os.path.exists(filename)


@contextmanager
def open_output(filename: str, offset: int = 0) -> Iterator[IO[bytes]]:
    """Opens `filename`. A regular file is written atomically, from `offset` in its partial file."""
    if filename == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif filename.lstrip().startswith("|"):
        with _open_pipe(filename.lstrip()[1:], is_input=False) as pipe:
            yield pipe
    elif is_regular_output(filename):
        with write_atomically(Path(filename), offset, keep_partial=True) as file:
            yield file
    else:
        with add_error_context(filename):
            device = open(filename, "ab")  # noqa: SIM115 - /dev/stdout may be a log
        try:
            yield device
        finally:
            with add_error_context(filename):
                device.close()


def check_output_paths(outputs: list[str], inputs: list[str]) -> None:
    """Raises if one of `outputs` is the same file as one of `inputs` or as another output."""
    descriptions = {
        _get_file_id(path): f"the input {path}" for path in set(inputs) if os.path.exists(path)
    }
    if "-" in inputs:
        descriptions[_get_file_id(0)] = "the file on standard input"
    for output in filter(is_regular_output, outputs):
        for file_id in (_get_file_id(output), _get_file_id(get_partial_path(Path(output)))):
            if description := descriptions.get(file_id):
                cause = f"Writing this output would destroy {description}."
                raise Error(cause, "Choose another name.", output)
            descriptions[file_id] = f"the output {output}"


def _get_file_id(file: str | Path | int) -> object:
    """Returns the device and inode of a path or descriptor, or the real path of a new file."""
    with suppress(OSError, ValueError):
        status = os.stat(file)
        return status.st_dev, status.st_ino
    return os.path.realpath(str(file))
