"""Advice for the whole recognizer. benchmarks/advice.py evaluates its timings."""

import json
import shutil
import threading

import numpy as np
import pytest
import soundfile

import nnet3c
from nnet3c.advisor import advisor, measurement, recognizer_costs, recognizer_timing
from nnet3c.advisor.workload import BUNDLED_CLIP, read_speech
from nnet3c.asr import model as recognizer_model
from tests import toy_model

STAGE_NAMES = ["features", "ivectors", "network", "search", "lattice", "other"]


@pytest.fixture(autouse=True)
def shorten_timings(monkeypatch):
    """Makes the network alone cost 1 ms a push, plus 0.01 ms for each frame of each stream."""
    monkeypatch.setattr(advisor, "CHUNK_SIZES", (6, 30))
    monkeypatch.setattr(recognizer_timing, "MIN_STREAM_COUNT", 4)
    monkeypatch.setattr(
        measurement,
        "_time_chunk",
        lambda model, batch_size, _: 1e-3 + 1e-5 * batch_size * model.frames_per_chunk,
    )


@pytest.fixture
def audio_paths(tmp_path):
    paths = [tmp_path / "a.wav", tmp_path / "b.flac"]
    for seed, path in enumerate(paths):
        soundfile.write(
            path, toy_model.synthesize_pcm(toy_model.SENTENCE, seed=seed), toy_model.RATE
        )
    return paths


def get_candidate(advice, chunk_size):
    (candidate,) = (c for c in advice.candidates if c.frames_per_chunk == chunk_size)
    return candidate


@pytest.mark.parametrize("threads", [1, 2])
def test_stages_sum_to_the_totals_and_the_graph_is_loaded_once(monkeypatch, threads):
    graphs = []
    graph_class = recognizer_model.DecodingGraph

    def load_graph(*arguments):
        graphs.append(graph_class(*arguments))
        return graphs[-1]

    monkeypatch.setattr(recognizer_model, "DecodingGraph", load_graph)
    advice = nnet3c.advise(toy_model.MODEL, streams=50, threads=threads)
    assert (advice.scope, advice.audio, len(graphs)) == ("recognizer", [BUNDLED_CLIP], 1)
    for candidate in advice.candidates:
        stages = candidate.stages
        assert [stage.name for stage in stages if stage.ms_per_second > 0] == STAGE_NAMES
        total_ms = sum(stage.ms_per_second for stage in stages)
        assert candidate.streams_per_core == int(1000 / total_ms)
        delays = [stage.lookahead_ms + stage.wait_ms + stage.compute_ms for stage in stages]
        assert candidate.latency_ms == pytest.approx(sum(delays))
        assert candidate.cores % threads == 0


def test_capacity_and_cores_follow_from_the_stage_times(monkeypatch):
    costs = {"features": 0.001, "network": 0.002, "search": 0.0069}
    timing = recognizer_timing.RecognizerTiming(costs, 32, 10**6, read_speech([BUNDLED_CLIP], 9))
    monkeypatch.setattr(recognizer_costs, "time_recognizer", lambda *_: timing)
    advice = nnet3c.advise(toy_model.MODEL, streams=300, frames_per_chunk=30)
    timed, short = get_candidate(advice, 30), get_candidate(advice, 6)
    assert (timed.streams_per_core, timed.cores, timed.state_bytes) == (101, 3, 10**6)
    # 100 streams a core, each with 200 ms of features and 300 ms of the other stages.
    assert timed.compute_ms == pytest.approx(100 * (0.2 + 0.6 + 2.07))
    network_ratio = (2.92 / 6) / (10.6 / 30)
    assert short.streams_per_core == int(1 / (0.0079 + 0.002 * network_ratio))


@pytest.mark.parametrize("snip_edges", ["true", "false"])
def test_lookahead_and_wait_equal_observed_recognizer_delays(tmp_path, monkeypatch, snip_edges):
    directory = toy_model.copy_model(tmp_path)
    with (directory / "conf/mfcc.conf").open("a") as file:
        file.write(f"\n--snip-edges={snip_edges}\n")
    monkeypatch.setattr(advisor, "CHUNK_SIZES", (3, 12, 30, 60))
    packets = np.zeros((80, toy_model.RATE // 5), np.int16)
    # With this rule, every step that searches any rows returns them as an utterance.
    endpoint = {"rule5.min-utterance-length": 0}
    for candidate in nnet3c.advise(directory).candidates:
        size = candidate.frames_per_chunk
        stream = nnet3c.Recognizer(directory, frames_per_chunk=size, endpoint=endpoint).stream()
        delays = [
            200 * packet_count - (1e3 * result.start + 10)  # The first frame arrives after 10 ms.
            for packet_count, packet in enumerate(packets, 1)
            for result in stream.push(packet)
        ]
        assert candidate.lookahead_ms + candidate.wait_ms == pytest.approx(max(delays))


def test_stage_timer_sums_the_intervals_of_each_thread():
    times = iter([0, 10, 12, 17, 20, 30, 31])
    timer = recognizer_timing.StageTimer(lambda: next(times), [])
    timer.start_stage("search")
    thread = threading.Thread(
        target=lambda: list(map(timer.start_stage, ["network", "search", None]))
    )
    thread.start()
    thread.join()
    for stage in (None, "network", None):
        timer.start_stage(stage)
    assert (timer.sum_seconds("network"), timer.sum_seconds("search")) == (2 + 1, 5 + 20)


def test_command_names_the_audio_and_prints_the_stages(cli, audio_paths):
    default_output = " ".join(cli("advise", toy_model.MODEL).out.split())
    assert default_output.startswith("Whole recognizer, timed on the bundled clip")
    assert "model's own language" in default_output
    assert all(f" {name} " in default_output for name in STAGE_NAMES)
    for names in (audio_paths, [audio_paths[0].parent]):
        report = json.loads(cli("advise", toy_model.MODEL, "--audio", *names, "--json").out)
        assert report["audio"] == list(map(str, audio_paths))
        assert "from 2 files" in report["method"]
    assert cli("decode", toy_model.MODEL, audio_paths[0], *report["flags"].split()).status == 0


def test_network_loaded_from_a_directory_stands_for_the_directory(audio_paths):
    advice = nnet3c.advise(nnet3c.load(toy_model.MODEL), audio=audio_paths[0], beam=5)
    assert (advice.scope, advice.audio) == ("recognizer", [str(audio_paths[0])])


def test_network_only_advice_is_labelled_and_equals_that_of_the_model_file(cli, tmp_path):
    expected = nnet3c.advise(toy_model.MODEL / "am/final.mdl", frame_subsampling_factor=3)
    directory = toy_model.copy_model(tmp_path)
    shutil.rmtree(directory / "graph")
    for advice in (nnet3c.advise(toy_model.MODEL, network_only=True), nnet3c.advise(directory)):
        assert (advice.scope, advice.audio) == ("network", [])
        assert [c.latency_ms for c in advice.candidates] == [
            c.latency_ms for c in expected.candidates
        ]
    assert nnet3c.advise(directory, graph=toy_model.MODEL / "graph").scope == "recognizer"
    for flag in ("--network-only", "--extra-right-context=3"):
        assert cli("advise", toy_model.MODEL, flag).out.startswith("Network only")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--audio", BUNDLED_CLIP, "missing.wav"], "missing.wav: No such file"),
        (["--audio", __file__], "test_recognizer_costs.py"),
        (["--audio", "ark:feats.ark"], "expected audio files or directories"),
        (["--audio", BUNDLED_CLIP, "--network-only"], "only the network is timed"),
        ([BUNDLED_CLIP], "Put --audio before"),
        (["--graph", "missing"], "No graph was found"),
        (["--beam=-1"], "--beam is -1"),
    ],
)
def test_invalid_input_is_reported(cli, arguments, message):
    result = cli("advise", toy_model.MODEL, *arguments)
    assert (result.status > 0, result.out) == (True, "")
    assert message in result.err


@pytest.mark.parametrize("audio", [[], np.zeros(16000), b"RIFF", [None]])
def test_audio_must_be_paths(audio):
    with pytest.raises(nnet3c.Error, match="audio"):
        nnet3c.advise(toy_model.MODEL, audio=audio)
