"""Tests of requests, loop detection, optimisation passes, compile errors and the verifier."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import nnet3c
from nnet3c import compiler
from nnet3c.compiler import ComputationRequest, ProgramError, check_program, compile_looped
from nnet3c.compiler.instructions import Space
from nnet3c.compiler.streaming import StreamOptions, plan_stream
from tests.helpers import BACKENDS, CONFIGS, assert_close, create_noise, format_layer, parse_network

INPUT_NODE = "input-node name=input dim=4\n"


def create_network(descriptor, layers=""):
    return parse_network(f"{INPUT_NODE}{layers}output-node name=output input={descriptor}")


def compile_program(network, *options, **compile_options):
    return plan_stream(network, StreamOptions(*options)).compile(**compile_options)


@pytest.fixture(scope="module")
def tdnnf():
    return nnet3c.load(CONFIGS / "tdnnf.config")


def test_chunk_size_is_rounded_up_to_subsampling_and_modulus():
    network = create_network("Round(input, 4)")
    sizes = [
        compiler.get_chunk_size(network, *arguments) for arguments in ((1, 20), (3, 20), (2, 1))
    ]
    assert sizes == [20, 24, 4]


def test_requests_match_kaldi(tdnnf):
    first, second, third = compiler.create_looped_requests_simple(tdnnf, 24, 3, 24, 2, 0, 5)
    inputs = {"input": range(-36, 58), "ivector": [-48, -24, 0, 24, 48]}
    assert first == ComputationRequest(inputs, {"output": range(0, 24, 3)}, num_sequences=5)
    inputs = {"input": range(58, 82), "ivector": [72]}
    assert second == ComputationRequest(inputs, {"output": range(24, 48, 3)}, num_sequences=5)
    assert third == second.shifted(24)


def test_ivector_period_replaces_only_the_first_fixed_read_of_a_component_node():
    fixed_read = "ReplaceIndex(input, t, 0)"
    fixed_sum = "ReplaceIndex(Sum(input, Offset(input, 1)), t, 0)"
    network = create_network(
        fixed_read,
        format_layer("c", "NoOp", "dim=8", f"Append(ReplaceIndex(input, x, 0), {fixed_sum})"),
    )
    nodes = compiler.modify_ivector_period(network, 6).nodes
    expected_sum = "Sum(Round(input, 6), ReplaceIndex(Offset(input, 1), t, 0))"
    assert str(nodes["c"].input) == f"Append(ReplaceIndex(input, x, 0), {expected_sum})"
    assert str(nodes["output"].input) == fixed_read
    assert fixed_sum in str(network.nodes["c"].input)


def test_general_requests_may_have_inputs_and_outputs_at_different_rates():
    network = create_network("Sum(input, Round(slow, 4))", "input-node name=slow dim=4\n")
    first = ComputationRequest(
        {"input": range(8), "slow": [0, 4]}, {"output": range(6), "slow": [0]}
    )
    second = ComputationRequest(
        {"input": range(8, 12), "slow": [8]}, {"output": range(6, 10), "slow": [4]}
    )
    program = compile_looped(network, first, second, second.shifted(4), check=True)
    assert (program.loop_start, program.loop_frames) == (1, 4)
    assert "output[6..9] = input[6..9] + slow[4,8]" in str(program)
    with pytest.raises(nnet3c.Error, match="request3 is not request2 shifted"):
        compile_looped(network, first, second, second)
    with pytest.raises(nnet3c.Error, match="overlap"):
        compile_looped(network, first, second, second.shifted(2))


@pytest.mark.parametrize("backend", BACKENDS)
def test_distant_optional_read_uses_a_ring_and_causes_no_false_loop(backend):
    network = create_network("Append(input, IfDefined(Offset(input, -300)))")
    frames = create_noise(0, 1500, 4)
    expected = np.hstack([frames, np.vstack([np.zeros((300, 4)), frames[:-300]])])
    assert_close(nnet3c.compile(network, 2, backend=backend).run(frames), expected, 0)
    (chunk,) = compile_program(network, 2).steady_state
    assert [instruction.row_count for instruction in chunk.instructions] == [2, 2, 2]


def test_loop_period_can_span_several_chunks():
    network = create_network("Round(Switch(input, Scale(2, Offset(input, -1))), 3)")
    assert len(compile_program(network, 3).steady_state) == 2


def test_switch_context_is_sufficient_where_kaldi_underestimates_it():
    network = create_network("Switch(input, Offset(input, -4))")
    frames = create_noise(0, 20, 4)
    t = np.arange(20)
    assert_close(nnet3c.compile(network, 4).run(frames), frames[(t - 4 * (t % 2)).clip(0)], 0)


def test_loop_computes_no_duplicate_or_subsampled_rows(tdnnf):
    program = compile_program(tdnnf, 24, 3)
    written_rows = Counter(
        (instruction.out.value, t)
        for chunk in program.chunks
        for instruction in chunk.instructions
        if not program.kernels[instruction.kernel].is_carry
        for t in instruction.out.times.flat
    )
    assert max(written_rows.values()) == 1
    two_tap_cost, one_tap_cost, first = 2 * 768 * 64, 768 * 64, 768 * 120
    expected = (
        768 * 100
        + 24 * (first + 4 * two_tap_cost)
        + 16 * two_tap_cost
        + 8 * (21 * two_tap_cost + 5 * one_tap_cost + 64 * 2616)
    )
    assert program.count_multiply_adds(program.steady_state[0]) == expected
    assert all(kernel.matmul or kernel.is_carry for kernel in program.kernels)  # Fully fused.
    without_reuse = compile_program(tdnnf, 24, 3, passes=set(compiler.PASSES) - {"reuse-buffers"})
    assert 3 * program.steady_state[0].scratch_size < without_reuse.steady_state[0].scratch_size


@pytest.mark.parametrize(("hidden_dim", "multiplications"), [(6, 4 * 5), (1, 4 + 5)])
def test_linear_maps_are_merged_only_if_multiply_adds_decrease(hidden_dim, multiplications):
    layers = format_layer("a", "Affine", f"input-dim=4 output-dim={hidden_dim}", "input")
    layers += format_layer("b", "Affine", f"input-dim={hidden_dim} output-dim=5", "Scale(0.5, a)")
    program = compile_program(create_network("b", layers), 1)
    assert program.count_multiply_adds(program.steady_state[0]) == multiplications


def test_lstm_input_matmul_is_hoisted_out_of_the_recurrence():
    program = compile_program(nnet3c.load(CONFIGS / "tdnn-lstm.config"), 24, 3)
    rows = [
        (instruction.out.value, instruction.row_count)
        for instruction in program.steady_state[0].instructions
    ]
    assert rows.count(("lstm1.gates:hoisted", 8)) == 1
    assert rows.count(("lstm1.gates", 1)) == 8


BACKWARD_RECURRENCE = format_layer("h", "Tanh", "dim=4", "Sum(input, IfDefined(Offset(h, 1)))")
FAR_POOLING = format_layer(
    "sums", "StatisticsExtraction", "input-dim=4 include-variance=false", "input"
)
FAR_POOLING += format_layer(
    "h", "StatisticsPooling", "input-dim=5 left-context=0 right-context=10000", "sums"
)


@pytest.mark.parametrize(
    ("layers", "cause"), [(BACKWARD_RECURRENCE, "runs backward"), (FAR_POOLING, "pools over")]
)
def test_unbounded_lookahead_requires_extra_right_context(layers, cause):
    network = create_network("h", layers)
    frames = create_noise(0, 40, 4)
    with pytest.raises(nnet3c.Error, match=f"(?s)node h: .*{cause}.*extra_right_context"):
        nnet3c.compile(network)
    expected = np.zeros((15, 4))  # The first chunk sees 10 frames and 5 more.
    for t in reversed(range(15)):
        next_state = expected[t + 1] if t < 14 else 0
        expected[t] = (
            np.tanh(frames[t] + next_state)
            if layers == BACKWARD_RECURRENCE
            else frames[t:15].mean(axis=0)
        )
    assert_close(nnet3c.compile(network, 10, extra_right_context=5).run(frames)[:10], expected[:10])


@pytest.mark.parametrize(
    ("descriptor", "layers", "message"),
    [
        (
            "h",
            format_layer("h", "Tanh", "dim=4", "Sum(input, Offset(h, -1))"),
            r"h\(t=40\) needs h\(t=39\)",
        ),
        ("h", format_layer("h", "Tanh", "dim=4", "Sum(input, IfDefined(h))"), "depends on itself"),
        ("h", format_layer("h", "NoOp", "dim=4", "IfDefined(Offset(h, -1))"), "no first frame"),
        ("h", format_layer("h", "NoOp", "dim=4", "IfDefined(Offset(h, 0, 1))"), "x indexes"),
        ("Offset(input, 0, 1)", "", r"input\[x=1\]\(t=40\), which is not supplied"),
        (
            "Offset(h, 9000)",
            format_layer("h", "NoOp", "dim=4", "Offset(input, 9000)"),
            "context in frames",
        ),
        ("Sum(Round(input, 997), Round(input, 991))", "", "The modulus"),
    ],
)
def test_compile_error_reports_the_cause(descriptor, layers, message):
    with pytest.raises(nnet3c.Error, match=message):
        nnet3c.compile(create_network(descriptor, layers))


def corrupt_loop(program, mutate):
    *prologue, loop = program.chunks
    return replace(
        program, chunks=(*prologue, replace(loop, instructions=mutate(loop.instructions)))
    )


def replace_destination(instruction, **fields):
    return replace(instruction, out=replace(instruction.out, **fields))


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda body: body[:-1], r"chunk 3: rnn reads state\(t=1\), which is not at that address"),
        (lambda body: body[1:], "reads relu"),
        (lambda body: (*body[:-2], body[-1]), "not written in full"),
        (
            lambda body: (replace_destination(body[0], offsets=body[0].out.offsets * 0), *body[1:]),
            "one address twice",
        ),
        (
            lambda body: (
                replace_destination(body[0], offsets=body[0].out.offsets + 999),
                *body[1:],
            ),
            "outside",
        ),
        (
            lambda body: (
                replace_destination(body[0], spaces=body[0].out.spaces * 0 + Space.SLOT),
                *body[1:],
            ),
            "reads input",
        ),
    ],
)
def test_verifier_detects_a_corrupted_program(mutate, message):
    program = compile_program(nnet3c.load(CONFIGS / "tiny.config"), 2, check=True)
    with pytest.raises(ProgramError, match=message):
        check_program(corrupt_loop(program, mutate))
