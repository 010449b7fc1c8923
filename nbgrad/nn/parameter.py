"""The tensors that a module learns, and those that it only keeps."""

from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.graph import overrides
from nbgrad.graph.base import as_class, check_tensor
from nbgrad.ops.creation import empty


class Parameter(Tensor):
    """A leaf over ``data``'s memory, which a `Module` registers when it is assigned to one.

    Operators on it return plain tensors.
    """

    __slots__ = ()
    __torch_function__ = staticmethod(overrides.disabled)

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Parameter:
        data = empty(0) if data is None else data
        check_tensor(data, "Parameter", "data")
        return as_class(data.detach(), cls).requires_grad_(requires_grad)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        twin = super().__deepcopy__(memo)
        twin.grad = None  # a copied model starts without gradients
        return twin

    def __repr__(self) -> str:
        return "Parameter containing:\n" + super().__repr__()


class Buffer(Tensor):
    """``data``'s memory, which a `Module` registers as a buffer when it is assigned to one."""

    __torch_function__ = staticmethod(overrides.disabled)
    persistent: bool

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Buffer:
        data = empty(0) if data is None else data
        check_tensor(data, "Buffer", "data")
        buffer = as_class(data.detach(), cls).requires_grad_(data.requires_grad)
        buffer.persistent = persistent
        return buffer
