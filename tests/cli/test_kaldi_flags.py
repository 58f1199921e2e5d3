"""An unsupported Kaldi option is ignored or explained, and gets no spelling suggestion."""

import re
import subprocess

import pytest

from nnet3c.formats.model_directory import DEMO_DIRECTORY
from tests.helpers import DATA

MODEL = DATA / "tiny.mdl"
SUGGESTION = re.compile("did you mean|possible option|no such option", re.IGNORECASE)


@pytest.mark.parametrize(
    ("command", "option", "expected"),
    [
        ("explain", "--extra-left-context=40", "carries all left context"),
        ("explain", "--Extra_Left_Context", "carries all left context"),
        ("explain", "--extra-right-context-final=5", "Remove it."),
        ("decode", "--word-symbol-table=words.txt", "words.txt beside the graph"),
        ("decode", "--beam-delta=1", "conf/model.conf"),
        ("decode", "--do-endpointing=true", "--endpointing or --no-endpointing"),
        ("init", "--srand=1", "--seed"),
    ],
)
def test_an_unsupported_option_is_explained(cli, command, option, expected):
    result = cli(command, MODEL, option)
    assert (result.status, SUGGESTION.search(result.err)) == (2, None)
    assert expected in result.err


def test_an_unsupported_option_in_a_config_file_is_explained(cli, tmp_path):
    (config := tmp_path / "compute.conf").write_text("\n--minibatch-size=64\n")
    result = cli("compute", f"--config={config}", MODEL, "features.ark", "output.ark")
    assert result.status == 1
    assert "compute.conf:2: Kaldi's option --minibatch-size is not supported" in result.err


def test_options_that_change_no_result_are_skipped(cli):
    options = "--extra-right-context=0", "--optimization.optimize=false", "--hash-ratio=3"
    result = cli("decode", *options, DEMO_DIRECTORY, DEMO_DIRECTORY / "clip.wav")
    assert (result.status, result.out) == (
        0,
        cli("decode", DEMO_DIRECTORY, DEMO_DIRECTORY / "clip.wav").out,
    )


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("compute", "nnet3-compute"),
        ("compute", "nnet3-compute-batch"),
        ("decode", "nnet3-latgen-faster"),
        ("decode", "nnet3-latgen-faster-parallel"),
        ("decode", "online2-wav-nnet3-latgen-faster"),
        ("init", "nnet3-init"),
    ],
)
def test_no_option_of_kaldis_programs_gets_a_spelling_suggestion(cli, kaldi, command, program):
    usage = subprocess.run([kaldi / program, "--help"], capture_output=True, text=True).stderr
    defaults = dict(re.findall(r'^  --(\S+) .*default = "?([^"\n]*)"?\)$', usage, re.MULTILINE))
    del defaults["help"], defaults["config"]
    options = [f"--{name}={value or 'file'}" for name, value in defaults.items()]
    assert options
    assert [option for option in options if SUGGESTION.search(cli(command, option).err)] == []
