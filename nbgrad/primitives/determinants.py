"""Determinants, as folds over the pivots of the LU factors that `solves` finds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.backends.cpu.lapack import Matrices
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import finfo
from nbgrad.core.spec import spec_of
from nbgrad.graph.base import zero_tensor
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.instance import OUT, compile_loop
from nbgrad.kernels import loop as loops
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Loop, Operand
from nbgrad.kernels.values import cast, choose
from nbgrad.primitives.arithmetic import direction, log
from nbgrad.primitives.library import OverMatrices
from nbgrad.primitives.logic import where
from nbgrad.primitives.solves import diagonal_of, inverse, lu_parts

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class Determinant(OverMatrices):
    """From a matrix and its `Lu`: a fold of the pivots, each negated if its row was exchanged."""

    name = "LinalgDet"
    ranks = (2, 1)

    def __init__(self, keys: tuple[Any, ...]) -> None:
        a, _ = self.keys = keys
        self.result = spec_of(self.batch_shape, None, self.result_dtype(a.dtype), a.device)

    @staticmethod
    def result_dtype(given: DType) -> DType:
        return given

    @staticmethod
    def fold(pivot: Any) -> loops.Fold:
        return loops.fold(pivot, 1, operator.mul)

    def launch(self) -> Launch:
        result, (a, packed) = self.result, self.keys
        n, shape = a.shape[-1], (*result.shape, a.shape[-1])
        factors, pivots = lu_parts(Matrices(0, 0, packed), n)
        operands = [
            Operand(
                TENSOR, 1, a.dtype, spec.strides_over((*shape, 1))[:-1], start // a.dtype.itemsize
            )
            for spec, start in [(diagonal_of(factors.spec), 0), (pivots.spec, pivots.start)]
        ]
        operands.append(loops.position((*[0] * result.ndim, 1), 1))
        operands.append(Operand(TENSOR, RESULT, result.dtype, (*result.strides, 0)))
        body = _folding_pivots(type(self), a.dtype)  # type: ignore[arg-type]
        return compile_loop(Loop(body, shape, operands, (result.ndim,)), 2, result)

    def saves(self, index: int) -> Sequence[int]:
        return (0, 1)

    def slope(self, a: Tensor, packed: Tensor) -> Tensor:
        """The ``S`` for which the tangent is ``trace(S @ tangent of A)``: here, the adjugate.

        A singular matrix has one too, which is that of a neighbour with no zero pivots.
        """
        n = a._spec.shape[-1]
        if n:
            packed = packed.clone()
            pivots = packed[..., : n * n : n + 1]
            largest = pivots.abs().amax(-1, True)
            small = finfo(a.dtype).eps * where(largest == 0, 1.0, largest)
            pivots.copy_(where(pivots == 0, small, pivots))
        return determinant.call((a, packed))[..., None, None] * inverse.call((a, packed))

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return g[..., None, None] * self.slope(saved[0], saved[1]).mH

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return (self.slope(*operands).mT * tangents[0]).sum((-2, -1))


@functools.cache
def _folding_pivots(member: type[Determinant], dtype: DType) -> Body:
    pivot, row = loops.read(0, dtype), cast(loops.read(1, dtype), dtype.to_real())
    is_unmoved = row == loops.read_position(2).cast(row.dtype)
    return loops.totals([3], [member.fold(choose(is_unmoved, pivot, -pivot))])


class LogAbsDeterminant(Determinant):
    name = "LinalgSlogdet"

    @staticmethod
    def result_dtype(given: DType) -> DType:
        return given.to_real()

    @staticmethod
    def fold(pivot: Any) -> loops.Fold:
        return loops.fold(log(abs(pivot)), 0, operator.add)

    def slope(self, a: Tensor, packed: Tensor) -> Tensor:
        return inverse.call((a, packed))

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return super().push(tangents, operands, out).real


class DeterminantSign(Determinant):
    """A complex one turns with the imaginary part of the determinant's logarithm."""

    name = "LinalgSlogdet"
    slope = LogAbsDeterminant.slope

    @staticmethod
    def fold(pivot: Any) -> loops.Fold:
        return loops.fold(direction(pivot), 1, operator.mul)

    def saves(self, index: int) -> Sequence[int]:
        return (0, 1, OUT) if self.result.dtype.is_complex else ()

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        if not self.result.dtype.is_complex:
            return zero_tensor(self.keys[0].form)
        return super().pull(index, 1j * (g * saved[OUT].conj()).imag, saved)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        if not self.result.dtype.is_complex:
            return zero_tensor(self.result.form)
        return 1j * super().push(tangents, operands, out).imag * out


determinant = Primitive("det", Determinant)
log_abs_determinant = Primitive("slogdet", LogAbsDeterminant)
determinant_sign = Primitive("slogdet", DeterminantSign)
