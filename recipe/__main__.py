"""Usage: python -m recipe [--work DIRECTORY] [--out DIRECTORY]"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from nnet3c.formats.model_directory import DEMO_DIRECTORY
from recipe import voices
from recipe.augment import Clip
from recipe.corpus import SOURCES, convert_to_ipa, load_clips
from recipe.model_directory import write_model_directory
from recipe.train import train_network
from support import peers

DEMO_PHRASES = ("turn left", "go forward", "four, two, seven", "thank you", "stop")


def prepare_clips(source_name: str, work_directory: Path) -> list[Clip]:
    return [Clip.from_samples(*clip) for clip in load_clips(source_name, work_directory)]


def write_demo_clip(path: Path, work_directory: Path) -> None:
    ipa = " ".join(f"{convert_to_ipa(phrase, 'en-us')}." for phrase in DEMO_PHRASES)
    samples = voices.load_kokoro(work_directory)("", ipa, np.random.default_rng(1))
    soundfile.write(path, 0.5 * samples / np.abs(samples).max(), voices.SAMPLE_RATE)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains the demo model.")
    parser.add_argument("--work", type=Path, default="build/recipe", help="caches voices and clips")
    parser.add_argument(
        "--out", type=Path, default=DEMO_DIRECTORY, help="default: the bundled model"
    )
    arguments = parser.parse_args()
    kaldi_bin = peers.install_kaldi()
    work_directory = arguments.work.resolve()
    work_directory.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(2) as pool:
        clip_lists = pool.map(partial(prepare_clips, work_directory=work_directory), SOURCES)
        clips_by_source = dict(zip(SOURCES, clip_lists))
    write_model_directory(train_network(clips_by_source), kaldi_bin, work_directory, arguments.out)
    write_demo_clip(arguments.out / "clip.wav", work_directory)


if __name__ == "__main__":
    main()
