"""Where a sparse tensor's entries are, in one form for all five layouts.

The dense tensor is cut into a grid of cells, each a block (or one element) with any dense
dimensions. An entry's key is its cell's flat position. CSC and BSC number the grid column by
column, so every compressed tensor has ascending keys, and its index arrays follow from them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad.core import formats
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import int64
from nbgrad.core.layout import Shape
from nbgrad.ops.creation import arange
from nbgrad.ops.joining import cat
from nbgrad.primitives.rows import argsort_rows

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

BY_ROWS = (formats.sparse_csr, formats.sparse_bsr)
BY_COLUMNS = (formats.sparse_csc, formats.sparse_bsc)
COMPRESSED = BY_ROWS + BY_COLUMNS
BLOCKED = (formats.sparse_bsr, formats.sparse_bsc)


def index_names(layout: formats.layout) -> tuple[str, ...]:
    if layout in BY_ROWS:
        return "crow_indices", "col_indices"
    return ("ccol_indices", "row_indices") if layout in BY_COLUMNS else ("indices",)


class Format(NamedTuple):
    """How a shape is cut into cells. The fields are the keywords of `Tensor.to_sparse`."""

    layout: formats.layout
    blocksize: tuple[int, ...]  # empty unless the layout has blocks
    dense_dim: int

    def check(self, shape: Shape) -> None:
        least = 2 if self.layout in COMPRESSED else 0
        if not 0 <= self.dense_dim <= len(shape) - least:
            raise RuntimeError(
                f"{self.layout} cannot hold a tensor of shape {list(shape)} with dense_dim="
                f"{self.dense_dim}: it needs at least {least} sparse dimensions"
            )
        if len(self.blocksize) != (2 if self.layout in BLOCKED else 0):
            wanted = "a blocksize of two numbers" if self.layout in BLOCKED else "no blocksize"
            raise RuntimeError(f"{self.layout} takes {wanted}, but got {self.blocksize}")
        matrix = self.split(shape)[0][-2:]
        if any(block < 1 or size % block for size, block in zip(matrix, self.blocksize)):
            raise RuntimeError(
                f"the sparse size {matrix} must be divisible by a positive blocksize, but got "
                f"{self.blocksize}"
            )

    def split(self, shape: Shape) -> tuple[Shape, Shape]:
        """The indexed dimensions and the dense ones."""
        count = len(shape) - self.dense_dim
        return shape[:count], shape[count:]

    def ordered(self, per_dim: Sequence[Any]) -> tuple[Any, ...]:
        """From the tensor's order of indexed dimensions to the grid's, or back."""
        return (*per_dim[:-2], *per_dim[:-3:-1]) if self.layout in BY_COLUMNS else tuple(per_dim)

    def grid(self, shape: Shape) -> Shape:
        sizes = self.split(shape)[0]
        if self.blocksize:
            sizes = (*sizes[:-2], *(n // block for n, block in zip(sizes[-2:], self.blocksize)))
        return self.ordered(sizes)

    def cell(self, shape: Shape) -> Shape:
        return self.blocksize + self.split(shape)[1]

    def tiled(self, dense: Tensor) -> Tensor:
        """A contiguous tensor viewed with the grid's dimensions, then the cell's."""
        shape = dense._spec.shape
        at = len(shape) - self.dense_dim - 2
        if self.blocksize:
            (rows, columns), (height, width) = shape[at : at + 2], self.blocksize
            tiles = (rows // height, height, columns // width, width)
            dense = dense.reshape(shape[:at] + tiles + shape[at + 2 :]).transpose(at + 1, at + 2)
        return dense.transpose(at, at + 1) if self.layout in BY_COLUMNS else dense

    def cells(self, dense: Tensor) -> Tensor:
        """A dense tensor's cells, by key."""
        shape = dense._spec.shape
        return self.tiled(dense).reshape(math.prod(self.grid(shape)), *self.cell(shape))


class Pattern(NamedTuple):
    """Nothing writes to ``keys``, so tensors can share a pattern and it stays valid."""

    format: Format
    shape: Shape
    keys: Tensor
    is_coalesced: bool = True  # the keys ascend strictly
    index_dtype: DType = int64

    @property
    def grid(self) -> Shape:
        return self.format.grid(self.shape)

    @property
    def cell(self) -> Shape:
        return self.format.cell(self.shape)

    @property
    def batch(self) -> Shape:
        return self.grid[:-2] if self.format.layout in COMPRESSED else ()

    def coordinates(self) -> list[Tensor]:
        """The entries' positions along each dimension of the grid."""
        grid = [max(size, 1) for size in self.grid]
        return [self.keys // math.prod(grid[at + 1 :]) % size for at, size in enumerate(grid)]

    def counts(self, depth: int) -> Tensor:
        """The number of entries under each position in the grid's first ``depth`` dimensions."""
        outer, inner = self.grid[:depth], max(math.prod(self.grid[depth:]), 1)
        zeros = self.keys.new_zeros(math.prod(outer))
        ones = self.keys.new_ones(len(self.keys))
        return zeros.index_add(0, self.keys // inner, ones).reshape(outer)

    def nnz(self) -> int:
        """The number of entries in each matrix of a batch."""
        nnz = len(self.keys) // max(math.prod(self.batch), 1)
        if self.batch and not self.keys.is_meta:
            counts = self.counts(len(self.batch))
            if (counts != nnz).any():
                raise RuntimeError(
                    "Expect the same number of specified elements per batch, but the counts run "
                    f"from {counts.min().item()} to {counts.max().item()}: use the COO layout"
                )
        return nnz

    def index_arrays(self) -> tuple[Tensor, ...]:
        """New tensors, in the order of `index_names`."""
        if self.format.layout not in COMPRESSED:
            rows = [each[None] for each in self.coordinates()]
            return (cat([self.keys.new_empty(0, len(self.keys)), *rows]),)
        ends = self.counts(len(self.batch) + 1).cumsum(-1)
        compressed = cat([ends.new_zeros(*self.batch, 1), ends], -1)
        plain = self.coordinates()[-1].reshape(*self.batch, self.nnz())
        return compressed.to(self.index_dtype), plain.to(self.index_dtype)


def keys_of(coordinates: Sequence[Tensor], grid: Shape, zeros: Tensor) -> Tensor:
    """Flat positions in a grid. ``zeros`` has their shape, which a 0-dim grid cannot tell."""
    keys = zeros
    for coordinate, size in zip(coordinates, grid):
        keys = keys * size + coordinate
    return keys.reshape(keys.numel())


def unique(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys in order, and the place of each given key among them."""
    if not len(keys):
        return keys, keys
    order = argsort_rows(keys)
    ascending = keys[order]
    is_first = ascending != cat([ascending[:1] - 1, ascending[:-1]])
    places = keys.new_empty(len(keys))
    places[order] = is_first.cumsum(0) - 1
    return ascending[is_first], places


def summed(values: Tensor, places: Tensor, length: int) -> Tensor:
    """``length`` cells, each the sum of the values that have its place."""
    return values.new_zeros(length, *values.shape[1:]).index_add(0, places, values)


def recast(pattern: Pattern, values: Tensor, format: Format) -> tuple[Pattern, Tensor]:
    """The same entries, coalesced, in a format with the same dense dimensions."""
    old, shape, where = pattern.format, pattern.shape, values.device
    dense, area = old.split(shape)[1], math.prod(format.blocksize)
    # Take the old blocks apart, into arrays that broadcast to (entry, row, column).
    height, width = old.blocksize or (1, 1)
    within = zeros = pattern.keys.new_zeros(len(values), height, width)
    at = [each[:, None, None] for each in old.ordered(pattern.coordinates())]
    if old.blocksize:
        at[-2] = at[-2] * height + arange(height, device=where)[:, None]
        at[-1] = at[-1] * width + arange(width, device=where)
    if format.blocksize:
        height, width = format.blocksize
        within = zeros + at[-2] % height * width + at[-1] % width
        at[-2:] = at[-2] // height, at[-1] // width
    keys, places = unique(keys_of(format.ordered(at), format.grid(shape), zeros))
    elements = values.reshape(len(places), *dense)
    cells = summed(elements, places * area + within.flatten(), len(keys) * area)
    return Pattern(format, shape, keys), cells.reshape(len(keys), *format.cell(shape))
