"""The parts of a sparse tensor. Indices come as copies, so that no write can invalidate them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from nbgrad.core import formats
from nbgrad.core.spec import SPARSE
from nbgrad.sparse.conversion import coalesced, stored_values
from nbgrad.sparse.entries import layout_of
from nbgrad.sparse.pattern import BY_COLUMNS, BY_ROWS, COMPRESSED, Pattern

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_COO = (formats.sparse_coo,)


def _pattern(
    tensor: Tensor, method: str, layouts: tuple[formats.layout, ...] = _COO + COMPRESSED
) -> Pattern:
    if layout_of(tensor) not in layouts:
        raise RuntimeError(
            f"{method} expected the layout {' or '.join(map(str, layouts))}, but got "
            f"{layout_of(tensor)}"
        )
    return tensor._storage.pattern


def _require_coalesced(pattern: Pattern, what: str) -> Pattern:
    if not pattern.is_coalesced:
        raise RuntimeError(f"Cannot get {what} on an uncoalesced tensor: call coalesce() first")
    return pattern


def _by_batch(pattern: Pattern, cells: Tensor) -> Tensor:
    return cells.reshape(*pattern.batch, pattern.nnz(), *pattern.cell) if pattern.batch else cells


def indices(self: Tensor) -> Tensor:
    """A coalesced COO tensor's indices: a row per sparse dimension, a column per entry."""
    return _require_coalesced(_pattern(self, "indices", _COO), "indices").index_arrays()[0]


def raw_indices(self: Tensor) -> Tensor:
    """`indices` as they are stored, coalesced or not."""
    return _pattern(self, "_indices", _COO).index_arrays()[0]


def values(self: Tensor) -> Tensor:
    """A coalesced tensor's values. They share its memory, unless a gradient is being recorded."""
    return _by_batch(_require_coalesced(_pattern(self, "values"), "values"), stored_values(self))


def raw_values(self: Tensor) -> Tensor:
    """`values` as they are stored, coalesced or not, and with no history."""
    return _by_batch(_pattern(self, "_values"), self._storage.values.detach())


def nnz(self: Tensor) -> int:
    """The number of stored entries: per matrix in a batch, and counting a block as one."""
    return _pattern(self, "_nnz").nnz()


def coalesce(self: Tensor) -> Tensor:
    """A COO tensor with its entries in order, and those that share an index summed."""
    _pattern(self, "coalesce", _COO)
    return coalesced(self)


def is_coalesced(self: Tensor) -> bool:
    """Whether a COO tensor's indices are known to be sorted and distinct."""
    return _pattern(self, "is_coalesced", _COO).is_coalesced


def _index_array(
    name: str, layouts: tuple[formats.layout, ...], which: int, doc: str
) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        return _pattern(self, name, layouts).index_arrays()[which]

    method.__name__, method.__doc__ = name, doc
    return method


crow_indices = _index_array("crow_indices", BY_ROWS, 0, "Where each row's entries start and end.")
col_indices = _index_array("col_indices", BY_ROWS, 1, "The column of each entry.")
ccol_indices = _index_array("ccol_indices", BY_COLUMNS, 0, "Where each column starts and ends.")
row_indices = _index_array("row_indices", BY_COLUMNS, 1, "The row of each entry.")


def dense_dim(self: Tensor) -> int:
    """The number of trailing dimensions that are stored whole."""
    return self._storage.pattern.format.dense_dim if self._spec.flags & SPARSE else self.ndim


def sparse_dim(self: Tensor) -> int:
    """The number of dimensions that have indices."""
    return 2 if layout_of(self) in COMPRESSED else self.ndim - dense_dim(self)
