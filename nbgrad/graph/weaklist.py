"""A list of weak references that is cheap to add to and stays in proportion to the living."""

import weakref
from typing import Any

from nbgrad.core.critical import permanent_lock

_SMALLEST_LIMIT = 64
_pruning = permanent_lock()


class WeakList:
    __slots__ = ("limit", "references")

    def __init__(self) -> None:
        self.references: list[weakref.ref[Any]] = []
        self.limit = _SMALLEST_LIMIT

    def add(self, item: object) -> None:
        references = self.references
        references.append(weakref.ref(item))
        if len(references) > self.limit:
            with _pruning:  # other threads may append meanwhile, but only at the end
                count = len(references)
                references[:count] = [each for each in references[:count] if each() is not None]
                self.limit = max(_SMALLEST_LIMIT, 2 * len(references))

    def drain(self) -> list[Any]:
        """Empty the list, and return what is still alive."""
        references, self.references = self.references, []
        return [item for reference in references if (item := reference()) is not None]
