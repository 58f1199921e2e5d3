"""Evaluates the endpoint rules in a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnet3c.decoder.best_path import ROW_COUNT, BestPath
from nnet3c.decoder.endpoint import MAX_UTTERANCE_SECONDS, EndpointRule
from nnet3c.jit import Array, jit_internal

_RULE = np.dtype([(name, "<f8") for name in EndpointRule._fields])


class EndpointDetector(NamedTuple):
    rules: Array
    is_silence: Array
    """By transition id. It is not read if there are no rules."""
    row_seconds: float

    @staticmethod
    def from_rules(
        rules: Sequence[EndpointRule], is_silence: Array, row_seconds: float
    ) -> EndpointDetector:
        """Adds the rule for `MAX_UTTERANCE_SECONDS`, which applies even if `rules` is empty."""
        limit = EndpointRule(False, 0.0, np.inf, MAX_UTTERANCE_SECONDS)
        return EndpointDetector(np.array([*rules, limit], _RULE), is_silence, row_seconds)


NO_ENDPOINTS = EndpointDetector(np.zeros(0, _RULE), np.zeros(0, bool), 0.0)


@jit_internal
def find_max_relative_cost(detector: EndpointDetector, path: BestPath) -> float:
    """Returns the largest relative cost at which a rule detects an endpoint, or -inf if none can.

    The relative cost needs a pass over the active tokens, which -inf makes unnecessary.
    """
    row_count = speech_end = path.counts[ROW_COUNT]
    max_cost = -np.inf
    if not len(detector.rules):
        return max_cost
    while speech_end and detector.is_silence[path.transition_ids[speech_end - 1]]:
        speech_end -= 1
    for rule in detector.rules:
        if (
            (speech_end > 0 or rule["must_contain_nonsilence"] == 0)
            and (row_count - speech_end) * detector.row_seconds >= rule["min_trailing_silence"]
            and row_count * detector.row_seconds >= rule["min_utterance_length"]
        ):
            max_cost = max(max_cost, rule["max_relative_cost"])
    return max_cost
