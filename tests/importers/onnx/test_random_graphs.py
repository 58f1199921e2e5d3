"""Random operator chains match ONNX Runtime. NNET3C_GRAPHS sets the number of graphs."""

import math
import os

import numpy as np
import pytest

import nnet3c
from nnet3c.compiler import PASSES
from tests.importers.onnx.graphs import (
    INT64_MAX,
    Graph,
    OnnxRuntimeReference,
    assert_matches_reference,
)

GRAPH_COUNT = int(os.environ.get("NNET3C_GRAPHS", "60"))
ACTIVATIONS = [
    "Relu",
    "Tanh",
    "Sigmoid",
    "Elu",
    "Gelu",
    "HardSwish",
    "LeakyRelu",
    "Softplus",
    "Abs",
]


class OperatorChain:
    """A random operator chain. `x` is its last tensor, whose `shape` has None for time."""

    def __init__(self, seed):
        self.graph = Graph(seed, opset=22)
        self.rng = self.graph.rng
        sizes = [
            self.choose_option([1, 2, 3, 4, 6, 8, 17]) for _ in range(self.choose_option([1, 1, 2]))
        ]
        sizes.insert(self.rng.integers(len(sizes) + 1), None)
        self.shape = [1, *sizes]
        self.input_time_axis = self.time_axis
        self.x = self.graph.input(*("time" if size is None else size for size in self.shape))
        self.min_length = 1  # The shortest input at which no tensor is empty.
        self.stride = 1

    def choose_option(self, options):
        return options[self.rng.integers(len(options))]

    @property
    def time_axis(self):
        return self.shape.index(None)

    @property
    def size(self):
        return math.prod(size or 1 for size in self.shape)

    def choose_axis(self):
        """Returns a random non-time axis, of size above 1 if possible."""
        feature_axes = [axis for axis, size in enumerate(self.shape) if size]
        return self.choose_option(
            [axis for axis in feature_axes if self.shape[axis] > 1] or feature_axes
        )

    def create_constant(self):
        return self.graph.create_weights(
            *(self.choose_option([1, size or 1]) for size in self.shape)
        )

    def add_transpose(self, order=None):
        order = self.rng.permutation(len(self.shape)).tolist() if order is None else order
        self.x, self.shape = (
            self.graph.Transpose(self.x, perm=order),
            [self.shape[a] for a in order],
        )

    def add_reshape(self):
        before, after = (
            math.prod(self.shape[: self.time_axis]),
            math.prod(self.shape[self.time_axis + 1 :]),
        )

        def choose_factors(size):
            first = self.choose_option([n for n in range(1, size + 1) if size % n == 0])
            return self.choose_option([[size], [first, size // first]])

        self.shape = [*choose_factors(before), None, *choose_factors(after)]
        self.x = self.graph.Reshape(self.x, [size or -1 for size in self.shape])

    def _choose_window(self, is_pooling):
        if len(self.shape) > 4:
            return None
        if (self.time_axis == 1 and not is_pooling) or (
            self.time_axis < 2 and self.choose_option([0, 1, 1])
        ):
            self.add_transpose(
                [a for a in range(len(self.shape)) if a != self.time_axis] + [self.time_axis]
            )
        settings, left_pads, right_pads = [], [], []
        for size in self.shape[2:]:
            kernel = self.choose_option(
                [1, 2, 3, 3, 5] if size is None or size > 4 else [1, min(size, 2)]
            )
            dilation = self.choose_option([1, 1, 2, 3]) if size is None and not is_pooling else 1
            step = self.choose_option([1, 1, 2, 3]) if size or self.stride < 4 else 1
            span = (kernel - 1) * dilation + 1
            left_pads.append(
                self.choose_option([0, span // 2, span - 1] + ([] if is_pooling else [span + 1]))
            )
            right_pads.append(
                self.choose_option([0, 0, span // 2, span - 1] + ([] if is_pooling else [span]))
            )
            settings.append((kernel, dilation, step, span))
        kernels, dilations, steps, spans = map(list, zip(*settings))
        ceil = self.choose_option([0, 1]) if is_pooling else 0
        for index, (span, step, left, right) in enumerate(zip(spans, steps, left_pads, right_pads)):
            if size := self.shape[2 + index]:
                count = (size + left + right - span + ceil * (step - 1)) // step + 1
                self.shape[2 + index] = count - ((count - 1) * step >= size + left) * ceil
            else:
                self.min_length += max(0, span - 1 - left - right) * self.stride
                self.stride *= step
        window = {"kernel_shape": kernels, "strides": steps, "pads": left_pads + right_pads}
        return window | ({"ceil_mode": ceil} if is_pooling else {"dilations": dilations})

    def add_conv(self):
        if window := self._choose_window(is_pooling=False):
            channels = self.shape[1]
            groups = self.choose_option([1, channels, *(n for n in (2, 3) if channels % n == 0)])
            self.shape[1] = groups * self.choose_option([1, 1, 2] if groups > 3 else [1, 2, 5, 9])
            weights = self.graph.create_weights(
                self.shape[1], channels // groups, *window["kernel_shape"]
            )
            self.x = self.graph.Conv(
                self.x, weights, self.graph.create_weights(self.shape[1]), group=groups, **window
            )

    def add_pool(self):
        if window := self._choose_window(is_pooling=True):
            if average_attributes := self.choose_option(
                [{}, {}, {"count_include_pad": 0}, {"count_include_pad": 1}]
            ):
                self.x = self.graph.AveragePool(self.x, **window, **average_attributes)
            else:
                self.x = self.graph.MaxPool(self.x, **window)

    def add_pad(self):
        pads = self.rng.integers(0, 3, (2, len(self.shape))) * self.rng.integers(
            0, 2, len(self.shape)
        )
        pads[:, np.equal(self.shape, 1)] = 0
        pads[:, self.time_axis] = [self.choose_option([0, 1, 4, -1]) for _ in range(2)]
        self.min_length -= np.minimum(pads[:, self.time_axis], 0).sum() * self.stride
        self.shape = [
            size and size + int(extra_size) for size, extra_size in zip(self.shape, pads.sum(0))
        ]
        mode = self.choose_option(["constant", "constant", "edge"])
        self.x = self.graph.Pad(
            self.x, pads.ravel(), self.choose_option([0.0, 0.0, -1.5]), mode=mode
        )

    def add_crop(self):
        start, end, step = (
            self.choose_option([0, 0, 1, 3]),
            self.choose_option([INT64_MAX, -1, -2]),
            self.choose_option([1, 1, 2]),
        )
        step = step if self.stride < 4 else 1
        self.min_length += (start - min(end, 0)) * self.stride
        self.stride *= step
        self.x = self.graph.Slice(self.x, [start], [end], [self.time_axis], [step])

    def add_selection(self):
        size = self.shape[axis := self.choose_axis()]
        if self.choose_option([0, 1]):
            indices = self.rng.integers(-size, size, self.rng.integers(1, size + 2))
            self.x, self.shape[axis] = self.graph.Gather(self.x, indices, axis=axis), len(indices)
        else:
            start, step = int(self.rng.integers(size)), self.choose_option([1, 1, 2, -1])
            end = INT64_MAX if step > 0 else -INT64_MAX
            self.x = self.graph.Slice(self.x, [start], [end], [axis], [step])
            self.shape[axis] = len(range(size)[start::step])

    def add_activation(self):
        self.x = getattr(self.graph, self.choose_option(ACTIVATIONS))(self.x)

    def add_constant_operator(self):
        self.x = getattr(self.graph, self.choose_option(["Add", "Mul", "Max", "PRelu"]))(
            self.x, self.create_constant()
        )

    def _build_branch(self):
        """Returns another tensor with the shape of `x`."""
        if self.choose_option([0, 1]):
            return self.graph.Tanh(self.graph.Add(self.x, self.create_constant()))
        pads, shift = np.zeros((2, len(self.shape)), int), self.choose_option([1, -1])
        pads[:, self.time_axis] = shift, -shift
        self.min_length += self.stride
        return self.graph.Pad(self.x, pads.ravel())

    def add_binary_operator(self):
        self.x = getattr(self.graph, self.choose_option(["Add", "Sub", "Mul", "Min"]))(
            self._build_branch(), self.x
        )

    def add_concat(self):
        self.x = self.graph.Concat(self.x, self._build_branch(), axis=(axis := self.choose_axis()))
        self.shape[axis] *= 2

    def add_glu(self):
        if self.shape[axis := self.choose_axis()] % 2 == 0:
            a, b = self.graph.Split(self.x, outputs=2, axis=axis, num_outputs=2)
            self.x, self.shape[axis] = (
                self.graph.Mul(a, self.graph.Sigmoid(b)),
                self.shape[axis] // 2,
            )

    def add_reduction(self):
        op_type = self.choose_option(
            ["ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp"]
        )
        reduction = getattr(self.graph, op_type)(self.x, [axis := self.choose_axis()])
        if self.choose_option([0, 1]):
            self.x = self.graph.Sub(self.x, reduction)
        else:
            self.x, self.shape[axis] = reduction, 1

    def add_normalization(self):
        if self.shape[-1] and self.choose_option([0, 1]):
            scale, bias = (
                self.graph.create_weights(self.shape[-1]),
                self.graph.create_weights(self.shape[-1]),
            )
            self.x = self.graph.LayerNormalization(self.x, scale, bias, epsilon=0.1)
        else:
            self.x = getattr(self.graph, self.choose_option(["Softmax", "LogSoftmax"]))(
                self.x, axis=self.choose_axis()
            )

    def add_matmul(self):
        width = self.choose_option([1, 3, 8, 20])
        if self.shape[-1]:
            batch = [self.choose_option([1, size or 1]) for size in self.shape[:-2]]
            self.x = self.graph.MatMul(
                self.x, self.graph.create_weights(*batch, self.shape[-1], width)
            )
            self.shape[-1] = width
        else:
            self.x, self.shape[-2] = (
                self.graph.MatMul(self.graph.create_weights(width, self.shape[-2]), self.x),
                width,
            )

    def add_recurrence(self):
        self.add_transpose(
            [self.time_axis, *(a for a in range(len(self.shape)) if a != self.time_axis)]
        )
        batch = self.choose_option([1, self.shape[1]])
        x = self.graph.Reshape(self.x, [-1, batch, self.size // batch])
        op_type, gates = self.choose_option([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
        size, weights = self.choose_option([1, 4, 9]), self.graph.create_weights
        matrices = (weights(gates * size, n)[None] for n in (self.size // batch, size))
        inputs = [
            *matrices,
            weights(1, 2 * gates * size),
            "",
            self.choose_option(["", weights(1, batch, size)]),
        ]
        settings = self.choose_option([{}, {}, {"clip": 0.7}])
        if op_type == "LSTM":
            inputs += [
                self.choose_option(["", weights(1, batch, size)]),
                self.choose_option(["", weights(1, 3 * size)]),
            ]
            settings["input_forget"] = self.choose_option([0, 0, 1])
        elif op_type == "GRU":
            settings["linear_before_reset"] = self.choose_option([0, 1])
        self.x = getattr(self.graph, op_type)(x, *inputs, hidden_size=size, **settings)
        self.shape = [None, 1, batch, size]


STEPS = [name for name in vars(OperatorChain) if name.startswith("add_")]
STEPS += ["add_conv", "add_conv", "add_pad", "add_pool"]


@pytest.mark.parametrize("seed", range(GRAPH_COUNT))
def test_random_graph_matches_onnx_runtime(seed, tmp_path):
    chain = OperatorChain(seed)
    for _ in range(chain.rng.integers(2, 9)):
        if chain.size < 600:
            getattr(chain, chain.choose_option(STEPS))()
    path = chain.graph.save(tmp_path, chain.graph.Identity(chain.x))
    backend = ("numpy", "native")[seed % 2]
    passes = () if seed % 10 > 7 else PASSES
    model = nnet3c.compile(
        nnet3c.load(path), chain.choose_option([1, 2, 5, 8]), backend=backend, passes=passes
    )
    lengths = [chain.min_length + extra_size for extra_size in (0, 1, 2, 3, 5, 30)]
    assert_matches_reference(
        model, OnnxRuntimeReference(path, chain.input_time_axis, chain.time_axis), lengths
    )
