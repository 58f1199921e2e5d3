"""Creates components from config lines, with the weight distributions of Kaldi's `nnet3-init`.

An option that is named after a field (`block-dim`, <BlockDim>) sets that field. The initialisers
supply the remaining fields: parameters, and defaults that depend on other options.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Floats
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.kaldi.component_fields import get_fields
from nnet3c.formats.kaldi.components import parse_component_type, validate_component
from nnet3c.formats.kaldi.config_lines import LineOptions
from nnet3c.formats.kaldi.reader import Reader
from nnet3c.network import Component

type Fields = dict[str, Any]
type Initialiser = Callable[[LineOptions, ParameterSource], Fields]

_OPTION_NAMES = {
    "IncludeVarinance": "include-variance",
    "SpecAugmentMaxProportion": "specaugment-max-proportion",
    "SpecAugmentMaxRegions": "specaugment-max-regions",
}


@dataclass
class ParameterSource:
    """The source of a config's parameters: a seeded generator, and matrix and vector files."""

    rng: np.random.Generator
    config_directory: Path
    quota: limits.Quota
    weight_count: int = 0
    file_paths: tuple[str, ...] = ()

    def sample_normal(self, shape: tuple[int, ...], mean: float, stddev: float) -> Floats:
        if min(shape) < 1:
            cause = f"The parameter shape is {shape}; expected dimensions of at least 1."
            raise Error(cause, "Correct the component's dimensions.")
        limits.MAX_DIM.check(max(shape))
        self.weight_count = limits.MAX_RANDOM_WEIGHT_COUNT.check(
            self.weight_count + math.prod(shape)
        )
        values = self.rng.standard_normal(shape, np.float32)
        values *= stddev
        values += mean
        return values

    def read_file(self, name: str, read: Callable[[Reader], Floats]) -> Floats:
        """Resolves `name` in the working directory, as Kaldi does, then in `config_directory`."""
        with add_error_context(format_value(name, 200)):
            path = next(filter(Path.is_file, (Path(name), self.config_directory / name)), None)
            if path is None:
                raise Error("There is no such file.", "Put the file in the config's directory.")
            if any(map(path.samefile, self.file_paths)):  # Each use of a file makes another copy.
                self.weight_count = limits.MAX_RANDOM_WEIGHT_COUNT.check(
                    self.weight_count + path.stat().st_size // 2
                )
            else:
                self.file_paths += (str(path),)
            reader = Reader(path.read_bytes())
            reader.read_header()
            return read(reader)


def create_component(options: LineOptions, source: ParameterSource, depth: int = 0) -> Component:
    component_type = parse_component_type(options.get_string("type"))
    fields = _parse_scalar_fields(options, component_type)
    with np.errstate(all="ignore"):
        if component_type == "Composite":
            fields |= _initialise_composite(options, source, depth)
        elif component_type in _INITIALISERS:
            fields |= _INITIALISERS[component_type](options, source)
    if component_type == "Normalize" and "Dim" in fields:
        fields["InputDim"] = fields.pop("Dim")
    for field in get_fields(component_type).values():
        if not field.is_optional and field.name not in fields:
            options.get_string(
                _get_option_name(field.name)
            )  # Raises the error for a missing option.
    options.check_all_used()
    return validate_component(Component(component_type, fields), source.quota)


def _parse_scalar_fields(options: LineOptions, component_type: str) -> Fields:
    """Returns the fields that an option sets directly, and the defaults of the others."""
    fields: Fields = {}
    getters: dict[str, Callable[..., Any]] = {"i": options.get_integer, "r": options.get_float}
    for field in get_fields(component_type).values():
        option = _get_option_name(field.name)
        get_value = getters.get(field.type_codes[:1], options.get_boolean)
        if len(field.type_codes) == 2:  # rank-in and rank-out, or alpha-in and alpha-out
            names = (option.replace("in-out", side) for side in ("in", "out"))
            fields[field.name] = tuple(map(get_value, names, field.default))
        elif field.type_codes in ("i", "r", "b", "") and option in options:
            value = get_value(option)
            if value or field.type_codes:  # A token with no value is written only if it is true.
                fields[field.name] = value
        elif field.default is not None:
            fields[field.name] = field.default
    return fields


def _get_option_name(field_name: str) -> str:
    return _OPTION_NAMES.get(field_name) or re.sub(r"(?<=.)(?=[A-Z])", "-", field_name).lower()


def _get_dimension(options: LineOptions, name: str, default: int | None = None) -> int:
    value = options.get_integer(name, default)
    if value < 1:
        raise Error(f"The option {name} is {value}; expected at least 1.", "Correct the value.")
    return limits.MAX_DIM.check(value)


def _sample_weights(
    options: LineOptions, source: ParameterSource, row_count: int, column_count: int
) -> Floats:
    stddev = options.get_float("param-stddev", -1.0)
    return source.sample_normal(
        (row_count, column_count), 0.0, stddev if stddev >= 0 else max(column_count, 1) ** -0.5
    )


def _sample_bias(
    options: LineOptions, source: ParameterSource, dim: int, stddev: float = 1.0
) -> Floats:
    return source.sample_normal(
        (dim,), options.get_float("bias-mean", 0.0), options.get_float("bias-stddev", stddev)
    )


def _read_matrix_file(
    options: LineOptions, source: ParameterSource, bias_column_count: int
) -> Floats:
    matrix = source.read_file(options.get_string("matrix"), Reader.read_matrix)
    actual = (len(matrix), matrix.shape[1] - bias_column_count)
    expected = tuple(map(options.get_integer, ("output-dim", "input-dim"), actual))
    if expected != actual or min(actual) < 1:
        raise Error(
            f"The matrix file has output-dim={actual[0]} and input-dim={actual[1]}; "
            f"expected {expected[0]} and {expected[1]}, both at least 1.",
            "Correct the dimensions.",
        )
    return matrix


def _initialise_affine(options: LineOptions, source: ParameterSource) -> Fields:
    if "matrix" in options:
        matrix = _read_matrix_file(options, source, bias_column_count=1)
        return {"LinearParams": matrix[:, :-1], "BiasParams": matrix[:, -1]}
    weights = _sample_weights(
        options, source, _get_dimension(options, "output-dim"), _get_dimension(options, "input-dim")
    )
    return {"LinearParams": weights, "BiasParams": _sample_bias(options, source, len(weights))}


def _initialise_linear(options: LineOptions, source: ParameterSource) -> Fields:
    if "matrix" in options:
        return {"Params": _read_matrix_file(options, source, bias_column_count=0)}
    row_count, column_count = (
        _get_dimension(options, "output-dim"),
        _get_dimension(options, "input-dim"),
    )
    return {"Params": _sample_weights(options, source, row_count, column_count)}


def _get_block_layout(options: LineOptions, count_option: str) -> tuple[int, int, int]:
    """Returns the number of blocks, and the output and input dimensions of one block."""
    block_count = _get_dimension(options, count_option)
    row_count, column_count = (
        _get_dimension(options, "output-dim"),
        _get_dimension(options, "input-dim"),
    )
    if row_count % block_count or column_count % block_count:
        raise Error(
            f"{count_option}={block_count} must divide both "
            f"input-dim={column_count} and output-dim={row_count}."
        )
    return block_count, row_count // block_count, column_count // block_count


def _initialise_block_affine(options: LineOptions, source: ParameterSource) -> Fields:
    block_count, row_count, column_count = _get_block_layout(options, "num-blocks")
    weights = _sample_weights(options, source, row_count * block_count, column_count)
    return {"LinearParams": weights, "BiasParams": _sample_bias(options, source, len(weights))}


def _initialise_repeated_affine(options: LineOptions, source: ParameterSource) -> Fields:
    _, row_count, column_count = _get_block_layout(options, "num-repeats")
    weights = _sample_weights(options, source, row_count, column_count)
    return {
        "LinearParams": weights,
        "BiasParams": _sample_bias(options, source, row_count, stddev=0.0),
    }


def _initialise_tdnn(options: LineOptions, source: ParameterSource) -> Fields:
    offsets = np.array(options.get_integers("time-offsets"), np.int64)
    column_count = _get_dimension(options, "input-dim") * len(offsets)
    weights = _sample_weights(options, source, _get_dimension(options, "output-dim"), column_count)
    bias = _sample_bias(options, source, len(weights))
    if not options.get_boolean("use-bias", True):
        bias = bias[:0]
    return {"TimeOffsets": offsets, "LinearParams": weights, "BiasParams": bias}


def _get_offset_pairs(options: LineOptions) -> list[tuple[int, int]]:
    """Returns the sorted, distinct (time, height) offsets of a convolution."""
    if "offsets" in options:
        numbers = options.get_integers("offsets")
        if len(numbers) % 2:
            cause = f"The option offsets has {len(numbers)} integers; expected pairs."
            raise Error(cause, "Write it as offsets=-1,0;0,0;1,0.")
        pairs = list(zip(numbers[::2], numbers[1::2]))
    else:
        times, heights = (
            options.get_integers("time-offsets"),
            options.get_integers("height-offsets"),
        )
        limits.MAX_OPERAND_COUNT.check(len(times) * len(heights))
        pairs = [(time, height) for time in times for height in heights]
    return sorted(set(pairs))


def _initialise_time_height_convolution(options: LineOptions, source: ParameterSource) -> Fields:
    pairs = _get_offset_pairs(options)
    required = [time for time, _ in pairs]
    if options.get_string("required-time-offsets", "undef") != "undef":
        required = options.get_integers("required-time-offsets")
    input_filter_count = _get_dimension(options, "num-filters-in")
    weights = _sample_weights(
        options, source, _get_dimension(options, "num-filters-out"), input_filter_count * len(pairs)
    )
    if options.get_boolean("init-unit", False):
        if (0, 0) not in pairs or len(weights) != input_filter_count:
            raise Error(
                "init-unit requires the offset 0,0, and num-filters-out "
                f"({len(weights)}) equal to num-filters-in ({input_filter_count})."
            )
        diagonal = np.arange(input_filter_count)
        weights[diagonal, pairs.index((0, 0)) * input_filter_count + diagonal] += 1
    return {
        "Offsets": np.array(pairs, np.int64),
        "RequiredTimeOffsets": np.unique(np.array(required, np.int64)),
        "LinearParams": weights,
        "BiasParams": _sample_bias(options, source, len(weights), stddev=0.0),
    }


def _initialise_convolution(options: LineOptions, source: ParameterSource) -> Fields:
    order = options.get_string("input-vectorization-order", "zyx")
    if order not in ("yzx", "zyx"):
        raise Error(f"input-vectorization-order is {format_value(order)}; expected zyx or yzx.")
    if "matrix" in options:
        matrix = _read_matrix_file(options, source, bias_column_count=1)
        weights, bias = matrix[:, :-1], matrix[:, -1]
    else:
        shape = [
            _get_dimension(options, name) for name in ("filt-x-dim", "filt-y-dim", "input-z-dim")
        ]
        column_count = math.prod(shape)
        weights = _sample_weights(
            options, source, _get_dimension(options, "num-filters"), column_count
        )
        bias = _sample_bias(options, source, len(weights))
    return {"InputVectorization": int(order == "zyx"), "FilterParams": weights, "BiasParams": bias}


def _get_block_dim(options: LineOptions) -> int:
    return _get_dimension(options, "block-dim", _get_dimension(options, "dim"))


def _create_vector_initialiser(
    field: str, file_option: str, mean: float, stddev: float
) -> Initialiser:
    """Returns the initialiser of a component whose only parameter is the vector `field`."""

    def initialise_vector(options: LineOptions, source: ParameterSource) -> Fields:
        if file_option in options:
            values = source.read_file(options.get_string(file_option), Reader.read_vector)
        elif field == "Scales" and "scale" in options:
            values = source.sample_normal(
                (_get_dimension(options, "dim"),), options.get_float("scale"), 0.0
            )
        else:
            moments = (
                options.get_float("param-mean", mean),
                options.get_float("param-stddev", stddev),
            )
            values = source.sample_normal((_get_block_dim(options),), *moments)
        dim = _get_dimension(options, "dim", len(values))
        if field == "Offsets":
            return {field: values, "Dim": dim}
        if dim != len(values):
            raise Error(f"The option dim is {dim}, but the vector has {len(values)} values.")
        return {field: values}

    return initialise_vector


def _initialise_scale_and_offset(options: LineOptions, source: ParameterSource) -> Fields:
    zeros = np.zeros(_get_block_dim(options), np.float32)
    return {"Scales": zeros + 1, "Offsets": zeros}


def _initialise_batch_norm(options: LineOptions, source: ParameterSource) -> Fields:
    zeros = np.zeros(_get_block_dim(options), np.float32)
    return {"BlockDim": len(zeros), "StatsMean": zeros, "StatsVar": zeros}


def _initialise_general_dropout(options: LineOptions, source: ParameterSource) -> Fields:
    return {"BlockDim": _get_block_dim(options)}


def _initialise_permute(options: LineOptions, source: ParameterSource) -> Fields:
    return {"ColumnMap": np.array(options.get_integers("column-map"), np.int64)}


def _initialise_sum_group(options: LineOptions, source: ParameterSource) -> Fields:
    if "sizes" in options:
        return {"Sizes": np.array(options.get_integers("sizes"), np.int64)}
    block_count, _, group_size = _get_block_layout(options, "output-dim")
    return {"Sizes": np.full(block_count, group_size)}


def _initialise_lstm(options: LineOptions, source: ParameterSource) -> Fields:
    cell_dim = _get_dimension(options, "cell-dim")
    sigmoid_threshold = options.get_float("sigmoid-self-repair-threshold", 0.05)
    tanh_threshold = options.get_float("tanh-self-repair-threshold", 0.2)
    thresholds = [
        sigmoid_threshold,
        sigmoid_threshold,
        tanh_threshold,
        sigmoid_threshold,
        tanh_threshold,
    ]
    scales = [options.get_float("self-repair-scale", 1e-5)] * 5
    return {
        "Params": source.sample_normal((3, cell_dim), 0.0, options.get_float("param-stddev", 1.0)),
        **dict.fromkeys(("ValueAvg", "DerivAvg"), np.zeros((5, cell_dim), np.float32)),
        "SelfRepairConfig": np.array(thresholds + scales, np.float32),
        "SelfRepairProb": np.zeros(5, np.float32),
    }


def _create_gru_statistics(cell_dim: int) -> Fields:
    return dict.fromkeys(("ValueAvg", "DerivAvg"), np.zeros(cell_dim, np.float32))


def _initialise_gru(options: LineOptions, source: ParameterSource) -> Fields:
    cell_dim = _get_dimension(options, "cell-dim")
    recurrent_dim = _get_dimension(options, "recurrent-dim", cell_dim)
    weights = source.sample_normal(
        (cell_dim, recurrent_dim), 0.0, options.get_float("param-stddev", cell_dim**-0.5)
    )
    return {"RecurrentDim": recurrent_dim, "w_h": weights, **_create_gru_statistics(cell_dim)}


def _initialise_output_gru(options: LineOptions, source: ParameterSource) -> Fields:
    cell_dim = _get_dimension(options, "cell-dim")
    moments = options.get_float("param-mean", 0.0), options.get_float("param-stddev", 1.0)
    return {"w_h": source.sample_normal((cell_dim,), *moments), **_create_gru_statistics(cell_dim)}


def _initialise_constant(options: LineOptions, source: ParameterSource) -> Fields:
    moments = options.get_float("output-mean", 0.0), options.get_float("output-stddev", 0.0)
    return {"Output": source.sample_normal((_get_dimension(options, "output-dim"),), *moments)}


def _initialise_attention(options: LineOptions, source: ParameterSource) -> Fields:
    fields: Fields = {"KeyScale": options.get_float("key-scale", -1.0)}
    if fields["KeyScale"] < 0:
        fields["KeyScale"] = _get_dimension(options, "key-dim") ** -0.5
    for side in ("Left", "Right"):
        name = f"num-{side.lower()}-inputs"
        required = options.get_integer(f"{name}-required", -1)
        fields[f"Num{side}InputsRequired"] = (
            required if required >= 0 else options.get_integer(name)
        )
    return fields


def _initialise_composite(options: LineOptions, source: ParameterSource, depth: int) -> Fields:
    limits.MAX_NESTING_DEPTH.check(depth)
    nested_components = []
    for index in range(
        1, limits.MAX_OPERAND_COUNT.check(_get_dimension(options, "num-components")) + 1
    ):
        line = options.get_string(f"component{index}")
        with add_error_context(f"component{index}"):
            nested_components.append(create_component(LineOptions(line), source, depth + 1))
    return {"NumComponents": tuple(nested_components)}


_INITIALISERS: dict[str, Initialiser] = {
    **dict.fromkeys(("Affine", "NaturalGradientAffine", "FixedAffine"), _initialise_affine),
    **dict.fromkeys(
        ("RepeatedAffine", "NaturalGradientRepeatedAffine"), _initialise_repeated_affine
    ),
    **dict.fromkeys(("Constant", "ConstantFunction"), _initialise_constant),
    "Linear": _initialise_linear,
    "BlockAffine": _initialise_block_affine,
    "Tdnn": _initialise_tdnn,
    "TimeHeightConvolution": _initialise_time_height_convolution,
    "Convolution": _initialise_convolution,
    "PerElementScale": _create_vector_initialiser("Params", "vector", 1.0, 0.0),
    "NaturalGradientPerElementScale": _create_vector_initialiser("Params", "scales", 1.0, 0.0),
    "PerElementOffset": _create_vector_initialiser("Offsets", "vector", 0.0, 0.0),
    "FixedScale": _create_vector_initialiser("Scales", "scales", 0.0, 1.0),
    "FixedBias": _create_vector_initialiser("Bias", "bias", 0.0, 1.0),
    "ScaleAndOffset": _initialise_scale_and_offset,
    "BatchNorm": _initialise_batch_norm,
    "GeneralDropout": _initialise_general_dropout,
    "SumGroup": _initialise_sum_group,
    "Permute": _initialise_permute,
    "LstmNonlinearity": _initialise_lstm,
    "GruNonlinearity": _initialise_gru,
    "OutputGruNonlinearity": _initialise_output_gru,
    "RestrictedAttention": _initialise_attention,
}
