"""Descriptors, which define a node's input in terms of other nodes at other indexes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from nnet3c.errors import Error


@dataclass(frozen=True, slots=True)
class Descriptor:
    args: tuple[Descriptor, ...]

    def __str__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self.get_config_args()))})"

    def get_config_args(self) -> tuple[object, ...]:
        """Returns the arguments in the order of Kaldi's config syntax."""
        return self.args


@dataclass(frozen=True, slots=True)
class NodeName(Descriptor):
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Const(Descriptor):
    value: float
    dim: int

    def get_config_args(self) -> tuple[object, ...]:
        return (self.value, self.dim)


@dataclass(frozen=True, slots=True)
class Scale(Descriptor):
    scale: float

    def get_config_args(self) -> tuple[object, ...]:
        return (self.scale, *self.args)


@dataclass(frozen=True, slots=True)
class Offset(Descriptor):
    t: int
    x: int = 0

    def get_config_args(self) -> tuple[object, ...]:
        return (*self.args, self.t, self.x) if self.x else (*self.args, self.t)


@dataclass(frozen=True, slots=True)
class Round(Descriptor):
    period: int

    def get_config_args(self) -> tuple[object, ...]:
        return (*self.args, self.period)


@dataclass(frozen=True, slots=True)
class ReplaceIndex(Descriptor):
    variable: Literal["t", "x"]
    value: int

    def get_config_args(self) -> tuple[object, ...]:
        return (*self.args, self.variable, self.value)


class Switch(Descriptor):
    """Selects args[t % len(args)]."""


class Sum(Descriptor):
    """The sum of the arguments. Computable when all of them are."""


class Append(Descriptor):
    """The concatenation of the arguments."""


class IfDefined(Descriptor):
    """The argument where it is computable, and zeros elsewhere."""


class Failover(Descriptor):
    """The first argument where that is computable, and the second elsewhere."""


def walk(descriptor: Descriptor) -> Iterator[Descriptor]:
    """Yields `descriptor` and all nested descriptors in pre-order."""
    stack = [descriptor]
    while stack:
        current = stack.pop()
        yield current
        stack.extend(reversed(current.args))


def get_node_names(descriptor: Descriptor) -> list[str]:
    return [inner.name for inner in walk(descriptor) if isinstance(inner, NodeName)]


def get_terms(descriptor: Descriptor) -> list[Descriptor]:
    """Returns the appended terms of `descriptor` in Kaldi's normal form.

    `Append` is lifted to the top, so each half of `IfDefined(Append(a, b))` is defined or zero
    independently. Index changes are moved below `Sum`, `Failover` and `IfDefined`.
    """
    arg_terms = [get_terms(arg) for arg in descriptor.args]
    if isinstance(descriptor, Append):
        return [term for term_list in arg_terms for term in term_list]
    if len({len(term_list) for term_list in arg_terms}) > 1:
        raise Error(
            f"The arguments of {type(descriptor).__name__} append different numbers of terms: "
            f"{[len(term_list) for term_list in arg_terms]}.",
            "Use the same number of appended terms in each argument.",
        )
    return [_sink_index_change(replace(descriptor, args=args)) for args in zip(*arg_terms)] or [
        descriptor
    ]


def _sink_index_change(descriptor: Descriptor) -> Descriptor:
    if isinstance(descriptor, Offset | Round | ReplaceIndex | Scale):
        (inner,) = descriptor.args
        if isinstance(inner, Sum | Failover | IfDefined):
            new_args = (_sink_index_change(replace(descriptor, args=(arg,))) for arg in inner.args)
            return replace(inner, args=tuple(new_args))
    return descriptor


def get_term_dim(term: Descriptor, dims: Mapping[str, int]) -> int:
    """Returns the dimension of `term`, which has no `Append`, from the node dimensions `dims`."""
    term_dims = {dims[name] for name in get_node_names(term)}
    term_dims |= {inner.dim for inner in walk(term) if isinstance(inner, Const)}
    if len(term_dims) > 1:
        dims_text = " and ".join(map(str, sorted(term_dims)))
        raise Error(f"{term} combines dimensions {dims_text}; expected equal dimensions.")
    return term_dims.pop()


def compute_modulus(descriptor: Descriptor) -> int:
    """Returns Kaldi's modulus, which ignores the arguments of `Round` and `ReplaceIndex`."""
    if isinstance(descriptor, Round):
        return descriptor.period
    if isinstance(descriptor, ReplaceIndex):
        return 1
    period = len(descriptor.args) if isinstance(descriptor, Switch) else 1
    return math.lcm(period, *map(compute_modulus, descriptor.args))
