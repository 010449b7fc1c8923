"""NumPy's elementwise functions that are not ufuncs, its products, ``linalg`` and ``fft``."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad import fft, linalg
from nbgrad.core.dtypes import INTEGER, bool_, iinfo
from nbgrad.graph.base import AnyTensor
from nbgrad.interop.operands import axes_of, floating, inexact, one, promoted
from nbgrad.interop.registry import FUNCTIONS, implements
from nbgrad.ops import creation, einsum, joining, products, sequences, sorting, views

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

type Function = Callable[..., Any]


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    if not (min is None and max is None):
        if not (a_min is None and a_max is None):
            raise ValueError("clip() takes either a_min and a_max, or min and max")
        a_min, a_max = min, max
    if isinstance(a, AnyTensor) and a.dtype.kind == INTEGER:  # a bound out of range does nothing
        limits = iinfo(a.dtype)
        a_min = None if type(a_min) is int and a_min < limits.min else a_min
        a_max = None if type(a_max) is int and a_max > limits.max else a_max
    a, *bounds = promoted(a, *(each for each in (a_min, a_max) if each is not None))
    if not bounds:
        return a.clone()
    return a.clamp(None if a_min is None else bounds[0], None if a_max is None else bounds[-1])


@implements(np.round, np.around)
def round(a: Any, decimals: int = 0) -> Tensor:
    a = one(a)
    if a.is_floating_point():
        return a.round(decimals=decimals)
    return a.clone() if a.dtype.kind == INTEGER and decimals >= 0 else NotImplemented


@implements(np.nan_to_num)
def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    return (one(x).nan_to_num if copy else one(x).nan_to_num_)(nan, posinf, neginf)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    if np.ndim(rtol) or np.ndim(atol):
        return NotImplemented
    a, b = inexact(a, b)
    return a.isclose(b, rtol, atol, equal_nan)


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    close = isclose(a, b, rtol, atol, equal_nan)
    return close if close is NotImplemented else bool(close.all())


@implements(np.linspace)
def linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Tensor:
    start, stop = inexact(start, stop)
    _, weights = promoted(start, np.linspace(0, 1, num, endpoint), dtype=start.dtype)
    return start.lerp(stop, weights.reshape(num, *[1] * max(start.ndim, stop.ndim)))


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Tensor:
    p, x = promoted(p, x)
    result = creation.zeros_like(x)
    for coefficient in p.unbind():
        result = result * x + coefficient
    return result


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tensor:
    x, xp, fp = inexact(x, xp, fp)
    if xp.ndim != 1 or xp.shape != fp.shape or len(xp) < 2 or x.is_complex():
        return NotImplemented
    inside = x.clamp(xp[0], xp[-1])
    after = sorting.searchsorted(xp.detach(), inside.detach(), right=True).clamp(1, len(xp) - 1)
    start, width = xp.take(after - 1), xp.diff().take(after - 1)
    is_step = width == 0
    weight = ((inside - start) / width.masked_fill(is_step, 1)).masked_fill(is_step, 1)
    low, high = fp.take(after - 1), fp.take(after)
    result = low.lerp(high, weight)
    # Beside an infinite value, such as the logarithm of 0, that line is NaN.
    limit = low.where(weight == 0, high.where(weight == 1, low + high))
    result = result.where((high - low).isfinite(), limit)
    for is_outside, end, given in ((x < xp[0], fp[0], left), (x > xp[-1], fp[-1], right)):
        value = end if given is None else promoted(given, dtype=fp.dtype, beside=[fp])[0]
        result = value.where(is_outside, result)
    return x.where(x.isnan(), result)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    short, long = sorted(
        (each.reshape(-1) if not each.ndim else each for each in promoted(a, v)), key=len
    )
    count = len(short)
    margins = {"full": (count - 1,) * 2, "same": (count // 2, (count - 1) // 2), "valid": (0, 0)}
    if mode not in margins or not count or (short.ndim, long.ndim) != (1, 1):
        return NotImplemented
    before, after = map(long.new_zeros, margins[mode])
    return joining.cat([before, long, after]).unfold(0, count, 1) @ short.flip(0)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f, *spacing = inexact(f, *varargs)
    axes = axes_of(axis, f.ndim)
    if len(spacing) <= 1:
        spacing = (spacing or [f.new_ones(())]) * len(axes)
    slopes = []
    for step, dim in zip(spacing, axes, strict=True):
        places = [step] if step.ndim else None
        (slope,) = sequences.gradient(f, spacing=places, dim=(dim,), edge_order=edge_order)
        slopes.append(slope if step.ndim else slope / step)
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@implements(np.dot)
def dot(a: Any, b: Any) -> Tensor:
    a, b = promoted(a, b)
    if not (a.ndim and b.ndim):
        return a * b
    return a @ b if b.ndim <= 2 else einsum.tensordot(a, b, ([-1], [-2]))


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    dims = [np.ravel(each).tolist() for each in axes] if np.iterable(axes) else axes
    a, b = promoted(a, b)
    return einsum.tensordot(a, b, dims)


@implements(np.einsum)
def _einsum(*operands: Any, optimize: Any = False) -> Tensor:
    """``optimize`` changes no result: the order of the products is always chosen."""
    arguments = list(operands)
    places = slice(1, None) if isinstance(operands[0], str) else slice(0, len(operands) // 2 * 2, 2)
    arguments[places] = promoted(*operands[places])
    return einsum.einsum(*arguments)


@implements(np.cross)
def cross(a: Any, b: Any, *, axis: int = -1) -> Tensor:
    a, b = views.broadcast_tensors(*(each.movedim(axis, -1) for each in promoted(a, b)))
    return linalg.cross(a, b).movedim(-1, axis)


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Tensor:
    """Only a 1-dim ``b`` is a vector, whereas `linalg.solve` also takes batches of them."""
    a, b = inexact(a, b)
    return linalg.solve(a, b if b.ndim == 1 else b[(None,) * max(0, a.ndim - b.ndim)])


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    return linalg.svd(floating(a), full_matrices) if compute_uv else linalg.svdvals(floating(a))


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode == "r":
        return linalg.qr(floating(a)).R
    return linalg.qr(floating(a), mode) if mode in ("reduced", "complete") else NotImplemented


@implements(np.angle)
def angle(z: Any) -> Tensor:
    z = floating(z)
    return z.angle() if z.is_complex() else creation.zeros_like(z).atan2(z)


def _mirrored(a: Any, side: Any) -> Tensor:
    """NumPy reads one triangle, so the whole gradient goes there, and not half as in `linalg`."""
    a = floating(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        return a  # for `linalg` to refuse
    is_read = a.new_ones(a.shape[-2:], dtype=bool_)
    return a.where(is_read.triu() if side in ("U", "u") else is_read.tril(), a.mH)


def _flat(*values: Any) -> list[Tensor]:
    return [each.reshape(-1) for each in promoted(*values)]


def _transform(ours: Function) -> Function:
    return lambda a, n=None, axis=-1, norm=None: ours(floating(a), n, axis, norm)


def _transform_over(ours: Function, default: Any) -> Function:
    return lambda a, s=None, axes=default, norm=None: ours(floating(a), s, axes, norm)


FUNCTIONS.update(
    {
        np.real: lambda val: val.real,
        np.imag: lambda val: val.imag if val.is_complex() else creation.zeros_like(val),
        np.sinc: lambda x: floating(x).sinc(),
        np.isposinf: lambda x: one(x).isposinf(),
        np.isneginf: lambda x: one(x).isneginf(),
        np.vdot: lambda a, b: products.vdot(*_flat(a, b)),
        np.outer: lambda a, b: products.outer(*_flat(a, b)),
        np.inner: lambda a, b: einsum.inner(*promoted(a, b)),
        np.kron: lambda a, b: products.kron(*promoted(a, b)),
        np.trace: lambda a, offset=0, axis1=0, axis2=1: (
            one(a).diagonal(offset, axis1, axis2).sum(-1)
        ),
        np.linalg.inv: lambda a: linalg.inv(floating(a)),
        np.linalg.det: lambda a: linalg.det(floating(a)),
        np.linalg.slogdet: lambda a: linalg.slogdet(floating(a)),
        np.linalg.pinv: lambda a, rcond=1e-15, hermitian=False: linalg.pinv(
            floating(a), rcond, hermitian
        ),
        np.linalg.cholesky: lambda a, *, upper=False: linalg.cholesky(
            _mirrored(a, "U" if upper else "L"), upper=upper
        ),
        np.linalg.eigh: lambda a, UPLO="L": linalg.eigh(_mirrored(a, UPLO), UPLO),
        np.linalg.eigvalsh: lambda a, UPLO="L": linalg.eigvalsh(_mirrored(a, UPLO), UPLO),
        np.linalg.svdvals: lambda x: linalg.svdvals(floating(x)),
        np.linalg.matrix_power: lambda a, n: linalg.matrix_power(floating(a) if n < 0 else a, n),
        np.linalg.multi_dot: lambda arrays: linalg.multi_dot(promoted(*arrays)),
        np.linalg.norm: lambda x, ord=None, axis=None, keepdims=False: linalg.norm(
            floating(x), ord, axis, keepdims
        ),
        np.fft.fftshift: lambda x, axes=None: fft.fftshift(x, axes),
        np.fft.ifftshift: lambda x, axes=None: fft.ifftshift(x, axes),
    }
)
for _name in ("fft", "ifft", "rfft", "irfft"):
    FUNCTIONS[getattr(np.fft, _name)] = _transform(getattr(fft, _name))
    for _several, _axes in ((f"{_name}2", (-2, -1)), (f"{_name}n", None)):
        FUNCTIONS[getattr(np.fft, _several)] = _transform_over(getattr(fft, _several), _axes)
