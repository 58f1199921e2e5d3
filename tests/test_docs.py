"""The documentation's examples run, its transcripts match the output, and its links resolve."""

import re
import shlex
import shutil

import numpy as np
import pytest
import soundfile

from nnet3c import limits
from nnet3c.advisor import advisor
from nnet3c.decoder import graph
from nnet3c.formats import openfst
from nnet3c.formats.model_directory import DEMO_DIRECTORY
from nnet3c.lm import phrase_grammar
from support.wavenet_loop import create_random_weights
from tests.helpers import CONFIGS, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def convert_to_anchor(heading):
    return re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-"))


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Changes to a temporary directory that holds the files named in the examples."""
    shutil.copytree(CONFIGS, tmp_path / "configs")
    shutil.copytree(DEMO_DIRECTORY, tmp_path / "MODEL_DIR")
    shutil.copy(DEMO_DIRECTORY / "clip.wav", tmp_path / "talk.wav")
    shutil.copy(ROOT / "tests/importers/onnx/data/tcn.dynamo.onnx", tmp_path / "net.onnx")
    np.savez(tmp_path / "weights.npz", **create_random_weights(0, [1, 2, 4, 8], 16, 32, 256))
    monkeypatch.chdir(tmp_path)


EXAMPLE_PAGES = [
    page for page in PAGES if find_code_blocks(page, "python") and page.name != "gpu.md"
]


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_python_examples_run(page, example_directory):
    namespace = {"microphone": np.array_split(soundfile.read("talk.wav")[0], 20)}
    exec(compile("\n".join(find_code_blocks(page, "python")), page.name, "exec"), namespace)


def test_readme_commands_succeed(example_directory, cli, monkeypatch):
    monkeypatch.setattr(advisor, "CHUNK_SIZES", (12,))
    (commands,) = find_code_blocks(PAGES[0], "sh")
    for line in commands.splitlines():
        assert cli(*shlex.split(line, comments=True)[1:]).status == 0, line


def test_readme_transcript_matches_demo_output(cli):
    (transcript,) = find_code_blocks(PAGES[0], "console")
    actual = cli("demo").out.splitlines()
    expected = [line for line in transcript.splitlines()[1:] if line.strip() != "..."]
    assert [line for line in expected if line not in actual and "real time" not in line] == []


@pytest.mark.parametrize(
    "transcript", find_code_blocks(ROOT / "docs/compiler.md", "console"), ids=len
)
def test_compiler_transcripts_match_explain_output(transcript, cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    command, _, expected = transcript.partition("\n")
    assert expected in cli(*shlex.split(command)[2:]).out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    prose = "".join(page.read_text("utf-8").split("```")[::2])
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in map(convert_to_anchor, headings)


def test_limit_tables_list_every_limit():
    text = (ROOT / "docs/limits.md").read_text("utf-8")
    documented_limits = re.findall(r"\| ([\d,]+) \|$", text, re.M)
    # A limit that several modules import counts once.
    defined_limits = {
        value
        for module in (limits, openfst, graph, phrase_grammar)
        for value in vars(module).values()
        if isinstance(value, limits.Limit)
    }
    assert sorted(documented_limits) == sorted(f"{limit.maximum:,}" for limit in defined_limits)
