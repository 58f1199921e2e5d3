"""Lowers a network to an unoptimised graph, with one value for each descriptor and stage."""

from dataclasses import replace

import numpy as np

from nnet3c.compiler.dependencies import Dependencies, Summand, Term, Vertex
from nnet3c.compiler.graph import Graph, Read, Value
from nnet3c.compiler.times import GuardedTimeMap
from nnet3c.network import ComponentNode
from nnet3c.network import expressions as ex
from nnet3c.network.components import Formula
from nnet3c.network.rows import Rows, RowSegment, Slice, sort_stages


def lower_network(dependencies: Dependencies) -> Graph:
    network = dependencies.network
    values: dict[str, Value] = {}
    for name, vertex in dependencies.vertices.items():
        node = network.nodes[vertex.node]
        if vertex.terms:
            values[name] = _lower_descriptor(name, vertex.terms, values, dependencies)
        elif isinstance(node, ComponentNode):
            values |= _lower_component(name, vertex, network.components[node.component].formula)
        else:
            values[name] = Value(network.dims[vertex.node])
    return Graph(values, dependencies.outputs)


def _lower_descriptor(
    name: str, terms: tuple[Term, ...], values: dict[str, Value], dependencies: Dependencies
) -> Value:
    """Returns the value of the descriptor `name`, and adds its auxiliary values to `values`."""

    def store_value(suffix: str, expr: ex.Expr) -> Read:
        values[f"{name}:{suffix}"] = Value.from_expression(expr)
        return Read.from_columns(f"{name}:{suffix}", 0, expr.width)

    def lower_summand(summand: Summand, dim: int) -> ex.Expr:
        if summand.source is None:
            constant = ex.constant(np.full(dim, summand.scale))
            return (
                store_value(f"const{len(values)}", constant).compose_time_maps(summand.time_map)
                if summand.time_map.guards
                else constant
            )
        source = summand.source
        if (
            summand.time_map.time.is_fixed
        ):  # Copy the frame, which outlives the source's other rows.
            source = f"{source}:at{summand.time_map.time(0)}"
            source_dim = dependencies.network.dims[dependencies.vertices[summand.source].node]
            values[source] = Value.from_expression(
                Read.from_columns(summand.source, 0, source_dim), is_fixed=True
            )
        read = Read.from_columns(source, summand.start, dim, summand.time_map)
        return read if summand.scale == 1 else read * summand.scale

    segments = []
    start = 0
    for index, term in enumerate(terms):
        summands = [lower_summand(summand, term.dim) for summand in term.summands]
        expr = ex.combine_terms("add", summands) if summands else ex.constant(np.zeros(term.dim))
        if len(terms) > 1 and len(summands) > 1:
            expr = store_value(f"term{index}", expr)
        segments.append(RowSegment(np.array([start]), term.dim, expr))
        start += term.dim
    return Value(start, tuple(segments))


def _lower_component(name: str, vertex: Vertex, formula: Formula) -> dict[str, Value]:
    """Returns the values that compute `formula` for the vertex `name`, one for each stage."""
    stages = sort_stages(formula.output)
    names: dict[Rows | None, str] = {
        rows: f"{name}:{index + 1}" for index, rows in enumerate(stages)
    }
    names[formula.input] = f"{name}:input"
    if not formula.distributed_dim:
        names[formula.output] = name
    pools_over_time = bool(formula.dependencies.any_of_offsets)

    def lower_leaf(leaf: ex.Expr, is_summed: bool) -> ex.Expr:
        if not isinstance(leaf, Slice):
            return leaf
        if not (is_summed if pools_over_time else leaf.source is formula.input):
            map_indexes = np.zeros(len(leaf.starts), np.int64)
            return Read(
                leaf.width, (), names[leaf.source], leaf.starts, (GuardedTimeMap(),), map_indexes
            )
        is_in_range = leaf.shifts <= max(vertex.taps)  # Far pooling is truncated.
        shifts, map_indexes = np.unique(leaf.shifts[is_in_range], return_inverse=True)
        time_maps = tuple(vertex.taps[shift][1] for shift in shifts.tolist())
        return Read(
            leaf.width, (), names[leaf.source], leaf.starts[is_in_range], time_maps, map_indexes
        )

    def lower_segment(segment: RowSegment) -> RowSegment:
        summed_leaves = {row_sum.args[0] for row_sum in ex.find_instances(segment.expr, ex.SumRows)}
        return replace(
            segment,
            expr=ex.rewrite(segment.expr, lambda leaf: lower_leaf(leaf, leaf in summed_leaves)),
        )

    values = {
        names[rows]: Value(rows.dim, tuple(map(lower_segment, rows.segments))) for rows in stages
    }
    if formula.distributed_dim:
        start = vertex.x * formula.distributed_dim % formula.output.dim
        values[name] = Value.from_expression(
            Read.from_columns(names[formula.output], start, formula.distributed_dim)
        )
    return values
