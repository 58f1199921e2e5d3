"""CPU time, error rate and peak memory, against one reused Vosk recognizer.

Each engine has its own process and default settings. They alternate clip by clip on one core, and
decode each clip once, so that no in-memory cache benefits from repeated speech.
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.recognizer.measurement import Measurement, Workload
from benchmarks.timing import pin_to_one_core
from support import peers
from support.audio_conditions import add_white_noise
from support.recognizers import copy_model, measure_alternately, measure_in_subprocess
from support.scoring import LANGUAGES, compute_error_rate, join_words, read_references

MAX_EXCESS_ERROR_RATE = 0.005


class Case(NamedTuple):
    name: str
    min_speedup: float
    fetch_model: Callable[[], Path] = peers.fetch_english_model
    language: str = "en"
    """The language of the speech."""
    decoder_options: str = ""
    snr_db: int | None = None
    has_references: bool = True


CASES = {
    "english": Case("English", 9),
    "korean": Case("Korean", 15, peers.fetch_korean_model, "ko"),
    "wide-beams": Case(
        "English, beams 13, 6 and 7,000",
        7,
        decoder_options="--beam=13\n--lattice-beam=6\n--max-active=7000",
    ),
    "noise": Case("English, white noise at 10 dB SNR", 7, snr_db=10),
    "static": Case(
        "Breton (static graph) on English speech",
        10,
        peers.fetch_breton_model,
        has_references=False,
    ),
}


def compare_with_vosk(case: Case, workload: Workload) -> Iterator[Measurement]:
    clips = workload.list_clips(case.language)
    actual, expected = _run_engines(case, workload.precision, clips)
    actual_ms, expected_ms = (1e3 * run["real_time_factor"] for run in (actual, expected))
    yield Measurement(
        f"{case.name}: speed-up over Vosk",
        expected_ms / actual_ms,
        "{:.1f}×",  # noqa: RUF001
        minimum=case.min_speedup,
        details=f"{actual_ms:.1f} ms of CPU per second of audio; Vosk {expected_ms:.0f} ms",
    )
    yield _compare_error_rates(case, clips, actual["word_lists"], expected["word_lists"])
    if not case.decoder_options and case.snr_db is None:
        yield Measurement(
            f"{case.name}: peak memory",
            actual["peak_bytes"] / 1e6,
            "{:.0f} MB",
            maximum=expected["peak_bytes"] / 1e6,
            details=f"The target is Vosk's. Loads in {actual['load_seconds']:.1f} s; "
            f"Vosk {expected['load_seconds']:.1f} s",
        )


def _run_engines(case: Case, precision: str, clips: list[Path]) -> list[dict]:
    """Returns the runs of nnet3c and of Vosk."""
    model = case.fetch_model()
    with tempfile.TemporaryDirectory() as work_directory, pin_to_one_core():
        if case.decoder_options:
            model = copy_model(model, Path(work_directory), case.decoder_options, "model.conf")
        if case.snr_db is not None:
            clips = add_white_noise(clips, Path(work_directory), case.snr_db)
        measure_in_subprocess(precision, model, clips[:1])  # Fills the disk caches.
        return measure_alternately([precision, "vosk"], model, clips)


def _compare_error_rates(
    case: Case, clips: list[Path], actual: list[list], expected: list[list]
) -> Measurement:
    language = LANGUAGES[case.language]
    if not case.has_references:
        rate = compute_error_rate(join_words(expected), join_words(actual), language.tokenize)
        return Measurement(f"{case.name}: words that differ from Vosk's", rate, "{:.1%}")
    references = read_references(clips[0].with_name(language.transcript_name))
    indexes = [index for index, clip in enumerate(clips) if clip in references]
    actual_rate, expected_rate = (
        compute_error_rate(
            [references[clips[index]] for index in indexes],
            join_words([word_lists[index] for index in indexes]),
            language.tokenize,
        )
        for word_lists in (actual, expected)
    )
    return Measurement(
        f"{case.name}: error rate in {language.unit}",
        actual_rate,
        "{:.1%}",
        maximum=expected_rate + MAX_EXCESS_ERROR_RATE,
        details=f"Vosk {expected_rate:.1%}",
    )
