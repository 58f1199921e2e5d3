"""Passes that reduce the number of multiplications, or batch them over more rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Floats
from nnet3c.compiler.graph import Graph, Read, Value
from nnet3c.compiler.ordering import find_strongly_connected_components
from nnet3c.compiler.passes.affine import Affine, decompose_affine
from nnet3c.compiler.times import GuardedTimeMap, TimeMap
from nnet3c.network import expressions as ex

type Tap = tuple[Read, Floats]


def _get_taps(matmul: ex.MatMul) -> list[Tap]:
    return [
        (tap, matrix) for tap, matrix in zip(matmul.args, matmul.weights) if isinstance(tap, Read)
    ]


def _create_matmul(taps: Iterable[Tap]) -> ex.MatMul:
    """Returns the MatMul over `taps`, with taps that read the same data merged."""
    merged: dict[object, Tap] = {}
    for read, weights in taps:
        merged[read.key] = read, weights + merged[read.key][1] if read.key in merged else weights
    reads, matrices = zip(*merged.values())
    return ex.MatMul(len(matrices[0]), reads, matrices)


def _rewrite_matmuls(value: Value, transform: Callable[[ex.MatMul], ex.Expr]) -> Value:
    """Returns `value` with `transform` applied to each MatMul that has a single position."""

    def rewrite_node(expr: ex.Expr) -> ex.Expr:
        if isinstance(expr, ex.MatMul) and len(_get_taps(expr)[0][0].starts) == 1:
            return transform(expr)
        return expr

    return value.rewrite_expressions(lambda expr: ex.rewrite(expr, rewrite_node))


def merge_products(graph: Graph) -> Graph:
    """Merges adjacent linear maps where the merged map needs fewer multiplications."""
    values, readers = dict(graph.values), graph.find_readers()
    for name in graph.find_live_values():

        def merge_sources(matmul: ex.MatMul, name: str = name) -> ex.Expr:
            other_sources = {read.source for read in values[name].reads if read not in matmul.args}
            bias = np.zeros(matmul.width)
            for source in dict.fromkeys(read.source for read, _ in _get_taps(matmul)):
                if readers[source] == {name} and source != name and source not in other_sources:
                    if merged := _merge_matmul(matmul, source, values[source]):
                        matmul, bias = merged[0], bias + merged[1]
                        for read in values[source].reads:
                            readers[read.source] = readers[read.source] - {source} | {name}
            return Affine(matmul, offset=bias).to_expression(matmul.width)

        values[name] = _rewrite_matmuls(values[name], merge_sources)
    return replace(graph, values=values)


def _merge_matmul(outer: ex.MatMul, name: str, source: Value) -> tuple[ex.MatMul, Floats] | None:
    """Returns `outer` with the linear value `name` merged into it, and the resulting bias.

    Returns None if `source` is not linear or if merging is unprofitable.
    """
    if len(source.segments) != 1 or len(source.segments[0].starts) != 1:
        return None
    inner, scale, offset = decompose_affine(source.segments[0].expr)
    source_taps = [(read, weights) for read, weights in _get_taps(outer) if read.source == name]
    if not isinstance(inner, ex.MatMul) or not all(
        read.is_constant_offset for read, _ in source_taps
    ):
        return None
    if len(outer.args) + len(source_taps) * len(inner.args) > limits.MAX_OPERAND_COUNT.maximum:
        return None
    composed_map = (
        tap.compose_time_maps(read.time_maps[0])
        for read, _ in source_taps
        for tap, _ in _get_taps(inner)
    )
    reads = {read.key: read for read in composed_map}
    unmerged_cost = sum(matrix.size for matrix in inner.weights) + sum(
        weights.size for _, weights in source_taps
    )
    if outer.width * sum(read.width for read in reads.values()) >= unmerged_cost:
        return None
    taps = [(read, weights) for read, weights in _get_taps(outer) if read.source != name]
    bias = np.zeros(outer.width)
    with np.errstate(all="ignore"):
        for read, weights in source_taps:
            columns = slice(int(read.starts[0]), int(read.starts[0]) + read.width)
            bias += weights @ np.broadcast_to(offset, inner.width)[columns]
            scaled_weights = weights * np.broadcast_to(scale, inner.width)[columns]
            for tap, matrix in _get_taps(inner):
                taps.append(
                    (
                        tap.compose_time_maps(read.time_maps[0]),
                        (scaled_weights @ matrix[columns]).astype("f4"),
                    )
                )
        return _create_matmul(taps), bias


def hoist_taps(graph: Graph) -> Graph:
    """Moves taps that change slowly, or do not depend on the recurrence, into separate MatMuls.

    An i-vector's term is then computed once per chunk, and an LSTM's input term for all time steps
    at once.
    """
    live_uses = {name: graph.values[name].uses for name in graph.find_live_values()}
    cycles = {
        member: set(scc.names)
        for scc in find_strongly_connected_components(live_uses)
        if scc.is_recurrent
        for member in scc.names
    }
    values: dict[str, Value] = {}
    for name in live_uses:

        def split_matmul(matmul: ex.MatMul, name: str = name) -> ex.Expr:
            kept_taps: list[Tap] = []
            hoisted_taps: dict[TimeMap, list[Tap]] = defaultdict(list)
            for read, weights in _get_taps(matmul):
                (time_map,) = read.time_maps
                if not time_map.time.is_shift and not time_map.guards:
                    hoisted_taps[time_map.time].append(
                        (replace(read, time_maps=(GuardedTimeMap(),)), weights)
                    )
                elif name in cycles and read.source not in cycles[name]:
                    hoisted_taps[TimeMap()].append((read, weights))
                else:
                    kept_taps.append((read, weights))
            if not hoisted_taps:
                return matmul
            terms: list[ex.Expr] = [_create_matmul(kept_taps)] if kept_taps else []
            for time, taps in hoisted_taps.items():
                hoisted_name = f"{name}:hoisted"
                while hoisted_name in values:
                    hoisted_name += "'"
                values[hoisted_name] = Value.from_expression(
                    _create_matmul(taps), is_fixed=time.is_fixed
                )
                terms.append(Read.from_columns(hoisted_name, 0, matmul.width, GuardedTimeMap(time)))
            return ex.combine_terms("add", terms)

        values[name] = _rewrite_matmuls(graph.values[name], split_matmul)
    return replace(graph, values=values)
