"""Writes a file under a temporary name, with a lock, and renames it when it is complete."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from nnet3c.errors import Error, add_error_context

OWNER_READ_WRITE = stat.S_IRUSR | stat.S_IWUSR


class FileLockedError(Error):
    """Another process or thread is writing the file."""


def get_partial_path(path: Path) -> Path:
    """Returns where `path` is written until it is complete. A link is followed, not replaced."""
    target = Path(os.path.realpath(path))
    return target.with_name(target.name + ".partial")


def get_file_size(path: str | Path) -> int:
    """Returns 0 if `path` is not a regular file."""
    return os.path.getsize(path) if os.path.isfile(path) else 0


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Takes the reentrant write lock of `path`, or raises `FileLockedError`.

    The operating system releases the lock of a killed process, so a stale lock file is harmless.
    """
    import filelock  # noqa: PLC0415 - slow to import

    target = Path(os.path.realpath(path))
    lock_path = target.parent / f".{target.name}.nnet3c-lock"
    lock = filelock.FileLock(lock_path, blocking=False, is_singleton=True)
    with add_error_context(path):
        target.parent.stat()  # filelock would create a missing directory.
        with suppress(filelock.Timeout):
            lock.acquire()
    if not lock.is_locked:
        remedy = "Wait for it to finish, or choose another output."
        raise FileLockedError("Another run is writing this output.", remedy, str(path))
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # filelock rejects a lock file that has been unlinked.
                lock_path.unlink()
        lock.release()


def open_with_permissions(path: Path, permissions: int | None, offset: int = 0) -> IO[bytes]:
    """Opens `path` for update, truncated at `offset`. With no `permissions`, the umask applies."""
    initial_permissions = 0o666 if permissions is None else OWNER_READ_WRITE

    def create_file(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_CREAT, initial_permissions)

    file = open(path, "r+b", opener=create_file)  # noqa: SIM115
    if permissions is not None:
        with suppress(PermissionError):  # FAT and some network file systems have no modes.
            path.chmod(permissions)
    file.truncate(file.seek(offset))
    return file


def open_partial_file(path: Path, offset: int = 0) -> IO[bytes]:
    """Opens the partial file of `path`, which other users can read only if they can read `path`."""
    with add_error_context(path):
        permissions = path.stat().st_mode | OWNER_READ_WRITE if path.exists() else None
        return open_with_permissions(get_partial_path(path), permissions, offset)


@contextmanager
def write_atomically(
    path: Path, offset: int = 0, keep_partial: bool = False
) -> Iterator[IO[bytes]]:
    """Yields the partial file of `path`, and renames it to `path` unless an exception is raised.

    Writing continues after the first `offset` bytes of an existing partial file. After an
    exception, the partial file is removed, unless `keep_partial` is set and it is not empty.
    """
    partial = get_partial_path(path)
    with lock_file(path):
        file = open_partial_file(path, offset)
        try:
            yield file
            with add_error_context(path):
                file.close()
                if path.exists():
                    with suppress(PermissionError):
                        partial.chmod(path.stat().st_mode)
                partial.replace(partial.with_suffix(""))
        except BaseException:
            with suppress(OSError):
                file.close()
            with suppress(OSError):
                if not (keep_partial and get_file_size(partial)):
                    partial.unlink()
            raise
