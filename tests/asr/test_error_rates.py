"""Error rates on the trained models, against those of Vosk 0.3.45 with its default settings."""

import shutil

import numpy as np
import pytest

import nnet3c
from support import audio_conditions, scoring

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")


def transcribe_degraded(model, speech_directory, condition, output_directory):
    """Returns the error rate and the texts for `condition` with seed 0."""
    language = scoring.LANGUAGES[speech_directory.name]
    references = scoring.read_references(speech_directory / language.transcript_name)
    degradation = audio_conditions.CONDITIONS[condition]
    recognizer = nnet3c.Recognizer(model)
    files = audio_conditions.degrade_clips(list(references), degradation, 0, output_directory)
    texts = [recognizer.transcribe(file).text for file in files]
    return scoring.compute_error_rate(list(references.values()), texts, language.tokenize), texts


@needs_ffmpeg
@pytest.mark.parametrize(
    ("condition", "vosk_error_rate"), [("8khz", 0.332), ("mp3", 0.497), ("telephone", 0.354)]
)
def test_english_is_within_one_point_of_vosk(english, shared, condition, vosk_error_rate, tmp_path):
    error_rate, _ = transcribe_degraded(english, shared / "speech/en", condition, tmp_path)
    assert error_rate <= vosk_error_rate + scoring.MAX_EXCESS_ERROR_RATE


@needs_ffmpeg
def test_korean_at_8_khz_has_at_most_three_quarters_of_vosks_errors(korean, shared, tmp_path):
    error_rate, _ = transcribe_degraded(korean, shared / "speech/ko", "8khz", tmp_path)
    assert error_rate <= 0.75 * 0.263


@needs_ffmpeg
def test_no_korean_transcript_of_telephone_band_ogg_is_empty(korean, shared, tmp_path):
    _, texts = transcribe_degraded(korean, shared / "speech/ko", "telephone-ogg", tmp_path)
    assert all(texts)


@pytest.mark.parametrize("model", ["english", "korean", "breton"])
def test_a_minute_of_zeros_gives_no_words(model, request):
    recognizer = nnet3c.Recognizer(request.getfixturevalue(model))
    for rate in (16_000, 8000):
        assert recognizer.transcribe(np.zeros(60 * rate), rate).text == ""
