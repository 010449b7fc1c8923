"""NumPy's functions that make, view, join and pick from arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.core.dtypes import INTEGER
from nbgrad.core.promotion import can_cast
from nbgrad.core.spec import BATCHED
from nbgrad.graph.base import AnyTensor
from nbgrad.interop.operands import along, as_dtype, axes_of, one, promoted, tensors_in, together
from nbgrad.interop.registry import FUNCTIONS, implements
from nbgrad.ops import arranging, joining, views

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

type Function = Callable[..., Any]


def _ints(sizes: Any) -> tuple[int, ...]:
    return tuple(sizes) if np.iterable(sizes) else (sizes,)


def _like(fill: Any) -> Function:
    return lambda a, dtype=None, *, shape=None: full_like(a, fill, dtype, shape=shape)


@implements(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    a, fill = together(a, fill_value)
    size = a.shape if shape is None else _ints(shape)
    model = fill if fill._spec.flags & BATCHED else a  # which a vmap's samples can be written to
    return model.new_empty(size, dtype=as_dtype(dtype) or a.dtype, device=a.device).copy_(fill)


def _parts(arrays: Any, dtype: Any) -> list[Tensor]:
    if (wanted := as_dtype(dtype)) is not None:
        for each in together(*arrays):
            if not can_cast(each.dtype, wanted):
                raise TypeError(f"cannot cast {each.dtype} to {wanted}, which is of a lower kind")
    return promoted(*arrays, dtype=wanted)


def _joined(join: Function) -> Function:
    return lambda tup, *, dtype=None: join(_parts(tup, dtype))


def _each_at_least(function: Function) -> Function:
    def at_least(*arys: Any) -> Any:
        results = tuple(map(function, together(*arys)))
        return results[0] if len(results) == 1 else results

    return at_least


def _rearranging(function: Function) -> Function:
    """For a function that only picks elements, which NumPy can do to their positions."""

    def rearranged(a: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(a, AnyTensor):
            return NotImplemented
        args = tuple(each.tolist() if isinstance(each, AnyTensor) else each for each in args)
        positions = function(np.arange(a.numel()).reshape(a.shape), *args, **kwargs)
        return a.reshape(-1)[np.ravel(positions)].reshape(np.shape(positions))

    return rearranged


FUNCTIONS.update(
    {
        np.shape: lambda a: tuple(a.shape),
        np.ndim: lambda a: a.ndim,
        np.size: lambda a, axis=None: math.prod(a.shape[dim] for dim in axes_of(axis, a.ndim)),
        np.iscomplexobj: lambda x: x.is_complex(),
        np.isrealobj: lambda x: not x.is_complex(),
        np.zeros_like: _like(0),
        np.empty_like: _like(0),
        np.ones_like: _like(1),
        np.copy: lambda a: a.clone(),
        np.astype: lambda x, dtype, *, copy=True: x.to(as_dtype(dtype), copy=copy),
        np.matrix_transpose: lambda x: x.mT,
        np.swapaxes: lambda a, axis1, axis2: a.transpose(axis1, axis2),
        np.moveaxis: lambda a, source, destination: a.movedim(source, destination),
        np.broadcast_to: lambda array, shape: array.expand(np.broadcast_shapes(shape)),
        np.broadcast_arrays: lambda *args: tuple(views.broadcast_tensors(*together(*args))),
        np.atleast_1d: _each_at_least(arranging.atleast_1d),
        np.atleast_2d: _each_at_least(arranging.atleast_2d),
        np.atleast_3d: _each_at_least(arranging.atleast_3d),
        np.hstack: _joined(arranging.hstack),
        np.vstack: _joined(arranging.vstack),
        np.dstack: _joined(arranging.dstack),
        np.column_stack: _joined(arranging.column_stack),
        np.unstack: lambda x, *, axis=0: x.unbind(axis),
        np.vsplit: lambda ary, indices_or_sections: list(one(ary).vsplit(indices_or_sections)),
        np.flip: lambda m, axis=None: m.flip(axes_of(axis, m.ndim)),
        np.fliplr: lambda m: m.fliplr(),
        np.flipud: lambda m: m.flipud(),
        np.rot90: lambda m, k=1, axes=(0, 1): m.rot90(k, axes),
        np.diag: lambda v, k=0: v.diag(k),
        np.diagflat: lambda v, k=0: v.diagflat(k),
        np.diagonal: lambda a, offset=0, axis1=0, axis2=1: a.diagonal(offset, axis1, axis2),
        np.tril: lambda m, k=0: _as_matrices(m).tril(k),
        np.triu: lambda m, k=0: _as_matrices(m).triu(k),
        np.nonzero: lambda a: a.nonzero(as_tuple=True),
        np.argwhere: lambda a: a.argwhere(),
        np.delete: _rearranging(np.delete),
        np.lib.stride_tricks.sliding_window_view: _rearranging(
            np.lib.stride_tricks.sliding_window_view
        ),
    }
)


def _as_matrices(m: Tensor) -> Any:
    return m.expand(len(m), -1) if m.ndim == 1 else m


@implements(np.transpose)
def transpose(a: Tensor, axes: Any = None) -> Tensor:
    return a.permute(tuple(reversed(range(a.ndim))) if axes is None else axes_of(axes, a.ndim))


@implements(np.reshape)
def reshape(a: Tensor, shape: Any, order: str = "C") -> Tensor:
    if order == "F":
        return transpose(transpose(a).reshape(_ints(shape)[::-1]))
    return a.reshape(_ints(shape)) if order == "C" else NotImplemented


@implements(np.ravel)
def ravel(a: Tensor, order: str = "C") -> Tensor:
    return reshape(a, -1, order)


@implements(np.squeeze)
def squeeze(a: Tensor, axis: Any = None) -> Tensor:
    if axis is None:
        return a.squeeze()
    axes = axes_of(axis, a.ndim)
    if any(a.shape[dim] != 1 for dim in axes):
        raise ValueError(f"cannot squeeze axis {axis} of shape {tuple(a.shape)}: its size is not 1")
    return a.squeeze(axes)


@implements(np.expand_dims)
def expand_dims(a: Tensor, axis: Any) -> Tensor:
    for dim in sorted(axes_of(axis, a.ndim + len(_ints(axis)))):
        a = a.unsqueeze(dim)
    return a


@implements(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Tensor:
    parts = _parts(arrays, dtype)
    if axis is None:
        return joining.cat([each.reshape(-1) for each in parts])
    return joining.cat(parts, axis)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Tensor:
    return joining.stack(_parts(arrays, dtype), axis)


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Tensor:
    return concatenate([arr, values], axis)


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return list(one(ary).tensor_split(np.asarray(indices_or_sections).tolist(), axis))


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ValueError(
            f"array split does not result in an equal division: {np.shape(ary)[axis]} into "
            f"{indices_or_sections}"
        )
    return parts


@implements(np.hsplit)
def hsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    return split(ary, indices_or_sections, min(1, np.ndim(ary) - 1))


@implements(np.tile)
def tile(A: Any, reps: Any) -> Tensor:
    return one(A).tile(_ints(reps))


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Tensor:
    if np.ndim(repeats) and not isinstance(repeats, AnyTensor):  # so that no tensor is read
        return _rearranging(np.repeat)(a, repeats, axis)
    values, axis = along(a, axis)
    counts = together(values, repeats)[1] if np.ndim(repeats) else int(repeats)
    return values.repeat_interleave(counts, axis)


@implements(np.roll)
def roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    values, axes = along(a, axis)
    shifts, dims = (each.tolist() for each in np.broadcast_arrays(_ints(shift), _ints(axes)))
    return values.roll(shifts, dims).reshape(a.shape)


@implements(np.pad)
def pad(array: Tensor, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if np.ndim(constant_values) or mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        return NotImplemented
    if mode != "constant":
        return _rearranging(np.pad)(array, pad_width, mode)
    if isinstance(pad_width, dict):
        return NotImplemented
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    if any(min(pair) < 0 for pair in widths):
        raise ValueError(f"pad_width cannot be negative, but got {pad_width}")
    shape = [before + size + after for size, (before, after) in zip(array.shape, widths)]
    result = full_like(array, constant_values, shape=shape)
    result[tuple(slice(start, start + n) for n, (start, _) in zip(array.shape, widths))] = array
    return result


@implements(np.meshgrid)
def meshgrid(*xi: Any, indexing: Any = "xy") -> tuple[Tensor, ...]:
    vectors = [each.reshape(-1) for each in together(*xi)]
    shapes = [
        each.shape
        for each in np.meshgrid(
            *map(range, map(len, vectors)), indexing=indexing, sparse=True, copy=False
        )
    ]
    grids = views.broadcast_tensors(*(each.reshape(shape) for each, shape in zip(vectors, shapes)))
    return tuple(each.clone() for each in grids)


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None) -> Tensor:
    a, indices = together(a, indices)
    values, axis = along(a, axis)
    (dim,) = axes_of(axis, values.ndim)
    picked = values[(*[slice(None)] * dim, _as_indices(indices).reshape(-1))]
    return picked.reshape((*values.shape[:dim], *indices.shape, *values.shape[dim + 1 :]))


def _as_indices(indices: Tensor) -> Tensor:
    if indices.dtype.kind > INTEGER and indices.numel():
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    return indices.long()


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tensor:
    arr, indices = together(arr, indices)
    values, axis = along(arr, axis)
    return values.take_along_dim(_as_indices(indices), axis)


@implements(np.where)
def where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return condition.nonzero(as_tuple=True)
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    condition, *_ = together(condition, *tensors_in(choices))
    x, y = promoted(*choices, beside=[condition])
    return x.where(condition.bool(), y)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    if not 0 < len(condlist) == len(choicelist):
        raise ValueError(f"select() got {len(condlist)} conditions for {len(choicelist)} choices")
    result, *choices = promoted(default, *choicelist, beside=list(tensors_in(condlist)))
    for condition, choice in reversed(list(zip(condlist, choices))):
        result = where(condition, choice, result)
    return result
