"""An index from each word label to the arcs of a high-degree state that can reach it.

States whose emitting arcs have the same outputs form one *fan-out class*. The label sets of those
arcs cut the labels into segments, each of which is reached by a fixed list of the arcs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.jit import Array, make_read_only
from nnet3c.lm.lookahead import LabelSets

MIN_CLASS_DEGREE, MAX_CLASS_DEGREE = 6, 256
"""The range of emitting arc counts in which a state of a look-ahead graph has a fan-out class."""


class FanOutIndex(NamedTuple):
    class_offsets: Ints
    """Class c has the segments from `class_offsets[c]` to `class_offsets[c + 1]`. 0 is unused."""
    segment_ends: Ints
    """The exclusive last label of each segment, in ascending order within a class."""
    position_offsets: Ints
    positions: Array
    """The arcs that reach each segment, counted from their state's first emitting arc."""

    @staticmethod
    def from_outputs(outputs: Ints, degrees: Ints, sets: LabelSets) -> FanOutIndex:
        """`outputs` has `degrees[c]` elements for each class c, encoded as in `Graph.arcs`."""
        arc_indexes, starts, ends = _list_intervals(outputs, sets)
        classes = np.arange(len(degrees) + 1)
        class_keys = (classes[:-1] << 32).repeat(degrees)[arc_indexes]
        starts, ends = class_keys + starts, class_keys + ends
        keys = np.sort(np.concatenate([starts, ends]))
        keys = keys[np.diff(keys, prepend=0) > 0]
        first_segments = keys.searchsorted(starts, "right")
        segment_counts = keys.searchsorted(ends, "right") - first_segments
        segments = _concatenate_ranges(first_segments, segment_counts)
        arc_positions = _concatenate_ranges(np.zeros_like(degrees), degrees).astype(np.uint8)
        arrays: tuple[Array, ...] = (
            keys.searchsorted((classes << 32) - 2**31).astype(np.int32),
            keys.astype(np.int32),
            np.bincount(segments + 1, minlength=len(keys) + 1).cumsum(dtype=np.int32),
            arc_positions[arc_indexes].repeat(segment_counts)[segments.argsort(kind="stable")],
        )
        return FanOutIndex._make(map(make_read_only, arrays))


def _list_intervals(outputs: Ints, sets: LabelSets) -> tuple[Ints, Ints, Ints]:
    """Returns the index in `outputs`, start and end of each interval. A word is one interval."""
    word_indexes, set_indexes = np.flatnonzero(outputs > 0), np.flatnonzero(outputs < 0)
    set_starts = sets.offsets[-outputs[set_indexes]] // 2
    counts = sets.offsets[1 - outputs[set_indexes]] // 2 - set_starts
    starts, ends = sets.bounds.reshape(-1, 2)[_concatenate_ranges(set_starts, counts)].T
    words = outputs[word_indexes].clip(max=2**31 - 2)
    return (
        np.concatenate([word_indexes, set_indexes.repeat(counts)]),
        np.concatenate([words, starts]),
        np.concatenate([words + 1, ends]),
    )


def _concatenate_ranges(starts: Ints, counts: Ints) -> Ints:
    """Returns `range(start, start + count)` for each of `starts` and `counts`, as one array."""
    indexes: Ints = (starts - counts.cumsum() + counts).repeat(counts)
    indexes += np.arange(len(indexes))
    return indexes
