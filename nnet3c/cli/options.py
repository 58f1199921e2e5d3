"""Arguments that several commands share."""

from typing import Annotated, Any

import typer

from nnet3c import loading
from nnet3c.compiler.passes import PASSES, validate_pass_names
from nnet3c.formats.kaldi.specifiers import is_command, read_input_bytes
from nnet3c.network import Network
from nnet3c.runtime import model, precision


def create_option(help_text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help_text, metavar=metavar)


def format_model_default(default: object) -> str:
    return f"  [default: the model's own, or {default}]"


# Plain assignments, because Typer reads the annotations at run time.
ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A model directory; a .mdl, .raw, .config or .onnx file; - or 'command |'.",
    ),
]
FramesPerChunk = Annotated[
    int | None,
    create_option(f"Input frames per chunk, rounded up as Kaldi does.{format_model_default(24)}"),
]
FrameSubsamplingFactor = Annotated[
    int | None,
    create_option(f"Input frames per output row; 3 for chain models.{format_model_default(1)}"),
]
ExtraLeftContextInitial = Annotated[
    int | None,
    create_option(
        f"Extra copies of the first frame, to initialise a recurrence.{format_model_default(0)}"
    ),
]
ExtraRightContext = Annotated[
    int | None,
    create_option("Extra frames of right context, for a backward recurrence. Kaldi uses 0."),
]
OutputNode = Annotated[str, create_option("The node to compute.", metavar="NODE")]
TimeAxis = Annotated[
    int | None, create_option("The time axis of an ONNX model's input.", metavar="AXIS")
]
Backend = Annotated[model.BackendName, create_option("The back end; auto selects native.")]
Precision = Annotated[
    precision.Precision, create_option("The weight type of matrix multiplications.")
]
Threads = Annotated[
    int, create_option("Threads to use, within a large network and across utterances.")
]
Jobs = Annotated[
    int | None, create_option("Utterances to process in parallel, sharing one model.", metavar="N")
]
Ray = Annotated[
    str | None, create_option("Run on a Ray cluster; local starts one.", metavar="ADDRESS")
]
Resume = Annotated[bool, create_option("Continue an interrupted run.", "--resume")]
Overwrite = Annotated[
    bool,
    create_option(
        "Replace existing results even if inputs fail or a run is unfinished.", "--overwrite"
    ),
]
Seed = Annotated[int, create_option("The seed for a config's random weights.")]
DisabledPasses = Annotated[
    list[str] | None, create_option(f"Disable a pass: {', '.join(PASSES)}, or all.", metavar="PASS")
]
ConfigFiles = Annotated[
    list[str] | None, create_option("A Kaldi file of --name=value lines.", metavar="FILE")
]


def load_model(name: str, *configs: str, seed: int, time_axis: int | None = None) -> Network:
    def read_input(name: str) -> bytes:
        return (
            read_input_bytes(name) if name == "-" or is_command(name) else loading.read_file(name)
        )

    return loading.load_with_reader(read_input, [name, *configs], seed, time_axis)


def get_enabled_passes(names: list[str] | None) -> tuple[str, ...]:
    """Returns the passes that remain after disabling `names`, each a comma-separated list."""
    pass_names = [pass_name for name in names or [] for pass_name in name.split(",")]
    disabled_passes = PASSES if "all" in pass_names else validate_pass_names(pass_names)
    return tuple(name for name in PASSES if name not in disabled_passes)
