"""WaveNet on one core, against a plain NumPy loop.

Usage: python -m benchmarks.wavenet [rate | minutes ...]
"""

import os

os.environ.pop("OPENBLAS_CORETYPE", None)  # It would restrict NumPy to slower BLAS kernels.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import sys
import time
from functools import partial

import numpy as np

import nnet3c
from benchmarks import timing
from benchmarks.process import get_resident_bytes
from benchmarks.timing import print_row
from nnet3c.runtime.precision import PRECISIONS
from support.wavenet_loop import create_random_weights, run_wavenet_loop

SHAPES = {
    "20 layers, R 64, S 128, A 256": ([2**i for i in range(10)] * 2, 64, 128, 256),
    "9 layers, R 40, S 72, A 200": ([1, 3, 9, 27, 81, 243, 729, 5, 50], 40, 72, 200),
}
SAMPLES_PER_PUSH = 320


def create_inputs(weights, *batch_shape):
    rng = np.random.default_rng(0)
    conditioning = (
        rng.standard_normal((*batch_shape, SAMPLES_PER_PUSH, weights["Bh"].size), np.float32) / 2
    )
    return {
        "conditioning": conditioning,
        "selectors": rng.random((*batch_shape, SAMPLES_PER_PUSH, 1), np.float32),
    }


def measure_sample_rate() -> None:
    print("Thousands of samples a second, and in brackets the speed relative to NumPy.\n")
    print_row("Network", "NumPy loop", *PRECISIONS, "float32, 16 streams", "Compile", header=True)
    for name, shape in SHAPES.items():
        weights = create_random_weights(0, *shape)
        start_time = time.perf_counter()
        models = {"float32": nnet3c.compile(network := nnet3c.wavenet(weights))}
        seconds = time.perf_counter() - start_time
        models |= {
            precision: nnet3c.compile(network, precision=precision) for precision in PRECISIONS[1:]
        }
        inputs = create_inputs(weights)
        batch = models["float32"].batch(16)
        conditioning = inputs["conditioning"].reshape(SAMPLES_PER_PUSH, *weights["Bh"].shape)
        steps = {
            "loop": partial(
                run_wavenet_loop, weights, conditioning, inputs["selectors"][:, 0], np.float32
            ),
            **{
                precision: partial(model.stream().push, inputs)
                for precision, model in models.items()
            },
            "batch": partial(batch.push, batch.open(16), create_inputs(weights, 16)),
        }
        timers = {
            key: partial(timing.measure_median_seconds, step, 0.2) for key, step in steps.items()
        }
        rates = {
            key: SAMPLES_PER_PUSH / elapsed / 1e3
            for key, elapsed in timing.run_interleaved(timers, 3).items()
        }
        loop_rate = rates.pop("loop")
        rates["batch"] *= 16
        cells = (f"{khz:.1f} ({khz / loop_rate:.1f}x)" for khz in rates.values())
        print_row(name, f"{loop_rate:.1f}", *cells, f"{seconds:.1f} s")


def measure_memory_growth() -> None:
    weights = create_random_weights(0, *next(iter(SHAPES.values())))
    stream = nnet3c.compile(nnet3c.wavenet(weights)).stream()
    inputs = create_inputs(weights)
    print_row("Minute at 16 kHz", "CPU seconds", "Resident memory", header=True)
    for minute in range(1, 11):
        start_time = time.process_time()
        for _ in range(60 * 16_000 // SAMPLES_PER_PUSH):
            stream.push(inputs)
        elapsed = time.process_time() - start_time
        print_row(minute, f"{elapsed:.1f}", f"{get_resident_bytes() / 1e6:.1f} MB")


if __name__ == "__main__":
    with timing.pin_to_one_core():
        for benchmark_name in sys.argv[1:] or ("rate", "minutes"):
            {"rate": measure_sample_rate, "minutes": measure_memory_growth}[benchmark_name]()
