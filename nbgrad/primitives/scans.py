"""Running sums, products and extremes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING, Any

from nbgrad.core import dtypes
from nbgrad.core.dtypes import dtype as DType
from nbgrad.graph.batching import batched_like
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.reductions import Scan, widened
from nbgrad.graph.instance import OUT
from nbgrad.kernels.expr import Expr
from nbgrad.kernels.loop import Fold, fold
from nbgrad.primitives.logic import where
from nbgrad.primitives.piecewise import limits_of, maximum, minimum
from nbgrad.primitives.transcendental import logaddexp

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _shifted(x: Tensor, dim: int, first: float) -> Tensor:
    """The elements moved one place along ``dim``, with ``first`` coming in."""
    result = x.new_full(x.shape, first)
    if kept := max(0, x.shape[dim] - 1):
        result.narrow(dim, 1, kept).copy_(x.narrow(dim, 0, kept))
    return result


def products_before(x: Tensor) -> Tensor:
    """Along the last dimension, the product of the elements before each."""
    return _shifted(x, -1, 1).cumprod(-1)


def _recurrence(factors: Tensor, terms: Tensor) -> Tensor:
    """Solve ``y[i] = factors[i] * y[i - 1] + terms[i]`` by halving, in linear work.

    It never divides, so it and its own derivatives are right at zeros.
    """
    length = terms.shape[0]
    if length < 2:
        return terms
    pairs = slice(0, length - 1, 2)
    odd = _recurrence(factors[1::2] * factors[pairs], factors[1::2] * terms[pairs] + terms[1::2])
    result = batched_like(terms.clone(), [factors])
    result[1::2] = odd
    result[2::2] = factors[2::2] * odd[: (length - 1) // 2] + terms[2::2]
    return result


class Cumsum(Scan):
    name = "Cumsum"
    result_dtype = staticmethod(widened)

    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        # With no spare precision to absorb it, regrouping could make sums of positive terms dip.
        has_spare_precision = dtype.to_real() is not dtypes.float64
        # -0.0 is the true identity. With 0.0, LLVM picks a shuffle that stalls AMD's processors.
        return fold(values[0], -0.0, operator.add, has_spare_precision)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return g.flip(self.dim).cumsum(self.dim).flip(self.dim)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return tangents[0].cumsum(self.dim, dtype=self.result.dtype)


class Cumprod(Scan):
    name = "Cumprod"
    result_dtype = staticmethod(widened)

    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        return fold(values[0], 1, operator.mul, regroupable=False)

    def saves(self, index: int) -> Sequence[int]:
        return (0, OUT)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        if not self.dims:
            return g
        x, out, g = (each.movedim(self.dim, 0) for each in (saved[0].conj(), saved[OUT].conj(), g))
        later = _recurrence(_shifted(x.flip(0), 0, 0), g.flip(0)).flip(0)
        return (later * _shifted(out, 0, 1)).movedim(0, self.dim)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        if not self.dims:
            return tangents[0]
        x, out, tangent = (each.movedim(self.dim, 0) for each in (operands[0], out, tangents[0]))
        return _recurrence(x, tangent * _shifted(out, 0, 1)).movedim(0, self.dim)


def _share(part: Tensor, total: Tensor) -> Tensor:
    """The ratio of two numbers that are given by their logarithms, with 0 / 0 as 0."""
    return where(total == -inf, -inf, part - total).exp()


class Logcumsumexp(Scan):
    """Its derivatives are recurrences in ratios that are at most 1, so nothing overflows."""

    name = "Logcumsumexp"

    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        return fold(values[0], -inf, logaddexp)

    def saves(self, index: int) -> Sequence[int]:
        return (0, OUT)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        if not self.dims:
            return g
        x, out, g = (each.movedim(self.dim, 0) for each in (saved[0].conj(), saved[OUT].conj(), g))
        back = out.flip(0)
        later = _recurrence(_share(back, _shifted(back, 0, -inf)), g.flip(0)).flip(0)
        return (later * _share(x, out)).movedim(0, self.dim)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        if not self.dims:
            return tangents[0]
        x, out, tangent = (each.movedim(self.dim, 0) for each in (operands[0], out, tangents[0]))
        kept = _share(_shifted(out, 0, -inf), out)
        return _recurrence(kept, tangent * _share(x, out)).movedim(0, self.dim)


class RunningMax(Scan):
    """This has no derivative: `cummax` gathers the elements again."""

    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        return fold(values[0], limits_of(dtype)[0], maximum)


class RunningMin(Scan):
    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        return fold(values[0], limits_of(dtype)[1], minimum)


logcumsumexp = Primitive("logcumsumexp", Logcumsumexp).on_tensor()
running_max = Primitive("cummax", RunningMax).on_tensor()
running_min = Primitive("cummin", RunningMin).on_tensor()
cumsum = Primitive("cumsum", Cumsum).on_tensor()
cumprod = Primitive("cumprod", Cumprod).on_tensor()
