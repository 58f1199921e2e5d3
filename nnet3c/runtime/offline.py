"""Runs complete utterances in chunks that share no state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import batched, groupby
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from nnet3c.compiler import Program
from nnet3c.compiler.offline import ChunkShape, OfflineCompiler, is_looped_result_whole
from nnet3c.compiler.streaming import Mode, StreamOptions, plan_stream
from nnet3c.errors import Error
from nnet3c.network import Network
from nnet3c.network.conventions import IVECTOR
from nnet3c.pickling import ConstructorCall
from nnet3c.runtime.backends.base import Backend
from nnet3c.runtime.inputs import InputValidator, Utterance, validate_online_ivectors
from nnet3c.runtime.layout import Layout
from nnet3c.runtime.model import Model, validate_utterances
from nnet3c.runtime.outputs import Outputs, reshape_to_rows
from nnet3c.validation import to_numeric_array

type BackendFactory = Callable[[Program], Backend]
MAX_BATCH_FRAME_COUNT = 2048
CACHED_PROGRAM_COUNT = 64


class OfflineModel(Model):
    """A Model for the modes "chunked" and "whole". It runs utterances and has no streams.

    Chunks of the full size run on `create_backend`. The last chunk's size changes with each
    utterance, so it runs on `create_tail_backend`, which should need no code generation.
    """

    def __init__(
        self,
        source: Model | OfflineCompiler,
        mode: Mode | None,
        create_backend: BackendFactory,
        create_tail_backend: BackendFactory,
        named_outputs: bool,
    ) -> None:
        """`source` is a looped model that gives the result of `mode`, or compiles the chunks."""
        self._mode, self._named_outputs = mode, named_outputs
        self._create_backend, self._create_tail_backend = create_backend, create_tail_backend
        self._chunk_models: dict[ChunkShape, Model] = {}
        self._looped_model: Model | None = None
        if isinstance(source, Model):
            self._looped_model = source
            super().__init__(source._layout, source._backend)
        else:
            self._compiler = source
            self._compile_chunk = lru_cache(CACHED_PROGRAM_COUNT)(source.compile_chunk)
            [(_, shape)] = source.split_utterance(1)
            program, plan = self._compile_chunk(shape)
            layout = Layout.from_program(program, plan, named_outputs)
            super().__init__(layout, create_tail_backend(program))
            self.frames_per_chunk = source.rows_per_chunk * layout.length.stride
            self.right_context = shape.right_context
        self._validator = InputValidator(self._layout, to_numeric_array)

    @staticmethod
    def from_network(
        network: Network,
        options: StreamOptions,
        passes: Sequence[str],
        create_backend: BackendFactory,
        create_tail_backend: BackendFactory,
        named_outputs: bool = False,
    ) -> OfflineModel:
        source: Model | OfflineCompiler
        has_extra_context = options.extra_left_context or options.extra_right_context_final
        if (
            options.mode == "whole"
            and not has_extra_context
            and is_looped_result_whole(network, options)
        ):
            plan = plan_stream(network, options)
            program = plan.compile(passes)
            layout = Layout.from_program(program, plan, named_outputs)
            source = Model(layout, create_backend(program))
        else:
            source = OfflineCompiler(network, options, passes)
        return OfflineModel(
            source, options.mode, create_backend, create_tail_backend, named_outputs
        )

    def _get_constructor_call(self) -> ConstructorCall:
        source = self._looped_model or self._compiler
        factories = self._create_backend, self._create_tail_backend
        return OfflineModel, (source, self._mode, *factories, self._named_outputs)

    def stream(self) -> NoReturn:
        cause = f"mode is {self._mode!r}, which needs the complete utterance; expected 'looped'."
        raise Error(cause, "Call run(), or compile the network with mode='looped'.")

    def batch(self, capacity: int = 0) -> NoReturn:
        self.stream()

    def run_many(self, utterances: Sequence[Utterance]) -> list[Outputs]:
        validate_utterances(utterances)
        if self._looped_model:
            return self._looped_model.run_many(list(map(self._use_middle_ivector, utterances)))
        empty = reshape_to_rows(self._layout, np.empty((0, self._layout.output_size), np.float32))
        return [
            _concatenate_rows([empty, *self.run_in_pieces(utterance)]) for utterance in utterances
        ]

    def run_in_pieces(self, utterance: Utterance) -> Iterator[Outputs]:
        if self._looped_model:
            yield from self._looped_model.run_in_pieces(self._use_middle_ivector(utterance))
            return
        layout, stride = self._layout, self.frame_subsampling_factor
        matrices, _ = self._validator.validate_push(utterance.frames, None)
        frame_count = len(matrices[0])
        row_count = self.row_count(frame_count)
        chunks = self._compiler.split_utterance(row_count)
        for shape, group in groupby(chunks, lambda chunk: chunk[1]):
            model = self._get_chunk_model(shape)
            span = (shape.row_count - 1) * stride
            offsets = np.arange(-shape.left_context, span + shape.right_context + 1)
            for batch in batched(group, max(1, MAX_BATCH_FRAME_COUNT // len(offsets))):
                frames, ivectors = [], []
                for start, _ in batch:
                    indexes = np.clip(start + offsets, 0, frame_count - 1)
                    frames.append(
                        {
                            region.name: matrix[indexes]
                            for region, matrix in zip(layout.inputs, matrices)
                        }
                    )
                    middle_frame = start + span // 2
                    if self._mode == "whole":
                        middle_frame = (row_count - 1) * stride // 2
                    ivectors.append(_select_ivector(utterance, middle_frame))
                yield _concatenate_rows(
                    model.push([model.stream() for _ in batch], frames, ivectors)
                )

    def _use_middle_ivector(self, utterance: Utterance) -> Utterance:
        if utterance.online_ivectors is None:
            return utterance
        matrices, _ = self._validator.validate_push(utterance.frames, None)
        last_frame = max(0, self.row_count(len(matrices[0])) - 1) * self.frame_subsampling_factor
        return Utterance(utterance.frames, _select_ivector(utterance, last_frame // 2))

    def _get_chunk_model(self, shape: ChunkShape) -> Model:
        """Returns a Model whose new streams compute one chunk from one push, with no padding."""
        if shape in self._chunk_models:
            return self._chunk_models[shape]
        program, plan = self._compile_chunk(shape)
        layout = Layout.from_program(program, plan, self._named_outputs)
        frame_count = layout.inputs[0].row_count
        layout = replace(layout, left_context=0, right_context=0, frames_per_chunk=frame_count)
        if shape.row_count != self._compiler.rows_per_chunk:
            return Model(layout, self._create_tail_backend(program))
        return self._chunk_models.setdefault(shape, Model(layout, self._create_backend(program)))


def _select_ivector(utterance: Utterance, frame_index: int) -> ArrayLike | None:
    """Returns the utterance's i-vector, or the row of its online i-vectors for `frame_index`."""
    frames, ivector, online_ivectors, _ = utterance
    if online_ivectors is None:
        return frames.get(IVECTOR, ivector) if isinstance(frames, Mapping) else ivector
    matrix, period = validate_online_ivectors(utterance, to_numeric_array)
    row_index = frame_index // period
    return np.asarray(matrix[min(row_index, len(matrix) - 1)])


def _concatenate_rows(pieces: Sequence[Outputs]) -> Outputs:
    if isinstance(pieces[0], Mapping):
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    return np.concatenate(pieces)
