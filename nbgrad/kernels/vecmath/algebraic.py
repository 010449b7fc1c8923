"""Powers, lengths and remainders."""

import math

from nbgrad.kernels.expr import Expr, constant, fma, libm, rarely, select
from nbgrad.kernels.vecmath.arithmetic import FORMATS, exact_product
from nbgrad.kernels.vecmath.exponential import exp_of_sum
from nbgrad.kernels.vecmath.logarithm import is_normal_or_zero, precise_log


def power(x: Expr, y: Expr) -> Expr:
    size = abs(x)
    log_high, log_low = precise_log(size)
    high, lost = exact_product(y, log_high)
    at_zero = select(y == 0, 0.0, constant(math.inf, y.dtype).copysign(-y))
    magnitude = exp_of_sum(select(size == 0, at_zero, high), fma(y, log_low, lost))

    whole, half = y.rint() == y, y * 0.5
    sign_if_odd = select(whole & (half.rint() != half), constant(-0.0, y.dtype), 0.0)
    signed = (magnitude.bitcast() | (x.bitcast() & sign_if_odd.bitcast())).bitcast()
    ordinary = is_normal_or_zero(size) & (abs(y) < math.inf) & (whole | (x >= 0))
    return rarely(~ordinary, libm("pow", x, y), signed)


def hypot(x: Expr, y: Expr) -> Expr:
    square = fma(x, x, y * y)
    ordinary = (square >= FORMATS[x.dtype].tiny) & (square < math.inf) | (x == 0) & (y == 0)
    return rarely(~ordinary, libm("hypot", x, y), square.sqrt())


def fmod(x: Expr, y: Expr) -> Expr:
    """Exact, as a small quotient rounds to at most one too many and the rest is representable."""
    dividend, divisor = abs(x), abs(y)
    quotient = dividend / divisor
    rest = fma(-quotient.trunc(), divisor, dividend)
    usual = select(rest < 0, rest + divisor, rest).copysign(x)
    ordinary = (quotient < 2.0 ** (FORMATS[x.dtype].fraction_bits + 1)) & (divisor < math.inf)
    return rarely(~ordinary, libm("fmod", x, y), usual)
