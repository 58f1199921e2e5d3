"""`compile`, and the Model that it returns."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from nnet3c import limits
from nnet3c.compiler import PASSES, Program
from nnet3c.compiler.offline import validate_mode
from nnet3c.compiler.optional_future import warn_of_optional_future
from nnet3c.compiler.passes import validate_pass_names
from nnet3c.compiler.streaming import Mode, StreamOptions, plan_stream
from nnet3c.errors import Error
from nnet3c.network import Network
from nnet3c.network.network import require_name, require_network
from nnet3c.pickling import ConstructorCall, Picklable
from nnet3c.runtime.backends.base import Backend
from nnet3c.runtime.backends.numpy import NumpyBackend
from nnet3c.runtime.batch import Batch
from nnet3c.runtime.inputs import Frames, Utterance
from nnet3c.runtime.layout import Layout
from nnet3c.runtime.locking import hold_locks
from nnet3c.runtime.memory import trim_heap
from nnet3c.runtime.outputs import Outputs
from nnet3c.runtime.precision import PRECISIONS, Precision
from nnet3c.runtime.stream import DeviceStream, Stream
from nnet3c.runtime.stream_list import StreamList
from nnet3c.runtime.stream_state import ChunkScheduler
from nnet3c.validation import validate_integer

BackendName = Literal["auto", "native", "numpy", "cuda"]  # `get_args` and Typer need the Literal.
BACKENDS = get_args(BackendName)
PIECE_BYTES = 512 * 1024
"""The approximate size of each array that `run_in_pieces` yields."""


class Model(Picklable):
    """A compiled network. Any number of threads may share it, each with its own streams."""

    def __init__(self, layout: Layout, backend: Backend) -> None:
        self._layout, self._backend = layout, backend
        self._scheduler = ChunkScheduler(layout, backend, limits.MAX_BATCH_CAPACITY.maximum)
        self.frames_per_chunk = layout.frames_per_chunk
        self.frame_subsampling_factor = layout.length.stride
        self.left_context = layout.left_context
        self.right_context = layout.right_context
        self.input_dim = layout.inputs[0].dim
        self.input_dims = {region.name: region.dim for region in layout.inputs}
        self.ivector_dim = layout.ivector_dim
        self.needs_ivector = layout.ivector is not None
        self.output_dim = layout.outputs[0].dim
        self.state_bytes = 4 * layout.slot_size
        self.is_on_gpu = not backend.memory.is_host

    def _get_constructor_call(self) -> ConstructorCall:
        if self.is_on_gpu:
            cause = "A model with backend='cuda' cannot be pickled: its weights are on the GPU."
            raise Error(cause, "Call nnet3c.compile in each process, or use threads.")
        return Model, (self._layout, self._backend)

    def row_count(self, frames: int) -> int:
        """Returns the number of output rows for an utterance of `frames` frames."""
        return self._layout.count_rows(frames)

    def stream(self) -> Stream:
        return (DeviceStream if self.is_on_gpu else Stream)(self._scheduler)

    def batch(self, capacity: int = 4096) -> Batch:
        return Batch(self._layout, self._backend, capacity)

    def run(
        self,
        frames: Frames,
        ivector: ArrayLike | None = None,
        *,
        online_ivectors: ArrayLike | None = None,
        online_ivector_period: int | None = None,
    ) -> Outputs:
        """Returns the output rows for the complete utterance `frames`.

        Pass either `ivector`, or `online_ivectors` with a row every `online_ivector_period` frames.
        """
        utterance = Utterance(frames, ivector, online_ivectors, online_ivector_period)
        return self.run_many([utterance])[0]

    def run_many(self, utterances: Sequence[Utterance]) -> list[Outputs]:
        """Runs `utterances` as one batch. On a CPU, each result is bit-identical to `run`'s."""
        validate_utterances(utterances)
        if len(utterances) <= 1:
            return [
                next(self.stream()._run_utterance(utterance, sys.maxsize))
                for utterance in utterances
            ]
        streams = [self.stream() for _ in utterances]
        return StreamList(self._scheduler, streams).run_utterances(utterances)

    def run_in_pieces(self, utterance: Utterance) -> Iterator[Outputs]:
        """Yields the rows of `run` incrementally, in arrays of about PIECE_BYTES."""
        chunk_count = max(1, PIECE_BYTES // (4 * self._layout.output_size))
        return self.stream()._run_utterance(utterance, chunk_count)

    def push(
        self,
        streams: Sequence[Stream],
        frames: Sequence[Frames] | Frames,
        ivectors: Sequence[ArrayLike | None] | ArrayLike | None = None,
    ) -> list[Outputs]:
        """Pushes to `streams` as one batch. If any input is invalid, no stream changes."""
        streams = self._validate_streams(streams)
        if isinstance(frames, Mapping):
            frames_by_name = {
                name: _split_by_stream(frames[name], streams, f"frames[{name!r}]")
                for name in frames
            }
            frames = [
                {name: frames_by_name[name][i] for name in frames_by_name}
                for i in range(len(streams))
            ]
        arguments = _split_by_stream(frames, streams, "frames"), _split_ivectors(ivectors, streams)
        if len(streams) == 1 and not self.is_on_gpu:
            return [streams[0].push(*(argument[0] for argument in arguments))]
        with hold_locks([stream._lock for stream in streams]):
            return StreamList(self._scheduler, streams).push(*arguments) if streams else []

    def finish(
        self,
        streams: Sequence[Stream],
        ivectors: Sequence[ArrayLike | None] | ArrayLike | None = None,
    ) -> list[Outputs]:
        """Finishes `streams` as one batch, and returns the last rows of each."""
        streams = self._validate_streams(streams)
        ivectors = _split_ivectors(ivectors, streams)
        with hold_locks([stream._lock for stream in streams]):
            return StreamList(self._scheduler, streams).finish(ivectors) if streams else []

    def _validate_streams(self, streams: Iterable[Stream]) -> list[Stream]:
        remedy = "Pass a list of streams from this model's stream()."
        if not isinstance(streams, Iterable):
            raise Error(f"streams has type {type(streams).__name__}; expected a list.", remedy)
        indexes: dict[Stream, int] = {}
        for index, stream in enumerate(streams):
            if not isinstance(stream, Stream):
                cause = f"streams[{index}] has type {type(stream).__name__}; expected a Stream."
                raise Error(cause, remedy)
            if stream._scheduler is not self._scheduler:
                raise Error(f"streams[{index}] belongs to another model.", remedy)
            if indexes.setdefault(stream, index) != index:
                cause = f"streams[{indexes[stream]}] and streams[{index}] are the same stream."
                raise Error(cause, "Pass each stream once, with its frames in one array.")
        return list(indexes)


def validate_utterances(utterances: object) -> None:
    remedy = "Pass a list of nnet3c.Utterance(frames)."
    if not isinstance(utterances, Sequence):
        raise Error(f"utterances has type {type(utterances).__name__}; expected a list.", remedy)
    for index, utterance in enumerate(utterances):
        if not isinstance(utterance, Utterance):
            type_name = type(utterance).__name__
            raise Error(f"utterances[{index}] has type {type_name}; expected an Utterance.", remedy)


def _split_by_stream(value: Any, streams: Sequence[Stream], argument_name: str) -> Sequence[Any]:
    entries = list(value) if np.iterable(value) else []
    if len(entries) != len(streams):
        cause = f"{argument_name} has {len(entries)} entries; expected {len(streams)}."
        raise Error(cause, "Pass a list or an array with one entry for each stream.")
    return entries


def _split_ivectors(ivectors: object, streams: Sequence[Stream]) -> Sequence[Any]:
    if ivectors is None:
        return [None] * len(streams)
    return _split_by_stream(ivectors, streams, "ivectors")


@dataclass(frozen=True, slots=True)
class ExecutionOptions:
    """The options that select how a network is executed. StreamOptions selects what it computes."""

    backend: BackendName = "auto"
    precision: Precision = "float32"
    threads: int = 1
    passes: tuple[str, ...] = PASSES

    def __post_init__(self) -> None:
        require_name(self.backend, BACKENDS, "back end")
        require_name(self.precision, PRECISIONS, "precision")
        validate_integer("threads", self.threads, 1, limits.MAX_THREAD_COUNT)

    def create_backend(self, program: Program) -> Backend:
        if self.backend == "numpy":
            return NumpyBackend(program, self.precision)
        if self.backend == "cuda":
            from nnet3c.runtime.backends.cuda.backend import CudaBackend  # noqa: PLC0415 - optional

            return CudaBackend(program, self.precision)
        from nnet3c.runtime.backends.native.backend import NativeBackend  # noqa: PLC0415 - loads LLVM

        return NativeBackend(program, self.precision, self.threads)

    def compile_model(
        self, network: Network, options: StreamOptions, named_outputs: bool = False
    ) -> Model:
        validate_mode(network, options)
        if options.mode in ("chunked", "whole"):
            from nnet3c.runtime.offline import OfflineModel  # noqa: PLC0415 - subclasses Model

            factories = self.create_backend, replace(self, backend="numpy").create_backend
            return OfflineModel.from_network(
                network, options, self.passes, *factories, named_outputs
            )
        plan = plan_stream(network, options)
        program = plan.compile(self.passes)
        if options.mode is None:
            warn_of_optional_future(plan)
        model = Model(
            Layout.from_program(program, plan, named_outputs), self.create_backend(program)
        )
        del program, plan
        trim_heap()
        return model


def compile(  # noqa: A001
    network: Network,
    frames_per_chunk: int | None = None,
    frame_subsampling_factor: int | None = None,
    extra_left_context_initial: int | None = None,
    extra_right_context: int | None = None,
    output: str = "output",
    backend: BackendName = "auto",
    precision: Precision = "float32",
    threads: int = 1,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    acoustic_scale: float | None = None,
    use_priors: bool | None = None,
    apply_exp: bool = False,
    passes: Iterable[str] = PASSES,
    mode: Mode | None = None,
    extra_left_context: int | None = None,
    extra_right_context_final: int | None = None,
) -> Model:
    """Compiles a network for streaming. The options are described in docs/python.md.

    Unless a model directory or an importer sets others, the defaults are chunks of 24 frames, no
    subsampling, no extra context, an acoustic scale of 1 and no priors. `mode` "whole" gives the
    whole-utterance result and "chunked" gives nnet3-compute's; neither of these has streams.
    """
    require_network(network, "compile")
    options = StreamOptions(
        frames_per_chunk,
        frame_subsampling_factor,
        extra_left_context_initial,
        extra_right_context,
        None if inputs is None else _to_name_tuple(inputs),
        _to_name_tuple(output if outputs is None else outputs),
        acoustic_scale,
        use_priors,
        apply_exp,
        mode,
        extra_left_context,
        extra_right_context_final,
    )
    execution = ExecutionOptions(backend, precision, threads, validate_pass_names(passes))
    return execution.compile_model(network, options, named_outputs=outputs is not None)


def _to_name_tuple(names: Sequence[str]) -> tuple[str, ...]:
    """Returns `names`, one name or several, as a tuple without duplicates."""
    is_list = np.iterable(names) and not isinstance(names, str)
    return tuple(dict.fromkeys(map(str, names if is_list else [names])))
