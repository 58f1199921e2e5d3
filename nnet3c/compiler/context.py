"""Measures a network's left and right context with Kaldi's method."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Bools
from nnet3c.compiler.dependencies import (
    FAR_POOLING_FRAMES,
    Dependencies,
    find_dependencies,
    is_far_pooling,
)
from nnet3c.compiler.ordering import has_cycle_in_direction
from nnet3c.compiler.timeline import NEVER, Timeline, format_node_names, get_node_name
from nnet3c.errors import Error
from nnet3c.network import Network
from nnet3c.network.conventions import IVECTOR, VALIDITY_MASK
from nnet3c.network.network import require_name

INITIAL_WINDOW_SIZE = 40


class Context(NamedTuple):
    left: int
    right: int


def get_context(
    network: Network, inputs: Sequence[str] = ("input",), outputs: Sequence[str] = ("output",)
) -> Context:
    """Returns the frames of `inputs` that `outputs` require, not counting optional reads."""
    for name in inputs:
        require_name(name, network.inputs, "input node")
    contexts = [
        _ContextProbe(find_dependencies(network, [name]), inputs).find_context() for name in outputs
    ]
    return Context(*(limits.MAX_CONTEXT_FRAMES.check(max(frames)) for frames in zip(*contexts)))


class _ContextProbe:
    """Supplies a window of input frames, and finds the computable frames of a single output."""

    def __init__(self, dependencies: Dependencies, inputs: Sequence[str]) -> None:
        self.dependencies = dependencies
        self.inputs = inputs
        (self.output,) = dependencies.outputs.values()
        self.modulus = dependencies.network.modulus
        self.quota = limits.Quota(limits.MAX_ANALYSIS_STEPS)

    def create_timeline(self, start: int, end: int) -> Timeline:
        input_times = {IVECTOR: [np.arange(start - self.modulus, end)]}
        input_times |= {name: [np.arange(start, end)] for name in (*self.inputs, VALIDITY_MASK)}
        return Timeline(self.dependencies, input_times, {}, self.quota)

    def find_computable_frames(self, start: int, end: int) -> Bools:
        timeline = self.create_timeline(start, end)
        return np.not_equal(
            timeline.computable[self.output][start - timeline.first_time :][: end - start], NEVER
        )

    def find_context(self) -> Context:
        window_size = INITIAL_WINDOW_SIZE
        while (kaldi_context := self.measure_context(window_size, use_longest_run=False)) is None:
            window_size *= 2
        if self.dependencies.period == 1 or self.is_sufficient(kaldi_context):
            return kaldi_context
        # Under a Switch, Kaldi may measure from a frame that is computable in only one phase.
        widest_context = self.measure_context(self.max_window_size, use_longest_run=True)
        return (
            widest_context
            if widest_context and self.is_sufficient(widest_context)
            else kaldi_context
        )

    @property
    def max_window_size(self) -> int:
        """A window size beyond which no further output frame becomes computable."""
        max_offset = min(
            self.dependencies.max_path_offset,
            limits.MAX_CONTEXT_FRAMES.maximum + FAR_POOLING_FRAMES,
        )
        return 2 * (max_offset + self.dependencies.period) + INITIAL_WINDOW_SIZE

    def measure_context(self, window_size: int, use_longest_run: bool) -> Context | None:
        """Returns the context measured with `window_size` frames, or None if none is computable.

        Measures from the longest run of computable frames if `use_longest_run`, else from the
        first.
        """
        left = right = 0
        for start in range(self.modulus + 1):
            edges = np.flatnonzero(
                np.diff(self.find_computable_frames(start, start + window_size), 1, 0, 0, 0)
            )
            if len(edges) == 0:
                if window_size >= self.max_window_size:
                    raise self.create_error(start, window_size)
                return None
            runs = edges.reshape(-1, 2)
            begin, end = runs[np.diff(runs).argmax() if use_longest_run else 0].tolist()
            left, right = max(left, begin), max(right, window_size - end)
        return Context(left, right)

    def is_sufficient(self, context: Context) -> bool:
        period = self.dependencies.period
        computable = self.find_computable_frames(-context.left, period + context.right)
        return bool(computable[context.left :][:period].all())

    def create_error(self, start: int, window_size: int) -> Error:
        if window_size > 2 * limits.MAX_CONTEXT_FRAMES.maximum:
            limits.MAX_CONTEXT_FRAMES.check(self.dependencies.max_path_offset)
        dependency_chain = self.create_timeline(start, start + window_size).format_dependency_chain(
            self.output, start + window_size // 2, 0
        )
        return Error(
            f"No output frame can be computed from frames {start} to {start + window_size - 1} of "
            f"{', '.join(self.inputs)}: {dependency_chain}",
            "A recurrence needs IfDefined and a delay, a fixed frame needs IfDefined, "
            "and every other input must be listed in inputs.",
            f"node {get_node_name(self.output)}",
        )


def check_streamable(network: Network, outputs: Sequence[str], allow_truncation: bool) -> None:
    """Raises for a backward recurrence, or for pooling beyond FAR_POOLING_FRAMES.

    `allow_truncation` accepts both. A recurrence that runs in both directions is always rejected.
    """
    dependencies = find_dependencies(network, outputs, lookahead=0)
    remedy = (
        "Set extra_right_context (--extra-right-context) to the number of additional future frames "
        "to read; 0 gives the result of Kaldi's looped computation. For files, set mode (--mode) "
        "to 'whole' or 'chunked'."
    )
    for scc in dependencies.sccs:
        if scc.is_recurrent and has_cycle_in_direction(scc, dependencies.uses, 1):
            location = f"node {get_node_name(scc.names[0])}"
            cycle = format_node_names(scc.names)
            if has_cycle_in_direction(scc, dependencies.uses, -1):
                cause = f"The recurrence through {cycle} reads both its own past and its own "
                remedy = "Use separate nodes for each direction."
                raise Error(f"{cause}future, so its frames depend on each other.", remedy, location)
            if not allow_truncation:
                cause = f"The recurrence through {cycle} runs backward in time"
                raise Error(
                    f"{cause}, so a stream must restart it in every chunk.", remedy, location
                )
    for vertex in dependencies.vertices.values():
        if not allow_truncation and is_far_pooling(network, vertex.node):
            cause = (
                f"The component pools over more than {FAR_POOLING_FRAMES:,} future frames, "
                "which a stream cannot supply."
            )
            raise Error(cause, remedy, f"node {vertex.node}")
