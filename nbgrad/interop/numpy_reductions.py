"""NumPy's reductions, scans and statistics."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.core.dtypes import bool_
from nbgrad.interop.operands import along, as_dtype, axes_of, floating, inexact, one, promoted
from nbgrad.interop.registry import FUNCTIONS, implements
from nbgrad.ops.joining import cat

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

type Function = Callable[..., Any]


def _reduced(a: Tensor, method: str, axis: Any, keepdims: Any, **options: Any) -> Tensor:
    axes = axes_of(axis, a.ndim)
    if not axes:  # which to a tensor's method would mean all of them
        a, axes, keepdims = a.unsqueeze(0), (0,), False
    return getattr(a, method)(axes, keepdim=bool(keepdims), **options)


def _is_of_lower_kind(dtype: Any, a: Tensor) -> bool:
    """NumPy's statistics then cast at steps of their own."""
    wanted = as_dtype(dtype)
    return wanted is not None and wanted.kind < a.dtype.kind


def _total(method: str, prepare: Function = one) -> Function:
    def total(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Tensor:
        a = prepare(a)
        if prepare is floating and _is_of_lower_kind(dtype, a):
            return NotImplemented
        return _reduced(a, method, axis, keepdims, dtype=as_dtype(dtype))

    return total


def _extreme(method: str, prepare: Function = one) -> Function:
    def extreme(a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
        return _reduced(prepare(a), method, axis, keepdims)

    return extreme


def _spread(method: str) -> Function:
    def spread(
        a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False
    ) -> Tensor:
        a = floating(a)
        if _is_of_lower_kind(dtype, a):
            return NotImplemented
        return _reduced(a.to(dtype=as_dtype(dtype)), method, axis, keepdims, correction=ddof)

    return spread


def _position(method: str) -> Function:
    def position(a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
        a = one(a)
        found = getattr(a.byte() if a.dtype is bool_ else a, method)(axis, bool(keepdims))
        return found.reshape([1] * a.ndim) if keepdims and axis is None else found

    return position


def _running(method: str) -> Function:
    def running(a: Any, axis: Any = None, dtype: Any = None) -> Tensor:
        values, axis = along(a, axis)
        return getattr(values, method)(axis, dtype=as_dtype(dtype))

    return running


def _truth(a: Any) -> Tensor:
    return one(a).bool()


def _as_last(a: Tensor, axis: Any) -> tuple[Tensor, list[int]]:
    """The axes merged into a last one, and the shape that a result has with ``keepdims``."""
    axes = axes_of(axis, a.ndim)
    others = [dim for dim in range(a.ndim) if dim not in axes]
    shape = [*(a.shape[dim] for dim in others), math.prod(a.shape[dim] for dim in axes)]
    kept = [1 if dim in axes else size for dim, size in enumerate(a.shape)]
    return a.permute((*others, *axes)).reshape(shape), kept


sum, max, min = _total("sum"), _extreme("amax"), _extreme("amin")
all, any = _extreme("all", _truth), _extreme("any", _truth)
logsumexp = _extreme("logsumexp", floating)

FUNCTIONS.update(
    {
        np.sum: sum,
        np.nansum: _total("nansum"),
        np.mean: _total("mean", floating),
        np.nanmean: _total("nanmean", floating),
        np.max: max,
        np.amax: max,
        np.min: min,
        np.amin: min,
        np.all: all,
        np.any: any,
        np.count_nonzero: _extreme("sum", _truth),
        np.var: _spread("var"),
        np.std: _spread("std"),
        np.argmax: _position("argmax"),
        np.argmin: _position("argmin"),
        np.cumsum: _running("cumsum"),
        np.cumprod: _running("cumprod"),
    }
)


@implements(np.prod)
def prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Tensor:
    rows, kept = _as_last(one(a), axis)
    result = rows.prod(-1, dtype=as_dtype(dtype))
    return result.reshape(kept) if keepdims else result


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False
) -> Any:
    a, weights = inexact(a, 1 if weights is None else weights)
    if weights.ndim and weights.shape != a.shape:
        axes = axes_of(axis, a.ndim)
        if axis is None or weights.shape != tuple(a.shape[dim] for dim in axes):
            raise ValueError(
                f"weights of shape {tuple(weights.shape)} fit neither {tuple(a.shape)} nor its "
                f"axis {axis}"
            )
        padded = weights.reshape((*weights.shape, *[1] * (a.ndim - len(axes))))
        weights = padded.movedim(tuple(range(len(axes))), axes)
    total = sum(weights.expand(a.shape), axis, keepdims=keepdims)
    result = sum(a * weights, axis, keepdims=keepdims) / total
    return (result, total) if returned else result


@implements(np.median)
def median(a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    rows, kept = _as_last(floating(a), axis)
    if rows.is_complex():
        return NotImplemented
    count, ordered = rows.shape[-1], rows.sort(-1).values
    middle = ordered[..., (count - 1) // 2 : count // 2 + 1].mean(-1)
    result = middle.masked_fill(rows.isnan().any(-1), math.nan)
    return result.reshape(kept) if keepdims else result


@implements(np.quantile)
def quantile(
    a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: Any = False
) -> Tensor:
    a, q = inexact(a, q)
    if method != "linear" or q.ndim > 1:
        return NotImplemented
    rows, kept = _as_last(a, axis)
    result = rows.quantile(q, -1)
    return result.reshape((*q.shape, *kept)) if keepdims else result


@implements(np.percentile)
def percentile(
    a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: Any = False
) -> Tensor:
    a, q = inexact(a, q)
    return quantile(a, q / 100, axis, method=method, keepdims=keepdims)


def _variables(m: Any, y: Any, rowvar: bool) -> Tensor:
    parts = inexact(m) if y is None else inexact(m, y)
    rows = [each.reshape(1, -1) if each.ndim < 2 else each if rowvar else each.T for each in parts]
    return cat(rows)


@implements(np.cov)
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Tensor:
    return _variables(m, y, rowvar).cov(correction=int(not bias) if ddof is None else ddof)


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Tensor:
    return _variables(x, y, rowvar).corrcoef()


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    if n and not (prepend is None and append is None):
        edge = list(one(a).shape)
        edge[axis] = 1
        parts = promoted(*(each for each in (prepend, a, append) if each is not None))
        a = cat([each if each.ndim else each.expand(edge) for each in parts], axis)
    return one(a).diff(n, axis)


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    y, steps = inexact(y, dx if x is None else x)
    y = y.movedim(axis, -1)
    if x is not None:
        steps = steps.diff() if steps.ndim == 1 else steps.diff(1, axis).movedim(axis, -1)
    elif steps.ndim:
        return NotImplemented
    return (steps * (y[..., 1:] + y[..., :-1])).sum(-1) / 2


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    """Every ``kind`` gives the same values."""
    values, axis = along(a, axis)
    return NotImplemented if values.is_complex() else values.sort(dim=axis, stable=True).values


@implements(np.argsort)
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    """The stable order is one that every ``kind`` may give."""
    values, axis = along(a, axis)
    return NotImplemented if values.is_complex() else values.argsort(dim=axis, stable=True)
