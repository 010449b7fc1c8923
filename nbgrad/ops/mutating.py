"""Writes that replace a tensor's values, and in-place changes to its metadata."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.core import formats
from nbgrad.core.devices import HOST
from nbgrad.core.dtypes import FLOATING
from nbgrad.core.spec import BATCHED, DUAL, GRAD, STALE, SUBCLASS, TRACKING, spec_of
from nbgrad.graph import batching
from nbgrad.graph.base import (
    AnyTensor,
    aliases_of,
    allocate,
    check_tensor,
    make,
    note_write,
)
from nbgrad.graph.capture import interrupt
from nbgrad.graph.forward import levels_of
from nbgrad.graph.modes import mode
from nbgrad.graph.mutation import (
    check_history_is_writable,
    check_result_fits,
    check_writable,
    refreshed,
    replace_node,
)
from nbgrad.graph.naming import named
from nbgrad.ops import elementwise
from nbgrad.ops.conversion import detach
from nbgrad.ops.creation import shape_argument
from nbgrad.ops.scalars import as_fill_value, in_kind_of
from nbgrad.primitives import copies

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def copy_(self: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    """Overwrite with ``src``, broadcast and cast. ``non_blocking`` is as for `to`."""
    if isinstance(src, AnyTensor):
        spec, where = src._spec, self._spec.device
        if spec.device is not where and (spec.ndim or spec.device is not HOST):
            src = src.to(where)
    return copies.copy.in_place(self, src)


def fill_(self: Tensor, value: Any) -> Tensor:
    """Set every element to a number or a 0-dim tensor."""
    return copies.fill.in_place(self, as_fill_value(value, self._spec.dtype, "fill_"))


def zero_(self: Tensor) -> Tensor:
    """Set every element to zero."""
    return copies.fill.in_place(self, in_kind_of(0, self._spec.dtype))


def foreach_add_(tensors: Sequence[Tensor], other: Any, *, alpha: Any = 1) -> None:
    """Add to each tensor in place: a number, a tensor, or the matching item of a list."""
    others = other if isinstance(other, (list, tuple)) else [other] * len(tensors)
    if not tensors or len(others) != len(tensors):
        raise RuntimeError(
            f"Tensor lists must have the same, non-zero length, but got {len(tensors)} and "
            f"{len(others)}"
        )
    for tensor, addend in zip(tensors, others):  # refuse the whole list before writing to any
        check_tensor(tensor, "_foreach_add_", "self")
        check_history_is_writable(refreshed(tensor))
        elementwise.check_add_in_place(tensor, addend, alpha)
    for tensor, addend in zip(tensors, others):
        elementwise.add_(tensor, addend, alpha=alpha)


def resize_(self: Tensor, *sizes: Any, size: Any = None, memory_format: Any = None) -> Tensor:
    """Reinterpret the storage under another shape, growing it if need be.

    New elements are not set.
    """
    levels_of([self])  # forgets the tangents of levels that have closed
    shape, old = shape_argument(sizes, size, "resize_"), refreshed(self)._spec
    check_writable(old, may_repeat=True)
    if shape == old.shape and memory_format is None:
        return self
    if old.flags & (GRAD | DUAL | BATCHED):
        raise RuntimeError(
            "cannot resize variables that require grad, have a tangent or are in vmap"
        )
    if mode.recorder is not None and id(self) in mode.recorder.inputs:
        interrupt("it resizes an existing tensor")
    strides = formats.strides_in_format(shape, memory_format or formats.contiguous_format)
    spec = old.viewed(shape, strides)
    have, need = self._storage.nbytes // old.dtype.itemsize, self._offset + spec.numel
    if spec.numel and need > have:
        grown = allocate(spec_of((need,), None, old.dtype, old.device))
        copy_(grown[:have], make(spec_of((have,), None, old.dtype, old.device), self._storage))
        self._storage = grown._storage
    self._spec, self._base = spec, None
    note_write(self)
    return self


def in_place_view(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A view function as a method that makes the tensor itself that view."""

    @functools.wraps(function)
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        check_history_is_writable(refreshed(self))
        view = function(self, *args, **kwargs)
        kept = self._spec.flags & (GRAD | SUBCLASS)
        self._spec = view._spec.with_flags(view._spec.flags | kept)
        self._offset, self._tangents = view._offset, view._tangents
        if view._node is not None:
            replace_node(self, view._node)
        note_write(self)
        return self

    return named(method, f"{function.__name__}_", f"`{function.__name__}`, in place.")


def in_place_of(function: Callable[..., Tensor], saves_input: bool = True) -> Callable[..., Tensor]:
    """A function as a method that writes the result over its first argument.

    With ``saves_input``, the function is given a copy of that, which its derivative may need.
    """

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        source = self.clone() if saves_input and mode.grad_enabled else self
        result = function(source, *args, **kwargs)
        check_result_fits(result._spec, self._spec)
        return copy_(self, result)

    return named(method, f"{function.__name__}_", f"`{function.__name__}`, in place.")


def as_function(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An in-place method as a function, whose first argument could be anything."""

    def function(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        check_tensor(input, method.__name__)
        return method(input, *args, **kwargs)

    return named(function, method.__name__, method.__doc__)


def detach_(self: Tensor) -> Tensor:
    """Drop the tensor's history and tangents, which makes it a leaf."""
    self._spec = self._spec.with_flags(self._spec.flags & ~(GRAD | DUAL | STALE))
    if self._spec.flags & BATCHED:
        self._storage = batching.detached(self)
    self._base = self._node = self._tangents = None
    return self


def set_data(self: Tensor, new: Tensor) -> None:
    """Take another tensor's memory and layout, and keep this one's place in the graph."""
    check_tensor(new, "data", "value")
    old = refreshed(self)._spec
    if old.flags & GRAD and new._spec.dtype.kind < FLOATING:
        raise RuntimeError(
            "data set to a tensor that requires gradients must be floating point or "
            f"complex, got {new.dtype}"
        )
    if mode.recorder is not None:
        mode.recorder.note(self)
    if new._storage is not self._storage:  # it leaves its aliases, but keeps its record of writes
        self._aliases = copy.copy(aliases_of(self))
        self._aliases.views = None
    if new._spec.untracked is not old.untracked:
        note_write(self)  # nodes that saved this tensor have kernels for its old layout
    self._spec = new._spec.with_flags(new._spec.flags & ~TRACKING | old.flags & (GRAD | SUBCLASS))
    self._storage, self._offset, self._tangents = new._storage, new._offset, None


def get_data(self: Tensor) -> Tensor:
    """The same memory with no history, and with writes that autograd does not notice."""
    data = detach(self)
    data._aliases = None
    return data
