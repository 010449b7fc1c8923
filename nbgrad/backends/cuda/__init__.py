"""The ``cuda`` devices. Nothing of CUDA is imported until one is asked for."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from nbgrad.backends.base import Backend, Call, Launch, Product
from nbgrad.backends.cuda.discovery import available_gpus, gpu_at
from nbgrad.backends.cuda.memory import Storage
from nbgrad.core.devices import device
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.loop import Loop


class _Current(threading.local):
    index = 0  # what "cuda" means, in this thread


current = _Current()


class CudaBackend(Backend):
    shares_host_memory = widens_totals = False
    multiplies_narrow_floats = True

    def locate(self, requested: device) -> device:
        gpus = available_gpus()
        index = current.index if requested.index is None else requested.index
        if index >= len(gpus):
            raise RuntimeError(
                f"invalid device ordinal: {requested}, but there are {len(gpus)} GPUs"
            )
        return gpus[index].where

    def allocate(self, length: int, dtype: DType, where: device) -> Storage:
        return gpu_at(where).heap.allocator(length, dtype.numpy)()

    def upload(self, values: np.ndarray[Any, Any], where: device) -> Storage:
        gpu = gpu_at(where)
        storage = gpu.heap.allocator(len(values), values.dtype)()
        if values.nbytes:
            gpu.copy_in(storage.address, values)
        return storage

    def download(self, storage: Storage) -> np.ndarray[Any, Any]:
        return storage.read(0, storage.nbytes // storage.dtype.itemsize, storage.dtype)

    def fetch(self, storage: Storage, offset: int, length: int, dtype: DType) -> Any:
        return storage.read(offset, length, dtype.numpy)

    def compile(self, loop: Loop, call: Call) -> Launch:
        from nbgrad.backends.cuda import launches

        return launches.compile_loop(loop, call)

    def compile_product(self, product: Product, call: Call) -> Launch:
        from nbgrad.backends.cuda import matmul

        return matmul.compile_product(product, call)

    def argsort_rows(self, storage: Storage, rows: int, length: int) -> Storage:
        from nbgrad.backends.cuda import launches

        return launches.argsort_rows(storage, rows, length)
