"""No run discards results: an earlier run's, a concurrent run's, or the user's own files."""

import io
import os
import shlex
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile

from tests import toy_model
from tests.helpers import DATA, create_noise, read_table, write_table
from tests.toy_model import MODEL

requires_posix = pytest.mark.skipif(
    os.name != "posix", reason="needs POSIX permissions and a shell"
)
DECODE_ARGUMENTS = ["decode", MODEL, "a.wav", "b.wav", "c.wav"]
EXPECTED_TEXT = "a two\nb wonder\nc drei\n"


@pytest.fixture(autouse=True)
def recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for key, text in map(str.split, EXPECTED_TEXT.splitlines()):
        soundfile.write(f"{key}.wav", toy_model.synthesize_pcm(text), toy_model.RATE)


@pytest.fixture
def failed_run(cli):
    """A rerun into a private `out.txt`, in which c.wav was unreachable."""
    Path("out.txt").write_text("earlier")
    Path("out.txt").chmod(0o600)
    os.rename("c.wav", "moved")
    result = cli(*DECODE_ARGUMENTS, "-o", "out.txt")
    os.rename("moved", "c.wav")
    return result


def list_output_files():
    return sorted(name for name in os.listdir() if not name.endswith(".wav"))


def test_run_with_failures_keeps_earlier_output_and_names_its_own(failed_run):
    assert (failed_run.status, Path("out.txt").read_text()) == (1, "earlier")
    assert Path("out.txt.partial").read_text() == "a two\nb wonder\n"
    assert all(text in failed_run.err for text in ("out.txt.partial", "--resume", "--overwrite"))


@pytest.mark.parametrize(("existing_text", "flags"), [("earlier", ["--overwrite"]), ("", [])])
def test_run_with_failures_replaces_output_if_allowed_or_empty(cli, existing_text, flags):
    Path("out.txt").write_text(existing_text)
    assert cli(*DECODE_ARGUMENTS, "missing.wav", "-o", "out.txt", *flags).status == 1
    assert (Path("out.txt").read_text(), list_output_files()) == (EXPECTED_TEXT, ["out.txt"])


def test_run_with_failures_keeps_earlier_lattices(cli):
    Path("lattices").write_text("earlier")
    assert cli(*DECODE_ARGUMENTS, "missing.wav", "--lattices=lattices")[:2] == (1, EXPECTED_TEXT)
    assert Path("lattices").read_text() == "earlier"


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_unfinished_results_need_resume_or_overwrite(cli, failed_run, flag):
    status, _, err = cli(*DECODE_ARGUMENTS, "-o", "out.txt")
    assert (status, "unfinished run" in err, flag in err) == (1, True, True)
    assert Path("out.txt.partial").read_text() == "a two\nb wonder\n"
    assert cli(*DECODE_ARGUMENTS, "-o", "out.txt", flag).status == 0
    assert (Path("out.txt").read_text(), list_output_files()) == (EXPECTED_TEXT, ["out.txt"])


def test_resume_decodes_a_changed_file_again(cli, failed_run):
    soundfile.write("b.wav", toy_model.synthesize_pcm("two two"), toy_model.RATE)
    status, _, err = cli(*DECODE_ARGUMENTS, "-o", "out.txt", "--resume")
    assert (status, "b.wav has changed" in err, "1 are already done" in err) == (0, True, True)
    assert Path("out.txt").read_text() == "a two\nb two two\nc drei\n"


def test_resume_keeps_the_result_of_a_missing_file(cli, failed_run):
    os.remove("a.wav")
    assert cli(*DECODE_ARGUMENTS, "-o", "out.txt", "--resume").status == 0
    assert Path("out.txt").read_text() == EXPECTED_TEXT


@requires_posix
def test_partial_file_and_journal_have_the_permissions_of_the_output(cli, failed_run):
    modes = {name: stat.S_IMODE(os.stat(name).st_mode) for name in list_output_files()}
    assert modes == dict.fromkeys(["out.txt", "out.txt.journal.partial", "out.txt.partial"], 0o600)
    Path("out.txt").chmod(0o440)
    assert cli(*DECODE_ARGUMENTS, "-o", "out.txt", "--resume").status == 0
    assert stat.S_IMODE(os.stat("out.txt").st_mode) == 0o440


def test_transcript_in_the_audio_directory_requires_overwrite(cli, tmp_path):
    Path("b.txt").write_text("reference")
    status, _, err = cli(*DECODE_ARGUMENTS, "--output-dir", tmp_path)
    assert (status, "b.txt" in err, "--overwrite" in err) == (1, True, True)
    assert (Path("b.txt").read_text(), list_output_files()) == ("reference", ["b.txt"])
    assert cli(*DECODE_ARGUMENTS, "--output-dir=.", "--overwrite").status == 0
    assert Path("b.txt").read_text() == "wonder\n"


def test_separate_output_directory_can_be_written_twice(cli):
    assert [cli(*DECODE_ARGUMENTS, "--output-dir=out").status for _ in range(2)] == [0, 0]
    assert sorted(os.listdir("out")) == ["a.txt", "b.txt", "c.txt"]


def test_missing_output_directory_is_reported_and_not_created(cli):
    status, _, err = cli(*DECODE_ARGUMENTS, "-o", "missing/out.txt")
    assert (status, "No such file" in err, list_output_files()) == (1, True, [])


def test_header_without_samples_replaces_no_earlier_output(cli, monkeypatch):
    Path("out.vtt").write_text("earlier")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("a.wav").read_bytes()[:44])))
    assert "no audio" in cli("decode", MODEL, "-", "-o", "out.vtt").err
    assert (Path("out.vtt").read_text(), list_output_files()) == ("earlier", ["out.vtt"])


def test_invalid_segment_line_does_not_count_as_a_second_recording(cli):
    Path("wav.scp").write_text("a a.wav")
    Path("segments").write_text("a1 a 0 -1\norphan z 0 1")
    status, out, err = cli("decode", MODEL, "wav.scp", "--segments=segments", "-f", "srt")
    assert (status, out.splitlines()[2], "segments:2" in err) == (1, "two", True)


def test_compute_keeps_earlier_output_and_resumes_on_rewritten_features(cli):
    command = ["compute", DATA / "tiny.mdl", "scp:feats.scp"]
    write_table(
        "ark,scp:feats.ark,feats.scp", {"a": create_noise(0, 9, 2), "b": create_noise(0, 9, 5)}
    )
    Path("out").write_text("earlier")
    status, _, err = cli(*command, "ark:out")
    assert (status, "out.partial" in err, Path("out").read_text()) == (1, True, "earlier")
    assert list(read_table("ark:out.partial")) == ["a"]
    write_table(
        "ark,scp:feats.ark,feats.scp", {"a": create_noise(1, 9, 2), "b": create_noise(0, 9, 2)}
    )
    assert cli(*command, "ark:out", "--resume").status == cli(*command, "ark:fresh").status == 0
    assert Path("out").read_bytes() == Path("fresh").read_bytes()


def test_compute_resumes_on_changed_audio(cli):
    command = ["compute", MODEL, "a.wav", "missing.wav"]
    Path("out").write_text("earlier")
    assert cli(*command, "ark:out").status == 1
    os.replace("b.wav", "a.wav")
    assert cli(*command, "ark:out", "--resume", "--overwrite").status == 1
    assert cli(*command, "ark:fresh").status == 1
    assert Path("out").read_bytes() == Path("fresh").read_bytes()


@requires_posix
def test_suggested_gzip_command_writes_the_named_file(cli):
    name = "it's $(touch x) 1.gz"
    [output] = shlex.split(cli(*DECODE_ARGUMENTS, "-o", name).err.partition("the name: ")[2])
    assert cli(*DECODE_ARGUMENTS, "-o", output).status == 0
    assert list_output_files() == [name]
    assert subprocess.check_output(["gzip", "-dc", name], text=True) == EXPECTED_TEXT
