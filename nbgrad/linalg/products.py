"""Products of vectors, and of several matrices."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.core.dtypes import bool_
from nbgrad.core.layout import as_int, wrap_dim
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.graph.out import deliver
from nbgrad.linalg.solving import identities, inv
from nbgrad.ops.joining import stack
from nbgrad.primitives import library

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _check_alike(name: str, first: Tensor, second: Tensor) -> None:
    check_tensor(first, name)
    check_tensor(second, name, "other")
    if first._spec.dtype is not second._spec.dtype:
        raise RuntimeError(f"{name}: Expected one dtype, but got {first.dtype} and {second.dtype}")


@fused("LinalgCross")
def _cross(a: Tensor, b: Tensor, *, dim: int) -> Tensor:
    if a.ndim != b.ndim or a.dtype is bool_:
        raise RuntimeError(
            "linalg.cross: inputs must have the same number of dimensions, and hold numbers, but "
            f"got {list(a.shape)} and {list(b.shape)} of {a.dtype}"
        )
    if not a.size(dim) == b.size(dim) == 3:
        raise RuntimeError(
            f"linalg.cross: inputs dimension {dim} must have length 3. Got {a.size(dim)} and "
            f"{b.size(dim)}"
        )
    x, y = a.unbind(dim), b.unbind(dim)
    return stack([x[i - 2] * y[i - 1] - x[i - 1] * y[i - 2] for i in range(3)], dim)


def cross(input: Tensor, other: Tensor, *, dim: int = -1, out: Tensor | None = None) -> Tensor:
    """The cross products of the three-vectors along ``dim``. The other dimensions broadcast."""
    _check_alike("linalg.cross", input, other)
    result = _cross(input, other, dim=wrap_dim(dim, input._spec.ndim))
    return deliver("linalg.cross", result, out, (input, other))


def cross_along_first(
    input: Tensor, other: Tensor, dim: int | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`linalg.cross`, by default along the first dimension of size 3."""
    check_tensor(input, "cross")
    if dim is None and 3 not in input.shape:
        raise RuntimeError(f"cross: no dimension of size 3 in input of shape {list(input.shape)}")
    return cross(input, other, dim=input.shape.index(3) if dim is None else dim, out=out)


@fused("LinalgVecdot")
def _vecdot(x: Tensor, y: Tensor, *, dim: int) -> Tensor:
    library.check_inexact("linalg.vecdot", x._spec)
    return (x.conj() * y).sum(dim)


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1, out: Tensor | None = None) -> Tensor:
    """The inner products along ``dim``, with ``x`` conjugated."""
    _check_alike("linalg.vecdot", x, y)
    return deliver("linalg.vecdot", _vecdot(x, y, dim=as_int(dim, "dim")), out)


def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """`nbgrad.diagonal`, by default of the last two dimensions."""
    check_tensor(A, "linalg.diagonal", "A")
    return A.diagonal(offset, dim1, dim2)


def matrix_power(input: Tensor, n: int, *, out: Tensor | None = None) -> Tensor:
    """The product of ``n`` copies of a square matrix, or of ``-n`` copies of its inverse."""
    name, n = "linalg.matrix_power", as_int(n, "n")
    check_tensor(input, name)
    library.check_matrices(name, input._spec, square=True)
    if n == 0:  # the copy keeps the history, through which the gradient is zero
        return deliver(name, input.clone().copy_(identities(input.shape[-1], input)), out)
    base = result = inv(input) if n < 0 else input
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return deliver(name, result.clone() if result is input else result, out)


def _cheapest_splits(sizes: Sequence[int]) -> dict[tuple[int, int], int]:
    """Where each run of matrices is last multiplied. Matrix ``i`` has the sizes at i and i + 1."""
    costs, splits = {(i, i + 1): 0 for i in range(len(sizes) - 1)}, {}
    for length in range(2, len(sizes)):
        for i, j in enumerate(range(length, len(sizes))):
            costs[i, j], splits[i, j] = min(
                (costs[i, k] + costs[k, j] + sizes[i] * sizes[k] * sizes[j], k)
                for k in range(i + 1, j)
            )
    return splits


def multi_dot(tensors: Sequence[Tensor], *, out: Any = None) -> Tensor:
    """The product of matrices, in the order that costs least. Those at the ends may be vectors."""
    name = "linalg.multi_dot"
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name}(): expected a list or tuple, not {type(tensors).__name__}")
    if len(tensors) < 2:
        raise RuntimeError(f"{name}(): expected at least 2 tensors but got {len(tensors)}")
    for first, second in itertools.pairwise(tensors):
        _check_alike(name, first, second)
    first, *middle, last = tensors
    if {first.ndim, last.ndim} - {1, 2} or any(each.ndim != 2 for each in middle):
        raise RuntimeError(
            f"{name}(): the first and last tensors must be 1D or 2D, and the others 2D, but got "
            f"{[list(each.shape) for each in tensors]}"
        )
    rows, columns = first.shape[:-1].numel(), last.shape[1:].numel()
    splits = _cheapest_splits([rows, *(each.shape[0] for each in tensors[1:]), columns])

    def product(start: int, stop: int) -> Tensor:
        if stop - start == 1:
            return tensors[start]
        return product(start, splits[start, stop]) @ product(splits[start, stop], stop)

    return deliver(name, product(0, len(tensors)), out)
