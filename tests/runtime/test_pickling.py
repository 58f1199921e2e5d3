"""A Model can be sent to other processes, and gives the same rows there."""

import gc
import multiprocessing
import pickle
import weakref
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import nnet3c
from nnet3c.pickling import CACHED_OBJECT_COUNT
from nnet3c.runtime.backends.native.target import Target
from tests.helpers import BACKENDS, CONFIGS, DATA, create_noise


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


def create_inputs(model):
    ivector = create_noise(1, model.ivector_dim) if model.ivector_dim else None
    return create_noise(0, 130, model.input_dim), ivector


def compile_convolution(**options):
    return nnet3c.compile(nnet3c.conv1d(create_noise(2, 3, 4, 5), padding="same"), **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", ["looped", "whole", "chunked"])
def test_a_copy_gives_identical_rows_after_the_original_is_freed(backend, mode):
    model = nnet3c.compile(nnet3c.load(DATA / "tiny.mdl"), backend=backend, mode=mode)
    inputs = create_inputs(model)
    expected = model.run(*inputs)
    data, reference = pickle.dumps(model), weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    np.testing.assert_array_equal(pickle.loads(data).run(*inputs), expected)


@pytest.mark.parametrize(("precision", "threads"), [("float32", 3), ("float16", 1), ("int8", 1)])
def test_a_copy_keeps_its_precision_threads_and_named_outputs(precision, threads):
    network = nnet3c.load(CONFIGS / "tdnnf.config")
    model = nnet3c.compile(network, 240, 3, precision=precision, threads=threads, outputs="output")
    copy, inputs = copy_by_pickling(model), create_inputs(model)
    np.testing.assert_array_equal(copy.run(*inputs)["output"], model.run(*inputs)["output"])
    assert bool(copy._backend.executor.program.chunks[-1].parallel_descriptor) == (threads > 1)


@pytest.mark.parametrize("start_method", multiprocessing.get_all_start_methods())
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_pool_runs_a_model_that_was_built_from_arrays(start_method):
    model = compile_convolution()
    utterances = [create_noise(seed, 50, model.input_dim) for seed in range(3)]
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        actual = list(pool.map(model.run, utterances))
    np.testing.assert_array_equal(actual, [model.run(frames) for frames in utterances])


def test_a_process_constructs_a_model_once_and_keeps_only_the_recent_ones():
    model = compile_convolution(backend="numpy")
    reference = weakref.ref(copy_by_pickling(model))
    assert copy_by_pickling(model) is reference()
    assert copy_by_pickling(reference()) is reference()
    for _ in range(CACHED_OBJECT_COUNT):
        assert copy_by_pickling(compile_convolution(backend="numpy")) is not reference()
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"features": frozenset()}, "needs CPU features"), ({"triple": "other"}, "expected other")],
)
def test_a_native_model_is_refused_on_another_kind_of_cpu(monkeypatch, changes, message):
    data, host = pickle.dumps(compile_convolution()), Target.from_host()
    if replace(host, **changes) == host:
        pytest.skip("needs a CPU whose features LLVM detects")
    monkeypatch.setattr(Target, "from_host", lambda: replace(host, **changes))
    with pytest.raises(nnet3c.Error, match=message):
        pickle.loads(data)


def test_a_gpu_model_is_refused():
    model = compile_convolution(backend="numpy")
    model.is_on_gpu = True
    with pytest.raises(nnet3c.Error, match="backend='cuda' cannot be pickled"):
        pickle.dumps(model)
