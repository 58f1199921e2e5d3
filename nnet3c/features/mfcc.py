"""Kaldi's MFCCs and filter banks, computed for several frames at a time."""

from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats, Ints
from nnet3c.features.fft import FftPlan, compute_power_spectra
from nnet3c.features.options import FeatureOptions
from nnet3c.features.simd import (
    COMPLEX_COUNT,
    VECTOR_SIZE,
    apply_affine,
    broadcast,
    copy_elements,
    load_vector,
    multiply_add,
    pack_affine,
    store_vector,
)
from nnet3c.features.window import WINDOW_PROTOTYPE, Window, apply_window, reflect_edges
from nnet3c.jit import jit_allocating, jit_internal

_EPSILON = np.finfo(np.float32).eps


class MelBanks(NamedTuple):
    """Bin i applies `weights[offsets[i] : offsets[i + 1]]` from FFT bin `first_fft_bins[i]` on."""

    weights: Floats
    offsets: Ints
    first_fft_bins: Ints
    use_power: bool
    use_log: bool

    @staticmethod
    def from_options(options: FeatureOptions) -> "MelBanks":
        frequencies = np.arange(options.fft_size // 2) * options.sample_rate / options.fft_size
        mels, edges = np.log1p(frequencies / 700), np.log1p(compute_mel_edges(options) / 700)
        bounds = np.searchsorted(mels, edges)
        triangles = [
            np.interp(mels[bounds[index] : bounds[index + 2]], edges[index : index + 3], [0, 1, 0])
            for index in range(options.bin_count)
        ]
        weights, offsets = np.concatenate(triangles), np.cumsum([0, *map(len, triangles)])
        return MelBanks(
            weights.astype(np.float32), offsets, bounds[:-2], options.use_power, options.use_log
        )


class MelTransform(NamedTuple):
    """The tables that convert samples to MFCCs or filter banks, which all streams share."""

    window: Window
    fft: FftPlan
    banks: MelBanks
    projection: Floats
    """Maps the mel bins to a frame's columns, packed by `pack_affine`."""
    dim: int
    energy_column: int
    """The column that holds the log energy, or -1."""
    energy_floor: float

    @staticmethod
    def from_options(options: FeatureOptions) -> "MelTransform":
        last_column = options.base_dim - 1
        return MelTransform(
            Window.from_options(options),
            FftPlan.from_size(options.fft_size),
            MelBanks.from_options(options),
            pack_affine(np.pad(compute_projection(options), ((0, 1), (0, 0)))),
            options.base_dim,
            (last_column if options.htk_compat else 0) if options.use_energy else -1,
            max(options.energy_floor, float(_EPSILON)),
        )


_INDEXES = np.empty(0, np.int64)
TRANSFORM_PROTOTYPE = MelTransform(
    WINDOW_PROTOTYPE,
    FftPlan.from_size(2),
    MelBanks(np.empty(0, np.float32), _INDEXES, _INDEXES, False, False),
    np.empty((0, 0, 0), np.float32),
    0,
    0,
    0.0,
)


def compute_mel_edges(options: FeatureOptions) -> Floats:
    """Returns frequencies in hertz. Mel bin i spans the elements from i to i + 2."""
    low, high = (700 + frequency for frequency in options.frequency_range)
    return np.geomspace(low, high, options.bin_count + 2) - 700


def compute_projection(options: FeatureOptions) -> Floats:
    """Returns the matrix from mel bins to a frame. The energy's column is zero.

    For MFCCs it is an orthonormal DCT-II, then the lifter.
    """
    bin_count, lifter = options.bin_count, options.lifter
    if not options.is_mfcc:
        return np.eye(bin_count, options.base_dim, options.use_energy and not options.htk_compat)
    orders, centres = np.arange(options.base_dim), np.arange(bin_count)[:, None] + 0.5
    basis: Floats = np.sqrt(2 / bin_count) * np.cos(np.pi / bin_count * centres * orders)
    basis[:, 0] *= 0 if options.use_energy else 1 if options.htk_compat else np.sqrt(0.5)
    if lifter:
        basis *= 1 + lifter / 2 * np.sin(np.pi * orders / lifter)
    return np.roll(basis, -1, axis=1) if options.htk_compat else basis


@jit_internal
def _apply_mel_banks(banks: MelBanks, spectra: Floats, lane_count: int, bins: Floats) -> None:
    """Fills `bins[lane]` for `lane_count` lanes of `spectra`, from `compute_power_spectra`."""
    if not banks.use_power:
        for row in range(0, len(spectra) - 2, 2):
            for lane in range(COMPLEX_COUNT):
                spectra[row, lane] = np.sqrt(spectra[row, lane] + spectra[row + 1, lane])
                spectra[row + 1, lane] = 0
    for index in range(bins.shape[1]):
        total, position = broadcast(0), banks.first_fft_bins[index] * VECTOR_SIZE
        for weight in banks.weights[banks.offsets[index] : banks.offsets[index + 1]]:
            total = multiply_add(weight, load_vector(spectra, position), total)
            position += VECTOR_SIZE
        store_vector(spectra, spectra.size - VECTOR_SIZE, total)
        for lane in range(lane_count):
            energy = spectra[-2, lane] + spectra[-1, lane]
            bins[lane, index] = np.log(max(energy, _EPSILON)) if banks.use_log else energy


@jit_allocating
def compute_features(
    transform: MelTransform,
    samples: Floats,
    origin: int,
    sample_count: int,
    first_frame: int,
    frames: Floats,
) -> None:
    """Fills the first `transform.dim` columns of `frames`, which start at `first_frame`.

    `samples` starts at index `origin` of a stream of `sample_count` samples so far.
    """
    window, fft, banks, projection, dim, energy_column, energy_floor = transform
    size, fft_size = len(window.weights), 2 * len(fft.roots)
    signals = np.zeros((2, fft_size + 2, COMPLEX_COUNT), np.float32)  # Two rows are scratch.
    buffers = np.zeros((2, fft_size + 1), np.float32)
    bins = np.zeros((COMPLEX_COUNT, len(banks.first_fft_bins)), np.float32)
    energies = np.empty(COMPLEX_COUNT, np.float32)
    outputs = np.zeros((COMPLEX_COUNT, len(projection) * VECTOR_SIZE), np.float32)
    for first_row in range(0, len(frames), COMPLEX_COUNT):
        lane_count = min(len(frames) - first_row, COMPLEX_COUNT)
        for lane in range(lane_count):
            frame_index = first_frame + first_row + lane
            start = window.first_start + frame_index * window.shift
            reflect_edges(samples, origin, start, start + size, sample_count)
            energies[lane] = apply_window(window, frame_index, samples[start - origin :], buffers)
            for index in range(fft_size):
                signals[0, index, lane] = buffers[0, index]
        spectra = signals[compute_power_spectra(fft, signals)]
        _apply_mel_banks(banks, spectra, lane_count, bins)
        apply_affine(bins, lane_count, projection, outputs)
        for lane in range(lane_count):
            if energy_column >= 0:
                outputs[lane, energy_column] = np.log(max(energies[lane], energy_floor))
            copy_elements(outputs[lane], frames[first_row + lane][:dim])
