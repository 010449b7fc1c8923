"""The reductions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.core.dtypes import FLOATING, bool_, int64, uint8
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.spec import BATCHED, Spec
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.reductions import Reduction, term_in, widened
from nbgrad.graph.families.views import relabelling
from nbgrad.graph.instance import OUT
from nbgrad.kernels.expr import Expr, select
from nbgrad.kernels.loop import Fold, fold
from nbgrad.kernels.values import cast
from nbgrad.primitives import piecewise
from nbgrad.primitives.define import pointwise
from nbgrad.primitives.logic import where
from nbgrad.primitives.scans import products_before

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class Sum(Reduction):
    name = "Sum"
    result_dtype = staticmethod(widened)

    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        return fold(term_in(values[0], dtype), 0, operator.add)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return self.unsqueezed(g).expand(self.source.shape)

    def fused_pull(self, index: int, g: Spec, saved: Sequence[int], addend: Spec | None) -> Any:
        if addend is None and g.dtype is self.source.dtype:
            return relabelling(self.spread(g.untracked))
        return None

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return self.summed(tangents[0].to(self.result.dtype))


class Mean(Sum):
    name = "Mean"

    @staticmethod
    def result_dtype(given: DType) -> DType:
        return given

    def __init__(self, keys: tuple[Any, ...], *parameters: Any) -> None:
        super().__init__(keys, *parameters)
        if self.result.dtype.kind < FLOATING:
            raise RuntimeError(
                "mean(): could not infer output dtype. Input dtype must be either a floating point "
                f"or complex dtype. Got: {self.result.dtype}"
            )

    @staticmethod
    def finish(total: Any, count: Expr) -> Any:
        return total / count.cast(total.dtype.to_real())

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return super().pull(index, g / self.count, saved)

    def fused_pull(self, index: int, g: Spec, saved: Sequence[int], addend: Spec | None) -> Any:
        if not g.contiguous or g.flags & ~BATCHED:
            return None
        spread = super().fused_pull(index, g.form.with_flags(g.flags), saved, addend)
        count = self.count
        return spread and (lambda g: spread(g / count))

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return super().push(tangents, operands, out) / self.count


class Prod(Reduction):
    name = "Prod"
    result_dtype = staticmethod(widened)

    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        return fold(term_in(values[0], dtype), 1, operator.mul)

    def saves(self, index: int) -> Sequence[int]:
        return (0,)

    def _others(self, x: Tensor) -> Tensor:
        """The product of the other elements. Dividing the total would fail at a zero."""
        last = tuple(range(-len(self.dims), 0))
        moved = x.to(self.result.dtype).movedim(self.dims, last)
        rows = moved.reshape(*moved.shape[: moved.ndim - len(last)], self.count)
        others = products_before(rows) * products_before(rows.flip(-1)).flip(-1)
        return others.reshape(moved.shape).movedim(last, self.dims)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return self.unsqueezed(g) * self._others(saved[0]).conj()

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return self.summed(tangents[0] * self._others(operands[0]))


@pointwise(
    derivative=[lambda g, x, extreme: at_extreme(g, x, extreme)],  # type: ignore[has-type]
    exact=["x", "extreme"],
    numbers=["g"],
)
def at_extreme(g: Any, x: Any, extreme: Any) -> Any:
    """``g`` where ``x`` attains its extreme, which a NaN does."""
    return where((x == extreme) | (x != x), g, 0)


class Amax(Reduction):
    """Tied elements share the gradient evenly."""

    name = "Amax"

    def __init__(self, keys: tuple[Any, ...], dim: Any, keepdim: bool) -> None:
        super().__init__(keys, dim, keepdim)
        name = self.name.lower()
        if self.source.dtype.is_complex:
            raise NotImplementedError(f"{name}(): complex numbers have no order")
        if self.count == 0 and dim in (None, ()):
            raise RuntimeError(
                f"{name}(): Expected reduction dim to be specified for input.numel() == 0"
            )
        if self.count == 0:
            raise IndexError(f"{name}(): Expected reduction dim {dim} to have non-zero size.")

    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        return fold(values[0], piecewise.limits_of(dtype)[0], piecewise.maximum)

    def saves(self, index: int) -> Sequence[int]:
        return (0, OUT)

    def _ties(self, x: Tensor, out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, extreme = x.detach(), self.unsqueezed(out.detach())
        return x, extreme, _count_ties.call((x, extreme), self.dims, self.keepdim)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        x, extreme, ties = self._ties(saved[0], saved[OUT])
        return at_extreme(self.unsqueezed(g / ties), x, extreme)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        x, extreme, ties = self._ties(operands[0], out)
        return self.summed(at_extreme(tangents[0], x, extreme)) / ties


class Amin(Amax):
    name = "Amin"

    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        return fold(values[0], piecewise.limits_of(dtype)[1], piecewise.minimum)


class CountTies(Reduction):
    result_dtype = staticmethod(lambda given: given.computed_as)

    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        return fold(at_extreme(cast(1, dtype), *values), 0, operator.add)


class FirstExtreme(Reduction):
    """The position at which the first operand first attains the second, its extreme."""

    result_dtype = staticmethod(lambda given: int64)

    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        x, extreme = values
        never = piecewise.limits_of(dtype)[1]
        found = select((x == extreme) | (x != x), position.cast(dtype), never)
        return fold(found, never, piecewise.minimum)


class CountNonzero(Reduction):
    result_dtype = staticmethod(lambda given: int64)

    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        return fold(cast(values[0], bool_).cast(int64), 0, operator.add)


class AnyTrue(Reduction):
    result_dtype = staticmethod(lambda given: uint8 if given is uint8 else bool_)

    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        return fold(cast(values[0], bool_), False, operator.or_)


class AllTrue(AnyTrue):
    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> Fold:
        return fold(cast(values[0], bool_), True, operator.and_)


sum = Primitive("sum", Sum).on_tensor()
mean = Primitive("mean", Mean).on_tensor()
prod = Primitive("prod", Prod).on_tensor()
largest, smallest = Primitive("amax", Amax), Primitive("amin", Amin)
amax, amin = largest.on_tensor(), smallest.on_tensor()
count_nonzero = Primitive("count_nonzero", CountNonzero).on_tensor()
any_true = Primitive("any", AnyTrue).on_tensor()
all_true = Primitive("all", AllTrue).on_tensor()
first_extreme = Primitive("argmax", FirstExtreme)
_count_ties = Primitive("amax", CountTies)
