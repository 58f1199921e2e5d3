"""Compares the search and its lattices with exhaustive path enumeration and with Kaldi."""

import json
import math
import shutil
from collections import defaultdict

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnet3c
from nnet3c.asr.recognizer import Recognizer
from nnet3c.decoder import beam_search
from nnet3c.decoder.beam_search import BeamSearch, SearchSpace
from nnet3c.decoder.graph import Graph
from nnet3c.decoder.search_state import PruningOptions
from nnet3c.formats.openfst import ARC, Fst, LabelReachability
from nnet3c.jit import make_read_only
from nnet3c.lattice.lattice import format_kaldi_lattice
from nnet3c.lm.grammar_fst import NO_GRAMMAR, Grammar
from nnet3c.lm.lookahead import add_unigram_lookahead
from tests import toy_model
from tests.helpers import run_program
from tests.lattice.helpers import list_paths

KALDI_RESULTS = json.loads((toy_model.DATA / "results.json").read_text("utf-8"))
PDF_IDS = np.arange(4, dtype=np.int32)
FINAL_LABEL = 9


def create_fst(arcs, final_costs, reachability=None):
    """Each of `arcs` is (source, input, output, cost, target)."""
    arcs = sorted(arcs, key=lambda arc: arc[0])
    arc_offsets = np.searchsorted([arc[0] for arc in arcs], np.arange(len(final_costs) + 1))
    table = make_read_only(np.array([arc[1:] for arc in arcs], ARC))
    return Fst(0, np.array(final_costs, np.float32), arc_offsets, table, reachability=reachability)


def create_random_arcs(rng, state_count, arc_count, word_count):
    """Returns arcs and final costs. Epsilon arcs form no cycle, and costs may be negative."""
    arcs = [
        (state, int(rng.integers(1, 4)), 0, rng.random(), state) for state in range(state_count)
    ]
    for source, target in rng.integers(0, state_count, (arc_count, 2)).tolist():
        label = int(rng.integers(source >= target, 4))
        word = int(rng.integers(1, word_count + 1))
        arcs.append(
            (source, label, word if rng.random() < 0.4 else 0, rng.uniform(-0.3, 2), target)
        )
    return arcs, [rng.random() if rng.random() < 0.6 else math.inf for _ in range(state_count)]


def create_random_grammar_arcs(rng):
    """Returns the arcs and final costs of an acceptor that backs off to state 3."""
    pairs = [(3, word) for word in (1, 2, 3)] + rng.integers((0, 1), (3, 4), (5, 2)).tolist()
    arcs = [(state, word, word, 2 * rng.random(), int(rng.integers(4))) for state, word in pairs]
    arcs += [(state, 0, 0, rng.uniform(-0.2, 1), state + 1) for state in range(3)]
    return arcs, [math.inf, rng.random(), math.inf, 1.5]


def compute_reachability(arcs, final_costs):
    sets = [{FINAL_LABEL} if cost < math.inf else set() for cost in final_costs]
    for _ in final_costs:
        for source, _, word, _, target in arcs:
            sets[source] |= {word} if word else sets[target]
    bounds = [bound for words in sets for word in sorted(words) for bound in (word, word + 1)]
    offsets = np.cumsum([0, 0, *(2 * len(words) for words in sets)], dtype=np.int32)
    state_to_set = np.arange(1, len(sets) + 1, dtype=np.int32)
    return LabelReachability(state_to_set, offsets, np.array(bounds, np.int32), FINAL_LABEL)


def enumerate_sentence_costs(arcs, final_costs, scores):
    """Returns the minimum cost of each word sequence, over all paths that consume `scores`."""
    paths = {(0, ()): 0.0}
    for row in [None, *scores]:  # None is the epsilon closure before the first frame.
        previous_paths = paths
        paths = defaultdict(lambda: math.inf, paths if row is None else {})
        for source, label, word, cost, target in sorted(arcs, key=lambda arc: (not arc[1], arc[0])):
            if label and row is None:
                continue
            for (state, words), path_cost in list((previous_paths if label else paths).items()):
                if state == source:
                    key = target, (*words, word) if word else words
                    paths[key] = min(paths[key], path_cost + cost - (row[label] if label else 0))
    best_costs = defaultdict(lambda: math.inf)
    for (state, words), cost in paths.items():
        best_costs[words] = min(best_costs[words], cost + final_costs[state])
    return {words: cost for words, cost in best_costs.items() if cost < math.inf}


def compute_lm_cost(arcs, final_costs, words, state=0):
    costs = [final_costs[state]] if not words else []
    for source, label, _, cost, target in arcs:
        if source == state and label in (0, *words[:1]):
            costs.append(cost + compute_lm_cost(arcs, final_costs, words[label > 0 :], target))
    return min(costs, default=math.inf)


def decode_sentence_costs(graph, grammar, scores, lattice_beam):
    space = SearchSpace(graph, PDF_IDS)
    search = BeamSearch(space, grammar, PruningOptions(1e3, lattice_beam, 0, 9999))
    for block in np.array_split(scores, 3):
        _, errors = space.advance_searches([search], block, np.array([[0, len(block)]]))
        if errors:
            raise errors[0]
    paths = list_paths(search.finish())
    assert all(len(transition_ids) == len(scores) for _, _, transition_ids in paths)
    costs = {words: cost for cost, words, _ in paths}
    assert len(costs) == len(paths), "a word sequence has two paths"
    return costs


@pytest.mark.parametrize("mode", ["static", "composed", "lookahead"])
@pytest.mark.parametrize("seed", range(25))
def test_lattice_contains_every_sentence_within_the_beam_at_its_exact_cost(seed, mode, monkeypatch):
    # A capacity of 8 exercises array growth and pruning.
    monkeypatch.setattr(beam_search, "INITIAL_CAPACITY", 8 if seed % 2 else 4096)
    rng = np.random.default_rng(seed)
    arcs, final_costs = create_random_arcs(rng, 5, 14, 3)
    final_costs[0] = 0.5
    scores = rng.standard_normal((5, 4), np.float32)
    expected = enumerate_sentence_costs(arcs, final_costs, scores)
    fst = create_fst(arcs, final_costs, compute_reachability(arcs, final_costs))
    graph = Graph.from_fst(fst, [], use_lookahead=mode == "lookahead")
    grammar = NO_GRAMMAR
    if mode != "static":
        lm_arcs, lm_final_costs = create_random_grammar_arcs(rng)
        grammar = Grammar.from_fst(create_fst(lm_arcs, lm_final_costs))
        grammar = add_unigram_lookahead(grammar, graph.label_sets)
        for words in expected:
            expected[words] += compute_lm_cost(lm_arcs, lm_final_costs, words)

    actual = decode_sentence_costs(graph, grammar, scores, 3.0)
    cutoff = min(expected.values()) + 2.99
    within_beam = {words: cost for words, cost in expected.items() if cost < cutoff}
    # Determinisation merges subsets whose residual costs differ by less than 1/1024.
    assert {words: actual.get(words) for words in within_beam} == pytest.approx(
        within_beam, abs=2e-3
    )
    assert all(cost > expected[words] - 2e-3 for words, cost in actual.items())


@pytest.mark.parametrize("cost", [0.0, -1.0])
def test_epsilon_cycle_raises_an_error(cost, monkeypatch):
    monkeypatch.setattr(beam_search, "MAX_LINK_COUNT", 1 << 16)
    arcs = [(0, 1, 0, 0.0, 0), (0, 0, 1, cost, 1), (1, 0, 0, 0.0, 0)]
    graph = Graph.from_fst(create_fst(arcs, [0, 0]), [], False)
    with pytest.raises(nnet3c.Error, match="epsilon cycle"):
        decode_sentence_costs(graph, NO_GRAMMAR, np.zeros((4, 4), np.float32), 3.0)


def test_graph_shorter_than_the_audio_raises_an_error():
    graph = Graph.from_fst(create_fst([(0, 1, 1, 0.0, 1)], [math.inf, 0]), [], False)
    with pytest.raises(nnet3c.Error, match="No path through the graph reaches frame 1"):
        decode_sentence_costs(graph, NO_GRAMMAR, np.zeros((4, 4), np.float32), 3.0)


def prepare_graph_path(fst_type, tmp_path):
    if fst_type == "ngram":
        return None
    if fst_type == "Gr":  # A const transducer from the relabelled word ids to the original ones.
        directory = shutil.copytree(toy_model.MODEL / "graph", tmp_path / "graph")
        for name in ("Gr.fst", "words.txt"):
            shutil.copy(toy_model.DATA / name, directory)
        return directory
    return toy_model.DATA / f"{fst_type}.fst"


def decode_reference_features(recognizer, key):
    arrays = toy_model.load_reference_arrays()
    return recognizer.decode(nnet3c.Utterance(arrays[key], None, arrays["ivectors"][:20], 10))[0]


@pytest.mark.parametrize("fst_type", ["vector", "const", "aligned", "ngram", "Gr"])
def test_nbest_confidences_and_times_match_kaldi(fst_type, tmp_path):
    settings = {"beam": 30, "lattice_beam": 8, "lm_scale": 1, "alternatives": 8}
    graph = prepare_graph_path(fst_type, tmp_path)
    recognizer = Recognizer(toy_model.MODEL, graph, **settings)
    best_path_recognizer = Recognizer(toy_model.MODEL, graph, mbr=False, phones=True, **settings)
    for key in (f"unclear{index}" for index in range(4)):
        actual, expected = decode_reference_features(recognizer, key), KALDI_RESULTS[key]
        assert dict(actual.alternatives) == pytest.approx(dict(expected["nbest"]), abs=5e-3)
        phones = decode_reference_features(best_path_recognizer, key).phones
        assert [[phone.phone, phone.start] for phone in phones] == expected["phones"]
        assert [word.word for word in actual.words] == [word[0] for word in expected["words"]]
        # The MBR recursion averages where paths merge, so it depends on the lattice's topology.
        # The largest measured difference is 0.031, in seconds and in confidence.
        actual_values = [word[1:] for word in actual.words]
        assert_allclose(actual_values, [word[1:] for word in expected["words"]], atol=0.035)


def test_kaldi_programs_read_the_written_lattices(kaldi, tmp_path):
    graph = toy_model.DATA / "const.fst"
    path = tmp_path / "lattices"
    recognizer = Recognizer(toy_model.MODEL, graph, lm_scale=1, acoustic_scale=0.5, lattices=True)
    transcript = recognizer.transcribe(toy_model.synthesize_pcm("two wonder . drei 넷", noise=0.05))
    assert len(transcript) > 1
    path.write_text("".join(format_kaldi_lattice("key", (result.lattice for result in transcript))))
    model, boundaries = (
        toy_model.MODEL / "am/final.mdl",
        toy_model.MODEL / "graph/phones/word_boundary.int",
    )
    lattices = run_program(kaldi / "lattice-align-words", boundaries, model, f"ark:{path}", "ark:-")
    flags = ["--acoustic-scale=0.5", "--frame-shift=0.03", "ark:-", "-"]
    lines = run_program(kaldi / "lattice-to-ctm-conf", *flags, input=lattices).decode().splitlines()
    rows = np.array([line.split()[2:] for line in lines], float)
    assert [list(toy_model.LEXICON)[int(row[2]) - 1] for row in rows] == transcript.text.split()
    # Kaldi prints two decimal places.
    assert_allclose(
        rows[:, [0, 3]], [(word.start, word.confidence) for word in transcript.words], atol=0.011
    )
