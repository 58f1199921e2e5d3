"""One graph node, with its inputs and attributes keyed by their names in the ONNX standard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx

from nnet3c import limits
from nnet3c.arrays import Ints
from nnet3c.errors import Error
from nnet3c.importers.onnx.layer_builder import LayerBuilder, Operand
from nnet3c.importers.onnx.length_samples import Array, DynamicSize, ShapeMismatchError
from nnet3c.importers.onnx.node_names import to_printable
from nnet3c.importers.onnx.tensors import Tensor


class FinalState:
    """A recurrence's state after the last frame, or a value computed from it."""


@dataclass(frozen=True, eq=False)
class TensorSequence:
    """An ONNX sequence: a list of tensors."""

    items: Sequence[Operand]


type Value = Array | DynamicSize | Tensor | TensorSequence
type Result = Value | FinalState
type AxisRole = Literal["time", "batch"]


@dataclass(frozen=True, eq=False)
class Operation:
    type: str
    opset: int
    inputs: Sequence[Value | None]
    arguments: Mapping[str, Any]
    """Inputs and attributes by name, because later opsets replace attributes with inputs."""
    output_count: int
    layers: LayerBuilder
    axis_roles: set[AxisRole]
    """The roles in which operators have used the streamed axis."""

    def get(self, name: str, default: Any = None) -> Any:
        """Returns the attribute or constant input `name`, or `default` if it is absent."""
        if isinstance(value := self.arguments.get(name), Tensor | DynamicSize):
            cause = "the frames" if isinstance(value, Tensor) else "the length of the sequence"
            raise Error(f"The input {name} depends on {cause}; expected a constant.")
        return default if value is None else value

    def get_choice[T](self, name: str, choices: Sequence[T]) -> T:
        """Returns the attribute `name`, which must be one of `choices`."""
        value: T = self.get(name)
        if value not in choices:
            raise Error(f"{name} is {value!r}; expected one of {list(choices)}.")
        return value

    def get_integer_vector(
        self, name: str, count: int, minimum: int, default: Sequence[int] = ()
    ) -> list[int]:
        """Returns the attribute `name`, which must have `count` integers of at least `minimum`."""
        values = self.get_integers(name, default)
        if len(values) != count:
            raise Error(f"{name} is {values}; expected a list of length {count}.")
        for index, value in enumerate(values):
            if value < minimum:
                cause = f"{name}[{index}] is {value}; expected an integer of at least {minimum}."
                raise Error(cause)
        return values

    def get_axes(self, name: str, rank: int, default: Sequence[int] = ()) -> list[int]:
        """Returns the argument `name` as distinct, non-negative axes of a tensor of `rank`."""
        axes = self.get_integers(name, default)
        normalized_axes = [axis % rank for axis in axes if -rank <= axis < rank]
        if len(set(normalized_axes)) < len(axes):
            raise ShapeMismatchError(
                f"{name} is {np.asarray(self.get(name, default)).tolist()}; "
                f"expected distinct axes from {-rank} to {rank - 1}."
            )
        return normalized_axes

    def get_integers(self, name: str, default: Sequence[int] = ()) -> list[int]:
        return [int(value) for value in np.ravel(self.get(name, default))]

    def get_sizes(self, name: str) -> Ints:
        """Returns the argument `name` as an array of shape [element, length sample]."""
        value = self.arguments[name]
        sampled_sizes = self.layers.length_samples.broadcast_value(
            value if isinstance(value, DynamicSize) else np.asarray(self.get(name))
        )
        limits.MAX_SHAPE_ELEMENT_COUNT.check(sampled_sizes[..., 0].size)
        return sampled_sizes.reshape(-1, sampled_sizes.shape[-1]).astype(np.int64)

    @property
    def x(self) -> Tensor:
        """The first input, which must be streamed."""
        if not isinstance(first := self.inputs[0], Tensor):
            raise Error(
                "Input 0 is constant and a later input is streamed; expected a streamed input 0."
            )
        return first

    @property
    def operands(self) -> list[Operand]:
        """The inputs that are present, as streamed tensors or constants."""
        if any(isinstance(value, DynamicSize) for value in self.inputs):
            raise Error(
                "An operand depends on the length of the sequence, which is unknown while "
                "streaming."
            )
        return [value for value in self.inputs if isinstance(value, Tensor | np.ndarray)]


def parse_attributes(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> dict[str, Any]:
    """Returns the attributes of `node`, with the defaults of `schema`.

    An unknown attribute is an error, because it could change the operator's meaning.
    """
    specs: Mapping[str, Any] = schema.attributes
    for attribute in node.attribute:
        name = to_printable(attribute.name)
        if attribute.name not in specs:
            raise Error(f"The attribute {name} is unknown; {schema.name} takes {sorted(specs)}.")
        if attribute.type != int(expected := specs[name].type):
            actual = onnx.AttributeProto.AttributeType.Name(attribute.type)
            raise Error(f"The attribute {name} has type {actual}; expected {expected.name}.")
    defaults = (spec.default_value for spec in specs.values() if spec.default_value.name)
    values = {
        attribute.name: onnx.helper.get_attribute_value(attribute)
        for attribute in (*defaults, *node.attribute)
    }
    if missing_names := [
        name for name, spec in specs.items() if spec.required and name not in values
    ]:
        raise Error(f"The required attribute {missing_names[0]} is missing.")
    return {
        name: to_printable(value) if isinstance(value, bytes) else value
        for name, value in values.items()
    }
