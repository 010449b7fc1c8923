"""Running extremes, differences and integrals along a dimension."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.core.dtypes import FLOATING, bool_, uint8
from nbgrad.core.layout import as_int, replaced, wrap_dim, wrap_dims
from nbgrad.fusion.fused import fused
from nbgrad.fusion.recurring import recurring
from nbgrad.graph.base import check_tensor
from nbgrad.graph.naming import named
from nbgrad.graph.out import deliver
from nbgrad.ops.creation import arange
from nbgrad.ops.joining import cat
from nbgrad.ops.reductions import Extremes, elements_at
from nbgrad.ops.scalars import as_number
from nbgrad.ops.views import existing_dim, sliced
from nbgrad.primitives import scans
from nbgrad.primitives.reductions import at_extreme

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


@fused()
def _last_extreme(x: Tensor, *, dim: int, scan: Callable[..., Tensor]) -> Tensor:
    shape = x._spec.shape
    along = replaced([1] * len(shape), dim, shape[dim]) if shape else ()
    positions = arange(shape[dim] if shape else 1, device=x.device).view(along)
    return scans.running_max(at_extreme(positions, x, scan(x, dim)), dim).contiguous()


def _running_extreme(name: str, scan: Callable[..., Tensor], meaning: str) -> Any:
    def function(input: Tensor, dim: int, *, out: Any = None) -> Extremes:
        check_tensor(input, name)
        if input._spec.dtype.is_complex:
            raise NotImplementedError(f"{name}(): complex numbers have no order")
        indices = _last_extreme(input.detach(), dim=wrap_dim(dim, input._spec.ndim), scan=scan)
        return elements_at(name, input, dim, indices, out=out)

    return named(function, name, f"The {meaning} element so far along ``dim``, and its last index.")


cummax = _running_extreme("cummax", scans.running_max, "largest")
cummin = _running_extreme("cummin", scans.running_min, "smallest")


def logcumsumexp(input: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    """``log(cumsum(exp(input)))``, without overflow."""
    check_tensor(input, "logcumsumexp")
    if input._spec.dtype.kind < FLOATING:
        raise NotImplementedError(f'"logcumsumexp" is not implemented for {input.dtype}')
    return deliver("logcumsumexp", scans.logcumsumexp(input, dim), out)


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    dim = existing_dim(x, dim)
    return sliced(x, dim, 0, -1), sliced(x, dim, 1, x._spec.shape[dim])


@recurring
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Each element less the one before it along ``dim``, ``n`` times over."""
    check_tensor(input, "diff")
    if not input._spec.ndim or as_int(n, "n") < 0:
        raise RuntimeError(
            "diff expects input to be at least one-dimensional and the order to be non-negative, "
            f"but got {input.ndim}D and {n}"
        )
    pieces = [each for each in (prepend, input, append) if each is not None]
    result = cat(pieces, dim) if n and len(pieces) > 1 else input
    steps = min(n, result.size(dim))
    for _ in range(steps):
        before, after = _neighbours(result, dim)
        result = after ^ before if result._spec.dtype is bool_ else after - before
    return deliver("diff", result if steps else result.clone(), out, casts=True)


def _slope(y: Tensor, spacing: Any, dim: int, edge_order: int) -> Tensor:
    """The slope of the parabola through each sample and its neighbours."""
    y = y.movedim(dim, -1)
    length = y.shape[-1]
    if length <= edge_order:
        raise RuntimeError(f"gradient expected each size to exceed edge_order, but got {length}")
    steps: Any = spacing
    share: Any = 0.5  # of the later chord, in the slope between two
    if getattr(spacing, "ndim", 0):
        if spacing.shape != (length,):
            raise RuntimeError(f"gradient expected {length} coordinates, got {list(spacing.shape)}")
        steps = diff(spacing)
        left, right = _neighbours(steps, 0)
        share = left / (left + right)
    chords = diff(y) / steps
    before, after = _neighbours(chords, -1)
    middle, first, last = before + share * (after - before), chords[..., :1], chords[..., -1:]
    if edge_order == 2:  # a parabola's chord has the mean of the slopes at its ends
        first, last = 2 * first - middle[..., :1], 2 * last - middle[..., -1:]
    return cat([each.movedim(-1, dim) for each in (first, middle, last)], dim)


def gradient(
    input: Tensor, *, spacing: Any = None, dim: Any = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    """The derivative of samples along each ``dim``, by central differences.

    ``spacing`` is one step for all, or a list with a step or a vector of coordinates for each.
    """
    check_tensor(input, "gradient")
    chosen = range(input.ndim) if dim is None else wrap_dims(dim, input.ndim)
    dims = [existing_dim(input, each) for each in chosen]
    spacing = 1 if spacing is None else spacing
    spacings = spacing if isinstance(spacing, (list, tuple)) else [spacing] * len(dims)
    if edge_order not in (1, 2) or len(spacings) != len(dims) or input.dtype in (bool_, uint8):
        raise RuntimeError(
            f"gradient expected an edge_order of 1 or 2, {len(dims)} spacings and signed numbers, "
            f"but got {edge_order}, {len(spacings)} and {input.dtype}"
        )
    return tuple(_slope(input, *each, edge_order) for each in zip(spacings, dims))


def _trapezoids(name: str, y: Tensor, x: Tensor | None, dx: Any, dim: int) -> tuple[Tensor, int]:
    """The area under each step, and the dimension along which they lie."""
    check_tensor(y, name, "y")
    if x is not None and dx is not None:
        raise TypeError(f"{name}() takes either x or dx, not both")
    if bool_ in (y.dtype, getattr(x, "dtype", None)):
        raise RuntimeError(f"{name}: received a bool input, but bool is not supported")
    dim = existing_dim(y, dim) - y.ndim
    before, after = _neighbours(y, dim)
    if x is None:
        return (before + after) * ((1 if dx is None else as_number(dx, "dx")) / 2), dim
    check_tensor(x, name, "x")
    if x.ndim == 1 and len(x) != y.shape[dim]:
        raise RuntimeError(f"{name}: there must be an x for each of {y.shape[dim]}, got {len(x)}")
    x = x.view(len(x), *[1] * (-dim - 1)) if x.ndim == 1 else x[(None,) * (y.ndim - x.ndim)]
    return (before + after) * diff(x, dim=dim) / 2, dim


def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: Any = None, dim: int = -1) -> Tensor:
    """The integral along ``dim`` of straight lines through samples at ``x``, or ``dx`` apart."""
    areas, dim = _trapezoids("trapezoid", y, x, dx, dim)
    return areas.sum(dim)


def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: Any = None, dim: int = -1
) -> Tensor:
    """`trapezoid` up to each sample after the first."""
    areas, dim = _trapezoids("cumulative_trapezoid", y, x, dx, dim)
    return areas.cumsum(dim)
