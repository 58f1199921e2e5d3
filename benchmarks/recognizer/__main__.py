"""Measures the recognizer's speed and memory, and marks each missed target.

Usage: python -m benchmarks.recognizer SPEECH [ROW ...]

SPEECH has 16 kHz mono .flac files in en/, with reference.tsv, and in ko/, with transcripts.txt.
"""

import argparse
import logging
from functools import partial
from pathlib import Path

from benchmarks.recognizer import batching, phrase_lists, vosk_comparison
from benchmarks.recognizer.measurement import Workload
from benchmarks.timing import print_row

ROWS = {
    **{
        name: partial(vosk_comparison.compare_with_vosk, case)
        for name, case in vosk_comparison.CASES.items()
    },
    "batch": batching.measure_batch_speedup,
    "threads": batching.measure_thread_speedup,
    "calls": batching.count_python_calls,
    "gil": batching.measure_gil_share,
    "phrases": phrase_lists.measure_phrase_lists,
    "stream-memory": batching.measure_stream_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("rows", nargs="*", choices=ROWS, help="the default is all rows")
    parser.add_argument("--precision", choices=["float32", "int8"], default="float32")
    parser.add_argument("--clips", type=int, help="the most clips to use for each language")
    parser.add_argument(
        "--stream-seconds", type=float, default=5.0, help="the audio of each stream in a batch"
    )
    arguments = parser.parse_args()
    workload = Workload(
        arguments.speech, arguments.precision, arguments.clips, arguments.stream_seconds
    )
    if not (workload.list_clips("en") and workload.list_clips("ko")):
        parser.error(f"{arguments.speech} lacks en/*.flac or ko/*.flac; expected both.")
    logging.getLogger("nnet3c").setLevel(logging.ERROR)
    print_row("Case", "Result", "Target", "Status", "Details", header=True)
    for name in arguments.rows or ROWS:
        for measurement in ROWS[name](workload):
            print_row(*measurement.format_cells())


if __name__ == "__main__":
    main()
