"""Resolves a command's input arguments to recordings: files, directories or a wav.scp."""

import logging
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.kaldi.specifiers import is_table_specifier, split_specifier
from nnet3c.formats.kaldi.wav_scp import AUDIO_SUFFIXES, Recording, is_wav_scp, read_wav_scp


def find_recordings(
    arguments: Sequence[str], wav_scp: str | None, segments: str | None, channel: int | None
) -> list[Recording] | None:
    """Returns the recordings that `arguments` or `wav_scp` name, or None for a feature table."""
    _check_arguments(arguments, wav_scp)
    is_table = any(map(is_table_specifier, arguments))
    if is_table:
        _, filename = split_specifier(arguments[0])
        wav_scp = filename if is_wav_scp(filename) else None
    if wav_scp:
        if segments is None:
            _warn_of_unused_segments(wav_scp)
        recordings = read_wav_scp(wav_scp, segments)
    elif segments:
        cause = f"--segments is {format_value(segments)}, but the input is not a wav.scp."
        raise Error(cause, "Specify the wav.scp that lists the segments' recordings.")
    else:
        recordings = [] if is_table else _create_file_recordings(arguments)
    if channel is None:
        return recordings or None
    if not recordings or list(arguments) == ["-"]:
        cause = f"--channel applies only to audio files; the input is {format_value(arguments[0])}."
        raise Error(cause, "Remove --channel.")
    return [replace(recording, channel=channel) for recording in recordings]


def _check_arguments(arguments: Sequence[str], wav_scp: str | None) -> None:
    """Raises unless there is exactly one input, or all inputs are audio files or directories."""
    remedy = "Specify audio files, or one wav.scp, or one table of features, or -."
    inputs = [wav_scp, *arguments] if wav_scp else arguments
    if not inputs:
        raise Error("No input is given.", remedy)
    exclusive_inputs = [
        name for name in inputs if name in ("-", wav_scp) or is_table_specifier(name)
    ]
    if exclusive_inputs and len(inputs) > 1:
        cause = f"The input {format_value(exclusive_inputs[0])} cannot be mixed with other inputs."
        raise Error(cause, remedy)


def _warn_of_unused_segments(wav_scp: str) -> None:
    path = Path(wav_scp).parent / "segments"
    if path.is_file():
        option = f"--segments {shlex.quote(str(path))}"
        logging.getLogger("nnet3c").warning(f"Using whole recordings. To split them, add {option}")


def _create_file_recordings(arguments: Sequence[str]) -> list[Recording]:
    paths = [path for argument in arguments for path in _list_media_files(argument)]
    keys = _choose_keys(list(dict.fromkeys(paths)))
    return [Recording(keys[path], path, path) for path in paths]


def _list_media_files(name: str) -> list[str]:
    """Returns the sorted media files in the directory `name`, or [`name`] for a file."""
    if name == "-" or not os.path.isdir(name):
        return [name]
    with add_error_context(name):
        paths = [
            entry.path
            for entry in os.scandir(name)
            # macOS writes a hidden ._x.wav of metadata beside x.wav.
            if entry.name.lower().endswith(AUDIO_SUFFIXES)
            and not (entry.name.startswith(".") or entry.is_dir())
        ]
    if not paths:
        remedy = "Specify the files, or their directory: subdirectories are not searched."
        raise Error("The directory has no file with an audio or video suffix.", remedy, name)
    return sorted(paths)


def _choose_keys(names: Sequence[str]) -> dict[str, str]:
    """Returns, for each of `names`, its first candidate key that no other name shares."""
    candidates = {name: _list_candidate_keys(Path(name)) for name in names}
    use_counts = Counter(key for keys in candidates.values() for key in set(keys))
    chosen_keys = {}
    for name, keys in candidates.items():
        unique_keys = (key for key in keys if use_counts[key] == 1)
        numbered_keys = (key for n in count(1) if not use_counts[key := f"{keys[0]}-{n}"])
        chosen_keys[name] = next(chain(unique_keys, numbered_keys))
        use_counts[chosen_keys[name]] = 1
    return chosen_keys


def _list_candidate_keys(path: Path) -> list[str]:
    """Returns, for x/y/a.wav: a, a.wav, y-a, y-a.wav, x-y-a, x-y-a.wav, with _ for spaces."""
    directories = [part for part in path.parent.parts if part not in (path.anchor, "..")]
    return [
        "_".join("-".join([*directories[index:], leaf]).split()) or "_"
        for index in range(len(directories), -1, -1)
        for leaf in (path.stem, path.name)
    ]
