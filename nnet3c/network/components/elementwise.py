"""Element-wise and constant components."""

from collections.abc import Callable

import numpy as np

from nnet3c.network import expressions as ex
from nnet3c.network.components.base import (
    Component,
    Formula,
    InputDependencies,
    create_formula,
    register_component,
    tile_vector,
)
from nnet3c.network.rows import Rows

MIN_SCALE = 1e-4
SOFTMAX_FLOOR = 1e-20


def softmax(x: ex.Expr) -> ex.Expr:
    exponentials = ex.exp(x - ex.row_max(x))
    return exponentials * ex.apply_function("div", 1.0, ex.row_sum(exponentials))


def log_softmax(x: ex.Expr) -> ex.Expr:
    shifted_x = x - ex.row_max(x)
    return shifted_x - ex.log(ex.row_sum(ex.exp(shifted_x)))


# Components with a field <Dim> and no parameter vectors.
ROW_FUNCTIONS: dict[str, Callable[[ex.Expr, Component], ex.Expr]] = {
    "Sigmoid": lambda x, component: ex.sigmoid(x),
    "Tanh": lambda x, component: ex.tanh(x),
    "RectifiedLinear": lambda x, component: ex.maximum(x, 0.0),
    "Softmax": lambda x, component: ex.maximum(softmax(x), SOFTMAX_FLOOR),
    "LogSoftmax": lambda x, component: log_softmax(x),
    "BackpropTruncation": lambda x, component: x * component.get("Scale", 1.0),
    "Dropout": lambda x, component: x * (1.0 - component["DropoutProportion"]),
    **dict.fromkeys(
        ("NoOp", "ClipGradient", "GeneralDropout", "SpecAugmentTimeMask"), lambda x, component: x
    ),
}

# Components that multiply by, or add, one vector: the function and the field.
VECTOR_OPERATIONS: dict[str, tuple[ex.Function, str]] = {
    "PerElementScale": ("mul", "Params"),
    "NaturalGradientPerElementScale": ("mul", "Params"),
    "FixedScale": ("mul", "Scales"),
    "PerElementOffset": ("add", "Offsets"),
    "FixedBias": ("add", "Bias"),
}


@register_component(*ROW_FUNCTIONS)
def build_row_function(component: Component) -> Formula:
    x = Rows(component.get_size("Dim"))
    return create_formula(x, ROW_FUNCTIONS[component.type](x.slice_row(), component))


@register_component(*VECTOR_OPERATIONS)
def build_vector_operation(component: Component) -> Formula:
    function, field_name = VECTOR_OPERATIONS[component.type]
    values = component.get_vector(field_name)
    x = Rows(component.get_size("Dim", len(values)))
    return create_formula(x, ex.apply_function(function, x.slice_row(), tile_vector(values, x.dim)))


@register_component("ScaleAndOffset")
def build_scale_and_offset(component: Component) -> Formula:
    x = Rows(component.get_size("Dim"))
    scales = component.get_vector("Scales")
    scales = np.where(scales < 0, -1.0, 1.0) * np.maximum(np.abs(scales), MIN_SCALE)
    offsets = component.get_vector("Offsets", len(scales))
    return create_formula(
        x, x.slice_row() * tile_vector(scales, x.dim) + tile_vector(offsets, x.dim)
    )


@register_component("BatchNorm")
def build_batch_norm(component: Component) -> Formula:
    x = Rows(component.get_size("Dim"))
    block_dim = component.get_size("BlockDim")
    mean, variance = (
        component.get_vector("StatsMean", block_dim),
        component.get_vector("StatsVar", block_dim),
    )
    if component["Count"] == 0:  # Untrained: neutral statistics, where Kaldi uses random ones.
        mean, variance = np.zeros(block_dim), np.ones(block_dim)
    scales = component["TargetRms"] / np.sqrt(np.maximum(variance, 0.0) + component["Epsilon"])
    return create_formula(
        x, x.slice_row() * tile_vector(scales, x.dim) + tile_vector(-mean * scales, x.dim)
    )


@register_component("Constant")
def build_constant(component: Component) -> Formula:
    return create_formula(
        None, ex.constant(component.get_vector("Output")), InputDependencies(required_offsets=())
    )


@register_component("DropoutMask")
def build_dropout_mask(component: Component) -> Formula:
    mask_value = 1.0 if "Continuous" in component.fields else 1.0 - component["DropoutProportion"]
    return create_formula(
        None,
        ex.constant(np.full(component.get_size("OutputDim"), mask_value)),
        InputDependencies(required_offsets=()),
    )


@register_component("ConstantFunction")
def build_constant_function(component: Component) -> Formula:
    """Returns a constant formula. The input is unused, but must still be computable."""
    return create_formula(
        Rows(component.get_size("InputDim")), ex.constant(component.get_vector("Output"))
    )
