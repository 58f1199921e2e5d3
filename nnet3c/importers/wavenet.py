"""nv-wavenet's generator, as a network whose sampled output feeds back. See docs/wavenet.md."""

from collections.abc import Mapping
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from nnet3c import limits
from nnet3c.arrays import Floats
from nnet3c.errors import Error
from nnet3c.importers.builder import NetworkBuilder, Signal, to_parameter_array
from nnet3c.network import Network, StreamingConfig
from nnet3c.network import expressions as ex
from nnet3c.network.components.elementwise import softmax
from nnet3c.network.rows import Rows, RowSegment, Slice, store_expression
from nnet3c.validation import to_numeric_array

SHAPES = {
    "embed_prev": "RA",
    "embed_cur": "RA",
    "Wprev": "LGR",
    "Wcur": "LGR",
    "Bh": "LG",
    "Wres": "LRR",
    "Bres": "LR",
    "Wskip": "LSR",
    "Bskip": "LS",
    "Wzs": "ZS",
    "Bzs": "Z",
    "Wza": "AZ",
    "Bza": "A",
}
"""The axes of each array, as in docs/wavenet.md. L is the layer count, and G is 2R."""
ARRAY_NAMES = (*SHAPES, "dilations")
SAMPLES_PER_CHUNK = 16


def wavenet(arrays: Mapping[str, ArrayLike]) -> Network:
    """Returns a Network that maps `conditioning` and `selectors` to each sample's index.

    `arrays` maps each of ARRAY_NAMES to an array.
    The intermediate nodes are x0, a0, h0, x1, ..., skip,
    logits and p.
    """
    weights, dilations = _validate_arrays(arrays)
    residual_dim, level_count = weights["embed_cur"].shape
    builder = NetworkBuilder()
    conditioning = builder.add_input("conditioning", weights["Bh"].size)
    selectors = builder.add_input("selectors", 1)

    def embed_samples(_: Slice, previous: Slice, last: Slice) -> ex.Expr:
        # With the middle column moved into the bias, a row of zeros stands for the index A/2.
        tables = weights["embed_prev"], weights["embed_cur"]
        middles = [table[:, level_count // 2] for table in tables]
        matrix = np.hstack([table - middle[:, None] for table, middle in zip(tables, middles)])
        return ex.tanh(ex.build_matmul(matrix, previous, last) + sum(middles))

    def add_layer(index: int, x: Signal) -> tuple[Signal, Signal]:
        def project_delayed(layer_inputs: Slice, delayed_rows: Slice) -> ex.Expr:
            layer_conditioning = _slice_columns(
                layer_inputs, 2 * residual_dim * index, 2 * residual_dim
            )
            return (
                ex.build_matmul(weights["Wprev"][index], delayed_rows)
                + ex.constant(weights["Bh"][index])
                + layer_conditioning
            )

        def apply_gate(a: Slice) -> ex.Expr:
            return ex.tanh(_slice_columns(a, 0, residual_dim)) * ex.sigmoid(
                _slice_columns(a, residual_dim, residual_dim)
            )

        # As a separate node, this runs for a whole chunk at once where the dilation allows.
        delayed_projection = builder.add_rowwise_node(
            f"past{index}", "Affine", project_delayed, conditioning, x.delay_rows(dilations[index])
        )
        a = builder.add_rowwise_node(
            f"a{index}",
            "Affine",
            lambda x, delayed_projection: (
                ex.build_matmul(weights["Wcur"][index], x) + delayed_projection
            ),
            x,
            delayed_projection,
        )
        h = builder.add_rowwise_node(f"h{index}", "Gate", apply_gate, a)
        next_x = builder.add_rowwise_node(
            f"x{index + 1}",
            "Affine",
            lambda x, h: ex.build_matmul(weights["Wres"][index], h) + weights["Bres"][index] + x,
            x,
            h,
        )
        return next_x, h

    def compute_logits(skip: Slice) -> ex.Expr:
        hidden = (
            ex.build_matmul(weights["Wzs"], store_expression(ex.maximum(skip, 0.0)).slice_row())
            + weights["Bzs"]
        )
        return (
            ex.build_matmul(weights["Wza"], store_expression(ex.maximum(hidden, 0.0)).slice_row())
            + weights["Bza"]
        )

    def sum_skips(*gate_outputs: Slice) -> ex.Expr:
        bias = ex.constant(weights["Bskip"].sum(axis=0, dtype=np.float64))
        return ex.build_matmul(np.hstack(list(weights["Wskip"])), *gate_outputs) + bias

    def encode_one_hot(y: Slice) -> ex.Expr:
        distance = y - np.arange(level_count, dtype=np.float64)
        return ex.maximum(distance * distance * -1.0 + 1.0, 0.0)

    sample_signal = Signal.from_node("chosen", level_count)
    x = builder.add_rowwise_node(
        "x0",
        "Embedding",
        embed_samples,
        selectors,
        sample_signal.delay_rows(2),
        sample_signal.delay_rows(1),
    )
    gate_outputs = []
    for index in range(len(dilations)):
        x, h = add_layer(index, x)
        gate_outputs.append(h)
    skip = builder.add_rowwise_node("skip", "Affine", sum_skips, *gate_outputs)
    logits = builder.add_rowwise_node("logits", "Affine", compute_logits, skip)
    p = builder.add_rowwise_node("p", "Softmax", softmax, logits)
    y = builder.add_rowwise_node("y", "Sample", _sample_index, p, selectors)
    builder.add_rowwise_node("chosen", "OneHot", encode_one_hot, y)
    shapes = {"conditioning": weights["Bh"].shape, "selectors": ()}
    return builder.build_network({"output": y}, StreamingConfig(SAMPLES_PER_CHUNK, shapes=shapes))


def _slice_columns(row: Slice, start: int, width: int) -> Slice:
    return row.source.slice_columns(row.starts + start, width)


def _sample_index(p: Slice, selector: Slice) -> ex.Expr:
    """Returns the number of cumulative sums of `p` that are at most `selector`.

    The last sum is omitted, so the result is a valid index despite rounding.
    """
    width = p.width - 1
    sums, shift = _slice_columns(p, 0, width), 1
    while shift < width:  # Parallel prefix sum: each iteration doubles the range of a sum.
        pair_sums = _slice_columns(sums, shift, width - shift) + _slice_columns(
            sums, 0, width - shift
        )
        copy_segment = RowSegment(np.array([0]), shift, _slice_columns(sums, 0, shift))
        sums = Rows(
            width, (copy_segment, RowSegment(np.array([shift]), width - shift, pair_sums))
        ).slice_row()
        shift *= 2
    return ex.row_sum(ex.select_if_positive(sums - selector, -1.0)) + float(width)


def _validate_arrays(arrays: Mapping[str, ArrayLike]) -> tuple[dict[str, Floats], list[int]]:
    if not isinstance(arrays, Mapping):
        cause = f"arrays has type {type(arrays).__name__}; expected a mapping of names to arrays."
        raise Error(cause, "Pass a dict, or the result of numpy.load for a .npz file.")
    if missing_names := [name for name in ARRAY_NAMES if name not in arrays]:
        raise Error(
            f"Missing arrays: {', '.join(missing_names)}.", f"Expected {', '.join(ARRAY_NAMES)}."
        )
    dilations = to_numeric_array(arrays["dilations"], "dilations")
    if (
        dilations.ndim != 1
        or not len(dilations)
        or not np.all((dilations >= 1) & (dilations == np.floor(dilations)))
    ):
        raise Error(
            f"dilations is {np.array2string(dilations, threshold=30)}; "
            "expected a vector of integers of at least 1.",
            "Pass one dilation per layer.",
        )
    limits.MAX_TIME_OFFSET.check(cast(int, dilations.max()))  # int() would raise for infinity.
    valid_arrays = {
        name: to_parameter_array(arrays[name], name, len(axes)) for name, axes in SHAPES.items()
    }
    sizes = {
        "L": limits.MAX_OPERAND_COUNT.check(len(dilations)),
        "G": 2 * len(valid_arrays["embed_prev"]),
    }
    for name, axes in SHAPES.items():
        shape = valid_arrays[name].shape
        if shape != (expected := tuple(map(sizes.setdefault, axes, shape))):
            raise Error(
                f"{name} has shape {shape}; expected {expected}, from the other arrays.",
                "Matrices are output by input, with layers first, one for each dilation.",
            )
    if sizes["A"] < 2:
        raise Error(
            f"embed_prev has {sizes['A']} column; expected at least 2.",
            "Use A >= 2 quantization levels.",
        )
    return valid_arrays, dilations.astype(int).tolist()
