"""Records a run's completed items, so that `--resume` skips them and no run discards them.

The journal is stored next to the first output's .partial file, or in the output directory, and is
removed at the end. Its first line is a hash of the settings. Each other line is a key, a checksum
of its input, the size and modification time of its input files, and the length of every output
once that key had been written. If the journal is lost, only the recorded work is repeated.
"""

import hashlib
import json
import logging
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, Protocol

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.atomic_file import (
    OWNER_READ_WRITE,
    FileLockedError,
    get_file_size,
    get_partial_path,
    lock_file,
    open_with_permissions,
)
from nnet3c.corpus.signals import raise_pending_signal
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.kaldi.specifiers import is_regular_output, list_referenced_paths, open_output

_ARCHIVE_SUFFIX = re.compile(r"(:\d+)?(\[[\d:, ]*\])?$")
_RESTART_REMEDY = "or replace --resume with --overwrite to start again."


class SkipPredicate(Protocol):
    """The signature of `Journal.should_skip`."""

    def __call__(self, key: str, /, *identities: str | Floats) -> bool: ...


class _Fingerprint(NamedTuple):
    checksum: int
    file_versions: dict[str, list[int]]


class Journal:
    """The progress of one run. `completed_count` is the number of items that resuming skips.

    Enter `lock_outputs` first. Then open each output through `open`, inside `track_run`.
    """

    def __init__(
        self,
        outputs: Sequence[str],
        settings: object,
        model_files: Sequence[str],
        resume: bool,
        output_directory: str | None = None,
        *,
        overwrite: bool = False,
    ) -> None:
        """`output_directory` is for a run that writes a whole file there for each key."""
        self.outputs = outputs
        self.resume = resume
        self.overwrite = overwrite
        self.completed_count = 0
        self.recorded_keys: set[str] = set()
        """All keys that the resumed run wrote, even those that have to be recomputed."""
        self._completed_checksums: dict[str, list[int]] = defaultdict(list)
        self._pending_fingerprints: dict[str, list[_Fingerprint]] = defaultdict(list)
        self._lengths = dict.fromkeys(outputs, 0)
        self._streams: dict[str, IO[bytes]] = {}
        self._file: IO[bytes] | None = None
        self._kept_bytes = 0
        self._is_resumable = all(map(is_regular_output, outputs))
        if resume and not self._is_resumable:
            name = next(name for name in outputs if not is_regular_output(name))
            cause = f"The output {format_value(name)} is a pipe or a device; --resume needs a file."
            raise Error(cause, "Specify a regular file, or remove --resume.")
        self._output_directory = output_directory
        self.path = get_partial_path(
            Path(f"{outputs[0]}.journal") if outputs else Path(output_directory or "", ".journal")
        )
        self._header = _hash_settings(settings, model_files)

    @property
    def output_files(self) -> list[str]:
        return list(filter(is_regular_output, self.outputs))

    @contextmanager
    def lock_outputs(self) -> Iterator[None]:
        """Locks the outputs. Loads an unfinished run if resuming, or raises unless overwriting."""
        with ExitStack() as stack:
            for name in self.output_files:
                stack.enter_context(lock_file(Path(name)))
            if self._output_directory:
                with add_error_context(self._output_directory):
                    os.makedirs(self._output_directory, exist_ok=True)
            if not self.outputs:
                try:
                    stack.enter_context(lock_file(self.path))
                except FileLockedError:
                    if self.resume:
                        raise
                    # Runs may share a directory, as under `xargs -P`: each file has its own lock.
                    self._is_resumable = False
            if self.resume and self.path.exists():
                with add_error_context(self.path), self.path.open("rb") as file:
                    self._read_entries(file)
            elif not (self.resume or self.overwrite):
                self._check_unfinished_run()
            yield

    def _check_unfinished_run(self) -> None:
        has_journal = self._is_resumable and self.path.exists()
        if has_journal and not self.outputs:
            raise create_unfinished_run_error(self._output_directory, can_resume=True)
        check_partial_files(map(Path, self.output_files), has_journal)

    def _read_entries(self, file: IO[bytes]) -> None:
        if (header := file.readline()) != self._header:
            if not header.endswith(b"\n"):
                return
            cause = "The interrupted run used a different model or other options."
            raise Error(cause, f"Use the same ones, {_RESTART_REMEDY}")
        sizes = [get_file_size(get_partial_path(Path(name))) for name in self._lengths]
        changed_file = None
        with suppress(ValueError, TypeError):  # The last line may be truncated.
            for line in file:
                key, checksum, file_versions, *lengths = json.loads(line)
                is_on_disk = all(
                    0 <= length <= size for length, size in zip(lengths, sizes, strict=True)
                )
                if not (is_on_disk and line.endswith(b"\n")):
                    break
                self.recorded_keys.add(key)
                # Outputs are only appended to, so all that follows a stale entry is dropped too.
                if changed_file := changed_file or _find_changed_file(dict(file_versions)):
                    continue
                self.completed_count += 1
                self._completed_checksums[key].append(checksum)
                self._lengths, self._kept_bytes = dict(zip(self._lengths, lengths)), file.tell()
        if changed_file:
            message = f"{changed_file} has changed since the interrupted run; resuming from it."
            logging.getLogger("nnet3c").warning(message)

    def should_skip(self, key: str, /, *identities: str | Floats) -> bool:
        """Returns whether the resumed run completed the item `key`. Call once for each item.

        A repeated key is skipped as many times as it was completed.
        Each of `identities` is the item's data, or a string such as its file name or command.
        """
        if not self._is_resumable:
            return False
        checksum = 0
        for identity in identities:
            data = os.fsencode(identity) if isinstance(identity, str) else np.ravel(identity).data
            checksum = zlib.crc32(data, checksum)
        if not (checksums := self._completed_checksums.get(key)):
            names = list_referenced_paths(
                identity for identity in identities if isinstance(identity, str)
            )
            files = {*names, *(_ARCHIVE_SUFFIX.sub("", name) for name in names)}
            self._pending_fingerprints[key].append(
                _Fingerprint(checksum, _get_file_versions(files))
            )
            return False
        if checksum not in checksums:
            cause = f"The interrupted run had other data for {format_value(key)}."
            raise Error(cause, f"Use the same input, {_RESTART_REMEDY}")
        checksums.remove(checksum)
        return True

    @property
    def is_resuming(self) -> bool:
        return self._kept_bytes > 0

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Opens the output `name`. An exception truncates it to the last `flush_outputs`."""
        with open_output(name, self._lengths[name]) as stream:
            is_file = is_regular_output(name)
            if is_file:
                self._streams[name] = stream
            try:
                yield stream
            except BaseException:
                if is_file:
                    with suppress(OSError):
                        stream.truncate(self._lengths[name])
                raise

    def read_resumed_lines(self, name: str) -> Iterator[bytes]:
        """Yields the lines that the resumed run wrote to `name`. Call directly after `open`."""
        if self._lengths[name]:
            with get_partial_path(Path(name)).open("rb") as file:
                yield from file

    def flush_outputs(self) -> None:
        """Flushes the outputs, so that a failure does not truncate them. Records no key."""
        for name, stream in self._streams.items():
            with add_error_context(name):
                stream.flush()
        self._lengths |= {name: stream.tell() for name, stream in self._streams.items()}

    def record_item(self, key: str) -> None:
        raise_pending_signal()  # An audio decoder may have treated the signal as end of file.
        self.flush_outputs()
        if not self._is_resumable:
            return
        fingerprint, *remaining = self._pending_fingerprints.pop(key, [_Fingerprint(0, {})])
        if remaining:
            self._pending_fingerprints[key] = remaining
        with add_error_context(self.path):
            if self._file is None:
                self._file = open_with_permissions(self.path, OWNER_READ_WRITE, self._kept_bytes)
                self._file.write(b"" if self._kept_bytes else self._header)
            entry = [key, *fingerprint, *self._lengths.values()]
            self._file.write(json.dumps(entry).encode() + b"\n")
            self._file.flush()

    def check_failures(self, failure_count: int) -> None:
        """Raises if incomplete results would replace earlier ones. Call before closing outputs."""
        if failure_count and not self.overwrite and any(map(get_file_size, self.output_files)):
            cause = f"{failure_count:,} of the inputs failed, so the earlier output was kept."
            remedy = "Add --resume to retry them, and --overwrite to replace it despite failures."
            raise Error(cause, remedy if self._is_resumable else "Add --overwrite to replace it.")

    @contextmanager
    def track_run(self) -> Iterator[None]:
        """Truncates the journal to the resumed entries on entry, and removes it on success."""
        with add_error_context(self.path):
            if self._kept_bytes:
                os.truncate(self.path, self._kept_bytes)
            elif self._is_resumable:
                self.path.unlink(missing_ok=True)
        try:
            yield
        finally:
            if self._file:
                with suppress(OSError):  # `record` has already raised the error of a full disk.
                    self._file.close()
        if self._is_resumable:
            self.path.unlink(missing_ok=True)


def check_partial_files(outputs: Iterable[Path], can_resume: bool) -> None:
    """Raises if the partial file of any of `outputs` has content."""
    for partial in map(get_partial_path, outputs):
        if get_file_size(partial):
            raise create_unfinished_run_error(partial, can_resume)


def create_unfinished_run_error(location: object, can_resume: bool) -> Error:
    alternative = "Add --resume to continue that run" if can_resume else "Rename it to keep them"
    remedy = f"{alternative}, or add --overwrite to discard them."
    return Error("The output contains the results of an unfinished run.", remedy, str(location))


def _hash_settings(settings: object, model_files: Iterable[str]) -> bytes:
    """Returns the journal's first line: a hash of `settings` and the versions of `model_files`."""
    statuses = [os.stat(name) for name in sorted(model_files) if os.path.isfile(name)]
    text = repr((settings, [(status.st_size, status.st_mtime_ns) for status in statuses]))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest().encode() + b"\n"


def _get_file_versions(names: Iterable[str]) -> dict[str, list[int]]:
    """Maps each of `names` that is a regular file to its size and modification time."""
    statuses = {name: os.stat(name) for name in names if os.path.isfile(name)}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in statuses.items()}


def _find_changed_file(file_versions: dict[str, list[int]]) -> str | None:
    """Returns the first file that differs from its entry in `file_versions`, or None.

    A deleted file does not count as changed, because its result cannot be recomputed.
    """
    current = _get_file_versions(file_versions)
    return next((name for name in current if current[name] != file_versions[name]), None)
