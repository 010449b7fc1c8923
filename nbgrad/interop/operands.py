"""The arguments of NumPy's functions, as tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.core import dtypes
from nbgrad.core.devices import HOST
from nbgrad.core.dtypes import FLOATING, INTEGER
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.promotion import common_dtype
from nbgrad.graph.base import AnyTensor
from nbgrad.graph.plans import as_operand, key_of
from nbgrad.ops import creation, host, joining

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def is_nest(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes, range, memoryview))


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, AnyTensor):
            yield value
        elif type(value) not in dtypes.OF_NUMBER and is_nest(value):
            yield from tensors_in(value)


def as_dtype(given: Any) -> DType | None:
    return given if given is None or isinstance(given, DType) else host.dtype_of(np.dtype(given))


def _converted(values: Sequence[Any], beside: Sequence[Tensor] = ()) -> list[Any]:
    """Tensors and Python numbers. Nested lists keep the history of the tensors in them."""
    found = [as_operand(value) for value in values]
    for position, value in enumerate(values):
        if found[position] is not None:
            continue
        if is_nest(value) and next(tensors_in(value), None) is not None:
            found[position] = joining.stack(promoted(*value, beside=beside))
        else:
            found[position] = host.array_beside(value, [*tensors_in(values), *beside])
    return found


def operands(*values: Any, beside: Sequence[Tensor] = ()) -> list[Any]:
    """Tensors and Python numbers that are to be promoted together."""
    found = _converted(values, beside)
    scalars = [each for each in values if isinstance(each, AnyTensor) and not each._spec.ndim]
    if not scalars:
        return found
    return [
        host.as_wide_as_scalars(each, scalars) if isinstance(each, AnyTensor) else each
        for each in found
    ]


def _are_alike(values: Sequence[Any], at_least: int) -> bool:
    for each in values:
        if not isinstance(each, AnyTensor) or each._spec.dtype is not values[0]._spec.dtype:
            return False
    return values[0]._spec.dtype.kind >= at_least


def promoted(
    *values: Any, at_least: int = 0, dtype: DType | None = None, beside: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Tensors of one dtype, of ``at_least`` a kind. Floats that no tensor decides are double."""
    if not values:
        raise ValueError("need at least one array")
    if dtype is None and _are_alike(values, at_least):
        return list(values)
    found = operands(*values, beside=beside)
    tensors = [each for each in found if isinstance(each, AnyTensor)]
    if dtype is None:
        dtype = common_dtype(map(key_of, found))
        kind = max(dtype.kind, at_least)
        if kind > INTEGER and all(each.dtype.kind <= INTEGER for each in tensors):
            dtype = dtypes.float64 if kind == FLOATING else dtypes.complex128
    if dtype is dtypes.uint8 and any(type(each) is int and each < 0 for each in found):
        raise OverflowError("a negative Python integer is out of bounds for uint8")
    where = next((each.device for each in (*tensors, *beside) if each.device is not HOST), HOST)
    return [
        each.to(dtype)
        if isinstance(each, AnyTensor)
        else creation.scalar_tensor(each, dtype=dtype, device=where)
        for each in found
    ]


def inexact(*values: Any) -> list[Tensor]:
    return promoted(*values, at_least=FLOATING)


def one(value: Any) -> Any:
    return value if isinstance(value, AnyTensor) else promoted(value)[0]


def floating(value: Any) -> Any:
    is_ready = isinstance(value, AnyTensor) and value._spec.dtype.kind >= FLOATING
    return value if is_ready else inexact(value)[0]


def together(*values: Any) -> list[Tensor]:
    """Tensors on one device, each of its own dtype."""
    return _converted([np.asarray(each) if np.isscalar(each) else each for each in values])


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    return np.lib.array_utils.normalize_axis_tuple(axis, ndim)


def along(a: Any, axis: int | None) -> tuple[Tensor, int]:
    """For a function that flattens its argument unless it is given an axis."""
    a = one(a)
    return (a, axis) if a.ndim and axis is not None else (a.reshape(-1), axis or 0)
