"""Which of NumPy's functions run as tensor code.

An implementation has NumPy's names for the arguments that it supports. A call with any other, or
for which it returns NotImplemented, is left to NumPy. ``out=`` never reaches it.
"""

from collections.abc import Callable
from typing import Any

FUNCTIONS: dict[Any, Callable[..., Any]] = {}


def implements[Function: Callable[..., Any]](*theirs: Any) -> Callable[[Function], Function]:
    def register(ours: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(theirs, ours))
        return ours

    return register
