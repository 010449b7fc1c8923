"""The views. Each is a rule from one layout to another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.core import layout
from nbgrad.core.dtypes import float32, float64
from nbgrad.core.spec import CONJ, NEG, Spec, spec_of
from nbgrad.graph.base import counting
from nbgrad.graph.capture import pin_offsets
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.maps import copy_into
from nbgrad.graph.families.views import (
    Rearrangement,
    View,
    patch,
    pull_region,
    view_of,
)
from nbgrad.graph.instance import Patch
from nbgrad.graph.regions import Region

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

# In an index pattern: an integer, which is an operand so that x[i] is one plan for every i.
# The other items are None, Ellipsis, and slices as (start, stop, step).
SELECT = "select"
WHOLE = (None, None, None)


class Reshape(Rearrangement):
    name = "View"

    def arrange(self, spec: Spec, shape: Any) -> tuple[Spec, int]:
        shape = layout.infer_shape(layout.as_ints(shape, "shape"), spec.numel)
        strides = layout.view_strides(spec.shape, spec.strides, shape)
        if strides is None:
            raise RuntimeError(
                "view size is not compatible with input tensor's size and stride: shape "
                f"{list(spec.shape)} with strides {list(spec.strides)} cannot be read as "
                f"{list(shape)} without a copy. Use .reshape(...) instead."
            )
        return spec.viewed(shape, strides), 0

    def undo(self, g: Spec) -> Spec | None:
        strides = layout.view_strides(g.shape, g.strides, self.source.shape)
        return None if strides is None else g.viewed(self.source.shape, strides)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return g.reshape(self.source.shape)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return tangents[0].reshape(self.result.shape)


class Squeeze(Reshape):
    name = "Squeeze"

    def arrange(self, spec: Spec, dim: Any) -> tuple[Spec, int]:
        dims = range(spec.ndim) if dim is None else layout.wrap_dims(dim, spec.ndim)
        return _picked(spec, [d for d, n in enumerate(spec.shape) if n != 1 or d not in dims]), 0


class Unsqueeze(Reshape):
    name = "Unsqueeze"

    def arrange(self, spec: Spec, dim: Any) -> tuple[Spec, int]:
        dim = layout.wrap_dim(dim, spec.ndim + 1)
        stride = spec.shape[dim] * spec.strides[dim] if dim < spec.ndim else 1
        shape, strides = list(spec.shape), list(spec.strides)
        shape[dim:dim], strides[dim:dim] = [1], [stride]
        return spec.viewed(tuple(shape), tuple(strides)), 0


def _picked(spec: Spec, dims: Sequence[int]) -> Spec:
    return spec.viewed(tuple(spec.shape[d] for d in dims), tuple(spec.strides[d] for d in dims))


class Permute(Rearrangement):
    name = "Permute"

    def arrange(self, spec: Spec, *parameters: Any) -> tuple[Spec, int]:
        order = self.order(spec.ndim, *parameters)
        self.inverse = tuple(sorted(range(spec.ndim), key=order.__getitem__))
        return _picked(spec, order), 0

    def order(self, ndim: int, *parameters: Any) -> Sequence[int]:
        dims = layout.wrap_dims(parameters[0], ndim)
        if len(dims) != ndim:
            raise RuntimeError(f"permute(): the tensor has {ndim} dimensions, but got {list(dims)}")
        return dims

    def undo(self, g: Spec) -> Spec:
        return _picked(g, self.inverse)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return g.permute(self.inverse)


class Transpose(Permute):
    name = "Transpose"

    def order(self, ndim: int, *parameters: Any) -> Sequence[int]:
        first, second = (layout.wrap_dim(dim, ndim) for dim in parameters)
        return [{first: second, second: first}.get(dim, dim) for dim in range(ndim)]


class Conj(Rearrangement):
    name = "Conj"

    def arrange(self, spec: Spec) -> tuple[Spec, int]:
        return self.undo(spec), 0

    def undo(self, g: Spec) -> Spec:
        return g.with_flags(g.flags ^ CONJ)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return g.conj()


class Expand(View):
    name = "Expand"

    def arrange(self, spec: Spec, size: Any) -> tuple[Spec, int]:
        sizes = layout.as_ints(size, "size")
        lead = len(sizes) - spec.ndim
        shape = tuple(
            spec.shape[d - lead] if n == -1 and d >= lead >= 0 else n for d, n in enumerate(sizes)
        )
        if min(shape, default=0) < 0 or not layout.broadcasts_to(spec.shape, shape):
            raise RuntimeError(
                f"The expanded size of the tensor {list(sizes)} must match the existing size "
                f"{list(spec.shape)} at every dimension that is not 1"
            )
        strides = list(spec.strides_over(shape))
        for dim in reversed(range(lead)):
            if shape[dim] == 1 and spec.ndim:
                strides[dim] = shape[dim + 1] * strides[dim + 1]
        return spec.viewed(shape, tuple(strides)), 0

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return g


class Index(View):
    """Basic indexing. The parameters are a pattern, and its integers are further operands."""

    def __init__(self, keys: tuple[Any, ...], *pattern: Any) -> None:
        super().__init__(keys, *pattern)
        self.name = "Select" if pattern[-1:] == (SELECT,) else "Slice"

    def arrange(self, spec: Spec, *pattern: Any) -> tuple[Spec, int]:
        consumed = sum(item is not None and item is not ... for item in pattern)
        if consumed > spec.ndim:
            raise IndexError(f"too many indices for tensor of dimension {spec.ndim}")
        if pattern.count(...) > 1:
            raise IndexError("an index can only have a single ellipsis ('...')")
        at = pattern.index(...) if ... in pattern else len(pattern)
        shape, strides, selected = [], [], []
        dim = shift = 0
        for item in (*pattern[:at], *[WHOLE] * (spec.ndim - consumed), *pattern[at + 1 :]):
            if item is None:
                shape.append(1)
                strides.append(spec.shape[dim] * spec.strides[dim] if dim < spec.ndim else 1)
                continue
            if item is SELECT:
                selected.append(dim)
            else:
                start, stop, step = slice(*item).indices(spec.shape[dim])
                if step < 0:
                    raise ValueError(f"step must be greater than zero, got {step}: use flip()")
                shape.append(len(range(start, stop, step)))
                strides.append(spec.strides[dim] * (step if step < 2**31 or shape[-1] > 1 else 1))
                shift += start * spec.strides[dim]
            dim += 1
        self.selected = selected
        return spec.viewed(tuple(shape), tuple(strides)), shift

    def launch(self) -> Launch:
        if not self.selected:
            return super().launch()
        result, shift, spec = self.result, self.shift, self.source
        selected = [(dim, spec.shape[dim], spec.strides[dim]) for dim in self.selected]

        def select(source: Tensor, *indices: int) -> Tensor:
            offset = source._offset + shift
            for index, (dim, size, stride) in zip(indices, selected):
                if not -size <= index < size:
                    raise IndexError(
                        f"index {index} is out of bounds for dimension {dim} with size {size}"
                    )
                offset += index % size * stride
            return view_of(source, result, offset)

        return select

    def saves(self, index: int) -> Sequence[int]:
        return range(1, len(self.keys))

    def _first_element(self, indices: Iterable[int]) -> int:
        """Where the view would start in a contiguous source."""
        holder, view, start = self.region
        offset = start // view.dtype.itemsize
        for index, dim in zip(indices, self.selected):
            offset += index % holder.shape[dim] * holder.strides[dim]
        return offset

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor | Patch:
        start = self._first_element(saved.values()) * self.source.dtype.itemsize
        return patch(self.region._replace(start=start), g)

    def fused_patch(self, index: int, g: Spec) -> Launch:
        add = copy_into(g, self.region.view, adding=True)

        def add_to(total: Tensor, g: Tensor, *indices: int) -> None:
            total._offset = self._first_element(indices)
            add(total, g)
            total._offset = 0

        return add_to


class Diagonal(View):
    name = "Diagonal"

    def arrange(self, spec: Spec, offset: Any, dim1: Any, dim2: Any) -> tuple[Spec, int]:
        offset = layout.as_int(offset, "offset")
        first, second = layout.wrap_dim(dim1, spec.ndim), layout.wrap_dim(dim2, spec.ndim)
        if first == second:
            raise RuntimeError(f"diagonal dimensions cannot be identical {dim1}, {dim2}")
        down, across = max(-offset, 0), max(offset, 0)
        length = max(0, min(spec.shape[first] - down, spec.shape[second] - across))
        shift = down * spec.strides[first] + across * spec.strides[second] if length else 0
        rest = _picked(spec, [dim for dim in range(spec.ndim) if dim not in (first, second)])
        step = spec.strides[first] + spec.strides[second]
        return spec.viewed((*rest.shape, length), (*rest.strides, step)), shift


class Unfold(View):
    name = "Unfold"

    def arrange(self, spec: Spec, dimension: Any, size: Any, step: Any) -> tuple[Spec, int]:
        dim = layout.wrap_dim(dimension, spec.ndim)
        size, step = layout.as_int(size, "size"), layout.as_int(step, "step")
        length, stride = (spec.shape[dim], spec.strides[dim]) if spec.ndim else (1, 1)
        if not 0 <= size <= length or step <= 0:
            raise RuntimeError(
                f"unfold needs a size from 0 to {length} and a positive step, got {size} and {step}"
            )
        if not spec.ndim:
            return spec.viewed((size,), (1,)), 0
        shape = layout.replaced(spec.shape, dim, (length - size) // step + 1)
        strides = layout.replaced(spec.strides, dim, stride * step)
        return spec.viewed((*shape, size), (*strides, stride)), 0

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor | Patch:
        return pull_region(self.region, g)


def _flags_of_part(spec: Spec, imaginary: bool) -> int:
    """The conjugate's imaginary part is the negated imaginary part."""
    return spec.flags & ~CONJ ^ (NEG if imaginary and spec.flags & CONJ else 0)


class Parts(View):
    """The real part (0) or the imaginary part (1) of a complex tensor, or both (None)."""

    name = "ViewAsReal"

    def arrange(self, spec: Spec, part: int | None) -> tuple[Spec, int]:
        shape, strides = spec.shape, tuple(2 * stride for stride in spec.strides)
        if part is None:
            shape, strides = (*shape, 2), (*strides, 1)
        flags = _flags_of_part(spec, part == 1)
        return spec_of(shape, strides, spec.dtype.to_real(), spec.device, flags), part or 0


class Pairs(View):
    """A last dimension of two reals, as complex numbers."""

    name = "ViewAsComplex"

    def arrange(self, spec: Spec) -> tuple[Spec, int]:
        if spec.dtype not in (float32, float64) or spec.shape[-1:] != (2,):
            raise RuntimeError(
                "view_as_complex needs a float32 or float64 tensor with a last dimension of size "
                f"2, but got {spec.dtype} of shape {list(spec.shape)}"
            )
        *outer, inner = spec.strides
        if inner != 1 or any(stride % 2 and n > 1 for n, stride in zip(spec.shape, outer)):
            raise RuntimeError(
                "view_as_complex needs a last stride of 1 and the others divisible by 2, but got "
                f"{list(spec.strides)}: use contiguous()"
            )
        strides = tuple(stride // 2 for stride in outer)
        dtype = spec.dtype.to_complex()
        return spec_of(spec.shape[:-1], strides, dtype, spec.device, spec.flags), 0

    def launch(self) -> Launch:
        def pair(source: Tensor) -> Tensor:
            pin_offsets()
            if source._offset % 2:
                raise RuntimeError("Tensor must have a storage_offset divisible by 2: use clone()")
            return view_of(source, self.result, source._offset // 2)

        return pair


class Restride(View):
    """Any layout over the same storage, ``start`` bytes after the source's first element."""

    name = "AsStrided"

    def __init__(self, keys: tuple[Any, ...], view: Spec, imaginary: bool) -> None:
        self.keys, self.source, self.view = keys, keys[0], view
        flags = (
            self.source.flags if view.dtype.is_complex else _flags_of_part(self.source, imaginary)
        )
        self.result = spec_of(
            view.shape, view.strides, view.dtype, self.source.device, flags ^ view.flags
        )

    def launch(self) -> Launch:
        result, span = self.result, self.result.span
        source_size, size = self.source.dtype.itemsize, result.dtype.itemsize

        def restride(source: Tensor, start: int) -> Tensor:
            offset = (source._offset * source_size + start) // size
            needed = (offset + span) * size if span else 0
            if offset < 0 or needed > source._storage.nbytes or offset > layout.MAX_EXTENT // size:
                raise RuntimeError(
                    f"setStorage: sizes {list(result.shape)}, strides "
                    f"{list(result.strides)}, storage "
                    f"offset {offset}, and itemsize {size} requiring a storage size of "
                    f"{needed} are out of bounds for storage of size {source._storage.nbytes}"
                )
            return view_of(source, result, offset)

        return restride

    def saves(self, index: int) -> Sequence[int]:
        return (1,)

    def _region(self, start: int) -> Region:
        return Region(self.source.with_flags(0), self.view, start)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor | Patch:
        return pull_region(self._region(saved[1]), g)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return self._region(operands[1]).of(tangents[0])


class AsStrided(Restride):
    """The same as users ask for it, which may reach elements that are not the source's."""

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        region, tangent = self._region(operands[1]), tangents[0]
        holder, shift = region.holder, region.start // self.view.dtype.itemsize
        if holder.dense and region.is_inside:
            return region.of(tangent)
        before = max(0, -shift)
        flat = tangent.new_zeros(before + max(holder.span, shift + self.view.span))
        spread = counting(len(flat), flat)
        places = spread.as_strided(holder.shape, holder.strides, before).reshape(-1)
        flat = flat.index_put((places,), tangent.reshape(-1))
        return flat.as_strided(self.view.shape, self.view.strides, before + shift)


reshape = Primitive("view", Reshape)
view = reshape.on_tensor()
squeeze = Primitive("squeeze", Squeeze).on_tensor()
unsqueeze = Primitive("unsqueeze", Unsqueeze).on_tensor()
permute = Primitive("permute", Permute).on_tensor()
transpose = Primitive("transpose", Transpose).on_tensor()
conj = Primitive("conj", Conj).on_tensor()
expand = Primitive("expand", Expand).on_tensor()
index = Primitive("index", Index)
diagonal = Primitive("diagonal", Diagonal).on_tensor()
unfold = Primitive("unfold", Unfold).on_tensor()
parts = Primitive("view_as_real", Parts).on_tensor()
pairs = Primitive("view_as_complex", Pairs).on_tensor()
as_strided = Primitive("as_strided", AsStrided)
_restride = Primitive("as_strided", Restride)


def restride(tensor: Tensor, view: Spec, start: int) -> Tensor:
    return _restride.call((tensor, start), view, start % tensor._spec.dtype.itemsize != 0)
