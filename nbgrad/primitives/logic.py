"""Comparisons, tests, selection and bitwise operators."""

import functools
import operator
from math import inf
from typing import Any

from nbgrad.core.dtypes import BOOLEAN, INTEGER, bool_
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.spec import Key, Spec
from nbgrad.kernels.expr import select
from nbgrad.kernels.values import cast, choose, parts
from nbgrad.primitives.define import REAL, TO_BOOL, pointwise


def needs_a_tensor(common: DType, *keys: Key) -> None:
    if not any(isinstance(key, Spec) for key in keys):
        raise TypeError("at least one operand must be a Tensor, but all are numbers")


_equality = pointwise(promote=TO_BOOL, numbers=["y"])
_ordering = pointwise(promote=TO_BOOL, numbers=["y"], kinds=REAL)
_test = pointwise(promote=TO_BOOL)
_real_test = pointwise(promote=TO_BOOL, kinds=REAL)
_bitwise = pointwise(kinds=(BOOLEAN, INTEGER), numbers=["x", "y"], check=needs_a_tensor)
_shift = pointwise(kinds=[INTEGER], numbers=["x", "y"], check=needs_a_tensor)


@_equality
def eq(x: Any, y: Any) -> Any:
    """Whether ``input == other``, element by element."""
    return x == y


@_equality
def ne(x: Any, y: Any) -> Any:
    """Whether ``input != other``, element by element."""
    return x != y


@_ordering
def lt(x: Any, y: Any) -> Any:
    """Whether ``input < other``, element by element."""
    return x < y


@_ordering
def le(x: Any, y: Any) -> Any:
    """Whether ``input <= other``, element by element."""
    return x <= y


@_ordering
def gt(x: Any, y: Any) -> Any:
    """Whether ``input > other``, element by element."""
    return x > y


@_ordering
def ge(x: Any, y: Any) -> Any:
    """Whether ``input >= other``, element by element."""
    return x >= y


@_test
def isnan(x: Any) -> Any:
    """Whether each element is NaN, or has a part that is."""
    return x != x


@_test
def isinf(x: Any) -> Any:
    """Whether each element is infinite, or has a part that is."""
    if x.dtype.kind <= INTEGER:
        return cast(False, bool_)
    return functools.reduce(operator.or_, [abs(part) == inf for part in parts(x)])


@_real_test
def isposinf(x: Any) -> Any:
    """Whether each element is ``inf``."""
    return isinf(x) & (x > 0)


@_real_test
def isneginf(x: Any) -> Any:
    """Whether each element is ``-inf``."""
    return isinf(x) & (x < 0)


@_real_test
def signbit(x: Any) -> Any:
    """Whether each element has its sign bit set, as -0.0 does."""
    return (x.bitcast() if x.dtype.is_floating_point else x) < 0


@_test
def isreal(x: Any) -> Any:
    """Whether each element's imaginary part is zero."""
    return x.imag == 0 if x.dtype.is_complex else cast(True, bool_)


@_test
def isfinite(x: Any) -> Any:
    """Whether each element is neither infinite nor NaN."""
    return ~(isnan(x) | isinf(x))


@pointwise(
    promote=TO_BOOL,
    name="isclose",
    exact=["rtol", "atol", "equal_nan"],
    factors=["rtol", "atol", "equal_nan"],
)
def is_within(x: Any, y: Any, rtol: Any, atol: Any, equal_nan: Any) -> Any:
    if x.dtype.kind <= INTEGER:
        x, y = cast(x, rtol.dtype), cast(y, rtol.dtype)
    error = abs(x - y)
    allowed = atol.cast(error.dtype) + rtol.cast(error.dtype) * abs(y)
    return (x == y) | ((error < inf) & (error <= allowed)) | (equal_nan & isnan(x) & isnan(y))


@_test
def logical_not(x: Any) -> Any:
    """Whether each element is zero."""
    return x == 0


@_test
def logical_and(x: Any, y: Any) -> Any:
    """Whether both elements are non-zero."""
    return (x != 0) & (y != 0)


@_test
def logical_or(x: Any, y: Any) -> Any:
    """Whether either element is non-zero."""
    return (x != 0) | (y != 0)


@_test
def logical_xor(x: Any, y: Any) -> Any:
    """Whether exactly one of the two elements is non-zero."""
    return (x != 0) ^ (y != 0)


@pointwise(kinds=(BOOLEAN, INTEGER))
def bitwise_not(x: Any) -> Any:
    """``~input``, for integers and booleans."""
    return ~x


@_bitwise
def bitwise_and(x: Any, y: Any) -> Any:
    """``input & other``, for integers and booleans."""
    return x & y


@_bitwise
def bitwise_or(x: Any, y: Any) -> Any:
    """``input | other``, for integers and booleans."""
    return x | y


@_bitwise
def bitwise_xor(x: Any, y: Any) -> Any:
    """``input ^ other``, for integers and booleans."""
    return x ^ y


def _is_a_shift(count: Any) -> Any:
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


@_shift
def bitwise_left_shift(x: Any, y: Any) -> Any:
    """``input << other``. A count that is negative or too large shifts every bit out."""
    return select(_is_a_shift(y), x << y, 0)


@_shift
def bitwise_right_shift(x: Any, y: Any) -> Any:
    """``input >> other``. A count that is negative or too large shifts every bit out."""
    return select(_is_a_shift(y), x >> y, x >> (8 * x.dtype.itemsize - 1) >> 1)


def _check_condition(common: DType, *keys: Any, position: int) -> None:
    if keys[position].dtype is not bool_:
        raise RuntimeError(f"expected a boolean tensor as the mask, but got {keys[position].dtype}")


@pointwise(
    derivative=(
        None,
        lambda g, condition: where(condition, g, 0),  # type: ignore[has-type]
        lambda g, condition: where(condition, 0, g),  # type: ignore[has-type]
    ),
    exact=["condition"],
    numbers=["x", "y"],
    check=functools.partial(_check_condition, position=0),
)
def where(condition: Any, x: Any, y: Any) -> Any:
    return choose(condition, x, y)


@pointwise(
    derivative=(lambda g, mask: where(mask, 0, g), None, lambda g, mask: where(mask, g, 0)),
    exact=["mask"],
    contiguous=lambda *keys: True,
    factors=["value"],
    check=functools.partial(_check_condition, position=1),
)
def masked_fill(x: Any, mask: Any, value: Any) -> Any:
    return choose(mask, value, x)


@pointwise(
    derivative=[lambda g, rank, limit: where(rank <= limit, g, 0)],
    exact=["rank", "limit"],
    contiguous=lambda *keys: True,
)
def keep_up_to(x: Any, rank: Any, limit: Any) -> Any:
    return choose(rank <= limit, x, 0)
