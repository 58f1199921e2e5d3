"""Model directories: each layout, damaged and mismatched files, and the graph cache."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import nnet3c
from nnet3c.asr.recognizer import Recognizer
from nnet3c.formats import array_cache
from nnet3c.formats.model_config import read_streaming_config
from nnet3c.formats.model_directory import ModelDirectory
from tests import toy_model
from tests.helpers import DATA

CLIP = toy_model.synthesize_pcm(toy_model.SENTENCE, noise=0.05)
TEXT_FILE_PATTERNS = [
    "conf/*",
    "ivector/*.conf",
    "ivector/*.stats",
    "graph/*.int",
    "graph/*.txt",
    "graph/*/*",
]


@pytest.fixture
def model(tmp_path):
    return toy_model.copy_model(tmp_path)


def replace_text(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new), "utf-8")


def test_vosks_old_layout_is_read(model, tmp_path, caplog):
    old_directory = shutil.copytree(model / "ivector", tmp_path / "old/ivector").parent
    for path in model.glob("[acg]*/**/*.*"):
        if path.name != "model.conf":
            shutil.copy(path, old_directory)
    reference_recognizer = Recognizer(
        model, lattice_beam=6, max_active=7000, endpoint={"silence-phones": "1:2:3:4:5:6:7:8:9:10"}
    )
    assert Recognizer(old_directory).transcribe(CLIP) == reference_recognizer.transcribe(CLIP)
    assert "assuming" not in caplog.text


def test_kaldis_layout_is_read_after_it_has_moved(model, caplog):
    expected = Recognizer(
        model, toy_model.DATA / "const.fst", lattice_beam=6, lm_scale=1, silence_weight=1
    )
    (model / "am/final.mdl").rename(model / "final.mdl")
    (model / "ivector").rename(model / "ivector_extractor")
    (model / "conf/model.conf").unlink()
    for name in ("HCLr.fst", "Gr.fst"):
        (model / "graph" / name).unlink()
    (model / "conf/online.conf").write_text(
        "--feature-type=mfcc\n--mfcc-config=/gone/online/conf/mfcc.conf\n"
        "--ivector-extraction-config=exp/online/conf/ivector_extractor.conf\n"
    )
    files = {"splice-config": "splice.conf", "cmvn-config": "online_cmvn.conf"}
    files |= {"lda-matrix": "final.mat", "global-cmvn-stats": "global_cmvn.stats"}
    files |= {"diag-ubm": "final.dubm", "ivector-extractor": "final.ie"}
    lines = [f"--{option}=/gone/conf/{name}\n" for option, name in files.items()]
    lines += ["--max-count=100\n--max-remembered-frames=1000\n"]
    (model / "conf/ivector_extractor.conf").write_text("".join(lines))
    with pytest.raises(nnet3c.Error, match="graph option"):
        Recognizer(model)
    assert Recognizer(model, toy_model.DATA / "const.fst").transcribe(CLIP) == expected.transcribe(
        CLIP
    )
    assert "--beam=13 --lattice-beam=6 --max-active=7000 --endpoint.silence-phones=1" in caplog.text


def test_missing_streaming_options_are_inferred_from_the_network(tmp_path):
    chain = nnet3c.load(shutil.copy(toy_model.MODEL / "am/final.mdl", tmp_path))
    states = tuple(
        replace(state, self_loop_pdf_class=state.forward_pdf_class)
        for state in chain.transition_model.entries[0]
    )
    hybrid = replace(
        chain,
        transition_model=replace(chain.transition_model, entries=(states,)),
        priors=np.ones(10),
    )

    def read_scoring_options(network):
        config, assumed_options = read_streaming_config(ModelDirectory.from_path(tmp_path), network)
        return (
            config.frame_subsampling_factor,
            config.acoustic_scale,
            config.use_priors,
            len(assumed_options),
        )

    assert (read_scoring_options(chain), read_scoring_options(hybrid)) == (
        (3, 1, False, 2),
        (1, 0.1, True, 2),
    )
    (tmp_path / "frame_subsampling_factor").write_text("4\n")
    assert read_scoring_options(chain) == (4, 1, False, 1)


@pytest.mark.parametrize(
    "transform_text",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace(" ", "\t").replace("\n", " \n\n").rstrip(),
    ],
)
def test_text_files_may_have_a_bom_crlf_tabs_and_blank_lines(model, recognizer, transform_text):
    for path in (path for pattern in TEXT_FILE_PATTERNS for path in model.glob(pattern)):
        path.write_bytes(transform_text(path.read_text("utf-8")).encode())
    assert Recognizer(model).transcribe(CLIP) == recognizer.transcribe(CLIP)


def test_unused_rescoring_directories_are_logged(model, caplog):
    for name in ("rescore", "rnnlm"):
        (model / name).mkdir()
    Recognizer(model)
    assert "rescore is not used" in caplog.text
    assert "rnnlm is not used" in caplog.text


def test_word_times_use_the_phone_names_or_are_logged_as_approximate(model, recognizer, caplog):
    (model / "graph/phones/word_boundary.int").unlink()
    assert Recognizer(model).transcribe(CLIP) == recognizer.transcribe(CLIP)
    assert "approximate" not in caplog.text
    (model / "graph/phones.txt").unlink()
    assert Recognizer(model).transcribe(CLIP).text == toy_model.SENTENCE
    assert "approximate" in caplog.text


def test_global_statistics_beside_the_model_normalise_its_input(model, recognizer):
    shutil.copy(model / "ivector/global_cmvn.stats", model / "am")
    directory = ModelDirectory.from_path(model)
    assert directory.find_feature_files().global_stats == model / "am/global_cmvn.stats"
    assert Recognizer(model).transcribe(CLIP) != recognizer.transcribe(CLIP)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (
            "conf/mfcc.conf",
            "--dither=0",
            "--num-ceps=12",
            r"mfcc.conf gives 12.*final.mdl takes 13",
        ),
        ("conf/mfcc.conf", "--dither=0", "--num-ceps=40", "exceeds"),
        ("conf/mfcc.conf", "3800", "9000", "mel bins"),
        ("conf/mfcc.conf", "3800", "3,800", r"mfcc.conf:2: --high-freq"),
        ("conf/mfcc.conf", "--dither=0", "--window-type=round", "Choose from"),
        ("conf/model.conf", "--beam", "--baem", r"(?s)model.conf:1:.*Did you mean beam"),
        ("conf/model.conf", "--beam", "--extra-left-context", "carries all left context"),
        ("ivector/splice.conf", "=2", "=3", r"final.mat takes 53.*splice.conf"),
        ("graph/disambig_tid.int", "35", "30", r"disambig_tid.int sets 30.*final.mdl"),
        ("graph/disambig_tid.int", "36", "", r"HCLr.fst uses the transition id 36.*final.mdl"),
        ("graph/phones/word_boundary.int", "17 singleton", "", r"final.mdl.*17.*word_boundary"),
        ("graph/phones/word_boundary.int", "17 singleton", "17 alone", "word_boundary.int:17"),
    ],
)
def test_mismatched_files_are_refused_by_name(model, name, old, new, message):
    replace_text(model / name, old, new)
    with pytest.raises(nnet3c.Error, match=message):
        Recognizer(model)


def test_missing_and_foreign_files_are_refused_by_name(model, tmp_path):
    def assert_refused(message, *arguments):
        with pytest.raises(nnet3c.Error, match=message):
            Recognizer(*arguments)

    assert_refused("No such directory", tmp_path / "none")
    assert_refused(f"Specify .*{model.name}", tmp_path)
    graph = shutil.copy(toy_model.DATA / "const.fst", tmp_path)
    assert_refused("no words.txt", model, graph)
    (tmp_path / "words.txt").write_text("<eps> 0\none 1\n")
    assert_refused(r"const.fst outputs the word 2, but .*words.txt", model, graph)
    shutil.rmtree(model / "ivector")
    assert_refused("final.mdl takes i-vectors, but .* has no extractor", model)
    shutil.copy(DATA / "tiny.mdl", model / "am/final.mdl")
    assert_refused("final.mdl", model)
    (model / "graph/Gr.fst").unlink()
    assert_refused("Gr.fst: The file is missing", model)


@pytest.mark.parametrize(
    "name", ["graph/HCLr.fst", "graph/Gr.fst", "vector.fst", "const.fst", "ivector/final.dubm"]
)
def test_a_truncated_or_damaged_file_is_an_error_and_never_a_crash(model, name):
    graph = None
    rng = np.random.default_rng(0)
    if "/" not in name:
        graph = shutil.copy(toy_model.DATA / name, model)
        shutil.copy(toy_model.DATA / "words.txt", model)
    data = (model / name).read_bytes()

    def decode_damaged_file(damaged_bytes):
        (model / name).unlink()  # A file that is still mapped must not shrink.
        (model / name).write_bytes(damaged_bytes)
        return Recognizer(model, graph, backend="numpy").transcribe(CLIP[:12_000])

    for length in [0, *rng.integers(1, len(data) - 15, 12)]:
        with pytest.raises(nnet3c.Error, match=name.rpartition("/")[2]):
            decode_damaged_file(data[:length])
    refusal_count = 0
    for offset in rng.integers(0, len(data), 50):
        try:
            decode_damaged_file(
                data[:offset] + bytes([rng.choice([0, 127, 255])]) + data[offset + 1 :]
            )
        except nnet3c.Error:
            refusal_count += 1
    assert 0 < refusal_count < 50


def test_the_cache_is_used_bounded_and_disposable(model, recognizer, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NNET3C_CACHE", str(cache_directory := tmp_path / "cache"))
    monkeypatch.setattr(array_cache, "MIN_SOURCE_SIZE", 0)
    monkeypatch.setattr(array_cache, "MAX_ENTRY_COUNT", 3)

    def has_cache_miss():
        caplog.clear()
        assert Recognizer(model).transcribe(CLIP) == recognizer.transcribe(CLIP)
        return "Preparing" in caplog.text

    assert (has_cache_miss(), has_cache_miss()) == (True, False)
    entry = max(cache_directory.iterdir(), key=lambda path: path.stat().st_size)
    data = entry.read_bytes()
    for damaged_bytes in (data[:300] + b"\xff" * 9 + data[309:], data[:-9], b""):
        entry.unlink()
        entry.write_bytes(damaged_bytes)
        assert (has_cache_miss(), has_cache_miss()) == (True, False)
    for _ in range(3):
        replace_text(model / "graph/disambig_tid.int", "36", "36\n")
        assert has_cache_miss()
    assert len(list(cache_directory.iterdir())) == 3
    monkeypatch.setenv("NNET3C_CACHE", str(model / "am/final.mdl/cannot"))
    assert has_cache_miss()
    assert "Set NNET3C_CACHE" in caplog.text
