"""The `nnet3c advise` command."""

import json
import textwrap
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from nnet3c.advisor import advisor
from nnet3c.advisor.measurement import Candidate, Stage
from nnet3c.asr.config import validate_settings
from nnet3c.cli import options as shared
from nnet3c.cli.console import format_size, format_table, print_message, show_progress
from nnet3c.cli.options import create_option
from nnet3c.compiler import get_chunk_size
from nnet3c.compiler.streaming import get_output_length
from nnet3c.corpus.recordings import find_recordings
from nnet3c.errors import Error, UsageError, add_error_context, format_value
from nnet3c.formats.kaldi.specifiers import check_output_paths
from nnet3c.network import Network


def advise(
    model: shared.ModelName,
    # An option cannot take a variable number of values, so the files after the first are arguments.
    more_audio: Annotated[list[str] | None, typer.Argument(metavar="", hidden=True)] = None,
    audio: Annotated[
        list[str] | None,
        create_option(
            "Speech to time the recognizer on, or its directory.  [default: the bundled clip]",
            metavar="FILE...",
        ),
    ] = None,
    network_only: Annotated[
        bool, create_option("Time the network without the recognizer.", "--network-only")
    ] = False,
    max_latency_ms: Annotated[
        float | None, create_option("Maximum latency from a frame to its partial result or row.")
    ] = None,
    streams: Annotated[int, create_option("Expected number of concurrent streams.")] = 1,
    frame_subsampling_factor: shared.FrameSubsamplingFactor = None,
    frame_shift_ms: Annotated[
        float | None,
        create_option(f"Time between input frames.{shared.format_model_default(10)}"),
    ] = None,
    graph: Annotated[str | None, create_option("As in decode.", metavar="PATH")] = None,
    beam: Annotated[float | None, create_option("As in decode.")] = None,
    lattice_beam: Annotated[float | None, create_option("As in decode.")] = None,
    max_active: Annotated[int | None, create_option("As in decode.")] = None,
    extra_right_context: shared.ExtraRightContext = None,
    output: shared.OutputNode = "output",
    time_axis: shared.TimeAxis = None,
    backend: shared.Backend = "auto",
    precision: shared.Precision = "float32",
    threads: shared.Threads = 1,
    as_json: Annotated[bool, create_option("Print JSON.", "--json")] = False,
    plot: Annotated[
        Path | None,
        create_option("Plot latency against capacity: .png, .svg or .pdf.", metavar="FILE"),
    ] = None,
    requested_chunk_size: Annotated[
        int | None, create_option("Only print the valid chunk size for N.", "--round", metavar="N")
    ] = None,
    config: shared.ConfigFiles = None,
) -> None:
    """Recommends a chunk size, and reports its latency and the number of streams per core."""
    audio_paths = _list_audio_paths(audio, more_audio)
    settings = validate_settings(
        {"beam": beam, "lattice_beam": lattice_beam, "max_active": max_active}, as_flags=True
    )
    network = shared.load_model(model, seed=0, time_axis=time_axis)
    is_factor_known = frame_subsampling_factor or network.conventions.frame_subsampling_factor > 1
    if network.transition_model and network.transition_model.is_chain and not is_factor_known:
        print_message(
            "note: This is a chain model, which usually needs --frame-subsampling-factor=3."
        )
    if requested_chunk_size is not None:
        with add_error_context(model):
            factor = get_output_length(network, [output], frame_subsampling_factor).stride
            _print_chunk_size(network, factor, requested_chunk_size, as_json)
        return
    if plot:
        from nnet3c.advisor import plot as plotting  # noqa: PLC0415 - loads Matplotlib

        plotting.validate_plot_path(plot)
        check_output_paths([str(plot)], [*network.files, *(audio_paths or [])])
    with add_error_context(model), show_progress("chunk sizes", None) as report_progress:
        advice = advisor.advise(
            network,
            max_latency_ms,
            streams,
            frame_subsampling_factor,
            frame_shift_ms,
            backend,
            precision,
            threads,
            audio=audio_paths,
            network_only=network_only,
            graph=graph,
            extra_right_context=extra_right_context,
            output=output,
            progress=report_progress,
            **settings,
        )
    if advice.flags and time_axis is not None:
        advice = replace(advice, flags=f"{advice.flags} --time-axis={time_axis}")
    print(json.dumps(asdict(advice), indent=2) if as_json else _format_advice(advice, streams))
    if plot:
        scope = "whole recognizer" if advice.scope == "recognizer" else "network only"
        plotting.plot_advice(advice, f"{Path(model).name} in {precision}: {scope}", plot)
    if advice.recommended is None:
        print_message(
            f"error: {advice.reason}\n"
            "Increase --max-latency-ms, or use a model with less right context."
        )
        raise typer.Exit(1)


def _list_audio_paths(audio: list[str] | None, more_audio: list[str] | None) -> list[str] | None:
    if audio:
        names = [*audio, *(more_audio or [])]
        recordings = find_recordings(names, None, None, None)
        if not recordings or recordings[0].location or names == ["-"]:
            cause = f"--audio is {format_value(names[0])}; expected audio files or directories."
            raise Error(cause, "Name the files.")
        return [recording.source for recording in recordings]
    if more_audio:
        cause = f"The argument {format_value(more_audio[0])} is unexpected after MODEL."
        raise UsageError(cause, "Put --audio before audio files.")
    return None


def _print_chunk_size(
    network: Network, factor: int, requested_chunk_size: int, as_json: bool
) -> None:
    chunk_size = get_chunk_size(network, factor, requested_chunk_size)
    reason = (
        f"A chunk is a multiple of the subsampling factor ({factor}) and of "
        f"the network's modulus ({network.modulus}), so {requested_chunk_size} "
        + ("is valid." if chunk_size == requested_chunk_size else "is rounded up.")
    )
    report = {"frames_per_chunk": chunk_size, "reason": reason}
    print(json.dumps(report) if as_json else f"{chunk_size}\n{reason}")


def _format_advice(advice: advisor.Advice, streams: int) -> str:
    candidates = {candidate.frames_per_chunk: candidate for candidate in advice.candidates}
    candidate = candidates[advice.recommended or min(candidates)]
    sections = [_wrap_text(advice.method), _format_candidates(advice, streams)]
    if advice.scope == "recognizer":
        sections.append(_format_stages(candidate))
    effects = advice.chunk_size_effects
    dependence = f"Results {'can' if effects else 'do not'} depend on the chunk size."
    sections.append(_wrap_text(" ".join([dependence, *effects])))
    if advice.recommended:
        text = f"Use chunks of {advisor.format_frame_count(advice.recommended)}. {advice.reason}"
        if advice.max_latency_ms and streams <= (candidate.cores - 1) * candidate.streams_per_core:
            text += (
                f" The {candidate.cores:,} {advice.unit}s keep that delay even if all streams are "
                f"due at once; real time alone needs {-(-streams // candidate.streams_per_core):,}."
            )
        sections += [_wrap_text(text), f"  {advice.flags}"]
    return "\n\n".join(sections)


def _wrap_text(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def _format_candidates(advice: advisor.Advice, streams: int) -> str:
    is_recognizer = advice.scope == "recognizer"
    headers = [
        ("", ""),
        ("frames", "a chunk"),
        ("worst", "delay ms"),
        ("= look-", "ahead ms"),
        ("+ wait", "ms"),
        ("+ compute", "ms"),
        ("one stream" if is_recognizer else "one chunk", "alone ms"),
        ("streams", f"a {advice.unit}"),
        (f"{advice.unit}s for", f"{streams:,}"),
        ("memory" if is_recognizer else "state", "a stream"),
        ("work", "saved"),
    ]
    rows: list[tuple[str, ...]] = list(zip(*headers))
    rows += [
        (
            ">"
            if candidate.frames_per_chunk == advice.recommended
            else ""
            if candidate.fits
            else "late",
            str(candidate.frames_per_chunk),
            f"{candidate.latency_ms:.1f}",
            f"{candidate.lookahead_ms:g}",
            f"{candidate.wait_ms:g}",
            f"{candidate.compute_ms:.2f}",
            f"{candidate.chunk_ms:.3f}",
            f"{candidate.streams_per_core:,}",
            str(candidate.cores),
            format_size(candidate.state_bytes),
            f"{candidate.work_saved:.0%}",
        )
        for candidate in advice.candidates
    ]
    return format_table(rows, 1)


def _format_stages(candidate: Candidate) -> str:
    headers = [
        ("", "stage"),
        ("ms for 1 s", "of audio"),
        ("share", "of time"),
        ("worst", "delay ms"),
        ("= look-", "ahead ms"),
        ("+ wait", "ms"),
        ("+ compute", "ms"),
    ]
    total_ms = sum(stage.ms_per_second for stage in candidate.stages)
    total = Stage(
        "total", total_ms, candidate.lookahead_ms, candidate.wait_ms, candidate.compute_ms
    )
    rows: list[tuple[str, ...]] = list(zip(*headers))
    rows += [
        (
            stage.name,
            f"{stage.ms_per_second:.2f}",
            f"{stage.ms_per_second / total_ms:.0%}",
            f"{stage.lookahead_ms + stage.wait_ms + stage.compute_ms:.1f}",
            f"{stage.lookahead_ms:g}",
            f"{stage.wait_ms:g}",
            f"{stage.compute_ms:.2f}",
        )
        for stage in (*candidate.stages, total)
    ]
    chunk_size = advisor.format_frame_count(candidate.frames_per_chunk)
    return f"By stage, with chunks of {chunk_size}:\n\n{format_table(rows, 1)}"
