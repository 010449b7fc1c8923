"""The logarithm of the gamma function, and its derivatives.

Only `lgamma` is in C's library. The others are spelled out in calls that every device has.
"""

import functools
import math
from fractions import Fraction

from nbgrad.core.dtypes import finfo, float32, float64
from nbgrad.kernels.expr import Expr, call, constant, fma, libm, rarely, select
from nbgrad.kernels.vecmath.arithmetic import polynomial
from nbgrad.kernels.vecmath.coefficients import DIGAMMA, DIGAMMA_ROOT, LGAMMA
from nbgrad.kernels.vecmath.exponential import LOG_2
from nbgrad.kernels.vecmath.logarithm import log

HIGHEST_ORDER = 170  # of `polygamma`: the last whose factorial is a finite float64

_FITTED_UP_TO = 8  # the polynomials in log(x / 2) cover 1/2 to here, and Stirling's series the rest
_SERIES_TERMS = {float32: 3, float64: 8}
_SUMMED_TERMS = {float32: 6, float64: 10}  # of the zeta function, before its series takes over


@functools.cache
def _bernoulli(n: int) -> Fraction:
    earlier = sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return -Fraction(earlier, n + 1) if n else Fraction(1)


def _series(inverse: Expr, order: int) -> Expr:
    """The sum of B(k) (k + order - 1)! / k! / x^(k - 2) over even k, without a factor of order!."""
    coefficients = [
        _bernoulli(k) * math.factorial(k + order - 1) / math.factorial(k)
        for k in range(2, 2 * _SERIES_TERMS[inverse.dtype] + 1, 2)
    ]
    scale = math.factorial(max(order, 0))
    return polynomial(inverse * inverse, [float(each / scale) for each in coefficients])


def lgamma(x: Expr) -> Expr:
    """The zeros at 1 and 2 are factors, so that the error is relative beside them too."""
    small = x < 0.5  # then go by way of x + 1
    u, inverse = log(select(small, x + 1, x) * 0.5), 1 / x
    zeros = (x - 1) * select(small, x, x - 2)
    near = fma(zeros, polynomial(u, LGAMMA[x.dtype]), 0.0)  # adding 0 makes lgamma(1) a positive 0
    near = rarely(small, near - log(x), near)
    rest = fma(inverse, _series(inverse, -1), (math.log(math.tau) - 1) / 2)
    far = fma(x - 0.5, u + (LOG_2 - 1), rest)
    ordinary = (x >= 0) & (x < math.inf)
    return rarely(~ordinary, libm("lgamma", x), select(x > _FITTED_UP_TO, far, near))


def _pi_cotangent(x: Expr) -> Expr:
    """π cot(πx), reduced exactly so that it is accurate beside its poles and zeros."""
    r = x - x.rint()
    steep = abs(r) < 0.25
    tangent = call("tan", math.pi * select(steep, r, constant(0.5, x.dtype).copysign(r) - r))
    return select(steep, math.pi / tangent, math.pi * tangent)


def _is_pole(x: Expr) -> Expr:
    return x == x.rint()


def digamma(x: Expr) -> Expr:
    """As in `lgamma`, the zero is a factor."""
    size = select(x < 0, 1 - x, x)
    small = size < 0.5
    y, inverse = select(small, size + 1, size), 1 / size
    u, (root, root_lost) = call("log", y * 0.5), DIGAMMA_ROOT[x.dtype]
    near = (y - root - root_lost) * polynomial(u, DIGAMMA[x.dtype]) - select(small, inverse, 0.0)
    far = u + fma(-inverse, fma(inverse, _series(inverse, 0), 0.5), LOG_2)
    value = select(size > _FITTED_UP_TO, far, near)
    return rarely(x < 0, select(_is_pole(x), math.nan, value - _pi_cotangent(x)), value)


def _power(base: Expr, exponent: int) -> Expr:
    if exponent == 1:
        return base
    root = _power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


def _zeta(order: int, x: Expr) -> Expr:
    """The sum of 1 / (x + k)^(order + 1) over k >= 0, by the Euler-Maclaurin formula."""
    count = _SUMMED_TERMS[x.dtype]
    inverse = 1 / (x + count)
    total = fma(inverse, fma(inverse, _series(inverse, order), 0.5), 1 / order)
    total = total * _power(inverse, order)
    for k in reversed(range(count)):
        total = total + _power(1 / (x + k), order + 1)
    return total


def _two_sided_zeta(order: int, x: Expr) -> Expr:
    """The same sum over every integer k, which is a polynomial in t = π cot(πx)."""
    coefficients = [0.0, 1.0]
    for n in range(1, order + 1):  # differentiate: the slope of t is -(π² + t²)
        slope = [k * each / n for k, each in enumerate(coefficients)][1:]
        coefficients = [math.pi**2 * a + b for a, b in zip([*slope, 0, 0], [0, 0, *slope])]
    largest, t = finfo(x.dtype).max, _pi_cotangent(x)
    even = polynomial(t * t, [min(each, largest) for each in coefficients[1 - order % 2 :: 2]])
    return even if order % 2 else even * t


def polygamma(order: int, x: Expr) -> Expr:
    """The derivative of `digamma` of an order from 1 to `HIGHEST_ORDER`."""
    zeta = _zeta(order, select(x < 0, 1 - x, x))
    reflected = _two_sided_zeta(order, x) - (zeta if order % 2 else -zeta)
    zeta = rarely(x < 0, select(_is_pole(x), math.inf, reflected), zeta)
    factorial = math.factorial(order)
    scale = factorial if factorial < finfo(x.dtype).max else math.inf
    return zeta * (scale if order % 2 else -scale)
