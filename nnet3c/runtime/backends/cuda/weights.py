"""A matrix multiplication's weights, as the direct kernel and cuBLAS both read them."""

from functools import cached_property

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.network import expressions as ex
from nnet3c.runtime.precision import Precision, quantize_weights

TENSOR_CORE_ALIGNMENT = 8
MIN_PAIRED_TAP_WIDTH = 64
"""Below this, the extra sums cost more memory traffic than the saved multiplications are worth."""


def _pad_matrix(matrix: Floats) -> Floats:
    return np.pad(matrix, [(0, -size % TENSOR_CORE_ALIGNMENT) for size in matrix.shape])


class Weights:
    """`matrix` is [column, depth], with the taps concatenated along the depth and zero padding."""

    def __init__(self, matmul: ex.MatMul, precision: Precision) -> None:
        self.tap_widths = [tap.width for tap in matmul.args]
        self.is_float16 = precision == "float16"
        self.element_type = "Half" if self.is_float16 else "float"
        matrix = np.hstack(matmul.weights).astype(np.float32, copy=False)
        self.scales: Floats | None = None
        """In float16, column i of the result is to be multiplied by `scales[i]`."""
        if self.is_float16:
            matrix, self.scales = quantize_weights(matrix, precision)
        self.matrix = _pad_matrix(matrix)

    def can_pair_rows(self, tap_entries: Ints) -> bool:
        """Whether rows 2i and 2i + 1 read x0, x1 and x1, x2. The entries are [row, tap, field]."""
        first_width, *other_widths = self.tap_widths
        if self.is_float16 or other_widths != [first_width] or first_width < MIN_PAIRED_TAP_WIDTH:
            return False
        return np.array_equal(tap_entries[0::2, 1], tap_entries[1::2, 0])

    @cached_property
    def paired_matrices(self) -> Floats:
        """Fast FIR: two rows take three multiplications instead of four, with these matrices.

        y0 = W0 (x0 - x1) + (W0 + W1) x1, and y1 = W1 (x2 - x1) + (W0 + W1) x1.
        """
        width = self.tap_widths[0]
        first, second = self.matrix[:, :width], self.matrix[:, width : 2 * width]
        return np.stack(list(map(_pad_matrix, (first, second, first + second))))
