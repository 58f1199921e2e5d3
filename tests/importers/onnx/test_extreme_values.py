"""Relative accuracy at tiny, huge and infinite inputs, against float64 and ONNX Runtime."""

import math

import numpy as np
import pytest

import nnet3c
from tests.helpers import BACKENDS
from tests.importers.onnx.graphs import Graph, OnnxRuntimeReference

MAGNITUDES = np.concatenate(
    [[0], np.logspace(-36, 38, 223), np.linspace(0.01, 12, 150), np.arange(13, 111), [np.inf]]
)
VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.nan]]).astype(np.float32)
RELATIVE_TOLERANCE = 3e-5  # exp amplifies one rounding of an exponent near 88 to 5e-6.
UNDERFLOW = 1e-35
erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softplus(x):
    return np.logaddexp(0, x)


def elu(x, alpha, scale=1):
    return np.where(x > 0, x, alpha * np.expm1(x * scale))


def create_unary_case(operator, *constants, **attributes):
    return lambda graph, x: getattr(graph, operator)(x, *constants, **attributes)


def create_comparison_case(operator, constant):
    return lambda graph, x: graph.Cast(getattr(graph, operator)(x, constant), to=1)


ELEMENTWISE = {
    "Abs": (create_unary_case("Abs"), np.abs),
    "Cast": (lambda graph, x: graph.Cast(graph.Cast(x, to=9), to=1), lambda x: x != 0),
    "Celu": (create_unary_case("Celu", alpha=2.0), lambda x: elu(x, 2, 0.5)),
    "Celu-negative": (create_unary_case("Celu", alpha=-1.0), lambda x: elu(x, -1, -1)),
    "Clip": (create_unary_case("Clip", -np.inf, 6.0), lambda x: np.minimum(x, 6)),
    "Elu": (create_unary_case("Elu"), lambda x: elu(x, 1)),
    "Erf": (create_unary_case("Erf"), erf),
    "Exp": (create_unary_case("Exp"), np.exp),
    "Gelu": (create_unary_case("Gelu"), lambda x: x * erfc(-x / math.sqrt(2)) / 2),
    "Gelu-tanh": (
        create_unary_case("Gelu", approximate="tanh"),
        lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    ),
    "HardSigmoid": (
        create_unary_case("HardSigmoid", alpha=0.25),
        lambda x: np.clip(x / 4 + 0.5, 0, 1),
    ),
    "HardSwish": (create_unary_case("HardSwish"), lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "Log": (create_unary_case("Log"), np.log),
    "Log-Softplus": (
        lambda graph, x: graph.Log(graph.Softplus(graph.Max(x, -80.0))),
        lambda x: np.log(softplus(np.maximum(x, -80))),
    ),
    "Mish": (create_unary_case("Mish"), lambda x: x * np.tanh(softplus(x))),
    "Mul-inf": (create_unary_case("Mul", np.inf), lambda x: x * np.inf),
    "Mul-huge": (lambda graph, x: graph.Mul(graph.Mul(x, 1e25), 1e25), lambda x: x * 1e50),
    "Mul-tiny": (lambda graph, x: graph.Mul(graph.Mul(x, 1e-25), 1e-25), lambda x: x * 1e-50),
    "Pow-base-1": (lambda graph, x: graph.Pow(1.0, x), lambda x: 1.0**x),
    "Pow-base-10": (lambda graph, x: graph.Pow(10.0, x), lambda x: 10.0**x),
    "PRelu": (create_unary_case("PRelu", [0.25]), lambda x: np.where(x < 0, x / 4, x)),
    "Reciprocal": (create_unary_case("Reciprocal"), lambda x: 1 / x),
    "Relu": (create_unary_case("Relu"), lambda x: np.maximum(x, 0)),
    "Selu": (create_unary_case("Selu", alpha=1.5, gamma=0.5), lambda x: elu(x, 1.5) / 2),
    "Shrink": (create_unary_case("Shrink"), lambda x: np.where(np.abs(x) > 0.5, x, 0)),
    "Sigmoid": (create_unary_case("Sigmoid"), sigmoid),
    "Softplus": (create_unary_case("Softplus"), softplus),
    "Softsign": (create_unary_case("Softsign"), lambda x: x / (1 + np.abs(x))),
    "Sqrt": (create_unary_case("Sqrt"), np.sqrt),
    "Tanh": (create_unary_case("Tanh"), np.tanh),
    "ThresholdedRelu": (create_unary_case("ThresholdedRelu"), lambda x: np.where(x > 1, x, 0)),
    "Where": (
        lambda graph, x: graph.Where(graph.Less(x, 0.0), -np.inf, x),
        lambda x: np.where(x < 0, -np.inf, x),
    ),
}
for slope in (0.01, 0.0, -1.0, 2.0):
    ELEMENTWISE[f"LeakyRelu-{slope}"] = (
        create_unary_case("LeakyRelu", alpha=slope),
        lambda x, slope=slope: np.where(x < 0, x * slope, x),
    )
for exponent in (-2.0, -0.3, 0.0, 1.5, 3.0, 65.0):
    ELEMENTWISE[f"Pow-{exponent}"] = (
        create_unary_case("Pow", exponent),
        lambda x, e=exponent: np.power(x, e),
    )
for operator, function in {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}.items():
    for constant in (0.0, np.inf, -np.inf):
        ELEMENTWISE[f"{operator}-{constant}"] = (
            create_comparison_case(operator, constant),
            lambda x, f=function, c=constant: f(x, c),
        )


def find_mismatches(actual, expected):
    return ~np.isclose(actual, expected, RELATIVE_TOLERANCE, UNDERFLOW, equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ELEMENTWISE)
def test_elementwise_operator_equals_float64(case, backend, tmp_path):
    build, function = ELEMENTWISE[case]
    graph = Graph()
    path = graph.save(tmp_path, build(graph, graph.input(1, "time", len(VALUES))))
    (actual,) = nnet3c.compile(nnet3c.load(path), 1, backend=backend).run(VALUES[None])
    with np.errstate(all="ignore"):
        expected = function(VALUES.astype(np.float64)).astype(np.float32)
    mismatches = find_mismatches(actual, expected)
    assert not mismatches.any(), np.c_[VALUES, actual, expected][mismatches]


REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
ROWWISE = {
    **{f"Reduce{name}": create_unary_case(f"Reduce{name}", [1]) for name in REDUCTIONS},
    "AveragePool": create_unary_case("AveragePool", kernel_shape=[2], pads=[1, 1]),
    "Conv-depthwise": create_unary_case("Conv", np.ones((4, 1, 3)), group=4, pads=[1, 1]),
    "Conv-groups": create_unary_case("Conv", np.ones((4, 2, 1)), group=2),
    "Conv": create_unary_case("Conv", np.ones((4, 4, 3)), pads=[1, 1]),
    "LogSoftmax": create_unary_case("LogSoftmax", axis=1),
    "LpNormalization": create_unary_case("LpNormalization", axis=1),
    "MaxPool": create_unary_case("MaxPool", kernel_shape=[2], pads=[1, 1]),
    "Pad": create_unary_case("Pad", [0, 1, 1, 0, 1, 1], -np.inf),
    "Softmax": create_unary_case("Softmax", axis=1),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ROWWISE)
def test_rowwise_operator_equals_onnx_runtime(case, backend, tmp_path):
    graph = Graph()
    path = graph.save(tmp_path, ROWWISE[case](graph, graph.input(1, 4, "time")))
    model, reference = (
        nnet3c.compile(nnet3c.load(path), backend=backend),
        OnnxRuntimeReference(path, 2, 2),
    )
    for value in (1e-30, 1e-10, 30, -30, 1e10, -1e10, 1e30, -1e30, np.inf, -np.inf):
        frames = np.tile(np.float32([1, 2, 3, 4]), (8, 1))
        frames[2, 1] = value
        frames[5] *= value
        actual, expected = model.run(frames), reference(frames)
        mismatches = find_mismatches(actual, expected)
        assert not mismatches.any(), (value, actual[mismatches], expected[mismatches])
