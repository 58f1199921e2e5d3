"""Runs Kaldi's decoders and OpenFst's programs, as references for `nnet3c decode`."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from nnet3c.formats.openfst import read_fst


def read_word_table(graph_directory: Path) -> dict[str, str]:
    """Returns the words of `graph_directory`/words.txt, keyed by the text of their labels."""
    lines = (graph_directory / "words.txt").read_text("utf-8").splitlines()
    return {label: word for word, label in map(str.split, lines)}


def transcribe_with_kaldi(kaldi_bin: Path, model_directory: Path, clips: list[Path]) -> list[str]:
    """Returns the best path of online2-wav-nnet3-latgen-faster for each of `clips`.

    `model_directory` has the demo model's layout, and supplies the decoder's options.
    """
    with tempfile.TemporaryDirectory() as directory:
        wav_scp = Path(directory, "wav.scp")
        wav_scp.write_text("".join(f"{key} {clip.resolve()}\n" for key, clip in enumerate(clips)))
        spk2utt = Path(directory, "spk2utt")
        spk2utt.write_text("".join(f"{key} {key}\n" for key in range(len(clips))))
        lattices = f"ark:{directory}/lattices"
        decode_command = [
            kaldi_bin / "online2-wav-nnet3-latgen-faster",
            *("--config=conf/model.conf", "--feature-type=fbank", "--fbank-config=conf/fbank.conf"),
            *("am/final.mdl", "graph/HCLG.fst", f"ark:{spk2utt}", f"scp:{wav_scp}", lattices),
        ]
        subprocess.run(decode_command, cwd=model_directory, capture_output=True, check=True)
        best_path_command = [kaldi_bin / "lattice-best-path", lattices, "ark,t:-"]
        process = subprocess.run(best_path_command, capture_output=True, text=True, check=True)
    words = read_word_table(model_directory / "graph")
    best_paths = {int(key): labels for key, *labels in map(str.split, process.stdout.splitlines())}
    return [" ".join(words[label] for label in best_paths[key]) for key in range(len(clips))]


def build_static_graph(
    kaldi_bin: Path, model_directory: Path, output_directory: Path, word_count: int
) -> Path:
    """Composes the model's HCLr with a loop of its grammar's `word_count` likeliest unigrams.

    Returns the directory that holds the resulting HCLG.fst and words.txt.
    """
    grammar = read_fst(model_directory / "graph/Gr.fst")
    unigrams = grammar.arcs[: grammar.arc_offsets[1]]
    likeliest_indexes = np.argsort(unigrams["cost"], kind="stable")[:word_count]
    arcs = np.sort(unigrams[likeliest_indexes], order="input")

    graph_directory = output_directory / "graph"
    graph_directory.mkdir()
    arc_lines = (f"0 0 {label} {word} {cost}\n" for label, word, cost, _ in arcs.tolist())
    (graph_directory / "G.txt").write_text("".join(arc_lines) + "0\n")
    symbol_lines = (b"%s %d\n" % (word, label) for label, word in grammar.output_symbols.items())
    (graph_directory / "words.txt").write_bytes(b"".join(symbol_lines))

    library_directory = kaldi_bin.parent / "lib"
    environment = os.environ | {"LD_LIBRARY_PATH": f"{library_directory}/fst:{library_directory}"}
    for program, *arguments in (
        ("fstcompile", "G.txt", "G.fst"),
        ("fstcompose", model_directory / "graph/HCLr.fst", "G.fst", "composed.fst"),
        ("fstrmsymbols", model_directory / "graph/disambig_tid.int", "composed.fst", "vector.fst"),
        ("fstconvert", "--fst_type=const", "vector.fst", "HCLG.fst"),
    ):
        command = [kaldi_bin / program, *arguments]
        subprocess.run(
            command, cwd=graph_directory, env=environment, check=True, capture_output=True
        )
    return graph_directory


def build_static_commands(
    kaldi_bin: Path,
    model_directory: Path,
    graph_directory: Path,
    rspecifiers: tuple[str, str],
    output_prefix: Path,
) -> tuple[list, list]:
    """Returns Kaldi's decoding command and the equivalent arguments of `nnet3c decode`.

    `rspecifiers` names the features and the i-vectors. Both commands write lattices, and write
    words to `output_prefix` with the suffix .kaldi or .nnet3c.
    """
    features, ivectors = rspecifiers
    shared_options = [
        *(f"--online-ivectors={ivectors}", "--online-ivector-period=10", "--frames-per-chunk=24"),
        *("--beam=10", "--lattice-beam=2", "--max-active=3000", "--min-active=200"),
        *("--acoustic-scale=1", "--frame-subsampling-factor=3"),
    ]
    kaldi_command = [
        *(kaldi_bin / "nnet3-latgen-faster-looped", *shared_options, "--allow-partial"),
        *(model_directory / "am/final.mdl", graph_directory / "HCLG.fst", features),
        *(f"ark:{output_prefix}.lat", f"ark,t:{output_prefix}.kaldi"),
    ]
    nnet3c_arguments = [
        *(model_directory, features, *shared_options),
        *("--graph", graph_directory, "--no-mbr", "--lm-scale=1"),
        *("--lattices", f"{output_prefix}.lat", "--output", f"{output_prefix}.nnet3c"),
    ]
    return kaldi_command, nnet3c_arguments


def read_static_results(graph_directory: Path, output_prefix: Path) -> tuple[list, list]:
    """Returns the word lists that the commands of `build_static_commands` wrote, Kaldi's first."""

    def read_token_lists(suffix: str) -> list[list[str]]:
        lines = Path(f"{output_prefix}.{suffix}").read_text("utf-8").splitlines()
        return [line.split()[1:] for line in lines]

    words = read_word_table(graph_directory)
    kaldi_words = [[words[label] for label in labels] for labels in read_token_lists("kaldi")]
    return kaldi_words, read_token_lists("nnet3c")
