"""The calls that the host makes to the GPU, and the errors when there is no usable GPU."""

import gc
import sys
import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import nnet3c
from nnet3c.compiler import check_program
from nnet3c.compiler.streaming import StreamOptions, plan_stream
from nnet3c.network import expressions as ex
from nnet3c.runtime.backends.cuda.schedule import Gemm, Launch, LaunchPlanner
from nnet3c.runtime.backends.cuda.storage import defer_state_stores
from tests.helpers import CONFIGS, ROOT, create_noise, run_program
from tests.runtime.backends.cuda.networks import (
    SHAPES,
    create_every_kernel_network,
    create_small_lstm,
)

DEMO_MODEL = ROOT / "nnet3c" / "demo_model"


def list_steady_state_calls(emulator, push):
    for _ in range(12):
        emulator.calls.clear()
        push()
    return emulator.calls


HOST_TO_HOST_CALLS = ["upload", "graph", "download", "synchronize"]


@pytest.mark.parametrize("stream_count", [1, 3, 64])
def test_a_steady_chunk_of_a_batch_is_one_upload_and_one_graph(emulator, stream_count):
    batch = nnet3c.compile(create_small_lstm(), 4, 2, backend="cuda").batch(stream_count)
    slots, inputs = (
        batch.open(stream_count),
        (create_noise(0, stream_count, 4, 8), create_noise(1, 4)),
    )
    on_device = partial(batch.push, slots, *map(emulator.asarray, inputs))
    assert list_steady_state_calls(emulator, on_device) == ["upload", "graph"]
    on_host = partial(batch.push, slots, *inputs)
    assert list_steady_state_calls(emulator, on_host) == HOST_TO_HOST_CALLS


def test_a_steady_chunk_of_streams_is_one_upload_and_one_graph(emulator):
    model = nnet3c.compile(create_small_lstm(), 4, 2, backend="cuda")
    streams, frames, ivectors = (
        [model.stream() for _ in range(5)],
        create_noise(0, 5, 4, 8),
        create_noise(1, 5, 4),
    )
    for push in (
        partial(streams[0].push, frames[0], ivectors[0]),
        partial(model.push, streams, frames, ivectors),
    ):
        assert list_steady_state_calls(emulator, push) == HOST_TO_HOST_CALLS


def list_large_batch_calls(emulator, stream_count):
    batch = nnet3c.compile(create_small_lstm(), 4, 2, backend="cuda").batch(stream_count)
    inputs = map(emulator.asarray, (create_noise(0, stream_count, 4, 8), create_noise(1, 4)))
    return list(
        list_steady_state_calls(emulator, partial(batch.push, batch.open(stream_count), *inputs))
    )


def test_a_large_batch_is_one_upload_and_calls_that_do_not_grow_with_it(emulator):
    calls = list_large_batch_calls(emulator, 65)
    assert (calls[0], set(calls[1:])) == ("upload", {"kernel", "cublas"})
    assert calls == list_large_batch_calls(emulator, 500)


def test_the_recognizer_searches_one_group_while_the_next_is_computed(emulator):
    samples = (DEMO_MODEL / "clip.wav").read_bytes()[44 : 44 + 6400 * 6]
    recognizer, reference = (nnet3c.Recognizer(DEMO_MODEL, backend=b) for b in ("cuda", "native"))
    streams, expected = [recognizer.stream() for _ in range(8)], reference.stream()
    recognizer.push(streams, [samples[:-6400]] * 8)
    emulator.calls.clear()
    recognizer.push(streams, [samples[-6400:]] * 8)
    expected.push(samples)
    assert emulator.calls == ["upload", "graph", "download"] * 2 + ["synchronize"] * 2
    assert [stream.partial() for stream in streams] == [expected.partial()] * 8 != [""] * 8


def test_another_cuda_stream_is_waited_for_and_made_to_wait(emulator):
    stream = nnet3c.compile(create_small_lstm(), 4, 2, backend="cuda").stream()
    with emulator.cuda.Stream(non_blocking=True):
        stream.push(create_noise(0, 9, 8), create_noise(1, 4))
    assert emulator.count_calls()["wait"] == 4  # Around the chunk, and around the download.


def test_a_small_batch_has_one_launch_for_each_layer_and_a_large_one_pairs_rows():
    program = plan_stream(nnet3c.load(CONFIGS / "tdnnf.config"), StreamOptions(24, 3)).compile()
    planner, (chunk,) = LaunchPlanner(program, "float32"), program.steady_state
    layer_count = sum(not program.kernels[i.kernel].is_carry for i in chunk.instructions)
    assert len(planner.schedule_small_batch(chunk).steps) == layer_count + 1
    gemms = [step for step in planner.schedule_large_batch(chunk).steps if isinstance(step, Gemm)]
    multiply_add_count = sum(gemm.row_count * gemm.weights.size for gemm in gemms)
    assert multiply_add_count < 0.9 * program.count_multiply_adds(chunk)


@pytest.mark.parametrize("config", ["tdnnf", "tdnn-lstm", "cnn-tdnnf"])
def test_deferring_state_stores_leaves_a_well_formed_program(config):
    program = plan_stream(nnet3c.load(CONFIGS / f"{config}.config"), StreamOptions(6, 3)).compile()
    chunks = tuple(defer_state_stores(program, chunk) for chunk in program.chunks)
    check_program(replace(program, chunks=chunks))


@pytest.mark.parametrize(("wide_dim", "narrow_dim", "chunk"), SHAPES[:2])
def test_the_test_network_covers_every_primitive_and_kind_of_kernel(wide_dim, narrow_dim, chunk):
    """The tests of results would still pass if their network lacked one of these."""
    program = plan_stream(
        create_every_kernel_network(wide_dim, narrow_dim), StreamOptions(chunk)
    ).compile()
    nodes = [expr for kernel in program.kernels for expr in ex.walk(kernel.expr)]
    assert {type(expr) for expr in nodes} >= {ex.MatMul, ex.Reduce, ex.Gather, ex.SumRows}
    assert len({expr.function for expr in nodes if isinstance(expr, ex.Apply)}) == 9
    assert program.rings
    planner, (chunk,) = LaunchPlanner(program, "float32"), program.steady_state
    steps = planner.schedule_small_batch(chunk).steps + planner.schedule_large_batch(chunk).steps
    assert {step.weights.ndim for step in steps if isinstance(step, Gemm)} == {2, 3}
    assert {step.code.block_size for step in steps if isinstance(step, Launch)} == {128, 256}
    assert "= reduce_group<256," in str(planner.module)
    assert "gates" not in str(planner.module)


def test_running_out_of_memory_part_way_ends_the_streams_of_that_call_alone(emulator):
    model = nnet3c.compile(create_small_lstm(), 4, 2, backend="cuda")
    batch, streams = model.batch(3), [model.stream() for _ in range(3)]
    slots, ivector = batch.open(3), create_noise(1, 4)
    frames, short_frames = emulator.asarray(create_noise(0, 2, 900, 8)), create_noise(0, 1, 8, 8)
    emulator.max_allocation_bytes = 10_000
    for push, closed_message in [
        (lambda: batch.push(slots[:2], frames, ivector), "Slot 0 is not open"),
        (lambda: streams[0].push(frames[0], ivector), "has finished"),
        (lambda: model.push(streams[1:2], frames[:1], [ivector]), "has finished"),
    ]:
        for message in ("CuPy has too little memory", closed_message):
            with pytest.raises(nnet3c.Error, match=message):
                push()
    assert batch.push(slots[2:], short_frames, ivector)[1].tolist() == [2]
    assert len(streams[2].push(short_frames[0], ivector)) == 2


def test_a_model_keeps_nothing_of_its_network(emulator):
    network = create_small_lstm()
    weights = weakref.ref(network.components["gates"]["LinearParams"])
    model = nnet3c.compile(network, 4, 2, backend="cuda")
    del network
    gc.collect()
    assert weights() is None
    assert np.isfinite(model.run(create_noise(0, 9, 8), create_noise(1, 4))).all()


def run_failing_demo(cli, *flags):
    outcome = cli("demo", "--backend=cuda", *flags)
    assert outcome.status == 1
    return outcome.err.splitlines()


def test_without_cupy_the_error_is_one_line(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    (line,) = run_failing_demo(cli)
    assert "cannot load CuPy" in line
    assert "cuda extra" in line


def test_without_a_gpu_the_error_is_one_line(cli, emulator):
    def raise_no_device():
        raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected\nand more")

    emulator.cuda.Device = raise_no_device
    (line,) = run_failing_demo(cli)
    assert "CuPy finds no GPU" in line
    assert "nvidia-smi" in line


@pytest.mark.parametrize(
    ("message", "error_type"),
    [("CUBLAS_STATUS_ALLOC_FAILED", nnet3c.Error), ("CUBLAS_STATUS_INVALID_VALUE", RuntimeError)],
)
def test_only_a_lack_of_memory_is_reported_as_one(emulator, message, error_type):
    def raise_error(*_):
        raise RuntimeError(message)

    emulator.cuda.get_cublas_handle = raise_error
    with pytest.raises(error_type, match=message):
        list_large_batch_calls(emulator, 65)


def test_compute_can_check_the_gpu_against_the_reference(cli, emulator, tmp_path):
    np.save(feats := tmp_path / "feats.npy", create_noise(0, 30, 2))
    out = tmp_path / "out.npy"
    assert (
        cli("compute", "--backend=cuda", "--check", CONFIGS / "tiny.config", feats, out).status == 0
    )
    assert "graph" in emulator.calls
    assert len(np.load(out)) == 30


def test_int8_is_refused(cli):
    cause, remedy = run_failing_demo(cli, "--precision=int8")
    assert "no int8" in cause
    assert "float16" in remedy


def test_auto_loads_nothing_for_the_gpu():
    script = (
        "import sys, nnet3c; nnet3c.compile(nnet3c.load(sys.argv[1]));"
        "print([name for name in sys.modules if 'cupy' in name or 'runtime.cuda' in name])"
    )
    output = run_program(sys.executable, "-c", script, CONFIGS / "tiny.config", cwd=CONFIGS.parent)
    assert output.strip() == b"[]"
