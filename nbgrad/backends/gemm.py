"""A product's strides, simplified, and as the arguments of BLAS's ``gemm`` on any device."""

from typing import NamedTuple

import numpy as np

from nbgrad.backends.base import Product
from nbgrad.core.dtypes import dtype as DType

LARGEST_INT = 2**31 - 1

# A loop dimension: its size, then its strides in the left and right factors and in the result.
type Dim = tuple[int, int, int, int]


def joined(dims: list[Dim]) -> list[Dim]:
    """Join the dimensions that every operand steps through evenly. The innermost comes last."""
    merged: list[Dim] = []
    for dim in dims:
        if merged and all(outer == inner * dim[0] for outer, inner in zip(merged[-1][1:], dim[1:])):
            dim = (merged.pop()[0] * dim[0], *dim[1:])
        merged.append(dim)
    return merged


class BlasForm(NamedTuple):
    """BLAS is column-major, so it is asked for the transposed product: right first, then left."""

    transposed: tuple[bool, bool]
    pitches: tuple[int, int, int]  # the leading dimensions, with the result's last


def factor_form(product: Product, side: int) -> tuple[bool, int] | None:
    """Whether the left (0) or right (1) factor is transposed, and its pitch, if it suits BLAS."""
    down, across = ((-3, -1), (-1, -2))[side]
    rows, columns = product.shape[down], product.shape[across]
    strides = (product.left, product.right)[side].strides
    if strides[across] == 1 and columns <= strides[down] <= LARGEST_INT:
        return False, strides[down]
    if strides[down] == 1 and rows <= strides[across] <= LARGEST_INT:
        return True, strides[across]
    return None


def blas_form(product: Product) -> BlasForm | None:
    left = factor_form(product, 0)
    right = factor_form(product, 1)
    pitch = product.result.strides[-3]
    if left is None or right is None or max(*product.shape[-3:], pitch) > LARGEST_INT:
        return None
    return BlasForm((right[0], left[0]), (right[1], left[1], pitch))


def one_and_zero(dtype: DType) -> list[int]:
    """The factors alpha and beta, in two words each."""
    factors = np.zeros(32 // dtype.itemsize, dtype.numpy)
    factors[0] = 1
    return factors.view(np.int64).tolist()
