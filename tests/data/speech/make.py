"""Generates every file in this directory with real Kaldi, OpenFst and Vosk.

Usage: python -m tests.data.speech.make
"""

import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile

import nnet3c
from nnet3c.network import HmmState, TransitionModel
from support import peers
from support.recognizers import create_vosk_transcriber
from tests import toy_model
from tests.helpers import format_layer, parse_network, read_table, write_table
from tests.toy_model import DATA, LEXICON, MODEL, TONES

KALDI = peers.install_kaldi()
POSITIONS = {"B": "begin", "I": "internal", "E": "end", "S": "singleton"}
PHONES = ["<eps>", "sil", *(f"{tone}_{position}" for tone in TONES for position in POSITIONS)]
WORDS = ["<eps>", *LEXICON]
DISAMBIGUATION = [2 * len(PHONES) - 1, 2 * len(PHONES)]
LONG_TEXT = "two wonder . drei 넷 oh . . . <b>& two one drei . wonder oh two 넷 drei"
CONFIGS = {
    "conf/mfcc.conf": "--use-energy=false\n--high-freq=3800\n--dither=0\n",
    "conf/model.conf": "--beam=13\n--lattice-beam=4\n--max-active=1000\n--acoustic-scale=1.0\n"
    "--frame-subsampling-factor=3\n--endpoint.silence-phones=1\n",
    "ivector/splice.conf": "--left-context=2\n--right-context=1\n",
    "ivector/online_cmvn.conf": "--cmn-window=150\n--speaker-frames=150\n--global-frames=50\n",
    "graph/disambig_tid.int": "".join(f"{label}\n" for label in DISAMBIGUATION),
    "graph/phones.txt": "".join(f"{name} {number}\n" for number, name in enumerate(PHONES)),
    "graph/phones/word_boundary.int": "".join(
        f"{number} {POSITIONS.get(name[2:], 'nonword')}\n"
        for number, name in enumerate(PHONES[1:], 1)
    ),
}
rng = np.random.default_rng(0)


def run_script(script: str) -> str:
    environment = os.environ | {
        "PATH": f"{KALDI}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{KALDI.parent}/lib/fst:{KALDI.parent}/lib",
        "M": str(MODEL),
        "D": str(DATA),
    }
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    return subprocess.check_output(command, env=environment, text=True)


def compute_features(samples, program="compute-mfcc-feats --config=$M/conf/mfcc.conf"):
    soundfile.write("clip.wav", samples, toy_model.RATE)
    run_script(f"echo clip clip.wav | {program} scp:- ark:clip.ark")
    return read_table("ark:clip.ark")["clip"]


def make_extractor():
    compute_features(toy_model.synthesize_pcm(LONG_TEXT, noise=0.02))
    write_table("ark:lda.ark", {"lda": 0.03 * rng.standard_normal((6, 4 * 13 + 1), np.float32)})
    run_script("""
        copy-matrix lda.ark:4 $M/ivector/final.mat
        compute-cmvn-stats --binary=false ark:clip.ark $M/ivector/global_cmvn.stats
        apply-cmvn $M/ivector/global_cmvn.stats ark:clip.ark ark:- |
            splice-feats --config=$M/ivector/splice.conf ark:- ark:- |
            transform-feats $M/ivector/final.mat ark:- ark:- |
            gmm-global-init-from-feats --num-gauss=8 --num-iters=3 ark:- $M/ivector/final.dubm
        gmm-global-to-fgmm $M/ivector/final.dubm full.ubm
        ivector-extractor-init --ivector-dim=4 --use-weights=false full.ubm $M/ivector/final.ie
        ivector-extractor-copy --binary=false $M/ivector/final.ie $D/text.ie
    """)


def make_model():
    """Writes a linear classifier of tones. Each tone has a forward pdf and a self-loop pdf."""
    times = np.arange(8000) / toy_model.RATE
    rows, classes = [], []
    for index, frequency in enumerate([0, *TONES.values()]):
        for noise in (0.001, 0.003, 0.02):
            samples = 0.3 * np.sin(2 * np.pi * frequency * times) + noise * rng.standard_normal(
                8000
            )
            rows.append(compute_features(samples))
            classes += [index] * len(rows[-1])
    inputs = np.column_stack([np.concatenate(rows), np.ones(len(classes))])
    weights = 8 * np.linalg.lstsq(inputs, np.eye(5)[classes])[0].T.repeat(2, axis=0)
    random_weights = 0.005 * rng.standard_normal((10, 13)), 0.15 * rng.standard_normal((10, 4))
    matrix = np.column_stack(
        [weights[:, :-1], *random_weights, weights[:, -1] - np.tile([1, 0], 5)]
    )
    Path("affine.mat").write_text(
        "[\n" + "\n".join(" ".join(map(str, row)) for row in matrix) + " ]"
    )
    source = "Append(input, Offset(input, 5), ReplaceIndex(ivector, t, 0))"
    network = parse_network(
        "input-node name=input dim=13\ninput-node name=ivector dim=4\n"
        + format_layer("tones", "FixedAffine", "matrix=affine.mat", source)
        + "output-node name=output input=tones\n"
    )
    topology = (HmmState(0, 1, ((0, 0.5), (1, 0.5))), HmmState(-1, -1, ()))
    pdfs = [2 * ("sabcd".index(name[0])) for name in PHONES[1:]]
    tuples = np.array([(phone, 0, pdf, pdf + 1) for phone, pdf in enumerate(pdfs, 1)])
    log_probs = np.full(2 * len(pdfs) + 1, np.log(0.5), np.float32)
    transitions = TransitionModel(
        (topology,), dict.fromkeys(range(1, len(PHONES)), 0), tuples, log_probs
    )
    nnet3c.save(replace(network, transition_model=transitions), MODEL / "am/final.mdl")


def format_lexicon() -> str:
    lines, last_state = [], 0
    for word, tones in [*LEXICON.items(), ("<eps>", "")]:
        positions = "S" if len(tones) == 1 else f"B{'I' * (len(tones) - 2)}E"
        source, label = 0, WORDS.index(word)
        for name in [f"{tone}_{position}" for tone, position in zip(tones, positions)] or ["sil"]:
            last_state += 1
            transition_id = 2 * PHONES.index(name)
            lines += [
                f"{source} {last_state} {transition_id} {label} 0.7",
                f"{last_state} {last_state} {transition_id - 1} 0 0.1",
            ]
            source, label = last_state, 0
        lines.append(f"{source} 0 {DISAMBIGUATION[word == 'won']} 0 0")
    return "\n".join([*lines, "0\n"])


def format_trigram() -> str:
    words = range(1, len(WORDS))
    pairs = [(previous, word) for previous in (0, *words) for word in words if rng.random() < 0.3]
    histories = [(0,), (), *((word,) for word in words), *pairs[::2]]
    lines = []
    for state, history in enumerate(histories):
        successors = (
            [word for previous, word in pairs if history == (previous,)]
            if len(history) < 2
            else [1, 4]
        )
        for word in successors if history else words:
            suffixes = ((*history, word)[start:] for start in range(3))
            target = histories.index(next(end for end in suffixes if end in histories))
            lines.append(f"{state} {target} {word} {word} {rng.uniform(0.5, 3):.3f}")
        if history:
            lines.append(f"{state} {histories.index(history[1:])} 0 0 {rng.uniform(0, 1):.3f}")
        if not history or rng.random() < 0.5:
            lines.append(f"{state} {rng.uniform(0.5, 2):.3f}")
    return "\n".join(lines) + "\n"


def make_graphs():
    Path("HCL.txt").write_text(format_lexicon())
    Path("G.txt").write_text(format_trigram())
    (DATA / "words.txt").write_text(
        "".join(f"{word} {label}\n" for label, word in enumerate(WORDS)), "utf-8"
    )
    run_script("""
        fstcompile HCL.txt | fstdeterminizestar | fstarcsort --sort_type=olabel > HCL.fst
        fstcompile G.txt | fstarcsort > G.fst
        fstcompose HCL.fst G.fst | fstrmsymbols $M/graph/disambig_tid.int > $D/vector.fst
        fstconvert --fst_type=const $D/vector.fst $D/const.fst
        fstconvert --fst_type=const --fst_align $D/vector.fst $D/aligned.fst
        fstconvert --fst_type=olabel_lookahead --save_relabel_opairs=pairs HCL.fst $M/graph/HCLr.fst
        fstrelabel --relabel_ipairs=pairs G.fst | fstarcsort |
            fstconvert --fst_type=const > $D/Gr.fst
    """)
    new_labels = {0: 0} | dict(np.loadtxt("pairs", int).tolist())
    Path("new.txt").write_text(
        "".join(f"{word} {new_labels[label]}\n" for label, word in enumerate(WORDS)), "utf-8"
    )
    run_script("""
        fstproject $D/Gr.fst | fstsymbols --isymbols=new.txt --osymbols=new.txt |
            fstconvert --fst_type=ngram - $M/graph/Gr.fst
    """)


def make_references():
    clip = toy_model.synthesize_pcm(toy_model.SENTENCE)
    arrays = {}
    arrays["fbank"] = compute_features(
        clip[:16000], "compute-fbank-feats --dither=0 --window-type=hamming --snip-edges=false"
    )
    arrays["pitch"] = compute_features(
        clip,
        "compute-and-process-kaldi-pitch-feats --delta-pitch-noise-stddev=0 "
        "--frames-per-chunk=20 --simulate-first-pass-online=true",
    )
    arrays["mfcc"] = compute_features(clip)
    run_script("""
        I=$M/ivector
        apply-cmvn-online --config=$I/online_cmvn.conf --norm-vars=true --skip-dims=2 \
            $I/global_cmvn.stats ark:clip.ark ark:cmvn.ark
        ivector-extract-online2 --splice-config=$I/splice.conf --cmvn-config=$I/online_cmvn.conf \
            --lda-matrix=$I/final.mat --global-cmvn-stats=$I/global_cmvn.stats --max-count=100 \
            --diag-ubm=$I/final.dubm --ivector-extractor=$I/final.ie \
            'ark:echo clip clip|' ark:clip.ark ark:ivectors.ark
    """)
    arrays |= {name: read_table(f"ark:{name}.ark")["clip"] for name in ("cmvn", "ivectors")}

    # Each mixes the sentence with a shifted copy, so that its lattice has many paths.
    frames = arrays["mfcc"]
    mixed_utterances = {}
    for index in range(4):
        mixed_frames = (frames[:200] + frames[23 + 17 * index :][:200]) / 2
        mixed_utterances[f"unclear{index}"] = mixed_frames + rng.standard_normal(
            mixed_frames.shape, np.float32
        )
    write_table("ark:unclear.ark", mixed_utterances)
    write_table("ark:iv.ark", dict.fromkeys(mixed_utterances, arrays["ivectors"][:20]))
    run_script("""
        nnet3-latgen-faster-looped --beam=30 --lattice-beam=8 --acoustic-scale=1 \
            --frame-subsampling-factor=3 --frames-per-chunk=24 --online-ivector-period=10 \
            --online-ivectors=ark:iv.ark $M/am/final.mdl $D/const.fst ark:unclear.ark ark:lat.ark
        lattice-align-words $M/graph/phones/word_boundary.int $M/am/final.mdl ark:lat.ark ark:- |
            lattice-to-ctm-conf --frame-shift=0.03 --confidence-digits=4 ark:- words.ctm
        lattice-to-nbest --n=8 ark:lat.ark ark:- |
            nbest-to-linear ark:- ark:/dev/null ark,t:nbest ark,t:graph ark,t:acoustic
        lattice-best-path ark:lat.ark ark:/dev/null ark:- |
            ali-to-phones --ctm-output --frame-shift=0.03 $M/am/final.mdl ark:- phones.ctm
    """)
    np.savez_compressed(DATA / "kaldi.npz", **arrays, **mixed_utterances)

    def read_fields(name):
        return [line.split() for line in Path(name).read_text().splitlines()]

    results = {key: {"words": [], "phones": [], "nbest": []} for key in mixed_utterances}
    for key, _, start, duration, word, confidence in read_fields("words.ctm"):
        end = round(float(start) + float(duration), 2)
        results[key]["words"].append([WORDS[int(word)], float(start), end, float(confidence)])
    for key, _, start, _, phone in read_fields("phones.ctm"):
        results[key]["phones"].append([PHONES[int(phone)], float(start)])
    for (key, *words), graph, acoustic in zip(*map(read_fields, ("nbest", "graph", "acoustic"))):
        text, cost = (
            " ".join(WORDS[int(word)] for word in words),
            float(graph[1]) + float(acoustic[1]),
        )
        results[key.split("-")[0]]["nbest"].append([text, round(cost, 3)])
    vosk_words = create_vosk_transcriber(str(MODEL))(
        toy_model.synthesize_pcm(LONG_TEXT, noise=0.05), toy_model.RATE
    )
    results["vosk"] = {"text": LONG_TEXT, "noise": 0.05, "words": vosk_words}
    entries = (
        f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}"
        for key, value in results.items()
    )
    (DATA / "results.json").write_text("{\n" + ",\n".join(entries) + "\n}\n", "utf-8")


if __name__ == "__main__":
    shutil.rmtree(MODEL, ignore_errors=True)
    for name in ("am", "conf", "graph/phones", "ivector"):
        (MODEL / name).mkdir(parents=True)
    for name, content in CONFIGS.items():
        (MODEL / name).write_text(content)
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        for step in (make_extractor, make_model, make_graphs, make_references):
            step()
