"""Sorting and searching along the last dimension. The results are indices."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from nbgrad.backends import backend_of
from nbgrad.backends.base import Launch
from nbgrad.core import layout
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import int32, int64
from nbgrad.core.promotion import common_device
from nbgrad.core.spec import spec_of
from nbgrad.graph.base import make
from nbgrad.graph.batching import BatchLevel, aligned, as_batch
from nbgrad.graph.capture import opaque
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.maps import Map, copier
from nbgrad.graph.families.pointwise import Pointwise, Source
from nbgrad.graph.instance import Instance, compile_loop, operand_over
from nbgrad.kernels import loop as loops
from nbgrad.kernels.expr import Expr, constant, select
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Loop, Operand
from nbgrad.kernels.values import ordered_bits
from nbgrad.primitives.rows import OverLastDims

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_RISING = Pointwise(lambda x: ordered_bits(x), "sort", exact=["x"])
_FALLING = Pointwise(lambda x: ~ordered_bits(x), "sort", exact=["x"])
_STEPS_AT_ONCE = 4  # a search takes a multiple of this many, so that few kernels serve all sizes


class RankRows(OverLastDims):
    """Where the elements are that a stable sort of each row puts from ``start`` up to ``stop``."""

    def __init__(self, keys: tuple[Any, ...], descending: bool, start: int, stop: int) -> None:
        (source,) = self.keys = keys
        if source.dtype.is_complex:
            raise RuntimeError("cannot sort a complex tensor: complex numbers have no order")
        if not 0 <= start <= stop <= source.shape[-1]:
            raise RuntimeError(f"selected index k out of range for a size of {source.shape[-1]}")
        self.parameters = descending, start, stop
        self.result = spec_of((*source.shape[:-1], stop - start), None, int64, source.device)

    def launch(self) -> Launch:
        (source,), result, (descending, start, stop) = self.keys, self.result, self.parameters
        shape, backend = (math.prod(source.shape[:-1]), source.shape[-1]), backend_of(source.device)
        integers = source.form.fresh(int64 if source.dtype.itemsize == 8 else int32)
        encode = Map(self.keys, integers, definition=_FALLING if descending else _RISING).launch()
        stretch = result.viewed(result.shape, integers.strides)
        cut = copier(stretch, result) if stop - start < shape[1] else lambda whole: whole

        def rank(keys: Tensor) -> Tensor:
            found = backend.rank_rows(keys._storage, *shape, start, stop)
            if found is not None:
                return make(result, found)
            return cut(make(stretch, backend.argsort_rows(keys._storage, *shape), start))

        run = opaque("sort", rank, result)
        return lambda x: run(encode(x))


@functools.lru_cache(maxsize=256)
def _trace_search(table: Source, values: Source, right: bool, steps: int, dtype: DType) -> Body:
    """A bisection without branches. Steps beyond those needed move by nothing."""
    value, left_to_search, stride = values.read(1), loops.read_position(3), loops.read_position(4)

    def is_before(index: Expr) -> Expr:
        bound = loops.read(0, table.dtype, table.flags, index * stride)
        return (bound <= value if right else bound < value) | (value != value)

    low = constant(0, int64)
    for _ in range(steps):
        half = left_to_search >> 1
        low, left_to_search = select(is_before(low + half), low + half, low), left_to_search - half
    return Body(loops.write(2, low + is_before(low).cast(int64), dtype))


class SearchRows(Instance):
    """How many elements of a sorted row come before each value. Rows broadcast to the values."""

    def __init__(self, keys: tuple[Any, ...], right: bool, dtype: DType) -> None:
        table, values = self.keys = keys
        fits = table.shape[-1] and layout.broadcasts_to(table.shape[:-1], values.shape)
        if not fits or table.dtype is not values.dtype:
            raise RuntimeError(f"searchsorted(): cannot search {table} for {values}")
        if table.dtype.is_complex:
            raise NotImplementedError("searchsorted(): complex numbers have no order")
        self.parameters = right, dtype
        self.result = spec_of(values.shape, None, dtype, common_device(keys))

    def launch(self) -> Launch:
        (table, values), shape = self.keys, self.result.shape
        length, stride = table.shape[-1], table.strides[-1]
        rows = layout.broadcast_strides(table.shape[:-1], table.strides[:-1], shape)
        operands = [
            Operand(TENSOR, 0, table.dtype, rows, reach=(length - 1) * stride),
            operand_over(shape, values, 1),
            operand_over(shape, self.result, RESULT),
            *(loops.position((0,) * len(shape), n) for n in (length, stride)),
        ]
        steps = -(-(length - 1).bit_length() // _STEPS_AT_ONCE) * _STEPS_AT_ONCE
        right, dtype = self.parameters
        body = _trace_search(Source.of(table), Source.of(values), right, steps, dtype)
        return compile_loop(Loop(body, shape, operands), 2, self.result)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        table = aligned(operands[0], self.result.ndim + 1) if batched[0] else operands[0]
        values = as_batch(level, operands[1], batched[1])
        return self.primitive.call((table, values), *self.parameters)


rank_rows = Primitive("sort", RankRows).on_tensor()
search_rows = Primitive("searchsorted", SearchRows)
