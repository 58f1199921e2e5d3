"""Batches of streams: on any number of threads, and with streams that fail."""

import multiprocessing
import pickle
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnet3c
from nnet3c.asr.recognizer import Recognizer
from nnet3c.asr.scheduler import MAX_GROUP_SIZE, STAGES
from nnet3c.decoder import beam_search
from nnet3c.decoder.beam_search import SearchSpace
from nnet3c.runtime.ragged_push import RaggedPush
from tests import toy_model

TEXTS = ("two wonder . drei 넷", toy_model.SENTENCE, "oh", "drei . . two", "two . two . wonder")
SETTINGS = (
    {},
    {"phrases": ["two wonder", "drei", "[unk]"]},
    {"alternatives": 3, "phones": True},
    {"endpointing": False, "beam": 8},
    {"endpoint": {"rule2.min-trailing-silence": 0.2}, "silence_weight": 1},
)
STEP_BYTES = 6400
CLIP = toy_model.synthesize_pcm(TEXTS[0], noise=0.05).tobytes()


@pytest.fixture(scope="module")
def recognizers():
    return {threads: Recognizer(toy_model.MODEL, threads=threads) for threads in (1, 2, 5)}


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("seed", range(4))
def test_results_are_independent_of_blocks_batches_and_threads(recognizers, seed, threads):
    rng = np.random.default_rng([seed, threads])
    cases, expected = [], []
    for _ in range(rng.integers(2, 12)):
        rate, settings = int(rng.choice([16_000, 16_000, 8000, 44_100])), rng.choice(SETTINGS)
        samples = toy_model.synthesize_pcm(rng.choice(TEXTS), rate=rate, noise=0.05)
        samples = samples[: rng.choice([0, rng.integers(len(samples)), len(samples), len(samples)])]
        stream = recognizers[1].stream(rate, **settings)
        expected.append([*stream.push(samples), *stream.finish()])
        blocks = np.split(samples, np.sort(rng.integers(0, len(samples) + 1, rng.integers(12))))
        blocks = [block.tobytes() if rng.integers(2) else block for block in blocks]
        cases.append((recognizers[threads].stream(rate, **settings), blocks, []))

    open_cases = cases
    while open_cases:
        chosen = [case for case in open_cases if rng.random() < 0.7]
        pushed, finished = [c for c in chosen if c[1]], [c for c in chosen if not c[1]]
        blocks = [case[1].pop(0) for case in pushed]
        transcripts = recognizers[threads].push([case[0] for case in pushed], blocks)
        transcripts += recognizers[threads].finish([case[0] for case in finished])
        for (_, _, results), transcript in zip(pushed + finished, transcripts, strict=True):
            results += transcript
        open_cases = [case for case in open_cases if case not in finished]
    assert [results for _, _, results in cases] == expected


def decode_batch(recognizer, stream_count, data=CLIP):
    streams = [recognizer.stream() for _ in range(stream_count)]
    pushed = recognizer.push(streams, [data] * stream_count)
    return [first + last for first, last in zip(pushed, recognizer.finish(streams))]


def test_a_batch_may_exceed_one_group(recognizer):
    count = MAX_GROUP_SIZE + 3
    assert decode_batch(recognizer, count) == [recognizer.transcribe(CLIP)] * count


@pytest.mark.parametrize("threads", [2, 5])
def test_live_streams_may_be_searched_by_any_thread(recognizers, threads):
    recognizer = recognizers[threads]
    clips = [toy_model.synthesize_pcm(text, noise=0.05).tobytes() for text in TEXTS * 3]
    streams, actual = [recognizer.stream() for _ in clips], [[] for _ in clips]
    for start in range(0, max(map(len, clips)), STEP_BYTES):
        blocks = [clip[start : start + STEP_BYTES] for clip in clips]
        for results, transcript in zip(actual, recognizer.push(streams, blocks)):
            results += transcript
    actual = [results + last for results, last in zip(actual, recognizer.finish(streams))]
    assert actual == list(map(recognizers[1].transcribe, clips))


def test_a_network_failure_closes_only_the_streams_of_its_group(recognizer, monkeypatch):
    start_push, failures = RaggedPush.start_push, [nnet3c.Error("Too little memory.")]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return start_push(*arguments)

    expected, group_size = recognizer.transcribe(CLIP)[:1], MAX_GROUP_SIZE // 2 + 1
    monkeypatch.setattr(RaggedPush, "start_push", fail_once)
    streams = [recognizer.stream() for _ in range(2 * group_size)]
    transcripts = recognizer.push(streams, [CLIP] * len(streams))
    assert transcripts == [[]] * group_size + [expected] * group_size
    assert [bool(stream.error) for stream in streams] == [True] * group_size + [False] * group_size


def test_several_callers_share_the_threads(recognizers):
    with ThreadPoolExecutor(3) as pool:
        batches = list(pool.map(decode_batch, [recognizers[2]] * 6, [4] * 6))
    assert batches == [[recognizers[1].transcribe(CLIP)] * 4] * 6


def test_two_threads_decode_at_once_and_report_every_stage(recognizers, monkeypatch):
    barrier, stages_by_thread = threading.Barrier(2, timeout=60), {}

    def record_stage(stage):
        if threading.get_ident() not in stages_by_thread:
            barrier.wait()
        stages_by_thread.setdefault(threading.get_ident(), []).append(stage)

    monkeypatch.setattr(recognizers[2].scheduler, "on_stage", record_stage)
    recognizers[2].push([recognizers[2].stream() for _ in range(2)], [CLIP] * 2)
    assert [set(stages) for stages in stages_by_thread.values()] == [{*STAGES, None}] * 2
    assert [stages[-1] for stages in stages_by_thread.values()] == [None] * 2


def test_a_workers_exception_reaches_the_caller(recognizers, monkeypatch):
    has_raised = threading.Event()

    def raise_on_worker(stage):
        if threading.current_thread() is not threading.main_thread():
            has_raised.set()
            raise MemoryError
        assert has_raised.wait(60)

    monkeypatch.setattr(recognizers[2].scheduler, "on_stage", raise_on_worker)
    with pytest.raises(MemoryError):
        decode_batch(recognizers[2], 2)


def test_a_batched_push_makes_at_most_five_python_calls_for_each_stream(recognizer):
    def count_calls(stream_count):
        streams, events = [recognizer.stream() for _ in range(stream_count)], Counter()
        recognizer.push(streams, [CLIP[: 3 * STEP_BYTES]] * stream_count)
        blocks = [CLIP[3 * STEP_BYTES : 4 * STEP_BYTES]] * stream_count
        sys.setprofile(lambda _frame, event, _argument: events.update([event]))
        recognizer.push(streams, blocks)
        sys.setprofile(None)
        return events["call"]

    assert 0 < count_calls(30) - count_calls(10) <= 5 * 20


def test_arrays_that_grow_within_a_batch_change_no_result(recognizer, monkeypatch):
    expected = recognizer.transcribe(CLIP)
    monkeypatch.setattr(beam_search, "INITIAL_CAPACITY", 8)
    assert decode_batch(Recognizer(toy_model.MODEL, threads=2), 5) == [expected] * 5


@pytest.fixture
def inject_nan_scores(monkeypatch):
    """Returns a function that makes a stream's scores NaN after its first utterance."""
    advance_searches, decoders = SearchSpace.advance_searches, {}

    def advance_with_nan(space, searches, scores, row_ranges):
        for search, (start, end) in zip(searches, row_ranges):
            if search in decoders and decoders[search].first_row:
                scores[start:end] = np.nan
        return advance_searches(space, searches, scores, row_ranges)

    monkeypatch.setattr(SearchSpace, "advance_searches", advance_with_nan)
    return lambda stream: decoders.update({stream._decoder.search: stream._decoder})


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failed_stream_keeps_its_results_and_its_batch_continues(
    recognizers, threads, inject_nan_scores, caplog
):
    recognizer = recognizers[threads]
    expected = recognizer.transcribe(CLIP * 2)
    streams = [recognizer.stream() for _ in range(4)]
    inject_nan_scores(streams[1])
    calls = [recognizer.push(streams, [CLIP] * 4) for _ in range(2)] + [recognizer.finish(streams)]
    actual = [first + second + last for first, second, last in zip(*calls)]
    assert actual == [expected, expected[:1], expected, expected]
    assert [stream.error is None for stream in streams] == [True, False, True, True]
    assert caplog.text.count("Stream 1 of the batch failed") == 1
    with pytest.raises(nnet3c.StreamError, match="No path through the graph"):
        streams[1].finish()


def test_a_single_stream_raises_its_error_with_its_results(recognizer, inject_nan_scores):
    inject_nan_scores(stream := recognizer.stream())
    with pytest.raises(nnet3c.StreamError, match="No path through the graph") as raised:
        stream.push(CLIP)
    assert raised.value is stream.error
    assert pickle.loads(pickle.dumps(stream.error)).transcript == recognizer.transcribe(CLIP)[:1]
    with pytest.raises(nnet3c.StreamError) as raised:
        stream.push(CLIP)
    assert raised.value.transcript == []


def test_an_interrupted_push_closes_its_stream_and_keeps_its_results(recognizer, monkeypatch):
    expected, stages = recognizer.transcribe(CLIP)[:1], []

    def interrupt_after_first_utterance(stage):
        stages.append(stage)
        if stage == "search" and "lattice" in stages:
            raise KeyboardInterrupt

    monkeypatch.setattr(recognizer.scheduler, "on_stage", interrupt_after_first_utterance)
    stream = recognizer.stream()
    with pytest.raises(KeyboardInterrupt):
        stream.push(CLIP)
    assert stream.error.transcript == expected
    with pytest.raises(nnet3c.StreamError, match="interrupted by KeyboardInterrupt"):
        stream.push(CLIP)


def test_a_refused_finish_changes_no_stream(recognizer):
    stream, finished_stream = recognizer.stream(), recognizer.stream()
    finished_stream.finish()
    results = stream.push(CLIP)
    for streams, message in (
        ([stream, finished_stream], "stream 1: The stream has finished"),
        ([stream, stream], "same stream"),
        ([stream, None], r"streams\[1\]` is not a stream"),
        (stream, "expected a list"),
    ):
        with pytest.raises(nnet3c.Error, match=message):
            recognizer.finish(streams)
    assert results + recognizer.finish([stream])[0] == recognizer.transcribe(CLIP)
    assert recognizer.finish([]) == recognizer.push([], []) == []


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.parametrize("start_method", multiprocessing.get_all_start_methods())
def test_a_recognizer_can_be_passed_to_a_process_pool(start_method, monkeypatch):
    with monkeypatch.context() as context:
        context.chdir(toy_model.MODEL.parent)
        phrases = ["two wonder", "[unk]"]
        recognizer = Recognizer(toy_model.MODEL.name, phrases=phrases, threads=2, alternatives=2)
    phrases.clear()
    expected = decode_batch(recognizer, 3)
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        assert pool.starmap(decode_batch, [(recognizer, 3)] * 2) == [expected] * 2
    assert [result.text for result in expected[0]] == ["two wonder", "[unk]"]


def decode_on_two_threads(recognizer):
    """Raises `BrokenBarrierError` unless two threads take a stream each."""
    barrier = threading.Barrier(2, timeout=60)
    recognizer.scheduler.on_stage = lambda stage: stage == "features" and barrier.wait()
    recognizer.push([recognizer.stream() for _ in range(2)], [CLIP[:STEP_BYTES]] * 2)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_process_gets_its_own_threads():
    recognizer = Recognizer(toy_model.MODEL, threads=2)
    decode_on_two_threads(recognizer)
    context = multiprocessing.get_context("fork")
    process = context.Process(target=decode_on_two_threads, args=[recognizer])
    process.start()
    process.join()
    assert process.exitcode == 0
