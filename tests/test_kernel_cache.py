"""The kernel cache never returns stale code, and no state of its directory fails a run."""

import errno
import importlib
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnet3c import disk_cache, kernel_cache
from tests.helpers import ROOT, run_program

SOURCES = {
    "constants.py": """
from typing import NamedTuple
import numpy as np
SCALE = 2
BIAS = 100
TABLE = np.zeros(2000, np.int64)
TABLE[1000] = 0
class Pair(NamedTuple):
    left: int; right: int
""",
    "callees.py": """
import numba
from numba.extending import intrinsic
from nnet3c.jit import jit_internal
from kernels.constants import SCALE, TABLE

@intrinsic
def combine_values(_, left, right):
    def generate_code(context, builder, signature, arguments):
        return builder.add(*arguments)
    return numba.int64(numba.int64, numba.int64), generate_code

@jit_internal
def scale_value(value, increment=0):
    return value * SCALE + TABLE[1000] + increment
""",
    "caller.py": """
from nnet3c.jit import jit_kernel
from kernels import constants
from kernels.callees import combine_values, scale_value

@jit_kernel
def evaluate_pair(pair):
    return combine_values(scale_value(pair.left), constants.BIAS)
""",
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    directory = tmp_path / "checkout" / "kernels"
    directory.mkdir(parents=True)
    for name, source in SOURCES.items():
        (directory / name).write_text(source)
    monkeypatch.setenv("NNET3C_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(directory.parent)
    return directory


def import_kernel():
    """Imports the package from its files. Returns the kernel and its argument."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "kernels"]:
        del sys.modules[name]
    caller = importlib.import_module("kernels.caller")
    return caller.evaluate_pair, caller.constants.Pair(3, 5)


def run_kernel():
    """Returns the result, and whether the kernel came from the cache."""
    kernel, pair = import_kernel()
    return kernel(pair), bool(kernel.stats.cache_hits)


def replace_source(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def list_entries():
    return list((disk_cache.get_cache_directory() / "kernels").iterdir())


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("caller.py", "pair.left", "pair.right", 110),
        ("callees.py", "value * SCALE", "value + SCALE", 105),
        ("callees.py", "increment=0", "increment=1", 107),
        ("callees.py", "builder.add", "builder.sub", -94),
        ("constants.py", "SCALE = 2", "SCALE = 3", 109),
        ("constants.py", "BIAS = 100", "BIAS = 200", 206),
        ("constants.py", "TABLE[1000] = 0", "TABLE[1000] = 7", 113),
        ("constants.py", "left: int; right: int", "right: int; left: int", 110),
    ],
)
def test_editing_a_dependency_recompiles_the_kernel(package, name, old, new, expected):
    assert run_kernel() == (106, False)
    replace_source(package / name, old, new)
    assert [run_kernel(), run_kernel()] == [(expected, False), (expected, True)]


def test_an_edit_between_import_and_compilation_stores_no_stale_code(package):
    kernel, pair = import_kernel()
    replace_source(package / "callees.py", "value * SCALE", "value + SCALE")
    assert (kernel(pair), run_kernel()) == (106, (105, False))


def test_another_process_and_checkout_with_unrelated_edits_hit_the_cache(package, tmp_path):
    run_kernel()
    copy = shutil.copytree(package, tmp_path / "copy" / "kernels")
    replace_source(copy / "callees.py", "import numba", "import numba\nUNUSED = 1")
    program = (
        "from kernels.caller import constants, evaluate_pair as kernel;"
        "print(kernel(constants.Pair(3, 5)), len(kernel.stats.cache_hits))"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = run_program(sys.executable, "-c", program, cwd=copy.parent, env=environment)
    assert output.split() == [b"106", b"1"]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
    ],
    ids=["empty", "truncated", "zeroed", "flipped bit"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(package, corrupt):
    run_kernel()
    (path,) = list_entries()
    path.write_bytes(corrupt(path.read_bytes()))
    assert [run_kernel(), run_kernel()] == [(106, False), (106, True)]


def test_an_unwritable_cache_is_a_miss_and_is_reported_once(package, monkeypatch, caplog):
    monkeypatch.setenv("NNET3C_CACHE", str(package / "caller.py"))
    assert [run_kernel(), run_kernel()] == [(106, False)] * 2
    assert caplog.text.count(f"Cannot write to the cache {package / 'caller.py'}") == 1


def test_a_full_disk_is_a_miss_and_leaves_no_file(package, monkeypatch, caplog):
    def fail_write(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk_cache.npy, "write_array", fail_write)
    assert (run_kernel(), list_entries()) == ((106, False), [])
    assert "kernels: No space left on device" in caplog.text


def test_the_least_recently_used_kernels_are_evicted(package, monkeypatch):
    monkeypatch.setattr(kernel_cache, "MAX_KERNEL_COUNT", 2)
    cache_hits = []
    for bias in (1, 2, 1, 3, 1, 2):
        (package / "constants.py").write_text(f"{SOURCES['constants.py']}BIAS = {bias}")
        cache_hits.append(run_kernel()[1])
    assert (cache_hits, len(list_entries())) == ([False, False, True, False, True, False], 2)


def test_concurrent_writers_store_only_complete_entries(tmp_path, caplog):
    def round_trip_entry(value):
        disk_cache.store_entry(tmp_path / "key.kernel", [np.full(50_000, value)], 16)
        (array,) = disk_cache.load_entry(tmp_path / "key.kernel")
        return len(array), len(np.unique(array))

    round_trip_entry(-1)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(round_trip_entry, range(40))) == {(50_000, 1)}
    assert ([path.name for path in tmp_path.iterdir()], caplog.text) == (["key.kernel"], "")
