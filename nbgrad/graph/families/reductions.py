"""The reduce and scan families: a fold over some dimensions."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from nbgrad.backends import backend_of
from nbgrad.backends.base import Launch
from nbgrad.core import dtypes, layout
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.spec import Spec, spec_of
from nbgrad.graph.batching import BatchLevel, aligned, as_batch
from nbgrad.graph.families.pointwise import Source
from nbgrad.graph.instance import Instance, compile_loop, operand_over
from nbgrad.kernels import loop as loops
from nbgrad.kernels.expr import Expr
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Loop, Operand
from nbgrad.kernels.values import cast

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def reduced_dims(dim: Any, ndim: int) -> tuple[int, ...]:
    """The dimensions that a ``dim`` argument names: all of them for None or an empty list."""
    if ndim > layout.MAX_REDUCED_DIMS:
        raise RuntimeError(f"only tensors with up to 64 dims can be reduced, but got {ndim}")
    dims = () if dim is None else layout.wrap_dims(dim, ndim)
    return tuple(sorted(dims)) if dims and ndim else tuple(range(ndim))


class Folding(Instance):
    """A member gives its fold as static functions of values, so that a trace serves every shape."""

    source: Spec
    dims: tuple[int, ...]

    @staticmethod
    def result_dtype(given: DType) -> DType:
        return given

    @staticmethod
    def fold(values: list[Any], position: Expr, dtype: DType) -> loops.Fold:
        """The fold of the operands' ``values``; ``position`` counts along the folded dimensions."""
        raise NotImplementedError

    @staticmethod
    def finish(total: Any, count: Expr) -> Any:
        return total

    def _set_operands(self, keys: tuple[Any, ...], dtype: Any) -> DType:
        self.keys, self.source = keys, keys[0]
        return self.result_dtype(self.source.dtype) if dtype is None else dtypes.as_dtype(dtype)

    @property
    def count(self) -> int:
        return math.prod(self.source.shape[dim] for dim in self.dims)

    def _launch(self, strides: layout.Strides, scans: bool) -> Launch:
        shape, dtype = self.source.shape, self.result.dtype
        sources = tuple(map(Source.of, self.keys))
        body = _trace(type(self), sources, dtype, total_dtype(self.result))  # type: ignore[arg-type]
        counter = layout.strides_in_order(shape, reversed(self.dims))
        operands = [
            *(operand_over(shape, key, index) for index, key in enumerate(self.keys)),
            Operand(TENSOR, RESULT, dtype, strides),
            loops.position(counter),
            loops.position((0,) * len(shape), self.count),
        ]
        return compile_loop(
            Loop(body, shape, operands, self.dims, scans), len(self.keys), self.result
        )


@functools.lru_cache(maxsize=2048)
def _trace(member: type[Folding], sources: tuple[Source, ...], dtype: DType, wide: DType) -> Body:
    slot = len(sources)
    values = [source.read(index) for index, source in enumerate(sources)]
    if issubclass(member, Scan):
        values = [cast(term_in(value, dtype), wide) for value in values]
    fold = member.fold(values, loops.read_position(slot + 1), dtype)
    total = loops.accumulated(fold.dtype)
    return Body(
        loops.write(slot, member.finish(total, loops.read_position(slot + 2)), dtype), (fold,)
    )


def total_dtype(spec: Spec) -> DType:
    """What running totals are kept in: as in PyTorch, double precision except on a GPU."""
    if spec.dtype.kind < dtypes.FLOATING or not backend_of(spec.device).widens_totals:
        return spec.dtype.computed_as
    return dtypes.complex128 if spec.dtype.is_complex else dtypes.float64


def widened(given: DType) -> DType:
    """Totals of integers and booleans are int64."""
    return dtypes.int64 if given.kind <= dtypes.INTEGER else given


def term_in(value: Any, dtype: DType) -> Any:
    """An element as a fold into ``dtype`` takes it."""
    return value if value.dtype is dtype.computed_as else loops.rounded(value, dtype)


class Reduction(Folding):
    def __init__(self, keys: tuple[Any, ...], dim: Any, keepdim: bool, dtype: Any = None) -> None:
        dtype = self._set_operands(keys, dtype)
        if not isinstance(keepdim, int):
            raise TypeError(f"keepdim must be a bool, not {type(keepdim).__name__}")
        source = self.source
        self.dims = reduced_dims(dim, source.ndim)
        self.kept_shape = tuple(1 if d in self.dims else n for d, n in enumerate(source.shape))
        self.keepdim = bool(keepdim)
        dropped = tuple(n for d, n in enumerate(source.shape) if d not in self.dims)
        self.result = spec_of(self.kept_shape if keepdim else dropped, None, dtype, source.device)

    def launch(self) -> Launch:
        return self._launch(self.spread(self.result).strides, scans=False)

    def spread(self, reduced: Spec) -> Spec:
        """A spec of the result's shape, broadcast back to the operand's."""
        strides = iter(reduced.strides)
        kept = [
            next(strides) if self.keepdim or dim not in self.dims else 0
            for dim in range(self.source.ndim)
        ]
        spread = tuple(0 if dim in self.dims else stride for dim, stride in enumerate(kept))
        return reduced.viewed(self.source.shape, spread)

    def unsqueezed(self, reduced: Tensor) -> Tensor:
        """A tensor of the result's shape, with the reduced dimensions put back at size 1."""
        return reduced if self.keepdim else reduced.reshape(self.kept_shape)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        batches = [as_batch(level, *each) for each in zip(operands, batched)]
        dims = tuple(dim + 1 for dim in self.dims)
        if not dims:  # scalars: no dimensions would mean all of them, the batch's included
            batches, dims = [each.unsqueeze(1) for each in batches], (1,)
        return self.primitive.call(
            batches, dims, self.keepdim and bool(self.dims), *self.parameters[2:]
        )

    def summed(self, tensor: Tensor) -> Tensor:
        return tensor.sum(self.dims, self.keepdim)


class Scan(Folding):
    """Its fold is given values of `total_dtype`."""

    def __init__(self, keys: tuple[Any, ...], dim: Any, dtype: Any = None) -> None:
        dtype = self._set_operands(keys, dtype)
        self.dim = layout.wrap_dim(dim, self.source.ndim)
        self.dims = (self.dim,) if self.source.ndim else ()
        self.result = spec_of(self.source.shape, None, dtype, self.source.device)

    def launch(self) -> Launch:
        return self._launch(self.result.strides, scans=True)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        whole = self.primitive.call(
            [aligned(operands[0], self.source.ndim or 1)], self.dim + 1, self.result.dtype
        )
        return whole if self.dims else whole.squeeze(1)
