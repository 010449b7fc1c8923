"""Sums, products, quotients and powers."""

from typing import Any

from nbgrad.core.dtypes import BOOLEAN, COMPLEX, FLOATING, INTEGER, bool_
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.spec import Key, Spec, dtype_of
from nbgrad.kernels.expr import rarely, require, select
from nbgrad.kernels.values import cast, choose
from nbgrad.primitives.define import INT_TO_FLOAT, REAL, TO_REAL, math, pointwise
from nbgrad.primitives.logic import needs_a_tensor, where

NUMERIC = (INTEGER, FLOATING, COMPLEX)
INEXACT = (FLOATING, COMPLEX)
ORDERED = (INTEGER, FLOATING)
EITHER = ("x", "y")


def _check_factor(common: DType, *keys: Key) -> None:
    """The last operand scales the others, so it must not be of a higher kind than they are."""
    factor = keys[-1]
    if isinstance(factor, Spec) and factor.ndim:
        raise TypeError(f"alpha must be a number, not a tensor of shape {list(factor.shape)}")
    kind = dtype_of(factor).kind
    if kind > max(common.kind, INTEGER) or (kind == BOOLEAN and common.kind != BOOLEAN):
        raise RuntimeError(
            f"argument alpha must not be of type {dtype_of(factor)} for a result of {common}"
        )


def _check_subtraction(common: DType, *keys: Key) -> None:
    if bool_ in map(dtype_of, keys[:2]):
        raise NotImplementedError(
            "Subtraction, the `-` operator, with a bool tensor is not supported. "
            "Use `^` for the difference of two masks, or `~` to invert one."
        )
    if len(keys) > 2:
        _check_factor(common, *keys)


@pointwise(derivative=(lambda g: g, lambda g: g), numbers=EITHER, skips_zeros=True)
def add(x: Any, y: Any) -> Any:
    return x + y


@pointwise(
    name="add",
    derivative=(lambda g: g, lambda g, alpha: g * alpha, lambda g, y: g * y),
    numbers=EITHER,
    factors=["alpha"],
    skips_zeros=True,
    check=_check_factor,
)
def add_scaled(x: Any, y: Any, alpha: Any) -> Any:
    return x + y * alpha


@pointwise(
    derivative=(lambda g: g, lambda g: -g),
    numbers=EITHER,
    skips_zeros=True,
    check=_check_subtraction,
)
def sub(x: Any, y: Any) -> Any:
    return x - y


@pointwise(
    name="sub",
    derivative=(lambda g: g, lambda g, alpha: -g * alpha, lambda g, y: -g * y),
    numbers=EITHER,
    factors=["alpha"],
    skips_zeros=True,
    check=_check_subtraction,
)
def sub_scaled(x: Any, y: Any, alpha: Any) -> Any:
    return x - y * alpha


@pointwise(derivative=(lambda g, y: g * y, lambda g, x: g * x), numbers=EITHER, skips_zeros=True)
def mul(x: Any, y: Any) -> Any:
    """``input * other``. With a zero tensor on either side, the result is a zero tensor."""
    return x * y


@pointwise(
    promote=INT_TO_FLOAT,
    # Using `out` here would forbid (a / b).add_(1), which PyTorch allows.
    derivative=(lambda g, y: g / y, lambda g, x, y: -g * (x / y / y)),
    numbers=EITHER,
    skips_zeros=True,
    name="div",
)
def true_divide(x: Any, y: Any) -> Any:
    """``input / other``, in floating point whatever the operands."""
    return x / y


def _division_by_zero() -> Exception:
    return RuntimeError("ZeroDivisionError: an integer tensor was divided by zero")


def _divide_integers(x: Any, y: Any) -> tuple[Any, Any]:
    """The quotient toward zero and its remainder, without the two cases that trap."""
    by_minus_one = y == -1 if y.dtype.is_signed else cast(False, bool_)
    divisor = require(y != 0, select((y == 0) | by_minus_one, 1, y))
    return select(by_minus_one, -x, x.quotient(divisor)), x.residue(divisor)


def _overshoots(left_over: Any, divisor: Any) -> Any:
    """Whether rounding toward zero has rounded up."""
    return (left_over != 0) & ((left_over < 0) != (divisor < 0))


_division: dict[str, Any] = {
    "kinds": ORDERED,
    "numbers": EITHER,
    "integer_error": _division_by_zero,
}


@pointwise(name="div", **_division)
def trunc_divide(x: Any, y: Any) -> Any:
    return (x / y).trunc() if x.dtype.is_floating_point else _divide_integers(x, y)[0]


@pointwise(**_division)
def floor_divide(x: Any, y: Any) -> Any:
    """``input // other``, rounded down as in Python."""
    if not x.dtype.is_floating_point:
        quotient, left_over = _divide_integers(x, y)
        return select(_overshoots(left_over, y), quotient - 1, quotient)
    # Taking off the exact remainder first keeps 1.0 // 0.1 at 9, where floor(1.0 / 0.1) is 10.
    left_over = math("fmod", x, y)
    quotient = ((x - left_over) / y).rint()
    quotient = select(_overshoots(left_over, y), quotient - 1, quotient)
    return select(y == 0, x / y, select(quotient == 0, quotient.copysign(x / y), quotient))


@pointwise(
    derivative=(lambda g: g, lambda g, x, y: -g * trunc_divide(x, y)),
    **{**_division, "numbers": ["y"]},
)
def fmod(x: Any, y: Any) -> Any:
    """The remainder of a division that rounds toward zero. It has the sign of ``input``."""
    return math("fmod", x, y) if x.dtype.is_floating_point else _divide_integers(x, y)[1]


@pointwise(
    derivative=(lambda g: g, lambda g, x, y: -g * floor_divide(x, y)),
    check=needs_a_tensor,
    **_division,
)
def remainder(x: Any, y: Any) -> Any:
    """``input % other``, which as in Python has the sign of ``other``."""
    left_over = fmod(x, y)
    return select(_overshoots(left_over, y), left_over + y, left_over)


def _check_negation(common: DType, key: Key) -> None:
    if common is bool_:
        raise NotImplementedError(
            "Negation, the `-` operator, on a bool tensor is not supported. Use `~` to "
            "invert a mask."
        )


@pointwise(derivative=[lambda g: -g], check=_check_negation)
def neg(x: Any) -> Any:
    """``-input``."""
    return -x


@pointwise(kinds=REAL)
def sign(x: Any) -> Any:
    """-1, 0 or 1 for each real element; 0 for NaN."""
    return x if x.dtype is bool_ else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def direction(x: Any) -> Any:
    """``x / |x|``, and 0 at 0.

    Not being holomorphic, the complex case cannot be one linear rule.
    """
    if not x.dtype.is_complex:
        return sign(x)
    return where(x == 0, 0, x / abs(where(x == 0, 1, x)))


@pointwise(
    name="abs", promote=TO_REAL, kinds=NUMERIC, derivative=[lambda g, x: g * direction(x).conj()]
)
def absolute(x: Any) -> Any:
    """The magnitude of each element."""
    return abs(x)


@pointwise(promote=INT_TO_FLOAT, derivative=[lambda g, out: -g * (out * out)])
def reciprocal(x: Any) -> Any:
    """``1 / input``."""
    return 1 / x


@pointwise(promote=INT_TO_FLOAT, derivative=[lambda g, out: g / (2 * out)])
def sqrt(x: Any) -> Any:
    """The square root of each element; NaN for a negative real one."""
    return math("sqrt", x) if x.dtype.is_complex else x.sqrt()


@pointwise(promote=INT_TO_FLOAT, derivative=[lambda g, out: -0.5 * g * (out * out * out)])
def rsqrt(x: Any) -> Any:
    """``1 / sqrt(input)``."""
    return 1 / sqrt(x)


@pointwise(promote=INT_TO_FLOAT, derivative=[lambda g, x: g / x])
def log(x: Any) -> Any:
    """The natural logarithm of each element."""
    return math("log", x)


def _integer_power(base: Any, exponent: Any) -> Any:
    def by_squaring(bits: range) -> Any:
        result, square = cast(1, base.dtype), base
        for bit in bits:
            result = select(exponent >> bit & 1 != 0, result * square, result)
            square = square * square
        return result

    power = rarely(
        exponent >= 32, by_squaring(range(8 * base.dtype.itemsize)), by_squaring(range(5))
    )
    return select((exponent < 0) & (abs(base) != 1), 0, power)


@pointwise(
    name="pow",
    derivative=(
        lambda g, x, y: where(y == 0, 0, g * (y * power(x, y - 1))),  # type: ignore[has-type]
        lambda g, x, out: g * where((x == 0) & (abs(out) <= 1), 0, out * log(x)),
    ),
    numbers=EITHER,
    kinds=NUMERIC,
    contiguous=lambda base, exponent: not isinstance(base, Spec),
    check=needs_a_tensor,
)
def power(x: Any, y: Any) -> Any:
    return _integer_power(x, y) if x.dtype.kind == INTEGER else math("pow", x, y)


def _fixed_power(body: Any, slope: Any) -> Any:
    """A power with a known exponent, which stays an operand for the sake of promotion."""
    return pointwise(name="pow", derivative=[slope], numbers=["y"], kinds=NUMERIC)(body)


FIXED_POWERS = {
    1: _fixed_power(lambda x, y: x, lambda g: g),
    2: _fixed_power(lambda x, y: x * x, lambda g, x: g * (2 * x)),
    3: _fixed_power(lambda x, y: x * x * x, lambda g, x: g * (3 * (x * x))),
    4: _fixed_power(lambda x, y: (x * x) * (x * x), lambda g, x: g * (4 * (x * x * x))),
    -1: _fixed_power(lambda x, y: 1 / x, lambda g, x: -g / (x * x)),
    -2: _fixed_power(lambda x, y: 1 / (x * x), lambda g, x: -2 * g / (x * x * x)),
    0.5: _fixed_power(lambda x, y: sqrt(x), lambda g, x: 0.5 * g / sqrt(x)),
    -0.5: _fixed_power(lambda x, y: rsqrt(x), lambda g, x: -0.5 * g / (x * sqrt(x))),
}


@pointwise(
    derivative=(
        lambda g: g,
        lambda g, b, value: g * (b * value),
        lambda g, a, value: g * (a * value),
        lambda g, a, b: g * (a * b),
    ),
    factors=["value"],
    kinds=NUMERIC,
)
def addcmul(x: Any, a: Any, b: Any, value: Any) -> Any:
    return x + value * a * b


def _check_inexact_quotient(common: DType, x: Key, a: Key, b: Key, value: Key) -> None:
    if max(dtype_of(a).kind, dtype_of(b).kind) < FLOATING:
        raise RuntimeError("Integer division with addcdiv is not supported: convert to float first")


@pointwise(
    derivative=(
        lambda g: g,
        lambda g, b, value: g * (value / b),
        lambda g, a, b, value: -g * (value * a / b / b),
        lambda g, a, b: g * (a / b),
    ),
    factors=["value"],
    check=_check_inexact_quotient,
)
def addcdiv(x: Any, a: Any, b: Any, value: Any) -> Any:
    return x + value * a / b


@pointwise(
    derivative=(
        lambda g, weight: g * (1 - weight),
        lambda g, weight: g * weight,
        lambda g, start, end: g * (end - start),
    ),
    numbers=["weight"],
    kinds=INEXACT,
)
def lerp(start: Any, end: Any, weight: Any) -> Any:
    # Working from the nearer end makes weights of 0 and 1 exact.
    gap = end - start
    return choose(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@pointwise(
    name="sqrt", derivative=[lambda g, out: where(out == 0, 0, g / (2 * where(out == 0, 1, out)))]
)
def root_of_squares(x: Any) -> Any:
    """The square root in a norm, which at zero takes the smallest subgradient."""
    return x.sqrt()
