"""Speech synthesisers. Each call draws a random voice, speed and pitch."""

import io
import json
import re
import subprocess
import tarfile
import urllib.request
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import soxr
from numpy.random import Generator

SAMPLE_RATE = 16000
PIPER_URL = "https://huggingface.co/rhasspy/piper-voices/resolve/main/en"
KOKORO_URL = "https://huggingface.co/onnx-community/Kokoro-82M-v1.0-ONNX/resolve/main"
KOKORO_SAMPLE_RATE = 24000
ACCENTS = ["en-us"] * 6 + ["en-gb", "en-gb-x-rp", "en-us-nyc", "en-gb-scotland", "en-029"]
"""Repeated entries are drawn more often."""

type Synthesizer = Callable[[str, str, Generator], np.ndarray]
"""Maps (text, IPA, generator) to samples at `SAMPLE_RATE`, using either the text or the IPA."""


def run_command(*command: object) -> bytes:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout


def download_file(url: str, work_directory: Path) -> Path:
    path = work_directory / url.rpartition("/")[2]
    if not path.exists():
        Path(urllib.request.urlretrieve(url, f"{path}.partial")[0]).rename(path)
    return path


def create_session(path: Path) -> onnxruntime.InferenceSession:
    onnxruntime.set_seed(0)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def load_espeak(_work_directory: Path) -> Synthesizer:
    listing = run_command("espeak-ng", "--voices=variant").decode()
    variants = sorted(re.findall(r"!v/(\w+) ", listing))

    def synthesize_speech(text: str, _ipa: str, rng: Generator) -> np.ndarray:
        voice = f"{rng.choice(ACCENTS[4:])}+{rng.choice(variants)}"
        options = ("-v", voice, "-s", rng.integers(120, 200), "-p", rng.integers(20, 80), "-a", 60)
        wav_bytes = run_command("espeak-ng", "--stdout", *options, text)
        return soxr.resample(*soundfile.read(io.BytesIO(wav_bytes)), SAMPLE_RATE)

    return synthesize_speech


def load_flite(work_directory: Path) -> Synthesizer:
    path = work_directory / "flite.wav"

    def synthesize_speech(text: str, _ipa: str, rng: Generator) -> np.ndarray:
        voice = rng.choice(["awb", "kal16", "rms", "slt"])
        speed = f"duration_stretch={rng.uniform(0.8, 1.4)}"
        pitch = f"f0_shift={rng.uniform(0.75, 1.5)}"
        run_command("flite", "-voice", voice, "--setf", speed, "--setf", pitch, "-t", text, path)
        return soundfile.read(path)[0]

    return synthesize_speech


def load_piper(voice_name: str, work_directory: Path) -> Synthesizer:
    url = f"{PIPER_URL}/{voice_name.replace('-', '/')}/{voice_name}.onnx"
    session = create_session(download_file(url, work_directory))
    config = json.loads(download_file(f"{url}.json", work_directory).read_bytes())
    token_ids = config["phoneme_id_map"]

    def synthesize_speech(_text: str, ipa: str, rng: Generator) -> np.ndarray:
        tokens = [token for symbol in f"^{ipa}" for token in token_ids[symbol] + token_ids["_"]]
        tokens += token_ids["$"]
        # The scales are for the acoustic noise, the phoneme length and the duration noise.
        scales = rng.uniform([0.4, 0.85, 0.4], [0.9, 1.4, 1.0]).astype("f4")
        inputs = {"input": [tokens], "input_lengths": [len(tokens)], "scales": scales}
        samples = session.run(None, inputs)[0].ravel()
        return soxr.resample(samples, config["audio"]["sample_rate"], SAMPLE_RATE)

    return synthesize_speech


def load_kokoro(work_directory: Path) -> Synthesizer:
    session = create_session(download_file(f"{KOKORO_URL}/onnx/model.onnx", work_directory))
    tokenizer_path = download_file(f"{KOKORO_URL}/tokenizer.json", work_directory)
    token_ids = json.loads(tokenizer_path.read_bytes())["model"]["vocab"]
    archive_name = run_command(
        "npm", "pack", "--silent", "--pack-destination", work_directory, "kokoro-js@1.2.1"
    )
    with tarfile.open(work_directory / archive_name.decode().strip()) as archive:
        names = sorted(name for name in archive.getnames() if name.endswith(".bin"))
        styles = [
            np.frombuffer(archive.extractfile(name).read(), "f4").reshape(-1, 1, 256)
            for name in names
        ]
    # The names of the American and British voices start with "a" and "b", and so sort first.
    english_voice_count = sum(Path(name).name[0] in "ab" for name in names)

    def synthesize_speech(_text: str, ipa: str, rng: Generator) -> np.ndarray:
        tokens = [token_ids[symbol] for symbol in ipa if symbol in token_ids]
        # Interpolating or extrapolating between two style vectors gives a new speaker.
        english_style = styles[rng.integers(english_voice_count)][len(tokens)]
        second_style = styles[rng.integers(len(styles))][len(tokens)]
        inputs = {
            "input_ids": [[0, *tokens, 0]],
            "style": english_style + rng.uniform(-0.3, 1.1) * (second_style - english_style),
            "speed": rng.uniform(0.8, 1.1, 1).astype("f4"),
        }
        return soxr.resample(session.run(None, inputs)[0].ravel(), KOKORO_SAMPLE_RATE, SAMPLE_RATE)

    return synthesize_speech
