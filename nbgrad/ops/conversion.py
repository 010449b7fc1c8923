"""Copies, and changes of dtype, device and memory format."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.backends import resolve_device
from nbgrad.backends.base import Launch
from nbgrad.core import dtypes, formats
from nbgrad.core.devices import HOST
from nbgrad.core.devices import device as Device
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.formats import contiguous_format, preserve_format
from nbgrad.core.spec import BATCHED, CONJ, NEG, Spec
from nbgrad.graph import batching
from nbgrad.graph.base import AnyTensor, alias, check_tensor
from nbgrad.graph.dispatch import planned
from nbgrad.graph.families.maps import convert, duplicate
from nbgrad.graph.naming import named
from nbgrad.primitives.copies import transfer

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


@planned
def _clone(spec: Spec, format: Any) -> Launch:
    result = formats.spec_like(spec, None, None, format)
    return lambda x: duplicate(x, result)


def clone(input: Tensor, *, memory_format: Any = preserve_format) -> Tensor:
    """A copy in new memory, which gradients flow through."""
    return _clone(input, memory_format)


def is_contiguous(self: Tensor, memory_format: Any = contiguous_format) -> bool:
    if memory_format is contiguous_format:
        return self._spec.contiguous
    return formats.is_in_format(self._spec, memory_format)


def contiguous(self: Tensor, memory_format: Any = contiguous_format) -> Tensor:
    """The tensor itself if it is laid out in ``memory_format``, and otherwise a copy that is."""
    return self if is_contiguous(self, memory_format) else _clone(self, memory_format)


@planned
def _to(spec: Spec, dtype: Any, device: Any, copy: bool, format: Any) -> Launch:
    dtype = spec.dtype if dtype is None else dtypes.as_dtype(dtype)
    where = device or spec.device
    staying = formats.spec_like(spec, dtype, None, format)
    fits = format in (None, preserve_format) or formats.shared_format([spec]) is format
    if where is not spec.device:
        if dtype is spec.dtype and fits:
            return lambda x: transfer(x, where)
        return lambda x: transfer(convert(x, staying), where)
    if dtype is spec.dtype and fits and not copy:
        return lambda x: x
    return lambda x: convert(x, staying)


def to(
    self: Tensor,
    *args: Any,
    dtype: Any = None,
    device: Device | str | int | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Tensor:
    """The tensor in another dtype, on another device, or like another tensor.

    It is the tensor itself if nothing changes. On return the source may be changed and the result
    read, which satisfies either value of ``non_blocking``.
    """
    flags: list[bool] = []
    for arg in args:
        if dtype is None and isinstance(arg, (DType, type)):
            dtype = arg
        elif device is None and (isinstance(arg, (str, Device)) or type(arg) is int):
            device = arg
        elif dtype is None and device is None and isinstance(arg, AnyTensor):
            dtype, device = arg._spec.dtype, arg._spec.device
        elif type(arg) is bool and len(flags) < 2:
            flags.append(arg)
            copy = copy or flags[1:] == [True]
        elif arg is not None:
            raise TypeError(f"to() takes a device, a dtype or a tensor, but got {arg!r}")
    # Resolved before the lookup, as "cuda" can come to mean another GPU.
    return _to(self, dtype, None if device is None else resolve_device(device), copy, memory_format)


def cast(input: Tensor, dtype: DType | None) -> Tensor:
    return _to(input, dtype, None, False, None)


def widened(input: Tensor) -> Tensor:
    """The tensor in the dtype that its arithmetic runs in."""
    return cast(input, input._spec.dtype.computed_as)


def caster(dtype: DType) -> Callable[..., Tensor]:
    def method(self: Tensor, memory_format: Any = None) -> Tensor:
        return _to(self, dtype, None, False, memory_format)

    return named(method, f"to_{dtype.name}", f"The tensor as {dtype.name}.")


def cpu(self: Tensor, memory_format: Any = None) -> Tensor:
    return _to(self, None, HOST, False, memory_format)


def cuda(
    self: Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = None
) -> Tensor:
    """The tensor on a GPU: by default the current one."""
    where = resolve_device("cuda" if device is None else device)
    if where.type != "cuda":
        raise RuntimeError(f"Invalid device, must be cuda device, but got {where}")
    return _to(self, None, where, False, memory_format)


def type_as(self: Tensor, other: Tensor) -> Tensor:
    check_tensor(other, "type_as", "other")
    mine, theirs = self._spec, other._spec
    return self if mine.dtype is theirs.dtype and mine.device is theirs.device else to(self, other)


def detach(input: Tensor) -> Tensor:
    """The same memory, with no history and no tangent."""
    check_tensor(input, "detach")
    result = alias(input, input._spec.untracked)
    if input._spec.flags & BATCHED:
        result._storage = batching.detached(input)
    return result


def resolve_conj(input: Tensor) -> Tensor:
    """The tensor with its conjugation carried out, if that is pending."""
    check_tensor(input, "resolve_conj")
    return clone(input) if input._spec.flags & CONJ else input


def resolve_neg(input: Tensor) -> Tensor:
    """The tensor with its negation carried out, if that is pending."""
    check_tensor(input, "resolve_neg")
    return clone(input) if input._spec.flags & NEG else input


def inexact_dtype(dtype: dtypes.dtype) -> dtypes.dtype:
    """The dtype that a function such as `exp` gives."""
    return dtype if dtype.kind >= dtypes.FLOATING else dtypes.get_default_dtype()
