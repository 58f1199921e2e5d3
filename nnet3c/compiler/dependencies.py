"""The dependencies of each node of a network, as functions of time only.

The index x never depends on t, so a node that is read at several x becomes one vertex for
each, and the rest of the compiler sees no x. As in Kaldi, a component node is two vertices:
its input descriptor, and the component.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from nnet3c import limits
from nnet3c.compiler.ordering import StronglyConnectedComponent, find_strongly_connected_components
from nnet3c.compiler.times import (
    AllOf,
    AnyOf,
    Computable,
    Condition,
    Guard,
    GuardedTimeMap,
    InPhase,
    TimeMap,
    Use,
)
from nnet3c.errors import add_error_context
from nnet3c.network import ComponentNode, DimRangeNode, InputNode, Network, OutputNode
from nnet3c.network import descriptors as de
from nnet3c.network.expressions import find_instances
from nnet3c.network.network import require_name
from nnet3c.network.rows import Slice

FAR_POOLING_FRAMES = 1000
"""Pooling over more future frames ("far pooling") is meant to cover the whole utterance."""


@dataclass(frozen=True, slots=True)
class Summand:
    """`scale` times the columns of `source` from `start`; the constant `scale` without a source."""

    source: str | None
    time_map: GuardedTimeMap
    scale: float
    start: int = 0


@dataclass(frozen=True, slots=True)
class Term:
    dim: int
    summands: tuple[Summand, ...]


@dataclass(frozen=True, eq=False)
class Vertex:
    node: str
    x: int
    condition: Condition
    """The condition for computability. An input is computable only where a request supplies it."""
    terms: tuple[Term, ...] = ()
    """The appended terms, if the vertex is a descriptor."""
    taps: Mapping[int, Use] = field(default_factory=dict)
    """The use of the input at each time offset, if the vertex is a component."""

    @cached_property
    def uses(self) -> list[Use]:
        summands = (summand for term in self.terms for summand in term.summands)
        summand_uses = [
            (summand.source, summand.time_map) for summand in summands if summand.source
        ]
        return summand_uses + list(self.taps.values())


@dataclass(frozen=True, eq=False)
class Dependencies:
    network: Network
    vertices: Mapping[str, Vertex]
    """Sorted with sources first, except in recurrences."""
    outputs: Mapping[str, str]
    """The vertex name for each requested node."""
    period: int
    """The period of all dependencies, in frames. Unlike Kaldi's modulus, it covers nested ones."""

    @cached_property
    def uses(self) -> dict[str, list[Use]]:
        return {name: vertex.uses for name, vertex in self.vertices.items()}

    @cached_property
    def sccs(self) -> list[StronglyConnectedComponent]:
        return find_strongly_connected_components(self.uses)

    @cached_property
    def max_path_offset(self) -> int:
        """An upper bound on the time offset along a path that traverses each recurrence once."""
        path_offsets: dict[str, int] = {}
        for scc in self.sccs:
            source_offsets = [
                path_offsets.get(source, 0) for name in scc.names for source, _ in self.uses[name]
            ]
            edge_offsets = [
                max((time_map.time.max_offset for _, time_map in self.uses[name]), default=0)
                for name in scc.names
            ]
            offset = max(source_offsets, default=0) + sum(edge_offsets)
            path_offsets |= dict.fromkeys(scc.names, offset)
        return max(path_offsets.values())

    @cached_property
    def fixed_times(self) -> list[int]:
        return [
            time_map.time(0)
            for uses in self.uses.values()
            for _, time_map in uses
            if time_map.time.is_fixed
        ]


def find_dependencies(
    network: Network, outputs: Iterable[str], lookahead: int = FAR_POOLING_FRAMES
) -> Dependencies:
    """Returns the dependencies of `outputs`, with far pooling truncated at `lookahead`."""
    return _DependencyBuilder(network, lookahead).build_dependencies(outputs)


def is_far_pooling(network: Network, name: str) -> bool:
    node = network.nodes[name]
    if not isinstance(node, ComponentNode):
        return False
    return (
        max(network.components[node.component].formula.dependencies.any_of_offsets, default=0)
        > FAR_POOLING_FRAMES
    )


class _DependencyBuilder:
    def __init__(self, network: Network, lookahead: int) -> None:
        self.network = network
        self.lookahead = lookahead
        self.vertices: dict[str, Vertex] = {}
        self.requested: dict[str, tuple[str, int]] = {}
        self.worklist: list[str] = []
        self.x_counts: Counter[str] = Counter()
        self.period = 1
        self.used_components: set[str] = set()
        self.read_quota = limits.Quota(limits.MAX_READ_COUNT)
        self.size_quota = limits.Quota(limits.MAX_EXPANDED_SIZE)
        self.weight_quota = limits.Quota(limits.MAX_SHARED_WEIGHT_COUNT)

    def build_dependencies(self, outputs: Iterable[str]) -> Dependencies:
        roots = {}
        for name in outputs:
            require_name(name, self.network.nodes, "node")
            if isinstance(self.network.nodes[name], OutputNode):
                roots[name] = self.request_vertex(name, 0)
            else:
                roots[name] = f"{name}:output"
                self.add_descriptor(roots[name], name, 0, de.NodeName((), name))
        while self.worklist:
            name = self.worklist.pop()
            with add_error_context(f"node {self.requested[name][0]}"):
                self.add_node(name, *self.requested[name])
        rank = {node: index for index, node in enumerate(self.network.sort_dependencies(roots))}
        order = sorted(self.vertices, key=lambda name: rank[self.vertices[name].node])
        return Dependencies(
            self.network, {name: self.vertices[name] for name in order}, roots, self.period
        )

    def request_vertex(self, node: str, x: int) -> str:
        """Returns the vertex name for `node` at index `x`, and queues the vertex if it is new."""
        name = f"{node}[x={x}]" if x else node
        if name not in self.requested:
            self.x_counts[node] += 1
            limits.MAX_X_INDEX_COUNT.check(self.x_counts[node])
            self.requested[name] = node, x
            self.worklist.append(name)
        return name

    def add_node(self, name: str, node_name: str, x: int) -> None:
        match node := self.network.nodes[node_name]:
            case InputNode():
                self.vertices[name] = Vertex(node_name, x, AnyOf(()))
            case DimRangeNode():
                source = self.request_vertex(node.source, x)
                term = Term(node.dim, (Summand(source, GuardedTimeMap(), 1.0, node.offset),))
                self.vertices[name] = Vertex(node_name, x, Computable(source, TimeMap()), (term,))
            case OutputNode():
                self.add_descriptor(name, node_name, x, node.input)
            case ComponentNode():
                self.add_component(name, node_name, x, node)

    def add_component(self, name: str, node_name: str, x: int, node: ComponentNode) -> None:
        formula = self.network.components[node.component].formula
        # Lowering and the back ends copy a formula for each vertex that applies it.
        self.size_quota.consume(formula.expanded_size)
        limits.MAX_ROW_VALUE_COUNT.check(formula.row_value_count)
        if node.component in self.used_components:
            self.weight_quota.consume(formula.weight_count)
        self.used_components.add(node.component)
        if formula.input is None:
            self.vertices[name] = Vertex(node_name, x, AllOf(()))
            return
        source = f"{name}:input"
        dependencies = formula.dependencies
        block_count = formula.output.dim // formula.output_dim
        self.add_descriptor(source, node_name, x // block_count, node.input)
        offsets = set(dependencies.required_offsets)
        for leaf in (
            leaf for segment in formula.segments for leaf in find_instances(segment.expr, Slice)
        ):
            if leaf.source is formula.input or leaf.shifts.any():
                offsets.update(leaf.shifts.tolist())
        if dependencies.any_of_offsets:
            max_offset = (
                self.lookahead if is_far_pooling(self.network, node_name) else FAR_POOLING_FRAMES
            )
            offsets = {offset for offset in dependencies.any_of_offsets if offset <= max_offset}
        self.read_quota.consume(limits.MAX_WINDOW_FRAMES.check(len(offsets)))
        rounded_time = TimeMap().append_steps(("round", dependencies.round_to))
        computable = {
            tap_offset: Computable(source, rounded_time.append_steps(("offset", tap_offset)))
            for tap_offset in sorted(offsets)
        }
        conditions: list[Condition] = [
            computable[offset] for offset in dependencies.required_offsets
        ]
        if dependencies.any_of_offsets:
            conditions += [
                InPhase(TimeMap(), dependencies.output_period, 0),
                AnyOf(tuple(computable.values())),
            ]
            self.period = math.lcm(self.period, dependencies.output_period, dependencies.round_to)
        taps = {
            offset: (
                source,
                GuardedTimeMap(
                    condition.time,
                    () if offset in dependencies.required_offsets else (Guard(name, condition),),
                ),
            )
            for offset, condition in computable.items()
        }
        self.vertices[name] = Vertex(node_name, x, AllOf(tuple(conditions)), taps=taps)

    def add_descriptor(self, name: str, node_name: str, x: int, descriptor: de.Descriptor) -> None:
        conditions, terms = [], []
        for term in de.get_terms(descriptor):
            condition, summands = self.resolve_descriptor(term, name, TimeMap(), x)
            conditions.append(condition)
            terms.append(Term(de.get_term_dim(term, self.network.dims), tuple(summands)))
        self.vertices[name] = Vertex(node_name, x, AllOf(tuple(conditions)), tuple(terms))

    def resolve_descriptor(
        self, descriptor: de.Descriptor, owner: str, time: TimeMap, x: int
    ) -> tuple[Condition, list[Summand]]:
        """Returns the computability condition of `descriptor`, and its value as guarded summands.

        `time` and `x` are the indexes at which the vertex `owner` reads it.
        """
        match descriptor:
            case de.NodeName():
                self.read_quota.consume(1)
                source = self.request_vertex(descriptor.name, x)
                limits.MAX_TIME_OFFSET.check(time.total_offset)
                return Computable(source, time), [Summand(source, GuardedTimeMap(time), 1.0)]
            case de.Const():
                self.read_quota.consume(1)
                self.size_quota.consume(descriptor.dim)
                return AllOf(()), [
                    Summand(None, GuardedTimeMap(), descriptor.value)
                ] if descriptor.value else []
            case de.Offset():
                time, x = time.append_steps(("offset", descriptor.t)), x + descriptor.x
            case de.Round():
                time = time.append_steps(("round", descriptor.period))
                self.period = math.lcm(self.period, descriptor.period)
            case de.ReplaceIndex():
                time, x = (
                    (time.append_steps(("fix", descriptor.value)), x)
                    if descriptor.variable == "t"
                    else (time, descriptor.value)
                )
        conditions, arg_summands = zip(
            *(self.resolve_descriptor(arg, owner, time, x) for arg in descriptor.args)
        )

        def add_guard(
            summands: list[Summand], condition: Condition, expected: bool
        ) -> Iterator[Summand]:
            # Each summand's guard tests all of the summands, so the cost is quadratic.
            self.read_quota.consume(len(summands) + len(summands) ** 2 // 20)
            for summand in summands:
                guards = (Guard(owner, condition, expected), *summand.time_map.guards)
                yield Summand(
                    summand.source, GuardedTimeMap(summand.time_map.time, guards), summand.scale
                )

        match descriptor:
            case de.Scale():
                return conditions[0], [
                    Summand(summand.source, summand.time_map, summand.scale * descriptor.scale)
                    for summand in arg_summands[0]
                ]
            case de.IfDefined():
                return AllOf(()), list(add_guard(arg_summands[0], conditions[0], True))
            case de.Failover():
                first = add_guard(arg_summands[0], conditions[0], True)
                return AnyOf(conditions), [
                    *first,
                    *add_guard(arg_summands[1], conditions[0], False),
                ]
            case de.Switch():
                self.period = math.lcm(self.period, len(arg_summands))
                phases = [
                    InPhase(time, len(arg_summands), index) for index in range(len(arg_summands))
                ]
                branches = [
                    summand
                    for branch, phase in zip(arg_summands, phases)
                    for summand in add_guard(branch, phase, True)
                ]
                return AnyOf(tuple(map(AllOf, zip(phases, conditions)))), branches
        return AllOf(conditions), [summand for branch in arg_summands for summand in branch]
