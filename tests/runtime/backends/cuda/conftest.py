"""A test that takes `cupy` runs twice: on the emulator, and as [gpu] on a real GPU."""

import gc
import shutil
import sys

import pytest

from nnet3c import Error
from nnet3c.runtime.backends.cuda import backend as cuda_backend
from nnet3c.runtime.backends.cuda.device import Device
from tests.runtime.backends.cuda.emulator import Compiler, Emulator


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs g++ on Linux, to run CUDA source on the CPU")
    return Compiler(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def emulator(compiler, monkeypatch):
    emulated_cupy = Emulator(compiler)
    for name in ("cupy", "cupyx"):
        monkeypatch.setitem(sys.modules, name, emulated_cupy)
    yield emulated_cupy
    gc.collect(1)
    assert not emulated_cupy.faults


@pytest.fixture(scope="session")
def real_cupy():
    try:
        Device()
    except Error as error:
        pytest.skip(f"needs a GPU: {error}")
    return sys.modules["cupy"]


# CuPy's own warnings vary with the machine. This project's still fail the emulated run.
ON_GPU = pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.filterwarnings("ignore")])


@pytest.fixture(params=["emulated", ON_GPU])
def cupy(request):
    return request.getfixturevalue("real_cupy" if request.param == "gpu" else "emulator")


@pytest.fixture(params=["direct", "cublas"])
def kernel_kind(request, monkeypatch):
    """With `cublas`, even one stream uses the kernels of large batches."""
    if request.param == "cublas":
        monkeypatch.setattr(cuda_backend, "MAX_SMALL_BATCH", 0)
    return request.param
