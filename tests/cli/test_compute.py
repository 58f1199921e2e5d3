"""`nnet3c compute`: Kaldi's tables and flags, and protection of existing files."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import kaldi_native_io
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnet3c
from nnet3c.compiler.passes.affine import Affine
from tests.helpers import CONFIGS, DATA, assert_close, create_noise, read_table, write_table

MODEL = DATA / "tiny.mdl"
IVECTOR_MODEL = DATA / "every-component.txt"
FEATS = {
    "first": create_noise(0, 30, 2),
    "zweite-ä": create_noise(1, 1, 2),
    "third": create_noise(2, 77, 2),
}
COMMAND = [sys.executable, "-m", "nnet3c", "compute", str(MODEL)]
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell and signals")

TEXT_VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace(" ", "\t"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n"),
    "no final newline": str.rstrip,
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (working_directory := tmp_path / "größe 음성").mkdir()
    monkeypatch.chdir(working_directory)
    write_table("ark,scp:feats.ark,feats.scp", FEATS)


@pytest.fixture(scope="module")
def expected():
    model = nnet3c.compile(nnet3c.load(MODEL))
    return {key: model.run(frames) for key, frames in FEATS.items()}


def assert_tables_equal(actual, expected):
    assert list(actual) == list(expected)
    for key, rows in expected.items():
        assert_array_equal(actual[key], rows)


@pytest.mark.parametrize(
    ("feats", "out", "output_rspecifier"),
    [
        ("ark:feats.ark", "ark:out", "ark:out"),
        ("scp:feats.scp", "ark,t:out", "ark:out"),
        ("ark,s,cs:feats.ark", "ark,scp:out,out.scp", "scp:out.scp"),
        ("feats.scp", "ark,t,scp:out,out.scp", "scp:out.scp"),
        ("feats.ark", "OUT.ARK", "ark:OUT.ARK"),
        pytest.param("ark:cat feats.ark |", "ark:| cat > out", "ark:out", marks=requires_posix),
    ],
)
def test_table_specifiers_give_the_same_output(feats, out, output_rspecifier, cli, expected):
    assert cli("compute", MODEL, feats, out).status == 0
    assert_tables_equal(read_table(output_rspecifier), expected)
    assert not list(Path().glob("*.partial"))


def test_standard_input_is_processed_without_buffering_utterances(expected):
    write_table("ark:one.ark", {"first": FEATS["first"]})
    with subprocess.Popen(
        [*COMMAND, "-", "ark,t:-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdin.write(Path("one.ark").read_bytes())
        process.stdin.flush()
        Path("out").write_bytes(b"".join(process.stdout.readline() for _ in range(31)))
        assert process.communicate() == (b"", None)
    assert process.returncode == 0
    assert_tables_equal(read_table("ark:out"), {"first": expected["first"]})


def test_npy_input_and_output_hold_exactly_one_utterance(cli, expected):
    np.save("one.npy", FEATS["first"].astype(np.float64))
    assert cli("compute", MODEL, "one.npy", "out.npy").status == 0
    result = cli("compute", MODEL, "feats.ark", "out.npy")
    assert (result.status, "holds one utterance" in result.err) == (1, True)
    assert_array_equal(np.load("out.npy"), expected["first"])


@pytest.mark.parametrize("method", ["kSpeechFeature", "kTwoByteAuto", "kOneByteAuto"])
def test_compressed_features_and_ranges_match_kaldi(method, cli):
    with kaldi_native_io.CompressedMatrixWriter("ark:c.ark") as writer:
        writer.write(
            "u", create_noise(0, 50, 4), getattr(kaldi_native_io.CompressionMethod, method)
        )
    Path("c.scp").write_text("u c.ark:2[5:51,1:2]\n")
    assert cli("compute", "--output=input", MODEL, "scp:c.scp", "ark:out").status == 0
    assert_close(read_table("ark:out")["u"], read_table("ark:c.ark")["u"][5:, 1:3], 1e-6)


@pytest.mark.parametrize("reformat", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_line_endings_bom_and_whitespace_do_not_affect_the_output(reformat, cli):
    frames = {"a1": create_noise(0, 9, 6), "b1": create_noise(1, 9, 6), "a2": create_noise(2, 9, 6)}
    ivectors = {"b": create_noise(3, 3), "a": create_noise(4, 3)}
    write_table("ark,scp:f.ark,f.scp", frames)
    write_table("ark,t:iv.txt", ivectors)
    texts = {
        "net.config": (DATA / "every-component.config").read_text(),
        "f.scp": Path("f.scp").read_text(),
        "iv.txt": Path("iv.txt").read_text(),
        "utt2spk": "a1 a\na2 a\nb1 b\n",
        "run.conf": "--frame-subsampling-factor=3 # chain\n--acoustic-scale=9\n--apply-exp=false\n",
    }
    for name, text in texts.items():
        Path(name).write_bytes(reformat(text).encode())
    flags = [
        "--acoustic_scale=2",
        "--config",
        "run.conf",
        "--utt2spk=ark:utt2spk",
        "--backend=numpy",
    ]
    result = cli("compute", *flags, "--ivectors=ark:iv.txt", "net.config", "scp:f.scp", "ark:out")
    assert (result.status, "weights are random" in result.err) == (0, True)
    model = nnet3c.compile(nnet3c.load(IVECTOR_MODEL), 24, 3, backend="numpy")
    for key, rows in read_table("ark:out").items():
        assert_close(rows, 2 * model.run(frames[key], ivectors[key[0]]))


def test_invalid_utterances_are_reported_and_valid_ones_are_written(cli):
    valid_frames, nan_frames = create_noise(0, 9, 6), create_noise(0, 9, 6)
    nan_frames[4, 1] = np.nan
    frames = {
        "nan": nan_frames,
        "good": valid_frames,
        "narrow": valid_frames[:, :5],
        "empty": valid_frames[:0, :0],
        "unmatched": valid_frames,
        "last": valid_frames,
    }
    write_table("ark:f.ark", frames)
    write_table("ark:iv.ark", {key: create_noise(1, 3) for key in frames if key != "unmatched"})
    result = cli("compute", "--ivectors=ark:iv.ark", IVECTOR_MODEL, "f.ark", "ark:out")
    assert result.status == 1
    for message in (
        "'nan': .*row 4",
        "'narrow': .*5 values",
        "'empty': .*no frames",
        "'unmatched': .*no i-vector",
    ):
        assert re.search(message, result.err)
    assert list(read_table("ark:out")) == ["good", "last"]


@pytest.mark.parametrize(
    ("feats", "message", "completed_count"),
    [
        ("truncated.ark", "key 'third': byte", 2),
        ("missing.ark", "No such file", 0),
        ("empty.ark", "feature table is empty", 0),
        ("wrong-dim.ark", "Every utterance failed", 0),
        pytest.param("ark:cat feats.ark; exit 3 |", "status 3", 3, marks=requires_posix),
    ],
)
def test_failed_run_preserves_existing_output(feats, message, completed_count, cli):
    Path("truncated.ark").write_bytes(Path("feats.ark").read_bytes()[:-9])
    Path("empty.ark").touch()
    write_table("ark:wrong-dim.ark", {"u": create_noise(0, 3, 9)})
    Path("out").write_text("earlier")
    result = cli("compute", MODEL, feats, "ark:out")
    assert (result.status, message in result.err) == (1, True)
    assert Path("out").read_text() == "earlier"
    assert (
        len(read_table("ark:out.partial") if Path("out.partial").exists() else [])
        == completed_count
    )


@requires_posix
def test_redirected_files_are_not_overwritten():
    original_contents = Path("feats.ark").read_bytes()
    with open("feats.ark", "rb") as feats:
        process = subprocess.run(
            [*COMMAND, "-", "ark:feats.ark"], stdin=feats, stderr=subprocess.PIPE, check=False
        )
    assert (process.returncode, b"would destroy" in process.stderr) == (1, True)
    assert Path("feats.ark").read_bytes() == original_contents
    Path("log").write_text("earlier\n")
    with open("log", "ab") as log:
        subprocess.run([*COMMAND, "feats.ark", "ark,t:/dev/stdout"], stdout=log, check=True)
    assert Path("log").read_bytes().startswith(b"earlier\nfirst ")


def test_several_utterances_for_one_npy_are_rejected_before_computing(cli):
    assert "but there are 3" in cli("compute", MODEL, "feats.scp", "out.npy").err
    assert not list(Path().glob("out*"))


@requires_posix
def test_interrupted_run_preserves_existing_output():
    Path("out").write_text("earlier")
    write_table("ark:bad.ark", {"bad": create_noise(0, 3, 9)})
    with subprocess.Popen(
        [*COMMAND, "-", "ark:out"], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdin.write(Path("feats.ark").read_bytes() + Path("bad.ark").read_bytes())
        process.stdin.flush()
        assert b"'bad'" in process.stderr.readline()  # The preceding utterances are complete.
        process.send_signal(signal.SIGINT)
        assert process.wait(60) != 0
        assert b"Traceback" not in process.stderr.read()
    assert Path("out").read_text() == "earlier"
    assert list(read_table("ark:out.partial")) == list(FEATS)


@pytest.mark.parametrize(
    ("feats", "out"),
    [
        ("ark:feats.ark", "ark:./feats.ark"),
        ("scp:feats.scp", "ark:feats.ark"),
        ("scp:feats.scp", "ark,scp:out,feats.scp"),
        ("ark:feats.ark", "ark:model.mdl"),
        ("ark:feats.ark", "ark:linked"),
        ("ark:x.partial", "ark:x"),
        ("ark:cat feats.ark |", "ark:feats.ark"),
        ("ark:feats.ark", "ark,scp:out,out"),
    ],
)
def test_output_path_equal_to_an_input_is_rejected(feats, out, cli):
    Path("model.mdl").write_bytes(MODEL.read_bytes())
    os.link("feats.ark", "linked")
    Path("x.partial").write_bytes(Path("feats.ark").read_bytes())
    original_contents = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli("compute", "model.mdl", feats, out)
    assert (result.status, "would destroy" in result.err) == (1, True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_contents


@requires_posix
def test_commands_in_files_run_only_when_allowed(cli, expected):
    write_table("ark:one.ark", {"u": FEATS["first"]})
    Path("run.scp").write_text("first touch ran; tail -c +3 one.ark |\n")
    Path("run.conf").write_text("--ivectors=ark:touch ran |\n")
    Path("allow.conf").write_text("--allow-commands=true\n")
    for flags in ([], ["--config=run.conf"], ["--config=allow.conf"]):
        result = cli("compute", *flags, MODEL, "scp:run.scp", "ark:out")
        assert (result.status, Path("ran").exists()) == (1, False)
    assert cli("compute", "--allow-commands", MODEL, "scp:run.scp", "ark:out").status == 0
    assert_tables_equal(read_table("ark:out"), {"first": expected["first"]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([MODEL, "feats", "ark:out"], "not a table of features"),
        ([MODEL, "feats.ark", "scp:out"], "requires an archive"),
        ([MODEL, "feats.ark", "ark:no/such/out"], "No such file"),
        ([MODEL, "scp:feats.ark", "ark:out"], "not plain text"),
        ([MODEL, "feats.ark", "ark:out", "--use-priors=maybe"], "true or false"),
        ([MODEL, "feats.ark", "ark:out", "--ivectors=feats.ark"], "takes none"),
        ([MODEL, "feats.ark", "ark:out", "--config=bad.conf"], "bad.conf:2"),
        ([MODEL, "feats.ark", "ark:out", "--frames-per-chunk=many"], "--frames-per-chunk"),
        ([IVECTOR_MODEL, "feats.ark", "ark:out"], "needs i-vectors of 3"),
        ([IVECTOR_MODEL, "feats.ark", "ark:out", "--online-ivectors=feats.ark"], "period"),
    ],
)
def test_invalid_arguments_are_reported(arguments, message, cli):
    Path("bad.conf").write_text("--beam=13\n--frames-per-chunk=lots\n")
    result = cli("compute", *arguments)
    assert (result.status > 0, message in result.err) == (True, True), result.err
    assert not list(Path().glob("out*"))


def test_check_reports_the_first_node_that_a_faulty_pass_changes(cli, monkeypatch):
    original_expr = Affine.to_expression

    def create_faulty_expr(self, width):  # Doubles the bias of the one layer that has 1024 outputs.
        return original_expr(self._replace(offset=self.offset * (1 + (width == 1024))), width)

    write_table("ark:f.ark", {"u": create_noise(0, 20, 40)})
    arguments = [
        "compute",
        "--check",
        "--backend=numpy",
        CONFIGS / "tdnn.config",
        "f.ark",
        "ark:out",
    ]
    monkeypatch.setattr(Affine, "to_expression", create_faulty_expr)
    result = cli(*arguments)
    assert result.status == 1
    assert "'u': node output.affine: " in result.err
    assert cli(*arguments, "--without=fold-constants").status == 0
