"""Removes the end-of-stream masks that affect no output.

A causal convolution is often written with padding on both sides, and a crop some nodes later. The
rows that read the padding on the right are then never used, so streams need not supply a mask.
"""

from collections.abc import Sequence
from dataclasses import replace

from nnet3c.network import Component, ComponentNode, Length, Network
from nnet3c.network.conventions import MASK_COMPONENT_TYPE


def remove_unused_masks(network: Network, outputs: Sequence[str]) -> Network:
    """Returns `network` with a NoOp for each mask that cannot affect `outputs`."""
    masks = {
        name
        for name, component in network.components.items()
        if component.type == MASK_COMPONENT_TYPE
    }
    if not masks:
        return network
    lengths = network.conventions.lengths
    # A node's row at t is used only if frame t + min_lookahead[node] exists.
    min_lookahead = {name: lengths.get(name, Length()).lookahead for name in outputs}
    worklist = list(outputs)
    while worklist:
        name = worklist.pop()
        node = network.nodes[name]
        lookahead = max(min_lookahead[name], lengths.get(name, Length()).lookahead)
        if isinstance(node, ComponentNode):
            lookahead -= max(
                network.components[node.component].formula.dependencies.required_offsets, default=0
            )
        for source in network.get_sources(name):
            if lookahead < min_lookahead.get(source, lookahead + 1):
                min_lookahead[source] = lookahead
                worklist.append(source)
    nodes, components = dict(network.nodes), dict(network.components)
    for name in masks & min_lookahead.keys():
        node = nodes[name]
        if isinstance(node, ComponentNode) and min_lookahead[name] >= lengths[name].lookahead:
            nodes[name] = replace(node, input=node.input.args[0])
            components[name] = Component("NoOp", {"Dim": network.dims[name]})
    return replace(network, nodes=nodes, components=components)
