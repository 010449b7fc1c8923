"""The fields of a tensor, and ways to make one that run no kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.backends import backend_of
from nbgrad.backends.base import Array, Extent
from nbgrad.core.spec import SUBCLASS, ZERO, Spec
from nbgrad.graph import overrides
from nbgrad.graph.modes import mode
from nbgrad.graph.weaklist import WeakList

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor
    from nbgrad.graph.node import Node

# One clock orders nodes and writes. A node need not note the version of what it saves: the saved
# tensor is intact if its last write is older than the node.
tick = itertools.count(1).__next__


class Clock:
    __slots__ = ("last_write",)

    def __init__(self) -> None:
        self.last_write = 0


clock = Clock()


class Aliases:
    """What tensors over the same memory share. It is made when first needed."""

    __slots__ = ("version", "views", "written_at")

    def __init__(self) -> None:
        self.version = self.written_at = 0
        self.views: WeakList | None = None


class TensorBase(Array):
    __slots__ = ("__dict__", "__weakref__", "_aliases", "_base", "_grad", "_node", "_tangents")
    _aliases: Aliases | None
    _base: Tensor | None  # for a view, the tensor whose history a write through it changes
    _grad: Tensor | None
    _node: Node | None  # where its gradient goes, if its spec has the flag GRAD
    _tangents: Any  # by level, if its spec has the flag DUAL

    def _over(self, storage: Any) -> Tensor:
        return make(self._spec, storage)


# For isinstance in the layers above. Every TensorBase is a Tensor, which mypy cannot know.
if TYPE_CHECKING:
    AnyTensor = Tensor
else:
    AnyTensor = TensorBase

_new: Callable[[Any], Any] = object.__new__
_tensor_class: Any = None


def set_tensor_class(cls: type[Tensor]) -> None:
    """Name the public class, which is defined above this layer, as the one that results have."""
    global _tensor_class
    _tensor_class = cls


def _new_and_noted(cls: type) -> Any:
    tensor: Any = object.__new__(cls)
    if mode.recorder is not None:
        mode.recorder.note(tensor)
    return tensor


def note_new_tensors(wanted: bool) -> None:
    """Tell recorders of each new tensor. Being a switch, it costs nothing when off."""
    global _new
    _new = _new_and_noted if wanted else object.__new__


def make(spec: Spec, storage: Any, offset: int = 0, aliases: Aliases | None = None) -> Tensor:
    tensor = _new(_tensor_class)
    tensor._spec = spec
    tensor._storage = storage
    tensor._offset = offset
    tensor._aliases = aliases
    tensor._base = tensor._grad = tensor._node = tensor._tangents = None
    return tensor


def as_class(fresh: Tensor, cls: type[Any]) -> Any:
    """A tensor that nothing else refers to yet, as an instance of a subclass."""
    if type(fresh) is cls:
        return fresh
    tensor = _new(cls)
    for slot in (*Array.__slots__, *TensorBase.__slots__):
        if not slot.startswith("__"):
            setattr(tensor, slot, getattr(fresh, slot))
    if overrides.takes_part(cls):
        overrides.admit(cls)
        tensor._spec = tensor._spec.with_flags(tensor._spec.flags | SUBCLASS)
    return tensor


def aliases_of(tensor: Tensor) -> Aliases:
    aliases = tensor._aliases
    if aliases is None:
        aliases = tensor._aliases = Aliases()
    return aliases


def alias(tensor: Tensor, spec: Spec) -> Tensor:
    """The same memory and version counter under another spec, with no history."""
    return make(spec, tensor._storage, tensor._offset, tensor._aliases or aliases_of(tensor))


def version_of(tensor: Tensor) -> int:
    return tensor._aliases.version if tensor._aliases else 0


def note_write(tensor: Tensor) -> None:
    aliases = tensor._aliases or aliases_of(tensor)
    aliases.version += 1
    aliases.written_at = clock.last_write = tick()


def allocate(spec: Spec) -> Tensor:
    if mode.recorder is not None and (deferred := mode.recorder.allocate(spec)) is not None:
        return deferred
    return make(spec, backend_of(spec.device).allocate(spec.span, spec.dtype, spec.device))


def zero_tensor(spec: Spec) -> Tensor:
    """A tensor of zeros with no storage."""
    return make(spec.with_flags(ZERO), Extent(spec.span * spec.dtype.itemsize))


def ordinary(tensor: Tensor) -> Tensor:
    """The tensor, or real zeros in place of a zero tensor."""
    return tensor.clone() if tensor._spec.flags & ZERO else tensor


def counting(length: int, like: Tensor) -> Tensor:
    """0, 1, 2, ... on a tensor's device, for the layers below the one that has `arange`."""
    return like.new_ones(length, dtype=int).cumsum(0) - 1


def check_tensor(value: object, function: str, argument: str = "input") -> None:
    if not isinstance(value, TensorBase):
        raise TypeError(
            f"{function}(): argument '{argument}' must be Tensor, not {type(value).__name__}"
        )
