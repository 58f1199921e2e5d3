"""Compares with Kaldi's stored outputs for the bundled configs, and with an installed Kaldi."""

import numpy as np
import pytest

import nnet3c
from nnet3c.formats.kaldi.component_fields import COMPONENT_TYPES
from support.speech import extract_features_and_ivectors
from tests.data.make import ALL_CONFIGS, STORED_COLUMN_COUNT, compute_with_kaldi, create_arguments
from tests.helpers import (
    BACKENDS,
    DATA,
    assert_close,
    compute_relative_error,
    read_table,
    run_program,
)

with np.load(DATA / "kaldi-outputs.npz") as stored_outputs:
    STORED_OUTPUTS = dict(stored_outputs)
parametrize_configs = pytest.mark.parametrize("config", ALL_CONFIGS, ids=lambda path: path.stem)


def run_compute(cli, model, directory, *flags):
    result = cli("compute", *flags, *create_arguments(model, directory))
    assert result.status == 0, result.err
    return read_table(f"ark:{directory}/out.ark")["u"]


@pytest.mark.parametrize("backend", BACKENDS)
@parametrize_configs
def test_config_matches_stored_kaldi_output(config, backend, cli, tmp_path):
    actual = run_compute(cli, config, tmp_path, f"--backend={backend}")
    assert_close(actual[:, :STORED_COLUMN_COUNT], STORED_OUTPUTS[config.stem])


@pytest.mark.parametrize("disabled_pass", [*nnet3c.compiler.PASSES, "all"])
def test_all_46_components_match_kaldi_with_any_pass_disabled(disabled_pass, cli, tmp_path):
    model = DATA / "every-component.txt"
    assert {component.type for component in nnet3c.load(model).components.values()} == set(
        COMPONENT_TYPES
    )
    assert len(COMPONENT_TYPES) == 46
    actual = run_compute(cli, model, tmp_path, "--check", "--without", disabled_pass)
    assert_close(actual[:, :STORED_COLUMN_COUNT], STORED_OUTPUTS["every-component"])


@pytest.mark.parametrize("name", ["tiny.mdl", "tiny.txt"])
def test_priors_scale_and_exp_are_applied_in_order(name, cli, tmp_path):
    flags = ["--use-priors=true", "--acoustic-scale=0.1"]
    assert_close(run_compute(cli, DATA / name, tmp_path, *flags), STORED_OUTPUTS["tiny-scored"])
    actual = run_compute(cli, DATA / name, tmp_path, *flags, "--apply-exp")
    assert_close(actual, np.exp(STORED_OUTPUTS["tiny-scored"]))
    assert_close(
        run_compute(cli, DATA / name, tmp_path, "--use-priors=false"), STORED_OUTPUTS["tiny"]
    )


@parametrize_configs
def test_initialized_model_has_the_same_output_in_kaldi(config, cli, kaldi, tmp_path):
    model = tmp_path / "initialized.raw"
    assert cli("init", config, model, "--seed", 7).status == 0
    assert_close(run_compute(cli, model, tmp_path), compute_with_kaldi(kaldi, model, tmp_path))


@pytest.fixture(scope="module")
def speech_arguments(kaldi, korean, shared, tmp_path_factory):
    clips = sorted((shared / "speech" / "ko").glob("*.flac"))
    directory = tmp_path_factory.mktemp("speech")
    feats, ivectors = extract_features_and_ivectors(kaldi, korean, clips, directory)
    flags = ["--frame-subsampling-factor=3", "--online-ivector-period=10"]
    return [
        *flags,
        f"--online-ivectors={ivectors}",
        korean / "am/final.mdl",
        feats,
        f"ark:{directory}/out",
    ]


def run_nnet3c_and_kaldi(cli, kaldi, arguments, *nnet3c_flags):
    run_program(kaldi / "kaldi-looped", *arguments)
    expected = read_table(arguments[-1])
    assert cli("compute", *nnet3c_flags, *arguments).status == 0
    actual = read_table(arguments[-1])
    assert list(actual) == list(expected)
    return actual.values(), expected.values()


@pytest.mark.parametrize("frames_per_chunk", [3, 24, 51])
def test_a_trained_model_on_real_speech_matches_kaldi(
    frames_per_chunk, speech_arguments, cli, kaldi
):
    for actual, expected in zip(
        *run_nnet3c_and_kaldi(
            cli, kaldi, [f"--frames-per-chunk={frames_per_chunk}", *speech_arguments]
        )
    ):
        assert_close(actual, expected)


# Measured on 4,084 rows: errors of 0.00135 and 0.0388, and agreements of 99.88% and 98.04%.
@pytest.mark.parametrize(
    ("precision", "max_error", "min_agreement"),
    [("float16", 0.0015, 0.998), ("int8", 0.042, 0.975)],
)
def test_reduced_precision_error_is_bounded_on_real_speech(
    precision, max_error, min_agreement, speech_arguments, cli, kaldi
):
    actual, expected = (
        np.vstack([*rows])
        for rows in run_nnet3c_and_kaldi(cli, kaldi, speech_arguments, "--precision", precision)
    )
    assert compute_relative_error(actual, expected) <= max_error
    assert np.mean(actual.argmax(1) == expected.argmax(1)) >= min_agreement
