"""Builds small ONNX models, and compares a model's stream with ONNX Runtime's whole sequence."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import nnet3c
from tests.helpers import assert_close, create_noise, stream_in_blocks

INT64_MAX = 2**63 - 1


class Graph:
    """An ONNX graph builder: `graph.Conv(x, weights, pads=[1, 1])` adds a node.

    Inputs that are not strings become constants.
    """

    def __init__(self, seed=0, opset=20, dtype=np.float32):
        self.rng = np.random.default_rng(seed)
        self.opset = opset
        self.dtype = np.dtype(dtype)
        self.nodes, self.inputs, self.constants = [], [], []

    def input(self, *shape, name="x"):
        element_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def create_weights(self, *shape):
        return self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]) or 1)

    def _get_tensor_name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, op_type):
        def add_node(*inputs, outputs=1, name=None, **attributes):
            name = name or f"{op_type.lower()}{len(self.nodes)}"
            names = [name, *(f"{name}.{index}" for index in range(1, outputs))]
            input_names = [self._get_tensor_name(value) for value in inputs]
            self.nodes.append(helper.make_node(op_type, input_names, names, **attributes))
            return names if outputs > 1 else name

        return add_node

    def build_model(self, *outputs):
        ports = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, ports, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def save(self, directory, *outputs, **options):
        onnx.save(self.build_model(*outputs), path := directory / "model.onnx", **options)
        return path


def to_frames(array, time_axis):
    return np.moveaxis(array, time_axis, 0).reshape(
        array.shape[time_axis], np.prod(np.delete(array.shape, time_axis))
    )


class OnnxRuntimeReference:
    """Runs a model in ONNX Runtime, with input and output of shape (frames, features)."""

    def __init__(self, path, input_time_axis, output_time_axis):
        onnxruntime = pytest.importorskip("onnxruntime")
        errors = onnxruntime.capi.onnxruntime_pybind11_state
        self.run_errors = errors.Fail, errors.InvalidArgument, errors.RuntimeException
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(path, options)
        self.input_time_axis, self.output_time_axis = input_time_axis, output_time_axis

    def __call__(self, frames):
        """Returns the first output, or None if `frames` is too short for the model."""
        (port,) = self.session.get_inputs()
        shape = [size if isinstance(size, int) else 1 for size in port.shape]
        del shape[self.input_time_axis]
        x = np.moveaxis(frames.reshape(-1, *shape), 0, self.input_time_axis)
        dtype = {"tensor(double)": "f8", "tensor(float16)": "f2"}.get(port.type, "f4")
        try:
            y = self.session.run(None, {port.name: x.astype(dtype, order="C")})[0]
        except self.run_errors:
            return None
        return to_frames(y, self.output_time_axis).astype(np.float32)


def assert_matches_reference(model, reference, lengths, tolerance=1e-4):
    """Asserts that `model` matches `reference`, in one push and in random pushes.

    Lengths that ONNX Runtime rejects are skipped, but it must accept the last of `lengths`.
    """
    for length in lengths:
        frames = create_noise(length, length, model.input_dim)
        if (expected := reference(frames)) is not None:
            assert_close(actual := model.run(frames), expected, tolerance)
            split_points = np.sort(np.random.default_rng(length).integers(0, length + 1, 4))
            np.testing.assert_array_equal(stream_in_blocks(model, frames, split_points), actual)
    assert expected is not None and len(expected)


def compile_checked_model(
    graph,
    output,
    directory,
    input_time_axis,
    output_time_axis=None,
    lengths=(1, 2, 3, 6, 7, 8, 9, 22),
):
    """Compiles `graph`, asserts that it matches ONNX Runtime, and returns the model."""
    path = graph.save(directory, output)
    model = nnet3c.compile(nnet3c.load(path), 3, backend="numpy")
    assert_matches_reference(
        model,
        OnnxRuntimeReference(
            path, input_time_axis, input_time_axis if output_time_axis is None else output_time_axis
        ),
        lengths,
    )
    return model
