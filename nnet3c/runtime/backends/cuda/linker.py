"""Binds a schedule's steps to compiled kernels and to arrays on the GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet3c.runtime.backends.cuda.device import Device
from nnet3c.runtime.backends.cuda.schedule import Gemm, Launch, Schedule
from nnet3c.runtime.backends.cuda.source import ceil_divide

MAX_WORKSPACE_BYTES = 4 * 2**30
"""Streams run in groups whose workspace is within this, and an eighth of the GPU's memory."""
MAX_THREAD_COUNT = 2**31
"""Kernels index their threads with 32 bits."""


class StreamGroup(NamedTuple):
    """Streams that run a chunk together, and the addresses of the buffers that they share."""

    stream_count: int
    jobs: int
    taps: int = 0
    sums: int = 0


type LinkedStep = Callable[[StreamGroup], None]


class LinkedChunk(NamedTuple):
    steps: list[LinkedStep]
    sizes: tuple[int, int, int]
    """The floats of scratch, of gathered taps and of sums, for each stream."""
    max_stream_count: int


class Linker:
    """Uploads each array once."""

    def __init__(self, device: Device, source: str) -> None:
        self._device, self._module = device, device.compile_module(source)
        self._device_arrays: dict[int, tuple[NDArray[Any], Any]] = {}

    def link_schedule(self, schedule: Schedule) -> LinkedChunk:
        sizes = schedule.scratch_size, schedule.taps_size, schedule.sums_size
        workspace_bytes = min(MAX_WORKSPACE_BYTES, self._device.total_bytes // 8)
        launches = (step for step in schedule.steps if isinstance(step, Launch))
        max_stream_count = min(
            workspace_bytes // max(1, 4 * sum(sizes)),
            MAX_THREAD_COUNT // max((step.code.threads_per_stream for step in launches), default=1),
        )
        steps = [
            self.link_launch(step) if isinstance(step, Launch) else self._link_gemm(step)
            for step in schedule.steps
        ]
        return LinkedChunk(steps, sizes, max(1, max_stream_count))

    def link_launch(self, launch: Launch) -> LinkedStep:
        name, block_size, threads_per_stream = launch.code
        kernel, row_count = self._module.get_function(name), np.uint32(len(launch.table))
        table, parameters = map(self._upload_once, (launch.table, launch.parameters))
        buffer_name = launch.buffer if isinstance(launch.buffer, str) else None
        weights = (
            self._upload_once(launch.buffer) if isinstance(launch.buffer, np.ndarray) else None
        )

        def launch_kernel(group: StreamGroup) -> None:
            buffer = np.uint64(getattr(group, buffer_name)) if buffer_name else weights
            jobs, stream_count = np.uint64(group.jobs), np.uint32(group.stream_count)
            grid = (ceil_divide(threads_per_stream * group.stream_count, block_size),)
            kernel(grid, (block_size,), (jobs, table, parameters, buffer, row_count, stream_count))

        return launch_kernel

    def _link_gemm(self, gemm: Gemm) -> LinkedStep:
        device, weights = self._device, self._upload_once(gemm.weights)
        _, row_count, scale = gemm

        def launch_gemm(group: StreamGroup) -> None:
            device.multiply(weights, group.taps, group.sums, row_count * group.stream_count, scale)

        return launch_gemm

    def _upload_once(self, array: NDArray[Any]) -> Any:
        if id(array) not in self._device_arrays:  # Keeping `array` keeps its id unique.
            self._device_arrays[id(array)] = array, self._device.upload_array(array)
        return self._device_arrays[id(array)][1]
