"""The cache directory, and its entries: files of .npy arrays followed by a checksum.

Any entry may be deleted at any time. A missing or damaged entry is a cache miss, and a failed write
is only logged.
"""

import functools
import logging
import math
import mmap
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from nnet3c.atomic_file import FileLockedError, write_atomically
from nnet3c.errors import Error

_ALIGNMENT = 64
_CHECKSUM_SIZE = 4
_READ_SIZE = 1 << 18


def get_cache_directory() -> Path:
    import platformdirs  # noqa: PLC0415 - the cuda back end must run without it

    return Path(os.environ.get("NNET3C_CACHE") or platformdirs.user_cache_dir("nnet3c", False))


def load_entry(path: Path) -> list[NDArray[Any]]:
    """Memory-maps the arrays in `path`. Returns an empty list on a cache miss."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END) - _CHECKSUM_SIZE
            if _compute_checksum(file, size) != file.read():
                return []
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            arrays, offset = [], 0
            while file.seek(offset) < size:
                npy.read_magic(file)
                shape, _, dtype = npy.read_array_header_1_0(file)
                array = np.frombuffer(data, dtype, math.prod(shape), file.tell())
                arrays.append(array.reshape(shape))
                offset = file.tell() + array.nbytes
                offset += -offset % _ALIGNMENT
    except (OSError, ValueError):
        return []
    with suppress(OSError):
        os.utime(path)  # Eviction orders entries by modification time.
    return arrays


def store_entry(path: Path, arrays: Sequence[NDArray[Any]], max_entry_count: int) -> None:
    """Writes `arrays` to `path` atomically, and keeps `max_entry_count` entries of its suffix."""
    try:
        with suppress(FileLockedError):  # Another process is storing the same entry.
            path.parent.mkdir(parents=True, exist_ok=True)
            _evict_entries(path.parent, path.suffix, max_entry_count - 1)
            _write_entry(path, arrays)
    except OSError as error:
        _log_write_error(path.parent, f"{error.strerror or 'The write was incomplete'}.")
    except Error as error:
        _log_write_error(path.parent, error.cause)


def _compute_checksum(file: IO[bytes], size: int) -> bytes:
    """Reads the first `size` bytes of `file`, which a memory map would make resident."""
    file.seek(0)
    checksum = 0
    for offset in range(0, size, _READ_SIZE):
        checksum = zlib.crc32(file.read(min(_READ_SIZE, size - offset)), checksum)
    return checksum.to_bytes(_CHECKSUM_SIZE, "little")


def _evict_entries(directory: Path, suffix: str, retained_count: int) -> None:
    """Deletes the least recently used entries, and the temporary files of killed writers."""
    access_times = {}
    for path in directory.glob(f"*{suffix}*"):
        with suppress(FileNotFoundError):  # Another process has renamed or evicted it.
            access_times[path] = path.stat().st_mtime_ns
    for path in sorted(access_times, key=access_times.__getitem__, reverse=True)[retained_count:]:
        with suppress(OSError):
            path.unlink()


def _write_entry(path: Path, arrays: Sequence[NDArray[Any]]) -> None:
    with write_atomically(path) as file:
        for array in arrays:
            npy.write_array(file, array, (1, 0), allow_pickle=False)
            file.write(bytes(-file.tell() % _ALIGNMENT))
        file.write(_compute_checksum(file, file.tell()))


@functools.cache  # One message for each directory and cause, not one for each entry.
def _log_write_error(directory: Path, cause: str) -> None:
    logging.getLogger("nnet3c").warning(
        f"Cannot write to the cache {directory}: {cause} "
        "Set NNET3C_CACHE to a writable directory with free space."
    )
