"""Functions that give views, and `reshape`, which gives one when it can."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.core import dtypes, layout
from nbgrad.core.layout import as_int, as_ints, wrap_dim, wrap_dims
from nbgrad.core.spec import BATCHED, CONJ, NEG, Spec, spec_of
from nbgrad.graph.base import AnyTensor, aliases_of, check_tensor, make
from nbgrad.graph.capture import pin_offsets
from nbgrad.graph.dispatch import planned
from nbgrad.graph.families.maps import duplicate
from nbgrad.primitives import views
from nbgrad.primitives.views import SELECT, WHOLE

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _listed(args: tuple[Any, ...], keyword: Any, function: str) -> Any:
    """What a method was given as several ints, as one sequence, or by keyword."""
    if (keyword is None) == (not args):
        raise TypeError(f"{function}() needs its sizes or dimensions, by position or by keyword")
    return args[0] if len(args) == 1 else args or keyword


def view(self: Tensor, *sizes: Any, size: Any = None, dtype: Any = None) -> Tensor:
    """The same elements under another shape, or the same bytes as another dtype."""
    shape = _listed(sizes, dtype if size is None else size, "view")
    return _reinterpret(self, shape) if type(shape) is dtypes.dtype else views.view(self, shape)


def _reinterpret(tensor: Tensor, dtype: dtypes.dtype) -> Tensor:
    spec = tensor._spec
    if dtype is spec.dtype:
        return views.view(tensor, spec.shape)
    old, new = spec.dtype.itemsize, dtype.itemsize
    shape, strides = spec.shape, spec.strides
    scaled = [n * old for n in (tensor._offset, *shape[-1:], *strides[:-1])]
    if new > old:
        pin_offsets()
        scaled.append(getattr(tensor._storage, "address", 0))  # another library's may be unaligned
    if spec.flags & (CONJ | NEG) or (
        old != new and (strides[-1:] != (1,) or any(n % new for n in scaled))
    ):
        raise RuntimeError(
            f"cannot view {spec.dtype} of shape {list(shape)} and strides {list(strides)} "
            f"as {dtype}: "
            "the last dimension must be contiguous and divide evenly, with no conjugation pending"
        )
    if old != new and spec.flags & BATCHED:
        raise RuntimeError(f"vmap: cannot view {spec.dtype} as {dtype}, which has another size")
    if old != new:
        strides = (*(n // new for n in scaled[2 : 1 + len(shape)]), 1)
        shape = (*shape[:-1], scaled[1] // new)
    result = spec_of(shape, strides, dtype, spec.device, spec.untracked.flags)
    return make(result, tensor._storage, scaled[0] // new, aliases_of(tensor))


def view_as(self: Tensor, other: Tensor) -> Tensor:
    check_tensor(other, "view_as", "other")
    return views.view(self, other._spec.shape)


@planned
def _reshape(spec: Spec, requested: Any) -> Launch:
    shape = layout.infer_shape(as_ints(requested, "shape"), spec.numel)
    if layout.view_strides(spec.shape, spec.strides, shape) is not None:
        return views.reshape.find([spec], (shape,))
    return lambda x: views.view(duplicate(x, spec.form), shape)


def reshape(input: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    """The same elements under another shape: a view if the strides allow, or else a copy."""
    return _reshape(input, _listed(sizes, shape, "reshape"))


def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    check_tensor(other, "reshape_as", "other")
    return _reshape(self, other._spec.shape)


@planned
def _flatten(spec: Spec, start_dim: int, end_dim: int) -> Launch:
    start, end = wrap_dim(start_dim, spec.ndim), wrap_dim(end_dim, spec.ndim)
    if start > end:
        raise RuntimeError(f"flatten(): start_dim {start_dim} cannot come after end_dim {end_dim}")
    shape = (*spec.shape[:start], math.prod(spec.shape[start : end + 1]), *spec.shape[end + 1 :])
    return (lambda x: x) if shape == spec.shape else lambda x: _reshape(x, shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge a range of dimensions into one."""
    return _flatten(input, start_dim, end_dim)


def ravel(input: Tensor) -> Tensor:
    """The elements as a contiguous vector."""
    return _reshape(input, -1).contiguous()


def unflatten(input: Tensor, dim: int, sizes: Any) -> Tensor:
    """Split a dimension into several."""
    check_tensor(input, "unflatten")
    shape, sizes = input._spec.shape, as_ints(sizes, "sizes")
    dim = existing_dim(input, dim)
    if not sizes:
        raise RuntimeError("unflatten: sizes must be non-empty")
    return views.view(input, layout.replaced(shape, dim, *layout.infer_shape(sizes, shape[dim])))


def squeeze(input: Tensor, *dims: Any, dim: Any = None) -> Tensor:
    """Drop the dimensions of size 1, or those among the given ones."""
    return views.squeeze(input, _listed(dims, dim, "squeeze") if dims else dim)


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert a dimension of size 1."""
    return views.unsqueeze(input, dim)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Exchange two dimensions."""
    return views.transpose(input, dim0, dim1)


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`, as NumPy names it."""
    return views.transpose(input, axis0, axis1)


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix. Vectors and scalars are their own."""
    check_tensor(input, "t")
    if input._spec.ndim > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but self is {input.ndim}D")
    return views.transpose(input, 0, -1)


def reversed_dims(self: Tensor) -> Tensor:
    """The view with the dimensions in reverse order."""
    return views.permute(self, tuple(range(self._spec.ndim - 1, -1, -1)))


def matrix_transpose(self: Tensor) -> Tensor:
    """The view with the last two dimensions exchanged."""
    if self._spec.ndim == 1:
        raise RuntimeError(
            "tensor.mT is only supported on matrices or batches of matrices. Got 1-D tensor."
        )
    return views.transpose(self, -2 if self._spec.ndim else -1, -1)


def adjoint(input: Tensor) -> Tensor:
    """The conjugate of the view with the last two dimensions exchanged."""
    return matrix_transpose(conj(input))


def permute(input: Tensor, *order: Any, dims: Any = None) -> Tensor:
    """Reorder the dimensions."""
    return views.permute(input, _listed(order, dims, "permute"))


@planned
def _movedim(spec: Spec, source: Any, destination: Any) -> Launch:
    moved, places = wrap_dims(source, spec.ndim), wrap_dims(destination, spec.ndim)
    if len(moved) != len(places):
        raise RuntimeError(
            f"movedim: source {list(moved)} and destination {list(places)} differ in length"
        )
    order = [dim for dim in range(spec.ndim) if dim not in moved]
    for place, dim in sorted(zip(places, moved))[: spec.ndim]:
        order.insert(place, dim)
    dims = tuple(order)
    return lambda x: views.permute(x, dims)


def movedim(input: Tensor, source: Any, destination: Any) -> Tensor:
    """Move dimensions to new places, keeping the order of the others."""
    return _movedim(input, source, destination)


def expand(self: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    """Repeat dimensions of size 1, and add leading ones, without copying. -1 keeps a size."""
    return views.expand(self, _listed(sizes, size, "expand"))


def expand_as(self: Tensor, other: Tensor) -> Tensor:
    check_tensor(other, "expand_as", "other")
    return views.expand(self, other._spec.shape)


def broadcast_to(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    """`Tensor.expand`, as a function."""
    return views.expand(input, _listed(sizes, size, "broadcast_to"))


def broadcast_shapes(*shapes: Any) -> layout.Size:
    """The shape that tensors of these shapes broadcast to."""
    result = layout.broadcast_shapes(as_ints(shape, "shape") for shape in shapes)
    layout.check_shape(result)
    return layout.Size(result)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Each tensor expanded to the shape that they broadcast to."""
    for tensor in tensors:
        check_tensor(tensor, "broadcast_tensors", "tensors")
    shape = layout.broadcast_shapes(tensor._spec.shape for tensor in tensors)
    return tuple(views.expand(tensor, shape) for tensor in tensors)


def existing_dim(input: Tensor, dim: int) -> int:
    if input._spec.ndim == 0:
        raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
    return wrap_dim(dim, input._spec.ndim)


def sliced(input: Tensor, dim: int, start: int, stop: int) -> Tensor:
    return views.index.call((input,), *(WHOLE,) * dim, (start, stop, None))


def narrow(input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    """``length`` consecutive slices along ``dim``, from ``start``."""
    check_tensor(input, "narrow")
    if input._spec.ndim == 0:
        raise RuntimeError("narrow() cannot be applied to a 0-dim tensor.")
    if isinstance(start, AnyTensor) and (
        start._spec.ndim or start._spec.dtype.kind != dtypes.INTEGER
    ):
        raise RuntimeError("start must be an 0-dim integral Tensor.")
    dim = wrap_dim(dim, input._spec.ndim)
    start = as_int(start, "start")
    length = as_int(length, "length")
    size = input._spec.shape[dim]
    if not -size <= start <= size:
        raise IndexError(
            f"start out of range (expected to be in range of [{-size}, {size}], but got {start})"
        )
    start += size if start < 0 else 0
    if not 0 <= length <= size - start:
        raise RuntimeError(
            f"narrow(): length ({length}) must be non-negative and, from start ({start}), stay "
            f"within the dimension's size ({size})"
        )
    return sliced(input, dim, start, start + length)


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """One slice along ``dim``, without that dimension."""
    check_tensor(input, "select")
    return views.index.call(
        (input, as_int(index, "index")), *[WHOLE] * existing_dim(input, dim), SELECT
    )


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A diagonal of two dimensions, as a new last dimension."""
    return views.diagonal(input, offset, dim1, dim2)


def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """The windows of ``size`` elements, ``step`` apart, each along a new last dimension."""
    return views.unfold(self, dimension, size, step)


def as_strided(input: Tensor, size: Any, stride: Any, storage_offset: int | None = None) -> Tensor:
    """Any view of the tensor's storage that stays within it."""
    check_tensor(input, "as_strided")
    shape, strides, spec = as_ints(size, "size"), as_ints(stride, "stride"), input._spec
    pin_offsets()
    offset = input._offset if storage_offset is None else as_int(storage_offset, "storage_offset")
    if len(shape) != len(strides) or min((*strides, offset)) < 0:
        raise RuntimeError(
            "as_strided needs a stride for each size, and no negative stride or offset, but got "
            f"sizes {list(shape)}, strides {list(strides)} and offset {offset}"
        )
    start = (offset - input._offset) * spec.dtype.itemsize
    return views.as_strided.call(
        (input, start), spec_of(shape, strides, spec.dtype, spec.device), False
    )


def conj(input: Tensor) -> Tensor:
    """The complex conjugate, as a view that is conjugated when read."""
    check_tensor(input, "conj")
    return views.conj(input) if input._spec.dtype.is_complex else input


def _check_complex(input: Tensor, function: str) -> None:
    check_tensor(input, function)
    if not input._spec.dtype.is_complex:
        raise RuntimeError(
            f"{function} is only supported for complex tensors, but got {input.dtype}"
        )


def real(input: Tensor) -> Tensor:
    """The real parts, as a view."""
    check_tensor(input, "real")
    return views.parts(input, 0) if input._spec.dtype.is_complex else input


def imag(input: Tensor) -> Tensor:
    """The imaginary parts of a complex tensor, as a view."""
    _check_complex(input, "imag")
    return views.parts(input, 1)


def view_as_real(input: Tensor) -> Tensor:
    """A complex tensor's real and imaginary parts, along a new last dimension."""
    _check_complex(input, "view_as_real")
    if input._spec.flags & CONJ:
        raise RuntimeError(
            "view_as_real doesn't work on unresolved conjugated tensors: use resolve_conj()"
        )
    return views.parts(input, None)
