"""The advisor's latency model and choice. benchmarks/advice.py evaluates its timings."""

import json
import re

import numpy as np
import pytest

import nnet3c
from nnet3c.advisor import advisor, measurement
from support.wavenet_loop import create_random_weights
from tests.helpers import DATA, format_layer, parse_network

INPUT = "input-node name=input dim=4\n"
LOOKAHEAD_CONFIG = (
    INPUT
    + format_layer("near", "Tdnn", "input-dim=4 output-dim=4 time-offsets=-5,2", "input")
    + format_layer("plain", "Tanh", "dim=4", "near")
    + format_layer(
        "far", "Affine", "input-dim=8 output-dim=4", "Append(Offset(plain, 7), Round(input, 2))"
    )
    + "output-node name=output input=far\n"
)


@pytest.fixture(autouse=True)
def mock_timings(monkeypatch):
    """Makes a push cost 1 ms, plus 0.01 ms for each frame of each stream."""
    monkeypatch.setattr(
        measurement,
        "_time_chunk",
        lambda model, batch_size, _: 1e-3 + 1e-5 * batch_size * model.frames_per_chunk,
    )


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "net.config"
    path.write_text(LOOKAHEAD_CONFIG)
    return path


def test_lookahead_and_wait_equal_observed_stream_delays():
    network = parse_network(LOOKAHEAD_CONFIG)
    advice = nnet3c.advise(network, frame_subsampling_factor=3, frame_shift_ms=5, backend="numpy")
    for candidate in advice.candidates:
        size = candidate.frames_per_chunk
        stream = nnet3c.compile(network, size, 3, backend="numpy").stream()
        counts = [len(stream.push(np.zeros((1, 4)))) for _ in range(3 * size + 20)]
        return_times = np.repeat(np.repeat(np.arange(len(counts)), counts), 3)
        delays = 5 * (return_times - np.arange(len(return_times)))
        assert size % 6 == 0
        assert (candidate.lookahead_ms, candidate.wait_ms) == (delays.min(), np.ptp(delays))
        assert candidate.latency_ms == pytest.approx(delays.max() + 1 + size / 100)


def test_cheapest_size_within_latency_limit_is_recommended(config, cli, tmp_path):
    flags = ["--max-latency-ms=400", "--backend=numpy", f"--plot={tmp_path}/advice.png"]
    report = json.loads(cli("advise", config, *flags, "--json").out)
    (recommended,) = (
        candidate
        for candidate in report["candidates"]
        if candidate["frames_per_chunk"] == report["recommended"]
    )
    assert report["recommended"] == 30  # 90 + 290 + 1.3 ms, and 32 frames would take 401.3.
    assert recommended["streams_per_core"] == int(300 / (10.6 / 32))
    assert (recommended["chunk_ms"], recommended["state_bytes"] > 0) == (pytest.approx(1.3), True)
    assert (tmp_path / "advice.png").read_bytes().startswith(b"\x89PNG")
    assert cli("advise", config, *flags).out.endswith(
        "=30 --frame-subsampling-factor=1 --backend=numpy\n"
    )


def test_stream_count_increases_compute_time_and_core_count():
    def get_cost_at_24_frames(streams):
        advice = nnet3c.advise(parse_network(LOOKAHEAD_CONFIG), streams=streams, backend="numpy")
        return next(
            (candidate.compute_ms, candidate.cores)
            for candidate in advice.candidates
            if candidate.frames_per_chunk == 24
        )

    assert get_cost_at_24_frames(10) == (pytest.approx(3.4), 1)
    assert get_cost_at_24_frames(1000) == (pytest.approx(500 * 8.68 / 32), 2)


def test_low_latency_limit_increases_core_count():
    advice = nnet3c.advise(
        parse_network(LOOKAHEAD_CONFIG), np.float32(103), 100_000, backend="numpy"
    )
    recommended = advice.candidates[0]
    assert (advice.recommended, recommended.latency_ms <= 103) == (2, True)
    # A replica's batch holds a whole number of streams: 58, where 3 ms would allow 58.5.
    assert recommended.cores == pytest.approx(100_000 * (1.64 / 32) / 3, rel=0.02)


def test_cores_for_the_latency_limit_are_distinguished_from_those_for_real_time(config, cli):
    output = cli("advise", config, "--max-latency-ms=103", "--streams=1000", "--backend=numpy").out
    # A core holds 390 streams, but computes only 58 within the 3 ms that remain.
    assert re.search(r"The 18 cores keep .* alone needs 3\.", " ".join(output.split()))


def test_switches_and_extra_context_are_named_in_the_lookahead():
    nodes = f"{INPUT}output-node name=output input=Switch(input, Offset(input, 5))\n"
    advice = nnet3c.advise(parse_network(nodes), backend="numpy", extra_right_context=20)
    assert advice.lookahead_layers == [("output", 5), ("extra_right_context", 20)]


def test_infeasible_limit_reports_minimum_latency_and_layers(config, cli):
    result = cli("advise", config, "--max-latency-ms=50", "--backend=numpy", "--json")
    assert (result.status, json.loads(result.out)["recommended"]) == (1, None)
    assert "The minimum is 101.0 ms" in result.err
    assert "near +2, far +7" in result.err


@pytest.mark.parametrize(
    ("source", "effect"),
    [
        ("Sum(input, IfDefined(Offset(h, -1)))", None),
        ("Sum(Offset(input, 3), IfDefined(Offset(input, 2)))", None),
        ("Sum(input, IfDefined(Offset(input, 2)))", "only if they have arrived, in h."),
        ("Sum(input, IfDefined(ReplaceIndex(input, t, 9)))", "only if they have arrived"),
        ("Sum(input, ReplaceIndex(ivector, t, 0))", "one i-vector"),
    ],
)
def test_chunk_size_dependence_is_reported(source, effect):
    nodes = f"{INPUT}input-node name=ivector dim=4\noutput-node name=output input=h\n"
    advice = nnet3c.advise(
        parse_network(nodes + format_layer("h", "Tanh", "dim=4", source)), backend="numpy"
    )
    assert [effect in actual for actual in advice.chunk_size_effects] == ([True] if effect else [])


def test_round_gives_the_size_and_the_reason(config, cli):
    size, reason = cli(
        "advise", config, "--round=20", "--frame-subsampling-factor=3"
    ).out.splitlines()
    assert (size, "factor (3)" in reason, "modulus (2)" in reason) == ("24", True, True)


def test_unmocked_timing_measures_each_size(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(advisor, "CHUNK_SIZES", (3, 24))
    advice = nnet3c.advise(nnet3c.load(DATA / "every-component.txt"), streams=3)
    assert [
        candidate.frames_per_chunk for candidate in advice.candidates if candidate.chunk_ms > 0
    ] == [4, 24]
    advice = nnet3c.advise(nnet3c.wavenet(create_random_weights(0, [1], 4, 4, 8)))
    assert [
        candidate.frames_per_chunk for candidate in advice.candidates if candidate.chunk_ms > 0
    ] == [3, 24]
