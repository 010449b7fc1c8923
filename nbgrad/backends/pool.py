"""Blocks of memory that wait for reuse, by size."""

from collections.abc import Callable
from typing import Any


def size_class(nbytes: int) -> int:
    """Round up to one of eight sizes per doubling."""
    grain = 1 << (nbytes.bit_length() - 4)
    return -(-nbytes // grain) * grain


class Pool:
    """Idle blocks are dropped where keeping them would raise the peak by more than a quarter.

    ``obtain(size)`` makes a block or raises MemoryError, and `discard` frees one.
    `give_back` runs wherever a storage dies, even inside `take`, so nothing here takes a lock: each
    block moves by one atomic list operation.
    """

    def __init__(self, obtain: Callable[[int], Any], idle_limit: int) -> None:
        self.obtain, self.idle_limit = obtain, idle_limit
        self.idle: dict[int, list[Any]] = {}  # by size, the longest unused size first
        self.idle_bytes = self.lent_bytes = self.peak_bytes = 0

    def take(self, size: int) -> Any:
        try:
            block = self.idle[size].pop()
            self.idle_bytes -= size
        except LookupError:
            block = self._grow(size)
        self.lent_bytes += size
        if self.lent_bytes > self.peak_bytes:
            self.peak_bytes = self.lent_bytes
        return block

    def discard(self, block: Any) -> None:
        """By default, a block frees itself when it is dropped."""

    def give_back(self, block: Any, size: int) -> None:
        self.lent_bytes -= size
        if self.idle_bytes + size > self.idle_limit:
            if size > self.idle_limit:
                self.discard(block)
                return
            self.release(keep=self.idle_limit - size)  # or stale sizes would fill the pool
        self.idle_bytes += size
        self.idle.setdefault(size, []).append(block)

    def _grow(self, size: int) -> Any:
        needed = self.lent_bytes + size
        self.release(keep=max(self.peak_bytes, needed) * 5 // 4 + (16 << 20) - needed)
        try:
            block = self.obtain(size)
        except MemoryError:
            self.empty()
            block = self.obtain(size)
        self.idle[size] = self.idle.pop(size, [])
        return block

    def release(self, keep: int) -> None:
        for size, blocks in self.idle.copy().items():
            while self.idle_bytes > keep:
                try:
                    block = blocks.pop()
                except IndexError:
                    break
                self.idle_bytes -= size
                self.discard(block)

    def empty(self) -> None:
        self.release(keep=0)
