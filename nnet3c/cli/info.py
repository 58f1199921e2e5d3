"""The `nnet3c info` command."""

import json
from typing import Annotated, Any

from nnet3c.cli import options as shared
from nnet3c.cli.console import format_size, format_table
from nnet3c.compiler.streaming import get_output_length, get_stream_context
from nnet3c.errors import add_error_context
from nnet3c.network import ComponentNode, DimRangeNode, InputNode, Network
from nnet3c.network.conventions import IVECTOR, VALIDITY_MASK


def info(
    model: shared.ModelName,
    output: shared.OutputNode = "output",
    time_axis: shared.TimeAxis = None,
    as_json: Annotated[bool, shared.create_option("Print JSON.", "--json")] = False,
) -> None:
    """Shows a network's nodes, sizes and context."""
    network = shared.load_model(model, seed=0, time_axis=time_axis)
    with add_error_context(model):
        description = _describe_network(network, output)
    if as_json:
        print(json.dumps(description, indent=2))
    else:
        _print_description(description, output)


def _describe_network(network: Network, output: str) -> dict[str, Any]:
    input_dims = {name: dim for name, dim in network.inputs.items() if name != VALIDITY_MASK}
    frame_inputs = [name for name in input_dims if name != IVECTOR]
    left, right = get_stream_context(network, frame_inputs, [output])
    return {
        "inputs": input_dims,
        "outputs": network.outputs,
        "left_context": left,
        "right_context": right,
        "modulus": network.modulus,
        "frame_subsampling_factor": get_output_length(network, [output], None).stride,
        "weights": network.weight_count,
        "has_transition_model": network.transition_model is not None,
        "has_priors": len(network.priors) > 0,
        "nodes": [_describe_node(network, name) for name in network.nodes],
    }


def _print_description(description: dict[str, Any], output: str) -> None:
    for key in ("inputs", "outputs"):
        print(f"{key}: {', '.join(f'{name} ({dim})' for name, dim in description[key].items())}")
    context = f"{description['left_context']} frames left, {description['right_context']} right"
    print(f"context of {output}: {context}; modulus {description['modulus']}")
    if description["frame_subsampling_factor"] > 1:
        print(f"subsampling: a row for every {description['frame_subsampling_factor']} frames")
    print(f"weights: {description['weights']:,} ({format_size(4 * description['weights'])})")
    optional_parts = [part for part in ("transition_model", "priors") if description[f"has_{part}"]]
    summary = ", ".join(optional_parts).replace("_", " ") or "no transition model or priors"
    print(f"also holds: {summary}")
    print("nodes:")
    print(
        format_table(
            [
                (node["name"], node["type"], f"{node['dim']:>5}", node["input"])
                for node in description["nodes"]
            ],
            4,
        )
    )


def _describe_node(network: Network, name: str) -> dict[str, Any]:
    match node := network.nodes[name]:
        case InputNode():
            node_type, source = "input", ""
        case DimRangeNode():
            node_type, source = (
                "dim-range",
                f"{node.source}[{node.offset}:{node.offset + node.dim}]",
            )
        case ComponentNode():
            node_type, source = network.components[node.component].type, str(node.input)
        case _:
            node_type, source = "output", str(node.input)
    return {"name": name, "type": node_type, "dim": network.dims[name], "input": source}
