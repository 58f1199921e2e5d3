"""Reads and writes .npy and .npz files. Pickled objects are rejected."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Floats
from nnet3c.errors import Error, add_error_context
from nnet3c.formats.lfs import POINTER_PREFIX, check_not_lfs_pointer


@contextmanager
def _translate_parse_errors(suffix: str, save_function: str) -> Iterator[None]:
    try:
        yield
    except (OSError, Error):
        raise
    except Exception as error:  # NumPy does not wrap the exceptions of its parsers.
        cause = f"The file is not a {suffix} file of numbers: {str(error)[:100]}."
        raise Error(cause, f"Write it with numpy.{save_function}.") from None


def map_npy(path: str) -> Floats:
    """Memory-maps an array of any real dtype, which validates the header against the file size."""
    with add_error_context(path), _translate_parse_errors(".npy", "save"):
        with open(path, "rb") as file:
            check_not_lfs_pointer(file.read(len(POINTER_PREFIX)))
        array: Floats = np.lib.format.open_memmap(path, mode="r")
        if array.dtype.kind not in "fiu":
            cause = f"The array has values of type {array.dtype}; expected floats or integers."
            raise Error(cause, "Convert the array to float32.")
        return array


def to_float32(array: Floats) -> Floats:
    """Returns a float32 copy of `array`. Values that overflow become infinite, with no warning."""
    with np.errstate(all="ignore"):
        return np.array(array, np.float32)


def read_npz(data: bytes, names: Iterable[str]) -> dict[str, Floats]:
    """Returns those arrays of `names` that the .npz file `data` contains."""
    check_not_lfs_pointer(data)
    with _translate_parse_errors(".npz", "savez"), np.lib.npyio.NpzFile(io.BytesIO(data)) as arrays:
        assert arrays.zip
        unpacked_size = sum(member.file_size for member in arrays.zip.infolist())
        limits.MAX_UNPACKED_BYTES.check(max(0, unpacked_size - 16 * len(data)))
        return {name: arrays[name] for name in names if name in arrays}


def write_npy_header(file: IO[bytes], dtype: str, shape: tuple[int, ...]) -> None:
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
