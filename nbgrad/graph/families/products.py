"""The matmul family: a sum of products over a loop, which a back end may run as matrices."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from nbgrad.backends import backend_of
from nbgrad.backends.base import Call, Launch, Product
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.layout import Shape
from nbgrad.core.spec import Spec
from nbgrad.graph.base import make
from nbgrad.graph.instance import compile_loop
from nbgrad.kernels import loop as loops
from nbgrad.kernels.loop import Body, Loop, Operand

# A loop dimension: its size, then its strides in the left and right factors and in the result.
Dim = tuple[int, int, int, int]


@functools.cache
def _sum_of_products(dtype: DType) -> Body:
    fold = loops.fold(loops.read(0, dtype) * loops.read(1, dtype), 0, operator.add)
    return Body(loops.write(2, loops.accumulated(fold.dtype), dtype), fold)


def _merged(dims: list[Dim]) -> list[Dim]:
    """Join the dimensions that every operand steps through evenly. The innermost comes last."""
    merged: list[Dim] = []
    for dim in sorted(dims, key=lambda dim: (dim[3], dim[1], dim[2]), reverse=True):
        if merged and all(outer == inner * dim[0] for outer, inner in zip(merged[-1][1:], dim[1:])):
            dim = (merged.pop()[0] * dim[0], *dim[1:])
        merged.append(dim)
    return merged


def _classify(shape: Shape, operands: Sequence[Operand]) -> tuple[list[Dim], ...]:
    """The batch, row, column and depth dimensions."""
    groups: tuple[list[Dim], ...] = [], [], [], []
    for dim in zip(shape, *(operand.strides for operand in operands)):
        size, left, right, result = dim
        if size != 1:
            is_column = not left and (right or result == 1)
            groups[3 if not result else 2 if is_column else 0 if right else 1].append(dim)
    return tuple(map(_merged, groups))


def contraction(
    shape: Shape,
    operands: Sequence[Operand],
    argument_count: int,
    result: Spec,
    *,
    at_any_speed: bool,
) -> Launch | None:
    """A launch that sums left times right over the dimensions where the result has no stride.

    Unless ``at_any_speed``, it is None for matrices that could only be multiplied as a reduction.
    """
    left, right, target = operands
    batch, rows, columns, depth = _classify(shape, operands)
    if rows and columns and 0 not in shape:
        if rows[-1][3] == 1:  # the result is contiguous down its columns, so make its transpose
            left, right = right, left
            batch, rows, columns, depth = _classify(shape, (left, right, target))
        if rows and columns and len(depth) <= 1 and columns[-1][3] == 1:
            dims = [
                *batch,
                *rows[:-1],
                *columns[:-1],
                rows[-1],
                columns[-1],
                *(depth or [(1, 0, 0, 0)]),
            ]
            sizes, *strides = zip(*dims)
            product = Product(
                sizes, *(o._replace(strides=s) for o, s in zip((left, right, target), strides))
            )
            call = Call(argument_count, make(result, None))
            if launch := backend_of(result.device).compile_product(product, call):
                return launch
        if not at_any_speed:
            return None
    summed = tuple(dim for dim, stride in enumerate(target.strides) if not stride)
    loop = Loop(_sum_of_products(result.dtype), shape, operands, summed)
    return compile_loop(loop, argument_count, result)
