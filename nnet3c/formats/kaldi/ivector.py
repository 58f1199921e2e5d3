"""Reads the Kaldi objects of online features: matrices, a diagonal GMM, an i-vector extractor."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.errors import Error, add_error_context, format_value
from nnet3c.formats.kaldi.reader import DAMAGED_FILE_REMEDY, Reader

_MAX_MAGNITUDE = 1e15


@contextmanager
def _open_reader(path: Path) -> Iterator[Reader]:
    with add_error_context(path), path.open("rb") as file, np.errstate(all="ignore"):
        reader = Reader(stream=file)
        reader.read_header()
        yield reader


def _validate_matrix(matrix: Floats) -> Floats:
    if matrix.size == 0:
        raise Error("A matrix is empty; expected at least one value.", DAMAGED_FILE_REMEDY)
    magnitude = np.abs(matrix).max()
    if not magnitude < _MAX_MAGNITUDE:
        cause = f"A matrix contains {magnitude:g}; expected magnitudes below {_MAX_MAGNITUDE:g}."
        raise Error(cause, DAMAGED_FILE_REMEDY)
    return matrix


def read_matrix(path: Path) -> Floats:
    with _open_reader(path) as reader:
        return _validate_matrix(reader.read_matrix())


def read_ubm(path: Path) -> Floats:
    """Returns one row per Gaussian. `row @ [y, y * y, 1]` is the log-likelihood of the frame y."""
    with _open_reader(path) as reader:
        token = reader.read_token()
        if token not in ("<DiagGMM>", "<DiagGMMBegin>"):
            raise reader.create_error(f"Expected a diagonal GMM, but found {format_value(token)}.")
        if reader.accept_token("<GCONSTS>"):  # Recomputed below, as in Kaldi.
            reader.read_vector()
        reader.expect_token("<WEIGHTS>")
        weights = reader.read_vector().astype(np.float64)
        reader.expect_token("<MEANS_INVVARS>")
        scaled_means = reader.read_matrix().astype(np.float64)
        reader.expect_token("<INV_VARS>")
        precisions = reader.read_matrix().astype(np.float64)
        if scaled_means.shape != precisions.shape or len(weights) != len(precisions):
            raise reader.create_error(
                f"The GMM's weights {weights.shape}, means {scaled_means.shape} "
                f"and variances {precisions.shape} differ in size."
            )
        terms = np.log(precisions / (2 * np.pi)) - scaled_means**2 / precisions
        constants = np.log(np.maximum(weights, 1e-300)) + terms.sum(axis=1) / 2
        return _validate_matrix(np.column_stack([scaled_means, -precisions / 2, constants]))


def read_extractor(path: Path) -> tuple[Floats, Floats, Floats]:
    """Returns `(linear, quadratic, prior_offset)`.

    For Gaussian `i`, `linear[i]` is inv(Sigma) M, and `quadratic[i]` is the packed lower triangle
    of M' inv(Sigma) M.
    """
    with _open_reader(path) as reader:
        reader.expect_token("<IvectorExtractor>")
        reader.expect_token("<w>")
        if reader.read_matrix().size:
            cause = "The Gaussian weights depend on the i-vector, which is not supported online."
            raise Error(cause, "Use an extractor from Kaldi's steps/online/nnet2.")
        reader.expect_token("<w_vec>")
        reader.read_vector()
        reader.expect_token("<M>")
        projections = [_validate_matrix(reader.read_matrix()) for _ in range(reader.read_integer())]
        shapes = sorted({projection.shape for projection in projections})
        if len(shapes) != 1:
            cause = f"The matrices of <M> have the shapes {shapes[:2]}; expected one shape."
            raise reader.create_error(cause)
        feature_dim, ivector_dim = shapes[0]
        triangle_indexes = np.flatnonzero(np.tri(ivector_dim))
        linear = np.empty((len(projections), feature_dim, ivector_dim), np.float32)
        quadratic = np.empty((len(projections), len(triangle_indexes)), np.float32)
        reader.expect_token("<SigmaInv>")
        for index, projection in enumerate(projections):
            weighted_projection = (
                _validate_matrix(reader.read_symmetric_matrix(feature_dim)) @ projection
            )
            linear[index] = weighted_projection
            quadratic[index] = (projection.T @ weighted_projection).take(triangle_indexes)
        reader.expect_token("<IvectorOffset>")
        return linear, quadratic, np.array([reader.read_float()])
