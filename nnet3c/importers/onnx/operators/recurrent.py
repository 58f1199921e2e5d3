"""LSTM, GRU and RNN, forward in time."""

from collections.abc import Callable

import numpy as np

from nnet3c.errors import Error
from nnet3c.importers.builder import Signal
from nnet3c.importers.onnx.layer_builder import Operand
from nnet3c.importers.onnx.length_samples import DECLARED_INDEX, Array, ShapeMismatchError
from nnet3c.importers.onnx.node_names import to_printable
from nnet3c.importers.onnx.operation import FinalState, Operation, Result
from nnet3c.importers.onnx.operators.elementwise import UNARY_FUNCTIONS, clip, complement
from nnet3c.importers.onnx.operators.registry import register_operator
from nnet3c.importers.onnx.tensors import Tensor
from nnet3c.network.expressions import Expr, select_if_positive

Activation = Callable[[Expr], Expr]


class _Cell:
    """The parts that RNN, GRU and LSTM share. Tensors have shape [time, 1, batch, feature]."""

    def __init__(self, op: Operation, gate_count: int, default_activations: list[str]) -> None:
        self.op = op
        self.layers = op.layers
        self.is_batch_first = bool(op.get("layout"))
        x = op.x.transpose([1, 0, 2] if self.is_batch_first else [0, 1, 2])
        op.axis_roles.add("batch" if x.time_axis else "time")
        if x.time_axis:
            raise Error(
                f"The time axis is {op.x.time_axis}; "
                f"expected the recurrence's sequence axis, {int(self.is_batch_first)}."
            )
        self.x = self.layers.make_contiguous(x, [2]).unsqueeze([1])
        self.hidden_size = op.get("R").shape[-1]
        gate_dim = gate_count * self.hidden_size
        self.input_weights, self.weights = op.get("W"), op.get("R")
        for name, input_dim in (("W", x.index_map.shape[2]), ("R", self.hidden_size)):
            if (shape := op.get(name).shape) != (expected := (1, gate_dim, input_dim)):
                raise ShapeMismatchError(f"{name} has shape {shape}; expected {expected}.")
        self.input_bias, self.bias = (
            op.get("B", np.zeros(2 * gate_dim)).astype(float).reshape(2, 1, gate_dim)
        )
        # RNN's default lists two activations, one per direction.
        self.activation_names = [
            to_printable(name) for name in op.get("activations", default_activations)
        ][: len(default_activations)]
        if unknown_names := [name for name in self.activation_names if name not in UNARY_FUNCTIONS]:
            raise Error(
                f"activations contains {unknown_names[0]!r}; "
                f"expected one of {', '.join(UNARY_FUNCTIONS)}."
            )
        if op.arguments.get("sequence_lens") is not None:
            length_samples, lengths = self.layers.length_samples, op.get_sizes("sequence_lens")
            if not (
                length_samples.is_always_true(lengths == x.view.row_counts)
                or (
                    length_samples.declared_length
                    and length_samples.is_always_true(lengths == x.view.row_counts[DECLARED_INDEX])
                )
            ):
                raise Error(
                    "sequence_lens differs from the input's frame count; "
                    "expected it equal or omitted."
                )
        self._state_nodes: dict[str, str] = {}

    def get_activation(self, index: int, clips: bool = True) -> Activation:
        function, limit = UNARY_FUNCTIONS[self.activation_names[index]], self.op.get("clip")
        return (lambda x: function(clip(x, -limit, limit))) if limit and clips else function

    def load_state(self, initial_name: str) -> Tensor:
        """Returns a state delayed by one row, starting from the input `initial_name`.

        `store_state` defines the state's new value.
        """
        layers = self.layers
        shape = (1, 1, self.x.index_map.shape[2], self.hidden_size)
        name = self._state_nodes[initial_name] = layers.names.generate_name(layers.label)
        signal = Signal.from_node(
            name, shape[2] * self.hidden_size, layers.require_length(self.x.view)
        )
        previous_state = layers.wrap_signal(signal.delay_rows(1), shape, 0)
        initial_state = self.op.get(initial_name, np.zeros(shape)).reshape(shape)
        if not initial_state.any():
            return previous_state
        ones = layers.broadcast_over_time(np.ones(1), self.x.view.row_counts, 0, self.x.view.stride)
        has_started = layers.wrap_signal(ones.view.signal.delay_rows(1), (1, 1, 1, 1), 0)
        return layers.apply_elementwise(
            lambda x, started, start: x + select_if_positive(complement(started), start),
            previous_state,
            has_started,
            initial_state,
        )

    def store_state(self, initial_name: str, state: Tensor) -> Tensor:
        return self.layers.materialize_tensor(
            state, np.arange(state.index_map.size), self._state_nodes[initial_name]
        )

    def project_input(self, bias: Array) -> Tensor:
        """Returns W x + `bias`, which is computed for a whole chunk at once."""
        return self.layers.multiply_matrix(self.x, self.input_weights, bias)

    def split_gates(self, x: Tensor) -> list[Tensor]:
        return [
            x.with_index_map(gate)
            for gate in np.split(x.index_map, x.index_map.shape[3] // self.hidden_size, 3)
        ]

    def compute_gates(self, h: Tensor) -> Tensor:
        return self.layers.apply_elementwise(
            Expr.__add__,
            self.layers.multiply_matrix(h, self.weights),
            self.project_input(self.input_bias + self.bias),
        )

    def build_outputs(self, h: Tensor) -> list[Result]:
        y = self.store_state("initial_h", h)
        return [
            y.transpose([2, 0, 1, 3]) if self.is_batch_first else y,
            FinalState(),
            FinalState(),
        ]


@register_operator("RNN")
def convert_rnn(op: Operation) -> list[Result]:
    cell = _Cell(op, 1, ["Tanh"])
    return cell.build_outputs(
        op.layers.apply_elementwise(
            cell.get_activation(0), cell.compute_gates(cell.load_state("initial_h"))
        )
    )


@register_operator("LSTM")
def convert_lstm(op: Operation) -> list[Result]:
    layers = op.layers
    cell = _Cell(op, 4, ["Sigmoid", "Tanh", "Tanh"])
    gate_activation = cell.get_activation(0)
    candidate_activation = cell.get_activation(1)
    output_activation = cell.get_activation(2, clips=False)
    i, o, f, g = cell.split_gates(cell.compute_gates(cell.load_state("initial_h")))
    previous_c = cell.load_state("initial_c")
    peepholes = op.get("P", np.zeros(3 * cell.hidden_size)).reshape(3, cell.hidden_size)

    def add_peephole(x: Tensor, state: Tensor, weights: Array) -> Operand:
        return (
            layers.apply_elementwise(lambda x, c, w: c * w + x, x, state, weights)
            if weights.any()
            else x
        )

    def update_state(i: Expr, f: Expr, g: Expr, c: Expr) -> Expr:
        input_gate = gate_activation(i)
        return (
            complement(input_gate) if op.get("input_forget") else gate_activation(f)
        ) * c + input_gate * candidate_activation(g)

    gates = add_peephole(i, previous_c, peepholes[0]), add_peephole(f, previous_c, peepholes[2])
    c = cell.store_state("initial_c", layers.apply_elementwise(update_state, *gates, g, previous_c))
    return cell.build_outputs(
        layers.apply_elementwise(
            lambda o, c: gate_activation(o) * output_activation(c),
            add_peephole(o, c, peepholes[1]),
            c,
        )
    )


@register_operator("GRU")
def convert_gru(op: Operation) -> list[Result]:
    layers = op.layers
    cell = _Cell(op, 3, ["Sigmoid", "Tanh"])
    gate_activation = cell.get_activation(0)
    candidate_activation = cell.get_activation(1)
    gate_dim = 2 * cell.hidden_size
    h = cell.load_state("initial_h")
    xz, xr, xn = cell.split_gates(cell.project_input(cell.input_bias))
    if op.get("linear_before_reset"):
        hz, hr, hn = cell.split_gates(layers.multiply_matrix(h, cell.weights, cell.bias))
        hn = layers.apply_elementwise(lambda xr, hr, hn: gate_activation(xr + hr) * hn, xr, hr, hn)
    else:
        hz, hr = cell.split_gates(
            layers.multiply_matrix(h, cell.weights[:, :gate_dim], cell.bias[:, :gate_dim])
        )
        reset = layers.apply_elementwise(lambda xr, hr, h: gate_activation(xr + hr) * h, xr, hr, h)
        hn = layers.multiply_matrix(
            layers.make_contiguous(reset, [3]), cell.weights[:, gate_dim:], cell.bias[:, gate_dim:]
        )

    def update_state(xz: Expr, hz: Expr, xn: Expr, hn: Expr, h: Expr) -> Expr:
        candidate = candidate_activation(xn + hn)
        return gate_activation(xz + hz) * (h - candidate) + candidate

    return cell.build_outputs(layers.apply_elementwise(update_state, xz, hz, xn, hn, h))
