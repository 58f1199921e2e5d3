"""conv1d on whole batches, and its gradients, each compiled as a convolution."""

from collections.abc import Iterator
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnet3c import limits
from nnet3c.arrays import Floats
from nnet3c.compiler.streaming import StreamOptions
from nnet3c.errors import Error
from nnet3c.importers.conv1d import Convolution, Padding, WeightLayout, validate_choice
from nnet3c.network import Length
from nnet3c.runtime.inputs import Utterance
from nnet3c.runtime.model import BackendName, ExecutionOptions
from nnet3c.runtime.precision import Precision
from nnet3c.validation import to_numeric_array

type DataLayout = Literal["nwc", "ncw"]
ROWS_PER_CHUNK = 96
COPY_BLOCK_ROWS = 32
BATCH_VALUE_COUNT = 1 << 18
"""Approximate number of input and output values in one `run_many` call, per thread."""
MAX_SUMMED_ROWS = 32_768
"""Maximum number of rows that one matrix multiplication of the weight gradient sums over."""


class Gradients(NamedTuple):
    """Each gradient has the shape and layout of the corresponding argument."""

    input: Floats
    weights: Floats
    bias: Floats


def conv1d_forward(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    data_layout: DataLayout = "nwc",
    stride: int = 1,
    dilation: int = 1,
    padding: Padding = "valid",
    weight_layout: WeightLayout = "kio",
    *,
    backend: BackendName = "auto",
    precision: Precision = "float32",
    threads: int = 1,
) -> Floats:
    """Convolves each sequence of a batch. The result has the layout of `x`."""
    axes = _get_axis_order(data_layout)
    execution_options = ExecutionOptions(backend, precision, threads)
    x = _to_nwc_batch(x, "x", axes)
    conv = Convolution.from_arguments(
        weights, bias, stride, dilation, padding, weight_layout, x.shape[1]
    )
    _check_channels(x, conv, data_layout, weight_layout)
    y = _create_zeros(_compute_output_shape(conv, x), axes)
    for target, rows in zip(y, _run_convolution(conv, x, execution_options)):
        _copy_sequence(rows, target)
    return y.transpose(axes)


def conv1d_backward(
    x: ArrayLike,
    weights: ArrayLike,
    grad_output: ArrayLike,
    data_layout: DataLayout = "nwc",
    stride: int = 1,
    dilation: int = 1,
    padding: Padding = "valid",
    weight_layout: WeightLayout = "kio",
    *,
    backend: BackendName = "auto",
    threads: int = 1,
) -> Gradients:
    """Returns the gradients for the input, weights and bias of `conv1d_forward`."""
    axes = _get_axis_order(data_layout)
    execution_options = ExecutionOptions(backend, threads=threads)
    x, grad = _to_nwc_batch(x, "x", axes), _to_nwc_batch(grad_output, "grad_output", axes)
    conv = Convolution.from_arguments(
        weights, None, stride, dilation, padding, weight_layout, x.shape[1]
    )
    _check_channels(x, conv, data_layout, weight_layout)
    if grad.shape != (shape := _compute_output_shape(conv, x)):
        actual = tuple(grad.shape[axis] for axis in axes)
        expected = tuple(shape[axis] for axis in axes)
        cause = f"grad_output has shape {actual}; expected the output's shape, {expected}."
        raise Error(cause, "Pass the same options as to conv1d_forward.")
    layout = ["kio".index(letter) for letter in weight_layout.lower()]
    return Gradients(
        _compute_input_gradient(
            conv, grad, _create_zeros(x.shape, axes), execution_options
        ).transpose(axes),
        np.ascontiguousarray(
            _compute_weight_gradient(conv, x, grad, execution_options).transpose(layout)
        ),
        grad.sum(axis=(0, 1), dtype=np.float64).astype(np.float32),
    )


def _get_axis_order(layout: str) -> tuple[int, int, int]:
    """Returns the transposition between `layout` and NWC, which is its own inverse."""
    is_nwc = validate_choice(layout, ("nwc", "ncw"), "data layout") == "nwc"
    return (0, 1, 2) if is_nwc else (0, 2, 1)


def _to_nwc_batch(value: ArrayLike, argument_name: str, axes: tuple[int, ...]) -> Floats:
    if (array := to_numeric_array(value, argument_name)).ndim != 3:
        remedy = f"Pass a single sequence as {argument_name}[None]."
        raise Error(
            f"{argument_name} has shape {array.shape}; expected a batch with 3 axes.", remedy
        )
    return array.transpose(axes)


def _copy_sequence(source: Floats, target: Floats) -> Floats:
    """Copies the [frame, channel] array `source` into `target`, and returns `target`.

    Between different layouts, NumPy copies several times faster in blocks of rows.
    """
    is_channel_major = source.strides[0] < source.strides[1]
    source, destination = (source.T, target.T) if is_channel_major else (source, target)
    step = (
        COPY_BLOCK_ROWS
        if destination.strides[0] < destination.strides[1]
        else max(1, len(destination))
    )
    for start in range(0, len(destination), step):
        destination[start : start + step] = source[start : start + step]
    return target


def _to_contiguous(sequence: Floats) -> Floats:
    if sequence.flags.c_contiguous:
        return sequence
    return _copy_sequence(sequence, np.empty(sequence.shape, np.float32))


def _create_zeros(shape: tuple[int, ...], axes: tuple[int, ...]) -> Floats:
    """Returns an NWC view of zeros whose memory has the layout that `axes` transposes to."""
    return np.zeros([shape[axis] for axis in axes], np.float32).transpose(axes)


def _check_channels(x: Floats, conv: Convolution, data_layout: str, weight_layout: str) -> None:
    if x.shape[2] != conv.weights.shape[1]:
        cause = f"x has {x.shape[2]} channels; expected {conv.weights.shape[1]}, as in weights."
        raise Error(
            cause, f"Check data_layout={data_layout!r} and weight_layout={weight_layout!r}."
        )


def _compute_output_shape(conv: Convolution, x: Floats) -> tuple[int, int, int]:
    return len(x), conv.length.count_rows(x.shape[1]), conv.weights.shape[2]


def _run_convolution(
    conv: Convolution, x: Floats, execution_options: ExecutionOptions
) -> Iterator[Floats]:
    """Yields the output of `conv` for each sequence of `x`, or nothing if the output is empty.

    Sequences run in small batches that fit in the CPU cache.
    """
    _, row_count, channel_count = shape = _compute_output_shape(conv, x)
    if 0 in shape:
        return
    stride = conv.length.stride
    chunk_count = -(-row_count // min(ROWS_PER_CHUNK, limits.MAX_CHUNK_FRAMES.maximum // stride))
    model = execution_options.compile_model(
        conv.build_network(), StreamOptions(-(-row_count // chunk_count) * stride)
    )
    batch_size = max(
        BATCH_VALUE_COUNT // (row_count * channel_count + x[0].size),
        -(-ROWS_PER_CHUNK // row_count),
    )
    batch_size *= execution_options.threads
    for start in range(0, len(x), batch_size):
        yield from model.run_many(
            [Utterance(_to_contiguous(sequence)) for sequence in x[start : start + batch_size]]
        )


def _compute_input_gradient(
    conv: Convolution, grad: Floats, result: Floats, execution_options: ExecutionOptions
) -> Floats:
    """Writes the gradient for the input into `result`, and returns it.

    One row of the transposed convolution holds `stride` frames, so `grad` needs no zero insertion.
    """
    _, frame_count, channel_count = result.shape
    stride = conv.length.stride
    if 0 in grad.shape:
        return result
    row_offsets, phases = np.divmod(conv.offsets, stride)
    offsets, taps = np.unique(-row_offsets, return_inverse=True)
    weights = np.zeros((len(offsets), grad.shape[2], stride, channel_count), np.float32)
    weights[taps, :, phases] = conv.weights.transpose(0, 2, 1)
    length = Length(1, -(-frame_count // stride) - grad.shape[1])
    kernel = weights.reshape(*weights.shape[:2], -1)
    transposed_conv = Convolution(kernel, None, offsets.tolist(), length)
    for target, rows in zip(result, _run_convolution(transposed_conv, grad, execution_options)):
        _copy_sequence(rows.reshape(-1, channel_count)[:frame_count], target)
    return result


def _compute_weight_gradient(
    conv: Convolution, x: Floats, grad: Floats, execution_options: ExecutionOptions
) -> Floats:
    """Returns the gradient for the weights, in KIO layout.

    It is a pointwise convolution with time and channels transposed: `grad` is the kernel, and each
    tap is a sequence.
    """
    total = np.zeros(conv.weights.shape)
    row_count = grad.shape[1]
    stride = conv.length.stride
    if 0 in grad.shape:
        return total.astype(np.float32)
    batch_size = max(1, MAX_SUMMED_ROWS // row_count)
    for first_sequence, first_row in product(
        range(0, len(x), batch_size), range(0, row_count, MAX_SUMMED_ROWS)
    ):
        sequences = x[first_sequence : first_sequence + batch_size]
        weights = grad[
            first_sequence : first_sequence + batch_size, first_row : first_row + MAX_SUMMED_ROWS
        ]
        taps = np.zeros((*conv.weights.shape[:2], *weights.shape[:2]), np.float32)
        for tap, offset in zip(taps, conv.offsets):
            # Rows that read only the left padding stay zero.
            padding_rows = max(0, -((first_row * stride + offset) // stride))
            frames = sequences[:, (first_row + padding_rows) * stride + offset :: stride]
            for source, target in zip(frames, tap.transpose(1, 2, 0)[:, padding_rows:]):
                _copy_sequence(source[: len(target)], target[: len(source)])
        pointwise = Convolution(weights.reshape(1, -1, grad.shape[2]), None, [0], Length())
        total += list(
            _run_convolution(pointwise, taps.reshape(*taps.shape[:2], -1), execution_options)
        )
    return total.astype(np.float32)
