"""Names for functions that are made by other functions."""

from __future__ import annotations

from typing import Any, TypeVar

Function = TypeVar("Function")


def named(function: Function, name: str, doc: str | None = None) -> Function:
    """Give a closure the name that tracebacks and argument errors should show."""
    target: Any = function
    target.__name__ = target.__qualname__ = name
    target.__doc__ = doc
    return function
