"""A merge sort of rows, in which each item finds its own place by searching the runs beside it.

An item is a key and its position in the row, held as the parts of a complex128's bits. No two items
are equal, so the sort is stable.
"""

import functools

from nbgrad.core.dtypes import complex128, int64
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels import loop as loops
from nbgrad.kernels.cuda.frame import Frame, Geometry, ceil_div, smaller
from nbgrad.kernels.cuda.schedule import Plan, Step
from nbgrad.kernels.dims import Dim
from nbgrad.kernels.expr import Expr, select
from nbgrad.kernels.loop import NUMBER, RESULT, TENSOR, Body, Loop, Operand
from nbgrad.kernels.values import Complex, ordered_bits

ITEM = complex128


@functools.cache
def _itemising(dtype: DType) -> Body:
    fields = ordered_bits(loops.read(0, dtype)).cast(int64), loops.read_position(2)
    return Body(loops.write(1, Complex(*(each.bitcast() for each in fields)), ITEM))


def itemise(dtype: DType, rows: int, length: int) -> Loop:
    operands = [Operand(TENSOR, at, kind, (length, 1)) for at, kind in ((0, dtype), (RESULT, ITEM))]
    return Loop(_itemising(dtype), (rows, length), [*operands, loops.position((0, 1))])


def positions(count: int) -> Loop:
    operands = [Operand(TENSOR, 0, int64, (2,), offset=1), Operand(TENSOR, RESULT, int64, (1,))]
    return Loop(loops.copying(int64), (count,), operands)


def merge(frame: Frame) -> None:
    """Merge sorted runs, several at a time. The two numbers are powers of two, as logarithms."""
    program, length, index = frame.program, frame.count(0), frame.kernel.index_dtype
    run_bits, ways_bits = (frame.value(loops.read(i, int64)).cast(index) for i in (2, 3))
    first, stride = frame.block * program.threads + frame.thread, frame.blocks * program.threads
    with program.counting(first, frame.count(0, 1), stride) as flat:
        site = frame.unraveller([0, 1])(flat)

        def item_at(place: Expr) -> tuple[Expr, ...]:
            return tuple(program.load(frame.address(0, {**site, 0: place}), int64, 2))

        key, position = item_at(site[0])
        run, group = ((frame.zero + 1) << bits for bits in (run_bits, run_bits + ways_bits))
        start, own = site[0] & -group, site[0] & -run
        place = program.variable([start + site[0] - own])
        stop = start + smaller(length - start, group)
        with program.counting(start, stop, run) as other, program.when(other != own):
            bounds = program.variable([other, other + smaller(stop - other, run)])
            with program.repeat(lambda: Expr.__lt__(*bounds.get())):
                low, high = bounds.get()
                middle = low + (high - low >> 1)
                found, where = item_at(middle)
                is_before = (found < key) | (found == key) & (where < position)
                bounds.set([select(is_before, middle + 1, low), select(is_before, high, middle)])
            place.set([place.get()[0] + bounds.get()[0] - other])
        program.store(frame.address(1, {**site, 0: place.get()[0]}), [key, position])


def merging(rows: int, length: int, geometry: Geometry) -> Step:
    operands = [Operand(TENSOR, at, ITEM, (length, 1)) for at in (0, RESULT)]
    operands += [Operand(NUMBER, at, int64, (0, 0)) for at in (1, 2)]
    dims = [Dim(length, (1, 1, 0, 0)), Dim(rows, (length, length, 0, 0))]
    plan = Plan(Loop(loops.copying(ITEM), (rows, length), operands), geometry, dims)
    return plan.step(plan.kernel(merge), ceil_div(rows * length, geometry.threads))


def passes(length: int) -> list[tuple[int, int]]:
    """The numbers for each launch of `merge`. Short runs are cheap to search: many go at once."""
    needed, bits, found = (length - 1).bit_length(), 0, []
    while bits < needed:
        found.append((bits, min(needed - bits, 2 if bits else 5)))
        bits += found[-1][1]
    return found
