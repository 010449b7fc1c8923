"""Distinct values and histograms. Most results' sizes depend on the data."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nbgrad.core.dtypes import INTEGER, float32, float64, int64
from nbgrad.core.layout import as_int
from nbgrad.graph.base import check_tensor
from nbgrad.graph.out import deliver
from nbgrad.ops.joining import cat
from nbgrad.ops.scalars import as_real
from nbgrad.ops.sorting import sort
from nbgrad.ops.views import existing_dim
from nbgrad.primitives.logic import where

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _run_starts(items: Tensor) -> Tensor:
    """Whether each slice along the first dimension differs from the one before."""
    differs = items[1:] != items[:-1]
    if items.ndim > 1:
        differs = differs.flatten(1).any(1)
    return cat([differs.new_ones(min(len(items), 1)), differs])


def _run_numbers(starts: Tensor, order: Tensor | None) -> Tensor:
    """Which run each item is in. The items were put in ``order`` to find the ``starts``."""
    numbers = starts.cumsum(0) - 1
    return numbers if order is None else numbers.scatter(0, order, numbers)


def _row_keys(rows: Tensor) -> Tensor:
    """Numbers that order as the rows do, like words. Each round merges pairs of columns."""
    while rows.shape[1] > 1:
        values, order = sort(rows.reshape(-1))
        ranks = _run_numbers(_run_starts(values), order).view(rows.shape)
        rows = ranks[:, ::2] * len(values)
        rows[:, : ranks.shape[1] // 2] += ranks[:, 1::2]
    return rows[:, 0]


def _distinct(
    name: str, input: Tensor, dim: int | None, sorts: bool, inverse: bool, counts: bool
) -> Any:
    check_tensor(input, name)
    items = input.detach()
    items = items.reshape(-1) if dim is None else items.movedim(existing_dim(input, dim), 0)
    if 0 in items.shape[1:]:
        raise RuntimeError(
            f"{name}(): cannot compare the empty slices along dim {dim} of {list(input.shape)}"
        )
    order = None
    if sorts:
        order = sort(items if items.ndim == 1 else _row_keys(items.flatten(1))).indices
        items = items.index_select(0, order)
    starts = _run_starts(items)
    (firsts,) = starts.nonzero(as_tuple=True)
    results = [items.index_select(0, firsts).movedim(0, dim or 0)]
    if inverse:
        results.append(_run_numbers(starts, order).view(input.shape if dim is None else len(items)))
    if counts:
        results.append(cat([firsts, firsts.new_full((1,), len(items))])[1:] - firsts)
    return tuple(results) if inverse or counts else results[0]


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along ``dim``, which are always ``sorted``.

    It can also give each element's place among those, and how often each of those occurs.
    """
    return _distinct("unique", input, dim, True, return_inverse, return_counts)


def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """`unique` that merges only neighbours."""
    return _distinct("unique_consecutive", input, dim, False, return_inverse, return_counts)


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each non-negative integer occurs, or the sum of its ``weights``."""
    check_tensor(input, "bincount")
    if as_int(minlength, "minlength") < 0:
        raise RuntimeError(f"minlength should be >= 0, but got {minlength}")
    if input.shape == (0,):
        return input.new_zeros(minlength, dtype=int64)
    if input.dtype.kind != INTEGER:
        raise NotImplementedError(f'"bincount" is not implemented for {input.dtype}')
    if input.ndim != 1 or input.min().item() < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is None:
        weights = input.new_ones((), dtype=int64).expand(input.shape)
    else:
        check_tensor(weights, "bincount", "weights")
        if weights.shape != input.shape:
            raise RuntimeError(
                f"weights should be 1-d and have the same length as input, {len(input)}, but got "
                f"shape {list(weights.shape)}"
            )
        weights = weights if weights.dtype is float32 else weights.to(float64)
    totals = weights.new_zeros(max(input.max().item() + 1, minlength))
    return totals.index_add_(0, input.to(int64), weights)


def histc(
    input: Tensor, bins: int = 100, min: Any = 0, max: Any = 0, *, out: Tensor | None = None
) -> Tensor:
    """Counts in ``bins`` equal steps from ``min`` to ``max``, which if equal come from the data."""
    check_tensor(input, "histc")
    if not input.is_floating_point():
        raise NotImplementedError(f'"histc" is not implemented for {input.dtype}')
    x, low, high = input.detach().reshape(-1), as_real(min, "min"), as_real(max, "max")
    if low == high and len(x):
        low, high = x.min().item(), x.max().item()
    if low == high:
        low, high = low - 1, high + 1
    if as_int(bins, "bins") < 1 or not -math.inf < low < high < math.inf:
        raise RuntimeError(
            f"histc(): needs some bins and a finite range, but got {bins} over [{low}, {high}]"
        )
    x = x.to(x.dtype.computed_as)
    slots = ((x - low) * bins / (high - low)).clamp_max(bins - 1)
    slots = where((x >= low) & (x <= high), slots, bins).to(int64)  # the rest go in a spare bin
    counts = slots.new_zeros(bins + 1).index_add_(0, slots, slots.new_ones(()).expand(len(x)))
    return deliver("histc", counts[:bins].to(input.dtype), out)
