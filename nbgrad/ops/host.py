"""Values to and from Python and NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.backends import backend_of
from nbgrad.core import dtypes, layout
from nbgrad.core.devices import HOST
from nbgrad.core.dtypes import FLOATING, FROM_NUMPY, INTEGER, OF_NUMBER, bfloat16, float32
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.promotion import promote_types
from nbgrad.core.spec import BATCHED, CONJ, GRAD, NEG, READONLY, SPARSE, TRACKING, ZERO, spec_of
from nbgrad.graph.base import AnyTensor, alias, check_tensor, make
from nbgrad.graph.capture import interrupt
from nbgrad.graph.families.maps import convert
from nbgrad.graph.forward import levels_of
from nbgrad.graph.modes import mode
from nbgrad.graph.mutation import refreshed
from nbgrad.graph.plans import as_operand, refuse_sparse

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

NDArray = np.ndarray[Any, Any]
_READS = "it reads a tensor's values, as item(), a branch on them or a mask does"


class UnfitArrayError(TypeError):
    """No tensor can hold the array."""


def dtype_of(given: np.dtype[Any]) -> DType:
    dtype = FROM_NUMPY.get(given.newbyteorder("="))
    if dtype is None:
        known = ", ".join(each.name for each in FROM_NUMPY.values())
        raise UnfitArrayError(
            f"can't convert np.ndarray of type {given}. The supported types are: {known}"
        )
    return dtype


def element_strides(shape: layout.Shape, in_bytes: Sequence[int], size: int) -> layout.Strides:
    if any(
        n > 1 and (stride < 0 or stride % size) for n, stride in zip(shape, in_bytes, strict=True)
    ):
        raise ValueError(
            f"the array's strides {in_bytes} are negative or not a multiple of its item size, "
            f"{size}, so a tensor cannot share its memory. Copy it first, as tensor() does NumPy's."
        )
    return tuple(abs(stride) // size for stride in in_bytes)


def plain_array(data: Any) -> NDArray:
    """`np.asarray`, but it does not expose what a mask hides."""
    if type(data) is np.ndarray:
        return data
    if isinstance(data, np.ndarray) and np.ma.is_masked(data):
        raise UnfitArrayError(
            "a tensor has no mask, so it cannot hold a masked array: use .filled()"
        )
    return np.asarray(data)


def from_numpy(array: NDArray, /) -> Tensor:
    """A tensor over the array's own memory. If the array is read-only, so is the tensor."""
    interrupt("it shares the memory of a NumPy array, which tensor() would copy")
    return _over(array)


def _over(array: NDArray) -> Tensor:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected np.ndarray (got {type(array).__name__})")
    array = plain_array(array)
    dtype = FROM_NUMPY.get(array.dtype) or dtype_of(array.dtype)
    if not array.dtype.isnative:
        raise ValueError(
            f"the array's byte order ({array.dtype.str}) is not this machine's: use "
            "tensor(), which copies"
        )
    size, shape = dtype.itemsize, array.shape
    strides = None
    if array.flags.c_contiguous:
        storage = array.reshape(-1)
    else:
        strides = element_strides(shape, array.strides, size)
        storage = np.lib.stride_tricks.as_strided(array, (layout.span(shape, strides),), (size,))
    return make(
        spec_of(shape, strides, dtype, HOST, 0 if array.flags.writeable else READONLY), storage
    )


def shared_or_copied(array: NDArray) -> Tensor:
    try:
        return from_numpy(array)
    except ValueError:  # a layout that cannot be shared, but can be copied
        return from_data(array, None)


def array_beside(data: Any, tensors: Sequence[Tensor]) -> Tensor:
    """An array as the operand of an operator on these tensors, and on their device.

    No version counter sees a write to an array, so it is copied if autograd might save it.
    """
    may_be_saved = mode.grad_enabled and any(
        each._spec.flags & (TRACKING | BATCHED) for each in tensors
    )
    array = plain_array(data)
    is_copied = may_be_saved or mode.recorder is not None
    operand = from_data(array, None) if is_copied else shared_or_copied(array)
    away = next((each._spec.device for each in tensors if each._spec.device is not HOST), None)
    return operand if away is None else operand.to(away)


def as_wide_as_scalars(operand: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """To NumPy a 0-dim tensor is an array, so it is not rounded or wrapped to suit another."""
    dtype = operand._spec.dtype
    for each in tensors:
        kinds = each._spec.dtype.kind, dtype.kind
        if not each._spec.ndim and (min(kinds) >= FLOATING or kinds == (INTEGER, INTEGER)):
            dtype = promote_types(dtype, each._spec.dtype)
    return operand if dtype is operand._spec.dtype else operand.to(dtype)


def array_operand(data: Any, tensors: Sequence[Tensor]) -> Tensor:
    return as_wide_as_scalars(array_beside(data, tensors), tensors)


def _shared_array(tensor: Tensor) -> NDArray:
    spec, size = tensor._spec, tensor._spec.dtype.itemsize
    if spec.flags & BATCHED:
        raise RuntimeError(
            "vmap: a batched tensor stands for many values, so it cannot be read by "
            "item(), bool(), "
            "tolist() or numpy(), nor decide a shape as in nonzero(). Use where() to choose."
        )
    if spec.flags & SPARSE:
        refuse_sparse("reading the elements")
    interrupt(_READS)
    offset = tensor._offset if spec.numel else 0
    memory = backend_of(spec.device).fetch(tensor._storage, offset, spec.span, spec.dtype)
    if not spec.numel:
        return np.empty(spec.shape, spec.dtype.numpy)
    strides = [
        stride * size if n > 1 else min(stride * size, 2**62)
        for n, stride in zip(spec.shape, spec.strides)
    ]
    return np.ndarray(spec.shape, spec.dtype.numpy, memory, 0, strides)


def host_values(tensor: Tensor) -> NDArray:
    """The values of any tensor, copied only if they must be. bfloat16 comes as float32."""
    spec = tensor._spec
    has_costly_gaps = spec.span > spec.numel and not backend_of(spec.device).shares_host_memory
    if spec.flags & (CONJ | NEG | ZERO) or spec.dtype is bfloat16 or has_costly_gaps:
        dtype = float32 if spec.dtype is bfloat16 else spec.dtype
        tensor = convert(alias(tensor, spec.untracked), spec.fresh(dtype))
    return _shared_array(tensor)


def numpy(self: Tensor, *, force: bool = False) -> NDArray:
    """An array over the tensor's own memory. With ``force``, a copy where that is impossible."""
    spec = refreshed(self)._spec
    if spec.dtype is bfloat16:
        raise TypeError("NumPy has no bfloat16: use .float().numpy()")
    if force:
        return host_values(self)
    if spec.device is not HOST:
        raise TypeError(
            f"can't convert {spec.device} device type tensor to numpy: use .cpu() first"
        )
    check_shareable(self, "call numpy()", ".numpy()")
    return _shared_array(self)


def is_differentiated(tensor: Tensor) -> bool:
    """Whether an operator on it would now have a gradient or a tangent."""
    if mode.grad_enabled and refreshed(tensor)._spec.flags & GRAD:
        return True
    return mode.forward_enabled and tensor._tangents is not None and bool(levels_of([tensor]))


def check_shareable(
    tensor: Tensor, action: str, call: str, error: type[Exception] = RuntimeError
) -> None:
    """Raise if another library would misread the memory, or a derivative would be lost."""
    spec = refreshed(tensor)._spec
    if not spec.flags:
        return
    for blocked, what, remedy in (
        (spec.flags & GRAD and mode.grad_enabled, "requires grad", "detach()"),
        (is_differentiated(tensor), "has a forward-mode tangent", "detach()"),
        (spec.flags & CONJ, "has conjugate bit set", "resolve_conj()"),
        (spec.flags & NEG, "has negative bit set", "resolve_neg()"),
        (spec.flags & ZERO, "is a zero tensor, with no memory to share", "clone()"),
    ):
        if blocked:
            raise error(f"Can't {action} on Tensor that {what}. Use tensor.{remedy}{call} instead.")


def item(self: Tensor) -> Any:
    """The one element, as a Python number."""
    spec, storage = self._spec, self._storage
    if spec.numel != 1:
        raise RuntimeError(f"a Tensor with {spec.numel} elements cannot be converted to Scalar")
    is_plain = type(storage) is np.ndarray and not spec.flags & (CONJ | NEG)
    is_plain = is_plain and mode.recorder is None
    if is_plain and storage.dtype is spec.dtype.numpy and spec.dtype is not bfloat16:
        return storage.item(self._offset)
    return host_values(self).item()


def tolist(self: Tensor) -> Any:
    """The elements, as nested lists of Python numbers."""
    return host_values(self).tolist()


def data_ptr(self: Tensor) -> int:
    """The address of the first element; 0 for a tensor with no memory."""
    if self._spec.flags & SPARSE:
        refuse_sparse("data_ptr()")
    interrupt("it takes the address of a tensor")
    storage = self._storage
    start = (
        storage.ctypes.data if isinstance(storage, np.ndarray) else getattr(storage, "address", 0)
    )
    return (
        int(start) + self._offset * self._spec.dtype.itemsize if start and self._spec.numel else 0
    )


def _unpacked(data: Any, found: set[DType], depth: int) -> Any:
    """Nested data as NumPy can read it. The dtypes met on the way go into ``found``."""
    if isinstance(data, AnyTensor):
        found.add(data._spec.dtype)
        values = host_values(data)
        return values.reshape(()) if depth and values.size == 1 else values  # as PyTorch reads it
    if isinstance(data, (np.ndarray, np.generic)):
        found.add(dtype_of(data.dtype))
        return plain_array(data) if isinstance(data, np.ndarray) else data
    if isinstance(data, Sequence) and not isinstance(data, (str, bytes)):
        if depth >= layout.MAX_REDUCED_DIMS:
            raise ValueError(
                f"too many dimensions: nested data has at most {layout.MAX_REDUCED_DIMS}"
            )
        kinds = set(map(type, data))
        if not kinds <= OF_NUMBER.keys():
            return [_unpacked(each, found, depth + 1) for each in data]
        found.update(dtypes.default_of_kind(OF_NUMBER[kind].kind) for kind in kinds)
        return data
    if (number := as_operand(data)) is not None:
        found.add(dtypes.default_of_kind(OF_NUMBER[type(number)].kind))
        return number
    if hasattr(data, "__array__"):
        return _unpacked(np.asarray(data), found, depth)
    error = TypeError if isinstance(data, (str, bytes)) else RuntimeError
    raise error(
        f"Could not infer dtype of {type(data).__name__}: expected numbers, arrays or tensors"
    )


def from_data(data: Any, dtype: DType | None) -> Tensor:
    """A new CPU tensor from numbers, arrays and tensors, nested in any sequences."""
    found: set[DType] = set()
    values = _unpacked(data, found, 0)
    if dtype is None:
        dtype = found.pop() if found else dtypes.get_default_dtype()
        for each in found:
            dtype = promote_types(dtype, each)
    try:
        with np.errstate(all="ignore"):
            array = np.array(values, float32.numpy if dtype is bfloat16 else dtype.numpy, order="C")
    except OverflowError as error:
        raise RuntimeError(
            f"value cannot be converted to type {dtype} without overflow: {error}"
        ) from None
    tensor = _over(array)
    tensor = tensor if mode.recorder is None else mode.recorder.constant(tensor)
    return convert(tensor, tensor._spec.fresh(dtype)) if dtype is bfloat16 else tensor


def is_nonzero(input: Tensor) -> bool:
    """The truth of a tensor with one element."""
    check_tensor(input, "is_nonzero")
    if input._spec.numel != 1:
        amount = "more than one value" if input._spec.numel else "no values"
        raise RuntimeError(
            f"Boolean value of Tensor with {amount} is ambiguous (shape "
            f"{list(input._spec.shape)}): use .any() or .all()"
        )
    return bool(item(input))
