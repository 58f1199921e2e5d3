"""Views of chunks' output spaces as the rows that callers receive."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from nnet3c.arrays import Floats
from nnet3c.runtime.layout import Layout

type Outputs = Any
"""A float32 array or, if the model was compiled with `outputs=`, a dictionary of them."""


def reshape_to_rows(layout: Layout, spaces: Floats, row_count: int | None = None) -> Outputs:
    """Reshapes `spaces` from [..., chunk, float] to [..., row, column], up to `row_count` rows."""
    first = layout.outputs[0]
    shape = (*spaces.shape[:-2], spaces.shape[-2] * first.row_count)
    if not layout.has_named_outputs:
        rows = spaces.reshape((*shape, first.dim))
        return rows if row_count is None else rows[..., :row_count, :]
    return {
        region.name: region.get_view(spaces).reshape(*shape, region.dim)[..., :row_count, :]
        for region in layout.outputs
    }


def split_by_stream(layout: Layout, spaces: Floats, boundaries: Sequence[int]) -> list[Outputs]:
    """Returns each stream's rows. Stream i has `spaces[boundaries[i] : boundaries[i + 1]]`."""
    if layout.has_named_outputs:
        return [reshape_to_rows(layout, spaces[start:end]) for start, end in pairwise(boundaries)]
    rows, chunk_rows = reshape_to_rows(layout, spaces), layout.outputs[0].row_count
    return [rows[start * chunk_rows : end * chunk_rows] for start, end in pairwise(boundaries)]


def truncate_rows(rows: Outputs, row_count: int) -> Outputs:
    if isinstance(rows, dict):
        return {name: array[:row_count] for name, array in rows.items()}
    return rows[:row_count]
