"""Generates the driver, which runs a chunk for any number of streams in one foreign call.

For each InstructionDescriptor, the driver resolves the table of (space, offset) entries to
pointers for every stream, and passes those to the kernel.
"""

from typing import NamedTuple

from nnet3c.compiler.instructions import Space
from nnet3c.runtime.backends.native.descriptors import (
    INSTRUCTION_BYTES,
    JOB_BYTES,
    RING_BYTES,
    SPACE_BITS,
    SPACE_BYTES,
    SPACE_MASK,
    TASK_BYTES,
    TILE_BYTES,
    ChunkDescriptor,
    DescriptorReader,
    InstructionDescriptor,
)
from nnet3c.runtime.backends.native.ir import FunctionBuilder, Module, Value, create_constant

PREFETCH_DISTANCE = 16 * 1024
"""In bytes. Weights are stored in order of use, so prefetching continues into the next layer."""


class EntryPoints(NamedTuple):
    """Function names. `chunk` is a ChunkDescriptor's address; `memory` is the worker memory."""

    run_jobs: str
    """f(chunk, memory, jobs, job_count)"""
    run_tasks: str
    """f(chunk, memory, jobs, job_count, owner_memory, counters) runs one group on many threads."""
    run_timed: str
    """f(chunk, memory, job, ticks) reads the cycle counter before and after each instruction."""


def emit_driver(module: Module) -> EntryPoints:
    locate_spaces = _emit_locate_spaces(module)
    run_instructions = _emit_instruction_loop(module, _emit_matmul_loop(module))
    return EntryPoints(
        _emit_group_loop(module, locate_spaces, run_instructions),
        _emit_worker_loop(module, locate_spaces, run_instructions),
        _emit_timed_loop(module, locate_spaces, run_instructions),
    )


def _emit_group_loop(module: Module, locate_spaces: str, run_instructions: str) -> str:
    """Emits `run_jobs`, which splits the jobs into groups of nearly equal size."""
    builder = FunctionBuilder(module, "ptr", "ptr", "ptr", "i64")
    descriptor, memory, jobs, job_count = builder.args
    chunk = DescriptorReader(builder, descriptor, ChunkDescriptor)
    with builder.emit_loop(0, job_count) as groups:
        remaining = builder.sub(job_count, groups.index)
        group_count = builder.udiv(
            builder.add(remaining, builder.sub(chunk.group_size, 1)), chunk.group_size
        )
        groups.step = size = builder.udiv(
            builder.add(remaining, builder.sub(group_count, 1)), group_count
        )
        first_job = builder.gep(jobs, builder.mul(groups.index, JOB_BYTES))
        builder.call_void(locate_spaces, descriptor, memory, first_job, size, memory)
        start = create_constant("i64", 0)
        builder.call_void(
            run_instructions, descriptor, memory, size, start, chunk.instruction_bytes
        )
    return module.add_function(builder)


def _emit_timed_loop(module: Module, locate_spaces: str, run_instructions: str) -> str:
    builder = FunctionBuilder(module, "ptr", "ptr", "ptr", "ptr")
    descriptor, memory, job, ticks = builder.args
    chunk = DescriptorReader(builder, descriptor, ChunkDescriptor)
    job_count = create_constant("i64", 1)
    # On Arm the cycle counter is privileged, and the steady counter is not.
    read_counter = "llvm.readcyclecounter" if builder.target.is_x86 else "llvm.readsteadycounter"
    builder.call_void(locate_spaces, descriptor, memory, job, job_count, memory)
    with builder.emit_loop(0, chunk.instruction_bytes, INSTRUCTION_BYTES, [ticks]) as loop:
        builder.store(builder.call_external(read_counter, "i64"), loop.carried[0])
        end = builder.add(loop.index, INSTRUCTION_BYTES)
        builder.call_void(run_instructions, descriptor, memory, job_count, loop.index, end)
        loop.carried = [builder.gep(loop.carried[0], 8)]
    builder.store(builder.call_external(read_counter, "i64"), loop.carried[0])
    return module.add_function(builder)


def _emit_worker_loop(module: Module, locate_spaces: str, run_instructions: str) -> str:
    """Emits `run_tasks`. Threads claim tasks in order, so a late thread blocks no other."""
    builder = FunctionBuilder(module, "ptr", "ptr", "ptr", "i64", "ptr", "ptr")
    descriptor, memory, jobs, job_count, owner_memory, claimed_counter = builder.args
    chunk = DescriptorReader(builder, descriptor, ChunkDescriptor)
    completed_counter = builder.gep(claimed_counter, 64)

    def emit_spin_wait(task_count: Value) -> None:
        with builder.emit_loop(0, task_count) as spin_loop:
            if builder.target.is_x86:
                builder.call_external("llvm.x86.sse2.pause", "void")
            completed = builder.emit_instruction(
                "i64", f"load atomic i64, {completed_counter} acquire, align 8"
            )
            spin_loop.step = builder.sub(completed, spin_loop.index)

    builder.call_void(locate_spaces, descriptor, memory, jobs, job_count, owner_memory)
    with builder.emit_loop(0, chunk.task_count) as tasks:
        task_index = builder.emit_instruction(
            "i64", f"atomicrmw add {claimed_counter}, i64 1 monotonic"
        )
        tasks.step = builder.sub(task_index, tasks.index)
        with builder.if_then(builder.compare("slt", task_index, chunk.task_count)):
            task = builder.gep(chunk.tasks, builder.mul(task_index, TASK_BYTES))
            emit_spin_wait(builder.load("i64", task, 16))
            start, end = builder.load("i64", task), builder.load("i64", task, 8)
            builder.call_void(run_instructions, descriptor, memory, job_count, start, end)
            builder.emit_instruction("i64", f"atomicrmw add {completed_counter}, i64 1 release")
    emit_spin_wait(chunk.task_count)
    return module.add_function(builder)


def _emit_views_size(builder: FunctionBuilder, chunk: DescriptorReader) -> Value:
    """Returns the size in bytes of one stream's space views."""
    return builder.mul(builder.add(chunk.ring_count, Space.FIRST_RING), SPACE_BYTES)


def _emit_locate_spaces(module: Module) -> str:
    """Emits the function that writes each stream's space views to worker memory."""
    builder = FunctionBuilder(module, "ptr", "ptr", "ptr", "i64", "ptr")
    descriptor, memory, jobs, job_count, owner_memory = builder.args
    chunk = DescriptorReader(builder, descriptor, ChunkDescriptor)
    with builder.emit_loop(0, job_count) as streams:
        job = builder.gep(jobs, builder.mul(streams.index, JOB_BYTES))
        views = builder.gep(memory, builder.mul(streams.index, _emit_views_size(builder, chunk)))
        slot, iteration = builder.load("ptr", job), builder.load("i64", job, 16)
        group_scratch = builder.gep(owner_memory, chunk.scratch_offset)
        scratch = builder.gep(group_scratch, builder.mul(streams.index, chunk.scratch_bytes))
        for space, start in enumerate((chunk.zeros, slot, scratch, builder.load("ptr", job, 8))):
            builder.store(start, views, space * SPACE_BYTES)
            builder.store(create_constant("i64", -1), views, space * SPACE_BYTES + 8)
        with (
            builder.if_then(builder.compare("sgt", chunk.ring_count, 0)),
            builder.emit_loop(0, chunk.ring_count) as rings,
        ):
            ring = builder.gep(chunk.rings, builder.mul(rings.index, RING_BYTES))
            start, step, mask, size = (builder.load("i64", ring, 8 * field) for field in range(4))
            view = builder.gep(
                views, builder.mul(builder.add(rings.index, Space.FIRST_RING), SPACE_BYTES)
            )
            ring_start = builder.gep(slot, start)
            rotation = builder.mul(builder.and_(iteration, mask), step)
            builder.store(builder.gep(ring_start, rotation), view)
            builder.store(builder.gep(builder.gep(slot, start), size), view, 8)
            builder.store(size, view, 16)
    return module.add_function(builder)


def _emit_instruction_loop(module: Module, run_matmul: str) -> str:
    """Emits the function that runs the instructions between two offsets for one group."""
    builder = FunctionBuilder(module, "ptr", "ptr", "i64", "i64", "i64")
    descriptor, memory, job_count, start, end = builder.args
    chunk = DescriptorReader(builder, descriptor, ChunkDescriptor)
    table = builder.gep(memory, chunk.table_offset)
    views_size = _emit_views_size(builder, chunk)

    def emit_pointer_table(instruction: DescriptorReader, has_ring_entries: bool) -> None:
        source, size = instruction.table, instruction.table_bytes
        with builder.emit_loop(0, job_count) as streams:
            views = builder.gep(memory, builder.mul(streams.index, views_size))
            pointers = builder.gep(table, builder.mul(streams.index, size))
            with builder.emit_loop(0, size, 8) as entries:
                entry = builder.load("i64", source, entries.index)
                view = builder.gep(views, builder.mul(builder.and_(entry, SPACE_MASK), SPACE_BYTES))
                address = builder.add(builder.load("i64", view), builder.lshr(entry, SPACE_BITS))
                if has_ring_entries:
                    is_in_range = builder.compare("ult", address, builder.load("i64", view, 8))
                    wrapped_address = builder.sub(address, builder.load("i64", view, 16))
                    address = builder.select(is_in_range, address, wrapped_address)
                builder.store(address, pointers, entries.index)

    with (
        builder.if_then(builder.compare("slt", start, end)),
        builder.emit_loop(start, end, INSTRUCTION_BYTES) as loop,
    ):
        pointer = builder.gep(chunk.instructions, loop.index)
        instruction = DescriptorReader(builder, pointer, InstructionDescriptor)
        for has_ring_entries in (False, True):
            with builder.if_then(
                builder.compare("eq", instruction.has_ring_entries, has_ring_entries)
            ):
                emit_pointer_table(instruction, has_ring_entries)
        size = builder.mul(job_count, instruction.table_bytes)
        with builder.if_then(builder.compare("eq", instruction.stride, 0)):
            builder.call_void(instruction.rowwise_function, table, size, instruction.parameters)
        with builder.if_then(builder.compare("ne", instruction.stride, 0)):
            builder.call_void(
                run_matmul, pointer, table, size, builder.gep(memory, chunk.staging_offset)
            )
    return module.add_function(builder)


def _emit_matmul_loop(module: Module) -> str:
    """Emits the function that stages and multiplies a pointer table, one block at a time."""
    builder = FunctionBuilder(module, "ptr", "ptr", "i64", "ptr")
    descriptor, table, table_bytes, staging_buffer = builder.args
    matmul = DescriptorReader(builder, descriptor, InstructionDescriptor)
    stride, panel_bytes = matmul.stride, matmul.panel_bytes
    with builder.emit_loop(0, table_bytes, matmul.block_bytes) as blocks:
        block = builder.gep(table, blocks.index)
        size = builder.minimum(builder.sub(table_bytes, blocks.index), matmul.block_bytes)
        with builder.if_then(builder.compare("ne", matmul.staging_function, Value("ptr", "null"))):
            stage_inputs = matmul.staging_function
            inputs = builder.gep(block, matmul.inputs_offset)
            builder.call_void(stage_inputs, inputs, size, stride, staging_buffer)
        _emit_panel_loop(builder, matmul, block, builder.udiv(size, stride), stride, panel_bytes)
    return module.add_function(builder)


def _emit_panel_loop(
    builder: FunctionBuilder,
    matmul: DescriptorReader,
    block: Value,
    row_count: Value,
    stride: Value,
    panel_bytes: Value,
) -> None:
    """Emits the loop over panels around the loop over tiles, which fetches each weight once."""
    # Each pass over a panel prefetches an equal part of the next, to spread the memory traffic.
    pass_count = builder.udiv(
        builder.add(row_count, builder.sub(matmul.max_tile_rows, 1)), matmul.max_tile_rows
    )
    prefetch_bytes = builder.udiv(panel_bytes, pass_count)
    prefetch_step = builder.udiv(matmul.step_bytes, pass_count)
    prefetch_offset = builder.add(builder.sub(panel_bytes, prefetch_bytes), PREFETCH_DISTANCE)
    with builder.emit_loop(matmul.first_panel, matmul.end_panel) as panels:
        reversed_index = builder.sub(matmul.last_panel, panels.index)
        index = builder.select(
            builder.compare("ne", matmul.is_reversed, 0), reversed_index, panels.index
        )
        panel = builder.gep(matmul.parameters, builder.mul(index, panel_bytes))
        column_offset = builder.mul(index, matmul.panel_row_bytes)
        is_last_panel = builder.compare("eq", index, matmul.last_panel)
        function_offset = builder.select(is_last_panel, create_constant("i64", 8), 0)
        with builder.emit_loop(0, row_count, carried=[builder.gep(panel, prefetch_offset)]) as rows:
            (prefetch_pointer,) = rows.carried
            remaining = builder.sub(row_count, rows.index)
            tiles = matmul.tiles
            tile_index = builder.sub(builder.minimum(remaining, matmul.tile_count), 1)
            tile = builder.gep(tiles, builder.mul(tile_index, TILE_BYTES))
            first_row = builder.gep(block, builder.mul(rows.index, stride))
            last_row_offset = builder.mul(builder.sub(remaining, 1), stride)
            builder.call_void(
                builder.load("ptr", tile, function_offset),
                first_row,
                stride,
                last_row_offset,
                panel,
                column_offset,
                matmul.depths,
                prefetch_pointer,
                prefetch_step,
            )
            rows.step = builder.load("i64", tile, 16)
            rows.carried = [builder.gep(prefetch_pointer, prefetch_bytes)]
