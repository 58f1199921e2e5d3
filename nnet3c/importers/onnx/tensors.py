"""A streamed tensor: a map from its elements to the rows and columns of a signal.

Data movement, padding and windowing change only this map. Nothing is computed until `layer_builder`
reads through it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Bools, Ints
from nnet3c.errors import Error
from nnet3c.importers.builder import Signal
from nnet3c.network.rows import ZEROS


class OverTimeError(Error):
    def __init__(self, action: str) -> None:
        super().__init__(f"The operator {action} over time, which needs the whole sequence.")


@dataclass(frozen=True, eq=False)
class TimeView:
    """A strided, padded view of `signal` over time.

    Row i holds the signal's rows i * step + offsets (its taps), with `fill` outside the signal.
    """

    signal: Signal
    row_counts: Ints
    """The number of rows at each sampled length."""
    step: int = 1
    offsets: tuple[int, ...] = (0,)
    fill: float | Literal["first"] = 0.0
    """With "first", the second half of the signal's columns repeats row 0 of the first half."""

    @property
    def stride(self) -> int:
        return self.signal.length.stride * self.step

    @property
    def pitch(self) -> int:
        """The index distance between taps: `signal.dim + 1`, so no contiguous run spans two."""
        return self.signal.dim + 1

    @property
    def is_shift(self) -> bool:
        return self.step == 1 and len(self.offsets) == 1


@dataclass(frozen=True, eq=False)
class Tensor:
    view: TimeView
    index_map: Ints
    """tap * pitch + column for each element, or ZEROS. Its size along the time axis is 1."""
    time_axis: int
    is_boolean: bool = False
    """A boolean tensor holds 0 and 1."""

    @property
    def rank(self) -> int:
        return self.index_map.ndim

    def normalize_feature_axes(self, axes: Sequence[int], action: str) -> list[int]:
        """Returns `axes` as non-negative indexes.

        Raises OverTimeError, with `action`, if one is the time axis.
        """
        if self.time_axis in (axes := normalize_axes(axes, self.rank)):
            raise OverTimeError(action)
        return axes

    def with_index_map(self, index_map: Ints, time_axis: int | None = None) -> "Tensor":
        return replace(
            self, index_map=index_map, time_axis=self.time_axis if time_axis is None else time_axis
        )

    def transpose(self, order: Sequence[int]) -> "Tensor":
        return self.with_index_map(
            self.index_map.transpose(order), list(order).index(self.time_axis)
        )

    def unsqueeze(self, axes: Sequence[int]) -> "Tensor":
        rank = self.rank + len(axes)
        original_axes = [axis for axis in range(rank) if axis not in normalize_axes(axes, rank)]
        return self.with_index_map(
            np.expand_dims(self.index_map, tuple(axes)), original_axes[self.time_axis]
        )

    def squeeze(self, axes: Sequence[int]) -> "Tensor":
        axes = self.normalize_feature_axes(axes, "squeezes")
        time_axis = self.time_axis - sum(axis < self.time_axis for axis in axes)
        return self.with_index_map(self.index_map.squeeze(tuple(axes)), time_axis)

    def expand_to_rank(self, rank: int) -> "Tensor":
        return self.unsqueeze(range(rank - self.rank))

    def unstack(self, axes: Sequence[int]) -> list["Tensor"]:
        """Returns one tensor for each index along `axes`, which are kept with size 1."""
        shape = reduce_shape(self.index_map.shape, axes)
        return [
            self.with_index_map(column.reshape(shape))
            for column in flatten_axes(self.index_map, axes).T
        ]

    def crop_time(self, start: int, row_counts: Ints, step: int = 1) -> "Tensor":
        """Returns the rows start, start + step, ..., with `row_counts` rows in total."""
        view = self.view
        offsets = tuple(offset + start * view.step for offset in view.offsets)
        return replace(
            self, view=replace(view, row_counts=row_counts, step=view.step * step, offsets=offsets)
        )

    def unfold_time(self, size: int, dilation: int, step: int) -> "Tensor":
        """Returns sliding windows of `size` rows over time, along a new last axis."""
        view = self.view
        span = (size - 1) * dilation + 1
        limits.MAX_OPERAND_COUNT.check(size * len(view.offsets))
        limits.MAX_PATCH_VALUE_COUNT.check(size * self.index_map.size)
        starts = range(0, span * view.step, dilation * view.step)
        offsets = tuple(start + offset for start in starts for offset in view.offsets)
        row_counts = (view.row_counts - span) // step + 1
        index_map = shift_indexes(
            self.index_map[..., None], np.arange(size) * len(view.offsets) * view.pitch
        )
        view = replace(view, row_counts=row_counts, step=view.step * step, offsets=offsets)
        return replace(self, view=view, index_map=index_map)


def normalize_axes(axes: Sequence[int], rank: int) -> list[int]:
    return list(np.lib.array_utils.normalize_axis_tuple(list(axes), rank))


def reduce_shape(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(shape)]


def shift_indexes(index_map: Ints, distance: Ints | int) -> Ints:
    """Returns `index_map` plus `distance`, leaving padding entries unchanged."""
    return np.where(index_map < 0, index_map, index_map + distance)


def flatten_axes(index_map: Ints, axes: Sequence[int]) -> Ints:
    """Returns `index_map` as a matrix, with `axes` flattened into the columns."""
    last = np.moveaxis(index_map, axes, range(-len(axes), 0))
    return last.reshape(-1, int(np.prod([index_map.shape[axis] for axis in axes])))


def find_contiguous_entries(index_map: Ints) -> Bools:
    """Returns whether each entry along the last axis is contiguous with the previous one."""
    entries, next_entries = index_map[..., :-1], index_map[..., 1:]
    return np.equal(next_entries, np.where(entries == ZEROS, ZEROS, entries + 1))


def find_block_width(is_contiguous: Bools) -> int:
    """Returns the largest width of equal blocks within which `is_contiguous` is true."""
    return int(np.gcd.reduce([len(is_contiguous) + 1, *(np.flatnonzero(~is_contiguous) + 1)]))


def find_runs(matrix: Ints) -> list[Ints]:
    """Partitions the columns of `matrix` into groups that are contiguous in every row."""
    densest_row = matrix[(matrix == ZEROS).sum(axis=1).argmin()]
    order = np.lexsort((densest_row, densest_row == ZEROS))
    return np.split(
        order, np.flatnonzero(~find_contiguous_entries(matrix[:, order]).all(axis=0)) + 1
    )


def find_memory_order(index_map: Ints) -> Ints:
    """Returns the permutation that sorts the vector `index_map`.

    The nth occurrences of all indexes are grouped together, which keeps runs contiguous.
    """
    order = np.argsort(index_map, kind="stable")
    sorted_indexes = index_map[order]
    occurrence = (np.arange(len(index_map)) - np.searchsorted(sorted_indexes, sorted_indexes)) * (
        sorted_indexes != ZEROS
    )
    return order.take(np.argsort(occurrence, kind="stable"))
