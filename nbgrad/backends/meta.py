"""The ``meta`` device, whose tensors have shapes and dtypes but no values."""

from typing import Any

import numpy as np

from nbgrad.backends.base import Backend, Call, Extent, Launch
from nbgrad.core.devices import device
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.loop import Loop


class MetaBackend(Backend):
    def allocate(self, length: int, dtype: DType, where: device) -> Extent:
        return Extent(length * dtype.itemsize)

    def upload(self, values: np.ndarray[Any, Any], where: device) -> Extent:
        return Extent(values.nbytes)

    def download(self, storage: Extent) -> np.ndarray[Any, Any]:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")

    def argsort_rows(self, storage: Extent, rows: int, length: int) -> Extent:
        return Extent(8 * rows * length)

    def compile(self, loop: Loop, call: Call) -> Launch:
        prototype = call.prototype
        if prototype is None:
            return lambda *arguments: None
        nbytes = prototype._spec.span * prototype._spec.dtype.itemsize
        return lambda *arguments: prototype._over(Extent(nbytes))
