"""Hyperbolic functions, from the addition formulas at multiples of log(2), and their inverses."""

import math

from nbgrad.kernels.expr import Expr, fma, libm, rarely, select
from nbgrad.kernels.vecmath.arithmetic import (
    FORMATS,
    at_most,
    from_exponent_field,
    nearest_whole,
    polynomial,
)
from nbgrad.kernels.vecmath.coefficients import EXPM1, LN2, TANH
from nbgrad.kernels.vecmath.exponential import LOG_2, reduce_precisely
from nbgrad.kernels.vecmath.logarithm import log1p


def _pieces(size: Expr) -> tuple[Expr, Expr, Expr, Expr, Expr]:
    """For k log(2) + r: 2^k / 2, 2^-k / 2, cosh(r) - 1, and sinh(r) as a head and a tail."""
    bias, coefficients = FORMATS[size.dtype].bias, EXPM1[size.dtype]
    field, head, remainder = reduce_precisely(size, bias - 1)
    r = head + remainder
    z = r * r
    even = z * polynomial(z, coefficients[::2])
    tail = fma(r * z, polynomial(z, coefficients[1::2]), remainder)
    return from_exponent_field(field), from_exponent_field(2 * (bias - 1) - field), even, head, tail


def _nearly_overflows(x: Expr) -> Expr:
    return abs(x) > (FORMATS[x.dtype].bias - 2) * LOG_2


def sinh(x: Expr) -> Expr:
    rising, falling, even, head, tail = _pieces(abs(x))
    sinh_k, cosh_k = rising - falling, rising + falling
    usual = fma(cosh_k, head, sinh_k) + fma(sinh_k, even, cosh_k * tail)
    return rarely(_nearly_overflows(x), libm("sinh", x), usual.copysign(x))


def cosh(x: Expr) -> Expr:
    rising, falling, even, head, tail = _pieces(abs(x))
    odd = head + tail
    usual = rising + fma(rising, even + odd, fma(falling, even - odd, falling))
    return rarely(_nearly_overflows(x), libm("cosh", x), usual)


def tanh(x: Expr) -> Expr:
    """With |x| = k log(2) + r and t = tanh(r), e^2|x| is 4^k (1 + t) / (1 - t).

    So one polynomial both gives the answer near zero and stands in for the exponential beyond.
    """
    form = FORMATS[x.dtype]
    size = at_most(abs(x), (form.fraction_bits + 5) * LOG_2 / 2)
    near = size < 0.55  # beyond this tanh exceeds 1/2, so that 1 - complement does not cancel
    k, field = nearest_whole(size, 1 / LOG_2, (form.bias - 1) // 2)
    r = select(near, size, fma(k, -LN2[x.dtype][0], size))
    z = r * r
    t = fma(r * z, polynomial(z, TANH[x.dtype]), r)
    half_power = (field << (form.fraction_bits + 1)).bitcast()  # 4^k / 2
    complement = (1 - t) / fma(half_power - 0.5, t, half_power + 0.5)
    return select(near, t, 1 - complement).copysign(x)


def _has_a_square(size: Expr) -> Expr:
    return size < 2.0 ** (FORMATS[size.dtype].bias // 2)


def asinh(x: Expr) -> Expr:
    size = abs(x)
    usual = log1p(fma(size, size / (1 + fma(size, size, 1.0).sqrt()), size))
    return rarely(~_has_a_square(size), libm("asinh", x), usual.copysign(x))


def acosh(x: Expr) -> Expr:
    excess = x - 1
    usual = log1p(excess + fma(excess, excess, 2 * excess).sqrt())
    return rarely(~((x >= 1) & _has_a_square(x)), libm("acosh", x), usual)


def atanh(x: Expr) -> Expr:
    size, twice = abs(x), 2 * abs(x)
    usual = 0.5 * log1p(fma(twice, size / (1 - size), twice))
    return select(size > 1, math.nan, usual).copysign(x)
