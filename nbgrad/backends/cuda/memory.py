"""Device memory. All work is on one stream, so a block can be reused as soon as it is free."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.backends.cpu import memory as host
from nbgrad.backends.pool import Pool, size_class

if TYPE_CHECKING:
    from nbgrad.backends.cuda.gpu import Gpu

SMALLEST_BLOCK, PAGE = 512, 2 << 20
LARGEST_BLOCK = 1 << 50  # more is refused without asking the driver


class OutOfMemoryError(RuntimeError):
    """A GPU has no room for a tensor."""


class Storage:
    """A flat array on a GPU. Launches read ``address`` in place, so it must sort first."""

    __slots__ = ("address", "dtype", "heap", "loan", "nbytes", "size")
    loan: _Borrowed  # if the memory is another library's; ``size`` is then 0

    def __init__(self, heap: Heap, size: int, nbytes: int, dtype: np.dtype[Any]) -> None:
        self.size = 0
        try:
            self.address: int = heap.take(size)
        except MemoryError:
            raise heap.exhausted(nbytes) from None
        self.heap, self.size, self.nbytes, self.dtype = heap, size, nbytes, dtype

    def __del__(self) -> None:
        if self.size:
            self.heap.give_back(self.address, self.size)

    def read(self, offset: int, length: int, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        values = host.allocate(length, dtype)
        if length:
            self.heap.gpu.copy_out(values, self.address + offset * dtype.itemsize)
        return values


class _Borrowed:
    """Another library's array. It may reuse the memory at once, so our work must end first."""

    def __init__(self, gpu: Gpu, owner: object) -> None:
        self.gpu, self.owner = gpu, owner

    def __del__(self) -> None:
        self.gpu.drain()


def block_size(nbytes: int) -> int:
    return min(size_class(max(nbytes, SMALLEST_BLOCK)), nbytes + -nbytes % PAGE or SMALLEST_BLOCK)


class Heap(Pool):
    """A block is a bare address. An object with a finaliser would be finalised along with any
    storage that the cycle collector finds, though the pool has taken it back."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(self._obtain, LARGEST_BLOCK)
        self.gpu = gpu

    def _obtain(self, size: int) -> int:
        if size > LARGEST_BLOCK:
            raise MemoryError
        return self.gpu.allocate(size)

    def discard(self, block: int) -> None:
        self.gpu.free(block)

    def empty(self) -> None:
        super().empty()
        self.gpu.trim()

    def exhausted(self, nbytes: int) -> OutOfMemoryError:
        free, total = self.gpu.memory_info()
        return OutOfMemoryError(
            f"CUDA out of memory: you tried to allocate {nbytes} bytes. {self.gpu.where} has "
            f"{total}, of which {free} are free and {self.lent_bytes} hold nbgrad's tensors."
        )

    def allocator(self, length: int, dtype: np.dtype[Any]) -> Callable[[], Storage]:
        nbytes = length * dtype.itemsize
        return functools.partial(Storage, self, block_size(nbytes), nbytes, dtype)

    def borrow(self, address: int, nbytes: int, dtype: np.dtype[Any], owner: object) -> Storage:
        storage = object.__new__(Storage)
        storage.size, storage.heap = 0, self
        if owner is not None:
            storage.loan = _Borrowed(self.gpu, owner)
        storage.address, storage.nbytes, storage.dtype = address, nbytes, dtype
        return storage
