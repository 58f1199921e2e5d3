"""The `nnet3c generate` command."""

import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from nnet3c import loading
from nnet3c.arrays import Ints
from nnet3c.atomic_file import lock_file
from nnet3c.cli import options as shared
from nnet3c.cli.console import exit_on_signal, print_message, report_partial_files, show_progress
from nnet3c.cli.options import create_option
from nnet3c.compiler.streaming import StreamOptions
from nnet3c.corpus.generate import WaveNetInputs, check_output, generate_indexes, write_samples
from nnet3c.corpus.journal import check_partial_files
from nnet3c.errors import add_error_context
from nnet3c.formats.kaldi.specifiers import check_output_paths, open_output
from nnet3c.runtime.model import ExecutionOptions


def generate(
    weights: Annotated[str, typer.Argument(metavar="WEIGHTS", help="A WaveNet's .npz file.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="FILE.npy for indexes, or FILE.wav.")],
    conditioning: Annotated[
        str, create_option("Conditioning array: samples x layers x 2R.", metavar="C.npy")
    ],
    selectors: Annotated[
        str | None, create_option("A number from 0 to 1 for each sample.", metavar="U.npy")
    ] = None,
    seed: Annotated[
        int | None, create_option("Seed for random selectors, without --selectors.  [default: 0]")
    ] = None,
    sample_rate: Annotated[int, create_option("Sample rate of a .wav output, in Hz.")] = 16000,
    backend: shared.Backend = "auto",
    precision: shared.Precision = "float32",
    threads: shared.Threads = 1,
    overwrite: Annotated[
        bool, create_option("Discard the samples of an unfinished run.", "--overwrite")
    ] = False,
) -> None:
    """Generates samples with a WaveNet."""
    check_output(out, sample_rate)
    check_output_paths([out], [weights, conditioning, selectors or ""])
    execution_options = ExecutionOptions(backend, precision, threads)
    data = loading.read_file(weights)
    with add_error_context(weights):
        network = loading.parse_wavenet(data)
    inputs = WaveNetInputs(network, conditioning, selectors, seed)
    with add_error_context(weights):
        model = execution_options.compile_model(network, StreamOptions())

    start_time = time.perf_counter()
    with exit_on_signal(), lock_file(Path(out)):
        if not overwrite:
            check_partial_files([Path(out)], can_resume=False)
        with (
            report_partial_files([out]),
            show_progress("samples", inputs.sample_count) as report_progress,
            open_output(out) as file,
        ):
            blocks = _track_progress(generate_indexes(model, inputs), report_progress)
            write_samples(file, out, blocks, inputs.sample_count, network.dims["p"], sample_rate)
    rate = inputs.sample_count / (time.perf_counter() - start_time)
    print_message(f"wrote {inputs.sample_count:,} samples, at {rate / 1e3:.1f} kHz")


def _track_progress(
    blocks: Iterable[Ints], report_progress: Callable[[int], None]
) -> Iterator[Ints]:
    sample_count = 0
    for block in blocks:
        sample_count += len(block)
        report_progress(sample_count)
        yield block
