"""Measures the latency and the capacity of one chunk size."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from nnet3c import limits
from nnet3c.compiler import Program
from nnet3c.compiler.streaming import StreamPlan
from nnet3c.runtime.inputs import Frames
from nnet3c.runtime.layout import Layout
from nnet3c.runtime.model import ExecutionOptions, Model

MIN_TIMING_SECONDS = 0.06
SATURATING_BATCH_SIZES = {"core": 32, "GPU": 2048}
"""The streams for each thread above which the time for one stream is constant."""


@dataclass(frozen=True, slots=True)
class Stage:
    """One stage's part of a `Candidate`'s time and latency."""

    name: str
    ms_per_second: float
    """The time on one core or GPU for one second of one stream."""
    lookahead_ms: float
    wait_ms: float
    compute_ms: float


@dataclass(frozen=True, slots=True)
class Candidate:
    """Latencies are those of a chunk's first frame, from its arrival until the last stage ends."""

    frames_per_chunk: int
    latency_ms: float
    """The sum of `lookahead_ms`, `wait_ms` and `compute_ms`."""
    lookahead_ms: float
    wait_ms: float
    compute_ms: float
    """The time to compute if the chunks of all streams are due simultaneously."""
    chunk_ms: float
    """The time to compute one chunk of one stream."""
    streams_per_core: int
    """The number of real-time streams that saturate one core or GPU when pushed in batches."""
    cores: int
    state_bytes: int
    work_saved: float
    """The fraction of multiply-adds saved, relative to recomputing the context of each chunk."""
    fits: bool
    stages: list[Stage]


class StageCost(NamedTuple):
    real_time_factor: float
    """The time on one core or GPU, as a fraction of the input's duration."""
    estimate_ms: Callable[[int], float]
    """Returns the time for a number of streams that are due simultaneously."""


class NetworkTimer:
    """Times steady-state chunks of `plan`, once for each batch size."""

    def __init__(self, plan: StreamPlan, execution: ExecutionOptions) -> None:
        self.program = program = plan.compile()
        _check_timing_memory(program)
        self.model = Model(Layout.from_program(program, plan), execution.create_backend(program))
        self.saturating_size = (
            SATURATING_BATCH_SIZES["GPU"]
            if execution.backend == "cuda"
            else SATURATING_BATCH_SIZES["core"] * execution.threads
        )
        self._ms_by_batch_size: dict[int, float] = {}

    def estimate_ms(self, batch_size: int) -> float:
        """Returns the time to push one chunk to each of `batch_size` streams."""
        timed_size = min(batch_size, self.saturating_size)
        if timed_size not in self._ms_by_batch_size:
            seconds = _time_chunk(self.model, timed_size, len(self.program.prologue))
            self._ms_by_batch_size[timed_size] = 1e3 * seconds
        return self._ms_by_batch_size[timed_size] * batch_size / timed_size


class NetworkCosts:
    """The latency, time and memory of the network alone. `RecognizerCosts` adds other stages."""

    def __init__(self, execution: ExecutionOptions, frame_shift_ms: float) -> None:
        self.execution = execution
        """The options with which the network is timed."""
        self.frame_shift_ms = frame_shift_ms
        self.unit = "GPU" if execution.backend == "cuda" else "core"
        self.worker_count = execution.threads if self.unit == "core" else 1
        """The number of cores or GPUs that one replica of the model uses."""

    def create_timer(self, plan: StreamPlan) -> NetworkTimer:
        return NetworkTimer(plan, self.execution)

    def compute_delays(
        self, frames_per_chunk: int, right_context: int
    ) -> dict[str, tuple[float, float]]:
        """Returns the look-ahead and the longest wait, in ms, of each stage that has any."""
        shift_ms = self.frame_shift_ms
        return {"network": (right_context * shift_ms, (frames_per_chunk - 1) * shift_ms)}

    def measure_stages(self, timer: NetworkTimer) -> dict[str, StageCost]:
        ms_per_stream = timer.estimate_ms(timer.saturating_size) / timer.saturating_size
        input_ms = timer.model.frames_per_chunk * self.frame_shift_ms
        factor = ms_per_stream * self.worker_count / input_ms
        return {"network": StageCost(factor, timer.estimate_ms)}

    def count_state_bytes(self, timer: NetworkTimer) -> int:
        return timer.model.state_bytes


def measure_candidate(
    plan: StreamPlan, costs: NetworkCosts, stream_count: int, max_latency_ms: float
) -> Candidate:
    """Compiles and times `plan`, and finds the cores that `stream_count` streams need."""
    timer = costs.create_timer(plan)
    model = timer.model
    stage_costs = costs.measure_stages(timer)
    capacity = 1 / sum(cost.real_time_factor for cost in stage_costs.values())
    delays = costs.compute_delays(model.frames_per_chunk, model.right_context)
    lookahead_ms, wait_ms = map(sum, zip(*delays.values()))
    max_compute_ms = max_latency_ms - lookahead_ms - wait_ms

    def estimate_compute_ms(replica_count: int) -> float:
        batch_size = math.ceil(stream_count / replica_count)
        return sum(cost.estimate_ms(batch_size) for cost in stage_costs.values())

    # Replicas of the model are added until both the throughput and the latency suffice.
    chunk_ms = estimate_compute_ms(stream_count)
    replica_count = math.ceil(stream_count / (capacity * costs.worker_count))
    while (compute_ms := estimate_compute_ms(replica_count)) > max_compute_ms >= chunk_ms:
        replica_count = min(stream_count, math.ceil(replica_count * compute_ms / max_compute_ms))
    batch_size = math.ceil(stream_count / replica_count)
    return Candidate(
        frames_per_chunk=model.frames_per_chunk,
        latency_ms=lookahead_ms + wait_ms + compute_ms,
        lookahead_ms=lookahead_ms,
        wait_ms=wait_ms,
        compute_ms=compute_ms,
        chunk_ms=chunk_ms,
        streams_per_core=int(capacity),
        cores=replica_count * costs.worker_count,
        state_bytes=costs.count_state_bytes(timer),
        work_saved=_compute_saved_fraction(timer.program),
        fits=compute_ms <= max_compute_ms,
        stages=[
            Stage(name, 1e3 * factor, *delays.get(name, (0.0, 0.0)), estimate_ms(batch_size))
            for name, (factor, estimate_ms) in stage_costs.items()
        ],
    )


def _check_timing_memory(program: Program) -> None:
    # Timing pushes the context, the prologue and one more chunk to a whole batch.
    chunks = program.chunks[: len(program.prologue) + 1]
    ports = (port for chunk in chunks for port in (*chunk.inputs.values(), *chunk.outputs.values()))
    port_size = sum(len(port.times) * port.dim for port in ports)
    limits.MAX_ADVISOR_FLOATS.check(program.slot_size + port_size)


def _compute_saved_fraction(program: Program) -> float:
    steady_state_cost = statistics.mean(map(program.count_multiply_adds, program.steady_state))
    first_chunk_cost = program.count_multiply_adds(program.chunks[0])
    return max(0.0, 1 - steady_state_cost / first_chunk_cost) if first_chunk_cost else 0.0


def _time_chunk(model: Model, batch_size: int, prologue_length: int) -> float:
    """Returns the median seconds to push one steady-state chunk to `batch_size` streams."""
    rng = np.random.default_rng(0)
    warmup_frame_count = model.right_context + prologue_length * model.frames_per_chunk
    shape = batch_size, warmup_frame_count + model.frames_per_chunk
    inputs = {
        name: rng.standard_normal((*shape, dim), np.float32)
        for name, dim in model.input_dims.items()
    }
    ivectors = None
    if model.ivector_dim:
        ivectors = rng.standard_normal((batch_size, model.ivector_dim), np.float32)
    push: Callable[[Frames], object]
    if batch_size == 1:
        push = partial(model.stream().push, ivector=None if ivectors is None else ivectors[0])
    else:
        batch = model.batch(batch_size)
        push = partial(batch.push, batch.open(batch_size), ivectors=ivectors)

    def slice_inputs(frames: slice) -> Frames:
        arrays = {
            name: array[0, frames] if batch_size == 1 else array[:, frames]
            for name, array in inputs.items()
        }
        return arrays if len(arrays) > 1 else arrays.popitem()[1]

    push(slice_inputs(slice(warmup_frame_count)))
    chunk = slice_inputs(slice(warmup_frame_count, None))
    times: list[float] = []
    while len(times) < 3 or sum(times) < MIN_TIMING_SECONDS:
        start_time = time.perf_counter()
        push(chunk)
        times.append(time.perf_counter() - start_time)
    return statistics.median(times)
