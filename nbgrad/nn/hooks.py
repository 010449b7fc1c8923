"""Users' functions that run around a module's ``forward``."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nbgrad.graph.hooks import HookList, RemovableHandle

if TYPE_CHECKING:
    from nbgrad.nn.module import Module


@dataclass(frozen=True)
class Hook:
    function: Callable[..., Any]
    with_kwargs: bool
    always_call: bool = False

    def __call__(self, module: Module, args: Any, kwargs: Any, *output: Any) -> Any:
        inputs = (args, kwargs) if self.with_kwargs else (args,)
        return self.function(module, *inputs, *output)


class ModuleHookList(HookList):
    def insert(self, hook: Hook, prepend: bool) -> RemovableHandle:
        if not callable(hook.function):
            raise TypeError(f"a hook must be callable, but got {type(hook.function).__name__}")
        handle = self.add(hook)
        if prepend:
            self.functions = {handle: hook, **self.functions}
        return handle

    def __reduce__(self) -> tuple[Any, ...]:
        # Handles belong to the original, so a copy takes the hooks alone.
        return type(self), (), self.current()

    def __setstate__(self, hooks: list[Hook]) -> None:
        for hook in hooks:
            self.add(hook)


class ForwardHooks:
    """Those of one module."""

    def __init__(self) -> None:
        self.before, self.after = ModuleHookList(), ModuleHookList()

    def run(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = None
        pending: list[Any] = self.after.current()
        try:
            for hook in self.before.current():
                args, kwargs = _new_inputs(hook, hook(module, args, kwargs), args, kwargs)
            output = module.forward(*args, **kwargs)
            pending = self.after.current()  # the call may have added or removed some
            while pending:
                replacement = pending.pop(0)(module, args, kwargs, output)
                output = output if replacement is None else replacement
        except Exception:
            for owed in (hook for hook in pending if hook.always_call):
                try:
                    owed(module, args, kwargs, output)
                except Exception as second:  # the first error is the one to report
                    warnings.warn(f"an always_call hook also raised: {second!r}", stacklevel=3)
            raise
        return output


def _new_inputs(hook: Any, returned: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if returned is None:
        return args, kwargs
    if not hook.with_kwargs:
        return returned if isinstance(returned, tuple) else (returned,), kwargs
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise RuntimeError(
            f"forward pre-hook must return None or a tuple of (args, kwargs), but got {returned!r}"
        )
    return returned
