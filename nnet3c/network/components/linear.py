"""Linear maps, including convolutions."""

import numpy as np

from nnet3c import limits
from nnet3c.errors import Error
from nnet3c.network.components.base import (
    Component,
    Formula,
    InputDependencies,
    create_formula,
    register_component,
)
from nnet3c.network.expressions import Expr, Leaf, build_matmul, gather_columns
from nnet3c.network.rows import ZEROS, Rows, concatenate_expressions, store_expression


def _apply_affine(component: Component, *taps: Leaf, matrix_field: str = "LinearParams") -> Expr:
    y = build_matmul(component[matrix_field], *taps)
    return y + component.get_vector("BiasParams", y.width)


@register_component("Affine", "NaturalGradientAffine", "FixedAffine")
def build_affine(component: Component) -> Formula:
    x = Rows(component["LinearParams"].shape[1])
    return create_formula(x, _apply_affine(component, x.slice_row()))


@register_component("Linear")
def build_linear(component: Component) -> Formula:
    x = Rows(component["Params"].shape[1])
    return create_formula(x, build_matmul(component["Params"], x.slice_row()))


@register_component("RepeatedAffine", "NaturalGradientRepeatedAffine")
def build_repeated_affine(component: Component) -> Formula:
    block_dim = component["LinearParams"].shape[1]
    x = Rows(block_dim * component.get_size("NumRepeats"))
    return create_formula(x, _apply_affine(component, x.split_blocks(block_dim)))


@register_component("BlockAffine")
def build_block_affine(component: Component) -> Formula:
    matrix = component["LinearParams"]
    block_count = limits.MAX_OPERAND_COUNT.check(component.get_size("NumBlocks"))
    if len(matrix) % block_count:
        raise Error(
            f"The output dimension {len(matrix)} is not a multiple of <NumBlocks>, {block_count}."
        )
    x = Rows(matrix.shape[1] * block_count)
    inputs = x.split_columns(*[matrix.shape[1]] * block_count)
    biases = np.split(component.get_vector("BiasParams", len(matrix)), block_count)
    blocks = zip(np.split(matrix, block_count), inputs, biases)
    return create_formula(
        x,
        concatenate_expressions(
            *(build_matmul(weights, block_input) + bias for weights, block_input, bias in blocks)
        ),
    )


@register_component("Tdnn")
def build_tdnn(component: Component) -> Formula:
    limits.MAX_OPERAND_COUNT.check(len(component["TimeOffsets"]))
    offsets = tuple(
        limits.MAX_TIME_OFFSET.check(int(offset)) for offset in component["TimeOffsets"]
    )
    x = Rows(component["LinearParams"].shape[1] // max(1, len(offsets)))
    taps = [x.slice_row(offset) for offset in offsets]
    y = (
        _apply_affine(component, *taps)
        if len(component["BiasParams"])
        else build_matmul(component["LinearParams"], *taps)
    )
    return create_formula(x, y, InputDependencies(offsets))


@register_component("TimeHeightConvolution")
def build_time_height_convolution(component: Component) -> Formula:
    """Returns a formula over rows of [height][filter], with one position per output height."""
    filter_count, height = component.get_size("NumFiltersIn"), component.get_size("HeightIn")
    x = Rows(filter_count * height)
    center_heights = np.arange(component.get_size("HeightOut")) * component.get_size(
        "HeightSubsampleOut"
    )
    limits.MAX_EXPANDED_SIZE.check(
        limits.MAX_OPERAND_COUNT.check(len(component["Offsets"])) * len(center_heights)
    )
    taps = []
    for time_offset, height_offset in component["Offsets"].tolist():
        heights = center_heights + height_offset
        starts = np.where((heights >= 0) & (heights < height), heights * filter_count, ZEROS)
        taps.append(
            x.slice_columns(starts, filter_count, limits.MAX_TIME_OFFSET.check(time_offset))
        )
    required_offsets = tuple(component["RequiredTimeOffsets"].tolist())
    if not required_offsets or not set(required_offsets) <= set(
        component["Offsets"][:, 0].tolist()
    ):
        raise Error(
            f"<RequiredTimeOffsets> is {list(required_offsets)}; expected a non-empty "
            f"subset of the time offsets {np.unique(component['Offsets'][:, 0]).tolist()}."
        )
    y = _apply_affine(component, *taps)
    if y.width != component.get_size("NumFiltersOut"):
        raise Error(
            f"<NumFiltersOut> is {component['NumFiltersOut']}, "
            f"but <LinearParams> has {y.width} rows."
        )
    return create_formula(x, y, InputDependencies(required_offsets))


@register_component("Convolution")
def build_convolution(component: Component) -> Formula:
    """Returns a convolution within a row of [x][y][z], with one tap per x offset of the filter."""
    x_dim, y_dim, z_dim = (component.get_size(f"Input{axis}Dim") for axis in "XYZ")
    filter_x_dim, filter_y_dim = (
        limits.MAX_OPERAND_COUNT.check(component.get_size("FiltXDim")),
        component.get_size("FiltYDim"),
    )
    x = image = Rows(x_dim * y_dim * z_dim)
    if filter_x_dim > x_dim or filter_y_dim > y_dim:
        raise Error(
            f"The {filter_x_dim}x{filter_y_dim} filter is larger than the {x_dim}x{y_dim} input."
        )
    if component["InputVectorization"] not in (0, 1):
        raise Error(f"<InputVectorization> is {component['InputVectorization']}; expected 0 or 1.")
    if component["InputVectorization"] == 0:
        image = store_expression(
            gather_columns(
                x.slice_row(), np.arange(x.dim).reshape(x_dim, z_dim, y_dim).transpose(0, 2, 1)
            )
        )
    columns = np.arange(0, x.dim, z_dim).reshape(x_dim, y_dim)
    patch_starts = columns[
        : x_dim - filter_x_dim + 1 : component.get_size("FiltXStep"),
        : y_dim - filter_y_dim + 1 : component.get_size("FiltYStep"),
    ]
    taps = [
        image.slice_columns(patch_starts + x_offset * y_dim * z_dim, filter_y_dim * z_dim)
        for x_offset in range(filter_x_dim)
    ]
    return create_formula(x, _apply_affine(component, *taps, matrix_field="FilterParams"))
