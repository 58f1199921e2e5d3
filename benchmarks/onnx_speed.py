"""Models exported for whole sequences, against ONNX Runtime with explicit state.

Usage: python -m benchmarks.onnx_speed [MODEL:WIDTH ...] [--frames N] [--keep DIRECTORY]
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import nnet3c
from benchmarks import timing
from benchmarks.engines import create_onnx_runtime_steps
from nnet3c.runtime.reference import TOLERANCES, compute_relative_difference
from support import onnx_models

CASES = "tcn:64 tcn:128 separable:128 separable:256 cnn-gru:64 cnn-gru:128 lstm:128 lstm:256"
FEATURES, OUTPUTS, CHECKED_CHUNKS = 40, 32, 40
PRECISIONS = ("float32", "float16")


def measure_case(
    case: str, frames_per_chunk: int, directory: Path, rounds: int
) -> tuple[int, dict[str, float]]:
    """Returns the weight count, and the seconds per chunk of each engine.

    Exits if an engine's output differs from PyTorch's for the whole sequence.
    """
    name, width = case.split(":")
    torch.manual_seed(0)
    module = onnx_models.prepare_for_inference(
        onnx_models.MODELS[name](FEATURES, int(width), OUTPUTS)
    )
    frames, axis = torch.randn(frames_per_chunk, FEATURES), module.time_axis
    sequence_output = module(frames.repeat(CHECKED_CHUNKS, 1)[None].movedim(1, axis)).movedim(
        axis, 1
    )
    expected = sequence_output[0].numpy()

    path = directory / f"{name}-{width}.onnx"
    path.write_bytes(onnx_models.export_sequence_model(module, FEATURES))
    network = nnet3c.load(path)
    models = {
        precision: nnet3c.compile(network, frames_per_chunk, precision=precision)
        for precision in PRECISIONS
    }
    steps = {
        precision: partial(model.stream().push, frames.numpy())
        for precision, model in models.items()
    }
    for form, to_layout in module.forms.items():
        x = to_layout(frames).contiguous()
        (steps[form],) = create_onnx_runtime_steps(
            *onnx_models.export_chunk_model(module, form, x), {"input": x.numpy()}
        )
    for label, step in steps.items():
        chunks = (step().copy() for _ in range(CHECKED_CHUNKS))
        actual = np.concatenate(
            [y.reshape(OUTPUTS, -1).T if "conv" in label else y for y in chunks]
        )
        if not (error := compute_relative_difference(actual, expected)) < TOLERANCES.get(
            label, 1e-4
        ):
            sys.exit(f"{case}: {label} differs from PyTorch by {error:.1e}.")
    timers = {
        label: partial(timing.measure_median_seconds, step, 0.01) for label, step in steps.items()
    }
    return network.weight_count, timing.run_interleaved(timers, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES.split())
    parser.add_argument("--frames", type=int, default=8, help="a multiple of 4")
    parser.add_argument("--rounds", type=int, default=61)
    parser.add_argument("--keep", type=Path, help="the directory in which to save the models")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"Microseconds for a chunk of {arguments.frames} frames.\n")
    timing.print_row("Model", "Width", "Weights", "ONNX Runtime", *PRECISIONS, header=True)
    with timing.pin_to_one_core(), tempfile.TemporaryDirectory() as temporary:
        for case in arguments.cases:
            directory = arguments.keep or Path(temporary)
            weight_count, times = measure_case(case, arguments.frames, directory, arguments.rounds)
            nnet3c_times = [times.pop(precision) for precision in PRECISIONS]
            form = min(times, key=times.get)
            peer_cell = f"{1e6 * times[form]:.0f}" + (f" ({form})" if len(times) > 1 else "")
            cells = (
                f"{1e6 * seconds:.0f} ({times[form] / seconds:.1f}x)" for seconds in nnet3c_times
            )
            timing.print_row(*case.split(":"), f"{weight_count:,}", peer_cell, *cells)


if __name__ == "__main__":
    main()
