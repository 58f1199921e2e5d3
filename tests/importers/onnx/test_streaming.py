"""Inputs, outputs and the time axis, and the idioms that random graphs do not reach."""

import numpy as np
import onnx
import pytest
from onnx import helper

import nnet3c
from tests.helpers import assert_close, create_noise
from tests.importers.onnx.graphs import (
    INT64_MAX,
    Graph,
    OnnxRuntimeReference,
    assert_matches_reference,
    compile_checked_model,
    to_frames,
)


def build_axis_size(graph, x, axis):
    return graph.Gather(graph.Shape(x), [axis])


def build_lstm(graph, x, **attributes):
    return graph.LSTM(
        x,
        graph.create_weights(1, 12, 4),
        graph.create_weights(1, 12, 3),
        hidden_size=3,
        outputs=3,
        **attributes,
    )


@pytest.mark.parametrize("names", [("s0", "s1"), (None, None), ("T", "N"), ("frames", "batch")])
def test_time_is_the_dynamic_axis_that_a_recurrence_runs_along(names, tmp_path):
    graph = Graph()
    compile_checked_model(graph, build_lstm(graph, graph.input(*names, 4))[0], tmp_path, 0)


def test_axis_that_cannot_stream_is_inferred_as_time(tmp_path):
    graph = Graph()
    with pytest.raises(nnet3c.Error, match=r"(?s)softmax over time.*inferred time axis is axis 0"):
        nnet3c.load(graph.save(tmp_path, graph.Softmax(graph.input("s0", "s1", 4), axis=0)))


@pytest.mark.parametrize("batch", [1, "batch", "s0"])
def test_fixed_length_model_streams_any_length_with_time_axis(batch, tmp_path):
    def save_model(frames):
        graph = Graph()
        y = graph.Conv(graph.input(batch, 4, frames), graph.create_weights(6, 4, 3), pads=[2, 2])
        is_fixed = frames == 10
        y = graph.Add(
            graph.Slice(y, [0], [10 if is_fixed else -2], [2]), np.ones((6, 10 if is_fixed else 1))
        )
        return graph.save(tmp_path, graph.Reshape(y, [1, 2, -1, 10] if is_fixed else [1, 2, 3, -1]))

    expected = OnnxRuntimeReference(save_model("time"), 2, 3)
    with pytest.raises(nnet3c.Error, match="no dynamic axis other than the batch"):
        nnet3c.load(path := save_model(10))
    assert_matches_reference(
        nnet3c.compile(nnet3c.load(path, time_axis=2), 4), expected, (1, 10, 23)
    )


def test_batch_axis_is_rejected_as_time_axis(tmp_path):
    graph = Graph()
    path = graph.save(
        tmp_path, graph.Conv(graph.input("b", 4, "t"), graph.create_weights(6, 4, 3), pads=[1, 1])
    )
    with pytest.raises(nnet3c.Error, match="time_axis is 0, but the layers run along axis 2"):
        nnet3c.load(path, time_axis=0)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize(("kernel", "stride"), [(4, 1), (3, 1), (1, 2)])
def test_automatic_padding(mode, kernel, stride, tmp_path):
    graph = Graph()
    y = graph.Conv(
        graph.input(1, 2, "T", 7),
        graph.create_weights(3, 2, kernel, 3),
        strides=[stride, 2],
        auto_pad=mode,
    )
    compile_checked_model(graph, graph.MaxPool(y, kernel_shape=[2, 2], auto_pad=mode), tmp_path, 2)


def test_length_dependent_padding_enforces_declared_length(tmp_path):
    def save_model(frames):
        graph = Graph()
        y = graph.Conv(
            graph.input(1, 2, frames),
            graph.create_weights(3, 2, 3),
            strides=[2],
            auto_pad="SAME_UPPER",
        )
        return graph.save(tmp_path, y)

    with pytest.raises(nnet3c.Error, match="left padding depends on the final length"):
        nnet3c.load(save_model("T"))
    model = nnet3c.compile(nnet3c.load(path := save_model(8), time_axis=2), backend="numpy")
    assert_matches_reference(model, OnnxRuntimeReference(path, 2, 2), [8])
    with pytest.raises(nnet3c.Error, match="its padding is for 8"):
        model.run(create_noise(0, 9, 2))


def test_padding_on_the_right_may_depend_on_the_length(tmp_path):
    graph = Graph()
    x = graph.input(1, 2, "T")
    padded_tensor = graph.Pad(
        x,
        graph.Concat(
            [0, 0, 0, 0, 0], graph.Mod(graph.Neg(build_axis_size(graph, x, 2)), [3]), axis=0
        ),
    )
    compile_checked_model(
        graph, graph.Conv(padded_tensor, graph.create_weights(3, 2, 3), strides=[3]), tmp_path, 2
    )


def test_frames_can_be_stacked(tmp_path):
    graph = Graph()
    x = graph.input(1, "T", 2)
    truncated_tensor = graph.Slice(
        x, [0], graph.Mul(graph.Div(build_axis_size(graph, x, 1), [3]), [3]), [1]
    )
    y = graph.MatMul(graph.Reshape(truncated_tensor, [1, -1, 6]), graph.create_weights(6, 4))
    assert (
        compile_checked_model(graph, y, tmp_path, 1, lengths=(3, 4, 5, 20)).frame_subsampling_factor
        == 3
    )


@pytest.mark.parametrize("fill", [0.0, 2.5, -np.inf])
def test_padding_on_the_left_adds_no_look_ahead(fill, tmp_path):
    graph = Graph()
    x = graph.Concat(np.full((1, 3, 1), fill), graph.input(1, 3, "T"), axis=2)
    y = graph.MaxPool(graph.Pad(x, [0, 0, 2, 0, 0, 0], fill), kernel_shape=[4])
    assert compile_checked_model(graph, y, tmp_path, 2).right_context == 0


@pytest.mark.parametrize(("left", "right"), [(4, 0), (2, 2), (0, 4)])
def test_padding_by_repeating_the_first_and_last_frame(left, right, tmp_path):
    graph = Graph()
    y = graph.Conv(graph.input(1, 2, "T"), graph.create_weights(3, 2, 2), strides=[2], pads=[1, 0])
    y = graph.Conv(
        graph.Pad(y, [0, 0, left, 0, 0, right], mode="edge"),
        graph.create_weights(2, 3, 3),
        dilations=[2],
    )
    assert compile_checked_model(graph, y, tmp_path, 2).right_context == 2 * right


def test_negative_infinity_padding_does_not_affect_fast_fir(tmp_path):
    graph = Graph()
    y = graph.MaxPool(graph.input(1, 64, "T"), kernel_shape=[3], pads=[1, 1])
    path = graph.save(tmp_path, graph.Conv(y, graph.create_weights(64, 64, 3), pads=[2, 0]))
    assert_matches_reference(
        nnet3c.compile(nnet3c.load(path), 24), OnnxRuntimeReference(path, 2, 2), range(1, 9)
    )


def test_branches_whose_lengths_agree_only_when_even(tmp_path):
    graph = Graph()
    x = graph.input(1, 2, "T")
    strided_conv = graph.Conv(x, graph.create_weights(2, 2, 3), strides=[2], pads=[1, 1])
    y = graph.Add(strided_conv, graph.AveragePool(x, kernel_shape=[2], strides=[2]))
    compile_checked_model(graph, y, tmp_path, 2, lengths=(2, 4, 6, 20))


def test_constants_broadcast_over_time(tmp_path):
    graph = Graph()
    y = graph.Conv(graph.input(1, 2, "T"), graph.create_weights(3, 2, 3), strides=[2], pads=[1, 1])
    twos = graph.ConstantOfShape(graph.Shape(y), value=helper.make_tensor("", 1, [1], [2.0]))
    concatenation = graph.Concat(
        twos,
        graph.Expand(graph.create_weights(3, 1), graph.Shape(y)),
        graph.Tile(y, [1, 2, 1]),
        axis=1,
    )
    compile_checked_model(
        graph, graph.Conv(concatenation, graph.create_weights(2, 12, 3), pads=[1, 1]), tmp_path, 2
    )


def test_products_of_two_streams_within_a_frame(tmp_path):
    graph = Graph()
    x = graph.input("T", 3, 4)
    scores = graph.Softmax(graph.Einsum(x, x, equation="tik,tjk->tij"))
    compile_checked_model(graph, graph.MatMul(scores, x), tmp_path, 0)


def test_comparisons_and_powers(tmp_path):
    graph = Graph()
    x = graph.input("T", 3)
    is_in_range = graph.And(graph.GreaterOrEqual(x, -0.5), graph.Not(graph.Greater(x, 0.5)))
    y = graph.Where(is_in_range, graph.Pow(x, [2.0, 3.0, 0.0]), graph.Pow(graph.Abs(x), -0.3))
    compile_checked_model(
        graph,
        graph.Add(graph.Pow(2.0, y), graph.Cast(is_in_range, to=onnx.TensorProto.FLOAT)),
        tmp_path,
        0,
    )


def test_shape_dependent_if_and_tensor_sequence(tmp_path):
    def build_branch(op_type, *inputs):
        node = helper.make_node(op_type, inputs, [op_type])
        return helper.make_graph([node], op_type, [], [onnx.ValueInfoProto(name=op_type)])

    graph = Graph()
    x = graph.input(1, "T", 4)
    is_four = graph.Equal(build_axis_size(graph, x, 2), [4])
    y = graph.If(is_four, then_branch=build_branch("Tanh", x), else_branch=build_branch("Sin", x))
    compile_checked_model(
        graph, graph.SequenceAt(graph.SplitToSequence(y, 3, axis=2), 0), tmp_path, 1
    )


def test_local_functions_are_inlined(tmp_path):
    graph = Graph()
    model = graph.build_model(graph.Twice(graph.input("T", 2), domain="own"))
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(helper.make_function("own", "Twice", "a", "b", body, model.opset_import))
    model.opset_import.add(domain="own", version=1)
    onnx.save(model, path := tmp_path / "own.onnx")
    assert_matches_reference(
        nnet3c.compile(nnet3c.load(path), backend="numpy"), OnnxRuntimeReference(path, 0, 0), [5]
    )


# For float16, ONNX Runtime rounds the input, product and output, each by up to 2**-11.
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-4), ("f2", 2e-3)])
def test_other_floating_point_types_run_in_float32(dtype, tolerance, tmp_path):
    graph = Graph(dtype=dtype)
    path = graph.save(
        tmp_path, graph.Tanh(graph.MatMul(graph.input("T", 4), graph.create_weights(4, 3)))
    )
    assert_matches_reference(
        nnet3c.compile(nnet3c.load(path)), OnnxRuntimeReference(path, 0, 0), [9], tolerance
    )


def test_opset_9_semantics(tmp_path):
    graph = Graph(opset=9)
    y = graph.Pad(graph.Clip(graph.input("T", 2, 3), min=-0.5), pads=[1, 0, 0, 0, 0, 1], value=1.0)
    y = graph.Softmax(graph.Slice(y, starts=[1], ends=[INT64_MAX], axes=[2]))
    compile_checked_model(
        graph, graph.ReduceSum(graph.Unsqueeze(y, axes=[0]), axes=[2], keepdims=0), tmp_path, 0, 1
    )


def test_multiple_inputs_and_outputs_are_keyed_by_name(tmp_path):
    graph = Graph()
    a, b = graph.input("s0", 2, "s1", name="mel"), graph.input("s0", "s1", 1, name="pitch:0")
    concatenation = graph.Concat(a, graph.Transpose(b, perm=[0, 2, 1]), axis=1, name="input")
    y = graph.Conv(concatenation, graph.create_weights(4, 3, 3), pads=[1, 1], name="hidden")
    path = graph.save(tmp_path, graph.Sigmoid(y), y)
    network = nnet3c.load(path)
    assert network.outputs == {"output": 4, "hidden": 4}
    mel, pitch = create_noise(0, 9, 2), create_noise(1, 9, 1)
    actual = nnet3c.compile(network, 4, outputs=list(network.outputs)).run(
        {"mel": mel, "pitch_0": pitch}
    )
    expected = OnnxRuntimeReference(path, 2, 2).session.run(
        None, {"mel": mel.T[None], "pitch:0": pitch[None]}
    )
    for rows, expected_output in zip(actual.values(), expected, strict=True):
        assert_close(rows, to_frames(expected_output, 2))


def test_intermediate_tensors_are_nodes_in_row_major_order(tmp_path):
    graph = Graph()
    padded_tensor = graph.Pad(graph.input(1, 2, "T", 5), [0, 0, 1, 1, 0, 0, 0, 0])
    conv = graph.Conv(
        padded_tensor, graph.create_weights(4, 2, 3, 3), pads=[1, 0, 2, 0], name="onnx::Conv_7"
    )
    cropped_tensor = graph.Slice(graph.Relu(conv), [0], [-2], [2])
    network = nnet3c.load(graph.save(tmp_path, graph.Transpose(cropped_tensor, perm=[0, 3, 2, 1])))
    for tensor_name in (padded_tensor, conv, cropped_tensor):
        model = nnet3c.compile(network, 4, output=tensor_name.replace(":", "_"), backend="numpy")
        assert_matches_reference(
            model, OnnxRuntimeReference(graph.save(tmp_path, tensor_name), 2, 2), (2, 3, 9)
        )


def test_final_states_are_omitted_with_a_warning(tmp_path, caplog):
    graph = Graph()
    y, h, c = build_lstm(graph, graph.input("T", 1, 4), name="y")
    assert nnet3c.load(graph.save(tmp_path, graph.Relu(h, name="last"), y, c)).outputs == {
        "output": 3
    }
    assert "omitted: last, y.2" in caplog.text
