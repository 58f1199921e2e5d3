"""Config lines, of the form `line-type name=value ...`, and the nodes that they define."""

import re

from nnet3c.errors import Error, format_value
from nnet3c.formats.kaldi.descriptors import NAME_PATTERN, parse_descriptor
from nnet3c.formats.kaldi.option_values import MAX_INTEGER, OptionValues
from nnet3c.network import ComponentNode, DimRangeNode, InputNode, Node, OutputNode
from nnet3c.network.network import require_name

_LINE_TYPES = ("input-node", "component-node", "dim-range-node", "output-node", "component")
_OPTION_NAME = re.compile(r"(?<!\S)([\w.-]+)=")


class LineOptions(OptionValues):
    """The `name=value` pairs of one line. An option that is read with no default is required."""

    MIN_INTEGER = -MAX_INTEGER
    ALLOWS_INFINITY = False

    def __init__(self, option_text: str) -> None:
        self._values = _parse_options(option_text)
        self._queried_names: set[str] = set()

    def __contains__(self, name: str) -> bool:
        self._queried_names.add(name)
        return name in self._values

    def get_identifier(self, name: str) -> str:
        """Returns the value of the option `name`, which must be a node or component name."""
        identifier = self.get_string(name)
        if not NAME_PATTERN.fullmatch(identifier):
            remedy = "A name begins with a letter or _, and may also contain digits, - and '.'."
            raise Error(f"{name}={format_value(identifier)} is not a valid name.", remedy)
        return identifier

    def check_all_used(self) -> None:
        """Raises for an option that has not been queried."""
        for name in self._values:
            require_name(name, self._queried_names, "option of this line")

    def _get_text(self, name: str, expected: str) -> str:
        if name not in self:
            raise Error(f"The option {name} is missing.", f"Add {name}= and {expected}.")
        return self._values[name]

    def _create_value_error(self, name: str, expected: str) -> Error:
        cause = f"The option {name} is {format_value(self._values[name])}; expected {expected}."
        return Error(cause, "Correct the value.")


def _parse_options(text: str) -> dict[str, str]:
    values = {}
    offset = 0
    while match := _OPTION_NAME.search(text, offset):
        name = match[1]
        _check_blank(text[offset : match.start()])
        value, offset = _scan_value(text, match.end(), name)
        if name in values:
            raise Error(f"The option {name} is given twice.", "Remove one of them.")
        values[name] = value
    _check_blank(text[offset:])
    return values


def _scan_value(text: str, start: int, name: str) -> tuple[str, int]:
    """Returns the value of the option `name`, which begins at `text[start]`, and its end offset."""
    if text.startswith(("'", '"'), start):
        end = text.find(text[start], start + 1)
        if end < 0:
            raise Error(f"The quote after {name}= is not closed.", "Add the closing quote.")
        return text[start + 1 : end], end + 1
    # An unquoted value extends to the next option name, so it may contain spaces.
    next_name = _OPTION_NAME.search(text, start)
    end = next_name.start() if next_name else len(text)
    return text[start:end].strip(), end


def _check_blank(text: str) -> None:
    if text.strip():
        remedy = "Write options as name=value, with no space around the sign."
        raise Error(f"{format_value(text.strip())} is not of the form name=value.", remedy)


def split_line(line: str) -> tuple[str, str]:
    """Returns the line type and the options, without a comment. Both are empty for a blank line."""
    line_type, *options = line.partition("#")[0].split(maxsplit=1) or [""]
    return line_type, "".join(options)


def parse_node(line_type: str, options: LineOptions) -> Node:
    require_name(line_type, _LINE_TYPES, "line type")
    node: Node
    if line_type == "input-node":
        node = InputNode(options.get_integer("dim"))
    elif line_type == "component-node":
        component = options.get_identifier("component")
        node = ComponentNode(component, parse_descriptor(options.get_string("input")))
    elif line_type == "dim-range-node":
        source = options.get_identifier("input-node")
        node = DimRangeNode(source, options.get_integer("dim-offset"), options.get_integer("dim"))
    elif line_type == "output-node":
        objective = options.get_string("objective", "linear")
        require_name(objective, ("linear", "quadratic"), "objective")
        node = OutputNode(parse_descriptor(options.get_string("input")), objective)
    else:
        raise Error("The line type is 'component'; expected a node in this part of a model file.")
    options.check_all_used()
    return node


def format_node_line(name: str, node: Node) -> str:
    match node:
        case InputNode():
            return f"input-node name={name} dim={node.dim}"
        case ComponentNode():
            return f"component-node name={name} component={node.component} input={node.input}"
        case DimRangeNode():
            columns = f"dim-offset={node.offset} dim={node.dim}"
            return f"dim-range-node name={name} input-node={node.source} {columns}"
        case OutputNode():
            return f"output-node name={name} input={node.input} objective={node.objective}"
