"""Word times of alternatives and best paths, and results as JSON and pickles."""

import io
import json
import pickle

import numpy as np
import pytest

import nnet3c
from nnet3c.asr.model import RecognizerModel
from nnet3c.asr.result_builder import UtteranceContext, build_partial_words
from nnet3c.formats.kaldi.wav_scp import Recording
from nnet3c.formats.model_directory import ModelDirectory
from nnet3c.formats.transcripts import TranscriptWriter
from nnet3c.lattice.lattice import format_kaldi_lattice
from tests import toy_model


@pytest.fixture(scope="module")
def transcript():
    settings = {"alternatives": 3, "phones": True, "lattices": True, "lattice_beam": 12}
    recognizer = nnet3c.Recognizer(toy_model.MODEL, mbr=False, **settings)
    return recognizer.transcribe(toy_model.synthesize_pcm("two wonder . drei 넷", noise=0.05))


def test_an_alternative_is_a_pair_and_has_timed_words(transcript):
    result = transcript[0]
    assert len(result.alternatives) > 1
    for alternative in result.alternatives:
        text, cost = alternative
        assert alternative == (text, cost) == nnet3c.Alternative(text, cost)
        assert text == " ".join(word.word for word in alternative.words)
    assert [word[:3] for word in result.alternatives[0].words] == [w[:3] for w in result.words]


def test_to_dict_equals_the_jsonl_line(transcript):
    stream = io.BytesIO()
    TranscriptWriter(stream, "jsonl", False, False).write(
        Recording("a", "a.wav", "a.wav"), transcript
    )
    data = transcript.to_dict()
    assert json.loads(stream.getvalue()) == {"file": "a.wav", **data}
    assert json.loads(json.dumps(data)) == data
    word = transcript[0].alternatives[1].words[0]
    assert data["utterances"][0]["alternatives"][1]["words"][0] == dict(
        zip(("word", "start", "end", "conf"), word)
    )


def test_a_transcript_survives_pickling(transcript):
    copy = pickle.loads(pickle.dumps(transcript))
    assert copy.to_dict() == transcript.to_dict()
    assert list(format_kaldi_lattice("key", [copy[0].lattice])) == list(
        format_kaldi_lattice("key", [transcript[0].lattice])
    )


@pytest.mark.parametrize("label_rows", [None, [0, 0], [1, 9], [9, 9]])
def test_partial_word_times_follow_the_phones_wherever_the_labels_are(label_rows):
    model = RecognizerModel(
        ModelDirectory.from_path(toy_model.MODEL), None, {}, "numpy", "float32", 1
    )
    phone_ids = {symbol.decode(): label for label, symbol in model.phones.symbols.items()}
    frames = [("sil", 2), ("c_B", 2), ("d_E", 1), ("sil", 1), ("c_B", 3)]  # Ends within a word.
    transition_ids = [
        2 * phone_ids[phone] - bool(frame) for phone, count in frames for frame in range(count)
    ]
    label = next(label for label, word in model.decoding_graph.words.items() if word == b"two")
    context = UtteranceContext(model.default_config.options, False, 10.0, 100, 3.25)
    words = build_partial_words(
        model, context, np.array(transition_ids), np.array([label, label]), label_rows
    )
    assert words == [("two", 13.06, 13.15, 1), ("two", 13.18, 13.25, 1)]
