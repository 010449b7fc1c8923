"""Python numbers as arguments."""

import functools
import math
from typing import Any

from nbgrad.core import dtypes
from nbgrad.core.dtypes import BOOLEAN, INTEGER, OF_NUMBER
from nbgrad.core.dtypes import dtype as DType
from nbgrad.graph.base import AnyTensor
from nbgrad.graph.plans import as_operand

type Number = bool | int | float | complex


def as_number(value: Any, what: str) -> Any:
    """A Python number from one, a NumPy scalar or a 0-dim tensor."""
    if type(value) in OF_NUMBER:
        return value
    number = as_operand(value)
    if isinstance(number, AnyTensor):
        number = number.item() if number._spec.ndim == 0 else None
    if number is None:
        raise TypeError(f"{what} must be a number, not {type(value).__name__}")
    return number


def as_real(value: Any, what: str) -> Any:
    number = as_number(value, what)
    if type(number) is complex:
        raise TypeError(f"{what} must be a real number, not {number}")
    return number


@functools.cache
def _bounds(dtype: DType) -> tuple[float, float]:
    if dtype.kind == BOOLEAN:
        return -math.inf, math.inf
    if dtype.kind == INTEGER:  # an unsigned type takes small negative numbers, which wrap
        limits = dtypes.iinfo(dtype)
        return limits.min or -limits.max, limits.max
    return dtypes.finfo(dtype).min, dtypes.finfo(dtype).max


def check_fits(number: Any, dtype: DType) -> None:
    """Raise if storing a number in ``dtype`` would change it by more than rounding."""
    low, high = _bounds(dtype)
    if type(number) is not complex and low <= number <= high:
        return
    fits = dtype.kind == BOOLEAN or (
        (dtype.is_complex or not number.imag)
        and all(
            low <= part <= high
            or (dtype.kind > INTEGER and (part != part or abs(part) == math.inf))
            for part in (number.real, number.imag)
        )
    )
    if not fits:
        raise RuntimeError(f"value {number} cannot be converted to type {dtype} without overflow")


def check_integer_operand(number: Any, beside: Any) -> None:
    """Raise for a Python int that would wrap around on meeting a narrow integer tensor."""
    if type(number) is int and isinstance(beside, AnyTensor) and beside._spec.dtype.kind == INTEGER:
        check_fits(number, beside._spec.dtype)


def in_kind_of(whole: int, dtype: DType) -> int | float:
    """An int as a float for an inexact dtype, so that both spellings share one kernel."""
    return float(whole) if dtype.kind > INTEGER else whole


def as_fill_value(value: Any, dtype: DType, function: str) -> Any:
    """A number that fits ``dtype``, or a 0-dim tensor."""
    if not isinstance(value, AnyTensor):
        value = as_number(value, f"{function}(): the value")
        check_fits(value, dtype)
        return in_kind_of(value, dtype) if type(value) is int else value
    if value._spec.ndim:
        raise RuntimeError(
            f"{function} only supports a 0-dimensional value tensor, but got one of shape "
            f"{list(value._spec.shape)}"
        )
    if value._spec.dtype.is_complex and not dtype.is_complex:
        check_fits(value.item(), dtype)
    return value
