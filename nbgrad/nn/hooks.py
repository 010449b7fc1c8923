"""Users' functions that run around a module's forward and backward passes, saving and loading."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nbgrad._tensor import Tensor
from nbgrad.autograd.function import Function
from nbgrad.autograd.grad_mode import is_grad_enabled
from nbgrad.graph.hooks import HookList, RemovableHandle

if TYPE_CHECKING:
    from nbgrad.nn.module import Module

type Gradients = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Hook:
    function: Callable[..., Any]
    with_kwargs: bool
    always_call: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"a hook must be callable, but got {type(self.function).__name__}")

    def __call__(self, module: Module, args: Any, kwargs: Any, *output: Any) -> Any:
        inputs = (args, kwargs) if self.with_kwargs else (args,)
        return self.function(module, *inputs, *output)


class ModuleHookList(HookList):
    def insert(self, hook: Callable[..., Any], prepend: bool) -> RemovableHandle:
        handle = self.add(hook)
        if prepend:
            self.functions = {handle: hook, **self.functions}
        return handle

    def __reduce__(self) -> tuple[Any, ...]:
        # Handles belong to the original, so a copy takes the hooks alone.
        return type(self), (), self.current()

    def __setstate__(self, hooks: list[Callable[..., Any]]) -> None:
        for hook in hooks:
            self.add(hook)


class ModuleHooks:
    """Those of one module."""

    def __init__(self) -> None:
        self.before, self.after = ModuleHookList(), ModuleHookList()
        self.before_backward, self.after_backward = ModuleHookList(), ModuleHookList()
        self.before_saving, self.after_saving = ModuleHookList(), ModuleHookList()
        self.before_loading, self.after_loading = ModuleHookList(), ModuleHookList()

    def run(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = backward = None
        pending: list[Any] = self.after.current()
        try:
            for hook in self.before.current():
                args, kwargs = _new_inputs(hook, hook(module, args, kwargs), args, kwargs)
            if self.before_backward.functions or self.after_backward.functions:
                backward = _BackwardHooks(module, self, len(args))
                args = backward.watch_inputs(args)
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
        return output if backward is None else backward.watch_output(output)


class _BackwardHooks:
    """Shows the hooks the gradients of one call's results, and then those of its arguments."""

    def __init__(self, module: Module, hooks: ModuleHooks, argument_count: int) -> None:
        self.module, self.argument_count = module, argument_count
        self.before, self.after = hooks.before_backward.current(), hooks.after_backward.current()
        self.awaits_inputs = False
        self.grad_output: Gradients | None = None

    def watch_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self.awaits_inputs = bool(self.after and _tracked(args))
        return _watched(args, self._at_inputs) if self.awaits_inputs else args

    def watch_output(self, output: Any) -> Any:
        if isinstance(output, Tensor):
            return _watched((output,), self._at_outputs)[0]
        if isinstance(output, tuple):
            return getattr(output, "_make", type(output))(_watched(output, self._at_outputs))
        warnings.warn(
            "For backward hooks to be called, module output should be a Tensor or a tuple of "
            f"Tensors, but {type(self.module).__name__} returned a {type(output).__name__}",
            stacklevel=4,
        )
        return output

    def _at_outputs(self, gradients: Gradients) -> Gradients:
        for hook in self.before:
            gradients = _replaced(gradients, hook(self.module, gradients), "grad_output")
        self.grad_output = gradients
        if not self.awaits_inputs:
            returned = self._at_inputs((None,) * self.argument_count)
            if any(each is not None for each in returned):
                raise RuntimeError(
                    "Backward hook for Modules where no input requires gradient should always "
                    "return None or None for all gradients"
                )
        return gradients

    def _at_inputs(self, gradients: Gradients) -> Gradients:
        grad_output, self.grad_output = self.grad_output, None
        for hook in self.after if grad_output is not None else ():  # None in a second derivative
            gradients = _replaced(
                gradients, hook(self.module, gradients, grad_output), "grad_input"
            )
        return gradients


def _replaced(gradients: Gradients, returned: Any, role: str) -> Gradients:
    if returned is None:
        return gradients
    if not isinstance(returned, (tuple, list)) or len(returned) != len(gradients):
        raise RuntimeError(
            f"Backward hook returned an invalid number of {role}: expected None or a tuple of "
            f"{len(gradients)}"
        )
    return tuple(returned)


def _tracked(values: tuple[Any, ...]) -> list[int]:
    if not is_grad_enabled():
        return []
    return [i for i, each in enumerate(values) if isinstance(each, Tensor) and each.requires_grad]


def _watched(values: tuple[Any, ...], show: Callable[[Gradients], Gradients]) -> tuple[Any, ...]:
    """The values, such that their gradients pass through ``show`` together."""
    positions, count = _tracked(values), len(values)

    def show_in_place(gradients: Gradients) -> list[Any]:
        shown = show(tuple(map(dict(zip(positions, gradients)).get, range(count))))
        return [shown[position] for position in positions]

    if not positions:
        return values
    watched = BackwardHookFunction.apply(show_in_place, *(values[i] for i in positions))
    return tuple(map(dict(zip(positions, watched)).get, range(count), values))


class BackwardHookFunction(Function):
    @staticmethod
    def forward(ctx: Any, show: Any, *tensors: Tensor) -> Any:
        ctx.show = show
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def vjp(ctx: Any, *gradients: Any) -> Any:
        return None, *ctx.show(gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[1:]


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
