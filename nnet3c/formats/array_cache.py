"""Caches prepared graphs and i-vector extractors on disk, as arrays that processes memory-map."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from nnet3c.disk_cache import get_cache_directory, load_entry, store_entry
from nnet3c.errors import add_error_context
from nnet3c.jit import Array, logger, make_read_only

MAX_ENTRY_COUNT = 16
MIN_SOURCE_SIZE = 4_000_000
"""In bytes. Smaller sources are prepared quickly, so they are not cached."""


def _hash_source_code(package_directory: Path) -> str:
    """Returns a digest of the relative paths and contents of all modules in the package."""
    digest = hashlib.sha256()
    for path in sorted(package_directory.rglob("*.py")):
        digest.update(f"{path.relative_to(package_directory)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


_CODE_DIGEST = _hash_source_code(Path(__file__).parents[1])
"""Any module can define a record type or a preparation step, so the digest covers all of them.

It is computed on import, so that it describes the loaded code even if the files change later.
"""


def load_or_prepare_arrays(
    sources: Sequence[Path], prepare: Callable[[], Sequence[Array]]
) -> list[Array]:
    """Returns the arrays that `prepare` computes from the files `sources`, as read-only arrays.

    A cache entry is reused only if `sources`, this package's code and NumPy are all unchanged.
    """
    with add_error_context(sources[0]):
        stats = [source.stat() for source in sources]
    if sum(stat.st_size for stat in stats) < MIN_SOURCE_SIZE:
        return list(map(make_read_only, prepare()))
    file_identities = [
        (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for stat in stats
    ]
    key = repr((_CODE_DIGEST, np.__version__, file_identities))
    path = get_cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.arrays"
    if arrays := load_entry(path):
        return arrays
    logger.warning(f"Preparing {sources[0]}. The result is cached in {path.parent}.")
    prepared_arrays = list(map(make_read_only, prepare()))
    store_entry(path, prepared_arrays, MAX_ENTRY_COUNT)
    return load_entry(path) or prepared_arrays
