"""The time and memory that a new phrase list adds to opening a stream."""

import random
import statistics
import time
import tracemalloc
from collections.abc import Iterator

from benchmarks.recognizer.measurement import Measurement, Workload
from nnet3c import Recognizer
from support import peers

LIST_COUNT = 50
LARGE_PHRASE_COUNT = 10_000
WORDS_PER_PHRASE = 2


def measure_phrase_lists(workload: Workload) -> Iterator[Measurement]:
    for name, fetch_model in (
        ("English", peers.fetch_english_model),
        ("Korean", peers.fetch_korean_model),
    ):
        for extra_phrases in ([], ["[unk]"]):
            recognizer = workload.load_recognizer(fetch_model())
            yield from _measure_recognizer(recognizer, name, extra_phrases)


def _measure_recognizer(
    recognizer: Recognizer, name: str, extra_phrases: list[str]
) -> Iterator[Measurement]:
    symbols = (symbol.decode(errors="replace") for _, symbol in recognizer.iterate_word_table())
    words = list(filter(str.isalpha, symbols))
    rng = random.Random(0)

    def draw_phrases(count: int) -> list[str]:
        phrases = [" ".join(rng.sample(words, WORDS_PER_PHRASE)) for _ in range(count)]
        return phrases + extra_phrases

    base_ms = statistics.median(_time_stream(recognizer, None) for _ in range(LIST_COUNT))
    times = [_time_stream(recognizer, draw_phrases(3)) - base_ms for _ in range(LIST_COUNT)]
    large_list_ms = _time_stream(recognizer, draw_phrases(LARGE_PHRASE_COUNT)) - base_ms
    name = " and ".join([f"{name}: a new list of 3 phrases", *extra_phrases])
    yield Measurement(
        f"{name}, time",
        statistics.median(times),
        "{:.2f} ms",
        maximum=1,
        details=f"The first list {times[0]:.2f} ms; {LARGE_PHRASE_COUNT:,} phrases "
        f"{large_list_ms:.0f} ms; a stream without a list {base_ms:.2f} ms",
    )
    list_bytes = _trace_stream(recognizer, draw_phrases(3)) - _trace_stream(recognizer, None)
    yield Measurement(f"{name}, memory", list_bytes / 1e6, "{:.3f} MB", maximum=0.2)


def _time_stream(recognizer: Recognizer, phrases: list[str] | None) -> float:
    """Returns the milliseconds of CPU time that opening a stream takes."""
    start_time = time.thread_time()
    _stream = recognizer.stream(phrases=phrases)  # It is freed after the clock is read.
    return 1e3 * (time.thread_time() - start_time)


def _trace_stream(recognizer: Recognizer, phrases: list[str] | None) -> int:
    """Returns the peak number of bytes that opening a stream allocates."""
    tracemalloc.start()
    try:
        recognizer.stream(phrases=phrases)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
