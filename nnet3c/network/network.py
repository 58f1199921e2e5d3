"""A network: named nodes, and the components that they apply."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Floats, Ints
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.network import descriptors
from nnet3c.network.components import Component
from nnet3c.network.conventions import StreamingConfig
from nnet3c.network.descriptors import Descriptor


@dataclass(frozen=True, slots=True)
class InputNode:
    dim: int


@dataclass(frozen=True, slots=True)
class ComponentNode:
    component: str
    input: Descriptor


@dataclass(frozen=True, slots=True)
class DimRangeNode:
    source: str
    offset: int
    dim: int


@dataclass(frozen=True, slots=True)
class OutputNode:
    input: Descriptor
    objective: str = "linear"


type Node = InputNode | ComponentNode | DimRangeNode | OutputNode


@dataclass(frozen=True, slots=True)
class HmmState:
    forward_pdf_class: int
    self_loop_pdf_class: int
    arcs: tuple[tuple[int, float], ...]


@dataclass(frozen=True, eq=False)
class TransitionModel:
    entries: tuple[tuple[HmmState, ...], ...]
    phone_to_entry: Mapping[int, int]
    tuples: Ints
    """One row of (phone, state, forward pdf, self-loop pdf) per transition state."""
    log_probs: Floats

    @property
    def is_chain(self) -> bool:
        """Whether the topology gives the first frame of a phone its own pdf, as in chain models.

        Before November 2016 that took two emitting states, the first with no self-loop and with
        a transition to the final state.
        """

        def has_single_frame_state(entry: tuple[HmmState, ...]) -> bool:
            targets = {target for state in entry[:1] for target, _ in state.arcs}
            return len(entry) > 2 and 0 not in targets and len(entry) - 1 in targets

        states = (state for entry in self.entries for state in entry)
        has_self_loop_pdfs = any(
            state.forward_pdf_class != state.self_loop_pdf_class for state in states
        )
        return has_self_loop_pdfs or all(map(has_single_frame_state, self.entries))


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """An immutable network. Construction checks that all names resolve and dimensions match."""

    nodes: Mapping[str, Node]
    components: Mapping[str, Component]
    priors: Floats = field(default_factory=lambda: np.zeros(0, np.float32))
    transition_model: TransitionModel | None = None
    node_locations: Mapping[str, str] = field(default_factory=dict)
    """The location of each node's definition in its file, for error messages."""
    files: tuple[str, ...] = ()
    """The files that the network was loaded from, which no command may overwrite."""
    directory: str | None = None
    """The absolute path of the model directory that holds this network, with no config applied."""
    conventions: StreamingConfig = field(default_factory=StreamingConfig)
    dims: Mapping[str, int] = field(init=False)

    def __post_init__(self) -> None:
        dims: dict[str, int] = {}
        object.__setattr__(self, "dims", dims)
        for name, node in self.nodes.items():
            with add_error_context(self._get_location(name)):
                if isinstance(node, ComponentNode):
                    require_name(node.component, self.components, "component")
                    dims[name] = self.components[node.component].formula.output_dim
                elif not isinstance(node, OutputNode):
                    dims[name] = node.dim
                    if limits.MAX_DIM.check(node.dim) < 1:
                        raise Error(f"The dimension is {node.dim}; expected at least 1.")
        for name, node in self.nodes.items():
            with add_error_context(self._get_location(name)):
                if isinstance(node, DimRangeNode):
                    self._check_range(node)
                elif isinstance(node, OutputNode):
                    dims[name] = self._get_descriptor_dim(node.input)
                elif isinstance(node, ComponentNode):
                    self._check_input(node)

    def __repr__(self) -> str:
        return f"<Network of {len(self.nodes)} nodes and {self.weight_count:,} weights>"

    def _get_location(self, name: str) -> str:
        return (
            f"{self.node_locations[name]}: node {name}"
            if name in self.node_locations
            else f"node {name}"
        )

    def _check_source_node(self, name: str) -> None:
        require_name(name, self.nodes, "node")
        if isinstance(self.nodes[name], OutputNode):
            cause = f"The input {name} is an output node, which other nodes cannot read."
            raise Error(cause, f"Use the input descriptor of {name} instead.")

    def _get_descriptor_dim(self, descriptor: Descriptor) -> int:
        for name in descriptors.get_node_names(descriptor):
            self._check_source_node(name)
        terms = descriptors.get_terms(descriptor)
        limits.MAX_OPERAND_COUNT.check(len(terms))
        return limits.MAX_DIM.check(
            sum(descriptors.get_term_dim(term, self.dims) for term in terms)
        )

    def _check_range(self, node: DimRangeNode) -> None:
        self._check_source_node(node.source)
        if isinstance(self.nodes[node.source], DimRangeNode):
            cause = f"The source {node.source} is a dim-range node; expected an input or component."
            raise Error(cause, f"Use the source of {node.source} instead.")
        if node.offset < 0 or node.offset + node.dim > self.dims[node.source]:
            raise Error(
                f"The range is columns {node.offset} to {node.offset + node.dim - 1} of "
                f"{node.source}, whose dimension is {self.dims[node.source]}.",
                "Correct dim-offset or dim.",
            )

    def _check_input(self, node: ComponentNode) -> None:
        actual_dim = self._get_descriptor_dim(node.input)
        formula_input = self.components[node.component].formula.input
        if formula_input is not None and actual_dim != formula_input.dim:
            raise Error(
                f"The input {node.input} has dimension {actual_dim}, "
                f"but component {node.component} expects {formula_input.dim}.",
                "Correct the descriptor or the component's input dimension.",
            )

    @property
    def inputs(self) -> dict[str, int]:
        """The dimension of each input node."""
        return {
            name: self.dims[name]
            for name, node in self.nodes.items()
            if isinstance(node, InputNode)
        }

    @property
    def outputs(self) -> dict[str, int]:
        """The dimension of each output node."""
        return {
            name: self.dims[name]
            for name, node in self.nodes.items()
            if isinstance(node, OutputNode)
        }

    @property
    def modulus(self) -> int:
        """Kaldi's modulus, which includes unused nodes."""
        readers = (
            node for node in self.nodes.values() if isinstance(node, ComponentNode | OutputNode)
        )
        return limits.MAX_MODULUS.check(
            math.lcm(*(descriptors.compute_modulus(node.input) for node in readers))
        )

    @property
    def weight_count(self) -> int:
        """The number of entries in all weight matrices."""
        return sum(component.formula.weight_count for component in self.components.values())

    def get_sources(self, name: str) -> list[str]:
        """Returns the nodes that node `name` directly depends on."""
        match node := self.nodes[name]:
            case InputNode():
                return []
            case DimRangeNode():
                return [node.source]
            case ComponentNode() if self.components[node.component].formula.input is None:
                return []
            case _:
                return descriptors.get_node_names(node.input)

    def sort_dependencies(self, names: Iterable[str]) -> list[str]:
        """Returns `names` and their transitive dependencies, sources first outside recurrences."""
        order: dict[str, None] = {}
        visited: set[str] = set()
        stack = [(name, False) for name in names]
        while stack:
            name, are_sources_visited = stack.pop()
            if are_sources_visited:
                order[name] = None
            elif name not in visited:
                visited.add(name)
                stack.append((name, True))
                stack += [(source, False) for source in reversed(self.get_sources(name))]
        return list(order)


def require_name(name: str, known_names: Collection[str], kind: str, remedy: str = "") -> None:
    """Raises an Error, with suggestions, unless `name` is in `known_names`.

    `remedy` is used if there are too many names to list and none is similar to `name`.
    """
    if not isinstance(name, str) or name not in known_names:
        remedy = remedy or f"Name an existing {kind}."
        if 0 < len(known_names) <= 10:
            remedy = f"Choose from: {', '.join(sorted(known_names))}."
        elif close_matches := difflib.get_close_matches(
            str(name)[:100], list(known_names)[:2000], n=3
        ):
            remedy = f"Did you mean {' or '.join(close_matches)}?"
        raise Error(f"There is no {kind} named {format_value(name)}.", remedy)


def require_network(value: object, function_name: str) -> None:
    if not isinstance(value, Network):
        cause = f"{function_name} takes a Network first, but received a {type(value).__name__}."
        raise Error(cause, "Load a network with nnet3c.load(path).")
