"""Sorting, order statistics and searching. NaN sorts last, and ties keep their order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbgrad.core.dtypes import bool_, int32, int64
from nbgrad.core.layout import as_int, wrap_dim
from nbgrad.fusion.recurring import recurring
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.out import deliver, deliver_all
from nbgrad.ops.conversion import cast
from nbgrad.ops.creation import full
from nbgrad.ops.elementwise import result_type
from nbgrad.ops.reductions import Extremes, elements_at
from nbgrad.primitives.ordering import rank_rows, search_rows

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def length_along(name: str, input: Tensor, dim: int) -> int:
    """A 0-dim tensor counts as a vector of one element."""
    check_tensor(input, name)
    return (input._spec.shape or (1,))[wrap_dim(dim, input._spec.ndim)]


def nonzero_length(name: str, input: Tensor, dim: int) -> int:
    if length := length_along(name, input, dim):
        return length
    raise IndexError(f"{name}(): Expected reduction dim {dim} to have non-zero size.")


def ranked(input: Tensor, dim: int, start: int, stop: int, descending: bool = False) -> Tensor:
    """`argsort` from ``start`` up to ``stop``, without sorting the rest."""
    ndim = input._spec.ndim
    if not ndim:
        found = rank_rows(input.view(1), descending, start, stop)
        return found.view(()) if stop > start else found
    if dim in (-1, ndim - 1):
        return rank_rows(input, descending, start, stop)
    found = rank_rows(input.transpose(dim, -1), descending, start, stop)
    return found.transpose(dim, -1).contiguous()


@recurring
def argsort(
    input: Tensor,
    dim: int = -1,
    descending: bool = False,
    *,
    stable: bool | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The indices that `sort` gives."""
    order = ranked(input, dim, 0, length_along("argsort", input, dim), bool(descending))
    return deliver("argsort", order, out)


@recurring
def sort(
    input: Tensor,
    dim: int = -1,
    descending: bool = False,
    *,
    stable: bool | None = None,
    out: Any = None,
) -> Extremes:
    """The elements in order along ``dim``, and where each came from. It is always ``stable``.

    >>> nbgrad.tensor([3, 1, 3, 2]).sort(descending=True).indices
    tensor([0, 2, 3, 1])
    """
    order = ranked(input, dim, 0, length_along("sort", input, dim), bool(descending))
    return elements_at("sort", input, dim, order, out=out)


@recurring
def msort(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The values of `sort` along the first dimension."""
    return deliver("msort", sort(input, 0).values, out)


@recurring
def topk(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: Any = None,
) -> Extremes:
    """The ``k`` largest or smallest elements along ``dim``. They are always ``sorted``."""
    length_along("topk", input, dim)
    order = ranked(input, dim, 0, as_int(k, "k"), bool(largest))
    return elements_at("topk", input, dim, order, out=out)


@recurring
def kthvalue(
    input: Tensor, k: int, dim: int = -1, keepdim: bool = False, *, out: Any = None
) -> Extremes:
    """The ``k``-th smallest element along ``dim``, counting from 1."""
    nonzero_length("kthvalue", input, dim)
    k = as_int(k, "k")
    found = elements_at("kthvalue", input, dim, ranked(input, dim, k - 1, k), keepdim)
    return Extremes(*deliver_all("kthvalue", found, out, apart_from=[input]))


@recurring
def mode(input: Tensor, dim: int = -1, keepdim: bool = False, *, out: Any = None) -> Extremes:
    """The least of the commonest values along ``dim``, and where it last occurs."""
    nonzero_length("mode", input, dim)
    if not input._spec.ndim:
        return elements_at("mode", input, dim, argsort(input), keepdim, out)
    values, order = sort(input.detach().transpose(dim, -1))
    ends = searchsorted(values, values, right=True)
    longest = (ends - searchsorted(values, values)).argmax(-1, True)
    indices = order.gather(-1, ends.gather(-1, longest) - 1).transpose(dim, -1).contiguous()
    return elements_at("mode", input, dim, indices, keepdim, out)


def _sorted_by(table: Tensor, sorter: Tensor) -> Tensor:
    check_tensor(sorter, "searchsorted", "sorter")
    if sorter.shape != table.shape or sorter.dtype is not int64:
        raise RuntimeError(
            f"searchsorted(): sorter must be int64 and of shape {list(table.shape)}, but got "
            f"{sorter.dtype} of shape {list(sorter.shape)}"
        )
    return table.gather(-1, sorter)


@recurring
def searchsorted(
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Where each value would go in a sorted vector, or in its own row of a sorted tensor.

    That is before any equal elements, or with ``right`` after them.
    """
    check_tensor(sorted_sequence, "searchsorted", "sorted_sequence")
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(
            "searchsorted(): side can only be 'left' or 'right', and must agree with right, but "
            f"got side={side!r} and right={right}"
        )
    table = sorted_sequence if sorter is None else _sorted_by(sorted_sequence, sorter)
    if not isinstance(input, AnyTensor):
        input = full((), input, dtype=result_type(table, input), device=table.device)
    shape = table._spec.shape
    if not shape or (len(shape) > 1 and shape[:-1] != input._spec.shape[:-1]):
        raise RuntimeError(
            "searchsorted(): the boundaries must be a vector, or match the values in all but the "
            f"last dimension, but got shapes {list(shape)} and {list(input.shape)}"
        )
    if table._spec.dtype is not input._spec.dtype:
        common = result_type(table, input)
        table, input = cast(table, common), cast(input, common)
    dtype = int32 if out_int32 else int64
    if not shape[-1]:
        return deliver("searchsorted", input.new_zeros(input.shape, dtype=dtype), out)
    rows = table if len(shape) == 1 else table.unsqueeze(-2)
    found = search_rows.call((rows, input), bool(right) or side == "right", dtype)
    return deliver("searchsorted", found, out)


@recurring
def bucketize(
    input: Any,
    boundaries: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`searchsorted` in a vector of ``boundaries``."""
    check_tensor(boundaries, "bucketize", "boundaries")
    if boundaries._spec.ndim != 1:
        raise RuntimeError(f"boundaries tensor must be 1 dimension, but got {boundaries.ndim}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right, out=out)


@recurring
def isin(
    elements: Any,
    test_elements: Any,
    *,
    assume_unique: bool = False,
    invert: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Whether each of ``elements`` is among ``test_elements``. Either may be a number.

    The answer and the time taken are the same with ``assume_unique``.
    """
    if not isinstance(test_elements, AnyTensor):
        check_tensor(elements, "isin", "elements")
        return (elements.ne if invert else elements.eq)(test_elements, out=out)
    common = result_type(elements, test_elements)
    if not isinstance(elements, AnyTensor):
        elements = full((), elements, dtype=common, device=test_elements.device)
    if bool_ in (elements.dtype, test_elements.dtype):
        raise RuntimeError("Unsupported input type encountered for isin(): bool")
    if not test_elements._spec.numel:
        return deliver("isin", elements.new_full(elements.shape, invert, dtype=bool_), out)
    values, table = cast(elements, common), msort(cast(test_elements.detach(), common).reshape(-1))
    nearest = table[searchsorted(table[:-1], values).view(-1)].view(values.shape)
    return (nearest.ne if invert else nearest.eq)(values, out=out)
