"""Kaldi's five rules for the end of an utterance. `--help` imports this, so it has no kernel."""

import math
from typing import NamedTuple

MAX_UTTERANCE_SECONDS = 120.0
"""Applies even with no rules, so that the search's memory is bounded."""


class EndpointRule(NamedTuple):
    """Detects an endpoint when all four conditions hold. Durations are in seconds."""

    must_contain_nonsilence: bool
    min_trailing_silence: float
    max_relative_cost: float
    min_utterance_length: float


DEFAULT_RULES = (
    EndpointRule(False, 5.0, math.inf, 0.0),
    EndpointRule(True, 0.5, 2.0, 0.0),
    EndpointRule(True, 1.0, 8.0, 0.0),
    EndpointRule(True, 2.0, math.inf, 0.0),
    EndpointRule(False, 0.0, math.inf, 20.0),
)
