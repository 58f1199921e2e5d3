"""The beam search of a stream. Allocates and grows the arrays that the kernels use."""

import threading
from collections.abc import Sequence

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.decoder.best_path import BestPath
from nnet3c.decoder.endpoint_detection import NO_ENDPOINTS, EndpointDetector
from nnet3c.decoder.graph import Graph
from nnet3c.decoder.raw_lattice import FRAME_COUNT, LINK_COUNT
from nnet3c.decoder.search_kernels import (
    ENDPOINT,
    PATH_FULL,
    SEARCH_PROTOTYPE,
    WORKSPACE_PROTOTYPE,
    Search,
    Workspace,
    extract_lattice,
    search_scores,
)
from nnet3c.decoder.search_state import (
    LATTICE_FULL,
    SCRATCH_FULL,
    SUCCESS,
    TOKENS_FULL,
    PruningOptions,
    Scratch,
    SearchState,
)
from nnet3c.errors import Error
from nnet3c.kernel_state import StateHandle, count_array_bytes
from nnet3c.lattice.pruned_lattice import PrunedLattice
from nnet3c.lm.grammar_fst import Grammar

INITIAL_CAPACITY = 1 << 15
MAX_TOKEN_COUNT = 1 << 22
MAX_LINK_COUNT = 1 << 22
"""If more links survive pruning, the lattice beam is reduced for the rest of the utterance."""
_LATTICE_BEAM_DECAY = 0.7
_LINKS_PER_PATH_ROW = 32
_MAX_RETAINED_GROWTH = 3
_REBUILD_REMEDY = "build the graph again with Kaldi's mkgraph.sh."


class SearchSpace(threading.local):
    """A graph, and the calling thread's scratch for all searches in it."""

    def __init__(self, graph: Graph, pdf_ids: Ints) -> None:
        workspace = Workspace(graph, pdf_ids, Scratch.from_capacity(INITIAL_CAPACITY))
        self._handle = StateHandle(WORKSPACE_PROTOTYPE, workspace)
        self.address = self._handle.address

    def advance_searches(
        self, searches: Sequence["BeamSearch"], scores: Floats, row_ranges: Ints
    ) -> tuple[list[int], dict[int, Error]]:
        """Decodes the rows `row_ranges[i]` of `scores` in `searches[i]`. Overwrites `row_ranges`.

        `scores` are scaled log-likelihoods. Returns the indexes of the searches that are at an
        endpoint, and the error of each that failed.
        """
        addresses = np.array([search.address for search in searches])
        endpoint_indexes: list[int] = []
        errors: dict[int, Error] = {}
        index = 0
        while True:
            index, status = search_scores(self.address, addresses, scores, row_ranges, index)
            if status == SUCCESS:
                return endpoint_indexes, errors
            if status == ENDPOINT:
                endpoint_indexes.append(index)
                index += 1
                continue
            try:
                if status == SCRATCH_FULL:
                    self._grow_scratch()
                else:
                    searches[index].handle_status(status)
            except Error as error:
                errors[index] = error
                index += 1

    def _grow_scratch(self) -> None:
        workspace = self._handle.state
        capacity = 2 * len(workspace.scratch.tokens)
        if capacity > MAX_TOKEN_COUNT:
            raise _create_capacity_error("tokens", MAX_TOKEN_COUNT)
        self._handle.state = workspace._replace(scratch=Scratch.from_capacity(capacity))


def _create_capacity_error(element_name: str, capacity: int) -> Error:
    cause = (
        f"The search needs more than {capacity:,} {element_name}: "
        "the graph has an epsilon cycle, or too many states are active."
    )
    return Error(cause, f"Reduce `max_active`, or {_REBUILD_REMEDY}")


class BeamSearch:
    """Searches one utterance after another. Any thread may use it, one at a time."""

    def __init__(
        self,
        space: SearchSpace,
        grammar: Grammar,
        options: PruningOptions,
        detector: EndpointDetector = NO_ENDPOINTS,
    ) -> None:
        self._space = space
        self._initial_options = options
        self._handle = StateHandle(SEARCH_PROTOTYPE, self._create_search(grammar, detector))
        self.address = self._handle.address

    def _create_search(self, grammar: Grammar, detector: EndpointDetector) -> Search:
        state = SearchState.from_capacity(INITIAL_CAPACITY)
        best_path = BestPath.from_capacity(1 + INITIAL_CAPACITY // _LINKS_PER_PATH_ROW)
        return Search(grammar, self._initial_options, detector, state, best_path)

    @property
    def grammar(self) -> Grammar:
        return self._handle.state.grammar

    @property
    def best_path(self) -> BestPath:
        return self._handle.state.best_path

    @property
    def row_count(self) -> int:
        """The number of rows decoded in the current utterance."""
        return int(self._handle.state.state.lattice.counts[FRAME_COUNT])

    def count_state_bytes(self) -> int:
        return count_array_bytes((self._handle.state.state, self.best_path))

    def finish(self) -> PrunedLattice:
        """Returns the pruned lattice, and resets the search. `row_count` must be positive."""
        links, slacks, extra_costs, depths = extract_lattice(self._space.address, self.address)
        if not len(depths):
            cause = "The graph has an epsilon cycle; expected acyclic epsilon arcs."
            raise Error(cause, f"Remove the cycle, or {_REBUILD_REMEDY}")
        beam = self._handle.state.options.lattice_beam
        self.reset()
        return PrunedLattice(links, slacks, extra_costs, depths, beam)

    def reset(self, grammar: Grammar | None = None) -> None:
        """Starts an utterance, in `grammar` if it is given. Frees a lattice that is large."""
        search = self._handle.state
        is_large = len(search.state.lattice.links) > _MAX_RETAINED_GROWTH * INITIAL_CAPACITY
        if grammar or is_large or search.options is not self._initial_options:
            self._handle.state = self._create_search(grammar or search.grammar, search.detector)
        else:
            search.state.lattice.counts.fill(0)
            search.best_path.counts.fill(0)

    def handle_status(self, status: int) -> None:
        """Grows the array that `status` reports as full, or raises the search's error."""
        search = self._handle.state
        if status == TOKENS_FULL:
            search = search._replace(state=search.state.grow_tokens())
        elif status == LATTICE_FULL:
            search = _grow_lattice(search)
        elif status == PATH_FULL:
            capacity = 2 * len(search.best_path.transition_ids)
            search = search._replace(best_path=BestPath.from_capacity(capacity))
        else:
            cause = (
                f"No path through the graph reaches frame {self.row_count:,}, "
                "or the scores of that frame are NaN."
            )
            raise Error(cause, "Check that the graph has self-loops and matches the model.")
        self._handle.state = search


def _grow_lattice(search: Search) -> Search:
    _, links, counts = search.state.lattice
    if counts[LINK_COUNT] > MAX_LINK_COUNT:
        lattice_beam = search.options.lattice_beam * _LATTICE_BEAM_DECAY
        search = search._replace(options=search.options._replace(lattice_beam=lattice_beam))
    if len(links) < 4 * MAX_LINK_COUNT:
        return search._replace(state=search.state.grow_lattice())
    if not MAX_LINK_COUNT < counts[LINK_COUNT] < len(links) // 2:
        raise _create_capacity_error("lattice links", len(links))
    return search
