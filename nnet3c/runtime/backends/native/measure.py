"""Measures the time of a program's instructions, and a core's peak FMA rate and bandwidth."""

import time

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.compiler.program import Program
from nnet3c.runtime.backends.native.backend import NativeBackend
from nnet3c.runtime.backends.native.ir import (
    FunctionBuilder,
    Module,
    create_constant,
    format_vector_type,
)
from nnet3c.runtime.backends.native.target import MachineCode, Target
from nnet3c.runtime.memory import allocate_aligned_zeros
from nnet3c.runtime.precision import Precision

_ACCUMULATOR_COUNT = 12
"""Enough independent accumulators to hide the FMA latency, and few enough for 16 registers."""


def time_instructions(
    program: Program, precision: Precision, thread_count: int, min_seconds: float
) -> tuple[Floats, list[str], float]:
    """Returns each steady-state instruction's seconds, the kernel descriptions, and the total.

    The total is the median time of a loop iteration on `thread_count` threads. It is divided among
    the instructions in proportion to their cycle counts on one thread.
    """
    backend = NativeBackend(program, precision, thread_count)
    slot = allocate_aligned_zeros(program.slot_size, np.float32)
    slot[:] = np.random.default_rng(0).standard_normal(program.slot_size)
    out = np.empty(max(chunk.output_size for chunk in program.chunks), np.float32)
    jobs = np.array([[slot.ctypes.data, out.ctypes.data, 0]])
    chunk_indexes = range(program.loop_start, len(program.chunks))
    iteration_times: list[float] = []
    ticks = []
    deadline = time.perf_counter() + min_seconds
    while len(iteration_times) < 5 or time.perf_counter() < deadline:
        start_time = time.perf_counter()
        for chunk_index in chunk_indexes:
            backend.executor.run_jobs(chunk_index, jobs, out)
        iteration_times.append(time.perf_counter() - start_time)
        ticks.append(
            np.concatenate(
                [backend.executor.time_job(chunk_index, jobs) for chunk_index in chunk_indexes]
            )
        )
    median_ticks = np.median(ticks, axis=0)
    total_seconds = float(np.median(iteration_times))
    return (
        median_ticks * (total_seconds / max(median_ticks.sum(), 1)),
        backend.kernel_descriptions,
        total_seconds,
    )


def _time_function(
    builder: FunctionBuilder, memory: Floats, count: int, min_seconds: float
) -> float:
    """Compiles the function in `builder`, and returns the minimum time of f(memory, count)."""
    name = builder.module.add_function(builder)
    code = MachineCode(builder.target, str(builder.module))
    function = code.get_function(name, 2)
    times: list[float] = []
    while len(times) < 3 or sum(times) < min_seconds:
        start_time = time.perf_counter()
        function(memory.ctypes.data, count)
        times.append(time.perf_counter() - start_time)
    return min(times)


def measure_peak_gflops(min_seconds: float = 0.1) -> float:
    """Returns one core's GFLOP/s for float32 multiply-adds on registers."""
    builder = FunctionBuilder(Module(Target.from_host()), "ptr", "i64")
    llvm_type = format_vector_type(builder.target.lane_count)
    step_count = 500_000
    x, *initial_values = (
        builder.load(llvm_type, builder.args[0], 64 * index)
        for index in range(_ACCUMULATOR_COUNT + 1)
    )
    with builder.emit_loop(0, builder.args[1], carried=initial_values) as loop:
        loop.carried = [builder.fma(accumulator, x, x) for accumulator in loop.carried]
    for index, accumulator in enumerate(loop.carried, 1):
        builder.store(accumulator, builder.args[0], 64 * index)
    memory = allocate_aligned_zeros(16 * (_ACCUMULATOR_COUNT + 1), np.float32)
    memory[:] = 0.5
    return (
        2e-9
        * step_count
        * _ACCUMULATOR_COUNT
        * builder.target.lane_count
        / _time_function(builder, memory, step_count, min_seconds)
    )


def measure_bandwidth(size: int, min_seconds: float = 0.1) -> float:
    """Returns the bytes per second at which one core repeatedly reads `size` bytes."""
    builder = FunctionBuilder(Module(Target.from_host()), "ptr", "i64")
    llvm_type = format_vector_type(64)
    size += -size % 256
    with builder.emit_loop(0, builder.args[1], 256, [create_constant(llvm_type, 0)]) as loop:
        for line in range(0, 256, 64):
            builder.prefetch(builder.gep(builder.gep(builder.args[0], loop.index), 4096 + line))
        loop.carried = [
            builder.fadd(loop.carried[0], builder.load(llvm_type, builder.args[0], loop.index))
        ]
    builder.store(builder.reduce_lanes(loop.carried[0], "maximum"), builder.args[0])
    memory = allocate_aligned_zeros(size // 4, np.float32, huge_pages=True)
    memory[:] = 0  # Untouched pages would all map to the kernel's shared zero page.
    return size / _time_function(builder, memory, size, min_seconds)
