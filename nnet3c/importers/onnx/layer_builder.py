"""Adds tensor operations to a Network, reading operands in place through their index maps."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Floats, Ints
from nnet3c.errors import Error
from nnet3c.importers.onnx.length_samples import DECLARED_INDEX, Array
from nnet3c.importers.onnx.tensors import (
    Tensor,
    find_block_width,
    find_contiguous_entries,
    find_memory_order,
    find_runs,
    flatten_axes,
    reduce_shape,
)
from nnet3c.importers.onnx.time_views import TimeViewBuilder, ViewReader
from nnet3c.network import expressions as ex
from nnet3c.network.rows import ZEROS, Rows, RowSegment

type Operand = Tensor | Array
MAX_CONSTANT_GROUPS = 16
"""An element-wise layer copies its input if it has more groups of constants than this."""
MAX_REDUCTION_TERMS = 128
"""A reduction copies its input if it has more non-contiguous terms than this."""
MIN_RUN_LENGTH = 8
"""A matrix multiplication copies its input if the mean run length is below this."""


class LayerBuilder(TimeViewBuilder):
    def apply_elementwise(self, function: Callable[..., ex.Expr], *operands: Operand) -> Tensor:
        """Applies `function` to `operands`, with ONNX broadcasting.

        At least one operand must be streamed.
        """
        rank = max(
            operand.rank if isinstance(operand, Tensor) else operand.ndim for operand in operands
        )
        self.budget.record_computed(
            sum(x.index_map.size for x in operands if isinstance(x, Tensor)) // 4
        )
        tensors = self.align_tensors(
            [x.expand_to_rank(rank) for x in operands if isinstance(x, Tensor)]
        )
        constants = [
            self.collapse_time_axis(constant, tensors[0])
            for constant in operands
            if not isinstance(constant, Tensor)
        ]
        shape = np.broadcast_shapes(
            *(x.index_map.shape for x in tensors), *(constant.shape for constant in constants)
        )
        size = limits.MAX_DIM.check(int(np.prod(shape, dtype=object)))
        self.budget.record_computed(size * len(constants) + size * len(tensors) // 4)
        indexes = [np.broadcast_to(x.index_map, shape).ravel() for x in tensors]
        order = find_memory_order(max(indexes, key=lambda index: len(np.unique(index))))
        vectors = [
            np.broadcast_to(constant, shape).ravel()[order].astype(np.float64)
            for constant in constants
        ]
        partition = _BlockPartition.from_operands([index[order] for index in indexes], vectors)
        if (
            partition.width < min(size, self.MIN_BLOCK_WIDTH)
            or len(partition.groups) > MAX_CONSTANT_GROUPS
        ):
            broadcast = (
                x.with_index_map(index.reshape(shape)) for x, index in zip(tensors, indexes)
            )
            tensors = self.align_tensors(
                x
                if _find_max_block_width(x.index_map.ravel()[order]) == size
                else self.reorder_columns(x, order)
                for x in broadcast
            )
            partition = _BlockPartition.from_operands(
                [x.index_map.ravel()[order] for x in tensors], vectors
            )

        def build_segment(reader: ViewReader, group: Ints) -> RowSegment:
            reads = (reader.read_blocks(index[group]) for index in partition.indexes)
            values = (
                ex.constant(_compress_constant(vector[group[0]])) for vector in partition.vectors
            )
            y = function(*(next(reads if isinstance(x, Tensor) else values) for x in operands))
            return RowSegment(
                group * partition.width,
                partition.width,
                y if y.width == partition.width else y * np.ones(partition.width),
            )

        view = self.emit_node(
            tensors[0].view,
            lambda reader: Rows(
                size, tuple(build_segment(reader, group) for group in partition.groups)
            ),
        )
        return Tensor(view, np.argsort(order).reshape(shape), tensors[0].time_axis)

    def collapse_time_axis(self, constant: Array, x: Tensor) -> Array:
        """Returns `constant` with the rank of `x` and size 1 along the time axis."""
        constant = constant.reshape((1,) * (x.rank - constant.ndim) + constant.shape)
        if constant.shape[x.time_axis] == 1:
            return constant
        first = constant.take([0], x.time_axis)
        if constant.shape[x.time_axis] != x.view.row_counts[DECLARED_INDEX] or np.any(
            constant != first
        ):
            raise Error(
                f"A constant of shape {constant.shape} has a value for each frame along axis "
                f"{x.time_axis}; expected size 1 on that axis."
            )
        return first

    def make_contiguous(self, x: Tensor, axes: Sequence[int], single_run: bool = False) -> Tensor:
        """Returns `x`, copied if necessary so that the elements along `axes` form long runs.

        With `single_run`, they form exactly one run.
        """
        matrix = flatten_axes(x.index_map, axes)
        max_run_count = (
            1 if single_run else min(max(1, matrix.shape[1] // MIN_RUN_LENGTH), MAX_REDUCTION_TERMS)
        )
        if len(find_runs(matrix)) <= max_run_count:
            return x
        return self.reorder_columns(
            x, flatten_axes(np.arange(x.index_map.size).reshape(x.index_map.shape), axes).ravel()
        )

    def apply_along_axes(
        self,
        function: Callable[[ex.Expr], ex.Expr],
        x: Tensor,
        axes: Sequence[int],
        reduces: bool = False,
    ) -> Tensor:
        """Applies `function` to the elements of `x` along `axes`, passed as columns in any order.

        With `reduces`, those axes have size 1 in the result.
        """
        x = self.make_contiguous(self.materialize_padding(x), axes, single_run=True)
        (columns,) = find_runs(matrix := flatten_axes(x.index_map, axes))
        starts = matrix[:, columns[0]]
        positions = np.argsort(starts, kind="stable")
        shape = reduce_shape(x.index_map.shape, axes) if reduces else x.index_map.shape
        output_indexes = flatten_axes(np.arange(np.prod(shape)).reshape(shape), axes)[positions]
        output_indexes = output_indexes if reduces else output_indexes[:, columns]

        def compute(reader: ViewReader) -> Rows:
            y = function(reader.read_columns(starts[positions], len(columns)))
            return Rows(
                output_indexes.size,
                (RowSegment(np.arange(0, output_indexes.size, y.width), y.width, y),),
            )

        return Tensor(
            self.emit_node(x.view, compute),
            np.argsort(output_indexes.ravel()).reshape(shape),
            x.time_axis,
        )

    def reduce_axes(self, function: ex.Function, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Returns the sum, maximum or product of `x` along `axes`, which are kept with size 1."""
        matrix = flatten_axes(x.index_map, axes)
        if function == "mul" or (
            matrix.shape[1] <= MAX_REDUCTION_TERMS and len(find_runs(matrix)) > 1
        ):
            limits.MAX_OPERAND_COUNT.check(matrix.shape[1])
            return self.apply_elementwise(
                lambda *terms: ex.combine_terms(function, terms), *x.unstack(axes)
            )
        return self.apply_along_axes(
            ex.row_sum if function == "add" else ex.row_max, x, axes, reduces=True
        )

    def multiply_matrix(self, x: Tensor, weights: Floats, bias: Floats | None = None) -> Tensor:
        """Returns y[g, p, o] = bias[g, o] + the sum over j of weights[g, o, j] * x[g, p, j].

        `x` and `y` have an additional leading time axis.
        """
        x = self.materialize_padding(x)
        _, group_count, position_count, _ = x.index_map.shape
        width = weights.shape[1]
        dim = limits.MAX_DIM.check(
            position_count * limits.MAX_OPERAND_COUNT.check(group_count) * width
        )
        index_map = np.arange(dim).reshape(position_count, group_count, width).transpose(1, 0, 2)
        self.budget.record_computed(weights.size)

        def build_segment(reader: ViewReader, group: int) -> RowSegment:
            matrix = x.index_map[0, group]
            taps = [run for run in find_runs(matrix) if np.any(matrix[:, run[0]] != ZEROS)]
            y = ex.constant(np.zeros(width))
            if taps:
                ordered_weights = weights[group][:, np.concatenate(taps)].astype(
                    np.float32, order="C"
                )
                y = ex.build_matmul(
                    ordered_weights,
                    *(reader.read_slice(matrix[:, run[0]], len(run)) for run in taps),
                )
            return RowSegment(index_map[group, :, 0], width, y if bias is None else y + bias[group])

        view = self.emit_node(
            x.view,
            lambda reader: Rows(
                dim, tuple(build_segment(reader, group) for group in range(group_count))
            ),
        )
        return Tensor(view, index_map[None], 0)


@dataclass(frozen=True, eq=False)
class _BlockPartition:
    """An element-wise layer's operands, partitioned into contiguous blocks of `width` columns."""

    width: int
    indexes: list[Ints]
    vectors: list[Floats]
    groups: list[Ints]
    """Indexes of blocks with equal constants, which share one expression."""

    @staticmethod
    def from_operands(indexes: list[Ints], vectors: Sequence[Floats]) -> "_BlockPartition":
        width = int(np.gcd.reduce([_find_max_block_width(index) for index in indexes]))
        vectors = [vector.reshape(-1, width) for vector in vectors]
        groups: dict[bytes, list[int]] = defaultdict(list)
        for block, values in enumerate(
            np.hstack([np.zeros((len(indexes[0]) // width, 0)), *vectors])
        ):
            groups[values.tobytes()].append(block)
        index_blocks = [index.reshape(-1, width) for index in indexes]
        return _BlockPartition(
            width, index_blocks, vectors, [np.array(group) for group in groups.values()]
        )


def _find_max_block_width(index: Ints) -> int:
    """Returns the largest block width at which each block is a run or one repeated column."""
    return max(
        find_block_width(find_contiguous_entries(index)), find_block_width(np.diff(index) == 0)
    )


def _compress_constant(values: Floats) -> Floats:
    """Returns a single element if all `values` are equal, and otherwise `values`."""
    return values[:1] if np.all(values == values[0]) else values
