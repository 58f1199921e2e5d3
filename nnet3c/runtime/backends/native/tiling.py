"""Chooses the algorithm and tile shape of a matrix multiplication, with a cost model of a core."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from nnet3c.arrays import Ints
from nnet3c.runtime.backends.native.fast_fir import OUTPUT_COUNTS, FastFirGemm
from nnet3c.runtime.backends.native.gemm import GemmAlgorithm
from nnet3c.runtime.backends.native.int8 import Int8Gemm
from nnet3c.runtime.backends.native.target import Target
from nnet3c.runtime.precision import Precision

MAX_TILE_ROWS = 8
"""Each row's pointer needs a general-purpose register."""
MAX_PANEL_VECTORS = 4
FMA_LATENCY = 4
L2_BYTES_PER_CYCLE, L3_BYTES_PER_CYCLE = 32, 24
TILE_OVERHEAD_CYCLES = 30
"""The cycles to call a tile function and load its pointers."""


@dataclass(frozen=True)
class Tiling:
    algorithm: GemmAlgorithm
    column_count: int
    vector_count: int
    """The width of a panel, in vectors. The last panel may be narrower."""

    @property
    def panel_width(self) -> int:
        return self.vector_count * self.algorithm.target.lane_count

    @property
    def panel_count(self) -> int:
        return -(-self.column_count // self.panel_width)

    @property
    def last_panel_width(self) -> int:
        return self.column_count - (self.panel_count - 1) * self.panel_width

    @property
    def weight_bytes(self) -> int:
        algorithm = self.algorithm
        return (
            self.column_count
            * sum(algorithm.depths)
            * algorithm.load_count
            * algorithm.vector_bytes
            // algorithm.target.lane_count
        )

    @property
    def max_row_count(self) -> int:
        algorithm = self.algorithm
        free_register_count = algorithm.target.register_count - algorithm.count_reserved_registers(
            self.vector_count
        )
        return min(
            MAX_TILE_ROWS, free_register_count // (self.vector_count * algorithm.accumulator_count)
        )

    @lru_cache(4096)  # noqa: B019 - a tiling holds no weights
    def estimate_cycles(self, row_count: int) -> float:
        """Returns the cycles for `row_count` rows of all panels, at two FMAs or loads a cycle."""
        algorithm = self.algorithm

        def estimate_tile_cycles(vector_count: int) -> float:
            fma_count = row_count * algorithm.accumulator_count * vector_count
            load_count = (
                row_count * algorithm.accumulator_count + 2 * vector_count * algorithm.load_count
            )  # With prefetches.
            addition_count = (
                vector_count * (algorithm.accumulator_count - 2) * (algorithm.load_count - 1)
            )
            fetch_cycles = (
                vector_count * algorithm.load_count * algorithm.vector_bytes / L2_BYTES_PER_CYCLE
            )
            step_cycles = (
                max(fma_count / 2, load_count / 2, fetch_cycles, FMA_LATENCY)
                + (load_count + addition_count) / 8
            )
            return sum(algorithm.depths) * step_cycles + 2 * fma_count + TILE_OVERHEAD_CYCLES

        last_vector_count = -(-self.last_panel_width // algorithm.target.lane_count)
        staging_cycles = row_count * algorithm.staged_bytes / 64 * algorithm.accumulator_count / 2
        return (
            (self.panel_count - 1) * estimate_tile_cycles(self.vector_count)
            + estimate_tile_cycles(last_vector_count)
            + staging_cycles
        )

    def choose_tile_sizes(
        self, row_count: int, sizes: tuple[int, ...] = ()
    ) -> tuple[float, tuple[int, ...]]:
        """Returns the cycles and sizes of the cheapest tiles, from `sizes`, for `row_count` rows.

        The last tile may extend past the last row. For a large `row_count`, repeated full tiles are
        listed once.
        """
        return _choose_tile_sizes(self, row_count, sizes or tuple(range(self.max_row_count, 0, -1)))


@lru_cache(4096)
def _choose_tile_sizes(
    tiling: Tiling, row_count: int, sizes: tuple[int, ...]
) -> tuple[float, tuple[int, ...]]:
    if row_count <= 0:
        return 0.0, ()
    full_tile_count = row_count // sizes[0] - 2
    if full_tile_count > 0:
        cycles, tile_sizes = _choose_tile_sizes(
            tiling, row_count - full_tile_count * sizes[0], sizes
        )
        return cycles + full_tile_count * tiling.estimate_cycles(sizes[0]), (sizes[0], *tile_sizes)
    candidates = ((size, _choose_tile_sizes(tiling, row_count - size, sizes)) for size in sizes)
    # Ties go to fewer distinct sizes, which need less code.
    return min(
        (
            (tiling.estimate_cycles(size) + cycles, (size, *tile_sizes))
            for size, (cycles, tile_sizes) in candidates
        ),
        key=lambda candidate: (round(candidate[0]), len(set(candidate[1])), -candidate[1][0]),
    )


def choose_tiling(
    target: Target, precision: Precision, column_count: int, tap_widths: tuple[int, ...], taps: Ints
) -> Tiling:
    """Returns the cheapest tiling for `taps`, the [row, tap] entries of a typical instruction."""
    candidates = []
    for algorithm in _list_algorithms(target, precision, tap_widths):
        row_count = len(algorithm.build_table(taps[:, :0], taps))
        for vector_count in range(
            1, min(MAX_PANEL_VECTORS, -(-column_count // target.lane_count)) + 1
        ):
            tiling = Tiling(algorithm, column_count, vector_count)
            if tiling.max_row_count > 0:
                batch_cycles = (
                    row_count * tiling.estimate_cycles(tiling.max_row_count) / tiling.max_row_count
                )
                single_stream_cycles, tile_sizes = tiling.choose_tile_sizes(row_count)
                # The first pass over a panel is bound by the L3 cache's bandwidth.
                stall_cycles = max(
                    0,
                    tiling.weight_bytes / L3_BYTES_PER_CYCLE
                    - tiling.estimate_cycles(tile_sizes[0]),
                )
                candidates.append(
                    (single_stream_cycles + stall_cycles / 2 + batch_cycles / 4, tiling)
                )
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _list_algorithms(
    target: Target, precision: Precision, widths: tuple[int, ...]
) -> Iterator[GemmAlgorithm]:
    if precision == "int8":
        yield Int8Gemm(target, precision, widths)
        return
    yield GemmAlgorithm(target, precision, widths)
    for lag_count, output_counts in OUTPUT_COUNTS.items():
        if widths == widths[: len(widths) // lag_count] * lag_count:
            yield from (
                FastFirGemm(target, precision, widths, lag_count, output_count)
                for output_count in output_counts
            )
