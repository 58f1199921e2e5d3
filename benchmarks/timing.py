"""Shared benchmark utilities: model files, CPU affinity, timers and tables."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import nnet3c
from support import peers, workloads

SUBSAMPLING = 3


def get_model_path(name: str) -> Path:
    if name == "korean":
        return peers.fetch_korean_model() / "am" / "final.mdl"
    directory = peers.CACHE_DIRECTORY / "networks"
    config = (workloads.NETWORKS | workloads.UNTUNED_NETWORKS)[name]()
    model_path, config_path = directory / f"{name}.raw", directory / f"{name}.config"
    if model_path.exists() and config_path.read_text() == config.format_text():
        return model_path
    return workloads.write_model(peers.install_kaldi(), directory, name, config)


@contextmanager
def pin_to_one_core() -> Iterator[None]:
    """Sets the CPU affinity to one core. Child processes inherit it."""
    original_affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(original_affinity)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, original_affinity)


def measure_median_seconds(step: Callable[[], object], seconds: float) -> float:
    """Calls `step` for `seconds`, and returns the median time after a warm-up quarter."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 8 or time.perf_counter() < deadline:
        start_time = time.perf_counter()
        step()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times[len(times) // 4 :])


def run_interleaved(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Returns each timer's median. Timers are interleaved, so that drift affects all equally."""
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(times[name] for times in samples) for name in timers}


def time_kaldi_chunk(
    programs: Path, model: Path, frames_per_chunk: int, stream_count: int, seconds: float
) -> float:
    flags = [
        f"--time={seconds}",
        f"--streams={stream_count}",
        f"--frames-per-chunk={frames_per_chunk}",
    ]
    command = [
        programs / "kaldi-looped",
        *flags,
        f"--frame-subsampling-factor={SUBSAMPLING}",
        model,
    ]
    process = subprocess.run(
        command, env=peers.get_peer_environment(), capture_output=True, check=True
    )
    return json.loads(process.stdout)["chunk_s"]


def create_chunk_inputs(model: nnet3c.Model, stream_count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    shapes = {"input": (model.frames_per_chunk, model.input_dim), "ivector": (1, model.ivector_dim)}
    return {
        name: rng.standard_normal((stream_count, *shape), np.float32)
        for name, shape in shapes.items()
        if shape[1]
    }


def create_push_function(
    model: nnet3c.Model, inputs: dict[str, np.ndarray]
) -> Callable[[], object]:
    """Returns a function that pushes one chunk of `inputs` to streams in the steady state."""
    frames, ivectors = inputs["input"], inputs["ivector"][:, 0] if model.ivector_dim else None
    streams = [model.stream() for _ in frames]
    for _ in range(4 + model.right_context // model.frames_per_chunk):
        model.push(streams, frames, ivectors)
    if len(streams) > 1:
        return lambda: model.push(streams, frames, ivectors)
    stream, stream_frames = streams[0], frames[0]
    ivector = None if ivectors is None else ivectors[0]
    return lambda: stream.push(stream_frames, ivector)


def print_row(*cells: object, header: bool = False) -> None:
    """Prints a row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if header:
        print("|---" * len(cells) + "|")
