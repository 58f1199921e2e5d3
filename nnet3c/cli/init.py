"""The `nnet3c init` command."""

import sys
import warnings
from typing import Annotated

import typer

import nnet3c
from nnet3c.cli import options as shared
from nnet3c.cli.console import print_message
from nnet3c.formats.kaldi.model import write_model
from nnet3c.formats.kaldi.specifiers import check_output_paths


def init(
    configs: Annotated[
        list[str],
        typer.Argument(
            metavar="CONFIG", help="Configs, applied in order. The first may be a model."
        ),
    ],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The model file to write, or -.")],
    seed: shared.Seed = 0,
) -> None:
    """Converts a config to a model file that Kaldi reads, with seeded random weights."""
    if out.lower().endswith(".config"):
        cause = "OUT, the last argument, is a config; expected the model file to write."
        raise nnet3c.Error(cause, "Add OUT.raw after the configs.", out)
    with warnings.catch_warnings(action="ignore", category=nnet3c.RandomWeightsWarning):
        network = shared.load_model(*configs, seed=seed)
    check_output_paths([out], list(network.files))
    if out == "-":
        write_model(sys.stdout.buffer, network, None)
    else:
        nnet3c.save(network, out)
        print_message(f"wrote {out} with {network.weight_count:,} weights from seed {seed}")
