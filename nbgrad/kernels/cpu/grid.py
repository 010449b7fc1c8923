"""Cut a loop into tiles, and write the table from which `driver` runs them."""

import math
from array import array
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.cpu import pool
from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.loop import Operand

# Estimated single-thread times. docs/performance.md says how they were measured.
THREADED_ABOVE_NS = 3_000
STEALING_ABOVE_NS = 100_000
RELEASE_GIL_ABOVE_NS = 50_000


class Axis(NamedTuple):
    """A loop dimension, cut every ``tile`` elements.

    ``strides`` are each operand's, in bytes per element. ``tile_strides`` override the distance
    from one tile to the next.
    """

    size: int
    strides: tuple[int, ...]
    tile: int = 1
    tile_strides: tuple[int, ...] | None = None

    @property
    def tiles(self) -> int:
        return -(-self.size // self.tile)

    @property
    def last(self) -> int:
        return self.size - (self.tiles - 1) * self.tile


class Grid(NamedTuple):
    table: array[int]
    nanoseconds: float  # on the host, by estimate


class Stage(NamedTuple):
    """A grid and its operands. If ``scratch`` is set, its result is that many partial results,
    which the later stages receive as one more argument."""

    grid: Grid
    operands: Sequence[Operand]
    used: Collection[int]  # operands
    written: Collection[int]
    scratch: tuple[int, DType] | None = None
    context: Any = None  # what its launch is called through, to hold something meanwhile


def make_grid(
    kernel: int,
    axes: Sequence[Axis],
    column_dim: int,
    row_dim: int,
    nanoseconds: float,
    *,
    independent: bool = True,
    parameters: Sequence[int] = (),
) -> Grid:
    """``axes`` go from the fastest to the slowest. The kernel covers the two that are named."""
    columns, rows = axes[column_dim], axes[row_dim]
    tiles = math.prod(axis.tiles for axis in axes)
    parts = 0
    if independent and tiles > 1 and nanoseconds > THREADED_ABOVE_NS:
        parts = t.MAX_PARTS_PER_THREAD if nanoseconds > STEALING_ABOVE_NS else 1
        pool.prepare()
    table = [kernel, len(columns.strides), len(axes), tiles, parts]
    table += [column_dim, columns.tile, columns.last, row_dim, rows.tile, rows.last]
    for axis in axes:
        steps = axis.tile_strides or [stride * axis.tile for stride in axis.strides]
        table += [axis.tiles, *(steps if axis.tiles > 1 else [0] * len(steps))]
    table += [*columns.strides, *rows.strides, *parameters]
    return Grid(array("q", table), nanoseconds)


def single_call(kernel: int, operands: int, parameters: Sequence[int], nanoseconds: float) -> Grid:
    """A grid of one tile, whose rows say how many strides come before the parameters."""
    whole = Axis(operands or 1, (0,) * operands, tile=operands or 1)
    return make_grid(kernel, [whole], 0, 0, nanoseconds, parameters=parameters)


def empty_grid() -> Grid:
    return Grid(array("q", [0] * (t.GRID_HEADER + 1)), 0)


def even_tile(size: int, pieces: float, multiple: int = 1) -> int:
    """The tile, a multiple of ``multiple``, that cuts ``size`` into about ``pieces``."""
    return max(1, math.ceil(size / max(1, math.ceil(pieces)) / multiple)) * multiple


def wanted_tiles(nanoseconds: float) -> int:
    """Enough tiles for any pool, by a rule that ignores the pool so that results do too."""
    return 1 << min(8, int(nanoseconds // THREADED_ABOVE_NS).bit_length())
