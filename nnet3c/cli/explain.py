"""The `nnet3c explain` command."""

from typing import Annotated

from nnet3c.advisor.profile import Profile, profile_program
from nnet3c.cli import options as shared
from nnet3c.cli.console import format_size, format_table
from nnet3c.compiler import Program
from nnet3c.compiler.printer import format_named_times
from nnet3c.compiler.streaming import StreamOptions, StreamPlan, plan_stream
from nnet3c.errors import add_error_context
from nnet3c.runtime.model import ExecutionOptions


def explain(
    model: shared.ModelName,
    frames_per_chunk: shared.FramesPerChunk = None,
    frame_subsampling_factor: shared.FrameSubsamplingFactor = None,
    extra_left_context_initial: shared.ExtraLeftContextInitial = None,
    extra_right_context: shared.ExtraRightContext = None,
    output: shared.OutputNode = "output",
    time_axis: shared.TimeAxis = None,
    without: shared.DisabledPasses = None,
    should_profile: Annotated[
        bool, shared.create_option("Time each layer instead of printing the listings.", "--profile")
    ] = False,
    precision: shared.Precision = "float32",
    threads: shared.Threads = 1,
    config: shared.ConfigFiles = None,
) -> None:
    """Shows the requests, the program before and after optimisation, its loop and its memory."""
    execution_options = ExecutionOptions(
        "native", precision, threads, shared.get_enabled_passes(without)
    )
    options = StreamOptions(
        frames_per_chunk,
        frame_subsampling_factor,
        extra_left_context_initial,
        extra_right_context,
        outputs=(output,),
    )
    network = shared.load_model(model, seed=0, time_axis=time_axis)
    with add_error_context(model):
        plan = plan_stream(network, options)
        unoptimized_program = plan.compile(passes=())
        program = plan.compile(execution_options.passes)
    print(f"Requests\n{_format_requests(plan)}\n")
    if should_profile:
        table = _format_profile(profile_program(program, precision, threads))
        print(f"Profile of the loop\n{table}\n")
    else:
        print(f"Before optimisation\n{unoptimized_program}\n\nAfter optimisation\n{program}\n")
    print(f"Summary\n{format_summary(plan, unoptimized_program, program)}")


def _format_requests(plan: StreamPlan) -> str:
    rows = [
        (
            f"{number}:",
            format_named_times(request.inputs),
            "->",
            format_named_times(request.outputs),
        )
        for number, request in enumerate(plan.requests, 1)
    ]
    return format_table(rows, 4)


def _count_operations_per_chunk(program: Program) -> tuple[int, int]:
    """Returns the mean instruction count and multiply-add count of a steady-state chunk."""
    loop = program.steady_state
    instruction_count = sum(len(chunk.instructions) for chunk in loop)
    multiply_add_count = sum(map(program.count_multiply_adds, loop))
    return instruction_count // len(loop), multiply_add_count // len(loop)


def _format_chunk_count(count: int) -> str:
    return "1 chunk" if count == 1 else f"{count} chunks"


def format_summary(plan: StreamPlan, unoptimized_program: Program, program: Program) -> str:
    initial_instructions, initial_multiply_adds = _count_operations_per_chunk(unoptimized_program)
    instructions, multiply_adds = _count_operations_per_chunk(program)
    weight_count = sum(kernel.multiply_add_count for kernel in program.kernels)
    left, right = plan.context
    prologue = _format_chunk_count(program.loop_start)
    loop = _format_chunk_count(len(program.steady_state))
    first_chunk_cost = unoptimized_program.count_multiply_adds(unoptimized_program.chunks[0])
    rows = [
        ("context", f"{left} frames left, {right} right; {plan.frames_per_chunk} in a chunk"),
        ("loop", f"a prologue of {prologue}, then {loop} repeating"),
        (
            "instructions",
            f"{instructions:,} a chunk, from {initial_instructions:,} before optimisation",
        ),
        (
            "multiply-adds",
            f"{multiply_adds:,} a chunk, from {initial_multiply_adds:,}; "
            f"{first_chunk_cost:,} without the loop",
        ),
        ("weights", f"{format_size(4 * weight_count)} in float32, shared by all streams"),
        ("state", f"{format_size(4 * program.slot_size)} a stream"),
        (
            "scratch",
            f"{format_size(4 * program.scratch_size)}, "
            f"from {format_size(4 * unoptimized_program.scratch_size)}",
        ),
    ]
    return format_table(rows, 2)


def _format_profile(measurements: Profile) -> str:
    rows: list[tuple[str, ...]] = [
        ("layer", "kernel", "rows", "us", "of time", "GFLOP/s", "of peak")
    ]
    for layer in (*measurements.layers, measurements.total):
        gflops = 2e-9 * layer.multiply_add_count / layer.seconds
        speed = (
            (f"{gflops:.0f}", f"{gflops / measurements.peak_gflops:.0%}") if gflops else ("", "")
        )
        time_fraction = f"{layer.seconds / measurements.total.seconds:.1%}"
        rows.append(
            (
                layer.name,
                layer.kernel,
                str(layer.row_count or ""),
                f"{1e6 * layer.seconds:.1f}",
                time_fraction,
                *speed,
            )
        )
    return (
        f"{format_table(rows, 2)}\n"
        f"  One core's measured float32 peak is {measurements.peak_gflops:.0f} GFLOP/s.\n"
        "  Rates count a plain product's operations, so fast FIR, int8 and threads can exceed it."
    )
