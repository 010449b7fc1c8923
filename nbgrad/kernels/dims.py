"""The first steps in scheduling a loop, which are the same on every device."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import uint8
from nbgrad.kernels.expr import listing
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Loop, Operand, read, renumbered, totals
from nbgrad.kernels.values import parts


class Dim(NamedTuple):
    size: int
    strides: tuple[int, ...]  # per operand, in elements
    folded: bool = False


def work_of(loop: Loop) -> Loop | None:
    """The loop, with a fold over nothing made one over its identity. None if it writes nothing."""
    if 0 not in loop.shape:
        return loop
    fold, reduced = loop.body.fold, () if loop.scans else loop.folded
    shape = tuple(1 if dim in reduced else size for dim, size in enumerate(loop.shape))
    if fold is None or 0 in shape:
        return None
    return loop._replace(body=_of_identity(loop.body), shape=shape)


@functools.lru_cache(maxsize=1024)
def _of_identity(body: Body) -> Body:
    return Body(body.stores, tuple(fold._replace(terms=fold.identity) for fold in body.folds))


def in_memory(loop: Loop) -> list[int]:
    """The tensors that the body reads or writes."""
    return [i for i in sorted(loop.body.used) if loop.operands[i].kind == TENSOR]


def merged_dims(loop: Loop) -> list[Dim]:
    """The dimensions, innermost first, joined where every operand steps evenly through them."""
    merged: list[Dim] = []
    for dim in _ordered(loop):
        inner = merged[-1] if merged else None
        if (
            inner
            and inner.folded == dim.folded
            and all(a * inner.size == b for a, b in zip(inner.strides, dim.strides))
        ):
            merged[-1] = inner._replace(size=inner.size * dim.size)
        else:
            merged.append(dim)
    return merged


def _ordered(loop: Loop) -> list[Dim]:
    body, still = loop.body, (0,) * len(loop.shape)
    by_dim = zip(*(o.strides if i in body.used else still for i, o in enumerate(loop.operands)))
    dims = [
        Dim(size, strides, dim in loop.folded)
        for dim, (size, strides) in enumerate(zip(loop.shape, by_dim))
        if size != 1
    ][::-1]
    if body.scatters:  # in index order, so that the last of two writes to one place can stay
        return dims
    leaders = in_memory(loop) if body.fold else body.written
    return sorted(dims, key=lambda dim: max(abs(dim.strides[i]) for i in leaders))


def with_slots(values: Sequence[Any], changes: Mapping[int, Any]) -> tuple[Any, ...]:
    """Something per operand, with entries replaced, or one added at the end."""
    return tuple((dict(enumerate(values)) | dict(changes)).values())


def as_loop(body: Body, dims: Sequence[Dim], operands: Sequence[Operand]) -> Loop:
    spread = [o._replace(strides=tuple(d.strides[i] for d in dims)) for i, o in enumerate(operands)]
    folded = tuple(i for i, dim in enumerate(dims) if dim.folded)
    return Loop(body, tuple(dim.size for dim in dims), spread, folded)


class Halves(NamedTuple):
    """A reduction as one that leaves partial results, and then one per fold that joins them."""

    gather: Body
    slots: tuple[int, ...]  # of the partial results in ``gather``
    joins: tuple[Body, ...]
    is_plain: bool  # if so, ``gather`` is the body itself, and a join reads operand 0 and writes 1


@functools.lru_cache(maxsize=1024)
def halves(body: Body, spare_slot: int) -> Halves:
    starts = [sum(len(fold.terms) for fold in body.folds[:i]) for i in range(len(body.folds))]
    folds = [renumbered(fold, -start) for fold, start in zip(body.folds, starts)]
    slots = tuple(dict.fromkeys(store.place.detail[0] for store in body.stores))
    stored = [
        listing(expr for store in each.stores for expr in store)
        for each in (body, totals(slots, folds))
    ]
    if stored[0] == stored[1]:  # a large input then needs no new kernel but the common joins
        joins = (totals([1], [fold._replace(terms=parts(read(0, fold.dtype)))]) for fold in folds)
        return Halves(body, slots, tuple(joins), True)
    (fold,) = folds
    join = Body(body.stores, (fold._replace(terms=parts(read(spare_slot, fold.dtype))),))
    return Halves(totals([spare_slot], folds), (spare_slot,), (join,), False)


class Cut(NamedTuple):
    gather: Body
    partials: dict[int, Operand]  # by slot, each with a stride for every dimension
    scratch: tuple[int, DType]
    joins: list[Loop]


def cut(loop: Loop, dims: Sequence[Dim], argument: int) -> Cut:
    """Reduce in two steps. Along ``dims``, there are so many partial results as their sizes say.

    The joins find those in ``argument``.
    """
    gather, slots, bodies, is_plain = halves(loop.body, len(loop.operands))
    sizes = [dim.size for dim in dims]
    strides = tuple(math.prod(sizes[:i]) for i in range(len(sizes)))
    partials, joins, nbytes = {}, [], 0
    for slot, fold, body in zip(slots, gather.folds, bodies):
        partials[slot] = Operand(TENSOR, RESULT, fold.dtype, strides, nbytes // fold.dtype.itemsize)
        nbytes += -(-math.prod(sizes) * fold.dtype.itemsize // 64) * 64
        join = as_loop(body, dims, loop.operands)
        source = partials[slot]._replace(argument=argument)
        operands = [source, join.operands[slot]] if is_plain else [*join.operands, source]
        joins.append(join._replace(operands=operands))
    return Cut(gather, partials, (nbytes, uint8), joins)
