"""The target CPU, and the compilation of LLVM IR to machine code."""

from __future__ import annotations

import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_void_p
from dataclasses import dataclass
from functools import cache, lru_cache

import llvmlite.binding as llvm

_LLVM_LOCK = threading.Lock()
MAX_CACHED_SOURCE_LENGTH = 200_000


@dataclass(frozen=True, slots=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]

    @staticmethod
    @cache
    def from_host() -> Target:
        triple = llvm.get_process_triple()
        try:
            features = [
                name for name, is_enabled in llvm.get_host_cpu_features().items() if is_enabled
            ]
        except RuntimeError:  # LLVM cannot detect features here, so use the baseline ISA.
            return Target(triple, "", frozenset())
        return Target(triple, llvm.get_host_cpu_name(), frozenset(features))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def lane_count(self) -> int:
        """The number of float32 lanes in a vector register."""
        return 16 if "avx512bw" in self.features else 8 if "avx" in self.features else 4

    @property
    def register_count(self) -> int:
        return 16 if self.is_x86 and self.lane_count < 16 else 32

    def _create_target_machine(self) -> llvm.TargetMachine:
        if self.triple == Target.from_host().triple:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
        else:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        features = ",".join(f"+{name}" for name in sorted(self.features))
        if self == Target.from_host() and self.cpu:
            # A hypervisor may disable features that the CPU name implies.
            features = llvm.get_host_cpu_features().flatten()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, features, opt=2, jit=True)

    def emit_assembly(self, source: str) -> str:
        with _LLVM_LOCK, llvm.parse_assembly(source) as module:
            module.triple = self.triple
            return str(self._create_target_machine().emit_assembly(module))


class MachineCode:
    """Owns compiled functions, which are valid while it lives. It does not keep `source`."""

    def __init__(self, target: Target, source: str) -> None:
        with (
            _LLVM_LOCK,
            llvm.create_context() as context,
            llvm.parse_assembly(source, context) as module,
        ):
            module.triple = target.triple
            self._engine = llvm.create_mcjit_compiler(module, target._create_target_machine())
            self._engine.finalize_object()
            self._engine.remove_module(module)

    def get_address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def get_function(self, name: str, argument_count: int) -> Callable[..., None]:
        """Returns the void function `name`, whose arguments are all pointers or int64."""
        return CFUNCTYPE(None, *[c_void_p] * argument_count)(self.get_address(name))


_compile_cached = lru_cache(8)(MachineCode)


def compile_module(target: Target, source: str) -> MachineCode:
    """Compiles `source`, with a cache for small modules. Machine code holds no weights."""
    return (_compile_cached if len(source) <= MAX_CACHED_SOURCE_LENGTH else MachineCode)(
        target, source
    )
