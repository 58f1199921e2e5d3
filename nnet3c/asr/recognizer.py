"""`Recognizer`, the public interface to speech recognition."""

import io
import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from numbers import Real
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.asr.config import validate_settings
from nnet3c.asr.model import RecognizerModel
from nnet3c.asr.results import Result, Transcript
from nnet3c.asr.scheduler import Scheduler
from nnet3c.asr.stream import RecognitionStream, StreamError, finish_streams, push_streams
from nnet3c.asr.stream_decoder import AudioDecoder, FeatureDecoder, UtteranceDecoder
from nnet3c.decoder.decoding_graph import DecodingGraph
from nnet3c.errors import Error, add_error_context
from nnet3c.features.frame_stream import STEP_SECONDS
from nnet3c.formats.audio import Audio, Samples, has_header, open_audio, spool_to_file
from nnet3c.formats.model_directory import ModelDirectory
from nnet3c.lm.grammar_fst import Grammar
from nnet3c.lm.phrase_grammar import build_phrase_grammar, validate_phrases
from nnet3c.loading import validate_path
from nnet3c.pickling import ConstructorCall, Picklable
from nnet3c.runtime.inputs import Utterance
from nnet3c.runtime.model import BackendName
from nnet3c.runtime.precision import Precision
from nnet3c.validation import to_numeric_array

type FilePath = str | os.PathLike[str]

PHRASE_CACHE_SIZE = 8


class Recognizer(Picklable):
    """A loaded model directory. Threads may share a recognizer, each with its own streams.

    `settings` are the keyword options of `nnet3c.asr.config.DecoderConfig`. Assumed options and
    unused files are logged as warnings. Unpickling loads the model directory again.
    """

    def __init__(
        self,
        folder: FilePath,
        graph: FilePath | None = None,
        phrases: Sequence[str] | None = None,
        *,
        backend: BackendName = "auto",
        precision: Precision = "float32",
        threads: int = 1,
        **settings: Any,
    ) -> None:
        with add_error_context("Recognizer(folder, graph, phrases)"):
            directory_path = validate_path(folder)
            graph_path = None if graph is None else validate_path(graph)
        settings = validate_settings(settings)
        directory = ModelDirectory.from_path(directory_path)
        shared = RecognizerModel(directory, graph_path, settings, backend, precision, threads)
        self.model = shared.acoustic_model
        self.front_end = shared.front_end
        self._recognizer_model = shared
        self.scheduler = Scheduler(shared, threads)
        self._offline_config = shared.create_stream_config({"endpointing": False})
        default_phrases = None if phrases is None else validate_phrases(phrases)
        self._get_grammar = _GrammarCache(shared.decoding_graph, default_phrases).get_grammar
        self._arguments = (
            os.path.abspath(directory.path),
            graph_path and os.path.abspath(graph_path),
            default_phrases,
        )
        self._keywords: dict[str, Any] = settings | {
            "backend": backend,
            "precision": precision,
            "threads": threads,
        }
        self._load_kernels(has_features=directory.find_feature_files() is not None)

    def stream(
        self,
        sample_rate: float | None = None,
        *,
        phrases: Sequence[str] | None = None,
        start: float = 0.0,
        **settings: Any,
    ) -> RecognitionStream:
        """Returns a new stream, with no speaker adaptation yet. Times begin at `start` seconds.

        `settings` override the recognizer's options of stream scope.
        """
        if sample_rate is None:
            sample_rate = self.front_end.get_feature_options().sample_rate
        model = self._recognizer_model
        config = model.create_stream_config(validate_settings(settings, "stream"))
        grammar = self._get_grammar(phrases)
        frame_stream = self.front_end.create_frame_stream(sample_rate)
        decoder = AudioDecoder(model, config, grammar, frame_stream, _validate_start(start))
        return RecognitionStream(self.scheduler, decoder, self._get_grammar)

    def push(
        self, streams: Sequence[RecognitionStream], audio: Sequence[Samples]
    ) -> list[Transcript]:
        """Pushes `audio[i]` to `streams[i]`, and returns the utterances that end in each.

        If any argument is invalid, no stream changes. A stream whose decoding fails raises
        nothing: it gives the utterances that ended before the failure, and its `error` is set.
        """
        return push_streams(self.scheduler, _to_list("streams", streams), _to_list("audio", audio))

    def finish(self, streams: Sequence[RecognitionStream]) -> list[Transcript]:
        """Ends `streams`, and returns the remaining utterances of each. Errors are as in `push`."""
        return finish_streams(self.scheduler, _to_list("streams", streams))

    def transcribe(
        self,
        audio: FilePath | IO[bytes] | Samples,
        sample_rate: float | None = None,
        *,
        phrases: Sequence[str] | None = None,
    ) -> Transcript:
        """Returns all utterances in `audio`: a path, a binary file, a file's bytes, or samples."""
        if isinstance(audio, str | os.PathLike):
            with add_error_context(audio), open_audio(Path(audio)) as source:
                return Transcript(self.iterate_results(source, phrases=phrases))
        if isinstance(audio, bytes | bytearray | memoryview) and has_header(audio):
            audio = io.BytesIO(audio)
        if hasattr(audio, "read"):
            if isinstance(audio, io.TextIOBase):
                cause = "`audio` is a file in text mode; expected binary mode."
                raise Error(cause, 'Open it with the mode "rb".')
            with spool_to_file(cast(IO[bytes], audio)) as file, open_audio(file) as source:
                return Transcript(self.iterate_results(source, phrases=phrases))
        stream = self.stream(sample_rate, phrases=phrases)
        return Transcript([*stream.push(audio), *stream.finish()])

    def iterate_results(
        self,
        audio: Audio,
        *,
        phrases: Sequence[str] | None = None,
        report_progress: Callable[[float], None] = lambda _: None,
    ) -> Iterator[Result]:
        """Yields each utterance of `audio` when it ends, and reports the fraction decoded."""
        stream = self.stream(audio.rate, phrases=phrases, start=audio.start)
        sample_count = 0
        try:
            for block in audio.blocks:
                yield from stream.push(block)
                sample_count += len(block)
                report_progress(sample_count / audio.sample_count)
            yield from stream.finish()
        except StreamError as error:
            yield from error.transcript
            raise

    def decode(self, utterance: Utterance, *, phrases: Sequence[str] | None = None) -> Transcript:
        """Decodes the features in `utterance`, without endpoint rules.

        If `utterance` has i-vectors, its features go to the network unchanged. Otherwise they are
        treated as raw features, and get the model's online CMVN and i-vectors.
        """
        if not isinstance(utterance, Utterance):
            cause = f"`utterance` has type {type(utterance).__name__}; expected an Utterance."
            raise Error(cause, "Pass nnet3c.Utterance(features).")
        model, config = self._recognizer_model, self._offline_config
        grammar, frame_seconds = self._get_grammar(phrases), self.front_end.frame_seconds
        frames = _validate_features(utterance.frames, self.model.input_dim)
        decoder: UtteranceDecoder
        if utterance.ivector is None and utterance.online_ivectors is None:
            step_size = max(round(STEP_SECONDS / frame_seconds), 1)
            decoder = FeatureDecoder(model, config, grammar, step_size)
            decoder.audio_seconds = len(frames) * frame_seconds
            self.scheduler.decode_features(decoder, frames, step_size)
        else:
            decoder = UtteranceDecoder(model, config, grammar)
            decoder.audio_seconds = len(frames) * frame_seconds
            self.scheduler.decode_scores(decoder, self.model.run_many([utterance])[0])
        if decoder.error:
            raise decoder.error
        return decoder.transcript

    def iterate_word_table(self) -> Iterator[tuple[int, bytes]]:
        """Returns the `(label, word)` pairs of the symbol table that the lattices use."""
        return self._recognizer_model.decoding_graph.words.items()

    def _get_constructor_call(self) -> ConstructorCall:
        return partial(type(self), **self._keywords), self._arguments

    def _load_kernels(self, has_features: bool) -> None:
        """Decodes a few frames, so that no stream waits for a kernel to be loaded or compiled."""
        if has_features:
            options = self.front_end.get_feature_options()
            self.transcribe(np.zeros(options.sample_rate // 10, np.int16))
        elif not self.model.needs_ivector:
            self.decode(Utterance(np.zeros((1, self.model.input_dim), np.float32)))


class _GrammarCache:
    """The default grammar, and those of the most recent phrase lists."""

    def __init__(self, graph: DecodingGraph, default_phrases: tuple[str, ...] | None) -> None:
        self._build_grammar = lru_cache(PHRASE_CACHE_SIZE)(partial(build_phrase_grammar, graph))
        has_phrases = default_phrases is not None
        self._default = self._build_grammar(default_phrases) if has_phrases else graph.grammar

    def get_grammar(self, phrases: Sequence[str] | None) -> Grammar:
        return self._default if phrases is None else self._build_grammar(validate_phrases(phrases))


def _to_list[Element](name: str, value: Sequence[Element]) -> list[Element]:
    if not np.iterable(value):
        cause = f"`{name}` has type {type(value).__name__}; expected a list."
        raise Error(cause, "For a single stream, use stream.push(samples) or stream.finish().")
    return list(value)


def _validate_start(start: object) -> float:
    if not (isinstance(start, Real) and math.isfinite(start)):
        raise Error(f"`start` is {start!r}; expected a finite number of seconds.")
    return float(start)


def _validate_features(features: object, input_dim: int) -> Floats:
    frames = to_numeric_array(features, "The feature matrix")
    if frames.shape[1:] != (input_dim,):
        cause = f"The feature matrix has shape {frames.shape}; expected (frames, {input_dim})."
        raise Error(cause, "Compute the features with the model's configuration.")
    if not np.isfinite(frames).all():
        cause = "The feature matrix contains NaN or infinity; expected finite values."
        raise Error(cause, "Check the program that computed the features.")
    return frames
