"""The onnx package's own node tests, with the last axis that can be streamed as time."""

import re
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import nnet3c
from nnet3c.importers.onnx.operators import OPERATORS
from tests.importers.onnx.graphs import to_frames

RECURRENT = ("RNN", "GRU", "LSTM")
MULTI_INPUT = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean", "Concat", "PRelu", "Where")
MULTI_INPUT += ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
EXPECTED_ERRORS = (
    "needs the whole sequence|needs the last frame|model.eval|a value for each frame|"
    "does not preserve time|single frames|repeats the sequence|for padding over time|"
    "is the channel axis|must be a positive constant|distinct values; expected at most 8|"
    "at most two operands|Only the bias|outputs; expected at most"
)
KNOWN_MISMATCH = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
"""This case averages over the padding that ceil_mode adds, unlike ONNX Runtime and PyTorch."""


def collect_float_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        inputs, outputs = case.data_sets[0]
        if len(nodes := case.model.graph.node) == 1 and nodes[0].op_type in OPERATORS:
            if all(isinstance(array, np.ndarray | np.generic) for array in (*inputs, *outputs)):
                if outputs[0].size and any(
                    x.dtype in ("f4", "f8") and x.ndim and x.size for x in inputs[:3]
                ):
                    yield case


def run_case(case, path, axis):
    """Returns the rows of every output of `case`, with `axis` as time.

    Inputs shaped like the first floating-point input are streamed; the others are constants.
    """
    model = onnx.ModelProto()
    inputs, _ = case.data_sets[0]
    model.CopyFrom(case.model)
    node = model.graph.node[0]
    first = get_first_float_input(case)
    frames = {}
    for port, x in zip(model.graph.input, inputs):
        if x is first or (
            node.op_type in MULTI_INPUT and (x.shape, x.dtype) == (first.shape, first.dtype)
        ):
            frames[port.name] = to_frames(x, axis)
        else:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(x), port.name))
    if node.op_type in RECURRENT:  # Most cases request only the final state, Y[-1].
        node.output[0] = "Y"
        del model.graph.output[:]
        model.graph.output.add(name="Y")
    onnx.save(model, path)
    network = nnet3c.load(path, time_axis=axis)
    compiled_model = nnet3c.compile(network, 2, backend="numpy", outputs=list(network.outputs))
    return list(compiled_model.run(frames if len(frames) > 1 else frames.popitem()[1]).values())


def get_first_float_input(case):
    return next(x for x in case.data_sets[0][0] if x.dtype in ("f4", "f8") and x.ndim and x.size)


def is_close_along_any_axis(actual, expected):
    """Returns whether `actual` equals `expected` for some choice of time axis."""
    candidates = (to_frames(expected, axis).astype(float) for axis in range(expected.ndim))
    return any(
        candidate.shape == actual.shape and np.allclose(actual, candidate, 1e-4, 1e-4, True)
        for candidate in candidates
    )


def test_each_case_matches_or_raises_an_expected_error(tmp_path):
    passed_cases, mismatched_cases, unexpected_errors = set(), set(), set()
    for case in collect_float_cases():
        node = case.model.graph.node[0]
        causes = []
        for axis in reversed(range(get_first_float_input(case).ndim)):
            try:
                actual = run_case(case, tmp_path / "case.onnx", axis)
            except nnet3c.Error as error:
                causes.append(error.cause)
                continue
            expected = case.data_sets[0][1]
            if node.op_type in RECURRENT and node.output[0]:
                expected = expected[:1]
            elif node.op_type in RECURRENT:
                actual, expected = [actual[0][-1:]], [expected[0].reshape(1, -1)]
            is_match = len(actual) == len(expected) and all(
                map(is_close_along_any_axis, actual, expected)
            )
            (passed_cases if is_match else mismatched_cases).add(case.name)
            if node.op_type != "Conv":
                break
        if case.name not in passed_cases and not all(
            re.search(EXPECTED_ERRORS, cause) for cause in causes
        ):
            unexpected_errors.add(case.name)
    assert mismatched_cases <= {KNOWN_MISMATCH}
    assert not unexpected_errors
    assert len(passed_cases) >= 366
