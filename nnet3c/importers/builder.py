"""Builds a Network that pads with zeros, where Kaldi's would repeat the first and last frame.

No node is computable before t = 0, and reads of earlier rows are optional, so the compiler makes
the zeros on the left at no cost. Where a stream ends is known only at run time, so a node that is
read beyond its last row is gated by the input VALIDITY_MASK.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from nnet3c import limits
from nnet3c.arrays import Floats
from nnet3c.errors import Error
from nnet3c.network import (
    Component,
    ComponentNode,
    InputNode,
    Length,
    Network,
    Node,
    OutputNode,
    StreamingConfig,
)
from nnet3c.network import descriptors as de
from nnet3c.network.components.base import Formula, InputDependencies, create_formula
from nnet3c.network.conventions import MASK_COMPONENT_TYPE, VALIDITY_MASK
from nnet3c.network.expressions import Expr, select_if_positive
from nnet3c.network.rows import Rows
from nnet3c.validation import to_numeric_array


@dataclass(frozen=True, slots=True)
class Signal:
    """A sequence of rows. `source` may name a node that is added later, in a recurrence."""

    source: de.Descriptor
    dim: int
    length: Length

    @staticmethod
    def from_node(node: str, dim: int, length: Length = Length()) -> "Signal":
        return Signal(de.NodeName((), node), dim, length)

    @staticmethod
    def concatenate(*signals: "Signal") -> "Signal":
        """Concatenates the columns of `signals`. The result has the length of `signals[0]`."""
        sources = tuple(signal.source for signal in signals)
        source = de.Append(sources) if len(sources) > 1 else sources[0]
        return Signal(source, sum(signal.dim for signal in signals), signals[0].length)

    def append_ones(self) -> "Signal":
        """Appends a column of ones, which distinguishes a window's valid rows from padding."""
        return Signal.concatenate(self, Signal(de.Const((), 1.0, 1), 1, self.length))

    def delay_rows(self, row_count: int) -> "Signal":
        """Returns this signal delayed by `row_count` rows, with leading zeros.

        A node that reads the result must also read an undelayed signal.
        """
        frames = limits.MAX_TIME_OFFSET.check(row_count * self.length.stride)
        return replace(self, source=de.IfDefined((de.Offset((self.source,), -frames),)))


class NetworkBuilder:
    """Adds nodes to a Network. Names must not contain ":" or "[", which the compiler reserves."""

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._components: dict[str, Component] = {}
        self._lengths: dict[str, Length] = {}
        self._inputs: list[str] = []
        self._masked_signals: dict[Signal, Signal] = {}

    def add_input(self, name: str, dim: int) -> Signal:
        self._nodes[name] = InputNode(dim)
        self._inputs.append(name)
        return Signal.from_node(name, dim)

    def _add_node(
        self,
        name: str,
        component_type: str,
        source: de.Descriptor,
        node_formula: Formula,
        length: Length,
    ) -> Signal:
        assert name not in self._nodes
        self._nodes[name] = ComponentNode(name, source)
        self._components[name] = Component(component_type, custom_formula=node_formula)
        self._lengths[name] = length
        return Signal.from_node(name, node_formula.output_dim, length)

    def add_rowwise_node(
        self, name: str, component_type: str, compute: Callable[..., Expr | Rows], *signals: Signal
    ) -> Signal:
        """Adds a node that applies `compute` to one row of each signal, passed as Slices.

        The result has the length of `signals[0]`.
        """
        input_signal = Signal.concatenate(*signals)
        x = Rows(input_signal.dim)
        y = compute(*x.split_columns(*(signal.dim for signal in signals)))
        return self._add_node(
            name, component_type, input_signal.source, create_formula(x, y), input_signal.length
        )

    def add_window_node(
        self,
        name: str,
        component_type: str,
        compute: Callable[[Rows, list[int]], Expr | Rows],
        signal: Signal,
        offsets: Sequence[int],
        length: Length,
    ) -> Signal:
        """Adds a node whose row i reads the zero-padded `signal` at rows i * step + offsets.

        The step is `length.stride // signal.length.stride`. `compute` takes the signal's Rows and
        the offsets in frames.
        """
        input_length = signal.length
        shifts = [limits.MAX_TIME_OFFSET.check(offset * input_length.stride) for offset in offsets]
        if max(shifts) + input_length.lookahead > length.lookahead:
            signal = self._get_masked_signal(f"{name}.padded", signal)
        x = Rows(signal.dim)
        dependencies = InputDependencies(
            tuple(sorted({0, *(shift for shift in shifts if shift > 0)}))
        )
        return self._add_node(
            name,
            component_type,
            signal.source,
            create_formula(x, compute(x, shifts), dependencies),
            length,
        )

    def _get_masked_signal(self, name: str, signal: Signal) -> Signal:
        if signal not in self._masked_signals:
            self._masked_signals[signal] = self.add_masked_node(name, MASK_COMPONENT_TYPE, signal)
        return self._masked_signals[signal]

    def add_masked_node(self, name: str, component_type: str, signal: Signal) -> Signal:
        """Adds a copy of `signal` whose rows after the end of the stream are zero.

        Other nodes have unspecified values there.
        """
        self._nodes.setdefault(VALIDITY_MASK, InputNode(1))
        lookahead = signal.length.lookahead
        is_valid: de.Descriptor = de.Offset((de.NodeName((), VALIDITY_MASK),), lookahead)
        if lookahead < 0:  # The first rows are valid for every stream length.
            is_valid = de.Failover((is_valid, de.Const((), 1.0, 1)))
        mask = Signal(is_valid, 1, signal.length)
        return self.add_rowwise_node(
            name, component_type, lambda x, m: select_if_positive(m, x), signal, mask
        )

    def rename_node(self, signal: Signal, name: str) -> Signal:
        """Renames the node that produces `signal`. No other node may read it yet."""
        old_name = str(signal.source)
        node, component = self._nodes.pop(old_name), self._components.pop(old_name)
        assert isinstance(node, ComponentNode)
        return self._add_node(
            name, component.type, node.input, component.formula, self._lengths.pop(old_name)
        )

    def build_network(
        self, outputs: Mapping[str, Signal], defaults: StreamingConfig = StreamingConfig()
    ) -> Network:
        nodes = self._nodes | {name: OutputNode(signal.source) for name, signal in outputs.items()}
        lengths = self._lengths | {name: signal.length for name, signal in outputs.items()}
        conventions = replace(defaults, inputs=tuple(self._inputs), lengths=lengths)
        return Network(nodes, self._components, conventions=conventions)


def to_parameter_array(value: ArrayLike, argument_name: str, rank: int) -> Floats:
    """Returns a validated float32 copy of `value`, independent of the caller's array."""
    with np.errstate(over="ignore"):
        array = to_numeric_array(value, argument_name).astype(np.float32)
    if array.ndim != rank or array.size == 0:
        cause = f"{argument_name} has shape {array.shape}; expected {rank} axes, none of size 0."
        raise Error(cause, "Reshape the array.")
    if not np.isfinite(array).all():
        raise Error(
            f"{argument_name} contains {array[~np.isfinite(array)][0]}; "
            "expected finite float32 values.",
            "Remove NaN, infinite and overflowing values.",
        )
    return array
