"""The globals, closure cells and attributes that a kernel has built in."""

import enum
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from nbgrad.jit.purity import is_same
from nbgrad.ufuncs.language.values import Listed, Table

LARGEST_TABLE = 256  # elements of a constant array or list
_GONE = object()
_LAZY_IMPORT: Any = getattr(types, "LazyImportType", ())  # new in Python 3.15


def _snapshot(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy() if value.size <= LARGEST_TABLE else value
    if type(value) in (list, tuple) and len(value) <= LARGEST_TABLE:
        items = [*map(_snapshot, value)]
        is_fixed = type(value) is tuple and all(a is b for a, b in zip(items, value))
        return value if is_fixed else type(value)(items)
    return value


def as_constant(value: Any) -> Any:
    """A Python object as a value of the language."""
    if isinstance(value, _LAZY_IMPORT):
        value = value.resolve()
    if isinstance(value, np.ndarray) and value.size <= LARGEST_TABLE:
        return Table(map(as_constant, np.asarray(value))) if value.ndim else value.item()
    if isinstance(value, list) and len(value) <= LARGEST_TABLE:
        return Listed(map(as_constant, value))
    if type(value) is tuple:
        return tuple(map(as_constant, value))
    if isinstance(value, (np.number, np.bool_)):
        return value.item()
    return int(value) if isinstance(value, enum.IntEnum) else value


class Constants:
    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[Callable[..., Any], tuple[Any, ...], Any]] = {}

    def read(self, reader: Callable[..., Any], *arguments: Any) -> Any:
        value = reader(*arguments)
        self._seen.setdefault((reader, *map(id, arguments)), (reader, arguments, _snapshot(value)))
        return as_constant(value)

    def still_hold(self) -> bool:
        for reader, arguments, old in [*self._seen.values()]:
            try:
                value = reader(*arguments)
            except LookupError, AttributeError, ValueError:
                value = _GONE
            if value is not old and not (isinstance(old, _COMPARED) and is_same(value, old)):
                return False
        return True


_COMPARED = (int, float, str, tuple, list, np.ndarray, np.generic)
