"""Builds networks from nnet3 config files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnet3c import limits
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.kaldi.config_lines import LineOptions, parse_node, split_line
from nnet3c.formats.kaldi.initialisers import ParameterSource, create_component
from nnet3c.formats.text import parse_numbered_lines
from nnet3c.network import Network
from nnet3c.network.calibrate import calibrate_batch_norms
from nnet3c.validation import validate_integer


def read_configs(
    configs: Sequence[tuple[Path, bytes]], seed: int, base: Network | None = None
) -> Network:
    """Applies `configs` to `base` in order. Each replaces earlier nodes and components by name."""
    rng = np.random.default_rng(validate_integer("seed", seed, 0))
    source = ParameterSource(rng, Path(), limits.Quota(limits.MAX_EXPANDED_SIZE))
    base = base or Network({}, {})
    nodes = dict(base.nodes)
    components = dict(base.components)
    locations = dict(base.node_locations)
    for path, data in configs:
        source.config_directory = path.parent
        definitions: set[tuple[str, str]] = set()
        for location, line in parse_numbered_lines(data, path):
            line_type, option_text = split_line(line)
            if not line_type:
                continue
            with add_error_context(location, "Correct this line."):
                _reject_xconfig(line_type)
                options = LineOptions(option_text)
                name = options.get_identifier("name")
                _add_definition(definitions, line_type, name)
                if line_type == "component":
                    with add_error_context(f"component {name}"):
                        components[name] = create_component(options, source)
                else:
                    nodes[name] = parse_node(line_type, options)
                    locations[name] = location
        if not definitions:
            raise Error("The file is empty.", "Specify a Kaldi nnet3 model or config.", str(path))
    network = replace(
        base, nodes=nodes, components=components, node_locations=locations, files=source.file_paths
    )
    return calibrate_batch_norms(network, rng)


def _add_definition(definitions: set[tuple[str, str]], line_type: str, name: str) -> None:
    """Raises if `name` is already in `definitions`. Nodes and components are two namespaces."""
    namespace = "component" if line_type == "component" else "node"
    if (namespace, name) in definitions:
        cause = f"The {namespace} {name} is defined twice in this file."
        raise Error(cause, "Rename one of them.")
    definitions.add((namespace, name))


def _reject_xconfig(line_type: str) -> None:
    if line_type in ("input", "output") or line_type.endswith(("-layer", "-component", "-block")):
        raise Error(
            f"The line type {format_value(line_type)} belongs to an xconfig; "
            "expected an nnet3 config or model.",
            "Convert the file to a config with Kaldi's steps/nnet3/xconfig_to_configs.py, "
            "or specify the trained final.mdl.",
        )
