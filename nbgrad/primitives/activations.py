"""The activations of `nn.functional` that are worth one kernel each way."""

from math import pi
from typing import Any

from nbgrad.core.dtypes import FLOATING
from nbgrad.primitives.define import pointwise
from nbgrad.primitives.logic import where
from nbgrad.primitives.piecewise import clamp, clamp_max
from nbgrad.primitives.transcendental import erf, exp, expm1, log1p, sigmoid, tanh

_CUBIC, _TANH_SCALE = 0.044715, (2 / pi) ** 0.5


def _activation(slope: Any, *factors: str) -> Any:
    return pointwise(kinds=[FLOATING], derivative=[slope], factors=factors)


@_activation(lambda g, x, slope: where(x > 0, g, g * slope), "slope")
def leaky_relu(x: Any, slope: Any) -> Any:
    return where(x > 0, x, x * slope)


@pointwise(
    kinds=[FLOATING],
    derivative=(
        lambda g, x, slope: where(x > 0, g, g * slope),
        lambda g, x: where(x > 0, 0, g * x),
    ),
)
def prelu(x: Any, slope: Any) -> Any:
    return leaky_relu(x, slope)


@_activation(lambda g, x, low, high: where((x <= low) | (x >= high), 0, g), "low", "high")
def hardtanh(x: Any, low: Any, high: Any) -> Any:
    return clamp(x, low, high)


@_activation(
    lambda g, x, alpha, scale: g * scale * where(x > 0, 1, alpha * exp(clamp_max(x, 0))),
    "alpha",
    "scale",
)
def elu(x: Any, alpha: Any, scale: Any) -> Any:
    return scale * where(x > 0, x, alpha * expm1(x))


def _silu_slope(g: Any, x: Any) -> Any:
    gate = sigmoid(x)
    return g * (gate * (1 + x * (1 - gate)))


@_activation(_silu_slope)
def silu(x: Any) -> Any:
    return x * sigmoid(x)


def _normal_cdf(x: Any) -> Any:
    return 0.5 + 0.5 * erf(x * 0.5**0.5)


@_activation(lambda g, x: g * (_normal_cdf(x) + x * (exp(-0.5 * x * x) * (2 * pi) ** -0.5)))
def gelu(x: Any) -> Any:
    return x * _normal_cdf(x)


def _tanh_gate(x: Any) -> Any:
    return tanh(_TANH_SCALE * (x + _CUBIC * x * x * x))


def _gelu_tanh_slope(g: Any, x: Any) -> Any:
    gate = _tanh_gate(x)
    return g * 0.5 * (1 + gate + x * (1 - gate * gate) * _TANH_SCALE * (1 + 3 * _CUBIC * x * x))


@pointwise(name="gelu", kinds=[FLOATING], derivative=[_gelu_tanh_slope])
def gelu_tanh(x: Any) -> Any:
    return 0.5 * x * (1 + _tanh_gate(x))


@_activation(
    lambda g, x, beta, threshold: where(x * beta > threshold, g, g * sigmoid(x * beta)),
    "beta",
    "threshold",
)
def softplus(x: Any, beta: Any, threshold: Any) -> Any:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


@_activation(lambda g, x: g * sigmoid(-x))
def log_sigmoid(x: Any) -> Any:
    return clamp_max(x, 0) - log1p(exp(-abs(x)))


def _mish_gate(x: Any) -> Any:
    """``tanh(softplus(x))`` from one exponential. From 20 on it rounds to 1."""
    power = exp(clamp_max(x, 20))
    excess = power * (power + 2)
    return excess / (excess + 2)


def _mish_slope(g: Any, x: Any) -> Any:
    gate = _mish_gate(x)
    return g * (gate + x * sigmoid(x) * (1 - gate * gate))


@_activation(_mish_slope)
def mish(x: Any) -> Any:
    return x * _mish_gate(x)


@_activation(lambda g, x: where((x > -3) & (x < 3), g * (1 / 6), 0))
def hardsigmoid(x: Any) -> Any:
    return clamp(x + 3, 0, 6) / 6


@_activation(lambda g, x: where(x <= -3, 0, where(x < 3, g * (x * (1 / 3) + 0.5), g)))
def hardswish(x: Any) -> Any:
    return x * hardsigmoid(x)
