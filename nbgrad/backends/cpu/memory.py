"""Host memory. Large blocks are reused, because fresh pages cost more than most arithmetic.

A block is lent as an ndarray, and returns when that array dies. Every view of the memory, NumPy's
included, keeps the array alive, so a block is never lent twice.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

POOLED_FROM = 32 << 10  # bytes
IDLE_LIMIT = 1 << 30  # the most bytes that wait for reuse
_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20

Flat = np.ndarray[Any, Any]


class _Loan(weakref.ref[Flat]):
    __slots__ = ("block", "size")
    block: Any
    size: int


class _Pool:
    """Idle blocks are dropped where keeping them would raise the peak by more than a quarter.

    `give_back` runs wherever an array dies, even inside `lend`, so nothing here takes a lock: each
    block moves by one atomic list operation.
    """

    def __init__(self) -> None:
        self.idle: dict[int, list[Any]] = {}  # by size, the longest unused size first
        self.loans: dict[int, _Loan] = {}
        self.idle_bytes = self.lent_bytes = self.peak_bytes = 0

    def lend(self, length: int, dtype: np.dtype[Any], size: int) -> Flat:
        try:
            block = self.idle[size].pop()
            self.idle_bytes -= size
        except LookupError:
            block = self._grow(size)
        array = np.ndarray(length, dtype, block)
        loan = _Loan(array, self.give_back)
        loan.block, loan.size = block, size
        self.loans[id(loan)] = loan
        self.lent_bytes += size
        return array

    def give_back(self, loan: _Loan) -> None:
        size = loan.size
        del self.loans[id(loan)]
        self.lent_bytes -= size
        if size <= IDLE_LIMIT:
            if self.idle_bytes + size > IDLE_LIMIT:  # make room, or stale sizes would fill the pool
                self.release(keep=IDLE_LIMIT - size)
            self.idle_bytes += size
            self.idle.setdefault(size, []).append(loan.block)

    def _grow(self, size: int) -> Any:
        needed = self.lent_bytes + size
        self.release(keep=max(self.peak_bytes, needed) * 5 // 4 + (16 << 20) - needed)
        try:
            block = _map(size)
        except MemoryError:
            self.release(keep=0)
            block = _map(size)
        self.peak_bytes = max(self.peak_bytes, needed)
        self.idle[size] = self.idle.pop(size, [])
        return block

    def release(self, keep: int) -> None:
        for size, blocks in self.idle.copy().items():
            while self.idle_bytes > keep:
                try:
                    blocks.pop()
                except IndexError:
                    break
                self.idle_bytes -= size


def _map(size: int) -> Any:
    """Aligned memory, in a buffer that is not an ndarray.

    NumPy makes a view of a view refer to the first array in the chain, which has to be the loan.
    """
    # NumPy asks for huge pages, but only an aligned stretch can have them.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else _CACHE_LINE
    whole = np.empty(size + alignment, np.uint8)
    start = -whole.ctypes.data % alignment
    return (ctypes.c_char * size).from_buffer(whole.data, start)


_pool = _Pool()


def _size_class(nbytes: int) -> int:
    """Round up to one of eight sizes per doubling."""
    grain = 1 << (nbytes.bit_length() - 4)
    return -(-nbytes // grain) * grain


def _lend(length: int, dtype: np.dtype[Any], size: int) -> Flat:
    try:
        return _pool.lend(length, dtype, size)
    except (MemoryError, ValueError, OverflowError):
        raise RuntimeError(
            f"can't allocate memory: you tried to allocate {length * dtype.itemsize} bytes"
        ) from None


def allocator(length: int, dtype: np.dtype[Any]) -> Callable[[], Flat] | None:
    """What allocates such an array, or None if NumPy's own allocator is the best."""
    nbytes = length * dtype.itemsize
    if nbytes < POOLED_FROM:
        return None
    return functools.partial(_lend, length, dtype, _size_class(nbytes))


def allocate(length: int, dtype: np.dtype[Any]) -> Flat:
    nbytes = length * dtype.itemsize
    return (
        np.empty(length, dtype)
        if nbytes < POOLED_FROM
        else _lend(length, dtype, _size_class(nbytes))
    )
