"""Arrange a product over any dimensions for our kernel, by an estimate of each way's cost.

One dimension becomes the columns, which vectors run along. For a convolution that is the channels
where there are enough of them, and otherwise a row of pixels.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nbgrad.backends.base import Product
from nbgrad.backends.gemm import Dim, joined
from nbgrad.core import layout
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels import loop as loops
from nbgrad.kernels.cpu import jit, target
from nbgrad.kernels.cpu.grid import Axis, Stage, even_tile, make_grid, wanted_tiles
from nbgrad.kernels.cpu.schedule import schedule
from nbgrad.kernels.cpu.tiling import ACROSS, ALONG, MOST_ROWS, RANK, SUMMED, Tiling
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Loop, Operand

# Vectors and rows of a block. The tall ones are for the 9 or 27 rows that 3 x 3 taps make.
BLOCKS = ((4, 6), (3, 8), (2, 8), (2, 9), (2, 6), (1, 8), (1, 9))
COMMON_BLOCK = 1, 8
SPECIALISE_ABOVE = 1 << 15  # multiplications; below, it takes kernels that are likely to exist
BALANCED_TILES = 16  # fewer share out unevenly, so the depth is cut as well
SHORTEST_PIECE, FEWEST_ROWS, MOST_COLUMNS = 512, 96, 512
CYCLES_PER_NS = 3.5
# In cycles for each vector: to read it, by its step, and to transpose it.
READING = {0: 0.5, 1: 1.0, 2: 2.5, None: 40.0}
TRANSPOSING = 4.0
ONE: Dim = (1, 0, 0, 0)


class _Way(NamedTuple):
    """Dimensions are listed from the outermost."""

    tiling: Tiling
    factors: tuple[Operand, Operand]
    batch: list[Dim]
    rows: list[Dim]
    column: Dim
    depth: list[Dim]

    @property
    def runs(self) -> tuple[int, int]:
        """How many elements lie end to end: down the right's depth, and down the result's rows."""
        return _run(self.depth, 2), _run(self.rows, 3)

    @property
    def cycles(self) -> float:
        tiling, rows, depth = self.tiling, _count(self.rows), _count(self.depth)
        vectors, height = tiling.vectors, tiling.height
        tiles, chunks = -(-rows // MOST_ROWS), -(-depth // tiling.panel_depth)
        reads = (vectors if tiling.left_step != 0 else 1) * READING[tiling.left_step]
        loading = height * reads + vectors / 2 + 0.5
        level = max(vectors * height / 2, loading) + loading / 8  # loads never quite hide
        panel = -(-rows // height) * (depth * level + chunks * (20 + 2 * vectors * height))

        down_right, down_result = (TRANSPOSING * (n + -n % tiling.lanes) / n for n in self.runs)
        packing = down_right if tiling.packs_across else READING[tiling.right_step]
        panel += tiles * depth * vectors * (packing + 0.5)
        listing = tiles * (150 + 3 * depth) + 3 * rows
        if tiling.writing == ACROSS:
            panel += rows * vectors * down_result + listing
        return _count(self.batch) * (panel * -(-self.column[0] // tiling.width) + listing)


def _count(dims: Sequence[Dim]) -> int:
    return math.prod(dim[0] for dim in dims)


def _run(dims: Sequence[Dim], operand: int) -> int:
    run = 1
    for dim in reversed(dims):
        if dim[operand] != run:
            break
        run *= dim[0]
    return run


def _ways(product: Product) -> Iterator[_Way]:
    result, is_large = product.result, math.prod(product.shape) > SPECIALISE_ABOVE
    blocks = [(v, h) for v, h in BLOCKS if v * h + v < target.VECTOR_REGISTERS]
    for factors in (product[1:3], product[2:0:-1]):
        every: Any = zip(product.shape, *(each.strides for each in (*factors, result)))
        dims = joined(sorted((d for d in every if d[0] > 1), key=lambda d: (-d[3], -abs(d[2]))))
        for at, column in enumerate(dims):
            kept = [dim for dim in (*dims[:at], *dims[at + 1 :]) if dim[3]]
            rows = [dim for dim in kept if not dim[2]][-RANK:]
            depth = [dim for dim in (*dims[:at], *dims[at + 1 :]) if not dim[3]]
            writing = {1: ALONG, 0: SUMMED}.get(column[3], ACROSS)
            if len(depth) > RANK or (writing == ACROSS and not (rows and rows[-1][3] == 1)):
                continue
            left, right = (step if step in READING else None for step in column[1:3])
            across = right is None and min((d[2] for d in depth), default=0) == 1
            depth.sort(key=lambda dim: -abs((not across and dim[1]) or dim[2]))
            batch = [dim for dim in kept if dim not in rows]
            for block in blocks if is_large else [COMMON_BLOCK]:
                tiling = Tiling(result.dtype, *block, left, right, across, writing)
                yield _Way(tiling, factors, batch, rows or [ONE], column, depth or [ONE])


def _tiles(way: _Way, wanted: int) -> tuple[int, int, int]:
    """The rows, columns and depth of each."""
    tiling, rows, columns, depth = way.tiling, _count(way.rows), way.column[0], _count(way.depth)
    down = -(-rows // MOST_ROWS)
    width = tiling.width if tiling.writing == ACROSS else columns
    if tiling.writing == ALONG:
        across = max(columns / MOST_COLUMNS, wanted / down / _count(way.batch))
        width = even_tile(columns, across, tiling.width)
    others = _count(way.batch) * -(-columns // width)
    wanted = min(wanted, BALANCED_TILES)
    # Each piece of the depth costs a pass over the result, and each cut of the rows a packing.
    longest = depth * (columns // tiling.width if tiling.writing == SUMMED else 1)
    most = min(wanted // (others * down), longest // SHORTEST_PIECE, depth)
    pieces = 1 << max(most.bit_length() - 1, 0)
    others *= pieces
    if others * down < wanted:
        down = max(down, min(wanted // others, rows // FEWEST_ROWS))
        down += others * down % 2
    return even_tile(rows, down, tiling.height), width, even_tile(depth, pieces)


def _listed(dims: list[Dim], first: int, second: int, itemsize: int) -> list[int]:
    padded = [*reversed(dims), *[ONE] * (RANK - len(dims))]
    return [n for dim in padded for n in (dim[0], dim[first] * itemsize, dim[second] * itemsize)]


@functools.cache
def _summing(dtype: DType) -> Body:
    return loops.totals([1], [loops.fold(loops.read(0, dtype), 0, operator.add)])


def stages(product: Product, argument_count: int) -> list[Stage]:
    """The result must be dense, and its dtype real and of at least four bytes."""
    way = min(_ways(product), key=lambda way: way.cycles, default=None)
    if way is None:
        return []
    tiling, result, nanoseconds = way.tiling, product.result, way.cycles / CYCLES_PER_NS
    size, depth = result.dtype.itemsize, _count(way.depth)
    height, width, piece = _tiles(way, wanted_tiles(nanoseconds))
    pieces, total = -(-depth // piece), layout.span(product.shape, result.strides)

    def axis(dim: Dim, tile: int = 1) -> Axis:
        return Axis(dim[0], (*(stride * size for stride in dim[1:]), 0, 0), tile)

    def define() -> Any:
        from nbgrad.kernels.cpu import contraction

        return contraction.define(tiling)

    axes = [axis(way.column, width), Axis(_count(way.rows), (0, 0, 0, 1, 0), height)]
    axes += [*map(axis, reversed(way.batch)), Axis(pieces, (0, 0, total * size, 0, piece))]
    chunk = even_tile(piece, piece / tiling.panel_depth)
    parameters = [depth, piece, chunk, *way.runs]
    parameters += _listed(way.rows, 1, 3, size) + _listed(way.depth, 1, 2, size)
    kernel = jit.address(f"contraction {tiling}", define)
    grid = make_grid(kernel, axes, 0, 1, nanoseconds, parameters=parameters)
    counters = [loops.position(())] * 2
    if pieces == 1:
        return [Stage(grid, [*way.factors, result, *counters], range(5), [2])]
    partials = Operand(TENSOR, RESULT, result.dtype, (total, 1))
    operands = [partials._replace(argument=argument_count), result._replace(strides=(0, 1))]
    join = Loop(_summing(result.dtype), (pieces, total), operands, (0,))
    scratch = pieces * total, result.dtype
    return [
        Stage(grid, [*way.factors, partials, *counters], range(5), [2], scratch),
        *schedule(join, argument_count + 1),
    ]
