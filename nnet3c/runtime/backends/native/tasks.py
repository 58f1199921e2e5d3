"""Splits a chunk's instructions into tasks for several threads."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nnet3c.runtime.backends.native.descriptors import INSTRUCTION_BYTES, InstructionDescriptor


class Task(NamedTuple):
    """The instructions between two byte offsets, which run after `prerequisite_count` tasks."""

    start: int
    end: int
    prerequisite_count: int


def _partition_range(length: int, part_count: int) -> Iterator[tuple[int, int]]:
    return pairwise(np.linspace(0, length, part_count + 1).round().astype(int).tolist())


def split_instruction(
    matmul: InstructionDescriptor, shard_count: int
) -> list[InstructionDescriptor]:
    """Splits `matmul` by panels, so that each thread fetches its own weights, or else by rows."""
    if shard_count < 2:
        return [matmul]
    matmul = matmul._replace(is_reversed=0)  # Each thread has its own cache.
    stride, panel_count = matmul.stride, matmul.end_panel
    row_count = matmul.table_bytes // stride
    tiles_per_shard = row_count // (shard_count * matmul.max_tile_rows)
    if tiles_per_shard >= (1 if panel_count < shard_count else 8):
        return [
            matmul._replace(table=matmul.table + start * stride, table_bytes=(end - start) * stride)
            for start, end in _partition_range(row_count, shard_count)
        ]
    return [
        matmul._replace(first_panel=start, end_panel=end)
        for start, end in _partition_range(panel_count, min(shard_count, panel_count))
    ]


def create_tasks(
    stages: list[list[InstructionDescriptor]],
) -> tuple[list[InstructionDescriptor], list[Task]]:
    """Returns the flattened `stages`, each of which is one instruction's shards, and their tasks.

    The shards of one instruction run concurrently. Consecutive unsplit instructions form one task.
    """
    instructions: list[InstructionDescriptor] = []
    tasks: list[Task] = []
    was_serial = False
    for shards in stages:
        prerequisite_count = len(tasks)
        is_serial = len(shards) == 1
        for shard in shards:
            start = INSTRUCTION_BYTES * len(instructions)
            end = start + INSTRUCTION_BYTES
            instructions.append(shard)
            if was_serial and is_serial:
                tasks[-1] = tasks[-1]._replace(end=end)
            else:
                tasks.append(Task(start, end, prerequisite_count))
        was_serial = is_serial
    return instructions, tasks
