"""Converters for ONNX operators on streamed tensors, one module per operator family.

To add an operator, decorate a function with `register_operator` in its family's module. Importing a
module registers its converters.
"""

from collections.abc import Mapping
from typing import Any

from nnet3c.errors import Error
from nnet3c.importers.onnx.operators import (
    convolution,
    elementwise,
    indexing,
    matmul,
    normalization,
    padding,
    pooling,
    recurrent,
    reductions,
    shapes,
)
from nnet3c.importers.onnx.operators.registry import OPERATORS

__all__ = [
    "OPERATORS",
    "check_operator_support",
    "convolution",
    "elementwise",
    "indexing",
    "matmul",
    "normalization",
    "padding",
    "pooling",
    "recurrent",
    "reductions",
    "shapes",
]

_UNSUPPORTED_OPERATOR_MESSAGES = {
    "Attention": "Attention needs the whole sequence.",
    "ConvTranspose": "Transposed convolution is not supported.",
    "If": "cond depends on the frames or their count; expected a constant.",
    **dict.fromkeys(("Resize", "Upsample"), "Resizing is not supported."),
    **dict.fromkeys(("Loop", "Scan"), "Loops are not supported, other than LSTM, GRU and RNN."),
}


def check_operator_support(op_type: str, attributes: Mapping[str, Any]) -> None:
    """Raises Error if `op_type` or its `attributes` cannot be streamed, whatever the inputs."""
    if op_type not in OPERATORS:
        raise Error(
            _UNSUPPORTED_OPERATOR_MESSAGES.get(op_type, f"The operator {op_type} is not supported.")
        )
    if (direction := attributes.get("direction", "forward")) != "forward":
        raise Error(
            f"direction is {direction!r}; "
            "expected 'forward'. A reverse pass needs the last frame first."
        )
