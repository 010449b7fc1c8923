"""Distances between points, and limits on them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbgrad.core.layout import replaced, wrap_dim
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.graph.out import deliver
from nbgrad.ops.conversion import cast, widened
from nbgrad.ops.mutating import in_place_of
from nbgrad.ops.scalars import as_real
from nbgrad.ops.statistics import norm
from nbgrad.primitives.arithmetic import root_of_squares
from nbgrad.primitives.logic import where

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_IF_NECESSARY = "use_mm_for_euclid_dist_if_necessary"
_ALWAYS, _NEVER = "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"
_FEW_POINTS, _FEW_COORDINATES = 25, 4  # up to either, differences are no slower than a product


def dist(input: Tensor, other: Tensor, p: Any = 2) -> Tensor:
    """The ``p``-norm of ``input - other``."""
    check_tensor(input, "dist")
    return norm(input - other, p)


def renorm(
    input: Tensor, p: float, dim: int, maxnorm: float, *, out: Tensor | None = None
) -> Tensor:
    """Each slice along ``dim``, scaled down if its ``p``-norm exceeds ``maxnorm``."""
    check_tensor(input, "renorm")
    if input.ndim < 2 or not (as_real(p, "p") > 0 and as_real(maxnorm, "maxnorm") >= 0):
        raise RuntimeError(
            "renorm: expected at least 2 dimensions, p > 0 and maxnorm >= 0, but got "
            f"{input.ndim}, {p} and {maxnorm}"
        )
    size = norm(input, p, replaced(range(input.ndim), wrap_dim(dim, input.ndim)), True)
    return deliver("renorm", input * where(size > maxnorm, maxnorm / (size + 1e-7), 1.0), out)


renorm_ = in_place_of(renorm)


@fused("Cdist")
def _by_differences(x1: Tensor, x2: Tensor, *, p: float) -> Tensor:
    return cast(norm(widened(x1).unsqueeze(-2) - widened(x2).unsqueeze(-3), p, -1), x1.dtype)


@fused("EuclideanDist")
def _by_product(x1: Tensor, x2: Tensor) -> Tensor:
    a, b = widened(x1), widened(x2)
    squares = a.square().sum(-1, True) + b.square().sum(-1).unsqueeze(-2) - 2 * (a @ b.mT)
    return cast(root_of_squares(squares.clamp_min(0)), x1.dtype)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _IF_NECESSARY) -> Tensor:
    """The ``p``-norm distance from each row of ``x1`` to each of ``x2``. Batches broadcast.

    For ``p=2`` and many points it uses a matrix product, which is quick but loses the distances
    that are tiny beside the points' norms. ``compute_mode`` can require or forbid that.
    """
    check_tensor(x1, "cdist", "x1")
    check_tensor(x2, "cdist", "x2")
    if compute_mode not in (_IF_NECESSARY, _ALWAYS, _NEVER):
        raise ValueError(f"{compute_mode} is not a valid value for compute_mode")
    a, b = x1._spec, x2._spec
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1]:
        raise RuntimeError(
            "cdist needs at least 2D tensors with the same number of columns, but got shapes "
            f"{list(a.shape)} and {list(b.shape)}"
        )
    if a.dtype is not b.dtype or not a.dtype.is_floating_point:
        raise RuntimeError(f"cdist needs one floating-point dtype, but got {a.dtype} and {b.dtype}")
    if not (p := as_real(p, "p")) >= 0:
        raise RuntimeError(f"cdist only supports non-negative p values, but got {p}")
    is_large = max(a.shape[-2], b.shape[-2]) > _FEW_POINTS and a.shape[-1] > _FEW_COORDINATES
    if p == 2 and (compute_mode == _ALWAYS or (compute_mode == _IF_NECESSARY and is_large)):
        return _by_product(x1, x2)
    return _by_differences(x1, x2, p=p if a.shape[-1] else 1)  # a maximum of nothing would raise
