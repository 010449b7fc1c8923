"""The special functions that take more than their operands."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nbgrad.core.dtypes import bool_
from nbgrad.core.layout import as_int
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.graph.out import deliver
from nbgrad.ops.conversion import cast, inexact_dtype
from nbgrad.ops.creation import arange
from nbgrad.ops.mutating import in_place_of
from nbgrad.ops.scalars import as_real
from nbgrad.primitives import special

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def polygamma(n: int, input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The ``n``-th derivative of `digamma` at each element."""
    return special.polygamma_of_order(as_int(n, "n"))(input, out=out)


def polygamma_method(self: Tensor, n: int) -> Tensor:
    """The ``n``-th derivative of `digamma` at each element."""
    return polygamma(n, self)


def polygamma_(self: Tensor, n: int) -> Tensor:
    return special.polygamma_of_order(as_int(n, "n")).in_place(self)


def _logit(eps: float | None) -> tuple[Any, ...]:
    if eps is None or as_real(eps, "eps") < 0:
        return (special.logit,)
    return special.clamped_logit, float(eps)


def logit(input: Tensor, eps: float | None = None, *, out: Tensor | None = None) -> Tensor:
    """``log(input / (1 - input))``, of elements first brought at least ``eps`` from 0 and 1."""
    operator, *margin = _logit(eps)
    return operator(input, *margin, out=out)


def logit_(self: Tensor, eps: float | None = None) -> Tensor:
    operator, *margin = _logit(eps)
    return operator.in_place(self, *margin)


@fused("Mvlgamma")
def _mvlgamma(input: Tensor, *, p: int) -> Tensor:
    dtype = inexact_dtype(input.dtype)
    x = cast(input, dtype.computed_as)
    terms = special.lgamma(x.unsqueeze(-1) - 0.5 * arange(p, dtype=x.dtype, device=x.device))
    return cast(terms.sum(-1) + p * (p - 1) / 4 * math.log(math.pi), dtype)


def mvlgamma(input: Tensor, p: int, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension ``p``, at each element."""
    check_tensor(input, "mvlgamma")
    if input.dtype is bool_:
        raise RuntimeError("mvlgamma(): the input tensor may not be a boolean tensor")
    if (p := as_int(p, "p")) < 1:
        raise RuntimeError(f"p has to be greater than or equal to 1, but got {p}")
    return deliver("mvlgamma", _mvlgamma(input, p=p), out, casts=True)


mvlgamma_ = in_place_of(mvlgamma)
