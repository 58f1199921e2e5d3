"""A network's default streaming options and length metadata. The defaults are Kaldi's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nnet3c.arrays import Ints

IVECTOR = "ivector"
VALIDITY_MASK = "(present)"
"""A one-column input that streams supply: 1 for each real frame, and 0 for the padding after the
last. No node in a file can have this name.
"""
MASK_COMPONENT_TYPE = "Mask"
"""The type of a component that zeroes a node's rows past its end, using VALIDITY_MASK."""


@dataclass(frozen=True, slots=True)
class Length:
    """For n input frames a node has (n + extra) // stride rows, and row i is at t = i * stride."""

    stride: int = 1
    extra: int = 0

    def count_rows[Count: (int, Ints)](self, frame_count: Count) -> Count:
        row_count = (frame_count + self.extra) // self.stride
        return row_count * (row_count > 0) * (frame_count > 0)

    def apply_window(self, span: int, step: int = 1, padding: int = 0) -> "Length":
        """Returns the Length after a sliding window of `span` rows with a stride of `step` rows.

        `padding` is the total number of rows added on both sides.
        """
        return Length(self.stride * step, self.extra + self.stride * (padding - span + step))

    @property
    def lookahead(self) -> int:
        """The offset such that the row at t exists if frame t + lookahead exists."""
        return self.stride - 1 - self.extra


@dataclass(frozen=True, slots=True)
class StreamingConfig:
    """Settings from a model directory or an importer. The first six are defaults for `compile`."""

    frames_per_chunk: int = 24
    frame_subsampling_factor: int = 1
    """Applies to nodes that have no entry in `lengths`."""
    extra_left_context_initial: int = 0
    inputs: tuple[str, ...] = ("input",)
    acoustic_scale: float = 1.0
    """Applies only to the node named "output", as does `use_priors`."""
    use_priors: bool = False
    lengths: Mapping[str, Length] = field(default_factory=dict)
    """The Length of each node. A node without an entry has one row per frame."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For each input, a frame shape that is accepted in addition to a flat row."""
    fixed_frame_count: int | None = None
    """The stream length for which the padding was computed, if the padding depends on it."""
