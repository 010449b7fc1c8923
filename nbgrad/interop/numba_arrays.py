"""A CPU tensor as the argument of a function that Numba compiles, where it is an array.

Importing this imports Numba.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from numba import from_dtype, types
from numba.core import cgutils, errors
from numba.core.imputils import lower_cast, lower_constant
from numba.extending import NativeValue, models, register_model, unbox

from nbgrad.core.devices import HOST
from nbgrad.core.spec import READONLY, Spec

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class TensorArray(types.Array):
    """An array in all but how it is taken from Python."""

    def __init__(self, dtype: Any, ndim: int, layout: str, readonly: bool) -> None:
        self.plain = types.Array(dtype, ndim, layout, readonly=readonly)
        super().__init__(dtype, ndim, layout, readonly=readonly, name=f"tensor as {self.plain}")

    def copy(self, *given: Any, **changes: Any) -> Any:
        """Numba asks for just this change when it meets a global, which `_refuse_global` is for."""
        if not given and changes == {"readonly": True}:
            return TensorArray(self.dtype, self.ndim, self.layout, True)
        return self.plain.copy(*given, **changes)


register_model(TensorArray)(models.ArrayModel)


@functools.lru_cache(maxsize=1024)
def type_of(spec: Spec) -> TensorArray:
    """Numba would hide an error from here, so what cannot be shared is refused by `_unbox`."""
    if spec.device is not HOST:  # Numba then looks for `__cuda_array_interface__`
        raise AttributeError(f"a tensor on {spec.device} has no Numba type: use .cpu() first")
    is_fortran = spec.viewed(spec.shape[::-1], spec.strides[::-1]).contiguous
    layout = "C" if spec.contiguous else "F" if is_fortran else "A"
    return TensorArray(from_dtype(spec.dtype.numpy), spec.ndim, layout, bool(spec.flags & READONLY))


@lower_cast(TensorArray, TensorArray)
@lower_cast(TensorArray, types.Array)
@lower_cast(types.Array, TensorArray)
def _reinterpret(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return value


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
