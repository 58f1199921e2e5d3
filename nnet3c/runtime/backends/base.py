"""The interface of a back end."""

from abc import ABC, abstractmethod

import numpy as np

from nnet3c.runtime.backends.slot_group import SlotSelector
from nnet3c.runtime.layout import Layout
from nnet3c.runtime.memory import HOST_MEMORY, Memory, Slab


class Backend(ABC):
    """Executes a Program on slots."""

    dtype: type[np.floating] = np.float32
    """The type of the numbers in a slot."""
    memory: Memory = HOST_MEMORY

    @abstractmethod
    def bind_slab(self, layout: Layout, slab: Slab) -> SlotSelector:
        """Builds the code and data for `layout`, so that selecting slots compiles nothing."""
