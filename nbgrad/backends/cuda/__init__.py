"""The ``cuda`` devices. Nothing of CUDA is imported until one is asked for."""

import threading
from typing import Any

import numpy as np

from nbgrad.backends.base import Product
from nbgrad.backends.cuda.discovery import available_gpus, gpu_at
from nbgrad.backends.cuda.memory import Storage
from nbgrad.backends.launch import Memory, NativeBackend
from nbgrad.core.devices import device
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.cpu.grid import Stage
from nbgrad.kernels.loop import Loop
from nbgrad.kernels.routines.jobs import Arrangement, Job
from nbgrad.kernels.routines.statements import Routine


class _Current(threading.local):
    index = 0  # what "cuda" means, in this thread


current = _Current()


class CudaBackend(NativeBackend):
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

    def memory(self, where: device) -> Memory:
        return gpu_at(where).memory

    def storage_at(self, address: int, length: int, dtype: DType, where: device) -> Storage:
        return gpu_at(where).heap.borrow(address, length * dtype.itemsize, dtype.numpy, None)

    def stages(self, loop: Loop, argument_count: int, where: device) -> list[Stage]:
        from nbgrad.backends.cuda import launches

        return launches.stages(gpu_at(where), loop, argument_count)

    def product_stages(self, product: Product, argument_count: int, where: device) -> list[Stage]:
        from nbgrad.backends.cuda import matmul

        return matmul.stages(gpu_at(where), product, argument_count)

    def arrange(
        self,
        routine: Routine,
        elements: int,
        sizes: Any,
        lanes: int,
        shared_bytes: int,
        where: device,
    ) -> Arrangement:
        from nbgrad.kernels.cuda import jobs

        return jobs.arrange(routine, elements, sizes, gpu_at(where).geometry)

    def job_stage(self, job: Job, where: device) -> Stage:
        from nbgrad.backends.cuda import launches

        return launches.job_stage(gpu_at(where), job)

    def argsort_rows(self, storage: Storage, rows: int, length: int) -> Storage:
        from nbgrad.backends.cuda import launches

        return launches.argsort_rows(storage, rows, length)
