"""Finds the chunk from which the computation repeats, and proves that it does.

The only state that one chunk passes to the next is which rows are computable and which have been
computed. A chunk changes a row only through the rows that it reads or is read by, at most
`max_offset` frames away. Take two chunk boundaries `period` chunks apart, and a window that starts
2 * `max_offset` frames before the oldest row that changed between them. If the two states are equal
in that window up to the time shift, then by induction so are all later pairs. Comparing only the
live values, as Kaldi does, would accept false matches.

After that proof, the loop start is moved back to the first chunk that equals its successor.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.compiler.dependencies import Dependencies
from nnet3c.compiler.graph import Graph
from nnet3c.compiler.ordering import StronglyConnectedComponent, find_strongly_connected_components
from nnet3c.compiler.requests import ComputationRequest
from nnet3c.compiler.timeline import ABSENT, NEVER, Schedule, Table, Timeline, get_node_name
from nnet3c.errors import Error


@dataclass(frozen=True, eq=False)
class UnrolledChunks:
    """The computation of consecutive chunks. Tables use the time indexes of `timeline`."""

    graph: Graph
    sccs: list[StronglyConnectedComponent]
    timeline: Timeline
    chunk_count: int
    computed: Table
    """For each value and time index, the chunk that computes or receives the row."""
    sources: Table
    """For each value, [use, time index]: the time index that is read, or ABSENT."""
    last_read: Table
    """For each value and time index, the last chunk that reads the row, or -1."""

    def find_zeroed_indexes(self, name: str) -> Ints:
        """Returns the time indexes of `name` that are read but never computed (zero rows)."""
        return np.flatnonzero((self.computed[name] == NEVER) & (self.last_read[name] >= 0))


@dataclass(frozen=True, slots=True)
class Loop:
    start: int
    period: int
    frame_shift: int
    """The time shift of one loop iteration."""

    @property
    def end(self) -> int:
        return self.start + self.period


def find_loop(
    dependencies: Dependencies,
    graph: Graph,
    first: ComputationRequest,
    second: ComputationRequest,
    shift: int,
) -> tuple[UnrolledChunks, Loop]:
    """Returns the unrolled chunks and their loop. Later chunks repeat `second` every `shift`
    frames.
    """
    uses = [*dependencies.uses.values(), *graph.uses.values()]
    max_offset = max(
        (time_map.time.max_offset for vertex_uses in uses for _, time_map in vertex_uses), default=0
    )
    min_period = dependencies.period // math.gcd(dependencies.period, shift)
    chunk_count = (2 * max_offset + dependencies.max_path_offset) // shift + 3 * min_period + 2
    sccs = find_strongly_connected_components(graph.uses)
    while True:  # The timeline's size limit guarantees termination.
        inputs = extrapolate_times(first.inputs, second.inputs, shift, chunk_count)
        outputs = extrapolate_times(first.outputs, second.outputs, shift, chunk_count)
        unrolled = unroll_chunks(dependencies, graph, sccs, inputs, outputs, chunk_count)
        timeline = unrolled.timeline
        tables = (timeline.computable, timeline.required, unrolled.computed)
        for period in range(min_period, chunk_count // 3 + 1, min_period):
            if _is_state_repeated(
                timeline, tables, chunk_count - 1 - period, period, period * shift, max_offset
            ):
                loop = Loop(find_loop_start(unrolled, period, shift), period, period * shift)
                if _are_lifetimes_known(unrolled, loop):
                    return unrolled, loop
                break
        chunk_count *= 2


def extrapolate_times(
    first: Mapping[str, Ints], second: Mapping[str, Ints], shift: int, chunk_count: int
) -> Schedule:
    """Returns the times of `chunk_count` chunks: `first`, then `second` every `shift` frames."""
    return {
        name: [first[name], *(second[name] + index * shift for index in range(chunk_count - 1))]
        for name in first
    }


def unroll_chunks(
    dependencies: Dependencies,
    graph: Graph,
    sccs: list[StronglyConnectedComponent],
    inputs: Schedule,
    outputs: Schedule,
    chunk_count: int,
) -> UnrolledChunks:
    """Finds the rows that each chunk computes and reads, given its `inputs` and `outputs`."""
    outputs = {dependencies.outputs[name]: times for name, times in outputs.items()}
    timeline = Timeline(dependencies, inputs, outputs)
    timeline.required = timeline.create_table(dependencies.vertices, outputs)
    _check_outputs_computable(timeline, outputs)
    # Demand on the network decides every guard; demand on the graph decides what is computed.
    timeline.propagate_demand(timeline.required, dependencies.uses, dependencies.sccs)
    computed = timeline.create_table(graph.values, outputs)
    timeline.propagate_demand(computed, graph.uses, sccs)
    computed |= timeline.supplied
    sources: Table = {}
    last_read: Table = {name: np.full(timeline.length, -1, np.int32) for name in computed}
    for name, value in graph.values.items():
        time_indexes = np.flatnonzero(computed[name] != NEVER)
        sources[name] = np.full((len(value.uses), timeline.length), ABSENT, np.int32)
        for row, (source, time_map) in zip(sources[name], value.uses):
            row[time_indexes] = source_indexes = timeline.find_source_indexes(
                time_map, time_indexes
            )
            is_present = source_indexes != ABSENT
            np.maximum.at(
                last_read[source],
                source_indexes[is_present],
                computed[name][time_indexes[is_present]],
            )
    return UnrolledChunks(graph, sccs, timeline, chunk_count, computed, sources, last_read)


def _check_outputs_computable(timeline: Timeline, outputs: Schedule) -> None:
    for name in outputs:
        late_indexes = np.flatnonzero(timeline.computable[name] > timeline.required[name])
        if len(late_indexes):
            t = int(timeline.times[late_indexes[0]])
            chunk = int(timeline.required[name][late_indexes[0]])
            raise Error(
                f"Frame {t} cannot be computed in chunk {chunk + 1}: "
                + timeline.format_dependency_chain(name, t, chunk),
                "Supply more frames with extra_left_context_initial or extra_right_context, "
                "or use Round to read a node that exists only at some times.",
                f"node {get_node_name(name)}",
            )


def _is_state_repeated(
    timeline: Timeline,
    tables: tuple[Table, ...],
    chunk: int,
    period: int,
    frames: int,
    max_offset: int,
) -> bool:
    """Returns whether the states after `chunk` and `chunk + period` differ only by `frames`."""
    rows = [row for table in tables for row in table.values()]
    timeline.count_work(2 * len(rows), timeline.length // 8)
    is_changed = np.zeros(timeline.length, bool)
    for row in rows:
        is_changed |= (row > chunk) & (row <= chunk + period)
    window_start = int(is_changed.argmax()) - 2 * max_offset
    # A fixed frame does not shift with the loop, so it must be final and precede the window.
    if (
        window_start
        <= max(timeline.dependencies.fixed_times, default=timeline.first_time) - timeline.first_time
    ):
        return False
    return all(
        np.array_equal(
            row[window_start:-frames] <= chunk, row[window_start + frames :] <= chunk + period
        )
        for row in rows
    )


def find_loop_start(unrolled: UnrolledChunks, period: int, shift: int) -> int:
    """Returns the first chunk from which every chunk equals the one `period` chunks later."""
    frames = period * shift
    comparable_count = unrolled.chunk_count - period
    last_mismatch_chunk = -1
    for name, computed in unrolled.computed.items():
        current, shifted_chunks = computed[:-frames], computed[frames:] - period
        is_different = current != shifted_chunks
        if name in unrolled.sources:
            absent = unrolled.sources[name] == ABSENT
            is_different |= (absent[:, :-frames] != absent[:, frames:]).any(axis=0)
        chunks = np.concatenate([current[is_different], shifted_chunks[is_different]])
        last_mismatch_chunk = max(
            last_mismatch_chunk, int(chunks[chunks < comparable_count].max(initial=-1))
        )
    return last_mismatch_chunk + 1


def _are_lifetimes_known(unrolled: UnrolledChunks, loop: Loop) -> bool:
    """Returns whether no chunk from the last unrolled iteration on reads a row of the first."""
    last_iteration_start = unrolled.chunk_count - loop.period
    return loop.end <= last_iteration_start and not any(
        np.any(
            (unrolled.computed[name] < loop.end)
            & (unrolled.last_read[name] >= last_iteration_start)
        )
        for name, value in unrolled.graph.values.items()
        if not value.is_fixed
    )
