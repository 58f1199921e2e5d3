"""Counts the successes and failures of a run."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from nnet3c.errors import Error


@dataclass
class RunStatistics:
    report_progress: Callable[[int], None]
    """Called with the number of items processed so far."""
    written_count: int = 0
    """Includes the items that the resumed run wrote."""
    failure_count: int = 0
    total_length: float = 0
    """The total length of the items that this run wrote, in frames or seconds."""

    def record_success(self, length: float) -> None:
        self.written_count += 1
        self.total_length += length
        self.report_progress(self.written_count + self.failure_count)

    def record_failure(self, error: Error) -> None:
        logging.getLogger("nnet3c").error(error)
        self.failure_count += 1
        self.report_progress(self.written_count + self.failure_count)

    def check_not_empty(self, item_name: str) -> None:
        """Raises if nothing was written. Call before closing outputs, to keep earlier files."""
        if not self.written_count:
            cause = (
                f"Every {item_name} failed" if self.failure_count else "The feature table is empty"
            )
            raise Error(f"{cause}, so nothing was written.", "Check the inputs.")
