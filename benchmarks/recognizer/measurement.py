"""The input and the result of a benchmark row."""

from pathlib import Path
from typing import NamedTuple

from nnet3c import Recognizer


class Workload(NamedTuple):
    speech_directory: Path
    precision: str
    max_clip_count: int | None
    stream_seconds: float

    def list_clips(self, language: str) -> list[Path]:
        return sorted((self.speech_directory / language).glob("*.flac"))[: self.max_clip_count]

    def load_recognizer(self, model_directory: Path, thread_count: int = 1) -> Recognizer:
        return Recognizer(model_directory, precision=self.precision, threads=thread_count)


class Measurement(NamedTuple):
    """A value, and its target as either `minimum` or `maximum`, if it has one."""

    name: str
    value: float
    template: str
    minimum: float | None = None
    maximum: float | None = None
    details: str = ""

    def format_cells(self) -> tuple[str, ...]:
        target = status = ""
        if self.minimum is not None:
            target = f"at least {self.template.format(self.minimum)}"
            status = "met" if self.value >= self.minimum else "**missed**"
        elif self.maximum is not None:
            target = f"at most {self.template.format(self.maximum)}"
            status = "met" if self.value <= self.maximum else "**missed**"
        return self.name, self.template.format(self.value), target, status, self.details
