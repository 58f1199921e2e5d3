"""The trained parameters and the options of i-vector extraction, which all streams share."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.errors import create_mismatch_error
from nnet3c.features.cmvn import CmvnOptions, CmvnState
from nnet3c.features.simd import pack_affine, pad_columns
from nnet3c.formats.array_cache import load_or_prepare_arrays
from nnet3c.formats.kaldi.ivector import read_extractor, read_matrix, read_ubm
from nnet3c.formats.kaldi.option_file import OptionFile
from nnet3c.formats.model_directory import ExtractorFiles
from nnet3c.jit import make_read_only

_VOSK_OPTIONS = OptionFile().apply_overrides({"max-count": 100})
"""Fixed in Vosk's code."""


class IvectorExtractor(NamedTuple):
    """The defaults are those of a model without i-vectors, and give kernels the fields' types."""

    cmvn: CmvnOptions = CmvnState.from_options(None).options
    lda: Floats = np.empty((0, 0, 0), np.float32)
    """Packed by `pack_affine`, like `ubm`."""
    ubm: Floats = np.empty((0, 0, 0), np.float32)
    linear: Floats = make_read_only(np.empty((0, 0), np.float32))
    """`lda_dim` rows for each Gaussian. Padded by `pad_columns`, like `quadratic`."""
    quadratic: Floats = make_read_only(np.empty((0, 0), np.float32))
    """One row for each Gaussian."""
    dim: int = 0
    lda_dim: int = 0
    prior_offset: float = 0.0
    left_context: int = 0
    right_context: int = 0
    period: int = 0
    num_gselect: int = 0
    min_post: float = 0.0
    posterior_scale: float = 0.0
    max_count: float = 0.0
    iteration_count: int = 0
    has_normalized_stats: bool = False
    """Whether CMVN applies to the accumulated features, and not only to Gaussian selection."""

    @staticmethod
    def from_files(files: ExtractorFiles) -> "IvectorExtractor":
        splice = OptionFile.read(files.splice_config, ("left-context", "right-context"))
        left_context = splice.get_integer("left-context", 4, 0, 100)
        right_context = splice.get_integer("right-context", 4, 0, 100)
        cmvn = CmvnOptions.from_files(files.global_stats, files.cmvn_config)
        lda, ubm = read_matrix(files.lda), read_ubm(files.ubm)
        linear, quadratic, (prior_offset, dim) = load_or_prepare_arrays(
            [files.extractor], partial(_read_padded_extractor, files.extractor)
        )
        spliced_dim = (left_context + 1 + right_context) * cmvn.dim
        _check_shapes(files, lda, ubm, linear, spliced_dim)
        options = _VOSK_OPTIONS if files.options is None else files.options
        return IvectorExtractor(
            cmvn=cmvn,
            lda=pack_affine(np.pad(lda.T, ((0, spliced_dim + 1 - lda.shape[1]), (0, 0)))),
            ubm=pack_affine(ubm.T),
            linear=linear.reshape(-1, linear.shape[2]),
            quadratic=quadratic,
            dim=int(dim),
            lda_dim=len(lda),
            prior_offset=float(prior_offset),
            left_context=left_context,
            right_context=right_context,
            period=options.get_integer("ivector-period", 10, 1),
            num_gselect=min(options.get_integer("num-gselect", 5, 1), len(ubm)),
            min_post=options.get_float("min-post", 0.025, 0, 0.5),
            posterior_scale=options.get_float("posterior-scale", 0.1, 0, 1),
            max_count=options.get_float("max-count", 0, 0, 1e30),
            iteration_count=options.get_integer("num-cg-iters", 15, 1, 1000),
            has_normalized_stats=options.get_boolean("online-cmvn-iextractor", False),
        )


def _read_padded_extractor(path: Path) -> list[Floats]:
    linear, quadratic, prior_offset = read_extractor(path)
    return [pad_columns(linear), pad_columns(quadratic), np.append(prior_offset, linear.shape[2])]


def _check_shapes(
    files: ExtractorFiles, lda: Floats, ubm: Floats, linear: Floats, spliced_dim: int
) -> None:
    gaussian_count, lda_dim, _ = linear.shape
    if lda.shape[1] not in (spliced_dim, spliced_dim + 1):
        raise create_mismatch_error(
            files.lda,
            f"takes {lda.shape[1]} values",
            f"{files.splice_config} and {files.global_stats}",
            f"give {spliced_dim}",
        )
    if len(lda) != lda_dim:
        raise create_mismatch_error(
            files.lda, f"gives {len(lda)} values", files.extractor, f"takes {lda_dim}"
        )
    if ubm.shape != (gaussian_count, 2 * lda_dim + 1):
        raise create_mismatch_error(
            files.ubm,
            f"has {len(ubm)} Gaussians of dimension {ubm.shape[1] // 2}",
            files.extractor,
            f"has {gaussian_count} of dimension {lda_dim}",
        )
