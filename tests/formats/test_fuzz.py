import sys

import pytest

from tests.helpers import ROOT, run_program


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_DATA as on Linux")
def test_damaged_files_load_or_are_rejected():
    counts = run_program(sys.executable, "-m", "tests.fuzz", 1500, cwd=ROOT).decode()
    assert "loaded" in counts
    assert "rejected" in counts
