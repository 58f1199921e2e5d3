"""Converts an ONNX model that was exported for whole sequences to a Network. See docs/onnx.md.

`model_file` parses the file, `model` selects the time axis, and `graph_converter` visits the nodes.
A node's inputs are constants, sizes that depend on the sequence length (`length_samples`), or
streamed `tensors`. `constant_folding` evaluates the first two kinds. For the third, the node's
converter in `operators` calls `layer_builder`, which adds nodes to the Network.
"""

from importlib.util import find_spec
from pathlib import Path

from nnet3c.errors import Error
from nnet3c.network import Network


def read_onnx(data: bytes, path: Path, time_axis: int | None) -> Network:
    if find_spec("onnx") is None:
        raise Error("Reading ONNX needs the onnx package: pip install onnx.")
    from nnet3c.importers.onnx.model import read_model  # noqa: PLC0415 - an optional extra

    return read_model(data, path, time_axis)
