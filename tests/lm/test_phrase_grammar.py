"""A phrase grammar finds the right words, and its cost does not depend on the vocabulary."""

import tracemalloc

import pytest

from nnet3c import Recognizer
from nnet3c.formats.symbol_table import SymbolTable
from nnet3c.lm.phrase_grammar import build_phrase_grammar
from tests import toy_model

MAX_LIST_BYTES = 30_000


def test_symbol_lookup_separates_hash_collisions_and_prefers_the_highest_label():
    # The first two symbols have the same CRC-32.
    entries = [(7, b"plumless"), (3, b"buckeroo"), (9, b"twice"), (1, b"twice"), (3, "넷".encode())]
    table, added_label = SymbolTable.from_entries(entries).add_symbol("new")
    expected = {"plumless": 7, "buckeroo": 3, "twice": 9, "넷": 3, "new": 10}
    assert {symbol: table.labels[table.find_index(symbol)] for symbol in expected} == expected
    assert added_label == 10
    assert [table.find_index(symbol) for symbol in ("", "twic", "\ud800")] == [None] * 3
    assert SymbolTable.from_entries(entries[:1]).find_index("buckeroo") is None
    assert SymbolTable.from_entries([]).find_index("twice") is None


@pytest.mark.parametrize("graph", [None, toy_model.DATA / "const.fst"])
def test_interleaved_streams_reject_the_words_outside_their_own_lists(graph):
    recognizer = Recognizer(toy_model.MODEL, graph)
    expected = {"two": "two [unk] two", "drei": "[unk] drei [unk]", "넷 two": "[unk] 넷 two"}
    streams = [recognizer.stream(phrases=[phrase, "[unk]"]) for phrase in expected]
    samples = toy_model.synthesize_pcm(toy_model.SENTENCE)
    for start in range(0, len(samples), 3200):
        assert not any(recognizer.push(streams, [samples[start : start + 3200]] * len(streams)))
    assert [stream.finish().text for stream in streams] == list(expected.values())


@pytest.mark.parametrize(("model_name", "word"), [("english", "yes"), ("breton", "demat")])
def test_a_short_list_allocates_little(request, model_name, word):
    graph = Recognizer(request.getfixturevalue(model_name))._recognizer_model.decoding_graph
    tracemalloc.start()
    try:
        build_phrase_grammar(graph, [word, f"{word} {word}", "[unk]"])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < MAX_LIST_BYTES
