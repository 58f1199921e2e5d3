"""Time per chunk on one core, against Kaldi and two general-purpose inference engines.

Usage: python -m benchmarks.speed [main | cliffs | NETWORK:FRAMES:STREAMS ...] [--chart FILE]
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import nnet3c
from benchmarks import timing
from benchmarks.timing import SUBSAMPLING, print_row
from nnet3c.compiler.streaming import StreamOptions, plan_stream
from nnet3c.runtime.backends.native import measure
from nnet3c.runtime.backends.native.target import Target
from support import peers

CASE_SETS = {
    "main": """wake-word:24:1 tdnnf-small:3:1 tdnnf-small:24:1 korean:24:1 tdnnf-large:24:1
        tdnn-lstm:24:1 cnn-tdnnf:24:1 tdnnf-small:24:32""",
    "cliffs": """tdnnf-odd:24:1 tdnnf-odd:21:1 tdnnf-odd:51:1 tdnnf-odd:150:1 tdnnf-small:21:1
        tdnnf-small:51:1 tdnnf-small:150:1 tdnnf-large:150:1 cnn-tdnnf:51:1 wake-word:150:1
        tdnn-gru:24:1 tdnn-gru:150:1 tdnn-attention:24:1 tdnn-attention:150:1 tdnnf-odd:21:5
        tdnnf-odd:24:100 tdnnf-small:3:100 tdnnf-large:51:5 tdnn-lstm:24:5 tdnn-lstm:24:100
        tdnn-gru:24:100 tdnn-attention:24:100 cnn-tdnnf:24:5 wake-word:24:100""",
}
PRECISIONS = ("float32", "float16", "int8")
GENERAL_ENGINES = ("ONNX Runtime", "OpenVINO")


def measure_case(case: str, programs: Path, include_engines: bool, rounds: int) -> dict[str, float]:
    name, *sizes = case.split(":")
    frames_per_chunk, stream_count = map(int, sizes)
    path = timing.get_model_path(name)
    network = nnet3c.load(path)
    models = {
        precision: nnet3c.compile(network, frames_per_chunk, SUBSAMPLING, precision=precision)
        for precision in PRECISIONS
    }
    inputs = timing.create_chunk_inputs(models["float32"], stream_count)
    steps = {
        precision: timing.create_push_function(model, inputs) for precision, model in models.items()
    }
    program = plan_stream(network, StreamOptions(frames_per_chunk, SUBSAMPLING)).compile()
    if include_engines:
        from benchmarks.engines import find_fastest_steps  # noqa: PLC0415 - an optional extra

        steps |= find_fastest_steps(program, inputs)
    timers = {
        name: partial(timing.measure_median_seconds, step, 0.15) for name, step in steps.items()
    }
    timers["Kaldi"] = partial(
        timing.time_kaldi_chunk, programs, path, frames_per_chunk, stream_count, 0.15
    )
    flop_count = 2 * stream_count * program.count_multiply_adds(program.steady_state[0])
    weight_bytes = 4 * sum(kernel.multiply_add_count for kernel in program.kernels)
    lower_bounds = {
        "FMA": flop_count / measure.measure_peak_gflops() / 1e9,
        "bandwidth": weight_bytes / measure.measure_bandwidth(weight_bytes),
    }
    return timing.run_interleaved(timers, rounds) | lower_bounds


def draw_chart(results: dict[str, dict[str, float]], path: Path) -> None:
    import matplotlib.pyplot as plt  # noqa: PLC0415 - an optional extra

    colors = {"ONNX Runtime": "#c4c4c4", "OpenVINO": "#858585", "float32": "#1565c0"}
    colors = {name: color for name, color in colors.items() if name in results[next(iter(results))]}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nnet3c", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 3.4), layout="constrained")
    for index, (name, color) in enumerate(colors.items()):
        positions = [case + 0.27 * (index - (len(colors) - 1) / 2) for case in range(len(results))]
        ratios = [times["Kaldi"] / times[name] for times in results.values()]
        label = "nnet3c" if name == "float32" else name
        axes.bar_label(axes.bar(positions, ratios, 0.26, color=color, label=label), fmt="%.1f")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="Kaldi", zorder=0)
    axes.set_xticks(
        range(len(results)), ["{}\n{} frames x {}".format(*case.split(":")) for case in results]
    )
    axes.set_ylabel("speed relative to Kaldi")
    axes.set_title(f"Streaming on one core ({Target.from_host().cpu}) in float32; higher is faster")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["main"])
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--blas", default="openblas", choices=["openblas", "mkl", "blis"])
    parser.add_argument("--kaldi-only", action="store_true", help="leave out the general engines")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cases = [
        case for argument in arguments.cases for case in CASE_SETS.get(argument, argument).split()
    ]
    engine_names = () if arguments.kaldi_only or "cliffs" in arguments.cases else GENERAL_ENGINES
    programs = peers.install_kaldi(arguments.blas)
    results = {}

    with timing.pin_to_one_core():
        rates = (
            f"{measure.measure_bandwidth(mb << 20) / 1e9:.0f} GB/s over {mb} MB" for mb in (12, 256)
        )
        print(
            f"{Target.from_host().cpu}: {measure.measure_peak_gflops():.0f} GFLOP/s of FMA;",
            ", ".join(rates),
        )
        print("Microseconds a chunk, and in brackets the speed relative to Kaldi.\n")
        columns = (*engine_names, *PRECISIONS)
        print_row(
            "Network",
            "Frames x streams",
            "Kaldi",
            *columns,
            "FMA limit",
            "Bandwidth limit",
            header=True,
        )
        for case in cases:
            times = results[case] = measure_case(
                case, programs, bool(engine_names), arguments.rounds
            )
            cells = {name: f"{1e6 * seconds:,.0f}" for name, seconds in times.items()}
            ratios = (f"{cells[name]} ({times['Kaldi'] / times[name]:.1f}x)" for name in columns)
            name, frames_per_chunk, stream_count = case.split(":")
            print_row(
                name,
                f"{frames_per_chunk} x {stream_count}",
                cells["Kaldi"],
                *ratios,
                cells["FMA"],
                cells["bandwidth"],
            )

    for baselines in filter(None, (("Kaldi",), engine_names)):
        ratios = [
            min(times[name] for name in baselines) / times["float32"] for times in results.values()
        ]
        print(
            f"\nfloat32 against {' or '.join(baselines)}: {statistics.geometric_mean(ratios):.2f}x "
            f"as a geometric mean, from {min(ratios):.2f}x to {max(ratios):.2f}x."
        )
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
