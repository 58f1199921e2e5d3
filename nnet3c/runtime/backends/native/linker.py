"""Links a Program and its kernels into an image, by building the descriptors of each chunk."""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.compiler.instructions import Chunk, Instruction, Space
from nnet3c.compiler.memory import align_size
from nnet3c.compiler.program import Program
from nnet3c.runtime.backends.native.descriptors import (
    INSTRUCTION_BYTES,
    SPACE_BYTES,
    SPACE_MASK,
    ChunkDescriptor,
    InstructionDescriptor,
)
from nnet3c.runtime.backends.native.kernels import KernelModule
from nnet3c.runtime.backends.native.loader import LinkedChunk, ProgramImage, Segment
from nnet3c.runtime.backends.native.tasks import Task, create_tasks, split_instruction

MAX_GROUP_SIZE = 128
"""The maximum number of streams that execute a chunk together."""
GROUP_BYTES_RANGE = 1 << 20, 8 << 20
"""Bounds on a group's memory. Small groups stay in the cache, but each fetches all the weights."""
MIN_ROWS_PER_FETCH, MAX_GROUP_BYTES = 24, 32 << 20
"""A group may grow to MAX_GROUP_BYTES so that MIN_ROWS_PER_FETCH rows use each fetched weight."""
MIN_TASK_COST = 400_000
"""The smallest part of a MatMul that another thread takes, in multiply-adds."""
WEIGHT_FETCH_COST = 6
"""The time to fetch one weight, in multiply-adds."""
MIN_PARALLEL_COST = 55_000_000
"""The number of multiply-adds that amortises the time to wake a thread."""


def link_program(program: Program, kernels: KernelModule, thread_count: int) -> ProgramImage:
    linker = _Linker(program, kernels)
    chunks = [linker.link_chunk(chunk, thread_count) for chunk in program.chunks]
    return ProgramImage(
        kernels.module.target,
        zlib.compress(str(kernels.module).encode(), level=1),
        kernels.entry_points,
        list(linker.function_indexes),
        kernels.pack_parameters(),
        program.zeros_size,
        linker.tables.to_array(),
        linker.descriptors.to_array(),
        chunks,
    )


class _SegmentBuilder:
    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._data = bytearray()

    def append_array(self, array: Ints) -> int:
        """Appends `array` as int64, and returns its symbolic address."""
        address = self._segment.encode_address(len(self._data))
        self._data += array.astype(np.int64, copy=False).tobytes()
        return address

    def to_array(self) -> Ints:
        return np.frombuffer(self._data, np.int64).copy()


class _Linker:
    def __init__(self, program: Program, kernels: KernelModule) -> None:
        self._program, self._kernels = program, kernels
        self.tables = _SegmentBuilder(Segment.TABLES)
        self.descriptors = _SegmentBuilder(Segment.DESCRIPTORS)
        self.function_indexes: dict[str, int] = {}
        parameter_bytes = kernels.parameter_offsets[-1]
        self._group_bytes = int(np.clip(parameter_bytes // 4, *GROUP_BYTES_RANGE))
        rings = [
            (4 * ring.start, 4 * ring.step, ring.size // ring.step - 1, 4 * ring.size)
            for ring in program.rings
        ]
        self._rings_address = self.tables.append_array(np.array(rings))
        self._templates = [
            code.create_descriptor(self._add_function, self.descriptors.append_array)._replace(
                parameters=Segment.PARAMETERS.encode_address(offset)
            )
            for code, offset in zip(kernels.codes, kernels.parameter_offsets.tolist())
        ]

    def _add_function(self, name: str) -> int:
        """Returns the symbolic address of the function `name`."""
        index = self.function_indexes.setdefault(name, len(self.function_indexes))
        return Segment.FUNCTIONS.encode_address(index)

    def _link_instruction(
        self, instruction: Instruction, is_reversed: int
    ) -> InstructionDescriptor:
        table = self._kernels.codes[instruction.kernel].build_table(instruction)
        descriptor = self._templates[instruction.kernel]._replace(
            table=self.tables.append_array(table),
            table_bytes=table.nbytes,
            has_ring_entries=int((table & SPACE_MASK).max() >= Space.FIRST_RING),
            is_reversed=is_reversed,
        )
        if descriptor.rowwise_function:
            return descriptor
        stride = 8 * table.shape[1]
        return descriptor._replace(stride=stride, block_bytes=descriptor.block_bytes * stride)

    def _estimate_cost(self, instruction: Instruction) -> int:
        """Returns the time of `instruction`, in float32 multiply-adds."""
        row_cost = self._kernels.codes[instruction.kernel].row_cost
        return row_cost * max(instruction.row_count, WEIGHT_FETCH_COST)

    def _choose_group_size(self, chunk: Chunk, stream_bytes: int) -> int:
        program = self._program
        fetch_count = sum(program.kernels[i.kernel].multiply_add_count for i in chunk.instructions)
        # A recurrence fetches its weights at every step, and touches little scratch between steps.
        size_for_reuse = (
            MIN_ROWS_PER_FETCH * fetch_count // max(1, program.count_multiply_adds(chunk))
        )
        size_for_reuse = min(size_for_reuse, MAX_GROUP_BYTES // stream_bytes)
        return min(MAX_GROUP_SIZE, max(1, size_for_reuse, self._group_bytes // stream_bytes))

    def link_chunk(self, chunk: Chunk, thread_count: int) -> LinkedChunk:
        # A recurrence alternates its panel order, so that each step starts with cached weights.
        directions: dict[int, Iterator[int]] = defaultdict(lambda: itertools.cycle((0, 1)))
        instructions = [
            self._link_instruction(i, next(directions[i.kernel])) for i in chunk.instructions
        ]
        costs = list(map(self._estimate_cost, chunk.instructions))
        scratch_bytes = 4 * align_size(chunk.scratch_size)
        table_bytes = max((instruction.table_bytes for instruction in instructions), default=0)
        group_size = self._choose_group_size(chunk, scratch_bytes + table_bytes + 1)
        view_bytes = SPACE_BYTES * (Space.FIRST_RING + len(self._program.rings))
        staging_bytes = max((code.staged_bytes for code in self._kernels.codes), default=0)
        sizes = (
            group_size * view_bytes,
            group_size * table_bytes,
            staging_bytes + 64,
            group_size * scratch_bytes,
        )
        *offsets, memory_bytes = itertools.accumulate(size + -size % 64 for size in sizes)

        def create_descriptor(instructions: list[InstructionDescriptor], tasks: list[Task]) -> int:
            descriptor = ChunkDescriptor(
                self.descriptors.append_array(np.array(instructions)),
                self.descriptors.append_array(np.array(tasks)),
                len(tasks),
                INSTRUCTION_BYTES * len(instructions),
                group_size,
                Segment.ZEROS.encode_address(0),
                scratch_bytes,
                self._rings_address,
                len(self._program.rings),
                *offsets,
            )
            return self.descriptors.append_array(np.array(descriptor))

        parallel_descriptor = 0
        if thread_count > 1 and sum(costs) >= MIN_PARALLEL_COST:
            shard_counts = (min(thread_count, cost // MIN_TASK_COST) for cost in costs)
            stages = list(map(split_instruction, instructions, shard_counts))
            parallel_descriptor = create_descriptor(*create_tasks(stages))
        return LinkedChunk(
            create_descriptor(instructions, []),
            parallel_descriptor,
            len(instructions),
            group_size,
            sum(costs),
            memory_bytes,
        )
