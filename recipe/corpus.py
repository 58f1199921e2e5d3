"""Generates seeded random phrases, synthesises them, and caches the clips."""
# ruff: noqa: RUF001 - the non-ASCII letters are IPA

import itertools
import re
import subprocess
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from recipe import voices
from recipe.words import COMMANDS, PRONUNCIATIONS, UNKNOWN_WORD

DICTIONARY_PATH = Path("/usr/share/dict/american-english-small")
# (pattern, replacement) pairs on IPA that imitate regional and non-native accents.
ACCENT_SUBSTITUTIONS = [
    *[("θ", "s"), ("θ", "t"), ("θ", "f"), ("ɹ", "ɾ"), ("z", "s"), ("v$", "f")],
    *[("ɪ(?<![aeɔ]ɪ)", "i"), ("oʊ|əʊ", "oː"), ("eɪ", "eː"), ("ʌ", "a"), ("ʌ", "ɑ"), ("ɑː", "ɔ")],
    *[("ɔ", "ɑ"), ("æ", "ɛ"), ("iə", "i"), ("iə", "ɪ"), ("iə", "e"), ("(?<=ː)ɹ", "")],
    *[("ən$", "ɛn"), ("(?<=[ɪfs])t$", "")],
]


class Source(NamedTuple):
    load_synthesizer: Callable[[Path], voices.Synthesizer]
    clip_count: int
    word_counts: list[int]
    """The phrase lengths to draw from. Slow synthesisers get longer phrases."""


SOURCES = {
    "kokoro": Source(voices.load_kokoro, 620, [1, 2, 3, 4, 5]),
    "espeak": Source(voices.load_espeak, 2500, [1, 1, 1, 1, 2, 3]),
    "flite": Source(voices.load_flite, 4000, [1, 1, 1, 1, 2, 3]),
    "john": Source(partial(voices.load_piper, "en_US-john-medium"), 2200, [1, 1, 1, 1, 2, 3]),
    "ljspeech": Source(partial(voices.load_piper, "en_US-ljspeech-medium"), 1400, [1, 1, 1, 2, 3]),
    "cori": Source(partial(voices.load_piper, "en_GB-cori-high"), 250, [1, 1, 2, 3]),
}


@cache
def convert_to_ipa(text: str, accent: str) -> str:
    return voices.run_command("espeak-ng", "-q", "--ipa", "-v", accent, text).decode().strip()


@cache
def find_unknown_words() -> list[str]:
    """Returns short dictionary words whose pronunciation contains that of no vocabulary word."""
    words = re.findall(r"(?m)^[a-z]{2,7}$", DICTIONARY_PATH.read_text())
    words = [word for word in words if len(word) < 6 or not word.endswith(("s", "ed", "ing"))]
    text = "\n".join(f"{word}." for word in [*PRONUNCIATIONS, *words])
    command = ["espeak-ng", "-q", "--ipa", "-v", "en-us"]
    output = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    lines = re.sub("[ˈˌː]", "", output).replace("oɹ", "ɔɹ").strip().splitlines()
    vocabulary_pattern = re.compile("|".join(map(str.strip, lines[: len(PRONUNCIATIONS)])))
    pairs = zip(words, lines[len(PRONUNCIATIONS) :], strict=True)
    return [word for word, ipa in pairs if not vocabulary_pattern.search(ipa)]


def draw_phrase(word_count: int, rng: Generator) -> tuple[list[str], str, str]:
    """Returns the labels, text and IPA of a phrase. Consecutive unknown words share one label."""
    # Short words have the highest error rate, so they are drawn more often.
    vocabulary = [word for word in PRONUNCIATIONS for _ in range(2 if word in COMMANDS else 5)]
    unknown_probability = rng.choice([0.1, 1], p=[0.8, 0.2])
    words = []
    for _ in range(word_count):
        candidates = find_unknown_words() if rng.random() < unknown_probability else vocabulary
        words.append(candidates[rng.integers(len(candidates))])
    punctuation = [*rng.choice(["", ",", ".", "!"], word_count - 1), rng.choice(list("....,!?"))]
    accent = rng.choice(voices.ACCENTS)
    ipa_words = [convert_to_ipa(word, accent) for word in words]
    for pattern, replacement in ACCENT_SUBSTITUTIONS:
        if rng.random() < 0.06:
            ipa_words = [re.sub(pattern, replacement, ipa) for ipa in ipa_words]
    groups = itertools.groupby(words, PRONUNCIATIONS.__contains__)
    labels = [
        word for is_known, group in groups for word in (group if is_known else [UNKNOWN_WORD])
    ]

    def join_with_punctuation(tokens: list[str]) -> str:
        return " ".join(token + mark for token, mark in zip(tokens, punctuation))

    return labels, join_with_punctuation(words), join_with_punctuation(ipa_words)


def synthesize_clips(source_name: str, work_directory: Path) -> dict[str, np.ndarray]:
    """Returns the int16 samples of each clip of `source_name`, keyed by "index|labels|IPA"."""
    source = SOURCES[source_name]
    synthesize_speech = source.load_synthesizer(work_directory)
    rng = np.random.default_rng(list(source_name.encode()))
    clips = {}
    for index in range(source.clip_count):
        labels, text, ipa = draw_phrase(rng.choice(source.word_counts), rng)
        samples = synthesize_speech(text, ipa, rng)
        normalized_samples = samples * 30000 / np.abs(samples).max()
        clips[f"{index}|{' '.join(labels)}|{ipa}"] = normalized_samples.astype(np.int16)
    return clips


def load_clips(source_name: str, work_directory: Path) -> list[tuple[list[str], np.ndarray]]:
    """Returns the labels and samples of each clip, cached in `work_directory`."""
    path = work_directory / f"{source_name}.npz"
    if not path.exists():
        np.savez(path, **synthesize_clips(source_name, work_directory))
    with np.load(path) as clips:
        return [(key.split("|")[1].split(), clips[key]) for key in clips]
