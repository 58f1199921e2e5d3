"""Rewrites a chunk's scratch layout, so that all of its state is stored by one launch."""

from dataclasses import replace

from nnet3c.compiler.instructions import Access, Chunk, Instruction, Space
from nnet3c.compiler.memory import align_size
from nnet3c.compiler.program import Program


def defer_state_stores(program: Program, chunk: Chunk) -> Chunk:
    """Gives each value its own scratch, and then moves every state store to the end.

    Invariant: equal results, since nothing in a chunk reads a value after its state is stored.
    """
    spans: dict[str, tuple[int, int]] = {}
    for out in (instruction.out for instruction in chunk.instructions):
        offsets = out.offsets[out.spaces == Space.SCRATCH]
        if len(offsets):
            start, end = int(offsets.min()), int(offsets.max()) + out.width
            known_start, known_end = spans.get(out.value, (start, end))
            spans[out.value] = min(start, known_start), max(end, known_end)
    shifts, scratch_size = {}, 0
    for value, (start, end) in spans.items():
        shifts[value] = scratch_size - start
        scratch_size += align_size(end - start)

    def move_access(access: Access) -> Access:
        shift = shifts.get(access.value, 0) * (access.spaces == Space.SCRATCH)
        return replace(access, offsets=access.offsets + shift)

    ordered = sorted(chunk.instructions, key=lambda i: program.kernels[i.kernel].is_carry)
    instructions = tuple(
        Instruction(i.kernel, move_access(i.out), tuple(map(move_access, i.reads))) for i in ordered
    )
    return replace(chunk, instructions=instructions, scratch_size=scratch_size)
