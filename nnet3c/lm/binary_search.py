"""Binary search in sorted label arrays, for use in kernels."""

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.jit import jit_internal, select_branchless


@jit_internal
def find_lower_bound(values: Ints, start: int, end: int, key: int) -> int:
    """Returns the first index in `[start, end)` whose value is at least `key`, or else `end`."""
    count = end - start
    while count > 1:
        half = count >> 1
        start = select_branchless(values[np.uint64(start + half - 1)] < key, start + half, start)
        count -= half
    return start + (count > 0 and values[start] < key)


@jit_internal
def find_lower_bound_exponential(values: Ints, start: int, end: int, key: int) -> int:
    """Returns `find_lower_bound` by exponential search: faster for results near `start`."""
    step = 2
    while start + step < end and values[np.uint64(start + step - 1)] < key:
        start += step
        step *= 8
    return find_lower_bound(values, start, min(start + step, end), key)
