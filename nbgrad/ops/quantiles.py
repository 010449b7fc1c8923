"""Medians and quantiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.core.dtypes import bool_, float32, float64, int64
from nbgrad.core.layout import wrap_dim
from nbgrad.fusion.recurring import recurring
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.naming import named
from nbgrad.graph.out import deliver
from nbgrad.kernels.expr import require
from nbgrad.ops.reductions import elements_at
from nbgrad.ops.scalars import as_real
from nbgrad.ops.sorting import argsort, nonzero_length, ranked
from nbgrad.primitives.copies import with_derivatives_of
from nbgrad.primitives.define import pointwise
from nbgrad.primitives.logic import where

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _middle(input: Tensor, dim: int, length: int) -> Tensor:
    middle = ranked(input, dim, (length - 1) // 2, (length + 1) // 2)
    if not input._spec.dtype.is_floating_point:
        return middle
    top = input.argmax(dim, True)  # the first NaN, if there is one
    return where(input.detach().gather(dim, top).isnan(), top, middle)


def _middle_of_numbers(input: Tensor, dim: int, length: int) -> Tensor:
    last = length - 1 - input.isnan().sum(dim, True)
    return argsort(input, dim).gather(dim, last.clamp_min(0) >> 1)


def _median(name: str, locate: Callable[[Tensor, int, int], Tensor], doc: str) -> Any:
    def function(
        input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Any = None
    ) -> Any:
        check_tensor(input, name)
        if input._spec.dtype is bool_:
            raise NotImplementedError(f'"{name}" is not implemented for {bool_}')
        if dim is not None:
            middle = locate(input, dim, nonzero_length(name, input, dim))
            return elements_at(name, input, dim, middle, keepdim, out)
        if keepdim:
            raise TypeError(f"{name}(): keepdim needs a dim")
        flat = input.reshape(-1)
        if not len(flat):
            return deliver(name, (flat.sum() * math.nan).to(flat.dtype), out)
        value = flat.detach().gather(0, locate(flat, 0, len(flat))).view(())
        if flat._spec.flags and flat._spec.dtype.is_floating_point:  # ties share the gradient
            ties = (flat == value) | (flat.isnan() & value.isnan())
            value = with_derivatives_of(value, where(ties, flat, 0.0).sum() / ties.sum())
        return deliver(name, value, out)

    return recurring(named(function, name, doc))


median = _median(
    "median",
    _middle,
    "The middle element, or the lower of two. Along ``dim``, values and indices. A NaN wins.",
)
nanmedian = _median("nanmedian", _middle_of_numbers, "`median` of the elements that are not NaN.")


@pointwise(
    name="quantile",
    derivative=[lambda g, last: g * last],
    factors=["last"],
    integer_error=lambda: RuntimeError("quantile() q values must be in the range [0, 1]"),
)
def _rank_at(q: Any, last: Any) -> Any:
    return require((q >= 0) & (q <= 1), q * last)


_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}
_INTERPOLATIONS = ("linear", "midpoint", *_ROUNDINGS)


def _fractions(name: str, input: Tensor, q: Any, interpolation: str) -> Tensor:
    check_tensor(input, name)
    if input.dtype not in (float32, float64) or not input.numel():
        raise RuntimeError(
            f"{name}() input tensor must be non-empty, and float32 or float64, but got "
            f"{input.dtype} of shape {list(input.shape)}"
        )
    if interpolation not in _INTERPOLATIONS:
        raise RuntimeError(
            f"{name}() interpolation must be one of {_INTERPOLATIONS}, but got {interpolation!r}"
        )
    if not isinstance(q, AnyTensor):
        return input.new_full((), as_real(q, "q"))
    if q.ndim > 1 or (q.dtype, q.device) != (input.dtype, input.device):
        raise RuntimeError(
            f"{name}() q must be a scalar or 1D tensor of {input.dtype} on {input.device}, but got "
            f"shape {list(q.shape)} of {q.dtype} on {q.device}"
        )
    return q


def _along_rows(rows: Tensor, q: Tensor, interpolation: str, skips_nan: bool) -> Tensor:
    """Each row's quantiles, as a row."""
    order, missing, last = argsort(rows), rows.isnan().sum(-1, True), rows.shape[-1] - 1
    ranks = _rank_at(q, (last - missing).clamp_min(0))
    if not skips_nan:
        ranks = where(missing > 0, last, ranks)

    def element(rounding: str) -> Tensor:
        rank = getattr(ranks, rounding)().to(int64).clamp_max(last)  # float32 can round past it
        return rows.gather(-1, order.gather(-1, rank))

    if interpolation in _ROUNDINGS:
        return element(_ROUNDINGS[interpolation])
    weight = ranks.frac() if interpolation == "linear" else 0.5
    return element("floor").lerp(element("ceil"), weight)


def _quantile(name: str, skips_nan: bool, doc: str) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        q: Any,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
        out: Tensor | None = None,
    ) -> Tensor:
        q = _fractions(name, input, q, interpolation)
        dims = range(input.ndim) if dim is None else [wrap_dim(dim, input.ndim)]
        rows = input.movedim(dim, -1) if dim is not None and input.ndim else input.reshape(-1)
        found = _along_rows(rows, q.reshape(-1), interpolation, skips_nan).movedim(-1, 0)
        shape = [
            1 if d in dims else n for d, n in enumerate(input.shape) if keepdim or d not in dims
        ]
        return deliver(name, found.contiguous().view((*q.shape, *shape)), out)

    return named(function, name, doc)


quantile = _quantile(
    "quantile",
    False,
    "The value below which a fraction ``q`` of the elements lie. A vector ``q`` adds a first dim.",
)
nanquantile = _quantile("nanquantile", True, "`quantile` of the elements that are not NaN.")
