"""Compiles chunks that share no state, as Kaldi's nnet3-compute does.

The inputs of such a chunk end where its context ends, which decides the optional frames that it
reads. Each chunk shape therefore has its own Program. All of them share one optimised graph.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nnet3c import limits
from nnet3c.compiler.codegen import generate_program
from nnet3c.compiler.context import Context, get_context
from nnet3c.compiler.dependencies import Dependencies, find_dependencies, is_far_pooling
from nnet3c.compiler.graph import Graph
from nnet3c.compiler.loop_detection import Loop, unroll_chunks
from nnet3c.compiler.lowering import lower_network
from nnet3c.compiler.optional_future import find_optional_future_nodes
from nnet3c.compiler.ordering import find_strongly_connected_components, has_cycle_in_direction
from nnet3c.compiler.passes import REUSE_BUFFERS, run_passes, validate_pass_names
from nnet3c.compiler.program import Program
from nnet3c.compiler.requests import ComputationRequest, get_chunk_size
from nnet3c.compiler.streaming import (
    MODES,
    StreamOptions,
    StreamPlan,
    add_score_nodes,
    get_input_names,
    get_output_length,
    plan_stream,
)
from nnet3c.errors import Error
from nnet3c.network import Network
from nnet3c.network.conventions import IVECTOR
from nnet3c.network.network import require_name
from nnet3c.validation import validate_integer

KALDI_FRAMES_PER_CHUNK = 50
MIN_WHOLE_CHUNK_FRAMES = 512


class ChunkShape(NamedTuple):
    """A chunk's output rows, and its input frames before the first row and after the last."""

    left_context: int
    row_count: int
    right_context: int


def is_looped_result_whole(network: Network, options: StreamOptions) -> bool:
    """Returns whether a stream is known to give the whole-utterance result."""
    if network.conventions.lengths:  # Imported networks mask their own padding.
        return True
    dependencies = find_dependencies(network, options.outputs, lookahead=0)
    recurrences = [scc for scc in dependencies.sccs if scc.is_recurrent]
    return not (
        _has_far_pooling(dependencies)
        or any(has_cycle_in_direction(scc, dependencies.uses, 1) for scc in recurrences)
        or find_optional_future_nodes(plan_stream(network, options))
    )


def _has_far_pooling(dependencies: Dependencies) -> bool:
    vertices = dependencies.vertices.values()
    return any(is_far_pooling(dependencies.network, vertex.node) for vertex in vertices)


class OfflineCompiler:
    """Splits utterances into chunks for the modes "chunked" and "whole", and compiles them."""

    def __init__(self, network: Network, options: StreamOptions, passes: Iterable[str]) -> None:
        self._options = options
        self._passes = validate_pass_names(passes)
        self._inputs = get_input_names(network, options)
        self.length = get_output_length(network, options.outputs, options.frame_subsampling_factor)
        self.context = get_context(network, self._inputs, options.outputs)
        self._network, self._outputs = add_score_nodes(network, options)
        dependencies = find_dependencies(self._network, self._outputs, lookahead=0)
        self._has_far_pooling = _has_far_pooling(dependencies)
        self._graph = None if self._has_far_pooling else self._optimize_graph(dependencies)
        self._dependencies = dependencies
        left = self._get_extra_context("extra_left_context")
        right = self._get_extra_context("extra_right_context")
        self._boundary_context = Context(
            self._get_extra_context("extra_left_context_initial", left),
            self._get_extra_context("extra_right_context_final", right),
        )
        stride = self.length.stride
        if options.mode == "chunked":
            chunk_size = options.frames_per_chunk
            chunk_size = KALDI_FRAMES_PER_CHUNK if chunk_size is None else chunk_size
            self.rows_per_chunk = get_chunk_size(network, stride, chunk_size) // stride
            self._overlap_context = Context(left, right)
        else:
            # Chunks that overlap by the largest path offset give the result of a single chunk.
            chunk_size = max(MIN_WHOLE_CHUNK_FRAMES, 4 * dependencies.max_path_offset)
            chunk_size += -chunk_size % math.lcm(stride, dependencies.period)
            self.rows_per_chunk = chunk_size // stride
            self._overlap_context = Context(
                dependencies.max_path_offset, dependencies.max_path_offset
            )

    def _get_extra_context(self, name: str, default: int = 0) -> int:
        value = getattr(self._options, name)
        return (
            default
            if value is None
            else validate_integer(name, value, 0, limits.MAX_CONTEXT_FRAMES)
        )

    def _optimize_graph(self, dependencies: Dependencies) -> Graph:
        *_, (_, graph) = run_passes(lower_network(dependencies), self._passes)
        return graph

    def _has_unbounded_context(self) -> bool:
        uses = (use for uses in self._dependencies.uses.values() for use in uses)
        return (
            self._has_far_pooling
            or any(scc.is_recurrent for scc in self._dependencies.sccs)
            or any(time_map.time.is_fixed and source != IVECTOR for source, time_map in uses)
        )

    def split_utterance(self, row_count: int) -> Iterator[tuple[int, ChunkShape]]:
        """Yields the first output frame and the shape of each chunk of an utterance."""
        stride, step = self.length.stride, self.rows_per_chunk
        starts = range(0, row_count, step)
        if self._options.mode == "whole" and row_count:
            if self._has_unbounded_context():
                limits.MAX_WHOLE_UTTERANCE_FRAMES.check(row_count * stride)
                starts = starts[:1]
            else:  # The last chunk must hold all of the right context of the one before it.
                overlap = -(-self._overlap_context.right // stride)
                starts = range(0, max(1, row_count - overlap), step)
        for start, end in zip(starts, [*starts[1:], row_count]):
            left = (self._overlap_context if start else self._boundary_context).left
            right = (self._overlap_context if end < row_count else self._boundary_context).right
            shape = ChunkShape(self.context.left + left, end - start, self.context.right + right)
            yield start * stride, shape

    def compile_chunk(self, shape: ChunkShape) -> tuple[Program, StreamPlan]:
        """Returns a Program of one chunk, whose first output row is at t=0, and its plan."""
        frame_count = shape.row_count * self.length.stride
        output_times = np.arange(0, frame_count, self.length.stride)
        input_times = np.arange(-shape.left_context, output_times[-1] + shape.right_context + 1)
        inputs = dict.fromkeys(self._inputs, input_times)
        if IVECTOR in self._network.inputs:
            inputs[IVECTOR] = np.zeros(1, np.int64)
        request = ComputationRequest(inputs, dict.fromkeys(self._outputs, output_times))
        dependencies, graph = self._dependencies, self._graph
        if graph is None:  # Far pooling is truncated where the chunk's input ends.
            lookahead = len(input_times) + 2 * dependencies.max_path_offset
            dependencies = find_dependencies(self._network, self._outputs, lookahead)
            graph = self._optimize_graph(dependencies)
        input_schedule = {name: [times] for name, times in inputs.items()}
        output_schedule = {name: [output_times] for name in self._outputs}
        unrolled = unroll_chunks(
            dependencies,
            graph,
            find_strongly_connected_components(graph.uses),
            input_schedule,
            output_schedule,
            1,
        )
        program = generate_program(unrolled, Loop(0, 1, frame_count), REUSE_BUFFERS in self._passes)
        requests = (request, request, request)
        outputs = self._options.outputs
        plan = StreamPlan(self._network, requests, frame_count, self.context, outputs, self.length)
        return program, plan


def validate_mode(network: Network, options: StreamOptions) -> None:
    """Rejects the options that have no meaning in `options.mode`."""
    require_name("looped" if options.mode is None else options.mode, MODES, "mode")
    if options.mode == "chunked" and network.conventions.lengths:
        cause = "mode is 'chunked', which needs a Kaldi network; this network pads with zeros."
        raise Error(cause, "Omit mode: its looped result is the whole-utterance result.")
    for name in ("extra_left_context", "extra_right_context_final"):
        if options.mode in (None, "looped") and (value := getattr(options, name)):
            cause = f"{name} is {value}, but the looped computation has no such context."
            raise Error(cause, "Set mode (--mode) to 'chunked', as in nnet3-compute.")
