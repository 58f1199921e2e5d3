"""Reads and validates OpenFst files of the types vector, const, olabel_lookahead and ngram."""

import mmap
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnet3c.arrays import Bools, Floats, Ints
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.kaldi.reader import DAMAGED_FILE_REMEDY
from nnet3c.formats.lfs import POINTER_PREFIX, check_not_lfs_pointer
from nnet3c.formats.symbol_table import SymbolTable
from nnet3c.jit import Array, jit_kernel, make_read_only
from nnet3c.limits import Limit

ARC = np.dtype([("input", "<i4"), ("output", "<i4"), ("cost", "<f4"), ("target", "<i4")])
MAX_GRAPH_SIZE = Limit("The number of states and arcs in a graph", 2_000_000_000)
MIN_COST = -500
"""The probability `exp(-cost)` of a much lower cost overflows. Real graphs are far above it."""
_CONST_STATE = np.dtype(
    [
        ("final_cost", "<f4"),
        ("first_arc", "<u4"),
        ("arc_count", "<u4"),
        ("epsilon_counts", "<u4", 2),
    ]
)
_FST_MAGIC, _SYMBOL_TABLE_MAGIC, _ADD_ON_MAGIC = 2125659606, 2125658996, 446681434
_HAS_INPUT_SYMBOLS, _HAS_OUTPUT_SYMBOLS, _IS_ALIGNED = 1, 2, 4
_OUTPUT_LOOKAHEAD_FLAGS = [1, 0, 1, 0]
"""Add-on present, no input-side data, output-side data, and reachability of output labels."""


@dataclass(frozen=True, eq=False)
class LabelReachability:
    """For each state, the set of labels that can be output next. Equal sets are stored once."""

    state_to_set: Ints
    set_offsets: Ints
    """Set i is `bounds[set_offsets[i]:set_offsets[i + 1]]`. Set 0 is unused."""
    bounds: Ints
    """The start and the exclusive end of each label interval, in ascending order within a set."""
    final_label: int
    """The pseudo-label that denotes reaching a final state without an output."""


@dataclass(frozen=True, eq=False)
class Fst:
    start_state: int
    final_costs: Floats
    arc_offsets: Ints
    """The arcs of state s are `arcs[arc_offsets[s]:arc_offsets[s + 1]]`."""
    arcs: Array
    output_symbols: SymbolTable | None = None
    reachability: LabelReachability | None = None


def _create_corruption_error(field: str, actual: object, expected: object) -> Error:
    return Error(
        f"The graph is damaged: {field} is {actual}; expected {expected}.", DAMAGED_FILE_REMEDY
    )


def _check_field(field: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise _create_corruption_error(field, actual, expected)


class _Reader:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.data = data
        self.offset = 0

    def skip_bytes(self, size: int) -> int:
        """Advances by `size` bytes, and returns the previous offset."""
        remaining_size = len(self.data) - self.offset
        if not 0 <= size <= remaining_size:
            cause = (
                f"The file ends early: {remaining_size:,} bytes remain; expected {size:,}."
                if size > 0
                else f"A length field is {size:,} bytes; expected at least 0."
            )
            raise Error(cause, DAMAGED_FILE_REMEDY, f"byte {self.offset}")
        self.offset += size
        return self.offset - size

    def read_struct(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(layout, self.data, self.skip_bytes(struct.calcsize(layout)))

    def read_string(self) -> bytes:
        start = self.skip_bytes(self.read_struct("<i")[0])
        return self.data[start : self.offset]

    def read_array(self, dtype: DTypeLike, count: int) -> Array:
        """Returns a view of `count` elements. It may be unaligned, which x86-64 and Arm64 allow."""
        start = self.skip_bytes(count * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, count, start)

    def read_remaining_integers(self) -> Ints:
        return self.read_array("<i4", (len(self.data) - self.offset) // 4)

    def read_bitmap(self, bit_count: int) -> Bools:
        packed = self.read_array("u1", -(-bit_count // 64) * 8)
        return np.unpackbits(packed, count=bit_count, bitorder="little").view(bool)

    def read_symbols(self) -> Iterator[tuple[int, bytes]]:
        (magic,) = self.read_struct("<i")
        _check_field("the symbol table's magic number", magic, _SYMBOL_TABLE_MAGIC)
        self.read_string()  # The table's name.
        for _ in range(self.read_struct("<qq")[1]):
            symbol = self.read_string()
            yield self.read_struct("<q")[0], symbol


def read_fst(path: Path) -> Fst:
    with add_error_context(path), path.open("rb") as file:
        header = file.read(len(POINTER_PREFIX))
        check_not_lfs_pointer(header)
        magic = struct.pack("<i", _FST_MAGIC)
        if not header.startswith(magic):
            cause = f"The file is not an OpenFst graph: it starts with {header[:4]!r}"
            remedy = "Download the file again. Compile a graph in text format with fstcompile."
            raise Error(f"{cause}; expected {magic!r}.", remedy)
        fst = _parse_fst(_Reader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        MAX_GRAPH_SIZE.check(len(fst.final_costs) + len(fst.arcs))
        _validate_fst(fst)
        return fst


def _parse_fst(reader: _Reader, is_nested: bool = False) -> Fst:
    _check_field("the FST's magic number", reader.read_struct("<i")[0], _FST_MAGIC)
    fst_type = reader.read_string().decode(errors="replace")
    arc_type = reader.read_string().decode(errors="replace")
    version, flags, _, start_state, state_count, arc_count = reader.read_struct("<iiQqqq")
    if is_nested and fst_type != "const":
        raise _create_corruption_error("the nested FST's type", format_value(fst_type), "'const'")
    if arc_type != "standard":
        cause = f"The arc type is {format_value(arc_type)}; expected 'standard'."
        raise Error(cause, "Convert the graph with fstmap --map_type=to_std.")
    if flags & _HAS_INPUT_SYMBOLS:
        deque(reader.read_symbols(), maxlen=0)
    symbols = None
    if flags & _HAS_OUTPUT_SYMBOLS:
        symbols = SymbolTable.from_entries(reader.read_symbols())
    match fst_type:
        case "vector":
            fst = _parse_vector_fst(reader, start_state, state_count)
        case "const":
            is_aligned = version == 1 or flags & _IS_ALIGNED
            fst = _parse_const_fst(reader, start_state, state_count, arc_count, is_aligned)
        case "olabel_lookahead":
            fst = _parse_lookahead_fst(reader)
        case "ngram":
            fst = _parse_ngram_fst(reader)
        case _:
            cause = (
                f"The FST type {format_value(fst_type)} is not supported; "
                "expected vector, const, olabel_lookahead or ngram."
            )
            raise Error(cause, "Convert the graph with fstconvert --fst_type=const.")
    return replace(fst, output_symbols=symbols or fst.output_symbols)


def _validate_fst(fst: Fst) -> None:
    arcs = fst.arcs
    state_count = len(fst.final_costs)
    if not 0 <= fst.start_state < state_count or not len(arcs):
        cause = (
            f"The graph is empty: it has {state_count:,} states, {len(arcs):,} arcs and the start "
            f"state {fst.start_state}; expected a valid start state and at least one arc."
        )
        raise Error(cause, "Build the graph again.")
    for target in (arcs["target"].min(), arcs["target"].max()):
        if not 0 <= target < state_count:
            raise _create_corruption_error("an arc's target", target, f"0 to {state_count - 1}")
    min_label = min(arcs["input"].min(), arcs["output"].min())
    if min_label < 0:
        raise _create_corruption_error("a label", min_label, "at least 0")
    for min_cost in (arcs["cost"].min(), fst.final_costs.min()):
        if not min_cost > MIN_COST:  # Also rejects NaN.
            raise _create_corruption_error("a weight", min_cost, f"a number above {MIN_COST}")


def _parse_const_fst(
    reader: _Reader, start_state: int, state_count: int, arc_count: int, is_aligned: bool
) -> Fst:
    alignment = 16 if is_aligned else 1
    reader.skip_bytes(-reader.offset % alignment)
    states = reader.read_array(_CONST_STATE, state_count)
    reader.skip_bytes(-reader.offset % alignment)
    arc_offsets = np.concatenate([[0], np.cumsum(states["arc_count"], dtype=np.int64)])
    _check_field("the sum of the states' arc counts", arc_offsets[-1], arc_count)
    for state in np.flatnonzero(arc_offsets[:-1] != states["first_arc"]):
        field = f"the first arc of state {state}"
        _check_field(field, states[state]["first_arc"], arc_offsets[state])
    arcs = reader.read_array(ARC, arc_count)
    return Fst(start_state, states["final_cost"].copy(), arc_offsets, arcs)


def _parse_vector_fst(reader: _Reader, start_state: int, state_count: int) -> Fst:
    finals, arc_offsets, arcs, is_complete = _split_states(reader.read_remaining_integers())
    # `state_count` is -1 if the graph was written to a pipe.
    if not is_complete or state_count not in (-1, len(finals)):
        raise Error(
            f"The file ends early, at state {len(finals):,} of {state_count:,}.",
            DAMAGED_FILE_REMEDY,
        )
    return Fst(start_state, finals.view("<f4"), arc_offsets, make_read_only(arcs.view(ARC)))


@jit_kernel
def _split_states(data: Ints) -> tuple[Ints, Ints, Ints, bool]:
    """Parses state records from `data`: a final cost, a 64-bit arc count, and the arcs.

    Returns the final costs, the arc offsets, the arcs, and whether all of `data` was parsed.
    """
    offset = state_count = 0
    while offset + 3 <= len(data) and data[offset + 2] == 0:
        if not 0 <= data[offset + 1] <= (len(data) - offset - 3) // 4:
            break
        offset += 3 + 4 * data[offset + 1]
        state_count += 1
    final_costs = np.empty(state_count, np.int32)
    arc_offsets = np.zeros(state_count + 1, np.int64)
    arcs = np.empty(offset - 3 * state_count, np.int32)
    for state in range(state_count):
        header_offset = 4 * arc_offsets[state] + 3 * state
        final_costs[state] = data[header_offset]
        arc_offsets[state + 1] = arc_offsets[state] + data[header_offset + 1]
        for index in range(4 * arc_offsets[state], 4 * arc_offsets[state + 1]):
            arcs[index] = data[index + 3 * (state + 1)]
    return final_costs, arc_offsets, arcs, offset == len(data)


def _parse_lookahead_fst(reader: _Reader) -> Fst:
    _check_field("the look-ahead magic number", reader.read_struct("<i")[0], _ADD_ON_MAGIC)
    fst = _parse_fst(reader, is_nested=True)
    *flags, has_relabel_map = reader.read_struct("<5B")
    _check_field("the look-ahead header", flags, _OUTPUT_LOOKAHEAD_FLAGS)
    if has_relabel_map:
        reader.skip_bytes(8 * reader.read_struct("<q")[0])
    final_label, state_count = reader.read_struct("<iq")
    _check_field("the look-ahead table's state count", state_count, len(fst.final_costs))
    state_to_set, set_offsets, bounds, parsed_count = _deduplicate_label_sets(
        reader.read_remaining_integers(), state_count
    )
    if parsed_count < state_count:
        cause = "The look-ahead table ends early or is damaged"
        raise Error(f"{cause}, at state {parsed_count:,} of {state_count:,}.", DAMAGED_FILE_REMEDY)
    reachability = LabelReachability(state_to_set, set_offsets, bounds, final_label)
    return replace(fst, reachability=reachability)


@jit_kernel
def _deduplicate_label_sets(data: Ints, state_count: int) -> tuple[Ints, Ints, Ints, int]:
    """Parses one record per state from `data`: a 64-bit interval count, the bounds, and a total.

    Returns the arrays of a `LabelReachability`, and the number of valid records.
    """
    state_to_set = np.zeros(state_count, np.int32)
    set_offsets = np.zeros(state_count + 2, np.int32)
    bounds = np.empty(len(data), np.int32)
    hash_table = np.zeros(2 * state_count + 1, np.int32)
    offset = state = 0
    set_count = 1
    while state < state_count and offset + 3 <= len(data) and data[offset + 1] == 0:
        bound_count = 2 * data[offset]
        if not 0 <= bound_count <= len(data) - offset - 3:
            break
        start = set_offsets[set_count]
        hash_code = 0
        is_sorted = True
        for i in range(bound_count):
            bound = data[offset + 2 + i]
            bounds[start + i] = bound
            is_sorted &= i == 0 or bound >= data[offset + 1 + i]
            hash_code = (hash_code + bound) * 0x2545F491 & 0xFFFFFFFF
        if not is_sorted:
            break
        slot = hash_code % len(hash_table)
        while hash_table[slot]:
            candidate = hash_table[slot]
            is_equal = set_offsets[candidate + 1] - set_offsets[candidate] == bound_count
            for i in range(bound_count if is_equal else 0):
                is_equal &= bounds[set_offsets[candidate] + i] == bounds[start + i]
            if is_equal:
                break
            slot = (slot + 1) % len(hash_table)
        if not hash_table[slot]:
            hash_table[slot] = set_count
            set_count += 1
            set_offsets[set_count] = start + bound_count
        state_to_set[state] = hash_table[slot]
        offset += bound_count + 3
        state += 1
    return state_to_set, set_offsets[: set_count + 1], bounds[: set_offsets[set_count]], state


def _parse_ngram_fst(reader: _Reader) -> Fst:
    """Expands an ngram FST, whose states are a tree of histories, newest word nearest the root."""
    state_count, word_arc_count, final_count = reader.read_struct("<QQQ")
    tree_bitmap = reader.read_bitmap(2 * state_count + 1)
    arc_bitmap = reader.read_bitmap(word_arc_count + state_count + 1)
    is_final = reader.read_bitmap(state_count)
    context_words = reader.read_array("<i4", state_count + 1)
    labels = reader.read_array("<i4", word_arc_count)
    backoff_costs = reader.read_array("<f4", state_count + 1)
    packed_final_costs = reader.read_array("<f4", final_count)
    word_costs = reader.read_array("<f4", word_arc_count)

    parents, word_offsets = _decode_ngram_bitmaps(
        tree_bitmap, arc_bitmap, state_count, word_arc_count
    )
    _check_field("the number of final states", is_final.sum(), final_count)
    final_costs = np.full(state_count, np.inf, np.float32)
    final_costs[is_final] = packed_final_costs

    # Every state but the root gets a back-off arc to its parent, before its word arcs.
    states = np.arange(state_count + 1)
    arc_offsets = word_offsets + np.maximum(states - 1, 0)
    arcs = np.zeros(arc_offsets[-1], ARC)
    is_word = np.ones(len(arcs), bool)
    is_word[arc_offsets[1:-1]] = False
    arcs["cost"][~is_word] = backoff_costs[1:-1]
    arcs["target"][~is_word] = parents[1:]
    arcs["input"][is_word] = arcs["output"][is_word] = labels
    arcs["cost"][is_word] = word_costs
    arcs["target"][is_word] = _compute_ngram_targets(
        parents, np.searchsorted(parents, states), context_words, word_offsets, labels
    )
    return Fst(1, final_costs, arc_offsets, make_read_only(arcs))


def _decode_ngram_bitmaps(
    tree_bitmap: Bools, arc_bitmap: Bools, state_count: int, word_arc_count: int
) -> tuple[Ints, Ints]:
    """Returns each state's parent, and the offsets of the states' word arcs."""
    if state_count < 2:
        raise _create_corruption_error("the state count", state_count, "at least 2")
    one_indexes, zero_indexes = np.flatnonzero(tree_bitmap), np.flatnonzero(~arc_bitmap)
    _check_field("the number of ones in the history bitmap", len(one_indexes), state_count)
    _check_field("the number of zeros in the arc bitmap", len(zero_indexes), state_count + 1)
    states = np.arange(state_count + 1)
    parents = one_indexes - states[:-1] - 1
    word_offsets = zero_indexes - states
    _check_field("the parent list of states 0 and 1", parents[:2].tolist(), [-1, 0])
    _check_field("the range of word arcs", word_offsets[[0, -1]].tolist(), [0, word_arc_count])
    for state in np.flatnonzero(parents >= states[:-1]):
        field = f"the parent of state {state}"
        raise _create_corruption_error(field, parents[state], "a lower state")
    return parents, word_offsets


@jit_kernel
def _compute_ngram_targets(
    parents: Ints, child_offsets: Ints, context_words: Ints, word_offsets: Ints, labels: Ints
) -> Ints:
    """Returns each arc's target: the longest suffix of its source's history plus its word."""
    targets = np.empty(len(labels), np.int32)
    history = np.empty(len(parents) + 1, np.int32)
    for state in range(len(parents)):
        depth = 0
        node = state
        while node > 0:
            history[depth] = context_words[node]
            depth += 1
            node = parents[node]
        for arc in range(word_offsets[state], word_offsets[state + 1]):
            history[depth] = labels[arc]
            node = 0
            for position in range(depth, -1, -1):
                start, end = child_offsets[node], child_offsets[node + 1]
                child = start + np.searchsorted(context_words[start:end], history[position])
                if child == end or context_words[child] != history[position]:
                    break
                node = child
            targets[arc] = node
    return targets
