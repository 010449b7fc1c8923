"""Exponentials. Each writes x as k log(2) + r, so that e^x is 2^k times a polynomial in r."""

import math

from nbgrad.kernels.expr import Expr, fma, libm, rarely, select
from nbgrad.kernels.vecmath.arithmetic import (
    FORMATS,
    at_least,
    at_most,
    exact_sum,
    from_exponent_field,
    nearest_whole,
    polynomial,
)
from nbgrad.kernels.vecmath.coefficients import EXP, EXP2, EXPM1, LN2

LOG_2 = math.log(2)


def _reduce(x: Expr, offset: int) -> tuple[Expr, Expr]:
    """An integer with k + ``offset`` in its low bits, and r."""
    high, low = LN2[x.dtype]
    k, field = nearest_whole(x, 1 / LOG_2, offset)
    return field, fma(k, -low, fma(k, -high, x))


def reduce_precisely(x: Expr, offset: int, extra: Expr | None = None) -> tuple[Expr, Expr, Expr]:
    """Like `_reduce` for ``x + extra``, with r as an exact head and a small remainder."""
    high, low = LN2[x.dtype]
    k, field = nearest_whole(x, 1 / LOG_2, offset)
    return field, fma(k, -high, x), k * -low if extra is None else fma(k, -low, extra)


def _clamp(x: Expr, doubling: float) -> Expr:
    """Keep k where `_scale` works. ``doubling`` is the step in x that doubles the result."""
    bias = FORMATS[x.dtype].bias
    return at_most(at_least(x, -2 * bias * doubling), (bias + 2) * doubling)


def _scale(value: Expr, field: Expr) -> Expr:
    """``value * 2^k``, given k plus twice the bias.

    Two factors reach both the subnormals and infinity. At the lower clamp each is zero, so -inf
    and other masking values never pass through a subnormal, which is slow on many processors.
    """
    half = field.shift_unsigned(1)
    return value * from_exponent_field(half) * from_exponent_field(field - half)


def exp(x: Expr) -> Expr:
    field, r = _reduce(_clamp(x, LOG_2), 2 * FORMATS[x.dtype].bias)
    return _scale(polynomial(r, (1.0, *EXP[x.dtype])), field)


def exp2(x: Expr) -> Expr:
    x = _clamp(x, 1.0)
    k, field = nearest_whole(x, offset=2 * FORMATS[x.dtype].bias)
    return _scale(polynomial(x - k, (1.0, *EXP2[x.dtype])), field)


def _expm1_tail(head: Expr, remainder: Expr) -> Expr:
    """``e^r - 1 - head`` for ``r = head + remainder``."""
    r = head + remainder
    return fma(r * r, polynomial(r, EXPM1[r.dtype]), remainder)


def exp_of_sum(high: Expr, low: Expr) -> Expr:
    """``e^(high + low)``, so near to correctly rounded that a representable result is exact."""
    clamped = _clamp(high, LOG_2)
    low = select(clamped == high, low, 0.0)
    field, head, remainder = reduce_precisely(clamped, 2 * FORMATS[high.dtype].bias, low)
    leading, lost = exact_sum(1.0, head)
    return _scale(leading + (lost + _expm1_tail(head, remainder)), field)


def expm1(x: Expr) -> Expr:
    form = FORMATS[x.dtype]
    saturated = -(form.fraction_bits + 4) * LOG_2
    field, head, remainder = reduce_precisely(at_least(x, saturated), form.bias)
    power = from_exponent_field(field)
    usual = fma(power, _expm1_tail(head, remainder), fma(power, head, power - 1))
    return rarely(x > form.bias * LOG_2, libm("expm1", x), usual.copysign(x))


def sigmoid(x: Expr) -> Expr:
    """``2^k / (2^k + e^-r)``, whose numerator is exact.

    Both sides are scaled up, so that only the quotient can be subnormal and the numerator is zero
    at the lower clamp. The two sums and the division use up the whole 2 ulp in the worst case.
    """
    form = FORMATS[x.dtype]
    headroom = form.fraction_bits + 1
    x = at_most(at_least(x, -(form.bias + headroom) * LOG_2), (headroom + 3) * LOG_2)
    field, r = _reduce(x, form.bias + headroom)
    power, one = from_exponent_field(field), 2.0**headroom
    slope = [-one * (-1) ** n * c for n, c in enumerate((1.0, *EXPM1[x.dtype]))]
    return power / (fma(r, polynomial(r, slope), power) + one)
