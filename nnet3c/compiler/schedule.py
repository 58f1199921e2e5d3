"""Orders each chunk's steps: one per value, or one per time step within a recurrence."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Bools, Ints
from nnet3c.compiler.loop_detection import UnrolledChunks
from nnet3c.compiler.ordering import StronglyConnectedComponent
from nnet3c.compiler.timeline import ABSENT, get_node_name
from nnet3c.errors import Error

_MAX_REPORTED_PATH_LENGTH = 12


class Step(NamedTuple):
    """The rows of one value that are computed together."""

    value: str
    time_indexes: Ints


def schedule_chunks(unrolled: UnrolledChunks, chunk_count: int) -> list[list[Step]]:
    """Returns the steps of each of the first `chunk_count` chunks, in execution order."""
    chunks: list[list[Step]] = [[] for _ in range(chunk_count)]
    quota = limits.Quota(limits.MAX_INSTRUCTION_COUNT)
    unrolled.timeline.count_work(2 * chunk_count * len(unrolled.graph.values), 0)
    for scc in unrolled.sccs:
        if not unrolled.graph.values[scc.names[0]].segments:
            continue
        time_indexes = {
            name: group_indexes_by_chunk(unrolled.computed[name], chunk_count) for name in scc.names
        }
        is_computed = {name: np.zeros(unrolled.timeline.length + 1, bool) for name in scc.names}
        for name, flags in is_computed.items():
            flags[unrolled.find_zeroed_indexes(name)] = True
        for index, steps in enumerate(chunks):
            pending = {
                name: time_indexes[name][index]
                for name in scc.names
                if len(time_indexes[name][index])
            }
            ordered_steps = (
                _schedule_recurrence(unrolled, scc, pending, is_computed)
                if scc.is_recurrent
                else pending.items()
            )
            for name, step_indexes in ordered_steps:
                quota.consume(len(unrolled.graph.values[name].segments))
                steps.append(Step(name, step_indexes))
    return chunks


def group_indexes_by_chunk(computed: Ints, chunk_count: int) -> list[Ints]:
    """Returns, for each chunk, the time indexes that the table `computed` assigns to it."""
    time_indexes = np.flatnonzero(computed < chunk_count)
    time_indexes = time_indexes[np.argsort(computed[time_indexes], kind="stable")]
    return np.split(
        time_indexes, np.searchsorted(computed[time_indexes], np.arange(1, chunk_count))
    )


def _schedule_recurrence(
    unrolled: UnrolledChunks,
    scc: StronglyConnectedComponent,
    pending: dict[str, Ints],
    is_computed: dict[str, Bools],
) -> Iterator[Step]:
    """Yields steps for the `pending` rows of `scc`, each with all rows that are ready."""
    recurrent_reads = {
        name: [
            (source, row)
            for (source, _), row in zip(unrolled.graph.values[name].uses, unrolled.sources[name])
            if source in is_computed
        ]
        for name in scc.names
    }
    for flags in is_computed.values():
        flags[ABSENT] = True  # The extra last entry: an absent read is always satisfied.
    while pending:
        is_deadlocked = True
        for name, time_indexes in list(pending.items()):
            unrolled.timeline.count_work(len(recurrent_reads[name]), len(time_indexes) // 4)
            is_ready = np.logical_and.reduce(
                [is_computed[source][row[time_indexes]] for source, row in recurrent_reads[name]]
            )
            if is_ready.any():
                yield Step(name, time_indexes[is_ready])
                is_computed[name][time_indexes[is_ready]] = True
                pending[name] = time_indexes[~is_ready]
                is_deadlocked = False
                if is_ready.all():
                    del pending[name]
        if is_deadlocked:
            raise _create_cycle_error(unrolled, recurrent_reads, pending, is_computed)


def _create_cycle_error(
    unrolled: UnrolledChunks,
    recurrent_reads: dict[str, list[tuple[str, Ints]]],
    pending: dict[str, Ints],
    is_computed: dict[str, Bools],
) -> Error:
    """Returns an error that shows a dependency cycle among the `pending` rows."""
    name = next(iter(pending))
    path = [(name, int(pending[name][0]))]
    while path[-1] not in path[:-1] and len(path) < _MAX_REPORTED_PATH_LENGTH:
        name, index = path[-1]
        sources = ((source, int(row[index])) for source, row in recurrent_reads[name])
        path.append(next((source, row) for source, row in sources if not is_computed[source][row]))
    links = (f"{get_node_name(value)}(t={unrolled.timeline.times[index]})" for value, index in path)
    return Error(
        f"A value depends on itself: {' needs '.join(links)}.",
        "Add a delay to the recurrence, as in IfDefined(Offset(node, -1)).",
        f"node {get_node_name(name)}",
    )
