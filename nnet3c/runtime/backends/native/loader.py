"""Loads a position-independent program image: compiles its IR and resolves its addresses."""

import zlib
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from nnet3c.arrays import Ints
from nnet3c.runtime.backends.native.driver import EntryPoints
from nnet3c.runtime.backends.native.target import Target, compile_module
from nnet3c.runtime.memory import allocate_aligned_zeros

_OFFSET_BITS = 56


class Segment(IntEnum):
    """The high bits of a symbolic address. A non-negative integer is its own ABSOLUTE address."""

    ABSOLUTE = 0
    PARAMETERS = 1
    ZEROS = 2
    TABLES = 3
    DESCRIPTORS = 4
    FUNCTIONS = 5
    """The offset is an index into `function_names`. In the other segments it is in bytes."""

    def encode_address(self, offset: int) -> int:
        return self << _OFFSET_BITS | offset


@dataclass(frozen=True, slots=True)
class LinkedChunk:
    descriptor: int
    """The address of the ChunkDescriptor."""
    parallel_descriptor: int
    """The same with MatMuls split among threads, or 0 if the chunk is too small for that."""
    instruction_count: int
    group_size: int
    cost: int
    """The estimated time for one stream, in float32 multiply-adds."""
    memory_bytes: int


@dataclass(frozen=True, slots=True)
class ProgramImage:
    """A linked program as picklable data. All addresses in it are symbolic."""

    target: Target
    compressed_ir: bytes
    entry_points: EntryPoints
    function_names: list[str]
    parameters: NDArray[np.uint8]
    zeros_size: int
    tables: Ints
    descriptors: Ints
    chunks: list[LinkedChunk]


class LoadedProgram:
    """Executable in this process. It shares the parameters and the tables of `image`."""

    def __init__(self, image: ProgramImage) -> None:
        self.image = image
        self.code = compile_module(image.target, zlib.decompress(image.compressed_ir).decode())
        self._zeros = allocate_aligned_zeros(image.zeros_size, np.float32)
        self._descriptors = np.empty_like(image.descriptors)
        self._descriptors[:] = self._resolve_addresses(image.descriptors)
        addresses = self._resolve_addresses(
            np.array([(chunk.descriptor, chunk.parallel_descriptor) for chunk in image.chunks])
        )
        self.chunks = [
            replace(chunk, descriptor=serial, parallel_descriptor=parallel)
            for chunk, (serial, parallel) in zip(image.chunks, addresses.tolist())
        ]
        self.chunk_descriptors = addresses[:, 0].copy()
        """Each chunk's `descriptor`."""

    def _resolve_addresses(self, symbolic_addresses: Ints) -> Ints:
        image = self.image
        segments, offsets = np.divmod(symbolic_addresses, 1 << _OFFSET_BITS)
        arrays = image.parameters, self._zeros, image.tables, self._descriptors
        bases = np.array([0, *(array.ctypes.data for array in arrays), 0])
        addresses: Ints = bases[segments] + offsets
        functions = np.array([*map(self.code.get_address, image.function_names)], np.int64)
        is_function = segments == Segment.FUNCTIONS
        addresses[is_function] = functions[offsets[is_function]]
        return addresses
