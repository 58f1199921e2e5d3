"""The CUDA back end: a small batch's steady-state chunk is one upload and one graph launch."""

from collections.abc import Callable
from functools import partial

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.compiler.program import Program
from nnet3c.errors import Error
from nnet3c.runtime.backends.base import Backend
from nnet3c.runtime.backends.cuda.device import Device
from nnet3c.runtime.backends.cuda.linker import LinkedChunk, Linker, StreamGroup
from nnet3c.runtime.backends.cuda.schedule import INPUT_COPIES, LaunchPlanner
from nnet3c.runtime.backends.cuda.source import ceil_divide, round_up_to_power_of_two
from nnet3c.runtime.backends.cuda.staging import (
    HEADER_WORDS,
    JOB_WORDS,
    ChunkJobs,
    DeviceSlotGroup,
    PacketBuilder,
)
from nnet3c.runtime.backends.slot_group import SlotSelector
from nnet3c.runtime.layout import Layout
from nnet3c.runtime.memory import Slab
from nnet3c.runtime.precision import Precision

MAX_SMALL_BATCH = 64
"""Up to this many streams use only generated kernels, whose bits do not depend on the batch."""
MIN_STAGING_WORDS = 2**17


class CudaBackend(Backend):
    """Keeps its weights and tables on the GPU, and nothing of the Program."""

    memory: Device

    def __init__(self, program: Program, precision: Precision = "float32") -> None:
        if precision == "int8":
            cause = "The cuda back end has no int8 precision."
            raise Error(cause, "Use float16, which runs on the tensor cores, or a CPU back end.")
        self.memory = device = Device()
        planner = LaunchPlanner(program, precision)
        small_schedules = list(map(planner.schedule_small_batch, program.chunks))
        large_schedules = list(map(planner.schedule_large_batch, program.chunks))
        with device.use_device():
            linker = Linker(device, str(planner.module))
            self._small_batch_chunks = list(map(linker.link_schedule, small_schedules))
            self._large_batch_chunks = list(map(linker.link_schedule, large_schedules))
            self._copy_leading, self._copy_trailing = map(linker.link_launch, INPUT_COPIES)
            self._zeros = device.allocate_zeros(program.zeros_size, np.float32)
            self._workspace = device.allocate_array((0,), np.float32)
            self._staging = device.allocate_array((MIN_STAGING_WORDS,), np.int64)
        self._loop_start = program.loop_start
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}

    def bind_slab(self, layout: Layout, slab: Slab) -> SlotSelector:
        return partial(DeviceSlotGroup, self, layout, slab)

    def reserve_staging(self, word_count: int) -> int:
        """Returns the staging buffer's address."""
        if len(self._staging) < word_count:
            size = round_up_to_power_of_two(word_count)
            self._staging = self.memory.allocate_array((size,), np.int64)
            self._graphs.clear()
        return self.memory.get_address(self._staging)

    def submit_jobs(self, jobs: ChunkJobs, build_packet: PacketBuilder) -> None:
        """Queues a chunk, in as many groups of streams as the workspace requires."""
        count = len(jobs.iterations)
        is_small = count <= MAX_SMALL_BATCH
        chunk = (self._small_batch_chunks if is_small else self._large_batch_chunks)[
            jobs.chunk_index
        ]
        group_size = ceil_divide(count, ceil_divide(count, chunk.max_stream_count))
        scratch, taps, sums = self._reserve_workspace(chunk, group_size)
        table = np.empty((count, JOB_WORDS), np.int64)
        table[:, 0] = self.memory.get_address(self._zeros)
        table[:, 1] = jobs.slot_addresses
        table[:, 2] = scratch + np.arange(count) % group_size * (4 * chunk.sizes[0])
        table[:, 3] = jobs.output_addresses
        table[:, 4] = jobs.iterations
        for first_stream in range(0, count, group_size):
            group_table = table[first_stream : first_stream + group_size]
            packet = build_packet(group_table, first_stream + group_size >= count)
            self.memory.upload_pinned(self._staging, packet)
            group = StreamGroup(len(group_table), self._get_jobs_address(), taps, sums)
            if is_small and jobs.chunk_index >= self._loop_start:
                # These kernels take all other addresses from the jobs, so a graph stays valid.
                key = jobs.chunk_index, group.stream_count
                if key not in self._graphs:
                    launch = partial(self._launch_chunk, chunk, group)
                    self._graphs[key] = self.memory.capture_graph(launch)
                self._graphs[key]()
            else:
                self._launch_chunk(chunk, group)

    def submit_copies(self, packet: Ints, slot_count: int) -> None:
        """Queues a push that completes no chunk."""
        self.memory.upload_pinned(self._staging, packet)
        self._copy_trailing(StreamGroup(slot_count, self._get_jobs_address()))

    def _get_jobs_address(self) -> int:
        return self.memory.get_address(self._staging) + 8 * HEADER_WORDS

    def _launch_chunk(self, chunk: LinkedChunk, group: StreamGroup) -> None:
        for launch_step in (self._copy_leading, *chunk.steps, self._copy_trailing):
            launch_step(group)

    def _reserve_workspace(self, chunk: LinkedChunk, stream_count: int) -> tuple[int, int, int]:
        """Returns the addresses of scratch, taps and sums in the workspace, which only grows."""
        scratch, taps, sums = (64 * ceil_divide(stream_count * size, 64) for size in chunk.sizes)
        if len(self._workspace) < scratch + taps + sums:
            self._workspace = self.memory.allocate_array((0,), np.float32)  # Frees the old one.
            # Rounded up, or CuPy's pool would keep a block for each size that a batch grows by.
            size = round_up_to_power_of_two(scratch + taps + sums)
            self._workspace = self.memory.allocate_array((size,), np.float32)
        start = self.memory.get_address(self._workspace)
        return start, start + 4 * scratch, start + 4 * (scratch + taps)
