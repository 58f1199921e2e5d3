"""The part of CuPy that the back end uses, over NumPy arrays, with its kernels compiled by g++.

It refuses what CuPy refuses: mixing host and device arrays, cuBLAS or a transfer during a
capture, and capture on the default stream. New memory holds NaN, and has guard bytes.
"""

import ctypes
import hashlib
import re
import subprocess
import threading
import weakref
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np

SOURCE_DIRECTORY = Path(__file__).parent
GUARD_BYTES = 256
CUDA_DATA_TYPES = {0: np.float32, 2: np.float16}


class Compiler:
    def __init__(self, output_directory):
        self.output_directory, self.libraries = output_directory, {}
        blocks = self._build_library("blocks", (SOURCE_DIRECTORY / "blocks.cc").read_text(), "-O2")
        # PyDLL keeps the GIL, so threads launch one at a time.
        self.launch = ctypes.PyDLL(blocks, ctypes.RTLD_GLOBAL).launch
        self.launch.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 2, ctypes.c_void_p]
        self.launch.restype = ctypes.c_char_p

    def _build_library(self, name, source, *flags):
        common = [
            "-std=c++17",
            "-fPIC",
            "-pipe",
            "-fno-strict-aliasing",
            f"-I{SOURCE_DIRECTORY}",
            "-xc++",
            "-",
        ]
        object_path, library_path = (self.output_directory / f"{name}.{s}" for s in ("o", "so"))
        for command in (
            ["g++", *flags, *common, "-c", "-o", object_path],
            # Linked separately, so that the sanitiser's own library stays out.
            ["gcc", "-shared", object_path, "-lm", "-o", library_path],
        ):
            result = subprocess.run(command, input=source, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr[:3000]
        return str(library_path)

    def load_library(self, source):
        name = hashlib.sha256(source.encode()).hexdigest()
        if name not in self.libraries:
            # Without the last flag, libraries would share the static variables of templates.
            flags = ["-include", "cuda.h", "-fsanitize=alignment", "-fno-gnu-unique"]
            self.libraries[name] = ctypes.CDLL(self._build_library(name, source, *flags))
        return self.libraries[name]


def _unwrap_index(index):
    return (
        tuple(map(_unwrap_index, index))
        if isinstance(index, tuple)
        else getattr(index, "host", index)
    )


class DeviceArray:
    def __init__(self, emulator, host):
        self.emulator, self.host, self.shape, self.dtype = emulator, host, host.shape, host.dtype
        self.size, self.ndim = host.size, host.ndim

    def _wrap(self, host):
        return DeviceArray(self.emulator, host)

    @property
    def data(self):
        def copy_from_host_async(source, size):
            assert size <= self.host.nbytes
            self.emulator.execute("upload")
            ctypes.memmove(self.host.ctypes.data, source, size)

        return SimpleNamespace(ptr=self.host.ctypes.data, copy_from_host_async=copy_from_host_async)

    def __len__(self):
        return len(self.host)

    def __iter__(self):
        return map(self._wrap, self.host)

    def __getitem__(self, index):
        return self._wrap(np.asarray(self.host[_unwrap_index(index)]))

    def __setitem__(self, index, value):
        assert isinstance(value, DeviceArray | int), "CuPy does not assign host arrays to slices"
        self.emulator.execute("assignment")
        self.host[_unwrap_index(index)] = _unwrap_index(value)

    def reshape(self, *shape):
        return self._wrap(self.host.reshape(*shape))

    def get(self, out=None, blocking=True):
        self.emulator.execute("download")
        out = np.empty(self.shape, self.dtype) if out is None else out
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self.host
        return out

    def __array__(self, *_, **__):
        raise TypeError("A device array is not implicitly converted to a NumPy array.")

    def __array_function__(self, function, _types, args, kwargs):
        assert function is np.concatenate
        self.emulator.execute("concatenation")
        return self._wrap(function([array.host for array in args[0]], **kwargs))


class Emulator:
    """Replaces the modules `cupy` and `cupyx`. `calls` lists the work that the host has queued."""

    ndarray = DeviceArray

    def __init__(self, compiler):
        self.compiler, self.calls, self.faults = compiler, [], []
        self.total_bytes, self.max_allocation_bytes = 2**36, 2**32
        local, emulator = threading.local(), self

        class Event:
            done = True

            def __init__(self, stream):
                self.stream = stream

            def synchronize(self):
                emulator.execute("synchronize")

        class Stream:
            def __init__(self, non_blocking=False):
                self.ptr, self.recorded = id(self), None

            def __enter__(self):
                vars(local).setdefault("streams", []).append(self)
                return self

            def __exit__(self, *_):
                local.streams.pop()

            def record(self):
                return Event(self)

            def wait_event(self, event):
                assert event.stream is not self
                emulator.execute("wait")

            def begin_capture(self):
                assert self.ptr
                self.recorded = []

            def end_capture(self):
                recorded, self.recorded = self.recorded, None
                emulator.execute("capture")
                return SimpleNamespace(launch=lambda: emulator.execute("graph", *recorded))

        class Device(nullcontext):
            mem_info = property(lambda _: (self.total_bytes, self.total_bytes))
            synchronize = staticmethod(lambda: self.execute("synchronize"))

        Stream.null = Stream()
        Stream.null.ptr = 0
        self.cuda = SimpleNamespace(
            Stream=Stream,
            Device=Device,
            get_current_stream=lambda: (getattr(local, "streams", None) or [Stream.null])[-1],
            get_cublas_handle=lambda: 1,
            nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
            runtime=SimpleNamespace(CUDA_R_32F=0, CUDA_R_16F=2),
            cublas=SimpleNamespace(
                CUBLAS_OP_N=0,
                CUBLAS_OP_T=1,
                CUBLAS_COMPUTE_32F=68,
                CUBLAS_GEMM_DEFAULT=-1,
                gemmStridedBatchedEx=self._run_gemm,
            ),
        )

    def count_calls(self):
        return Counter(self.calls)

    def execute(self, call_name, *functions):
        assert self.cuda.get_current_stream().recorded is None, f"{call_name} during a capture"
        self.calls.append(call_name)
        for function in functions:
            function()

    def empty(self, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if size > self.max_allocation_bytes:
            raise MemoryError(f"Out of memory allocating {size:,} bytes.")
        raw = np.full(size + 3 * GUARD_BYTES, 0xFF, np.uint8)
        start = GUARD_BYTES + -raw.ctypes.data % GUARD_BYTES
        inner = np.frombuffer(memoryview(raw)[start : start + size], dtype)
        weakref.finalize(inner, self._check_guards, raw, start, size)
        return DeviceArray(self, inner.reshape(shape))

    def _check_guards(self, raw, start, size):
        if min(raw[:start].min(), raw[start + size :].min()) < 0xFF:
            self.faults.append(f"a write outside an array of {size} bytes")
        raw[:] = 0xFF

    def zeros(self, shape, dtype):
        array = self.empty(shape, dtype)
        array[...] = 0
        return array

    empty_pinned = staticmethod(np.empty)

    def asarray(self, value, dtype=None):
        if isinstance(value, DeviceArray):
            return DeviceArray(self, np.asarray(value.host, dtype))
        array = self.empty(value.shape, dtype or value.dtype)
        self.execute("upload")
        array.host[...] = value
        return array

    def ascontiguousarray(self, array):
        return DeviceArray(self, np.ascontiguousarray(array.host))

    def RawModule(self, *, code, options):
        library = self.compiler.load_library(code)
        block_sizes = dict(re.findall(r"KERNEL\((\w+), (\d+)\)", code))
        return SimpleNamespace(
            get_function=lambda name: _Kernel(self, getattr(library, name), int(block_sizes[name]))
        )

    def _run_gemm(self, _handle, is_a_transposed, is_b_transposed, m, n, k, alpha, *arguments):
        """From cuBLAS's manual: C = alpha op(A) op(B) + beta C, with column-major matrices."""
        a, b, beta, c = arguments[:4], arguments[4:8], arguments[8], arguments[9:13]
        batch_count, compute_type, _algorithm = arguments[13:]
        alpha, beta = (ctypes.c_float.from_address(address).value for address in (alpha, beta))
        assert compute_type == 68 and beta == 0

        def get_matrices(address, data_type, leading_dim, stride, shape, is_transposed=False):
            row_count, column_count = shape[::-1] if is_transposed else shape
            assert leading_dim >= row_count
            assert address % 16 == leading_dim % 8 == 0, "the tensor cores would not be used"
            dtype = np.dtype(CUDA_DATA_TYPES[data_type])
            length = (batch_count - 1) * stride + (column_count - 1) * leading_dim + row_count
            memory = (ctypes.c_char * (dtype.itemsize * length)).from_address(address)
            strides = [dtype.itemsize * step for step in (stride, 1, leading_dim)]
            view = np.ndarray((batch_count, row_count, column_count), dtype, memory, 0, strides)
            return view.swapaxes(1, 2) if is_transposed else view

        self.execute("cublas")
        left = get_matrices(*a, (m, k), is_a_transposed).astype(np.float32)
        right = get_matrices(*b, (k, n), is_b_transposed).astype(np.float32)
        with np.errstate(all="ignore"):
            get_matrices(*c, (m, n))[...] = alpha * (left @ right)


class _Kernel:
    def __init__(self, emulator, function, block_size):
        self.emulator, self.function, self.block_size = emulator, function, block_size

    def __call__(self, grid, block, arguments):
        assert block == (self.block_size,) and grid[0] > 0
        assert [type(count) for count in arguments[4:]] == [np.uint32] * 2
        assert all(a is None or isinstance(a, DeviceArray | np.uint64) for a in arguments[:4])
        words = [a.data.ptr if isinstance(a, DeviceArray) else int(a or 0) for a in arguments]

        def run_grid():
            values = (ctypes.c_uint64 * 6)(*words)
            fault = self.emulator.compiler.launch(self.function, *grid, *block, values)
            assert fault is None

        recorded = self.emulator.cuda.get_current_stream().recorded
        self.emulator.execute("kernel", run_grid) if recorded is None else recorded.append(run_grid)
