"""Quantisation of matrix multiplications to float16 and int8, identical on all back ends."""

from typing import Literal, get_args

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.compiler.instructions import Kernel

Precision = Literal["float32", "float16", "int8"]  # `get_args` and Typer need the Literal itself.
PRECISIONS = get_args(Precision)
INT8_STEP_COUNT = 254
"""The number of int8 quantisation steps across an input row's range, extended to include 0.

The one unused byte value lets the zero point be an integer, so that 0 is exact.
"""
MIN_SCALE = 1e-30
MAX_INT8_DEPTH = 2**31 // (255 * 127)
"""The longest dot product that cannot overflow an int32 accumulator."""


def choose_kernel_precision(kernel: Kernel, requested: Precision) -> Precision:
    """Returns the precision of `kernel` in a model whose precision is `requested`.

    Under int8, a kernel uses float32 if its rows are too long, or if it reads features, whose
    columns differ too much in magnitude for one scale.
    """
    is_too_long = kernel.multiply_add_count > kernel.width * MAX_INT8_DEPTH
    return (
        "float32" if requested == "int8" and (kernel.reads_features or is_too_long) else requested
    )


def quantize_weights(matrix: Floats, precision: Precision) -> tuple[Floats, Floats]:
    """Returns `(quantized, scales)`, where `quantized[i] * scales[i]` approximates `matrix[i]`."""
    max_magnitudes = np.maximum(matrix.max(axis=1), -matrix.min(axis=1))
    # The scale prevents float16 overflow and the precision loss of subnormals.
    scales = np.maximum(
        max_magnitudes / np.float32(127 if precision == "int8" else 1024), MIN_SCALE
    )
    with np.errstate(all="ignore"):
        scaled_matrix = matrix * (1 / scales)[:, None]
        if precision == "int8":
            return np.rint(scaled_matrix, out=scaled_matrix).astype(np.int8), scales
    return scaled_matrix.astype(np.float16), scales


def simulate_int8_rows(rows: Floats) -> Floats:
    """Returns `rows` quantised to int8 with a scale for each row, and then dequantised."""
    minimum, maximum = (
        reduction(rows, -1, keepdims=True, initial=0) for reduction in (np.min, np.max)
    )
    scales = np.maximum((maximum - minimum) / np.float32(INT8_STEP_COUNT), np.float32(MIN_SCALE))
    rounded_rows: Floats = np.rint(rows / scales) * scales
    return rounded_rows
