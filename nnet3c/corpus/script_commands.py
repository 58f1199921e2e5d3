"""Applies --allow-commands. A script file is data, so its commands run only with that flag."""

from functools import partial

from nnet3c.formats.kaldi.specifiers import reject_command
from nnet3c.formats.kaldi.tables import InputTable


def check_command_allowed(entry: str, allow_commands: bool) -> None:
    """Raises if the script file entry `entry` is a command, unless `allow_commands` is set."""
    if not allow_commands:
        reject_command(entry, "If you trust this script file, add --allow-commands.")


def create_input_table(specifier: str, allow_commands: bool) -> InputTable:
    return InputTable(specifier, partial(check_command_allowed, allow_commands=allow_commands))
