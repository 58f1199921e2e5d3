"""The advisor's predictions against a plain timing, and against a run paced at real time.

Usage: python -m benchmarks.advice [NETWORK ...]
       python -m benchmarks.advice MODEL_DIR CLIPS [TRIAL_SECONDS]

The second form serves the whole recognizer on one core. CLIPS is a directory of mono .flac files at
one sample rate: the advisor gets every second file, and the paced run gets the others.
"""

import math
import sys
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr

import nnet3c
from benchmarks import timing
from benchmarks.timing import SUBSAMPLING, print_row
from support import workloads
from support.recognizers import BLOCKS_PER_SECOND, split_pcm_blocks

FRAMES_PER_CHUNK, TICKS_PER_CHUNK = 24, 12
"""A chunk lasts 240 ms. Streams are staggered, so a twelfth of them are due at each tick."""
TARGET_UTILIZATION, DURATION_SECONDS = 0.8, 3
PACKET_SECONDS = 1 / BLOCKS_PER_SECOND
MAX_PACKET_DELAY_SECONDS = 3 * PACKET_SECONDS
"""At saturation, a packet waits for one batch and is decoded in the next. More is a backlog."""
TRIAL_COUNT, TRIAL_SECONDS, SEARCH_RANGE_FACTOR = 6, 10, 2
MAX_PREROLL_PACKET_COUNT = 20
CALL_SPEEDS = np.linspace(0.95, 1.05, 21)
"""Each clip is used at each of these speeds, so that concurrent calls seldom have equal audio."""


def measure_paced_capacity(model: nnet3c.Model, stream_count: int) -> float:
    """Serves `stream_count` streams in real time, and returns that count over the utilisation."""
    batch = model.batch(stream_count)
    tick_seconds = FRAMES_PER_CHUNK / 100 / TICKS_PER_CHUNK
    groups = batch.open(stream_count // TICKS_PER_CHUNK * TICKS_PER_CHUNK).reshape(
        TICKS_PER_CHUNK, -1
    )
    inputs = timing.create_chunk_inputs(model, groups.shape[1])
    frames, ivectors = inputs["input"], inputs["ivector"][:, 0] if model.ivector_dim else None
    for slots in np.tile(groups, (3 + model.right_context // FRAMES_PER_CHUNK, 1)):
        batch.push(slots, frames, ivectors)
    tick_count = int(DURATION_SECONDS / tick_seconds)
    busy_seconds = 0.0
    start_time = time.perf_counter()
    for index in range(tick_count):
        time.sleep(max(0, start_time + index * tick_seconds - time.perf_counter()))
        push_start_time = time.perf_counter()
        batch.push(groups[index % TICKS_PER_CHUNK], frames, ivectors)
        busy_seconds += time.perf_counter() - push_start_time
    return groups.size * tick_count * tick_seconds / busy_seconds


class CallServer:
    """Serves a constant number of calls. Each is a random clip, and is replaced when it ends."""

    def __init__(self, recognizer, clips: list[list[bytes]], sample_rate: int, call_count: int):
        self._recognizer, self._clips, self._sample_rate = recognizer, clips, sample_rate
        self._rng = np.random.default_rng(call_count)
        self._calls = [self._open_call() for _ in range(call_count)]
        # The calls are of different ages from the start, as on a running server.
        packet_counts = self._rng.integers(1, MAX_PREROLL_PACKET_COUNT, call_count)
        for packet_index in range(packet_counts.max()):
            self.push_packets(np.flatnonzero(packet_counts > packet_index))

    def _open_call(self):
        packets = self._clips[self._rng.integers(len(self._clips))]
        return self._recognizer.stream(self._sample_rate), packets[::-1]

    def push_packets(self, indexes) -> None:
        """Decodes the next packet of the calls at `indexes`, and reads their partial results."""
        calls = [self._calls[index] for index in indexes]
        streams = [stream for stream, _ in calls]
        self._recognizer.push(streams, [packets.pop() for _, packets in calls])
        for stream in streams:
            stream.partial()
        self._recognizer.finish([stream for stream, packets in calls if not packets])
        assert not any(stream.error for stream in streams)
        for index, (_, packets) in zip(indexes, calls):
            if not packets:
                self._calls[index] = self._open_call()


def run_paced_trial(server: CallServer, call_count: int, seconds: float) -> bool:
    """Returns whether `server` decodes staggered packets in real time for `seconds`."""
    packet_interval = PACKET_SECONDS / call_count
    packet_index, max_delay, busy_seconds = 0, 0.0, 0.0
    start_time = time.perf_counter()
    while (due_time := packet_index * packet_interval) < seconds:
        time.sleep(max(0, start_time + due_time - time.perf_counter()))
        push_time = time.perf_counter() - start_time
        due_count = np.clip(int(push_time / packet_interval) + 1 - packet_index, 1, call_count)
        server.push_packets((packet_index + np.arange(due_count)) % call_count)
        packet_index += due_count
        elapsed_seconds = time.perf_counter() - start_time
        busy_seconds += elapsed_seconds - push_time
        max_delay = max(max_delay, elapsed_seconds - due_time)
        if max_delay > MAX_PACKET_DELAY_SECONDS:
            break
    is_real_time = max_delay <= MAX_PACKET_DELAY_SECONDS
    utilization = f"{busy_seconds / elapsed_seconds:.0%}"
    print_row(call_count, utilization, f"{1e3 * max_delay:.0f} ms", "yes" if is_real_time else "no")
    return is_real_time


def find_paced_capacity(recognizer, paths: list[Path], estimate: int, trial_seconds: float) -> int:
    """Returns the most calls that run in real time, by bisection of a range around `estimate`."""
    sample_rate = soundfile.info(paths[0]).samplerate
    clips = [
        list(split_pcm_blocks(soxr.resample(samples, speed, 1), sample_rate))
        for samples in (soundfile.read(path, dtype="int16")[0] for path in paths)
        for speed in CALL_SPEEDS
    ]
    low, high = bounds = estimate / SEARCH_RANGE_FACTOR, estimate * SEARCH_RANGE_FACTOR
    print_row("Calls", "Utilisation", "Worst packet delay", "Real time", header=True)
    for _ in range(TRIAL_COUNT):
        call_count = round(math.sqrt(low * high))
        server = CallServer(recognizer, clips, sample_rate, call_count)
        if run_paced_trial(server, call_count, trial_seconds):
            low = call_count
        else:
            high = call_count
    if low in bounds or high in bounds:
        sys.exit(f"The capacity is not within a factor of {SEARCH_RANGE_FACTOR} of {estimate}.")
    return low


def compare_recognizer(model_directory: str, clip_directory: str, trial_seconds=TRIAL_SECONDS):
    """Compares the advice for `model_directory` with a paced run at the recommended chunk size."""
    paths = sorted(Path(clip_directory).glob("*.flac"))
    if len(paths) < 2:
        sys.exit(__doc__)
    predictions = {}
    chunk_size = None
    for name, audio in {"Other clips": paths[::2], "The bundled clip": None}.items():
        start_time = time.perf_counter()
        advice = nnet3c.advise(model_directory, audio=audio)
        chunk_size = chunk_size or advice.recommended
        (candidate,) = (c for c in advice.candidates if c.frames_per_chunk == chunk_size)
        predictions[name] = candidate.streams_per_core, time.perf_counter() - start_time
    recognizer = nnet3c.Recognizer(model_directory, frames_per_chunk=chunk_size)
    estimate, _ = predictions["Other clips"]
    capacity = find_paced_capacity(recognizer, paths[1::2], estimate, float(trial_seconds))
    print(f"\nChunks of {chunk_size} frames\n")
    print_row("Advice on", "Took", "Streams: predicted", "paced", "Error", header=True)
    for name, (predicted, seconds) in predictions.items():
        print_row(name, f"{seconds:.1f} s", predicted, capacity, f"{predicted / capacity - 1:+.0%}")


def compare_networks(names: list[str]) -> None:
    print_row(
        "Network",
        "Advice took",
        "Chunk: predicted",
        "measured",
        "Streams: predicted",
        "paced",
        header=True,
    )
    for name in names:
        network = nnet3c.load(timing.get_model_path(name))
        start_time = time.perf_counter()
        advice = nnet3c.advise(network, frame_subsampling_factor=SUBSAMPLING)
        advice_seconds = time.perf_counter() - start_time
        (predicted,) = (c for c in advice.candidates if c.frames_per_chunk == FRAMES_PER_CHUNK)
        model = nnet3c.compile(network, FRAMES_PER_CHUNK, SUBSAMPLING)
        chunk_seconds = timing.measure_median_seconds(
            timing.create_push_function(model, timing.create_chunk_inputs(model, 1)), 1
        )
        paced_capacity = measure_paced_capacity(
            model, int(TARGET_UTILIZATION * predicted.streams_per_core)
        )
        times = f"{1e3 * predicted.chunk_ms:,.0f} us", f"{1e6 * chunk_seconds:,.0f} us"
        print_row(
            name,
            f"{advice_seconds:.1f} s",
            *times,
            f"{predicted.streams_per_core:,}",
            f"{paced_capacity:,.0f}",
        )


if __name__ == "__main__":
    with timing.pin_to_one_core():
        if len(sys.argv) > 2 and Path(sys.argv[2]).is_dir():
            compare_recognizer(*sys.argv[1:])
        else:
            compare_networks(sys.argv[1:] or [*workloads.NETWORKS, "korean"])
