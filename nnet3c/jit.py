"""The Numba decorators and intrinsics that all kernels of this package use."""

import logging
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic
from numpy.typing import NDArray

from nnet3c.kernel_cache import KernelCache

type Array = NDArray[Any]
type Record = Any
"""An element of a structured array. In a kernel it is a reference, so its fields are mutable."""

logger = logging.getLogger("nnet3c")
to_int64 = cast(Callable[[Any], int], np.int64)
"""Casts to int64. In a kernel, `int` does not widen an int32."""
to_index = cast(Callable[[Any], int], np.uint32)
"""Casts an index to unsigned, so that a kernel omits the test for a negative index."""


class _LinkOnlyLibrary(JITCodeLibrary):
    """LLVM IR that is optimised and compiled only as part of the kernels that call it.

    Numba's default does both for each function and all its callees, at every level of calls.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> Any:
        """Numba uses this only to call `set_env`, which would need machine code."""
        return self

    def set_env(self, name: str, environment: object) -> None:
        """The environment holds Python objects, which code without the GIL does not use."""


class _LinkOnlyCompiler(Compiler):
    def __init__(self, typing_context: Any, target_context: Any, _: None, *arguments: Any) -> None:
        library = _LinkOnlyLibrary(target_context.codegen(), "internal")  # type: ignore[no-untyped-call]
        super().__init__(typing_context, target_context, library, *arguments)  # type: ignore[no-untyped-call]


def _compile_kernel[Kernel](function: Kernel, cache: bool = True, **options: object) -> Kernel:
    jit: Any = numba.njit
    options.setdefault("_nrt", True)  # Numba would inherit it from the first caller.
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    if options.get("no_cpython_wrapper"):
        options["pipeline_class"] = _LinkOnlyCompiler
    dispatcher = jit(**options)(function)
    if cache:
        dispatcher._cache = KernelCache(dispatcher)
    return cast(Kernel, dispatcher)


def jit_kernel[Kernel](function: Kernel) -> Kernel:
    """Compiles `function` without bounds checks. Callers must validate indexes read from files."""
    return _compile_kernel(function)


def jit_no_allocation[Kernel](function: Kernel) -> Kernel:
    """Compiles `function`, which must not allocate, without reference counting."""
    return _compile_kernel(function, _nrt=False)


def jit_internal[Kernel](function: Kernel) -> Kernel:
    """Like `jit_no_allocation`, without a Python entry point or a cache entry."""
    return _compile_kernel(function, False, _nrt=False, no_cpython_wrapper=True)


def jit_allocating[Kernel](function: Kernel) -> Kernel:
    """Like `jit_kernel`, without a Python entry point or a cache entry."""
    return _compile_kernel(function, False, no_cpython_wrapper=True)


def jit_inline[Kernel](function: Kernel) -> Kernel:
    """Like `jit_internal`, and inlines `function` into its callers, so no argument is copied."""
    return _compile_kernel(function, False, _nrt=False, no_cpython_wrapper=True, forceinline=True)


def jit_vectorized[Kernel](function: Kernel) -> Kernel:
    """Compiles `function` with floating-point reassociation, so that its sums vectorise."""
    return _compile_kernel(function, fastmath={"reassoc", "contract"})


def _define_select(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = builder.select(*arguments)
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        return result

    return numba.int64(numba.boolean, numba.int64, numba.int64), generate_code


select_branchless = cast(Callable[[bool, int, int], int], intrinsic(_define_select))
"""Returns `if_true if condition else if_false` in a kernel, without an unpredictable branch."""


def _define_prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])

    return numba.void(array, numba.int64), generate_code


prefetch = cast(Callable[[Array, int], None], intrinsic(_define_prefetch))
"""Prefetches `array[index]` into the CPU cache. `index` may be out of bounds."""


def _define_copy_to_stack(_: Any, record: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        numba_utilities: Any = cgutils
        copy = numba_utilities.alloca_once(builder, context.get_data_type(record))
        numba_utilities.raw_memcpy(builder, copy, arguments[0], cgutils.intp_t(1), record.size)
        return copy

    return record(record), generate_code


copy_to_stack = cast(Callable[[Record], Record], intrinsic(_define_copy_to_stack))
"""Returns a mutable copy of `record`, which is valid until the calling kernel returns.

LLVM keeps the fields in registers if the copy is passed only to `jit_inline` functions.
"""


def make_read_only(array: Array) -> Array:
    """Marks `array` read-only like a memory map, so that Numba compiles one kernel for both."""
    array.flags.writeable = False
    return array
