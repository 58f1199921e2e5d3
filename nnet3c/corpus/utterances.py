"""Joins tables of features and of i-vectors into utterances, with an error for each invalid one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.corpus.journal import SkipPredicate
from nnet3c.corpus.script_commands import create_input_table
from nnet3c.errors import Error, format_value
from nnet3c.formats.kaldi.specifiers import read_input_bytes, split_specifier
from nnet3c.formats.kaldi.tables import InputTable, RandomAccessTable
from nnet3c.formats.text import parse_keyed_lines
from nnet3c.runtime.inputs import Utterance
from nnet3c.runtime.model import Model


@dataclass
class FeatureTables:
    """A feature table and the i-vector tables that belong to it."""

    features: InputTable
    ivectors: InputTable | None = None
    online_ivectors: InputTable | None = None
    online_ivector_period: int = 0
    utt2spk: str | None = None

    def __post_init__(self) -> None:
        if self.ivectors and self.online_ivectors:
            raise Error("Both --ivectors and --online-ivectors are given.", "Remove one of them.")
        if self.online_ivectors and self.online_ivector_period < 1:
            remedy = (
                "Specify the value in the i-vector directory's ivector_period file, usually 10."
            )
            cause = (
                f"--online-ivector-period is {self.online_ivector_period}; "
                "expected at least 1 with --online-ivectors."
            )
            raise Error(cause, remedy)
        if self.utt2spk and not self.ivectors:
            raise Error("--utt2spk requires --ivectors.", "Add --ivectors, or remove --utt2spk.")
        if self.utt2spk:  # Kaldi takes it as a table, but it is a text file in either spelling.
            _, self.utt2spk = split_specifier(self.utt2spk)

    @classmethod
    def from_specifiers(
        cls,
        features: str,
        ivectors: str | None,
        online_ivectors: str | None,
        online_ivector_period: int,
        utt2spk: str | None,
        allow_commands: bool,
    ) -> Self:
        utterance_table, online_table = (
            create_input_table(name, allow_commands) if name else None
            for name in (ivectors, online_ivectors)
        )
        return cls(
            create_input_table(features, allow_commands),
            utterance_table,
            online_table,
            online_ivector_period,
            utt2spk or None,
        )

    def list_files(self) -> list[str]:
        tables = filter(None, (self.features, self.ivectors, self.online_ivectors))
        return [
            *(name for table in tables for name in table.list_input_paths()),
            self.utt2spk or "",
        ]

    def read_utterances(
        self, model: Model, should_skip: SkipPredicate, has_extractor: bool = False
    ) -> Iterator[tuple[str, Utterance | Error]]:
        """Returns each key that `should_skip` does not exclude, with its utterance or its error.

        An error that applies to all utterances is raised by this call, before iteration.
        """
        table = self.ivectors or self.online_ivectors
        _check_ivector_source(model, table is not None, has_extractor)
        speakers = _read_speakers(self.utt2spk) if self.utt2spk else None
        lookup = RandomAccessTable(table, retain_entries=speakers is not None) if table else None

        def read_entries() -> Iterator[tuple[str, Utterance | Error]]:
            for key, fetch_frames in self.features:
                ivector_key = key if speakers is None else speakers.get(key)
                # A corrupt archive raises here and ends the run: later entries are unreadable.
                fetch_ivector = lookup.find_entry(ivector_key) if lookup and ivector_key else None
                if should_skip(
                    key, *(entry.identity for entry in (fetch_frames, fetch_ivector) if entry)
                ):
                    continue
                try:
                    if table and not fetch_ivector:
                        raise self._create_missing_ivector_error(table, ivector_key)
                    yield key, self._read_utterance(model, fetch_frames, fetch_ivector)
                except Error as error:
                    yield key, error

        return read_entries()

    def _create_missing_ivector_error(self, table: InputTable, ivector_key: str | None) -> Error:
        if ivector_key:
            cause = f"{table.filename} has no i-vector for {format_value(ivector_key)}."
        else:
            cause = f"{self.utt2spk} has no speaker for this key."
        return Error(cause, "Use the files that were created with these features.")

    def _read_utterance(
        self,
        model: Model,
        fetch_frames: Callable[[], Floats],
        fetch_ivector: Callable[[], Floats] | None,
    ) -> Utterance:
        remedy = "Use the feature settings that the model was trained with (often mfcc_hires.conf)."
        frames = _validate_matrix(fetch_frames(), "frames", model.input_dim, remedy)
        if fetch_ivector is None:
            return Utterance(frames)
        remedy = "Use the i-vector extractor that the model was trained with."
        ivectors = _validate_matrix(
            np.atleast_2d(fetch_ivector()), "i-vectors", model.ivector_dim, remedy
        )
        if self.online_ivectors:
            return Utterance(frames, None, ivectors, self.online_ivector_period)
        if len(ivectors) > 1:
            cause = f"--ivectors has {len(ivectors)} i-vectors for this key; expected 1."
            raise Error(cause, "Specify a matrix of i-vectors as --online-ivectors.")
        return Utterance(frames, ivectors[0])


def _check_ivector_source(model: Model, has_table: bool, has_extractor: bool) -> None:
    if has_table and not model.ivector_dim:
        cause = "I-vectors are given, but the network takes none."
        raise Error(cause, "Remove --ivectors and --online-ivectors.")
    if model.needs_ivector and not (has_table or has_extractor):
        cause = f"The network needs i-vectors of {model.ivector_dim} values, and none are given."
        raise Error(cause, "Specify --ivectors, or --online-ivectors with --online-ivector-period.")


def _validate_matrix(rows: Floats, row_name: str, dim: int, remedy: str) -> Floats:
    if rows.size == 0:
        raise Error(f"The table entry has no {row_name}.", "Check the utterance's audio.")
    if rows.ndim != 2:
        cause = f"The {row_name} have shape {rows.shape}; expected a matrix with {dim} columns."
        raise Error(cause, remedy)
    if rows.shape[1] != dim:
        cause = f"The {row_name} have {rows.shape[1]} values each, but the network takes {dim}."
        raise Error(cause, remedy)
    if not (is_finite := np.isfinite(rows)).all():
        row_index = is_finite.all(axis=1).argmin()
        cause = f"The {row_name} contain NaN or infinity, first in row {row_index}."
        raise Error(cause, "Recompute the table entry.")
    return rows


def _read_speakers(name: str) -> dict[str, str]:
    speakers: dict[str, str] = {}
    for location, key, speaker in parse_keyed_lines(read_input_bytes(name), name):
        if len(speaker.split()) > 1 or speakers.setdefault(key, speaker) != speaker:
            remedy = "Specify utt2spk, which has one utterance and its speaker on each line."
            raise Error(f"{format_value(key)} has more than one speaker.", remedy, location)
    return speakers
