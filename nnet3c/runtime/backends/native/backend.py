"""The native back end: kernels generated for the host CPU, and one foreign call for each push."""

from dataclasses import replace
from functools import partial

import numpy as np

from nnet3c.compiler.program import Program
from nnet3c.errors import Error
from nnet3c.runtime.backends.base import Backend
from nnet3c.runtime.backends.native.executor import ChunkExecutor
from nnet3c.runtime.backends.native.kernels import KernelModule
from nnet3c.runtime.backends.native.linker import link_program
from nnet3c.runtime.backends.native.loader import LoadedProgram, ProgramImage
from nnet3c.runtime.backends.native.scheduler import compile_schedule
from nnet3c.runtime.backends.native.slot_group import NativeSlotGroup
from nnet3c.runtime.backends.native.target import Target
from nnet3c.runtime.backends.slot_group import SlotSelector
from nnet3c.runtime.layout import Layout
from nnet3c.runtime.memory import Slab, allocate_aligned_zeros
from nnet3c.runtime.precision import Precision

type _State = tuple[ProgramImage, int, list[str]]


class NativeBackend(Backend):
    """Holds machine code and packed weights, and no reference to `program`."""

    def __init__(
        self,
        program: Program,
        precision: Precision = "float32",
        thread_count: int = 1,
        target: Target | None = None,
    ) -> None:
        kernels = KernelModule(program, target or Target.from_host(), precision)
        image = link_program(program, kernels, thread_count)
        self._load_image(image, thread_count, [str(code) for code in kernels.codes])

    def _load_image(self, image: ProgramImage, thread_count: int, descriptions: list[str]) -> None:
        self._image, self._thread_count = image, thread_count
        self.executor = ChunkExecutor(LoadedProgram(image), thread_count)
        self.kernel_descriptions = descriptions

    def bind_slab(self, layout: Layout, slab: Slab) -> SlotSelector:
        schedule = compile_schedule(self._image.target, layout)
        return partial(NativeSlotGroup, self.executor, schedule, slab)

    def __getstate__(self) -> _State:
        return self._image, self._thread_count, self.kernel_descriptions

    def __setstate__(self, state: _State) -> None:
        image, thread_count, descriptions = state
        _check_host_supports(image.target)
        parameters = allocate_aligned_zeros(len(image.parameters), np.uint8, huge_pages=True)
        parameters[:] = image.parameters
        self._load_image(replace(image, parameters=parameters), thread_count, descriptions)


def _check_host_supports(target: Target) -> None:
    host = Target.from_host()
    remedy = "Compile the network on this machine."
    if target.triple != host.triple:
        raise Error(f"The pickled model is for {target.triple}; expected {host.triple}.", remedy)
    if missing_features := sorted(target.features - host.features):
        cause = (
            f"The pickled model needs CPU features that are missing: {', '.join(missing_features)}."
        )
        raise Error(cause, remedy)
