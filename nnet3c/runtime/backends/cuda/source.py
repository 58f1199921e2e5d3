"""A module of CUDA source. Nothing in it comes from a user but numbers."""

from importlib.resources import files
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.compiler.instructions import Access, Space
from nnet3c.compiler.program import Program

NVRTC_OPTIONS = ("--std=c++17",)
WARP_SIZE = 32
BLOCK_SIZE = 256


class KernelCode(NamedTuple):
    """A kernel's name, and its flat grid, which grows with the number of streams."""

    name: str
    block_size: int
    threads_per_stream: int


class Module:
    """Equal kernels share one definition, so layers of the same shape are compiled once."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, int], str] = {}

    def add_kernel(self, prefix: str, block_size: int, lines: list[str]) -> str:
        """Returns the kernel's name."""
        return self._names.setdefault(("\n".join(lines), block_size), f"{prefix}{len(self._names)}")

    def __str__(self) -> str:
        kernels = (
            f"KERNEL({name}, {block_size}) {{\n{body}\n}}\n"
            for (body, block_size), name in self._names.items()
        )
        return "\n".join([(files(__package__) / "prelude.cuh").read_text(), *kernels])


def encode_entries(program: Program, access: Access, row_count: int) -> Ints:
    """Returns the `Entry` of each row of `access`, as [row, position, field]."""
    fixed_spaces = [(0, space, 2**31, 1) for space in range(Space.FIRST_RING)]
    rings = [(ring.start, Space.SLOT, ring.step, ring.size // ring.step) for ring in program.rings]
    start, space, step_size, period = np.array(fixed_spaces + rings).T[:, access.spaces]
    step, offset = np.divmod(access.offsets, step_size)
    fields = start + offset, step << 2 | space, period - 1, step_size * (period > 1)
    return np.stack(fields, axis=-1).astype(np.int32).reshape(row_count, -1, 4)


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def format_float(value: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return f"({single!s}f)" if np.isfinite(single) else f"__uint_as_float({single.view('u4')}u)"


def emit_unrolled_loop(index: str, count: int, body: list[str]) -> list[str]:
    header = f"for (int {index} = 0; {index} < {count}; ++{index})"
    return ["#pragma unroll", *emit_block(header, body)]


def emit_block(header: str, body: list[str]) -> list[str]:
    return [f"{header} {{".lstrip(), *(f"  {line}" for line in body), "}"]
