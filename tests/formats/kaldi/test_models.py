"""Models and configs that are damaged, have another format, or exceed a limit."""

import gzip
import struct

import numpy as np
import pytest

import nnet3c
from tests.helpers import DATA, assert_close, create_noise, format_layer, parse_network

BINARY_MODEL = (DATA / "tiny.mdl").read_bytes()
TEXT_MODEL = (DATA / "tiny.txt").read_bytes()
INPUT_LINE = "input-node name=input dim=4\n"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ((DATA / "gmm.mdl").read_bytes(), "a GMM model"),
        (b"<Nnet>\n<AffineTransform> 3 4\n", "an nnet1 model"),
        (
            BINARY_MODEL[: BINARY_MODEL.index(b"<Nnet3>")] + b"<Nnet> <NumComponents> \4\1\0\0\0",
            "an nnet2 model",
        ),
        (b"input dim=40 name=input\nrelu-batchnorm-layer name=a dim=5\n", ":1: .*an xconfig"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "a Git LFS pointer"),
        (b"PK\3\4\x14\0", "a zip archive"),
        (gzip.compress(BINARY_MODEL), "gzip"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"", "is empty"),
        (INPUT_LINE.encode("utf-16"), "UTF-16"),
        (BINARY_MODEL[:-400], r"component rnn: byte \d+: The file ends early"),
        (
            BINARY_MODEL.replace(b"FM \4\4\0\0\0", b"FM \4" + struct.pack("<i", 2**31 - 1)),
            "component tdnn: byte",
        ),
        (
            BINARY_MODEL.replace(b"<BiasParams>", b"<BiasParamz>"),
            "component tdnn: .* no field '<BiasParamz>'",
        ),
        (
            TEXT_MODEL.replace(b"<TanhComponent>", b"<TanComponent>"),
            r"state: line \d+: .*\nDid you mean Tanh",
        ),
        (
            TEXT_MODEL.replace(b"<BiasParams>  [", b"<BiasParams>  [ 1"),
            r"tdnn: line \d+: .*has 5 values",
        ),
        (TEXT_MODEL.replace(b"<BiasParams>  [", b"<BiasParams>  [ nan"), "NaN or infinity"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_model_error_identifies_the_cause(contents, message, tmp_path):
    path = tmp_path / "final.mdl"
    path.write_bytes(contents)
    with pytest.raises(nnet3c.Error, match=f"final.mdl.*{message}") as exception_info:
        nnet3c.load(path)
    assert exception_info.value.remedy


def create_output_config(descriptor):
    return f"{INPUT_LINE}output-node name=output input={descriptor}"


def create_component_config(component_type, options):
    return INPUT_LINE + format_layer("c", component_type, options, "input")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (create_output_config("Offset(input)"), r"Write Offset\(descriptor, integer"),
        (create_output_config("Round(input, 0)"), "not a valid period"),
        (create_output_config("Append(input, input"), "ends early"),
        (create_output_config("append(input, input)"), "no descriptor named 'append'"),
        (create_output_config("Sum(input, Const(1, 3))"), "dimensions 3 and 4"),
        (create_output_config("Sum(input, Append(input, input))"), "different numbers of terms"),
        (create_output_config("IfDefined(" * 5000 + "input" + ")" * 5000), "depth of nesting"),
        (create_output_config("Offset(input, 10001)"), "time offset"),
        (create_output_config("Const(1, 999999999)"), "A dimension"),
        (INPUT_LINE + INPUT_LINE, "defined twice"),
        (INPUT_LINE + "output-node name = output", "no space around the sign"),
        (create_component_config("Tanh", ""), "dim is missing"),
        (
            create_component_config("Tanh", "dim=4 blok-dim=2"),
            "no option of this line named 'blok-dim'",
        ),
        (create_component_config("Tanh", "dim=four"), "expected an integer"),
        (
            create_component_config("Affine", "input-dim=100000 output-dim=100000"),
            "number of random weights in a config",
        ),
        (create_component_config("Affine", "matrix=absent.mat"), "no such file"),
        (create_component_config("BatchNorm", "dim=4 block-dim=3"), "not a multiple"),
    ],
    ids=lambda value: value[-30:],
)
def test_an_invalid_config_error_gives_the_line_and_cause(config, message):
    with pytest.raises(nnet3c.Error, match=f"(?s)test.config:2: .*{message}"):
        parse_network(config)


def test_parameters_are_read_from_the_config_directory(tmp_path):
    (tmp_path / "w.mat").write_bytes(b" [\r\n 1 0 0 0 10\r\n 0 2 0 -1 20 ]\r\n")
    (tmp_path / "s.vec").write_bytes(b"\0BFV \4\2\0\0\0" + struct.pack("<ff", 2, 3))
    config = create_component_config("FixedAffine", "matrix=w.mat") + format_layer(
        "s", "FixedScale", "scales=s.vec", "c"
    )
    path = tmp_path / "net.config"
    path.write_text(f"{config}output-node name=output input=s")
    frames = create_noise(0, 5, 4)
    expected = np.stack(
        [2 * (frames[:, 0] + 10), 3 * (2 * frames[:, 1] - frames[:, 3] + 20)], axis=1
    )
    assert_close(nnet3c.compile(nnet3c.load(path), backend="numpy").run(frames), expected)


def test_a_saved_model_preserves_the_transition_model_and_priors(tmp_path):
    for name in ("tiny.mdl", "tiny.txt"):
        nnet3c.save(nnet3c.load(DATA / name), tmp_path / "saved.mdl")
        saved_bytes = (tmp_path / "saved.mdl").read_bytes()
        assert (
            saved_bytes[: saved_bytes.index(b"<LogProbs>")]
            == BINARY_MODEL[: BINARY_MODEL.index(b"<LogProbs>")]
        )
        assert (
            saved_bytes[saved_bytes.index(b"</Nnet3>") :]
            == BINARY_MODEL[BINARY_MODEL.index(b"</Nnet3>") :]
        )
    nnet3c.save(nnet3c.load(DATA / "tiny.mdl"), tmp_path / "network.raw")
    assert (tmp_path / "network.raw").read_bytes().startswith(b"\0B<Nnet3>")
