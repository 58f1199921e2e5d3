"""Kaldi's lists of audio: wav.scp and segments."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.kaldi.specifiers import list_referenced_paths, read_input_bytes
from nnet3c.formats.text import parse_keyed_lines, parse_numbered_lines

AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".bwf", ".rf64", ".w64", ".aif", ".aifc", ".aiff", ".au", ".snd", ".caf"),
    *(".sph", ".nist", ".voc", ".vox", ".flac", ".ape", ".shn", ".tta", ".wv", ".dsf"),
    *(".mp2", ".mp3", ".mpga", ".aac", ".m4a", ".m4b", ".ac3", ".eac3", ".dts", ".wma", ".ra"),
    *(".ogg", ".oga", ".opus", ".spx", ".mka", ".weba", ".amr", ".awb", ".gsm", ".g722", ".dss"),
    *(".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".ogv", ".avi", ".asf", ".wmv"),
    *(".flv", ".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".mxf", ".rm"),
)
_ARCHIVE_ENTRY = re.compile(r"(.+):([0-9]{1,18})")
_MAX_SECONDS = 1e9

type _KeyedLine = tuple[str, str, str]
"""(location, key, value)"""


@dataclass(frozen=True, slots=True)
class Recording:
    """An audio file, or a segment of one."""

    key: str
    """The key in Kaldi's tables, which has no white space."""
    name: str
    """The name in messages and results: the path, or the key for an entry of a table."""
    source: str
    location: str = ""
    """The file and line of the wav.scp entry. Only the source of an entry can be a command."""
    parent_key: str = ""
    """For a segment, the key of the recording that contains it."""
    start: float = 0.0
    end: float | None = None
    channel: int | None = None
    error: Error | None = None
    """The error of an invalid line of `segments`. Opening the recording raises it."""

    @property
    def identity(self) -> str:
        return f"{self.source} {self.start} {self.end}"

    @property
    def is_command(self) -> bool:
        return bool(self.location) and self.source.endswith("|")

    def split_offset(self) -> tuple[str, int | None]:
        """Returns the path in `source`, and the offset if wav.scp lists it as ARCHIVE:OFFSET."""
        entry = _ARCHIVE_ENTRY.fullmatch(self.source) if self.location else None
        return (entry[1], int(entry[2])) if entry else (self.source, None)


def list_recording_paths(recordings: Sequence[Recording]) -> list[str]:
    """Returns the paths that reading `recordings` may open, including that of their wav.scp."""
    script_paths = {recording.location.rpartition(":")[0] for recording in recordings}
    audio_paths = {recording.split_offset()[0] for recording in recordings}
    return list_referenced_paths(script_paths | audio_paths)


def is_wav_scp(filename: str) -> bool:
    """Distinguishes audio from feature script files by `filename`, or else by the first entry."""
    if filename.lower().endswith("wav.scp"):
        return True
    if not (filename.lower().endswith(".scp") and os.path.isfile(filename)):
        return False
    _, _, first_source = next(parse_keyed_lines(read_input_bytes(filename), filename), ("", "", ""))
    if entry := _ARCHIVE_ENTRY.fullmatch(first_source):
        return _has_wav_header(entry[1], int(entry[2]))
    return any(word.endswith(AUDIO_SUFFIXES) for word in first_source.lower().split())


def _has_wav_header(archive: str, offset: int) -> bool:
    if not os.path.isfile(archive):
        return False
    with add_error_context(archive), open(archive, "rb") as file:
        file.seek(min(offset, os.path.getsize(archive)))
        return file.read(4) == b"RIFF"


def read_wav_scp(wav_scp: str, segments: str | None) -> list[Recording]:
    """Returns a recording for each line of `segments`, or for each line of `wav_scp` if None."""
    lines = list(parse_keyed_lines(read_input_bytes(wav_scp), wav_scp))
    _check_keys(lines, wav_scp)
    recordings = {key: Recording(key, key, source, location) for location, key, source in lines}
    if segments is None:
        return list(recordings.values())
    return _read_segments(segments, recordings, wav_scp)


def _read_segments(
    filename: str, recordings: Mapping[str, Recording], wav_scp: str
) -> list[Recording]:
    """Returns a recording for each line. An invalid line sets its `error` instead of raising."""
    lines = []
    for location, line in parse_numbered_lines(read_input_bytes(filename), filename):
        key = line.split()[0]
        lines.append((location, key, line.removeprefix(key).lstrip()))
    _check_keys(lines, filename)
    segments = []
    for location, key, fields in lines:
        try:
            with add_error_context(location):
                segments.append(_parse_segment(key, fields, recordings, wav_scp))
        except Error as error:
            segments.append(Recording(key, key, "", location, error=error))
    return segments


def _parse_segment(
    key: str, fields: str, recordings: Mapping[str, Recording], wav_scp: str
) -> Recording:
    """Parses `fields`, the rest of the line after `key`: RECORDING START END [CHANNEL]."""
    recording_key, *numbers = fields.split() or [""]
    try:
        start, end = map(float, numbers[:2])
        channels = [int(number) for number in numbers[2:]]
    except ValueError:
        start = end = math.nan
        channels = []
    is_valid_range = 0 <= start < _MAX_SECONDS and (start < end < _MAX_SECONDS or end == -1)
    if not is_valid_range or len(channels) > 1:
        raise Error(
            f"The segment is {format_value(fields)}; "
            "expected a recording with a start and a later end.",
            "Write: KEY RECORDING START END, in seconds such as 1.5. An END of -1 is the end.",
        )
    if recording_key not in recordings:
        remedy = "Use the segments file that belongs to this wav.scp."
        raise Error(f"The recording {format_value(recording_key)} is not in {wav_scp}.", remedy)
    return replace(
        recordings[recording_key],
        key=key,
        name=key,
        parent_key=recording_key,
        start=start,
        end=None if end < 0 else end,
        channel=channels[0] if channels else None,
    )


def _check_keys(lines: list[_KeyedLine], filename: str) -> None:
    """Raises if `lines` is empty or a key repeats."""
    first_locations: dict[str, str] = {}
    for location, key, _ in lines:
        if first_locations.setdefault(key, location) != location:
            cause = f"The key {format_value(key)} is also at {first_locations[key]}."
            raise Error(cause, "Use a unique key on each line.", location)
    if not lines:
        raise Error("The file has no entries.", "Write a key and its value on each line.", filename)
