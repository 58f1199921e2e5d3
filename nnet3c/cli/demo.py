"""The `nnet3c demo` command."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import nnet3c
from nnet3c.cli import options as shared
from nnet3c.cli.console import format_table
from nnet3c.cli.explain import format_summary
from nnet3c.compiler.streaming import StreamOptions, plan_stream
from nnet3c.formats.model_directory import DEMO_DIRECTORY

if TYPE_CHECKING:
    from nnet3c.arrays import Floats
    from nnet3c.asr.recognizer import Recognizer
    from nnet3c.asr.results import Word
    from nnet3c.asr.stream import RecognitionStream

CLIP_PATH = DEMO_DIRECTORY / "clip.wav"
BLOCK_SECONDS = 0.2
TIMED_RUN_COUNT = 20


def demo(
    backend: shared.Backend = "auto",
    precision: shared.Precision = "float32",
    threads: shared.Threads = 1,
) -> None:
    """Streams the bundled clip through the demo model, and reports compilation and speed."""
    import soundfile  # noqa: PLC0415 - only the commands that take audio need it

    recognizer = nnet3c.Recognizer(
        DEMO_DIRECTORY, backend=backend, precision=precision, threads=threads
    )
    samples, sample_rate = soundfile.read(CLIP_PATH, dtype="float32")
    block_size = round(BLOCK_SECONDS * sample_rate)
    audio_seconds = len(samples) / sample_rate
    blocks = [samples[start : start + block_size] for start in range(0, len(samples), block_size)]
    _print_recognition(recognizer.stream(sample_rate), blocks, audio_seconds)
    _print_compilation()
    _print_speed(recognizer, sample_rate, blocks, audio_seconds)
    print("For a recording of your own: nnet3c decode demo FILE")


def _print_recognition(
    stream: RecognitionStream, blocks: list[Floats], audio_seconds: float
) -> None:
    print(f"Streaming {audio_seconds:.1f} s of synthetic speech")
    words: list[Word] = []
    previous_text = ""
    for block_count, text in enumerate(_decode_blocks(stream, blocks, words), 1):
        if text != previous_text:
            print(f"  {min(block_count * BLOCK_SECONDS, audio_seconds):.1f} s  {text}", flush=True)
            previous_text = text
    rows = [(word, *(f"{number:.2f}" for number in numbers)) for word, *numbers in words]
    print(f"\n{format_table([('word', 'start', 'end', 'confidence'), *rows], 1)}\n")


def _print_compilation() -> None:
    network = nnet3c.load(DEMO_DIRECTORY)
    plan = plan_stream(network, StreamOptions())
    print(f"Compiled a TDNN-F of {network.weight_count:,} weights")
    print(format_summary(plan, plan.compile(passes=()), plan.compile()))


def _print_speed(
    recognizer: Recognizer, sample_rate: int, blocks: list[Floats], audio_seconds: float
) -> None:
    start_time = time.perf_counter()
    for _ in range(TIMED_RUN_COUNT):
        list(_decode_blocks(recognizer.stream(sample_rate), blocks, []))
    run_seconds = (time.perf_counter() - start_time) / TIMED_RUN_COUNT
    speed = audio_seconds / run_seconds
    print(f"\nFrom audio to words in {1000 * run_seconds:.1f} ms: {speed:,.0f} times real time")


def _decode_blocks(
    stream: RecognitionStream, blocks: list[Floats], words: list[Word]
) -> Iterator[str]:
    """Yields the full hypothesis after each block and at the end. Adds final words to `words`."""
    for block in (*blocks, None):
        words += (stream.finish() if block is None else stream.push(block)).words
        yield " ".join([*(word.word for word in words), *stream.partial().split()])
