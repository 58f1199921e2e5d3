"""Start-up, whole corpora, memory, threads, long streams and large networks.

Usage: python -m benchmarks.process [start | corpus | memory | threads | hours | scaling ...]
"""

import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import nnet3c
from benchmarks import timing
from benchmarks.timing import SUBSAMPLING, print_row
from nnet3c.formats.kaldi.tables import OutputTable
from support import peers, workloads

FRAMES_PER_HOUR = 360_000


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_command(*command: object) -> float:
    start_time = time.perf_counter()
    redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(
        list(map(str, command)), env=peers.get_peer_environment(), check=True, **redirections
    )
    return time.perf_counter() - start_time


def get_resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def write_corpus(directory: Path, utterance_count: int, frame_count: int) -> list[object]:
    """Returns the arguments that `nnet3c compute` and `nnet3-compute` share."""
    rng = np.random.default_rng(0)
    for name, shape in (("feats", (frame_count, 40)), ("ivectors", (frame_count // 10, 100))):
        with OutputTable(f"ark:{directory / name}").open() as write:
            for index in range(utterance_count):
                write(f"u{index:05}", shape, [rng.standard_normal(shape, np.float32)])
    flags = [f"--online-ivectors=ark:{directory}/ivectors", "--online-ivector-period=10"]
    model = timing.get_model_path("korean")
    return [
        *flags,
        f"--frame-subsampling-factor={SUBSAMPLING}",
        model,
        f"ark:{directory}/feats",
        "ark:-",
    ]


def _time_load_and_compile(path: Path) -> float:
    start_time = time.perf_counter()
    nnet3c.compile(nnet3c.load(path), 24, SUBSAMPLING)
    return time.perf_counter() - start_time


def benchmark_startup(directory: Path) -> None:
    path, arguments = timing.get_model_path("korean"), write_corpus(directory, 1, 200)
    timers = {
        "load and compile, in a new process": partial(
            run_in_new_process, _time_load_and_compile, path
        ),
        "nnet3c compute on 2 s": partial(
            time_command, sys.executable, "-m", "nnet3c", "compute", *arguments
        ),
        "nnet3-compute on 2 s": partial(
            time_command, peers.install_kaldi() / "nnet3-compute", *arguments
        ),
    }
    with timing.pin_to_one_core():
        for label, seconds in timing.run_interleaved(timers, 5).items():
            print(f"{label}: {seconds:.2f} s")


def benchmark_corpus(directory: Path) -> None:
    kaldi = peers.install_kaldi() / "nnet3-compute"
    print_row("An hour as", "nnet3-compute (best chunk)", "nnet3c compute", "Ratio", header=True)
    for frame_count, chunk_sizes in ((60_000, (300, 600, 1200, 3000, 9000)), (200, (51, 102, 201))):
        with timing.pin_to_one_core():
            sample = write_corpus(directory, FRAMES_PER_HOUR // 6 // frame_count, frame_count)
            best_chunk_size = min(
                chunk_sizes,
                key=lambda n, s=sample: time_command(kaldi, f"--frames-per-chunk={n}", *s),
            )
            arguments = write_corpus(directory, FRAMES_PER_HOUR // frame_count, frame_count)
            timers = {
                "kaldi": partial(
                    time_command, kaldi, f"--frames-per-chunk={best_chunk_size}", *arguments
                ),
                "nnet3c": partial(
                    time_command, sys.executable, "-m", "nnet3c", "compute", *arguments
                ),
            }
            kaldi_time, nnet3c_time = timing.run_interleaved(timers, 3).values()
        print_row(
            f"files of {frame_count // 100} s",
            f"{kaldi_time:.1f} s ({best_chunk_size})",
            f"{nnet3c_time:.1f} s",
            f"{kaldi_time / nnet3c_time:.2f}x",
        )


def _measure_memory(path: Path) -> str:
    # Compiling a tiny network loads every library, LLVM's code generator included.
    tiny_model = nnet3c.compile(nnet3c.load(Path(__file__).parent.parent / "tests/data/tiny.mdl"))
    timing.create_push_function(tiny_model, timing.create_chunk_inputs(tiny_model, 1))()
    baseline_bytes = get_resident_bytes()
    network = nnet3c.load(path)
    model = nnet3c.compile(network, 24, SUBSAMPLING)
    weight_bytes = 4 * network.weight_count
    del network
    inputs = timing.create_chunk_inputs(model, 1)
    timing.create_push_function(model, inputs)()
    model_bytes = get_resident_bytes() - baseline_bytes
    streams = [model.stream() for _ in range(1024)]
    for stream in streams:
        stream.push(np.tile(inputs["input"][0], (4, 1)), inputs["ivector"][0, 0])
    stream_bytes = (get_resident_bytes() - baseline_bytes - model_bytes) / len(streams)
    return (
        f"{baseline_bytes / 1e6:.0f} MB of interpreter and libraries, "
        f"{model_bytes / 1e6:.1f} MB more for "
        f"{weight_bytes / 1e6:.1f} MB of weights ({model_bytes / weight_bytes:.2f}x), "
        f"{stream_bytes / 1e3:.0f} kB a stream"
    )


def benchmark_memory(_: Path) -> None:
    for name in ("korean", "tdnnf-large"):
        print(f"{name}: {run_in_new_process(_measure_memory, timing.get_model_path(name))}")


def benchmark_threads(_: Path) -> None:
    print_row("Network", "Streams", "One thread", "Two threads", "Gain", header=True)
    for name, streams in (
        ("tdnnf-small", 32),
        ("tdnnf-large", 32),
        ("tdnnf-large", 1),
        ("tdnn-lstm", 1),
        ("korean", 1),
    ):
        network, timers = nnet3c.load(timing.get_model_path(name)), {}
        for thread_count in (1, 2):
            model = nnet3c.compile(network, 24, SUBSAMPLING, threads=thread_count)
            step = timing.create_push_function(model, timing.create_chunk_inputs(model, streams))
            timers[str(thread_count)] = partial(timing.measure_median_seconds, step, 0.2)
        serial_seconds, parallel_seconds = timing.run_interleaved(timers, 5).values()
        print_row(
            name,
            streams,
            f"{1e6 * serial_seconds:,.0f} us",
            f"{1e6 * parallel_seconds:,.0f} us",
            f"{serial_seconds / parallel_seconds:.2f}x",
        )


def benchmark_long_stream(_: Path) -> None:
    model = nnet3c.compile(nnet3c.load(timing.get_model_path("korean")), 24, SUBSAMPLING)
    step = timing.create_push_function(model, timing.create_chunk_inputs(model, 1))
    times = np.zeros(FRAMES_PER_HOUR // 24)
    print_row("Hour", "Time per chunk", "Resident memory", header=True)
    for hour in range(1, 11):
        for index in range(len(times)):
            start_time = time.perf_counter()
            step()
            times[index] = time.perf_counter() - start_time
        print_row(hour, f"{1e6 * np.median(times):.0f} us", f"{get_resident_bytes() / 1e6:.1f} MB")


def benchmark_compile_time(directory: Path) -> None:
    def create_lstm_config(layer_count: int) -> workloads.Config:
        config = workloads.Config(100)
        for index in range(layer_count):
            config.add_tdnn(f"tdnn{index}", (-3, 0, 3), 256, ivector=index == 0)
            config.add_lstm(f"lstm{index}", 256, 64)
        return config

    print_row("Network", "Layers", "Chunk", "Compile time", "Peak of Python and NumPy", header=True)
    for name, create_config, default_layer_count in (
        ("TDNN-F", lambda n: workloads.create_tdnnf_config(n, 768, 64, 64, 2616, 100), 15),
        ("TDNN-LSTM", create_lstm_config, 3),
    ):
        for layer_count, chunk_size in (
            (default_layer_count, 24),
            (10 * default_layer_count, 24),
            (default_layer_count, 240),
        ):
            path = directory / "network.config"
            path.write_text(create_config(layer_count).format_text())
            compile_network = partial(nnet3c.compile, nnet3c.load(path), chunk_size, SUBSAMPLING)
            seconds = statistics.median(_time_call(compile_network) for _ in range(3))
            tracemalloc.start()
            compile_network()
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print_row(
                name, layer_count, chunk_size, f"{seconds:.2f} s", f"{peak_bytes / 1e6:.0f} MB"
            )


def _time_call(compile_network) -> float:
    start_time = time.perf_counter()
    compile_network()
    return time.perf_counter() - start_time


BENCHMARKS = {
    "start": benchmark_startup,
    "corpus": benchmark_corpus,
    "memory": benchmark_memory,
    "threads": benchmark_threads,
    "hours": benchmark_long_stream,
    "scaling": benchmark_compile_time,
}
if __name__ == "__main__":
    warnings.simplefilter("ignore", nnet3c.RandomWeightsWarning)
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            BENCHMARKS[name](Path(temporary_directory))
        print()
