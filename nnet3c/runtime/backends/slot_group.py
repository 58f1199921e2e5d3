"""The interface through which a back end executes one push for a group of slots."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nnet3c.arrays import Floats, Ints
from nnet3c.runtime.chunk_schedule import (
    Counts,
    PushRequest,
    StepExecutor,
    count_steps,
    schedule_step,
)
from nnet3c.runtime.layout import Layout


class SlotGroup(ABC):
    slots: Counts
    """One index, or an array of them."""

    @abstractmethod
    def execute_push(
        self, request: PushRequest, sources: list[Floats | None], out: Floats, chunk_count: int
    ) -> None:
        """Executes every step of `request`, in which no slot runs more than `chunk_count` chunks.

        `sources` has the matrices that `schedule_step` describes. `out` is contiguous.
        """

    def disable_thread_pool(self) -> None:  # noqa: B027 - most back ends have no pool
        """Makes `execute_push` use only the calling thread, for a caller that has its own pool."""


type SlotSelector = Callable[[int | Ints], SlotGroup]


def interpret_push(
    layout: Layout, executor: StepExecutor, request: PushRequest, sources: Sequence[Any]
) -> None:
    """Evaluates the schedule in Python, for a back end that has not compiled it."""
    for step in range(count_steps(layout, request)):
        schedule_step(layout, executor, request, sources, step)


def group_by_chunk(is_due: Ints, chunk_indexes: Ints) -> Iterator[tuple[int, Ints]]:
    """Yields each chunk index that is due, with the positions of its slots in the group."""
    positions = is_due.nonzero()[0]
    while len(positions):
        indexes = chunk_indexes[positions]
        is_same = indexes == indexes[0]
        yield int(indexes[0]), positions[is_same]
        positions = positions[~is_same]
