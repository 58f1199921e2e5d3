"""The `nnet3c` command. Each subcommand has a file, which only parses and prints."""

import atexit
import gc
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import nnet3c
from nnet3c.cli import advise, compute, decode, demo, explain, generate, info, init
from nnet3c.cli.console import print_log_messages, print_message
from nnet3c.cli.kaldi_flags import translate_arguments
from nnet3c.errors import UsageError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    demo.demo,
    decode.decode,
    compute.compute,
    advise.advise,
    info.info,
    explain.explain,
    init.init,
    generate.generate,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Compiles Kaldi nnet3 networks into streaming programs, and runs them."""
    if version:
        print(f"nnet3c {nnet3c.__version__}")
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if arguments is None:  # Garbage collection of Numba's and LLVM's objects costs 0.5 s.
        gc.set_threshold(10_000, 10, 100)
        atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # File names may not be encodable.
            stream.reconfigure(errors="backslashreplace")
    root_command = typer.main.get_command(app)
    try:
        with warnings.catch_warnings(), print_log_messages():
            warnings.simplefilter("always", nnet3c.RandomWeightsWarning)
            warnings.showwarning = lambda message, *_, **__: print_message(f"note: {message}")
            root_command.main(
                translate_arguments(root_command, sys.argv[1:] if arguments is None else arguments),
                "nnet3c",
            )
    except UsageError as error:
        print_message(f"error: {error}")
        sys.exit(2)
    except nnet3c.Error as error:
        print_message(f"error: {error}")
    except MemoryError:
        print_message(
            "error: There is not enough memory.\nUse a smaller chunk or shorter utterances."
        )
    except OSError as error:
        print_message(f"error: {error}")
    sys.exit(1)
