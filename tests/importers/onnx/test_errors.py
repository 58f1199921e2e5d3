"""Errors for models that cannot be streamed exactly, and for corrupt or malicious files."""

import os
import random
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import nnet3c
from tests.helpers import CONFIGS, ROOT, create_noise
from tests.importers.onnx.graphs import (
    INT64_MAX,
    Graph,
    OnnxRuntimeReference,
    assert_matches_reference,
)
from tests.importers.onnx.test_exported import FILES


def build_frame_count(graph, x):
    return graph.Gather(graph.Shape(x), [2])


def build_rnn(graph, x, directions=1, **attributes):
    weights = graph.create_weights(directions, 4, 4), graph.create_weights(directions, 4, 4)
    return graph.RNN(graph.Transpose(x, perm=[2, 0, 1]), *weights, hidden_size=4, **attributes)


def build_division_by_length(graph, x):
    return graph.Div(x, graph.Cast(build_frame_count(graph, x), to=onnx.TensorProto.FLOAT))


def build_padding_to_100(graph, x):
    padding = graph.Max(graph.Sub([100], build_frame_count(graph, x)), [0])
    return graph.Pad(x, graph.Concat([0] * 5, padding, axis=0))


# x is [1, 4, time].
REJECTED_GRAPHS = {
    "direction is 'reverse'": lambda graph, x: build_rnn(graph, x, direction="reverse"),
    "from a recurrence's final state": lambda graph, x: build_rnn(graph, x, outputs=2)[1],
    "An input is a recurrence's final state": lambda graph, x: graph.Add(
        *build_rnn(graph, x, outputs=2)
    ),
    "steps is -1 on the time axis": lambda graph, x: graph.Slice(x, [-1], [-INT64_MAX], [2], [-1]),
    "select a fixed number": lambda graph, x: graph.Slice(x, [0], [5000], [2]),
    "expected fixed offsets": lambda graph, x: graph.Slice(x, [-1], [INT64_MAX], [2]),
    "a fraction of the frames": lambda graph, x: graph.Slice(
        x, [0], graph.Div(build_frame_count(graph, x), [2]), [2]
    ),
    "gathering single frames": lambda graph, x: graph.Gather(x, -1, axis=2),
    "joins sequences over time": lambda graph, x: graph.Concat(x, x, axis=2),
    "normalises over time": lambda graph, x: graph.InstanceNormalization(x, np.ones(4), np.ones(4)),
    "mode is 'reflect'": lambda graph, x: graph.Pad(x, [0, 0, 1, 0, 0, 1], mode="reflect"),
    "does not preserve time": lambda graph, x: graph.Reshape(x, [1, -1, 4]),
    "operand depends on the length": build_division_by_length,
    "not a linear function": build_padding_to_100,
    "data that depends on the length": lambda graph, x: graph.Add(
        x, graph.Slice(np.ones(99), [0], build_frame_count(graph, x))
    ),
    "a value for each frame": lambda graph, x: graph.Add(x, graph.create_weights(50)),
    "the same number of frames": lambda graph, x: graph.Add(x, graph.MaxPool(x, kernel_shape=[2])),
    "W depends on the frames": lambda graph, x: graph.Conv(x, x),
    "training_mode is true": lambda graph, x: graph.Dropout(x, 0.5, np.array(True)),
    "type is int64": lambda graph, x: graph.Cast(x, to=onnx.TensorProto.INT64),
    "attribute later is unknown": lambda graph, x: graph.Relu(x, later=1),
    "domain 'own' is not in the standard opset": lambda graph, x: graph.Relu(x, domain="own"),
    "does not have the time axis": lambda graph, x: graph.Add(x, graph.input(4, 1, name="speaker")),
    "tensor nothing is not an input": lambda graph, x: graph.Add(x, "nothing"),
    "that loading computes": lambda graph, x: graph.Add(
        x, graph.ReduceSum(graph.ConstantOfShape([10**6, 10**6]))
    ),
    "A dimension is": lambda graph, x: graph.Tile(x, [1, 10**12, 1]),
    "A time offset is": lambda graph, x: graph.Pad(x, [0, 0, 10**9, 0, 0, 0]),
}


@pytest.mark.parametrize("reason", REJECTED_GRAPHS)
def test_error_states_why_graph_cannot_stream(reason, tmp_path):
    graph = Graph()
    with pytest.raises(nnet3c.Error, match=reason):
        nnet3c.load(graph.save(tmp_path, REJECTED_GRAPHS[reason](graph, graph.input(1, 4, "T"))))


def build_conv(graph, x, **attributes):
    return graph.Conv(x, graph.create_weights(4, 4, 3), **attributes)


def build_operator(op_type):
    return lambda graph, x, **attributes: getattr(graph, op_type)(x, **attributes)


@pytest.mark.parametrize(
    ("build", "attributes", "message"),
    [
        (build_conv, {"strides": [0]}, "strides[0] is 0; expected an integer of at least 1"),
        (build_conv, {"strides": [1, 1]}, "strides is [1, 1]; expected a list of length 1"),
        (build_conv, {"strides": 1.5}, "strides has type FLOAT; expected INTS"),
        (build_conv, {"dilations": [-2]}, "dilations[0] is -2; expected an integer of at least 1"),
        (build_conv, {"pads": [0, -1]}, "pads[1] is -1; expected an integer of at least 0"),
        (build_conv, {"auto_pad": "SAME"}, "auto_pad is 'SAME'; expected one of"),
        (build_conv, {"group": 0}, "group is 0; expected a positive divisor of 4"),
        (build_conv, {"kernel_shape": [2]}, "kernel_shape is [2]; expected [3]"),
        (build_operator("MaxPool"), {"kernel_shape": [0]}, "kernel_shape[0] is 0"),
        (build_operator("MaxPool"), {"kernel_shape": [2], "pads": [2, 0]}, "pads is 2 on axis 2"),
        (build_operator("Softmax"), {"axis": 3}, "axis is 3; expected distinct axes from -3 to 2"),
        (build_operator("Transpose"), {"perm": [0, 0, 1]}, "perm is [0, 0, 1]; expected distinct"),
        (build_operator("Transpose"), {"perm": [1, 0]}, "perm is [1, 0]; expected 3 axes"),
        (build_operator("Flatten"), {"axis": 9}, "axis is 9; expected an integer from -3 to 3"),
        (build_operator("LpNormalization"), {"axis": 1, "p": 3}, "p is 3; expected one of [1, 2]"),
        (build_operator("Gelu"), {"approximate": "fast"}, "approximate is 'fast'"),
        (build_operator("Celu"), {"alpha": 0.0}, "alpha is 0.0; expected a non-zero number"),
        (build_operator("Cast"), {"to": 999}, "to is 999"),
    ],
)
def test_invalid_attribute_is_reported_with_its_value(build, attributes, message, tmp_path):
    graph = Graph()
    path = graph.save(tmp_path, build(graph, graph.input(1, 4, "T"), **attributes))
    with pytest.raises(nnet3c.Error, match=re.escape(message)):
        nnet3c.load(path)


def test_one_error_lists_every_node_that_cannot_stream_and_no_other(tmp_path):
    graph = Graph()
    x = graph.input(1, 4, "T")
    excitation = graph.Conv(
        graph.GlobalAveragePool(x, name="squeeze"), graph.create_weights(4, 4, 1)
    )
    y = graph.Conv(
        graph.Mul(x, graph.Sigmoid(excitation)), graph.create_weights(4, 4, 2), strides=[2]
    )
    y = graph.Add(x, graph.ConvTranspose(y, graph.create_weights(4, 4, 2), strides=[2], name="up"))
    for name in ("scores1", "scores2"):
        scores = graph.MatMul(graph.Transpose(y, perm=[0, 2, 1]), y, name=name)
        y = graph.Add(y, graph.MatMul(y, graph.Softmax(scores)))
    y = graph.Softmax(graph.Resize(y, "", [1.0, 1.0, 2.0], name="resize"), name="softmax")
    graph.Sin(y, name="unused")
    with pytest.raises(nnet3c.Error) as exc_info:
        nnet3c.load(
            graph.save(tmp_path, build_rnn(graph, y, 2, direction="bidirectional", name="both"))
        )
    node_names = [line.split()[0] for line in exc_info.value.cause.splitlines()[1:]]
    assert node_names == ["squeeze", "up", "scores1", "scores2", "resize", "softmax", "both"]


def test_exponential_function_inlining_is_rejected(tmp_path):
    graph = Graph()
    model = graph.build_model(graph.F0(graph.input("T", 2), domain="own"))
    for depth in range(60):
        calls = [helper.make_node(f"F{depth + 1}", [a], [b], domain="own") for a, b in ("ab", "bc")]
        model.functions.append(helper.make_function("own", f"F{depth}", "a", "c", calls, []))
    onnx.save(model, path := tmp_path / "model.onnx")
    with pytest.raises(nnet3c.Error, match="once inlined"):
        nnet3c.load(path)


@pytest.fixture
def external_data_model(tmp_path):
    """The path of a model in its own directory, with its weights as external data."""
    graph = Graph()
    directory = tmp_path / "modèle"
    directory.mkdir()
    y = graph.MatMul(graph.input("T", 4), graph.create_weights(4, 3))
    return graph.save(
        directory, y, save_as_external_data=True, location="weights", size_threshold=0
    )


def test_external_data_is_read_from_model_directory(external_data_model):
    model = nnet3c.compile(nnet3c.load(external_data_model), backend="numpy")
    assert_matches_reference(model, OnnxRuntimeReference(external_data_model, 0, 0), [5])


@pytest.mark.parametrize(
    "location", ["../weights", "absolute", "link", "linked/weights", "missing"]
)
def test_external_data_outside_model_directory_is_rejected(location, external_data_model, tmp_path):
    outside_path = (external_data_model.parent / "weights").rename(tmp_path / "weights")
    (external_data_model.parent / "link").symlink_to(outside_path)
    (external_data_model.parent / "linked").symlink_to(tmp_path)
    model = onnx.load(external_data_model, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = (
        str(outside_path) if location == "absolute" else location
    )
    external_data_model.write_bytes(model.SerializeToString())
    # onnx itself rejects these locations.
    is_regular_file = location in ("../weights", "linked/weights")
    message = "The tensor c0 cannot be read" if is_regular_file else "expected a file"
    with pytest.raises(nnet3c.Error, match=message):
        nnet3c.load(external_data_model)


def test_arguments_for_another_file_format_are_rejected():
    with pytest.raises(nnet3c.Error, match=r"only an \.onnx file has a time axis"):
        nnet3c.load(CONFIGS / "tiny.config", time_axis=1)
    with pytest.raises(nnet3c.Error, match="cannot be applied to an ONNX model"):
        nnet3c.load(FILES[0], CONFIGS / "tiny.config")


def test_missing_onnx_package_error_names_the_remedy():
    script = "import sys; sys.modules['onnx'] = None; from nnet3c.cli import main; main()"
    command = [sys.executable, "-c", script, "info", FILES[0]]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert "pip install onnx" in process.stderr


BOUNDARY_VALUES = [0, 1, -1, 2, 3, -3, 7, 1000, 10**6, 2**31, INT64_MAX, -INT64_MAX - 1]


def mutate_model(data, rng):
    """Returns a mutated copy of the model file `data`.

    Most mutations keep it parseable, so that they reach the operators.
    """
    if rng.random() < 0.25:
        offset = rng.randrange(len(data))
        return data[:offset] + rng.choice([b"", rng.randbytes(1) + data[offset + 1 :]])
    model = onnx.load_from_string(data)
    graph = model.graph
    for _ in range(rng.choice([1, 1, 2, 3])):
        node, other_node = rng.choice(graph.node), rng.choice(graph.node)
        attributes = [attribute for n in graph.node for attribute in n.attribute]
        tensors = [
            *graph.initializer,
            *(attribute.t for attribute in attributes if attribute.HasField("t")),
        ]
        integers = [t for t in tensors if t.data_type == t.INT64 and t.raw_data] or tensors
        match rng.randrange(8):
            case 0:
                node.op_type = other_node.op_type
            case 1 if node.input:
                node.input[rng.randrange(len(node.input))] = rng.choice(
                    ["", *other_node.output, *other_node.input]
                )
            case 2:
                (attribute := rng.choice(attributes)).i = rng.choice(BOUNDARY_VALUES)
                attribute.ints[-1:] = [rng.choice(BOUNDARY_VALUES)]
            case 3 | 4:
                tensor, number = (
                    rng.choice(integers),
                    np.int64(rng.choice(BOUNDARY_VALUES)).tobytes(),
                )
                offset = 8 * rng.randrange(len(tensor.raw_data) // 8 or 1)
                tensor.raw_data = tensor.raw_data[:offset] + number + tensor.raw_data[offset + 8 :]
            case 5:
                rng.shuffle((tensor := rng.choice(tensors)).dims)
                tensor.data_type = rng.choice([tensor.data_type, rng.randrange(25)])
            case 6:
                rng.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = rng.choice(
                    BOUNDARY_VALUES
                )
            case _:
                model.opset_import[0].version = rng.randrange(5, 30)
    return model.SerializeToString()


def test_corrupt_file_runs_or_raises_error(tmp_path):
    """NNET3C_MUTATIONS sets the number of mutated files."""
    path = tmp_path / "model.onnx"
    outcomes = set()
    for seed in range(int(os.environ.get("NNET3C_MUTATIONS", "120"))):
        rng = random.Random(seed)
        path.write_bytes(mutate_model(rng.choice(FILES).read_bytes(), rng))
        try:
            model = nnet3c.compile(nnet3c.load(path), 4, backend="numpy")
            outcomes.add(model.run(create_noise(0, 5, model.input_dim)).dtype.name)
        except nnet3c.Error:
            outcomes.add("rejected")
    assert outcomes == {"float32", "rejected"}
