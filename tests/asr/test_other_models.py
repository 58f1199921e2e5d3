"""A hybrid model, built by Kaldi's programs and decoded by its online decoder.

Unlike a chain model, it has several states per phone, priors and no subsampling. It is for 8 kHz
and has no i-vectors. Its weights are random, so it outputs many arbitrary words.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose

from nnet3c.asr.recognizer import Recognizer
from tests import toy_model
from tests.helpers import format_layer, run_program

POSITIONS = {"B": "begin", "I": "internal", "E": "end", "S": "singleton"}
PHONES = [
    "<eps>",
    "sil",
    *(f"{tone}_{position}" for tone in toy_model.TONES for position in POSITIONS),
]
LEXICON = {word: tones for word, tones in toy_model.LEXICON.items() if word != "won"}
FEATURES = {
    "mfcc": (13, "--feature-type=mfcc"),
    "fbank": (23, "--feature-type=fbank"),
    "mfcc with pitch": (
        16,
        "--feature-type=mfcc --add-pitch=true --online-pitch-config=conf/pitch",
    ),
}
BUILD_SCRIPT = """
    echo clip clip.wav > wav.scp
    online2-wav-dump-features --config=conf/online.conf 'ark:echo clip clip|' scp:wav.scp ark:- |
        compute-cmvn-stats ark:- conf/stats
    echo --cmvn-config=conf/cmvn >> conf/online.conf
    echo --global-cmvn-stats=conf/stats >> conf/online.conf
    gmm-init-mono topo 1 mono.mdl tree
    nnet3-init net.config - | nnet3-am-init mono.mdl - - |
        nnet3-am-adjust-priors - priors final.mdl
    fstcompile L.txt | fstarcsort --sort_type=olabel > L.fst
    fstcompile G.txt > G.fst
    compile-graph --self-loop-scale=0.1 tree final.mdl L.fst G.fst graph/HCLG.fst
    online2-wav-nnet3-latgen-faster --config=conf/online.conf --chunk-length=0.2 --beam=13 \
        --lattice-beam=6 final.mdl graph/HCLG.fst 'ark:echo clip clip|' scp:wav.scp ark:- |
        lattice-align-words graph/phones/word_boundary.int final.mdl ark:- ark:- |
        lattice-to-ctm-conf --acoustic-scale=0.1 --confidence-digits=4 ark:- -
"""


def format_topology(phones, state_count):
    """State 3, which only silence has, can return to state 1, as in Kaldi's recipes."""
    lines = [f"<TopologyEntry> <ForPhones> {' '.join(map(str, phones))} </ForPhones>"]
    for state in range(state_count):
        targets = [state, state + 1, 1] if state == 3 else [state, state + 1]
        arcs = " ".join(f"<Transition> {target} {1 / len(targets)}" for target in targets)
        lines.append(f"<State> {state} <PdfClass> {state} {arcs} </State>")
    return "\n".join([*lines, f"<State> {state_count} </State> </TopologyEntry>"])


def format_lexicon():
    lines = [f"0 0 {PHONES.index('sil')} 0 1"]
    state_count = 0
    for label, tones in enumerate(LEXICON.values(), 1):
        positions = "S" if len(tones) == 1 else f"B{'I' * (len(tones) - 2)}E"
        path = [0, *range(state_count + 1, state_count + len(tones)), 0]
        state_count += len(tones)
        for index, (tone, position) in enumerate(zip(tones, positions)):
            phone = PHONES.index(f"{tone}_{position}")
            lines.append(f"{path[index]} {path[index + 1]} {phone} {0 if index else label}")
    return "\n".join([*lines, "0"])


@pytest.mark.parametrize("features", FEATURES)
def test_a_hybrid_telephone_model_gives_kaldis_words_and_times(
    features, kaldi, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    dim, options = FEATURES[features]
    pdf_count = 5 + 3 * (len(PHONES) - 2)
    words = range(1, len(LEXICON) + 1)
    affine = f"input-dim={2 * dim} output-dim={pdf_count} param-stddev=5"
    files = {
        "conf/online.conf": "\n".join(
            [*options.split(), "--mfcc-config=conf/frames", "--fbank-config=conf/frames"]
        ),
        "conf/frames": "--sample-frequency=8000\n--dither=0",
        "conf/pitch": "--sample-frequency=8000\n--delta-pitch-noise-stddev=0",
        "conf/cmvn": "--norm-vars=true",
        "topo": f"<Topology> {format_topology([1], 5)} "
        f"{format_topology(range(2, len(PHONES)), 3)} </Topology>",
        "net.config": f"input-node name=input dim={dim}\n"
        + format_layer("affine", "Affine", affine, "Append(Offset(input, -2), Offset(input, 3))")
        + format_layer("softmax", "LogSoftmax", f"dim={pdf_count}", "affine")
        + "output-node name=output input=softmax",
        "priors": f"[ {' '.join(map(str, np.random.default_rng(0).uniform(1, 9, pdf_count)))} ]",
        "L.txt": format_lexicon(),
        "G.txt": "\n".join([*(f"0 0 {word} {word} {word / 10}" for word in words), "0"]),
        "graph/words.txt": "\n".join(
            f"{word} {number}" for number, word in enumerate(["<eps>", *LEXICON])
        ),
        "graph/phones/word_boundary.int": "\n".join(
            f"{number} {POSITIONS.get(name[2:], 'nonword')}"
            for number, name in enumerate(PHONES[1:], 1)
        ),
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n", "utf-8")
    soundfile.write(
        "clip.wav",
        toy_model.synthesize_pcm(f"{toy_model.SENTENCE} oh one <b>&", rate=8000, noise=0.05),
        8000,
    )
    environment = os.environ | {"PATH": f"{kaldi}:{os.environ['PATH']}"}
    ctm_text = run_program("bash", "-eo", "pipefail", "-c", BUILD_SCRIPT, env=environment)
    start, duration, label, confidence = np.loadtxt(ctm_text.splitlines(), usecols=range(2, 6)).T

    actual = Recognizer(tmp_path, endpointing=False).transcribe("clip.wav").words
    assert len(actual) > 5
    assert [word.word for word in actual] == [list(LEXICON)[int(number) - 1] for number in label]
    # Kaldi prints times to 0.01 s. The largest measured difference is 0.008 s.
    assert_allclose([word[1:3] for word in actual], np.c_[start, start + duration], atol=0.01)
    # MBR's approximate posteriors depend on where a lattice's paths join, which differs between the
    # two determinisers. The measured errors are at most 0.042, and 0.005 on average.
    errors = np.abs([word.confidence for word in actual] - confidence)
    assert errors.max() < 0.05
    assert errors.mean() < 0.006
