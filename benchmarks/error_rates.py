"""Error rates beside Vosk's, both with default settings, on clean and degraded speech.

Usage: python -m benchmarks.error_rates SPEECH [--languages en ko] [--conditions NAME ...]

SPEECH has the directories en/ and ko/, each with 16 kHz mono .flac files and their transcripts.
The ffmpeg program encodes the files. The exit status is 1 if nnet3c's error rate exceeds Vosk's
by more than one point in any condition, or if it finds a word in 60 s of zeros.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.timing import print_row
from nnet3c import Recognizer
from support.audio_conditions import CONDITIONS, SAMPLE_RATE, degrade_clips, run_ffmpeg
from support.recognizers import copy_model, measure_in_subprocess
from support.scoring import (
    LANGUAGES,
    MAX_EXCESS_ERROR_RATE,
    compute_error_rate,
    join_words,
    read_references,
)


def transcribe_with_vosk(model: Path, files: list[Path]) -> list[str]:
    """Returns Vosk's texts, cached beside `files`. Vosk gets PCM at each file's sample rate."""
    cache_path = files[0].with_name("vosk.json")
    if not cache_path.exists():
        pcm_files = [run_ffmpeg(file, file.with_suffix(".wav")) for file in files]
        with tempfile.TemporaryDirectory() as directory:
            # Without this option Vosk refuses audio below the English model's rate.
            model = copy_model(model, Path(directory), "--allow-upsample=true")
            word_lists = measure_in_subprocess("vosk", model, pcm_files)["word_lists"]
        cache_path.write_text(json.dumps(join_words(word_lists)))
    return json.loads(cache_path.read_text())


def compare_engines(name: str, arguments: argparse.Namespace, directory: Path) -> bool:
    """Prints the rows of the language `name`. Returns whether nnet3c passes in all of them."""
    language = LANGUAGES[name]
    references = read_references(arguments.speech / name / language.transcript_name)
    clips = list(references)
    texts = list(references.values()) * arguments.draws
    model = language.fetch_model()
    recognizer = Recognizer(model)
    has_passed = True
    for condition in arguments.conditions:
        hypotheses, vosk_hypotheses = [], []
        for draw in range(arguments.draws):
            draw_directory = directory / f"{condition}-{draw}"
            files = degrade_clips(clips, CONDITIONS[condition], draw, draw_directory)
            hypotheses += [recognizer.transcribe(file).text for file in files]
            vosk_hypotheses += transcribe_with_vosk(model, files)
        error_rate = compute_error_rate(texts, hypotheses, language.tokenize)
        vosk_error_rate = compute_error_rate(texts, vosk_hypotheses, language.tokenize)
        print_row(
            f"{name}, {language.unit}", condition, f"{error_rate:.1%}", f"{vosk_error_rate:.1%}"
        )
        has_passed &= error_rate <= vosk_error_rate + MAX_EXCESS_ERROR_RATE
    zeros_path = directory / "zeros.wav"
    soundfile.write(zeros_path, np.zeros(60 * SAMPLE_RATE), SAMPLE_RATE)
    word_count = len(recognizer.transcribe(zeros_path).words)
    vosk_word_count = len(transcribe_with_vosk(model, [zeros_path])[0].split())
    print_row(name, "60 s of zeros", f"{word_count} words", f"{vosk_word_count} words")
    return has_passed and word_count == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--languages", nargs="+", choices=LANGUAGES, default=[*LANGUAGES])
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=[*CONDITIONS])
    parser.add_argument("--draws", type=int, default=4, help="versions of each clip to average")
    parser.add_argument("--cache", type=Path, help="keeps the encoded files and Vosk's texts")
    arguments = parser.parse_args()
    print_row("Model and unit", "Audio", "nnet3c", "Vosk", header=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.cache or Path(temporary_directory)
        results = [
            compare_engines(name, arguments, directory / name) for name in arguments.languages
        ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
