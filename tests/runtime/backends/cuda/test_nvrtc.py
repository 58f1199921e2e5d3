"""NVIDIA's own compiler, which needs no GPU. NNET3C_NVRTC_CORPUS=1 adds the conformance corpus."""

import os
import re
from itertools import product

import pytest

import nnet3c
from nnet3c.compiler.streaming import StreamOptions, plan_stream
from nnet3c.runtime.backends.cuda.schedule import LaunchPlanner
from nnet3c.runtime.backends.cuda.source import NVRTC_OPTIONS
from support.wavenet_loop import create_random_weights
from tests.helpers import CONFIGS
from tests.runtime.backends.cuda.emulator import Emulator
from tests.runtime.backends.cuda.networks import SHAPES, create_every_kernel_network
from tests.test_conformance import case, find_cases  # noqa: F401

ARCHITECTURES = ["sm_80", "sm_90"]


@pytest.fixture(scope="module")
def nvrtc():
    cupy = pytest.importorskip("cupy", reason="needs CuPy")
    try:
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError):
        pytest.skip("needs NVRTC: pip install nvidia-cuda-nvrtc")
    return cupy.cuda.nvrtc


def test_the_emulator_offers_nothing_that_cupy_lacks(nvrtc):
    cuda, emulated_cupy = pytest.importorskip("cupy").cuda, Emulator(None).cuda
    for name in vars(emulated_cupy).keys() - {"cublas"}:  # cuBLAS is too large to install for this.
        members = {member for member in vars(getattr(emulated_cupy, name)) if member[0] != "_"}
        assert members <= set(dir(getattr(cuda, name)))
    for name, value in vars(emulated_cupy.runtime).items():
        assert getattr(cuda.runtime, name) == value


def assert_compiles_into_registers(nvrtc, network, options, precision, architecture):
    program = plan_stream(network, options).compile()
    planner = LaunchPlanner(program, precision)
    for chunk in program.chunks:
        planner.schedule_small_batch(chunk)
        planner.schedule_large_batch(chunk)
    source = str(planner.module)
    unit = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(unit, [*NVRTC_OPTIONS, f"-arch={architecture}", "--ptxas-options=-v"])
        assert nvrtc.getCUBIN(unit)
        ptx = nvrtc.getPTX(unit).decode()
    finally:
        print(log := nvrtc.getProgramLog(unit))
        nvrtc.destroyProgram(unit)
    # A stack frame would mean an array in memory, or registers spilled.
    assert re.findall(r"(\d+) bytes stack frame", log) == ["0"] * source.count("\nKERNEL(")
    return ptx


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("shape", "precision"), list(zip(SHAPES, ["float16", "float32"] * 2)))
def test_every_kind_of_kernel_compiles(nvrtc, shape, precision, architecture):
    network, options = create_every_kernel_network(*shape[:2]), StreamOptions(shape[2])
    assert_compiles_into_registers(nvrtc, network, options, precision, architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_tdnnf_compiles_and_moves_its_rows_as_vectors(nvrtc, precision, architecture):
    network = nnet3c.load(CONFIGS / "tdnnf.config")
    options = StreamOptions(24, 3)
    ptx = assert_compiles_into_registers(nvrtc, network, options, precision, architecture)
    copy_kernels = [
        code for code in ptx.split(".entry ") if code.startswith(("gather", "epilogue"))
    ]
    assert copy_kernels
    assert not re.search(r"\b(ld|st)(\.global)?(\.nc)?\.(f32|u16|b16)", "".join(copy_kernels))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_wavenet_compiles(nvrtc, architecture):
    network = nnet3c.wavenet(create_random_weights(0, [1, 5], 4, 6, 9))
    assert_compiles_into_registers(nvrtc, network, StreamOptions(2), "float32", architecture)


@pytest.mark.skipif("NNET3C_NVRTC_CORPUS" not in os.environ, reason="slow: NNET3C_NVRTC_CORPUS=1")
@pytest.mark.parametrize(
    "case_directory", find_cases("*") if "NNET3C_NVRTC_CORPUS" in os.environ else [None]
)
def test_the_corpus_compiles(nvrtc, case):  # noqa: F811
    inputs = dict(option[2:].split("=") for option in case["options"])
    size, factor = int(inputs["frames-per-chunk"]), int(inputs.get("frame-subsampling-factor", 1))
    network, options = nnet3c.load(case["model"]), StreamOptions(size, factor, 0, 0)
    for precision, architecture in product(["float32", "float16"], ARCHITECTURES):
        assert_compiles_into_registers(nvrtc, network, options, precision, architecture)
