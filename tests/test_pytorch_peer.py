"""Runs the GPU benchmark's PyTorch peer on the CPU, and compares its rows with nnet3c's."""

from importlib import import_module

import numpy as np
import pytest

import nnet3c
from support import workloads
from tests.helpers import assert_close, create_noise, parse_network


def test_stateful_pytorch_gives_the_same_rows_once_its_state_has_filled():
    pytest.importorskip("torch", reason="needs PyTorch")
    network = parse_network(
        workloads.create_tdnnf_config(7, 32, 16, 16, 20, ivector=4).format_text()
    )
    peer = import_module("support.pytorch_tdnnf").StatefulTdnnf(network, 24, 3, "float32", 2, "cpu")
    frames, ivector = create_noise(0, peer.right_context + 72, 40), create_noise(1, 4)
    for chunk in np.split(frames[peer.right_context :], 3):
        peer.set_inputs(chunk, ivector)
        peer.run_step()
    expected = nnet3c.compile(network, 24, 3).run(frames, ivector)
    assert_close(peer.rows[-1].numpy(), expected[16:24], 1e-5)
