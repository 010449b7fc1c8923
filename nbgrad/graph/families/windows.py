"""Products in which a factor's elements overlap, as the windows of a convolution do."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from nbgrad.backends import backend_of
from nbgrad.backends.base import Call, Launch, Product
from nbgrad.core import layout
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.layout import Shape
from nbgrad.core.spec import Spec, spec_of
from nbgrad.graph.base import allocate, make
from nbgrad.graph.capture import gated
from nbgrad.graph.families.products import contraction, products
from nbgrad.graph.instance import compile_loop
from nbgrad.kernels import loop as loops
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Loop, Operand

MOST_UNFOLDED = 1 << 25  # elements at a time, unless one sample has more


def over_windows(shape: Shape, operands: Sequence[Operand], result: Spec) -> Launch:
    """A launch that sums left times right over the dimensions where the result has no stride.

    The loop's first dimension is the samples.
    """
    summed = tuple(dim for dim, stride in enumerate(operands[2].strides) if not stride)
    is_summed = any(shape[dim] != 1 for dim in summed)
    loop = Loop(products(result.dtype, is_summed), shape, operands, summed if is_summed else ())
    product = None
    if is_summed and 0 not in shape and result.device.type != "meta":
        if backend_of(result.device).multiplies_windows:
            product = Product.unarranged(shape, operands)
        elif all(_groups(shape, operands)[1:]):
            return _by_unfolding(shape, operands, result)
    return gated(loop, Call(2, make(result, None), device=result.device), product)


def _groups(shape: Shape, operands: Sequence[Operand]) -> list[list[int]]:
    """The dimensions of the batch, and those that the right, the left and the result lack."""
    groups: list[list[int]] = [[], [], [], []]
    for dim, (size, *strides) in enumerate(zip(shape, *(each.strides for each in operands))):
        if size != 1:
            groups[(2, 1, 3)[strides.index(0)] if 0 in strides else 0].append(dim)
    return groups


def _by_unfolding(shape: Shape, operands: Sequence[Operand], result: Spec) -> Launch:
    """Copy a few samples at a time into plain matrices, and multiply those."""
    per_sample = max(
        math.prod(size for size, stride in zip(shape[1:], each.strides[1:]) if stride)
        for each in operands
        if each.strides[0]
    )
    step, steps = max(1, MOST_UNFOLDED // per_sample), []
    for first in range(0, shape[0], step):
        moved = [each._replace(offset=each.offset + first * each.strides[0]) for each in operands]
        adds = first > 0 and not operands[2].strides[0]
        steps.append(_unfolded((min(step, shape[0] - first), *shape[1:]), moved, result, adds))

    def multiply(*factors: Any) -> Any:
        out = allocate(result)
        for copy_left, copy_right, times, deliver in steps:
            deliver(times(copy_left(*factors), copy_right(*factors)), out)
        return out

    return multiply


def _unfolded(shape: Shape, operands: Sequence[Operand], result: Spec, adds: bool) -> list[Any]:
    """Launches that copy each factor, multiply the copies, and put that into the result."""
    (batch, rows, columns, depth), dtype = _groups(shape, operands), result.dtype
    # Each group is in the order of its last operand, and the same in both that have it.
    for group, leader in ((rows, 2), (columns, 2), (depth, 0)):
        group.sort(key=[-abs(stride) for stride in operands[leader].strides].__getitem__)
    copies, matrices, specs = [], [], []
    for operand, sides in zip(operands, ((rows, depth), (depth, columns), (rows, columns))):
        nearest = [min((abs(operand.strides[dim]) for dim in side), default=0) for side in sides]
        dims = [*batch, *sides[nearest[0] < nearest[1]], *sides[nearest[0] >= nearest[1]]]
        own = tuple(shape[dim] for dim in dims)
        given = operand._replace(strides=tuple(operand.strides[dim] for dim in dims))
        dense = Operand(TENSOR, RESULT, dtype, layout.contiguous_strides(own))
        copies.append(Loop(loops.copying(dtype), own, [given, dense]))
        matrices.append(dense._replace(strides=layout.strides_in_order(shape, reversed(dims))))
        specs.append(spec_of((math.prod(own),), None, dtype, result.device))
    matrices[:2] = [each._replace(argument=i) for i, each in enumerate(matrices[:2])]
    target, total = copies[2].operands
    body = _adding(dtype) if adds else loops.copying(dtype)
    deliver = Loop(body, copies[2].shape, [total._replace(argument=0), target._replace(argument=1)])
    return [
        *(compile_loop(copy, 2, spec) for copy, spec in zip(copies[:2], specs)),
        contraction(shape, matrices, 2, specs[2], at_any_speed=True),
        gated(deliver, Call(2, None, device=result.device)),
    ]


@functools.cache
def _adding(dtype: DType) -> Body:
    return Body(loops.write(1, loops.read(1, dtype) + loops.read(0, dtype), dtype))
