"""Times each layer of a program's loop."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nnet3c.compiler import Program
from nnet3c.runtime.precision import Precision


@dataclass(frozen=True, slots=True)
class LayerProfile:
    """A layer's cost for one chunk of one stream."""

    name: str
    kernel: str
    row_count: int
    multiply_add_count: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Profile:
    layers: list[LayerProfile]
    total: LayerProfile
    peak_gflops: float


def profile_program(
    program: Program, precision: Precision, thread_count: int, seconds: float = 0.5
) -> Profile:
    """Times each layer for about `seconds`, inside complete chunks so that caching is realistic."""
    from nnet3c.runtime.backends.native import measure  # noqa: PLC0415 - loads LLVM

    instructions = [i for chunk in program.steady_state for i in chunk.instructions]
    times, descriptions, total_seconds = measure.time_instructions(
        program, precision, thread_count, seconds
    )
    indexes_by_kernel: dict[int, list[int]] = defaultdict(list)
    for index, instruction in enumerate(instructions):
        is_state_store = program.kernels[instruction.kernel].is_carry
        indexes_by_kernel[-1 if is_state_store else instruction.kernel].append(index)
    loop_length = len(program.steady_state)
    layers = []
    for kernel_index, indexes in sorted(indexes_by_kernel.items(), key=lambda item: item[0] < 0):
        row_count = sum(instructions[index].row_count for index in indexes) // loop_length
        layer_seconds = max(float(np.sum(times[indexes])) / loop_length, 1e-9)
        if kernel_index < 0:
            layers.append(LayerProfile("(carried state)", "copies", row_count, 0, layer_seconds))
        else:
            name = program.kernels[kernel_index].name
            row_cost = program.kernels[kernel_index].multiply_add_count
            layers.append(
                LayerProfile(
                    name, descriptions[kernel_index], row_count, row_count * row_cost, layer_seconds
                )
            )
    multiply_add_count = sum(layer.multiply_add_count for layer in layers)
    return Profile(
        layers,
        LayerProfile("whole chunk", "", 0, multiply_add_count, total_seconds / loop_length),
        measure.measure_peak_gflops(),
    )
