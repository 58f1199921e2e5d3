"""Vosk and nnet3c behind one interface, and a child process that measures either.

Usage: python -m support.recognizers (vosk | float32 | int8) MODEL < FILE_LIST

The process imports only the recognizer that it measures, and prints a line of JSON for each
audio path on its standard input.
"""

import json
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import soundfile

from support import peers

BLOCKS_PER_SECOND = 5


def copy_model(
    model_directory: Path, output_directory: Path, options: str, config_name: str = "mfcc.conf"
) -> Path:
    """Returns a copy of `model_directory` with `options` appended to conf/`config_name`."""
    copy_directory = output_directory / "model"
    shutil.copytree(model_directory / "conf", copy_directory / "conf")
    with (copy_directory / "conf" / config_name).open("a") as file:
        file.write(f"\n{options}\n")
    for name in ("am", "graph", "ivector"):
        (copy_directory / name).symlink_to(model_directory / name)
    return copy_directory


def split_pcm_blocks(samples, sample_rate: int):
    block_size = sample_rate // BLOCKS_PER_SECOND
    for start in range(0, len(samples), block_size):
        yield samples[start : start + block_size].tobytes()


def create_vosk_transcriber(model_directory: str):
    """Returns a function from int16 samples and their rate to [word, start, end, confidence] lists.

    The function reuses one `KaldiRecognizer` for each sample rate, which is Vosk's fastest mode.
    """
    import vosk  # noqa: PLC0415 - the import is part of the measured load time

    vosk.SetLogLevel(-1)
    model = vosk.Model(model_directory)
    recognizers = {}
    elapsed_seconds = {}

    def transcribe(samples, sample_rate):
        if sample_rate not in recognizers:
            recognizers[sample_rate] = vosk.KaldiRecognizer(model, sample_rate)
            recognizers[sample_rate].SetWords(True)
            elapsed_seconds[sample_rate] = 0.0
        recognizer = recognizers[sample_rate]
        results = [
            recognizer.Result()
            for block in split_pcm_blocks(samples, sample_rate)
            if recognizer.AcceptWaveform(block)
        ]
        results.append(recognizer.FinalResult())
        # A reused recognizer counts time from the start of its first clip.
        offset = elapsed_seconds[sample_rate]
        elapsed_seconds[sample_rate] += len(samples) / sample_rate
        return [
            [word["word"], word["start"] - offset, word["end"] - offset, word["conf"]]
            for result in results
            for word in json.loads(result).get("result", [])
        ]

    return transcribe


def create_nnet3c_transcriber(model_directory: str, precision: str):
    """Returns a function with the signature of the one from `create_vosk_transcriber`."""
    from nnet3c import Recognizer  # noqa: PLC0415 - the import is part of the measured load time

    recognizer = Recognizer(model_directory, precision=precision)

    def transcribe(samples, sample_rate):
        stream = recognizer.stream(sample_rate)
        blocks = split_pcm_blocks(samples, sample_rate)
        words = [word for block in blocks for word in stream.push(block).words]
        return words + stream.finish().words

    return transcribe


def read_memory_bytes(field_name: str) -> int:
    """Returns a field of this process's /proc status, such as VmHWM or RssAnon."""
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field_name}:")[1].split()[0]) * 1024


def serve_engine(engine: str, model_directory: str) -> None:
    """Transcribes each path on standard input with `engine`: "vosk" or an nnet3c precision."""
    transcribe = None
    for line in sys.stdin:
        if transcribe is None:  # Loads on the first request, so that engines load in turn.
            load_start = time.perf_counter()
            if engine == "vosk":
                transcribe = create_vosk_transcriber(model_directory)
            else:
                transcribe = create_nnet3c_transcriber(model_directory, engine)
            load_seconds = time.perf_counter() - load_start
        samples, sample_rate = soundfile.read(line.removesuffix("\n"), dtype="int16")
        cpu_start = time.process_time()
        reply = {
            "words": transcribe(samples, sample_rate),
            "cpu_seconds": time.process_time() - cpu_start,
            "audio_seconds": len(samples) / sample_rate,
            "load_seconds": load_seconds,
            "peak_bytes": read_memory_bytes("VmHWM"),
        }
        print(json.dumps(reply), flush=True)


def measure_alternately(
    engines: list[str], model_directory: Path, audio_paths: list[Path], **environment: str
) -> list[dict]:
    """Returns a summary for each of `engines`, which decode `audio_paths` in turn, clip by clip.

    Each engine runs in a new single-threaded process.
    """
    with ExitStack() as stack:
        replies = {}
        for engine in engines:
            process = subprocess.Popen(
                [sys.executable, "-m", "support.recognizers", engine, model_directory],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=peers.get_peer_environment() | environment,
                text=True,
            )
            replies[stack.enter_context(process)] = []
        for path in audio_paths:
            for process, process_replies in replies.items():
                print(path, file=process.stdin, flush=True)
                if not (line := process.stdout.readline()):
                    raise subprocess.CalledProcessError(process.wait(), process.args)
                process_replies.append(json.loads(line))
    return list(map(_summarize_replies, replies.values()))


def _summarize_replies(replies: list[dict]) -> dict:
    cpu_seconds = sum(reply["cpu_seconds"] for reply in replies)
    return {
        "load_seconds": replies[-1]["load_seconds"],
        "real_time_factor": cpu_seconds / sum(reply["audio_seconds"] for reply in replies),
        "peak_bytes": replies[-1]["peak_bytes"],
        "word_lists": [reply["words"] for reply in replies],
    }


def measure_in_subprocess(
    engine: str, model_directory: Path, audio_paths: list[Path], **environment: str
) -> dict:
    """Returns the summary of `measure_alternately` for one engine."""
    return measure_alternately([engine], model_directory, audio_paths, **environment)[0]


if __name__ == "__main__":
    serve_engine(*sys.argv[1:])
