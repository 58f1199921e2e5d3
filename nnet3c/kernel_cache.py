"""Caches compiled Numba kernels, keyed on everything that is compiled into them.

Numba's own cache checks only the file that defines a kernel, although the machine code includes
the kernel's callees and the values of their globals, which may come from any module.
"""

import functools
import hashlib
import logging
import os
import pickle
import sys
from enum import EnumType
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic

from nnet3c.disk_cache import get_cache_directory, load_entry, store_entry

MAX_KERNEL_COUNT = 256
"""Enough for all kernels of several releases, Python versions or processors."""


class KernelCache(NullCache):
    """Implements Numba's cache interface for `dispatcher`, with one entry for each signature."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher
        self._directory = get_cache_directory() / "kernels"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        if entry := load_entry(self._directory / self._compute_entry_name(sig)):
            return CompileResult._rebuild(target_context, *pickle.loads(entry[0].data))  # type: ignore[no-untyped-call]
        _log_compilation()
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:  # Such code embeds addresses of this process.
            return
        payload = np.frombuffer(serialize.dumps(cres._reduce()), np.uint8)  # type: ignore[no-untyped-call]
        store_entry(self._directory / self._compute_entry_name(sig), [payload], MAX_KERNEL_COUNT)

    def _compute_entry_name(self, signature: Any) -> str:
        function = self._dispatcher.py_func
        key = (
            [sys.version, numba.__version__, llvmlite.__version__, np.__version__],
            sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_")),
            self._dispatcher.targetctx.codegen().magic_tuple(),
            _Fingerprinter(function.__module__).describe_value((self._dispatcher, signature)),
        )
        return f"{function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.kernel"


class _Fingerprinter:
    """Describes a kernel and its transitive dependencies in the package of `module_name`.

    Descriptions come from the loaded objects, not their files. Each is independent of paths
    and line numbers, and matches the compiled code even if a file changes after its import.
    """

    def __init__(self, module_name: str) -> None:
        self._package_prefix = module_name.partition(".")[0] + "."
        self._visit_indexes: dict[object, int] = {}

    def describe_value(self, value: Any, names: tuple[str, ...] = ()) -> object:
        """Returns a structure whose `repr` is equal across processes for equivalent values.

        `names` are the attributes that the referring code may read, if `value` is a module.
        """
        match value:
            case Dispatcher():
                return self.describe_value((value.targetoptions, value.locals, value.py_func))
            case _Intrinsic():
                return self.describe_value(value._defn)
            case numba.types.Type():
                return self.describe_value((type(value), value.key))
            case FunctionType() if self._is_in_package(value.__module__):
                return self._register_visit(value) or self._describe_function(value)
            case ModuleType() if self._is_in_package(value.__name__):
                visit_index = self._register_visit((value, names))
                return visit_index or self._describe_namespace(vars(value), names)
            case ModuleType():
                return value.__name__
            case CodeType():
                bytecode = value.co_code, value.co_exceptiontable
                return bytecode, value.co_names, self.describe_value(value.co_consts)
            case np.ndarray():
                return value.dtype, value.shape, value.strides, value.tobytes()
            case tuple() | list():
                return [self.describe_value(element) for element in (type(value), *value)]
            case dict():
                return {name: self.describe_value(element) for name, element in value.items()}
            case set() | frozenset():
                return sorted(map(repr, value))
            case EnumType():
                return value.__module__, dict(value.__members__)
            case type() if issubclass(value, tuple) and hasattr(value, "_fields"):
                defaults = self.describe_value(getattr(value, "_field_defaults", None))
                return value.__module__, value.__qualname__, value._fields, defaults
            case _ if hasattr(value, "__qualname__"):
                return getattr(value, "__module__", None), value.__qualname__
        return value

    def _describe_function(self, function: FunctionType) -> object:
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        code = function.__code__
        return (
            (function.__module__, function.__qualname__, code.co_varnames),
            self.describe_value((code, function.__defaults__, closure)),
            self._describe_namespace(function.__globals__, _collect_names(code)),
        )

    def _describe_namespace(self, namespace: dict[str, Any], names: tuple[str, ...]) -> object:
        return {
            name: self.describe_value(namespace[name], names) for name in names if name in namespace
        }

    def _is_in_package(self, module_name: str) -> bool:
        return f"{module_name}.".startswith(self._package_prefix)

    def _register_visit(self, value: object) -> int | None:
        """Returns the positive index of an earlier visit to `value`, which ends a recursion."""
        visit_index = self._visit_indexes.get(value)
        self._visit_indexes.setdefault(value, len(self._visit_indexes) + 1)
        return visit_index


def _collect_names(code: CodeType) -> tuple[str, ...]:
    """Returns the global and attribute names in `code` and in its nested functions."""
    nested_codes = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return sum(map(_collect_names, nested_codes), code.co_names)


@functools.cache  # One message for each process.
def _log_compilation() -> None:
    logging.getLogger("nnet3c").warning(
        "Compiling the decoder, which can take half a minute. The result is cached."
    )
