"""Silence weighting: revised weights give the i-vector of the final weights."""

import numpy as np
import pytest

from nnet3c.features.ivector_extractor import IvectorExtractor
from nnet3c.features.network_inputs import ChunkLayout, NetworkInputs, prepare_network_inputs
from nnet3c.formats.model_directory import ModelDirectory
from tests import toy_model

SILENCE_ID, SPEECH_ID = 0, 1
FRAMES_PER_ROW, FRAMES_PER_STEP = 3, 21


def estimate_ivector(frames, get_path):
    """`get_path(row_count)` returns a step's transition ids. Silence has the weight 0."""
    files = ModelDirectory.from_path(toy_model.MODEL).find_extractor_files()
    extractor = IvectorExtractor.from_files(files)
    layout, is_silence = ChunkLayout(FRAMES_PER_STEP, 0, FRAMES_PER_ROW), np.array([True, False])
    inputs = NetworkInputs(None, extractor, FRAMES_PER_STEP, layout, is_silence, 0.0)
    ivector = np.empty(extractor.dim, np.float32)
    for end in range(FRAMES_PER_STEP, len(frames) + 1, FRAMES_PER_STEP):
        path = get_path(end // FRAMES_PER_ROW).astype(np.int32)
        costs = np.full(len(path), float(end))  # No prefix is shared with the previous path.
        block = frames[end - FRAMES_PER_STEP : end].copy()
        prepare_network_inputs(inputs.address, block, False, 0, path, costs, ivector)
    return ivector


@pytest.mark.parametrize(("revised_row_count", "is_equal"), [(90, True), (130, False)])
def test_only_the_weights_of_the_last_100_rows_are_revised(revised_row_count, is_equal):
    frames = np.resize(toy_model.load_reference_arrays()["mfcc"], (80 * FRAMES_PER_STEP, 13))
    row_count = len(frames) // FRAMES_PER_ROW
    final_path = np.where(np.arange(row_count) % 50 < 20, SPEECH_ID, SILENCE_ID)

    def get_provisional_path(length):
        path = final_path[:length].copy()
        if length < row_count:
            path[-revised_row_count:] = SPEECH_ID
        return path

    expected = estimate_ivector(frames, lambda length: final_path[:length])
    actual = estimate_ivector(frames, get_provisional_path)
    assert np.abs(expected).max() > 0.1
    assert np.allclose(actual, expected, atol=1e-3) == is_equal
