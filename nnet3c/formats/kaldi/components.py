"""Reads and writes the components of a model file."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Ints
from nnet3c.errors import Error, format_value
from nnet3c.formats.kaldi.component_fields import COMPONENT_TYPES, Field, get_fields
from nnet3c.formats.kaldi.reader import DAMAGED_FILE_REMEDY, Reader
from nnet3c.formats.kaldi.writer import Writer
from nnet3c.network import Component
from nnet3c.network.network import require_name

_LSTM_STATISTICS = ("ValueAvg", "DerivAvg", "SelfRepairConfig", "SelfRepairProb")


def parse_component_type(class_name: str) -> str:
    """Validates Kaldi's `class_name`, and returns it without the suffix Component."""
    require_name(
        class_name, [f"{name}Component" for name in COMPONENT_TYPES], "nnet3 component type"
    )
    return class_name.removesuffix("Component")


def read_component(reader: Reader, quota: limits.Quota, depth: int = 0) -> Component:
    """Matches fields by name, which accepts the orders and subsets of older Kaldi versions."""
    limits.MAX_NESTING_DEPTH.check(depth)
    class_name = reader.read_token().removeprefix("<").removesuffix(">")
    try:
        component_type = parse_component_type(class_name)
    except Error as error:
        raise Error(error.cause, error.remedy, reader.location) from None
    fields = get_fields(component_type)
    values: dict[str, Any] = {}
    while (token := reader.read_token()) not in (f"</{class_name}>", f"<{class_name}>"):
        field = fields.get(token[1:-1])
        if field is None or token != f"<{field.name}>":
            raise reader.create_error(f"A {class_name} has no field {format_value(token)}.")
        values[field.name] = _read_field(reader, component_type, field, quota, depth)
    try:
        return validate_component(Component(component_type, values), quota)
    except Error as error:
        raise Error(error.cause, error.remedy or DAMAGED_FILE_REMEDY, reader.location) from None


def validate_component(component: Component, quota: limits.Quota) -> Component:
    """Returns `component` if its required fields are present, finite and consistent in shape."""
    for field in get_fields(component.type).values():
        if field.is_optional or field.default is not None:
            continue
        value = component[field.name]
        # Training statistics may have any value. All but those of an LSTM have defaults.
        is_parameter = field.type_codes in ("r", "v", "m") and field.name not in _LSTM_STATISTICS
        if is_parameter and not np.isfinite(value).all():
            raise Error(f"The field <{field.name}> contains NaN or infinity.")
    quota.consume(component.formula.expanded_size)
    return component


def _read_field(
    reader: Reader, component_type: str, field: Field, quota: limits.Quota, depth: int
) -> Any:
    if field.type_codes == "c":
        count = limits.MAX_OPERAND_COUNT.check(reader.read_integer())
        return tuple(read_component(reader, quota, depth + 1) for _ in range(count))
    if component_type == "Permute" and reader.is_binary and reader.peek_token() == "FV":
        return _read_float_column_map(reader)
    if not field.type_codes:
        return True
    read_functions: dict[str, Callable[[], Any]] = {
        "i": reader.read_integer,
        "r": reader.read_float,
        "b": reader.read_boolean,
        "v": reader.read_vector,
        "m": reader.read_matrix,
        "l": reader.read_integer_list,
        "p": lambda: reader.read_integer_list(column_count=2),
    }
    values = tuple(read_functions[type_code]() for type_code in field.type_codes)
    return values[0] if len(values) == 1 else values


def _read_float_column_map(reader: Reader) -> Ints:
    """Reads an older Kaldi version's column map: floats, with an incorrect last element."""
    values = np.nan_to_num(reader.read_vector()).clip(-1, limits.MAX_DIM.maximum)
    columns: Ints = values.round().astype(np.int64)
    columns[-1:] = len(columns) - 1
    return columns


def write_component(writer: Writer, component: Component) -> None:
    writer.write_token(f"<{component.type}Component>")
    for field in get_fields(component.type).values():
        if field.name in component.fields or not field.is_optional:
            writer.write_token(f"<{field.name}>")
            value = component.get(field.name, field.default)
            items = value if len(field.type_codes) == 2 else [value]
            for type_code, item in zip(field.type_codes, items):
                _write_value(writer, type_code, item)
        if (component.type, field.name) == ("NaturalGradientPerElementScale", "Params"):
            writer.write_token("<IsGradient>")  # Kaldi requires this field a second time here.
            writer.write_boolean(component.get("IsGradient", False))
    writer.write_token(f"</{component.type}Component>")


def _write_value(writer: Writer, type_code: str, value: Any) -> None:
    match type_code:
        case "i":
            writer.write_integer(value)
        case "r":
            writer.write_float(value)
        case "b":
            writer.write_boolean(value)
        case "v" | "m":
            writer.write_array(value)
        case "l" | "p":
            writer.write_integer_list(value)
        case _:
            writer.write_integer(len(value))
            for nested_component in value:
                write_component(writer, nested_component)
