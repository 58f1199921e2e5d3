"""Batches of recognition streams on the emulated GPU."""

import pytest

import nnet3c
from tests import toy_model


@pytest.mark.parametrize("threads", [1, 2])
def test_a_ragged_batch_gives_the_native_back_ends_words(emulator, threads):
    data = toy_model.synthesize_pcm("two wonder . drei", noise=0.02).tobytes()
    clips = [data[: len(data) - 200 * index] for index in range(17)]
    recognizer = nnet3c.Recognizer(toy_model.MODEL, backend="cuda", threads=threads)
    streams = [recognizer.stream() for _ in clips]
    pushed = recognizer.push(streams, clips)
    actual = [first + last for first, last in zip(pushed, recognizer.finish(streams))]
    expected = map(nnet3c.Recognizer(toy_model.MODEL).transcribe, clips)
    assert [[r.text for r in rs] for rs in actual] == [[r.text for r in rs] for rs in expected]
    assert actual[0] == recognizer.transcribe(clips[0])
