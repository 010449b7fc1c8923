"""What is checked before a file's sparse tensor is built."""

import math
from collections.abc import Sequence

from nbgrad._tensor import Tensor
from nbgrad.core import formats
from nbgrad.serialization.errors import BadFile, require


class SparseLimit:
    """Building one copies its arrays, and a stride of 0 could make those any size."""

    def __init__(self, file_size: int) -> None:
        self.left = 8 * file_size  # elements; tensors may share their indices

    def charge(self, layout: formats.layout, indices: Sequence[Tensor], values: Tensor) -> None:
        for each in indices if layout is formats.sparse_coo else (*indices, values):
            self.left -= math.prod(size or 1 for size in each.shape)
        require(self.left >= 0, "sparse tensors claim more entries than it holds")


def require_indices(values: Tensor) -> None:
    if values.is_meta:
        raise BadFile("a sparse tensor's indices cannot be checked on meta: load it on the CPU")
