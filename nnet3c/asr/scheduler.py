"""Divides the streams of one call among threads, and each thread's streams into groups."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from operator import attrgetter

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.asr.model import RecognizerModel
from nnet3c.asr.pipeline import STAGES, PendingStep, Pipeline, RaggedFrames, StageCallback
from nnet3c.asr.stream_decoder import AudioDecoder, FeatureDecoder, UtteranceDecoder
from nnet3c.asr.task_queue import TaskQueue

__all__ = ["STAGES", "Scheduler"]

MAX_GROUP_SIZE = 64
"""In groups of up to 64, a stream's scores on a GPU do not depend on the other streams."""
MIN_GPU_GROUP_SIZE = 4
_SEARCH_BLOCK_ROW_COUNT = 256


class Scheduler:
    """Any number of threads may call it at once, each with its own decoders.

    Results and errors are left in the decoders.
    """

    def __init__(self, model: RecognizerModel, thread_count: int) -> None:
        self.model = model
        self.on_stage: StageCallback = lambda _: None
        self._thread_count = thread_count
        # Keyed by process id, because a forked child inherits the pool without its threads.
        self._get_pool = lru_cache(1)(lambda _: ThreadPoolExecutor(thread_count - 1, "nnet3c-asr"))

    def run_pending_steps(self, decoders: Sequence[AudioDecoder]) -> None:
        """Runs each stream's `pending_step_count` steps."""
        if due_decoders := [d for d in decoders if d.pending_step_count > 0]:
            self._run_shards(due_decoders, is_finishing=False)

    def finish_streams(self, decoders: Sequence[AudioDecoder]) -> None:
        """Decodes all queued audio, flushes every stage and ends the last utterances."""
        for decoder in decoders:
            decoder.pending_step_count += 1  # The incomplete step.
        if decoders:
            self._run_shards(decoders, is_finishing=True)

    def end_utterance(self, decoder: UtteranceDecoder) -> None:
        Pipeline(self.model, self.on_stage).end_utterances([decoder])
        self.on_stage(None)

    def decode_features(self, decoder: FeatureDecoder, frames: Floats, step_size: int) -> None:
        """Decodes all of a stream's `frames`, in steps of `step_size`."""
        pipeline = Pipeline(self.model, self.on_stage)
        for start in range(0, len(frames), step_size):
            matrix = np.array(frames[start : start + step_size], np.float32, order="C")
            step_frames = RaggedFrames(matrix, np.array([0, len(matrix)]))
            is_final = start + step_size >= len(frames)
            pipeline.complete_step(pipeline.start_step([decoder], step_frames, is_final))
            if decoder.error:
                break
        self.on_stage(None)

    def decode_scores(self, decoder: UtteranceDecoder, scores: Floats) -> None:
        """Decodes all of a stream's `scores`."""
        pipeline = Pipeline(self.model, self.on_stage)
        for start in range(0, len(scores), _SEARCH_BLOCK_ROW_COUNT):
            row_ranges = np.array([[start, min(start + _SEARCH_BLOCK_ROW_COUNT, len(scores))]])
            pipeline.end_utterances(pipeline.search_scores([decoder], scores, row_ranges))
            if decoder.error:
                break
        self.end_utterance(decoder)

    def _run_shards(self, decoders: Sequence[AudioDecoder], is_finishing: bool) -> None:
        if self._thread_count == 1 or len(decoders) == 1:
            _ShardRunner(self.model, self.on_stage, None).run_shard(decoders, is_finishing)
            return
        queue = TaskQueue()
        runner = _ShardRunner(self.model, self.on_stage, queue)
        for step_count, shard in _split_into_shards(decoders, self._thread_count):
            queue.add_task(step_count, partial(runner.run_shard, shard, is_finishing))
        queue.run_tasks(self._get_pool(os.getpid()), self._thread_count)


class _ShardRunner:
    """Runs the steps of shards. Those of a call on several threads share its `queue`."""

    def __init__(
        self, model: RecognizerModel, on_stage: StageCallback, queue: TaskQueue | None
    ) -> None:
        self._pipeline = Pipeline(model, on_stage, use_thread_pool=queue is None)
        self._on_stage, self._queue = on_stage, queue
        self._is_on_gpu = model.acoustic_model.is_on_gpu

    def run_shard(self, decoders: Sequence[AudioDecoder], is_finishing: bool) -> None:
        due_decoders = decoders
        while due_decoders:
            if self._queue and self._queue.is_cancelled:
                return
            later_decoders = [d for d in due_decoders if d.pending_step_count > 1]
            self._run_step(due_decoders, False, is_last=not (later_decoders or is_finishing))
            due_decoders = [d for d in later_decoders if not d.error]
        if is_finishing and (open_decoders := [d for d in decoders if not d.error]):
            self._run_step(open_decoders, is_final=True, is_last=True)
        self._on_stage(None)

    def _run_step(self, decoders: Sequence[AudioDecoder], is_final: bool, is_last: bool) -> None:
        """`is_final` flushes the streams. `is_last` says that the call has no further step."""
        pipeline, is_on_gpu = self._pipeline, self._is_on_gpu
        min_group_count = 2 if is_on_gpu and len(decoders) >= 2 * MIN_GPU_GROUP_SIZE else 1
        group_count = max(min_group_count, -(-len(decoders) // MAX_GROUP_SIZE))
        group_size = -(-len(decoders) // group_count)
        previous_step = None
        for start in range(0, len(decoders), group_size):
            group = decoders[start : start + group_size]
            if previous_step and not is_on_gpu:
                pipeline.complete_step(previous_step)
            step = pipeline.start_step(group, pipeline.compute_features(group, is_final), is_final)
            if previous_step and is_on_gpu:  # Searches one group while the GPU computes the next.
                pipeline.complete_step(previous_step)
            previous_step = step
        if is_last and self._queue and not is_on_gpu:
            self._enqueue_searches(self._queue, step)
        else:
            pipeline.complete_step(step)

    def _enqueue_searches(self, queue: TaskQueue, step: PendingStep) -> None:
        """Lets any thread search half of the streams, half of the rest, and so on.

        The network is fastest on a large group, but the cost of a search is unpredictable.
        """
        end = len(step.decoders)
        while end:
            start = end // 2
            queue.add_task(end - start, partial(self._search_streams, step, slice(start, end)))
            end = start

    def _search_streams(self, step: PendingStep, indexes: slice) -> None:
        self._pipeline.complete_step(step, indexes)
        self._on_stage(None)


def _split_into_shards(
    decoders: Sequence[AudioDecoder], thread_count: int
) -> list[tuple[int, list[AudioDecoder]]]:
    """Returns lists of streams, each after its total of pending steps.

    If no stream has more than one step, each thread gets one shard. Otherwise shards shrink as in
    OpenMP's guided schedule, because threads share only the searches of a shard's last step.
    """
    ordered = sorted(decoders, key=attrgetter("pending_step_count"), reverse=True)
    if ordered[0].pending_step_count == 1:
        parts = [ordered[index::thread_count] for index in range(min(thread_count, len(ordered)))]
        return [(len(part), part) for part in parts]
    remaining_count = sum([decoder.pending_step_count for decoder in ordered])
    shards, shard, step_count = [], [], 0
    for decoder in ordered:
        shard.append(decoder)
        step_count += decoder.pending_step_count
        if 2 * thread_count * step_count >= remaining_count:
            shards.append((step_count, shard))
            remaining_count -= step_count
            shard, step_count = [], 0
    return shards
