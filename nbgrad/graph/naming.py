"""Names for functions that are made by other functions."""

from typing import Any


def named[Function](function: Function, name: str, doc: str | None = None) -> Function:
    """Give a closure the name that tracebacks and argument errors should show."""
    target: Any = function
    target.__name__ = target.__qualname__ = name
    target.__doc__ = doc
    return function
