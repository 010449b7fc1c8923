"""Users' functions that run when a gradient reaches a node."""

import weakref
from collections.abc import Callable
from traceback import StackSummary
from typing import Any


class RemovableHandle:
    """Takes a hook away again, by `remove` or at the end of a ``with`` block."""

    def __init__(self, hooks: HookList) -> None:
        self._hooks = weakref.ref(hooks)

    def remove(self) -> None:
        hooks = self._hooks()
        if hooks is not None:
            hooks.functions.pop(self, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class HookList:
    def __init__(self) -> None:
        self.functions: dict[RemovableHandle, Callable[..., Any]] = {}

    def add(self, function: Callable[..., Any]) -> RemovableHandle:
        if not callable(function):
            raise TypeError(f"a hook must be callable, but got {type(function).__name__}")
        handle = RemovableHandle(self)
        self.functions[handle] = function
        return handle

    def current(self) -> list[Callable[..., Any]]:
        """A copy, as a hook may remove itself."""
        return list(self.functions.values())


class Hooks:
    """Those of one node, in the order in which they run."""

    def __init__(self) -> None:
        self.on_gradient = HookList()
        self.retained_by: weakref.ref[Any] | None = None
        self.after_accumulation = HookList()
        self.origin: StackSummary | None = None  # under anomaly detection
