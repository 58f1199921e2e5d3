"""A stable sort of small integer keys. NumPy's sorts take Numba seconds to compile."""

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.jit import jit_allocating


@jit_allocating
def sort_by_key(keys: Ints, key_count: int) -> tuple[Ints, Ints]:
    """Returns `(order, offsets)`: `order[offsets[k] : offsets[k + 1]]` are the indexes of key k."""
    offsets = np.zeros(key_count + 2, np.int64)
    for index in range(len(keys)):
        offsets[keys[index] + 2] += 1
    for key in range(key_count):
        offsets[key + 2] += offsets[key + 1]
    order = np.empty(len(keys), np.int64)
    for index in range(len(keys)):
        order[offsets[keys[index] + 1]] = index
        offsets[keys[index] + 1] += 1
    return order, offsets
