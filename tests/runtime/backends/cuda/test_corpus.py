"""Real Kaldi's outputs, through the command, with both kinds of kernel."""

import pytest

from nnet3c.runtime.backends.cuda import backend as cuda_backend
from tests.helpers import read_table
from tests.test_conformance import assert_tables_close, case, find_cases, run_compute  # noqa: F401


@pytest.mark.parametrize("case_directory", find_cases("*"))
def test_compute_gives_kaldis_numbers(cupy, case, cli, tmp_path, monkeypatch):  # noqa: F811
    for max_small_batch in (cuda_backend.MAX_SMALL_BATCH, 0):
        monkeypatch.setattr(cuda_backend, "MAX_SMALL_BATCH", max_small_batch)
        actual = run_compute(cli, case, case["model"], tmp_path / "out.ark", "--backend=cuda")
        assert_tables_close(actual, read_table("ark:expected.ark"))
