"""A tiled matrix product, for what cuBLAS does not take: integers, and tiny or oddly laid out ones.

The dimensions are the columns, the rows, the depth, and then the batch.
"""

import functools
import math
import operator

from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import int32
from nbgrad.kernels import loop as loops
from nbgrad.kernels.cuda.elements import Elements
from nbgrad.kernels.cuda.frame import Frame, Geometry, ceil_div, smaller
from nbgrad.kernels.cuda.schedule import Plan, Step
from nbgrad.kernels.dims import Dim
from nbgrad.kernels.expr import Expr, select
from nbgrad.kernels.loop import Body, Loop, Operand
from nbgrad.kernels.values import from_parts, parts

COLUMNS, ROWS, DEPTH = range(3)


def _tile_shape(threads: int) -> tuple[int, int]:
    """Columns and rows. A thread has one element of the result."""
    rows = 1 << (threads.bit_length() - 1) // 2
    return threads // rows, rows


@functools.cache
def _body(dtype: DType) -> Body:
    fold = loops.fold(loops.read(0, dtype) * loops.read(1, dtype), 0, operator.add)
    return Body(loops.write(2, loops.accumulated(fold.dtype), dtype), (fold,))


def _nest(dtype: DType, frame: Frame) -> None:
    program, fold = frame.program, frame.kernel.body.fold
    assert fold is not None
    width, height = _tile_shape(program.threads)
    x, y = frame.thread & width - 1, frame.thread >> width.bit_length() - 1
    dims = [COLUMNS, ROWS, *range(DEPTH + 1, len(frame.kernel.steps))]
    columns, rows, depth = frame.count(COLUMNS), frame.count(ROWS), frame.count(DEPTH)
    size, count = fold.dtype.itemsize, len(fold.terms)
    lefts, rights = (program.shared(program.threads * size) for _ in range(2))

    def staged(buffer: int, row: Expr, column: Expr) -> Expr:
        return buffer + (row * width + column).cast(int32) * size

    tiles = frame.number(
        lambda job: (
            ceil_div(job.count([COLUMNS]), width)
            * ceil_div(job.count([ROWS]), height)
            * job.count(dims[2:])
        )
    )
    with program.counting(frame.block, tiles, frame.blocks) as tile:
        corner = frame.unraveller(dims, {COLUMNS: width, ROWS: height})(tile)
        column, row = corner[COLUMNS] * width + x, corner[ROWS] * height + y
        site = {**corner, COLUMNS: smaller(column, columns - 1), ROWS: smaller(row, rows - 1)}
        total = program.variable(fold.identity)
        with program.counting(frame.zero, depth, height) as done:
            for operand, buffer, k in ((0, lefts, done + x), (1, rights, done + y)):
                at = Elements(frame, [{**site, DEPTH: smaller(k, depth - 1)}])
                (factor,) = at.computed(parts(loops.read(operand, dtype)))
                program.store(staged(buffer, y, x), [select(k < depth, each, 0) for each in factor])
            program.barrier()
            terms = []
            for step in (frame.zero + k for k in range(height)):
                places = staged(lefts, y, step), staged(rights, step, x)
                left, right = (
                    from_parts(program.load(at, fold.dtype.to_real(), count)) for at in places
                )
                terms.append(left * right)
            total.set(parts(from_parts(total.get()) + functools.reduce(operator.add, terms)))
            program.barrier()
        result = Elements(frame, [site])
        result.totals = [total.get()]
        result.store([(column < columns) & (row < rows)])


@functools.cache
def _nest_for(dtype: DType):  # type: ignore[no-untyped-def]
    def multiply(frame: Frame) -> None:
        _nest(dtype, frame)

    return multiply


def tiled(shape: tuple[int, ...], operands: list[Operand], geometry: Geometry) -> Step:
    """``shape`` is a `Product`'s: the batch, then rows, columns and depth."""
    dtype = operands[2].dtype
    *batch, rows, columns, depth = (
        Dim(size, strides) for size, strides in zip(shape, zip(*(o.strides for o in operands)))
    )
    plan = Plan(Loop(_body(dtype), shape, operands), geometry, [columns, rows, depth, *batch[::-1]])
    width, height = _tile_shape(geometry.threads)
    tiles = ceil_div(columns.size, width) * ceil_div(rows.size, height) * math.prod(shape[:-3])
    return plan.step(plan.kernel(_nest_for(dtype)), tiles)
