"""The `nnet3c compute` command."""

import time
from dataclasses import replace
from typing import Annotated

import typer

from nnet3c.cli import options as shared
from nnet3c.cli.console import guard_resumable_run, print_message, show_progress
from nnet3c.cli.options import create_option
from nnet3c.compiler.streaming import Mode, StreamOptions
from nnet3c.corpus.compute import Computation
from nnet3c.corpus.compute_inputs import IvectorOptions, find_compute_inputs
from nnet3c.corpus.journal import Journal
from nnet3c.corpus.statistics import RunStatistics
from nnet3c.corpus.workers import Workers
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.kaldi.specifiers import check_output_paths
from nnet3c.formats.kaldi.tables import OutputTable
from nnet3c.runtime.model import ExecutionOptions


def compute(
    model: shared.ModelName,
    feats: Annotated[
        list[str],
        typer.Argument(
            metavar="FEATS",
            help="ark:FILE, scp:FILE or FILE.npy. With a model directory, also audio or wav.scp.",
        ),
    ],
    out: Annotated[
        str, typer.Argument(metavar="OUT", help="ark:FILE, ark,t:-, ark,scp:A,S or FILE.npy.")
    ],
    frames_per_chunk: shared.FramesPerChunk = None,
    frame_subsampling_factor: shared.FrameSubsamplingFactor = None,
    extra_left_context_initial: shared.ExtraLeftContextInitial = None,
    extra_right_context: shared.ExtraRightContext = None,
    mode: Annotated[
        Mode | None,
        create_option(
            "looped: as a stream. whole: each utterance as one chunk. "
            "chunked: in independent chunks, as nnet3-compute."
            f"{shared.format_model_default('looped')}"
        ),
    ] = None,
    extra_left_context: Annotated[
        int | None, create_option("With --mode chunked: extra left context of each chunk.")
    ] = None,
    extra_right_context_final: Annotated[
        int | None, create_option("With --mode chunked: --extra-right-context for the last chunk.")
    ] = None,
    ivectors: Annotated[
        str | None, create_option("An i-vector for each utterance or speaker.", metavar="TABLE")
    ] = None,
    utt2spk: Annotated[
        str | None, create_option("Each utterance's speaker, for --ivectors.", metavar="FILE")
    ] = None,
    online_ivectors: Annotated[
        str | None, create_option("A matrix of i-vectors for each utterance.", metavar="TABLE")
    ] = None,
    online_ivector_period: Annotated[
        int, create_option("Frames per row of --online-ivectors.")
    ] = 0,
    segments: Annotated[
        str | None, create_option("Kaldi segments file for wav.scp.", metavar="FILE")
    ] = None,
    channel: Annotated[
        int | None,
        create_option("Audio channel index, from 0. By default, all channels are mixed."),
    ] = None,
    acoustic_scale: Annotated[
        float | None,
        create_option(f"Multiplies the outputs, after any priors.{shared.format_model_default(1)}"),
    ] = None,
    use_priors: Annotated[
        bool | None,
        create_option(
            f"Subtract the logs of the model's priors.{shared.format_model_default('no')}"
        ),
    ] = None,
    apply_exp: Annotated[
        bool, create_option("Exponentiate the outputs, as the last step.")
    ] = False,
    output: shared.OutputNode = "output",
    time_axis: shared.TimeAxis = None,
    backend: shared.Backend = "auto",
    precision: shared.Precision = "float32",
    threads: shared.Threads = 1,
    jobs: shared.Jobs = None,
    ray: shared.Ray = None,
    resume: shared.Resume = False,
    overwrite: shared.Overwrite = False,
    check: Annotated[
        bool, create_option("Compare with the unoptimised program in float64.", "--check")
    ] = False,
    without: shared.DisabledPasses = None,
    allow_commands: Annotated[
        bool, create_option("Run the commands listed in .scp files.", "--allow-commands")
    ] = False,
    seed: shared.Seed = 0,
    config: shared.ConfigFiles = None,
    use_gpu: Annotated[str, typer.Option(hidden=True)] = "no",
) -> None:
    """Runs a network over features or audio, by default as Kaldi's looped computation does."""
    _check_use_gpu(use_gpu)
    ivector_options = IvectorOptions(ivectors, online_ivectors, online_ivector_period, utt2spk)
    inputs = find_compute_inputs(model, feats, ivector_options, segments, channel, allow_commands)
    table = OutputTable(out)
    network = shared.load_model(model, seed=seed, time_axis=time_axis)
    check_output_paths(table.filenames, [*network.files, *(config or []), *inputs.files])
    with add_error_context(out):
        table.check_capacity(inputs.item_count or 0)

    execution_options = ExecutionOptions(
        backend, precision, threads, shared.get_enabled_passes(without)
    )
    options = StreamOptions(
        frames_per_chunk,
        frame_subsampling_factor,
        extra_left_context_initial,
        extra_right_context,
        outputs=(output,),
        acoustic_scale=acoustic_scale,
        use_priors=use_priors,
        apply_exp=apply_exp,
        mode=mode,
        extra_left_context=extra_left_context,
        extra_right_context_final=extra_right_context_final,
    )
    workers = Workers(jobs, ray, threads, needs_gpu=backend == "cuda")
    # Everything that affects the output bytes, which the thread count does not.
    input_settings = (seed, time_axis, ivector_options, segments, channel)
    settings = (options, replace(execution_options, threads=1), input_settings, sorted(table.flags))
    journal = Journal(table.filenames, settings, network.files, resume, overwrite=overwrite)
    with add_error_context(model):
        computation = Computation(network, options, execution_options, workers, check)

    start_time = time.perf_counter()
    with (
        guard_resumable_run(journal),
        show_progress("utterances", inputs.item_count) as report_progress,
    ):
        statistics = RunStatistics(report_progress, journal.completed_count)
        outputs = computation.compute_outputs(inputs, network, journal, statistics.record_failure)
        del network  # Releases the original weights: the compiled model has its own copy.
        computation.write_table(outputs, table, journal, statistics)
    _print_summary(computation, statistics, time.perf_counter() - start_time)
    if statistics.failure_count:
        raise typer.Exit(1)


def _check_use_gpu(use_gpu: str) -> None:
    if use_gpu not in ("no", "optional"):
        cause = f"--use-gpu is {format_value(use_gpu)}; expected no or optional."
        raise Error(cause, "Use --backend cuda.")


def _print_summary(computation: Computation, statistics: RunStatistics, seconds: float) -> None:
    noun = "utterance" if statistics.written_count == 1 else "utterances"
    print_message(
        f"wrote {statistics.written_count:,} {noun} "
        f"({statistics.total_length:,} frames in {seconds:.2f} s); "
        f"{statistics.failure_count:,} failed"
    )
    if checked_model := computation.runner.checked_model:
        difference = checked_model.max_difference
        print_message(f"checked: at most {difference:.1e} from the reference")
