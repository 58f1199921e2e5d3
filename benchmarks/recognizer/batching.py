"""Many live streams: batching, threads, Python's share of the work, and memory."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.process import run_in_new_process
from benchmarks.recognizer.gil_sampler import sample_gil
from benchmarks.recognizer.measurement import Measurement, Workload
from benchmarks.timing import pin_to_one_core
from nnet3c import Recognizer
from nnet3c.runtime.memory import trim_heap
from support import peers
from support.audio_conditions import SAMPLE_RATE
from support.recognizers import read_memory_bytes, split_pcm_blocks

BATCH_STREAM_COUNT, THREAD_STREAM_COUNT, MEMORY_STREAM_COUNT = 100, 48, 32
SPEEDUP_TEMPLATE = "{:.2f}×"  # noqa: RUF001

type Step = tuple[bytes, ...]
"""One block of audio for each stream."""


def create_steps(workload: Workload, stream_count: int, language: str = "en") -> list[Step]:
    """Returns the audio of streams that start at evenly spaced offsets in the joined clips."""
    clips = [soundfile.read(path, dtype="int16")[0] for path in workload.list_clips(language)]
    speech = np.concatenate(clips)
    indexes = np.arange(round(workload.stream_seconds * SAMPLE_RATE))
    starts = np.linspace(0, len(speech), stream_count, endpoint=False, dtype=int)
    recordings = (speech.take(start + indexes, mode="wrap") for start in starts)
    return list(zip(*(split_pcm_blocks(samples, SAMPLE_RATE) for samples in recordings)))


def open_batch(recognizer: Recognizer, stream_count: int) -> Callable[[Step], object]:
    """Returns a function that pushes a step to new streams in one call."""
    return partial(recognizer.push, [recognizer.stream(SAMPLE_RATE) for _ in range(stream_count)])


def open_separate_streams(recognizer: Recognizer, stream_count: int) -> Callable[[Step], object]:
    """Returns a function that pushes a step to new streams, one call for each."""
    streams = [recognizer.stream(SAMPLE_RATE) for _ in range(stream_count)]
    return lambda step: [stream.push(block) for stream, block in zip(streams, step)]


def load_english(workload: Workload, thread_count: int = 1) -> Recognizer:
    """Returns a recognizer that has decoded one clip, so that its kernels are loaded."""
    recognizer = workload.load_recognizer(peers.fetch_english_model(), thread_count)
    recognizer.transcribe(workload.list_clips("en")[0])
    return recognizer


def time_alternately(
    push_functions: list[Callable[[Step], object]], steps: list[Step], clock: Callable[[], float]
) -> list[float]:
    """Returns each function's total time. They alternate, so that drift affects all equally."""
    totals = [0.0] * len(push_functions)
    for step in steps:
        for index, push_step in enumerate(push_functions):
            start_time = clock()
            push_step(step)
            totals[index] += clock() - start_time
    return totals


def measure_batch_speedup(workload: Workload) -> Iterator[Measurement]:
    # With one recognizer, the second function would find the first one's look-ahead costs cached.
    push_functions = [
        open_streams(load_english(workload), BATCH_STREAM_COUNT)
        for open_streams in (open_separate_streams, open_batch)
    ]
    steps = create_steps(workload, BATCH_STREAM_COUNT)
    with pin_to_one_core():
        separate, batched = time_alternately(push_functions, steps, time.process_time)
    yield Measurement(
        f"{BATCH_STREAM_COUNT} streams in one `push`, against one at a time",
        separate / batched,
        SPEEDUP_TEMPLATE,
        minimum=1.25,
        details=f"{batched:.2f} s of CPU against {separate:.2f} s",
    )


def measure_thread_speedup(workload: Workload) -> Iterator[Measurement]:
    push_functions = [open_batch(load_english(workload, n), THREAD_STREAM_COUNT) for n in (1, 2)]
    steps = create_steps(workload, THREAD_STREAM_COUNT)
    serial, parallel = time_alternately(push_functions, steps, time.perf_counter)
    yield Measurement(
        f"`threads=2` on {THREAD_STREAM_COUNT} streams",
        serial / parallel,
        SPEEDUP_TEMPLATE,
        minimum=1.8,
        details=f"{parallel:.2f} s of wall time against {serial:.2f} s",
    )


def count_python_calls(workload: Workload) -> Iterator[Measurement]:
    push_step = open_batch(load_english(workload), BATCH_STREAM_COUNT)
    steps = create_steps(workload, BATCH_STREAM_COUNT)
    event_counts = Counter()
    sys.setprofile(lambda _frame, event, _argument: event_counts.update([event]))
    try:
        for step in steps:
            push_step(step)
    finally:
        sys.setprofile(None)
    push_count = len(steps) * BATCH_STREAM_COUNT
    yield Measurement(
        "Python calls for each stream in a batched push",
        event_counts["call"] / push_count,
        "{:.1f}",
        maximum=5,
        details=f"And {event_counts['c_call'] / push_count:.1f} calls of built-in functions",
    )


def measure_gil_share(workload: Workload) -> Iterator[Measurement]:
    steps = create_steps(workload, THREAD_STREAM_COUNT)
    for name, open_streams in (
        (f"{THREAD_STREAM_COUNT} streams in one `push`", open_batch),
        ("one stream at a time", open_separate_streams),
    ):
        push_step = open_streams(load_english(workload), THREAD_STREAM_COUNT)
        share, sample_count = sample_gil(partial(list, map(push_step, steps)))
        yield Measurement(
            f"Share of time that holds the GIL, {name}",
            share,
            "{:.1%}",
            maximum=0.02,
            details=f"{sample_count:,} samples",
        )


def measure_stream_memory(workload: Workload) -> Iterator[Measurement]:
    for name, fetch_model, language in (
        ("English", peers.fetch_english_model, "en"),
        ("Korean", peers.fetch_korean_model, "ko"),
        ("Breton", peers.fetch_breton_model, "en"),
    ):
        yield Measurement(
            f"{name}: memory for each stream",
            run_in_new_process(_measure_stream_bytes, workload, fetch_model(), language) / 1e6,
            "{:.2f} MB",
            maximum=5,
            details=f"{MEMORY_STREAM_COUNT} streams, after {workload.stream_seconds:g} s each",
        )


def _measure_stream_bytes(workload: Workload, model_directory: Path, language: str) -> float:
    """Counts anonymous memory only, since the streams share the memory-mapped graph."""
    recognizer = workload.load_recognizer(model_directory)
    steps = create_steps(workload, MEMORY_STREAM_COUNT, language)
    recognizer.transcribe(workload.list_clips(language)[0])  # Allocates the thread's scratch.
    trim_heap()  # Otherwise the streams would reuse freed memory that is still resident.
    baseline_bytes = read_memory_bytes("RssAnon")
    push_step = open_batch(recognizer, MEMORY_STREAM_COUNT)
    for step in steps:
        push_step(step)
    return (read_memory_bytes("RssAnon") - baseline_bytes) / MEMORY_STREAM_COUNT
