"""Parses line-based text files: configs, option files, script files and utt2spk."""

import re
from collections.abc import Iterator

from nnet3c.errors import Error, format_value
from nnet3c.formats.lfs import check_not_lfs_pointer

_QUOTED_VALUE = re.compile(r"""^([^=]*=)(["'])(.*)\2$""")
"""An option copied from a shell command keeps its quotes."""


def parse_numbered_lines(data: bytes, filename: object) -> Iterator[tuple[str, str]]:
    """Yields (location, line) for each non-blank line of `data`. A location is FILE:LINE."""
    check_not_lfs_pointer(data, filename)
    if b"\0" in data:
        cause = "The file is not plain text: it contains NUL bytes, as UTF-16 and binary files do."
        raise Error(cause, "If it is text, save it as UTF-8.", str(filename))
    # Kaldi's keys and paths are bytes, so those that are not UTF-8 pass through unchanged.
    for number, line in enumerate(data.splitlines(), 1):
        if text := line.decode("utf-8-sig", "surrogateescape").strip():
            yield f"{filename}:{number}", text


def parse_keyed_lines(data: bytes, filename: object) -> Iterator[tuple[str, str, str]]:
    """Yields (location, key, value) for each line of a script file or utt2spk."""
    for location, line in parse_numbered_lines(data, filename):
        key, *values = line.split(maxsplit=1)
        if not values:
            remedy = "Each line is a key, white space, and a value."
            raise Error(f"The key {format_value(key)} has no value.", remedy, location)
        yield location, key, values[0]


def parse_option_lines(data: bytes, filename: object) -> Iterator[tuple[str, str]]:
    """Yields (location, "--name=value") for each line of a Kaldi option file."""
    for location, line in parse_numbered_lines(data, filename):
        if option := line.partition("#")[0].strip():
            if not option.startswith("--"):
                remedy = "Write one --name=value on each line."
                raise Error(
                    f"{format_value(option)} is not an option: it does not begin with --.",
                    remedy,
                    location,
                )
            option = "=".join(part.strip() for part in option.split("=", 1))
            yield location, _QUOTED_VALUE.sub(r"\1\3", option)
