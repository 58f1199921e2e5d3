"""Tests of the `info`, `explain` and `init` commands."""

import json
import sys

import numpy as np
import pytest

import nnet3c
from tests.helpers import CONFIGS, DATA, assert_close, create_noise, format_layer, run_program
from tests.toy_model import copy_model


def test_info_reports_dimensions_and_context(cli):
    description = json.loads(cli("info", DATA / "tiny.mdl", "--json").out)
    assert [description[key] for key in ("left_context", "right_context", "modulus")] == [1, 1, 1]
    assert (description["inputs"], description["outputs"]) == ({"input": 2}, {"output": 3})
    assert (description["weights"], description["has_priors"]) == (6 * 4 + 7 * 3, True)
    assert "IfDefined(Offset(state, -1))" in cli("info", DATA / "tiny.mdl").out


def test_info_does_not_load_llvm():
    script = "import sys, nnet3c.cli as c\ntry: c.main(sys.argv[1:])\nfinally: print(*sys.modules)"
    modules = run_program(sys.executable, "-c", script, "info", DATA / "tiny.mdl").split()
    assert b"numpy" in modules
    assert not {b"llvmlite", b"numba", b"rich"} & set(modules)


def test_explain_profiles_each_layer(cli):
    result = cli("explain", CONFIGS / "tdnn.config", "--profile", "--precision=int8", "--threads=2")
    rows = {line.split()[0]: line.split() for line in result.out.splitlines() if "%" in line}
    assert rows["tdnn1.norm"][1:3] == ["256x200", "float32"]
    assert rows["tdnn2.norm"][1:3] == ["256x768", "int8"]
    assert "measured float32 peak" in result.out


def test_init_is_seeded_and_applies_later_configs(cli, tmp_path):
    override_config = tmp_path / "override.config"
    override_config.write_text("output-node name=output input=relu\n")
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert (
            cli(
                "init", CONFIGS / "tiny.config", override_config, tmp_path / name, "--seed", seed
            ).status
            == 0
        )
    a, b, c = ((tmp_path / name).read_bytes() for name in "abc")
    assert a == b != c
    assert nnet3c.load(tmp_path / "a").outputs == {"output": 4}
    assert cli("init", CONFIGS / "tiny.config", override_config).status == 1
    assert override_config.read_text().startswith("output-node")
    assert "transition model" in cli("init", CONFIGS / "tiny.config", tmp_path / "x.mdl").err


@pytest.mark.parametrize("config", ["tdnn", "tdnnf", "tdnn-lstm", "cnn-tdnnf"])
def test_batch_norms_of_a_config_keep_activations_near_one(config):
    with pytest.warns(nnet3c.RandomWeightsWarning, match="weights are random"):
        network = nnet3c.load(CONFIGS / f"{config}.config")
    batch_norm_nodes = [name for name in network.nodes if name.endswith(".norm")]
    model = nnet3c.compile(network, outputs=batch_norm_nodes, backend="numpy")
    ivectors = {"online_ivectors": create_noise(1, 20, 100), "online_ivector_period": 10}
    for rows in model.run(
        create_noise(0, 200, 40), **ivectors if model.ivector_dim else {}
    ).values():
        assert 0.6 < np.sqrt(np.mean(rows**2)) < 1.5


def test_no_command_overwrites_a_source_file_of_its_network(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = copy_model(tmp_path) / "am/final.mdl"
    (matrix := tmp_path / "w.mat").write_text("[ 1 2 3 ]")
    fixed_layer = format_layer("fixed", "FixedAffine", "matrix=w.mat", "extra")
    (tmp_path / "net.svg").write_text(f"input-node name=extra dim=2\n{fixed_layer}")
    np.save("x.npy", create_noise(0, 5, 2))
    original_contents = model.read_bytes(), matrix.read_bytes()
    for command in (
        ("init", model.parent.parent, "net.svg", model),
        ("init", "net.svg", "w.mat"),
        ("compute", "net.svg", "x.npy", "ark,t:w.mat"),
        ("advise", "net.svg", "--plot=net.svg"),
    ):
        assert "would destroy the input" in cli(*command).err
    assert (model.read_bytes(), matrix.read_bytes()) == original_contents


def test_acoustic_scale_of_a_model_directory_applies_only_to_the_output_node(tmp_path):
    model_directory = copy_model(tmp_path)
    (model_directory / "conf/model.conf").write_text(
        "--frame-subsampling-factor=3\n--acoustic-scale=0.5\n"
    )
    unscaled_network = nnet3c.load(model_directory / "am/final.mdl")
    names = ["output", "input"]
    inputs = (
        create_noise(0, 20, unscaled_network.inputs["input"]),
        create_noise(1, unscaled_network.inputs["ivector"]),
    )
    expected = nnet3c.compile(unscaled_network, 24, 3, outputs=names, backend="numpy").run(*inputs)
    actual = nnet3c.compile(nnet3c.load(model_directory), outputs=names, backend="numpy").run(
        *inputs
    )
    assert_close(actual["output"], expected["output"] / 2)
    assert_close(actual["input"], expected["input"])


def test_no_op_kaldi_flags_are_accepted(cli):
    no_op_flags = "--verbose=1", "--print-args=false", "--extra-left-context-initial=-1"
    assert cli("explain", DATA / "tiny.mdl", *no_op_flags) == cli("explain", DATA / "tiny.mdl")
    assert cli("explain", DATA / "tiny.mdl", "--extra-left-context=40").status == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda _: nnet3c.load(None),
        lambda _: nnet3c.advise("final.mdl"),
        lambda network: nnet3c.advise(network, frame_shift_ms=1e308),
        lambda network: nnet3c.save("final.mdl", network),
        lambda network: nnet3c.compile(network, output=None),
        lambda network: nnet3c.compile(network, backend="numpy").run_many([create_noise(0, 9, 2)]),
    ],
)
def test_invalid_arguments_raise_nnet3c_error(call):
    with pytest.raises(nnet3c.Error):
        call(nnet3c.load(DATA / "tiny.mdl"))
