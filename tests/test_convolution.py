"""conv1d_forward and conv1d_backward, against PyTorch and float64 NumPy."""

import numpy as np
import pytest

import nnet3c
from tests.helpers import BACKENDS, assert_close, create_noise
from tests.importers.conv1d_cases import Conv1dCase


@pytest.mark.parametrize("seed", range(48))
def test_forward_and_gradients_match_pytorch(seed):
    torch = pytest.importorskip("torch")
    case = Conv1dCase(seed)
    backend = BACKENDS[seed % 3 == 0]
    x = torch.tensor(case.x.transpose(0, 2, 1), dtype=torch.float64, requires_grad=True)
    w = torch.tensor(case.weights.transpose(2, 1, 0), dtype=torch.float64, requires_grad=True)
    b = torch.tensor(np.zeros(len(w)) if case.bias is None else case.bias).double().requires_grad_()
    padded_x = torch.nn.functional.pad(x, case.sides)
    y = torch.nn.functional.conv1d(padded_x, w, b, case.stride, 0, case.dilation)
    grad = create_noise(seed + 3, *y.shape)
    y.backward(torch.tensor(grad))

    arrays = case.to_data_layout(case.x), case.to_weight_layout(case.weights)
    options = case.data_layout, *case.options
    actual = nnet3c.conv1d_forward(*arrays, case.bias, *options, backend=backend)
    assert_close(actual, case.to_data_layout(y.detach().numpy().transpose(0, 2, 1)))
    grad = case.to_data_layout(grad.transpose(0, 2, 1))
    grads = nnet3c.conv1d_backward(*arrays, grad, *options, backend=backend)
    assert_close(grads.input, case.to_data_layout(x.grad.numpy().transpose(0, 2, 1)))
    assert_close(grads.weights, case.to_weight_layout(w.grad.numpy().transpose(2, 1, 0)))
    assert_close(grads.bias, b.grad.numpy())


@pytest.mark.parametrize("max_summed_rows", [1, 7, 40])
def test_weight_gradient_blocks_may_overlap_padding(max_summed_rows, monkeypatch):
    monkeypatch.setattr("nnet3c.convolution.MAX_SUMMED_ROWS", max_summed_rows)
    x, grad = create_noise(0, 3, 20, 2), create_noise(1, 3, 16, 3)
    actual = nnet3c.conv1d_backward(x, create_noise(2, 3, 2, 3), grad, "nwc", 2, 4, (17, 2)).weights
    padded_x = np.pad(x.astype(np.float64), ((0, 0), (17, 2), (0, 0)))
    taps = np.stack([padded_x[:, first::2][:, :16] for first in (0, 4, 8)])
    assert_close(actual, np.einsum("knwi,nwo->kio", taps, grad))


def test_gradients_of_a_long_batch_are_summed_in_blocks():
    x, grad = create_noise(0, 3, 12_001, 2), create_noise(1, 3, 12_000, 3)
    actual = nnet3c.conv1d_backward(x, create_noise(2, 2, 2, 3), grad).weights
    taps = np.stack([x[:, :-1], x[:, 1:]]).astype(np.float64)
    assert_close(actual, np.einsum("knwi,nwo->kio", taps, grad))


def test_input_shorter_than_the_kernel_gives_no_rows_and_no_gradient():
    x, weights = create_noise(0, 2, 2, 3), create_noise(1, 4, 3, 5)
    y = nnet3c.conv1d_forward(x, weights)
    assert y.shape == (2, 0, 5)
    grads = nnet3c.conv1d_backward(x, weights, y)
    assert [(gradient.shape, gradient.any()) for gradient in grads] == [
        (x.shape, 0),
        (weights.shape, 0),
        ((5,), 0),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": np.zeros((3, 4))}, "expected 3 axes"),
        ({"weights": np.full((3, 4, 5), np.nan)}, "weights contains nan"),
        ({"bias": np.zeros(4)}, "bias has 4 values; expected 5"),
        ({"stride": 0}, "stride is 0"),
        ({"dilation": 10**6}, "beyond the limit"),
        ({"padding": "full"}, "causal, same, valid"),
        ({"padding": 1}, "pair"),
        ({"padding": (1, -1)}, r"padding\[1\]`? is -1"),
        ({"padding": (0, 10**13)}, "beyond the limit"),
        ({"weight_layout": "iok"}, "kio, oik, oki"),
        ({"data_layout": "ncw"}, "x has 9 channels; expected 4"),
        ({"x": np.zeros((9, 4))}, r"x\[None\]"),
    ],
)
def test_invalid_argument_is_named_in_error(options, message):
    defaults = {
        "x": create_noise(0, 2, 9, 4),
        "weights": create_noise(1, 3, 4, 5),
        "padding": "causal",
    }
    with pytest.raises(nnet3c.Error, match=message):
        nnet3c.conv1d_forward(**defaults | options)
