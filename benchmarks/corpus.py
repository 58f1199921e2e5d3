"""Corpus runs with the Korean model: two jobs, a killed Ray worker, and a killed and resumed run.

Usage: python -m benchmarks.corpus CLIPS [jobs | ray | resume ...] [decode | audio | features ...]

CLIPS is a directory of 16 kHz mono .flac files, which are repeated to form a corpus.
"""

import hashlib
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import soundfile

from benchmarks import timing
from benchmarks.process import time_command
from benchmarks.timing import print_row
from support import peers, speech

AUDIO_SECONDS = {"decode": 1800, "audio": 3600, "features": 7200}
"""The corpus duration of each workload, chosen so that one job takes under a minute."""
UTTERANCES_BEFORE_FAULT = 12


def build_command(workload: str, clips: list[Path], directory: Path, seconds: float) -> list:
    """Writes a corpus of `seconds` of audio. Returns a command that writes `directory`/out."""
    model = peers.fetch_korean_model()
    program = [sys.executable, "-m", "nnet3c"]
    copy_count = round(seconds / sum(soundfile.info(clip).duration for clip in clips))

    def write_scp(name: str, entries: list) -> Path:
        lines = (
            f"u{copy_index}-{index} {entry}\n"
            for copy_index in range(copy_count)
            for index, entry in enumerate(entries)
        )
        (directory / name).write_text("".join(lines))
        return directory / name

    inputs = [write_scp("all.wav.scp", clips)]
    if workload == "decode":
        return [*program, "decode", model, *inputs, "-f", "jsonl", "-o", directory / "out"]
    if workload == "features":
        kaldi_bin = peers.install_kaldi()
        scp_paths = []
        for index, rspecifier in enumerate(
            speech.extract_features_and_ivectors(kaldi_bin, model, clips, directory)
        ):
            scp_path = directory / f"{index}.scp"
            wspecifier = f"ark,scp:{directory}/{index}.ark,{scp_path}"
            time_command(kaldi_bin / "copy-feats", rspecifier, wspecifier)
            entries = [line.split()[1] for line in scp_path.read_text().splitlines()]
            scp_paths.append(write_scp(scp_path.name, entries))
        inputs = [scp_paths[0], f"--online-ivectors={scp_paths[1]}", "--online-ivector-period=10"]
    return [*program, "compute", model, *inputs, f"ark:{directory}/out"]


def hash_and_delete_output(directory: Path) -> bytes:
    with (directory / "out").open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    (directory / "out").unlink()
    return digest


def measure_job_speedup(workload: str, clips: list[Path], directory: Path) -> None:
    command = build_command(workload, clips, directory, AUDIO_SECONDS[workload])
    digests = set()

    def time_corpus_run(job_count: int) -> float:
        seconds = time_command(*command, f"--jobs={job_count}")
        digests.add(hash_and_delete_output(directory))
        return seconds

    timers = {"serial": partial(time_corpus_run, 1), "parallel": partial(time_corpus_run, 2)}
    serial_seconds, parallel_seconds = timing.run_interleaved(timers, 1).values()
    print_row(
        workload,
        f"{AUDIO_SECONDS[workload] // 60} min",
        f"{serial_seconds:.1f} s",
        f"{parallel_seconds:.1f} s",
        f"{serial_seconds / parallel_seconds:.2f}x",
        "identical" if len(digests) == 1 else "DIFFERENT",
    )


def count_finished_utterances(directory: Path) -> int:
    journal = directory / "out.journal.partial"
    return journal.read_bytes().count(b"\n") - 1 if journal.exists() else 0


@contextmanager
def start_run_for_fault(workload: str, clips: list[Path], directory: Path, *flags: str):
    """Yields a running process and its command, then compares the output with a fault-free run."""
    command = [*map(str, build_command(workload, clips, directory, AUDIO_SECONDS[workload] / 4))]
    time_command(*command)
    expected = hash_and_delete_output(directory)
    with psutil.Popen([*command, "--jobs=2", *flags], stderr=subprocess.DEVNULL) as process:
        while count_finished_utterances(directory) < UTTERANCES_BEFORE_FAULT:
            assert process.poll() is None, "the run ended before the fault was injected"
            time.sleep(0.01)
        yield process, command
    is_identical = hash_and_delete_output(directory) == expected
    print(f"  the output is {'identical' if is_identical else 'DIFFERENT'}")


def check_ray_recovery(workload: str, clips: list[Path], directory: Path) -> None:
    with start_run_for_fault(workload, clips, directory, "--ray=local") as (process, _):
        descendants = process.children(recursive=True)
        workers = []
        while not workers and process.poll() is None:
            # Ray sets a worker's process title to the name of its running task.
            workers = [child for child in descendants if "ray::_" in "".join(child.cmdline()[:1])]
        workers[0].kill()
        print(
            f"{workload}: killed a worker after {count_finished_utterances(directory)} utterances"
        )


def check_resume(workload: str, clips: list[Path], directory: Path) -> None:
    with start_run_for_fault(workload, clips, directory) as (process, command):
        process.kill()
        process.wait()
        print(f"{workload}: killed the run after {count_finished_utterances(directory)} utterances")
        time_command(*command, "--resume")


BENCHMARKS = {"jobs": measure_job_speedup, "ray": check_ray_recovery, "resume": check_resume}


def main() -> None:
    clips = sorted(Path(*sys.argv[1:2]).resolve().glob("*.flac"))
    names = sys.argv[2:]
    if not clips or not set(names) <= {*BENCHMARKS, *AUDIO_SECONDS}:
        sys.exit(__doc__)
    for benchmark in [name for name in names if name in BENCHMARKS] or BENCHMARKS:
        for workload in [name for name in names if name in AUDIO_SECONDS] or AUDIO_SECONDS:
            with tempfile.TemporaryDirectory() as directory:
                BENCHMARKS[benchmark](workload, clips, Path(directory))


if __name__ == "__main__":
    main()
