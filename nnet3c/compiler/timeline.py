"""For every vertex and frame, the first chunk in which it is computable, and the first that
requires it.

Both properties are monotonic, so one integer per frame describes all chunks.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Bools, Ints
from nnet3c.compiler.dependencies import Dependencies
from nnet3c.compiler.ordering import StronglyConnectedComponent
from nnet3c.compiler.times import (
    AllOf,
    AnyOf,
    Computable,
    Condition,
    GuardedTimeMap,
    InPhase,
    TimeMap,
    Use,
)
from nnet3c.errors import Error

ALWAYS, NEVER = -1, 2**30
ABSENT = -1
"""The time index of a read that is not performed."""

_CALL_OVERHEAD = 2000
"""The overhead of one array operation, in elements."""

type Table = dict[str, Ints]
type Schedule = Mapping[str, Sequence[Ints]]
"""For each name, the times that each chunk supplies or requests."""


class Timeline:
    """Tables of chunk indexes by vertex, in which time index i is the frame `first_time + i`."""

    def __init__(
        self,
        dependencies: Dependencies,
        inputs: Schedule,
        outputs: Schedule,
        quota: limits.Quota | None = None,
    ) -> None:
        self.dependencies = dependencies
        self._quota = quota or limits.Quota(limits.MAX_ANALYSIS_STEPS)
        scheduled_times = [
            times for chunks in (*inputs.values(), *outputs.values()) for times in chunks
        ]
        times = np.concatenate([*scheduled_times, np.array(dependencies.fixed_times, np.int64)])
        # A recurrence starts within max_path_offset of the input, and reads as far again.
        margin = 2 * dependencies.max_path_offset + dependencies.period + 1
        self.first_time = int(times.min()) - margin
        self.length = int(times.max()) + margin + 1 - self.first_time
        limits.MAX_TIMELINE_SIZE.check(
            self.length * sum(1 + len(uses) for uses in dependencies.uses.values())
        )
        self.times = np.arange(self.first_time, self.first_time + self.length)
        self._map_time_indexes = lru_cache(256)(
            partial(_map_time_indexes, self.times, dependencies.period)
        )
        self.count_work(len(dependencies.vertices) + 10, self.length)
        self.supplied = self.create_table(inputs, inputs)
        self.computable = self._propagate_computability()
        self.required: Table = {}

    def count_work(self, operation_count: int, element_count: int) -> None:
        """Adds the cost of array operations to the MAX_ANALYSIS_STEPS quota."""
        self._quota.consume(operation_count * (element_count + _CALL_OVERHEAD))

    def create_table(self, names: Iterable[str], schedule: Schedule) -> Table:
        """Returns the chunk in which `schedule` lists each frame of `names`, or NEVER."""
        table = {name: np.full(self.length, NEVER, np.int32) for name in names}
        for name in table.keys() & schedule.keys():
            chunks = np.repeat(
                np.arange(len(schedule[name])), [len(times) for times in schedule[name]]
            )
            table[name][np.concatenate(schedule[name]) - self.first_time] = chunks
        return dict(table)

    def _propagate_computability(self) -> Table:
        vertices = self.dependencies.vertices
        self.computable = self.create_table(vertices, {}) | self.supplied
        for scc in self.dependencies.sccs:
            changed = True
            while changed:  # The least fixed point, so that a cycle cannot make itself computable.
                changed = False
                for name in (name for name in scc.names if name not in self.supplied):
                    chunks = self.find_first_chunk(vertices[name].condition, slice(None))
                    changed |= scc.is_recurrent and not np.array_equal(
                        chunks, self.computable[name]
                    )
                    self.computable[name] = chunks
        return self.computable

    def find_first_chunk(self, condition: Condition, time_indexes: Ints | slice) -> Ints:
        """Returns the first chunk in which `condition` holds at each of `time_indexes`."""
        self.count_work(1, self.length if isinstance(time_indexes, slice) else len(time_indexes))
        match condition:
            case Computable():
                return self.computable[condition.vertex][
                    self._map_time_indexes(condition.time)[time_indexes]
                ]
            case InPhase():
                phases = condition.time(self.times[time_indexes]) % condition.period
                return np.where(phases == condition.residue, np.int32(ALWAYS), np.int32(NEVER))
        if len(condition.conditions) == 1:
            return self.find_first_chunk(condition.conditions[0], time_indexes)
        combine, identity = (
            (np.maximum, ALWAYS) if isinstance(condition, AllOf) else (np.minimum, NEVER)
        )
        chunks = np.full(len(self.times[time_indexes]), identity, np.int32)
        for inner in condition.conditions:
            combine(chunks, self.find_first_chunk(inner, time_indexes), out=chunks)
        return chunks

    def evaluate_guards(self, time_map: GuardedTimeMap, time_indexes: Ints) -> Bools:
        """Returns whether all guards of `time_map` hold at each of `time_indexes`."""
        is_present = np.ones(len(time_indexes), bool)
        for guard in time_map.guards:
            owner_indexes = self._map_time_indexes(guard.time)[time_indexes]
            deciding_chunks = np.minimum(self.required[guard.owner][owner_indexes], NEVER - 1)
            is_present &= (
                self.find_first_chunk(guard.condition, owner_indexes) <= deciding_chunks
            ) == guard.expected
        return is_present

    def find_source_indexes(self, time_map: GuardedTimeMap, time_indexes: Ints) -> Ints:
        """Returns the time index that `time_map` reads from each of `time_indexes`, or ABSENT."""
        self.count_work(5, len(time_indexes))
        source_indexes = time_map.time(self.times[time_indexes]) - self.first_time
        is_present = self.evaluate_guards(time_map, time_indexes)
        if np.any(is_present & ((source_indexes < 0) | (source_indexes >= self.length))):
            raise UnboundedDemandError
        return np.where(is_present, source_indexes, ABSENT)

    def propagate_demand(
        self,
        required: Table,
        uses: Mapping[str, Sequence[Use]],
        sccs: Sequence[StronglyConnectedComponent],
    ) -> None:
        """Completes the table `required` by a backward pass from its entries for the outputs."""

        def propagate_to_sources(name: str, time_indexes: Ints) -> None:
            chunks = required[name][time_indexes]
            for source, time_map in uses[name]:
                source_indexes = self.find_source_indexes(time_map, time_indexes)
                np.minimum.at(
                    required[source],
                    source_indexes[source_indexes != ABSENT],
                    chunks[source_indexes != ABSENT],
                )

        for scc in reversed(sccs):
            try:
                if scc.is_recurrent:
                    in_order = required is self.required and self._has_chunk_dependent_guards(
                        scc, uses
                    )
                    _propagate_in_recurrence(self, scc, required, propagate_to_sources, in_order)
                else:
                    propagate_to_sources(
                        scc.names[0], np.flatnonzero(required[scc.names[0]] != NEVER)
                    )
            except UnboundedDemandError:
                recurrence = next(
                    (later for later in sccs[sccs.index(scc) :] if later.is_recurrent), scc
                )
                raise Error(
                    f"The recurrence through {format_node_names(recurrence.names)} "
                    "has no first frame: "
                    "it is computable without any input, so each frame depends on one more.",
                    "Make the cycle require the features, by removing IfDefined from one input.",
                    f"node {get_node_name(recurrence.names[0])}",
                ) from None

    def _has_chunk_dependent_guards(
        self, scc: StronglyConnectedComponent, uses: Mapping[str, Sequence[Use]]
    ) -> bool:
        """Returns whether an optional read in `scc` depends on the first chunk that requires it."""
        time_maps = (time_map for name in scc.names for _, time_map in uses[name])
        for guard in (guard for time_map in time_maps for guard in time_map.guards):
            first_chunks = self.find_first_chunk(guard.condition, slice(None))
            if np.any(
                (first_chunks != NEVER)
                & (first_chunks > np.maximum(self.computable[guard.owner], 0))
            ):
                return True
        return False

    def format_dependency_chain(self, name: str, t: int, chunk: int) -> str:
        """Returns the dependency chain that makes vertex `name` uncomputable at `t` in `chunk`."""
        links: list[tuple[str, int]] = []
        visits: dict[str, int] = {}
        while True:
            vertex = self.dependencies.vertices[name]
            if not name.endswith((":input", ":output")):
                links.append((name, t))
            if name in visits:
                is_same_frame = visits[name] == t
                reason = "which is that same value" if is_same_frame else "and so on without end"
                break
            visits[name] = t
            failed_condition = self._find_failed_condition(
                vertex.condition, np.array([t - self.first_time]), chunk
            )
            if isinstance(failed_condition, InPhase):
                reason = f"which exists only where t is a multiple of {failed_condition.period}"
                break
            if failed_condition is None:
                reason = "which is not supplied"
                break
            name, t = (
                failed_condition.vertex,
                int(np.clip(failed_condition.time(t), *self.times[[0, -1]])),
            )
        labels = [f"{name}(t={t})" for name, t in links]
        displayed_labels = labels if len(labels) <= 10 else [*labels[:4], "...", *labels[-5:]]
        return f"{' needs '.join(displayed_labels)}, {reason}."

    def _find_failed_condition(
        self, condition: Condition, time_index: Ints, chunk: int
    ) -> Computable | InPhase | None:
        """Returns an elementary condition that makes `condition` false in `chunk`, if any."""
        if not isinstance(condition, AllOf | AnyOf):
            return condition
        false_conditions = (
            inner
            for inner in condition.conditions
            if self.find_first_chunk(inner, time_index)[0] > chunk
        )
        causes = [
            self._find_failed_condition(inner, time_index, chunk) for inner in false_conditions
        ]
        if isinstance(condition, AnyOf):  # Of a Switch's branches, only one is in phase.
            causes.sort(key=lambda cause: isinstance(cause, InPhase))
        return causes[0] if causes else None


def _map_time_indexes(times: Ints, period: int, time: TimeMap) -> Ints:
    """Returns the time index of time(t) for each of `times`.

    Nothing is supplied beyond either end, so an index out of range is moved inside by a multiple of
    `period`, which gives an equivalent entry.
    """
    time_indexes = time(times) - int(times[0])
    last = len(times) - 1
    time_indexes = np.where(time_indexes < 0, time_indexes % period, time_indexes)
    return np.where(time_indexes > last, last - (last - time_indexes) % period, time_indexes)


class UnboundedDemandError(Exception):
    """Demand has propagated beyond the end of the timeline."""


def _propagate_in_recurrence(
    timeline: Timeline,
    scc: StronglyConnectedComponent,
    required: Table,
    propagate_to_sources: Callable[[str, Ints], None],
    in_order: bool,
) -> None:
    """Propagates demand within `scc` to a fixed point.

    With `in_order`, chunks are processed in ascending order, because a row's chunk must be final
    before guards that depend on it are evaluated.
    """
    expanded = {name: np.full_like(required[name], NEVER) for name in scc.names}
    chunks = np.setdiff1d(
        np.concatenate([np.unique(required[name]) for name in scc.names]), [NEVER]
    )
    for last in (chunks if in_order else chunks[-1:]).tolist():
        has_changed = True
        while has_changed:
            has_changed = False
            timeline.count_work(2 * len(scc.names), timeline.length // 8)
            for name in reversed(scc.names):
                is_pending = (required[name] <= last) & (required[name] < expanded[name])
                if len(time_indexes := np.flatnonzero(is_pending)):
                    expanded[name][time_indexes] = required[name][time_indexes]
                    has_changed = True
                    propagate_to_sources(name, time_indexes)


def get_node_name(name: str) -> str:
    """Returns the network node from which the vertex or value `name` is derived."""
    return name.partition(":")[0].partition("[")[0]


def format_node_names(names: Iterable[str]) -> str:
    """Returns the distinct nodes of the vertices `names` as a truncated, comma-separated list."""
    nodes = list(dict.fromkeys(map(get_node_name, names)))
    return ", ".join(nodes if len(nodes) <= 8 else [*nodes[:8], "..."])
