"""Rounding, extremes and clamps."""

import operator
from math import inf
from typing import Any

from nbgrad.core.dtypes import FLOATING, INTEGER, bool_, iinfo
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.expr import select
from nbgrad.primitives.arithmetic import ORDERED, sign
from nbgrad.primitives.define import INT_TO_FLOAT, REAL, Operator, pointwise
from nbgrad.primitives.logic import isfinite, where

_rounding = pointwise(kinds=ORDERED)


@_rounding
def floor(x: Any) -> Any:
    """Round each element down to a whole number."""
    return x.floor() if x.dtype.is_floating_point else x


@_rounding
def ceil(x: Any) -> Any:
    """Round each element up to a whole number."""
    return x.ceil() if x.dtype.is_floating_point else x


@_rounding
def trunc(x: Any) -> Any:
    """Round each element toward zero, to a whole number."""
    return x.trunc() if x.dtype.is_floating_point else x


@pointwise(name="round", kinds=ORDERED)
def round_even(x: Any) -> Any:
    return x.rint() if x.dtype.is_floating_point else x


@pointwise(name="round", kinds=[FLOATING], factors=["up", "down"])
def round_scaled(x: Any, up: Any, down: Any) -> Any:
    """One of the two powers of ten is 1. Neither is a fraction, as that would be inexact."""
    scaled = x * up / down
    return select(isfinite(scaled), scaled.rint() * down / up, x)


@pointwise(
    promote=INT_TO_FLOAT,
    kinds=REAL,
    numbers=["y"],
    derivative=(lambda g, x, out: g * (sign(x) * sign(out)), None),
)
def copysign(x: Any, y: Any) -> Any:
    """The magnitude of ``input`` with the sign of ``other``, which a zero has too."""
    return x.copysign(y)


@pointwise(kinds=[FLOATING], derivative=[lambda g: g])
def frac(x: Any) -> Any:
    """What `trunc` takes off each element."""
    return x - x.trunc()


@pointwise(kinds=REAL)
def heaviside(x: Any, at_zero: Any) -> Any:
    """0 for a negative element, 1 for a positive one, and the second operand for zero."""
    return select(x == 0, at_zero, (x > 0).cast(x.dtype))


def limits_of(dtype: DType) -> tuple[float, float]:
    """The identities of `maximum` and `minimum`."""
    if dtype.kind == INTEGER:
        return iinfo(dtype).min, iinfo(dtype).max
    return (False, True) if dtype is bool_ else (-inf, inf)


def _ignoring_nan(name: str, wins: Any, meaning: str) -> Operator:
    def is_first(x: Any, y: Any) -> Any:
        return wins(x, y) | (y != y)

    def body(x: Any, y: Any) -> Any:
        return select(is_first(x, y), x, y)

    body.__name__, body.__doc__ = name, f"The {meaning} of each pair of elements, ignoring a NaN."
    rules = lambda g, x, y: where(is_first(x, y), g, 0), lambda g, x, y: where(is_first(x, y), 0, g)
    return pointwise(kinds=REAL, derivative=rules)(body)


fmax = _ignoring_nan("fmax", operator.ge, "larger")
fmin = _ignoring_nan("fmin", operator.le, "smaller")


def _shared_if_tied(g: Any, loses: Any, ties: Any) -> Any:
    return where(loses, 0, where(ties, g * 0.5, g))


@pointwise(
    kinds=REAL,
    derivative=(
        lambda g, x, y: _shared_if_tied(g, x < y, x == y),
        lambda g, x, y: _shared_if_tied(g, x > y, x == y),
    ),
)
def maximum(x: Any, y: Any) -> Any:
    """The larger of each pair of elements, or NaN if either is NaN."""
    return select(x != x, x, select(x > y, x, y))


@pointwise(
    kinds=REAL,
    derivative=(
        lambda g, x, y: _shared_if_tied(g, x > y, x == y),
        lambda g, x, y: _shared_if_tied(g, x < y, x == y),
    ),
)
def minimum(x: Any, y: Any) -> Any:
    """The smaller of each pair of elements, or NaN if either is NaN."""
    return select(x != x, x, select(x < y, x, y))


@pointwise(
    kinds=REAL,
    numbers=["low"],
    derivative=(lambda g, x, low: where(x >= low, g, 0), lambda g, x, low: where(x < low, g, 0)),
)
def clamp_min(x: Any, low: Any) -> Any:
    return maximum(low, x)


@pointwise(
    kinds=REAL,
    numbers=["high"],
    derivative=(
        lambda g, x, high: where(x <= high, g, 0),
        lambda g, x, high: where(x > high, g, 0),
    ),
)
def clamp_max(x: Any, high: Any) -> Any:
    return minimum(high, x)


@pointwise(
    kinds=REAL,
    numbers=["low", "high"],
    derivative=(
        lambda g, x, low, high: where((x >= low) & (x <= high), g, 0),
        lambda g, x, low, high: where((x < low) & (low < high), g, 0),
        lambda g, x, low, high: where((x > high) | (high < low), g, 0),
    ),
)
def clamp(x: Any, low: Any, high: Any) -> Any:
    return clamp_max(clamp_min(x, low), high)


@pointwise(kinds=ORDERED, derivative=[lambda g, out: where(out <= 0, 0, g)])
def relu(x: Any) -> Any:
    """Each element, or zero if it is negative."""
    return select(x < 0, 0, x)


@pointwise(
    kinds=[FLOATING],
    factors=["nan", "above", "below"],
    derivative=[lambda g, x: where(isfinite(x), g, 0)],
)
def nan_to_num(x: Any, nan: Any, above: Any, below: Any) -> Any:
    return select(isfinite(x), x, select(x > 0, above, select(x < 0, below, nan)))
