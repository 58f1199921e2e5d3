"""Computation requests for consecutive chunks: Kaldi's looped interface."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from nnet3c import limits
from nnet3c.arrays import Ints
from nnet3c.compiler.context import get_context
from nnet3c.errors import Error, format_value
from nnet3c.network import ComponentNode, Network
from nnet3c.network import descriptors as de
from nnet3c.network.conventions import IVECTOR, VALIDITY_MASK
from nnet3c.validation import validate_integer


@dataclass(frozen=True, init=False, eq=False)
class ComputationRequest:
    """The times t at which one chunk supplies each input and requests each output, all at x=0.

    Sequences are a batch axis at run time, so `num_sequences` does not change the Program.
    """

    inputs: Mapping[str, Ints]
    outputs: Mapping[str, Ints]
    num_sequences: int

    def __init__(
        self,
        inputs: Mapping[str, ArrayLike],
        outputs: Mapping[str, ArrayLike],
        num_sequences: int = 1,
    ) -> None:
        for field_name, times_by_name in (("inputs", inputs), ("outputs", outputs)):
            object.__setattr__(
                self,
                field_name,
                {name: _validate_times(name, times_by_name[name]) for name in times_by_name},
            )
        object.__setattr__(
            self, "num_sequences", validate_integer("num_sequences", num_sequences, 1)
        )

    def shifted(self, frames: int) -> ComputationRequest:
        """Returns this request with `frames` added to all times."""
        inputs = {name: times + frames for name, times in self.inputs.items()}
        outputs = {name: times + frames for name, times in self.outputs.items()}
        return ComputationRequest(inputs, outputs, self.num_sequences)

    def _get_comparison_key(self) -> object:
        inputs = {name: times.tolist() for name, times in self.inputs.items()}
        outputs = {name: times.tolist() for name, times in self.outputs.items()}
        return inputs, outputs, self.num_sequences

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ComputationRequest)
            and self._get_comparison_key() == other._get_comparison_key()
        )


type Requests = tuple[ComputationRequest, ComputationRequest, ComputationRequest]


def _validate_times(name: str, values: ArrayLike) -> Ints:
    times = np.array(values)
    if times.ndim != 1 or (times.size and times.dtype.kind not in "iu") or any(np.diff(times) <= 0):
        cause = f"The times of {name} are {format_value(values)}; expected increasing integers."
        raise Error(cause, "Pass a range or a sorted list.")
    return times.astype(np.int64)


def get_chunk_size(network: Network, frame_subsampling_factor: int, advised_chunk_size: int) -> int:
    """Rounds `advised_chunk_size` up to a multiple of the subsampling factor and the modulus."""
    factor = validate_integer("frame_subsampling_factor", frame_subsampling_factor, 1)
    size = validate_integer("frames_per_chunk", advised_chunk_size, 1)
    return limits.MAX_CHUNK_FRAMES.check(size + -size % math.lcm(factor, network.modulus))


def modify_ivector_period(network: Network, ivector_period: int) -> Network:
    """Returns `network` with each component node's first ReplaceIndex(d, t, 0) replaced by Round(d,
    ivector_period).
    """
    period = validate_integer("ivector_period", ivector_period, 1, limits.MAX_CHUNK_FRAMES)

    def replace_first_index(descriptor: de.Descriptor) -> de.Descriptor | None:
        if isinstance(descriptor, de.ReplaceIndex) and (descriptor.variable, descriptor.value) == (
            "t",
            0,
        ):
            return de.Round(descriptor.args, period)
        for index, arg in enumerate(descriptor.args):
            if replacement := replace_first_index(arg):
                return replace(
                    descriptor,
                    args=(*descriptor.args[:index], replacement, *descriptor.args[index + 1 :]),
                )
        return None

    nodes = dict(network.nodes)
    for name, node in network.nodes.items():
        if isinstance(node, ComponentNode):
            if replacement := replace_first_index(de.Append(tuple(de.get_terms(node.input)))):
                nodes[name] = replace(
                    node, input=replacement if replacement.args[1:] else replacement.args[0]
                )
    return replace(network, nodes=nodes)


def create_looped_requests(
    network: Network,
    chunk_size: int,
    frame_subsampling_factor: int,
    ivector_period: int,
    left_context_begin: int,
    right_context: int,
    num_sequences: int = 1,
    *,
    inputs: Sequence[str] = ("input",),
    outputs: Sequence[str] = ("output",),
) -> Requests:
    """Returns the requests for the first three chunks. The contexts include the network's own."""
    size = validate_integer("chunk_size", chunk_size, 1, limits.MAX_CHUNK_FRAMES)
    factor = validate_integer("frame_subsampling_factor", frame_subsampling_factor, 1)
    period = validate_integer("ivector_period", ivector_period, 1)
    begin = -validate_integer(
        "left_context_begin", left_context_begin, 0, limits.MAX_CONTEXT_FRAMES
    )
    right = validate_integer("right_context", right_context, 0, limits.MAX_CONTEXT_FRAMES)
    if size % factor or size % period:
        raise Error(
            f"chunk_size is {size}; expected a multiple of both frame_subsampling_factor, "
            f"{factor}, and ivector_period, {period}.",
            "Use get_chunk_size.",
        )

    def create_request(chunk_index: int) -> ComputationRequest:
        first = chunk_index * size + right if chunk_index else begin
        end = (chunk_index + 1) * size + right
        input_times = dict.fromkeys(inputs, np.arange(first, end))
        if VALIDITY_MASK in network.inputs:
            input_times[VALIDITY_MASK] = np.arange(first, end)
        if IVECTOR in network.inputs:  # Each multiple of the period is supplied once.
            first_ivector_time = first + -first % period if chunk_index else first - first % period
            input_times[IVECTOR] = np.arange(first_ivector_time, end, period)
        output_times = np.arange(chunk_index * size, (chunk_index + 1) * size, factor)
        return ComputationRequest(input_times, dict.fromkeys(outputs, output_times), num_sequences)

    return create_request(0), create_request(1), create_request(2)


def create_looped_requests_simple(
    network: Network,
    chunk_size: int,
    frame_subsampling_factor: int,
    ivector_period: int,
    extra_left_context_begin: int = 0,
    extra_right_context: int = 0,
    num_sequences: int = 1,
) -> Requests:
    """Returns the first three requests, adding the extra contexts to the network's."""
    left, right = get_context(network)
    left += validate_integer("extra_left_context_begin", extra_left_context_begin, 0)
    right += validate_integer("extra_right_context", extra_right_context, 0)
    return create_looped_requests(
        network, chunk_size, frame_subsampling_factor, ivector_period, left, right, num_sequences
    )
