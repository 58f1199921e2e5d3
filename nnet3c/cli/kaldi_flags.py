"""Translates Kaldi's option syntax and --config files into arguments that Typer parses."""

import re
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any

from nnet3c.cli.console import print_message
from nnet3c.cli.kaldi_options import reject_kaldi_flag
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.kaldi.option_values import parse_boolean
from nnet3c.formats.kaldi.specifiers import read_input_bytes
from nnet3c.formats.text import parse_option_lines
from nnet3c.network.network import require_name

# A decoder's option file, such as Vosk's model.conf, mixes these with the network's options.
_DECODER_OPTIONS = (
    "--beam",
    "--lattice-beam",
    "--max-active",
    "--min-active",
    "--endpoint.",
    "--acoustic-scale",
    "--frames-per-chunk",
    "--extra-left-context-initial",
)
# Kaldi's scripts pass these, and they have no effect on streaming computation.
_NO_OP_OPTIONS = re.compile(
    r"--(verbose=-?\d+|print-args(=\w+)?|extra-left-context=0|extra-left-context-initial=-1"
    r"|extra-right-context-final=-1|allow-partial(=true)?|(online-)?ivectors=|utt2spk=)"
)
# These change no result of a command that does not have the option.
_NO_OP_IF_UNSUPPORTED = re.compile(
    r"--(extra-(left-context-initial|right-context|right-context-final)=0"
    r"|(optimization\.[a-z-]+|computation\.debug|debug-computation)(=.+)?"
    r"|(hash-ratio|memory-pool-[a-z-]+|num-threads-startup)=.+)"
)


def translate_arguments(root_command: Any, arguments: Sequence[str]) -> list[str]:
    """Returns normalised `arguments`, with --config options first so that others override them."""
    if not arguments or arguments[0] not in root_command.commands:
        return list(arguments)
    name, *command_arguments = arguments
    command = root_command.commands[name]
    options = _get_long_options(command)
    config_arguments: list[str] = []
    explicit_arguments: list[str] = []
    tokens = iter(command_arguments)
    for argument in tokens:
        if argument == "--":
            explicit_arguments += [argument, *tokens]
            break
        typer_arguments = _normalize_argument(argument, options)
        explicit_arguments += typer_arguments
        flag, has_value, value = "".join(typer_arguments).partition("=")
        if flag not in options and flag.startswith("--"):
            reject_kaldi_flag(flag[2:])
        if flag in options and not options[flag].is_flag:
            value_arguments = [] if has_value else list(islice(tokens, 1))
            explicit_arguments += value_arguments
            if flag == "--config" and (value or value_arguments):
                config_arguments += _read_config(value or value_arguments[0], command)
    _check_no_empty_values([name, *explicit_arguments])
    return [name, *config_arguments, *explicit_arguments]


def _check_no_empty_values(arguments: Sequence[str]) -> None:
    for previous, argument in pairwise(arguments):
        if not argument or re.fullmatch("--[a-z0-9-]+=", argument):
            cause = f"The value after {format_value(argument or previous)} is empty."
            raise Error(cause, "Specify a value. A shell variable may be unset.")


def _get_long_options(command: Any) -> dict[str, Any]:
    return {
        flag: parameter
        for parameter in command.params
        for flag in parameter.opts + parameter.secondary_opts
        if flag.startswith("--")
    }


def _normalize_argument(argument: str, options: dict[str, Any]) -> list[str]:
    """Returns a list with `argument` in Typer's spelling.

    The list is empty for a no-op option, and for `--flag=false` if the flag has no negation.
    """
    if not argument.startswith("--"):
        return [argument]
    flag, has_value, value = argument.partition("=")
    flag = flag.lower().replace("_", "-")
    argument = flag + has_value + value
    if _NO_OP_OPTIONS.fullmatch(argument) or (
        flag not in options and _NO_OP_IF_UNSUPPORTED.fullmatch(argument)
    ):
        return []
    if has_value and flag in options and options[flag].is_flag and flag in options[flag].opts:
        try:
            return [flag] if parse_boolean(value) else list(options[flag].secondary_opts)
        except ValueError:
            cause = f"{flag} is {format_value(value)}; expected true or false."
            raise Error(cause, f"Use {flag}=true or {flag}=false.") from None
    return [argument]


def _read_config(name: str, command: Any) -> list[str]:
    options = _get_long_options(command)
    tokens = []
    ignored_flags = []
    for location, line in parse_option_lines(read_input_bytes(name), name):
        with add_error_context(location):
            for argument in _normalize_argument(line, options):
                flag, _, value = argument.partition("=")
                if flag not in options and flag.startswith(_DECODER_OPTIONS):
                    ignored_flags.append(flag)
                    continue
                if flag not in options:
                    reject_kaldi_flag(flag[2:])
                require_name(flag, options, "option")
                if flag in ("--config", "--allow-commands") or value.endswith("|"):
                    cause = f"{flag} is not allowed in a file: it runs commands or reads files."
                    raise Error(cause, "Specify the option on the command line.")
                _check_value(command, argument)
                tokens.append(argument)
    if ignored_flags:
        print_message(
            f"note: {name}: ignoring options that do not apply here: {', '.join(ignored_flags)}"
        )
    return tokens


def _check_value(command: Any, argument: str) -> None:
    """Parses `argument` alone, so that an error can name its config file and line."""
    arguments = [param.name for param in command.params if param.param_type_name == "argument"]
    try:
        command.make_context(command.name, [*arguments, argument])
    except Exception as error:  # The parser's exception classes are not public.
        raise Error(
            f"{format_value(argument)} is not valid: {error}", "Correct the value."
        ) from None
