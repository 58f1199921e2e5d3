"""Scale folding and constant packing, shared by the back ends that generate code."""

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.compiler.instructions import Kernel
from nnet3c.network import expressions as ex


def fold_scales(kernel: Kernel, scales: Floats | None) -> ex.Expr:
    """Returns `kernel.expr` with each column of its MatMul multiplied by its element of `scales`.

    In the epilogue, the scale of quantised weights shares one FMA with the bias.
    """
    if scales is None:
        return kernel.expr
    return ex.rewrite(kernel.expr, lambda e: e * scales if isinstance(e, ex.MatMul) else e)


def walk_epilogue(root: ex.Expr) -> list[ex.Expr]:
    """Returns the subexpressions of `root`, without the taps of its matrix multiplication."""
    return ex.walk(root, lambda expr: not isinstance(expr, ex.MatMul))


def is_vector_constant(expr: ex.Expr) -> bool:
    """Returns whether `expr` is a constant whose columns differ, and so cannot be an immediate."""
    return isinstance(expr, ex.Constant) and bool(np.any(expr.values[1:] != expr.values[0]))


class ParameterBlock:
    """A kernel's vector constants and gather indexes, as one array of 32-bit words.

    Each is padded to a multiple of `alignment` words. Indexes are multiplied by `index_scale`.
    """

    def __init__(self, alignment: int, index_scale: int = 1) -> None:
        self._alignment, self._index_scale = alignment, index_scale
        self._segments: list[Floats] = [np.zeros(0, np.float32)]
        self.offsets: dict[ex.Expr, int] = {}

    def add_parameter(self, expr: ex.Expr) -> int:
        """Appends the Constant or Gather `expr` unless present, and returns its offset in words."""
        if expr not in self.offsets:
            if isinstance(expr, ex.Gather):
                words = (self._index_scale * expr.index).astype(np.int32).view(np.float32)
            else:
                assert isinstance(expr, ex.Constant)
                words = expr.values.astype(np.float32)
            self.offsets[expr] = sum(map(len, self._segments))
            self._segments.append(np.pad(words, (0, -len(words) % self._alignment)))
        return self.offsets[expr]

    def to_array(self) -> Floats:
        return np.concatenate(self._segments)


def pack_parameters(root: ex.Expr, alignment: int) -> tuple[Floats, dict[ex.Expr, int]]:
    """Returns the ParameterBlock of `root` as an array, and each parameter's offset in words."""
    block = ParameterBlock(alignment)
    for expr in ex.walk(root):
        if isinstance(expr, ex.Gather) or is_vector_constant(expr):
            block.add_parameter(expr)
    return block.to_array(), block.offsets
