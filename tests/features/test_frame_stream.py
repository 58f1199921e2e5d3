"""A stream's fixed-size buffers, at extreme rates and with pitch."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnet3c.features.frame_stream import FrameStream
from nnet3c.features.mfcc import MelTransform
from nnet3c.features.options import FeatureOptions
from nnet3c.formats.model_directory import FeatureFiles


@pytest.mark.parametrize("add_pitch", [False, True])
@pytest.mark.parametrize("rate", [1004, 11_025, 16_000, 16_001, 96_000, 767_999])
def test_every_frame_is_returned_identically_for_any_block_size(rate, add_pitch, tmp_path):
    (config := tmp_path / "mfcc.conf").write_text("--snip-edges=false\n")
    (pitch_config := tmp_path / "pitch.conf").write_text(
        "--snip-edges=false\n--max-frames-latency=30\n--normalization-right-context=200\n"
    )
    options = FeatureOptions(FeatureFiles("mfcc", config, add_pitch, pitch_config, None, None))
    rng = np.random.default_rng(rate)
    data = rng.integers(-999, 999, 3 * rate, np.int16).tobytes()
    offsets = [0, *np.sort(rng.choice(len(data), 30)), None]
    expected, actual = (
        FrameStream(options, MelTransform.from_options(options), rate).extract_frames(blocks)
        for blocks in ([data], [data[start:end] for start, end in pairwise(offsets)])
    )
    assert expected.shape == (300, 16 if add_pitch else 13)
    assert_array_equal(actual, expected)
