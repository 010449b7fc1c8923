"""A CPU tensor as the argument of a function that Numba compiles, where it is an array.

Importing this imports Numba.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from numba import from_dtype, types
from numba.core import cgutils, errors
from numba.core.imputils import lower_constant
from numba.extending import NativeValue, models, register_model, unbox

from nbgrad.core.devices import HOST

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class TensorArray(types.Array):
    """An array in all but how it is taken from Python."""

    def __init__(self, dtype: Any, ndim: int, layout: str, readonly: bool) -> None:
        self.plain = types.Array(dtype, ndim, layout, readonly=readonly)
        super().__init__(dtype, ndim, layout, readonly=readonly, name=f"tensor as {self.plain}")


register_model(TensorArray)(models.ArrayModel)


def type_of(tensor: Tensor) -> TensorArray:
    if tensor._spec.device is not HOST:  # Numba then looks for `__cuda_array_interface__`
        raise AttributeError(f"a tensor on {tensor.device} has no Numba type: use .cpu() first")
    array = tensor.numpy()
    flags = array.flags
    layout = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "A"
    return _type(array.dtype, array.ndim, layout, not flags.writeable)


@functools.cache
def _type(dtype: Any, ndim: int, layout: str, readonly: bool) -> TensorArray:
    return TensorArray(from_dtype(dtype), ndim, layout, readonly)


@unbox(TensorArray)
def _unbox(kind: TensorArray, tensor: Any, c: Any) -> Any:
    value = cgutils.alloca_once(c.builder, c.context.get_value_type(kind), zfill=True)
    failed = cgutils.alloca_once_value(c.builder, cgutils.true_bit)
    array = c.pyapi.call_method(tensor, "numpy")
    with c.builder.if_then(cgutils.is_not_null(c.builder, array), likely=True):
        native = c.unbox(kind.plain, array)
        c.builder.store(native.value, value)
        c.builder.store(native.is_error, failed)
        c.pyapi.decref(array)  # the native array has a reference of its own
    return NativeValue(c.builder.load(value), is_error=c.builder.load(failed))


@lower_constant(TensorArray)
def _refuse_global(context: Any, builder: Any, kind: TensorArray, tensor: Tensor) -> None:
    raise errors.TypingError(
        "a global tensor would be frozen at the values that it has now: pass it as an argument"
    )
