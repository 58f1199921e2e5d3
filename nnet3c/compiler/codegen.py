"""Converts scheduled steps to instructions, with an address for every row."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Ints
from nnet3c.compiler.graph import Graph, Read
from nnet3c.compiler.instructions import (
    NO_TIME,
    Access,
    Chunk,
    Instruction,
    Kernel,
    Operand,
    Port,
    Space,
)
from nnet3c.compiler.loop_detection import Loop, UnrolledChunks
from nnet3c.compiler.memory import ScratchAllocator, align_size, allocate_state
from nnet3c.compiler.program import Program
from nnet3c.compiler.schedule import Step, group_indexes_by_chunk, schedule_chunks
from nnet3c.compiler.timeline import ABSENT
from nnet3c.network import expressions as ex
from nnet3c.network.rows import ZEROS, RowSegment

_FIRST_COLUMN = np.zeros(1, np.int64)
_NO_INDEXES = np.zeros(0, np.int64)
_BEFORE_FIRST_STEP = -1


def generate_program(unrolled: UnrolledChunks, loop: Loop, reuse_buffers: bool) -> Program:
    """Allocates buffers and emits the instructions of the chunks up to the end of `loop`."""
    return _ProgramBuilder(unrolled, loop, reuse_buffers).build_program()


@dataclass(frozen=True, eq=False)
class _KernelBinding:
    """The kernel that computes `segment`, and the reads that supply its operands."""

    segment: RowSegment
    kernel_index: int
    reads: list[tuple[Read, Ints]]
    """Each operand's Read, with an index into `Value.uses` for each position."""


class _ProgramBuilder:
    def __init__(self, unrolled: UnrolledChunks, loop: Loop, reuse_buffers: bool) -> None:
        self.unrolled = unrolled
        self.loop = loop
        self.reuse_buffers = reuse_buffers
        self.values = unrolled.graph.values
        self.dims = unrolled.timeline.dependencies.network.inputs
        self.dims |= {name: value.dim for name, value in self.values.items()}
        self.kernels: list[Kernel] = []
        self.bindings: dict[str, list[_KernelBinding]] = {}
        self.copy_kernel_indexes: dict[int, int] = {}
        self.linear_values = _find_linear_values(unrolled.graph)
        self.address_count = 0
        self.zeros_size = 0
        # The current address of each row. The extra last entry is indexed by ABSENT.
        length = unrolled.timeline.length + 1
        self.spaces: dict[str, Ints] = defaultdict(lambda: np.zeros(length, np.int32))
        self.offsets: dict[str, Ints] = defaultdict(lambda: np.zeros(length, np.int32))
        self.times = np.append(unrolled.timeline.times, NO_TIME).astype(np.int32)

        input_table = unrolled.timeline.supplied
        self.input_indexes = {
            name: group_indexes_by_chunk(input_table[name], loop.end) for name in input_table
        }
        self.input_offsets = {}
        end = 0
        for name, chunks in self.input_indexes.items():
            self.input_offsets[name] = end
            end = limits.MAX_STREAM_FLOATS.check(
                end + align_size(max(map(len, chunks)) * self.dims[name])
            )
        self.state_layouts, self.rings, self.slot_size = allocate_state(unrolled, loop, end)

    def build_program(self) -> Program:
        zeroed_rows = (
            (name, self.unrolled.find_zeroed_indexes(name)) for name in self.state_layouts
        )
        zeroed = tuple(
            self.assign_state_addresses(name, time_indexes)
            for name, time_indexes in zeroed_rows
            if len(time_indexes)
        )
        steps = schedule_chunks(self.unrolled, self.loop.end)
        chunks = tuple(
            self.emit_chunk(index, chunk_steps) for index, chunk_steps in enumerate(steps)
        )
        return Program(
            tuple(self.kernels),
            chunks,
            self.loop.start,
            self.loop.frame_shift,
            self.rings,
            self.slot_size,
            self.zeros_size,
            frozenset(name for name, value in self.values.items() if value.is_fixed),
            zeroed,
        )

    def emit_chunk(self, chunk_index: int, steps: list[Step]) -> Chunk:
        written_rows = self.collect_written_rows(chunk_index, steps)
        inputs = {
            name: self.allocate_port(name, written_rows[name], Space.SLOT, offset)
            for name, offset in self.input_offsets.items()
        }
        outputs = self.allocate_outputs(written_rows)
        last_uses = self.group_by_last_use(steps)
        scratch = ScratchAllocator(self.reuse_buffers)
        buffers: dict[str, int] = {}
        instructions: list[Instruction] = []

        def release_values(step_index: int) -> None:
            # State from earlier chunks can be overwritten only after the value's last use.
            for name in last_uses[step_index]:
                if name in written_rows:
                    is_live_out = self.unrolled.last_read[name][written_rows[name]] > chunk_index
                    if is_live_out.any():
                        instructions.append(
                            self.emit_state_store(name, written_rows[name][is_live_out])
                        )
                    if name in buffers:
                        scratch.free_buffer(buffers[name])

        release_values(_BEFORE_FIRST_STEP)
        for step_index, (name, time_indexes) in enumerate(steps):
            if name not in buffers and name not in self.unrolled.graph.outputs.values():
                stride = align_size(self.dims[name])
                buffers[name] = scratch.allocate_buffer(stride * len(written_rows[name]))
                self.assign_addresses(
                    name, written_rows[name], Space.SCRATCH, buffers[name], stride
                )
            instructions += (
                self.emit_instruction(name, time_indexes, binding)
                for binding in self.bind_value(name)
            )
            release_values(step_index)
        return Chunk(inputs, tuple(instructions), outputs, scratch.size)

    def collect_written_rows(self, chunk_index: int, steps: list[Step]) -> dict[str, Ints]:
        """Returns the sorted time indexes of each value that the chunk computes or receives."""
        by_step: dict[str, list[Ints]] = defaultdict(list)
        for name, time_indexes in steps:
            by_step[name].append(time_indexes)
        computed_rows = {name: np.sort(np.concatenate(arrays)) for name, arrays in by_step.items()}
        return computed_rows | {
            name: chunks[chunk_index] for name, chunks in self.input_indexes.items()
        }

    def group_by_last_use(self, steps: list[Step]) -> dict[int, list[str]]:
        """Returns, for each index into `steps`, the values that no later step reads or writes."""
        last_use = dict.fromkeys(self.input_indexes, _BEFORE_FIRST_STEP)
        for step_index, (name, _) in enumerate(steps):
            sources = (read.source for read in self.values[name].reads)
            last_use |= dict.fromkeys([name, *sources], step_index)
        names_by_step: dict[int, list[str]] = defaultdict(list)
        for name, step_index in last_use.items():
            names_by_step[step_index].append(name)
        return names_by_step

    def allocate_outputs(self, written_rows: dict[str, Ints]) -> dict[str, Port]:
        ports = {}
        end = 0
        for output, name in self.unrolled.graph.outputs.items():
            ports[output] = self.allocate_port(
                name, written_rows.get(name, _NO_INDEXES), Space.OUTPUT, end
            )
            end = ports[output].end
        return ports

    def assign_addresses(
        self, name: str, time_indexes: Ints, space: int, offset: int, stride: int
    ) -> None:
        limits.MAX_STREAM_FLOATS.check(offset + stride * len(time_indexes))
        self.spaces[name][time_indexes] = space
        self.offsets[name][time_indexes] = offset + stride * np.arange(len(time_indexes))

    def allocate_port(self, name: str, time_indexes: Ints, space: Space, offset: int) -> Port:
        self.assign_addresses(name, time_indexes, space, offset, self.dims[name])
        return Port(name, offset, self.dims[name], self.times[time_indexes])

    def create_access(self, name: str, time_indexes: Ints, columns: Ints, width: int) -> Access:
        """Returns the Access to value `name` at `time_indexes`, an array of [frame, position]."""
        self.address_count = limits.MAX_ADDRESS_COUNT.check(self.address_count + time_indexes.size)
        is_present = time_indexes != ABSENT
        if not is_present.all():
            self.zeros_size = max(self.zeros_size, width)
        offsets = self.offsets[name][time_indexes] + (columns * is_present).astype(np.int32)
        return Access(
            self.spaces[name][time_indexes], offsets, width, name, self.times[time_indexes], columns
        )

    def emit_instruction(
        self, name: str, time_indexes: Ints, binding: _KernelBinding
    ) -> Instruction:
        segment = binding.segment
        sources = self.unrolled.sources[name]
        output_indexes = np.repeat(time_indexes[:, None], len(segment.starts), axis=1)
        reads = []
        for read, use_indexes in binding.reads:
            source_indexes = np.where(
                read.starts == ZEROS, ABSENT, sources[use_indexes, time_indexes[:, None]]
            )
            reads.append(self.create_access(read.source, source_indexes, read.starts, read.width))
        destination = self.create_access(name, output_indexes, segment.starts, segment.width)
        return Instruction(binding.kernel_index, destination, tuple(reads))

    def emit_state_store(self, name: str, time_indexes: Ints) -> Instruction:
        """Returns the instruction that copies rows of `name` to the slot for later chunks."""
        dim = self.dims[name]
        if dim not in self.copy_kernel_indexes:
            self.copy_kernel_indexes[dim] = len(self.kernels)
            self.kernels.append(Kernel("", dim, Operand(dim, (), 0)))
        source = self.create_access(name, time_indexes[:, None], _FIRST_COLUMN, dim)
        return Instruction(
            self.copy_kernel_indexes[dim],
            self.assign_state_addresses(name, time_indexes),
            (source,),
        )

    def assign_state_addresses(self, name: str, time_indexes: Ints) -> Access:
        """Reassigns rows of `name` to their state addresses, and returns the Access to them."""
        self.spaces[name][time_indexes] = self.state_layouts[name].space
        self.offsets[name][time_indexes] = self.state_layouts[name].offsets[time_indexes]
        return self.create_access(name, time_indexes[:, None], _FIRST_COLUMN, self.dims[name])

    def bind_value(self, name: str) -> list[_KernelBinding]:
        if name not in self.bindings:
            self.bindings[name] = [
                self.bind_segment(name, segment) for segment in self.values[name].segments
            ]
        return self.bindings[name]

    def bind_segment(self, name: str, segment: RowSegment) -> _KernelBinding:
        use_index = {use: index for index, use in enumerate(self.values[name].uses)}
        operands: dict[object, Operand] = {}
        reads: list[tuple[Read, Ints]] = []

        def replace_read(read: ex.Expr) -> ex.Expr:
            if not isinstance(read, Read):
                return read
            if read.key not in operands:
                operands[read.key] = Operand(read.width, (), len(reads))
                use_indexes = np.array(
                    [use_index[read.source, time_map] for time_map in read.time_maps]
                )
                reads.append((read, use_indexes[read.map_indexes]))
            return operands[read.key]

        taps = [
            tap
            for matmul in ex.find_instances(segment.expr, ex.MatMul)
            for tap in ex.find_instances(matmul, Read)
        ]
        reads_features = any(tap.source in self.linear_values for tap in taps)
        self.kernels.append(
            Kernel(name, segment.width, ex.rewrite(segment.expr, replace_read), reads_features)
        )
        return _KernelBinding(segment, len(self.kernels) - 1, reads)


def _find_linear_values(graph: Graph) -> set[str]:
    """Returns the inputs of `graph`, and the values computed from them without a nonlinearity."""
    names: set[str] = set()
    for name, value in graph.values.items():
        applications = (
            expr for segment in value.segments for expr in ex.find_instances(segment.expr, ex.Apply)
        )
        if all(expr.function in ("add", "sub", "mul") for expr in applications):
            if all(read.source in names for read in value.reads):
                names.add(name)
    return names
