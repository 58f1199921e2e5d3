"""Pad, over time and any other axes."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Ints
from nnet3c.errors import Error
from nnet3c.importers.onnx.operation import Operation
from nnet3c.importers.onnx.operators.registry import register_operator
from nnet3c.importers.onnx.operators.shapes import require_constant_size
from nnet3c.importers.onnx.tensors import Tensor
from nnet3c.network.rows import ZEROS

type PadMode = Literal["constant", "edge", "reflect", "wrap"]
_MODES: tuple[PadMode, ...] = "constant", "edge", "reflect", "wrap"


@register_operator("Pad")
def convert_pad(op: Operation) -> Tensor:
    x = op.x
    mode = op.get_choice("mode", _MODES)
    fill = float(np.asarray(op.get("constant_value", op.get("value", 0.0))).item())
    axes = op.get_axes("axes", x.rank, range(x.rank))
    sides = dict(zip(axes, zip(*np.split(op.get_sizes("pads"), 2)), strict=True))
    time_pads = sides.pop(x.time_axis, None)
    amounts = [
        [require_constant_size(op, size) for size in sides[axis]] if axis in sides else [0, 0]
        for axis in range(x.rank)
    ]
    cropped_map = x.index_map[
        tuple(
            slice(max(-left, 0), size + min(right, 0))
            for (left, right), size in zip(amounts, x.index_map.shape)
        )
    ]
    widths = np.maximum(amounts, 0)
    limits.MAX_DIM.check(
        math.prod(
            size + int(left) + int(right) for size, (left, right) in zip(cropped_map.shape, widths)
        )
    )
    if mode != "constant":
        x = x.with_index_map(np.pad(cropped_map, widths, mode))
    else:
        x = x.with_index_map(np.pad(cropped_map, widths, constant_values=ZEROS))
        if fill and widths.any():
            x = op.layers.apply_elementwise(
                lambda left, right: left + right,
                x,
                np.pad(np.zeros(cropped_map.shape), widths, constant_values=fill),
            )
    return x if time_pads is None else _pad_time(op, x, time_pads, mode, fill)


def _pad_time(
    op: Operation, x: Tensor, time_pads: Sequence[Ints], mode: PadMode, fill: float
) -> Tensor:
    length_samples = op.layers.length_samples
    if not length_samples.is_ever_true(np.array(time_pads) != 0):
        return x
    op.axis_roles.add("time")
    if mode in ("reflect", "wrap") and length_samples.is_ever_true(np.array(time_pads) > 0):
        raise Error(f"mode is {mode!r}; expected 'constant' or 'edge' for padding over time.")
    if (left := length_samples.get_constant(time_pads[0])) is None:
        raise Error("The left padding over time depends on the final length; expected a constant.")
    limits.MAX_TIME_OFFSET.check(int(np.abs(np.array(time_pads)[:, length_samples.valid]).max()))
    if mode == "edge":
        return op.layers.pad_time_with_edges(x, left, time_pads[1])
    return op.layers.pad_time(x, left, time_pads[1], fill)
