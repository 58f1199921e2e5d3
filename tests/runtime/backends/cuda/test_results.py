"""The CUDA back end's results and guarantees, on the emulator and on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnet3c
from nnet3c.compiler.streaming import StreamOptions, plan_stream
from nnet3c.runtime.backends.cuda import linker
from nnet3c.runtime.backends.numpy import NumpyBackend
from nnet3c.runtime.layout import Layout
from support.wavenet_loop import create_random_weights
from tests.helpers import (
    ROOT,
    assert_close,
    compute_relative_error,
    create_noise,
    format_layer,
    parse_network,
    stream_in_blocks,
)
from tests.naive import RandomNetwork
from tests.runtime.backends.cuda.networks import (
    SHAPES,
    create_every_kernel_network,
    create_small_lstm,
)

FRAMES, IVECTOR = create_noise(0, 41, 8), create_noise(1, 4)


def compile_lstm(backend="cuda", **options):
    return nnet3c.compile(create_small_lstm(), 4, 2, backend=backend, **options)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(("wide_dim", "narrow_dim", "chunk"), SHAPES)
def test_every_kernel_agrees_with_numpy_in_float64(
    cupy, kernel_kind, wide_dim, narrow_dim, chunk, precision
):
    network, frames = create_every_kernel_network(wide_dim, narrow_dim), create_noise(0, 3, 34, 16)
    plan = plan_stream(network, StreamOptions(chunk))
    layout = Layout.from_program(program := plan.compile(), plan)
    reference = nnet3c.Model(layout, NumpyBackend(program, precision, np.float64))
    model = nnet3c.compile(network, chunk, backend="cuda", precision=precision)
    utterances = [nnet3c.Utterance(selected[:n]) for selected, n in zip(frames, (34, 1, 11))]

    for actual, expected in zip(*(m.run_many(utterances) for m in (model, reference)), strict=True):
        if (kernel_kind, precision) == ("cublas", "float16"):  # It rounds activations too.
            assert 0 < compute_relative_error(actual, expected) < 2e-3
        else:
            assert_close(actual, expected, 2e-5)


@pytest.mark.parametrize("seed", range(8))
def test_random_networks_follow_kaldis_rules(cupy, kernel_kind, seed):
    random_network, chunk = RandomNetwork(seed, optional_future=True), [1, 3, 8, 12][seed % 4]
    frames, online = (
        create_noise(seed, 50, random_network.dim),
        create_noise(seed + 1, 200, random_network.dim),
    )
    inputs = (
        {"online_ivectors": online, "online_ivector_period": 1}
        if random_network.has_ivector
        else {}
    )
    model = nnet3c.compile(random_network.network, chunk, extra_right_context=0, backend="cuda")
    by_chunk = online[model.frames_per_chunk + model.right_context :: model.frames_per_chunk]
    assert_close(model.run(frames, **inputs), random_network.evaluate(model, frames, by_chunk))


@pytest.mark.parametrize("on_device", [False, True])
def test_lstm_streams_join_and_leave_a_batch_as_on_the_cpu(cupy, on_device):
    """The batch alternates between both kernels, with its streams in any chunk."""
    rng, open_slots = np.random.default_rng(0), np.zeros(0, np.int64)
    on_gpu, reference = (compile_lstm(backend).batch(200) for backend in ("cuda", "numpy"))
    to_array = cupy.asarray if on_device else np.asarray

    def compare_results(actual, expected):
        assert isinstance(actual[0], cupy.ndarray if on_device else np.ndarray)
        assert_close(actual[0].get() if on_device else actual[0], expected[0])
        assert_array_equal(actual[1], expected[1])

    for step, target_count in enumerate([3, 90, 200, 200, 150, 20, 1, 130, 130, 200]):
        new_count = max(0, target_count - len(open_slots))
        assert_array_equal(slots := on_gpu.open(new_count), reference.open(new_count))
        open_slots = rng.permutation(np.append(open_slots, slots))
        selected = open_slots[rng.random(len(open_slots)) < 0.9]
        frames, ivectors = (
            create_noise(step, len(selected), rng.integers(1, 10), 8),
            create_noise(step, len(selected), 4),
        )
        compare_results(
            on_gpu.push(selected, to_array(frames), to_array(ivectors)),
            reference.push(selected, frames, ivectors),
        )
        ending, open_slots = np.split(
            open_slots, [len(open_slots) * (9 if step in (4, 5) else 2) // 10]
        )
        compare_results(on_gpu.finish(ending), reference.finish(ending))


def test_zero_padding_and_zeroed_state_are_as_on_the_cpu(cupy, kernel_kind):
    network = nnet3c.conv1d(create_noise(0, 3, 8, 5), stride=2, dilation=4, padding=(7, 9))
    on_gpu, reference = (
        nnet3c.compile(network, 2, backend=backend) for backend in ("cuda", "numpy")
    )
    batch, expected = on_gpu.batch(1), reference.run(FRAMES)
    for _ in range(2):  # The second time, each slot holds what the first stream left.
        assert_close(stream_in_blocks(on_gpu, FRAMES, [3, 20]), expected)
        slots = batch.open(1)
        parts = batch.push(slots, FRAMES[None]), batch.finish(slots)
        assert_close(np.concatenate([rows[0] for rows, _ in parts]), expected)


def test_an_onnx_model_is_as_on_the_cpu(cupy, kernel_kind):
    pytest.importorskip("onnx")
    network = nnet3c.load(ROOT / "tests/importers/onnx/data/deep-speech.script.onnx")
    assert_close(
        *(nnet3c.compile(network, 4, backend=b).run(FRAMES[:, :6]) for b in ("cuda", "numpy"))
    )


def test_a_wavenet_samples_as_on_the_cpu(cupy, kernel_kind):
    network = nnet3c.wavenet(create_random_weights(0, [1, 5], 4, 6, 9))
    inputs = {"conditioning": create_noise(0, 12, 16), "selectors": np.linspace(0, 1, 12)[:, None]}
    assert_array_equal(
        *(nnet3c.compile(network, 2, backend=b).run(inputs) for b in ("cuda", "numpy"))
    )


def test_a_batch_too_large_for_the_workspace_runs_in_groups(cupy, kernel_kind, monkeypatch):
    monkeypatch.setattr(linker, "MAX_WORKSPACE_BYTES", 2000)
    model, frames = compile_lstm(), create_noise(0, 23, 14, 8)
    assert 1 < model._backend._small_batch_chunks[-1].max_stream_count < 12
    batches = model.batch(23), compile_lstm("numpy").batch(23)
    assert_close(*(batch.push(batch.open(23), frames, IVECTOR)[0] for batch in batches))


def test_few_streams_get_the_same_bits_however_they_are_cut_or_batched(cupy):
    model = compile_lstm()
    expected = model.run(FRAMES, IVECTOR)
    assert_array_equal(stream_in_blocks(model, FRAMES, [0, 1, 7, 7, 30], ivector=IVECTOR), expected)
    batched = model.run_many([nnet3c.Utterance(FRAMES[:n], IVECTOR) for n in (5, 0, 41, 30)])
    assert_array_equal(batched[2], expected)


def test_rows_go_to_wherever_the_frames_came_from(cupy):
    model, expected = compile_lstm(), compile_lstm("numpy").run(FRAMES, IVECTOR)
    frames = cupy.asarray(FRAMES.astype(np.float64))
    single_stream, first, second = (model.stream() for _ in range(3))
    pushed = model.push([first, second], [frames, FRAMES], [IVECTOR, cupy.asarray(IVECTOR)])
    on_device, on_host = zip(pushed, model.finish([first, second]), strict=True)
    one_by_one = (
        single_stream.push(frames[:1], IVECTOR),
        single_stream.push(frames[1:]),
        single_stream.finish(),
    )

    for parts in (on_device, one_by_one, [model.run(frames, IVECTOR)]):
        assert all(isinstance(part, cupy.ndarray) for part in parts)
        assert_close(np.vstack([part.get() for part in parts]), expected)
    assert all(type(part) is np.ndarray for part in on_host)
    assert_close(np.vstack(on_host), expected)
    assert_array_equal(frames.get(), FRAMES)


def test_named_inputs_and_outputs(cupy, kernel_kind):
    network = parse_network(
        "input-node name=audio dim=3\ninput-node name=video dim=4\n"
        + format_layer(
            "joint", "Linear", "input-dim=7 output-dim=4", "Append(Offset(audio, -2), video)"
        )
        + "output-node name=main input=joint\noutput-node name=late input=Offset(audio, 3)\n"
    )
    names = {"inputs": ["audio", "video"], "outputs": ["main", "late"]}
    frames = {"audio": create_noise(0, 2, 11, 3), "video": create_noise(1, 2, 11, 4)}
    on_gpu, reference = (
        nnet3c.compile(network, 3, backend=b, **names).batch(2) for b in ("cuda", "numpy")
    )
    slots, _ = on_gpu.open(2), reference.open(2)
    on_device = {name: cupy.asarray(array) for name, array in frames.items()}
    actual = (
        on_gpu.push(slots, on_device)[0],
        on_gpu.push(slots, frames)[0],
        on_gpu.finish(slots)[0],
    )
    expected = (
        reference.push(slots, frames)[0],
        reference.push(slots, frames)[0],
        reference.finish(slots)[0],
    )
    for name in names["outputs"]:
        for rows, expected_rows in zip(
            (actual[0][name].get(), actual[1][name], actual[2][name]), expected
        ):
            assert_close(rows, expected_rows[name])


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_nan_stays_in_its_own_stream_and_leaves_with_it(cupy, kernel_kind, precision):
    batch = nnet3c.compile(
        create_every_kernel_network(68, 8), 8, backend="cuda", precision=precision
    ).batch(3)
    finite_frames = create_noise(0, 3, 20, 16)
    frames_with_nan = finite_frames.copy()
    frames_with_nan[1, 2, 3] = np.nan

    def push_frames(frames):
        rows, _ = batch.push(slots := batch.open(3), frames)
        batch.close(slots)
        return rows

    actual, expected = push_frames(frames_with_nan), push_frames(finite_frames)
    assert np.isnan(actual[1, -1, :8]).all()
    assert np.isfinite(expected).all()
    assert_array_equal(actual[::2], expected[::2])


def test_threads_share_a_model_whatever_cuda_stream_each_is_on(cupy, kernel_kind):
    model, reference = compile_lstm(), compile_lstm("numpy")

    def run_utterance(seed):
        with cupy.cuda.Stream(non_blocking=True) if seed % 2 else cupy.cuda.Stream.null:
            return model.run(cupy.asarray(create_noise(seed, 90, 8)), IVECTOR).get()

    with ThreadPoolExecutor(6) as pool:
        for seed, rows in enumerate(pool.map(run_utterance, range(12))):
            assert_close(rows, reference.run(create_noise(seed, 90, 8), IVECTOR))


def test_bad_arrays_are_refused_and_change_nothing(cupy):
    stream, frames = compile_lstm().stream(), cupy.asarray(FRAMES)
    for invalid_frames, message in [
        (frames[:, :5], "5 values each"),
        (frames[0], r"shape \(8,\)"),
        (cupy.asarray(FRAMES.astype(np.complex64)), "complex"),
        (list(frames), "one CuPy array"),
        ("feats.ark", "real numbers"),
    ]:
        with pytest.raises(nnet3c.Error, match=message):
            stream.push(invalid_frames, IVECTOR)
    with pytest.raises(nnet3c.Error, match='backend="cuda"'):
        compile_lstm("numpy").run(frames, IVECTOR)
    actual = np.vstack([stream.push(FRAMES, IVECTOR), stream.finish()])
    assert_close(actual, compile_lstm("numpy").run(FRAMES, IVECTOR))


def test_too_little_memory_is_one_line_that_names_cupy(cupy):
    network = parse_network("input-node name=input dim=1000\noutput-node name=output input=input")
    with pytest.raises(nnet3c.Error, match=r"\ACuPy has too little memory .* fewer streams.*\Z"):
        nnet3c.compile(network, 1000, backend="cuda").batch(1_000_000)
