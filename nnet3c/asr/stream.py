"""One streaming recognition, and batched calls on several of them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from nnet3c.arrays import Floats
from nnet3c.asr.results import Transcript, Word
from nnet3c.asr.scheduler import Scheduler
from nnet3c.asr.stream_decoder import AudioDecoder
from nnet3c.errors import Error, add_error_context
from nnet3c.features.frame_stream import validate_samples
from nnet3c.formats.audio import Samples
from nnet3c.jit import logger
from nnet3c.lm.grammar_fst import Grammar
from nnet3c.runtime.locking import hold_locks

type GrammarProvider = Callable[[Sequence[str] | None], Grammar]
"""Returns the grammar of a phrase list or, for None, the recognizer's default grammar."""
_REOPEN_REMEDY = "Open another with recognizer.stream()."


class StreamError(Error):
    """Decoding failed in a stream, which is closed."""

    def __init__(self, cause: str, remedy: str = "", where: str = "") -> None:
        super().__init__(cause, remedy, where)
        self.transcript = Transcript()
        """The utterances that ended before the failure, and that no call has returned."""


class RecognitionStream:
    """Created by `Recognizer.stream`. Calls from several threads run one after another."""

    def __init__(
        self, scheduler: Scheduler, decoder: AudioDecoder, get_grammar: GrammarProvider
    ) -> None:
        self.error: StreamError | None = None
        """The failure that closed the stream, if any."""
        self._scheduler, self._get_grammar = scheduler, get_grammar
        self._decoder: AudioDecoder | None = decoder
        self._lock = threading.RLock()
        """Kernels use the decoder's arrays without the GIL, and another call may free them."""

    def push(self, samples: Samples) -> Transcript:
        """Decodes any number of `samples`, and returns the utterances that end within them.

        Bytes are 16-bit little-endian PCM. Floats range from -1 to 1, and integers over their type.
        """
        block = samples if type(samples) is bytes else validate_samples(samples)
        with self._lock:
            decoder = self._get_decoder()
            _push_blocks(self._scheduler, [self], [decoder], [block])
            return self._take_transcript_or_raise(decoder)

    def partial(self) -> str:
        """Returns the best hypothesis for the unfinished utterance. Later audio may change it."""
        with self._lock:
            return self._decoder.get_partial_text() if self._decoder else ""

    def get_partial_words(self) -> list[Word]:
        """Returns the words of `partial`, with their times and a confidence of 1."""
        with self._lock:
            return self._decoder.get_partial_words() if self._decoder else []

    def end_utterance(self) -> Transcript:
        """Ends the current utterance at the last decoded frame, and returns it.

        Audio that is not decoded yet starts the next utterance. Speaker adaptation is kept.
        """
        with self._lock:
            decoder = self._get_decoder()
            self._scheduler.end_utterance(decoder)
            return self._take_transcript_or_raise(decoder)

    def reset(self) -> None:
        """Like `end_utterance`, but discards the utterance."""
        with self._lock:
            self._get_decoder().discard_utterance()

    def set_phrases(self, phrases: Sequence[str] | None) -> Transcript:
        """Returns `end_utterance()`, and limits the following utterances to `phrases`.

        None restores the recognizer's default. If `phrases` is invalid, the stream is unchanged.
        """
        grammar = self._get_grammar(phrases)
        with self._lock:
            transcript = self.end_utterance()
            self._get_decoder().search.reset(grammar)
            return transcript

    def finish(self) -> Transcript:
        """Ends the stream, and returns the remaining utterances."""
        with self._lock:
            decoder = self._get_decoder()
            self._decoder = None  # An interrupted flush cannot be resumed.
            self._scheduler.finish_streams([decoder])
            return self._take_transcript_or_raise(decoder)

    def count_state_bytes(self) -> int:
        """Returns the size of the arrays that belong to this stream alone."""
        return decoder.count_state_bytes() if (decoder := self._decoder) else 0

    def __reduce__(self) -> str:
        raise TypeError("A stream cannot be copied or pickled: its state is in its recognizer.")

    def _get_decoder(self) -> AudioDecoder:
        if self.error:
            raise StreamError(self.error.cause, self.error.remedy, self.error.where)
        if self._decoder is None:
            raise _create_finished_error()
        return self._decoder

    def _take_transcript_or_raise(self, decoder: AudioDecoder) -> Transcript:
        (transcript,) = _take_transcripts([self], [decoder])
        if self.error:
            self.error.transcript = transcript
            raise self.error
        return transcript


def _create_finished_error(location: str = "") -> Error:
    return Error("The stream has finished.", _REOPEN_REMEDY, location)


def push_streams(
    scheduler: Scheduler, streams: Sequence[RecognitionStream], audio: Sequence[Samples]
) -> list[Transcript]:
    """Pushes `audio[i]` to `streams[i]`, and returns the utterances that end in each."""
    _validate_streams(scheduler, streams)
    if len(audio) != len(streams):
        cause = f"`audio` has length {len(audio)}; expected {len(streams)}, as `streams` has."
        raise Error(cause, "Pass one array or bytes object for each stream.")
    blocks = []
    try:
        for samples in audio:
            blocks.append(samples if type(samples) is bytes else validate_samples(samples))
    except Error:
        with add_error_context(f"stream {len(blocks)}"):
            raise
    with _lock_decoders(streams) as decoders:
        _push_blocks(scheduler, streams, decoders, blocks)
        _log_failures(decoders)
        return _take_transcripts(streams, decoders)


def _push_blocks(
    scheduler: Scheduler,
    streams: Sequence[RecognitionStream],
    decoders: Sequence[AudioDecoder | None],
    blocks: Sequence[Floats | bytes],
) -> None:
    """An exception such as KeyboardInterrupt can leave a step half done, so it fails `streams`."""
    try:
        for decoder, block in zip(decoders, blocks):
            if decoder:
                decoder.pending_step_count = decoder.frame_stream.push_samples(block)
        scheduler.run_pending_steps(list(filter(None, decoders)))
    except BaseException as exception:
        cause = f"A push to the stream was interrupted by {type(exception).__name__}."
        for decoder in filter(None, decoders):
            decoder.error = decoder.error or Error(cause, _REOPEN_REMEDY)
        for stream, transcript in zip(streams, _take_transcripts(streams, decoders)):
            if stream.error:
                stream.error.transcript += transcript
        raise


def finish_streams(scheduler: Scheduler, streams: Sequence[RecognitionStream]) -> list[Transcript]:
    """Ends `streams`, and returns the remaining utterances of each."""
    _validate_streams(scheduler, streams)
    with _lock_decoders(streams) as decoders:
        for stream in streams:
            stream._decoder = None
        scheduler.finish_streams(list(filter(None, decoders)))
        _log_failures(decoders)
        return _take_transcripts(streams, decoders)


def _validate_streams(scheduler: Scheduler, streams: Sequence[RecognitionStream]) -> None:
    first_indexes: dict[RecognitionStream, int] = {}
    for index, stream in enumerate(streams):
        if not isinstance(stream, RecognitionStream) or stream._scheduler is not scheduler:
            cause = f"`streams[{index}]` is not a stream of this recognizer."
            raise Error(cause, "Create it with recognizer.stream().")
        if stream in first_indexes:
            cause = (
                f"`streams[{first_indexes[stream]}]` and `streams[{index}]` are the same stream."
            )
            raise Error(cause, "Pass each stream once.")
        first_indexes[stream] = index


@contextmanager
def _lock_decoders(streams: Sequence[RecognitionStream]) -> Iterator[list[AudioDecoder | None]]:
    """Yields each stream's decoder, or None if it has failed. Raises if a stream has finished."""
    with hold_locks([stream._lock for stream in streams]):
        for index, stream in enumerate(streams):
            if not (stream._decoder or stream.error):
                raise _create_finished_error(f"stream {index}")
        yield [stream._decoder for stream in streams]


def _take_transcripts(
    streams: Sequence[RecognitionStream], decoders: Sequence[AudioDecoder | None]
) -> list[Transcript]:
    """Returns the utterances not yet returned, and closes the streams that have ended or failed."""
    transcripts = []
    for stream, decoder in zip(streams, decoders):
        transcript = Transcript()
        if decoder:
            transcript, decoder.transcript = decoder.transcript, transcript
            if error := decoder.error:
                stream.error = StreamError(error.cause, error.remedy, error.where)
                stream._decoder = None
            if stream._decoder is None:
                decoder.network_stream.close()
        transcripts.append(transcript)
    return transcripts


def _log_failures(decoders: Sequence[AudioDecoder | None]) -> None:
    for index, decoder in enumerate(decoders):
        if decoder and decoder.error:
            logger.warning(f"Stream {index} of the batch failed and is closed: {decoder.error}")
