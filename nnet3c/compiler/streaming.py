"""Resolves a network's streaming options: chunk size, context, i-vector period and scores."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from nnet3c import limits
from nnet3c.compiler.context import Context, check_streamable, get_context
from nnet3c.compiler.looped import compile_looped
from nnet3c.compiler.masks import remove_unused_masks
from nnet3c.compiler.passes import PASSES
from nnet3c.compiler.program import Program
from nnet3c.compiler.requests import (
    Requests,
    create_looped_requests,
    get_chunk_size,
    modify_ivector_period,
)
from nnet3c.errors import Error
from nnet3c.network import Component, ComponentNode, Length, Network, OutputNode, StreamingConfig
from nnet3c.network.components.base import create_formula
from nnet3c.network.conventions import IVECTOR, VALIDITY_MASK
from nnet3c.network.descriptors import NodeName
from nnet3c.network.expressions import exp
from nnet3c.network.rows import Rows
from nnet3c.validation import validate_integer

Mode = Literal["looped", "chunked", "whole"]  # Typer and get_args need the runtime object.
MODES = get_args(Mode)


@dataclass(frozen=True, slots=True)
class StreamOptions:
    """The options of a stream. A field that is None defaults to the network's StreamingConfig."""

    frames_per_chunk: int | None = None
    frame_subsampling_factor: int | None = None
    extra_left_context_initial: int | None = None
    extra_right_context: int | None = None
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] = ("output",)
    acoustic_scale: float | None = None
    use_priors: bool | None = None
    apply_exp: bool = False
    mode: Mode | None = "looped"
    """None is "looped", with a warning if the whole-utterance result differs."""
    extra_left_context: int | None = None
    extra_right_context_final: int | None = None


@dataclass(frozen=True, eq=False)
class StreamPlan:
    network: Network
    """The network after setting its i-vector period and adding score nodes."""
    requests: Requests
    frames_per_chunk: int
    context: Context
    """The network's own context, without extra context."""
    outputs: Sequence[str]
    length: Length
    """The Length of the outputs, after subsampling."""

    def compile(self, passes: Iterable[str] = PASSES, check: bool = False) -> Program:
        return compile_looped(self.network, *self.requests, passes=passes, check=check)


def plan_stream(network: Network, options: StreamOptions) -> StreamPlan:
    defaults = network.conventions
    inputs = get_input_names(network, options)
    length = get_output_length(network, options.outputs, options.frame_subsampling_factor)
    advised_chunk_size = _get_or_default(options.frames_per_chunk, defaults.frames_per_chunk)
    chunk_size = get_chunk_size(network, length.stride, advised_chunk_size)
    extra_left = _get_or_default(
        options.extra_left_context_initial, defaults.extra_left_context_initial
    )
    left = validate_integer("extra_left_context_initial", extra_left, 0)
    if left and defaults.lengths:
        cause = (
            f"extra_left_context_initial is {left}; expected 0, as this network pads with zeros."
        )
        raise Error(cause, "Omit extra_left_context_initial.")
    right = validate_integer("extra_right_context", options.extra_right_context or 0, 0)
    context = get_stream_context(network, inputs, options.outputs)
    check_streamable(
        network, options.outputs, allow_truncation=options.extra_right_context is not None
    )
    if IVECTOR in network.inputs:
        network = modify_ivector_period(network, chunk_size)
    network, outputs = add_score_nodes(remove_unused_masks(network, options.outputs), options)
    requests = create_looped_requests(
        network,
        chunk_size,
        length.stride,
        chunk_size,
        context.left + left,
        context.right + right,
        inputs=inputs,
        outputs=outputs,
    )
    return StreamPlan(network, requests, chunk_size, context, options.outputs, length)


def get_input_names(network: Network, options: StreamOptions) -> list[str]:
    """Returns the input nodes that take frames."""
    names = _get_or_default(options.inputs, network.conventions.inputs)
    inputs = [name for name in names if name not in (IVECTOR, VALIDITY_MASK)]
    if not inputs or not options.outputs:
        raise Error(
            f"inputs is {list(names)} and outputs is {list(options.outputs)}; "
            "expected at least one input of frames and one output."
        )
    return inputs


def _get_or_default[T](value: T | None, defaults: T) -> T:
    return defaults if value is None else value


def _get_declared_length(network: Network, outputs: Sequence[str]) -> Length | None:
    lengths = {network.conventions.lengths.get(name) for name in outputs}
    if len(lengths) > 1:
        cause = f"The outputs {', '.join(outputs)} differ in their row counts; expected equal ones."
        raise Error(cause, "Compile a separate model for each output.")
    return lengths.pop()


def get_output_length(network: Network, outputs: Sequence[str], factor: int | None) -> Length:
    """Returns the Length of `outputs`, whose stride is the effective subsampling factor."""
    length = _get_declared_length(network, outputs)
    if length is None:
        length = Length()
        factor = _get_or_default(factor, network.conventions.frame_subsampling_factor)
    factor = validate_integer("frame_subsampling_factor", _get_or_default(factor, length.stride), 1)
    if factor % length.stride:
        cause = f"frame_subsampling_factor is {factor}, but the output's stride is {length.stride}."
        raise Error(cause, "Omit frame_subsampling_factor, or pass a multiple of the stride.")
    return length.apply_window(1, factor // length.stride)


def get_stream_context(network: Network, inputs: Sequence[str], outputs: Sequence[str]) -> Context:
    """Returns the context of `outputs`, including the frame that decides whether a row exists."""
    left, right = get_context(network, inputs, outputs)
    lookahead = (_get_declared_length(network, outputs) or Length()).lookahead
    return Context(left, max(right, limits.MAX_CONTEXT_FRAMES.check(lookahead)))


def add_score_nodes(network: Network, options: StreamOptions) -> tuple[Network, list[str]]:
    """Returns `network` with nodes for priors, scale and exp, and the new output names.

    As nodes, these operations can be fused with the last layer.
    """
    nodes, components = dict(network.nodes), dict(network.components)
    output_names = []
    for name in options.outputs:
        if (scores := _create_score_component(network, name, options)) is None:
            output_names.append(name)
            continue
        score_node = f"{name}:scores"
        output_names.append(score_node)
        node = nodes[name]
        source = node.input if isinstance(node, OutputNode) else NodeName((), name)
        nodes[score_node], components[score_node] = ComponentNode(score_node, source), scores
    return replace(network, nodes=nodes, components=components), output_names


def _create_score_component(
    network: Network, name: str, options: StreamOptions
) -> Component | None:
    """Returns the component that converts output `name` to scores, or None for the identity."""
    defaults = network.conventions if name == "output" else StreamingConfig()
    scale = _get_or_default(options.acoustic_scale, defaults.acoustic_scale)
    use_priors = _get_or_default(options.use_priors, defaults.use_priors)
    if not isinstance(scale, int | float | np.number) or not math.isfinite(scale):
        raise Error(f"acoustic_scale is {scale!r}; expected a finite number.")
    # As in Kaldi, nothing is subtracted for a model without priors, such as a chain model.
    priors = network.priors if use_priors else network.priors[:0]
    if use_priors and network.transition_model is None:
        raise Error(
            "use_priors is True, but the network has no priors: only a .mdl file has them.",
            "Omit use_priors.",
        )
    if not (len(priors) or options.apply_exp or scale != 1):
        return None
    x = Rows(network.dims[name])
    if len(priors) not in (0, x.dim) or not np.all(priors > 0):
        cause = f"The model's {len(priors)} priors are not {x.dim} positive numbers"
        raise Error(f"{cause}, one for each value of {name}.", "Omit use_priors.")
    y = (x.slice_row() - (np.log(priors.astype(np.float64)) if len(priors) else 0.0)) * float(scale)
    return Component("Scores", custom_formula=create_formula(x, exp(y) if options.apply_exp else y))
