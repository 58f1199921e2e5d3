"""Times each stage of a recognizer on concurrent streams of speech."""

import math
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnet3c.advisor.workload import BUNDLED_CLIP, Speech, generate_stream_audio, read_speech
from nnet3c.asr.recognizer import Recognizer
from nnet3c.asr.scheduler import STAGES
from nnet3c.asr.stream import RecognitionStream
from nnet3c.features.frame_stream import STEP_SECONDS

MIN_STREAM_COUNT, MIN_STREAMS_PER_THREAD = 32, 8
"""Enough streams to fill the network's batches, and to evict each other's state from the cache."""
WARMUP_STEP_COUNT, TIMED_STEP_COUNT = 20, 40
MAX_AUDIO_SECONDS = 400
"""More than MIN_STREAM_COUNT streams consume, so that enough audio is never repeated."""
MAX_TIMING_SECONDS = 8.0
"""A slow recognizer is timed for fewer steps."""
OTHER_STAGE = "other"
"""The time outside `STAGES`: opening streams, queueing audio, partial results and idle threads."""
_BYTES_PER_SAMPLE = 2


@dataclass(frozen=True, slots=True)
class RecognizerTiming:
    stage_costs: dict[str, float]
    """By stage: the time on one core, as a fraction of the audio's duration."""
    batch_size: int
    """The number of streams on each thread."""
    state_bytes: int
    """The mean memory of a stream, over the timed steps."""
    speech: Speech


class StepTiming(NamedTuple):
    elapsed_seconds: float
    audio_seconds: float
    state_bytes: float


class StageTimer(threading.local):
    """Sums the time of each stage over all threads. The current stage is thread-local.

    `__init__` runs again on each thread, with the same `intervals`.
    """

    def __init__(self, clock: Callable[[], float], intervals: list[tuple[str, float]]) -> None:
        self._clock, self._intervals = clock, intervals
        self._stage: str | None = None
        self._start_time = 0.0

    def start_stage(self, stage: str | None) -> None:
        """Ends the calling thread's current stage, and starts `stage` unless it is None."""
        current_time = self._clock()
        if self._stage:
            self._intervals.append((self._stage, current_time - self._start_time))
        self._stage, self._start_time = stage, current_time

    def sum_seconds(self, stage: str) -> float:
        return sum(seconds for name, seconds in self._intervals if name == stage)


class StreamPool:
    """Concurrent streams, each of which decodes one segment of `speech` and is then replaced."""

    def __init__(self, recognizer: Recognizer, speech: Speech, clock: Callable[[], float]) -> None:
        self._recognizer, self._clock = recognizer, clock
        self._sample_rate = speech.sample_rate
        self._segments = generate_stream_audio(speech)
        self._packets_by_stream: dict[RecognitionStream, list[bytes]] = {}
        """Each open stream's remaining packets, in reverse order."""

    def run_step(self, stream_count: int) -> StepTiming:
        """Pushes one packet to each of `stream_count` streams, and reads the partial results."""
        recognizer, packets_by_stream = self._recognizer, self._packets_by_stream
        new_packets = [self._take_segment() for _ in range(stream_count - len(packets_by_stream))]
        start_time = self._clock()
        for packets in new_packets:
            packets_by_stream[recognizer.stream(self._sample_rate)] = packets
        streams = list(packets_by_stream)
        audio = [packets.pop() for packets in packets_by_stream.values()]
        recognizer.push(streams, audio)
        self._raise_stream_error()
        for stream in streams:
            stream.partial()
        ended_streams = [stream for stream in streams if not packets_by_stream[stream]]
        elapsed_seconds = self._clock() - start_time
        state_bytes = statistics.mean(stream.count_state_bytes() for stream in streams)

        start_time = self._clock()
        recognizer.finish(ended_streams)
        elapsed_seconds += self._clock() - start_time
        self._raise_stream_error()
        for stream in ended_streams:
            del packets_by_stream[stream]
        audio_seconds = sum(map(len, audio)) / _BYTES_PER_SAMPLE / self._sample_rate
        return StepTiming(elapsed_seconds, audio_seconds, state_bytes)

    def _take_segment(self) -> list[bytes]:
        samples, size = next(self._segments), int(STEP_SECONDS * self._sample_rate)
        return [samples[start : start + size].tobytes() for start in range(0, len(samples), size)][
            ::-1
        ]

    def _raise_stream_error(self) -> None:
        """A batched call does not raise for a failed stream, which would be timed as a fast one."""
        for stream in self._packets_by_stream:
            if stream.error:
                raise stream.error


def time_recognizer(
    recognizer: Recognizer, thread_count: int, audio_paths: Sequence[str] | None
) -> RecognizerTiming:
    """Decodes `audio_paths`, or the bundled clip if that is None, as a saturated server does."""
    if audio_paths is None:
        model_rate = recognizer.front_end.get_feature_options().sample_rate
        speech = read_speech([BUNDLED_CLIP], MAX_AUDIO_SECONDS, model_rate)
    else:
        speech = read_speech(audio_paths, MAX_AUDIO_SECONDS)
    # CPU time excludes other processes, but also the waits for a GPU or for other threads.
    is_synchronous = thread_count == 1 and not recognizer.model.is_on_gpu
    clock = time.thread_time if is_synchronous else time.perf_counter
    pool = StreamPool(recognizer, speech, clock)
    stream_count = max(MIN_STREAM_COUNT, MIN_STREAMS_PER_THREAD * thread_count)
    # Streams open gradually, so that those with the same segment are at different words.
    for step_number in range(1, WARMUP_STEP_COUNT + 1):
        pool.run_step(math.ceil(stream_count * step_number / WARMUP_STEP_COUNT))

    timer = StageTimer(clock, [])
    recognizer.scheduler.on_stage = timer.start_stage
    steps: list[StepTiming] = []
    elapsed_seconds = 0.0
    while len(steps) < TIMED_STEP_COUNT and elapsed_seconds < MAX_TIMING_SECONDS:
        steps.append(pool.run_step(stream_count))
        elapsed_seconds += steps[-1].elapsed_seconds
    seconds = {stage: timer.sum_seconds(stage) for stage in STAGES}
    seconds[OTHER_STAGE] = elapsed_seconds * thread_count - sum(seconds.values())
    audio_seconds = sum(step.audio_seconds for step in steps)
    return RecognizerTiming(
        {stage: stage_seconds / audio_seconds for stage, stage_seconds in seconds.items()},
        stream_count // thread_count,
        round(statistics.mean(step.state_bytes for step in steps)),
        speech,
    )
