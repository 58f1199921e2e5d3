"""Pads, aligns and materializes the time views of streamed tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Ints
from nnet3c.errors import Error
from nnet3c.importers.builder import NetworkBuilder, Signal
from nnet3c.importers.onnx.constant_folding import AllocationBudget
from nnet3c.importers.onnx.length_samples import Array, LengthSamples, ShapeMismatchError
from nnet3c.importers.onnx.node_names import NodeNames
from nnet3c.importers.onnx.tensors import (
    Tensor,
    TimeView,
    find_block_width,
    find_contiguous_entries,
    shift_indexes,
)
from nnet3c.network import Length
from nnet3c.network import expressions as ex
from nnet3c.network.rows import ZEROS, Rows, RowSegment, Slice


@dataclass(frozen=True, eq=False)
class ViewReader:
    """Converts index map entries to the leaves of an expression."""

    rows: Rows
    shifts: Ints

    def read_slice(self, starts: Ints, width: int) -> Slice:
        """Returns a Slice with one position per entry of `starts`, not all of which are ZEROS."""
        taps, columns = np.divmod(
            np.where(starts == ZEROS, starts.max(), starts), self.rows.dim + 1
        )
        return self.rows.slice_columns(
            np.where(starts == ZEROS, ZEROS, columns), width, self.shifts[taps]
        )

    def read_columns(self, starts: Ints, width: int) -> ex.Expr:
        return (
            ex.constant(np.zeros(width))
            if np.all(starts == ZEROS)
            else self.read_slice(starts, width)
        )

    def read_blocks(self, index_map: Ints) -> ex.Expr:
        """Returns one position per row of `index_map`.

        Either every row is a run, or every row repeats one index.
        """
        return self.read_columns(
            index_map[:, 0], 1 if np.all(index_map == index_map[:, :1]) else index_map.shape[1]
        )


class TimeViewBuilder:
    MIN_BLOCK_WIDTH = 4
    """Below this block width, gathering single columns is faster than copying blocks."""

    def __init__(
        self, length_samples: LengthSamples, names: NodeNames, budget: AllocationBudget
    ) -> None:
        self.length_samples = length_samples
        self.names = names
        self.budget = budget
        self.builder = NetworkBuilder()
        self.reference_input: Signal | None = None
        """The first input, which defines the start of the stream."""
        self.begin_node("", "")

    def begin_node(self, label: str, component_type: str) -> None:
        """Sets the name prefix and component type of subsequently added nodes."""
        self.label = label
        self._component_type = component_type
        self._last_signal: Signal | None = None

    def wrap_signal(self, signal: Signal, shape: Sequence[int], time_axis: int) -> Tensor:
        view = TimeView(signal, self.length_samples.count_rows(signal.length))
        return Tensor(view, np.arange(signal.dim).reshape(shape), time_axis)

    def require_length(self, view: TimeView) -> Length:
        self.length_samples.restrict_lengths(view.row_counts > 0)
        if (length := self.length_samples.fit_length(view.row_counts, view.stride)) is None:
            raise ShapeMismatchError(
                "The output's frame count is not a linear function of the input's."
            )
        return length

    def emit_node(
        self, view: TimeView, compute: Callable[[ViewReader], ex.Expr | Rows], name: str = ""
    ) -> TimeView:
        """Adds a node with one row per row of `view`, and returns its view.

        Padding reads as zeros.
        """
        length = self.require_length(view)
        signal = self.builder.add_window_node(
            name or self.names.generate_name(self.label),
            self._component_type,
            lambda rows, shifts: compute(ViewReader(rows, np.array(shifts))),
            view.signal,
            view.offsets,
            length,
        )
        self._last_signal = None if name else signal
        return TimeView(signal, self.length_samples.count_rows(length))

    def broadcast_over_time(
        self, values: Array, row_counts: Ints, time_axis: int, stride: int
    ) -> Tensor:
        """Returns a tensor with `row_counts` rows, each equal to `values`."""
        assert self.reference_input
        self.budget.record_computed(limits.MAX_DIM.check(values.size))
        length = self.require_length(TimeView(self.reference_input, row_counts, stride))
        view = TimeView(replace(self.reference_input, length=length), row_counts)
        signal = self.emit_node(view, lambda _: ex.constant(values.ravel())).signal
        return replace(
            self.wrap_signal(signal, values.shape, time_axis), is_boolean=values.dtype == bool
        )

    def _count_overrun_rows(self, view: TimeView) -> Ints:
        """Returns the number of rows by which the last tap of `view` overruns its signal."""
        last = (view.row_counts - 1) * view.step + max(view.offsets)
        return last + 1 - self.length_samples.count_rows(view.signal.length)

    def _is_padded(self, view: TimeView) -> bool:
        return min(view.offsets) < 0 or self.length_samples.is_ever_true(
            self._count_overrun_rows(view) > 0
        )

    def is_prefix(self, view: TimeView) -> bool:
        """Returns whether the rows of `view` are a prefix of the rows of its signal."""
        return view.step == 1 and view.offsets == (0,) and not self._is_padded(view)

    def pad_time(self, x: Tensor, left: int, right: Ints | int, fill: float = 0.0) -> Tensor:
        """Pads `x` over time with `fill`. Negative amounts crop.

        Padding stays in the view if possible. In a node, row t would depend on frame t, and a
        causal convolution that read it would appear to have right context.
        """
        x = x.crop_time(max(-left, 0), x.view.row_counts + min(left, 0) + np.minimum(right, 0))
        left = max(left, 0)
        right_padding = self.length_samples.broadcast_value(0) + np.maximum(right, 0)
        view = x.view
        if not left and not self.length_samples.is_ever_true(right_padding > 0):
            return x
        exposes_cropped_rows = (left and view.offsets[0] > 0) or self.length_samples.is_ever_true(
            (right_padding > 0) & (self._count_overrun_rows(view) < 0)
        )
        has_conflicting_fill = (fill != view.fill and self._is_padded(view)) or (
            fill and ZEROS in x.index_map
        )
        if not view.is_shift or exposes_cropped_rows or has_conflicting_fill:
            x = self.materialize_tensor(x)
            view = x.view
        offsets = (view.offsets[0] - left,)
        row_counts = view.row_counts + left + right_padding
        return replace(x, view=replace(view, row_counts=row_counts, offsets=offsets, fill=fill))

    def pad_time_with_edges(self, x: Tensor, left: int, right: Ints) -> Tensor:
        """Pads `x` over time with copies of its first and last rows, latched by recurrences."""
        x = self.materialize_tensor(self.pad_time(x, min(left, 0), np.minimum(right, 0)))
        left, right = max(left, 0), np.maximum(right, 0)
        signal = x.view.signal
        padded_length = signal.length.apply_window(
            1, 1, left + int(right[self.length_samples.valid].max())
        )
        if self.length_samples.is_ever_true(right > 0):
            flagged_signal = self.builder.add_masked_node(
                self.names.generate_name(self.label), self._component_type, signal.append_ones()
            )
            signal = self._latch_row(replace(flagged_signal, length=padded_length))
        signal = replace(signal, length=padded_length)
        ones = self.broadcast_over_time(
            np.ones(1), self.length_samples.count_rows(padded_length), 0, padded_length.stride
        ).view.signal
        is_first_row = self.builder.add_rowwise_node(
            self.names.generate_name(self.label),
            self._component_type,
            lambda one, previous: one - previous,
            ones,
            ones.delay_rows(1),
        )
        first = self._latch_row(Signal.concatenate(signal, is_first_row))
        row_counts = x.view.row_counts + left + right
        return replace(
            x, view=TimeView(Signal.concatenate(signal, first), row_counts, 1, (-left,), "first")
        )

    def _latch_row(self, flagged_signal: Signal) -> Signal:
        """Returns the latest row of `flagged` whose last column is 1, without that column."""

        def select_row(row: Slice, previous: Slice) -> ex.Expr:
            current, flag = row.source.split_columns(previous.width, 1)
            return ex.select_if_positive(flag, current) + ex.select_if_positive(
                ex.apply_function("sub", 1.0, flag), previous
            )

        name = self.names.generate_name(self.label)
        latch_output = Signal.from_node(name, flagged_signal.dim - 1, flagged_signal.length)
        return self.builder.add_rowwise_node(
            name, self._component_type, select_row, flagged_signal, latch_output.delay_rows(1)
        )

    def materialize_padding(self, x: Tensor) -> Tensor:
        """Returns `x` with any non-zero padding materialized."""
        view = x.view
        dim = view.signal.dim
        if not view.fill or not self._is_padded(view):
            return x

        width = dim // 2 if view.fill == "first" else dim

        def fill_padding(reader: ViewReader) -> ex.Expr:
            is_padding = ex.apply_function(
                "sub", 1.0, reader.rows.slice_columns(dim, 1, reader.shifts)
            )
            taps = reader.rows.slice_columns(0, width, reader.shifts)
            if isinstance(view.fill, str):
                return taps + ex.select_if_positive(
                    is_padding, reader.rows.slice_columns(width, width, 0 * reader.shifts)
                )
            return taps + ex.select_if_positive(is_padding, view.fill)

        filled_view = self.emit_node(replace(view, signal=view.signal.append_ones()), fill_padding)
        if self.length_samples.is_ever_true(self._count_overrun_rows(view) > 0):
            # Rows after the last would be all -inf, which a fast FIR product spreads backward.
            name = self.names.generate_name(self.label)
            masked_signal = self.builder.add_masked_node(
                name, self._component_type, filled_view.signal
            )
            filled_view = replace(filled_view, signal=masked_signal)
        return replace(
            x,
            view=filled_view,
            index_map=shift_indexes(x.index_map, x.index_map // view.pitch * (width - view.pitch)),
        )

    def materialize_tensor(self, x: Tensor, order: Ints | None = None, name: str = "") -> Tensor:
        """Copies `x` into a new node whose column i is element `order[i]`.

        By default the columns keep their memory order.
        """
        x = self.materialize_padding(x)
        order = np.argsort(x.index_map.ravel(), kind="stable") if order is None else order
        index = x.index_map.ravel()[order]
        size = limits.MAX_DIM.check(len(index))
        width = find_block_width(find_contiguous_entries(index))
        low, high = int(index.min()), int(index.max())

        def copy_columns(reader: ViewReader) -> ex.Expr | Rows:
            in_one_tap = low // x.view.pitch == high // x.view.pitch and low != ZEROS
            if width < min(size, self.MIN_BLOCK_WIDTH) and in_one_tap:
                return ex.gather_columns(
                    reader.read_slice(np.array([low]), high - low + 1), index - low
                )
            blocks = reader.read_columns(index[::width], width)
            return Rows(size, (RowSegment(np.arange(0, size, width), width, blocks),))

        view = self.emit_node(x.view, copy_columns, name)
        return replace(x, view=view, index_map=np.argsort(order).reshape(x.index_map.shape))

    def reorder_columns(self, x: Tensor, order: Ints) -> Tensor:
        """Like `materialize_tensor`, but zero padding stays in the view."""
        view = x.view
        if not view.is_shift or view.fill:
            return self.materialize_tensor(x, order)
        unpadded_view = TimeView(view.signal, self.length_samples.count_rows(view.signal.length))
        copy = self.materialize_tensor(replace(x, view=unpadded_view), order)
        return replace(copy, view=replace(view, signal=copy.view.signal))

    def align_tensors(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Returns `tensors` on one shared view, with only zeros as padding."""
        tensors = list(tensors)
        time_axes = {x.time_axis for x in tensors}
        if len(time_axes) > 1:
            raise Error(
                f"The operands have different time axes, {sorted(time_axes)}, so every frame is "
                "paired with every other, as in attention."
            )
        if len({x.view for x in tensors}) == 1:
            index_map = np.concatenate([x.index_map.ravel() for x in tensors])
            combined_tensor = self.materialize_padding(Tensor(tensors[0].view, index_map, 0))
            sections = np.split(
                combined_tensor.index_map, np.cumsum([x.index_map.size for x in tensors])
            )
            return [
                replace(x, view=combined_tensor.view, index_map=section.reshape(x.index_map.shape))
                for x, section in zip(tensors, sections)
            ]
        row_counts = np.array([view.row_counts for view in dict.fromkeys(x.view for x in tensors)])
        # Lengths that are rounded differently need to agree only at some input lengths.
        if len({x.view.stride for x in tensors}) > 1 or not self.length_samples.is_ever_true(
            (row_counts == row_counts[0]).all(axis=0)
        ):
            longest, _ = self.length_samples.reference_indexes
            raise ShapeMismatchError(
                f"For {self.length_samples.frames[longest]:,} input frames, the operands have "
                f"{row_counts[:, longest].tolist()} frames; expected the same number of frames."
            )
        tensors = [x.crop_time(0, row_counts.min(axis=0)) for x in tensors]
        tensors = [x if self.is_prefix(x.view) else self.materialize_tensor(x) for x in tensors]
        length = self.require_length(tensors[0].view)
        aligned_signals = [replace(x.view.signal, length=length) for x in tensors]
        signals = list(dict.fromkeys(aligned_signals))
        starts = dict(zip(signals, accumulate((signal.dim for signal in signals), initial=0)))
        view = TimeView(Signal.concatenate(*signals), self.length_samples.count_rows(length))
        return [
            replace(x, view=view, index_map=shift_indexes(x.index_map, starts[signal]))
            for x, signal in zip(tensors, aligned_signals)
        ]

    def flatten_tensor(self, x: Tensor) -> Signal:
        """Returns a signal whose columns are the elements of `x` in row-major order."""
        signal = x.view.signal
        if self.is_prefix(x.view) and np.array_equal(x.index_map.ravel(), np.arange(signal.dim)):
            return replace(signal, length=self.require_length(x.view))
        return self.materialize_tensor(x, np.arange(x.index_map.size)).view.signal

    def name_tensor(self, x: Tensor, name: str) -> Tensor:
        """Adds a node `name` that holds `x`. It is computed only if requested as an output."""
        self.length_samples.restrict_lengths(x.view.row_counts > 0)
        if self.length_samples.fit_length(x.view.row_counts, x.view.stride) is None:
            return x  # The length becomes streamable only after a later stride.
        if (signal := self.flatten_tensor(x)) != self._last_signal:
            signal = self.materialize_tensor(x, np.arange(x.index_map.size)).view.signal
        self._last_signal = None
        renamed_signal = self.builder.rename_node(signal, name)
        return (
            replace(x, view=replace(x.view, signal=renamed_signal))
            if signal == x.view.signal
            else x
        )
