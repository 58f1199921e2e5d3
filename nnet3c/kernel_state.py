"""Passes the state of many streams to one kernel call, as an array of addresses.

A state is a named tuple of C-contiguous arrays, integers, floats, booleans and other such tuples.
Passing one to a kernel holds the GIL for about a microsecond an array, and a list of them cannot
be passed at all. So a `StateHandle` describes it once in int64 words, which kernels read.
"""

import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any, cast

import numba
import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array


class StateHandle[State]:
    """Keeps the arrays of `state` alive, and has the `address` that a state loader takes.

    No kernel may be using the address while `state` is assigned, or after the handle is dropped.
    Kernels can change the arrays' elements, so a counter is an element, and not a number field.
    """

    __slots__ = "_field_words", "_fields", "_prototypes", "_state", "_words", "address"

    def __init__(self, prototype: State, state: State) -> None:
        self._prototypes, self._fields = _flatten_fields(prototype), _flatten_fields(state)
        self._state = state
        pairs = zip(self._prototypes, self._fields, strict=True)
        self._field_words = list(itertools.starmap(_encode_field, pairs))
        self._words = np.fromiter(itertools.chain.from_iterable(self._field_words), np.int64)
        self.address: int = self._words.ctypes.data

    @property
    def state(self) -> State:
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        """Replaces the state at the same address, as when an array has grown."""
        fields = _flatten_fields(state)
        rows = zip(self._prototypes, fields, self._fields, self._field_words, strict=True)
        field_words = [
            words if field is old_field else _encode_field(prototype, field)
            for prototype, field, old_field, words in rows
        ]
        self._words[:] = list(itertools.chain.from_iterable(field_words))
        self._state, self._fields, self._field_words = state, fields, field_words


def count_array_bytes(state: object) -> int:
    """Returns the total size of the arrays in `state`."""
    return sum(field.nbytes for field in _flatten_fields(state) if isinstance(field, np.ndarray))


def _flatten_fields(state: object) -> list[Any]:
    """Returns the arrays and numbers in the nested tuples of `state`, depth first."""
    fields, stack = [], [state]
    while stack:
        if isinstance(value := stack.pop(), tuple):
            stack += value[::-1]
        else:
            fields.append(value)
    return fields


def _encode_field(prototype: Any, value: Any) -> tuple[int, ...]:
    """Kernels do not check types, so a mismatch with `prototype` must be caught here."""
    if isinstance(prototype, float):
        return struct.unpack("q", struct.pack("d", value))
    if not isinstance(prototype, np.ndarray):
        return (int(value),)
    is_writable_enough = value.flags.writeable >= prototype.flags.writeable
    is_same_type = (value.dtype, value.ndim) == (prototype.dtype, prototype.ndim)
    if not (is_same_type and is_writable_enough and value.flags.c_contiguous):
        actual = f"{value.ndim}-D {value.dtype} with flags {value.flags.num:#x}"
        expected = f"C-contiguous {prototype.ndim}-D {prototype.dtype}"
        raise TypeError(f"A state's array is {actual}; expected {expected}.")
    return value.ctypes.data, *value.shape


def define_state_loader[State](prototype: State) -> Callable[[int], State]:
    """Returns `load(address)` for kernels, which gives a handle's state, typed as `prototype`.

    Only the types in `prototype` matter, so its arrays can be empty. The loaded arrays have no
    reference count, and must not outlive the kernel's call.
    """
    state_type = numba.typeof(prototype)  # type: ignore[no-untyped-call]

    def load_state(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            words = builder.inttoptr(arguments[0], cgutils.intp_t.as_pointer())
            loads = (
                builder.load(builder.gep(words, [cgutils.intp_t(i)])) for i in itertools.count()
            )
            return _emit_value(context, builder, state_type, loads)

        return state_type(numba.int64), generate

    return cast(Callable[[int], State], intrinsic(load_state))


def _emit_value(context: Any, builder: Any, value_type: Any, words: Iterator[Any]) -> Any:
    if isinstance(value_type, types.BaseTuple):
        field_types = cast(Any, value_type).types
        fields = [_emit_value(context, builder, field_type, words) for field_type in field_types]
        return context.make_tuple(builder, value_type, fields)
    if isinstance(value_type, types.Float):
        return builder.bitcast(next(words), context.get_value_type(types.float64))
    if not isinstance(value_type, types.Array):
        return context.cast(builder, next(words), types.int64, value_type)
    array = context.make_array(value_type)(context, builder)
    data = builder.inttoptr(next(words), array.data.type)
    shape = [next(words) for _ in range(value_type.ndim)]
    item_size = context.get_abi_sizeof(context.get_data_type(value_type.dtype))
    strides = [cgutils.intp_t(item_size)]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    populate_array(array, data, shape, strides, item_size, meminfo=None)  # type: ignore[no-untyped-call]
    return array._getvalue()
