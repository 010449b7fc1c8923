"""The ``cpu`` device. Its storage is a flat NumPy array."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbgrad.backends import launch
from nbgrad.backends.base import Backend, Call, Launch, Product
from nbgrad.backends.cpu import matmul, memory
from nbgrad.core.devices import device
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.cpu.schedule import schedule
from nbgrad.kernels.loop import Loop


class CpuBackend(Backend):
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

    def compile(self, loop: Loop, call: Call) -> Launch:
        return launch.bind_stages(
            schedule(loop, call.argument_count), call, memory.HOST_MEMORY, loop
        )

    def compile_product(self, product: Product, call: Call) -> Launch | None:
        return matmul.compile_product(product, call)
