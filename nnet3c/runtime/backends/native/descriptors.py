"""The data structures that the linker writes and the generated driver reads.

Every field is an int64. Sizes and offsets are in bytes.
"""

from typing import NamedTuple

from nnet3c.runtime.backends.native.ir import FunctionBuilder, Value

SPACE_BITS = 24
"""An address table's entry is (offset << SPACE_BITS) | space."""
SPACE_MASK = 2**SPACE_BITS - 1
JOB_BYTES = 24
"""A job is a stream's slot address, output address and loop iteration."""
SPACE_BYTES = 24
"""A stream's view of a space is its start address after rotation, its end address and its size."""
TASK_BYTES = 24
"""A task is its first and end offsets in `instructions`, and the number of tasks to wait for."""
RING_BYTES = 32
"""A ring is its start, its step, its period minus 1, and its size."""
TILE_BYTES = 24
"""A tile is its function for a full panel, its function for the last panel, and its row count."""


class ChunkDescriptor(NamedTuple):
    instructions: int
    tasks: int
    task_count: int
    instruction_bytes: int
    group_size: int
    """The maximum number of streams that execute the chunk together."""
    zeros: int
    scratch_bytes: int
    rings: int
    ring_count: int
    table_offset: int
    """This offset and the next two are in worker memory, which starts with the space views."""
    staging_offset: int
    scratch_offset: int


class InstructionDescriptor(NamedTuple):
    table: int = 0
    table_bytes: int = 0
    has_ring_entries: int = 0
    parameters: int = 0
    rowwise_function: int = 0
    """The kernel, if it has no MatMul. The remaining fields describe a MatMul."""
    stride: int = 0
    staging_function: int = 0
    inputs_offset: int = 0
    block_bytes: int = 0
    """The size of the part of the table that is staged at a time."""
    tiles: int = 0
    """Element i is the tile to use when i + 1 rows remain. The last also serves for more rows."""
    tile_count: int = 0
    max_tile_rows: int = 0
    depths: int = 0
    first_panel: int = 0
    end_panel: int = 0
    last_panel: int = 0
    panel_bytes: int = 0
    panel_row_bytes: int = 0
    step_bytes: int = 0
    is_reversed: int = 0
    """Whether the panels run from the last to the first."""


INSTRUCTION_BYTES = 8 * len(InstructionDescriptor._fields)
_POINTER_FIELDS = {
    "instructions",
    "tasks",
    "zeros",
    "rings",
    "table",
    "parameters",
    "rowwise_function",
    "staging_function",
    "tiles",
    "depths",
}


class DescriptorReader:
    """Emits a load from the descriptor at `pointer` for each attribute access."""

    def __init__(
        self,
        builder: FunctionBuilder,
        pointer: Value,
        descriptor_type: type[ChunkDescriptor | InstructionDescriptor],
    ) -> None:
        self._builder, self._pointer = builder, pointer
        self._field_names = descriptor_type._fields

    def __getattr__(self, name: str) -> Value:
        llvm_type = "ptr" if name in _POINTER_FIELDS else "i64"
        return self._builder.load(llvm_type, self._pointer, 8 * self._field_names.index(name))
