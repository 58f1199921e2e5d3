"""Builds a grammar at run time that accepts any sequence of complete phrases from a list."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.errors import Error, format_value
from nnet3c.formats.openfst import ARC, Fst
from nnet3c.formats.symbol_table import SymbolTable
from nnet3c.limits import Limit
from nnet3c.lm.grammar_fst import NO_GRAMMAR, Grammar, WildcardArcs
from nnet3c.lm.spelling import find_similar_symbols

UNKNOWN_WORD = "[unk]"
"""The phrase that matches all speech outside the phrase list, as in Vosk."""
MAX_PHRASE_WORD_COUNT = Limit("The number of words in a phrase list", 1_000_000)
_MAX_WORDS_WITH_SUGGESTIONS, _MAX_SUGGESTIONS = 10, 3
_ARC_BLOCK_SIZE = 1 << 18
_START_STATE = 0
_STATIC_UNKNOWN_WORD_COST = 4.0
"""A static graph applies its own LM costs to all words, so phrases need this advantage."""

type _WordLabels = dict[str, tuple[int, int]]
"""For each word: the label that the graph outputs for it, and its id in the word table."""


class PhraseTables(NamedTuple):
    """Arrays of the vocabulary's size, which are cached with the graph and serve all lists."""

    word_labels: Ints
    """For each entry of the word table, the label that the graph outputs for it, or 0."""
    static_unknown_costs: Floats
    """For a static graph, the cost of each output label as UNKNOWN_WORD."""

    @staticmethod
    def from_graph(words: SymbolTable, grammar: Grammar, output_labels: Ints) -> PhraseTables:
        cost_count = len(output_labels) if grammar is NO_GRAMMAR else 0
        return PhraseTables(
            _compute_word_labels(words, grammar, output_labels),
            np.full(cost_count, _STATIC_UNKNOWN_WORD_COST, np.float32),
        )


class Vocabulary(Protocol):
    """The attributes of a `DecodingGraph` that a phrase grammar depends on."""

    words: SymbolTable
    unknown_word_id: int
    output_labels: Ints
    phrase_tables: PhraseTables
    grammar: Grammar
    is_static: bool


def _compute_word_labels(words: SymbolTable, grammar: Grammar, output_labels: Ints) -> Ints:
    labels = words.labels
    if len(grammar.words):
        entry_labels = np.zeros(len(labels), np.int32)
        for start in range(0, len(grammar.words), _ARC_BLOCK_SIZE):
            arcs = slice(start, start + _ARC_BLOCK_SIZE)  # Blocks bound the peak memory.
            has_word = grammar.words[arcs] > 0
            indexes = labels.searchsorted(grammar.words[arcs][has_word])
            entry_labels[indexes] = grammar.labels[arcs][has_word]
        labels = entry_labels[labels.searchsorted(labels)]  # A word id may have several entries.
    return np.where(np.isin(labels, output_labels), labels, 0).astype(np.int32)


def validate_phrases(phrases: Sequence[str]) -> tuple[str, ...]:
    remedy = 'Pass a list such as ["yes", "no thanks"].'
    if isinstance(phrases, str) or not np.iterable(phrases):
        cause = f"`phrases` has the type {type(phrases).__name__}; expected a list of strings."
        raise Error(cause, remedy)
    phrases = tuple(phrases)
    for index, phrase in enumerate(phrases):
        if not isinstance(phrase, str):
            cause = f"`phrases[{index}]` has the type {type(phrase).__name__}"
            raise Error(f"{cause}; expected a list of strings.", remedy)
    return phrases


def build_phrase_grammar(vocabulary: Vocabulary, phrases: Sequence[str]) -> Grammar:
    sentences = list(dict.fromkeys(filter(None, (tuple(phrase.split()) for phrase in phrases))))
    MAX_PHRASE_WORD_COUNT.check(sum(map(len, sentences)))
    accepts_unknown = (UNKNOWN_WORD,) in sentences
    if accepts_unknown:
        sentences.remove((UNKNOWN_WORD,))
    if not sentences:
        cause = f"The list of phrases is empty; expected a phrase other than {UNKNOWN_WORD}."
        raise Error(cause, "Pass at least one phrase.")
    words = list(dict.fromkeys(word for sentence in sentences for word in sentence))
    labels = _find_word_labels(vocabulary, words)
    if missing_words := [word for word in words if word not in labels]:
        raise _create_missing_words_error(vocabulary, missing_words)
    grammar = Grammar.from_fst(_build_prefix_tree(sentences, labels, accepts_unknown))
    if accepts_unknown:
        arcs = _get_unknown_word_arcs(vocabulary)
        return grammar.add_wildcard_state(arcs, vocabulary.unknown_word_id)
    return grammar


def _build_prefix_tree(
    sentences: Sequence[Sequence[str]], labels: _WordLabels, accepts_unknown: bool
) -> Fst:
    """Returns a cyclic FST with equally likely `sentences`.

    With `accepts_unknown`, an epsilon arc leads to the state that `add_wildcard_state` will add.
    """
    children: dict[tuple[int, str], int] = {}
    sentence_counts = [len(sentences)]  # For each state, the sentences that pass through it.
    end_states = set()
    for sentence in sentences:
        state = _START_STATE
        for word in sentence:
            state = children.setdefault((state, word), len(sentence_counts))
            if state == len(sentence_counts):
                sentence_counts.append(0)
            sentence_counts[state] += 1
        end_states.add(state)

    # Each row is (source, input, output, cost, target).
    rows = [(state, 0, 0, math.log(sentence_counts[state]), _START_STATE) for state in end_states]
    for (state, word), child in children.items():
        cost = math.log(sentence_counts[state] / sentence_counts[child])
        rows.append((state, *labels[word], cost, child))
    if accepts_unknown:
        rows.append((_START_STATE, 0, 0, 0.0, len(sentence_counts) + 1))
    rows.sort()
    sources = np.array([row[0] for row in rows])
    arcs = np.array([row[1:] for row in rows], ARC)
    final_costs = np.full(len(sentence_counts), np.inf, np.float32)
    final_costs[_START_STATE] = 0
    arc_offsets = sources.searchsorted(np.arange(len(final_costs) + 1))
    return Fst(_START_STATE, final_costs, arc_offsets, arcs)


def _find_word_labels(vocabulary: Vocabulary, words: Iterable[str]) -> _WordLabels:
    """Returns the labels of those `words` that the graph can output."""
    table, labels = vocabulary.words, {}
    for word in words:
        index = table.find_index(word)
        if index is None:  # Some input methods decompose characters, which renders the same.
            index = table.find_index(unicodedata.normalize("NFC", word))
        if index is not None and (label := int(vocabulary.phrase_tables.word_labels[index])):
            labels[word] = label, int(table.labels[index])
    return labels


def _create_missing_words_error(vocabulary: Vocabulary, missing_words: list[str]) -> Error:
    similar_symbols = {
        word: find_similar_symbols(vocabulary.words, word)
        for word in missing_words[:_MAX_WORDS_WITH_SUGGESTIONS]
    }
    # The word table also has symbols that the graph never outputs, such as <eps> and #0.
    valid_words = _find_word_labels(
        vocabulary, [symbol for symbols in similar_symbols.values() for symbol in symbols]
    )
    lines = []
    for word, symbols in similar_symbols.items():
        if suggestions := [format_value(symbol) for symbol in symbols if symbol in valid_words]:
            choices = " or ".join(suggestions[:_MAX_SUGGESTIONS])
            lines.append(f"For {format_value(word)}, did you mean {choices}?")
    lines.append("Use the spelling and letter case of the model's word table, or remove the words.")
    cause = f"The model has no such words: {', '.join(map(format_value, missing_words))}."
    return Error(cause, "\n".join(lines))


def _get_unknown_word_arcs(vocabulary: Vocabulary) -> WildcardArcs:
    """Returns an arc for every word of `vocabulary`, with its unigram cost."""
    grammar = vocabulary.grammar
    if vocabulary.is_static:
        labels, costs = vocabulary.output_labels, vocabulary.phrase_tables.static_unknown_costs
        return WildcardArcs(labels, costs, 0, len(labels), grammar.unigram_lookahead)
    state, next_state = grammar.states[grammar.unigram_state[0] :][:2]
    start, end = state["first_word_arc"], next_state["first_arc"]
    return WildcardArcs(grammar.labels, grammar.costs, start, end, grammar.unigram_lookahead)
