"""The instructions of a Program, and the chunks that contain them.

There is one kind of instruction. It applies a kernel to a list of rows, and has an address for
every row that it writes or reads. So taps, convolution patches, subsampling, carried state and
absent optional inputs all need no copies, and no code of their own in a back end.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.network import expressions as ex

NO_TIME = np.iinfo(np.int32).min
"""The time of an absent read."""


class Space(IntEnum):
    """The address space of an offset. Offsets and sizes are in floats."""

    ZEROS = 0
    SLOT = 1
    """The stream's persistent memory: its newest inputs and its carried state."""
    SCRATCH = 2
    """Temporary memory for one stream, which is undefined between chunks."""
    OUTPUT = 3
    FIRST_RING = 4
    """Space FIRST_RING + i is Program.rings[i]."""


@dataclass(frozen=True, eq=False)
class Operand(ex.Leaf):
    """The data of `Instruction.reads[index]`."""

    index: int


@dataclass(frozen=True, eq=False)
class Kernel:
    """out[0:width] = expr, for one row. `expr` contains at most one MatMul."""

    name: str
    width: int
    expr: ex.Expr
    reads_features: bool = False
    """Whether the MatMul precedes every nonlinearity, where low precision causes the most error."""

    @property
    def is_carry(self) -> bool:
        """Whether this is a shared kernel that copies rows to the slot for later chunks."""
        return not self.name

    @cached_property
    def matmul(self) -> ex.MatMul | None:
        return next(iter(ex.find_instances(self.expr, ex.MatMul)), None)

    @property
    def taps(self) -> list[int]:
        """The operand indexes that the MatMul reads, in order."""
        args = self.matmul.args if self.matmul else ()
        return [tap.index for tap in args if isinstance(tap, Operand)]

    @property
    def multiply_add_count(self) -> int:
        """The number of multiply-adds in the MatMul, for one row."""
        return sum(weights.size for weights in self.matmul.weights) if self.matmul else 0


@dataclass(frozen=True, eq=False)
class Access:
    """`width` floats at each [frame, position], and the value, times and columns that they hold."""

    spaces: Ints
    offsets: Ints
    width: int
    value: str
    times: Ints
    columns: Ints
    """The value's first column, for each position."""


@dataclass(frozen=True, eq=False)
class Instruction:
    """Applies a kernel at every frame and position of `out`. No read overlaps what it writes."""

    kernel: int
    out: Access
    reads: tuple[Access, ...]

    @property
    def row_count(self) -> int:
        return self.out.offsets.size


@dataclass(frozen=True, eq=False)
class Port:
    """The rows of an input in the slot, or of an output in the output space."""

    value: str
    offset: int
    dim: int
    times: Ints

    @property
    def end(self) -> int:
        return self.offset + len(self.times) * self.dim


@dataclass(frozen=True, eq=False)
class Chunk:
    inputs: Mapping[str, Port]
    instructions: tuple[Instruction, ...]
    outputs: Mapping[str, Port]
    scratch_size: int

    @property
    def output_size(self) -> int:
        return max(port.end for port in self.outputs.values())
