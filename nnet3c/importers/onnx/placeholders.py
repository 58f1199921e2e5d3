"""Placeholders for the outputs of a rejected node, so that later nodes can still be checked."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx

from nnet3c.arrays import Ints
from nnet3c.errors import Error
from nnet3c.importers.onnx.constant_folding import (
    MAX_INFERENCE_INPUT_SIZE,
    TensorType,
    infer_output_types,
)
from nnet3c.importers.onnx.layer_builder import LayerBuilder
from nnet3c.importers.onnx.length_samples import Array, DynamicSize, LengthSamples
from nnet3c.importers.onnx.operation import Result
from nnet3c.importers.onnx.tensors import Tensor

FLOAT, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.BOOL


@dataclass(frozen=True, slots=True)
class Placeholder:
    """A tensor that cannot be streamed.

    `types` has its type at each of `LengthSamples.reference_indexes`, if known.
    """

    types: tuple[TensorType, ...] = ()


def get_shape(value: Result | Placeholder | None, length_samples: LengthSamples) -> Ints | None:
    """Returns the shape of `value` as [axis, length sample], or None if it is unknown."""
    if isinstance(value, Tensor):
        sizes = length_samples.broadcast_value(np.array(value.index_map.shape, np.int64)).copy()
        sizes[value.time_axis] = value.view.row_counts
        return sizes
    if isinstance(value, np.ndarray | DynamicSize):
        return length_samples.broadcast_value(
            np.array(length_samples.broadcast_value(value).shape[:-1], np.int64)
        )
    if isinstance(value, Placeholder) and value.types:
        longest, half = (np.array(end.shape, np.int64)[:, None] for end in value.types)
        return np.where(
            np.arange(len(length_samples.frames)) == length_samples.reference_indexes[0],
            longest,
            half,
        )
    return None


def create_placeholders(
    node: onnx.NodeProto,
    opset: int,
    inputs: Sequence[Result | Placeholder | None],
    layers: LayerBuilder,
) -> list[Result | Placeholder]:
    """Returns a substitute for each output of `node`, with the inferred shape if possible."""
    length_samples = layers.length_samples
    length_samples.restrict_lengths(
        np.isin(np.arange(len(length_samples.frames)), length_samples.reference_indexes)
    )
    results: list[Result | Placeholder] = [Placeholder()] * len(node.output)
    with suppress(Error):
        if not any(attribute.HasField("g") for attribute in node.attribute):
            output_types = [
                infer_output_types(
                    node, opset, [_sample_value(x, end, length_samples) for x in inputs]
                )
                for end in (0, 1)
            ]
            for index, (longest, half) in enumerate(zip(*output_types)):
                if longest and half and len(longest.shape) == len(half.shape):
                    results[index] = _create_zero_tensor(Placeholder((longest, half)), layers)
    return results


def _sample_value(
    value: Result | Placeholder | None, position: int, length_samples: LengthSamples
) -> Array | TensorType | None:
    """Returns `value` or its type at `length_samples.reference_indexes[position]`."""
    sample_index = length_samples.reference_indexes[position]
    if (
        isinstance(value, np.ndarray)
        and value.dtype.kind == "f"
        and value.size > MAX_INFERENCE_INPUT_SIZE
    ):
        return TensorType(FLOAT, value.shape)
    if isinstance(value, np.ndarray | DynamicSize):
        array = length_samples.broadcast_value(value)[..., sample_index]
        return array.astype(np.float32) if array.dtype.kind == "f" else array
    if isinstance(value, Placeholder):
        return value.types[position] if value.types else None
    if isinstance(value, Tensor) and (sizes := get_shape(value, length_samples)) is not None:
        return TensorType(
            BOOL if value.is_boolean else FLOAT, tuple(sizes[:, sample_index].tolist())
        )
    return None


def _create_zero_tensor(placeholder: Placeholder, layers: LayerBuilder) -> Result | Placeholder:
    longest, half = placeholder.types
    dynamic_axes = [
        axis for axis, sizes in enumerate(zip(longest.shape, half.shape)) if len(set(sizes)) > 1
    ]
    shape = [1 if axis in dynamic_axes else size for axis, size in enumerate(longest.shape)]
    if longest.element_type not in (FLOAT, BOOL) or len(dynamic_axes) > 1:
        return placeholder
    layers.budget.record_computed(int(np.prod([max(1, size) for size in shape], dtype=object)))
    zeros = np.zeros(shape, bool if longest.element_type == BOOL else np.float32)
    if not dynamic_axes:
        return zeros
    length_samples = layers.length_samples
    sizes = get_shape(placeholder, length_samples)
    assert sizes is not None
    row_counts = sizes[dynamic_axes[0]]
    stride = length_samples.estimate_stride(row_counts)
    # A tensor with more rows than the input has frames is checked with one row per frame.
    return layers.broadcast_over_time(
        zeros,
        row_counts
        if length_samples.fit_length(row_counts, stride)
        else length_samples.frames // stride,
        dynamic_axes[0],
        stride,
    )
