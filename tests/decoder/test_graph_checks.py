"""Graphs and symbol tables that do not match the acoustic model, and unknown phrase words."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nnet3c
from nnet3c.asr.recognizer import Recognizer
from nnet3c.formats.model_directory import DEMO_DIRECTORY
from nnet3c.formats.symbol_table import SymbolTable
from nnet3c.lm.spelling import find_similar_symbols
from support.recognizers import create_vosk_transcriber
from tests import toy_model
from tests.asr.test_other_models import PHONES, POSITIONS, format_lexicon, format_topology
from tests.helpers import format_layer, run_program

ALL_PHONES = range(1, len(PHONES))


def format_entry(*states):
    lines = [f"<State> {index} {state} </State>" for index, state in enumerate([*states, ""])]
    phones = " ".join(map(str, ALL_PHONES))
    return f"<TopologyEntry> <ForPhones> {phones} </ForPhones> {' '.join(lines)} </TopologyEntry>"


def format_state(pdf_classes, *targets):
    arcs = (f"<Transition> {target} {1 / len(targets)}" for target in targets)
    return " ".join([pdf_classes, *arcs])


TOPOLOGIES = {
    "hybrid": f"{format_topology([1], 5)} {format_topology(ALL_PHONES[1:], 3)}",
    "chain": format_entry(format_state("<ForwardPdfClass> 0 <SelfLoopPdfClass> 1", 0, 1)),
    "old chain": format_entry(
        format_state("<PdfClass> 0", 1, 2), format_state("<PdfClass> 1", 1, 2)
    ),
    "nonemitting start": format_entry(
        format_state("", 1, 2),
        format_state("<PdfClass> 0", 4),
        format_state("<PdfClass> 2", 3),
        format_state("<PdfClass> 1", 3, 4),
    ),
}
BUILD_SCRIPT = """
    gmm-init-mono topo 1 mono.mdl tree
    sed -i "s/PDFS/$(am-info mono.mdl | awk '/pdfs/ {print $NF}')/" net.config
    nnet3-init net.config - | nnet3-am-init mono.mdl - final.mdl
    fstcompile L.txt | fstcomposecontext --context-size=1 --central-position=0 ilabels > CL.fst
    make-h-transducer ilabels tree final.mdl | fsttablecompose - CL.fst | fstrmepslocal > HCL.fst
    add-self-loops --reorder=true final.mdl HCL.fst HCLG.fst
    add-self-loops --reorder=false final.mdl HCL.fst unordered.fst
"""


@pytest.fixture(scope="module")
def kaldi_models(kaldi, tmp_path_factory):
    """Returns a model directory for each topology, with graphs from Kaldi's programs."""
    directories = {}
    for name, entries in TOPOLOGIES.items():
        directories[name] = directory = tmp_path_factory.mktemp("model")
        files = {
            "topo": f"<Topology> {entries} </Topology>",
            "net.config": "input-node name=input dim=13\n"
            + format_layer("affine", "Affine", "input-dim=13 output-dim=PDFS", "input")
            + "output-node name=output input=affine",
            "L.txt": format_lexicon(),
            "words.txt": "\n".join(f"w{label} {label}" for label in range(10)),
            "word_boundary.int": "\n".join(
                f"{phone} {POSITIONS.get(PHONES[phone][2:], 'nonword')}" for phone in ALL_PHONES
            ),
        }
        for file_name, text in files.items():
            (directory / file_name).write_text(text + "\n")
        environment = os.environ | {"PATH": f"{kaldi}:{os.environ['PATH']}"}
        run_program("bash", "-eo", "pipefail", "-c", BUILD_SCRIPT, env=environment, cwd=directory)
    return directories


@pytest.mark.parametrize("graph_name", ["HCLG.fst", "unordered.fst"])
@pytest.mark.parametrize("model_topology", TOPOLOGIES)
def test_a_graph_is_accepted_only_with_its_own_topology(kaldi_models, model_topology, graph_name):
    for graph_topology, directory in kaldi_models.items():
        arguments = kaldi_models[model_topology], directory / graph_name
        if graph_topology == model_topology:
            Recognizer(*arguments, backend="numpy")
        else:
            with pytest.raises(nnet3c.Error, match=rf"{graph_name} .*transition id.*final.mdl"):
                Recognizer(*arguments, backend="numpy")


@pytest.mark.parametrize(
    ("name", "expected"), [("hybrid", (0.1, 1)), ("chain", (1, 3)), ("old chain", (1, 3))]
)
def test_chain_models_are_recognised_by_their_topology(kaldi_models, name, expected):
    conventions = nnet3c.load(kaldi_models[name]).conventions
    assert (conventions.acoustic_scale, conventions.frame_subsampling_factor) == expected


@pytest.mark.parametrize("name", ["old chain", "hybrid"])
def test_old_vosk_layout_matches_vosk_for_any_topology(kaldi_models, tmp_path, name):
    pytest.importorskip("vosk")
    directory = shutil.copytree(kaldi_models[name], tmp_path / "model")
    (directory / "mfcc.conf").write_text("--dither=0\n")
    samples = toy_model.synthesize_pcm(toy_model.SENTENCE, noise=0.05)
    expected = [
        word for word, *_ in create_vosk_transcriber(str(directory))(samples, toy_model.RATE)
    ]
    assert len(expected) > 3
    assert Recognizer(directory).transcribe(samples).text.split() == expected


@pytest.mark.parametrize(
    "graph", [None, toy_model.DATA / "const.fst"], ids=["look-ahead", "static"]
)
def test_a_graph_that_contradicts_the_word_boundaries_is_rejected(tmp_path, graph):
    model = toy_model.copy_model(tmp_path)
    path = model / "graph/phones/word_boundary.int"
    phones, positions = np.loadtxt(path, str).T
    np.savetxt(path, np.c_[phones, np.roll(positions, 1)], "%s")
    with pytest.raises(nnet3c.Error, match=r"\.fst has the .*final.mdl.*word_boundary.int"):
        Recognizer(model, graph)


def test_the_demo_graph_is_rejected_with_another_acoustic_model(korean, tmp_path):
    for name in ("HCLG.fst", "words.txt"):
        shutil.copy(DEMO_DIRECTORY / "graph" / name, tmp_path)
    with pytest.raises(nnet3c.Error, match=r"HCLG.fst has the transition id.*final.mdl"):
        Recognizer(korean, tmp_path, backend="numpy")


@pytest.mark.parametrize(("name", "symbol"), [("words.txt", "drei"), ("phones.txt", "sil")])
def test_latin1_symbol_table_error_gives_a_conversion_command(tmp_path, name, symbol):
    model = toy_model.copy_model(tmp_path)
    graph = Path(shutil.copy(toy_model.DATA / "const.fst", model / "graph"))
    shutil.copy(toy_model.DATA / "words.txt", model / "graph")
    path = graph.with_name(name)
    text = path.read_text("utf-8").replace(symbol, "zwölf").replace("넷", "four")
    path.write_text(text, "latin-1")
    with pytest.raises(nnet3c.Error, match=rf"{name}:\d+: .*zw\\xf6lf.*not valid UTF-8") as raised:
        Recognizer(model, graph)
    command = shlex.split(raised.value.remedy.split("`")[1])
    assert command[-1] == str(path)
    if shutil.which("iconv"):
        assert subprocess.check_output(command).decode() == text


def test_a_latin1_table_inside_a_graph_is_rejected(tmp_path):
    path = toy_model.copy_model(tmp_path) / "graph/Gr.fst"
    path.write_bytes(path.read_bytes().replace(b"drei", "dréi".encode("latin-1")))
    with pytest.raises(nnet3c.Error, match=r"Gr.fst: 1 of the 9 words .*not valid UTF-8"):
        Recognizer(path.parent.parent)


@pytest.mark.parametrize(
    ("word", "expected"), [("wondre", "wonder"), ("TWO", "two"), ("dréi", "drei"), ("네", "넷")]
)
def test_an_unknown_phrase_word_gets_spelling_suggestions(recognizer, word, expected):
    with pytest.raises(nnet3c.Error, match=f"For '{word}', did you mean '{expected}'"):
        recognizer.stream(phrases=[f"one {word}"])


@pytest.mark.parametrize("word", ["eps>", "xyzzy"])
def test_only_similar_words_that_the_graph_outputs_are_suggested(recognizer, word):
    with pytest.raises(nnet3c.Error, match="no such words") as raised:
        recognizer.stream(phrases=[word])
    assert "did you mean" not in str(raised.value)


def test_a_misspelled_word_is_found_in_a_large_vocabulary():
    rng = np.random.default_rng(0)
    letters = rng.integers(ord("a"), ord("z") + 1, (250_000, 12), np.uint8)
    words = [row.tobytes()[:size] for row, size in zip(letters, rng.integers(7, 13, len(letters)))]
    symbols = SymbolTable.from_entries(enumerate(words))
    for word in (word.decode() for word in words[::50_000]):
        for misspelled in (word[1:], word.upper(), word[:2] + word[3] + word[2] + word[4:]):
            assert word in find_similar_symbols(symbols, misspelled)[:3]
