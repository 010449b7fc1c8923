"""Names for functions that are made by other functions."""

import types
from typing import Any


def named[Function](function: Function, name: str, doc: str | None = None) -> Function:
    """Give a closure the name that tracebacks and argument errors should show."""
    target: Any = function
    target.__name__ = target.__qualname__ = name
    target.__doc__ = doc
    return function


def wrap_in_place(function: Any, wrapper: Any, *parts: Any) -> None:
    """Give a function a wrapper's code, so that it keeps its identity under all its names.

    The wrapper can use no globals. Its keyword ``_parts`` is the old function, then ``parts``.
    """
    code = function.__code__
    original = types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__qualname__, original.__kwdefaults__ = function.__qualname__, function.__kwdefaults__
    original.__annotate__ = function.__annotate__
    vars(original).update(vars(function))
    function.__wrapped__ = original  # for `inspect.signature`
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_parts": (original, *parts)}
    function.__code__ = wrapper.__code__.replace(co_freevars=code.co_freevars, co_name=code.co_name)
    function.__defaults__ = None
