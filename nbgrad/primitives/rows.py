"""Operators that a back end hands to a library, a whole row or matrix at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends import backend_of
from nbgrad.backends.base import Launch
from nbgrad.core.dtypes import finfo, int64
from nbgrad.core.spec import spec_of
from nbgrad.graph.base import make
from nbgrad.graph.batching import BatchLevel
from nbgrad.graph.capture import opaque
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.maps import copier
from nbgrad.graph.instance import Instance
from nbgrad.graph.modes import differentiating

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class OverLastDims(Instance):
    """An operator that takes any leading dimensions as a batch."""

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        return self.primitive.call(operands, *self.parameters)


class ArgsortRows(OverLastDims):
    """The order that sorts each row."""

    def __init__(self, keys: tuple[Any, ...]) -> None:
        self.keys, self.result = keys, spec_of(keys[0].shape, None, int64, keys[0].device)

    def launch(self) -> Launch:
        shape = math.prod(self.result.shape[:-1]), self.result.shape[-1]
        pack, backend = copier(self.keys[0], self.keys[0].form), backend_of(self.result.device)
        sort = opaque(
            "argsort",
            lambda x: make(self.result, backend.argsort_rows(x._storage, *shape)),
            self.result,
        )
        return lambda x: sort(pack(x))


def _orthonormalised(x: Tensor) -> Tensor:
    """The Newton-Schulz iteration, which takes every singular value in (0, 1] to 1.

    Small ones grow by half at each step, so it takes as many as bring rounding errors up to 1.
    """
    if not x.numel():
        return x
    if x.shape[-2] < x.shape[-1]:
        return _orthonormalised(x.mT).mT
    limits = finfo(x.dtype)
    x = x / x.abs().amax((-2, -1), True).clamp_min(limits.tiny)
    x = x / _inner_product(x, x).sqrt().clamp_min(limits.tiny)[..., None, None]
    for _ in range(6 + math.ceil(-math.log(limits.eps, 1.5))):
        x = 1.5 * x - 0.5 * (x @ (x.mH @ x))
    return x


class PolarFactor(OverLastDims):
    """The nearest matrix with orthonormal rows or columns, which is the nuclear norm's gradient."""

    name = "PolarFactor"

    def __init__(self, keys: tuple[Any, ...]) -> None:
        self.keys, self.result = keys, keys[0].form

    def launch(self) -> Launch:
        pack = copier(self.keys[0], self.result)

        def factor(given: Tensor) -> Tensor:
            x = pack(given)
            if not x.isfinite().all():
                raise RuntimeError(
                    "the singular values of a matrix with NaN or infinity are undefined"
                )
            return _orthonormalised(x).contiguous()

        return factor

    def pull(self, *arguments: Any) -> Tensor:
        raise NotImplementedError("the second derivative of the nuclear norm is not implemented")

    push: Any = pull


def _inner_product(a: Tensor, b: Tensor) -> Tensor:
    return (a * b.conj()).real.sum((-2, -1))


class NuclearNorm(OverLastDims):
    """The sum of the singular values over the last two dimensions, on a device without LAPACK."""

    name = "NuclearNorm"

    def __init__(self, keys: tuple[Any, ...]) -> None:
        (source,) = self.keys = keys
        self.result = spec_of(source.shape[:-2], None, source.dtype.to_real(), source.device)

    def launch(self) -> Launch:
        def norm(x: Tensor) -> Tensor:
            return _inner_product(x, polar_factor(x))

        return lambda x: differentiating(False, False, norm, x)

    def saves(self, index: int) -> Sequence[int]:
        return (0,)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return g[..., None, None] * polar_factor(saved[0])

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return _inner_product(tangents[0], polar_factor(operands[0]))


argsort_rows = Primitive("argsort", ArgsortRows).on_tensor()
polar_factor = Primitive("norm", PolarFactor).on_tensor()
nuclear_norm = Primitive("norm", NuclearNorm).on_tensor()
