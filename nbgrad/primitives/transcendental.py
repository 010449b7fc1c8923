"""Exponentials, logarithms and trigonometry. `kernels.vecmath` computes them to within 2 ulp."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, pi
from math import log as ln
from typing import Any

from nbgrad.kernels.values import choose, parts
from nbgrad.primitives.arithmetic import INEXACT, rsqrt
from nbgrad.primitives.define import ALL, INT_TO_FLOAT, REAL, Operator, math, pointwise
from nbgrad.primitives.logic import where


def _function(name: str, meaning: str, slope: Callable[..., Any], kinds: Any = ALL) -> Operator:
    def body(x: Any) -> Any:
        return math(name, x)

    body.__name__, body.__doc__ = name, f"{meaning} of each element."
    return pointwise(promote=INT_TO_FLOAT, derivative=[slope], kinds=kinds)(body)


exp = _function("exp", "The exponential", lambda g, out: g * out)
expm1 = _function("expm1", "``exp(x) - 1``, accurate near zero,", lambda g, out: g * (out + 1))
log2 = _function("log2", "The base-2 logarithm", lambda g, x: g / (x * ln(2)))
log10 = _function("log10", "The base-10 logarithm", lambda g, x: g / (x * ln(10)))
log1p = _function("log1p", "``log(1 + x)``, accurate near zero,", lambda g, x: g / (x + 1))
sigmoid = _function("sigmoid", "The logistic function", lambda g, out: g * ((1 - out) * out))
erf = _function("erf", "The error function", lambda g, x: g * (2 / pi**0.5 * exp(-(x * x))), REAL)
sin = _function("sin", "The sine", lambda g, x: g * cos(x))
cos: Operator = _function("cos", "The cosine", lambda g, x: -g * sin(x))
tan = _function("tan", "The tangent", lambda g, out: g * (1 + out * out))
asin = _function("asin", "The inverse sine", lambda g, x: g * rsqrt((1 - x) * (1 + x)))
acos = _function("acos", "The inverse cosine", lambda g, x: -g * rsqrt((1 - x) * (1 + x)))
atan = _function("atan", "The inverse tangent", lambda g, x: g / (1 + x * x))
sinh = _function("sinh", "The hyperbolic sine", lambda g, x: g * cosh(x))
cosh: Operator = _function("cosh", "The hyperbolic cosine", lambda g, x: g * sinh(x))
tanh = _function("tanh", "The hyperbolic tangent", lambda g, out: g * (1 - out * out))


def _per_squared_radius(value: Any, y: Any, x: Any) -> Any:
    squared = x * x + y * y
    return value / where(squared == 0, inf, squared)


@pointwise(
    promote=INT_TO_FLOAT,
    kinds=REAL,
    derivative=(
        lambda g, y, x: g * _per_squared_radius(x, y, x),
        lambda g, y, x: -g * _per_squared_radius(y, y, x),
    ),
)
def atan2(y: Any, x: Any) -> Any:
    """The angle of the point ``(other, input)``, from -pi to pi."""
    return math("atan2", y, x)


@pointwise(
    kinds=INEXACT,
    derivative=(lambda g, x, y: g * sigmoid(x - y), lambda g, x, y: g * sigmoid(y - x)),
)
def logaddexp(x: Any, y: Any) -> Any:
    """``log(exp(input) + exp(other))``, without overflow."""
    is_larger = parts(x)[0] > parts(y)[0]
    high, low = choose(is_larger, x, y), choose(is_larger, y, x)
    return high + log1p(exp(choose(x == y, 0.0, low - high)))  # equal infinities would give NaN
