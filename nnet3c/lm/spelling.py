"""Finds the symbols whose spelling is most similar to a word, in large symbol tables."""

import difflib
import unicodedata

import numpy as np

from nnet3c.formats.symbol_table import SymbolTable
from nnet3c.jit import Array

MAX_WORD_LENGTH = 100
_CANDIDATE_COUNT = 300
_MIN_SIMILARITY = 0.6


def find_similar_symbols(symbols: SymbolTable, word: str) -> list[str]:
    """Returns the symbols similar to `word`, best first, ignoring letter case.

    difflib takes seconds for a whole vocabulary, so it ranks only the symbols that share the
    most bytes and byte bigrams with `word`.
    """
    word = unicodedata.normalize("NFC", word[:MAX_WORD_LENGTH])
    is_word_byte, is_word_bigram = np.zeros(1 << 8, np.uint8), np.zeros(1 << 16, np.uint8)
    for variant in (word.lower(), word.title(), word.upper(), word):
        encoded = np.frombuffer(variant.encode(errors="replace"), np.uint8)
        is_word_byte[encoded], is_word_bigram[_encode_bigrams(encoded)] = 1, 1
    matches = np.append(is_word_bigram[_encode_bigrams(symbols.text)], np.uint8(0))
    matches[symbols.offsets[1:] - 1] = 0  # These bigrams span two symbols.
    matches += is_word_byte[symbols.text]
    totals = np.cumsum(np.append(np.uint8(0), matches), dtype=np.int32)
    match_counts, lengths = np.diff(totals[symbols.offsets]), np.diff(symbols.offsets)
    scores = np.minimum(match_counts, 2 * len(encoded)) / np.maximum(lengths, len(encoded))
    candidate_count = min(_CANDIDATE_COUNT, len(scores))
    labels = symbols.labels[np.argpartition(-scores, candidate_count - 1)[:candidate_count]]

    similarities = {
        symbol: difflib.SequenceMatcher(
            None, _normalize_spelling(symbol), _normalize_spelling(word)
        ).ratio()
        for symbol in sorted(map(symbols.get_symbol, labels.tolist()))
    }
    ranked = sorted(similarities, key=lambda symbol: -similarities[symbol])
    return [symbol for symbol in ranked if similarities[symbol] >= _MIN_SIMILARITY]


def _encode_bigrams(text: Array) -> Array:
    return np.asarray(text[:-1].astype(np.uint16) << 8 | text[1:])


def _normalize_spelling(word: str) -> str:
    """Decomposes accented letters and Hangul syllables, so that they match in part."""
    return unicodedata.normalize("NFD", word.casefold())
