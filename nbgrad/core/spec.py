"""Everything about a tensor but its values, interned so that one lookup finds a plan."""

import functools
import math
import weakref
from typing import Any

from nbgrad.core import layout
from nbgrad.core.critical import permanent_lock
from nbgrad.core.devices import device as Device
from nbgrad.core.dtypes import OF_NUMBER
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.layout import Shape, Size, Strides

# How the memory is to be read.
CONJ = 1  # as its complex conjugate
NEG = 2  # negated
ZERO = 4  # not at all: every element is zero
READONLY = 8
BATCHED = 128  # as one sample of a batch: see `graph.batching`
SPARSE = 512  # as indices and values, which only `nbgrad.sparse` can do
# What autograd has to do about the tensor.
GRAD = 16  # record the operators that use it
DUAL = 32  # carry its tangents through them
STALE = 64  # first catch up with a tracked write to its base
SUBCLASS = 256  # nothing, but its class takes part in operators: see `graph.overrides`
TRACKING = GRAD | DUAL | STALE | SUBCLASS


class Spec:
    """Shape, strides, dtype, device and flags. Equal specs are the same object."""

    __slots__ = (
        "__weakref__",
        "_variants",
        "contiguous",
        "device",
        "dtype",
        "flags",
        "form",
        "ndim",
        "numel",
        "shape",
        "size",
        "span",
        "strides",
        "untracked",
    )
    shape: Shape
    size: Size
    strides: Strides
    dtype: DType
    device: Device
    flags: int
    ndim: int
    numel: int
    span: int  # the number of storage elements from the first element to the last
    contiguous: bool
    form: Spec  # the contiguous, unflagged spec of this shape, dtype and device
    untracked: Spec  # without the flags of TRACKING
    _variants: dict[int, Spec]

    def with_flags(self, flags: int) -> Spec:
        variant = self._variants.get(flags)
        if variant is None:
            variant = spec_of(self.shape, self.strides, self.dtype, self.device, flags)
            self._variants[flags] = variant
        return variant

    def viewed(self, shape: Shape, strides: Strides) -> Spec:
        return spec_of(shape, strides, self.dtype, self.device, self.flags)

    def fresh(self, dtype: DType | None = None, device: Device | None = None) -> Spec:
        """The spec of a copy: dense, with its dimensions in the same order in memory."""
        strides = self.strides
        if not self.dense:
            strides = layout.strides_following(self.shape, [strides])
        return spec_of(self.shape, strides, dtype or self.dtype, device or self.device)

    @property
    def dense(self) -> bool:
        return self.contiguous or layout.is_dense(self.shape, self.strides)

    def strides_over(self, shape: Shape) -> Strides:
        return layout.broadcast_strides(self.shape, self.strides, shape)

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.strides}, {self.dtype}, {self.device}, {self.flags})"


# What a plan knows of an operand: a tensor's spec, or the type of a Python number.
type Key = Spec | type


def dtype_of(key: Key) -> DType:
    return key.dtype if isinstance(key, Spec) else OF_NUMBER[key]


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Spec] = weakref.WeakValueDictionary()
_interning = permanent_lock()


@functools.lru_cache(maxsize=4096)  # much quicker than the weak table, which is what interns
def spec_of(
    shape: Shape, strides: Strides | None, dtype: DType, device: Device, flags: int = 0
) -> Spec:
    """The spec with these fields; contiguous if ``strides`` is None."""
    if strides is None:
        strides = layout.contiguous_strides(shape)
    key = (shape, strides, dtype, device, flags)
    spec = _interned.get(key)
    if spec is not None:
        return spec
    layout.check_shape(shape)
    if max(strides, default=0) > layout.MAX_EXTENT:
        raise RuntimeError(f"Stride calculation overflowed with strides={list(strides)}")
    plain = layout.contiguous_strides(shape)
    spec = Spec()
    spec.shape, spec.size, spec.strides = tuple(shape), Size(shape), strides
    spec.dtype, spec.device, spec.flags = dtype, device, flags
    spec.ndim, spec.numel = len(shape), math.prod(shape)
    spec.span = layout.span(shape, strides)
    spec.contiguous = layout.same_addresses(shape, strides, plain)
    spec.form = spec_of(shape, plain, dtype, device) if flags or strides != plain else spec
    spec._variants = {}
    spec.untracked = spec.with_flags(flags & ~TRACKING) if flags & TRACKING else spec
    with _interning:
        return _interned.setdefault(key, spec)
