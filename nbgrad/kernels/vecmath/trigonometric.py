"""Circular functions and their inverses."""

import math

from nbgrad.core.dtypes import float32, float64
from nbgrad.kernels.expr import Expr, constant, fma, libm, rarely, select
from nbgrad.kernels.vecmath.arithmetic import (
    exact_product,
    exact_sum,
    nearest_whole,
    negate_if_odd,
    polynomial,
)
from nbgrad.kernels.vecmath.coefficients import ASIN, ATAN, HALF_PI, POSITIVE_PI, SIN, TAN

# Beyond this, the rounding of x / π would take the reduced argument out of the fitted interval.
_REDUCIBLE = {float32: 2.0**17, float64: 2.0**40}


def _unless_huge(name: str, x: Expr, usual: Expr) -> Expr:
    return rarely(abs(x) > _REDUCIBLE[x.dtype], libm(name, x), usual)


def _sine(r: Expr) -> Expr:
    """sin(r) for |r| up to about π/2.

    Keeping the leading term out of Horner's rule costs a multiplication, but saves the rounding
    that could take the result above 1.
    """
    z = r * r
    leading, *rest = SIN[r.dtype]
    return fma(r, fma(z, leading, z * z * polynomial(z, rest)), r)


def sin(x: Expr) -> Expr:
    k, parity = nearest_whole(x, 1 / math.pi)
    r = x
    for part in POSITIVE_PI[x.dtype]:  # a negative part would turn -0 into +0
        r = fma(k, -part, r)
    return _unless_huge("sin", x, negate_if_odd(_sine(r), parity))


def cos(x: Expr) -> Expr:
    k, parity = nearest_whole(fma(x, 1 / math.pi, 0.5))
    r, nearest_zero = x, k - 0.5
    for part in HALF_PI[x.dtype]:
        r = fma(nearest_zero, -2 * part, r)
    return _unless_huge("cos", x, negate_if_odd(_sine(r), parity))


def tan(x: Expr) -> Expr:
    """tan(r) or -1 / tan(r). Both magnify errors, so r and tan(r) carry what rounding lost."""
    first, second, third = HALF_PI[x.dtype]
    k, parity = nearest_whole(x, 2 / math.pi)
    shift, shift_lost = exact_product(k, -second)
    r, r_lost = exact_sum(fma(k, -first, x), shift)
    r_lost = r_lost + fma(k, -third, shift_lost)
    z = r * r
    t, t_lost = exact_sum(r, fma(r * z, polynomial(z, TAN[x.dtype]), fma(r_lost, z, r_lost)))
    odd = (parity & 1) != 0
    inverse = -1 / t
    refined = fma(inverse, fma(inverse, t_lost, fma(inverse, t, 1.0)), inverse)
    return _unless_huge("tan", x, select(odd, refined, select(x == 0, x, t)))


def _angle(quarters: Expr, head: Expr, z: Expr, coefficients: tuple[float, ...]) -> Expr:
    """``quarters * π/2 + head + head z P(z)``, with the small terms summed apart."""
    high, low, _ = HALF_PI[z.dtype]
    return fma(quarters, high, head) + fma(head * z, polynomial(z, coefficients), quarters * low)


def _where(condition: Expr, if_true: float, if_false: float, like: Expr) -> Expr:
    return select(condition, constant(if_true, like.dtype), if_false)


def _half_angle(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Whether |x| > 1/2, the polynomial's variable z, and 2√z for acos|x| = 2 asin(√z)."""
    steep = abs(x) > 0.5
    z = select(steep, fma(abs(x), -0.5, 0.5), x * x)
    return steep, z, fma(abs(x), -2.0, 2.0).sqrt()


def asin(x: Expr) -> Expr:
    steep, z, chord = _half_angle(x)
    head = select(steep, -chord, abs(x))
    high, low, _ = HALF_PI[x.dtype]
    half = _where(steep, 0.5, 0, x)  # π/2 goes in as two halves, of which the first adds exactly
    tail = fma(head * z, polynomial(z, ASIN[x.dtype]), half * (2 * low))
    return fma(half, high, fma(half, high, head) + tail).copysign(x)


def acos(x: Expr) -> Expr:
    steep, z, chord = _half_angle(x)
    quarters = select(steep, _where(x < 0, 2, 0, x), 1.0)
    return _angle(quarters, select(steep, chord.copysign(x), -x), z, ASIN[x.dtype])


def atan(x: Expr) -> Expr:
    steep = abs(x) > 1
    ratio = select(steep, -1 / abs(x), abs(x))
    return _angle(_where(steep, 1, 0, x), ratio, ratio * ratio, ATAN[x.dtype]).copysign(x)


def atan2(y: Expr, x: Expr) -> Expr:
    rise, run = abs(y), abs(x)
    steep, leftward = rise > run, x.bitcast() < 0
    ratio = select(steep, run, rise) / select(steep, rise, run)
    ratio = select(rise == run, _where(run == 0, 0, 1, x), ratio)  # 0 / 0 and inf / inf
    quarters = select(steep, 1.0, _where(leftward, 2, 0, x))
    head = select(steep ^ leftward, -ratio, ratio)
    return _angle(quarters, head, ratio * ratio, ATAN[x.dtype]).copysign(y)
