"""The graph that passes rewrite: named values, each a function of other values in time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.compiler.times import GuardedTimeMap, Use
from nnet3c.network import expressions as ex
from nnet3c.network.rows import ZEROS, RowSegment

_IDENTITY = GuardedTimeMap()


@dataclass(frozen=True, eq=False)
class Read(ex.Leaf):
    """At position p: `width` columns of `source` from starts[p], at time_maps[map_indexes[p]]."""

    source: str
    starts: Ints
    time_maps: tuple[GuardedTimeMap, ...]
    map_indexes: Ints

    @classmethod
    def from_columns(
        cls, source: str, start: int, width: int, time_map: GuardedTimeMap = _IDENTITY
    ) -> Read:
        return cls(width, (), source, np.array([start]), (time_map,), np.zeros(1, np.int64))

    @cached_property
    def key(self) -> object:
        """A hashable key that is equal for reads of the same data."""
        return (
            self.source,
            self.width,
            self.time_maps,
            self.starts.tobytes(),
            self.map_indexes.tobytes(),
        )

    @property
    def is_unconditional(self) -> bool:
        return not any(time_map.guards for time_map in self.time_maps) and ZEROS not in self.starts

    @property
    def is_constant_offset(self) -> bool:
        """Whether the read is unconditional, and of one row at a constant time offset."""
        return (
            len(self.time_maps) == 1 and self.time_maps[0].time.is_shift and self.is_unconditional
        )

    def compose_time_maps(self, outer: GuardedTimeMap) -> Read:
        """Returns this read with its time maps composed after `outer`."""
        return replace(self, time_maps=tuple(map(outer.compose_with, self.time_maps)))


@dataclass(frozen=True, eq=False)
class Value:
    """A row of `dim` numbers at each required time. An input has no segments."""

    dim: int
    segments: tuple[RowSegment, ...] = ()
    is_fixed: bool = False
    """Whether the value is read at one absolute time, and so stays live for the whole stream."""

    @classmethod
    def from_expression(cls, expr: ex.Expr, is_fixed: bool = False) -> Value:
        return cls(expr.width, (RowSegment(np.zeros(1, np.int64), expr.width, expr),), is_fixed)

    @cached_property
    def reads(self) -> list[Read]:
        return [read for segment in self.segments for read in ex.find_instances(segment.expr, Read)]

    @cached_property
    def uses(self) -> list[Use]:
        return list(
            dict.fromkeys(
                (read.source, time_map) for read in self.reads for time_map in read.time_maps
            )
        )

    def rewrite_expressions(self, transform: Callable[[ex.Expr], ex.Expr]) -> Value:
        """Returns this value with `transform` applied to the expression of every segment."""
        exprs = [transform(segment.expr) for segment in self.segments]
        if all(expr is segment.expr for expr, segment in zip(exprs, self.segments)):
            return self
        return replace(
            self,
            segments=tuple(
                replace(segment, expr=expr) for segment, expr in zip(self.segments, exprs)
            ),
        )


@dataclass(frozen=True, eq=False)
class Graph:
    values: Mapping[str, Value]
    """Sorted with sources first, except in recurrences."""
    outputs: Mapping[str, str]
    """The value name for each output. No other value reads an output's value."""

    @property
    def uses(self) -> dict[str, list[Use]]:
        return {name: value.uses for name, value in self.values.items()}

    def find_live_values(self) -> Iterator[str]:
        """Returns the names of the values that an output depends on, in graph order."""
        live_names = set(self.outputs.values())
        worklist = list(live_names)
        while worklist:
            sources = {read.source for read in self.values[worklist.pop()].reads} - live_names
            live_names |= sources
            worklist += sources
        return (name for name in self.values if name in live_names)

    def find_readers(self) -> dict[str, set[str]]:
        """Returns, for each value, the names of the live values that read it."""
        readers: dict[str, set[str]] = {name: set() for name in self.values}
        for name in self.find_live_values():
            for read in self.values[name].reads:
                readers[read.source].add(name)
        return readers
