"""Relative accuracy of Kaldi's nonlinearities at tiny, huge and infinite inputs."""

import numpy as np
import pytest

import nnet3c
from tests.helpers import BACKENDS, format_layer, parse_network

MAGNITUDES = [1e-30, 1e-10, 1e-3, 0.3, 30, 80, 1e10]


def compute_softmax(x):
    exponentials = np.exp(x - x.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def normalize_rows(x):
    return x / np.sqrt(np.maximum(np.mean(x * x, 1, keepdims=True), 2.0**-66))


COMPONENTS = {
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), [1e30, np.inf]),
    "Tanh": (np.tanh, [1e30, np.inf]),
    "RectifiedLinear": (lambda x: np.maximum(x, 0), [1e30, np.inf]),
    "Softmax": (lambda x: np.maximum(compute_softmax(x), 1e-20), [1e30]),
    "Normalize": (normalize_rows, []),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("component", COMPONENTS)
def test_component_equals_float64(component, backend):
    function, extra_magnitudes = COMPONENTS[component]
    config = "input-node name=input dim=3\noutput-node name=output input=a\n"
    network = parse_network(config + format_layer("a", component, "dim=3", "input"))
    frames = np.outer([*MAGNITUDES, *extra_magnitudes], [1, -1, 0.5]).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = function(frames.astype(np.float64))
    actual = nnet3c.compile(network, backend=backend).run(frames)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-37)
