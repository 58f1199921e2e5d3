"""Runs a model over a table of utterances or over audio, and writes a table of outputs."""

import math
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.compiler.streaming import StreamOptions
from nnet3c.corpus.compute_inputs import AudioInputs, ComputeInputs
from nnet3c.corpus.journal import Journal
from nnet3c.corpus.statistics import RunStatistics
from nnet3c.corpus.workers import Workers
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.kaldi.tables import OutputTable
from nnet3c.formats.kaldi.wav_scp import Recording
from nnet3c.formats.model_directory import ModelDirectory
from nnet3c.network import Network
from nnet3c.runtime.inputs import Utterance
from nnet3c.runtime.model import ExecutionOptions
from nnet3c.runtime.reference import CheckedModel

BATCH_BYTES = 8 * 1024 * 1024
"""The output size per thread at which a batch of short utterances is complete."""
MAX_BATCH_SIZE = 64

type UtteranceBatch = list[tuple[str, Utterance]]


class UtteranceOutput(NamedTuple):
    key: str
    frame_count: int
    blocks: Iterable[Floats]


type Delivery = Literal["array", "lazy", "spooled"]
"""How a long utterance's rows reach the writer: as one array, which Ray can send; computed as they
are written, in the writer's thread; or computed by a job into a temporary file."""


class _SpooledRows:
    """Output rows buffered in a temporary file until the writer reads them."""

    def __init__(self, blocks: Iterable[Floats]) -> None:
        with add_error_context("the temporary file of computed rows"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._close = weakref.finalize(self, self._file.close)
            self._shapes = []
            for block in blocks:
                self._file.write(np.ascontiguousarray(block, np.float32))
                self._shapes.append(block.shape)
            self._file.seek(0)

    def __iter__(self) -> Iterator[Floats]:
        for shape in self._shapes:
            yield np.frombuffer(self._file.read(4 * math.prod(shape)), np.float32).reshape(shape)
        self._close()


class BatchRunner:
    """Computes the output rows of a batch of utterances."""

    def __init__(
        self,
        network: Network,
        options: StreamOptions,
        execution_options: ExecutionOptions,
        check: bool,
    ) -> None:
        self.checked_model = CheckedModel(network, options, execution_options) if check else None
        self.model = (
            self.checked_model.model
            if self.checked_model
            else execution_options.compile_model(network, options)
        )

    def __call__(
        self, batch: UtteranceBatch, delivery: Delivery = "array"
    ) -> list[UtteranceOutput]:
        outputs = self._compute_rows(batch, delivery)
        return [
            UtteranceOutput(key, _count_frames(utterance), blocks)
            for (key, utterance), blocks in zip(batch, outputs)
        ]

    def _compute_rows(self, batch: UtteranceBatch, delivery: Delivery) -> list[Iterable[Floats]]:
        """Returns the blocks of output rows for each utterance of `batch`."""
        if self.checked_model:
            outputs: list[Iterable[Floats]] = []
            for key, utterance in batch:
                with add_error_context(f"utterance {format_value(key)}"):
                    outputs.append([self.checked_model.run(utterance)])
            return outputs
        utterances = [utterance for _, utterance in batch]
        if len(utterances) == 1:
            if delivery == "lazy":
                return [self.model.run_in_pieces(utterances[0])]
            if delivery == "spooled" and self._is_long(utterances[0]):
                return [_SpooledRows(self.model.run_in_pieces(utterances[0]))]
        return [[rows] for rows in self.model.run_many(utterances)]

    def _is_long(self, utterance: Utterance) -> bool:
        row_count = self.model.row_count(_count_frames(utterance))
        return 4 * row_count * self.model.output_dim > BATCH_BYTES


class AudioRunner:
    """Computes the output rows of a recording, or returns its error."""

    def __init__(
        self,
        model_directory: ModelDirectory,
        network: Network,
        allow_commands: bool,
        runner_factory: Callable[[], BatchRunner],
    ) -> None:
        from nnet3c.corpus.audio import AudioReader  # noqa: PLC0415 - loads soxr
        from nnet3c.features.pipeline import FrontEnd  # noqa: PLC0415 - loads Numba

        self._runner = runner_factory()
        self._front_end = FrontEnd(model_directory, network)
        self._front_end.get_feature_options()
        self.reader = AudioReader(allow_commands)

    def __call__(
        self, recording: Recording, delivery: Delivery = "array"
    ) -> UtteranceOutput | Error:
        try:
            with self.reader.open(recording) as audio:
                utterance = self._front_end.compute_utterance(audio)
                if not _count_frames(utterance):
                    raise Error("The audio is shorter than one frame.", "Check the recording.")
        except Error as error:
            return error
        return self._runner([(recording.key, utterance)], delivery)[0]


class Computation:
    """Runs a network on `workers`, reports invalid utterances, and writes the others in order."""

    def __init__(
        self,
        network: Network,
        options: StreamOptions,
        execution_options: ExecutionOptions,
        workers: Workers,
        check: bool,
    ) -> None:
        self._workers = workers
        self._thread_count = execution_options.threads
        self._delivery: Delivery = "lazy" if workers.is_serial else "spooled"
        driver_options = replace(
            execution_options, backend=workers.get_driver_backend(execution_options.backend)
        )
        self.runner = BatchRunner(network, options, driver_options, check and not workers.ray)
        if len(inputs := self.runner.model.input_dims) > 1:
            cause = f"compute supplies one input, but this network takes {', '.join(inputs)}."
            raise Error(cause, "Use the Python API or, for a WaveNet, nnet3c generate.")
        # The network is sent to Ray's nodes, so feature input needs no shared file system.
        remote_factory = partial(BatchRunner, network, options, execution_options, check)
        self._runner_factory: Callable[[], BatchRunner] = (
            remote_factory if workers.ray else lambda: self.runner
        )

    def compute_outputs(
        self,
        inputs: ComputeInputs,
        network: Network,
        journal: Journal,
        report_error: Callable[[Error], None],
    ) -> Iterator[UtteranceOutput]:
        """Returns a lazy iterator over the outputs that `journal` has not yet recorded."""
        source = inputs.source
        if isinstance(source, AudioInputs):
            recordings = (
                recording
                for recording in source.recordings
                if not journal.should_skip(recording.key, recording.identity, recording.source)
            )
            return self._compute_from_audio(
                recordings, report_error, source.model_directory, network, source.allow_commands
            )
        utterances = source.read_utterances(self.runner.model, journal.should_skip)
        is_live = not Path(source.features.filename).is_file()
        return self._compute_from_features(utterances, report_error, is_live)

    def _compute_from_features(
        self,
        utterances: Iterable[tuple[str, Utterance | Error]],
        report_error: Callable[[Error], None],
        is_live: bool,
    ) -> Iterator[UtteranceOutput]:
        """Yields the outputs of `utterances`. If `is_live`, no utterance waits for a batch."""
        model = self.runner.model
        max_row_count = 0 if is_live else BATCH_BYTES * self._thread_count / (4 * model.output_dim)
        valid_utterances = _filter_valid_utterances(utterances, report_error)
        batches = _group_into_batches(
            valid_utterances, max_row_count * model.frame_subsampling_factor
        )
        worker = partial(self.runner, delivery=self._delivery)
        for _, outputs in self._workers.map(worker, self._runner_factory, batches):
            yield from outputs

    def _compute_from_audio(
        self,
        recordings: Iterable[Recording],
        report_error: Callable[[Error], None],
        model_directory: ModelDirectory,
        network: Network,
        allow_commands: bool,
    ) -> Iterator[UtteranceOutput]:
        """Yields the outputs of `recordings`. The workers also compute features and i-vectors."""
        audio_runner_factory = partial(AudioRunner, model_directory, network, allow_commands)
        runner = audio_runner_factory(lambda: self.runner)
        worker = partial(runner, delivery=self._delivery)
        worker_factory = partial(audio_runner_factory, self._runner_factory)
        with closing(runner.reader):
            for _, output in self._workers.map(worker, worker_factory, recordings):
                if isinstance(output, Error):
                    report_error(output)
                else:
                    yield output

    def write_table(
        self,
        outputs: Iterable[UtteranceOutput],
        table: OutputTable,
        journal: Journal,
        statistics: RunStatistics,
    ) -> None:
        model = self.runner.model
        with journal.track_run(), table.open(journal.open) as write_matrix:
            for key, frame_count, blocks in outputs:
                write_matrix(key, (model.row_count(frame_count), model.output_dim), blocks)
                journal.record_item(key)
                statistics.record_success(frame_count)
            statistics.check_not_empty("utterance")
            journal.check_failures(statistics.failure_count)


def _filter_valid_utterances(
    utterances: Iterable[tuple[str, Utterance | Error]], report_error: Callable[[Error], None]
) -> Iterator[tuple[str, Utterance]]:
    for key, utterance in utterances:
        if isinstance(utterance, Error):
            location = ": ".join(filter(None, (f"utterance {format_value(key)}", utterance.where)))
            report_error(Error(utterance.cause, utterance.remedy, location))
        else:
            yield key, utterance


def _count_frames(utterance: Utterance) -> int:
    return len(np.asarray(utterance.frames))


def _group_into_batches(
    entries: Iterator[tuple[str, Utterance]], max_frame_count: float
) -> Iterator[UtteranceBatch]:
    """Groups `entries` into batches of about `max_frame_count` frames.

    An utterance of `max_frame_count` frames or more is a batch of one.
    """
    batch: UtteranceBatch = []
    frame_count = 0
    try:
        for entry in entries:
            if batch and _count_frames(entry[1]) >= max_frame_count:
                yield batch
                batch = []
            batch.append(entry)
            frame_count += _count_frames(entry[1])
            if frame_count >= max_frame_count or len(batch) == MAX_BATCH_SIZE:
                yield batch
                batch, frame_count = [], 0
    except Error:
        if batch:  # The utterances before the read error are still written.
            yield batch
        raise
    if batch:
        yield batch
