"""The kernels around a cuBLAS call: one gathers its taps, and one runs its epilogue."""

from nnet3c.runtime.backends.cuda.expressions import BoundExpression
from nnet3c.runtime.backends.cuda.kernels import (
    emit_row_lookup,
    emit_row_partition,
    emit_tap_lookup,
    generate_rowwise,
)
from nnet3c.runtime.backends.cuda.source import (
    BLOCK_SIZE,
    KernelCode,
    Module,
    emit_block,
    format_float,
)
from nnet3c.runtime.backends.cuda.weights import Weights

FLOAT16_SUM_SCALE = 2.0**-14
"""Keeps the sums that cuBLAS stores in float16 near the middle of that type's range."""


def generate_gather(
    module: Module,
    expression: BoundExpression,
    weights: Weights,
    tap_lanes: int,
    row_count: int,
    is_paired: bool,
) -> KernelCode:
    """Gathers all streams' taps into the matrix that cuBLAS reads, or into three if `is_paired`."""
    tap_widths, entry_count = weights.tap_widths, expression.entry_count
    first_tap = entry_count - len(tap_widths)
    padded_depth = (weights.paired_matrices if is_paired else weights.matrix).shape[-1]

    def format_load(entry: object, column: str) -> str:
        return f"load<{tap_lanes}>(locate_row(job, entries + {entry}) + {column})"

    if is_paired:
        depth, rows_per_group = tap_widths[0], 2
        body = [
            f"middle[u] = {format_load(first_tap + 1, 'c')};",
            f"before[u] = add({format_load(first_tap, 'c')}, middle[u], -1);",
            f"after[u] = add({format_load(entry_count + first_tap + 1, 'c')}, middle[u], -1);",
        ]
        targets = {"before": "out", "after": "out + plane", "middle": "out + 2 * plane"}
    else:
        depth, rows_per_group = sum(tap_widths), 1
        load = f"x[u] = {format_load(f'{first_tap} + tap', 'tap_column')};"
        body, targets = [*emit_tap_lookup(tap_widths), load], {"x": "out"}
    body = emit_block(f"if (c < {depth})", body)
    group_size, loops = emit_row_partition(padded_depth, tap_lanes, body, targets)
    rows = f"row_count / {rows_per_group}"
    lines = [
        *emit_row_lookup(group_size, rows_per_group * entry_count, rows),
        f"auto* const out = ({weights.element_type}*)buffer + row * {padded_depth}ull;",
        f"const auto plane = {rows} * stream_count * {padded_depth}ull;",
        "if (is_out_of_range) return;",
        *loops,
    ]
    name = module.add_kernel("gather", BLOCK_SIZE, lines)
    return KernelCode(name, BLOCK_SIZE, row_count // rows_per_group * group_size)


def generate_epilogue(
    module: Module, expression: BoundExpression, weights: Weights, row_count: int, is_paired: bool
) -> KernelCode:
    """Evaluates `expression` on the sums that cuBLAS has stored, and scatters the rows."""

    def format_sums(column: str, lanes: int) -> str:
        def format_load(row: str) -> str:
            start = f"(const {weights.element_type}*)buffer + ({row}) * {len(weights.matrix)}ull"
            return f"load<{lanes}>({start} + {column})"

        if is_paired:
            own_term = format_load("row % 2 * (row_count / 2 * stream_count) + row / 2")
            return f"add({own_term}, {format_load('row_count * stream_count + row / 2')})"
        if weights.is_float16:
            scale = format_float(1 / FLOAT16_SUM_SCALE)
            return f"add(Pack<float, {lanes}>{{}}, {format_load('row')}, {scale})"
        return format_load("row")

    return generate_rowwise(module, expression, row_count, format_sums)
