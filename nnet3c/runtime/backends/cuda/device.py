"""One GPU, through CuPy: its memory, its kernels, cuBLAS and its graphs.

All work is queued on the device's default CUDA stream. That single order lets threads share a
model's workspace, and lets a slot be reused while its last kernels are still queued.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nnet3c.arrays import Floats
from nnet3c.errors import Error
from nnet3c.runtime.backends.cuda.source import NVRTC_OPTIONS
from nnet3c.runtime.memory import Memory
from nnet3c.validation import to_numeric_array

MIN_PINNED_RESULT_BYTES = 1024 * 1024
"""Smaller results are copied to pageable memory, so that keeping many pins none."""
_INSTALL_REMEDY = "Install nnet3c's cuda extra (see docs/gpu.md), or use the native back end."
_OUT_OF_MEMORY_PREFIXES = (
    "cudaErrorMemoryAllocation",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUBLAS_STATUS_NOT_INITIALIZED",
)
"""Of the errors that are raised when memory runs out elsewhere than in CuPy's pool."""


def _wrap_error(cause: str, error: Exception, remedy: str) -> Error:
    """Returns a one-line Error that includes the first line of CuPy's message."""
    lines = (line.strip(" =.") for line in str(error).splitlines())
    return Error(f"{cause} ({next(filter(None, lines), type(error).__name__)}). {remedy}")


@contextmanager
def _report_load_failure(library: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError, RuntimeError) as error:
        cause = f"The cuda back end cannot load {library}"
        raise _wrap_error(cause, error, _INSTALL_REMEDY) from None


class Device(Memory):
    """The GPU that is CuPy's current device when this is constructed."""

    is_host = False

    def __init__(self) -> None:
        with _report_load_failure("CuPy"):
            self._cupy: Any = import_module("cupy")
            self.allocate_pinned = import_module("cupyx").empty_pinned
        self._cuda = cuda = self._cupy.cuda
        try:
            self._device = cuda.Device()
            self.total_bytes: int = self._device.mem_info[1]
        except RuntimeError as error:
            remedy = "Check the driver and free memory with nvidia-smi, or use the native back end."
            raise _wrap_error("CuPy finds no GPU that it can use", error, remedy) from None
        with _report_load_failure("CuPy's NVRTC and cuBLAS"):  # Now, and not during a push.
            cuda.nvrtc.getVersion()
            self._cublas = cuda.cublas
        self.allocate_array, self.to_array = self._cupy.empty, self._to_array
        self._lock = threading.RLock()
        self._uploads: deque[tuple[Any, NDArray[Any]]] = deque()
        """The event and the pinned source of each upload that may not have completed."""

    @contextmanager
    def use_device(self, on_out_of_memory: Callable[[], object] | None = None) -> Iterator[None]:
        """Also excludes other threads, and orders the work against the caller's CUDA stream."""
        cuda = self._cuda
        try:
            with self._lock, self._device:
                default_stream, caller_stream = cuda.Stream.null, cuda.get_current_stream()
                if caller_stream.ptr == default_stream.ptr:
                    yield
                    return
                default_stream.wait_event(caller_stream.record())
                try:
                    with default_stream:
                        yield
                finally:
                    caller_stream.wait_event(default_stream.record())
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not str(error).startswith(
                _OUT_OF_MEMORY_PREFIXES
            ):
                raise
            if on_out_of_memory:
                on_out_of_memory()
            remedy = "Use fewer streams or push fewer frames at a time, or free memory on the GPU."
            raise _wrap_error("CuPy has too little memory", error, remedy) from None

    def allocate_zeros(self, count: int, dtype: DTypeLike) -> Any:
        return self._cupy.zeros(count, dtype)

    def get_address(self, array: Any) -> int:
        return int(array.data.ptr)

    def is_on_device(self, frames: object) -> bool:
        if isinstance(frames, self._cupy.ndarray):
            return True
        return isinstance(frames, Mapping) and any(map(self.is_on_device, frames.values()))

    def _to_array(self, value: Any, description: str) -> Any:
        """Leaves host data on the host, so that it is uploaded together with the jobs."""
        if not isinstance(value, self._cupy.ndarray):
            return to_numeric_array(value, description)
        if value.dtype != np.float32:
            to_numeric_array(np.empty(0, value.dtype), description)
        return self._cupy.asarray(value, np.float32)  # It copies an array from another GPU.

    def import_array(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return self.upload_array(array.astype(np.float32, copy=False))
        return self._cupy.ascontiguousarray(array)

    def concatenate(self, arrays: Sequence[Floats]) -> Floats:
        is_mixed = any(map(self.is_on_device, arrays))
        return np.concatenate(list(map(self.import_array, arrays)) if is_mixed else arrays)

    def upload_array(self, array: NDArray[Any]) -> Any:
        target = self._cupy.empty(array.shape, array.dtype)
        if array.size:
            pinned = self.allocate_pinned(array.shape, array.dtype)
            pinned[...] = array
            self.upload_pinned(target, pinned)
        return target

    def upload_pinned(self, target: Any, pinned: NDArray[Any]) -> None:
        """Queues a copy of `pinned` to the start of `target`, and keeps `pinned` until it ends."""
        while self._uploads and self._uploads[0][0].done:
            self._uploads.popleft()
        target.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes)
        self._uploads.append((self._cuda.Stream.null.record(), pinned))

    def start_download(
        self, array: Any, on_out_of_memory: Callable[[], object] | None = None
    ) -> Callable[[], Floats]:
        if not array.size:
            return lambda: np.empty(array.shape, np.float32)
        with self.use_device(on_out_of_memory):
            pinned: Floats = self.allocate_pinned(array.shape, np.float32)
            array.get(out=pinned, blocking=False)
            event = self._cuda.Stream.null.record()

        def wait_for_download() -> Floats:
            event.synchronize()
            return pinned if pinned.nbytes >= MIN_PINNED_RESULT_BYTES else pinned.copy()

        return wait_for_download

    def compile_module(self, source: str) -> Any:
        """Returns a CuPy module. CuPy keeps what it compiles on disk, for the next process."""
        return self._cupy.RawModule(code=source, options=NVRTC_OPTIONS)

    def capture_graph(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Records the kernels of `launch` without running them. Returns their graph's launcher."""
        with self._cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                launch()
            finally:
                graph = stream.end_capture()
        launch_graph: Callable[[], None] = graph.launch
        return launch_graph

    def multiply(self, weights: Any, taps: int, sums: int, row_count: int, scale: float) -> None:
        """sums[p] = scale * taps[p] @ weights[p].T, all of one type, accumulated in float32.

        `taps` and `sums` are addresses. cupy.matmul has no scale, and CUPY_TF32 makes it inexact.
        """
        cublas, runtime = self._cublas, self._cuda.runtime
        column_count, depth = weights.shape[-2:]
        data_type = runtime.CUDA_R_16F if weights.dtype == np.float16 else runtime.CUDA_R_32F
        alpha_and_beta = np.array([scale, 0], np.float32)
        # cuBLAS is column-major, so it sees every matrix transposed.
        cublas.gemmStridedBatchedEx(
            self._cuda.get_cublas_handle(),
            *(cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, column_count, row_count, depth),
            alpha_and_beta.ctypes.data,
            *(self.get_address(weights), data_type, depth, column_count * depth),
            *(taps, data_type, depth, row_count * depth),
            alpha_and_beta.ctypes.data + 4,
            *(sums, data_type, column_count, row_count * column_count),
            weights.size // (column_count * depth),
            cublas.CUBLAS_COMPUTE_32F,
            cublas.CUBLAS_GEMM_DEFAULT,
        )
