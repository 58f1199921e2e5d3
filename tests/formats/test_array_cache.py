"""Prepared arrays are reused only with the code that produced them."""

import os
import shutil
import sys

from tests.helpers import ROOT, run_program

PROGRAM = """
import sys
from pathlib import Path
import numpy as np
from nnet3c.formats.array_cache import load_or_prepare_arrays

print(load_or_prepare_arrays([Path("source")], lambda: [np.array([int(sys.argv[1])])])[0][0])
"""


def test_editing_a_record_type_invalidates_the_cache(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "nnet3c", tmp_path / "nnet3c", ignore=ignored)
    (tmp_path / "source").write_bytes(bytes(5_000_000))
    environment = os.environ | {"NNET3C_CACHE": str(tmp_path / "cache")}

    def load_or_store(value):
        return int(run_program(sys.executable, "-c", PROGRAM, value, cwd=tmp_path, env=environment))

    assert (load_or_store("1"), load_or_store("2")) == (1, 1)
    path = package / "lm/grammar_fst.py"
    path.write_text(path.read_text().replace('"<f4"', '"<f8"'))
    assert load_or_store("3") == 3
