"""Compares `compute` with the conformance corpus, which holds outputs of Kaldi."""

import json
import shutil

import numpy as np
import pytest

import nnet3c
from nnet3c.compiler import check_program
from nnet3c.compiler.streaming import StreamOptions, plan_stream
from tests.helpers import BACKENDS, SHARED, assert_close, read_table, run_program


def find_cases(pattern):
    directories = sorted(path.parent for path in SHARED.glob(f"conformance/{pattern}/case.json"))
    skipped_case = pytest.param(None, marks=pytest.mark.skip(reason="needs ../shared/conformance"))
    return [
        pytest.param(case_directory, id=case_directory.name) for case_directory in directories
    ] or [skipped_case]


@pytest.fixture
def case(case_directory, monkeypatch):
    monkeypatch.chdir(case_directory)
    case = json.loads((case_directory / "case.json").read_text())
    extra_options = ["--extra-right-context=0"] if case.get("backward_recurrence") else []
    return {**case, "nnet3c_options": case.get("options", []) + extra_options}


def run_compute(cli, case, model, out, *flags):
    result = cli("compute", *case["nnet3c_options"], *flags, model, "ark:feats.ark", f"ark:{out}")
    assert result.status == 0, result.err
    return read_table(f"ark:{out}")


def assert_tables_close(actual, expected):
    assert list(actual) == list(expected)
    for key in expected:
        assert_close(actual[key], expected[key])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case_directory", find_cases("*"))
def test_compute_matches_kaldi(case, backend, cli, tmp_path):
    actual = run_compute(cli, case, case["model"], tmp_path / "out.ark", f"--backend={backend}")
    assert_tables_close(actual, read_table("ark:expected.ark"))


@pytest.mark.parametrize("case_directory", find_cases("*"))
def test_context_matches_kaldi_and_program_passes_the_verifier(case, cli):
    description = json.loads(cli("info", "--json", case["model"]).out)
    for name in ("left_context", "right_context", "modulus"):
        assert description[name] == case[name]
    options = dict(option[2:].split("=") for option in case["options"])
    frames_per_chunk = int(options["frames-per-chunk"])
    factor = int(options.get("frame-subsampling-factor", 1))
    plan = plan_stream(nnet3c.load(case["model"]), StreamOptions(frames_per_chunk, factor, 0, 0))
    assert plan.frames_per_chunk == case["frames_per_chunk"]
    check_program(plan.compile())


@pytest.mark.parametrize("case_directory", find_cases("*"))
def test_save_and_load_round_trip_preserves_output(case, cli, tmp_path):
    nnet3c.save(nnet3c.load(case["model"]), saved_path := tmp_path / case["model"])
    expected = run_compute(cli, case, case["model"], tmp_path / "a.ark", "--backend=numpy")
    actual = run_compute(cli, case, saved_path, tmp_path / "b.ark", "--backend=numpy")
    for key, rows in expected.items():
        np.testing.assert_array_equal(actual[key], rows)


@pytest.mark.parametrize("case_directory", find_cases("[!b]*"))
def test_kaldi_reads_saved_and_initialized_models(case, case_directory, cli, kaldi, tmp_path):
    nnet3c.save(nnet3c.load(case["model"]), saved_path := tmp_path / case["model"])

    def run_kaldi(model, options):
        out = f"ark:{tmp_path}/kaldi.ark"
        run_program(
            kaldi / "kaldi-looped", "--collapse=false", *options, model, "ark:feats.ark", out
        )
        return read_table(out)

    assert_tables_close(run_kaldi(saved_path, case["options"]), read_table("ark:expected.ark"))

    configs = sorted(case_directory.glob("network*.config"), key=lambda path: len(path.name))
    initialized_path = tmp_path / "initialized.raw"
    assert cli("init", *configs, initialized_path).status == 0
    kaldi_options = [option for option in case["options"] if "priors" not in option]
    options = [option for option in case["nnet3c_options"] if "priors" not in option]
    actual = run_compute(
        cli,
        {"nnet3c_options": options},
        initialized_path,
        tmp_path / "actual.ark",
        "--backend=numpy",
    )
    # The largest error is 8.4e-5, on random-statistics' utterance of one frame, where the
    # variance floor of 1e-9 lets the square root amplify the rounding error of the variance.
    assert_tables_close(actual, run_kaldi(initialized_path, kaldi_options))


@pytest.mark.parametrize("name", ["model.raw", "network.config"])
@pytest.mark.parametrize("case_directory", find_cases("refused/*"))
def test_invalid_network_error_has_location_cause_and_remedy(case_directory, name, cli, tmp_path):
    np.save(feats := tmp_path / "feats.npy", np.ones((30, 5), np.float32))
    result = cli(
        "compute", shutil.copy(case_directory / name, tmp_path), feats, tmp_path / "out.npy"
    )
    cause, remedy = result.err.partition("error: ")[2].splitlines()
    assert result.status == 1
    assert name in cause
    assert "node" in cause
    assert remedy.strip()
    assert not list(tmp_path.glob("out*"))
