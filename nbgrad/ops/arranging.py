"""NumPy's conveniences for stacking, splitting, mirroring and building matrices."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.core import layout
from nbgrad.core.dtypes import int64
from nbgrad.core.layout import as_int, as_ints, wrap_dim, wrap_dims
from nbgrad.fusion.recurring import recurring
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.batching import batched_like
from nbgrad.graph.naming import named
from nbgrad.ops.creation import shape_argument
from nbgrad.ops.joining import cat, check_list, check_piece_count, meshgrid, repeat, split, stack
from nbgrad.ops.views import existing_dim, sliced

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _padded(x: Tensor, ndim: int) -> Tensor:
    """Up to two dimensions are added in front, and a third behind."""
    check_tensor(x, f"atleast_{ndim}d", "tensors")
    while x._spec.ndim < ndim:
        x = x.unsqueeze(0 if x._spec.ndim < 2 else -1)
    return x


def _at_least(ndim: int) -> Callable[..., Any]:
    def function(*tensors: Any) -> Any:
        if len(tensors) == 1 and not isinstance(tensors[0], (list, tuple)):
            return _padded(tensors[0], ndim)
        return tuple(_padded(x, ndim) for x in (tensors[0] if len(tensors) == 1 else tensors))

    doc = f"Each tensor, as a view with dimensions of size 1 added if it has fewer than {ndim}."
    return named(function, f"atleast_{ndim}d", doc)


atleast_1d, atleast_2d, atleast_3d = map(_at_least, (1, 2, 3))


def _stacker(name: str, prepare: Callable[[Tensor], Tensor], dim: int, doc: str) -> Any:
    def function(tensors: Sequence[Tensor], *, out: Tensor | None = None) -> Tensor:
        check_list(tensors, name, RuntimeError)
        for each in tensors:
            check_tensor(each, name, "tensors")
        pieces = [prepare(each) for each in tensors]
        return cat(pieces, min(dim, pieces[0]._spec.ndim - 1), out=out)

    return named(function, name, doc)


def _as_column(x: Tensor) -> Tensor:
    x = _padded(x, 1)
    return x.unsqueeze(1) if x._spec.ndim == 1 else x


vstack = _stacker("vstack", atleast_2d, 0, "`cat` along the first dimension. Vectors are rows.")
hstack = _stacker("hstack", atleast_1d, 1, "`cat` along the second dimension, or a vector's only.")
dstack = _stacker("dstack", atleast_3d, 2, "`cat` along the third dimension, added if need be.")
column_stack = _stacker("column_stack", _as_column, 1, "`hstack` that takes vectors as columns.")


@recurring
def tile(input: Tensor, *counts: Any, dims: Any = None) -> Tensor:
    """`Tensor.repeat`, with leading counts of 1 left out."""
    check_tensor(input, "tile")
    times = shape_argument(counts, dims, "tile")
    return repeat(input, (1,) * (input._spec.ndim - len(times)) + times)


def tensor_split(input: Tensor, indices_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of so many nearly equal pieces, or of the pieces between the listed indices."""
    check_tensor(input, "tensor_split")
    if not input._spec.ndim:
        raise RuntimeError("tensor_split expected at least a 1-dimensional tensor")
    dim, cuts = wrap_dim(dim, input._spec.ndim), indices_or_sections
    length = input._spec.shape[dim]
    if isinstance(cuts, AnyTensor):
        if cuts.dtype is not int64 or cuts.ndim > 1:
            raise RuntimeError(
                "tensor_split expected a 0D or 1D int64 tensor of indices or sections, but got "
                f"{cuts.ndim}D {cuts.dtype}"
            )
        cuts = cuts.tolist()
    if not isinstance(cuts, (list, tuple, range)):
        if (count := as_int(cuts, "sections")) < 1:
            raise RuntimeError(f"number of sections must be larger than 0, got {count}")
        check_piece_count(count)
        size, longer = divmod(length, count)
        cuts = [i * size + min(i, longer) for i in range(1, count)]
    bounds = itertools.pairwise((0, *as_ints(cuts, "indices"), length))
    return tuple([sliced(input, dim, start, stop) for start, stop in bounds])


def _splitter(name: str, dim: int, least_ndim: int) -> Callable[..., tuple[Tensor, ...]]:
    def function(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
        check_tensor(input, name)
        if input.ndim < least_ndim:
            raise RuntimeError(
                f"{name} requires at least {least_ndim} dimensions, got {input.ndim}"
            )
        along, cuts = min(dim, input.ndim - 1), indices_or_sections
        if not isinstance(cuts, (list, tuple, range)) and (
            not as_int(cuts, "sections") or input.shape[along] % cuts
        ):
            raise RuntimeError(f"{name}: size {input.shape[along]} is not divisible by {cuts}")
        return tensor_split(input, cuts, along)

    return named(function, name, f"`tensor_split` that undoes `{name[0]}stack`. It must be even.")


vsplit, hsplit, dsplit = map(_splitter, ("vsplit", "hsplit", "dsplit"), (0, 1, 2), (2, 1, 3))


def split_with_sizes(input: Tensor, split_sizes: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """`split` into pieces of the listed sizes."""
    return split(input, as_ints(split_sizes, "split_sizes"), dim)


def _mirror(name: str, dim: int, doc: str) -> Callable[[Tensor], Tensor]:
    def function(input: Tensor) -> Tensor:
        check_tensor(input, name)
        if input.ndim <= dim:
            raise RuntimeError(f"{name}(): Input must be >= {dim + 1}-d, but got {input.ndim}-d")
        return input.flip(dim)

    return named(function, name, doc)


flipud = _mirror("flipud", 0, "A copy with the first dimension reversed.")
fliplr = _mirror("fliplr", 1, "A copy with the second dimension reversed.")


@recurring
def rot90(input: Tensor, k: int = 1, dims: Any = (0, 1)) -> Tensor:
    """A copy turned ``k`` quarters, from the first of ``dims`` toward the second."""
    check_tensor(input, "rot90")
    dims = as_ints(dims, "dims")
    if len(dims) != 2 or not all(-input.ndim <= dim < input.ndim for dim in dims):
        raise RuntimeError(f"rot90 expects two of the {input.ndim} dimensions, but got {dims}")
    first, second = wrap_dims(dims, input.ndim)
    turns = as_int(k, "k") % 4
    flipped = input.flip(((), (second,), (first, second), (first,))[turns])
    return flipped.transpose(first, second) if turns % 2 else flipped


@recurring
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices over ``dim1`` and ``dim2`` that have the last dimension as a diagonal."""
    check_tensor(input, "diag_embed")
    existing_dim(input, -1)
    *shape, length = input._spec.shape
    for dim in sorted(wrap_dim(each, input.ndim + 1) for each in (dim1, dim2)):
        shape.insert(dim, length + abs(as_int(offset, "offset")))
    result = input.new_zeros(shape)
    result.diagonal(offset, dim1, dim2).copy_(input)
    return result


@recurring
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """The matrix that has all the elements on one diagonal."""
    check_tensor(input, "diagflat")
    return diag_embed(input.reshape(-1), offset)


def fill_diagonal_(self: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    """Set the elements whose indices are all equal. With ``wrap``, a tall matrix starts again."""
    if self.ndim < 2 or (self.ndim > 2 and len(set(self.shape)) > 1):
        raise RuntimeError(
            f"fill_diagonal_ needs a matrix, or dimensions of equal length, got {list(self.shape)}"
        )
    for start in range(0, len(self) if wrap else 1, self.shape[1] + 1):
        diagonal = self[start:]
        while diagonal.ndim > 1:
            diagonal = diagonal.diagonal()
        diagonal.fill_(fill_value)
    return self


@recurring
def block_diag(*tensors: Tensor) -> Tensor:
    """The matrix with these matrices, or rows, along its diagonal and zeros elsewhere."""
    check_list(tensors, "block_diag", RuntimeError)
    blocks = atleast_2d(tensors)
    if any(block.ndim > 2 for block in blocks):
        raise RuntimeError("block_diag: Input tensors must have 2 or fewer dimensions")
    starts = list(itertools.accumulate((block.shape[1] for block in blocks), initial=0))

    def band(block: Tensor, start: int, stop: int) -> Tensor:
        before, after = (block.new_zeros(len(block), n) for n in (start, starts[-1] - stop))
        return cat([before, block, after], 1)

    return cat(list(map(band, blocks, starts, starts[1:])))


@recurring
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to take one element from each vector."""
    grids = meshgrid(tensors)
    if any(each.ndim != 1 for each in tensors):
        raise RuntimeError(
            f"cartesian_prod expects vectors, got {[list(x.shape) for x in tensors]}"
        )
    return tensors[0] if len(tensors) == 1 else stack(grids, -1).flatten(0, -2)


def _replacing(name: str, input: Tensor, src: Tensor, part: Callable[[Tensor], Tensor]) -> Tensor:
    check_tensor(input, name)
    check_tensor(src, name, "src")
    result = batched_like(input.clone(), [src])
    target = part(result)
    if target.shape != src.shape:
        raise RuntimeError(
            f"{name}(): expected src to have the shape of the slice, {list(target.shape)}, but got "
            f"{list(src.shape)}"
        )
    target.copy_(src)
    return result


def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy with ``src`` in place of what `select` gives."""
    return _replacing("select_scatter", input, src, lambda x: x.select(dim, index))


def slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    """A copy with ``src`` in place of a slice along ``dim``."""

    def part(x: Tensor) -> Tensor:
        return x[(*[slice(None)] * existing_dim(x, dim), slice(start, end, step))]

    return _replacing("slice_scatter", input, src, part)


def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """A copy with ``src`` in place of what `diagonal` gives."""
    return _replacing("diagonal_scatter", input, src, lambda x: x.diagonal(offset, dim1, dim2))


def sum_to_size(self: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    """The sum over the dimensions along which a tensor of this size would broadcast."""
    shape = shape_argument(sizes, size, "sum_to_size")
    if not layout.broadcasts_to(shape, self._spec.shape):
        raise RuntimeError(f"size {list(shape)} is not expandable to size {list(self.shape)}")
    lead = self.ndim - len(shape)
    dims = [d for d, n in enumerate(self.shape) if d < lead or n != shape[d - lead]]
    return self.sum(dims, True).view(shape) if dims or not shape else self
