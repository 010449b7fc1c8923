"""Complex elementary functions, spelled out in real ones so that every device can share them.

The sign of a zero picks the side of a branch cut, as in C99.
"""

import math
from collections.abc import Callable

from nbgrad.core.dtypes import complex128, finfo
from nbgrad.kernels.expr import Expr, call, constant, fma, select
from nbgrad.kernels.values import Complex, cast, choose, parts

_LOG_2 = math.log(2)
_HUGE = 2.0**60  # 1 is negligible beside this in float64, yet its square is finite in float32


def _times(a: Expr, b: Expr) -> Expr:
    """A product in which zero beats infinity and NaN, which keeps real arguments real."""
    zero = constant(0, a.dtype)
    return select((a == 0) | (b == 0), zero.copysign(a) * zero.copysign(b), a * b)


def _size(z: Complex) -> Expr:
    return abs(z.real) + abs(z.imag)


def _modulus(z: Complex) -> Expr:
    return call("hypot", z.real, z.imag)


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _over_i(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


def _by_scale(z: Complex, function: Callable[[float], float]) -> Expr:
    """``function`` of a power of four that, times z, gives a finite modulus of full precision."""
    limits, size = finfo(z.dtype), _size(z)
    small = size < 4 * limits.tiny
    moderate = select(small, constant(function(2.0**60), size.dtype), function(1.0))
    return select(size > limits.max / 4, function(0.25), moderate)


def _nearly_overflows(x: Expr) -> Expr:
    """Whether e^x has to be applied as two factors, since a sine may bring it back into range."""
    return x > math.floor(math.log(finfo(x.dtype).max))


def _turned(real: Expr, imag: Expr, angle: Expr) -> Complex:
    return Complex(_times(real, call("cos", angle)), _times(imag, call("sin", angle)))


def exp(z: Complex) -> Complex:
    large = _nearly_overflows(z.real)
    factor = call("exp", select(large, z.real * 0.5, z.real))
    turned, rest = _turned(factor, factor, z.imag), select(large, factor, 1.0)
    return Complex(_times(turned.real, rest), _times(turned.imag, rest))


def expm1(z: Complex) -> Complex:
    whole, half_sine = exp(z), call("sin", z.imag * 0.5)
    near = fma(call("expm1", z.real), call("cos", z.imag), -2 * half_sine * half_sine)
    return Complex(select(abs(z.real) < 1, near, whole.real - 1), whole.imag)


def _log(z: Complex, real_less_one: Expr) -> Complex:
    near = (abs(real_less_one) < 0.5) & (abs(z.imag) < 0.5)
    excess = fma(real_less_one, real_less_one + 2, z.imag * z.imag)  # |z|² - 1
    close = 0.5 * call("log1p", select(near, excess, 0.0))
    far = call("log", _modulus(z * _by_scale(z, float))) - _by_scale(z, math.log)
    return Complex(select(near, close, far), call("atan2", z.imag, z.real))


def log(z: Complex) -> Complex:
    return _log(z, z.real - 1)


def log1p(z: Complex) -> Complex:
    return _log(Complex(z.real + 1, z.imag), z.real)


def sqrt(z: Complex) -> Complex:
    scaled = z * _by_scale(z, float)
    larger = ((abs(scaled.real) + _modulus(scaled)) * 0.5).sqrt() * _by_scale(z, lambda s: s**-0.5)
    smaller = select(larger == 0, 0.0, abs(z.imag) / (2 * larger))
    root = choose(z.real < 0, Complex(smaller, larger), Complex(larger, smaller))
    root = choose(abs(z.imag) == math.inf, complex(math.inf, math.inf), root)
    return Complex(root.real, root.imag.copysign(z.imag))


def _hyperbolic(z: Complex, odd: bool) -> Complex:
    x, large = z.real, _nearly_overflows(abs(z.real))
    rest = call("exp", select(large, abs(x) * 0.5, 0.0))
    sine = select(large, (rest * 0.5).copysign(x), call("sinh", x))
    cosine = select(large, rest * 0.5, call("cosh", x))
    turned = _turned(sine, cosine, z.imag) if odd else _turned(cosine, sine, z.imag)
    return Complex(_times(turned.real, rest), _times(turned.imag, rest))


def sinh(z: Complex) -> Complex:
    return _hyperbolic(z, odd=True)


def cosh(z: Complex) -> Complex:
    return _hyperbolic(z, odd=False)


def tanh(z: Complex) -> Complex:
    """(sinh x cosh x + i sin y cos y) / (sinh² x + cos² y), in which nothing cancels."""
    x, saturated = z.real, abs(z.real) > 20
    s, cosine = call("sinh", select(saturated, 0.0, x)), call("cos", z.imag)
    swing = call("sin", z.imag) * cosine
    usual = Complex(s * fma(s, s, 1.0).sqrt(), swing) / fma(s, s, cosine * cosine)
    decay = 4 * call("exp", -2 * abs(x))
    result = choose(
        saturated, Complex(constant(1, x.dtype).copysign(x), _times(swing, decay)), usual
    )
    return Complex(result.real, select(z.imag == 0, z.imag, result.imag))


def sigmoid(z: Complex) -> Complex:
    left = z.real < 0
    inward = choose(left, z, -z)
    small, half_cosine = exp(inward), call("cos", z.imag * 0.5)
    # 1 + Re(small), in a form that does not cancel near the poles at odd multiples of πi.
    near = fma(call("expm1", inward.real), call("cos", z.imag), 2 * half_cosine * half_cosine)
    denominator = Complex(select(small.real < -0.5, near, small.real + 1), small.imag)
    return choose(left, small, 1) / denominator


def _arcsine_parts(z: Complex) -> tuple[Expr, Complex, Complex, Expr]:
    """The real part, √(1 - z) and √(1 + z) of a z scaled into range, and Im asin(z).

    Products of the two roots give both inverses without cancellation, as Kahan showed.
    """
    size, largest = _size(z), finfo(z.dtype).max
    x, y = (select(abs(p) > largest, constant(largest, p.dtype).copysign(p), p) for p in parts(z))
    huge = size > _HUGE
    x, y = select(huge, x * 0.25, x), select(huge, y * 0.25, y)
    below, above = sqrt(Complex(1 - x, -y)), sqrt(Complex(1 + x, y))
    s = abs(below.real * above.imag - below.imag * above.real)
    asinh = call("log1p", fma(s, s / (1 + call("hypot", s, 1.0)), s))
    infinite = (abs(z.real) == math.inf) | (abs(z.imag) == math.inf)
    height = select(infinite, math.inf, select(huge, asinh + 2 * _LOG_2, asinh))
    return x, below, above, height.copysign(y)


def asin(z: Complex) -> Complex:
    x, below, above, height = _arcsine_parts(z)
    return Complex(call("atan2", x, (below * above).real), height)


def acos(z: Complex) -> Complex:
    _, below, above, height = _arcsine_parts(z)
    return Complex(2 * call("atan2", below.real, above.real), -height)


def acosh(z: Complex) -> Complex:
    angle = acos(z)
    return Complex(abs(angle.imag), angle.real.copysign(z.imag))


def _atanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    gap = 1 - x
    real = 0.25 * call("log1p", 4 * x / fma(gap, gap, y * y))
    beside_pole = (gap == 0) & (abs(y) < 1 / _HUGE)  # where y² underflows
    real = select(beside_pole, 0.5 * (_LOG_2 - call("log", abs(y))), real)
    usual = Complex(real, 0.5 * call("atan2", 2 * y, fma(gap, 1 + x, -y * y)))
    modulus = _modulus(z)
    far = Complex(_times(x / modulus, 1 / modulus), constant(math.pi / 2, y.dtype).copysign(y))
    result = choose(_size(z) > _HUGE, far, usual)
    return Complex(result.real.copysign(z.real), result.imag)


def power(base: Complex, exponent: Complex) -> Complex:
    # The rounding error of exponent * log(base) is magnified by its size, so work in float64.
    z, w = cast(base, complex128), cast(exponent, complex128)
    general = cast(exp(w * log(z)), base.dtype)
    x, y = base.real, exponent.real
    is_real = (base.imag == 0) & (exponent.imag == 0) & ((x >= 0) | (y.rint() == y))
    result = choose(is_real, Complex(call("pow", select(is_real, x, 1.0), y), 0.0), general)
    return choose(exponent == 0, 1, choose((base == 0) & (y > 0), 0, result))


FUNCTIONS: dict[str, Callable[..., Complex]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log2": lambda z: log(z) / _LOG_2,
    "log10": lambda z: log(z) / math.log(10),
    "log1p": log1p,
    "sqrt": sqrt,
    "sin": lambda z: _over_i(sinh(_times_i(z))),
    "cos": lambda z: cosh(_times_i(z)),
    "tan": lambda z: _over_i(tanh(_times_i(z))),
    "sinh": sinh,
    "cosh": cosh,
    "tanh": tanh,
    "asin": asin,
    "acos": acos,
    "atan": lambda z: _over_i(_atanh(_times_i(z))),
    "asinh": lambda z: _over_i(asin(_times_i(z))),
    "acosh": acosh,
    "atanh": _atanh,
    "sigmoid": sigmoid,
    "pow": power,
}
