"""The kernels of small batches: state copies, row-wise work and direct multiplication.

Every sum is taken in an order that depends only on the widths, so a stream's bits do not depend
on the other streams of its batch.
"""

from itertools import groupby

from nnet3c.network import expressions as ex
from nnet3c.runtime.backends.cuda.expressions import (
    BoundExpression,
    ExpressionEmitter,
    ProductFormatter,
    emit_column_loop,
)
from nnet3c.runtime.backends.cuda.source import (
    BLOCK_SIZE,
    WARP_SIZE,
    KernelCode,
    Module,
    ceil_divide,
    emit_block,
    emit_unrolled_loop,
    round_up_to_power_of_two,
)
from nnet3c.runtime.backends.cuda.weights import Weights

TILE_ROWS, TILE_COLUMNS = 8, 4
"""A thread group's tile in the direct kernel: 32 sums, so that each lane finally holds one."""
MAX_SHARED_POINTERS = 4096
MAX_PACKS_IN_FLIGHT = 4
"""A thread loads this many packs before it stores any, to hide the memory latency."""


def emit_row_lookup(group_size: int, entry_count: int, row_count: str = "row_count") -> list[str]:
    """Threads beyond the last row repeat it and store nothing, as shuffles need whole warps."""
    return [
        f"const unsigned thread = blockIdx.x * {BLOCK_SIZE} + threadIdx.x;",
        f"const unsigned rank = thread % {group_size};",
        f"const bool is_out_of_range = thread / {group_size} >= {row_count} * stream_count;",
        f"const unsigned row = minimum(thread / {group_size}, {row_count} * stream_count - 1);",
        f"const Job job = jobs[row / ({row_count})];",
        f"const Entry* const entries = table + row % ({row_count}) * {entry_count};",
    ]


def emit_row_partition(
    width: int, lanes: int, body: list[str], targets: dict[str, str]
) -> tuple[int, list[str]]:
    """Returns the size of a thread group that covers a row exactly, and its code.

    `body` fills the pack `name[u]` for column `c`, which is then stored at `targets[name] + c`.
    """
    pack_count = width // lanes
    divisors = (n for n in range(MAX_PACKS_IN_FLIGHT, 1, -1) if pack_count % n == 0)
    unroll_count = next((n for n in divisors if pack_count >= n * WARP_SIZE), 1)
    group_size = pack_count // unroll_count
    column = f"const unsigned c = (rank + u * {group_size}) * {lanes};"
    stores = [f"store({target} + c, {name}[u]);" for name, target in targets.items()]
    return group_size, [
        *(f"Pack<float, {lanes}> {name}[{unroll_count}] = {{}};" for name in targets),
        *emit_unrolled_loop("u", unroll_count, [column, *body]),
        *emit_unrolled_loop("u", unroll_count, [column, *stores]),
    ]


def emit_tap_lookup(tap_widths: list[int]) -> list[str]:
    """Maps column `c` of the concatenated taps to column `tap_column` of tap number `tap`."""
    lines, first_tap, start = ["unsigned tap = 0, tap_column = 0;"], 0, 0
    for width, run in groupby(tap_widths):
        offset = f"(c - {start})"
        assignment = f"tap = {first_tap} + {offset} / {width}, tap_column = {offset} % {width};"
        lines.append(f"if (c >= {start}) {assignment}" if start else assignment)
        tap_count = len(list(run))
        first_tap, start = first_tap + tap_count, start + tap_count * width
    return lines


def generate_copy(module: Module, row_count: int) -> KernelCode:
    """Copies rows, whose widths are the kernel's parameters."""
    group_size = BLOCK_SIZE // 2
    lines = [
        *emit_row_lookup(group_size, 2),
        "if (is_out_of_range) return;",
        f"copy_row<{group_size}>(locate_row(job, entries), locate_row(job, entries + 1),",
        "    __float_as_int(parameters[row % row_count]), rank);",
    ]
    name = module.add_kernel("copy", BLOCK_SIZE, lines)
    return KernelCode(name, BLOCK_SIZE, row_count * group_size)


def generate_rowwise(
    module: Module,
    expression: BoundExpression,
    row_count: int,
    format_product: ProductFormatter | None = None,
) -> KernelCode:
    """Evaluates a whole expression, with its reductions, in one kernel."""
    emitter = ExpressionEmitter(expression, format_product)
    root, width = expression.root, expression.width
    lanes = min(expression.lanes, width)
    if reduced_widths := [expr.args[0].width for expr in ex.find_instances(root, ex.Reduce)]:
        pack_count = ceil_divide(max(width, *reduced_widths), expression.lanes)
        group_size = min(WARP_SIZE, round_up_to_power_of_two(pack_count))
        group_size = BLOCK_SIZE if pack_count > BLOCK_SIZE else group_size
        prologue = emitter.emit_prologue(group_size)
        body = [f"Pack<float, {lanes}> y;", *emitter.emit_columns(root, "c", lanes, "y.v[i] = {};")]
        loops = emit_column_loop(width, lanes, group_size, [*body, "store(out + c, y);"])
    else:
        prologue = emitter.emit_prologue()
        body = emitter.emit_columns(root, "c", lanes, "y[u].v[i] = {};")
        group_size, loops = emit_row_partition(width, lanes, body, {"y": "out"})
    lines = [
        *emit_row_lookup(group_size, expression.entry_count),
        *prologue,
        "if (is_out_of_range) return;",
        *loops,
    ]
    name = module.add_kernel("epilogue" if format_product else "rowwise", BLOCK_SIZE, lines)
    return KernelCode(name, BLOCK_SIZE, row_count * group_size)


def generate_direct_matmul(
    module: Module, expression: BoundExpression, weights: Weights, tap_lanes: int, row_count: int
) -> KernelCode:
    """A matrix multiplication and its epilogue, for few rows.

    Latency dominates it, so a group of threads splits the depth: each thread then makes a few
    loads, and there are blocks for much of the GPU.
    """
    tap_count, depth = len(weights.tap_widths), sum(weights.tap_widths)
    max_tile_rows = min(TILE_ROWS, MAX_SHARED_POINTERS // round_up_to_power_of_two(tap_count))
    tile_rows = min(max_tile_rows, round_up_to_power_of_two(row_count))
    group_size = round_up_to_power_of_two(ceil_divide(depth, 3 * tap_lanes))
    group_size = min(BLOCK_SIZE, max(WARP_SIZE, group_size))
    block_size, entry_count = max(group_size, BLOCK_SIZE // 2), expression.entry_count
    column_tile_count = ceil_divide(expression.width, block_size // group_size * TILE_COLUMNS)
    lanes_per_sum = WARP_SIZE // (tile_rows * TILE_COLUMNS)
    tap_row = f"minimum(first_row + i % {tile_rows}, row_count - 1)"
    tap_entry = f"{tap_row} * {entry_count} + {entry_count - tap_count} + i / {tile_rows}"
    emitter = ExpressionEmitter(expression, lambda _column, _lanes: "product")
    lines = [
        f"const unsigned tile_count = (row_count + {tile_rows - 1}) / {tile_rows};",
        f"const unsigned tile = blockIdx.x / {column_tile_count};",
        f"const unsigned first_row = tile % tile_count * {tile_rows};",
        f"const unsigned thread = blockIdx.x % {column_tile_count} * {block_size} + threadIdx.x;",
        f"const unsigned rank = thread % {group_size};",
        f"const unsigned first_column = thread / {group_size} * {TILE_COLUMNS};",
        "const Job job = jobs[tile / tile_count];",
        f"__shared__ const float* taps[{tap_count * tile_rows}];",
        f"for (unsigned i = threadIdx.x; i < {tap_count * tile_rows}; i += {block_size})",
        f"  taps[i] = locate_row(job, table + {tap_entry});",
        "__syncthreads();",
        *_emit_direct_sums(weights, tap_lanes, tile_rows, group_size),
        f"const unsigned sum_index = rank / {lanes_per_sum};",
        f"const unsigned row = first_row + sum_index / {TILE_COLUMNS};",
        f"const unsigned c = first_column + sum_index % {TILE_COLUMNS};",
        f"if (rank % {lanes_per_sum} || row >= row_count || c >= {expression.width}) return;",
        f"const Entry* const entries = table + row * {entry_count};",
        *emitter.emit_prologue(),
        *emitter.emit_columns(expression.root, "c", 1, "out[c] = {};"),
    ]
    name = module.add_kernel("direct", block_size, lines)
    blocks_per_stream = ceil_divide(row_count, tile_rows) * column_tile_count
    return KernelCode(name, block_size, blocks_per_stream * block_size)


def _emit_direct_sums(weights: Weights, lanes: int, tile_rows: int, group_size: int) -> list[str]:
    """Leaves one sum of the tile in `product`, in each thread of the group's first warp."""
    depth, (column_count, stride) = sum(weights.tap_widths), weights.matrix.shape
    weight_type, sum_count = weights.element_type, tile_rows * TILE_COLUMNS
    terms = emit_unrolled_loop("i", lanes, [f"sums[r * {TILE_COLUMNS} + j] += x.v[i] * w[j].v[i];"])
    row = [
        f"const auto x = load<{lanes}>(taps[tap * {tile_rows} + r] + tap_column);",
        *emit_unrolled_loop("j", TILE_COLUMNS, terms),
    ]
    step = [
        *emit_tap_lookup(weights.tap_widths),
        f"Pack<float, {lanes}> w[{TILE_COLUMNS}];",
        *emit_unrolled_loop(
            "j", TILE_COLUMNS, [f"w[j] = load<{lanes}>(panel + j * {stride} + c);"]
        ),
        *emit_unrolled_loop("r", tile_rows, row),
    ]
    add_warp = [f"product.v[0] += warp_sums[threadIdx.x + (w + 1) * {WARP_SIZE}];"]
    sum_over_warps = [
        f"__shared__ float warp_sums[{BLOCK_SIZE}];",
        "warp_sums[threadIdx.x] = product.v[0];",
        "__syncthreads();",
        f"if (rank >= {WARP_SIZE}) return;",
        *emit_unrolled_loop("w", group_size // WARP_SIZE - 1, add_warp),
    ]
    return [
        f"const {weight_type}* const panel = (const {weight_type}*)buffer",
        f"    + minimum(first_column, {column_count - TILE_COLUMNS}) * {stride}ull;",
        f"float sums[{sum_count}] = {{}};",
        "#pragma unroll 4",
        *emit_block(
            f"for (unsigned start = 0; start < {depth}; start += {group_size * lanes})",
            [f"const unsigned c = start + rank * {lanes};", *emit_block(f"if (c < {depth})", step)],
        ),
        f"Pack<float, 1> product{{reduce_scatter<{sum_count}>(sums)}};",
        *sum_over_warps * (group_size > WARP_SIZE),
    ]
