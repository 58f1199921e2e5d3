"""Error rates of transcripts, and the differences between two recognizers' word times."""

import difflib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support import peers

MAX_EXCESS_ERROR_RATE = 0.01
"""The margin by which nnet3c's error rate may exceed Vosk's."""

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

type Tokenizer = Callable[[str], list[str]]


class Language(NamedTuple):
    fetch_model: Callable[[], Path]
    transcript_name: str
    unit: str
    tokenize: Tokenizer


def split_characters(text: str) -> list[str]:
    """Returns the characters of `text` without spaces, since Korean has several valid spacings."""
    return list("".join(text.split()))


LANGUAGES = {
    "en": Language(peers.fetch_english_model, "reference.tsv", "words", str.split),
    "ko": Language(peers.fetch_korean_model, "transcripts.txt", "characters", split_characters),
}


def read_references(path: Path) -> dict[Path, str]:
    """Maps each clip beside `path` to its transcript, which ends at a tab or the line's end."""
    entries = (line.split(maxsplit=1) for line in path.read_text("utf-8").splitlines())
    return {path.with_name(f"{key}.flac"): fields.split("\t")[0] for key, fields in entries}


def parse_reference_word(clip_path: Path) -> str:
    """Returns the word that the path of an FSDD or Speech Commands clip names, or "" for noise."""
    prefix = clip_path.name.partition("_")[0]
    if len(prefix) == 1 and prefix.isdigit():
        return DIGITS[int(prefix)]
    directory_name = clip_path.parent.name
    return {"_silence_": "", "_unknown_": prefix}.get(directory_name, directory_name)


def compute_edit_distance(reference: Sequence, hypothesis: Sequence) -> int:
    row = list(range(len(hypothesis) + 1))
    for prefix_length, reference_token in enumerate(reference, 1):
        previous_row = row
        row = [prefix_length]
        for index, hypothesis_token in enumerate(hypothesis):
            substitution_cost = previous_row[index] + (reference_token != hypothesis_token)
            row.append(min(substitution_cost, previous_row[index + 1] + 1, row[-1] + 1))
    return row[-1]


def compute_error_rate(references: list[str], hypotheses: list[str], tokenize: Tokenizer) -> float:
    """Returns the total edit distance divided by the number of tokens in `references`."""
    error_count = sum(
        compute_edit_distance(tokenize(reference), tokenize(hypothesis))
        for reference, hypothesis in zip(references, hypotheses, strict=True)
    )
    return error_count / sum(len(tokenize(reference)) for reference in references)


def compute_character_error_rate(references: list[str], hypotheses: list[str]) -> float:
    return compute_error_rate(references, hypotheses, split_characters)


def join_words(word_lists: list[list]) -> list[str]:
    """Returns the text of each list of (word, start, end, confidence) in `word_lists`."""
    return [" ".join(word[0] for word in words) for words in word_lists]


def compute_word_differences(expected: list[list], actual: list[list]) -> np.ndarray:
    """Returns the absolute (start, end, confidence) differences, a row for each matching word.

    `expected` and `actual` have a list of (word, start, end, confidence) for each clip.
    """
    rows = []
    for expected_words, actual_words in zip(expected, actual, strict=True):
        matcher = difflib.SequenceMatcher(
            a=[word[0] for word in expected_words],
            b=[word[0] for word in actual_words],
            autojunk=False,
        )
        for match in matcher.get_matching_blocks():
            rows += [
                np.subtract(expected_words[match.a + index][1:], actual_words[match.b + index][1:])
                for index in range(match.size)
            ]
    return np.abs(rows)
