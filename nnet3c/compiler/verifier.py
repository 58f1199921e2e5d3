"""Checks a Program without running its arithmetic.

Execution is symbolic: each float of memory holds a label of its value, time and column. The
program is well formed if, through the prologue and every distinct iteration of the loop,

- each access lies inside its space, and only the slot, scratch and the output are written;
- each read finds exactly the labels that it declares, or zeros if it is absent;
- no instruction writes a float twice, or one that it reads;
- each output is written in full, and nothing depends on what scratch held before the chunk.

Labels advance in time with each iteration, which detects a loop that is not truly periodic.
"""

from collections.abc import Iterator

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.compiler.instructions import NO_TIME, Access, Chunk, Instruction, Operand, Port, Space
from nnet3c.compiler.program import Program
from nnet3c.network import expressions as ex

UNSET, ZERO = -1, -2


class ProgramError(AssertionError):
    """The compiler generated an invalid program. No input should be able to cause this."""


def _iterate_chunks(program: Program) -> Iterator[tuple[Chunk, int]]:
    """Yields (chunk, iteration) for the prologue and for two iterations beyond the ring period."""
    yield from ((chunk, 0) for chunk in program.prologue)
    for iteration in range(program.ring_period + 2):
        yield from ((chunk, iteration) for chunk in program.steady_state)


def check_program(program: Program) -> None:
    """Raises a ProgramError unless `program` is well formed."""
    verifier = _Verifier(program)
    for number, (chunk, iteration) in enumerate(_iterate_chunks(program), 1):
        try:
            verifier.check_chunk(chunk, iteration)
        except ProgramError as error:
            raise ProgramError(f"chunk {number}: {error}") from None


class _Verifier:
    def __init__(self, program: Program) -> None:
        self.program = program
        _, self.slot_start, self.scratch_start, self.output_start = program.space_starts
        self.memory = np.full(
            self.output_start + max(chunk.output_size for chunk in program.chunks), UNSET
        )
        self.memory[: program.zeros_size] = ZERO
        self.value_ids: dict[str, int] = {}
        self.iteration = 0
        for access in program.zeroed:
            addresses, labels = self.expand_access(access, program.chunks[0])
            self.memory[addresses] = labels

    def encode_labels(self, value: str, times: Ints, columns: Ints) -> Ints:
        time_shift = (
            0 if value in self.program.fixed_values else self.iteration * self.program.loop_frames
        )
        value_id = self.value_ids.setdefault(value, len(self.value_ids))
        labels = (value_id << 44) + ((times.astype(np.int64) + time_shift + 2**25) << 18) + columns
        return np.where(times == NO_TIME, ZERO, labels)

    def encode_port_labels(self, port: Port) -> Ints:
        return self.encode_labels(port.value, port.times[:, None], np.arange(port.dim)).ravel()

    def expand_access(self, access: Access, chunk: Chunk) -> tuple[Ints, Ints]:
        """Returns the address and the label of every float of `access`."""
        program = self.program
        sizes = [program.zeros_size, program.slot_size, chunk.scratch_size, chunk.output_size]
        space_sizes = np.array(sizes + [ring.size for ring in program.rings])[access.spaces]
        if np.any((access.offsets < 0) | (access.offsets + access.width > space_sizes)):
            raise ProgramError(f"An access to {access.value} lies outside its space.")
        column_offsets = np.arange(access.width)
        labels = self.encode_labels(
            access.value, access.times[..., None], access.columns[:, None] + column_offsets
        )
        return program.compute_addresses(access, self.iteration)[..., None] + column_offsets, labels

    def check_chunk(self, chunk: Chunk, iteration: int) -> None:
        self.iteration = iteration
        self.memory[self.scratch_start :] = UNSET
        for port in chunk.inputs.values():
            self.memory[self.slot_start :][port.offset : port.end] = self.encode_port_labels(port)
        for instruction in chunk.instructions:
            self.check_widths(instruction)
            self.execute_instruction(instruction, chunk)
        for name, port in chunk.outputs.items():
            actual = self.memory[self.output_start :][port.offset : port.end]
            if not np.array_equal(actual, self.encode_port_labels(port)):
                raise ProgramError(f"The output {name} is not written in full.")

    def check_widths(self, instruction: Instruction) -> None:
        kernel = self.program.kernels[instruction.kernel]
        out = instruction.out
        expected = {
            operand.index: operand.width for operand in ex.find_instances(kernel.expr, Operand)
        }
        actual = {index: read.width for index, read in enumerate(instruction.reads)}
        if actual != expected:
            raise ProgramError(
                f"The reads of {out.value} have widths {actual}; expected {expected}."
            )
        if kernel.width != out.width or kernel.expr.width not in (1, kernel.width):
            raise ProgramError(
                f"{out.value} has width {out.width}, but its kernel has width {kernel.width} "
                f"and an expression of width {kernel.expr.width}."
            )

    def execute_instruction(self, instruction: Instruction, chunk: Chunk) -> None:
        name = instruction.out.value
        output_addresses, labels = self.expand_access(instruction.out, chunk)
        if np.any(instruction.out.spaces == Space.ZEROS):
            raise ProgramError(f"{name} is written to the read-only space of zeros.")
        # Marking the destination first makes any overlap with a read show as a wrong read.
        marks = ZERO - 1 - np.arange(output_addresses.size).reshape(output_addresses.shape)
        self.memory[output_addresses] = marks
        if not np.array_equal(self.memory[output_addresses], marks):
            raise ProgramError(f"{name} writes one address twice.")
        for read in instruction.reads:
            addresses, expected = self.expand_access(read, chunk)
            mismatches = np.argwhere(self.memory[addresses] != expected)
            if len(mismatches):
                t = read.times[tuple(mismatches[0][:2])]
                raise ProgramError(
                    f"{name} reads {read.value}(t={t}), which is not at that address."
                )
        self.memory[output_addresses] = labels
