"""Discrete Fourier transforms, by SciPy. Each is linear, and has another for its adjoint."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.backends.base import Launch
from nbgrad.core import layout
from nbgrad.core.critical import loads_code
from nbgrad.core.spec import spec_of
from nbgrad.graph.base import allocate, counting, make
from nbgrad.graph.batching import BatchLevel
from nbgrad.graph.capture import opaque
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.maps import copier
from nbgrad.graph.instance import Instance
from nbgrad.kernels.cpu.pool import get_num_threads
from nbgrad.primitives.logic import where

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

# By how many times the forward transform is divided by the square root of its size.
NORMS = ("backward", "ortho", "forward")
_ADJOINTS = {"fft": "ifft", "ifft": "fft", "rfft": "irfft", "irfft": "rfft"}
_THREADED_FROM = 1 << 15  # elements


class Fourier(Instance):
    """A transform as SciPy names it, over ``dims`` that count from the end.

    The signal has ``length`` points along the last of them, and the result is divided ``roots``
    times by the square root of the number of points.
    """

    def __init__(
        self, keys: tuple[Any, ...], kind: str, dims: tuple[int, ...], length: int, roots: int
    ) -> None:
        (x,) = self.keys = keys
        self.kind, self.dims, self.length, self.roots = kind, dims, length, roots
        self.name = {"rfft": "FftR2C", "irfft": "FftC2R"}.get(kind, "FftC2C")
        size = length // 2 + 1 if kind == "rfft" else length
        dtype = x.dtype.to_real() if kind == "irfft" else x.dtype.to_complex()
        shape = layout.replaced(x.shape, dims[-1] % x.ndim, size)
        self.result = spec_of(shape, None, dtype, x.device)

    def launch(self) -> Launch:
        (given,), result = self.keys, self.result
        if not result.numel or result.device.type == "meta":
            return lambda x: allocate(result)
        source = given.fresh() if given.flags else given
        shape, dtype = source.shape, source.dtype.numpy
        strides = tuple(stride * dtype.itemsize for stride in source.strides)
        function, is_large = self._function(), result.numel >= _THREADED_FROM

        def transform(x: Tensor) -> Tensor:
            values = np.ndarray(shape, dtype, x._storage, x._offset * dtype.itemsize, strides)
            found = function(values, workers=get_num_threads() if is_large else 1)
            return make(result, found.astype(result.dtype.numpy, copy=False).ravel())

        run = opaque(self.kind, transform, result)
        if source is given:
            return run
        resolve = copier(given, source)
        return lambda x: run(resolve(x))

    @loads_code
    def _function(self) -> Any:
        import scipy.fft

        kind, dims = self.kind, self.dims
        norm = NORMS[2 - self.roots if kind.startswith("i") else self.roots]
        if len(dims) == 1:  # quicker to call
            size = self.length if kind == "irfft" else None
            return functools.partial(getattr(scipy.fft, kind), n=size, axis=dims[0], norm=norm)
        sizes = (*(self.result.shape[dim] for dim in dims[:-1]), self.length)
        return functools.partial(getattr(scipy.fft, f"{kind}n"), s=sizes, axes=dims, norm=norm)

    def _weighted(self, spectrum: Tensor, weight: float) -> Tensor:
        """A one-sided spectrum, scaled at the frequencies that stand for two."""
        last = self.dims[-1]
        frequency = counting(spectrum._spec.shape[last], spectrum).view(-1, *[1] * (-1 - last))
        return where(2 * frequency % self.length == 0, spectrum, weight * spectrum)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        g = self._weighted(g, 0.5) if self.kind == "rfft" else g
        g = fourier.call((g,), _ADJOINTS[self.kind], self.dims, self.length, self.roots)
        if self.kind == "irfft":
            return self._weighted(g, 2.0)
        return g if self.keys[0].dtype.is_complex else g.real

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return fourier.call(tangents, *self.parameters)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        return fourier.call(operands, *self.parameters)


fourier = Primitive("fft", Fourier)
