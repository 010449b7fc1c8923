"""Joining, splitting and rearranging."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.core import layout
from nbgrad.core.dtypes import int32, int64
from nbgrad.core.layout import as_int, as_ints, wrap_dim
from nbgrad.fusion.recurring import recurring
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.families.views import view_of
from nbgrad.graph.naming import named
from nbgrad.graph.out import deliver
from nbgrad.ops import views
from nbgrad.ops.creation import arange, ones, shape_argument
from nbgrad.primitives import copies, logic
from nbgrad.primitives.views import SELECT, WHOLE, index

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def check_list(tensors: Any, function: str, error: type[Exception]) -> None:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(
            f"{function}(): argument 'tensors' must be a list or tuple of Tensors, not "
            f"{type(tensors).__name__}"
        )
    if not tensors:
        raise error(f"{function}(): expected a non-empty list of Tensors")


def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Join tensors along an existing dimension."""
    check_list(tensors, "cat", ValueError)
    result = copies.cat.call(tensors, dim)
    return result if out is None else deliver("cat", result, out, tensors, casts=True)


def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    check_list(tensors, "stack", RuntimeError)
    result = copies.stack.call(tensors, dim)
    return result if out is None else deliver("stack", result, out, tensors, casts=True)


def check_piece_count(count: int) -> None:
    """Empty pieces need no storage, so nothing else would stop so many until memory ran out."""
    if count >= 2**31:
        raise RuntimeError(f"a tensor can be cut into fewer than 2^31 pieces, but not {count}")


def split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive pieces: of the listed sizes, or of one size until the last."""
    check_tensor(tensor, "split", "tensor")
    if tensor._spec.ndim == 0:
        raise RuntimeError("split expects at least a 1-dimensional tensor")
    dim = wrap_dim(dim, tensor._spec.ndim)
    length, sizes = tensor._spec.shape[dim], as_ints(split_size_or_sections, "split size")
    if not isinstance(split_size_or_sections, (list, tuple)):
        if sizes[0] < (1 if length else 0):
            raise RuntimeError(
                f"split size must be positive for a dimension of size {length}, got {sizes[0]}"
            )
        check_piece_count(length // (sizes[0] or 1))
        sizes = tuple(
            min(sizes[0], length - start) for start in range(0, length or 1, sizes[0] or 1)
        )
    if sum(sizes) != length or min(sizes, default=0) < 0:
        raise RuntimeError(
            f"split_with_sizes expects non-negative sizes that sum exactly to {length} "
            f"(the size of dimension {dim}), but got {list(sizes)}"
        )
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    if not tensor._spec.flags:
        spec, step, distinct = tensor._spec, tensor._spec.strides[dim], set(sizes)
        specs = {
            n: spec.viewed(layout.replaced(spec.shape, dim, n), spec.strides) for n in distinct
        }
        return tuple([view_of(tensor, specs[b - a], tensor._offset + a * step) for a, b in bounds])
    return tuple([views.sliced(tensor, dim, start, stop) for start, stop in bounds])


def split_method(self: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    return split(self, split_size, dim)


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """`split` into at most ``chunks`` pieces."""
    check_tensor(input, "chunk")
    if input._spec.ndim == 0 or as_int(chunks, "chunks") <= 0:
        raise RuntimeError(
            f"chunk expects a tensor with dimensions and chunks > 0, got {input.ndim}D and {chunks}"
        )
    length = input.size(dim)
    if not length:
        check_piece_count(chunks)
    return split(input, -(-length // chunks) if length else [0] * chunks, dim)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Every slice along ``dim``, as views."""
    check_tensor(input, "unbind")
    dim = views.existing_dim(input, dim)
    spec, pattern = input._spec, (*[WHOLE] * dim, SELECT)
    check_piece_count(spec.shape[dim])
    if not spec.flags:
        each = spec.viewed(layout.replaced(spec.shape, dim), layout.replaced(spec.strides, dim))
        start, step = input._offset, spec.strides[dim]
        return tuple([view_of(input, each, start + i * step) for i in range(spec.shape[dim])])
    return tuple([index.call((input, i), *pattern) for i in range(spec.shape[dim])])


@recurring
def repeat(self: Tensor, *counts: Any, repeats: Any = None) -> Tensor:
    """Tile the tensor, so many times along each dimension."""
    times = shape_argument(counts, repeats, "repeat")
    if len(times) < self.ndim or min(times, default=0) < 0:
        raise RuntimeError(
            f"repeat needs a non-negative count for each of {self.ndim} dimensions, got "
            f"{list(times)}"
        )
    shape = (1,) * (len(times) - self.ndim) + self._spec.shape
    spread = [n for pair in zip(times, shape) for n in pair]
    tiles = self.view([n for size in shape for n in (1, size)]).expand(spread)
    return tiles._copy_as(tiles._spec.form).view([a * b for a, b in zip(times, shape)])


def repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeat each slice along ``dim``: all equally often, or as a tensor of counts says."""
    check_tensor(input, "repeat_interleave")
    if repeats is None:
        input, repeats = arange(input.numel(), dtype=input.dtype, device=input.device), input
    if dim is None:
        input, dim = input.reshape(-1), 0
    dim = views.existing_dim(input, dim)
    length = input._spec.shape[dim]
    if isinstance(repeats, AnyTensor) and repeats._spec.shape not in ((), (1,)):
        result = input.index_select(dim, _repeated_positions(repeats, length))
    else:
        count = as_int(repeats, "repeats")
        if count < 0:
            raise RuntimeError(f"repeats can not be negative, but got {count}")
        copies_ = input.unsqueeze(dim + 1).expand(
            layout.replaced(input._spec.shape, dim, length, count)
        )
        result = copies_._copy_as(copies_._spec.form).flatten(dim, dim + 1)
    if output_size is not None and output_size != result.shape[dim]:
        raise RuntimeError(
            f"output_size is {output_size}, but the repeats add up to {result.shape[dim]}"
        )
    return result


def _repeated_positions(counts: Tensor, length: int) -> Tensor:
    if counts.shape != (length,) or counts.dtype not in (int32, int64) or (counts < 0).any():
        raise RuntimeError(
            f"repeats must be {length} non-negative int32 or int64 counts, but got a tensor of "
            f"{counts.dtype} and shape {list(counts.shape)}"
        )
    ends = counts.cumsum(0)
    total = ends[-1].item() if length else 0
    return ends.new_zeros(total + 1).index_add_(0, ends, ends.new_ones(length)).cumsum(0)[:total]


def flip(input: Tensor, *which: Any, dims: Any = None) -> Tensor:
    """A copy with the given dimensions reversed."""
    return copies.flip(input, shape_argument(which, dims, "flip"))


@recurring
def roll(input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    """Shift elements along dimensions, wrapping around.

    With no ``dims``, along the flattened tensor.
    """
    check_tensor(input, "roll")
    shifts, dims = as_ints(shifts, "shifts"), () if dims is None else as_ints(dims, "dims")
    if not shifts or len(shifts) != (len(dims) or 1):
        raise RuntimeError(
            f"shifts and dimensions must align. shifts: {len(shifts)}, dims: {len(dims)}"
        )
    if not dims:
        return roll(input.reshape(-1), shifts, 0).view(input.shape)
    if input._spec.numel == 0:
        return input.clone()
    for shift, dim in zip(shifts, dims):
        dim = views.existing_dim(input, dim)
        length = input._spec.shape[dim]
        cut = -shift % length
        input = cat([views.sliced(input, dim, cut, length), views.sliced(input, dim, 0, cut)], dim)
    return input


def _triangle(
    input: Tensor, diagonal: int, lower: bool, name: str
) -> tuple[Tensor, Tensor, Tensor]:
    check_tensor(input, name)
    if input._spec.ndim < 2:
        raise RuntimeError(
            f"{name}: input tensor must have at least 2 dimensions, got {input.ndim}"
        )
    height, width = input._spec.shape[-2:]
    diagonal = max(-height, min(as_int(diagonal, "diagonal"), width))
    rows = arange(diagonal, diagonal + height, device=input.device).unsqueeze(1)
    columns = arange(width, device=input.device)
    return (input, columns, rows) if lower else (input, rows, columns)


@recurring
def tril(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Each matrix with zeros above the given diagonal."""
    return logic.keep_up_to(*_triangle(input, diagonal, True, "tril"), out=out)


@recurring
def triu(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Each matrix with zeros below the given diagonal."""
    return logic.keep_up_to(*_triangle(input, diagonal, False, "triu"), out=out)


def tril_(self: Tensor, diagonal: int = 0) -> Tensor:
    return logic.keep_up_to.in_place(*_triangle(self, diagonal, True, "tril_"))


def triu_(self: Tensor, diagonal: int = 0) -> Tensor:
    return logic.keep_up_to.in_place(*_triangle(self, diagonal, False, "triu_"))


def _triangle_indices(name: str, keep: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(
        row: int, col: int, offset: int = 0, *, dtype: Any = int64, **options: Any
    ) -> Tensor:
        mask = keep(ones(row, col, dtype=bool, **options), offset)
        return stack(mask.nonzero(as_tuple=True)).to(dtype or int64)

    doc = f"The rows, and below them the columns, of the elements that `{keep.__name__}` keeps."
    return named(function, name, doc)


tril_indices = _triangle_indices("tril_indices", tril)
triu_indices = _triangle_indices("triu_indices", triu)


@recurring
def diag(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """A matrix's diagonal, or the matrix that has a vector as its diagonal."""
    check_tensor(input, "diag")
    if input.ndim == 2:
        return deliver("diag", input.diagonal(diagonal).clone(), out, casts=True)
    if input.ndim != 1:
        raise RuntimeError(f"diag(): Supports 1D or 2D tensors. Got {input.ndim}D")
    size = len(input) + abs(as_int(diagonal, "diagonal"))
    matrix = input.new_zeros(size, size)
    matrix.diagonal(diagonal).copy_(input)
    return deliver("diag", matrix, out, casts=True)


@recurring
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Coordinate grids over vectors. ``indexing`` is "ij", the default, or "xy"."""
    vectors = list(
        tensors[0] if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)) else tensors
    )
    check_list(vectors, "meshgrid", RuntimeError)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(
            f'meshgrid: indexing must be one of "xy" or "ij", but received: {indexing}'
        )
    for vector in vectors:
        check_tensor(vector, "meshgrid", "tensors")
        if vector.ndim > 1 or (vector.dtype, vector.device) != (
            vectors[0].dtype,
            vectors[0].device,
        ):
            raise RuntimeError(
                "meshgrid expects 0D or 1D tensors of one dtype and device, but got shape "
                f"{list(vector.shape)} of {vector.dtype} on {vector.device}"
            )
    dims = list(range(len(vectors)))
    if indexing == "xy":
        dims[:2] = dims[1::-1]
    shape = [vectors[dim].numel() for dim in dims]
    return tuple(
        vector.view(layout.replaced([1] * len(dims), dim, shape[dim])).expand(shape)
        for vector, dim in zip(vectors, dims)
    )
