import numpy as np
import pytest
import soundfile

import nnet3c
from nnet3c.compiler import check_program
from nnet3c.compiler.streaming import StreamOptions, plan_stream
from support.wavenet_loop import create_random_weights, run_wavenet_loop
from tests.helpers import assert_close, create_noise


def create_inputs(weights, sample_count, seed=0):
    conditioning = create_noise(seed, sample_count, *weights["Bh"].shape) / 2
    return conditioning, np.random.default_rng(seed).random(sample_count, np.float32)


def to_input_dict(conditioning, selectors):
    return {"conditioning": conditioning, "selectors": selectors}


def assert_matches_float64_loop(weights, conditioning, selectors, actual):
    """Asserts that `actual` matches the float64 loop run with teacher forcing.

    An index may differ only if its selector is within 1e-5 of a boundary. Returns the loop's
    probabilities.
    """
    actual = actual.ravel().astype(int)
    expected, p = run_wavenet_loop(weights, conditioning, selectors, forced_indexes=actual)
    assert actual.shape == expected.shape
    for t in np.flatnonzero(actual != expected):
        boundaries = np.cumsum(p[t])[min(actual[t], expected[t]) : max(actual[t], expected[t])]
        assert np.abs(boundaries - selectors[t]).max() < 1e-5
    return p


def test_samples_match_a_float64_loop_at_full_size():
    weights = create_random_weights(0, [2**i for i in range(10)] * 2, 64, 128, 256)
    inputs = create_inputs(weights, 2000)
    actual = nnet3c.compile(nnet3c.wavenet(weights), outputs=["output", "p"]).run(
        to_input_dict(*inputs)
    )
    assert_close(actual["p"], assert_matches_float64_loop(weights, *inputs, actual["output"]))
    assert len(np.unique(actual["output"])) > 100


@pytest.mark.parametrize("seed", range(8))
def test_output_is_independent_of_push_sizes(seed):
    rng = np.random.default_rng(seed)
    dilations = rng.integers(1, 40, rng.integers(1, 5))
    weights = create_random_weights(seed, dilations, *rng.integers((1, 1, 2), (20, 20, 40)))
    conditioning, selectors = create_inputs(weights, 150)
    network = nnet3c.wavenet(weights)
    frames_per_chunk = int(rng.integers(1, 12))
    check_program(plan_stream(network, StreamOptions(frames_per_chunk)).compile())
    model = nnet3c.compile(
        network, frames_per_chunk, backend="numpy" if seed % 4 == 0 else "native"
    )
    unsplit_output = model.run(to_input_dict(conditioning, selectors))
    assert_matches_float64_loop(weights, conditioning, selectors, unsplit_output)

    stream = model.stream()
    split_points = np.sort(rng.integers(0, 150, 5))
    blocks = map(
        to_input_dict, np.split(conditioning, split_points), np.split(selectors, split_points)
    )
    assert np.array_equal(
        np.concatenate([*map(stream.push, blocks), stream.finish()]), unsplit_output
    )


def test_batch_matches_single_streams():
    weights = create_random_weights(0, [1, 2, 20], 8, 12, 16)
    model = nnet3c.compile(nnet3c.wavenet(weights))
    inputs = [create_inputs(weights, 64, seed) for seed in range(3)]
    batch = model.batch(3)
    for _ in range(2):  # The second iteration reuses slots that hold stale state.
        slots = batch.open(3)
        rows, _ = batch.push(slots, to_input_dict(*map(np.stack, zip(*inputs))))
        assert np.array_equal(
            rows, [model.run(to_input_dict(*stream_inputs)) for stream_inputs in inputs]
        )
        batch.close(slots)


def test_arrays_may_be_a_keyword_or_an_npz_file(tmp_path):
    weights = create_random_weights(0, [1, 2], 4, 4, 8)
    inputs = create_inputs(weights, 20)
    np.savez(tmp_path / "weights.npz", **weights)
    with np.load(tmp_path / "weights.npz") as arrays:
        model = nnet3c.compile(nnet3c.wavenet(arrays=arrays), backend="numpy")
    assert_matches_float64_loop(weights, *inputs, model.run(to_input_dict(*inputs)))


def test_arrays_must_be_a_mapping():
    with pytest.raises(nnet3c.Error, match="arrays has type list; expected a mapping"):
        nnet3c.wavenet([])


def test_prologue_length_is_independent_of_dilation():
    weights = create_random_weights(0, [1, 100], 4, 4, 8)
    plan = plan_stream(nnet3c.wavenet(weights), StreamOptions(4))
    other_passes = [name for name in nnet3c.compiler.PASSES if name != "zero-state"]
    assert (len(plan.compile().prologue), len(plan.compile(other_passes).prologue)) == (1, 25)


def test_selectors_0_and_1_select_first_and_last_index():
    weights = create_random_weights(0, [1], 4, 4, 7)
    conditioning, _ = create_inputs(weights, 4)
    actual = nnet3c.compile(nnet3c.wavenet(weights)).run(
        to_input_dict(conditioning, np.array([0, 1, 1, 0]))
    )
    assert actual.ravel().tolist() == [0, 6, 6, 0]


@pytest.fixture
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = create_random_weights(0, [1, 2, 4, 30], 8, 12, 256)
    conditioning, selectors = create_inputs(weights, 1100)
    np.savez("w.npz", **weights)
    np.save("c.npy", np.asfortranarray(conditioning, ">f8"))
    np.save("u.npy", selectors)
    return weights, conditioning, selectors


def test_the_command_writes_indexes_or_audio(input_files, cli):
    for output_path in ("y.npy", "y.WAV"):
        options = "--conditioning=c.npy", "--selectors=u.npy", "--sample-rate=8000"
        assert cli("generate", "w.npz", output_path, *options).status == 0
    actual = np.load("y.npy")
    assert (actual.shape, actual.dtype) == ((1100,), np.int32)
    assert_matches_float64_loop(*input_files, actual)
    audio, rate = soundfile.read("y.WAV")
    mu_law_audio = np.sign(audio) * np.log1p(255 * np.abs(audio)) / np.log(256)
    assert rate == 8000
    assert np.array_equal(np.rint((mu_law_audio + 1) / 2 * 255), actual)
    assert "selectors (1)" in cli("info", "w.npz").out


def test_seed_determines_samples(input_files, cli):
    def generate_samples(*options):
        assert cli("generate", "w.npz", "y.npy", "--conditioning=c.npy", *options).status == 0
        return np.load("y.npy").tolist()

    assert generate_samples() == generate_samples("--seed=0") != generate_samples("--seed=1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.npz y.npy --conditioning=c.npy", "missing.npz: Missing arrays: Bza"),
        ("transposed.npz y.npy --conditioning=c.npy", "Wskip has shape (4, 8, 12)"),
        ("undilated.npz y.npy --conditioning=c.npy", "dilations is [1 2 0 4]; expected"),
        ("pickled.npz y.npy --conditioning=c.npy", "pickled.npz: The file is not a .npz file"),
        ("c.npy y.npy --conditioning=c.npy", "c.npy: The file is not a .npz file"),
        ("w.npz y.npy --conditioning=u.npy", "(samples, 4, 16)"),
        ("w.npz y.npy --conditioning=nan.npy", "nan.npy: Sample 1050 is out of range"),
        ("w.npz y.npy --conditioning=c.npy --selectors=c.npy", "expected (1100,)"),
        ("w.npz y.npy --conditioning=c.npy --selectors=big.npy", "numbers from 0 to 1"),
        (
            "w.npz y.npy --conditioning=c.npy --selectors=u.npy --seed=1",
            "Both --selectors and --seed",
        ),
        ("w.npz y.mp3 --conditioning=c.npy", "expected .npy or .wav"),
        ("w.npz c.npy --conditioning=c.npy", "would destroy the input"),
    ],
)
def test_invalid_input_is_reported_and_output_is_unchanged(input_files, cli, arguments, message):
    weights, conditioning, selectors = input_files
    np.savez("missing.npz", **{name: array for name, array in weights.items() if name != "Bza"})
    np.savez("transposed.npz", **weights | {"Wskip": weights["Wskip"].transpose(0, 2, 1)})
    np.savez("undilated.npz", **weights | {"dilations": [1, 2, 0, 4]})
    np.savez("pickled.npz", **weights | {"Bza": np.array([print], object)})
    conditioning[1050, 2, 3] = np.nan
    np.save("nan.npy", conditioning)
    np.save("big.npy", selectors * 2)
    np.save("y.npy", [7])
    result = cli("generate", *arguments.split())
    assert (result.status, np.load("y.npy").tolist()) == (1, [7])
    assert message in result.err
