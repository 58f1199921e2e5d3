from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnet3c.jit import jit_kernel, make_read_only
from nnet3c.kernel_state import StateHandle, define_state_loader

RECORD = np.dtype([("index", "<i4"), ("value", "<f4"), ("unused", "<i4")])


class Options(NamedTuple):
    scale: float
    offset: int
    is_enabled: bool


class State(NamedTuple):
    options: Options
    records: np.ndarray
    sums: np.ndarray


PROTOTYPE = State(Options(0.0, 0, False), make_read_only(np.empty(0, RECORD)), np.empty((0, 0)))
load_state = define_state_loader(PROTOTYPE)


@jit_kernel
def accumulate_records(addresses):
    for address in addresses:
        options, records, sums = load_state(address)
        if options.is_enabled:
            for record in records:
                sums[1, record["index"]] += options.scale * record["value"] + options.offset


def create_state(is_enabled, column_count):
    records = np.array([(0, 1, 0), (2, 4, 0)], RECORD)
    return State(Options(0.5, -3, is_enabled), records, np.zeros((2, column_count)))


def test_a_kernel_updates_each_state_and_follows_a_replacement():
    handles = [StateHandle(PROTOTYPE, create_state(flag, 3)) for flag in (True, False)]
    addresses = np.array([handle.address for handle in handles])
    accumulate_records(addresses)
    assert_array_equal([handle.state.sums[1] for handle in handles], [[-2.5, 0, -1], [0, 0, 0]])
    handles[1].state = create_state(True, 4)
    accumulate_records(addresses[1:])
    assert_array_equal(handles[1].state.sums, [[0, 0, 0, 0], [-2.5, 0, -1, 0]])


@pytest.mark.parametrize(
    "sums",
    [
        np.zeros((2, 3), np.float32),
        np.zeros(3),
        np.zeros((3, 2)).T,
        make_read_only(np.ones((2, 3))),
    ],
)
def test_an_array_of_another_type_is_refused(sums):
    with pytest.raises(TypeError, match="expected C-contiguous 2-D float64"):
        StateHandle(PROTOTYPE, create_state(True, 3)._replace(sums=sums))
