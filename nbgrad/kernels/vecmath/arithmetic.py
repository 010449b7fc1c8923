"""What the functions are built from: bit layouts, rounding, polynomials and exact sums."""

from collections.abc import Sequence
from typing import NamedTuple

from nbgrad.core.dtypes import float32, float64
from nbgrad.kernels.expr import Expr, Real, alike, fma, select


class Format(NamedTuple):
    """The layout of an IEEE binary float."""

    width: int
    fraction_bits: int
    bias: int

    @property
    def tiny(self) -> float:
        """The least positive normal number."""
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to a whole one, which the sum's low bits then hold."""
        return 1.5 * 2.0**self.fraction_bits


FORMATS = {float32: Format(32, 23, 127), float64: Format(64, 52, 1023)}


def at_most(x: Expr, limit: float) -> Expr:
    """The lesser of the two, in the form that keeps a NaN and is one instruction."""
    return select(x > limit, limit, x)


def at_least(x: Expr, limit: float) -> Expr:
    return select(x < limit, limit, x)


def nearest_whole(x: Expr, factor: float = 1.0, offset: int = 0) -> tuple[Expr, Expr]:
    """``x * factor`` rounded, and an integer whose low bits are that plus ``offset``.

    No conversion is involved, as AVX2 has none between 64-bit floats and integers.
    """
    rounder = FORMATS[x.dtype].rounder + offset
    shifted = x + rounder if factor == 1 else fma(x, factor, rounder)
    return shifted - rounder, shifted.bitcast()


def from_exponent_field(field: Expr) -> Expr:
    """The power of two whose biased exponent is in the low bits of ``field``; zero for 0."""
    return (field << FORMATS[field.bitcast().dtype].fraction_bits).bitcast()


def negate_if_odd(value: Expr, integer: Expr) -> Expr:
    return (value.bitcast() ^ (integer << (FORMATS[value.dtype].width - 1))).bitcast()


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule, with the constant term first in ``coefficients``."""
    _, total = alike(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def exact_product(a: Expr, b: Real) -> tuple[Expr, Expr]:
    """The rounded product and what the rounding lost."""
    product = a * b
    return product, fma(a, b, -product)


def exact_sum(large: Real, small: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and what the rounding lost. ``large`` must be a multiple of small's ulp."""
    total = large + small
    return total, (large - total) + small
