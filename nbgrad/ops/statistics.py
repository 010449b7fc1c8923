"""Reductions and normalisations that are ordinary tensor code."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.core import dtypes
from nbgrad.core.dtypes import FLOATING
from nbgrad.core.spec import Spec
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.graph.dispatch import planned
from nbgrad.graph.families.reductions import reduced_dims, total_dtype
from nbgrad.graph.out import deliver
from nbgrad.ops.conversion import cast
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
