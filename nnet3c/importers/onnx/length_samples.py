"""Represents a size that depends on the sequence length by its values at sampled lengths.

Exporters compute such sizes with arbitrary arithmetic. Evaluating it at a few thousand lengths
shows whether the result is a constant, a `Length`, or a function that cannot be streamed.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnet3c import limits
from nnet3c.arrays import Bools, Ints
from nnet3c.errors import Error
from nnet3c.network import Length

type Array = NDArray[Any]

_LONG_FRAME_COUNT = 2**22  # Exporters divide lengths in float32, which is still exact here.
# Short lengths expose special cases; the consecutive long ones cover every remainder of a stride.
_SAMPLED_FRAME_COUNTS = np.r_[
    1:512,
    np.geomspace(512, _LONG_FRAME_COUNT, 64).astype(np.int64),
    _LONG_FRAME_COUNT : _LONG_FRAME_COUNT + limits.MAX_STRIDE.maximum,
]
DECLARED_INDEX = -1
"""Index of the sample for the fixed length that the file declares, if any."""


class ShapeMismatchError(Error):
    """Shapes or lengths disagree, which may be only a consequence of an earlier rejected node."""


@dataclass(frozen=True, eq=False)
class DynamicSize:
    """A small tensor of sizes. The last axis of `values` indexes the sampled lengths."""

    values: Array


class LengthSamples:
    def __init__(self, declared_length: int | None) -> None:
        self.declared_length = declared_length
        self.frames: Ints = np.append(_SAMPLED_FRAME_COUNTS, declared_length or _LONG_FRAME_COUNT)
        self.valid = np.ones(len(self.frames), bool)
        """Mask of the sampled lengths at which the model is defined."""
        self.requires_declared_length = False
        """Whether the converted network is correct only at the declared length."""
        self._row_count_cache: dict[Length, Ints] = {}

    def count_rows(self, length: Length) -> Ints:
        return self._row_count_cache.setdefault(
            length, (self.frames + length.extra) // length.stride
        )

    def restrict_lengths(self, condition: Bools) -> None:
        """Marks the sampled lengths at which `condition` is false as invalid."""
        if not (self.valid & condition).any():
            raise ShapeMismatchError("The node's sizes are inconsistent at every input length.")
        self.valid = self.valid & condition

    def is_always_true(self, condition: Bools) -> bool:
        return bool(condition[..., self.valid].all())

    def is_ever_true(self, condition: Bools) -> bool:
        return bool(condition[..., self.valid].any())

    @property
    def reference_indexes(self) -> tuple[int, int]:
        """The indexes of the longest valid sample and of the one nearest to half its length."""
        valid = np.flatnonzero(self.valid)
        longest = valid[self.frames[valid].argmax()]
        return int(longest), int(
            valid[np.abs(self.frames[valid] - self.frames[longest] // 2).argmin()]
        )

    def broadcast_value(self, value: Array | DynamicSize | int) -> Array:
        """Returns `value` with a last axis that indexes the sampled lengths."""
        if isinstance(value, DynamicSize):
            return value.values
        return np.broadcast_to(np.asarray(value)[..., None], (*np.shape(value), len(self.frames)))

    def simplify_values(self, values: Array) -> Array | DynamicSize:
        """Returns a constant if `values` is equal at all valid lengths, otherwise a DynamicSize."""
        reference = values[..., self.reference_indexes[0], None]
        if self.is_always_true(values == reference):
            return reference[..., 0].copy()
        limits.MAX_SHAPE_ELEMENT_COUNT.check(reference.size)
        return DynamicSize(np.where(self.valid, values, reference))

    def get_constant(self, values: Ints) -> int | None:
        """Returns the value that `values` has at every valid length, or None if it varies."""
        reference = int(values[self.reference_indexes[0]])
        return reference if self.is_always_true(values == reference) else None

    def estimate_stride(self, row_counts: Ints) -> int:
        longest, half = self.reference_indexes
        growth = max(1, int(row_counts[longest] - row_counts[half]))
        return max(1, round(int(self.frames[longest] - self.frames[half]) / growth))

    def fit_length(self, row_counts: Ints, stride: int) -> Length | None:
        """Returns the Length with `stride` that has `row_counts` at every sample, or None."""
        extra = (row_counts * limits.MAX_STRIDE.check(stride) - self.frames)[self.valid].max()
        length = Length(stride, int(extra))
        return length if self.is_always_true(self.count_rows(length) == row_counts) else None
