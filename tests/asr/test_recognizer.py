"""`Recognizer`: words and times, for every form of input."""

import json
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose

import nnet3c
from nnet3c.asr.recognizer import Recognizer
from nnet3c.features import network_inputs
from support import audio_conditions, kaldi_decoding, scoring, speech
from tests import toy_model

TEXT_WITH_PAUSE = "two wonder . drei 넷"
STATIC_GRAPH = toy_model.DATA / "const.fst"


def assert_words_match(transcript, expected_words):
    assert [word.word for word in transcript.words] == [word for word, *_ in expected_words]
    assert_allclose(
        [word[1:3] for word in transcript.words], [word[1:] for word in expected_words], atol=0.06
    )
    assert all(0 <= word.confidence <= 1 for word in transcript.words)


def test_words_times_and_confidences_are_vosks(recognizer):
    vosk = json.loads((toy_model.DATA / "results.json").read_text("utf-8"))["vosk"]
    words = recognizer.transcribe(toy_model.synthesize_pcm(vosk["text"], noise=vosk["noise"])).words
    assert [word.word for word in words] == [word[0] for word in vosk["words"]]
    assert_allclose([word[1:] for word in words], [word[1:] for word in vosk["words"]], atol=2e-3)


@pytest.mark.parametrize("rate", [16_000, 44_100])
@pytest.mark.parametrize("block_size", [1, 333, 6400, 50_001])
def test_the_result_is_independent_of_block_size(recognizer, rate, block_size):
    samples = toy_model.synthesize_pcm(
        TEXT_WITH_PAUSE if block_size > 1 else "two", rate=rate, noise=0.05
    )
    data = samples.tobytes()
    stream = recognizer.stream(rate)
    results = [
        result
        for start in range(0, len(data), block_size)
        for result in stream.push(data[start : start + block_size])
    ]
    assert [*results, *stream.finish()] == recognizer.transcribe(samples, rate)


@pytest.mark.parametrize("audio_format", audio_conditions.FORMATS)
def test_any_rate_depth_and_format_is_recognised(recognizer, audio_format, tmp_path):
    samples, expected_words = toy_model.synthesize_speech(toy_model.SENTENCE, noise=0.02)
    soundfile.write(clip := tmp_path / "소리.aiff", samples, toy_model.RATE)
    transcript = recognizer.transcribe(
        path := audio_conditions.convert_clip(clip, tmp_path, audio_format)
    )
    assert_words_match(transcript, expected_words)
    assert transcript[-1].end <= soundfile.info(path).duration


@pytest.mark.parametrize("sample_count", [0, 1, 399, 400, 3200])
def test_audio_too_short_for_a_word_gives_an_empty_result(recognizer, sample_count):
    assert recognizer.transcribe(np.zeros(sample_count, np.int16)).text == ""


def test_an_utterance_is_returned_at_its_endpoint_after_partial_results(recognizer):
    stream = recognizer.stream()
    partial_texts, end_times = [], {}
    for step, block in enumerate(
        np.split(toy_model.synthesize_pcm(TEXT_WITH_PAUSE), range(1600, 80_000, 1600))
    ):
        end_times |= {result.text: step / 10 for result in stream.push(block) if result.words}
        partial_texts.append(stream.partial())
    assert {"two", "two wonder", "drei"} <= set(partial_texts)
    assert list(end_times) == ["two wonder"]
    assert 1.17 + 0.5 < end_times["two wonder"] < 1.17 + 1.5
    assert stream.finish().text == "drei 넷"
    with pytest.raises(nnet3c.Error, match="has finished"):
        stream.push(b"")


@pytest.mark.parametrize(
    "settings",
    [{"endpointing": False}, {"endpoint": {f"rule{n}.min_trailing_silence": 3 for n in (2, 3, 4)}}],
)
def test_endpoints_can_be_disabled_or_delayed(settings):
    assert (
        len(
            Recognizer(toy_model.MODEL, **settings).transcribe(
                toy_model.synthesize_pcm(TEXT_WITH_PAUSE)
            )
        )
        == 1
    )


@pytest.mark.parametrize("endpointing", [True, False])
def test_a_long_stream_has_no_time_drift_or_memory_growth(endpointing, monkeypatch):
    monkeypatch.setattr(network_inputs, "IVECTOR_RESET_ROW_COUNT", 2000)
    samples, expected_words = toy_model.synthesize_speech(
        "two wonder drei 넷 two drei wonder 넷 ." if endpointing else "two " * 12
    )
    stream = Recognizer(toy_model.MODEL, endpointing=endpointing).stream()
    clip_seconds = len(samples) / toy_model.RATE
    repeat_count = int(370 / clip_seconds)
    end, word_count = 0.0, 0
    last_word = None
    memory_sizes = []
    tracemalloc.start()
    for index in range(repeat_count + 1):
        for result in stream.push(samples) if index < repeat_count else stream.finish():
            assert result.start == end
            end = result.end
            word_count += len(result.words)
            last_word = result.words[-1] if result.words else last_word
            memory_sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert end == pytest.approx(repeat_count * clip_seconds, abs=0.03)
    # Without endpointing, each of the three cuts at 120 s may split a word.
    assert word_count == pytest.approx(
        repeat_count * len(expected_words), abs=0 if endpointing else 3
    )
    assert last_word.start == pytest.approx(
        (repeat_count - 1) * clip_seconds + expected_words[-1][1], abs=0.06
    )
    assert len(memory_sizes) > 3
    assert (
        max(memory_sizes[len(memory_sizes) // 2 :])
        < max(memory_sizes[: len(memory_sizes) // 2]) + 100_000
    )


def test_batched_and_threaded_streams_match_single_streams(recognizer):
    clips = [
        toy_model.synthesize_pcm(text, noise=0.05)
        for text in (TEXT_WITH_PAUSE, toy_model.SENTENCE, "oh", "drei . . two")
    ]
    expected = [recognizer.transcribe(clip) for clip in clips]
    streams = [recognizer.stream() for _ in clips]
    batch_results = [[] for _ in clips]
    for blocks in zip(*(np.array_split(clip, 9) for clip in clips)):
        for results, transcript in zip(batch_results, recognizer.push(streams, blocks)):
            results += transcript
    assert [
        results + stream.finish() for results, stream in zip(batch_results, streams)
    ] == expected
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(recognizer.transcribe, clips * 4)) == expected * 4


def test_a_file_may_be_a_path_an_open_file_or_bytes(recognizer, tmp_path):
    soundfile.write(
        path := tmp_path / "upload.wav",
        toy_model.synthesize_pcm(TEXT_WITH_PAUSE, rate=44_100),
        44_100,
    )
    with path.open("rb") as file:
        transcripts = [recognizer.transcribe(audio) for audio in (path, file, path.read_bytes())]
    assert_words_match(transcripts[0], toy_model.synthesize_speech(TEXT_WITH_PAUSE)[1])
    assert transcripts == transcripts[:1] * 3


def test_arguments_of_the_wrong_type_are_named(recognizer):
    for call, message in (
        (lambda: Recognizer(toy_model.MODEL, 16000), "Recognizer.*int"),
        (
            lambda: Recognizer(toy_model.MODEL, endpoint="rule2.min-trailing-silence=1"),
            "dictionary",
        ),
        (lambda: recognizer.decode(np.zeros((5, 13))), "expected an Utterance"),
    ):
        with pytest.raises(nnet3c.Error, match=message):
            call()


def test_a_refused_batch_changes_no_stream(recognizer):
    clip = toy_model.synthesize_pcm("two")
    streams = [recognizer.stream(), recognizer.stream()]
    with pytest.raises(nnet3c.Error, match=r"stream 1.*NaN"):
        recognizer.push(streams, [clip, [np.nan]])
    with pytest.raises(nnet3c.Error, match="once"):
        recognizer.push(streams[:1] * 2, [clip, clip])
    assert streams[0].push(clip) + streams[0].finish() == recognizer.transcribe(clip)


def test_raw_features_get_online_ivectors(recognizer):
    transcript = recognizer.decode(nnet3c.Utterance(toy_model.load_reference_arrays()["mfcc"]))
    assert_words_match(transcript, toy_model.synthesize_speech(toy_model.SENTENCE)[1])


@pytest.mark.parametrize("graph", [None, STATIC_GRAPH])
def test_only_whole_phrases_are_recognised_and_other_speech_can_be_rejected(graph):
    recognizer = Recognizer(toy_model.MODEL, graph, ["one two", "drei"])
    clip = toy_model.synthesize_pcm("won two drei")
    assert recognizer.transcribe(clip).text == "one two drei"
    assert recognizer.transcribe(clip, phrases=["won", "two  drei", ""]).text == "won two drei"
    other_speech = toy_model.synthesize_pcm("drei <b>& wonder one two")
    assert set(recognizer.transcribe(other_speech).text.replace("one two", "drei").split()) == {
        "drei"
    }
    transcript = recognizer.transcribe(other_speech, phrases=["one two", "drei", "[unk]"])
    assert transcript.text == "drei [unk] one two"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"phrases": ["one Two", "drei vier", "<eps>"]}, "no such words: 'Two', 'vier', '<eps>'"),
        ({"phrases": "one"}, "expected a list"),
        ({"phrases": [" "]}, "empty"),
        ({"phrases": []}, "empty"),
        ({"bream": 3}, "Did you mean beam"),
        ({"beam": -1}, "^`beam` is -1; expected a number from 0.001 to 1,000,000"),
        ({"max_active": 2.5}, "`max_active` is 2.5; expected an integer"),
        ({"silence_weight": float("nan")}, "from 0 to 1"),
        ({"endpoint": {"rule9": 1}}, "no endpoint option"),
    ],
)
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(nnet3c.Error, match=message):
        Recognizer(toy_model.MODEL, **keywords)


@pytest.mark.parametrize("rate", [0, 16, 1e9, 8000.5, "16000"])
def test_an_invalid_sample_rate_is_refused(recognizer, rate):
    with pytest.raises(nnet3c.Error, match="sample rate"):
        recognizer.stream(rate)


def test_the_korean_model_gives_vosks_words_and_times(korean, shared):
    clip_directory = shared / "speech/ko"
    recognizer = Recognizer(korean, dither=0)
    lines = (clip_directory / "vosk-dither0.jsonl").read_text("utf-8").splitlines()
    entries = [json.loads(line) for line in lines]
    expected = [[list(word.values()) for word in entry["words"]] for entry in entries]
    actual = [recognizer.transcribe(clip_directory / entry["file"]).words for entry in entries]
    assert scoring.join_words(actual) == scoring.join_words(expected)
    # The largest measured difference in a start or end time is 0.0008 s.
    assert scoring.compute_word_differences(expected, actual)[:, :2].max() <= 0.002


def test_a_static_korean_graph_gives_kaldis_words(
    korean, shared, kaldi, cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("NNET3C_CACHE", str(tmp_path))
    graph = kaldi_decoding.build_static_graph(kaldi, korean, tmp_path, 5000)
    output_path = tmp_path / "words"
    tables = speech.extract_features_and_ivectors(
        kaldi, korean, sorted(shared.glob("speech/ko/*.flac")), tmp_path
    )
    kaldi_command, arguments = kaldi_decoding.build_static_commands(
        kaldi, korean, graph, tables, output_path
    )
    subprocess.run(kaldi_command, check=True, capture_output=True)
    assert cli("decode", *arguments).status == 0
    expected, actual = kaldi_decoding.read_static_results(graph, output_path)
    assert actual == expected
    assert all(expected)
