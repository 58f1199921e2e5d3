"""`nnet3c decode`: its inputs, its output formats, and the protection of existing files."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
import soundfile

from tests import toy_model
from tests.helpers import write_table
from tests.toy_model import MODEL

FIRST_TEXT, SECOND_TEXT = "two wonder . drei 넷", "<b>& two"
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")


@pytest.fixture(autouse=True)
def write_clips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("first.wav", toy_model.synthesize_pcm(FIRST_TEXT), toy_model.RATE)
    soundfile.write(
        "둘째 clip.flac", toy_model.synthesize_pcm(SECOND_TEXT, rate=44_100, noise=0.01), 44_100
    )


def test_one_file_gives_its_text_and_several_give_keys_too(cli):
    assert cli("decode", MODEL, "first.wav")[:2] == (0, "two wonder drei 넷\n")
    outcome = cli("decode", MODEL, "first.wav", "둘째 clip.flac")
    assert outcome[:2] == (0, "first two wonder drei 넷\n둘째_clip <b>& two\n")
    assert cli("decode", MODEL, "first.wav", "--per-utterance").out == "two wonder\ndrei 넷\n"


def test_jsonl_has_a_line_for_each_file(cli):
    soundfile.write("empty.wav", np.zeros(0), toy_model.RATE)
    flags = ["--format", "jsonl", "--alternatives=2", "--phones", "--lattice_beam=9"]
    first, empty = map(
        json.loads, cli("decode", MODEL, "first.wav", "empty.wav", *flags).out.splitlines()
    )
    assert empty == {"file": "empty.wav", "text": "", "words": []}
    assert (first["file"], first["text"]) == ("first.wav", "two wonder drei 넷")
    expected = {"word": "wonder", "start": 0.69, "end": 1.17, "conf": 1}
    assert first["words"][1] == pytest.approx(expected, abs=0.03)
    assert [phone["phone"] for phone in first["phones"][:3]] == ["sil", "c_B", "d_E"]
    best, second_best = first["utterances"][0]["alternatives"]
    assert best["text"] == "two wonder" != second_best["text"]
    assert best["cost"] < second_best["cost"]


def test_ctm_and_subtitles_follow_their_formats(cli, tmp_path):
    assert (
        cli("decode", MODEL, "first.wav", "-f", "ctm").out.splitlines()[1]
        == "first 1 0.69 0.48 wonder 1.00"
    )
    assert re.fullmatch(
        r"1\n00:00:00,300 --> 00:00:01,170\ntwo wonder\n\n"
        r"2\n00:00:03,72\d --> 00:00:04,470\ndrei 넷\n\n",
        cli("decode", MODEL, "first.wav", "-f", "srt").out,
    )
    assert cli("decode", MODEL, "둘째 clip.flac", "-o", "talk.VTT").status == 0
    vtt = (tmp_path / "talk.VTT").read_text("utf-8")
    assert vtt == "WEBVTT\n\n1\n00:00:00.300 --> 00:00:01.050\n&lt;b&gt;&amp; two\n\n"


def test_long_speech_is_split_into_subtitles_of_bounded_length(cli):
    soundfile.write("long.wav", toy_model.synthesize_pcm("wonder two " * 15), toy_model.RATE)
    cues = [
        cue.splitlines()[2:]
        for cue in cli("decode", MODEL, "long.wav", "-f", "srt").out.split("\n\n")
    ]
    assert " ".join(line for cue in cues for line in cue).split() == ["wonder", "two"] * 15
    assert max(map(len, cues)) == 2
    assert max(len(line) for cue in cues for line in cue) <= 42


def test_bad_files_are_reported_and_the_others_decoded(cli, tmp_path):
    (tmp_path / "notes.wav").write_text("not audio")
    (tmp_path / "nothing.wav").touch()
    (tmp_path / "cut.wav").write_bytes((tmp_path / "first.wav").read_bytes()[:30])
    causes = {
        "notes.wav": "not audio",
        "nothing.wav": "empty",
        "cut.wav": "no data chunk",
        "gone.wav": "No such",
    }
    status, out, err = cli("decode", MODEL, *causes, "first.wav")
    assert (status, out) == (1, "first two wonder drei 넷\n")
    assert all(re.search(f"{name}: .*{cause}", err) for name, cause in causes.items())


def test_an_earlier_output_survives_a_run_in_which_everything_fails(cli, tmp_path):
    (tmp_path / "out.txt").write_text("earlier")
    assert cli("decode", MODEL, "gone.wav", "lost.wav", "-o", "out.txt").status == 1
    assert (tmp_path / "out.txt").read_text() == "earlier"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_segments_are_timed_within_their_recording(cli, tmp_path, newline):
    (tmp_path / "wav.scp").write_text(
        "\ufeffa first.wav\n\nb\t둘째 clip.flac\n", "utf-8", newline=newline
    )
    (tmp_path / "segments").write_text(
        "a1 a 0 2\n../a2 a 3.0 -1\nb1 b 0.1 1.6 0\nb2 b 50 60\nb3 b 0 1800\n", newline=newline
    )
    unsegmented = cli("decode", MODEL, "scp:wav.scp")
    assert unsegmented.out == "a two wonder drei 넷\nb <b>& two\n"
    assert "--segments" in unsegmented.err
    status, _, err = cli(
        "decode", MODEL, "wav.scp", "--segments=segments", "-f", "ctm", "--output-dir=out"
    )
    assert status == 1
    assert "starts at 50 s" in err
    assert "ends at 1800 s" in err
    assert sorted(os.listdir("out")) == ["..%2Fa2.ctm", "a1.ctm", "b1.ctm"]
    assert (tmp_path / "out/..%2Fa2.ctm").read_text("utf-8").endswith("a 1 4.23 0.24 넷 1.00\n")


def test_subtitles_from_segments_are_sorted_by_time(cli, tmp_path):
    (tmp_path / "wav.scp").write_text("a first.wav")
    (tmp_path / "cuts").write_text("early-speaker a 3 -1\nlate-speaker a 0 2")
    subtitles = cli("decode", MODEL, "wav.scp", "--segments=cuts", "-f", "srt").out
    assert subtitles.splitlines()[2::4] == ["two wonder", "drei 넷"]


@pytest.mark.parametrize("name", ["cut.wav", "cut.aiff", "cut.ogg"])
def test_a_truncated_file_is_decoded_with_a_warning(cli, name):
    soundfile.write(name, toy_model.synthesize_pcm(FIRST_TEXT, noise=0.01), toy_model.RATE)
    assert "cut short" not in cli("decode", MODEL, name).err
    os.truncate(name, os.path.getsize(name) * 2 // 3)
    status, out, err = cli("decode", MODEL, name)
    assert (status, out, f"{name} is cut short" in err) == (0, "two wonder\n", True)


@pytest.mark.parametrize("flag", ["-o", "--lattices", "--word-table"])
def test_an_omitted_output_name_does_not_overwrite_a_recording(cli, tmp_path, flag):
    original_bytes = (tmp_path / "first.wav").read_bytes()
    status, _, err = cli("decode", MODEL, flag, "first.wav", "둘째 clip.flac")
    assert (status, "denotes audio or other data" in err) == (1, True)
    assert (tmp_path / "first.wav").read_bytes() == original_bytes


def test_the_output_may_be_a_wspecifier_whose_suffix_selects_the_format(cli, tmp_path):
    assert cli("decode", MODEL, "first.wav", "-o", "ark,t:result.json").status == 0
    assert json.loads((tmp_path / "result.json").read_bytes())["text"] == "two wonder drei 넷"


@needs_posix
def test_commands_in_wav_scp_run_only_when_allowed_and_once_for_all_segments(cli, tmp_path):
    (tmp_path / "list").write_text("a echo >> ran; cat first.wav |\nb false |\n")
    (tmp_path / "cuts").write_text("a1 a 0 2\na2 a 3 5\nb1 b 0 1\n")
    arguments = ["decode", MODEL, "--wav-scp=list", "--segments=cuts"]
    assert "--allow-commands" in cli(*arguments).err
    assert not (tmp_path / "ran").exists()
    status, out, err = cli(*arguments, "--allow-commands")
    assert (status, out) == (1, "a1 two wonder\na2 drei 넷\n")
    assert "status 1" in err
    assert (tmp_path / "ran").read_text() == "\n"


def test_a_wav_scp_is_detected_by_its_entries_and_keys_are_unique(cli, tmp_path):
    (tmp_path / "test.scp").write_text("a first.wav\n")
    assert cli("decode", MODEL, "test.scp").out == "a two wonder drei 넷\n"
    names = [shutil.copy("first.wav", name) for name in ("a b.wav", "a_b.wav")]
    assert cli("decode", MODEL, *names, "--output-dir=out").status == 0
    assert len(os.listdir("out")) == 2


def test_a_channel_can_be_chosen(cli):
    soundfile.write(
        "call.wav",
        np.column_stack([toy_model.synthesize_pcm("two"), toy_model.synthesize_pcm("넷")]),
        toy_model.RATE,
    )
    assert [cli("decode", MODEL, "call.wav", f"--channel={channel}").out for channel in (0, 1)] == [
        "two\n",
        "넷\n",
    ]


def test_feature_archives_are_decoded_with_or_without_ivectors(cli):
    arrays = toy_model.load_reference_arrays()
    feats = write_table(
        "ark:feats.ark", {"good": arrays["mfcc"], "narrow": arrays["mfcc"][:, :5].copy()}
    )
    ivectors = write_table("ark:iv.ark", dict.fromkeys(("good", "narrow"), arrays["ivectors"]))
    for flags in ([], [f"--online-ivectors={ivectors}", "--online-ivector-period=10"]):
        status, out, err = cli("decode", MODEL, feats, *flags)
        assert (status, out) == (1, f"good {toy_model.SENTENCE}\n")
        assert "'narrow'" in err


def test_lattice_labels_match_the_word_table(cli, tmp_path):
    assert (
        cli("decode", MODEL, "first.wav", "--lattices=ark,t:lat", "--word-table=words").status == 0
    )
    words = dict(
        line.split()[::-1] for line in (tmp_path / "words").read_text("utf-8").splitlines()
    )
    key, *arcs, _, _ = map(str.split, (tmp_path / "lat").read_text().splitlines())
    assert key == ["first"]
    assert {"two", "wonder", "drei", "넷"} <= {words[arc[2]] for arc in arcs}


def test_phrases_come_from_a_file_or_from_flags(cli, tmp_path):
    phrase_text = unicodedata.normalize("NFD", "\ufeffdrei\t넷\r\n\r\n")
    (tmp_path / "phrases").write_bytes(phrase_text.encode())
    assert (
        cli("decode", MODEL, "first.wav", "--phrases=phrases", "--phrase=[unk]").out
        == "[unk] drei 넷\n"
    )


def test_standard_input_is_decoded_before_end_of_file(cli, monkeypatch):
    data = toy_model.synthesize_pcm(FIRST_TEXT, rate=8000, noise=0.01).tobytes()
    stdout_snapshots = []

    class Microphone(io.BytesIO):
        def read1(self, size):
            if self.tell() == len(data):
                stdout_snapshots.append(sys.stdout.buffer.getvalue())
                signal.raise_signal(signal.SIGINT)
                return b"\0\0"
            return super().read1(777)

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Microphone(data)))
    status, out, err = cli("decode", MODEL, "-", "--sample-rate=8000")
    assert (status, out, stdout_snapshots) == (0, "two wonder\ndrei 넷\n", [b"two wonder\n"])
    assert "partial: two\n" in err


def test_empty_standard_input_replaces_no_earlier_result(cli, monkeypatch, tmp_path):
    (tmp_path / "talk.srt").write_text("earlier")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    assert cli("decode", MODEL, "-", "-o", "talk.srt").status == 1
    assert (tmp_path / "talk.srt").read_text() == "earlier"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("둘째 clip.flac", SECOND_TEXT),
        ("c.mp3", SECOND_TEXT),
        ("c.au", SECOND_TEXT),
        (os.devnull, ""),
    ],
)
def test_standard_input_may_be_an_audio_file_or_empty(cli, monkeypatch, name, text):
    if name.startswith("c."):
        soundfile.write(name, *soundfile.read("둘째 clip.flac"))
    with open(name, "rb") as file:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(file.read())))
    assert json.loads(cli("decode", MODEL, "-", "-f", "jsonl").out)["text"] == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "No input"),
        (["first.wav", "-"], "cannot be mixed"),
        (["first.wav", "-o", "first.wav"], "would destroy"),
        (["first.wav", "-o", MODEL / "graph/Gr.fst"], "would destroy"),
        (["first.wav", "둘째 clip.flac", "-f", "srt"], "--output-dir"),
        (["first.wav", "--resume"], "needs a file"),
        (["first.wav", "-o", ""], "The value after '-o' is empty"),
        (["first.wav", "--phrases="], "is empty"),
        (["first.wav", "-o", "binary"], "other data"),
        (["first.wav", "--lattices=lat.1.gz"], "gzip -c"),
        (["first.wav", "--lattices=ark,scp:a,b"], "one text archive"),
        (["first.wav", "--endpoint=rule9=1"], "such as rule2"),
        (["first.wav", "--endpoint=rule2.min-trailing-silense=1"], "Did you mean rule2"),
        (["-", "--ray=local"], "not standard input"),
        (["once.scp", "-o", "once.scp"], "would destroy"),
        (["first.wav", "--lattices=-"], "standard output"),
        (["first.wav", "--sample-rate=8000"], "raw samples"),
        (["first.wav", "--alternatives=3"], "jsonl"),
        (["first.wav", "--segments=cuts"], "wav.scp"),
        (["first.wav", "--channel=1"], "no channel 1"),
        (
            ["first.wav", "--endpoint", "rule2.min-trailing-silence=long"],
            "--endpoint rule2.min-trailing-silence is 'long'; expected a number",
        ),
        (["--wav-scp=twice"], "twice:2: The key 'a' is also at twice:1"),
        (["--wav-scp=once.scp", "--segments=cuts"], "cuts:1: The segment is 'a 0,5 1,5'"),
    ],
)
def test_invalid_arguments_are_refused(cli, tmp_path, arguments, message):
    for name, text in {
        "once.scp": "a first.wav",
        "binary": "\0B",
        "twice": "a x\na y",
        "cuts": "a1 a 0,5 1,5",
    }.items():
        (tmp_path / name).write_text(text)
    status, out, err = cli("decode", MODEL, *arguments)
    assert (status, out) == (1, "")
    assert message in err


def test_help_does_not_import_numba():
    code = (
        "import atexit, sys, nnet3c.cli\n"
        "atexit.register(lambda: print({'numba', 'soundfile', 'soxr'} & set(sys.modules)))\n"
        "nnet3c.cli.main(['decode', '--help'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("\nset()\n")
