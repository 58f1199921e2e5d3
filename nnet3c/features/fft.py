"""The power spectra of several real signals of any even length, one in each complex lane."""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.features.simd import (
    VECTOR_SIZE,
    Vector,
    add,
    conjugate,
    load_vector,
    multiply,
    multiply_add,
    multiply_by_i,
    store_vector,
    subtract,
)
from nnet3c.jit import Array, jit_inline, jit_internal, to_int64


class FftPlan(NamedTuple):
    """A real signal is transformed as half as many complex numbers, which are pairs of samples."""

    radixes: Ints
    """The factors of the complex length."""
    roots: Array
    """The roots of unity of the complex length."""
    split_factors: Array
    """Row k weights complex bin k and the conjugate of bin -k, to give the real signal's bin k."""

    @staticmethod
    def from_size(sample_count: int) -> "FftPlan":
        remainder = length = sample_count // 2
        radixes = []
        for radix in (4, *range(2, length + 1)):
            while remainder % radix == 0:
                radixes.append(radix)
                remainder //= radix
        half_roots = np.exp(-1j * np.pi * np.arange(length) / length)
        split_factors = np.column_stack([1 - 1j * half_roots, 1 + 1j * half_roots]) / 2
        roots = (half_roots**2).astype(np.complex64)
        return FftPlan(np.array(radixes, np.int64), roots, split_factors.astype(np.complex64))


@jit_inline
def _multiply_complex(factor: complex, vector: Vector) -> Vector:
    return multiply_add(factor.imag, multiply_by_i(vector), multiply(factor.real, vector))


@jit_internal
def _run_radix_4_pass(roots: Array, stride: int, source: Floats, target: Floats) -> None:
    """Splits `stride` interleaved transforms into 4 times as many (Stockham's algorithm)."""
    quarter, step = len(roots) // 4 * VECTOR_SIZE, stride * VECTOR_SIZE
    for first in range(0, len(roots) // 4, stride):
        root1, root2, root3 = roots[first], roots[2 * first], roots[3 * first]
        for offset in range(0, step, VECTOR_SIZE):
            index, output = first * VECTOR_SIZE + offset, 4 * first * VECTOR_SIZE + offset
            x0, x1 = load_vector(source, index), load_vector(source, index + quarter)
            x2 = load_vector(source, index + 2 * quarter)
            x3 = load_vector(source, index + 3 * quarter)
            even_sum, even_difference = add(x0, x2), subtract(x0, x2)
            odd_sum, odd_difference = add(x1, x3), multiply_by_i(subtract(x1, x3))
            y1, y3 = subtract(even_difference, odd_difference), add(even_difference, odd_difference)
            y2 = subtract(even_sum, odd_sum)
            store_vector(target, output, add(even_sum, odd_sum))
            store_vector(target, output + step, _multiply_complex(root1, y1))
            store_vector(target, output + 2 * step, _multiply_complex(root2, y2))
            store_vector(target, output + 3 * step, _multiply_complex(root3, y3))


@jit_internal
def _run_pass(roots: Array, radix: int, stride: int, source: Floats, target: Floats) -> None:
    """Like `_run_radix_4_pass`, for any `radix`."""
    span = len(roots) // radix
    for index in range(span):
        first = index - index % stride
        for branch in range(radix):
            total = load_vector(source, index * VECTOR_SIZE)
            for term in range(1, radix):
                vector = load_vector(source, (index + term * span) * VECTOR_SIZE)
                total = add(total, _multiply_complex(roots[term * branch % radix * span], vector))
            output = (index + (radix - 1) * first + branch * stride) * VECTOR_SIZE
            store_vector(target, output, _multiply_complex(roots[branch * first], total))


@jit_internal
def compute_power_spectra(plan: FftPlan, buffers: Floats) -> int:
    """Overwrites both `buffers`, and returns the index of the one that holds the result.

    `buffers[0, n, lane]` is sample n of a signal. The power of its bin k, below the Nyquist
    frequency, is the sum of the result's `[2 * k, lane]` and `[2 * k + 1, lane]`.
    """
    radixes, roots, split_factors = plan
    source, target, stride = buffers[0], buffers[1], to_int64(1)
    for radix in radixes:
        if radix == 4:
            _run_radix_4_pass(roots, stride, source, target)
        else:
            _run_pass(roots, radix, stride, source, target)
        source, target, stride = target, source, stride * radix
    for index in range(len(roots)):
        mirror = conjugate(load_vector(source, (len(roots) - index if index else 0) * VECTOR_SIZE))
        value = add(
            _multiply_complex(split_factors[index, 0], load_vector(source, index * VECTOR_SIZE)),
            _multiply_complex(split_factors[index, 1], mirror),
        )
        store_vector(target, index * VECTOR_SIZE, multiply(value, value))
    return 1 - len(radixes) % 2
