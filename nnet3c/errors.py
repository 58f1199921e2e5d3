"""The exceptions that invalid input raises, and helpers for their messages."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """An invalid model, file or argument, with its cause, a remedy and its location (`where`)."""

    def __init__(self, cause: str, remedy: str = "", where: str = "") -> None:
        super().__init__(cause, remedy, where)
        self.cause, self.remedy, self.where = cause, remedy, where

    def __str__(self) -> str:
        summary = f"{self.where}: {self.cause}" if self.where else self.cause
        return f"{summary}\n{self.remedy}" if self.remedy else summary


class UsageError(Error):
    """An unknown command-line option. The exit status is 2, as for the parser's errors."""


class RandomWeightsWarning(UserWarning):
    """A network was loaded from a config, so its weights are random and untrained."""


@contextmanager
def add_error_context(location: object, remedy: str = "") -> Iterator[None]:
    """Prefixes `location` to that of any Error in the block, and converts an OSError to an Error.

    `remedy` is used for an Error that has none.
    """
    try:
        yield
    except Error as error:
        full_location = ": ".join(part for part in (str(location), error.where) if part)
        raise Error(error.cause, error.remedy or remedy, full_location) from None
    except BrokenPipeError:  # The owner of the pipe decides whether this is an error.
        raise
    except OSError as error:
        cause = f"{error.strerror or error}."
        raise Error(cause, "Check the path and its permissions.", str(location)) from None


def format_value(text: object, max_length: int = 60) -> str:
    """Returns `text` quoted and escaped for a message, truncated to `max_length` characters."""
    text = str(text)
    return repr(text if len(text) <= max_length else text[:max_length] + "...")


def create_mismatch_error(
    first_path: object, first_description: str, second_path: object, second_description: str
) -> Error:
    """Returns the error for two files of a model that contradict each other."""
    cause = f"{first_path} {first_description}, but {second_path} {second_description}."
    return Error(cause, "These files do not belong together. Take both from one model.")
