"""Runs a WaveNet over a file of conditioning vectors, block by block, and writes its samples."""

import wave
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np

from nnet3c.arrays import Bools, Floats, Ints
from nnet3c.errors import Error
from nnet3c.formats.npy import map_npy, to_float32, write_npy_header
from nnet3c.network import Network
from nnet3c.runtime.model import Model
from nnet3c.validation import validate_integer

BLOCK_SIZE = 1024
MAX_SAMPLE_RATE = 1_000_000


class WaveNetInputs:
    """Blocks of conditioning and selectors. Each maps its files anew, to bound resident memory."""

    def __init__(
        self, network: Network, conditioning: str, selectors: str | None, seed: int | None
    ) -> None:
        if selectors and seed is not None:
            raise Error("Both --selectors and --seed are given.", "Remove one of them.")
        self._conditioning_path = conditioning
        self._selectors_path = selectors
        self._rng = np.random.default_rng(validate_integer("--seed", seed or 0, 0))
        shape = map_npy(conditioning).shape
        width = network.dims["a0"]
        layer_count = network.inputs["conditioning"] // width
        if shape[1:] not in ((layer_count, width), (layer_count * width,)):
            cause = f"--conditioning has shape {shape}; expected (samples, {layer_count}, {width})."
            raise Error(cause, "Specify an array of samples x layers x 2R.", conditioning)
        self.sample_count: int = shape[0]
        if selectors:
            shape = map_npy(selectors).shape
            if shape not in ((self.sample_count,), (self.sample_count, 1)):
                cause = f"--selectors has shape {shape}; expected ({self.sample_count},)."
                raise Error(
                    cause, "Specify one number for each sample of --conditioning.", selectors
                )

    def __iter__(self) -> Iterator[dict[str, Floats]]:
        for start in range(0, self.sample_count, BLOCK_SIZE):
            conditioning = _read_block(self._conditioning_path, start)
            _check_values(
                np.isfinite(conditioning),
                conditioning,
                "finite numbers",
                self._conditioning_path,
                start,
            )
            if self._selectors_path:
                selectors = _read_block(self._selectors_path, start)
                is_in_range = (selectors >= 0) & (selectors <= 1)
                _check_values(
                    is_in_range, selectors, "numbers from 0 to 1", self._selectors_path, start
                )
            else:
                selectors = self._rng.random((len(conditioning), 1), np.float32)
            yield {"conditioning": conditioning, "selectors": selectors}


def _read_block(name: str, start: int) -> Floats:
    block = to_float32(map_npy(name)[start : start + BLOCK_SIZE])
    return block.reshape(len(block), -1)


def _check_values(is_valid: Bools, block: Floats, expected: str, name: str, start: int) -> None:
    if not is_valid.all():
        row, column = np.argwhere(~is_valid)[0]
        cause = f"Sample {start + row} is out of range: {block[row, column]:g}."
        raise Error(cause, f"Expected {expected}.", name)


def generate_indexes(model: Model, inputs: WaveNetInputs) -> Iterator[Ints]:
    stream = model.stream()
    for block in inputs:
        yield stream.push(block)[:, 0].astype("<i4")
    yield stream.finish()[:, 0].astype("<i4")


def check_output(name: str, sample_rate: int) -> None:
    if Path(name).suffix.lower() not in (".npy", ".wav"):
        cause = f"OUT has the suffix {Path(name).suffix!r}; expected .npy or .wav."
        raise Error(cause, "Use .npy for sample indexes or .wav for audio.", name)
    if not 1 <= sample_rate <= MAX_SAMPLE_RATE:
        cause = f"--sample-rate is {sample_rate}; expected 1 to {MAX_SAMPLE_RATE:,}."
        raise Error(cause, "Specify the rate in Hz, such as 16000.")


def write_samples(
    file: IO[bytes],
    name: str,
    blocks: Iterable[Ints],
    sample_count: int,
    level_count: int,
    sample_rate: int,
) -> None:
    """Writes `blocks` as indexes if `name` ends in .npy, and otherwise as 16-bit audio.

    Audio is decoded by the mu-law with mu = `level_count` - 1.
    After an exception, the header gives the number of samples that were written.
    """
    remaining = iter(blocks)
    blocks = chain([next(remaining)], remaining)  # A failure in the first block writes no header.
    if Path(name).suffix.lower() == ".npy":
        _write_indexes(file, blocks, sample_count)
        return
    mu_law_levels = np.linspace(-1, 1, level_count)
    amplitudes = (
        np.sign(mu_law_levels) * (level_count ** np.abs(mu_law_levels) - 1) / (level_count - 1)
    )
    pcm_values = np.rint(32767 * amplitudes).astype(np.int16)
    with wave.open(file, "wb") as audio:
        audio.setparams((1, 2, sample_rate, sample_count, "NONE", ""))
        for block in blocks:
            audio.writeframesraw(pcm_values[block].tobytes())


def _write_indexes(file: IO[bytes], blocks: Iterable[Ints], sample_count: int) -> None:
    write_npy_header(file, "<i4", (sample_count,))
    written_count = 0
    try:
        for block in blocks:
            file.write(block.tobytes())
            written_count += len(block)
    finally:
        if written_count < sample_count and file.seekable():
            file.seek(0)  # NumPy pads the header, so its length does not depend on the count.
            write_npy_header(file, "<i4", (written_count,))
