"""Turn the recording of gradients on and off, for the current thread only."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

from nbgrad.graph import modes


class _Setting:
    """A context manager that also decorates functions and generators, with or without ``()``."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and callable(args[0]):
            return cls()(args[0])
        return super().__new__(cls)

    def __init__(self) -> None:
        self._outer: list[tuple[bool, bool, bool]] = []

    def _apply(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> None:
        mode = modes.mode
        self._outer.append((mode.grad_enabled, mode.forward_enabled, mode.inference))
        self._apply()

    def __exit__(self, *exception: object) -> None:
        mode = modes.mode
        mode.grad_enabled, mode.forward_enabled, mode.inference = self._outer.pop()

    def _run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The state to restore is kept on the stack, as threads may share a decorated function."""
        mode = modes.mode
        outer = mode.grad_enabled, mode.forward_enabled, mode.inference
        try:
            self._apply()
            return function(*args, **kwargs)
        finally:
            mode.grad_enabled, mode.forward_enabled, mode.inference = outer

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._run(function, *args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **kwargs)
            resume, sent = generator.send, None
            while True:
                try:
                    value = self._run(resume, sent)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, sent = generator.send, (yield value)
                except BaseException as thrown:
                    resume, sent = generator.throw, thrown

        return functools.wraps(function)(
            generate if inspect.isgeneratorfunction(function) else call
        )


class no_grad(_Setting):
    """Record nothing for backward. Tangents still flow."""

    def _apply(self) -> None:
        modes.mode.grad_enabled = False


class enable_grad(_Setting):
    """Record for backward, even inside `no_grad`."""

    def _apply(self) -> None:
        modes.mode.grad_enabled = True


class set_grad_enabled(_Setting):
    """Turn recording on or off: at once if simply called, or for a block or a function."""

    def __init__(self, mode: bool) -> None:
        if not isinstance(mode, bool):
            raise TypeError(f"set_grad_enabled() takes a bool, not {type(mode).__name__}")
        super().__init__()
        self.mode = mode
        super().__enter__()

    def _apply(self) -> None:
        modes.mode.grad_enabled = self.mode

    def __enter__(self) -> None:
        if not self._outer:
            super().__enter__()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self._outer:
            self.__exit__()
        return super().__call__(function)


class inference_mode(_Setting):
    """Record nothing for backward, and carry no tangents."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__()
        self.mode = mode

    def _apply(self) -> None:
        mode = modes.mode
        mode.inference = self.mode
        mode.grad_enabled = mode.forward_enabled = not self.mode


def is_grad_enabled() -> bool:
    """Whether this thread records operators for backward."""
    return modes.mode.grad_enabled


def is_inference_mode_enabled() -> bool:
    """Whether this thread is inside `inference_mode`."""
    return modes.mode.inference
