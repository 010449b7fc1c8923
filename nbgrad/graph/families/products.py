"""The matmul family: a sum of products over a loop, which a back end may run as matrices."""

import functools
import operator
from collections.abc import Sequence

from nbgrad.backends.base import Call, Launch, Product
from nbgrad.backends.gemm import Dim, joined
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.layout import Shape
from nbgrad.core.spec import Spec
from nbgrad.graph.base import make
from nbgrad.graph.capture import gated
from nbgrad.graph.widening import Recipe, recipes
from nbgrad.kernels import loop as loops
from nbgrad.kernels.loop import Body, Loop, Operand


@functools.cache
def products(dtype: DType, summed: bool) -> Body:
    product = loops.read(0, dtype) * loops.read(1, dtype)
    if not summed:
        return Body(loops.write(2, product, dtype))
    fold = loops.fold(product, 0, operator.add)
    return Body(loops.write(2, loops.accumulated(fold.dtype), dtype), (fold,))


def _merged(dims: list[Dim]) -> list[Dim]:
    return joined(sorted(dims, key=lambda dim: (dim[3], dim[1], dim[2]), reverse=True))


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

    def build(shape: Shape, operands: Sequence[Operand], result: Spec) -> Launch | None:
        _, rows, columns, depth = _classify(shape, operands)
        product = None
        if rows and columns and depth and 0 not in shape:
            product = _as_matrices(shape, operands)
            if product is None and not at_any_speed:
                return None
        summed = tuple(dim for dim, stride in enumerate(operands[2].strides) if not stride)
        body = products(result.dtype, summed=bool(depth) or 0 in shape)
        call = Call(argument_count, make(result, None), device=result.device)
        return gated(Loop(body, shape, operands, summed if body.fold else ()), call, product)

    launch = build(shape, operands, result)
    if launch is not None:
        recipes[launch] = Recipe(build, shape, operands, result)
    return launch


def _as_matrices(shape: Shape, operands: Sequence[Operand]) -> Product | None:
    left, right, result = operands
    for factors in ((left, right), (right, left)):  # the second makes the result's transpose
        batch, rows, columns, depth = _classify(shape, (*factors, result))
        if rows and columns and len(depth) == 1 and columns[-1][3] == 1:
            sizes, *strides = zip(*batch, *rows[:-1], *columns[:-1], rows[-1], columns[-1], *depth)
            return Product(
                sizes, *(o._replace(strides=s) for o, s in zip((*factors, result), strides))
            )
    return None
