"""Host memory. Large blocks are reused, because fresh pages cost more than most arithmetic.

A block is lent as an ndarray, and returns when that array dies. Every view of the memory, NumPy's
included, keeps the array alive, so a block is never lent twice.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from nbgrad.backends.launch import Memory
from nbgrad.backends.pool import Pool, size_class

POOLED_FROM = 32 << 10  # bytes
IDLE_LIMIT = 1 << 30  # the most bytes that wait for reuse
_LATE_LIMIT = 64 << 20  # the most bytes that wait for the next allocation to come back
_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20

Flat = np.ndarray[Any, Any]


class _Loan(weakref.ref[Flat]):
    __slots__ = ("block", "size")
    block: Any
    size: int


def _map(size: int) -> Any:
    """Aligned memory, in a buffer that is not an ndarray.

    NumPy makes a view of a view refer to the first array in the chain, which has to be the loan.
    """
    # NumPy asks for huge pages, but only an aligned stretch can have them.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else _CACHE_LINE
    whole = np.empty(size + alignment, np.uint8)
    start = -whole.ctypes.data % alignment
    return (ctypes.c_char * size).from_buffer(whole.data, start)


class _HostPool(Pool):
    def empty(self) -> None:
        while _ended:
            _give_back(_ended.pop())
        super().empty()


_pool = _HostPool(_map, IDLE_LIMIT)
_loans: dict[int, _Loan] = {}
# Python swallows a Ctrl-C that strikes in a weak reference's callback, unless that is native. So
# a loan ends by joining this list, and the next allocation gives its block back.
_ended: list[_Loan] = []
_end = _ended.append


def _lend(length: int, dtype: np.dtype[Any], size: int) -> Flat:
    while _ended:
        _give_back(_ended.pop())
    try:
        block = _pool.take(size)
    except MemoryError, ValueError, OverflowError:
        raise RuntimeError(
            f"can't allocate memory: you tried to allocate {length * dtype.itemsize} bytes"
        ) from None
    array = np.ndarray(length, dtype, block)
    loan = _Loan(array, _end if _pool.lent_bytes <= _LATE_LIMIT else _give_back)
    loan.block, loan.size = block, size
    _loans[id(loan)] = loan
    return array


def _give_back(loan: _Loan, loans: dict[int, _Loan] = _loans, pool: Pool = _pool) -> None:
    """The defaults outlive the module's globals when the interpreter shuts down."""
    del loans[id(loan)]
    pool.give_back(loan.block, loan.size)


def allocator(length: int, dtype: np.dtype[Any]) -> Callable[[], Flat] | None:
    """What allocates such an array, or None if NumPy's own allocator is the best."""
    nbytes = length * dtype.itemsize
    if nbytes < POOLED_FROM:
        return None
    return functools.partial(_lend, length, dtype, size_class(nbytes))


def allocate(length: int, dtype: np.dtype[Any]) -> Flat:
    nbytes = length * dtype.itemsize
    return (
        np.empty(length, dtype)
        if nbytes < POOLED_FROM
        else _lend(length, dtype, size_class(nbytes))
    )


HOST_MEMORY = Memory(np.ndarray, allocator)
