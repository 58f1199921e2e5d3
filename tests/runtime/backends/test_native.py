"""Generated kernels against the NumPy back end in float64, for each instruction set."""

import re

import numpy as np
import pytest

import nnet3c
from nnet3c.compiler.streaming import StreamOptions, plan_stream
from nnet3c.runtime.backends.native.backend import NativeBackend
from nnet3c.runtime.backends.native.kernels import KernelModule
from nnet3c.runtime.backends.native.target import Target
from nnet3c.runtime.backends.numpy import NumpyBackend
from nnet3c.runtime.layout import Layout
from tests.helpers import (
    CONFIGS,
    assert_close,
    compute_relative_error,
    create_noise,
    format_layer,
    parse_network,
)

HOST = Target.from_host()
SSE = {"sse", "sse2"}
AVX2 = SSE | {"avx", "avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512dq"}
X86_FEATURES = {"sse": SSE, "avx2": AVX2, "avx2-vnni": AVX2 | {"avxvnni"}, "avx512": AVX512}


@pytest.fixture(params=["host", *X86_FEATURES])
def target(request):
    if request.param == "host":
        return HOST
    if not X86_FEATURES[request.param] <= HOST.features:
        pytest.skip(f"this processor has no {request.param}")
    return Target(HOST.triple, "x86-64", frozenset(X86_FEATURES[request.param]))


def create_network_with_all_primitives(hidden_dim, cell_dim):
    conv = f"num-filters-in=3 num-filters-out={cell_dim} height-in=5 height-out=5"
    attention = "num-heads=2 key-dim=5 value-dim=17 num-left-inputs=2 num-right-inputs=1"
    return parse_network(
        "input-node name=input dim=15\n"
        + format_layer(
            "mix", "Permute", f"column-map={','.join(map(str, range(14, -1, -1)))}", "input"
        )
        + format_layer("soft", "Tanh", "dim=15", "mix")
        + format_layer(
            "conv",
            "TimeHeightConvolution",
            f"{conv} time-offsets=-1,0,1 height-offsets=-1,0,1",
            "soft",
        )
        + format_layer("relu", "RectifiedLinear", f"dim={5 * cell_dim}", "conv")
        + format_layer(
            "down",
            "Tdnn",
            f"input-dim={5 * cell_dim} output-dim={hidden_dim} time-offsets=-1,0",
            "relu",
        )
        + format_layer(
            "up", "Tdnn", f"input-dim={hidden_dim} output-dim={hidden_dim} time-offsets=0,2", "down"
        )
        + format_layer(
            "norm",
            "Normalize",
            f"dim={hidden_dim} add-log-stddev=true",
            "Sum(up, Scale(0.66, down))",
        )
        + format_layer(
            "gates",
            "Affine",
            f"input-dim={hidden_dim + 1 + cell_dim} output-dim={4 * cell_dim}",
            "Append(norm, IfDefined(Offset(m, -2)))",
        )
        + format_layer(
            "lstm",
            "LstmNonlinearity",
            f"cell-dim={cell_dim}",
            "Append(gates, IfDefined(Offset(c, -2)))",
        )
        + f"dim-range-node name=c input-node=lstm dim-offset=0 dim={cell_dim}\n"
        + f"dim-range-node name=m input-node=lstm dim-offset={cell_dim} dim={cell_dim}\n"
        + format_layer("heads", "Affine", f"input-dim={cell_dim} output-dim=62", "m")
        + format_layer("attend", "RestrictedAttention", attention, "heads")
        + format_layer("sum", "SumBlock", "input-dim=42 output-dim=21", "attend")
        + format_layer("last", "LogSoftmax", "dim=21", "sum")
        + "output-node name=output input=Append(last, up)\n"
    )


def create_model(plan, backend_type, *args, **kwargs):
    program = plan.compile()
    return nnet3c.Model(Layout.from_program(program, plan), backend_type(program, *args, **kwargs))


@pytest.mark.parametrize(
    ("hidden_dim", "cell_dim", "chunk_size"), [(67, 19, 23), (128, 32, 8), (5, 1, 1)]
)
@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_single_and_batched_outputs_equal_numpy(
    target, precision, hidden_dim, cell_dim, chunk_size
):
    plan = plan_stream(
        create_network_with_all_primitives(hidden_dim, cell_dim), StreamOptions(chunk_size)
    )
    model = create_model(plan, NativeBackend, precision, target=target)
    frames = create_noise(0, 3, 60, 15)
    actual = model.run_many([nnet3c.Utterance(matrix) for matrix in frames])
    np.testing.assert_array_equal(actual[2], model.run(frames[2]))

    expected_quantized = create_model(plan, NumpyBackend, precision, np.float64).run(frames[2])
    expected_exact = create_model(plan, NumpyBackend, dtype=np.float64).run(frames[2])
    if precision == "int8":  # A value near a rounding boundary may quantise either way.
        assert compute_relative_error(actual[2], expected_quantized) < 0.005
    else:
        assert_close(actual[2], expected_quantized, 2e-5)
    tolerance = {"float32": 1e-5, "float16": 2e-3, "int8": 0.05}[precision]
    assert compute_relative_error(actual[2], expected_exact) < tolerance


@pytest.mark.parametrize(
    ("component_type", "function"),
    [
        ("Tanh", np.tanh),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("NoOp", np.exp),
        ("Normalize", lambda x: np.log(np.sqrt(np.maximum(x * x, 2.0**-66)))),
    ],
)
def test_transcendentals_are_accurate_and_propagate_nan(target, component_type, function):
    magnitudes = np.concatenate(
        [np.geomspace(1e-30, 1e18, 2000), np.linspace(0, 89, 4000), [np.nan]]
    )
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)[:, None]
    log_option = "add-log-stddev=true" if component_type == "Normalize" else ""
    config = format_layer("f", component_type, f"dim=1 {log_option}", "input")
    network = parse_network(f"input-node name=input dim=1\n{config}output-node name=output input=f")
    plan = plan_stream(network, StreamOptions(100, apply_exp=component_type == "NoOp"))
    actual = create_model(plan, NativeBackend, target=target).run(x)[:, -1:]
    with np.errstate(over="ignore"):
        expected = function(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-7 if log_option else 1e-37)


@pytest.mark.parametrize(
    ("features", "precision", "instruction"),
    [
        ({"neon"}, "float32", r"fmla\s+v\d+\.4s"),
        ({"neon"}, "float16", r"fcvtl"),
        ({"neon"}, "int8", r"smull|smlal"),
        ({"neon", "dotprod"}, "int8", r"sdot\s+v\d+\.4s"),
    ],
)
def test_kernels_compile_for_aarch64_with_vector_instructions(features, precision, instruction):
    arm = Target("aarch64-unknown-linux-gnu", "generic", frozenset(features))
    program = plan_stream(create_network_with_all_primitives(67, 19), StreamOptions()).compile()
    assembly = arm.emit_assembly(str(KernelModule(program, arm, precision).module))
    assert len(re.findall(instruction, assembly)) > 20
    assert not re.search(r"\bbl\s+(?!f\d)", assembly)  # No library calls.


def test_fast_fir_is_chosen_for_two_and_three_taps():
    """Confirms that the comparisons with NumPy cover both fast FIR forms."""
    avx512_target = Target("x86_64-unknown-linux-gnu", "x86-64", frozenset(AVX512))
    program = plan_stream(create_network_with_all_primitives(67, 19), StreamOptions(23)).compile()
    descriptions = " ".join(map(str, KernelModule(program, avx512_target, "float32").codes))
    assert set(re.findall(r"FIR\(\d,(\d)\)", descriptions)) == {"2", "3"}


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("config", ["cnn-tdnnf", "tdnnf"])
def test_output_is_independent_of_thread_count(config, precision):
    network = nnet3c.load(CONFIGS / f"{config}.config")
    serial_model, threaded_model = (
        nnet3c.compile(network, 240, 3, precision=precision, threads=n) for n in (1, 3)
    )
    ivector = create_noise(0, 100) if serial_model.ivector_dim else None
    utterances = [nnet3c.Utterance(create_noise(n, 20 * n, 40), ivector) for n in range(1, 12)]
    assert threaded_model._backend.executor.program.chunks[-1].parallel_descriptor
    for actual, utterance in zip(threaded_model.run_many(utterances), utterances, strict=True):
        np.testing.assert_array_equal(actual, serial_model.run(*utterance[:2]))
