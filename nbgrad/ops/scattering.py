"""Gathers and scatters along one dimension, and selection by mask."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.backends import backend_of
from nbgrad.core import layout
from nbgrad.core.dtypes import INTEGER, bool_, int32, int64
from nbgrad.core.spec import Spec, spec_of
from nbgrad.fusion.recurring import recurring
from nbgrad.graph.base import AnyTensor, check_tensor, make
from nbgrad.graph.families.indexed import Style
from nbgrad.graph.out import deliver
from nbgrad.ops.host import host_values
from nbgrad.ops.joining import cat, stack
from nbgrad.ops.mutating import in_place_of
from nbgrad.ops.scalars import as_fill_value
from nbgrad.ops.views import broadcast_tensors, existing_dim
from nbgrad.primitives import indexed
from nbgrad.primitives.logic import where

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_FEW_TO_UNRAVEL = 8192
_REDUCTIONS = {None: None, "add": operator.add, "multiply": operator.mul}


def _with_a_dim(tensor: Tensor) -> Tensor:
    return tensor if tensor._spec.ndim else tensor.view(1)


def _prepare(name: str, input: Tensor, dim: int, index: Tensor) -> tuple[Tensor, int, Tensor]:
    check_tensor(input, name)
    check_tensor(index, name, "index")
    if index._spec.dtype not in (int64, int32):
        if index._spec.numel:
            raise RuntimeError(
                f"{name}(): Expected dtype int32 or int64 for index, but got {index.dtype}"
            )
        index = index.to(int64)
    return _with_a_dim(input), layout.wrap_dim(dim, input._spec.ndim), _with_a_dim(index)


def _check_vector(name: str, index: Tensor) -> None:
    if index._spec.ndim > 1:
        raise IndexError(
            f"{name}(): Index is supposed to be a vector, but has shape {list(index.shape)}"
        )


def _check_within(name: str, index: Tensor, other: Tensor, role: str, free_dim: int | None) -> None:
    inner, outer = index._spec.shape, other._spec.shape
    if len(inner) != len(outer) or any(
        a > b for d, (a, b) in enumerate(zip(inner, outer)) if d != free_dim
    ):
        apart = "" if free_dim is None else f" apart from dimension {free_dim}"
        raise RuntimeError(
            f"{name}(): Expected index {list(inner)} to have as many dimensions as {role} "
            f"{list(outer)}, and to be no larger{apart}"
        )


def _check_same_dtype(name: str, table: Tensor, source: Tensor) -> None:
    if source._spec.dtype is not table._spec.dtype:
        raise RuntimeError(
            f"{name}(): Expected self.dtype to be equal to src.dtype, but got "
            f"{table.dtype} and {source.dtype}"
        )


def index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The slices along ``dim`` that a vector of indices lists."""
    table, dim, picks = _prepare("index_select", input, dim, index)
    _check_vector("index_select", picks)
    result = indexed.gather.call((table, picks), Style.SELECT, (dim,))
    return deliver(
        "index_select", result if input._spec.ndim else result.view(()), out, (input, index)
    )


def gather(
    input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None
) -> Tensor:
    """For each element of ``index``, the element of ``input`` at that place along ``dim``."""
    if sparse_grad:
        raise NotImplementedError("gather(): sparse gradients are not supported")
    table, dim, picks = _prepare("gather", input, dim, index)
    if not picks._spec.numel:
        return deliver("gather", table.reshape(-1)[:0].clone().view(index.shape), out)
    _check_within("gather", picks, table, "self", dim)
    result = indexed.gather.call((table, picks), Style.ALONG, (dim,))
    return deliver("gather", result if index._spec.ndim else result.view(()), out, (input, index))


def take(input: Tensor, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The elements at row-major positions, in the shape of ``index``."""
    check_tensor(input, "take")
    check_tensor(index, "take", "index")
    if index._spec.dtype is not int64:
        raise RuntimeError(f"take(): Expected a long tensor for index, but got {index.dtype}")
    result = indexed.gather.call((input.reshape(-1), index), Style.ADVANCED, (0,))
    return deliver("take", result, out, (input, index))


@recurring
def take_along_dim(
    input: Tensor, indices: Tensor, dim: int | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`gather` that broadcasts the other dimensions. With no ``dim``, from the flattened tensor."""
    check_tensor(input, "take_along_dim")
    check_tensor(indices, "take_along_dim", "indices")
    if dim is None:
        input, indices, dim = input.reshape(-1), indices.reshape(-1), 0
    if input.ndim != indices.ndim or indices.dtype is not int64:
        raise RuntimeError(
            f"take_along_dim(): indices must be int64 with {input.ndim} dimensions, as input has, "
            f"but got {indices.dtype} with {indices.ndim}"
        )
    dim = existing_dim(input, dim)
    shape = layout.broadcast_shapes(
        layout.replaced(x._spec.shape, dim, 1) for x in (input, indices)
    )
    indices = where(indices < 0, indices + input.shape[dim], indices)
    table, picks = (x.expand(layout.replaced(shape, dim, -1)) for x in (input, indices))
    return gather(table, dim, picks, out=out)


def _run(
    input: Tensor, operands: tuple[Any, ...], parameters: tuple[Any, ...], in_place: bool
) -> Tensor:
    if in_place:
        indexed.scatter_into.call((operands[0], *operands), *parameters)
        return input
    result = indexed.scatter.call(operands, *parameters)
    return result if input._spec.ndim else result.view(())


def _slices_for(name: str, table: Tensor, dim: int, picks: Tensor, source: Tensor) -> Tensor:
    check_tensor(source, name, "source")
    _check_vector(name, picks)
    _check_same_dtype(name, table, source)
    source, wanted = _with_a_dim(source), layout.replaced(table._spec.shape, dim, picks._spec.numel)
    if source._spec.shape != wanted:
        raise RuntimeError(
            f"{name}(): source must have shape {list(wanted)}, that of self with a "
            f"slice per index, but got {list(source.shape)}"
        )
    return source


def _index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any, in_place: bool
) -> Tensor:
    table, dim, picks = _prepare("index_add", input, dim, index)
    source = _slices_for("index_add", table, dim, picks, source)
    if type(alpha) is not int or alpha != 1:
        source = source * source.new_full((), alpha)
    return _run(input, (table, source, picks), (Style.SELECT, (dim,), operator.add), in_place)


def index_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Tensor:
    """A copy with ``alpha`` times each slice of ``source`` added where ``index`` says."""
    return deliver(
        "index_add", _index_add(input, dim, index, source, alpha, False), out, (index, source)
    )


def index_add_(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    return _index_add(self, dim, index, source, alpha, True)


def _index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor, in_place: bool) -> Tensor:
    table, dim, picks = _prepare("index_copy", input, dim, index)
    source = _slices_for("index_copy", table, dim, picks, source)
    return _run(input, (table, source, picks), (Style.SELECT, (dim,), None), in_place)


def index_copy(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """A copy with each slice of ``source`` put where ``index`` says."""
    return deliver(
        "index_copy", _index_copy(input, dim, index, source, False), out, (index, source)
    )


def index_copy_(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _index_copy(self, dim, index, source, True)


def _index_fill(input: Tensor, dim: int, index: Tensor, value: Any, in_place: bool) -> Tensor:
    table, dim, picks = _prepare("index_fill", input, dim, index)
    _check_vector("index_fill", picks)
    value = as_fill_value(value, table._spec.dtype, "index_fill")
    if not isinstance(value, AnyTensor):
        return _run(input, (table, value, picks), (Style.ADVANCED, (dim,), None), in_place)
    # Through a mask, a slice that is listed twice counts once in the value's gradient.
    along = [size if d == dim else 1 for d, size in enumerate(input._spec.shape)]
    mask = _index_fill(picks.new_zeros(along, dtype=bool_), dim, picks, True, False)
    return input.masked_fill_(mask, value) if in_place else input.masked_fill(mask, value)


def index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """A copy with ``value`` throughout the slices that ``index`` lists."""
    return _index_fill(input, dim, index, value, False)


def index_fill_(self: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return _index_fill(self, dim, index, value, True)


def scatter_operands(
    input: Tensor, dim: int, index: Tensor, src: Any
) -> tuple[tuple[Tensor, Any, Tensor], int]:
    """The table, values and indices as the primitive takes them, and the dimension."""
    table, dim, picks = _prepare("scatter", input, dim, index)
    if isinstance(src, AnyTensor):
        source = _with_a_dim(src)
        _check_same_dtype("scatter", table, source)
    else:
        source = as_fill_value(src, table._spec.dtype, "scatter")
    if not picks._spec.numel:
        picks = picks.view([0] * table.ndim)
        source = source.reshape(-1)[:0].view(picks.shape) if isinstance(src, AnyTensor) else source
    _check_within("scatter", picks, table, "self", dim)
    if isinstance(src, AnyTensor) and source._spec.shape != picks._spec.shape:
        _check_within("scatter", picks, source, "src", None)
        source = source[tuple(slice(size) for size in picks.shape)]
    return (table, source, picks), dim


def _scatter(
    input: Tensor, dim: int, index: Tensor, src: Any, value: Any, reduce: str | None, in_place: bool
) -> Tensor:
    if (src is None) == (value is None):
        raise TypeError("scatter() needs either src or value")
    if reduce not in _REDUCTIONS:
        raise RuntimeError(f"reduce argument must be either add or multiply, but got {reduce!r}")
    operands, dim = scatter_operands(input, dim, index, value if src is None else src)
    return _run(input, operands, (Style.ALONG, (dim,), _REDUCTIONS[reduce]), in_place)


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Any = None,
    *,
    value: Any = None,
    reduce: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A copy with the elements of ``src``, or a number, put where ``index`` says on ``dim``."""
    return deliver(
        "scatter", _scatter(input, dim, index, src, value, reduce, False), out, (index, src)
    )


def scatter_(
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Any = None,
    *,
    value: Any = None,
    reduce: str | None = None,
) -> Tensor:
    return _scatter(self, dim, index, src, value, reduce, True)


def scatter_add(
    input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """`scatter` that adds, so that repeated indices all count."""
    check_tensor(src, "scatter_add", "src")
    return scatter(input, dim, index, src, reduce="add", out=out)


def scatter_add_(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    check_tensor(src, "scatter_add_", "src")
    return scatter_(self, dim, index, src, reduce="add")


def _on_host(indices: np.ndarray[Any, Any], model: Spec) -> Tensor:
    return make(spec_of(indices.shape, None, int64, model.device), indices.ravel())


def nonzero(input: Tensor, *, as_tuple: bool = False, out: Tensor | None = None) -> Any:
    """The indices of the non-zero elements: a row each, or with ``as_tuple`` a vector a dim."""
    check_tensor(input, "nonzero")
    if as_tuple and out is not None:
        raise TypeError("nonzero does not support the out kwarg when as_tuple is True")
    spec = input._spec
    is_quicker_in_numpy = spec.ndim == 1 or 0 < spec.ndim * spec.numel <= _FEW_TO_UNRAVEL
    if is_quicker_in_numpy and backend_of(spec.device).has_host_libraries and not spec.flags:
        found = host_values(input).nonzero()
        if as_tuple:
            return tuple([_on_host(each, spec) for each in found])
        return deliver("nonzero", _on_host(np.array(found).T, spec), out)
    mask = input.to(bool_).reshape(-1)
    count = mask.count_nonzero().item()
    rest, coordinates = indexed.true_positions(mask, count)[:count], []
    for size in input._spec.shape[:0:-1]:
        outer = rest // (size or 1)
        coordinates.append(rest.sub(outer, alpha=size))
        rest = outer
    coordinates = [rest, *coordinates[::-1]]
    if as_tuple:
        return tuple(coordinates)
    return deliver(
        "nonzero", stack(coordinates, 1) if input.ndim else rest.new_empty(count, 0), out
    )


def masked_select(input: Tensor, mask: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A vector of the elements where ``mask``, broadcast with ``input``, is true."""
    values, chosen = broadcast_tensors(input, mask)
    if mask.dtype is not bool_:
        raise RuntimeError(f"masked_select: expected BoolTensor for mask, but got {mask.dtype}")
    return deliver("masked_select", values[chosen], out, (input, mask))


def argwhere(input: Tensor) -> Tensor:
    """`nonzero`, as NumPy names it."""
    return nonzero(input)


@recurring
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A copy with the elements of ``source``, in order, wherever ``mask`` is true."""
    check_tensor(source, "masked_scatter", "source")
    table, chosen = broadcast_tensors(input, mask)
    _check_same_dtype("masked_scatter", table, source)
    if mask.dtype is not bool_:
        raise RuntimeError(f"masked_scatter only supports boolean masks, but got {mask.dtype}")
    # A spare first element, so that a count of the trues so far is an index, even when it is 0.
    supply = cat([source.new_zeros(1), source.reshape(-1)])
    try:
        picked = index_select(supply, 0, chosen.reshape(-1).cumsum(0))
    except IndexError:
        raise RuntimeError(
            f"masked_scatter: source has {source.numel()} elements, fewer than the mask selects"
        ) from None
    return where(chosen, picked.view(table.shape), table).contiguous()


masked_scatter_ = in_place_of(masked_scatter, saves_input=False)


@recurring
def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    """Row-major positions in a tensor of ``shape``, as an index for each of its dimensions."""
    check_tensor(indices, "unravel_index", "indices")
    if indices.dtype.kind != INTEGER:
        raise ValueError(f"expected 'indices' to be of an integer dtype, but got {indices.dtype}")
    sizes = layout.as_ints(shape, "shape")
    if min(sizes, default=0) < 0:
        raise ValueError(f"'shape' cannot have negative values, but got {sizes}")
    steps = layout.contiguous_strides(sizes)
    return tuple(indices.to(int64) // step % size for size, step in zip(sizes, steps))
