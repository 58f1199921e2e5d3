"""Kaldi's model files: a network (.raw), or a network with transition model and priors (.mdl)."""

import re
from dataclasses import replace
from typing import IO

from nnet3c import limits
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.kaldi.components import read_component, write_component
from nnet3c.formats.kaldi.config_lines import LineOptions, format_node_line, parse_node, split_line
from nnet3c.formats.kaldi.descriptors import NAME_PATTERN
from nnet3c.formats.kaldi.reader import DAMAGED_FILE_REMEDY, Reader
from nnet3c.formats.kaldi.transition_model import read_transition_model, write_transition_model
from nnet3c.formats.kaldi.writer import Writer
from nnet3c.formats.lfs import check_not_lfs_pointer
from nnet3c.network import Component, Network, Node

_NNET3_REMEDY = "Use an nnet3 model, such as a chain model."
_UNSUPPORTED_FORMATS = {
    rb"PK\x03\x04": (
        "a zip archive",
        "Unpack it, and give the final.mdl inside. A PyTorch model must be exported as .onnx.",
    ),
    rb"\x1f\x8b": ("compressed with gzip", "Unpack it, and give the model file inside."),
    rb"\xd6\xfd\xb2\x7e": ("an OpenFst graph", "Specify the acoustic model, usually final.mdl."),
    rb"(?i)\s*<(!doctype|html)": ("a web page", "Download the model file itself."),
}


def is_model(data: bytes) -> bool:
    """Returns whether `data` is a Kaldi object and not a config. Raises for known other formats."""
    check_not_lfs_pointer(data)
    for magic, (description, remedy) in _UNSUPPORTED_FORMATS.items():
        if re.match(magic, data):
            raise Error(f"The file is {description}; expected a model or a config.", remedy)
    return bool(re.match(rb"\0B|(\xef\xbb\xbf)?\s*<", data))


def read_model(data: bytes) -> Network:
    reader = Reader(data)
    reader.read_header()
    if reader.peek_token() != "<TransitionModel>":
        return _read_network(reader)
    with add_error_context("transition model"):
        transition_model = read_transition_model(reader)
    network = _read_network(reader)
    for token in ("<LeftContext>", "<RightContext>"):
        reader.expect_token(token)
        reader.read_integer()
    reader.expect_token("<Priors>")
    return replace(network, priors=reader.read_vector().copy(), transition_model=transition_model)


def _read_network(reader: Reader) -> Network:
    first_token = reader.read_token()
    if first_token in ("<DIMENSION>", "<DiagGMM>", "<FullGMM>"):
        raise Error("The file is a GMM model; expected an nnet3 model.", _NNET3_REMEDY)
    if first_token == "<Nnet>":
        framework = "nnet2" if reader.peek_token() == "<NumComponents>" else "nnet1"
        raise Error(f"The file is an {framework} model; expected an nnet3 model.", _NNET3_REMEDY)
    if first_token != "<Nnet3>":
        raise reader.create_error(
            f"Expected an nnet3 model, but found {format_value(first_token)}."
        )
    reader.read_until(b"\n")
    nodes, locations = _read_nodes(reader)
    reader.expect_token("<NumComponents>")
    components: dict[str, Component] = {}
    quota = limits.Quota(limits.MAX_EXPANDED_SIZE)
    for _ in range(reader.read_integer()):
        reader.expect_token("<ComponentName>")
        name = reader.read_token()
        if name in components:
            raise reader.create_error(f"The component {format_value(name)} is defined twice.")
        if not NAME_PATTERN.fullmatch(name):
            raise reader.create_error(
                f"The component name is {format_value(name)}; expected a letter or _, "
                "followed by letters, digits, _, - or '.'."
            )
        with add_error_context(f"component {name}"):
            components[name] = read_component(reader, quota)
    reader.expect_token("</Nnet3>")
    return Network(nodes, components, node_locations=locations)


def _read_nodes(reader: Reader) -> tuple[dict[str, Node], dict[str, str]]:
    nodes: dict[str, Node] = {}
    locations: dict[str, str] = {}
    while reader.peek_token() != "<NumComponents>":
        location = reader.location
        line_type, option_text = split_line(reader.read_until(b"\n").decode(errors="replace"))
        if line_type:
            with add_error_context(location, DAMAGED_FILE_REMEDY):
                options = LineOptions(option_text)
                name = options.get_identifier("name")
                if name in nodes:
                    raise Error(f"The node {name} is defined twice.")
                nodes[name] = parse_node(line_type, options)
                locations[name] = location
    return nodes, locations


def write_model(stream: IO[bytes], network: Network, context: tuple[int, int] | None) -> None:
    """Writes a .mdl file with the (left, right) `context`, or a .raw file if `context` is None."""
    writer = Writer(stream)
    writer.write_header()
    if context is not None:
        assert network.transition_model is not None
        write_transition_model(writer, network.transition_model)
    lines = "".join(f"{format_node_line(name, node)}\n" for name, node in network.nodes.items())
    writer.write_token(f"<Nnet3> \n{lines}\n<NumComponents>")
    writer.write_integer(len(network.components))
    for name, component in network.components.items():
        writer.write_token(f"<ComponentName> {name}")
        write_component(writer, component)
    writer.write_token("</Nnet3>")
    if context is not None:
        for token, frame_count in zip(("<LeftContext>", "<RightContext>"), context):
            writer.write_token(token)
            writer.write_integer(frame_count)
        writer.write_token("<Priors>")
        writer.write_array(network.priors)
