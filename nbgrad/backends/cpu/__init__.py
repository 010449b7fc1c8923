"""The ``cpu`` device. Its storage is a flat NumPy array."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from nbgrad.backends.base import Product
from nbgrad.backends.cpu import contraction, matmul, memory
from nbgrad.backends.launch import Memory, NativeBackend
from nbgrad.core.devices import device
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.cpu.grid import Stage
from nbgrad.kernels.cpu.schedule import schedule
from nbgrad.kernels.loop import Loop


class CpuBackend(NativeBackend):
    multiplies_windows = True

    def allocate(self, length: int, dtype: DType, where: device) -> np.ndarray[Any, Any]:
        return memory.allocate(length, dtype.numpy)

    def upload(self, values: np.ndarray[Any, Any], where: device) -> np.ndarray[Any, Any]:
        return values

    def download(self, storage: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        return storage

    def argsort_rows(self, storage: np.ndarray[Any, Any], rows: int, length: int) -> Any:
        return storage.reshape(rows, length).argsort().astype(np.int64, copy=False).ravel()

    def polar_factors(self, storage: np.ndarray[Any, Any], shape: tuple[int, ...]) -> Any:
        left, _, right = np.linalg.svd(storage.reshape(shape), full_matrices=False)
        return (left @ right).ravel()

    def memory(self, where: device) -> Memory:
        return memory.HOST_MEMORY

    def storage_at(self, address: int, length: int, dtype: DType, where: device) -> Any:
        block = (ctypes.c_char * (length * dtype.itemsize)).from_address(address)
        return np.frombuffer(memoryview(block), dtype.numpy)

    def stages(self, loop: Loop, argument_count: int, where: device) -> list[Stage]:
        return schedule(loop, argument_count)

    def product_stages(self, product: Product, argument_count: int, where: device) -> list[Stage]:
        if product.is_unarranged:
            return contraction.stages(product, argument_count)
        stage = matmul.stage_of(product)
        return [stage] if stage else []
