"""Copy propagation: reads data from its source instead of from a descriptor's or NoOp's copy."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Floats
from nnet3c.compiler.graph import Graph, Read, Value
from nnet3c.compiler.passes.affine import Affine, decompose_affine
from nnet3c.network import expressions as ex
from nnet3c.network.rows import ZEROS


def forward_copies(graph: Graph) -> Graph:
    """Propagates copies, constants and scalar multiples into readers. An `Append` becomes taps."""
    return _forward_reads(graph, through_vectors=False)


def fold_scales(graph: Graph) -> Graph:
    """Folds per-column scales and offsets, such as a batch norm, into the next MatMul."""
    return _forward_reads(graph, through_vectors=True)


def _forward_reads(graph: Graph, through_vectors: bool) -> Graph:
    values = dict(graph.values)

    def forward_expression(expr: ex.Expr) -> ex.Expr:
        if isinstance(expr, ex.MatMul):
            return _forward_taps(expr, values, through_vectors)
        read = expr.args[0] if ex.requires_leaf_args(expr) else expr
        if not isinstance(read, Read):
            return expr
        segments = _trace_read(read, values, through_vectors=False)
        (segment, _), *remaining = segments
        if remaining or segment.base is read:
            return expr
        if expr is read:
            return segment.to_expression(read.width)
        if segment.base is None:
            return expr
        return segment._replace(base=ex.replace_args(expr, [segment.base])).to_expression(
            expr.width
        )

    for name, value in values.items():
        values[name] = value.rewrite_expressions(
            lambda expr: ex.rewrite(
                expr,
                forward_expression,
                should_descend=lambda parent: not ex.requires_leaf_args(parent),
            )
        )
    return replace(graph, values=values)


def _forward_taps(matmul: ex.MatMul, values: Mapping[str, Value], through_vectors: bool) -> ex.Expr:
    taps: list[ex.Expr] = []
    weights: list[Floats] = []
    bias = np.zeros(matmul.width)
    with np.errstate(all="ignore"):
        for tap, matrix in zip(matmul.args, matmul.weights):
            assert isinstance(tap, Read)
            start = 0
            for (base, scale, offset), width in _trace_read(tap, values, through_vectors):
                block = matrix[:, start : start + width]
                start += width
                if offset.any():
                    bias += block @ np.broadcast_to(offset, width)
                if base is not None:
                    taps.append(base)
                    weights.append(block if np.all(scale == 1) else (block * scale).astype("f4"))
    if tuple(taps) == matmul.args or len(taps) > limits.MAX_OPERAND_COUNT.maximum:
        return matmul
    new_matmul = ex.MatMul(matmul.width, tuple(taps), tuple(weights)) if taps else None
    return Affine(new_matmul, offset=bias).to_expression(matmul.width)


def _trace_read(
    read: Read, values: Mapping[str, Value], through_vectors: bool
) -> list[tuple[Affine, int]]:
    """Returns `read` as consecutive column ranges, (Affine, width), traced to their first sources.

    With `through_vectors`, per-column scales and offsets are traced too.
    """
    column_ranges: list[tuple[Affine, int]] = []
    stack: list[tuple[Affine, int, frozenset[str]]] = [(Affine(read), read.width, frozenset())]
    while stack:
        outer, width, visited = stack.pop()
        base = outer.base
        segments = None
        if isinstance(base, Read) and base.source not in visited:  # Copies can form a cycle.
            segments = _resolve_copy(base, values[base.source], through_vectors)
        if not segments or not isinstance(base, Read):
            column_ranges.append((outer, width))
            continue
        end = width
        for inner, size in reversed(segments):
            scale, offset = (
                _slice_vector(vector, end - size, size) for vector in (outer.scale, outer.offset)
            )
            composition = Affine(inner.base, inner.scale * scale, inner.offset * scale + offset)
            stack.append((composition, size, visited | {base.source}))
            end -= size
        if len(column_ranges) + len(stack) > limits.MAX_OPERAND_COUNT.maximum:
            return [(Affine(read), read.width)]
    return column_ranges


def _slice_vector(vector: Floats, start: int, width: int) -> Floats:
    return vector if len(vector) == 1 else vector[start : start + width]


def _resolve_copy(
    read: Read, source: Value, through_vectors: bool
) -> list[tuple[Affine, int]] | None:
    """Returns one step of `_trace_read`, or None if `source` must be computed."""
    is_present = read.starts != ZEROS
    if (
        source.is_fixed
        or not is_present.any()
        or any(len(source_segment.starts) > 1 for source_segment in source.segments)
    ):
        return None
    first_column, end_column = (
        int(read.starts[is_present].min()),
        int(read.starts.max()) + read.width,
    )
    is_single_position = len(read.starts) == 1
    segments: list[tuple[Affine, int]] = []
    for source_segment in source.segments:
        segment_start = int(source_segment.starts[0])
        begin, end = (
            max(first_column, segment_start),
            min(end_column, segment_start + source_segment.width),
        )
        if begin >= end:
            continue
        base, scale, offset = decompose_affine(source_segment.expr)
        if not (is_single_position or (begin, end) == (first_column, end_column)):
            return None
        if offset.any() and not (is_single_position and read.is_unconditional):
            return None  # A read that is absent gives zeros, not the offset.
        width = end - begin if is_single_position else read.width
        if base is not None:
            if not isinstance(base, Read) or base.width != source_segment.width:
                return None
            if (len(scale) > 1 or offset.any()) and not (through_vectors and is_single_position):
                return None
            starts = np.where(
                is_present,
                read.starts + (begin - first_column) - segment_start + base.starts[0],
                ZEROS,
            )
            time_maps = tuple(
                time_map.compose_with(base.time_maps[0]) for time_map in read.time_maps
            )
            base = Read(width, (), base.source, starts, time_maps, read.map_indexes)
        scale, offset = (
            _slice_vector(vector, begin - segment_start, width) for vector in (scale, offset)
        )
        segments.append((Affine(base, scale, offset), width))
    return segments
