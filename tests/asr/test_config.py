"""The option table: its three sources, its scopes, and the names in its errors."""

import pytest

import nnet3c
from nnet3c.asr.config import ENDPOINT_OPTIONS, KEYWORD_OPTIONS, OPTIONS, format_flag
from nnet3c.formats.kaldi.online_config import ONLINE_CONFIG_KEYS
from tests import toy_model

CLIP = toy_model.synthesize_pcm("two wonder . drei 넷", noise=0.05)


def test_every_file_key_is_accepted_in_a_model_file():
    keys = {option.file_key for option in OPTIONS.values() if option.file_key}
    assert keys | {f"endpoint.{key}" for key in ENDPOINT_OPTIONS} <= set(ONLINE_CONFIG_KEYS)


def test_every_keyword_is_a_flag(cli):
    words = cli("decode", "--help").out.split()
    assert {format_flag(name) for name in KEYWORD_OPTIONS} <= set(words)


@pytest.mark.parametrize(
    "name", [name for name, option in KEYWORD_OPTIONS.items() if option.value_type in (int, float)]
)
def test_an_error_spells_the_option_as_its_source_does(name, cli, tmp_path):
    with pytest.raises(nnet3c.Error, match=f"^`{name}` is -1; expected an? "):
        nnet3c.Recognizer(toy_model.MODEL, **{name: -1})
    outcome = cli("decode", toy_model.MODEL, "clip.wav", f"{format_flag(name)}=-1")
    value = OPTIONS[name].value_type(-1)
    assert f"error: {format_flag(name)} is {value}; expected a" in outcome.err
    if key := OPTIONS[name].file_key:
        model = toy_model.copy_model(tmp_path)
        (model / "conf/model.conf").write_text(f"\n--{key}=-1\n")
        with pytest.raises(nnet3c.Error, match=f"model.conf:2: --{key} is"):
            nnet3c.Recognizer(model)


@pytest.mark.parametrize(
    "settings",
    [
        {"alternatives": 3, "lattice_beam": 12, "phones": True},
        {"endpoint": {f"rule{number}.min-trailing-silence": 3 for number in (2, 3, 4)}},
    ],
)
def test_a_stream_overrides_options_for_itself_only(recognizer, settings):
    default_result = recognizer.transcribe(CLIP)
    stream = recognizer.stream(**settings)
    expected = nnet3c.Recognizer(toy_model.MODEL, **settings).transcribe(CLIP)
    assert stream.push(CLIP) + stream.finish() == expected != default_result
    assert recognizer.transcribe(CLIP) == default_result


def test_a_stream_refuses_an_option_of_the_model(recognizer):
    with pytest.raises(nnet3c.Error, match="`frames_per_chunk` is an option of the model"):
        recognizer.stream(frames_per_chunk=12)


def test_results_are_instances_of_exported_classes(recognizer):
    stream = recognizer.stream(alternatives=1, phones=True)
    transcript = stream.push(CLIP)
    result = transcript[0]
    values = [stream, transcript, result, result.words[0], result.phones[0], result.alternatives[0]]
    for value in values:
        assert type(value).__name__ in nnet3c.__all__
        assert getattr(nnet3c, type(value).__name__) is type(value)
