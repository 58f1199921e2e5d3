"""Components that combine the elements of one row."""

import itertools
from dataclasses import replace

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
from nnet3c.network.rows import Rows, RowSegment, Slice, concatenate_expressions, sort_stages

SQUARED_NORM_FLOOR = 2.0**-66


@register_component("Normalize")
def build_normalize(component: Component) -> Formula:
    x = Rows(component.get_size("Dim" if "Dim" in component.fields else "InputDim"))
    block = x.split_blocks(component.get_size("BlockDim", x.dim))
    target_rms = np.float64(component.get("TargetRms", 1.0))
    mean_square = ex.row_sum(block * block) * (1.0 / (block.width * target_rms * target_rms))
    stddev = ex.sqrt(ex.maximum(mean_square, SQUARED_NORM_FLOOR))
    y = block * ex.apply_function("div", 1.0, stddev)
    return create_formula(
        x,
        concatenate_expressions(y, ex.log(stddev * target_rms))
        if component.get("AddLogStddev")
        else y,
    )


def _get_grouped_dims(component: Component) -> tuple[Rows, int]:
    """Returns the input rows and the output dimension, which must divide the input dimension."""
    x = Rows(component.get_size("InputDim"))
    output_dim = component.get_size("OutputDim")
    if x.dim % output_dim:
        raise Error(f"<InputDim> is {x.dim}; expected a multiple of <OutputDim>, {output_dim}.")
    return x, output_dim


@register_component("Pnorm")
def build_pnorm(component: Component) -> Formula:
    x, dim = _get_grouped_dims(component)
    group = x.split_blocks(x.dim // dim)
    return create_formula(x, ex.sqrt(ex.row_sum(group * group)))


@register_component("SumBlock")
def build_sum_block(component: Component) -> Formula:
    x, dim = _get_grouped_dims(component)
    return create_formula(x, ex.sum_rows(x.split_blocks(dim)) * component["Scale"])


@register_component("ElementwiseProduct")
def build_elementwise_product(component: Component) -> Formula:
    x, dim = _get_grouped_dims(component)
    factor_count = limits.MAX_OPERAND_COUNT.check(x.dim // dim)
    return create_formula(x, ex.combine_terms("mul", x.split_columns(*[dim] * factor_count)))


@register_component("Distribute")
def build_distribute(component: Component) -> Formula:
    x, dim = _get_grouped_dims(component)
    return replace(create_formula(x, x.slice_row()), distributed_dim=dim)


@register_component("SumGroup")
def build_sum_group(component: Component) -> Formula:
    sizes = component["Sizes"]
    if len(sizes) == 0:
        raise Error("<Sizes> is empty; expected at least one group.")
    if sizes.min() < 1:
        raise Error(f"<Sizes> contains {sizes.min()}; expected group sizes of at least 1.")
    x = Rows(int(sizes.sum()))
    starts = np.cumsum(sizes) - sizes
    segments = (
        RowSegment(
            np.flatnonzero(sizes == size),
            1,
            ex.row_sum(x.slice_columns(starts[sizes == size], size)),
        )
        for size in np.unique(sizes).tolist()
    )
    return create_formula(x, Rows(len(sizes), tuple(segments)))


@register_component("Permute")
def build_permute(component: Component) -> Formula:
    x = Rows(len(component["ColumnMap"]))
    return create_formula(x, ex.gather_columns(x.slice_row(), component["ColumnMap"]))


@register_component("Maxpooling")
def build_maxpooling(component: Component) -> Formula:
    shape = [component.get_size(f"Input{axis}Dim") for axis in "XYZ"]
    sizes = [component.get_size(f"Pool{axis}Size") for axis in "XYZ"]
    steps = [component.get_size(f"Pool{axis}Step") for axis in "XYZ"]
    x = Rows(shape[0] * shape[1] * shape[2])
    if any(size > dim for size, dim in zip(sizes, shape)):
        raise Error(f"The pool size {sizes} is larger than the input shape {shape}.")
    columns = np.arange(x.dim).reshape(shape)
    axes = zip(shape, sizes, steps)
    pool_starts = columns[tuple(slice(0, dim - size + 1, step) for dim, size, step in axes)]
    pool_offsets = columns[: sizes[0], : sizes[1], : sizes[2]].ravel()
    limits.MAX_EXPANDED_SIZE.check(
        limits.MAX_OPERAND_COUNT.check(len(pool_offsets)) * pool_starts.size
    )
    row = x.slice_row()
    return create_formula(
        x,
        ex.combine_terms(
            "max", [ex.gather_columns(row, pool_starts + offset) for offset in pool_offsets]
        ),
    )


@register_component("Composite")
def build_composite(component: Component) -> Formula:
    formulas: list[Formula] = [nested.formula for nested in component["NumComponents"]]
    if not formulas:
        raise Error("<NumComponents> is 0; expected at least one nested component.")
    for number, nested in enumerate(formulas, 1):
        if nested.dependencies != InputDependencies() or nested.distributed_dim:
            nested_type = component["NumComponents"][number - 1].type
            raise Error(
                f"Nested component {number} is a {nested_type}Component; "
                "expected a component that works frame by frame."
            )
    output = formulas[0].output
    for number, (producer, consumer) in enumerate(itertools.pairwise(formulas), 1):
        assert consumer.input is not None
        if consumer.input.dim != producer.output_dim:
            raise Error(
                f"Nested component {number} has output dimension {producer.output_dim}, "
                f"but component {number + 1} has input dimension {consumer.input.dim}."
            )
        output = _substitute_input(consumer, output)
    return create_formula(formulas[0].input, output)


def _substitute_input(nested: Formula, source: Rows) -> Rows:
    """Returns a copy of the output of `nested` that reads `source` instead of its own input."""
    copies = {nested.input: source}

    def redirect_slice(expr: ex.Expr) -> ex.Expr:
        return replace(expr, source=copies[expr.source]) if isinstance(expr, Slice) else expr

    for rows in sort_stages(nested.output):
        segments = (
            replace(segment, expr=ex.rewrite(segment.expr, redirect_slice))
            for segment in rows.segments
        )
        copies[rows] = Rows(rows.dim, tuple(segments))
    return copies[nested.output]
