"""Checks that several layers share."""

import functools
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.layout import as_ints
from nbgrad.core.promotion import promote_types


def common_dtype(*tensors: Tensor) -> DType:
    return functools.reduce(promote_types, [each.dtype for each in tensors])


def floating_dtype(name: str, *tensors: Tensor) -> DType:
    """The dtype that they promote to, which has to be a floating point one."""
    dtype = common_dtype(*tensors)
    if not dtype.is_floating_point:
        raise NotImplementedError(f"{name}() needs a floating point input, but got {dtype}")
    return dtype


def per_dim(value: Any, rank: int, what: str) -> tuple[int, ...]:
    """One int for each spatial dimension, from so many or from one for all."""
    if type(value) is int:
        return (value,) * rank
    values = as_ints(value, what)
    if len(values) not in (1, rank):
        raise RuntimeError(
            f"expected {what} to be a single integer value or a list of {rank} values, but got "
            f"{what}={list(values)}"
        )
    return values * (rank // len(values))


def check_at_least(least: int, **arguments: tuple[int, ...]) -> None:
    for name, values in arguments.items():
        if min(values) < least:
            bound = "greater than zero" if least else "non-negative"
            raise RuntimeError(f"{name} must be {bound}, but got {list(values)}")


def window_count(size: int, taps: int, stride: int, dilation: int) -> int:
    """How many windows fit into a length that includes the padding."""
    return (size - dilation * (taps - 1) - 1) // stride + 1
