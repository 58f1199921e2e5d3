"""Runs the GPU tests, and then times the CUDA back end against PyTorch with carried state.

Usage: python -m benchmarks.gpu [--no-tests] [--model MODEL_DIR --audio FILE...]
It needs CuPy, PyTorch and pytest, but no Kaldi and no network. Audio is 16-bit mono WAV.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
import wave
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nnet3c
from benchmarks import timing
from benchmarks.timing import SUBSAMPLING, print_row
from nnet3c.runtime.backends.cuda.device import Device
from nnet3c.runtime.reference import TOLERANCES, compute_relative_difference
from support import workloads

FRAMES_PER_CHUNK = 24
CHUNK_SECONDS = FRAMES_PER_CHUNK / 100
PRECISIONS = ("float32", "float16")
STREAM_COUNTS = (1, 64, 65, 256, 1024, 4096)
PEER_STREAM_COUNTS = (256, 4096)
PEER_TOLERANCES = TOLERANCES | {"float16": 0.05}
"""PyTorch in float16 rounds after every operation, so its error is larger."""
QUEUED_STEP_COUNT = 8
"""Steps that are queued before the host waits, as a server would queue them."""
DEMO_MODEL = Path(nnet3c.__file__).parent / "demo_model"


class Measurement(NamedTuple):
    seconds: float
    """For one chunk of all streams, with inputs and outputs on the GPU."""
    error: float
    host_to_host_seconds: float = np.nan


class Workload:
    """A network, one utterance that every stream takes, and the CPU's rows for it."""

    def __init__(self, config: workloads.Config) -> None:
        quiet = warnings.catch_warnings(action="ignore", category=nnet3c.RandomWeightsWarning)
        with tempfile.TemporaryDirectory() as directory, quiet:
            (path := Path(directory) / "network.config").write_text(config.format_text())
            self.network = nnet3c.load(path)
        reference, rng = self.compile_model("numpy"), np.random.default_rng(0)
        self.chunk_count = (
            3 + (reference.left_context + reference.right_context) // FRAMES_PER_CHUNK
        )
        frame_count = reference.right_context + self.chunk_count * FRAMES_PER_CHUNK
        self.frames = rng.standard_normal((frame_count, reference.input_dim), np.float32)
        self.ivector = rng.standard_normal(reference.ivector_dim, np.float32)
        self.expected = reference.stream().push(self.frames, self.ivector)

    def compile_model(self, backend: str, precision: str = "float32") -> nnet3c.Model:
        options = {"backend": backend, "precision": precision}
        return nnet3c.compile(self.network, FRAMES_PER_CHUNK, SUBSAMPLING, **options)


def time_queued_steps(step: Callable[[], object], seconds: float) -> float:
    def run_steps() -> None:
        for _ in range(QUEUED_STEP_COUNT):
            step()
        import_module("cupy").cuda.Device().synchronize()

    return timing.measure_median_seconds(run_steps, seconds) / QUEUED_STEP_COUNT


def measure_batch(
    workload: Workload, model: nnet3c.Model, stream_count: int, seconds: float
) -> Measurement:
    cupy, batch = import_module("cupy"), model.batch(stream_count)
    slots = batch.open(stream_count)
    frames, ivectors = (
        a[None].repeat(stream_count, 0) for a in (workload.frames, workload.ivector)
    )
    rows, _ = batch.push(slots, cupy.asarray(frames), ivectors)
    error = max(
        compute_relative_difference(rows[index].get(), workload.expected) for index in (0, -1)
    )
    del rows
    host_inputs = np.ascontiguousarray(frames[:, :FRAMES_PER_CHUNK]), ivectors
    device_step = partial(batch.push, slots, *map(cupy.asarray, host_inputs))
    host_seconds = timing.measure_median_seconds(partial(batch.push, slots, *host_inputs), seconds)
    return Measurement(time_queued_steps(device_step, seconds), error, host_seconds)


def create_checked_peer(
    workload: Workload, precision: str, stream_count: int, device: str = "cuda"
):
    """Returns the peer's step, and its error in the last chunk, when its state has filled."""
    peer = import_module("support.pytorch_tdnnf").StatefulTdnnf(
        workload.network, FRAMES_PER_CHUNK, SUBSAMPLING, precision, stream_count, device
    )
    step = peer.capture_step() if device == "cuda" else peer.run_step
    frames = workload.frames[peer.right_context :][: workload.chunk_count * FRAMES_PER_CHUNK]
    for chunk in np.split(frames, workload.chunk_count):
        peer.set_inputs(chunk, workload.ivector)
        step()
    actual = peer.rows[-1].float().cpu().numpy()
    return step, compute_relative_difference(actual, workload.expected[-len(actual) :])


def report_network(name: str, has_peer: bool, seconds: float = 0.2) -> bool:
    """Prints a table, and returns whether every timed engine was within its tolerance."""
    workload, is_correct = Workload(workloads.NETWORKS[name]()), True
    columns = "Streams", "ms on the GPU", "Times real time", "ms host to host", "Error"
    peer_columns = ("PyTorch, ms", "Ratio", "PyTorch's error") * has_peer
    print_row(name, *columns, *peer_columns, header=True)
    for precision in PRECISIONS:
        model = workload.compile_model("cuda", precision)
        for stream_count in STREAM_COUNTS:
            result = measure_batch(workload, model, stream_count, seconds)
            is_correct &= result.error <= TOLERANCES[precision]
            cells = [
                f"{stream_count:,}",
                f"{1e3 * result.seconds:.2f}",
                f"{stream_count * CHUNK_SECONDS / result.seconds:,.0f}",
                f"{1e3 * result.host_to_host_seconds:.2f}",
                f"{result.error:.1e}",
            ]
            if has_peer and stream_count in PEER_STREAM_COUNTS:
                step, error = create_checked_peer(workload, precision, stream_count)
                is_correct &= error <= PEER_TOLERANCES[precision]
                peer_seconds = time_queued_steps(step, seconds)
                ratio = peer_seconds / result.seconds
                cells += [f"{1e3 * peer_seconds:.2f}", f"{ratio:.2f}", f"{error:.1e}"]
            print_row(precision, *cells)
    print()
    return is_correct


def decode_streams(
    recognizer: "nnet3c.Recognizer", clips: Sequence[bytes], sample_rate: int, stream_count: int
) -> tuple[float, list[str]]:
    """Returns the speed in times real time, and each stream's words, with pushes of 0.2 s."""
    audio = [clips[index % len(clips)] for index in range(stream_count)]
    streams = [recognizer.stream(sample_rate) for _ in audio]
    utterances: list[list] = [[] for _ in audio]
    started, size = time.perf_counter(), 2 * sample_rate // 5
    for offset in range(0, max(map(len, audio)), size):
        packets = [clip[offset : offset + size] for clip in audio]
        for finished, transcript in zip(utterances, recognizer.push(streams, packets)):
            finished += transcript
    texts = [
        " ".join(utterance.text for utterance in (*finished, *stream.finish()))
        for finished, stream in zip(utterances, streams)
    ]
    return sum(map(len, audio)) / 2 / sample_rate / (time.perf_counter() - started), texts


def report_recognizer(model_directory: Path, audio_paths: Sequence[Path]) -> bool:
    """Prints a table, and returns whether the GPU's words were the CPU's."""
    try:
        recognizers = [nnet3c.Recognizer(model_directory, backend=b) for b in ("native", "cuda")]
    except ModuleNotFoundError as error:
        print(f"Audio to words was not timed, because {error.name} is not installed.\n")
        return True
    clips, is_correct = [], True
    for path in audio_paths:
        with wave.open(str(path)) as file:
            clips.append(file.readframes(file.getnframes()))
            sample_rate = file.getframerate()
    columns = "CPU, times real time", "GPU, times real time", "Ratio", "Same words"
    print_row("Audio to words on one core, streams", *columns, header=True)
    for stream_count in (1, 16, 128):
        (cpu_speed, expected), (gpu_speed, actual) = (
            decode_streams(recognizer, clips, sample_rate, stream_count)
            for recognizer in recognizers
        )
        is_correct &= actual == expected
        speeds = f"{cpu_speed:.0f}", f"{gpu_speed:.0f}", f"{gpu_speed / cpu_speed:.2f}"
        print_row(stream_count, *speeds, actual == expected)
    print()
    return is_correct


def run_tests() -> bool:
    """Leaves out the conformance corpus, which is outside the repository and compiles slowly."""
    selection = ["tests/runtime/backends/cuda/test_results.py", "-m", "gpu"]
    # pytest-benchmark warns when xdist is active, and this project's warnings are errors.
    options = [
        "-q",
        "--tb=short",
        "--maxfail=5",
        "-p",
        "no:benchmark",
        "-n",
        "auto",
        "--maxprocesses=8",
    ]
    command = [sys.executable, "-m", "pytest", *selection, *options]
    return subprocess.run(command, cwd=Path(__file__).parent.parent).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--model", type=Path, default=DEMO_MODEL)
    parser.add_argument("--audio", type=Path, nargs="+", default=[DEMO_MODEL / "clip.wav"])
    arguments, started = parser.parse_args(), time.perf_counter()
    try:
        Device()  # Without a GPU, the tests would all skip, and so pass.
        cupy, torch = import_module("cupy"), import_module("torch")
        checks = {"tests": arguments.no_tests or run_tests()}
        name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
        print(f"\n{name}, CuPy {cupy.__version__}, PyTorch {torch.__version__}\n")
        checks["tdnnf-large"] = report_network("tdnnf-large", has_peer=True)
        checks["tdnn-lstm"] = report_network("tdnn-lstm", has_peer=False)
        checks["words"] = report_recognizer(arguments.model, arguments.audio)
    except (nnet3c.Error, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")
    print(f"{time.perf_counter() - started:.0f} s in all.")
    if failed := [name for name, has_passed in checks.items() if not has_passed]:
        sys.exit(f"error: wrong results in {', '.join(failed)}.")


if __name__ == "__main__":
    main()
