"""Plots the capacity of each candidate chunk size against its latency."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from nnet3c.advisor import advisor
from nnet3c.advisor.advisor import Advice
from nnet3c.atomic_file import write_atomically
from nnet3c.errors import Error, add_error_context

SUFFIXES = (".png", ".svg", ".pdf")
BLUE, RED, GREY = "#1565c0", "#c62828", "#666666"
MIN_LABEL_DISTANCE = np.array([0.015, 0.1])
"""The minimum distance between labelled points, as fractions of the two axes."""


def validate_plot_path(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        cause = f"The plot's file suffix is {path.suffix!r}; expected {' or '.join(SUFFIXES)}."
        raise Error(cause, "Change the suffix.", str(path))


def plot_advice(advice: Advice, title: str, path: Path) -> None:
    validate_plot_path(path)
    figure = Figure(figsize=(7.5, 4), layout="constrained", dpi=120)
    axes = figure.subplots()
    points = {
        candidate.frames_per_chunk: (candidate.latency_ms, candidate.streams_per_core)
        for candidate in advice.candidates
    }
    axes.plot(*zip(*points.values()), "o-", color=BLUE, markersize=4, label="frames per chunk")
    scale = np.max([(1, 1), *points.values()], axis=0)
    labelled_points: list[tuple[float, int]] = []
    for chunk_size in sorted(points, key=lambda chunk_size: chunk_size != advice.recommended):
        point = points[chunk_size]
        if any(
            (abs(np.subtract(point, other)) < MIN_LABEL_DISTANCE * scale).all()
            for other in labelled_points
        ):
            continue
        labelled_points.append(point)
        axes.annotate(
            str(chunk_size), point, (-9, 8), textcoords="offset points", ha="center", color=BLUE
        )
    if max_latency_ms := advice.max_latency_ms:
        if max_latency_ms < 2 * advice.candidates[-1].latency_ms:
            axes.axvline(
                max_latency_ms, color=GREY, linestyle="--", label=f"budget: {max_latency_ms:g} ms"
            )
    if advice.recommended:
        label = f"recommended: {advisor.format_frame_count(advice.recommended)}"
        axes.plot(
            *points[advice.recommended],
            "o",
            color=RED,
            markersize=11,
            fillstyle="none",
            label=label,
        )
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="worst delay of a frame (ms)", ylabel=f"live streams per {advice.unit}")
    axes.set_ylim(0, 1.12 * max(1, *(capacity for _, capacity in points.values())))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    with write_atomically(path) as file, add_error_context(path):
        figure.savefig(file, format=path.suffix.lower()[1:])
