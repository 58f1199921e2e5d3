"""The word lattice as arrays, and its conversion to Kaldi's text format."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nnet3c.arrays import Ints

ARC = np.dtype(
    [(field, "<i4") for field in ("source", "target", "word", "start_frame", "end_frame")]
    + [("id_offset", "<i8"), ("graph_cost", "<f8"), ("acoustic_cost", "<f8")],
    align=True,
)
"""Kernels take a lattice as an array of these arcs and an int32 array of transition ids.

Nodes are numbered topologically from the start node 0 to the only final node, and arcs are sorted
by target. An arc has one transition id for each of its frames, from index `id_offset` on.
"""
TIMED_LABEL = np.dtype(
    [("label", "<i8"), ("start_frame", "<f8"), ("end_frame", "<f8"), ("confidence", "<f8")]
)
"""A word or a phone of a result. Times that are averages over paths can be fractional."""


@dataclass(frozen=True, eq=False, repr=False)
class Lattice:
    """A word-aligned lattice with one path for each word sequence."""

    arcs: NDArray[np.void]
    transition_ids: Ints
    acoustic_scale: float
    """The factor that is already applied to the arcs' acoustic costs."""


def create_linear_lattice(words: Ints, word_frames: Ints, frame_count: int) -> NDArray[np.void]:
    """Returns the arcs, without costs, of the path that outputs `words[i]` at `word_frames[i]`."""
    arcs = np.zeros(len(words) + 1, ARC)
    arcs["source"] = np.arange(len(arcs))
    arcs["target"] = arcs["source"] + 1
    arcs["word"][1:] = words
    arcs["start_frame"][1:] = arcs["id_offset"][1:] = arcs["end_frame"][:-1] = word_frames
    arcs["end_frame"][-1] = frame_count
    return arcs


def format_kaldi_lattice(key: str, lattices: Iterable[Lattice]) -> Iterator[str]:
    """Yields the lines of one CompactLattice archive entry: the concatenation of `lattices`."""
    yield f"{key} \n"
    first_node = 0
    for lattice in lattices:
        for source, target, word, graph_cost, acoustic_cost, ids in sorted(_unpack_arcs(lattice)):
            costs = f"{graph_cost:.7g},{acoustic_cost / lattice.acoustic_scale:.7g}"
            alignment = "_".join(map(str, ids))
            yield f"{source + first_node}\t{target + first_node}\t{word}\t{costs},{alignment}\n"
        first_node += int(lattice.arcs["target"][-1])
    yield f"{first_node}\t0,0,\n\n"


def _unpack_arcs(lattice: Lattice) -> Iterator[tuple[int, int, int, float, float, list[int]]]:
    """Yields (source, target, word, graph cost, acoustic cost, transition ids) for each arc."""
    for source, target, word, start, end, offset, graph, acoustic in lattice.arcs.tolist():
        transition_ids = lattice.transition_ids[offset : offset + end - start].tolist()
        yield source, target, word, graph, acoustic, transition_ids
