"""A vector of 16 float32 values for kernels, and the matrix product that is built on it.

The loops of feature extraction are too short for LLVM's vectoriser. Each lane is computed alone,
in a fixed order, so a result does not depend on the lane or on the other lanes.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from nnet3c.arrays import Floats
from nnet3c.jit import jit_internal

type Vector = Any

VECTOR_SIZE = 16
COMPLEX_COUNT = VECTOR_SIZE // 2
"""A vector of complex numbers holds this number of real parts, then the imaginary parts."""


class _VectorType(numba.types.Type):
    pass


_VECTOR = _VectorType("float32x16")


def _get_llvm_type() -> Any:
    return ir.VectorType(ir.FloatType(), VECTOR_SIZE)


register_model(_VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _get_llvm_type())  # type: ignore[no-untyped-call]
)


def _emit_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type = signature.args[0]
    assert (array_type.dtype, array_type.layout) == (numba.float32, "C")
    data = context.make_array(array_type)(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _get_llvm_type().as_pointer())


def _define_load(_: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, signature, arguments), align=4)

    return _VECTOR(array, numba.int64), generate_code


def _define_store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_pointer(context, builder, signature, arguments), align=4)

    return numba.void(array, numba.int64, _VECTOR), generate_code


load_vector = cast(Callable[[Floats, int], Vector], intrinsic(_define_load))
"""Returns the elements of a C-contiguous `array` that start at the flat `index`."""
store_vector = cast(Callable[[Floats, int, Vector], None], intrinsic(_define_store))


def _define_copy(_: Any, source: Any, target: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        assert (source.dtype, source.layout, target.layout) == (target.dtype, "C", "C")
        source_array = context.make_array(source)(context, builder, arguments[0])
        target_array = context.make_array(target)(context, builder, arguments[1])
        sizes = target_array.nitems, target_array.itemsize
        cast(Any, cgutils).raw_memmove(builder, target_array.data, source_array.data, *sizes)

    return numba.void(source, target), generate_code


copy_elements = cast(Callable[[Floats, Floats], None], intrinsic(_define_copy))
"""Fills `target` from the start of `source`, which may overlap it. Both are C-contiguous.

A slice assignment takes seconds to compile."""


def _emit_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(cgutils.int32_t, len(lanes))(lanes))


def _emit_broadcast(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    vector = builder.insert_element(_get_llvm_type()(None), value, cgutils.int32_t(0))
    return _emit_shuffle(builder, vector, vector, [0] * VECTOR_SIZE)


def _define_operation(emit: Callable[..., Any], *operand_types: Any) -> Any:
    """Returns an intrinsic's signature and code generator. A scalar operand is broadcast."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *(_emit_broadcast(builder, value) for value in arguments))

    parameters = (_VECTOR if operand == _VECTOR else numba.float32 for operand in operand_types)
    return _VECTOR(*parameters), generate_code


def _emit_multiply_add(builder: Any, *operands: Any) -> Any:
    function_type = ir.FunctionType(_get_llvm_type(), [_get_llvm_type()] * 3)
    name = f"llvm.fmuladd.v{VECTOR_SIZE}f32"
    return builder.call(builder.module.declare_intrinsic(name, (), function_type), operands)


def _emit_conjugate(builder: Any, vector: Any) -> Any:
    lanes = [*range(COMPLEX_COUNT), *range(VECTOR_SIZE + COMPLEX_COUNT, 2 * VECTOR_SIZE)]
    return _emit_shuffle(builder, vector, builder.fneg(vector), lanes)


def _emit_multiply_by_i(builder: Any, vector: Any) -> Any:
    lanes = [*range(VECTOR_SIZE + COMPLEX_COUNT, 2 * VECTOR_SIZE), *range(COMPLEX_COUNT)]
    return _emit_shuffle(builder, vector, builder.fneg(vector), lanes)


def _create_intrinsic(definition: Callable[..., Any]) -> Callable[..., Vector]:
    return cast(Callable[..., Vector], intrinsic(definition))


broadcast = _create_intrinsic(lambda _, a: _define_operation(lambda _, vector: vector, a))
add = _create_intrinsic(lambda _, a, b: _define_operation(ir.IRBuilder.fadd, a, b))
subtract = _create_intrinsic(lambda _, a, b: _define_operation(ir.IRBuilder.fsub, a, b))
multiply = _create_intrinsic(lambda _, a, b: _define_operation(ir.IRBuilder.fmul, a, b))
multiply_add = _create_intrinsic(lambda _, a, b, c: _define_operation(_emit_multiply_add, a, b, c))
"""Returns `a * b + c`."""
conjugate = _create_intrinsic(lambda _, a: _define_operation(_emit_conjugate, a))
multiply_by_i = _create_intrinsic(lambda _, a: _define_operation(_emit_multiply_by_i, a))


def pad_columns(array: Floats) -> Floats:
    """Returns `array` as float32, with zeros that make its last axis a whole number of vectors."""
    widths = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % VECTOR_SIZE)]
    return np.pad(np.ascontiguousarray(array, np.float32), widths)


def pack_affine(weights: Floats) -> Floats:
    """Converts `weights`, whose last row is the bias, to (column block, row, column in block)."""
    return pad_columns(weights).reshape(len(weights), -1, VECTOR_SIZE).transpose(1, 0, 2).copy()


@jit_internal
def apply_affine(inputs: Floats, row_count: int, weights: Floats, outputs: Floats) -> None:
    """Fills `row_count` rows of `outputs`, given the `weights` from `pack_affine`.

    An input that is longer than a row of `inputs` continues in the next rows, which splices them.
    """
    input_dim = weights.shape[1] - 1
    for block in range(len(weights)):
        block_weights = weights[block]
        for row0 in range(0, row_count, 4):  # Past the end, the last row is computed again.
            row1, row2 = min(row0 + 1, row_count - 1), min(row0 + 2, row_count - 1)
            row3 = min(row0 + 3, row_count - 1)
            sum0 = sum1 = sum2 = sum3 = load_vector(block_weights, input_dim * VECTOR_SIZE)
            for index in range(input_dim):
                vector = load_vector(block_weights, index * VECTOR_SIZE)
                sum0 = multiply_add(inputs[row0, index], vector, sum0)
                sum1 = multiply_add(inputs[row1, index], vector, sum1)
                sum2 = multiply_add(inputs[row2, index], vector, sum2)
                sum3 = multiply_add(inputs[row3, index], vector, sum3)
            for row, total in ((row0, sum0), (row1, sum1), (row2, sum2), (row3, sum3)):
                store_vector(outputs, row * outputs.shape[1] + block * VECTOR_SIZE, total)
