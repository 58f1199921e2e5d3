"""The streaming API: buffering, validation, threads and memory."""

import copy
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import nnet3c
from tests.helpers import (
    BACKENDS,
    CONFIGS,
    DATA,
    assert_close,
    create_noise,
    format_layer,
    parse_network,
    stream_in_blocks,
)

FRAMES, IVECTOR = create_noise(0, 100, 40), create_noise(1, 100)
TWO_INPUT_CONFIG = (
    "input-node name=audio dim=3\ninput-node name=video dim=2\n"
    + format_layer(
        "joint", "Linear", "input-dim=5 output-dim=4", "Append(Offset(audio, -2), Offset(video, 1))"
    )
    + "output-node name=main input=joint\noutput-node name=late input=Offset(video, 3)\n"
)


@pytest.fixture(scope="module")
def network():
    return nnet3c.load(CONFIGS / "tdnn-lstm.config")


@pytest.fixture(scope="module", params=BACKENDS)
def model(network, request):
    return nnet3c.compile(network, frame_subsampling_factor=3, backend=request.param)


@pytest.fixture(scope="module")
def expected(model):
    return model.run(FRAMES, IVECTOR)


@settings(max_examples=15)
@given(st.lists(st.integers(0, 100), max_size=20).map(sorted))
def test_output_is_independent_of_push_sizes(model, expected, split_indexes):
    assert_array_equal(stream_in_blocks(model, FRAMES, split_indexes, ivector=IVECTOR), expected)


def test_rows_are_returned_when_right_context_is_complete(model):
    stream = model.stream()
    counts = [len(stream.push(frame[None], IVECTOR)) for frame in FRAMES]
    assert np.flatnonzero(counts).tolist() == [29, 53, 77]  # The right context is 6.
    assert sum(counts) + len(stream.finish()) == 34


def test_empty_input_returns_empty_float32_array(model):
    stream = model.stream()
    for rows in (stream.push(FRAMES[:0]), stream.push([]), stream.finish(), model.run(FRAMES[:0])):
        assert (rows.shape, rows.dtype) == ((0, 2048), np.float32)


@pytest.mark.parametrize(
    ("frames", "ivector", "message"),
    [
        (FRAMES[:, :13], IVECTOR, "13 values each, but input takes 40"),
        (FRAMES[0], IVECTOR, r"shape \(40,\)"),
        (FRAMES, IVECTOR[:7], r"i-vector has shape \(7,\)"),
        (FRAMES.astype(complex), IVECTOR, "complex"),
        ([[1.0], [1.0, 2.0]], IVECTOR, "ragged"),
        ("feats.ark", IVECTOR, "real numbers"),
        ({"audio": FRAMES}, IVECTOR, "takes input, but was given audio"),
    ],
)
def test_invalid_push_leaves_state_unchanged(model, expected, frames, ivector, message):
    stream, other = model.stream(), model.stream()
    first = stream.push(FRAMES[:40], IVECTOR)
    with pytest.raises(nnet3c.Error, match=message):
        stream.push(frames, -ivector)
    with pytest.raises(nnet3c.Error, match=f"stream 1: .*|{message}"):
        model.push([stream, other], [FRAMES, frames], [-IVECTOR, ivector])
    assert_array_equal(np.vstack([first, stream.push(FRAMES[40:]), stream.finish()]), expected)


def test_push_without_ivector_raises_and_can_be_retried(model, expected):
    stream, batch = model.stream(), model.batch(2)
    slots = batch.open(2)
    for call in (stream.push, model.run, lambda x: batch.push(slots, [x, x])):
        with pytest.raises(nnet3c.Error, match="needs an i-vector of 100 values"):
            call(FRAMES)
    assert_array_equal(stream.push(FRAMES, IVECTOR), expected[:24])
    assert_array_equal(batch.push(slots, [FRAMES, FRAMES], IVECTOR)[0][1], expected[:24])


def test_finished_duplicate_and_foreign_streams_are_rejected(model, network):
    stream, other = model.stream(), model.stream()
    stream.finish()
    for call in (stream.finish, lambda: stream.push(FRAMES), lambda: model.finish([other, stream])):
        with pytest.raises(nnet3c.Error, match="has finished"):
            call()
    with pytest.raises(nnet3c.Error, match=r"streams\[0\] and streams\[1\] are the same stream"):
        model.push([other, other], [FRAMES, FRAMES])
    with pytest.raises(nnet3c.Error, match="frames has 2 entries; expected 1"):
        model.push([other], [FRAMES, FRAMES])
    with pytest.raises(nnet3c.Error, match=r"streams\[0\] belongs to another model"):
        nnet3c.compile(network, backend="numpy").push([other], [FRAMES])
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(other)


@pytest.mark.parametrize("slots", [[2], [-1], [9], [0, 0], [0.5], 0])
def test_batch_rejects_closed_invalid_and_duplicate_slots(model, slots):
    batch = model.batch(3)
    batch.open(2)
    with pytest.raises(nnet3c.Error, match="slot"):
        batch.finish(slots)
    with pytest.raises(nnet3c.Error, match="1 of 3 slots are free"):
        batch.open(2)
    batch.close([0])
    assert batch.open(2).tolist() == [0, 2]


def test_inputs_of_any_layout_are_copied_and_outputs_are_writable(model, expected):
    frames = np.asfortranarray(FRAMES, np.float64)
    frames.flags.writeable = False
    stream, ivector = model.stream(), IVECTOR.copy()
    first = stream.push(frames[:60], ivector)
    ivector[:] = 0
    remaining_rows = stream.push(frames[60:].tolist()), stream.finish()
    assert_array_equal(np.vstack([first, *remaining_rows]), expected)
    assert first.flags.writeable


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_nan_does_not_propagate_to_other_streams_or_reused_slots(network, precision):
    model = nnet3c.compile(network, frame_subsampling_factor=3, precision=precision)
    streams, expected = [model.stream() for _ in range(5)], model.run(FRAMES, IVECTOR)
    frames = np.stack([FRAMES] * 5)
    frames[2, 10, 3] = np.nan
    outputs = model.push(streams, frames, [IVECTOR] * 5)
    assert np.isnan(outputs.pop(2)[-1]).all()
    assert_array_equal(outputs, [expected[:24]] * 4)
    streams[2].close()
    assert_array_equal(model.run(FRAMES, IVECTOR), expected)  # Reuses the slot that held NaN.


@pytest.mark.parametrize("threads", [1, 3])
def test_eight_threads_share_a_model(network, threads):
    model = nnet3c.compile(network, 48, threads=threads)
    single_threaded = nnet3c.compile(network, 48)

    def run_workload(model, seed):
        frames = create_noise(seed, 300, 40)
        batched = model.run_many(
            [nnet3c.Utterance(frames[:frame_count], IVECTOR) for frame_count in range(1, 90, 8)]
        )
        return np.vstack([stream_in_blocks(model, frames, [7, 150], ivector=IVECTOR), *batched])

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda seed: run_workload(model, seed), range(8)))
    for seed, rows in enumerate(results):
        assert_array_equal(rows, run_workload(single_threaded, seed))


def test_memory_is_independent_of_stream_length_and_count():
    model = nnet3c.compile(nnet3c.load(CONFIGS / "tiny.config"), 2)
    stream = model.stream()
    frames = create_noise(0, 7, 2)

    def measure_memory_after(iteration_count):
        for _ in range(iteration_count):
            stream.push(frames)
            model.stream().push(frames)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        baseline = measure_memory_after(200)
        assert measure_memory_after(2000) - baseline < 2000
    finally:
        tracemalloc.stop()


def test_native_model_releases_network_weights():
    network = nnet3c.load(DATA / "every-component.txt")
    weights = weakref.ref(network.components["tdnn"]["LinearParams"])
    model = nnet3c.compile(network)
    expected = model.run(FRAMES[:, :6], IVECTOR[:3])
    del network
    assert weights() is None
    assert_array_equal(model.run(FRAMES[:, :6], IVECTOR[:3]), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_named_inputs_and_several_outputs(backend):
    network = parse_network(TWO_INPUT_CONFIG)
    names = {"inputs": ["audio", "video"], "outputs": ["main", "late", "audio"]}
    model = nnet3c.compile(network, 4, backend=backend, **names)
    audio, video, times = create_noise(0, 11, 3), create_noise(1, 11, 2), np.arange(11)
    spliced = np.hstack([audio[(times - 2).clip(0)], video[(times + 1).clip(0, 10)]])
    expected = {
        "main": spliced @ network.components["joint"]["Params"].T,
        "late": video[(times + 3).clip(0, 10)],
        "audio": audio,
    }

    stream, streams, batch = model.stream(), [model.stream()], model.batch(1)
    stacked, slots = {"audio": audio[None], "video": video[None]}, batch.open(1)
    for parts in (
        [model.run({"audio": audio, "video": video})],
        [stream.push({"audio": audio, "video": video}), stream.finish()],
        model.push(streams, stacked) + model.finish(streams),
        [
            {name: array[0] for name, array in rows.items()}
            for rows, _ in (batch.push(slots, stacked), batch.finish(slots))
        ],
    ):
        for name, rows in expected.items():
            assert_close(np.vstack([part[name] for part in parts]), rows)
    with pytest.raises(nnet3c.Error, match="different numbers of frames"):
        model.run({"audio": audio, "video": video[:3]})


def test_an_inner_node_is_an_output_with_its_own_context(network):
    model = nnet3c.compile(network, output="tdnn1.affine")
    fields, times = network.components["tdnn1.affine"].fields, np.arange(100)
    taps = [FRAMES[(times + offset).clip(0, 99)] for offset in range(-2, 3)]
    expected = np.hstack([*taps, [IVECTOR] * 100]) @ fields["LinearParams"].T + fields["BiasParams"]
    assert (model.left_context, model.right_context) == (2, 2)
    assert_close(model.run(FRAMES, IVECTOR), expected)
    assert_close(nnet3c.compile(network, output="input").run(FRAMES), FRAMES, 0)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"frames_per_chunk": 0}, "frames_per_chunk is 0"),
        ({"frames_per_chunk": 2.5}, "expected an integer"),
        ({"frames_per_chunk": 10**9}, "beyond the limit"),
        ({"frame_subsampling_factor": -3}, "expected an integer"),
        ({"extra_left_context_initial": 10**9}, "beyond the limit"),
        ({"extra_right_context": -1}, "expected an integer"),
        ({"output": "outptu"}, "Did you mean output"),
        ({"backend": "tpu"}, "Choose from"),
        ({"precision": "int4"}, "Choose from"),
        ({"threads": 0}, "threads is 0"),
        ({"passes": ["fuze"]}, "no pass named"),
        ({"inputs": ["mfcc"]}, "no input node named"),
        ({"use_priors": True}, "no priors"),
        ({"acoustic_scale": float("nan")}, "acoustic_scale is nan"),
    ],
)
def test_invalid_option_is_named_in_error(network, option, message):
    with pytest.raises(nnet3c.Error, match=message):
        nnet3c.compile(network, **option)


@pytest.mark.parametrize("interface", ["stream", "list", "batch"])
def test_concurrent_pushes_to_one_stream_run_one_at_a_time(model, interface):
    frames = FRAMES[:96]
    streams, batch = [model.stream(), model.stream()], model.batch(1)
    slots = batch.open(1)
    push_frames = {
        "stream": lambda _: streams[0].push(frames, IVECTOR),
        "list": lambda _: model.push(streams, [frames] * 2, [IVECTOR] * 2)[0],
        "batch": lambda _: batch.push(slots, frames[None], IVECTOR[None])[0][0],
    }[interface]
    with ThreadPoolExecutor(4) as pool:
        actual = [rows.tobytes() for rows in pool.map(push_frames, range(12))]
    reference = model.stream()
    assert sorted(actual) == sorted(reference.push(frames, IVECTOR).tobytes() for _ in range(12))
