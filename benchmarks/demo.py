"""Scores the demo model on one-word clips, with nnet3c's decoder and with Kaldi's.

Usage: python -m benchmarks.demo DIRECTORY... [--model MODEL_DIR]

A directory holds clips of the Free Spoken Digit Dataset (7_theo_10.wav), or has a subdirectory
for each word as Speech Commands does.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

import nnet3c
from benchmarks.timing import print_row
from nnet3c.formats.model_directory import DEMO_DIRECTORY
from support import peers
from support.kaldi_decoding import read_word_table, transcribe_with_kaldi
from support.scoring import DIGITS, parse_reference_word


def classify_reference(reference: str, vocabulary: set[str]) -> str:
    if reference in DIGITS:
        return "digits"
    if reference in vocabulary:
        return "commands"
    return "other words" if reference else "noise"


def is_correct(hypothesis: str, reference: str, vocabulary: set[str]) -> bool:
    """For a `reference` outside `vocabulary`, only `[unk]` or no word is correct."""
    if reference in vocabulary:
        return hypothesis == reference
    return set(hypothesis.split()) <= {"[unk]"}


def score_clips(clips: list[Path], model_directory: Path) -> None:
    vocabulary = set(read_word_table(model_directory / "graph").values())
    recognizer = nnet3c.Recognizer(model_directory)
    best_path_recognizer = nnet3c.Recognizer(model_directory, mbr=False, lm_scale=1)
    kaldi_hypotheses = transcribe_with_kaldi(peers.install_kaldi(), model_directory, clips)
    scores_by_category = defaultdict(list)
    error_counts = Counter()
    agreement_count = 0
    for clip, kaldi_hypothesis in zip(clips, kaldi_hypotheses):
        reference = parse_reference_word(clip)
        hypothesis = recognizer.transcribe(clip).text
        scores_by_category[classify_reference(reference, vocabulary)].append(
            [is_correct(text, reference, vocabulary) for text in (hypothesis, kaldi_hypothesis)]
        )
        if not is_correct(hypothesis, reference, vocabulary):
            error_counts[f"{reference or 'noise'} -> {hypothesis or 'no word'}"] += 1
        agreement_count += best_path_recognizer.transcribe(clip).text == kaldi_hypothesis

    print_row("Clips", "Count", "Accuracy", "With Kaldi's decoder", header=True)
    for category, scores in sorted(scores_by_category.items()):
        accuracy, kaldi_accuracy = np.mean(scores, axis=0)
        print_row(category, f"{len(scores):,}", f"{accuracy:.1%}", f"{kaldi_accuracy:.1%}")
    print(f"\nThe best path has Kaldi's words for {agreement_count:,} of {len(clips):,} clips.")
    frequent_errors = [f"{error} ({count})" for error, count in error_counts.most_common(12)]
    print(f"Most frequent errors: {', '.join(frequent_errors) or 'none'}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIRECTORY")
    parser.add_argument(
        "--model", type=Path, default=DEMO_DIRECTORY, help="an output of the recipe"
    )
    arguments = parser.parse_args()
    for directory in arguments.directories:
        clips = sorted(directory.rglob("*.wav"))
        if not clips:
            parser.error(f"DIRECTORY {directory} has no .wav file; expected at least one.")
        print(f"{directory}\n")
        score_clips(clips, arguments.model)


if __name__ == "__main__":
    main()
