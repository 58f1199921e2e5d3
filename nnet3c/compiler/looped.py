"""The compiler's driver, from three requests to a looped Program."""

from collections.abc import Iterable

import numpy as np

from nnet3c.compiler.codegen import generate_program
from nnet3c.compiler.dependencies import find_dependencies, is_far_pooling
from nnet3c.compiler.graph import Graph
from nnet3c.compiler.loop_detection import find_loop
from nnet3c.compiler.lowering import lower_network
from nnet3c.compiler.passes import (
    PASSES,
    REUSE_BUFFERS,
    ZERO_STATE,
    run_passes,
    validate_pass_names,
)
from nnet3c.compiler.program import Program
from nnet3c.compiler.requests import ComputationRequest
from nnet3c.compiler.verifier import ProgramError, check_program
from nnet3c.compiler.zero_state import start_from_zeros
from nnet3c.errors import Error
from nnet3c.network import Network
from nnet3c.network.network import require_name


def compile_looped(
    network: Network,
    request1: ComputationRequest,
    request2: ComputationRequest,
    request3: ComputationRequest,
    passes: Iterable[str] = PASSES,
    check: bool = False,
) -> Program:
    """Compiles the first chunk, `request1`, and the periodic chunks that the other two define.

    With `check`, a Program is generated and verified after every pass.
    """
    passes = validate_pass_names(passes)
    shift = _get_chunk_shift(network, request1, request2, request3)
    dependencies = find_dependencies(network, request1.outputs, lookahead=0)
    if any(is_far_pooling(network, vertex.node) for vertex in dependencies.vertices.values()):
        # An upper bound on the future frames that are supplied when a window is pooled.
        times = np.concatenate([*request1.inputs.values(), *request1.outputs.values()])
        lookahead = int(np.ptp(times)) + shift + 2 * dependencies.max_path_offset
        dependencies = find_dependencies(network, request1.outputs, lookahead)

    def compile_graph(graph: Graph) -> Program:
        unrolled, loop = find_loop(dependencies, graph, request1, request2, shift)
        if ZERO_STATE in passes:
            unrolled, loop = start_from_zeros(unrolled, loop)
        return generate_program(unrolled, loop, REUSE_BUFFERS in passes)

    for name, graph in run_passes(lower_network(dependencies), passes):
        if check:
            try:
                check_program(compile_graph(graph))
            except ProgramError as error:
                raise ProgramError(f"after {name}: {error}") from None
    return compile_graph(graph)


def _get_chunk_shift(
    network: Network,
    first: ComputationRequest,
    second: ComputationRequest,
    third: ComputationRequest,
) -> int:
    """Validates the three requests, and returns the time shift from one chunk to the next."""
    remedy = "Create the requests with create_looped_requests, or shift the second with .shifted()."
    for name in first.inputs:
        require_name(name, network.inputs, "input node")
    for number, request in ((2, second), (3, third)):
        if (request.inputs.keys(), request.outputs.keys()) != (
            first.inputs.keys(),
            first.outputs.keys(),
        ):
            raise Error(
                f"request{number} has inputs {list(request.inputs)} and outputs "
                f"{list(request.outputs)}; expected the same inputs and outputs as request1, "
                f"{list(first.inputs)} and {list(first.outputs)}.",
                remedy,
            )
    pairs = ((times, third.outputs[name]) for name, times in second.outputs.items())
    shift = next(
        (
            int(third_times[0] - second_times[0])
            for second_times, third_times in pairs
            if len(second_times) and len(third_times)
        ),
        0,
    )
    if shift <= 0 or second.shifted(shift) != third:
        raise Error(
            "request3 is not request2 shifted to a later time, or has no output frames.", remedy
        )
    for request, next_request in ((first, second), (second, third)):
        for earlier, later in (
            (request.inputs, next_request.inputs),
            (request.outputs, next_request.outputs),
        ):
            for name, times in earlier.items():
                if len(times) and len(later[name]) and later[name][0] <= times[-1]:
                    raise Error(
                        f"The times of {name} overlap: one request ends at t={times[-1]}, "
                        f"and the next starts at t={later[name][0]}.",
                        remedy,
                    )
    return shift
