"""The arrays that the search works in: those of a stream, and those of a thread."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.decoder.arc_lists import ArcListCache
from nnet3c.decoder.lookahead import CACHE_ENTRY, TOKEN
from nnet3c.decoder.raw_lattice import LINK_COUNT, NODE, NODE_COUNT, RawLattice
from nnet3c.jit import Array
from nnet3c.lattice.pruned_lattice import LINK
from nnet3c.lm.grammar_fst import LOOKAHEAD

CACHE_SIZE = 1 << 17
CANDIDATE = np.dtype(
    [("source", "<i4"), ("arc", "<i4"), ("score", "<f4"), ("lookahead", LOOKAHEAD)]
)
"""An emitting `arc` of the previous frame's token `source`, and its look-ahead if known."""
SUCCESS, SCRATCH_FULL, TOKENS_FULL, LATTICE_FULL, NO_PATH = range(5)
"""The status codes of `decode_frames`."""


class PruningOptions(NamedTuple):
    beam: float
    lattice_beam: float
    min_active: int
    max_active: int
    beam_delta: float = 0.5


class SearchState(NamedTuple):
    """All that a stream keeps between frames. Zeroing `lattice.counts` starts an utterance."""

    tokens: Array
    """The first `lattice.counts[TOKEN_COUNT]` elements are the active tokens."""
    lattice: RawLattice

    @staticmethod
    def from_capacity(link_capacity: int) -> SearchState:
        nodes, links = np.empty(link_capacity, NODE), np.empty(link_capacity, LINK)
        lattice = RawLattice(nodes, links, np.zeros(4, np.int64))
        return SearchState(np.empty(link_capacity // 4, TOKEN), lattice)

    def grow_tokens(self) -> SearchState:
        return self._replace(tokens=_grow_array(self.tokens, len(self.tokens)))

    def grow_lattice(self) -> SearchState:
        nodes, links, counts = self.lattice
        nodes = _grow_array(nodes, counts[NODE_COUNT])
        links = _grow_array(links, counts[LINK_COUNT])
        return self._replace(lattice=RawLattice(nodes, links, counts))


def _grow_array(array: Array, used_count: int) -> Array:
    grown = np.empty(len(array) + len(array) // 2 + 1, array.dtype)
    # NumPy copies bytes much faster than records.
    grown[:used_count].view(np.uint8)[:] = array[:used_count].view(np.uint8)
    return grown


class Scratch(NamedTuple):
    """The work arrays of one thread, for one graph and any of its grammars.

    Contents left by an earlier call never change a result.
    """

    tokens: Array
    survivors: Ints
    """The indexes of the previous frame's tokens that are within the cutoff."""
    candidates: Array
    queue: Ints
    """The indexes of the tokens whose epsilon arcs are to be followed."""
    costs: Floats
    hash_table: Ints
    """Maps a token's states to its serial number. The last element is the frame's first number."""
    lookahead_cache: Array
    arc_lists: ArcListCache

    @staticmethod
    def from_capacity(token_capacity: int, cache_size: int = CACHE_SIZE) -> Scratch:
        """Both arguments must be powers of two."""
        return Scratch(
            np.empty(token_capacity, TOKEN),
            np.empty(token_capacity + 1, np.int32),
            np.empty(token_capacity, CANDIDATE),
            np.empty(2 * token_capacity, np.int32),
            np.empty(token_capacity),
            np.zeros(2 * token_capacity + 1, np.int32),
            np.zeros(cache_size, CACHE_ENTRY),
            ArcListCache.from_slot_count(cache_size),
        )


STATE_PROTOTYPE = SearchState.from_capacity(0)
SCRATCH_PROTOTYPE = Scratch.from_capacity(1, 1)
