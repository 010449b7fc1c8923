"""Branch-free elementary functions, which vectorise where calls to the C library cannot.

Each is within 2 ulp in float32 and float64, and has C99's special values. The inverse hyperbolic
functions are within 3, and `lgamma` and the relatives of `erf` within 5. Arguments that programs
seldom have, such as huge angles or subnormal logarithms, go to the C library one at a time and
have its accuracy.
"""

import functools
from collections.abc import Callable

from nbgrad.kernels.expr import Expr, libm
from nbgrad.kernels.vecmath import (
    algebraic,
    error_function,
    exponential,
    gamma,
    hyperbolic,
    logarithm,
    trigonometric,
)

FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sigmoid": exponential.sigmoid,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "tanh": hyperbolic.tanh,
    "asinh": hyperbolic.asinh,
    "acosh": hyperbolic.acosh,
    "atanh": hyperbolic.atanh,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
    "erfcx": error_function.erfcx,
    "erfinv": error_function.erfinv,
    "erfcinv": error_function.erfcinv,
    "lgamma": gamma.lgamma,
    "tgamma": functools.partial(libm, "tgamma"),
    "pow": algebraic.power,
    "hypot": algebraic.hypot,
    "fmod": algebraic.fmod,
}


NOT_IN_C = {"sigmoid", "erfcx", "erfinv", "erfcinv"}


def expand(node: Expr) -> Expr:
    """Replace a `call` with its implementation."""
    return FUNCTIONS[node.detail](*node.args) if node.op == "call" else node
