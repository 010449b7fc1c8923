"""Gather elements that lie close together by loading their whole neighbourhood and shuffling it.

It is tried where the lanes differ only by a 32-bit index, which is how resampling and pooling read.
With AVX-512 it takes far fewer instructions than a gather. Without, it pays only where the elements
are already in order, as inside a padded row.
"""

from collections.abc import Callable, Container
from typing import Any

from llvmlite import ir

from nbgrad.core.dtypes import int32
from nbgrad.kernels.cpu import target
from nbgrad.kernels.cpu.builder import BIT, INT32, WORD, Builder, suffix, vector_of
from nbgrad.kernels.expr import Expr

AHEAD_BYTES = 1024, 1088  # prefetched, as the next neighbourhoods nearly always follow


def split(place: Expr, varying: Container[int], width: int) -> tuple[list[Expr], Expr] | None:
    """A load's displacement in elements, as terms that all lanes share and a 32-bit index."""
    (product,), size = place.args, place.dtype.itemsize
    if size not in (4, 8) or not 1 < width <= target.VECTOR_BYTES // size:
        return None
    if product.op != "mul" or product.args[1].detail != size:
        return None
    shared, rest = [], product.args[0]
    while rest.op == "add" and id(rest.args[0]) not in varying:
        shared.append(rest.args[0])
        rest = rest.args[1]
    return (shared, rest.args[0]) if rest.op == "cast" and rest.args[0].dtype is int32 else None


def _in_order(
    build: Builder, start: Any, indices: Any, kind: Any, size: int, mask: Any,
    gather: Callable[[], Any],
) -> Any:  # fmt: skip
    code, result = build.ir, build.variable(ir.Constant(kind, None))
    in_order = code.add(build.splat(indices, kind.count), vector_of(INT32, range(kind.count)))
    strays = code.icmp_signed("!=", indices, in_order)
    with code.if_else(build.any_lane(code.and_(strays, mask) if mask else strays)) as (no, yes):
        with no:
            code.store(gather(), result)
        with yes:
            index = code.sext(code.extract_element(indices, INT32(0)), WORD)
            code.store(build.load(build.advance(start, index, size), kind, mask), result)
    return code.load(result)


def _shuffled(
    build: Builder, start: Any, indices: Any, kind: Any, size: int, mask: Any,
    gather: Callable[[], Any],
) -> Any:  # fmt: skip
    """The elements at ``indices`` from ``start``. Only those between them are touched."""
    code, lanes, width = build.ir, 64 // size, kind.count
    if mask is not None:
        indices = code.select(mask, indices, build.splat(indices, width))
    low, high = (
        build.call(f"llvm.vector.reduce.{end}.{suffix(indices.type)}", INT32, indices)
        for end in ("smin", "smax")
    )
    reach = code.zext(code.sub(high, low), WORD)
    result = build.variable(ir.Constant(kind, None))
    with code.if_else(build.less(reach, 4 * lanes), likely=True) as (is_near, is_far):
        with is_near:
            whole = ir.VectorType(ir.IntType(8 * size), lanes)
            bits = code.trunc(code.sub(code.shl(WORD(2), reach), WORD(1)), ir.IntType(4 * lanes))
            first = build.advance(start, code.sext(low, WORD), size)
            for distance in AHEAD_BYTES:
                build.prefetch(build.add(first, distance))
            around = build.load(
                first,
                ir.VectorType(whole.element, 4 * lanes),
                code.bitcast(bits, ir.VectorType(BIT, 4 * lanes)),
            )
            a, b, c, d = (
                build.shuffle(around, around, range(at, at + lanes))
                for at in range(0, 4 * lanes, lanes)
            )
            picks = code.sub(indices, build.splat(low, width))
            picks = code.zext(build.shuffle(picks, picks, [i % width for i in range(lanes)]), whole)
            name = f"llvm.x86.avx512.vpermi2var.{'d' if size == 4 else 'q'}.512"
            values = code.select(
                code.icmp_signed("<", picks, build.splat(whole.element(2 * lanes), lanes)),
                build.call(name, whole, a, picks, b),
                build.call(name, whole, c, picks, d),
            )
            code.store(code.bitcast(build.shuffle(values, values, range(width)), kind), result)
        with is_far:
            code.store(gather(), result)
    return code.load(result)


load = _shuffled if target.VECTOR_BYTES == 64 else _in_order
