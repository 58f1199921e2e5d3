"""Emits LLVM's textual IR, which is several times faster than building llvmlite's IR objects.

The text contains only numbers and generated names, never a name from a model.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnet3c.runtime.backends.native.target import Target


class Value(NamedTuple):
    type: str
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def lane_count(self) -> int:
        return int(self.type[1:].partition(" ")[0])

    @property
    def element_type(self) -> str:
        return self.type[:-1].rpartition(" ")[2]


def format_vector_type(lane_count: int, element_type: str = "float") -> str:
    return f"<{lane_count} x {element_type}>"


def create_constant(llvm_type: str, value: float) -> Value:
    """Returns `value` as a constant of `llvm_type`, in every lane if that is a vector type."""
    if llvm_type.startswith("<"):
        return Value(
            llvm_type, f"splat ({create_constant(Value(llvm_type, '').element_type, value)})"
        )
    if llvm_type != "float":
        return Value(llvm_type, str(int(value)))
    with np.errstate(over="ignore"):
        return Value(llvm_type, f"0x{struct.pack('>d', np.float32(value)).hex()}")


def _mangle_type(llvm_type: str) -> str:
    """Returns `llvm_type` as it appears in the name of an overloaded intrinsic."""
    return llvm_type.replace("<", "v").replace(" x ", "").strip(">").replace("float", "f32")


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def add_function(self, builder: FunctionBuilder) -> str:
        """Adds the function in `builder`, and returns its name. Equal functions share a name."""
        return self._names.setdefault(builder.format_definition(), f"f{len(self._names)}")

    def __str__(self) -> str:
        functions = (f"define void @{name}{text}" for text, name in self._names.items())
        # Without the first attribute, LLVM splits 512-bit vectors on some Intel processors.
        attributes = '"min-legal-vector-width"="512" "prefer-vector-width"="512" nounwind'
        return "\n".join(
            [*self.declarations.values(), *functions, f"attributes #0 = {{ {attributes} }}"]
        )


@dataclass
class Loop:
    index: Value
    carried: list[Value]
    """The loop-carried values. The body assigns the next ones; after the loop they are final."""
    step: Value | int


def _define_binary_instruction(
    opcode: str,
) -> Callable[[FunctionBuilder, Value, Value | float], Value]:
    return lambda builder, a, b: builder.emit_binary(opcode, a, b)


class FunctionBuilder:
    """Builds one void function. As in LLVM's IRBuilder, methods are named after instructions."""

    add, sub, mul, udiv = map(_define_binary_instruction, ("add", "sub", "mul", "udiv"))
    fadd, fsub, fmul, fdiv = map(_define_binary_instruction, ("fadd", "fsub", "fmul", "fdiv"))
    and_, or_ = map(_define_binary_instruction, ("and", "or"))
    shl, lshr, ashr = map(_define_binary_instruction, ("shl", "lshr", "ashr"))

    def __init__(self, module: Module, *argument_types: str) -> None:
        self.module, self.target = module, module.target
        self.args = [
            Value(llvm_type, f"%a{index}") for index, llvm_type in enumerate(argument_types)
        ]
        self._lines = ["b0:"]
        self._block = "b0"

    def format_definition(self) -> str:
        return (
            f"({', '.join(map(str, self.args))}) #0 {{\n" + "\n".join(self._lines) + "\nret void\n}"
        )

    def emit_instruction(self, llvm_type: str, instruction: str) -> Value:
        name = f"%v{len(self._lines)}"
        self._lines.append(instruction if llvm_type == "void" else f"{name} = {instruction}")
        return Value(llvm_type, name)

    def emit_binary(self, opcode: str, a: Value, b: Value | float) -> Value:
        return self.emit_instruction(a.type, f"{opcode} {a}, {_to_value(a, b).text}")

    def compare(self, predicate: str, a: Value, b: Value | float) -> Value:
        llvm_type = format_vector_type(a.lane_count, "i1") if a.type.startswith("<") else "i1"
        opcode = "fcmp" if "float" in a.type else "icmp"
        return self.emit_instruction(llvm_type, f"{opcode} {predicate} {a}, {_to_value(a, b).text}")

    def select(self, condition: Value, a: Value, b: Value | float) -> Value:
        return self.emit_instruction(a.type, f"select {condition}, {a}, {_to_value(a, b)}")

    def maximum(self, a: Value, b: Value | float) -> Value:
        """Returns the larger of `a` and `b`, in one instruction on x86. A NaN in `a` propagates."""
        is_less = self.compare("olt" if "float" in a.type else "slt", a, b)
        return self.select(is_less, _to_value(a, b), a)

    def minimum(self, a: Value, b: Value | float) -> Value:
        is_greater = self.compare("ogt" if "float" in a.type else "sgt", a, b)
        return self.select(is_greater, _to_value(a, b), a)

    def cast(self, opcode: str, a: Value, llvm_type: str) -> Value:
        return self.emit_instruction(llvm_type, f"{opcode} {a} to {llvm_type}")

    def call_external(self, name: str, llvm_type: str, *args: Value) -> Value:
        argument_types = ", ".join(arg.type for arg in args)
        self.module.declarations[name] = f"declare {llvm_type} @{name}({argument_types})"
        return self.emit_instruction(
            llvm_type, f"call {llvm_type} @{name}({', '.join(map(str, args))})"
        )

    def call_void(self, function: Value | str, *args: Value) -> None:
        callee = f"@{function}" if isinstance(function, str) else function.text
        self.emit_instruction("void", f"call void {callee}({', '.join(map(str, args))})")

    def call_intrinsic(self, name: str, *args: Value) -> Value:
        return self.call_external(f"llvm.{name}.{_mangle_type(args[0].type)}", args[0].type, *args)

    def fma(self, a: Value, b: Value | float, c: Value | float) -> Value:
        """Returns a * b + c, fused if the target has FMA."""
        return self.call_intrinsic("fmuladd", a, _to_value(a, b), _to_value(a, c))

    def gep(self, pointer: Value, offset: Value | int) -> Value:
        """Returns `pointer` plus `offset` bytes."""
        if offset == 0:
            return pointer
        return self.emit_instruction(
            "ptr", f"getelementptr i8, {pointer}, {_to_value(Value('i64', ''), offset)}"
        )

    def load(self, llvm_type: str, pointer: Value, offset: Value | int = 0) -> Value:
        return self.emit_instruction(
            llvm_type, f"load {llvm_type}, {self.gep(pointer, offset)}, align 4"
        )

    def store(self, value: Value, pointer: Value, offset: Value | int = 0) -> None:
        self.emit_instruction("void", f"store {value}, {self.gep(pointer, offset)}, align 4")

    def prefetch(self, pointer: Value) -> None:
        flags = (create_constant("i32", flag) for flag in (0, 2, 1))  # A read of data, into L2.
        self.call_external("llvm.prefetch.p0", "void", pointer, *flags)

    def shuffle(self, a: Value, lane_indexes: Sequence[int]) -> Value:
        if list(lane_indexes) == list(range(a.lane_count)):
            return a
        mask = (
            f"<{', '.join(f'i32 {lane}' for lane in lane_indexes)}>"
            if any(lane_indexes)
            else "zeroinitializer"
        )
        mask_type = format_vector_type(len(lane_indexes), "i32")
        instruction = f"shufflevector {a}, {a.type} poison, {mask_type} {mask}"
        return self.emit_instruction(
            format_vector_type(len(lane_indexes), a.element_type), instruction
        )

    def splat(self, a: Value, lane_count: int) -> Value:
        """Broadcasts the one-lane vector `a` to `lane_count` lanes."""
        return self.shuffle(a, [0] * lane_count)

    def reduce_lanes(self, a: Value, operation: str) -> Value:
        """Reduces `a` to one lane in a fixed order, with "fadd", "maximum" or "minimum"."""
        combine = {"fadd": self.fadd, "maximum": self.maximum, "minimum": self.minimum}[operation]
        if a.lane_count == 1:
            return a
        split_lane = 1 << (a.lane_count - 1).bit_length() - 1
        low, high = (
            self.shuffle(a, range(split_lane)),
            self.shuffle(a, range(split_lane, a.lane_count)),
        )
        if low.type == high.type:
            return self.reduce_lanes(combine(low, high), operation)
        return combine(self.reduce_lanes(low, operation), self.reduce_lanes(high, operation))

    def _begin_block(self, name: str) -> None:
        self._lines.append(f"{name}:")
        self._block = name

    @contextmanager
    def emit_loop(
        self,
        start: Value | int,
        stop: Value | int,
        step: Value | int = 1,
        carried: Sequence[Value] = (),
    ) -> Iterator[Loop]:
        """Emits a do-while loop: the body runs once, and again while the index is below `stop`."""
        entry_block, body_block = self._block, f"b{len(self._lines)}"
        self._lines.append(f"br label %{body_block}")
        self._begin_block(body_block)
        initial = [_to_value(Value("i64", ""), start), *carried]
        first_phi = len(self._lines)
        phis = [self.emit_instruction(value.type, "") for value in initial]
        loop = Loop(phis[0], phis[1:], step)
        yield loop
        next_index = self.add(loop.index, loop.step)
        for line, (initial_value, next_value) in enumerate(
            zip(initial, [next_index, *loop.carried]), first_phi
        ):
            self._lines[line] += (
                f"phi {initial_value.type} [{initial_value.text}, %{entry_block}], "
                f"[{next_value.text}, %{self._block}]"
            )
        should_continue = self.compare("slt", next_index, stop)
        exit_block = f"b{len(self._lines)}"
        self._lines.append(f"br {should_continue}, label %{body_block}, label %{exit_block}")
        self._begin_block(exit_block)

    @contextmanager
    def if_then(self, condition: Value) -> Iterator[None]:
        body_block, exit_block = f"b{len(self._lines)}", f"e{len(self._lines)}"
        self._lines.append(f"br {condition}, label %{body_block}, label %{exit_block}")
        self._begin_block(body_block)
        yield
        self._lines.append(f"br label %{exit_block}")
        self._begin_block(exit_block)


def _to_value(prototype: Value, value: Value | float) -> Value:
    """Returns `value`, converted to a constant of the type of `prototype` if it is a number."""
    return value if isinstance(value, Value) else create_constant(prototype.type, value)
