"""The ``cpu`` device. Its storage is a flat NumPy array."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbgrad.backends.base import Array, Backend, Call, Launch, Product
from nbgrad.backends.cpu import launch, memory, matmul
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
                arguments += (stage(*arguments),)
            return last(*arguments)

        return run_stages

    def compile_product(self, product: Product, call: Call) -> Launch | None:
        return matmul.compile_product(product, call)


def _scratch(length: int, dtype: DType) -> Array:
    prototype = Array()
    prototype._spec, prototype._offset = spec_of((length,), None, dtype, HOST), 0
    return prototype
