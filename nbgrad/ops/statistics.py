"""Reductions and normalisations that are ordinary tensor code."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

from nbgrad.core import dtypes, layout
from nbgrad.core.dtypes import FLOATING
from nbgrad.graph.base import check_tensor
from nbgrad.graph.families.reductions import reduced_dims, total_dtype
from nbgrad.graph.out import deliver
from nbgrad.ops.conversion import cast
from nbgrad.ops.scalars import as_real
from nbgrad.primitives.arithmetic import root_of_squares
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


def _variance(
    name: str, x: Tensor, dim: Any, unbiased: Any, keepdim: bool, correction: Any
) -> Tensor:
    if type(dim) is bool and unbiased is None:
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{name}() takes either unbiased or correction, not both")
    correction = (
        unbiased in (None, True) if correction is None else as_real(correction, "correction")
    )
    wide = total_dtype(x._spec)
    centre = x.mean(dim, True, dtype=wide)
    count = x._spec.numel // centre._spec.numel if centre._spec.numel else 1 + correction
    if count <= correction:
        warnings.warn(
            f"{name}(): degrees of freedom is <= 0, with {count} elements and a correction "
            f"of {correction:g}",
            stacklevel=3,
        )
    deviations = x - centre
    if wide.to_real() is dtypes.float32:  # the mean's own rounding would swamp a small spread
        deviations = deviations - deviations.mean(dim, True)
    return _squared_magnitude(deviations).sum(dim, keepdim) / float(max(count - correction, 0))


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
    x, dtype = _working_copy("var", input)
    return _finish(
        "var", _variance("var", x, dim, unbiased, keepdim, correction), dtype.to_real(), out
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
    x, dtype = _working_copy("std", input)
    variance = _variance("std", x, dim, unbiased, keepdim, correction)
    return _finish("std", root_of_squares(variance), dtype.to_real(), out)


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
    result = nuclear_norm(x.movedim(dims, (-2, -1)))
    if keepdim:
        result = result.unsqueeze(dims[0]).unsqueeze(dims[1])
    return _finish("norm", result, dtype.to_real(), out)


def logsumexp(
    input: Tensor, dim: Any, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """``log(sum(exp(input)))``, without overflow."""
    check_tensor(input, "logsumexp")
    is_whole = input._spec.dtype.kind < FLOATING
    x, dtype = _working_copy("logsumexp", input, dtypes.get_default_dtype() if is_whole else None)
    if x._spec.numel == 0:  # amax has no identity element
        return _finish("logsumexp", x.exp().sum(dim, keepdim).log(), dtype, out)
    top = nan_to_num(x.detach().real.amax(dim, True), 0.0, 0.0, 0.0)
    result = (x - top).exp().sum(dim, keepdim).log()
    return _finish(
        "logsumexp", result + (top if keepdim else top.view(result._spec.shape)), dtype, out
    )


def _below_zero(x: Tensor, dim: int) -> Tensor:
    """The input less its largest element, which changes no softmax and so needs no gradient."""
    dim, x = layout.wrap_dim(dim, x._spec.ndim), x.contiguous()
    return x - x.detach().amax(dim, True) if x._spec.numel else x


def softmax(input: Tensor, dim: int, dtype: Any = None, *, out: Tensor | None = None) -> Tensor:
    """Turn each slice along ``dim`` into non-negative weights that sum to one.

    Large inputs do not overflow. A slice of nothing but ``-inf`` gives NaN, as in PyTorch.

    >>> nbgrad.tensor([1000.0, 1000.0]).softmax(0)
    tensor([0.5000, 0.5000])
    """
    x, dtype = _working_copy("softmax", input, dtype)
    weights = _below_zero(x, dim).exp()
    return _finish("softmax", weights / weights.sum(dim, True), dtype, out)


def log_softmax(input: Tensor, dim: int, dtype: Any = None, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    x, dtype = _working_copy("log_softmax", input, dtype)
    shifted = _below_zero(x, dim)
    return _finish("log_softmax", shifted - shifted.exp().sum(dim, True).log(), dtype, out)
