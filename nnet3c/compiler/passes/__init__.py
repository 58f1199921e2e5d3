"""Optimisations. Each is a pure function of a graph, and changes outputs only by rounding."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from nnet3c.compiler.graph import Graph
from nnet3c.compiler.passes.affine import fold_constants
from nnet3c.compiler.passes.forwarding import fold_scales, forward_copies
from nnet3c.compiler.passes.fusion import fuse_values
from nnet3c.compiler.passes.products import hoist_taps, merge_products
from nnet3c.network.network import require_name


def eliminate_dead_values(graph: Graph) -> Graph:
    """Removes the values that no output depends on."""
    return replace(graph, values={name: graph.values[name] for name in graph.find_live_values()})


_PIPELINE: list[tuple[str, Callable[[Graph], Graph]]] = [
    ("forward-copies", forward_copies),
    ("drop-unused", eliminate_dead_values),
    ("fuse", fuse_values),
    ("fold-scales", fold_scales),
    ("merge-products", merge_products),
    ("hoist", hoist_taps),
    ("drop-unused", eliminate_dead_values),
    ("fold-constants", fold_constants),
]
ZERO_STATE, REUSE_BUFFERS = "zero-state", "reuse-buffers"
"""The passes that run after loop detection, instead of on the graph."""
PASSES = (*dict(_PIPELINE), ZERO_STATE, REUSE_BUFFERS)


def validate_pass_names(names: Iterable[str]) -> tuple[str, ...]:
    names = (names,) if isinstance(names, str) else tuple(names)
    for name in names:
        require_name(name, PASSES, "pass")
    return names


def run_passes(graph: Graph, names: Iterable[str]) -> Iterator[tuple[str, Graph]]:
    """Yields (pass name, graph) before and after each pass in `names`, in fixed order."""
    yield "lowering", graph
    for name, run_pass in _PIPELINE:
        if name in names:
            graph = run_pass(graph)
            yield name, graph
