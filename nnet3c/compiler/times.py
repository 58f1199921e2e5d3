"""Time maps, which select the frame that a read accesses, and the conditions that guard them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from nnet3c.arrays import Ints

Times = TypeVar("Times", int, Ints)
type Step = tuple[Literal["offset", "round", "fix"], int]


@dataclass(frozen=True, slots=True)
class TimeMap:
    """A function of t: offsets and roundings in order, or one fixed time."""

    steps: tuple[Step, ...] = ()

    def __call__(self, t: Times) -> Times:
        for operation, value in self.steps:
            if operation == "offset":
                t = t + value
            elif operation == "round":
                t = t - t % value
            else:
                t = t * 0 + value  # Keeps the shape of an array.
        return t

    def append_steps(self, *steps: Step) -> TimeMap:
        """Returns the simplified map that applies this map and then `steps`."""
        composed_steps = self.steps
        for operation, value in steps:
            if operation == "fix" or TimeMap(composed_steps).is_fixed:
                composed_steps = (("fix", TimeMap((*composed_steps, (operation, value)))(0)),)
                continue
            if operation == "offset" and composed_steps and composed_steps[-1][0] == "offset":
                composed_steps, value = composed_steps[:-1], value + composed_steps[-1][1]
            if value != (0 if operation == "offset" else 1):
                composed_steps = (*composed_steps, (operation, value))
        return TimeMap(composed_steps)

    @property
    def is_fixed(self) -> bool:
        return bool(self.steps) and self.steps[0][0] == "fix"

    @property
    def is_shift(self) -> bool:
        return all(operation == "offset" for operation, _ in self.steps)

    @property
    def period(self) -> int:
        return math.lcm(*(value for operation, value in self.steps if operation == "round"))

    @property
    def total_offset(self) -> int:
        """An upper bound on map(t) - t, unless the map is fixed."""
        return sum(value for operation, value in self.steps if operation == "offset")

    @property
    def max_offset(self) -> int:
        """An upper bound on |map(t) - t|, unless the map is fixed."""
        min_offset = self.total_offset - sum(
            value - 1 for operation, value in self.steps if operation == "round"
        )
        return max(self.total_offset, -min_offset)


@dataclass(frozen=True, slots=True)
class Computable:
    vertex: str
    time: TimeMap


@dataclass(frozen=True, slots=True)
class InPhase:
    """time(t) mod period == residue."""

    time: TimeMap
    period: int
    residue: int


@dataclass(frozen=True, slots=True)
class AllOf:
    conditions: tuple[Condition, ...]


@dataclass(frozen=True, slots=True)
class AnyOf:
    conditions: tuple[Condition, ...]


type Condition = Computable | InPhase | AllOf | AnyOf


@dataclass(frozen=True, slots=True)
class Guard:
    """Holds if `condition` equals `expected` in the first chunk that requires `owner` at `time`.

    This is Kaldi's rule that a value is computed once and never revised. `owner` is a vertex of the
    original network, so the guard stays valid wherever a pass moves its read.
    """

    owner: str
    condition: Condition
    expected: bool = True
    time: TimeMap = TimeMap()


@dataclass(frozen=True, slots=True)
class GuardedTimeMap:
    """A read at time(t) that is performed if all `guards` hold, and otherwise gives zeros."""

    time: TimeMap = TimeMap()
    guards: tuple[Guard, ...] = ()

    def compose_with(self, inner: GuardedTimeMap) -> GuardedTimeMap:
        """Returns the composition of this read with `inner`, a read that its source makes."""
        inner_guards = (
            replace(guard, time=self.time.append_steps(*guard.time.steps)) for guard in inner.guards
        )
        return GuardedTimeMap(
            self.time.append_steps(*inner.time.steps), (*self.guards, *inner_guards)
        )


type Use = tuple[str, GuardedTimeMap]
"""The name of a source, and the time map with which it is read."""
