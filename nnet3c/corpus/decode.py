"""Decodes the items of a corpus: recordings, their segments, or the entries of a feature table."""

import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nnet3c.asr.recognizer import Recognizer
from nnet3c.asr.results import Transcript
from nnet3c.asr.stream import StreamError
from nnet3c.corpus.audio import AudioReader
from nnet3c.corpus.journal import SkipPredicate
from nnet3c.corpus.utterances import FeatureTables
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.audio import open_audio_stream
from nnet3c.formats.kaldi.wav_scp import Recording
from nnet3c.runtime.inputs import Utterance


class DecodeItem(NamedTuple):
    recording: Recording
    features: Utterance | Error | None = None
    """The entry of a feature table, or None if the item is audio."""


def create_items(
    inputs: list[Recording] | FeatureTables, recognizer: Recognizer, should_skip: SkipPredicate
) -> Iterator[DecodeItem]:
    """Returns the items of `inputs` that `should_skip` does not exclude.

    An error that applies to all items is raised by this call, before iteration.
    """
    if isinstance(inputs, list):
        recognizer.front_end.get_feature_options()
        return (
            DecodeItem(recording)
            for recording in inputs
            if not should_skip(recording.name, recording.identity, recording.source)
        )
    entries = inputs.read_utterances(
        recognizer.model, should_skip, recognizer.front_end.extractor is not None
    )
    return (
        DecodeItem(Recording(key, key, inputs.features.filename), entry) for key, entry in entries
    )


class DecodeWorker:
    """Decodes an item, and returns its transcript or its error. Thread-safe."""

    def __init__(self, recognizer: Recognizer, allow_commands: bool) -> None:
        self._recognizer, self._reader = recognizer, AudioReader(allow_commands)

    def __call__(
        self,
        item: DecodeItem,
        report_progress: Callable[[float], None] = lambda _: None,
        transcript: Transcript | None = None,
    ) -> Transcript | Error:
        """Calls `report_progress` with the decoded fraction of the recording.

        Utterances are appended to `transcript` as they end, so that an interrupt preserves them.
        """
        transcript = Transcript() if transcript is None else transcript
        try:
            if item.features is None:
                with self._reader.open(item.recording) as audio:
                    for result in self._recognizer.iterate_results(
                        audio, report_progress=report_progress
                    ):
                        transcript.append(result)
                return transcript
            with add_error_context(f"utterance {format_value(item.recording.key)}"):
                if isinstance(item.features, Error):
                    raise item.features
                return self._recognizer.decode(item.features)
        except Error as error:
            return error

    def close(self) -> None:
        self._reader.close()


def create_remote_worker(
    load_recognizer: Callable[[], Recognizer], allow_commands: bool
) -> DecodeWorker:
    return DecodeWorker(load_recognizer(), allow_commands)


def decode_pipe(
    recognizer: Recognizer,
    pipe: io.BufferedIOBase,
    raw_sample_rate: int | None,
    replaces_file: bool,
) -> Iterator[Transcript | str]:
    """Yields each utterance from `pipe` as it ends, and the partial text whenever it changes.

    `raw_sample_rate` applies to headerless audio. If `replaces_file`, empty input is an error,
    because the process that writes to the pipe may have failed.
    """
    sample_rate = (
        recognizer.front_end.get_feature_options().sample_rate
        if raw_sample_rate is None
        else raw_sample_rate
    )
    with add_error_context("standard input"), open_audio_stream(pipe, sample_rate) as audio:
        stream = recognizer.stream(audio.rate)
        partial_text = ""
        sample_count = 0
        try:
            for block in audio.blocks:
                sample_count += len(block)
                yield stream.push(block)
                if (new_text := stream.partial()) != partial_text:
                    partial_text = new_text
                    yield partial_text
        except StreamError as error:
            yield error.transcript
            raise
        except Error:
            yield stream.finish()  # The words before the read error are valid results.
            raise
    if replaces_file and not sample_count:
        cause = "Standard input has no audio, so the earlier result was kept."
        raise Error(cause, "Check the command that writes to the pipe.")
    yield stream.finish()
