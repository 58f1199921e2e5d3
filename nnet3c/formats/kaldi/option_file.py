"""Kaldi's option files, such as mfcc.conf and model.conf."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.kaldi.option_values import OptionValues
from nnet3c.formats.kaldi.program_options import reject_kaldi_option
from nnet3c.formats.text import parse_option_lines
from nnet3c.network.network import require_name

_STANDARD_OPTIONS = ("config", "help", "print-args", "verbose")
"""Kaldi accepts these in every option file. None affects the result there, not even --config."""


@dataclass(frozen=True, slots=True)
class OptionFile(OptionValues):
    """Options by name, without the leading dashes. As in Kaldi, the last line for a name applies.

    An absent option that has no default is an empty string or list.
    """

    MIN_INTEGER = 0
    ALLOWS_INFINITY = True

    path: Path | None = None
    entries: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """(text, location) by name. The location of a value that the caller supplied is empty."""

    @staticmethod
    def read(
        path: Path | None, known_names: Collection[str], ignored_prefixes: tuple[str, ...] = ()
    ) -> OptionFile:
        """Skips names with one of `ignored_prefixes`, and raises for any other unknown name."""
        if path is None:
            return OptionFile()
        with add_error_context(path):
            data = path.read_bytes()
        entries = {}
        for location, line in parse_option_lines(data, path):
            flag, has_value, value = line.partition("=")
            name = _normalize_name(flag.removeprefix("--"))
            if name in _STANDARD_OPTIONS or name.startswith(ignored_prefixes):
                continue
            with add_error_context(location):
                if name not in known_names:
                    reject_kaldi_option(name)
                require_name(name, known_names, "option")
            entries[name] = (value if has_value else "true", location)
        return OptionFile(path, entries)

    def apply_overrides(self, values: Mapping[str, object]) -> OptionFile:
        """Returns a copy in which those of `values` that are not None replace the file's."""
        overrides = {
            _normalize_name(name): (str(value), "")
            for name, value in values.items()
            if value is not None
        }
        return OptionFile(self.path, {**self.entries, **overrides})

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def create_error(self, name: str, remedy: str) -> Error:
        """Returns an error that gives the location and the value of the option `name`."""
        return Error(f"{self._format_option(name)}.", remedy, self.entries[name][1])

    def _get_text(self, name: str, expected: str) -> str:
        return self.entries[name][0] if name in self else ""

    def _create_value_error(self, name: str, expected: str) -> Error:
        cause = f"{self._format_option(name)}; expected {expected}."
        return Error(cause, "Correct the value.", self.entries[name][1])

    def _format_option(self, name: str) -> str:
        """Spells `name` as its source does: with dashes in a file, with underscores in Python."""
        text, location = self.entries[name]
        spelling = f"--{name}" if location else name.replace("-", "_")
        return f"{spelling} is {format_value(text, 200)}"


def _normalize_name(name: str) -> str:
    return name.lower().replace("_", "-")
