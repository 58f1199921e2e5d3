"""Runs a linked program's chunks, on the calling thread or on a thread pool."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p
from functools import partial

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.runtime.backends.native.linker import MIN_PARALLEL_COST
from nnet3c.runtime.backends.native.loader import LoadedProgram
from nnet3c.runtime.backends.native.scheduler import (
    CHUNK_INDEX,
    JOB,
    CompiledSchedule,
    DriverAddresses,
)
from nnet3c.runtime.backends.slot_group import group_by_chunk
from nnet3c.runtime.memory import allocate_aligned_zeros

MAX_STEPS_PER_CALL = 128
"""Bounds the duration of a foreign call, because Python handles signals only between calls."""

type PushRunner = Callable[[int, Floats], None]
"""f(chunk_count, out) runs the push that a push table describes."""


class _WorkerMemory(threading.local):
    """One thread's space views, pointer tables, staging buffer and scratch."""

    def __init__(self, size: int) -> None:
        self.array = allocate_aligned_zeros(size, np.uint8)
        self.address = self.array.ctypes.data


class ChunkExecutor:
    def __init__(self, program: LoadedProgram, thread_count: int) -> None:
        self.program, self._thread_count = program, thread_count
        code, entry_points, chunks = program.code, program.image.entry_points, program.chunks
        self._run_jobs = code.get_function(entry_points.run_jobs, 4)
        self._run_tasks = code.get_function(entry_points.run_tasks, 6)
        self._run_timed = code.get_function(entry_points.run_timed, 4)
        self._memory = _WorkerMemory(max(chunk.memory_bytes for chunk in chunks))
        self._has_parallel_chunk = any(chunk.parallel_descriptor for chunk in chunks)
        self._pool = ThreadPoolExecutor(max(1, thread_count - 1), "nnet3c")
        addresses = DriverAddresses(
            ctypes.cast(ctypes.memmove, c_void_p).value or 0,
            code.get_address(entry_points.run_jobs),
            program.chunk_descriptors.ctypes.data,
        )
        self._driver_array = np.array(addresses, np.int64)
        self._driver = self._driver_array.ctypes.data

    def bind_push_table(self, schedule: CompiledSchedule, table: Ints) -> PushRunner:
        """Returns the runner for `table`, which the caller fills for each push and keeps alive."""
        if self._has_parallel_chunk or min(self._thread_count, table.shape[1]) > 1:
            return partial(self._run_push_on_pool, schedule, table)
        return self.bind_serial_push_table(schedule, table)

    def bind_serial_push_table(self, schedule: CompiledSchedule, table: Ints) -> PushRunner:
        """Like `bind_push_table`, for a runner that uses only the calling thread."""
        run_steps, address, slot_count = schedule.run_steps, table.ctypes.data, table.shape[1]

        def run_push(chunk_count: int, _out: Floats) -> None:
            step = 0
            while chunk_count - step >= MAX_STEPS_PER_CALL:
                end = step + MAX_STEPS_PER_CALL
                run_steps(address, slot_count, self._driver, step, end, self._memory.address)
                step = end
            run_steps(
                address, slot_count, self._driver, step, chunk_count + 1, self._memory.address
            )

        return run_push

    def _run_push_on_pool(
        self, schedule: CompiledSchedule, table: Ints, chunk_count: int, out: Floats
    ) -> None:
        address, slot_count = table.ctypes.data, table.shape[1]
        chunk_indexes, jobs = table[CHUNK_INDEX], table[JOB : JOB + 3].T
        for step in range(chunk_count + 1):
            schedule.schedule_step(address, slot_count, self._driver, step)
            for chunk_index, positions in group_by_chunk(chunk_indexes >= 0, chunk_indexes):
                self.run_jobs(chunk_index, np.ascontiguousarray(jobs[positions]), out)

    def run_jobs(self, chunk_index: int, jobs: Ints, out: Floats) -> None:
        """Runs a chunk for each row of `jobs`, whose output addresses point into `out`."""
        chunk, job_count = self.program.chunks[chunk_index], len(jobs)
        if chunk.parallel_descriptor and job_count < min(
            chunk.group_size + 1, 2 * self._thread_count
        ):
            self._run_parallel_tasks(chunk.parallel_descriptor, jobs, out)
            return
        shard_count = min(
            self._thread_count, job_count, 1 + job_count * chunk.cost // MIN_PARALLEL_COST
        )
        local_shard, *shards = np.array_split(jobs, shard_count) if shard_count > 1 else [jobs]
        futures = [
            self._pool.submit(self._run_shard, chunk.descriptor, shard, out) for shard in shards
        ]
        self._run_shard(chunk.descriptor, local_shard, out)
        for future, shard in zip(futures, shards):
            if future.cancel():  # The pool is busy with another caller's streams.
                self._run_shard(chunk.descriptor, shard, out)
            else:
                future.result()

    def time_job(self, chunk_index: int, job: Ints) -> Ints:
        """Runs `job`, and returns the cycle counter's ticks for each instruction."""
        chunk = self.program.chunks[chunk_index]
        ticks = np.zeros(chunk.instruction_count + 1, np.int64)
        self._run_timed(chunk.descriptor, self._memory.address, job.ctypes.data, ticks.ctypes.data)
        return np.diff(ticks)

    def _run_shard(self, descriptor: int, jobs: Ints, _out: Floats) -> None:
        """Runs `jobs` on this thread. `_out` stays alive even if the caller is interrupted."""
        self._run_jobs(descriptor, self._memory.address, jobs.ctypes.data, len(jobs))

    def _run_parallel_tasks(self, descriptor: int, jobs: Ints, out: Floats) -> None:
        """Runs `jobs` as one group, with each large MatMul split among the threads."""
        owner_memory = self._memory.array
        counters = np.zeros(16, np.int64)

        def run_tasks(_kept_alive: Floats = out) -> None:
            arguments = jobs.ctypes.data, len(jobs), owner_memory.ctypes.data, counters.ctypes.data
            self._run_tasks(descriptor, self._memory.address, *arguments)

        futures = [self._pool.submit(run_tasks) for _ in range(self._thread_count - 1)]
        run_tasks()  # Returns when all tasks are complete, so a late worker claims none.
        for future in futures:
            future.cancel()
