"""Exponentials, logarithms and trigonometry. `kernels.vecmath` states their accuracy."""

from collections.abc import Callable
from math import inf, pi
from math import log as ln
from typing import Any

from nbgrad.core.dtypes import FLOATING
from nbgrad.kernels.values import Complex, choose, parts
from nbgrad.primitives.arithmetic import INEXACT, rsqrt
from nbgrad.primitives.define import ALL, INT_TO_FLOAT, REAL, Operator, math, pointwise
from nbgrad.primitives.logic import where


def from_library(name: str, meaning: str, slope: Callable[..., Any], kinds: Any = ALL) -> Operator:
    def body(x: Any) -> Any:
        return math(name, x)

    body.__name__, body.__doc__ = name, f"{meaning} of each element."
    return pointwise(promote=INT_TO_FLOAT, derivative=[slope], kinds=kinds)(body)


exp = from_library("exp", "The exponential", lambda g, out: g * out)
expm1 = from_library("expm1", "``exp(x) - 1``, accurate near zero,", lambda g, out: g * (out + 1))
log2 = from_library("log2", "The base-2 logarithm", lambda g, x: g / (x * ln(2)))
log10 = from_library("log10", "The base-10 logarithm", lambda g, x: g / (x * ln(10)))
log1p = from_library("log1p", "``log(1 + x)``, accurate near zero,", lambda g, x: g / (x + 1))
sigmoid = from_library("sigmoid", "The logistic function", lambda g, out: g * ((1 - out) * out))
erf = from_library(
    "erf", "The error function", lambda g, x: g * (2 / pi**0.5 * exp(-(x * x))), REAL
)
sin = from_library("sin", "The sine", lambda g, x: g * cos(x))
cos: Operator = from_library("cos", "The cosine", lambda g, x: -g * sin(x))
tan = from_library("tan", "The tangent", lambda g, out: g * (1 + out * out))
asin = from_library("asin", "The inverse sine", lambda g, x: g * rsqrt((1 - x) * (1 + x)))
acos = from_library("acos", "The inverse cosine", lambda g, x: -g * rsqrt((1 - x) * (1 + x)))
atan = from_library("atan", "The inverse tangent", lambda g, x: g / (1 + x * x))
sinh = from_library("sinh", "The hyperbolic sine", lambda g, x: g * cosh(x))
cosh: Operator = from_library("cosh", "The hyperbolic cosine", lambda g, x: g * sinh(x))
tanh = from_library("tanh", "The hyperbolic tangent", lambda g, out: g * (1 - out * out))
asinh = from_library("asinh", "The inverse hyperbolic sine", lambda g, x: g * rsqrt(x * x + 1))
acosh = from_library(
    "acosh", "The inverse hyperbolic cosine", lambda g, x: g * (rsqrt(x - 1) * rsqrt(x + 1))
)
atanh = from_library(
    "atanh", "The inverse hyperbolic tangent", lambda g, x: g / ((1 - x) * (1 + x))
)


@pointwise(promote=INT_TO_FLOAT, derivative=[lambda g, out: g * (out * ln(2))])
def exp2(x: Any) -> Any:
    """``2 ** input``."""
    return exp(x * ln(2)) if x.dtype.is_complex else math("exp2", x)


@pointwise(
    kinds=[FLOATING], derivative=(lambda g, x, out: g * (x / out), lambda g, y, out: g * (y / out))
)
def hypot(x: Any, y: Any) -> Any:
    """``sqrt(input ** 2 + other ** 2)``, without overflow."""
    return math("hypot", x, y)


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


@pointwise(
    kinds=[FLOATING],
    derivative=(
        lambda g, x, y: g * sigmoid((x - y) * ln(2)),
        lambda g, x, y: g * sigmoid((y - x) * ln(2)),
    ),
)
def logaddexp2(x: Any, y: Any) -> Any:
    """``log2(2 ** input + 2 ** other)``, without overflow."""
    return choose(x > y, x, y) + log1p(exp2(choose(x == y, 0.0, -abs(x - y)))) * (1 / ln(2))


@pointwise(promote=INT_TO_FLOAT, kinds=REAL, derivative=[lambda g: g * (pi / 180)])
def deg2rad(x: Any) -> Any:
    """Angles in degrees as radians."""
    return x * (pi / 180)


@pointwise(promote=INT_TO_FLOAT, kinds=REAL, derivative=[lambda g: g * (180 / pi)])
def rad2deg(x: Any) -> Any:
    """Angles in radians as degrees."""
    return x * (180 / pi)


def _sinc_slope(g: Any, x: Any) -> Any:
    """Near zero the closed form cancels, so a series takes over."""
    near, angle = abs(x) < 0.02, pi * x
    z, safe = angle * angle, where(near, 1, x)
    series = pi * angle * (z * (1 / 30 - z * (1 / 840 - z * (1 / 45360))) - 1 / 3)
    return g * where(near, series, (cos(pi * safe) - sinc(safe)) / safe)


@pointwise(promote=INT_TO_FLOAT, derivative=[_sinc_slope])
def sinc(x: Any) -> Any:
    """``sin(pi * input) / (pi * input)``, and 1 at 0."""
    return choose(x == 0, 1, sin(pi * x) / (pi * x))


# In the next two, ``unit`` is 1j. As an operand it makes the result complex.


@pointwise(name="complex", numbers=["unit"], derivative=(lambda g: g, lambda g: g * 1j))
def from_cartesian(real: Any, imag: Any, unit: Any) -> Any:
    return Complex(real.real, imag.real)


@pointwise(
    name="polar",
    numbers=["unit"],
    derivative=(lambda g, angle: g * exp(angle * 1j), lambda g, out: g * (out * 1j)),
)
def from_polar(radius: Any, angle: Any, unit: Any) -> Any:
    return Complex(cos(angle.real), sin(angle.real)) * radius.real


@pointwise(name="angle", promote=INT_TO_FLOAT, kinds=REAL)
def real_angle(x: Any) -> Any:
    return choose(x < 0, pi, choose(x != x, x, 0.0))
