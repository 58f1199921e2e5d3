"""Validation of the frames and i-vectors that callers push."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from numpy.typing import ArrayLike

from nnet3c.arrays import Floats
from nnet3c.errors import Error
from nnet3c.network.conventions import IVECTOR
from nnet3c.runtime.layout import Layout, Region
from nnet3c.validation import validate_integer

type Frames = ArrayLike | Mapping[str, ArrayLike]


class Utterance(NamedTuple):
    """The arguments of `Model.run`."""

    frames: Frames
    ivector: ArrayLike | None = None
    online_ivectors: ArrayLike | None = None
    online_ivector_period: int | None = None


type ValidInputs = tuple[list[Floats], Floats | None]
"""The frames of each input, and the i-vectors as rows if the network uses any that were given."""


class InputValidator:
    """Checks inputs against a Layout. `to_array(value, description)` converts each value."""

    def __init__(self, layout: Layout, to_array: Callable[[object, str], Floats]) -> None:
        self._layout, self._to_array = layout, to_array

    def validate_push(
        self, frames: Frames, ivector: ArrayLike | None, batch_shape: tuple[int, ...] = ()
    ) -> ValidInputs:
        """Returns the inputs as arrays. `batch_shape` is () for one stream, or (stream_count,)."""
        regions = self._layout.inputs
        if hasattr(frames, "shape") or not isinstance(frames, Mapping):
            if len(regions) > 1:
                raise self._create_names_error("one array")
            arrays = [_validate_frames(self._to_array(frames, "frames"), regions[0], batch_shape)]
        else:
            if frames.keys() - {IVECTOR} != {region.name for region in regions}:
                raise self._create_names_error(", ".join(map(str, frames)) or "an empty dictionary")
            arrays = [
                _validate_frames(self._to_array(frames[r.name], r.name), r, batch_shape)
                for r in regions
            ]
            ivector = frames.get(IVECTOR, ivector)
            if len(counts := {array.shape[-2] for array in arrays}) > 1:
                cause = f"The inputs have different numbers of frames: {sorted(counts)}."
                raise Error(cause, "Push the same number of frames for each input.")
        return arrays, self.validate_ivector(ivector, batch_shape)

    def validate_ivector(
        self, ivector: ArrayLike | None, batch_shape: tuple[int, ...] = ()
    ) -> Floats | None:
        """Returns a row for each stream, or one row that they share."""
        if ivector is None:
            return None
        array, dim = self._to_array(ivector, "ivector"), self._layout.ivector_dim
        if not dim:
            raise Error("ivector is set, but the network takes no i-vector.", "Omit ivector.")
        if array.shape not in ((*batch_shape, dim), (dim,), (1, dim)):
            cause = f"The i-vector has shape {array.shape}; expected {(*batch_shape, dim)}."
            raise Error(cause, "Use the i-vector extractor that the model was trained with.")
        return array.reshape(-1, dim) if self._layout.ivector else None

    def validate_utterance(self, utterance: Utterance) -> tuple[ValidInputs, int]:
        """Returns the inputs of `utterance` as arrays, and the i-vector period in frames."""
        frames, ivector, online_ivectors, _ = utterance
        if online_ivectors is None:
            return self.validate_push(frames, ivector), 1
        matrix, period = validate_online_ivectors(utterance, self._to_array)
        arrays, first_row = self.validate_push(frames, matrix[0])
        return (arrays, None if first_row is None else matrix), period

    def _create_names_error(self, actual: str) -> Error:
        expected = ", ".join(region.name for region in self._layout.inputs)
        cause = f"The model takes {expected}, but was given {actual}."
        return Error(cause, "Pass a dictionary with an array for each input.")


def validate_online_ivectors(
    utterance: Utterance, to_array: Callable[[object, str], Floats]
) -> tuple[Floats, int]:
    """Returns the online i-vectors of `utterance` as a matrix, and their period in frames."""
    _, ivector, online_ivectors, period = utterance
    if ivector is not None:
        raise Error("ivector and online_ivectors are both given.", "Pass only one of them.")
    matrix = to_array(online_ivectors, "online_ivectors")
    if matrix.ndim != 2 or len(matrix) == 0:
        cause = f"online_ivectors has shape {matrix.shape}; expected a matrix with rows."
        raise Error(cause, "Pass a row for each online_ivector_period frames.")
    return matrix, validate_integer("online_ivector_period", period or 0, 1)


def _validate_frames(array: Floats, region: Region, batch_shape: tuple[int, ...]) -> Floats:
    """Returns `array` as [*batch_shape, frame, column]."""
    shape, frame_axis = array.shape, len(batch_shape)
    is_matrix = len(shape) == frame_axis + 2 and shape[:-2] == batch_shape
    if is_matrix and shape[-1] == region.dim:
        return array
    leading_shape, row_shape = shape[: frame_axis + 1], shape[frame_axis + 1 :]
    has_row_shape = (
        leading_shape and leading_shape[:-1] == batch_shape and row_shape == region.row_shape
    )
    if has_row_shape or shape == (*batch_shape, 0):
        return array.reshape(*leading_shape, region.dim)
    if is_matrix:
        cause = f"The frames have {shape[-1]} values each, but {region.name} takes {region.dim}."
        if shape[-2] == region.dim:
            raise Error(cause, "Transpose the array, so that each row is a frame.")
        remedy = "Use the feature settings that the model was trained with (often mfcc_hires.conf)."
        raise Error(cause, remedy)
    expected = ", ".join(map(str, (*batch_shape, "frames", region.dim)))
    cause = f"The frames have shape {shape}; expected ({expected})."
    raise Error(cause, "Reshape the array.")
