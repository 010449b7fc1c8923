"""What a subclass of Tensor inherits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbgrad.graph.base import AnyTensor, as_class
from nbgrad.graph.mutation import watch_view
from nbgrad.graph.overrides import refuse_pytorchs, without_interception

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def as_subclass(self: Tensor, cls: type[Any]) -> Any:
    """A view of the whole tensor, as an instance of ``cls``."""
    if not (isinstance(cls, type) and issubclass(cls, AnyTensor)):
        raise TypeError(f"as_subclass() needs a subclass of Tensor, but got {cls!r}")
    with without_interception():
        view = self[...]
    converted = as_class(view, cls)
    if converted is not view:
        watch_view(converted)
    return converted


def _converted(result: Any, cls: type[Any]) -> Any:
    if isinstance(result, AnyTensor):
        return result if isinstance(result, cls) else as_subclass(result, cls)
    if isinstance(result, (tuple, list)):
        items = [_converted(item, cls) for item in result]
        return result._make(items) if hasattr(result, "_make") else type(result)(items)
    return result


def torch_function(
    cls: type[Any], func: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None
) -> Any:
    """Run ``func`` as for plain tensors, and give the tensors that it returns this class."""
    refuse_pytorchs(func)
    if not all(issubclass(cls, each) for each in types):
        return NotImplemented
    with without_interception():
        return _converted(func(*args, **(kwargs or {})), cls)
