"""Operators whose every element combines a few of the input's, at places that `Taps` list.

Each is one pass over its result. So is a gradient, which reads by the transposed taps.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad.backends.base import Launch
from nbgrad.core import layout
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import iinfo, int32, int64
from nbgrad.core.spec import Spec
from nbgrad.graph.base import allocate
from nbgrad.graph.batching import BatchLevel, as_batch
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.maps import copier
from nbgrad.graph.families.pointwise import Source
from nbgrad.graph.instance import Instance, compile_loop
from nbgrad.kernels import loop as loops
from nbgrad.kernels.expr import Expr, select
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Loop, Operand
from nbgrad.kernels.values import choose
from nbgrad.primitives.padding import in_format_of
from nbgrad.primitives.taps import (
    Taps,
    check_planes,
    flattened,
    on_device,
    table_of,
    tap_count,
    transposed,
)

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

MOST_JOINT = 9  # taps over several dimensions; more are summed one dimension at a time
MOST_UNROLLED = 12  # taps of one dimension; more are summed by a fold
SHORT_ROW, SMALL_PLANE = 16, 1024  # a small plane of short rows is run through as one row

# A loop's operands. Then for each dimension come its stride, its size, and those of each tap.
_RESULT, _SOURCE, _WINNERS, _PLACE, _FIRST_DIM = range(5)


class _Dim(NamedTuple):
    """What a body needs to know of a dimension."""

    taps: int
    has_gaps: bool
    is_weighted: bool
    is_contiguous: bool


class _Tap(NamedTuple):
    index: Expr  # type: ignore[assignment]
    size: Expr
    offset: Expr
    present: Expr | None
    weight: Expr | None


def _read_taps(dims: Sequence[_Dim], real: DType) -> list[list[_Tap]]:
    slots, found = itertools.count(_FIRST_DIM), []
    for dim in dims:
        stride, size = (loops.read_position(next(slots)) for _ in range(2))
        taps = []
        for _ in range(dim.taps):
            entry = loops.read(next(slots), int32)
            index = entry ^ (entry >> 31) if dim.has_gaps else entry
            offset = index.cast(int64) if dim.is_contiguous else index.cast(int64) * stride
            weight = loops.read(next(slots), real) if dim.is_weighted else None
            present = entry >= 0 if dim.has_gaps else None
            taps.append(_Tap(index, size.cast(int32), offset, present, weight))
        found.append(taps)
    return found


def _read_at(slot: int, source: Source, path: Sequence[_Tap]) -> Any:
    offset = functools.reduce(lambda inner, outer: outer + inner, [t.offset for t in path[::-1]])
    return loops.read(slot, source.dtype, source.flags, offset)


def _total(dims: list[list[_Tap]], term: Callable[[Any], Any], path: Sequence[_Tap] = ()) -> Any:
    if not dims:
        return term(path)
    terms = []
    for tap in dims[0]:
        value = _total(dims[1:], term, (*path, tap))
        value = value if tap.weight is None else value * tap.weight
        terms.append(value if tap.present is None else choose(tap.present, value, 0))
    return functools.reduce(operator.add, terms)


def _weighted_sum(dims: list[list[_Tap]], source: Source) -> Any:
    return _total(dims, functools.partial(_read_at, _SOURCE, source))


def _sum_where_won(dims: list[list[_Tap]], source: Source) -> Any:
    place = loops.read_position(_PLACE).cast(int32)

    def term(path: Sequence[_Tap]) -> Any:
        has_won = _read_at(_WINNERS, Source(int32), path) == place
        return select(has_won, _read_at(_SOURCE, source, path), 0)

    return _total(dims, term)


def lowest(dtype: DType) -> float:
    return -math.inf if dtype.is_floating_point else iinfo(dtype).min


def _contest(
    dims: list[list[_Tap]], source: Source, path: Sequence[_Tap] = ()
) -> tuple[Expr, Expr]:
    """The largest element, and its place in the plane: the first of equals, or the last NaN."""
    if not dims:
        place = path[0].index
        for tap in path[1:]:
            place = place * tap.size + tap.index
        return _read_at(_SOURCE, source, path), place
    (best, place), *others = (_contest(dims[1:], source, (*path, tap)) for tap in dims[0])
    for value, at in others:
        wins = (value > best) | (value != value)
        best, place = select(wins, value, best), select(wins, at, place)
    if (present := dims[0][0].present) is not None:  # a window may lie wholly in the padding
        best = select(present, best, lowest(best.dtype))
    return best, place


def _largest(dims: list[list[_Tap]], source: Source) -> Expr:
    return _contest(dims, source)[0]


def _winner(dims: list[list[_Tap]], source: Source) -> Expr:
    return _contest(dims, source)[1]


@functools.lru_cache(maxsize=1024)
def _trace(combine: Any, dims: tuple[_Dim, ...], source: Source, dtype: DType, folds: bool) -> Body:
    value = combine(_read_taps(dims, _real(source.dtype)), source)
    if not folds:
        return Body(loops.write(_RESULT, value, dtype))
    fold = loops.fold(value, 0, operator.add)
    return Body(loops.write(_RESULT, loops.accumulated(fold.dtype), dtype), (fold,))


def _real(dtype: DType) -> DType:
    return dtype.computed_as.to_real()


def _as_one_row(spec: Spec, rank: int) -> Spec | None:
    shape = (*spec.shape[:-rank], math.prod(spec.shape[-rank:]))
    strides = layout.view_strides(spec.shape, spec.strides, shape)
    return spec.viewed(shape, strides) if strides and strides[-1] == 1 else None


def _stencil(
    combine: Any, source: Spec, result: Spec, every: tuple[Taps, ...], first: int, *,
    has_winners: bool = False, folds: bool = False,
) -> Launch:  # fmt: skip
    """A launch over the dimensions from ``first``. Winners are laid out like the source."""
    if not result.numel:
        return lambda *operands: allocate(result)
    rank, laid_out = len(every), result
    if rank > 1 and every[-1][2] < SHORT_ROW and math.prod(result.shape[first:]) <= SMALL_PLANE:
        rows = _as_one_row(source, rank), _as_one_row(result, rank)
        if rows[0] and rows[1]:
            source, laid_out, every = rows[0], rows[1], (flattened(every),)
    spatial, real = range(first, first + len(every)), _real(source.dtype)
    shape, still = (*laid_out.shape, tap_count(every[0]) if folds else 1), (0,) * (source.ndim + 1)
    reach = sum((source.shape[dim] - 1) * source.strides[dim] for dim in spatial)
    plane = (*(0 if dim in spatial else step for dim, step in enumerate(source.strides)), 0)
    operands = [
        Operand(TENSOR, RESULT, result.dtype, (*laid_out.strides, 0)),
        Operand(TENSOR, 2, source.dtype, plane, reach=max(reach, 0)),
        Operand(TENSOR, 3, int32, plane, reach=max(reach, 0)),
        loops.position(layout.strides_in_order(shape, reversed(spatial))),
    ]
    dims, starts = [], [0, 0]
    for dim, table in zip(spatial, map(table_of, every)):
        count, length = table.indices.shape
        along = (*layout.replaced(still[:-1], dim, 1), length)
        dtypes = [int32] if table.weights is None else [int32, real]
        operands += [loops.position(still, each[dim]) for each in (source.strides, source.shape)]
        for tap in range(1 if folds else count):
            for at, dtype in enumerate(dtypes):
                operands.append(Operand(TENSOR, at, dtype, along, starts[at] + tap * length))
        for at in range(len(dtypes)):
            starts[at] += count * length
        is_contiguous = source.strides[dim] == 1
        dims.append(_Dim(1 if folds else count, table.has_gaps, len(dtypes) > 1, is_contiguous))
    body = _trace(combine, tuple(dims), Source.of(source), result.dtype, folds)
    loop = Loop(body, shape, operands, (source.ndim,) if folds else ())
    run, where = compile_loop(loop, 3 + has_winners, result), result.device
    return lambda *tensors: run(
        on_device(every, int32, where),
        on_device(every, real, where) if starts[1] else None,
        *tensors,
    )


class _OverPlanes(Instance):
    """Its parameter has the `Taps` of each of the last dimensions."""

    combine: Any

    def __init__(self, keys: tuple[Any, ...], every: tuple[Taps, ...]) -> None:
        self.keys, self.every, source = keys, every, keys[0]
        self.first = source.ndim - len(every)
        sizes, lengths = (tuple(taps[side] for taps in every) for side in (1, 2))
        if sizes != source.shape[self.first :] or (0 in sizes and 0 not in lengths):
            raise RuntimeError(f"cannot make planes of {list(lengths)} from {list(source.shape)}")
        check_planes(sizes, lengths)
        self.result = in_format_of([source], (*source.shape[: self.first], *lengths))

    @property
    def back(self) -> tuple[Taps, ...]:
        return tuple(map(transposed, self.every))

    def launch(self) -> Launch:
        return _stencil(self.combine, self.keys[0], self.result, self.every, self.first)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        return self.primitive.call(
            [as_batch(level, *each) for each in zip(operands, batched)], self.every
        )


class Resample(_OverPlanes):
    """A linear map, which is a sparse matrix along each dimension."""

    name = "Resample"
    combine = staticmethod(_weighted_sum)

    def launch(self) -> Launch:
        # Reading along the last dimension is dear, and need not be repeated for every new row.
        rows, new_rows = (math.prod(taps[side] for taps in self.every[:-1]) for side in (1, 2))
        repeats = new_rows >= 2 * rows and math.prod(self.result.shape[self.first :]) > SMALL_PLANE
        count = math.prod(map(tap_count, self.every)) if self.result.numel else 0
        if not count or (count <= MOST_JOINT and not (repeats and count > 1)):
            return super().launch()
        # Shrink first and grow last, with the last dimension's turn when the tensor is smallest.
        turns = sorted(
            enumerate(self.every, self.first),
            key=lambda turn: (1, -turn[0]) if turn[1][2] > turn[1][1] else (0, turn[0]),
        )
        source, steps = self.keys[0], []
        for dim, taps in turns:
            shape = layout.replaced(source.shape, dim, taps[2])
            result = in_format_of(self.keys, shape, source.dtype.computed_as)
            result = self.result if dim == turns[-1][0] else result
            folds = tap_count(taps) > MOST_UNROLLED
            steps.append(_stencil(self.combine, source, result, (taps,), dim, folds=folds))
            source = result
        return lambda x: functools.reduce(lambda x, step: step(x), steps, x)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        if not g._spec.numel:
            return g.new_zeros(self.keys[0].shape)
        return resample.call((g,), self.back)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return resample.call(tangents, self.every)


class Winners(_OverPlanes):
    """Where in its plane each window's largest element is."""

    combine = staticmethod(_winner)

    def __init__(self, keys: tuple[Any, ...], every: tuple[Taps, ...]) -> None:
        super().__init__(keys, every)
        self.result = self.result.fresh(int32)


def _picked(x: Tensor, places: Tensor, rank: int) -> Tensor:
    return x.flatten(-rank).gather(-1, places.flatten(-rank).long()).reshape(places.shape)


class MaxPool(_OverPlanes):
    name = "MaxPool"
    combine = staticmethod(_largest)

    def saves(self, index: int) -> Sequence[int]:
        return (0,)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        if not g._spec.numel:
            return g.new_zeros(self.keys[0].shape)
        return _to_winners.call((g, winners.call((saved[0],), self.every)), self.back)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return _picked(tangents[0], winners.call(operands, self.every), len(self.every))


class ToWinners(_OverPlanes):
    """The gradient of `MaxPool`, from that of its result and the `Winners`."""

    name = "MaxPoolBackward"

    def __init__(self, keys: tuple[Any, ...], every: tuple[Taps, ...]) -> None:
        super().__init__(keys, every)
        self.result = in_format_of(keys[1:], self.result.shape, keys[0].dtype)

    def launch(self) -> Launch:
        g, places = self.keys
        specs = places.fresh(g.dtype), places.fresh()
        run = _stencil(
            _sum_where_won, specs[0], self.result, self.every, self.first, has_winners=True
        )
        if specs == self.keys:
            return run
        first, second = (
            (lambda x: x) if old is new else copier(old, new) for old, new in zip(self.keys, specs)
        )
        return lambda g, places: run(first(g), second(places))

    def saves(self, index: int) -> Sequence[int]:
        return (1,)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return _picked(g, saved[1], len(self.every))

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return _to_winners.call((tangents[0], operands[1]), self.every)


resample = Primitive("resample", Resample)
max_pool = Primitive("max_pool", MaxPool)
winners = Primitive("max_pool indices", Winners)
_to_winners = Primitive("max_pool gradient", ToWinners)
