"""Maps each transition id to its pdf, its phone, and the position of that phone in a word."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Bools, Ints
from nnet3c.errors import Error, add_error_context, create_mismatch_error, format_value
from nnet3c.formats.kaldi.reader import DAMAGED_FILE_REMEDY
from nnet3c.formats.kaldi.transition_model import NO_PDF
from nnet3c.formats.model_directory import GraphFiles
from nnet3c.formats.symbol_table import SymbolTable, parse_label, read_lines
from nnet3c.jit import Array
from nnet3c.kernel_state import StateHandle, define_state_loader
from nnet3c.network import HmmState, Network

NO_BOUNDARY, WORD_START, NONWORD_START = range(3)
"""The boundary types: whether a transition id starts a word or a non-word phone."""
_BOUNDARY_TYPES = {
    "begin": WORD_START,
    "singleton": WORD_START,
    "nonword": NONWORD_START,
    "internal": NO_BOUNDARY,
    "end": NO_BOUNDARY,
}
_SUFFIX_POSITIONS = {"_B": "begin", "_S": "singleton", "_I": "internal", "_E": "end"}
TRANSITION = np.dtype(
    [(name, np.int64) for name in ("pdf", "phone", "state", "hmm_arc", "transition_state")]
    + [(name, bool) for name in ("is_self_loop", "can_start_phone", "can_end_phone")]
)
"""`state` is an index into the phone's topology entry. `hmm_arc` numbers the topology's arcs."""


class PhoneArrays(NamedTuple):
    """The properties of each transition id that alignment kernels read."""

    phone_ids: Ints
    starts_phone: Bools
    is_self_loop: Bools
    boundary_types: Ints
    """Empty if the word positions are unknown."""


PHONE_PROTOTYPE = PhoneArrays(
    np.empty(0, np.int32), np.empty(0, bool), np.empty(0, bool), np.empty(0, np.int8)
)
load_phone_arrays = define_state_loader(PHONE_PROTOTYPE)


class PhoneTable:
    def __init__(self, network: Network, model_path: Path, files: GraphFiles) -> None:
        with add_error_context(model_path):
            self.transitions, self.next_states = _tabulate_transitions(network)
        self.pdf_ids = self.transitions["pdf"].astype(np.int32)
        self.phone_ids = self.transitions["phone"].astype(np.int32)
        # In Kaldi's graphs a state's self-loops come after the transition that leaves it.
        self.starts_phone = self.transitions["can_start_phone"] & ~self.transitions["is_self_loop"]
        self.symbols = (
            SymbolTable.from_file(files.phones) if files.phones else SymbolTable.from_entries([])
        )
        self.positions = _read_word_positions(files, self.symbols)
        self.positions_path = files.word_boundaries or files.phones
        self.boundary_types: Ints | None = None
        """The boundary type of each transition id, or None if the word positions are unknown."""
        if self.positions:
            if missing := set(self.phone_ids[1:].tolist()) - self.positions.keys():
                description = f"has a phone {min(missing)}"
                raise create_mismatch_error(
                    model_path, description, self.positions_path, "does not list it"
                )
            pairs = zip(self.phone_ids.tolist(), self.starts_phone.tolist())
            boundary_types = [
                _BOUNDARY_TYPES[self.positions[phone]] if is_start else NO_BOUNDARY
                for phone, is_start in pairs
            ]
            self.boundary_types = np.array(boundary_types, np.int8)
        arrays = PhoneArrays(
            self.phone_ids,
            self.starts_phone,
            self.transitions["is_self_loop"].copy(),
            PHONE_PROTOTYPE.boundary_types if self.boundary_types is None else self.boundary_types,
        )
        self.handle = StateHandle(PHONE_PROTOTYPE, arrays)

    def create_transition_mask(self, phones: Iterable[int]) -> Bools:
        """Returns, for each transition id, whether its phone is in `phones`."""
        return np.isin(self.phone_ids, list(phones))


def _tabulate_transitions(network: Network) -> tuple[Array, Ints]:
    """Returns a TRANSITION for each transition id, and the states that can follow each arc.

    The latter are encoded as `hmm_arc << 32 | state`.
    """
    if (model := network.transition_model) is None:
        raise Error("The network has no transition model.", "Use the .mdl file, not the .raw file.")
    start_states = [_skip_nonemitting_states(states, [0]) for states in model.entries]
    hmm_arcs: dict[tuple[int, int, int], tuple[int, bool]] = {}
    rows = [(0, 0, 0, 0, -1, False, False, False)]  # Transition id 0 is epsilon.
    next_states = []
    for index, (phone, state, forward_pdf, loop_pdf) in enumerate(model.tuples.tolist()):
        entry = model.phone_to_entry.get(phone, -1)
        states = model.entries[entry] if 0 <= entry < len(model.entries) else ()
        if not 0 <= state < len(states) or min(forward_pdf, loop_pdf) < 0:
            raise Error(
                f"Transition state {index + 1} has state {state} of phone {phone} and the pdfs "
                f"{forward_pdf} and {loop_pdf}; expected one of the phone's {len(states)} states "
                "and non-negative pdfs.",
                DAMAGED_FILE_REMEDY,
            )
        targets = [target for target, _ in states[state].arcs]
        can_start = state in start_states[entry]
        for target in targets:
            is_loop = target == state
            if (key := (entry, state, target)) not in hmm_arcs:
                # A reordered self-loop follows any of the transitions that leave its state.
                exits = set(targets) - {state} if is_loop else {target}
                reachable_states = _skip_nonemitting_states(states, exits)
                next_states += [len(hmm_arcs) << 32 | next_state for next_state in reachable_states]
                hmm_arcs[key] = len(hmm_arcs), len(states) - 1 in reachable_states
            hmm_arc, can_end = hmm_arcs[key]
            pdf = loop_pdf if is_loop else forward_pdf
            rows.append((pdf, phone, state, hmm_arc, index, is_loop, can_start, can_end))
    return np.array(rows, TRANSITION), np.array(next_states, np.int64)


def _skip_nonemitting_states(states: Sequence[HmmState], targets: Iterable[int]) -> set[int]:
    """Returns `targets` and the states that they reach without emitting a frame."""
    reachable_states = set()
    stack = list(targets)
    while stack:
        if (state := stack.pop()) not in reachable_states and 0 <= state < len(states):
            reachable_states.add(state)
            if states[state].forward_pdf_class == NO_PDF:
                stack += [target for target, _ in states[state].arcs]
    return reachable_states


def _read_word_positions(files: GraphFiles, symbols: SymbolTable) -> dict[int, str]:
    """Returns each phone's position from word_boundary.int, or else from its symbol's suffix."""
    if files.word_boundaries is None:
        markers = {
            label: _SUFFIX_POSITIONS.get(symbols.get_symbol(label)[-2:])
            for label in symbols.labels.tolist()
        }
        has_markers = "begin" in markers.values() and "end" in markers.values()
        return (
            {label: marker or "nonword" for label, marker in markers.items()} if has_markers else {}
        )
    positions = {}
    for location, line in read_lines(files.word_boundaries):
        phone, *position = line.lower().split()
        if len(position) != 1 or position[0] not in _BOUNDARY_TYPES:
            cause = (
                f"The line is {format_value(line)}; "
                f"expected a phone id and one of {', '.join(_BOUNDARY_TYPES)}."
            )
            raise Error(cause, "Correct the line.", location)
        positions[parse_label(phone, location)] = position[0]
    if not positions:
        remedy = "Copy the file again from phones/ in the lang directory of the model."
        raise Error(
            "The file lists no phones; expected one line for each phone.",
            remedy,
            str(files.word_boundaries),
        )
    return positions
