"""A binary min-heap of (priority, item) entries in an array. Ties go to the lowest item.

Entries start at index 1, and the item at index 0 is their count. Callers check the capacity.
"""

import numpy as np

from nnet3c.jit import Array, Record, jit_allocating, jit_inline, jit_internal, to_int64

_ENTRY = np.dtype([("priority", "<f8"), ("item", "<i8")])


@jit_allocating
def create_heap(capacity: int) -> Array:
    heap = np.empty(capacity + 1, _ENTRY)
    heap[0]["item"] = 0
    return heap


@jit_inline
def peek_priority(heap: Array) -> float:
    """Returns the lowest priority, or infinity if `heap` is empty."""
    return float(heap[1]["priority"]) if heap[0]["item"] else np.inf


@jit_inline
def _precedes(entry: Record, priority: float, item: int) -> bool:
    is_tie = entry["priority"] == priority
    return bool(entry["item"] < item if is_tie else entry["priority"] < priority)


@jit_internal
def push_item(heap: Array, priority: float, item: int) -> None:
    heap[0]["item"] += 1
    index = heap[0]["item"]
    while index > 1 and not _precedes(heap[index >> 1], priority, item):
        heap[index] = heap[index >> 1]
        index >>= 1
    heap[index]["priority"], heap[index]["item"] = priority, item


@jit_internal
def pop_item(heap: Array) -> int:
    """Removes and returns the item with the lowest priority, or returns -1 if there is none."""
    count = heap[0]["item"]
    if not count:
        return -1
    heap[0]["item"] -= 1
    item, last = heap[1]["item"], heap[count]
    index = 1
    while 2 * index < count:
        child = 2 * index
        child += _precedes(heap[child + 1], heap[child]["priority"], heap[child]["item"])
        if not _precedes(heap[child], last["priority"], last["item"]):
            break
        heap[index] = heap[child]
        index = child
    heap[index] = last
    return to_int64(item)
