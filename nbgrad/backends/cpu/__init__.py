"""The ``cpu`` device. Its storage is a flat NumPy array."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbgrad.backends.base import Array, Backend, Call, Launch, Product
from nbgrad.backends.cpu import launch, matmul, memory
from nbgrad.core.devices import HOST, device
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.spec import spec_of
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
        if not np.isfinite(storage).all():
            raise RuntimeError("the singular values of a matrix with NaN or infinity are undefined")
        left, _, right = np.linalg.svd(storage.reshape(shape), full_matrices=False)
        return (left @ right).ravel()

    def compile(self, loop: Loop, call: Call) -> Launch:
        launches = []
        for extra, stage in enumerate(schedule(loop, call.argument_count)):
            staged = call._replace(argument_count=call.argument_count + extra)
            if stage.scratch:
                staged = staged._replace(prototype=_scratch(*stage.scratch))
            lowered = stage.lowered
            launches.append(
                launch.bind(stage.grid, stage.operands, staged, lowered.used, lowered.written, loop)
            )
        *earlier, last = launches
        if not earlier:
            return last

        def run_stages(*arguments: Any) -> Any:
            for stage in earlier:
                partials = stage(*arguments)
                if type(partials) is not Array:  # what `on_failure` returned
                    return partials
                arguments += (partials,)
            return last(*arguments)

        return run_stages

    def compile_product(self, product: Product, call: Call) -> Launch | None:
        return matmul.compile_product(product, call)


def _scratch(length: int, dtype: DType) -> Array:
    prototype = Array()
    prototype._spec, prototype._offset = spec_of((length,), None, dtype, HOST), 0
    return prototype
