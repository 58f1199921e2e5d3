"""Attributes a network's look-ahead, and its dependence on the chunk size, to layers."""

from nnet3c.compiler.optional_future import find_chunk_dependent_nodes, find_plan_dependencies
from nnet3c.compiler.streaming import StreamPlan
from nnet3c.compiler.timeline import format_node_names, get_node_name
from nnet3c.compiler.times import InPhase
from nnet3c.network.conventions import IVECTOR


def compute_layer_lookahead(plan: StreamPlan) -> list[tuple[str, int]]:
    """Returns each layer's offset on the path of required reads with the most look-ahead."""
    dependencies = find_plan_dependencies(plan)
    paths: dict[str, list[tuple[str, int]]] = {}

    def sum_offsets(path: list[tuple[str, int]]) -> int:
        return sum(offset for _, offset in path)

    for name in (name for component in dependencies.sccs for name in component.names):
        candidate_paths = []
        for source, time_map in dependencies.uses[name]:
            is_required = all(isinstance(guard.condition, InPhase) for guard in time_map.guards)
            if source in paths and is_required and not time_map.time.is_fixed:
                edge = (
                    [(get_node_name(name), time_map.time.total_offset)]
                    if time_map.time.total_offset
                    else []
                )
                candidate_paths.append(paths[source] + edge)
        if candidate_paths or (name in plan.requests[0].inputs and name != IVECTOR):
            paths[name] = max(candidate_paths, key=sum_offsets, default=[])
    return max((paths.get(name, []) for name in dependencies.outputs.values()), key=sum_offsets)


def describe_chunk_size_effects(plan: StreamPlan) -> list[str]:
    """Returns the reasons why results depend on the chunk size. `plan` has the smallest size."""
    effects = []
    if IVECTOR in find_plan_dependencies(plan).vertices:
        effects.append(
            "Each chunk takes one i-vector, so longer chunks follow online ones more coarsely."
        )
    if names := find_chunk_dependent_nodes(plan):
        effects.append(
            f"Optional future frames are used only if they have arrived, "
            f"in {format_node_names(names)}."
        )
    return effects
