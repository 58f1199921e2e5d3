"""Converts 16 kHz mono clips to other formats, and degrades them with codecs, filters and noise."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

SAMPLE_RATE = 16_000
DRAW_OFFSET = 106
"""Draw n drops n times this number of samples from a clip's start, which changes the codec's
frames, the feature frames and the dither. One draw's error rate can be two points from the mean."""


class AudioFormat(NamedTuple):
    suffix: str
    sample_rate: int
    channel_count: int
    subtype: str


FORMATS = {
    "8 kHz": AudioFormat("wav", 8_000, 1, "PCM_16"),
    "44.1 kHz": AudioFormat("wav", 44_100, 1, "PCM_16"),
    "48 kHz stereo": AudioFormat("wav", 48_000, 2, "PCM_16"),
    "24-bit": AudioFormat("wav", SAMPLE_RATE, 1, "PCM_24"),
    "float": AudioFormat("wav", SAMPLE_RATE, 1, "FLOAT"),
    "FLAC, 44.1 kHz stereo": AudioFormat("flac", 44_100, 2, "PCM_24"),
    "Ogg Vorbis": AudioFormat("ogg", SAMPLE_RATE, 1, "VORBIS"),
    "MP3, 44.1 kHz stereo": AudioFormat("mp3", 44_100, 2, "MPEG_LAYER_III"),
}


class Condition(NamedTuple):
    suffix: str
    filters: str = "anull"
    encoder_options: str = ""
    snr_db: int | None = None


TELEPHONE_BAND = "highpass=300,lowpass=3400,aresample=8000,aresample=16000"
CONDITIONS = {
    "clean": Condition("wav"),
    "mp3": Condition("mp3", encoder_options="-b:a 16k"),
    "opus": Condition("opus", encoder_options="-b:a 12k"),
    "telephone": Condition("wav", TELEPHONE_BAND),
    "telephone-ogg": Condition("ogg", TELEPHONE_BAND, "-c:a libvorbis"),
    "8khz": Condition("wav", encoder_options="-ar 8000"),
    "noise": Condition("wav", snr_db=15),
    "padded": Condition("wav", "adelay=2000,apad=pad_dur=2"),
}


def convert_clip(clip_path: Path, output_directory: Path, format_name: str) -> Path:
    """Writes `clip_path` in `FORMATS[format_name]`, and returns the new path."""
    suffix, sample_rate, channel_count, subtype = FORMATS[format_name]
    samples = soxr.resample(soundfile.read(clip_path)[0], SAMPLE_RATE, sample_rate).clip(-1, 1)
    output_path = output_directory / f"{clip_path.stem}.{suffix}"
    soundfile.write(output_path, np.column_stack([samples] * channel_count), sample_rate, subtype)
    return output_path


def add_white_noise(clip_paths: list[Path], output_directory: Path, snr_db: int) -> list[Path]:
    """Writes each clip with noise at the signal-to-noise ratio `snr_db`. Returns the new paths."""
    rng = np.random.default_rng(snr_db)
    output_paths = [output_directory / f"{index}.wav" for index in range(len(clip_paths))]
    for clip_path, output_path in zip(clip_paths, output_paths):
        samples = soundfile.read(clip_path)[0]
        noise = rng.standard_normal(len(samples)) * samples.std() * 10 ** (-snr_db / 20)
        soundfile.write(output_path, (samples + noise).clip(-1, 1), SAMPLE_RATE, "PCM_16")
    return output_paths


def run_ffmpeg(input_path: Path, output_path: Path, options: str = "") -> Path:
    """Converts `input_path` unless `output_path` exists. Returns `output_path`."""
    if not output_path.exists():
        command = ["ffmpeg", "-v", "error", "-i", input_path, *options.split(), output_path]
        subprocess.run(command, check=True)
    return output_path


def degrade_clips(
    clip_paths: list[Path], condition: Condition, draw: int, output_directory: Path
) -> list[Path]:
    """Writes draw number `draw` of each clip under `condition`. Returns the new paths."""
    output_directory.mkdir(parents=True, exist_ok=True)
    trim_filter = f"atrim=start_sample={draw * DRAW_OFFSET},asetpts=PTS-STARTPTS"
    options = f"-af {trim_filter},{condition.filters} {condition.encoder_options}"
    output_paths = [
        run_ffmpeg(path, output_directory / f"{path.stem}.{condition.suffix}", options)
        for path in clip_paths
    ]
    if condition.snr_db is None:
        return output_paths
    return add_white_noise(output_paths, output_directory, condition.snr_db)
