"""Norms of vectors and matrices, and condition numbers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nbgrad.core import dtypes
from nbgrad.core.layout import as_ints, wrap_dim
from nbgrad.core.promotion import promote_types
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.graph.families.reductions import reduced_dims
from nbgrad.graph.out import deliver
from nbgrad.linalg.decompositions import svdvals
from nbgrad.ops import statistics
from nbgrad.ops.conversion import cast, widened
from nbgrad.ops.scalars import as_real
from nbgrad.primitives import library, solves
from nbgrad.primitives.logic import where

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def _in_dtype(name: str, x: Tensor, dtype: Any) -> Tensor:
    given = x._spec.dtype
    library.check_inexact(name, x._spec)
    if dtype is None:
        return x
    dtype = dtypes.as_dtype(dtype)
    if dtype.kind != given.kind or promote_types(given, dtype) is not dtype:
        raise RuntimeError(
            f"{name}: dtype must be of the input's kind and no narrower: got {dtype} for {given}"
        )
    return cast(x, dtype)


@fused("LinalgVectorNorm")
def _vector_norm(
    x: Tensor, *, ord: float, dim: tuple[int, ...] | None, keepdim: bool, dtype: Any
) -> Tensor:
    x = _in_dtype("linalg.vector_norm", x, dtype)
    if (ord < 0 or ord == math.inf) and any(not x.shape[d] for d in reduced_dims(dim, x.ndim)):
        raise RuntimeError(
            f"linalg.vector_norm cannot compute the {ord} norm over no elements, because the "
            f"operation does not have an identity: the shape is {list(x.shape)}"
        )
    return statistics.norm(x, ord, dim, keepdim)


def vector_norm(
    input: Tensor,
    ord: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    out: Tensor | None = None,
) -> Tensor:
    """``sum(abs(input) ** ord) ** (1 / ord)``, or for order 0 the number of non-zero elements."""
    check_tensor(input, "linalg.vector_norm")
    dims = None if dim is None else as_ints(dim, "dim")
    result = _vector_norm(input, ord=as_real(ord, "ord"), dim=dims, keepdim=keepdim, dtype=dtype)
    return deliver("linalg.vector_norm", result, out)


def _matrix_order(name: str, ord: Any) -> Any:
    ord = ord if isinstance(ord, str) else as_real(ord, "ord")
    if ord not in _MATRIX_ORDERS:
        raise RuntimeError(f"{name}: Order {ord} not supported. Use one of {_MATRIX_ORDERS}.")
    return ord


def matrix_norm(
    input: Tensor,
    ord: Any = "fro",
    dim: Any = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: Any = None,
    out: Tensor | None = None,
) -> Tensor:
    """The Frobenius ("fro") or nuclear ("nuc") norm, or the norm that a vector norm induces.

    That is the largest column sum for 1, singular value for 2, and row sum for infinity. A negative
    order gives the smallest.
    """
    name = "linalg.matrix_norm"
    check_tensor(input, name)
    library.check_matrices(name, input._spec)
    x, ord = _in_dtype(name, input, dtype), _matrix_order(name, ord)
    dims = tuple([wrap_dim(each, x.ndim) for each in as_ints(dim, "dim")])
    if len(dims) != 2 or dims[0] == dims[1]:
        raise RuntimeError(f"{name}: dim must be a 2-tuple of different dimensions. Got {dim}")
    if ord == "fro":
        return vector_norm(x, 2, dims, keepdim, out=out)
    if ord == "nuc":
        return deliver(name, statistics.norm(x, "nuc", dims, keepdim), out)
    matrices = widened(x).movedim(dims, (-2, -1))
    if abs(ord) == 2:
        sizes = svdvals(matrices)
    else:
        sizes = vector_norm(matrices, 1, -2 if abs(ord) == 1 else -1)
    if not sizes.shape[-1] and ord > 0:
        result = sizes.sum(-1)
    else:
        result = sizes.amax(-1) if ord > 0 else sizes.amin(-1)
    if keepdim:
        result = result.unsqueeze(min(dims)).unsqueeze(max(dims))
    return deliver(name, cast(result, x.dtype.to_real()), out)


def norm(
    input: Tensor,
    ord: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    out: Tensor | None = None,
) -> Tensor:
    """`vector_norm` over one dimension, or `matrix_norm` over two.

    With neither ``ord`` nor ``dim``, the 2-norm of all elements.
    """
    check_tensor(input, "linalg.norm")
    count = input._spec.ndim if dim is None else len(as_ints(dim, "dim"))
    if count not in (1, 2) and (ord is not None or dim is not None):
        raise RuntimeError(
            f"linalg.norm: dim must be of length 1 or 2, or else the input 1D or 2D, but got {dim} "
            f"for shape {list(input.shape)}"
        )
    if ord is not None and (count == 2 or isinstance(ord, str)):
        dim = (-2, -1) if dim is None else dim
        return matrix_norm(input, ord, dim, keepdim, dtype=dtype, out=out)
    return vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype, out=out)


def cond(input: Tensor, p: Any = None, *, out: Tensor | None = None) -> Tensor:
    """A `matrix_norm` of a matrix times that of its inverse. By default the order is 2."""
    name = "linalg.cond"
    check_tensor(input, name)
    p = 2 if p is None else _matrix_order(name, p)
    library.check_factorisable(name, input._spec, square=p not in (2, -2))
    if not input.numel():
        result = input.real.sum((-2, -1))
    elif p in (2, -2, "nuc"):
        values = svdvals(input)
        if p == "nuc":
            result = values.sum(-1) * values.reciprocal().sum(-1)
        else:
            largest, smallest = values[..., 0], values[..., -1]
            result = largest / smallest if p == 2 else smallest / largest
    else:
        inverse = solves.inverse.call((input, solves.lu(input.detach(), name, False)))
        result = matrix_norm(input, p) * matrix_norm(inverse, p)
    if p not in (2, -2):
        result = where(result.isnan(), math.inf, result)
    return deliver(name, result, out, casts=True)
