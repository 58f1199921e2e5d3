"""The inference formula of every nnet3 component."""

from nnet3c.network.components import elementwise, linear, recurrent, rowwise, temporal
from nnet3c.network.components.base import COMPONENT_REGISTRY, Component, Formula, InputDependencies

__all__ = [
    "COMPONENT_REGISTRY",
    "Component",
    "Formula",
    "InputDependencies",
    "elementwise",
    "linear",
    "recurrent",
    "rowwise",
    "temporal",
]
