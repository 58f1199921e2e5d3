"""Detects Git LFS pointers, which a clone made without Git LFS has instead of the real files."""

from nnet3c.errors import Error

POINTER_PREFIX = b"version https://git-lfs"


def check_not_lfs_pointer(header: bytes, location: object = "") -> None:
    """Raises if `header`, the first `len(POINTER_PREFIX)` or more bytes of a file, is a pointer."""
    if header.startswith(POINTER_PREFIX):
        cause = "The file is a Git LFS pointer: its content has not been downloaded."
        remedy = "Run `git lfs pull` in its repository, or download the file itself."
        raise Error(cause, remedy, str(location))
