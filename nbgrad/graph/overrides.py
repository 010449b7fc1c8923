"""Tensor subclasses: passing calls to their ``__torch_function__``, and sparing plain tensors that.

A subclass's instances have a flag in their specs, so they miss the pointwise operators' plans, and
the check is made on the miss. Other public functions have no check until the first instance is
made. Their code is then replaced in place, which keeps the identities that subclasses compare.
"""

import types
from collections.abc import Callable, Iterable
from typing import Any

from nbgrad.core.critical import permanent_lock
from nbgrad.graph.modes import mode
from nbgrad.graph.naming import wrap_in_place

_classes: set[type] = set()  # those with instances, and with `__torch_function__` not disabled
_unchecked: list[Callable[..., Any]] = []
_lock = permanent_lock()


def disabled(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """As a class's ``__torch_function__``, has its instances treated as plain tensors."""
    refuse_pytorchs(func)
    with without_interception():
        return func(*args, **(kwargs or {}))


def refuse_pytorchs(func: Any) -> None:
    """PyTorch consults any ``__torch_function__``, and would do so again if we called it back."""
    module = getattr(getattr(func, "__objclass__", func), "__module__", None) or ""
    if module.partition(".")[0] == "torch":
        raise TypeError(
            f"PyTorch's {func.__name__}() cannot take a tensor of nbgrad's: use from_dlpack()"
        )


def takes_part(cls: Any) -> bool:
    """Whether a subclass of Tensor is consulted, and kept in results."""
    return cls.__torch_function__ is not disabled


def places_itself(tensor: Any) -> bool:
    """Whether a tensor's class has its own ``__torch_function__``, and so may manage devices."""
    cls = type(tensor)
    return cls in _classes and sum("__torch_function__" in vars(base) for base in cls.__mro__) > 1


def overridable(functions: Iterable[Any]) -> None:
    """Declare public functions. One that calls `intercept` itself says so by ``intercepts``."""
    with _lock:
        for function in functions:
            if type(function) is types.FunctionType and not hasattr(function, "intercepts"):
                function.intercepts = True  # type: ignore[attr-defined]
                _unchecked.append(function)
        while _classes and _unchecked:
            _add_check(_unchecked.pop())


def admit(cls: type) -> None:
    """Note that a subclass has an instance."""
    if cls not in _classes:
        _classes.add(cls)
        overridable(())


def _add_check(function: Any) -> None:
    def checked(*args: Any, _parts: Any = None, **kwargs: Any) -> Any:
        from_inside, from_outside, claimants, intercept = _parts
        if claimants(args) or (kwargs and claimants(kwargs.values())):
            return intercept(from_outside, args, kwargs)
        return from_inside(*args, **kwargs)

    wrap_in_place(function, checked, function, claimants, intercept)


def claimants(arguments: Iterable[Any]) -> list[type]:
    """The classes to consult about a call: from left to right, but a subclass before its bases."""
    found: list[type] = []
    if not _classes:
        return found
    for argument in arguments:
        kind = type(argument)
        if kind is list or kind is tuple:
            found += [each for each in map(type, argument) if each in _classes]
        elif kind in _classes:
            found.append(kind)
    if not found or not mode.intercepting:
        return []
    ordered: list[type] = []
    for cls in dict.fromkeys(found):
        bases = (index for index, other in enumerate(ordered) if issubclass(cls, other))
        ordered.insert(next(bases, len(ordered)), cls)
    return ordered


def intercept(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    classes = tuple(claimants((*args, *kwargs.values())))
    for cls in classes:
        result = cls.__torch_function__(function, classes, args, kwargs)  # type: ignore[attr-defined]
        if result is not NotImplemented:
            return result
    if function.__name__.startswith("__"):
        return NotImplemented
    raise TypeError(
        f"no implementation found for '{function.__name__}' on types that implement "
        f"__torch_function__: {list(classes)}"
    )


class without_interception:
    """A block in which subclasses are treated as plain tensors."""

    def __enter__(self) -> None:
        self.before, mode.intercepting = mode.intercepting, False

    def __exit__(self, *exception: object) -> None:
        mode.intercepting = self.before
