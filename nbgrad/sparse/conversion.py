"""Between layouts, dtypes and devices, with gradients.

A sparse tensor's gradient is that of the dense tensor it stands for, in whatever layout it comes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.core import formats
from nbgrad.core.layout import as_int, as_ints
from nbgrad.core.spec import SPARSE
from nbgrad.graph.base import check_tensor
from nbgrad.graph.modes import mode
from nbgrad.graph.plans import refuse_sparse, sparse_operator
from nbgrad.graph.validation import check_replacement
from nbgrad.ops.joining import cat
from nbgrad.sparse.entries import check_untransformed, holding, layout_of, recorded
from nbgrad.sparse.pattern import BLOCKED, COMPRESSED, Format, Pattern, recast, summed, unique

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def assemble(pattern: Pattern, values: Tensor) -> Tensor:
    """The sparse tensor that has a cell of ``values`` at each key."""
    check_untransformed(values)
    result = holding(pattern, values)
    return recorded("SparseTensor", result, [values], lambda g: _cells_at(g, pattern))


def stored_values(tensor: Tensor) -> Tensor:
    """A coalesced tensor's cells."""
    pattern, values = tensor._storage
    # With a history they are a copy, as a write to them could not be recorded for the tensor.
    values = values.clone() if tensor.requires_grad and mode.grad_enabled else values.detach()
    return recorded("Values", values, [tensor], lambda g: assemble(pattern, g.to_dense()))


def _cells_at(tensor: Tensor, pattern: Pattern) -> Tensor:
    """The cells of a tensor of any layout at a pattern's keys."""
    if not tensor._spec.flags & SPARSE:
        return pattern.format.cells(tensor).index_select(0, pattern.keys)
    tensor = _in_format(tensor, pattern.format)
    own = tensor._storage.pattern.keys
    keys, places = unique(cat([own, pattern.keys]))
    cells = summed(stored_values(tensor), places[: len(own)], len(keys))
    return cells.index_select(0, places[len(own) :])


def _in_format(tensor: Tensor, format: Format) -> Tensor:
    """A tensor of any layout as a coalesced sparse one."""
    if not tensor._spec.flags & SPARSE:
        check_untransformed(tensor)
        cells = format.cells(tensor.detach())
        is_kept = (cells != 0).reshape(len(cells), math.prod(cells.shape[1:])).any(1)
        keys = is_kept.nonzero()[:, 0]
        result = holding(Pattern(format, tensor._spec.shape, keys), cells.index_select(0, keys))
        return recorded("ToSparse", result, [tensor], _dense)
    pattern, values = tensor._storage
    if pattern.format == format and pattern.is_coalesced:
        return tensor
    if pattern.format.dense_dim != format.dense_dim:
        return _in_format(_dense(tensor), format)
    result = holding(*recast(pattern, values, format))
    name = "Coalesce" if pattern.format == format else "ToSparse"
    return recorded(name, result, [tensor], lambda g: _in_format(g, pattern.format))


def _dense(tensor: Tensor) -> Tensor:
    return to_dense(tensor, masked_grad=False)


def coalesced(tensor: Tensor) -> Tensor:
    return _in_format(tensor, tensor._storage.pattern.format)


def to_dense(self: Tensor, dtype: Any = None, *, masked_grad: bool | None = True) -> Tensor:
    """The tensor in the strided layout; itself if it already is.

    With ``masked_grad``, only the specified elements get a gradient.
    """
    if not self._spec.flags & SPARSE:
        return self.to(dtype)
    pattern, values = self._storage
    format, dense = pattern.format, values.new_empty(pattern.shape)
    cells = summed(values, pattern.keys, math.prod(pattern.grid))
    format.tiled(dense).copy_(cells.reshape(pattern.grid + pattern.cell))

    def pull(g: Tensor) -> Tensor:
        if masked_grad is not None and not masked_grad:
            return _in_format(g, format)
        mask = pattern
        if not mask.is_coalesced:
            mask = mask._replace(keys=unique(mask.keys)[0], is_coalesced=True)
        return assemble(mask, _cells_at(g, mask))

    return recorded("ToDense", dense, [self], pull).to(dtype)


def to_sparse(
    self: Tensor,
    sparse_dim: int | None = None,
    *,
    layout: Any = None,
    blocksize: Any = None,
    dense_dim: int | None = None,
) -> Tensor:
    """The tensor in a sparse layout, by default COO. A dense tensor's zeros are left out.

    The last ``dense_dim`` dimensions, or those after the first ``sparse_dim``, are stored whole.

    >>> nbgrad.tensor([[0.0, 2.0], [3.0, 0.0]]).to_sparse().indices()
    tensor([[0, 1],
            [1, 0]])
    """
    layout = formats.sparse_coo if layout is None else layout
    if layout not in (formats.sparse_coo, *COMPRESSED):
        raise RuntimeError(f"to_sparse() needs a sparse layout, but got {layout!r}")
    if sparse_dim is not None:
        if layout is not formats.sparse_coo or dense_dim is not None:
            raise TypeError("to_sparse() takes sparse_dim only for COO, and without dense_dim")
        if not min(1, self.ndim) <= as_int(sparse_dim, "sparse_dim") <= self.ndim:
            raise RuntimeError(
                f"sparse_dim must be from {min(1, self.ndim)} to {self.ndim}, but got {sparse_dim}"
            )
        dense_dim = self.ndim - sparse_dim
    old = self._storage.pattern.format if self._spec.flags & SPARSE else Format(layout, (), 0)
    if blocksize is None:
        blocksize = old.blocksize if layout in BLOCKED else ()
    format = Format(
        layout,
        as_ints(blocksize, "blocksize"),
        old.dense_dim if dense_dim is None else as_int(dense_dim, "dense_dim"),
    )
    format.check(self._spec.shape)
    if layout_of(self) is layout and format == old:
        return self
    result = _in_format(self, format)
    result._storage.pattern.nnz()  # refuses a ragged batch
    return result


def _converter(layout: formats.layout) -> Callable[..., Tensor]:
    def plain(self: Tensor, dense_dim: int | None = None) -> Tensor:
        return to_sparse(self, layout=layout, dense_dim=dense_dim)

    def blocked(self: Tensor, blocksize: Any, dense_dim: int | None = None) -> Tensor:
        return to_sparse(self, layout=layout, blocksize=blocksize, dense_dim=dense_dim)

    method: Any = blocked if layout in BLOCKED else plain
    method.__name__, method.__doc__ = f"to_{layout.name}", f"`to_sparse` for {layout.name}."
    return method


to_sparse_coo = _converter(formats.sparse_coo)
to_sparse_csr, to_sparse_csc = _converter(formats.sparse_csr), _converter(formats.sparse_csc)
to_sparse_bsr, to_sparse_bsc = _converter(formats.sparse_bsr), _converter(formats.sparse_bsc)


def sparse_mask(self: Tensor, mask: Tensor) -> Tensor:
    """This tensor's values at the indices of a sparse ``mask``, in the mask's layout."""
    check_tensor(mask, "sparse_mask", "mask")
    if not mask._spec.flags & SPARSE:
        raise RuntimeError("sparse_mask() needs a sparse mask, but got a strided one")
    check_replacement(mask, self._spec.fresh(mask.dtype), "the mask")
    pattern = mask._storage.pattern
    return assemble(pattern, _cells_at(self, pattern))


def add_gradients(first: Tensor, second: Tensor) -> Tensor:
    """A sum for the backward pass. It is sparse, in the first one's layout, if both are."""
    if not first._spec.flags & second._spec.flags & SPARSE:
        return _dense(first) + _dense(second)
    pattern, values = first._storage
    other, addends = _in_format(second.detach(), pattern.format)._storage
    keys, places = unique(cat([pattern.keys, other.keys]))
    total = summed(cat([values, addends]), places, len(keys))
    result = holding(pattern._replace(keys=keys, is_coalesced=True), total)
    return recorded("Add", result, [first, second], lambda g: g)


@sparse_operator("to")
def _to(tensor: Tensor, dtype: Any, device: Any, copy: bool, format: Any) -> Tensor:
    if format not in (None, formats.preserve_format):
        refuse_sparse(f"the memory format {format}")
    pattern, values = tensor._storage
    converted, origin = values.to(device, dtype, copy=copy), tensor.device
    if converted is values:
        return tensor
    result = holding(pattern._replace(keys=pattern.keys.to(converted.device)), converted)
    return recorded("ToCopy", result, [tensor], lambda g: g.to(origin))


@sparse_operator("clone")
def _clone(tensor: Tensor, format: Any) -> Tensor:
    return _to(tensor, None, None, True, format)
