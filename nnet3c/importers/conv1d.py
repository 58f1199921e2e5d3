"""A convolution over time, as a Network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from nnet3c import limits
from nnet3c.arrays import Floats
from nnet3c.errors import Error
from nnet3c.importers.builder import NetworkBuilder, to_parameter_array
from nnet3c.network import Length, Network, StreamingConfig
from nnet3c.network.expressions import Expr, build_matmul
from nnet3c.network.network import require_name
from nnet3c.network.rows import Rows
from nnet3c.validation import validate_integer

type Padding = Literal["valid", "same", "causal"] | tuple[int, int]
type WeightLayout = Literal["kio", "oik", "oki"]


def conv1d(
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    stride: int = 1,
    dilation: int = 1,
    padding: Padding = "valid",
    weight_layout: WeightLayout = "kio",
    *,
    length: int | None = None,
) -> Network:
    """Returns a zero-padded convolution over time as a Network. See docs/conv1d.md.

    `length` is the stream's frame count, which `padding="same"` with a stride may require.
    """
    return Convolution.from_arguments(
        weights, bias, stride, dilation, padding, weight_layout, length
    ).build_network()


@dataclass(frozen=True, eq=False)
class Convolution:
    """y[i] = bias + the sum over k of x[i * length.stride + offsets[k]] @ weights[k]."""

    weights: Floats
    bias: Floats | None
    offsets: Sequence[int]
    length: Length
    required_frame_count: int | None = None
    """The required input length, if `offsets` depend on it; otherwise None."""

    @staticmethod
    def from_arguments(
        weights: ArrayLike,
        bias: ArrayLike | None,
        stride: int,
        dilation: int,
        padding: Padding,
        layout: str,
        frame_count: int | None,
    ) -> "Convolution":
        layout = validate_choice(layout, ("kio", "oik", "oki"), "weight layout")
        kernel = to_parameter_array(weights, "weights", 3).transpose(*map(layout.index, "kio"))
        bias_vector = None if bias is None else to_parameter_array(bias, "bias", 1)
        if bias_vector is not None and len(bias_vector) != kernel.shape[2]:
            cause = (
                f"bias has {len(bias_vector)} values; expected {kernel.shape[2]}, one per output."
            )
            raise Error(cause, f"Check weight_layout={layout!r}.")
        stride = validate_integer("stride", stride, 1, limits.MAX_CHUNK_FRAMES)
        dilation = validate_integer("dilation", dilation, 1)
        if frame_count is not None:
            frame_count = validate_integer("length", frame_count, 0)
        span = (limits.MAX_OPERAND_COUNT.check(len(kernel)) - 1) * dilation + 1
        left, right, required_frame_count = _resolve_padding(padding, span, stride, frame_count)
        offsets = range(-left, span - left, dilation)
        length = Length().apply_window(span, stride, left + right)
        return Convolution(kernel, bias_vector, offsets, length, required_frame_count)

    def build_network(self) -> Network:
        def compute(x: Rows, shifts: list[int]) -> Expr:
            matrix = self.weights.reshape(-1, self.weights.shape[2]).T
            y = build_matmul(matrix, *map(x.slice_row, shifts))
            return y if self.bias is None else y + self.bias

        builder = NetworkBuilder()
        x = builder.add_input("input", self.weights.shape[1])
        y = builder.add_window_node("conv", "Conv", compute, x, self.offsets, self.length)
        return builder.build_network(
            {"output": y}, StreamingConfig(fixed_frame_count=self.required_frame_count)
        )


def _resolve_padding(
    padding: Padding, span: int, stride: int, frame_count: int | None
) -> tuple[int, int, int | None]:
    """Returns the left and right padding, and `frame_count` if the padding depends on it."""
    if not isinstance(padding, str):
        if not np.iterable(padding) or len(sides := tuple(padding)) != 2:
            raise Error(
                f"padding is {padding!r}; "
                'expected "valid", "same", "causal" or a pair (left, right).'
            )
        left = validate_integer("padding[0]", sides[0], 0, limits.MAX_CONTEXT_FRAMES)
        right = validate_integer("padding[1]", sides[1], 0, limits.MAX_CONTEXT_FRAMES)
        return left, right, None
    mode = validate_choice(padding, ("valid", "causal", "same"), "padding")
    if mode != "same":
        return span - 1 if mode == "causal" else 0, 0, None
    # An odd total has its extra frame on the right.
    left_pads = [max(0, span - (remainder or stride)) // 2 for remainder in range(stride)]
    if len(set(left_pads)) == 1:
        return left_pads[0], span - 1 - left_pads[0], None
    if frame_count is None:
        raise Error(
            f'With stride={stride}, padding="same" adds {min(left_pads)} to {max(left_pads)} '
            "frames on the left, depending on the stream's final length.",
            "Pass length=, or pass padding as a pair (left, right).",
        )
    left = left_pads[frame_count % stride]
    return left, span - 1 - left, frame_count


def validate_choice(value: str, choices: Sequence[str], argument_name: str) -> str:
    """Returns `value` in lower case. Raises Error unless it is one of `choices`."""
    name = value.lower() if isinstance(value, str) else value
    require_name(name, choices, argument_name)
    return name
