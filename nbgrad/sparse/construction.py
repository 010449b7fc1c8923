"""Sparse tensors from indices and values. ``check_invariants`` cannot turn the checks off."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.core import formats
from nbgrad.core.dtypes import INTEGER, int32, int64
from nbgrad.core.layout import Shape, as_ints, check_shape
from nbgrad.graph.base import AnyTensor
from nbgrad.ops.creation import arange, as_tensor, empty, finish
from nbgrad.sparse.conversion import assemble
from nbgrad.sparse.pattern import BLOCKED, COMPRESSED, Format, Pattern, index_names, keys_of

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _as_indices(given: Any, name: str, values: Tensor) -> Tensor:
    indices = as_tensor(given, device=values.device)
    if indices.dtype.kind != INTEGER and indices.numel():
        raise RuntimeError(f"{name} must be integers, but got {indices.dtype}")
    return indices if indices.dtype is int32 else indices.to(int64)


def _extent(indices: Tensor) -> int:
    return max(int(indices.max()) + 1, 0) if indices.numel() else 0


def _as_shape(size: Any, inferred: Shape) -> Shape:
    shape = inferred if size is None else as_ints(size, "size")
    check_shape(shape)
    if len(shape) != len(inferred):
        raise RuntimeError(
            f"the indices and values have {len(inferred)} dimensions, but the size is {list(shape)}"
        )
    return shape


def _require_shape(tensor: Tensor, shape: Shape, name: str, size: Shape) -> None:
    if tensor.shape != shape:
        raise RuntimeError(
            f"{name} must have the shape {list(shape)} to match the other arrays and the size "
            f"{list(size)}, but got {list(tensor.shape)}"
        )


def _require_within(indices: Tensor, size: int, name: str) -> None:
    outside = indices[(indices < 0) | (indices >= size)]
    if len(outside):
        raise RuntimeError(f"found index {outside[0].item()} in {name}, outside the size {size}")


def _first_disorder(keys: Tensor) -> int | None:
    """The first entry whose key does not exceed the one before it."""
    found = (keys[1:] <= keys[:-1]).nonzero()
    return int(found[0, 0]) + 1 if len(found) else None


def _finished(pattern: Pattern, values: Tensor, requires_grad: bool, pin_memory: bool) -> Tensor:
    return finish(
        lambda spec: assemble(pattern, values),
        values._spec,
        requires_grad=requires_grad,
        pin_memory=pin_memory,
    )


def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Any = None,
    *,
    dtype: Any = None,
    device: Any = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> Tensor:
    """A COO tensor with ``values[n]`` at ``indices[:, n]``. Values that share an index add up.

    ``size`` is by default the smallest that fits. Given alone, it makes a tensor with no entries.

    >>> nbgrad.sparse_coo_tensor([[0, 2, 0]], [1.0, 2.0, 3.0], (4,)).to_dense()
    tensor([4., 0., 2., 0.])
    """
    if values is None:
        if (indices is None) == (size is None) or isinstance(indices, AnyTensor):
            raise TypeError("sparse_coo_tensor() needs indices and values, or a size alone")
        size = as_ints(indices if size is None else size, "size")
        values = empty(0, dtype=dtype, device=device)
        indices = values.new_empty(len(size), 0, dtype=int64)
    values = as_tensor(values, dtype, device)
    values = values if values.ndim else values[None]
    indices = _as_indices(indices, "indices", values).to(int64)
    if indices.ndim != 2:
        raise RuntimeError(f"indices must be sparse_dim x nnz, but got {list(indices.shape)}")
    shape = _as_shape(size, (*map(_extent, indices), *values.shape[1:]))
    format, count = Format(formats.sparse_coo, (), values.ndim - 1), indices.shape[1]
    _require_shape(values, (count, *format.cell(shape)), "values", shape)
    for dim, row in enumerate(indices):
        _require_within(row, shape[dim], f"dim {dim}")
    keys = keys_of(list(indices), format.grid(shape), indices.new_zeros(count))
    if is_coalesced and (at := _first_disorder(keys)) is not None:
        raise RuntimeError(
            f"cannot set is_coalesced to true: the index {indices[:, at].tolist()} follows "
            f"{indices[:, at - 1].tolist()}"
        )
    pattern = Pattern(format, shape, keys, count < 2 if is_coalesced is None else is_coalesced)
    return _finished(pattern, values, requires_grad, pin_memory)


def _compressed_keys(
    compressed: Tensor, plain: Tensor, grid: Shape, names: tuple[str, ...]
) -> Tensor:
    for which, ends, wanted in (
        ("start at 0", compressed[..., 0], 0),
        (f"end at nnz, which is {plain.shape[-1]}", compressed[..., -1], plain.shape[-1]),
    ):
        if (ends != wanted).any():
            raise RuntimeError(f"{names[0]} must {which}, but got {ends.tolist()}")
    # Compared, not subtracted, since a difference could wrap around.
    falls = compressed[..., 1:] < compressed[..., :-1]
    if falls.any():
        raise RuntimeError(
            f"{names[0]} must not fall, but does after {falls.nonzero()[0].tolist()}"
        )
    _require_within(plain, grid[-1], names[1])
    counts = (compressed[..., 1:] - compressed[..., :-1]).flatten()
    lines = arange(math.prod(grid[:-1]), device=plain.device).repeat_interleave(counts)
    plain = plain.flatten()
    keys = lines * grid[-1] + plain
    if (at := _first_disorder(keys)) is not None:
        raise RuntimeError(
            f"{names[1]} must be sorted and distinct between neighbouring {names[0]}, but "
            f"{plain[at].item()} follows {plain[at - 1].item()} at entry {at}"
        )
    return keys


def sparse_compressed_tensor(
    compressed_indices: Any,
    plain_indices: Any,
    values: Any,
    size: Any = None,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Tensor:
    """A CSR, CSC, BSR or BSC tensor. Leading dimensions of the three arrays are a batch.

    Row (or column) ``n`` has the entries from ``compressed_indices[n]`` up to the next, and
    ``plain_indices`` has their columns (or rows).
    """
    if layout not in COMPRESSED:
        raise RuntimeError(f"layout must be one of {list(COMPRESSED)}, but got {layout!r}")
    names, values = index_names(layout), as_tensor(values, dtype, device)
    compressed = _as_indices(compressed_indices, names[0], values)
    plain = _as_indices(plain_indices, names[1], values)
    if compressed.dtype is not plain.dtype and plain.numel():
        raise RuntimeError(
            f"{names[0]} and {names[1]} must have one dtype, but got {compressed.dtype} and "
            f"{plain.dtype}"
        )
    dense_from = plain.ndim + 2 * (layout in BLOCKED)
    if not (0 < compressed.ndim == plain.ndim and compressed.shape[-1]) or values.ndim < dense_from:
        raise RuntimeError(
            f"{names[0]}, {names[1]} and values of shapes {list(compressed.shape)}, "
            f"{list(plain.shape)} and {list(values.shape)} do not make a {layout} tensor"
        )
    given = values._spec.shape
    format = Format(layout, given[plain.ndim : dense_from], values.ndim - dense_from)
    cells = format.ordered((compressed.shape[-1] - 1, _extent(plain)))
    matrix = [count * block for count, block in zip(cells, format.blocksize or (1, 1))]
    shape = _as_shape(size, (*plain.shape[:-1], *matrix, *given[dense_from:]))
    format.check(shape)
    grid, cell, nnz = format.grid(shape), format.cell(shape), plain.shape[-1]
    _require_shape(compressed, (*grid[:-2], grid[-2] + 1), names[0], shape)
    _require_shape(plain, (*grid[:-2], nnz), names[1], shape)
    _require_shape(values, (*grid[:-2], nnz, *cell), "values", shape)
    keys = _compressed_keys(compressed.to(int64), plain.to(int64), grid, names)
    pattern = Pattern(format, shape, keys, index_dtype=compressed.dtype)
    return _finished(pattern, values.reshape(len(keys), *cell), requires_grad, pin_memory)


def _constructor(fixed: formats.layout) -> Callable[..., Tensor]:
    keywords = dict(zip(index_names(fixed), ("compressed_indices", "plain_indices")))

    def construct(*arrays: Any, layout: Any = None, **options: Any) -> Tensor:
        if layout not in (None, fixed):
            raise RuntimeError(f"layout must be {fixed}, but got {layout!r}")
        options = {keywords.get(name, name): value for name, value in options.items()}
        return sparse_compressed_tensor(*arrays, layout=fixed, **options)

    construct.__name__ = f"{fixed.name}_tensor"
    construct.__doc__ = f"`sparse_compressed_tensor` from {', '.join(keywords)} and values."
    return construct


sparse_csr_tensor = _constructor(formats.sparse_csr)
sparse_csc_tensor = _constructor(formats.sparse_csc)
sparse_bsr_tensor = _constructor(formats.sparse_bsr)
sparse_bsc_tensor = _constructor(formats.sparse_bsc)
