"""Components, their formulas, and the registry that maps a component type to its formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Floats
from nnet3c.errors import Error
from nnet3c.network.expressions import Expr, MatMul, find_instances
from nnet3c.network.rows import (
    Rows,
    RowSegment,
    count_expanded_values,
    count_row_values,
    sort_stages,
    store_expression,
)


@dataclass(frozen=True, slots=True)
class InputDependencies:
    """The input frames that a component requires in order to be computable at t."""

    required_offsets: tuple[int, ...] = (0,)
    """Offsets that must be computable. Any other offset is optional, and reads zeros if absent."""
    any_of_offsets: tuple[int, ...] = ()
    """Offsets of which at least one must be computable."""
    round_to: int = 1
    """Offsets are relative to t rounded down to a multiple of `round_to`."""
    output_period: int = 1
    """The output exists only where t is a multiple of `output_period`."""


@dataclass(frozen=True, eq=False)
class Formula:
    """The definition of a component's `output` in terms of its `input`."""

    input: Rows | None
    output: Rows
    dependencies: InputDependencies = InputDependencies()
    distributed_dim: int = 0
    """If nonzero, `output` is split into blocks of this dimension, at successive x indexes."""

    @property
    def output_dim(self) -> int:
        return self.distributed_dim or self.output.dim

    @cached_property
    def segments(self) -> list[RowSegment]:
        return [segment for rows in sort_stages(self.output) for segment in rows.segments]

    @cached_property
    def weight_count(self) -> int:
        matmuls = (
            matmul for segment in self.segments for matmul in find_instances(segment.expr, MatMul)
        )
        return sum(weights.size for matmul in matmuls for weights in matmul.weights)

    @cached_property
    def expanded_size(self) -> int:
        """The memory that the formula takes besides its weights, in values."""
        return sum(map(count_expanded_values, self.segments))

    @cached_property
    def row_value_count(self) -> int:
        return sum(map(count_row_values, self.segments))


def create_formula(
    input_rows: Rows | None,
    output: Expr | Rows,
    dependencies: InputDependencies = InputDependencies(),
) -> Formula:
    return Formula(
        input_rows, output if isinstance(output, Rows) else store_expression(output), dependencies
    )


@dataclass(frozen=True, eq=False)
class Component:
    """Kaldi's type name without "Component", and the component's fields in file order."""

    type: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    custom_formula: Formula | None = None
    """The formula of a component that Kaldi does not define, which cannot be saved."""

    @cached_property
    def formula(self) -> Formula:
        with np.errstate(all="ignore"):
            return self.custom_formula or COMPONENT_REGISTRY[self.type](self)

    def __getitem__(self, name: str) -> Any:
        if name not in self.fields:
            raise Error(f"The field <{name}> is missing.")
        return self.fields[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.fields.get(name, default)

    def get_size(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        """Returns the integer field `name`, after checking it against `minimum` and MAX_DIM."""
        value: int = self[name] if default is None else self.get(name, default)
        if value < minimum:
            raise Error(f"The field <{name}> is {value}; expected at least {minimum}.")
        return limits.MAX_DIM.check(value)

    def get_vector(self, name: str, dim: int | None = None) -> Floats:
        """Returns the vector field `name` in float64, after checking its length against `dim`."""
        values: Floats = self[name].astype(np.float64)
        if len(values) == 0 or dim not in (None, len(values)):
            expected = dim or "at least 1"
            raise Error(f"The field <{name}> has {len(values)} values; expected {expected}.")
        return values


def tile_vector(values: Floats, dim: int) -> Floats:
    if dim % len(values):
        raise Error(f"The dimension {dim} is not a multiple of the block size {len(values)}.")
    return np.tile(values, dim // len(values))


type FormulaBuilder = Callable[[Component], Formula]
COMPONENT_REGISTRY: dict[str, FormulaBuilder] = {}


def register_component(*types: str) -> Callable[[FormulaBuilder], FormulaBuilder]:
    """Returns a decorator that registers a function as the formula builder of `types`."""

    def register_builder(function: FormulaBuilder) -> FormulaBuilder:
        COMPONENT_REGISTRY.update(dict.fromkeys(types, function))
        return function

    return register_builder
