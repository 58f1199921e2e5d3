"""Converts one stream's audio to feature frames, in steps of `STEP_SECONDS`.

Steps are counted from the start of the stream, so the frames do not depend on the push sizes.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import soxr

from nnet3c.arrays import Floats, Ints
from nnet3c.features.bandwidth import NO_EXTENSION, BandwidthExtension, extend_frames
from nnet3c.features.mfcc import TRANSFORM_PROTOTYPE, MelTransform, compute_features
from nnet3c.features.options import FeatureOptions
from nnet3c.features.resample import ZERO_CROSSING_COUNT, Upsampler, upsample_block
from nnet3c.features.simd import copy_elements
from nnet3c.features.window import count_frames
from nnet3c.formats.audio import Samples, mix_channels, scale_samples
from nnet3c.jit import Array, jit_kernel
from nnet3c.kernel_state import StateHandle, define_state_loader

STEP_SECONDS = 0.2
_MAX_DOWNSAMPLER_DELAY = 4096
"""Bounds the output samples that soxr holds back. The most measured is 1,342."""
_BLOCK_SIZE, _IS_FINAL, _SAMPLE_COUNT, _FRAME_COUNT, _READY_COUNT = range(5)


class _State(NamedTuple):
    transform: MelTransform
    upsampler: Upsampler
    extension: BandwidthExtension
    samples: Floats
    """At the model's rate: one window of earlier samples, the step's, and one for reflection."""
    ready_frames: Floats
    """With pitch, `load_step` computes the step's frames, and leaves them here."""
    counts: Ints
    """`_READY_COUNT` is -1 if `compute_frames` is to compute the frames."""


_PROTOTYPE = _State(
    TRANSFORM_PROTOTYPE,
    Upsampler.from_rates(1, 1, 0),
    NO_EXTENSION,
    np.empty(0, np.float32),
    np.empty((0, 0), np.float32),
    np.empty(0, np.int64),
)
_load_state = define_state_loader(_PROTOTYPE)


@jit_kernel
def compute_frames(address: int, frames: Floats) -> int:
    """Writes the frames of the step that a `FrameStream` has loaded. Returns their number."""
    transform, upsampler, extension, samples, ready_frames, counts = _load_state(address)
    if counts[_READY_COUNT] >= 0:
        copy_elements(ready_frames, frames[: counts[_READY_COUNT]])
        return counts[_READY_COUNT]  # type: ignore[no-any-return]
    window_size, is_final = len(transform.window.weights), counts[_IS_FINAL] != 0
    block_size = counts[_BLOCK_SIZE]
    if upsampler.stride < len(upsampler.weights):
        block_size = upsample_block(upsampler, block_size, is_final, samples[window_size:])
    origin, first_frame = counts[_SAMPLE_COUNT] - window_size, counts[_FRAME_COUNT]
    counts[_SAMPLE_COUNT] += block_size
    counts[_FRAME_COUNT] = count_frames(transform.window, counts[_SAMPLE_COUNT], is_final)
    frames = frames[: counts[_FRAME_COUNT] - first_frame]
    compute_features(transform, samples, origin, counts[_SAMPLE_COUNT], first_frame, frames)
    extend_frames(extension, frames)
    copy_elements(samples[block_size:], samples[:window_size])
    return len(frames)


class FrameStream:
    """Queues a stream's samples. Call `compute_frames(address, ...)` once after each load."""

    def __init__(
        self,
        options: FeatureOptions,
        transform: MelTransform,
        sample_rate: int,
        extension: BandwidthExtension | None = None,
    ) -> None:
        self.audio_seconds = 0.0
        """The duration of the steps that have been loaded."""
        self._dim, self._sample_rate = options.dim, sample_rate
        self._step_size = int(sample_rate * STEP_SECONDS)
        self._queue: Array = np.zeros(0, np.int16)
        self._odd_byte = b""
        self._loaded_count = 0
        model_rate, window_size = options.sample_rate, options.window_size
        capacity = (self._step_size + ZERO_CROSSING_COUNT) * model_rate // sample_rate + 1
        self._downsampler, upsampler = None, _PROTOTYPE.upsampler
        if sample_rate > model_rate:
            self._downsampler = soxr.ResampleStream(sample_rate, model_rate, 1, quality="HQ")
            capacity += _MAX_DOWNSAMPLER_DELAY
        samples = np.zeros(capacity + 2 * window_size, np.float32)
        self._step_samples = self._input_buffer = samples[window_size : window_size + capacity]
        if sample_rate < model_rate:
            upsampler = Upsampler.from_rates(sample_rate, model_rate, self._step_size)
            self._input_buffer = upsampler.get_input_buffer()
        self.max_frame_count = (capacity + window_size) // options.samples_per_shift + 1
        self._pitch_tracker, ready_frames = None, _PROTOTYPE.ready_frames
        if pitch := options.pitch:
            self._pitch_tracker = pitch.create_tracker(options.base_dim, options.samples_per_shift)
            self.max_frame_count += pitch.max_delay
            ready_frames = np.empty((self.max_frame_count, options.dim), np.float32)
        self._counts = np.array([0, 0, 0, 0, -1])
        extension = extension or NO_EXTENSION
        state = _State(transform, upsampler, extension, samples, ready_frames, self._counts)
        self._handle = StateHandle(_PROTOTYPE, state)
        self.address = self._handle.address

    def count_state_bytes(self) -> int:
        """Returns the size of the buffers that this stream owns, without those of the libraries."""
        state = self._handle.state
        arrays = self._queue, state.upsampler.buffer, state.samples, state.ready_frames
        return sum(array.nbytes for array in arrays)

    def push_samples(self, samples: Floats | bytes) -> int:
        """Queues `samples`, from `validate_samples`. Returns the number of complete steps."""
        if isinstance(samples, bytes):
            data = self._odd_byte + samples
            samples = np.frombuffer(data, "<i2", len(data) // 2)
            self._odd_byte = data[2 * len(samples) :]
        if len(queue := self._queue):
            if queue.shape[1:] != samples.shape[1:]:  # The channel counts differ.
                queue, samples = mix_channels(queue), mix_channels(samples)
            samples = np.concatenate([queue, samples])
        self._queue = samples
        return len(samples) // self._step_size

    def load_step(self, is_final: bool = False) -> None:
        """Loads the next step's samples, or all that are queued if they are fewer."""
        samples, queue = self._queue[: self._step_size], self._queue[self._step_size :]
        # A view would keep all of a long push in memory.
        self._queue = queue.copy() if len(queue) < self._step_size else queue
        self._loaded_count += len(samples)
        self.audio_seconds = self._loaded_count / self._sample_rate
        if samples.ndim > 1:  # Per step, since polarity is estimated over the samples of one call.
            samples = mix_channels(samples)
        if self._downsampler:
            samples = self._downsampler.resample_chunk(samples.astype(np.float32), is_final)
        self._input_buffer[: len(samples)] = samples
        self._counts[_BLOCK_SIZE], self._counts[_IS_FINAL] = len(samples), is_final
        if self._pitch_tracker:
            self._compute_frames_with_pitch(is_final)

    def load_final_step(self) -> None:
        """Loads a step that flushes every stage. The queue must be empty."""
        self.load_step(is_final=True)

    def _compute_frames_with_pitch(self, is_final: bool) -> None:
        assert self._pitch_tracker is not None
        counts, state = self._counts, self._handle.state
        counts[_READY_COUNT], first_sample = -1, counts[_SAMPLE_COUNT]
        frames = self.read_frames()[:, : state.transform.dim]
        samples = self._step_samples[: counts[_SAMPLE_COUNT] - first_sample]
        frames = self._pitch_tracker.append_pitch(frames, samples, is_final)
        state.ready_frames[: len(frames)], counts[_READY_COUNT] = frames, len(frames)

    def read_frames(self) -> Floats:
        """Returns the frames of the loaded step, in a new array."""
        frames = np.empty((self.max_frame_count, self._dim), np.float32)
        return frames[: compute_frames(self.address, frames)]

    def extract_frames(self, blocks: Iterable[Samples]) -> Floats:
        """Pushes all of `blocks` and finishes. Returns the frames."""
        steps = []
        for block in blocks:
            for _ in range(self.push_samples(validate_samples(block))):
                self.load_step()
                steps.append(self.read_frames().copy())
        for is_final in (False, True):
            self.load_step(is_final)
            steps.append(self.read_frames())
        return np.concatenate(steps)


def validate_samples(samples: Samples) -> Floats | bytes:
    """Returns PCM as bytes, and any other `samples` as an array on the 16-bit scale."""
    return bytes(samples) if _is_byte_buffer(samples) else scale_samples(samples)  # type: ignore[arg-type]


def _is_byte_buffer(samples: object) -> bool:
    """True for an untyped buffer, such as sounddevice's. A typed memoryview counts as an array."""
    if isinstance(samples, np.ndarray | list):
        return False
    try:
        return memoryview(samples).format == "B"  # type: ignore[arg-type]
    except TypeError:
        return False
