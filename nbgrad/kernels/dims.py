"""The first steps in scheduling a loop, which are the same on every device."""

from __future__ import annotations

import functools
from typing import NamedTuple

from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.loop import TENSOR, Body, Loop, accumulated, read, write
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
    assert body.fold is not None
    return Body(body.stores, body.fold._replace(terms=body.fold.identity))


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


@functools.lru_cache(maxsize=1024)
def split(body: Body, slot: int) -> tuple[Body, Body, DType]:
    """A fold as one that leaves partial results in operand ``slot``, and one that ends it."""
    assert body.fold is not None
    dtype = body.fold.dtype
    gather = Body(write(slot, accumulated(dtype), dtype), body.fold)
    return gather, Body(body.stores, body.fold._replace(terms=parts(read(slot, dtype)))), dtype
