"""Operator fusion: computes a value inside its only reader, so that it is never stored."""

from dataclasses import replace

import numpy as np

from nnet3c.compiler.graph import Graph, Read, Value
from nnet3c.network import expressions as ex
from nnet3c.network.rows import RowSegment

MAX_EXPRESSION_SIZE = 64
MIN_POSITION_WIDTH = 8
_CHEAP_FUNCTIONS = ("add", "sub", "mul", "max", "gate")


def fuse_values(graph: Graph) -> Graph:
    """Fuses element-wise operations with the MatMul or element-wise operations that they read."""
    values, readers = dict(graph.values), graph.find_readers()
    for name in graph.find_live_values():
        candidates = list(dict.fromkeys(read.source for read in values[name].reads))
        for source in candidates:
            if source != name and readers[source] == {name}:
                if fused_value := _inline_value(source, values[source], values[name]):
                    values[name] = fused_value
                    for read in values[source].reads:
                        readers[read.source] = readers[read.source] - {source} | {name}
    return replace(graph, values=values)


def _inline_value(name: str, source: Value, reader: Value) -> Value | None:
    """Returns `reader` with value `name` inlined, or None if that is invalid or unprofitable."""
    reads = [read for read in reader.reads if read.source == name]
    reading_segments = [
        segment for segment in reader.segments if set(reads) & set(ex.walk(segment.expr))
    ]
    if (
        len(source.segments) != 1
        or len(reading_segments) != 1
        or len({read.key for read in reads}) != 1
    ):
        return None
    read, inner, outer = reads[0], source.segments[0], reading_segments[0]
    if not read.is_constant_offset or not _is_fusion_profitable(inner.expr, outer.expr, reads):
        return None
    inlined_expr = ex.rewrite(
        inner.expr,
        lambda node: node.compose_time_maps(read.time_maps[0]) if isinstance(node, Read) else node,
    )
    if read.width == inner.width == inlined_expr.width and np.array_equal(
        read.starts, inner.starts
    ):
        fused_value = replace(
            outer, expr=ex.rewrite(outer.expr, lambda node: inlined_expr if node in reads else node)
        )
    elif read.width == source.dim == outer.width and len(outer.starts) == 1:
        if (expr := _rewrite_per_position(outer.expr, inner, reads, inlined_expr)) is None:
            return None
        fused_value = RowSegment(outer.starts + inner.starts, inner.width, expr)
    else:
        return None
    return replace(
        reader,
        segments=tuple(fused_value if segment is outer else segment for segment in reader.segments),
    )


def _is_fusion_profitable(inner: ex.Expr, outer: ex.Expr, reads: list[Read]) -> bool:
    if any(ex.requires_leaf_args(node) and set(node.args) & set(reads) for node in ex.walk(outer)):
        return False
    inner_nodes, outer_nodes = (
        ex.walk(root, lambda node: not isinstance(node, ex.MatMul)) for root in (inner, outer)
    )
    matmul_count = sum(isinstance(expr, ex.MatMul) for expr in inner_nodes + outer_nodes)
    if len(inner_nodes) + len(outer_nodes) > MAX_EXPRESSION_SIZE or matmul_count > 1:
        return False
    if matmul_count:  # The epilogue runs on a tile of accumulators, with few free registers.
        (matmul,) = ex.find_instances(inner, ex.MatMul) + ex.find_instances(outer, ex.MatMul)
        is_broadcast = matmul in inner_nodes and reads[0].width < outer.width
        return all(map(_is_cheap, inner_nodes + outer_nodes)) and not is_broadcast
    # A reduction makes its kernel pass over the row again, which repeats what was fused.
    return not ex.find_instances(outer, ex.Reduce) or all(map(_is_cheap, inner_nodes))


def _is_cheap(expr: ex.Expr) -> bool:
    if isinstance(expr, ex.Apply):
        return expr.function in _CHEAP_FUNCTIONS
    return isinstance(expr, Read | ex.Constant | ex.MatMul)


def _rewrite_per_position(
    outer: ex.Expr, inner: RowSegment, reads: list[Read], inlined_expr: ex.Expr
) -> ex.Expr | None:
    """Returns the whole-row expression `outer` rewritten for each position of the segment `inner`.

    `inlined_expr` replaces `reads`. Returns None if `outer` differs between positions, or if
    positions are too narrow.
    """
    position_count, width = len(inner.starts), inner.width
    if inlined_expr.width != width or (
        width < MIN_POSITION_WIDTH and not ex.find_instances(inlined_expr, ex.MatMul)
    ):
        return None
    for expr in ex.walk(outer):
        if isinstance(expr, ex.Constant):
            if expr.width > 1 and np.any(
                expr.values.reshape(position_count, width) != expr.values[:width]
            ):
                return None
        elif not isinstance(expr, Read | ex.Apply):
            return None

    def rewrite_node(expr: ex.Expr) -> ex.Expr:
        if isinstance(expr, ex.Constant):
            return ex.constant(expr.values[:width])
        if isinstance(expr, Read) and expr not in reads:
            starts = expr.starts + inner.starts * (expr.width > 1)
            map_indexes = np.repeat(expr.map_indexes, position_count)
            return replace(
                expr, width=min(expr.width, width), starts=starts, map_indexes=map_indexes
            )
        return inlined_expr if expr in reads else expr

    return ex.rewrite(outer, rewrite_node)
