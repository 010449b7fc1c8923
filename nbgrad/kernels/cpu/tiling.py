"""What a kernel of `contraction` is specialised on, which is known without importing Numba."""

from typing import NamedTuple

from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.cpu import target

OPERANDS = 5  # left, right and result, then the numbers of the tile's first row and first level
RANK = 4  # the most dimensions that the rows, or the depth, run over
MOST_ROWS = 288  # in a tile
PANEL_BYTES = 32_768  # keeps it in the first-level cache

# The result is contiguous along the columns, or down the rows, or the columns are summed too.
ALONG, ACROSS, SUMMED = "along", "across", "summed"


class Tiling(NamedTuple):
    """A block of the result in registers is ``height`` rows of so many ``vectors``.

    A step is a factor's stride along the columns, in elements, or None to leave that to run time.
    If it ``packs_across``, the right factor is contiguous down the depth.
    """

    dtype: DType
    vectors: int
    height: int
    left_step: int | None
    right_step: int | None
    packs_across: bool
    writing: str

    @property
    def lanes(self) -> int:
        return target.VECTOR_BYTES // self.dtype.itemsize

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def panel_depth(self) -> int:
        return min(256, PANEL_BYTES // (self.vectors * target.VECTOR_BYTES))
