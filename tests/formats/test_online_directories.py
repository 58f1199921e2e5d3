"""Directories from Kaldi's prepare_online_decoding.sh, and clones made without Git LFS."""

import re
import shutil
import subprocess
from dataclasses import replace

import pytest

import nnet3c
from nnet3c.asr.model import list_unsupported_features
from nnet3c.asr.recognizer import Recognizer
from nnet3c.formats.model_config import read_streaming_config
from nnet3c.formats.model_directory import DEMO_DIRECTORY, ModelDirectory
from tests import toy_model

CLIP = toy_model.synthesize_pcm("two wonder . drei 넷", noise=0.05)
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123\n"
MODEL_FILES = sorted(
    str(path.relative_to(toy_model.MODEL)) for path in toy_model.MODEL.rglob("*") if path.is_file()
)
EXTRACTOR_CONFIG = """
--splice-config=/old/online/conf/splice.conf
--cmvn-config=/old/online/conf/online_cmvn.conf
--lda-matrix=/old/online/ivector_extractor/final.mat
--global-cmvn-stats=/old/online/ivector_extractor/global_cmvn.stats
--diag-ubm=/old/online/ivector_extractor/final.dubm
--ivector-extractor=/old/online/ivector_extractor/final.ie
--max-count=100
"""
FEATURE_CONFIG = """
--feature-type=mfcc
--mfcc-config=/old/online/conf/mfcc.conf
--ivector-extraction-config=/old/online/conf/ivector_extractor.conf
"""


def append_options(directory, text):
    with (directory / "conf/online.conf").open("a") as file:
        file.write(f"{text}\n")


def transcribe_clip(directory, **settings):
    """Uses the two defaults in which Vosk differs from Kaldi, to compare the layouts."""
    return Recognizer(directory, lm_scale=0.9, silence_weight=0.001, **settings).transcribe(CLIP)


@pytest.fixture
def vosk_directory(tmp_path):
    """Vosk's layout, with online.conf instead of model.conf."""
    directory = toy_model.copy_model(tmp_path)
    (directory / "conf/model.conf").rename(directory / "conf/online.conf")
    return directory


@pytest.fixture
def kaldi_directory(vosk_directory):
    directory = vosk_directory
    (directory / "am/final.mdl").rename(directory / "final.mdl")
    extractor = (directory / "ivector").rename(directory / "ivector_extractor")
    (extractor / "splice.conf").rename(directory / "conf/splice.conf")
    shutil.copy(extractor / "online_cmvn.conf", directory / "conf")
    (directory / "conf/ivector_extractor.conf").write_text(EXTRACTOR_CONFIG)
    append_options(directory, FEATURE_CONFIG)
    return directory


@pytest.mark.parametrize("extractor_name", ["ivector_extractor", "ivector"])
def test_the_network_and_the_extractor_keep_their_own_cmvn_stats(kaldi_directory, extractor_name):
    extractor = (kaldi_directory / "ivector_extractor").rename(kaldi_directory / extractor_name)
    append_options(kaldi_directory, "--cmvn-config=/old/online/conf/online_cmvn.conf")
    append_options(kaldi_directory, "--global-cmvn-stats=/old/online/global_cmvn.stats")
    directory = ModelDirectory.from_path(kaldi_directory)
    network_stats, extractor_stats = (
        path / "global_cmvn.stats" for path in (directory.path, extractor)
    )
    with pytest.raises(nnet3c.Error, match=r"online.conf:\d+: --global-cmvn-stats"):
        directory.find_feature_files()
    shutil.copy(extractor_stats, network_stats)
    assert directory.find_feature_files().global_stats == network_stats
    assert directory.find_extractor_files().global_stats == extractor_stats
    extractor_stats.unlink()
    with pytest.raises(nnet3c.Error, match=r"ivector_extractor.conf:\d+: --global-cmvn-stats"):
        directory.find_extractor_files()


@pytest.mark.parametrize("has_extractor_config", [True, False])
def test_kaldis_layout_may_have_vosks_ivector_directory(
    kaldi_directory, recognizer, has_extractor_config
):
    (kaldi_directory / "ivector_extractor").rename(kaldi_directory / "ivector")
    if not has_extractor_config:
        (kaldi_directory / "conf/ivector_extractor.conf").unlink()
    assert transcribe_clip(kaldi_directory) == recognizer.transcribe(CLIP)


@pytest.mark.parametrize("location", ["conf/online.conf", "online.conf"])
@pytest.mark.parametrize("options", ["", "--feature-type=mfcc", FEATURE_CONFIG])
def test_vosks_layout_may_have_online_conf(vosk_directory, recognizer, options, location):
    append_options(vosk_directory, options)
    (vosk_directory / "conf/online.conf").rename(vosk_directory / location)
    assert transcribe_clip(vosk_directory) == recognizer.transcribe(CLIP)


def test_every_option_of_kaldis_online_programs_is_accepted(kaldi, kaldi_directory, recognizer):
    programs = [*kaldi.glob("online2-*-nnet[23]-*"), kaldi / "online2-wav-dump-features"]
    usages = (
        subprocess.run([program, "--help"], capture_output=True, text=True) for program in programs
    )
    pattern = r"""(?m)^  (--\S+) +: .*default = "?([^")]*)"?\)$"""
    defaults = dict(re.findall(pattern, "".join(usage.stderr for usage in usages)))
    assert {"--online", "--num-threads-startup", "--port-num", "--config"} <= defaults.keys()
    path = kaldi_directory / "conf/online.conf"
    lines = (f"{name}={value}" for name, value in defaults.items())
    path.write_text("\n".join([*lines, path.read_text(), "--do-endpointing=true"]))
    assert transcribe_clip(kaldi_directory) == recognizer.transcribe(CLIP)


def test_do_endpointing_is_the_default_for_endpointing(kaldi_directory, recognizer):
    append_options(kaldi_directory, "--do-endpointing=false\n--num-threads-startup=4")
    assert len(transcribe_clip(kaldi_directory)) == 1 < len(recognizer.transcribe(CLIP))
    assert transcribe_clip(kaldi_directory, endpointing=True) == recognizer.transcribe(CLIP)


def test_word_symbol_table_is_used_for_a_graph_that_has_no_words(kaldi_directory, tmp_path):
    graph = shutil.copy(toy_model.DATA / "const.fst", tmp_path)
    shutil.copy(toy_model.DATA / "words.txt", kaldi_directory / "graph")
    append_options(kaldi_directory, "--word-symbol-table=/old/exp/graph/words.txt")
    assert transcribe_clip(kaldi_directory, graph=graph).text == "two wonder drei 넷"


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [("--online=false", 1), ("--chunk-length=-1", 1), ("--online=true\n--chunk-length=0.18", 0)],
)
def test_whole_utterance_ivectors_are_reported_as_unsupported(
    kaldi_directory, options, expected_count
):
    append_options(kaldi_directory, options)
    assert (
        len(list_unsupported_features(ModelDirectory.from_path(kaldi_directory))) == expected_count
    )


def test_vosks_old_layout_always_has_scale_1_and_subsampling_3(tmp_path):
    for name in ("am/final.mdl", "conf/mfcc.conf"):
        shutil.copy(toy_model.MODEL / name, tmp_path)
    (tmp_path / "frame_subsampling_factor").write_text("2\n")
    network = replace(nnet3c.load(tmp_path / "final.mdl"), transition_model=None)
    config, assumed_options = read_streaming_config(ModelDirectory.from_path(tmp_path), network)
    assert (config.acoustic_scale, config.frame_subsampling_factor) == (1, 3)
    assert not assumed_options


@pytest.mark.parametrize("name", MODEL_FILES)
def test_any_file_that_is_an_lfs_pointer_is_named(tmp_path, name):
    path = toy_model.copy_model(tmp_path) / name
    path.write_text(LFS_POINTER)
    with pytest.raises(nnet3c.Error, match="git lfs pull") as exc_info:
        Recognizer(next(tmp_path.iterdir()), backend="numpy")
    assert exc_info.value.where == str(path)


@pytest.mark.parametrize("command", ["info", "explain", "advise", "compute", "decode"])
def test_every_command_recognises_a_directory_of_lfs_pointers(cli, tmp_path, command):
    directory = toy_model.copy_model(tmp_path)
    for name in MODEL_FILES:
        (directory / name).write_text(LFS_POINTER)
    arguments = {
        "compute": [DEMO_DIRECTORY / "clip.wav", tmp_path / "out.npy"],
        "decode": [DEMO_DIRECTORY / "clip.wav"],
    }
    status, _, message = cli(command, directory, *arguments.get(command, []))
    assert status == 1
    assert "git lfs pull" in message


@pytest.mark.parametrize("quote", ["'", '"'])
def test_option_values_may_be_quoted(kaldi_directory, recognizer, quote):
    for path in kaldi_directory.glob("conf/*"):
        path.write_text(re.sub("=(.*)", rf"={quote}\1{quote}", path.read_text()))
    assert transcribe_clip(kaldi_directory) == recognizer.transcribe(CLIP)


def test_an_empty_word_boundary_file_is_refused_as_in_kaldi(kaldi_directory):
    (kaldi_directory / "graph/phones/word_boundary.int").write_text("")
    with pytest.raises(nnet3c.Error, match=r"word_boundary.int: The file lists no phones"):
        Recognizer(kaldi_directory)
