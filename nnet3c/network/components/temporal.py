"""Attention and statistics components, which combine several frames."""

import numpy as np

from nnet3c import limits
from nnet3c.errors import Error
from nnet3c.network import expressions as ex
from nnet3c.network.components.base import (
    Component,
    Formula,
    InputDependencies,
    create_formula,
    register_component,
)
from nnet3c.network.components.elementwise import softmax
from nnet3c.network.rows import Rows, concatenate_expressions, store_expression


@register_component("RestrictedAttention")
def build_attention(component: Component) -> Formula:
    """Returns multi-head attention. Each head's input is (key, value, query, a bias per offset)."""
    key_dim, value_dim, stride = (
        component.get_size("KeyDim"),
        component.get_size("ValueDim"),
        component.get_size("TimeStride"),
    )
    left_count, right_count = (
        component.get_size("NumLeftInputs", minimum=0),
        component.get_size("NumRightInputs", minimum=0),
    )
    offset_count = limits.MAX_OPERAND_COUNT.check(left_count + 1 + right_count)
    limits.MAX_TIME_OFFSET.check(max(left_count, right_count) * stride)
    offsets = np.arange(-left_count, right_count + 1) * stride
    head_dim = 2 * key_dim + value_dim + offset_count
    x = Rows(component.get_size("NumHeads") * head_dim)
    head_starts = np.arange(0, x.dim, head_dim)

    pair_starts = np.repeat(
        head_starts[:, None], offset_count, axis=1
    )  # One position per head and offset.
    keys = x.slice_columns(pair_starts, key_dim, offsets)
    queries = x.slice_columns(pair_starts + key_dim + value_dim, key_dim)
    biases = x.slice_columns(pair_starts + head_dim - offset_count + np.arange(offset_count), 1)
    logits = store_expression(ex.row_sum(keys * queries) * component["KeyScale"] + biases)
    weights = store_expression(softmax(logits.split_blocks(offset_count)))
    weighted_values = [
        x.slice_columns(head_starts + key_dim, value_dim, offset)
        * weights.slice_columns(np.arange(index, weights.dim, offset_count), 1)
        for index, offset in enumerate(offsets.tolist())
    ]
    y = ex.combine_terms("add", weighted_values)

    first_required = left_count - min(
        left_count, component.get_size("NumLeftInputsRequired", minimum=0)
    )
    last_required = left_count + component.get_size("NumRightInputsRequired", minimum=0)
    dependencies = InputDependencies(tuple(offsets[first_required : last_required + 1].tolist()))
    return create_formula(
        x,
        concatenate_expressions(y, weights.split_blocks(offset_count))
        if component["OutputContext"]
        else y,
        dependencies,
    )


@register_component("StatisticsExtraction")
def build_statistics_extraction(component: Component) -> Formula:
    x = Rows(component.get_size("InputDim"))
    period = limits.MAX_MODULUS.check(component.get_size("OutputPeriod"))
    if period % component.get_size("InputPeriod"):
        raise Error(
            f"<OutputPeriod> is {period}; "
            f"expected a multiple of <InputPeriod>, {component['InputPeriod']}."
        )
    offsets = np.arange(0, period, component["InputPeriod"])
    frame = x.slice_row()
    squares = [frame * frame] if component["IncludeVarinance"] else []  # Kaldi's spelling.
    moments = concatenate_expressions(ex.constant(1.0), frame, *squares)
    y = ex.sum_rows(moments.slice_columns(0, moments.dim, offsets))
    return create_formula(
        x, y, InputDependencies((), any_of_offsets=tuple(offsets.tolist()), round_to=period)
    )


@register_component("StatisticsPooling")
def build_statistics_pooling(component: Component) -> Formula:
    x = Rows(component.get_size("InputDim", minimum=2))
    period = limits.MAX_MODULUS.check(component.get_size("InputPeriod"))
    left_context = limits.MAX_TIME_OFFSET.check(component.get_size("LeftContext", minimum=0))
    right_context = limits.MAX_TIME_OFFSET.check(component.get_size("RightContext", minimum=0))
    if left_context % period or right_context % period:
        raise Error(
            f"<LeftContext> is {left_context} and <RightContext> is {right_context}; "
            f"expected multiples of <InputPeriod>, {period}."
        )
    offsets = np.arange(-left_context, right_context + 1, period)
    sums = store_expression(ex.sum_rows(x.slice_columns(0, x.dim, offsets)))
    frame_count = sums.slice_columns(0, 1)
    statistics = []
    if log_count_dim := component.get_size("NumLogCountFeatures", minimum=0):
        statistics.append(ex.log(frame_count) * np.ones(log_count_dim))
    if not component["OutputStddevs"]:
        statistics.append(sums.slice_columns(1, x.dim - 1) / frame_count)
    elif x.dim % 2:
        dim = x.dim // 2
        mean, mean_square = (
            sums.slice_columns(1, dim) / frame_count,
            sums.slice_columns(1 + dim, dim) / frame_count,
        )
        statistics += [
            mean,
            ex.sqrt(ex.maximum(mean_square - mean * mean, component["VarianceFloor"])),
        ]
    else:
        raise Error(
            f"<InputDim> is {x.dim}; with <OutputStddevs>, expected an odd dimension: "
            "a count, the sums and the sums of squares."
        )
    return create_formula(
        x,
        concatenate_expressions(*statistics),
        InputDependencies((), any_of_offsets=tuple(offsets.tolist()), output_period=period),
    )
