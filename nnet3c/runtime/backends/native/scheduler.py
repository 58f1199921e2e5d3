"""Compiles the chunk schedule, so that a whole push of any number of slots is one foreign call.

`schedule_step` runs once on symbolic integers, which emit its arithmetic as IR.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from nnet3c.runtime.backends.native.descriptors import JOB_BYTES
from nnet3c.runtime.backends.native.ir import FunctionBuilder, Module, Value, create_constant
from nnet3c.runtime.backends.native.target import MachineCode, Target
from nnet3c.runtime.chunk_schedule import Counts, PushRequest, schedule_step
from nnet3c.runtime.layout import Layout, Region

# The rows of a push's table, which is int64 [row, slot]. Each source has a last row of addresses.
CHUNK_INDEX, JOB, SELECTED_JOBS, OUTPUT, REQUEST = 0, 1, 4, 10, 11
"""A step writes each slot's chunk index, or -1, and its job: slot, output and iteration."""
SOURCES = REQUEST + len(PushRequest._fields)


class DriverAddresses(NamedTuple):
    memmove: int
    run_jobs: int
    chunk_descriptors: int
    """The address of an array with the address of each ChunkDescriptor."""


class CompiledSchedule(NamedTuple):
    schedule_step: Callable[..., None]
    """f(table, slot_count, DriverAddresses, step) copies the inputs and writes the jobs."""
    run_steps: Callable[..., None]
    """f(table, slot_count, DriverAddresses, first_step, end_step, worker_memory)"""
    table_row_count: int
    code: MachineCode


def _define_operator(opcode: str, is_reflected: bool = False) -> Callable[..., _SymbolicInteger]:
    def emit_operation(self: _SymbolicInteger, other: Counts) -> _SymbolicInteger:
        builder = self.builder
        a, b = self.value, _to_value(other)
        if is_reflected:
            a, b = b, a
        if opcode in ("eq", "sgt", "sge"):
            return _SymbolicInteger(
                builder, builder.cast("zext", builder.compare(opcode, a, b), "i64")
            )
        return _SymbolicInteger(builder, builder.emit_binary(opcode, a, b))

    return emit_operation


class _SymbolicInteger:
    """A symbolic int64. Division truncates, but the schedule clips negative quotients to 0."""

    def __init__(self, builder: FunctionBuilder, value: Value) -> None:
        self.builder, self.value = builder, value

    __add__ = __radd__ = _define_operator("add")
    __mul__ = __rmul__ = _define_operator("mul")
    __sub__, __rsub__ = _define_operator("sub"), _define_operator("sub", is_reflected=True)
    __floordiv__, __mod__, __and__ = map(_define_operator, ("sdiv", "srem", "and"))
    __eq__, __gt__, __ge__ = map(_define_operator, ("eq", "sgt", "sge"))  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError(
            "The chunk schedule branched on a symbolic count; expected only arithmetic."
        )


def _to_value(count: Counts) -> Value:
    return count.value if isinstance(count, _SymbolicInteger) else create_constant("i64", count)


class _TableColumn:
    """One slot's column of a push's table."""

    def __init__(self, builder: FunctionBuilder, slot: Value) -> None:
        self._builder, self._slot = builder, slot

    def get_pointer(self, row: int) -> Value:
        builder = self._builder
        table, slot_count = builder.args[:2]
        return builder.gep(
            table, builder.mul(builder.add(builder.mul(slot_count, row), self._slot), 8)
        )

    def load(self, row: int) -> _SymbolicInteger:
        return _SymbolicInteger(self._builder, self._builder.load("i64", self.get_pointer(row)))

    def store(self, row: int, count: Counts) -> None:
        self._builder.store(_to_value(count), self.get_pointer(row))


class _StepEmitter:
    """The StepExecutor that emits code. The null address stands for a source of None."""

    def __init__(self, builder: FunctionBuilder, table: _TableColumn) -> None:
        self._builder, self._table = builder, table

    def write_rows(
        self,
        region: Region,
        target_row: Counts,
        row_count: Counts,
        source: Counts,
        base_row: Counts,
        first_row: Counts,
        last_row: Counts,
    ) -> None:
        builder = self._builder
        row_bytes = 4 * region.dim
        region_address = self._table.load(JOB) + 4 * region.offset
        source_address = source + region_address * (source == 0)
        with (
            builder.if_then(builder.compare("sgt", row_count.value, 0)),
            builder.emit_loop(0, row_count.value) as rows,
        ):
            index = _SymbolicInteger(builder, rows.index)
            row = builder.minimum(
                builder.maximum((first_row + index).value, 0), _to_value(last_row)
            )
            addresses = (
                region_address + (target_row + index) * row_bytes,
                source_address + (base_row + _SymbolicInteger(builder, row)) * row_bytes,
            )
            pointers = (builder.cast("inttoptr", address.value, "ptr") for address in addresses)
            builder.call_void(
                builder.load("ptr", builder.args[2]), *pointers, create_constant("i64", row_bytes)
            )

    def run_chunk(
        self, is_due: Counts, chunk_index: Counts, iteration: Counts, output_offset: Counts
    ) -> None:
        self._table.store(CHUNK_INDEX, (chunk_index + 1) * is_due - 1)
        self._table.store(JOB + 1, self._table.load(OUTPUT) + 4 * output_offset)
        self._table.store(JOB + 2, iteration)


def _emit_schedule_step(module: Module, layout: Layout) -> str:
    builder = FunctionBuilder(module, "ptr", "i64", "ptr", "i64")
    with builder.emit_loop(0, builder.args[1]) as slots:
        table = _TableColumn(builder, slots.index)
        request = PushRequest(*map(table.load, range(REQUEST, SOURCES)))
        sources = [table.load(SOURCES + index) for index in range(len(layout.inputs) + 2)]
        schedule_step(
            layout,
            _StepEmitter(builder, table),
            request,
            sources,
            _SymbolicInteger(builder, builder.args[3]),
        )
    return module.add_function(builder)


def _emit_run_steps(module: Module, schedule_step_name: str) -> str:
    """Emits `run_steps`. In each step, slots with the same chunk index run as one batch."""
    builder = FunctionBuilder(module, "ptr", "i64", "ptr", "i64", "i64", "ptr")
    table, slot_count, driver, first_step, end_step, memory = builder.args
    selected_jobs = _TableColumn(builder, create_constant("i64", 0)).get_pointer(SELECTED_JOBS)
    with builder.emit_loop(first_step, end_step) as steps:
        builder.call_void(schedule_step_name, table, slot_count, driver, steps.index)
        with builder.emit_loop(0, slot_count) as first_slots:
            chunk_index = _TableColumn(builder, first_slots.index).load(CHUNK_INDEX)
            with builder.if_then(builder.compare("sge", chunk_index.value, 0)):
                with builder.emit_loop(
                    first_slots.index, slot_count, carried=[create_constant("i64", 0)]
                ) as slots:
                    column = _TableColumn(builder, slots.index)
                    job_count = _SymbolicInteger(builder, slots.carried[0])
                    job = builder.gep(selected_jobs, (job_count * JOB_BYTES).value)
                    for field in range(JOB_BYTES // 8):
                        builder.store(column.load(JOB + field).value, job, 8 * field)
                    index = column.load(CHUNK_INDEX)
                    is_selected: Counts = index == chunk_index
                    column.store(CHUNK_INDEX, index - (index + 1) * is_selected)
                    slots.carried = [(job_count + is_selected).value]
                descriptor = builder.load(
                    "ptr", builder.load("ptr", driver, 16), (chunk_index * 8).value
                )
                builder.call_void(
                    builder.load("ptr", driver, 8),
                    descriptor,
                    memory,
                    selected_jobs,
                    *slots.carried,
                )
    return module.add_function(builder)


@lru_cache(64)
def compile_schedule(target: Target, layout: Layout) -> CompiledSchedule:
    module = Module(target)
    step_name = _emit_schedule_step(module, layout)
    steps_name = _emit_run_steps(module, step_name)
    code = MachineCode(target, str(module))
    return CompiledSchedule(
        code.get_function(step_name, 4),
        code.get_function(steps_name, 6),
        SOURCES + len(layout.inputs) + 2,
        code,
    )
