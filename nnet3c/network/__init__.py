"""The network representation: nodes, descriptors, components and their expressions."""

from nnet3c.network.components import Component
from nnet3c.network.conventions import Length, StreamingConfig
from nnet3c.network.network import (
    ComponentNode,
    DimRangeNode,
    HmmState,
    InputNode,
    Network,
    Node,
    OutputNode,
    TransitionModel,
)

__all__ = [
    "Component",
    "ComponentNode",
    "DimRangeNode",
    "HmmState",
    "InputNode",
    "Length",
    "Network",
    "Node",
    "OutputNode",
    "StreamingConfig",
    "TransitionModel",
]
