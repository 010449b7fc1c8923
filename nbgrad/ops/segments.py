"""Scatters that reduce the elements which land in one place."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.core.dtypes import FLOATING, int64
from nbgrad.graph.base import check_tensor
from nbgrad.graph.families.indexed import Style
from nbgrad.graph.out import deliver
from nbgrad.ops.mutating import in_place_of
from nbgrad.ops.scattering import scatter_operands
from nbgrad.primitives import indexed
from nbgrad.primitives.copies import with_derivatives_of
from nbgrad.primitives.logic import where
from nbgrad.primitives.piecewise import limits_of, maximum, minimum

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

type Total = Callable[[Any, Any], Tensor]  # a table, with the values added where they land

_COMBINE: dict[str, Any] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "amax": maximum,
    "amin": minimum,
}


def _scattered(picks: Tensor, dim: int, combine: Any, table: Tensor, values: Any) -> Tensor:
    return indexed.scatter.call((table, values, picks), Style.ALONG, (dim,), combine)


def _mean_of_ties(total: Total, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Each pair is an operand and the extremes that its elements competed for."""
    ties = [(x == extreme) | x.isnan() for x, extreme in pairs]
    shared = total(*(where(tied, x, 0.0) for tied, (x, _) in zip(ties, pairs)))
    return shared / total(*(tied.to(shared.dtype) for tied in ties))


def _smooth_product(total: Total, product: Total, *factors: Tensor) -> Tensor:
    """The products, in terms that only add. First and second derivatives are right at zeros."""
    zeros = [x == 0 for x in factors]
    others = [where(zero, 1.0, x) for zero, x in zip(zeros, factors)]
    growth = total(*((x / x.detach()).log() for x in others)).exp()
    small = [where(zero, x, 0.0) for zero, x in zip(zeros, factors)]
    count, linear = total(*(zero.to(int64) for zero in zeros)), total(*small)
    quadratic = (linear * linear - total(*(x * x for x in small))) / 2
    vanishing = where(count == 1, linear, where(count == 2, quadratic, count == 0))
    return product(*(x.detach() for x in others)) * growth * vanishing


def scatter_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """`scatter` that takes the "sum", "prod", "mean", "amax" or "amin" of what lands together.

    Without ``include_self``, the old element counts only where nothing lands.
    """
    check_tensor(src, "scatter_reduce", "src")
    if reduce not in _COMBINE:
        raise RuntimeError(f"reduce argument must be one of {list(_COMBINE)}, but got {reduce!r}")
    (table, source, picks), dim = scatter_operands(input, dim, index, src)
    dtype, combine = table._spec.dtype, _COMBINE[reduce]
    if dtype.is_complex and combine in (maximum, minimum):
        raise NotImplementedError("scatter_reduce(): complex numbers have no order")
    scatter = functools.partial(_scattered, picks, dim)
    total = functools.partial(scatter, operator.add)
    if not include_self:
        lowest, highest = limits_of(dtype)
        table = scatter(None, table, {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0))
    if combine is operator.add:
        result = total(table, source)
    else:
        result = scatter(combine, table.detach(), source.detach())
        if dtype.kind >= FLOATING and table._spec.flags | source._spec.flags:  # may be tracked
            if reduce == "prod":
                model = _smooth_product(total, functools.partial(scatter, combine), table, source)
            else:
                model = _mean_of_ties(total, [(table, result), (source, result.gather(dim, picks))])
            result = with_derivatives_of(result, model)
    if reduce == "mean":
        counts = total(picks.new_full(table.shape, include_self, dtype=int64), 1).clamp_min(1)
        result = result / counts if dtype.kind >= FLOATING else (result // counts).to(dtype)
    return deliver("scatter_reduce", result.view(input.shape) if not input.ndim else result, out)


scatter_reduce_ = in_place_of(scatter_reduce)
