"""Kernels for loops with no fold."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from nbgrad.core.dtypes import int32, int64
from nbgrad.kernels.cuda.elements import Elements
from nbgrad.kernels.cuda.frame import Frame, Kernel, Site, ceil_div, smaller
from nbgrad.kernels.expr import Expr, constant, select

_ROWS_AT_ONCE = 8  # of a tile, per thread


def sweep(
    frame: Frame,
    dims: Sequence[int],
    rank: Expr,
    team: Expr,
    visit: Callable[[Elements], None],
    at: Site | None = None,
    vectored: Iterable[int] | None = None,
) -> None:
    """Visit a thread's share of the elements along ``dims``, when ``team`` threads take turns.

    The operands that are accessed as vectors are ``vectored``, by default all that can be.
    """
    program, kernel = frame.program, frame.kernel
    width, depth = kernel.width, kernel.depth
    count, unravel = frame.count(*dims), frame.unraveller(dims)

    def elements(indices: Iterable[Expr], width: int) -> Elements:
        return Elements(frame, [{**(at or {}), **unravel(i * width)} for i in indices], width)

    vectors, counter = count, program.variable([rank])
    if width > 1:  # only a launch knows the addresses, so only it can tell if vectors will do
        spills = [
            frame.start(i) & kernel.itemsizes[i] * width - 1
            for i in (range(len(kernel.itemsizes)) if vectored is None else vectored)
            if kernel.itemsizes[i] and kernel.steps[0][i] == 1
        ]
        is_aligned = functools.reduce(operator.or_, spills, constant(0, int64)) == 0
        vectors = select(is_aligned, count >> width.bit_length() - 1, 0)
    if depth > 1:
        with program.counting(counter, vectors - (depth - 1) * team, depth * team) as first:
            visit(elements([first + k * team for k in range(depth)], width))
    with program.counting(counter, vectors, team) as index:
        visit(elements([index], width))
    if width > 1:
        with program.counting(vectors * width + rank, count, team) as index:
            visit(elements([index], 1))


def map_elements(frame: Frame) -> None:
    threads, dims = frame.program.threads, range(len(frame.kernel.steps))
    sweep(frame, dims, frame.block * threads + frame.thread, frame.blocks * threads, Elements.store)


def map_in_order(frame: Frame) -> None:
    """One thread does it all, for a scatter that no atomic operation covers."""
    with frame.program.when(frame.thread == 0):
        sweep(frame, range(len(frame.kernel.steps)), frame.zero, frame.zero + 1, Elements.store)


def tile_side(kernel: Kernel) -> int:
    staged_bytes = sum(kernel.itemsizes[operand] for operand in kernel.special)
    return kernel.geometry.tile // (1 if staged_bytes <= 4 else 2)


def map_tiles(frame: Frame) -> None:
    """The special operands run along the second dimension. They are turned in shared memory."""
    program, kernel = frame.program, frame.kernel
    side, dims = tile_side(kernel), range(len(kernel.steps))
    x, y = frame.thread & side - 1, frame.thread >> side.bit_length() - 1
    ys = [y + k for k in range(0, side, program.threads // side)]
    batches = [ys[k : k + _ROWS_AT_ONCE] for k in range(0, len(ys), _ROWS_AT_ONCE)]
    places = {
        node.detail[0]: node
        for node in kernel.body.nodes
        if node.op == "load" and node.detail[0] in kernel.special
    }
    pitch = side + 1  # odd, so that a column does not fall in one bank
    buffers = {i: program.shared(side * pitch * kernel.itemsizes[i]) for i in places}

    def staged(operand: int, column: Expr, row: Expr) -> Expr:
        return buffers[operand] + (column * pitch + row).cast(int32) * kernel.itemsizes[operand]

    unravel = frame.unraveller(dims, {0: side, 1: side})
    columns = frame.count(0)
    rows = frame.count(1)
    tiles = frame.number(
        lambda job: (
            ceil_div(job.dims[0].size, side)
            * ceil_div(job.dims[1].size, side)
            * job.count(dims[2:])
        )
    )
    with program.counting(frame.block, tiles, frame.blocks) as tile:
        corner = unravel(tile)
        left, top = corner[0] * side, corner[1] * side

        def site(column: Expr, row: Expr) -> Site:
            """Past an edge, the last element is read again."""
            return {
                **corner,
                0: smaller(left + column, columns - 1),
                1: smaller(top + row, rows - 1),
            }

        for batch in batches:
            across = Elements(frame, [site(each, x) for each in batch])
            for operand, values in [(i, across.read(place)) for i, place in places.items()]:
                for each, parts in zip(batch, values):
                    program.store(staged(operand, each, x), parts)
        program.barrier()
        for batch in batches:
            elements = Elements(frame, [site(x, each) for each in batch])
            for i, place in places.items():
                count = kernel.itemsizes[i] // place.dtype.itemsize
                elements.loaded[i,] = [
                    program.load(staged(i, x, each), place.dtype, count) for each in batch
                ]
            elements.store([(left + x < columns) & (top + each < rows) for each in batch])
        program.barrier()
