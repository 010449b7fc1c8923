"""The matrix exponential, by scaling, a Taylor polynomial and squaring."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.core.dtypes import finfo
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import alias, allocate, check_tensor
from nbgrad.graph.capture import opaque
from nbgrad.graph.dispatch import Primitive
from nbgrad.linalg.solving import identities
from nbgrad.ops.conversion import cast, widened
from nbgrad.ops.joining import cat
from nbgrad.primitives import library
from nbgrad.primitives.logic import where

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_GROUP = 4  # terms of the polynomial for each product, once the first powers are known


@fused("MatrixExp")
def _scaled_exponential(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``exp(a / 2**halvings)``, the halvings of each matrix, and the most of any."""
    limits = finfo(a.dtype)
    degree = _GROUP * (4 if limits.bits == 64 else 3)
    # The norm at which the first term left out is lost in rounding.
    reach = (limits.eps / 2 * math.factorial(degree + 1)) ** (1 / (degree + 1))
    norm = a.abs().sum(-2, True).amax(-1, True)
    halvings = (norm / reach).log2().ceil().nan_to_num(0.0, 0.0, 0.0).clamp_min(0.0)
    powers = [identities(a.shape[-1], a), a / 2.0**halvings]
    while len(powers) <= _GROUP:
        powers.append(powers[-1] @ powers[1])
    total = powers[_GROUP] / float(math.factorial(degree))
    for first in reversed(range(0, degree, _GROUP)):
        for i in reversed(range(_GROUP)):
            total = total + powers[i] * (1 / math.factorial(first + i))
        total = total @ powers[_GROUP] if first else total
    return total, halvings, halvings.amax()


def _exponential(a: Tensor) -> Tensor:
    result, halvings, most = _scaled_exponential(a)
    for done in range(int(most.item())):
        square = result @ result
        result = square if halvings._spec.numel == 1 else where(halvings > done, square, result)
    return result.contiguous()


class MatrixExp(library.OverMatrices):
    """The number of squarings depends on the values, so a trace records it as one call."""

    name = "LinalgMatrixExp"

    def __init__(self, keys: tuple[Any, ...]) -> None:
        self.keys, self.result = keys, keys[0].form

    def launch(self) -> Launch:
        (source,), result = self.keys, self.result
        if not result.numel or result.device.type == "meta":
            return lambda a: allocate(result)
        return opaque("matrix_exp", lambda a: _exponential(alias(a, source)), result)

    def saves(self, index: int) -> Sequence[int]:
        return (0,)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return _change(saved[0].mH, g)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return _change(operands[0], tangents[0])


def _change(a: Tensor, direction: Tensor) -> Tensor:
    """The derivative, which is a corner of the exponential of ``[[a, direction], [0, a]]``."""
    n = a.shape[-1]
    if not n:
        return direction
    # Its size would otherwise add squarings, and each costs accuracy.
    size = direction.detach().abs().sum(-2, True).amax(-1, True).clamp_min(1.0)
    blocks = cat([cat([a, direction / size], -1), cat([a.new_zeros(a.shape), a], -1)], -2)
    return _matrix_exp(blocks)[..., :n, n:] * size


_matrix_exp = Primitive("matrix_exp", MatrixExp).on_tensor()


def matrix_exp(input: Tensor) -> Tensor:
    """The sum of ``matrix_power(input, k) / k!`` over all ``k``."""
    check_tensor(input, "linalg.matrix_exp")
    library.check_matrices("linalg.matrix_exp", input._spec, square=True)
    library.check_inexact("linalg.matrix_exp", input._spec)
    return input.exp() if input.shape[-1] == 1 else cast(_matrix_exp(widened(input)), input.dtype)
