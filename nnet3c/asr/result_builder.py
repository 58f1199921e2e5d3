"""Converts lattices to results, and best paths to partial results."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Ints
from nnet3c.asr.config import DecoderConfig
from nnet3c.asr.model import RecognizerModel
from nnet3c.asr.results import Alternative, Phone, Result, Word
from nnet3c.lattice.decode import DecodedLattice, LatticeRequest, decode_lattices
from nnet3c.lattice.lattice import Lattice, create_linear_lattice
from nnet3c.lattice.pruned_lattice import PrunedLattice
from nnet3c.lattice.word_align import align_path

type _TimedLabel = tuple[int, float, float, float]
"""(label, start row, end row, confidence)."""


class UtteranceContext(NamedTuple):
    """The settings of an utterance's stream, and the position of the utterance in it."""

    options: DecoderConfig
    has_phrases: bool
    """With a phrase grammar, consecutive unknown words are merged into one."""
    start_seconds: float
    """The time of the stream's start in the recording."""
    first_row: int
    """The stream's row at which the utterance starts."""
    audio_seconds: float
    """The duration of the stream's audio so far. Times are clamped to it."""


def build_results(
    model: RecognizerModel, lattices: Sequence[PrunedLattice], contexts: Sequence[UtteranceContext]
) -> list[Result]:
    """Returns the result of each of `lattices`."""
    requests = [
        LatticeRequest(pruned, options.lm_scale, options.alternatives, options.mbr, options.phones)
        for pruned, (options, *_) in zip(lattices, contexts, strict=True)
    ]
    decoded_lattices = decode_lattices(requests, model.phones.handle)
    return [
        _UtteranceConverter(model, context).create_result(decoded)
        for context, decoded in zip(contexts, decoded_lattices)
    ]


def build_partial_words(
    model: RecognizerModel,
    context: UtteranceContext,
    transition_ids: Ints,
    labels: Ints,
    label_rows: Ints | None = None,
) -> list[Word]:
    """Returns the words of a best path, which outputs `labels[i]` after `label_rows[i]` rows."""
    if label_rows is None:
        label_rows = np.linspace(0, len(transition_ids), len(labels), endpoint=False, dtype=int)
    arcs = align_path(
        create_linear_lattice(labels, label_rows, len(transition_ids)),
        np.ascontiguousarray(transition_ids, np.int32),
        model.phones.handle.state.boundary_types,
    )
    spans = arcs[["word", "start_frame", "end_frame"]].tolist()
    timed_labels = [(word, start, end, 1.0) for word, start, end in spans]
    return _UtteranceConverter(model, context).create_words(timed_labels)


def format_text(model: RecognizerModel, labels: Iterable[int], has_phrases: bool) -> str:
    """Joins the words of `labels`, without epsilons or repeats of a phrase list's unknown word."""
    graph = model.decoding_graph
    return " ".join(
        graph.words.get_symbol(label)
        for previous, label in pairwise([0, *filter(None, labels)])
        if not (has_phrases and label == previous == graph.unknown_word_id)
    )


class _UtteranceConverter:
    """Converts the labels and rows of one utterance to symbols and seconds."""

    def __init__(self, model: RecognizerModel, context: UtteranceContext) -> None:
        self._model = model
        self._context = context
        self._row_seconds = model.row_seconds
        self._unknown_label = model.decoding_graph.unknown_word_id if context.has_phrases else None
        self._word_cache: dict[_TimedLabel, Word] = {}
        """Alternatives share most of their words."""

    def create_result(self, decoded: DecodedLattice) -> Result:
        lattice = Lattice(decoded.arcs, decoded.transition_ids, self._model.acoustic_scale)
        return Result(
            self._to_seconds(0),
            self._to_seconds(int(decoded.arcs[-1]["end_frame"])),
            self.create_words(decoded.words.tolist()),
            [self._create_phone(*phone[:3]) for phone in decoded.phones.tolist()],
            self._create_alternatives(decoded),
            lattice if self._context.options.lattices else None,
        )

    def create_words(self, timed_labels: Iterable[_TimedLabel]) -> list[Word]:
        """Skips epsilons, and merges consecutive unknown words of a phrase list."""
        words: list[Word] = []
        for timed_label in timed_labels:
            if label := timed_label[0]:
                word = self._word_cache.get(timed_label) or self._create_word(timed_label)
                if label == self._unknown_label and words and words[-1].word == word.word:
                    words[-1] = words[-1]._replace(end=word.end)
                else:
                    words.append(word)
        return words

    def _create_word(self, timed_label: _TimedLabel) -> Word:
        label, start_row, end_row, confidence = timed_label
        word = self._word_cache[timed_label] = Word(
            self._model.decoding_graph.words.get_symbol(label),
            self._to_seconds(start_row),
            self._to_seconds(end_row),
            round(confidence, 6),
        )
        return word

    def _create_phone(self, label: int, start_row: float, end_row: float) -> Phone:
        symbol = self._model.phones.symbols.get_symbol(label)
        return Phone(symbol, self._to_seconds(start_row), self._to_seconds(end_row))

    def _create_alternatives(self, decoded: DecodedLattice) -> list[Alternative]:
        """Returns the best path of each text. Texts can repeat after unknown words are merged."""
        alternatives: dict[str, Alternative] = {}
        bounds = pairwise(decoded.alternative_offsets.tolist())
        for cost, (start, end) in zip(decoded.alternative_costs.tolist(), bounds):
            words = self.create_words(decoded.alternative_words[start:end].tolist())
            text = " ".join(word.word for word in words)
            alternatives.setdefault(text, Alternative(text, round(cost, 4), words))
        return list(alternatives.values())

    def _to_seconds(self, row: float) -> float:
        context = self._context
        stream_seconds = min((context.first_row + row) * self._row_seconds, context.audio_seconds)
        return round(context.start_seconds + stream_seconds, 6)
