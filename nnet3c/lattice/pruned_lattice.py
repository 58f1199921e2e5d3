"""The state-level lattice of a finished utterance, as the search passes it to determinisation."""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.jit import Array

LINK = np.dtype(
    [(field, "<i4") for field in ("source", "target", "transition_id", "word")]
    + [("graph_cost", "<f4"), ("acoustic_cost", "<f4")]
)
BOUNDARY_LABEL = -1
"""The word on the links that leave the initial node or enter the final node."""


class PrunedLattice(NamedTuple):
    """The paths within `beam` of the best one. Node 0 is the start; node `len(depths)` is final."""

    links: Array
    link_slacks: Floats
    """For each link: the cost of its target through that link, minus the target's best cost."""
    extra_costs: Floats
    """For each node but the final one: the cost of its best path, minus the lowest such cost."""
    depths: Ints
    """For each node but the final one: the topological sort key `frame << 32 | epsilon_depth`."""
    beam: float
