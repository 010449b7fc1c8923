"""The special functions of probability: relatives of the error and gamma functions."""

import functools
from collections.abc import Callable
from math import inf, nan, pi, tau
from typing import Any

from nbgrad.kernels.expr import select
from nbgrad.kernels.vecmath import gamma
from nbgrad.primitives.arithmetic import EITHER, log
from nbgrad.primitives.define import INT_TO_FLOAT, REAL, Operator, math, pointwise
from nbgrad.primitives.logic import needs_a_tensor, where
from nbgrad.primitives.piecewise import clamp
from nbgrad.primitives.transcendental import exp, from_library, log1p

_ERF_SLOPE, _ROOT_2 = 2 / pi**0.5, 2**0.5


def _real(*rules: Callable[..., Any], **options: Any) -> Callable[[Any], Operator]:
    return pointwise(promote=INT_TO_FLOAT, kinds=REAL, derivative=rules, **options)


erfc = from_library(
    "erfc",
    "``1 - erf(x)``, accurate when small,",
    lambda g, x: g * (-_ERF_SLOPE * exp(-(x * x))),
    REAL,
)
erfcx = from_library(
    "erfcx", "``exp(x * x) * erfc(x)``", lambda g, x, out: g * (2 * x * out - _ERF_SLOPE), REAL
)
erfinv = from_library(
    "erfinv", "The inverse error function", lambda g, out: g * (exp(out * out) / _ERF_SLOPE), REAL
)


@functools.cache
def polygamma_of_order(n: int) -> Operator:
    """The ``n``-th derivative of `digamma`. Each order has a kernel of its own."""
    if not 0 <= n <= gamma.HIGHEST_ORDER:
        raise RuntimeError(f"polygamma(n, x) takes n from 0 to {gamma.HIGHEST_ORDER}, but got {n}")

    def digamma(x: Any) -> Any:
        """The derivative of `lgamma` at each element."""
        return gamma.digamma(x)

    def polygamma(x: Any) -> Any:
        return gamma.polygamma(n, x)

    return _real(lambda g, x: g * polygamma_of_order(n + 1)(x))(polygamma if n else digamma)


digamma = polygamma_of_order(0)
lgamma = from_library("lgamma", "``log(abs(gamma(x)))``", lambda g, x: g * digamma(x), REAL)


@_real(lambda g, x: g * (exp(-0.5 * x * x) * tau**-0.5))
def ndtr(x: Any) -> Any:
    """The probability that a standard normal variable is below each element."""
    return 0.5 * erfc(x * -(0.5**0.5))


@_real(lambda g, out: g * (exp(0.5 * out * out) * tau**0.5))
def ndtri(x: Any) -> Any:
    """The inverse of `ndtr`: the standard normal distribution's quantiles."""
    return 0 - _ROOT_2 * math("erfcinv", 2 * x)


@_real(lambda g, x, out: -g * (out * (x + out)))
def _log_ndtr_slope(x: Any) -> Any:
    """The density over `ndtr`, with the exponential that both have cancelled."""
    return (2 / pi) ** 0.5 / erfcx(x * -(0.5**0.5))


@_real(lambda g, x: g * _log_ndtr_slope(x))
def log_ndtr(x: Any) -> Any:
    """``log(ndtr(input))``, accurate far into both tails."""
    scaled_tail, exponent = 0.5 * erfcx(abs(x) * 0.5**0.5), -0.5 * x * x
    return select(x < 0, log(scaled_tail) + exponent, log1p(-scaled_tail * exp(exponent)))


@_real(lambda g, x: g / where((x >= 0) & (x <= 1), x * (1 - x), nan))
def logit(x: Any) -> Any:
    return log(x / (1 - x))


@_real(
    lambda g, x, eps: g / where((x >= eps) & (x <= 1 - eps), x * (1 - x), inf),
    name="logit",
    factors=["eps"],
)
def clamped_logit(x: Any, eps: Any) -> Any:
    return logit(select(x < eps, eps, clamp(x, -inf, 1 - eps)))


def _weighted(name: str, logarithm: Operator, shift: int, doc: str) -> Operator:
    """``x * logarithm(y)``, where the logarithm is of ``y + shift``."""

    def body(x: Any, y: Any) -> Any:
        return select((x == 0) & (y == y), 0.0, x * logarithm(y))

    body.__name__, body.__doc__ = name, doc
    weighted: Operator = _real(
        lambda g, x, y: where((x == 0) & (y <= -shift), 0, weighted(g, y)),
        lambda g, x, y: g * (x / (y + shift)),
        numbers=EITHER,
        check=needs_a_tensor,
    )(body)
    return weighted


xlogy = _weighted("xlogy", log, 0, "``input * log(other)``, and 0 where ``input`` is 0.")
xlog1py = _weighted("xlog1py", log1p, 1, "``input * log1p(other)``, and 0 where ``input`` is 0.")


@_real(lambda g, x: -g * (1 + log(x)))
def entr(x: Any) -> Any:
    """``-input * log(input)``: 0 at 0, and ``-inf`` below."""
    return select(x < 0, -inf, xlogy(-x, x))
