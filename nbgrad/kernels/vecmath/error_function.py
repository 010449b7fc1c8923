"""The error function, its complement and their inverses."""

import math

from nbgrad.core.dtypes import float32, float64
from nbgrad.kernels.expr import Expr, fma, rarely, select
from nbgrad.kernels.vecmath.arithmetic import at_most, exact_product, polynomial
from nbgrad.kernels.vecmath.coefficients import (
    ERF,
    ERFC_ROOT,
    ERFCX,
    ERFINV,
    ERFINV_FAR_TAIL,
    ERFINV_TAIL,
)
from nbgrad.kernels.vecmath.exponential import exp_of_sum
from nbgrad.kernels.vecmath.logarithm import log

_SATURATED = {float32: 4.0, float64: 6.0}  # erf rounds to 1 here, and ERFC_ROOT's fit ends


def erf(x: Expr) -> Expr:
    """The fourth root of erfc decays gently enough for a polynomial, so no exp is needed."""
    size = at_most(abs(x), _SATURATED[x.dtype])
    near = fma(size, polynomial(size * size, ERF[x.dtype]), size)
    root = polynomial(size - 1, ERFC_ROOT[x.dtype])
    square = root * root
    return select(size < 1, near, fma(-square, square, 1.0)).copysign(x)


def _scaled_complement(size: Expr) -> Expr:
    """erfcx, which times 1 + 2x is nearly constant over the whole positive axis."""
    bounded = at_most(size, 2.0**60)
    w = bounded / (bounded + 4)
    return fma(0.5 * w, polynomial(w - 0.5, ERFCX[size.dtype]), 0.5) / (size + 0.5)


def erfc(x: Expr) -> Expr:
    square, lost = exact_product(x, x)
    tail = exp_of_sum(-square, -lost) * _scaled_complement(abs(x))
    return select(x < 0, 2 - tail, tail)


def erfcx(x: Expr) -> Expr:
    """``exp(x²) erfc(x)``."""
    right = _scaled_complement(abs(x))
    return rarely(x < 0, fma(exp_of_sum(*exact_product(x, x)), 2.0, -right), right)


def _inverse(y: Expr, gap: Expr) -> Expr:
    """The x with erf(x) = y, given 1 - y² as ``gap``. x / y is smooth in log(gap)."""
    w = -log(gap)
    root = w.sqrt()
    t = 1 / root
    far = polynomial(t - 0.125, ERFINV_FAR_TAIL[y.dtype])
    tail = root * rarely(w > 37, far, polynomial(t - 0.3125, ERFINV_TAIL[y.dtype]))
    central = polynomial(w - 2.5, ERFINV[y.dtype])
    return y * rarely(w > 5, select(gap == 0, math.inf, tail), central)


def erfinv(x: Expr) -> Expr:
    return _inverse(x, fma(x, -x, 1.0))


def erfcinv(x: Expr) -> Expr:
    return _inverse(1 - x, x * (2 - x))
