"""Holds the locks of several streams for the duration of a batched call."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import RLock


@contextmanager
def hold_locks(locks: Iterable[RLock]) -> Iterator[None]:
    """Acquires `locks` in one global order, so that overlapping batches cannot deadlock."""
    held_locks = []  # An ExitStack costs several times as much per lock.
    try:
        for lock in sorted(locks, key=id):
            lock.acquire()
            held_locks.append(lock)
        yield
    finally:
        for lock in held_locks:
            lock.release()
