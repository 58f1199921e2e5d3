"""The state that decoding keeps for one stream."""

from nnet3c.asr.model import RecognizerModel, StreamConfig
from nnet3c.asr.result_builder import UtteranceContext, build_partial_words, format_text
from nnet3c.asr.results import Transcript, Word
from nnet3c.decoder.beam_search import BeamSearch
from nnet3c.errors import Error
from nnet3c.features.frame_stream import FrameStream
from nnet3c.features.network_inputs import ChunkLayout, NetworkInputs
from nnet3c.lm.grammar_fst import Grammar


class UtteranceDecoder:
    """The search of a stream, its position in the stream, and the results not yet returned."""

    def __init__(
        self,
        model: RecognizerModel,
        config: StreamConfig,
        grammar: Grammar,
        start_seconds: float = 0.0,
    ) -> None:
        self.model = model
        self.search = BeamSearch(model.search_space, grammar, config.beams, config.detector)
        self.first_row = 0
        """The stream's row at which the current utterance starts. Times derive from this integer,
        so they accumulate no rounding error."""
        self.audio_seconds = 0.0
        """The duration of the audio that has entered the pipeline. Times are clamped to it."""
        self.transcript = Transcript()
        self.error: Error | None = None
        self._options, self._start_seconds = config.options, start_seconds

    def create_context(self) -> UtteranceContext:
        has_phrases = self.search.grammar is not self.model.decoding_graph.grammar
        return UtteranceContext(
            self._options, has_phrases, self._start_seconds, self.first_row, self.audio_seconds
        )

    def get_partial_text(self) -> str:
        labels = self.search.best_path.get_words().tolist()
        return format_text(self.model, labels, self.create_context().has_phrases)

    def get_partial_words(self) -> list[Word]:
        path = self.search.best_path
        if not len(labels := path.get_words()):
            return []
        arrays = path.get_transition_ids(), labels.copy(), path.get_word_rows().copy()
        return build_partial_words(self.model, self.create_context(), *arrays)

    def discard_utterance(self) -> None:
        self.first_row += self.search.row_count
        self.search.reset()


class FeatureDecoder(UtteranceDecoder):
    """Adds the stages before the search: CMVN, i-vectors and the network."""

    def __init__(
        self,
        model: RecognizerModel,
        config: StreamConfig,
        grammar: Grammar,
        max_frame_count: int,
        start_seconds: float = 0.0,
    ) -> None:
        """A step has at most `max_frame_count` frames."""
        super().__init__(model, config, grammar, start_seconds)
        front_end, network = model.front_end, model.acoustic_model
        layout = ChunkLayout(
            network.frames_per_chunk, network.right_context, network.frame_subsampling_factor
        )
        self.inputs = NetworkInputs(
            front_end.cmvn,
            front_end.extractor,
            max_frame_count,
            layout,
            config.is_ivector_silence,
            config.options.silence_weight,
        )
        self.network_stream = network.stream()


class AudioDecoder(FeatureDecoder):
    """Adds feature extraction."""

    def __init__(
        self,
        model: RecognizerModel,
        config: StreamConfig,
        grammar: Grammar,
        frame_stream: FrameStream,
        start_seconds: float,
    ) -> None:
        super().__init__(model, config, grammar, frame_stream.max_frame_count, start_seconds)
        self.frame_stream = frame_stream
        self.pending_step_count = 0
        """The number of complete steps of audio that are queued in `frame_stream`."""

    def count_state_bytes(self) -> int:
        stages = self.frame_stream, self.inputs, self.search
        network_bytes = self.model.acoustic_model.state_bytes
        return network_bytes + sum(stage.count_state_bytes() for stage in stages)
