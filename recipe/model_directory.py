"""Writes the model directory in Vosk's layout, using Kaldi's programs."""

import math
import subprocess
from dataclasses import replace
from pathlib import Path

import nnet3c
from recipe.augment import HIGH_FREQUENCY, LOW_FREQUENCY, MEL_BIN_COUNT
from recipe.loss import WORD_PROBABILITY
from recipe.network import SUBSAMPLING_FACTOR, Tdnnf
from recipe.voices import SAMPLE_RATE
from recipe.words import PHONES, UNKNOWN_WORD, WORD_PHONES

WORD_COST, UNKNOWN_WORD_COST = 2.0, 6.0
"""Insertion penalties. Without them, a model trained on synthetic speech inserts words and
outputs `[unk]` too often on real audio."""

FEATURE_OPTIONS = f"""--sample-frequency={SAMPLE_RATE} --num-mel-bins={MEL_BIN_COUNT}
    --low-freq={LOW_FREQUENCY} --high-freq={HIGH_FREQUENCY}
    --dither=0 --allow-downsample=true --allow-upsample=true"""
DECODER_OPTIONS = f"""--frame-subsampling-factor={SUBSAMPLING_FACTOR} --frames-per-chunk=24
    --acoustic-scale=1.0 --beam=20 --lattice-beam=6 --max-active=7000 --endpoint.silence-phones=1"""
TOPOLOGY = f"""<Topology> <TopologyEntry>
    <ForPhones> {" ".join(str(phone + 1) for phone in range(len(PHONES)))} </ForPhones>
    <State> 0 <ForwardPdfClass> 0 <SelfLoopPdfClass> 1
    <Transition> 0 0.5 <Transition> 1 0.5 </State> <State> 1 </State>
    </TopologyEntry> </Topology>"""
KALDI_COMMANDS = """fstcompile L.txt L.fst
    fstcompile G.txt G.fst
    gmm-init-mono topo 1 mono.mdl tree
    nnet3-init nnet.config nnet.raw
    nnet3-am-init mono.mdl nnet.raw nnet.mdl
    compile-graph tree nnet.mdl L.fst G.fst HCLG.fst"""


def build_lexicon_fst() -> list[str]:
    """Returns L as text. State 0 follows a word, state 1 follows silence, and labels start at 1."""
    lines = ["0 1 1 0", "0", "1"]
    for word, phones in enumerate(WORD_PHONES.values(), 1):
        lines += [f"{state} {phones[0] + 1} {phones[0] + 1} {word}" for state in (0, 1)]
        lines += [
            f"{phone} {0 if phone == phones[-1] else phone + 1} {phone + 1} 0"
            for phone in phones[1:]
        ]
    return lines


def build_grammar_fst() -> list[str]:
    costs = (
        WORD_COST + UNKNOWN_WORD_COST * (word == UNKNOWN_WORD) - math.log(WORD_PROBABILITY)
        for word in WORD_PHONES
    )
    return [*(f"0 0 {word} {word} {cost}" for word, cost in enumerate(costs, 1)), "0"]


def write_text_files(output_directory: Path, files: dict[str, list[str]]) -> None:
    for name, lines in files.items():
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / name).write_text("".join(f"{line}\n" for line in lines))


def write_model_directory(
    network: Tdnnf, kaldi_bin: Path, work_directory: Path, output_directory: Path
) -> None:
    write_text_files(
        work_directory,
        {"topo": [TOPOLOGY], "L.txt": build_lexicon_fst(), "G.txt": build_grammar_fst()},
    )
    network.write_config(work_directory / "nnet.config")
    for program, *arguments in map(str.split, KALDI_COMMANDS.splitlines()):
        subprocess.run([kaldi_bin / program, *arguments], cwd=work_directory, check=True)

    word_positions = ["nonword"]
    for phones in WORD_PHONES.values():
        word_positions += ["begin", *["internal"] * (len(phones) - 2), "end"]
    files = {
        "conf/fbank.conf": FEATURE_OPTIONS.split(),
        "conf/model.conf": DECODER_OPTIONS.split(),
        "graph/words.txt": [
            f"{word} {index}" for index, word in enumerate(["<eps>", *WORD_PHONES])
        ],
        "graph/phones.txt": [f"{phone} {index}" for index, phone in enumerate(["<eps>", *PHONES])],
        "graph/phones/word_boundary.int": [
            f"{index} {position}" for index, position in enumerate(word_positions, 1)
        ],
    }
    write_text_files(output_directory, files)
    (output_directory / "graph/HCLG.fst").write_bytes((work_directory / "HCLG.fst").read_bytes())

    (output_directory / "am").mkdir(exist_ok=True)
    model = set_batch_norm_statistics(nnet3c.load(work_directory / "nnet.mdl"), network)
    nnet3c.save(model, output_directory / "am/final.mdl")


def set_batch_norm_statistics(model: nnet3c.Network, network: Tdnnf) -> nnet3c.Network:
    """Returns `model` with the statistics of `network`, which an nnet3 config cannot specify."""
    components = dict(model.components)
    names = [name for name, component in components.items() if component.type == "BatchNorm"]
    for name, layer in zip(names, [network.input_layer, *network.layers], strict=True):
        mean, variance = layer.norm.running_mean.numpy(), layer.norm.running_var.numpy()
        statistics = {"TestMode": True, "Count": 1.0, "StatsMean": mean, "StatsVar": variance}
        components[name] = replace(components[name], fields=components[name].fields | statistics)
    return replace(model, components=components)
