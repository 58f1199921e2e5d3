"""Every form of descriptor that Kaldi's parser accepts parses, and has Kaldi's semantics."""

import numpy as np
import pytest

import nnet3c
from nnet3c.formats.kaldi.descriptors import parse_descriptor
from tests.helpers import (
    assert_close,
    create_noise,
    parse_network,
    read_table,
    run_program,
    write_table,
)

FRAMES = create_noise(0, 6, 2)
NEXT_FRAMES = np.concatenate([FRAMES[1:], FRAMES[-1:]])
CASES = {
    "Sum(input)": FRAMES,
    "Sum(Sum(Sum(input)))": FRAMES,
    "Sum(Append(input, Offset(input, 1)))": np.hstack([FRAMES, NEXT_FRAMES]),
    "Append(Sum(input), Sum(Const(3, 1)))": np.hstack([FRAMES, np.full((6, 1), 3)]),
    "Offset(Sum(input), 1)": NEXT_FRAMES,
    "Scale(2, Sum(input))": 2 * FRAMES,
    "Sum(Sum(input), input, Offset(input, 1))": 2 * FRAMES + NEXT_FRAMES,
    "Append(input)": FRAMES,
    "Append(Append(input))": FRAMES,
    "Switch(input)": FRAMES,
    "Round(input, 1)": FRAMES,
    "Offset(input, +1)": NEXT_FRAMES,
    "Offset(input, 01, -0)": NEXT_FRAMES,
    "ReplaceIndex(Offset(input, 0, 2), x, -2)": FRAMES,
    "Scale(-.5, input)": -0.5 * FRAMES,
    "Scale(+2.E0, input)": 2 * FRAMES,
    "Sum\t( input ,Offset ( input,1 ) )": FRAMES + NEXT_FRAMES,
}


def create_config(descriptor):
    return f"input-node name=input dim=2\noutput-node name=output input={descriptor}\n"


@pytest.mark.parametrize("descriptor", CASES)
def test_a_descriptor_gives_the_expected_values(descriptor):
    model = nnet3c.compile(parse_network(create_config(descriptor)), backend="numpy")
    assert_close(model.run(FRAMES), CASES[descriptor])


@pytest.mark.parametrize("descriptor", CASES)
def test_the_expected_values_match_kaldi(descriptor, kaldi, tmp_path):
    (tmp_path / "config").write_text(create_config(descriptor))
    features = write_table(f"ark:{tmp_path}/features", {"key": FRAMES})
    output = f"ark:{tmp_path}/output"
    run_program(kaldi / "nnet3-init", tmp_path / "config", tmp_path / "model")
    run_program(kaldi / "nnet3-compute", "--use-gpu=no", tmp_path / "model", features, output)
    assert_close(read_table(output)["key"], CASES[descriptor])


@pytest.mark.parametrize("descriptor", ["Sum()", "Sum(input,)", "Sum(input", "Failover(input)"])
def test_a_missing_argument_is_rejected(descriptor):
    with pytest.raises(nnet3c.Error):
        parse_descriptor(descriptor)
