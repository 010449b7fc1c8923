"""The ``cpu`` device. Its storage is a flat NumPy array."""

import ctypes
from typing import Any

import numpy as np

from nbgrad.backends.base import Product
from nbgrad.backends.cpu import contraction, matmul, memory, ranking
from nbgrad.backends.launch import Memory, NativeBackend
from nbgrad.core.devices import device
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.cpu import jobs
from nbgrad.kernels.cpu.grid import Stage
from nbgrad.kernels.cpu.schedule import schedule
from nbgrad.kernels.loop import Loop
from nbgrad.kernels.routines.jobs import Arrangement, Job
from nbgrad.kernels.routines.statements import Routine


class CpuBackend(NativeBackend):
    has_host_libraries = True
    has_lanes = True
    multiplies_windows = True

    def allocate(self, length: int, dtype: DType, where: device) -> np.ndarray[Any, Any]:
        return memory.allocate(length, dtype.numpy)

    def upload(self, values: np.ndarray[Any, Any], where: device) -> np.ndarray[Any, Any]:
        return values

    def download(self, storage: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        return storage

    def argsort_rows(self, storage: np.ndarray[Any, Any], rows: int, length: int) -> Any:
        return storage.reshape(rows, length).argsort().astype(np.int64, copy=False).ravel()

    def rank_rows(self, storage: Any, rows: int, length: int, start: int, stop: int) -> Any:
        return ranking.ranked(storage.reshape(rows, length), start, stop).ravel()

    def memory(self, where: device) -> Memory:
        return memory.HOST_MEMORY

    def storage_at(self, address: int, length: int, dtype: DType, where: device) -> Any:
        block = (ctypes.c_char * (length * dtype.itemsize)).from_address(address)
        return np.frombuffer(memoryview(block), dtype.numpy)

    def stages(self, loop: Loop, argument_count: int, where: device) -> list[Stage]:
        return schedule(loop, argument_count)

    def lanes_for(self, routine: Routine, elements: int, sizes: Any, varying: Any) -> int:
        return jobs.lanes_for(routine, elements, sizes, varying)

    def arrange(
        self,
        routine: Routine,
        elements: int,
        sizes: Any,
        lanes: int,
        shared_bytes: int,
        where: device,
    ) -> Arrangement:
        return jobs.arrange(routine, elements, sizes, lanes, shared_bytes)

    def job_stage(self, job: Job, where: device) -> Stage:
        return jobs.stage_of(job)

    def product_stages(self, product: Product, argument_count: int, where: device) -> list[Stage]:
        if product.is_unarranged:
            return contraction.stages(product, argument_count)
        stage = matmul.stage_of(product)
        return [stage] if stage else []
