"""Recommends a chunk size, from each size's algorithmic latency and measured compute time."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from nnet3c import limits
from nnet3c.advisor.causes import compute_layer_lookahead, describe_chunk_size_effects
from nnet3c.advisor.measurement import Candidate, NetworkCosts, measure_candidate
from nnet3c.asr.config import validate_settings
from nnet3c.compiler import get_chunk_size
from nnet3c.compiler.streaming import StreamOptions, get_output_length, plan_stream
from nnet3c.errors import Error, add_error_context
from nnet3c.formats.model_directory import ModelDirectory
from nnet3c.loading import FilePath, load, validate_path
from nnet3c.network import Network
from nnet3c.network.network import require_network
from nnet3c.runtime.model import BackendName, ExecutionOptions
from nnet3c.runtime.precision import Precision
from nnet3c.validation import validate_integer

logger = logging.getLogger("nnet3c")

DEFAULT_FRAME_SHIFT_MS = 10.0
CHUNK_SIZES = (1, 3, 6, 9, 12, 18, 24, 36, 48, 72, 96, 150)
MIN_CAPACITY_FRACTION = 0.9
"""With no latency limit, the smallest chunk with this fraction of the best capacity is chosen."""


@dataclass(frozen=True, slots=True)
class Advice:
    recommended: int | None
    """The frames per chunk, or None if no candidate is within `max_latency_ms`."""
    reason: str
    flags: str
    candidates: list[Candidate]
    unit: str
    """The unit of capacity: "core" or "GPU"."""
    max_latency_ms: float | None
    lookahead_layers: list[tuple[str, int]]
    chunk_size_effects: list[str]
    """The reasons why results depend on the chunk size; empty if they do not."""
    scope: Literal["recognizer", "network"]
    """The stages that the figures cover."""
    audio: list[str]
    """The files on which the recognizer was timed."""
    method: str
    """The scope and the audio, as text."""


def advise(
    network: Network | FilePath,
    max_latency_ms: float | None = None,
    streams: int = 1,
    frame_subsampling_factor: int | None = None,
    frame_shift_ms: float | None = None,
    backend: BackendName = "auto",
    precision: Precision = "float32",
    threads: int = 1,
    *,
    audio: FilePath | Iterable[FilePath] | None = None,
    network_only: bool = False,
    graph: FilePath | None = None,
    extra_right_context: int | None = None,
    output: str = "output",
    progress: Callable[[int, int], None] = lambda completed_count, total_count: None,
    **settings: Any,
) -> Advice:
    """Compiles and times a range of chunk sizes, and recommends one. See docs/deployment.md.

    If `network` is a model directory with a graph, or was loaded from one, the figures are those of
    a `Recognizer` with `graph` and `settings`, on the files `audio` or else on the bundled clip.
    """
    if isinstance(network, str | os.PathLike):
        network = load(network)
    require_network(network, "advise")
    if frame_shift_ms is not None:
        frame_shift_ms = _validate_milliseconds("frame_shift_ms", frame_shift_ms)
    if max_latency_ms is not None:
        max_latency_ms = _validate_milliseconds("max_latency_ms", max_latency_ms)
    streams = validate_integer("streams", streams, 1, limits.MAX_BATCH_CAPACITY)
    execution = ExecutionOptions(backend, precision, threads)
    audio_paths = None if audio is None else _validate_audio_paths(audio)
    graph = None if graph is None else validate_path(graph)
    settings = validate_settings(settings)
    factor = get_output_length(network, [output], frame_subsampling_factor).stride
    options = StreamOptions(1, factor, extra_right_context=extra_right_context, outputs=(output,))
    smallest_plan = plan_stream(network, options)

    sizes = {get_chunk_size(network, factor, size) for size in CHUNK_SIZES}
    if exclusion := _explain_network_only(network, graph, options, network_only):
        _check_recognizer_arguments(exclusion, audio_paths, graph, settings)
        costs = NetworkCosts(execution, frame_shift_ms or DEFAULT_FRAME_SHIFT_MS)
        method = f"Network only, because {exclusion}. Features and the search are not included."
        timed_paths: list[str] = []
    else:
        from nnet3c.advisor.recognizer_costs import RecognizerCosts  # noqa: PLC0415 - loads Numba

        costs = RecognizerCosts(network, graph, settings, options, execution, audio_paths)
        method, timed_paths = costs.describe_method(), costs.timing.speech.paths
        sizes.add(costs.timed_chunk_size)
        if frame_shift_ms and not math.isclose(frame_shift_ms, costs.frame_shift_ms):
            logger.warning(
                f"The frame shift {frame_shift_ms:g} ms is not used: "
                f"the model's features have {costs.frame_shift_ms:g} ms."
            )
    if max_latency_ms is not None:
        right_context = smallest_plan.context.right + (extra_right_context or 0)
        sizes |= _find_largest_sizes(
            costs, smallest_plan.frames_per_chunk, max(sizes), right_context, max_latency_ms
        )

    candidates: list[Candidate] = []
    for size in sorted(sizes):
        progress(len(candidates), len(sizes))
        plan = plan_stream(network, replace(options, frames_per_chunk=size))
        candidates.append(measure_candidate(plan, costs, streams, max_latency_ms or math.inf))

    layers = compute_layer_lookahead(smallest_plan)
    if extra_right_context:
        layers.append(("extra_right_context", int(extra_right_context)))
    recommended, reason = _choose_chunk_size(candidates, max_latency_ms, layers, costs.unit)
    return Advice(
        recommended=recommended,
        reason=reason,
        flags=_format_flags(recommended, options, execution) if recommended else "",
        candidates=candidates,
        unit=costs.unit,
        max_latency_ms=max_latency_ms,
        lookahead_layers=layers,
        chunk_size_effects=describe_chunk_size_effects(smallest_plan),
        scope="network" if exclusion else "recognizer",
        audio=timed_paths,
        method=method,
    )


def _explain_network_only(
    network: Network, graph: str | None, options: StreamOptions, network_only: bool
) -> str:
    """Returns the reason to time only the network, or "" to time the whole recognizer."""
    if network_only:
        return "the network-only option is set"
    if network.directory is None:
        return "the model is not a directory"
    if options.extra_right_context or options.outputs != ("output",):
        return "the recognizer supports neither extra right context nor another output node"
    directory = ModelDirectory.from_path(network.directory)
    if directory.find_feature_files() is None:
        return "the directory has no feature config"
    try:
        directory.find_graph_files(graph)
    except Error:
        if graph is not None:
            raise
        return "the directory has no complete graph"
    return ""


def _check_recognizer_arguments(
    exclusion: str, audio_paths: list[str] | None, graph: str | None, settings: Mapping[str, Any]
) -> None:
    """Rejects the recognizer's inputs when only the network is timed, for reason `exclusion`."""
    if audio_paths or graph:
        name = "audio" if audio_paths else "graph"
        cause = f"The {name} cannot be used: only the network is timed, because {exclusion}."
        raise Error(cause, f"Omit the {name}, or time the recognizer of a directory with a graph.")
    if settings:  # Not an error, because a decoder's config file has these beside the network's.
        logger.warning(f"Only the network is timed, so ignoring: {', '.join(settings)}")


def _find_largest_sizes(
    costs: NetworkCosts, modulus: int, max_size: int, right_context: int, max_latency_ms: float
) -> set[int]:
    """Returns the two largest valid sizes that leave any time to compute, if below `max_size`."""
    feasible_sizes = [
        size
        for size in range(modulus, max_size + 2 * modulus, modulus)
        if sum(map(sum, costs.compute_delays(size, right_context).values())) < max_latency_ms
    ]
    return {size for size in feasible_sizes[-2:] if size < max_size}


def _format_flags(chunk_size: int, options: StreamOptions, execution: ExecutionOptions) -> str:
    (output,) = options.outputs
    values = {
        "frames-per-chunk": (chunk_size, None),
        "frame-subsampling-factor": (options.frame_subsampling_factor, None),
        "extra-right-context": (options.extra_right_context, None),
        "output": (output, "output"),
        "backend": (execution.backend, "auto"),
        "precision": (execution.precision, "float32"),
        "threads": (execution.threads, 1),
    }
    return " ".join(
        f"--{name}={value}" for name, (value, default) in values.items() if value != default
    )


def _validate_audio_paths(audio: FilePath | Iterable[FilePath]) -> list[str]:
    is_list = np.iterable(audio) and not isinstance(audio, str | bytes | np.ndarray)
    items: Any = audio if is_list else [audio]
    with add_error_context("audio"):
        paths = list(map(validate_path, items))
    if not paths:
        raise Error(
            "`audio` is empty; expected at least one path.", "Omit it to use the bundled clip."
        )
    return paths


def _validate_milliseconds(argument_name: str, value: object) -> float:
    if not (isinstance(value, int | float | np.integer | np.floating) and 1e-6 <= value <= 1e9):
        raise Error(f"{argument_name} is {value!r}; expected a number from 1e-6 to 1e9.")
    return float(value)


def format_frame_count(count: int) -> str:
    return "1 frame" if count == 1 else f"{count} frames"


def _compute_min_latency_ms(candidate: Candidate) -> float:
    return candidate.lookahead_ms + candidate.wait_ms + candidate.chunk_ms


def _choose_chunk_size(
    candidates: list[Candidate],
    max_latency_ms: float | None,
    layers: list[tuple[str, int]],
    unit: str,
) -> tuple[int | None, str]:
    """Returns the recommended frames per chunk, or None, and the reason as text."""
    feasible = [candidate for candidate in candidates if candidate.fits]
    if not feasible:
        # Assumes one core for each stream.
        smallest = min(candidates, key=_compute_min_latency_ms)
        min_latency_ms = _compute_min_latency_ms(smallest)
        layer_list = ", ".join(f"{name} {count:+}" for name, count in layers)
        return None, (
            f"No chunk size is within {max_latency_ms:g} ms. "
            f"The minimum is {min_latency_ms:.1f} ms, at "
            f"{format_frame_count(smallest.frames_per_chunk)} a chunk: "
            f"{smallest.lookahead_ms:g} ms of look-ahead, "
            f"{smallest.wait_ms:g} of waiting and {smallest.chunk_ms:.2f} of computing."
            + (f" These layers set the look-ahead, in frames: {layer_list}." if layer_list else "")
        )
    best = max(feasible, key=lambda candidate: (-candidate.cores, candidate.streams_per_core))
    reason = f"It is the cheapest within {max_latency_ms:g} ms" if max_latency_ms else ""
    if max_latency_ms is None:
        min_capacity = MIN_CAPACITY_FRACTION * best.streams_per_core
        best = next(
            candidate for candidate in feasible if candidate.streams_per_core >= min_capacity
        )
        reason = f"It is the shortest that has {MIN_CAPACITY_FRACTION:.0%} of the best capacity"
    summary = f"{best.streams_per_core:,} streams a {unit}, at most {best.latency_ms:.0f} ms late"
    return best.frames_per_chunk, f"{reason}: {summary}."
