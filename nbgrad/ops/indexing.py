"""``tensor[key]`` and ``tensor[key] = value``."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.core.dtypes import INTEGER, bool_, int32, int64, uint8
from nbgrad.core.spec import BATCHED
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.families.indexed import Style
from nbgrad.graph.plans import is_array, refuse_float
from nbgrad.ops import host
from nbgrad.ops.scalars import as_fill_value
from nbgrad.primitives import views
from nbgrad.primitives.indexed import gather, scatter, scatter_into
from nbgrad.primitives.views import SELECT

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_find_view, _find_gather = views.index.table.get, gather.table.get
_ROWS = Style.ADVANCED, (0,)


def _basic_view(tensor: Tensor, items: tuple[Any, ...]) -> Tensor | None:
    """The view for a key of plain ints, slices, None and Ellipsis; None for any other key."""
    key: list[Any] = [tensor._spec]
    pattern: list[Any] = []
    integers = []
    for item in items:
        kind = type(item)
        if kind is slice:
            start, stop, step = bounds = item.start, item.stop, item.step
            if type(start) is float or type(stop) is float or type(step) is float:
                refuse_float("slice", item)
            pattern.append(bounds)
        elif kind is int:
            key.append(int)
            pattern.append(SELECT)
            integers.append(item)
        elif item is None or item is ...:
            pattern.append(item)
        else:
            return None
    try:
        plan = _find_view(tuple(key + pattern))
    except TypeError:  # an unhashable bound
        plan = None
    return (
        plan(tensor, *integers) if plan else views.index.miss((tensor, *integers), tuple(pattern))
    )


def _plain_indices(tensor: Tensor, items: tuple[Any, ...]) -> dict[int, Tensor] | None:
    """By dimension, the indices of a key that needs no preparation: int64 tensors and ``:``."""
    indices = {}
    for dim, item in enumerate(items):
        if type(item) is slice and item.start is item.stop is item.step is None:
            continue
        spec = item._spec if isinstance(item, AnyTensor) else None
        if not (spec and spec.dtype is int64 and spec.ndim and spec.device is tensor._spec.device):
            return None
        indices[dim] = item
    return indices if len(items) <= tensor._spec.ndim else None


def _as_items(key: Any) -> tuple[Any, ...]:
    if isinstance(key, tuple):
        return key
    # As in PyTorch, a short list that holds more than numbers is a tuple in disguise.
    nested = (AnyTensor, list, tuple, slice, np.ndarray, type(None), type(...))
    if isinstance(key, list) and len(key) < 32 and any(isinstance(item, nested) for item in key):
        return tuple(key)
    return (key,)


def _as_index(item: Any) -> Any:
    """An item of a key as a basic one, or as a tensor of indices or of booleans."""
    if item is None or item is ... or type(item) in (slice, int):
        return item
    if not isinstance(item, AnyTensor) and is_array(item):
        item = host.plain_array(item)
    if isinstance(item, np.ndarray) and item.dtype.kind == "u" and item.itemsize > 1:
        item = item.astype(np.int64)
    if isinstance(item, (list, tuple, range, np.ndarray, bool, np.bool_)):
        item = host.from_data(item, None if np.size(item) or hasattr(item, "dtype") else int64)
    if isinstance(item, AnyTensor):
        spec = item._spec
        if spec.dtype.kind > INTEGER:
            raise IndexError(
                f"tensors used as indices must be integer or bool tensors, got {spec.dtype}"
            )
        if spec.dtype is bool_ or spec.dtype is uint8:
            return item.to(bool_)
        if spec.ndim or spec.flags & BATCHED or item.is_meta:  # it has no one value to be an int
            return item if spec.dtype in (int32, int64) else item.to(int64)
    if not hasattr(item, "__index__"):
        raise IndexError(
            "only integers, slices (`:`), ellipsis (`...`), None and integer or boolean tensors "
            f"are valid indices (got {type(item).__name__})"
        )
    return operator.index(item)


def _dims_taken(item: Any) -> int:
    if isinstance(item, AnyTensor):
        return item._spec.ndim if item._spec.dtype is bool_ else 1
    return item is not None and item is not ...


def _resolve(tensor: Tensor, items: Sequence[Any]) -> tuple[Tensor, dict[int, Tensor]]:
    """Apply a key's basic part.

    The rest is returned by the dimension at which each index starts.
    """
    items = [_as_index(item) for item in items]
    skipped = tensor._spec.ndim - sum(map(_dims_taken, items))
    basic: list[Any] = []
    advanced, dim = {}, 0
    for item in items:
        if isinstance(item, AnyTensor):
            taken = _dims_taken(item)
            basic += [slice(None)] * taken or [None]
            advanced[dim] = (item if taken else item.view(1)).to(tensor._spec.device)
            dim += taken or 1
        else:
            basic.append(item)
            dim += skipped if item is ... else type(item) is not int
    is_whole = advanced and skipped >= 0 and all(item == slice(None) for item in basic)
    view = tensor if is_whole else _basic_view(tensor, tuple(basic))
    assert view is not None
    for dim, mask in advanced.items():
        covered = view._spec.shape[dim : dim + mask._spec.ndim]
        if mask._spec.dtype is bool_ and mask._spec.shape != covered:
            raise IndexError(
                f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed "
                f"tensor {list(view.shape)} from dimension {dim} on"
            )
    return view, advanced


def _integer_indices(advanced: dict[int, Tensor]) -> tuple[list[Tensor], tuple[int, ...]]:
    indices: list[Tensor] = []
    dims: list[int] = []
    for start, index in advanced.items():
        each = index.nonzero(as_tuple=True) if index._spec.dtype is bool_ else (index,)
        indices += each
        dims += range(start, start + len(each))
    return indices, tuple(dims)


def getitem(self: Tensor, key: Any) -> Tensor:
    if type(key) is int and (plan := _find_view((self._spec, int, SELECT))):
        return plan(self, key)
    if (
        isinstance(key, AnyTensor)
        and key._spec.ndim
        and (plan := _find_gather((self._spec, key._spec, *_ROWS)))
    ):
        return plan(self, key)
    items = key if type(key) is tuple else (key,)
    view = _basic_view(self, items)
    if view is not None:
        return view
    if plain := _plain_indices(self, items):
        return gather.call((self, *plain.values()), Style.ADVANCED, tuple(plain))
    view, advanced = _resolve(self, _as_items(key))
    if not advanced:
        return view
    if len(advanced) == 1:
        ((dim, mask),) = advanced.items()
        if mask._spec.dtype is bool_:  # flat positions need no unravelling
            view, advanced = view.flatten(dim, dim + mask.ndim - 1), {dim: mask.reshape(-1)}
    indices, dims = _integer_indices(advanced)
    return gather.call((view, *indices), Style.ADVANCED, dims)


def _without_leading_ones(value: Tensor, ndim: int) -> Tensor:
    shape = value._spec.shape
    extra = len(shape) - ndim
    return value.view(shape[extra:]) if extra > 0 and set(shape[:extra]) == {1} else value


def setitem(self: Tensor, key: Any, value: Any) -> None:
    if not isinstance(value, (AnyTensor, float)) and (
        isinstance(value, (list, tuple)) or is_array(value)
    ):
        value = host.from_data(value, self._spec.dtype)
    items = key if type(key) is tuple else (key,)
    view = _basic_view(self, items)
    advanced: dict[int, Tensor] = {}
    if view is None:
        plain = _plain_indices(self, items)
        view, advanced = (self, plain) if plain else _resolve(self, _as_items(key))
    if not advanced:
        if isinstance(value, AnyTensor):
            view.copy_(_without_leading_ones(value, view._spec.ndim))
        else:
            view.fill_(value)
        return
    if isinstance(value, AnyTensor) and value._spec.numel == 1:
        value = value.reshape(()).to(view._spec.dtype)
    (dim, mask), *others = advanced.items()
    if not others and mask._spec.dtype is bool_ and not getattr(value, "ndim", 0):
        view.masked_fill_(mask.view(*mask.shape, *[1] * (view.ndim - dim - mask.ndim)), value)
    else:
        _put(view, advanced, value, False, in_place=True)


def _put(
    table: Tensor, advanced: dict[int, Tensor], values: Any, accumulate: bool, in_place: bool
) -> Tensor:
    indices, dims = _integer_indices(advanced)
    if not isinstance(values, AnyTensor):
        values = as_fill_value(values, table._spec.dtype, "index_put")
    elif values._spec.dtype is not table._spec.dtype:
        raise RuntimeError(
            "Index put requires the source and destination dtypes match, got "
            f"{table.dtype} for the destination and {values._spec.dtype} for the source."
        )
    else:
        picked = table._spec.ndim - len(dims) + max(index._spec.ndim for index in indices)
        values = _without_leading_ones(values, picked)
    parameters = Style.ADVANCED, dims, operator.add if accumulate else None
    if in_place:
        return scatter_into.call((table, table, values, *indices), *parameters)
    return scatter.call((table, values, *indices), *parameters)


def _put_indices(input: Tensor, indices: Any, values: Any) -> dict[int, Tensor]:
    check_tensor(input, "index_put")
    check_tensor(values, "index_put", "values")
    if not isinstance(indices, (list, tuple)) or not indices:
        raise TypeError("index_put(): argument 'indices' must be a non-empty tuple of Tensors")
    for index in indices:
        check_tensor(index, "index_put", "indices")
    # A 0-dim index would otherwise be taken for a plain int.
    return _resolve(input, [index if index.ndim else index.view(1) for index in indices])[1]


def index_put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    """A copy with ``copy[indices] = values``. With ``accumulate``, repeated indices all add."""
    return _put(input, _put_indices(input, indices, values), values, accumulate, in_place=False)


def index_put_(self: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    return _put(self, _put_indices(self, indices, values), values, accumulate, in_place=True)
