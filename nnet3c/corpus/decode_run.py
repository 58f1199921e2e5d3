"""Runs a decoding job over files, a feature table or standard input, and writes its results."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from functools import partial

from nnet3c.asr.recognizer import Recognizer
from nnet3c.asr.results import Result, Transcript
from nnet3c.atomic_file import get_file_size
from nnet3c.corpus.decode import (
    DecodeItem,
    DecodeWorker,
    create_items,
    create_remote_worker,
    decode_pipe,
)
from nnet3c.corpus.destinations import ResultWriter
from nnet3c.corpus.signals import SignalHandler, SignalInterrupt
from nnet3c.corpus.standard_input import open_standard_input
from nnet3c.corpus.statistics import RunStatistics
from nnet3c.corpus.utterances import FeatureTables
from nnet3c.corpus.workers import Workers
from nnet3c.errors import Error
from nnet3c.formats.kaldi.wav_scp import Recording

type ProgressFactory = Callable[
    [str, int | None, bool], AbstractContextManager[Callable[..., None]]
]
"""Takes a unit name, a total and whether to display, and opens a callback for the count done."""


def count_items(source: list[Recording] | FeatureTables) -> int | None:
    """Returns None for a table whose length is unknown until it has been read."""
    return len(source) if isinstance(source, list) else source.features.entry_count


@dataclass
class CorpusRun:
    """Decodes files or a table, and writes the results in input order."""

    recognizer: Recognizer
    load_recognizer: Callable[[], Recognizer]
    workers: Workers
    allow_commands: bool
    writer: ResultWriter
    signals: SignalHandler
    open_progress: ProgressFactory
    unfinished_items: dict[int, tuple[DecodeItem, Transcript]] = field(default_factory=dict)
    """The items in progress, by `id`, each with its finished utterances."""

    def decode_source(self, source: list[Recording] | FeatureTables) -> RunStatistics:
        item_count, destinations = count_items(source), self.writer.destinations
        # A bar that shares the terminal with the results must be erased before each result.
        uses_stdout = destinations.output == "-" and not destinations.output_directory
        shares_terminal = uses_stdout and sys.stdout.isatty()
        has_item_bars = self.workers.is_serial and (shares_terminal or item_count == 1)
        has_total_bar = not (has_item_bars or shares_terminal)
        try:
            with (
                self.open_progress("inputs", item_count, has_total_bar) as update_progress,
                closing(self._decode_items(source, has_item_bars)) as outcomes,
            ):
                statistics = RunStatistics(update_progress, self.writer.journal.completed_count)
                for item, outcome in outcomes:
                    if item_count == 1 and isinstance(outcome, Error):
                        raise outcome
                    self._write_outcome(item, outcome, statistics)
        except SignalInterrupt:
            self._write_unfinished_items()
            raise
        statistics.check_not_empty("input")
        self.writer.journal.check_failures(statistics.failure_count)
        return statistics

    def _decode_items(
        self, source: list[Recording] | FeatureTables, has_item_bars: bool
    ) -> Generator[tuple[DecodeItem, Transcript | Error]]:

        def decode_item(item: DecodeItem) -> Transcript | Error:
            transcript = Transcript()
            self.unfinished_items[id(item)] = item, transcript
            with self.open_progress("percent", 100, has_item_bars) as update_progress:

                def report_progress(fraction: float) -> None:
                    self.signals.raise_if_signalled()
                    update_progress(int(100 * fraction))

                return worker(item, report_progress, transcript)

        items = create_items(source, self.recognizer, self.writer.journal.should_skip)
        worker_factory = partial(create_remote_worker, self.load_recognizer, self.allow_commands)
        with closing(DecodeWorker(self.recognizer, self.allow_commands)) as worker:
            yield from self.workers.map(decode_item, worker_factory, items)

    def _write_outcome(
        self, item: DecodeItem, outcome: Transcript | Error, statistics: RunStatistics
    ) -> None:
        self.signals.raise_if_signalled()  # The signal may have caused an error or a short read.
        with self.signals.defer_signals():
            self.unfinished_items.pop(id(item), None)
            if isinstance(outcome, Error):
                statistics.record_failure(outcome)
                return
            self.writer.write_results(item.recording, outcome)
            self.writer.journal.record_item(item.recording.name)
            statistics.record_success(outcome[-1].end - outcome[0].start if outcome else 0)

    def _write_unfinished_items(self) -> None:
        for item, transcript in list(self.unfinished_items.values()):
            if results := list(transcript):  # A copy, because its thread may still be running.
                self.writer.write_results(item.recording, results, is_complete=False)


def decode_standard_input(
    recognizer: Recognizer,
    recording: Recording,
    sample_rate: int | None,
    writer: ResultWriter,
    signals: SignalHandler,
    show_partial_text: Callable[[str], None],
) -> None:
    """Decodes until end of file or a signal, either of which is a normal end."""

    destinations = writer.destinations
    item_files = [str(destinations.get_path(recording))] if destinations.output_directory else []
    replaces_file = any(map(get_file_size, [*writer.journal.output_files, *item_files]))
    events = decode_pipe(recognizer, open_standard_input(signals), sample_rate, replaces_file)
    transcripts = _show_partial_texts(events, show_partial_text)
    is_line_per_utterance = destinations.per_utterance or destinations.output_format not in (
        "text",
        "jsonl",
    )
    if is_line_per_utterance and not (destinations.output_directory or destinations.lattices):
        for transcript in transcripts:
            writer.write_results(recording, transcript)
        return
    results: list[Result] = []
    try:
        for transcript in transcripts:
            results += transcript
    except BaseException:
        if results:
            writer.write_results(recording, results, is_complete=False)
        raise
    writer.write_results(recording, results)


def _show_partial_texts(
    events: Iterable[Transcript | str], show_partial_text: Callable[[str], None]
) -> Iterator[Transcript]:
    """Shows the strings among `events`, and yields the transcripts that are not empty."""
    for event in events:
        if isinstance(event, str):
            show_partial_text(event)
        elif event:
            show_partial_text("")
            yield event
    show_partial_text("")
