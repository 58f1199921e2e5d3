"""Small files that describe a huge amount of memory or work.

Each case stays small enough to be harmless if its limit were missing.
"""

import itertools
import tracemalloc

import numpy as np
import onnx
import pytest

import nnet3c
from nnet3c import limits
from nnet3c.runtime.backends import numpy as numpy_backend
from tests.helpers import assert_close, create_noise, format_layer, parse_network
from tests.importers.onnx.graphs import Graph

MAX_DIM = limits.MAX_DIM.maximum
POOLING_OPTIONS = "input-period=1 num-log-count-features=0 output-stddevs=true"


def create_config(dim, body, output):
    return f"input-node name=input dim={dim}\n{body}output-node name=output input={output}\n"


def create_chain(count, component, options, descriptor="{source}"):
    """Returns `count` nodes that share one component. The last one is named `last`."""
    names = ["input", *(f"node{index}" for index in range(1, count)), "last"]
    return f"component name=c type={component}Component {options}\n" + "".join(
        f"component-node name={name} component=c "
        f"input={descriptor.format(source=source, node=name)}\n"
        for source, name in itertools.pairwise(names)
    )


def create_sum(terms):
    half = len(terms) // 2
    return f"Sum({create_sum(terms[:half])}, {create_sum(terms[half:])})" if half else terms[0]


def create_xvector_config(dim):
    body = format_layer("moments", "StatisticsExtraction", f"input-dim={dim}", "input")
    options = f"input-dim={2 * dim + 1} left-context=0 right-context=10000 {POOLING_OPTIONS}"
    body += format_layer("pool", "StatisticsPooling", options, "moments")
    return create_config(
        dim, body + format_layer("norm", "BatchNorm", f"dim={2 * dim}", "pool"), "norm"
    )


def test_loading_an_xvector_config_takes_little_memory(cli, tmp_path):
    (path := tmp_path / "xvector.config").write_text(create_xvector_config(50))
    tracemalloc.start()
    try:
        network = nnet3c.load(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10_000_000  # Gathering the window for each frame takes 500 MB.
    # The inputs have mean 0 and standard deviation 1.
    expected = np.repeat([0, 1], 50)
    # The mean of 128 random frames has a standard error of 0.09; the tolerance is four of them.
    np.testing.assert_allclose(network.components["norm"]["StatsMean"], expected, atol=0.35)
    assert "output (100)" in cli("info", path).out


CONFIGS = {
    "constants": (MAX_DIM, "", create_sum(["input", *[f"Const(1, {MAX_DIM})"] * 160]), "expand to"),
    "shared-vectors": (MAX_DIM, create_chain(160, "FixedBias", f"dim={MAX_DIM}"), "last", "expand"),
    "shared-weights": (
        1000,
        create_chain(110, "Affine", "input-dim=1000 output-dim=1000"),
        "last",
        "repeated uses",
    ),
    "guards": (1, "", "IfDefined(" * 60 + create_sum(["input"] * 900) + ")" * 60, "conditions"),
    "attention": (
        51_001,
        format_layer(
            "last",
            "RestrictedAttention",
            "num-heads=1 key-dim=10000 value-dim=30000 time-stride=1 num-left-inputs=1000 "
            "num-right-inputs=0",
            "input",
        ),
        "last",
        "for one row",
    ),
}


@pytest.mark.parametrize("case", CONFIGS)
def test_oversized_config_is_refused(case):
    *arguments, message = CONFIGS[case]
    with pytest.raises(nnet3c.Error, match=f"{message}.* beyond the limit"):
        nnet3c.compile(parse_network(create_config(*arguments)), backend="numpy")


def test_components_of_one_file_share_a_quota():
    body = "".join(
        format_layer(f"n{index}", "BatchNorm", f"dim={MAX_DIM}", "input") for index in range(80)
    )
    with pytest.raises(nnet3c.Error, match=r"expand to.* beyond the limit"):
        parse_network(create_config(MAX_DIM, body, "input"))


@pytest.mark.parametrize("name", ["MAX_ANALYSIS_STEPS", "MAX_INSTRUCTION_COUNT"])
def test_compilation_stops_at_its_work_limits(name, monkeypatch):
    body = create_chain(2, "Tanh", "dim=1", "Sum({source}, IfDefined(Offset({node}, -1)))")
    limit = getattr(limits, name)
    monkeypatch.setattr(limits, name, limits.Limit(limit.description, limit.maximum // 1000))
    network = parse_network(create_config(1, body, "last"))
    nnet3c.compile(network, 1, backend="numpy")
    with pytest.raises(nnet3c.Error, match=limit.description):
        nnet3c.compile(network, 1000, backend="numpy")


def test_advisor_refuses_a_stream_too_large_to_time():
    network = parse_network(create_config(10_000, "", "Offset(input, 1100)"))
    with pytest.raises(nnet3c.Error, match="memory to time one stream"):
        nnet3c.advise(network, backend="numpy")


def test_numpy_backend_output_is_independent_of_block_size(monkeypatch):
    network = parse_network(create_xvector_config(4))
    model = nnet3c.compile(network, extra_right_context=9, backend="numpy")
    frames = create_noise(0, 60, 4)
    expected = model.run(frames)
    monkeypatch.setattr(numpy_backend, "MAX_GROUP_FLOATS", 100)
    assert_close(model.run(frames), expected)


def test_highly_compressed_npz_is_refused(tmp_path):
    np.savez_compressed(path := tmp_path / "wavenet.npz", dilations=np.zeros(110_000_000, np.uint8))
    with pytest.raises(nnet3c.Error, match="unpacked size"):
        nnet3c.load(path)


def create_integer_matmul(graph, x):
    matrix = graph.Cast(graph.ConstantOfShape([1000, 1000]), to=onnx.TensorProto.INT64)
    return graph.Add(x, graph.Cast(graph.ReduceSum(graph.MatMul(matrix, matrix)), to=1))


ONNX_GRAPHS = {
    "concat": lambda graph, x: graph.Concat(*[x] * 100, axis=2),
    "operands": lambda graph, x: graph.Sum(x, *[graph.Range(0.0, float(MAX_DIM), 1.0)] * 400),
    "integer-product": create_integer_matmul,
}


@pytest.mark.parametrize("case", ONNX_GRAPHS)
def test_oversized_onnx_graph_is_refused(case, tmp_path):
    graph = Graph()
    path = graph.save(tmp_path, ONNX_GRAPHS[case](graph, graph.input(1, "time", MAX_DIM)))
    with pytest.raises(nnet3c.Error, match="beyond the limit"):
        nnet3c.load(path)


def test_onnx_tensors_cannot_repeat_external_data_without_limit(tmp_path):
    graph = Graph()
    size = 1_000_000
    (tmp_path / "weights").write_bytes(bytes(size))
    for index in range(100):
        tensor = onnx.TensorProto(name=f"w{index}", data_type=onnx.TensorProto.UINT8, dims=[size])
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights")
        graph.constants.append(tensor)
    terms = [graph.Cast(graph.Gather(f"w{index}", [0]), to=1) for index in range(100)]
    path = graph.save(tmp_path, graph.Sum(graph.input(1, "time", 1), *terms))
    with pytest.raises(nnet3c.Error, match="beyond the limit"):
        nnet3c.load(path)
