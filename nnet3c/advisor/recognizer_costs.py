"""Derives the whole recognizer's latency and capacity at each chunk size.

The recognizer is timed once, at the model's chunk size. Only the network's time depends much on
that size, so it alone is timed again for each candidate, and the graph is loaded once.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nnet3c.advisor.measurement import NetworkCosts, NetworkTimer, StageCost
from nnet3c.advisor.recognizer_timing import OTHER_STAGE, time_recognizer
from nnet3c.advisor.workload import BUNDLED_CLIP
from nnet3c.asr.recognizer import Recognizer
from nnet3c.compiler.streaming import StreamOptions, StreamPlan, plan_stream
from nnet3c.features.frame_stream import STEP_SECONDS
from nnet3c.network import Network
from nnet3c.runtime.model import ExecutionOptions

_PER_STEP_STAGES = ("features", "ivectors", OTHER_STAGE)
"""The stages that process each step's audio. The others process the chunks that it completes."""


class RecognizerCosts(NetworkCosts):
    """The costs of all stages. Whole streams are spread over the threads."""

    def __init__(
        self,
        network: Network,
        graph: str | None,
        settings: Mapping[str, Any],
        stream_options: StreamOptions,
        execution: ExecutionOptions,
        audio_paths: Sequence[str] | None,
    ) -> None:
        """Loads and times the recognizer of `network.directory`, with `graph` and `settings`."""
        assert network.directory is not None
        recognizer = Recognizer(
            network.directory,
            graph,
            backend=execution.backend,
            precision=execution.precision,
            threads=execution.threads,
            frame_subsampling_factor=stream_options.frame_subsampling_factor,
            **settings,
        )
        super().__init__(replace(execution, threads=1), 1e3 * recognizer.front_end.frame_seconds)
        self.unit = "core"  # The search runs on the CPU with any back end.
        self.worker_count = execution.threads
        self.timed_chunk_size = recognizer.model.frames_per_chunk
        self.timing = time_recognizer(recognizer, execution.threads, audio_paths)

        options = recognizer.front_end.get_feature_options()
        window_size = options.window_size
        self._sample_ms = 1e3 / options.sample_rate
        self._shift_size = options.samples_per_shift
        self._step_size = int(STEP_SECONDS * options.sample_rate)
        window_start = 0 if options.snip_edges else self._shift_size // 2 - window_size // 2
        self._window_lookahead_size = window_start + window_size - self._shift_size
        """The samples by which a frame's window extends past the end of its shift."""

        self._other_state_bytes = self.timing.state_bytes - recognizer.model.state_bytes
        plan = plan_stream(network, replace(stream_options, frames_per_chunk=self.timed_chunk_size))
        self._reference_timer = NetworkTimer(plan, self.execution)
        # Between the other stages, the network runs with colder caches than it does alone.
        isolated_cost = self._measure_isolated_cost(self._reference_timer)
        self._network_slowdown = self.timing.stage_costs["network"] / isolated_cost

    def describe_method(self) -> str:
        speech = self.timing.speech
        if speech.paths == [BUNDLED_CLIP]:
            return (
                f"Whole recognizer, timed on the bundled clip: {speech.seconds:.1f} s of clean, "
                "synthetic English. The search's cost depends on the speech, so for the true "
                "figures give audio in the model's own language and in your acoustic conditions."
            )
        source = speech.paths[0] if len(speech.paths) == 1 else f"{len(speech.paths)} files"
        return (
            f"Whole recognizer, timed on {speech.seconds:.1f} s of audio from {source}. "
            "For the true figures, that must be speech in the model's own language and in your "
            "acoustic conditions."
        )

    def create_timer(self, plan: StreamPlan) -> NetworkTimer:
        """Reuses the timer of `timed_chunk_size`, whose figures are then those measured."""
        is_reference = plan.frames_per_chunk == self.timed_chunk_size
        return self._reference_timer if is_reference else super().create_timer(plan)

    def compute_delays(
        self, frames_per_chunk: int, right_context: int
    ) -> dict[str, tuple[float, float]]:
        """Adds the features' delays: the window, and the longest wait for the end of a step."""
        # Chunks become computable at multiples of `period`, plus the total look-ahead.
        period = math.gcd(frames_per_chunk * self._shift_size, self._step_size)
        lookahead_size = right_context * self._shift_size + self._window_lookahead_size
        wait_size = self._step_size - period + -lookahead_size % period
        delays = self._window_lookahead_size * self._sample_ms, wait_size * self._sample_ms
        return {"features": delays, **super().compute_delays(frames_per_chunk, right_context)}

    def measure_stages(self, timer: NetworkTimer) -> dict[str, StageCost]:
        chunk_size = timer.model.frames_per_chunk * self._shift_size
        max_chunk_count = math.ceil(self._step_size / chunk_size)

        def estimate_network_ms(batch_size: int) -> float:
            chunk_ms = timer.estimate_ms(math.ceil(batch_size / self.worker_count))
            return self._network_slowdown * max_chunk_count * chunk_ms

        def estimate_linear_ms(ms_per_stream: float, batch_size: int) -> float:
            return ms_per_stream * math.ceil(batch_size / self.worker_count)

        stages = {}
        for name, cost in self.timing.stage_costs.items():
            size = self._step_size if name in _PER_STEP_STAGES else max_chunk_count * chunk_size
            ms_per_stream = cost * size * self._sample_ms
            stages[name] = StageCost(cost, partial(estimate_linear_ms, ms_per_stream))
        network_cost = self._network_slowdown * self._measure_isolated_cost(timer)
        return stages | {"network": StageCost(network_cost, estimate_network_ms)}

    def count_state_bytes(self, timer: NetworkTimer) -> int:
        return self._other_state_bytes + timer.model.state_bytes

    def _measure_isolated_cost(self, timer: NetworkTimer) -> float:
        """Returns the network's time over the audio's duration, at the recognizer's batch size."""
        batch_size = self.timing.batch_size
        audio_ms = batch_size * timer.model.frames_per_chunk * self.frame_shift_ms
        return timer.estimate_ms(batch_size) / audio_ms
