"""Runs the tasks of one call on the calling thread and on a thread pool."""

import heapq
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Executor, wait

type Task = Callable[[], None]


class TaskQueue:
    """Starts the costliest task first, so that threads finish together. A task may add others."""

    def __init__(self) -> None:
        self.is_cancelled = False
        """Set when `run_tasks` is about to raise. A long task should poll it."""
        self._heap: list[tuple[int, int, Task]] = []
        self._serial_numbers = itertools.count()
        self._lock = threading.Lock()

    def add_task(self, cost: int, task: Task) -> None:
        with self._lock:
            heapq.heappush(self._heap, (-cost, next(self._serial_numbers), task))

    def run_tasks(self, pool: Executor, thread_count: int) -> None:
        """Returns or raises only when no thread is running a task."""
        futures = []
        try:
            for _ in range(min(thread_count, len(self._heap)) - 1):
                futures.append(pool.submit(self._run_until_empty))
            self._run_until_empty()
            for future in futures:
                if not future.cancel():  # It has not started if the pool serves another caller.
                    future.result()
        except BaseException:
            self.is_cancelled = True
            wait([future for future in futures if not future.cancel()])
            raise

    def _run_until_empty(self) -> None:
        while True:
            with self._lock:
                if not self._heap:
                    return
                _, _, task = heapq.heappop(self._heap)
            task()
