"""Synthesises tones for the toy model. data/speech has the model and Kaldi's results."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "data" / "speech"
MODEL = DATA / "model"
RATE, PHONE_SECONDS, GAP_SECONDS, MARGIN_SECONDS = 16_000, 0.12, 0.15, 0.3
TONES = {"a": 400, "b": 900, "c": 1600, "d": 2700}
# One word is a prefix of another and two are homophones, so graphs have delayed output labels.
LEXICON = {
    "one": "ab",
    "won": "ab",
    "wonder": "abdc",
    "two": "cd",
    "drei": "dba",
    "넷": "bc",
    "<b>&": "cac",
    "oh": "d",
}
SENTENCE = "two wonder drei 넷 two"


def synthesize_speech(text, rate=RATE, noise=0.003, seed=0):
    """Returns samples from -1 to 1, and each word's (word, start, end). "." is a long pause."""
    margin = np.zeros(round(MARGIN_SECONDS * rate))
    times = np.arange(round(PHONE_SECONDS * rate)) / rate
    segments, timed_words = [margin], []
    start = MARGIN_SECONDS
    for word in text.split():
        tones = [0.3 * np.sin(2 * np.pi * TONES[tone] * times) for tone in LEXICON.get(word, "")]
        duration = len(tones) * PHONE_SECONDS
        gap_seconds = GAP_SECONDS if tones else 2.4
        if tones:
            timed_words.append((word, start, start + duration))
        segments += [*tones, np.zeros(round(gap_seconds * rate))]
        start += duration + gap_seconds
    samples = np.concatenate([*segments, margin])
    return samples + noise * np.random.RandomState(seed).standard_normal(len(samples)), timed_words


def synthesize_pcm(text, **options):
    return np.round(synthesize_speech(text, **options)[0].clip(-1, 0.999) * 32768).astype(np.int16)


@cache
def load_reference_arrays():
    with np.load(DATA / "kaldi.npz") as arrays:
        return dict(arrays)


def copy_model(tmp_path):
    return Path(shutil.copytree(MODEL, tmp_path / "모델 directory"))
