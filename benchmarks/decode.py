"""Decoding with Vosk's small Korean model, against Vosk and Kaldi.

Usage: python -m benchmarks.decode CLIPS [agreement | first | static | hours | formats ...]

CLIPS is a directory of Korean speech as 16 kHz mono .flac files, with an optional transcripts.txt.
"""

import math
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from benchmarks import timing
from benchmarks.process import get_resident_bytes, time_command
from benchmarks.timing import print_row
from nnet3c import Recognizer
from support import kaldi_decoding, peers, speech
from support.audio_conditions import FORMATS, SAMPLE_RATE, add_white_noise, convert_clip
from support.recognizers import copy_model, measure_in_subprocess
from support.scoring import (
    compute_character_error_rate,
    compute_word_differences,
    join_words,
    read_references,
)

NOISE_DRAW_COUNT = 6
"""Word errors come in bursts, so one noise draw for each clip has a high variance."""
SAMPLES_PER_ROW = 480
LONG_STREAM_SECONDS = 7200
DECODE_COMMAND = [sys.executable, "-m", "nnet3c", "decode"]


def copy_undithered_model(work_directory: Path) -> Path:
    """Returns a copy of the Korean model with --dither=0, which makes Vosk deterministic."""
    return copy_model(peers.fetch_korean_model(), work_directory, "--dither=0")


def measure_agreement(clips: list[Path], work_directory: Path) -> None:
    model = copy_undithered_model(work_directory)
    columns = ("Characters that differ", "Words in common", "Times within 60 ms")
    print_row("Speech", *columns, "Mean difference in confidence", "Vosk with dither", header=True)
    engines = ("vosk", "float32", "vosk")
    models = (model, model, peers.fetch_korean_model())
    for snr_db in (None, 20, 15, 10):
        paths = (
            add_white_noise(clips * NOISE_DRAW_COUNT, work_directory, snr_db) if snr_db else clips
        )
        with ThreadPoolExecutor() as pool:
            runs = pool.map(partial(measure_in_subprocess, audio_paths=paths), engines, models)
            expected, actual, dithered = (run["word_lists"] for run in runs)
        differences = compute_word_differences(expected, actual)
        print_row(
            f"white noise, {snr_db} dB SNR" if snr_db else "clean",
            f"{compute_character_error_rate(join_words(expected), join_words(actual)):.1%}",
            len(differences),
            f"{np.mean(differences[:, :2].max(axis=1) <= 0.06 + 1e-6):.1%}",
            f"{differences[:, 2].mean():.3f}",
            f"{compute_character_error_rate(join_words(expected), join_words(dithered)):.1%}",
        )
    transcript_path = clips[0].with_name("transcripts.txt")
    if transcript_path.exists():
        print_precision_error_rates(model, read_references(transcript_path))


def print_precision_error_rates(model: Path, references: dict[Path, str]) -> None:
    for precision in ("float32", "int8"):
        run = measure_in_subprocess(precision, model, list(references))
        hypotheses = join_words(run["word_lists"])
        error_rate = compute_character_error_rate(list(references.values()), hypotheses)
        print(f"{precision}: character error rate {error_rate:.1%} on {len(references)} clips")


def measure_first_run(clips: list[Path], work_directory: Path) -> None:
    cache_directory = work_directory / "cache"
    with timing.pin_to_one_core():
        run = measure_in_subprocess(
            "float32", peers.fetch_korean_model(), clips, NNET3C_CACHE=str(cache_directory)
        )
    cache_bytes = sum(path.stat().st_size for path in cache_directory.glob("*.arrays"))
    print(
        f"Empty cache: loads in {run['load_seconds']:.1f} s, peak {run['peak_bytes'] / 1e6:.0f} MB"
    )
    print(f"The prepared graph and extractor take {cache_bytes / 1e6:.0f} MB of disk")


def measure_static_graph(clips: list[Path], work_directory: Path) -> None:
    kaldi_bin = peers.install_kaldi()
    model = peers.fetch_korean_model()
    output_prefix = work_directory / "words"
    graph = kaldi_decoding.build_static_graph(kaldi_bin, model, work_directory, word_count=20_000)
    print(f"HCLG.fst has {(graph / 'HCLG.fst').stat().st_size / 1e6:.0f} MB")
    print_row("Audio", "Same words", "Kaldi", "nnet3c decode", "Ratio", header=True)
    for copy_count, round_count in ((1, 5), (10, 1)):
        paths = clips * copy_count
        rspecifiers = speech.extract_features_and_ivectors(kaldi_bin, model, paths, work_directory)
        kaldi_command, nnet3c_arguments = kaldi_decoding.build_static_commands(
            kaldi_bin, model, graph, rspecifiers, output_prefix
        )
        timers = {
            "kaldi": partial(time_command, *kaldi_command),
            "nnet3c": partial(time_command, *DECODE_COMMAND, *nnet3c_arguments),
        }
        if copy_count == 1:
            timers["nnet3c"]()  # Fills the graph cache.
        with timing.pin_to_one_core():
            kaldi_seconds, nnet3c_seconds = timing.run_interleaved(timers, round_count).values()
        results = zip(*kaldi_decoding.read_static_results(graph, output_prefix), strict=True)
        match_count = sum(expected == actual for expected, actual in results)
        print_row(
            f"{sum(soundfile.info(path).duration for path in paths):,.0f} s",
            f"{match_count} of {len(paths)} files",
            f"{kaldi_seconds:.2f} s",
            f"{nnet3c_seconds:.2f} s",
            f"{kaldi_seconds / nnet3c_seconds:.2f}x",
        )


def measure_stream(recognizer: Recognizer, blocks, block_seconds: float, block_count: int) -> list:
    """Prints the memory use and time coverage of one stream of `blocks`.

    Returns the words of the second block and of the last, with times relative to their block.
    """
    stream = recognizer.stream(SAMPLE_RATE)
    resident_megabytes, spans = [], []
    words_by_block = {1: [], block_count - 1: []}

    def record_transcript(transcript) -> None:
        spans.extend((utterance.start, utterance.end) for utterance in transcript)
        for word, start, end, confidence in transcript.words:
            block_index = int(start // block_seconds)
            if block_index in words_by_block:
                offset = block_index * block_seconds
                words_by_block[block_index].append((word, start - offset, end - offset, confidence))
        resident_megabytes.append(get_resident_bytes() / 1e6)

    cpu_start = time.process_time()
    for block in blocks:
        record_transcript(stream.push(block))
    record_transcript(stream.finish())
    starts, ends = np.array(spans).T
    real_time_factor = (time.process_time() - cpu_start) / ends[-1]
    quartiles = [f"{resident_megabytes[block_count * index // 4]:.0f}" for index in (1, 2, 3, 4)]
    print(f"  {len(spans)} utterances, {1e3 * real_time_factor:.1f} ms of CPU per second of audio")
    print("  memory at each half hour:", *quartiles, "MB")
    gap_count = sum(starts[1:] != ends[:-1])
    print(f"  {gap_count} gaps; ends at {ends[-1]} of {block_count * block_seconds} s")
    return list(words_by_block.values())


def measure_long_streams(clips: list[Path], _work_directory: Path) -> None:
    samples = np.concatenate([soundfile.read(clip, dtype="int16")[0] for clip in clips])
    # A whole number of rows aligns every repetition with the same frame boundaries.
    samples = np.append(samples, samples[: -len(samples) % SAMPLES_PER_ROW])
    block_seconds = len(samples) / SAMPLE_RATE
    block_count = math.ceil(LONG_STREAM_SECONDS / block_seconds)

    print("speech:")
    recognizer = Recognizer(peers.fetch_korean_model())
    blocks = [samples] * block_count
    early_words, late_words = measure_stream(recognizer, blocks, block_seconds, block_count)
    shifts = compute_word_differences([early_words], [late_words])[:, 0]
    print(f"  {len(shifts)} words of the last repetition: median shift {np.median(shifts):.3f} s")

    # Without endpointing, only the limit on an utterance's length ends an utterance.
    print("noise:")
    recognizer = Recognizer(peers.fetch_korean_model(), endpointing=False)
    rng = np.random.default_rng(0)
    blocks = (rng.integers(-5000, 5000, len(samples), np.int16) for _ in range(block_count))
    measure_stream(recognizer, blocks, block_seconds, block_count)


def measure_formats(clips: list[Path], work_directory: Path) -> None:
    recognizer = Recognizer(peers.fetch_korean_model(), dither=0)
    references = [recognizer.transcribe(clip).text for clip in clips]
    print_row("Format", "Characters that differ", "Times within the file", header=True)
    for format_name in FORMATS:
        paths = [convert_clip(clip, work_directory, format_name) for clip in clips]
        transcripts = [recognizer.transcribe(path) for path in paths]
        hypotheses = [transcript.text for transcript in transcripts]
        are_times_valid = all(
            transcript.words[-1].end <= soundfile.info(path).duration
            for transcript, path in zip(transcripts, paths)
        )
        error_rate = compute_character_error_rate(references, hypotheses)
        print_row(format_name, f"{error_rate:.1%}", "yes" if are_times_valid else "no")


BENCHMARKS = {
    "agreement": measure_agreement,
    "first": measure_first_run,
    "static": measure_static_graph,
    "hours": measure_long_streams,
    "formats": measure_formats,
}


def main() -> None:
    clips = sorted(Path(*sys.argv[1:2]).resolve().glob("*.flac"))
    names = sys.argv[2:] or list(BENCHMARKS)
    if not clips or not set(names) <= set(BENCHMARKS):
        sys.exit(__doc__)
    for name in names:
        with tempfile.TemporaryDirectory() as work_directory:
            BENCHMARKS[name](clips, Path(work_directory))
        print()


if __name__ == "__main__":
    main()
