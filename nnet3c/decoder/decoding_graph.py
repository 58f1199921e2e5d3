"""Loads a model's graph, grammar and word table, and checks them against each other."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.decoder.graph import Graph
from nnet3c.decoder.transition_pairs import find_contradiction, sample_transition_pairs
from nnet3c.errors import Error, add_error_context, create_mismatch_error
from nnet3c.formats.array_cache import load_or_prepare_arrays
from nnet3c.formats.model_directory import GraphFiles
from nnet3c.formats.openfst import Fst, read_fst
from nnet3c.formats.symbol_table import SymbolTable, is_utf8, read_labels
from nnet3c.jit import Array, logger
from nnet3c.lattice.phones import PhoneTable
from nnet3c.lm.grammar_fst import NO_GRAMMAR, Grammar
from nnet3c.lm.lookahead import add_unigram_lookahead
from nnet3c.lm.phrase_grammar import UNKNOWN_WORD, PhraseTables

_MAX_INVALID_WORD_RATE = 0.001


class DecodingGraph:
    def __init__(self, files: GraphFiles, model_path: Path, transition_id_count: int) -> None:
        epsilon_labels = read_labels(files.disambiguation) if files.disambiguation else []
        if epsilon_labels and min(epsilon_labels) <= transition_id_count:
            raise create_mismatch_error(
                files.disambiguation,
                f"sets {min(epsilon_labels)} as a disambiguation symbol",
                model_path,
                f"uses the transition ids up to {transition_id_count}",
            )
        sources = [*filter(None, (files.graph, files.grammar, files.disambiguation, files.words))]
        arrays = iter(
            load_or_prepare_arrays(sources, lambda: _prepare_arrays(files, epsilon_labels))
        )
        self.graph = Graph.from_arrays(arrays)
        self.label_sets = self.graph.label_sets
        self.grammar = Grammar._make(next(arrays) for _ in Grammar._fields)
        self.words = SymbolTable._make(next(arrays) for _ in SymbolTable._fields)
        self.unknown_word_id = int(next(arrays)[0])
        """The id of UNKNOWN_WORD, which is added to `words` if it is missing."""
        self.output_labels: Ints = next(arrays)
        """The graph's distinct output labels. The grammar, if any, maps them to word ids."""
        self.is_static = files.grammar is None
        self._transition_pairs = next(arrays)
        self.phrase_tables = PhraseTables._make(arrays)
        self._graph_path = files.graph
        self._model_path = model_path
        if self.graph.max_transition_id > transition_id_count:
            raise create_mismatch_error(
                files.graph,
                f"uses the transition id {self.graph.max_transition_id}",
                model_path,
                f"has only {transition_id_count}",
            )

    def check_transition_ids(self, phones: PhoneTable) -> None:
        """Raises if the graph contradicts the topology or the word boundaries of `phones`."""
        if contradiction := find_contradiction(self._transition_pairs, phones):
            graph_claim, model_claim = contradiction
            raise create_mismatch_error(
                self._graph_path, graph_claim, self._model_path, model_claim
            )


def _prepare_arrays(files: GraphFiles, epsilon_labels: Sequence[int]) -> list[Array]:
    """Returns the arrays of a `DecodingGraph`, in the order in which it unpacks them."""
    fst = read_fst(files.graph)
    output_labels = word_ids = _find_distinct_labels(fst.arcs["output"])
    with add_error_context(files.graph):
        graph = Graph.from_fst(fst, epsilon_labels, use_lookahead=files.grammar is not None)
    grammar = NO_GRAMMAR
    if files.grammar:
        del fst  # Unmaps the file, which reduces peak memory.
        fst = read_fst(files.grammar)
        grammar = add_unigram_lookahead(Grammar.from_fst(fst), graph.label_sets)
        input_labels = _find_distinct_labels(fst.arcs["input"])
        word_ids = _find_distinct_labels(fst.arcs["output"])
        shared_count = np.isin(input_labels, output_labels).sum()
        if 2 * shared_count < len(input_labels):
            raise create_mismatch_error(
                files.grammar,
                f"has {len(input_labels):,} input words",
                files.graph,
                f"outputs only {shared_count:,} of them",
            )
    words = _load_word_table(fst, word_ids, files.grammar or files.graph, files.words)
    del fst
    words, unknown_id = words.add_symbol(UNKNOWN_WORD)
    pairs = sample_transition_pairs(graph)
    phrase_tables = PhraseTables.from_graph(words, grammar, output_labels)
    word_arrays = *words, np.array([unknown_id]), output_labels
    return [*graph.to_arrays(), *grammar, *word_arrays, pairs, *phrase_tables]


def _find_distinct_labels(labels: Array) -> Array:
    """Returns the distinct non-epsilon elements of `labels`, sorted."""
    sorted_labels = labels[labels > 0]
    sorted_labels.sort()
    return sorted_labels[np.diff(sorted_labels, prepend=0) > 0]


def _load_word_table(
    fst: Fst, word_ids: Ints, fst_path: Path, table_path: Path | None
) -> SymbolTable:
    """Prefers the table embedded in `fst`, as Vosk does, because words.txt may use other ids."""
    table_name = str(table_path)
    if fst.output_symbols:
        words = fst.output_symbols
        table_name = f"the word table in {fst_path}"
        _check_embedded_encoding(words, fst_path)
    elif table_path:
        words = SymbolTable.from_file(table_path)
    else:
        cause = "The graph has no embedded word table, and its directory has no words.txt."
        remedy = "Copy words.txt from the lang directory that the graph was built from."
        raise Error(cause, remedy, str(fst_path))
    missing_labels = word_ids[~np.isin(word_ids, words.labels)]
    if len(missing_labels):
        raise create_mismatch_error(
            fst_path, f"outputs the word {missing_labels[0]}", table_name, "does not list it"
        )
    return words


def _check_embedded_encoding(words: SymbolTable, path: Path) -> None:
    """Raises if many `words` are not UTF-8. Only warns of a few: the table is hard to edit."""
    if invalid_words := [symbol for _, symbol in words.items() if not is_utf8(symbol)]:
        cause = (
            f"{len(invalid_words):,} of the {len(words.labels):,} words in the symbol table "
            f"are not valid UTF-8, such as {invalid_words[0][:60]!r}."
        )
        if len(invalid_words) > _MAX_INVALID_WORD_RATE * len(words.labels):
            remedy = (
                f"Extract the table with `fstsymbols --save_osymbols=table.txt "
                f"{shlex.quote(str(path))} /dev/null`, convert it with iconv, and write it back "
                "with `fstsymbols --osymbols`."
            )
            raise Error(cause, remedy, str(path))
        logger.warning(f"{path}: {cause}")
