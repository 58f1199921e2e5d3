"""Pickling for large immutable objects that a process pool receives with every task."""

import os
import pickle
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

CACHED_OBJECT_COUNT = 4

type ConstructorCall = tuple[Callable[..., Any], tuple[Any, ...]]


class Picklable(ABC):
    """A process that unpickles the same object repeatedly constructs it only once."""

    @abstractmethod
    def _get_constructor_call(self) -> ConstructorCall:
        """Returns a function and its picklable arguments, which construct an equivalent object."""

    @cached_property
    def _object_id(self) -> uuid.UUID:
        return uuid.uuid4()

    def __reduce__(self) -> ConstructorCall:
        # The inner pickle is opaque to the outer one, so a cache hit does not parse it.
        payload = pickle.dumps(self._get_constructor_call(), pickle.HIGHEST_PROTOCOL)
        return _unpickle_object, (self._object_id, payload)


def _unpickle_object(object_id: uuid.UUID, payload: bytes) -> object:
    entry = _get_cache_entry(object_id, os.getpid())
    if not entry:
        constructor, arguments = pickle.loads(payload)
        entry.append(constructor(*arguments))
        entry[0]._object_id = object_id
    return entry[0]


@lru_cache(CACHED_OBJECT_COUNT)
def _get_cache_entry(_object_id: uuid.UUID, _process_id: int) -> list[Picklable]:
    """Returns the list that holds the object once it is constructed.

    The process id is in the key because a forked process lacks the threads of its parent's objects.
    """
    return []
