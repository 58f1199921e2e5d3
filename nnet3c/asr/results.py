"""Recognition results. Times are in seconds from the start of the recording."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from nnet3c.formats.transcripts import convert_to_dict
from nnet3c.lattice.lattice import Lattice


class Word(NamedTuple):
    word: str
    start: float
    end: float
    confidence: float
    """The posterior probability, in the lattice, of this word at this position."""


class Phone(NamedTuple):
    phone: str
    start: float
    end: float


class _TextAndCost(NamedTuple):
    text: str
    cost: float
    """The path's negative log score. Only differences within one utterance are meaningful."""


class Alternative(_TextAndCost):
    """The pair `(text, cost)`. `words` is an attribute, but not an element of the tuple."""

    words: Sequence[Word] = ()
    """The words of this path, with its own times."""

    def __new__(cls, text: str, cost: float, words: Iterable[Word] = ()) -> Self:
        alternative = super().__new__(cls, text, cost)
        alternative.words = list(words)
        return alternative


@dataclass(frozen=True, slots=True)
class Result:
    """One utterance. `start` is the previous utterance's `end`; a long pause has no words."""

    start: float
    end: float
    words: list[Word]
    phones: list[Phone]
    alternatives: list[Alternative]
    lattice: Lattice | None

    @property
    def text(self) -> str:
        return " ".join(word.word for word in self.words)


class Transcript(list[Result]):
    """A list of utterances. `words` and `text` concatenate those of all utterances."""

    @property
    def words(self) -> list[Word]:
        return [word for result in self for word in result.words]

    @property
    def text(self) -> str:
        return " ".join(word.word for word in self.words)

    def to_dict(self) -> dict[str, Any]:
        """Returns the data of a `jsonl` line, without `file`, as types that `json` can write."""
        return convert_to_dict(self)
