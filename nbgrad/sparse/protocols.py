"""Printing, pickling and copying sparse tensors.

Pickles name `rebuild_sparse` and hold its arguments, so both are a stored format.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from nbgrad import pickling
from nbgrad.core import formats
from nbgrad.core.spec import SPARSE
from nbgrad.graph.base import as_class
from nbgrad.ops import printing
from nbgrad.sparse.accessors import raw_values
from nbgrad.sparse.construction import sparse_compressed_tensor, sparse_coo_tensor
from nbgrad.sparse.entries import holding
from nbgrad.sparse.pattern import index_names

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_OPENING = "tensor("


def _part(name: str, array: Tensor) -> str:
    opening = f"{name}={_OPENING}"
    text = printing.elements_text(array, len(_OPENING + opening))
    size = f", size={tuple(array.shape)}" if array.is_meta or not array.numel() else ""
    return f"{opening}{text}{size})"


def sparse_repr(tensor: Tensor) -> str:
    pattern = tensor._storage.pattern
    arrays = dict(zip(index_names(tensor.layout), pattern.index_arrays()))
    arrays["values"] = raw_values(tensor)
    # The keywords of a dense tensor with the same dtype and device, then the sparse ones.
    dense = {each.partition("=")[0]: each for each in printing.keywords_of(tensor)}
    keywords = [dense.pop("device", ""), f"size={tuple(tensor.shape)}"]
    keywords += ["" if tensor.is_meta else f"nnz={pattern.nnz()}", dense.pop("dtype", "")]
    keywords += [f"layout={tensor.layout}", dense.get("grad_fn", dense.get("requires_grad", ""))]
    new_line = ",\n" + " " * len(_OPENING)
    text = _OPENING + new_line.join(_part(name, array) for name, array in arrays.items())
    shown = list(filter(None, keywords))
    return printing.with_keywords(text, shown, len(_OPENING), on_new_line=tensor.is_sparse)


def rebuild_sparse(
    cls: type[Tensor],
    layout: str,
    indices: tuple[Tensor, ...],
    values: Tensor,
    shape: tuple[int, ...],
    is_coalesced: bool,
    requires_grad: bool,
) -> Tensor:
    where, kind = values.device, getattr(formats, layout)
    if kind is formats.sparse_coo:
        made = sparse_coo_tensor(indices[0], values, shape, device=where, is_coalesced=is_coalesced)
    else:
        compressed, plain = indices
        made = sparse_compressed_tensor(compressed, plain, values, shape, layout=kind, device=where)
    return as_class(made, cls).requires_grad_(requires_grad)


def reduce(self: Tensor, protocol: Any) -> tuple[Any, ...]:
    """Pickle a tensor of any layout."""
    if not self._spec.flags & SPARSE:
        return pickling.reduce(self, protocol)
    pattern = self._storage.pattern
    parts = pattern.index_arrays(), raw_values(self), pattern.shape, pattern.is_coalesced
    arguments = type(self), self.layout.name, *parts, self.requires_grad
    return rebuild_sparse, arguments, pickling.attributes_of(self) or None


def deep_copy(self: Tensor, memo: dict[Any, Any]) -> Tensor:
    """Copy a tensor of any layout."""
    if not (self._spec.flags & SPARSE and self.is_leaf):
        return pickling.deep_copy(self, memo)  # which refuses what is not a leaf
    pattern, values = self._storage
    twin = memo[id(self)] = as_class(holding(pattern, copy.deepcopy(values, memo)), type(self))
    twin._grad = copy.deepcopy(None if self._grad is None else self._grad.detach(), memo)
    vars(twin).update(copy.deepcopy(pickling.attributes_of(self), memo))
    return twin.requires_grad_(self.requires_grad)
