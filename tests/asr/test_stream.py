"""The calls that control one stream's utterances, and the settings of a stream."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnet3c
from nnet3c.asr.recognizer import Recognizer
from nnet3c.decoder import beam_search
from tests import toy_model

SAMPLES, WORDS = toy_model.synthesize_speech("two wonder . drei 넷")
PAUSE_INDEX = int(1.8 * toy_model.RATE)
"""In the pause, and late enough for "wonder" to be decoded."""


def open_stream_at_pause(recognizer, **settings):
    stream = recognizer.stream(endpointing=False, **settings)
    assert stream.push(SAMPLES[:PAUSE_INDEX]) == []
    return stream


def assert_words_match(actual, expected):
    assert [word.word for word in actual] == [word[0] for word in expected]
    assert_allclose([word[1:3] for word in actual], [word[1:] for word in expected], atol=0.06)


def test_partial_words_have_times_in_the_recording(recognizer):
    stream = recognizer.stream(start=10)
    assert stream.get_partial_words() == []
    stream.push(np.concatenate([SAMPLES, SAMPLES[-toy_model.RATE // 5 :]]))
    assert stream.partial() == "drei 넷"
    expected = [(word, start + 10, end + 10) for word, start, end in WORDS[2:]]
    assert_words_match(stream.get_partial_words(), expected)


def test_an_utterance_can_be_ended_at_any_time(recognizer):
    stream = open_stream_at_pause(recognizer)
    (first,) = stream.end_utterance()
    assert (stream.partial(), stream.end_utterance()) == ("", [])
    (second,) = stream.push(SAMPLES[PAUSE_INDEX:]) + stream.finish()
    assert_words_match(first.words, WORDS[:2])
    assert_words_match(second.words, WORDS[2:])
    assert first.end == second.start


def test_ending_an_utterance_at_its_endpoint_keeps_the_adaptation_as_the_rules_do(recognizer):
    automatic = recognizer.stream(alternatives=2)
    manual = recognizer.stream(alternatives=2, endpointing=False)
    ended_count = 0
    for block in np.split(SAMPLES, range(3200, len(SAMPLES), 3200)):
        manual.push(block)
        if expected := automatic.push(block):
            assert manual.end_utterance() == expected
            manual.set_phrases(None)
            ended_count += 1
    assert ended_count == 1
    assert manual.finish() == automatic.finish()


def test_a_reset_discards_only_the_current_utterance(recognizer):
    stream, reference = open_stream_at_pause(recognizer), open_stream_at_pause(recognizer)
    stream.reset()
    reference.end_utterance()
    assert stream.partial() == ""
    actual, expected = (s.push(SAMPLES[PAUSE_INDEX:]) + s.finish() for s in (stream, reference))
    assert actual == expected
    assert_words_match(actual[0].words, WORDS[2:])


@pytest.mark.parametrize(
    ("first_phrases", "second_phrases", "expected"),
    [
        (None, ["drei", "[unk]"], ["two wonder", "drei [unk]"]),
        (["two", "[unk]"], None, ["two [unk]", "drei 넷"]),
    ],
)
def test_phrases_can_change_between_utterances(recognizer, first_phrases, second_phrases, expected):
    stream = open_stream_at_pause(recognizer, phrases=first_phrases)
    with pytest.raises(nnet3c.Error, match="vier"):
        stream.set_phrases(["vier"])
    results = stream.set_phrases(second_phrases)
    results += stream.push(SAMPLES[PAUSE_INDEX:]) + stream.finish()
    assert [result.text for result in results] == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"phrases": ["two", "[unk]"]},
        {"alternatives": 2},
        {"phones": True},
        {"endpointing": False},
        {"endpoint": {"rule5.min-utterance-length": 1}},
    ],
)
def test_a_streams_setting_equals_the_recognizers(recognizer, settings):
    stream = recognizer.stream(**settings)
    actual = stream.push(SAMPLES) + stream.finish()
    assert actual == Recognizer(toy_model.MODEL, **settings).transcribe(SAMPLES)
    assert actual != recognizer.transcribe(SAMPLES)


def test_only_a_stream_that_asks_for_lattices_gets_them(recognizer):
    streams = [recognizer.stream(lattices=True), recognizer.stream()]
    with_lattice, without_lattice = recognizer.push(streams, [SAMPLES] * 2)
    assert with_lattice[0].lattice is not None
    assert without_lattice[0].lattice is None


def test_a_finished_stream_holds_no_state_and_refuses_changes(recognizer):
    stream = open_stream_at_pause(recognizer)
    assert recognizer.model.state_bytes < stream.count_state_bytes() < 5_000_000
    with pytest.raises(TypeError, match="cannot be copied"):
        pickle.dumps(stream)
    stream.finish()
    assert (stream.count_state_bytes(), stream.partial(), stream.get_partial_words()) == (0, "", [])
    for call in (stream.finish, stream.reset, stream.end_utterance):
        with pytest.raises(nnet3c.Error, match="has finished"):
            call()


@pytest.mark.parametrize("start", ["1", None, float("nan")])
def test_an_invalid_start_time_is_refused(recognizer, start):
    with pytest.raises(nnet3c.Error, match=r"`start` is .*; expected a finite number"):
        recognizer.stream(start=start)


@pytest.mark.parametrize("name", ["threads", "dither"])
def test_an_option_of_the_model_is_refused(recognizer, name):
    with pytest.raises(nnet3c.Error, match=f"`{name}` is an option of the model"):
        recognizer.stream(**{name: 1})


def test_calls_from_several_threads_run_one_after_another(recognizer, monkeypatch):
    monkeypatch.setattr(beam_search, "INITIAL_CAPACITY", 8)  # Pushes then reallocate the arrays.
    first, second, reference = (recognizer.stream() for _ in range(3))
    calls = 5 * [
        lambda: first.push(SAMPLES),
        lambda: recognizer.push([first, second], [SAMPLES] * 2)[0],
        lambda: recognizer.push([second, first], [SAMPLES] * 2)[1],
    ]
    with ThreadPoolExecutor(3) as pool:
        futures = list(map(pool.submit, calls))
        for _ in calls:
            assert {word.word for word in first.get_partial_words()} <= set(toy_model.LEXICON)
        actual = [result for future in futures for result in future.result(60)]
    expected = [result for _ in calls for result in reference.push(SAMPLES)]
    assert sorted(actual, key=lambda result: result.start) == expected
