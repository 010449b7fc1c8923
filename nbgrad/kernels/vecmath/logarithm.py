"""Logarithms. Each writes x as 2^k (1 + f), with 1 + f between √½ and √2."""

import math

from nbgrad.core.dtypes import float32
from nbgrad.kernels.expr import Expr, constant, fma, libm, rarely, select
from nbgrad.kernels.vecmath.arithmetic import FORMATS, exact_product, exact_sum, polynomial
from nbgrad.kernels.vecmath.coefficients import (
    ATANH,
    LN2,
    LOG,
    LOG2_E,
    LOG10_2,
    LOG10_E,
    PRECISE_LOG,
    SHORT_LN2,
    TWELFTH,
)


def _exponent(x: Expr) -> tuple[Expr, Expr]:
    """k as a float, and as what multiplying by 2^k adds to a float's bits."""
    form = FORMATS[x.dtype]
    distance = x.bitcast() - constant(math.sqrt(0.5), x.dtype).bitcast()
    step = distance & -(1 << form.fraction_bits)
    if x.dtype is float32:
        return (distance >> form.fraction_bits).cast(float32), step
    # AVX2 can neither convert nor sign-extend 64 bits. Flipping k's sign bit adds a known offset.
    offset_rounder = constant(form.rounder + 2 * (form.bias + 1), x.dtype)
    shifted = distance.shift_unsigned(form.fraction_bits) ^ offset_rounder.bitcast()
    return shifted.bitcast() - offset_rounder, step


def _reduce(x: Expr) -> tuple[Expr, Expr]:
    """k and f, both exact, for a positive normal x."""
    k, step = _exponent(x)
    return k, (x.bitcast() - step).bitcast() - 1


def _tail_factors(f: Expr) -> tuple[Expr, Expr]:
    """Two numbers whose product is ``log(1 + f) - f``."""
    if f.dtype is float32:
        return f * f, polynomial(f, LOG[float32])
    # Here a division saves a dozen terms: log(1 + f) = 2 atanh(s), and 2s = f - sf.
    s = f / (f + 2)
    z = s * s
    return s, fma(z, polynomial(z, [2 * c for c in ATANH[f.dtype]]), -f)


def _natural(k: Expr, f: Expr) -> Expr:
    return fma(k, LN2[f.dtype][0], fma(*_tail_factors(f), f))


def _rebased(f: Expr, log_e: tuple[float, ...], extra: Expr | None = None) -> Expr:
    """``log(1 + f) * log_e + extra``, without rounding the natural logarithm first."""
    high, low = log_e
    left, right = _tail_factors(f)
    small = f * low if extra is None else fma(f, low, extra)
    return fma(f, high, fma(left * right, high, small))


def is_normal_or_zero(x: Expr) -> Expr:
    """False for negative numbers too."""
    return (x >= FORMATS[x.dtype].tiny) & (x < math.inf) | (x == 0)


def _with_special_cases(name: str, x: Expr, usual: Expr) -> Expr:
    return rarely(~is_normal_or_zero(x), libm(name, x), select(x == 0, -math.inf, usual))


def log(x: Expr) -> Expr:
    return _with_special_cases("log", x, _natural(*_reduce(x)))


def log2(x: Expr) -> Expr:
    k, f = _reduce(x)
    return _with_special_cases("log2", x, k + _rebased(f, LOG2_E[x.dtype]))


def log10(x: Expr) -> Expr:
    k, f = _reduce(x)
    high, low = LOG10_2[x.dtype]
    return _with_special_cases("log10", x, fma(k, high, _rebased(f, LOG10_E[x.dtype], k * low)))


def log1p(x: Expr) -> Expr:
    k, step = _exponent(x + 1)
    shrink = (constant(1, x.dtype).bitcast() - step).bitcast()
    f = fma(x, shrink, shrink - 1)  # from x itself, as 1 + x has lost its low bits
    usual = select(x == -1, -math.inf, _natural(k, f).copysign(x))
    ordinary = (x >= -1) & (x < 1 / FORMATS[x.dtype].tiny)
    return rarely(~ordinary, libm("log1p", x), usual)


def precise_log(x: Expr) -> tuple[Expr, Expr]:
    """The logarithm of a positive normal number, as a sum with about a dozen extra bits.

    log(1 + f) = s + s³/12 + s⁵ P(s²) for s = f / (1 + f/2). The rounding errors of the first two
    terms are collected in ``low``.
    """
    k, f = _reduce(x)
    half = f * 0.5
    reciprocal = 1 / (half + 1)
    s = f * reciprocal
    s_lost = fma(-s, half, f - s) * reciprocal
    z, z_lost = exact_product(s, s)
    cube, cube_lost = exact_product(s, z)
    twelfth, twelfth_lost = TWELFTH[x.dtype]
    series = fma(cube, twelfth, s)
    low = fma(cube, twelfth, s - series)
    low = fma(fma(s, z_lost, cube_lost), twelfth, low)
    # The derivative of the whole series in s, 1 / (1 - z/4), to the precision that matters.
    slope = (1.0, 1 / 4) if x.dtype is float32 else (1.0, 1 / 4, 1 / 16)
    low = fma(s_lost, polynomial(z, slope), low)
    low = fma(cube, polynomial(z, (twelfth_lost, *PRECISE_LOG[x.dtype])), low)
    ln2, ln2_lost = SHORT_LN2[x.dtype]
    high = fma(k, ln2, series)
    return exact_sum(high, fma(k, ln2_lost, low) + (fma(k, ln2, -high) + series))
