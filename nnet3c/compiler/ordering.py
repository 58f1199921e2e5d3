"""Sorts a dependency graph topologically, with each recurrence as one component."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnet3c.compiler.times import Use


@dataclass(frozen=True, slots=True)
class StronglyConnectedComponent:
    names: tuple[str, ...]
    is_recurrent: bool


def find_strongly_connected_components(
    uses: Mapping[str, Sequence[Use]],
) -> list[StronglyConnectedComponent]:
    """Returns the components of `uses`, sources first and otherwise in the order of `uses`."""
    rank = {name: index for index, name in enumerate(uses)}
    if all(rank[source] < rank[name] for name in uses for source, _ in uses[name]):
        return [StronglyConnectedComponent((name,), False) for name in uses]
    import networkx as nx  # noqa: PLC0415 - the import takes a sixth of a short run

    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(uses)
    graph.add_edges_from((source, name) for name in uses for source, _ in uses[name])
    condensation = nx.condensation(graph)
    members = {
        node: sorted(condensation.nodes[node]["members"], key=rank.__getitem__)
        for node in condensation
    }
    order = nx.lexicographical_topological_sort(
        condensation, key=lambda node: rank[members[node][0]]
    )
    return [
        StronglyConnectedComponent(
            tuple(names), len(names) > 1 or graph.has_edge(names[0], names[0])
        )
        for names in map(members.__getitem__, order)
    ]


def has_cycle_in_direction(
    scc: StronglyConnectedComponent, uses: Mapping[str, Sequence[Use]], sign: int
) -> bool:
    """Returns whether a cycle in `scc` reads its own future (`sign` 1) or past (`sign` -1)."""
    import networkx as nx  # noqa: PLC0415 - as above

    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph()
    members = set(scc.names)
    for name in scc.names:
        for source, time_map in uses[name]:
            if source in members and not time_map.time.is_fixed:
                graph.add_edge(name, source, weight=-sign * time_map.time.total_offset)
    return bool(graph) and bool(nx.negative_edge_cycle(graph))
