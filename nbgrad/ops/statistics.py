"""Reductions that are ordinary tensor code."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.core import dtypes
from nbgrad.core.dtypes import FLOATING
from nbgrad.core.spec import Spec
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.graph.dispatch import planned
from nbgrad.graph.families.reductions import reduced_dims, total_dtype
from nbgrad.graph.naming import named
from nbgrad.graph.out import deliver
from nbgrad.ops.conversion import cast, inexact_dtype
from nbgrad.ops.scalars import as_real
from nbgrad.primitives.arithmetic import root_of_squares
from nbgrad.primitives.factorisations import singular_values
from nbgrad.primitives.library import has_libraries
from nbgrad.primitives.logic import where
from nbgrad.primitives.piecewise import nan_to_num
from nbgrad.primitives.rows import nuclear_norm

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _working_copy(name: str, input: Tensor, dtype: Any = None) -> tuple[Tensor, dtypes.dtype]:
    """The input in the precision to compute in, and the dtype that it was to have."""
    check_tensor(input, name)
    if dtype is not None:
        input = cast(input, dtype)
    dtype = input._spec.dtype
    if dtype.kind < FLOATING:
        raise NotImplementedError(
            f"{name}() needs a floating point or complex tensor, but got {dtype}"
        )
    return input if dtype.computed_as is dtype else cast(input, dtype.computed_as), dtype


def _finish(name: str, result: Tensor, dtype: dtypes.dtype, out: Tensor | None) -> Tensor:
    return deliver(
        name, result if result._spec.dtype is dtype else cast(result, dtype), out, casts=True
    )


def _squared_magnitude(x: Tensor) -> Tensor:
    return x.real**2 + x.imag**2 if x._spec.dtype.is_complex else x**2


def _variance(x: Tensor, dims: Any, keepdim: bool, divisor: float) -> Tensor:
    wide = total_dtype(x._spec)
    deviations = x - x.mean(dims, True, dtype=wide)
    if wide.to_real() is dtypes.float32:  # the mean's own rounding would swamp a small spread
        deviations = deviations - deviations.mean(dims, True)
    return _squared_magnitude(deviations).sum(dims, keepdim) / divisor


@fused("Var")
def _var(input: Tensor, **options: Any) -> Tensor:
    x, dtype = _working_copy("var", input)
    return cast(_variance(x, **options), dtype.to_real())


@fused("Std")
def _std(input: Tensor, **options: Any) -> Tensor:
    x, dtype = _working_copy("std", input)
    return cast(root_of_squares(_variance(x, **options)), dtype.to_real())


@planned
def _spread(spec: Spec, body: Any, dim: Any, keepdim: bool, correction: str) -> Launch:
    """The correction is in hexadecimal, as a plan has no floats among its parameters."""
    dims, lost = reduced_dims(dim, spec.ndim), float.fromhex(correction)
    count = math.prod(spec.shape[each] for each in dims)
    plan = body.plan_for([spec], dims=dims, keepdim=keepdim, divisor=max(count - lost, 0.0))
    if count > lost or 0 in (size for each, size in enumerate(spec.shape) if each not in dims):
        return plan

    def warn(x: Tensor) -> Tensor:
        warnings.warn(
            f"{body.__name__[1:]}(): degrees of freedom is <= 0, with {count} elements and a "
            f"correction of {lost:g}",
            stacklevel=5,
        )
        return plan(x)

    return warn


def _spread_of(
    body: Any, x: Tensor, dim: Any, unbiased: Any, keepdim: bool, correction: Any
) -> Tensor:
    if type(dim) is bool and unbiased is None:
        dim, unbiased = None, dim
    if correction is None:
        return _spread(x, body, dim, keepdim, "1" if unbiased in (None, True) else "0")
    if unbiased is not None:
        raise TypeError(f"{body.__name__[1:]}() takes either unbiased or correction, not both")
    return _spread(x, body, dim, keepdim, float(as_real(correction, "correction")).hex())


def var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The variance: squared deviations over the count less ``correction``, by default 1."""
    return deliver(
        "var", _spread_of(_var, input, dim, unbiased, keepdim, correction), out, casts=True
    )


def std(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The square root of `var`."""
    return deliver(
        "std", _spread_of(_std, input, dim, unbiased, keepdim, correction), out, casts=True
    )


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def function(
        input: Tensor,
        dim: Any = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        found = spread(input, dim, unbiased, keepdim, correction=correction)
        return found, input.mean(None if type(dim) is bool else dim, keepdim)

    return named(function, f"{spread.__name__}_mean", f"`{spread.__name__}` and `mean`.")


var_mean, std_mean = _with_mean(var), _with_mean(std)


@fused("Nansum")
def _nansum(x: Tensor, *, dims: Any, keepdim: bool, dtype: Any, averages: bool) -> Tensor:
    if x._spec.dtype.kind < FLOATING:
        return x.sum(dims, keepdim, dtype=dtype)
    is_number = x == x
    total = where(is_number, x, 0.0).sum(dims, keepdim, dtype=dtype)
    return total / is_number.sum(dims, keepdim) if averages else total


def _skipping_nan(name: str, averages: bool) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        dim: Any = None,
        keepdim: bool = False,
        *,
        dtype: Any = None,
        out: Tensor | None = None,
    ) -> Tensor:
        check_tensor(input, name)
        if averages and input._spec.dtype.kind < FLOATING:
            raise NotImplementedError(
                f"{name}() needs a floating point or complex tensor, but got {input.dtype}"
            )
        dims, dtype = reduced_dims(dim, input._spec.ndim), dtype or getattr(out, "dtype", None)
        result = _nansum(input, dims=dims, keepdim=keepdim, dtype=dtype, averages=averages)
        return deliver(name, result, out)

    return named(function, name, f"`{name[3:]}` of the elements that are not NaN.")


nansum, nanmean = _skipping_nan("nansum", False), _skipping_nan("nanmean", True)


def _checked_weights(weights: Tensor | None, name: str, kind: int, count: int) -> Tensor | None:
    if weights is None:
        return None
    check_tensor(weights, "cov", name)
    if weights.ndim > 1 or weights.numel() != count or weights.dtype.kind != kind:
        raise RuntimeError(
            f"cov(): expected {name} to be {count} {'floats' if kind == FLOATING else 'integers'}, "
            f"one for each observation, but got {weights.dtype} of shape {list(weights.shape)}"
        )
    if count and not weights.is_meta and weights.min().item() < 0:
        raise RuntimeError(f"cov(): {name} cannot be negative")
    return weights


def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """The covariance matrix of variables in rows, from observations in columns.

    ``fweights`` say how often each observation was made, and ``aweights`` how much it counts.
    """
    check_tensor(input, "cov")
    if input.ndim > 2 or input.dtype is dtypes.bool_:
        raise RuntimeError(
            f"cov(): expected numbers in up to 2 dimensions, but got {input.ndim}D {input.dtype}"
        )
    x = cast(input[(None,) * (2 - input.ndim)], inexact_dtype(input.dtype))
    count = x.shape[1]
    often = _checked_weights(fweights, "fweights", dtypes.INTEGER, count)
    much = _checked_weights(aweights, "aweights", FLOATING, count)
    weights = x.real.new_ones(count)
    for factor in (often, much):
        weights = weights if factor is None else weights * cast(factor, weights.dtype)
    total = weights.sum()
    if (often is not None or much is not None) and count and not x.is_meta and total.item() == 0:
        raise RuntimeError("cov(): weights sum to zero, can't be normalized")
    lost = correction if much is None else correction * (weights * much).sum() / total
    deviations = x - (x * weights).sum(1, True) / total
    return (deviations @ (deviations * weights).mH / (total - lost).clamp_min(0)).squeeze()


def corrcoef(input: Tensor) -> Tensor:
    """The correlation matrix of variables in rows, from observations in columns."""
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    spread = covariance.diagonal().real.sqrt()
    result = covariance / spread.unsqueeze(1) / spread
    return result if result.is_complex() else result.clamp(-1, 1)


def _power_flat_at_zero(x: Tensor, exponent: float) -> Tensor:
    at_zero = x == 0
    return where(at_zero, 0.0 if exponent > 0 else math.inf, where(at_zero, 1.0, x) ** exponent)


def _vector_norm(x: Tensor, p: float, dim: Any, keepdim: bool) -> Tensor:
    if p == 2:
        return root_of_squares(_squared_magnitude(x).sum(dim, keepdim))
    size = x.abs()
    if p in (0, 1):
        return (size if p else where(size != size, 1.0, size.sign())).sum(dim, keepdim)
    if math.isinf(p):
        return size.amax(dim, keepdim) if p > 0 else size.amin(dim, keepdim)
    return _power_flat_at_zero(_power_flat_at_zero(size, p).sum(dim, keepdim), 1 / p)


def norm(
    input: Tensor,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: Tensor | None = None,
    dtype: Any = None,
) -> Tensor:
    """The ``p``-norm of the elements, or with "nuc" the sum of a matrix's singular values."""
    x, dtype = _working_copy("norm", input, dtype)
    if p != "nuc":
        if isinstance(p, str) and p != "fro":
            raise RuntimeError(f"norm(): p must be a number, 'fro' or 'nuc', but got {p!r}")
        order = 2 if p is None or isinstance(p, str) else as_real(p, "p")
        return _finish("norm", _vector_norm(x, order, dim, keepdim), dtype.to_real(), out)
    dims = reduced_dims(dim, x.ndim)
    if len(dims) != 2:
        raise RuntimeError(f"the nuclear norm is taken over two dimensions, but got {list(dims)}")
    x = x.movedim(dims, (-2, -1))
    result = singular_values(x).sum(-1) if has_libraries(x.device) else nuclear_norm(x)
    if keepdim:
        result = result.unsqueeze(dims[0]).unsqueeze(dims[1])
    return _finish("norm", result, dtype.to_real(), out)


@fused("Logsumexp")
def _logsumexp(input: Tensor, *, dim: Any, keepdim: bool) -> Tensor:
    is_whole = input._spec.dtype.kind < FLOATING
    x, dtype = _working_copy("logsumexp", input, dtypes.get_default_dtype() if is_whole else None)
    if x._spec.numel == 0:  # amax has no identity element
        return cast(x.exp().sum(dim, keepdim).log(), dtype)
    top = nan_to_num(x.detach().real.amax(dim, True), 0.0, 0.0, 0.0)
    result = (x - top).exp().sum(dim, keepdim).log()
    return cast(result + (top if keepdim else top.view(result._spec.shape)), dtype)


@planned
def _logsumexp_of(spec: Spec, dim: Any, keepdim: bool) -> Launch:
    return _logsumexp.plan_for([spec], dim=dim, keepdim=keepdim)


def logsumexp(
    input: Tensor, dim: Any, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """``log(sum(exp(input)))``, without overflow."""
    return deliver("logsumexp", _logsumexp_of(input, dim, keepdim), out, casts=True)
