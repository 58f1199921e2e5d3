"""Typed getters for named options, shared by config lines and option files."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from nnet3c.errors import Error

MAX_INTEGER = 2**31 - 1


class OptionValues(ABC):
    """Each getter returns `default`, unless that is None, if the option `name` is absent."""

    MIN_INTEGER: ClassVar[int]
    """The default lower bound of integers."""
    ALLOWS_INFINITY: ClassVar[bool]

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def _get_text(self, name: str, expected: str) -> str:
        """Returns the unparsed value of `name`. `expected` describes a valid value, for errors."""

    @abstractmethod
    def _create_value_error(self, name: str, expected: str) -> Error: ...

    def get_string(self, name: str, default: str | None = None) -> str:
        return self._parse_value(name, default, str, "a value")

    def get_boolean(self, name: str, default: bool | None = None) -> bool:
        return self._parse_value(name, default, parse_boolean, "true or false")

    def get_float(
        self,
        name: str,
        default: float | None = None,
        minimum: float = -math.inf,
        maximum: float = math.inf,
    ) -> float:
        def parse_float(text: str) -> float:
            value = float(text)
            if not minimum <= value <= maximum or (math.isinf(value) and not self.ALLOWS_INFINITY):
                raise ValueError(text)
            return value

        expected = "a number" if self.ALLOWS_INFINITY else "a finite number"
        if math.isfinite(minimum):
            expected += f" from {minimum:,.10g} to {maximum:,.10g}"
        return float(self._parse_value(name, default, parse_float, expected))

    def get_integer(
        self,
        name: str,
        default: int | None = None,
        minimum: int | None = None,
        maximum: int = MAX_INTEGER,
    ) -> int:
        lower_bound = self.MIN_INTEGER if minimum is None else minimum
        expected = f"an integer from {lower_bound:,} to {maximum:,}"
        return self._parse_value(
            name, default, lambda text: _parse_integer(text, lower_bound, maximum), expected
        )

    def get_integers(self, name: str) -> list[int]:
        """Parses a list that is separated by commas, colons or semicolons."""

        def parse_list(text: str) -> list[int]:
            items = (item for item in re.split("[,:;]", text) if item.strip())
            return [_parse_integer(item, self.MIN_INTEGER, MAX_INTEGER) for item in items]

        return self._parse_value(name, None, parse_list, "a list of integers, such as 1,2,3")

    def _parse_value[T](
        self, name: str, default: T | None, parse: Callable[[str], T], expected: str
    ) -> T:
        if name not in self and default is not None:
            return default
        try:
            return parse(self._get_text(name, expected))
        except ValueError:
            raise self._create_value_error(name, expected) from None


def parse_boolean(text: str) -> bool:
    """Parses Kaldi's spellings of true and false. Raises ValueError for any other."""
    spelling = text.strip().lower()
    if spelling not in ("true", "t", "1", "false", "f", "0"):
        raise ValueError(text)
    return spelling in ("true", "t", "1")


def _parse_integer(text: str, minimum: int, maximum: int) -> int:
    value = int(text)
    if not minimum <= value <= maximum:
        raise ValueError(text)
    return value
