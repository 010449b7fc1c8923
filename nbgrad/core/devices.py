"""Where a tensor lives."""

import operator
import re
import threading
from typing import Any

_SPELLING = re.compile(r"([a-z_][a-z_0-9]*)(?::(0|[1-9][0-9]*))?")
_interned: dict[str, device] = {}  # equal devices are one object, which hashes quickly


class device:
    """A device type and, optionally, which device of that type.

    >>> nbgrad.device("cuda:1")
    device(type='cuda', index=1)
    """

    __slots__ = ("_index", "_type")
    _type: str
    _index: int | None

    def __new__(cls, type: str | int | device, index: int | None = None) -> device:
        if isinstance(type, int) and not isinstance(type, bool) and index is None:
            return cls("cuda", type)
        if not isinstance(type, (str, device)):
            raise TypeError(f"a device is named by a string such as 'cpu', not by {type!r}")
        spelled = str(type) if index is None else f"{type}:{operator.index(index)}"
        if spelled in _interned:
            return _interned[spelled]
        match = _SPELLING.fullmatch(spelled)
        if match is None:
            raise RuntimeError(f"Invalid device string: {spelled!r}")
        self = object.__new__(cls)
        self._type, self._index = match[1], None if match[2] is None else int(match[2])
        return _interned.setdefault(spelled, self)

    @property
    def type(self) -> str:
        return self._type

    @property
    def index(self) -> int | None:
        return self._index

    def __str__(self) -> str:
        return self._type if self._index is None else f"{self._type}:{self._index}"

    def __repr__(self) -> str:
        index = "" if self._index is None else f", index={self._index}"
        return f"device(type={self._type!r}{index})"

    def __enter__(self) -> device:
        """Make this the default device of the current thread, for a block."""
        defaults.blocks.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        defaults.blocks.pop()

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (str(self),)


HOST = device("cpu")


class _Defaults(threading.local):
    """Where factories put tensors: on the device of the innermost block, or else the chosen one."""

    def __init__(self) -> None:
        self.chosen = HOST
        self.blocks: list[device] = []


defaults = _Defaults()
