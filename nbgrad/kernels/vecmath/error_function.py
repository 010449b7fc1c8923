"""The error function."""

from __future__ import annotations

from nbgrad.core.dtypes import float32, float64
from nbgrad.kernels.expr import Expr, fma, select
from nbgrad.kernels.vecmath.arithmetic import at_most, polynomial
from nbgrad.kernels.vecmath.coefficients import ERF, ERFC_ROOT

_SATURATED = {float32: 4.0, float64: 6.0}  # erf rounds to 1 here, and ERFC_ROOT's fit ends


def erf(x: Expr) -> Expr:
    """The fourth root of erfc decays gently enough for a polynomial, so no exp is needed."""
    size = at_most(abs(x), _SATURATED[x.dtype])
    near = fma(size, polynomial(size * size, ERF[x.dtype]), size)
    root = polynomial(size - 1, ERFC_ROOT[x.dtype])
    square = root * root
    return select(size < 1, near, fma(-square, square, 1.0)).copysign(x)
