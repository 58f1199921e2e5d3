"""Transcripts as text, JSON lines, CTM and subtitles."""

import html
import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Literal, Protocol, get_args

from nnet3c.formats.kaldi.wav_scp import Recording

# A plain assignment, because Typer and `get_args` need the runtime object.
TranscriptFormat = Literal["text", "jsonl", "ctm", "srt", "vtt"]
SUBTITLE_FORMATS = ("srt", "vtt")
MAX_LINE_LENGTH = 42
MAX_CUE_LINE_COUNT = 2
MAX_CUE_SECONDS = 7.0
MAX_PAUSE_SECONDS = 1.0
"""A longer pause between two words starts a new subtitle cue."""


class Interval(Protocol):
    """Times in seconds from the start of the recording."""

    @property
    def start(self) -> float: ...
    @property
    def end(self) -> float: ...


class Word(Interval, Protocol):
    @property
    def word(self) -> str: ...
    @property
    def confidence(self) -> float: ...


class Record(Protocol):
    """A named tuple, which is written as a JSON object."""

    def _asdict(self) -> dict[str, object]: ...


class Alternative(Record, Protocol):
    @property
    def words(self) -> Sequence[Word]: ...


class Result(Interval, Protocol):
    """The recognition result of one utterance."""

    @property
    def words(self) -> Sequence[Word]: ...
    @property
    def phones(self) -> Sequence[Record]: ...
    @property
    def alternatives(self) -> Sequence[Alternative]: ...


def infer_format(name: str) -> TranscriptFormat:
    """Returns the format that the suffix of the file `name` denotes, or "text"."""
    formats_by_suffix: dict[str, TranscriptFormat] = {
        f".{output_format}": output_format for output_format in get_args(TranscriptFormat)
    }
    formats_by_suffix[".json"] = "jsonl"
    return formats_by_suffix.get(Path(name).suffix.lower(), "text")


def convert_to_dict(results: Sequence[Result]) -> dict[str, Any]:
    """Returns `text` and `words`, with `phones` and `utterances` if `results` have that data."""
    words = _collect_words(results)
    entry: dict[str, Any] = {
        "text": " ".join(word.word for word in words),
        "words": _convert_words(words),
    }
    if phones := [phone._asdict() for result in results for phone in result.phones]:
        entry["phones"] = phones
    if any(result.alternatives for result in results):
        entry["utterances"] = [_convert_utterance(result) for result in results]
    return entry


def _convert_words(words: Iterable[Word]) -> list[dict[str, object]]:
    return [
        {"word": word.word, "start": word.start, "end": word.end, "conf": word.confidence}
        for word in words
    ]


def _convert_utterance(result: Result) -> dict[str, object]:
    alternatives = [
        alternative._asdict() | {"words": _convert_words(alternative.words)}
        for alternative in result.alternatives
    ]
    return {"start": result.start, "end": result.end, "alternatives": alternatives}


class TranscriptWriter:
    def __init__(
        self,
        stream: IO[bytes],
        output_format: TranscriptFormat,
        has_key_prefix: bool,
        per_utterance: bool,
        existing_lines: Iterable[bytes] = (),
    ) -> None:
        """If `has_key_prefix`, each line of text starts with the recording's key.

        `existing_lines` are already in `stream`: subtitles continue their header and numbering.
        """
        self._stream = stream
        self._output_format = output_format
        self._has_key_prefix = has_key_prefix
        self._per_utterance = per_utterance
        self._cue_count = 0
        is_empty = True
        for line in existing_lines if output_format in SUBTITLE_FORMATS else ():
            is_empty = False
            if b" --> " in line:
                self._cue_count += 1
        if output_format == "vtt" and is_empty:
            stream.write(b"WEBVTT\n\n")

    def write(self, recording: Recording, results: Sequence[Result]) -> None:
        formatters = {"text": self._format_text, "jsonl": self._format_json, "ctm": _format_ctm}
        format_lines = formatters.get(self._output_format, self._format_cues)
        groups = [results]
        if self._per_utterance or self._output_format in SUBTITLE_FORMATS:
            groups = [[result] for result in results if result.words]
        # Kaldi's keys are bytes. JSON must be UTF-8, and represents other bytes as escapes.
        errors = "backslashreplace" if self._output_format == "jsonl" else "surrogateescape"
        for group in groups:
            self._stream.writelines(
                f"{line}\n".encode(errors=errors) for line in format_lines(recording, group)
            )
        self._stream.flush()

    def _format_text(self, recording: Recording, results: Sequence[Result]) -> Iterator[str]:
        prefix = [recording.key] if self._has_key_prefix else []
        yield " ".join([*prefix, *(word.word for word in _collect_words(results))])

    def _format_json(self, recording: Recording, results: Sequence[Result]) -> Iterator[str]:
        entry: dict[str, object] = {"file": recording.name}
        if recording.parent_key:
            entry["recording"] = recording.parent_key
        yield json.dumps(entry | convert_to_dict(results), ensure_ascii=False)

    def _format_cues(self, _: Recording, results: Sequence[Result]) -> Iterator[str]:
        decimal_separator = "," if self._output_format == "srt" else "."
        for words in _group_into_cues(_collect_words(results)):
            self._cue_count += 1
            start = round(1000 * words[0].start)
            end = max(round(1000 * words[-1].end), start + 1)
            timestamps = (_format_timestamp(time, decimal_separator) for time in (start, end))
            yield str(self._cue_count)
            yield " --> ".join(timestamps)
            # Players parse <UNK> as a tag, and some parse {\ as a style override.
            yield from (
                html.escape(line, False).replace("{\\", "{\u2060\\") for line in _wrap_words(words)
            )
            yield ""


def _collect_words(results: Iterable[Result]) -> list[Word]:
    return [word for result in results for word in result.words]


def _format_ctm(recording: Recording, results: Sequence[Result]) -> Iterator[str]:
    prefix = f"{recording.parent_key or recording.key} {(recording.channel or 0) + 1}"
    for word in _collect_words(results):
        duration = round(word.end, 2) - round(word.start, 2)
        yield f"{prefix} {word.start:.2f} {duration:.2f} {word.word} {word.confidence:.2f}"


def _wrap_words(words: list[Word]) -> list[str]:
    text = " ".join(word.word for word in words)
    return textwrap.wrap(text, MAX_LINE_LENGTH, break_long_words=False, break_on_hyphens=False)


def _group_into_cues(words: list[Word]) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        if cue and (
            word.start - cue[-1].end > MAX_PAUSE_SECONDS
            or word.end - cue[0].start > MAX_CUE_SECONDS
            or len(_wrap_words([*cue, word])) > MAX_CUE_LINE_COUNT
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _format_timestamp(milliseconds: int, decimal_separator: str) -> str:
    seconds, remainder = divmod(milliseconds, 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_separator}{remainder:03}"
