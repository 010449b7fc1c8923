"""The value of one element in a kernel: an expression, or a pair of them for a complex number."""

from collections.abc import Sequence
from typing import Any

from nbgrad.core.dtypes import bool_
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.expr import Expr, alike, call, constant, select


class Complex:
    """A complex number whose arithmetic is spelled out in real expressions."""

    __slots__ = ("imag", "real")

    def __init__(self, real: Expr | float, imag: Expr | float) -> None:
        self.real, self.imag = alike(real, imag)

    @property
    def dtype(self) -> DType:
        return self.real.dtype.to_complex()

    def _lift(self, other: Any) -> Complex:
        return cast(other, self.dtype)

    def __add__(self, other: Any) -> Complex:
        other = self._lift(other)
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Any) -> Complex:
        other = self._lift(other)
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Any) -> Complex:
        if isinstance(other, (Expr, int, float)):
            return Complex(self.real * other, self.imag * other)
        other = self._lift(other)
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Any) -> Complex:
        if isinstance(other, (Expr, int, float)):
            return Complex(self.real / other, self.imag / other)
        other = self._lift(other)
        # Smith's method: dividing through by the larger part keeps the denominator in range.
        wide = abs(other.real) >= abs(other.imag)
        top = choose(wide, self, Complex(self.imag, -self.real))
        large = select(wide, other.real, other.imag)
        small = select(wide, other.imag, -other.real)
        ratio = select(large == 0, 0.0, small / large)
        scale = select(large == 0, 0.0, large + small * ratio)
        turned = Complex(top.real + top.imag * ratio, top.imag - top.real * ratio)
        return choose(large == 0, self, turned) / scale

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Any) -> Complex:
        return self._lift(other) - self

    def __rtruediv__(self, other: Any) -> Complex:
        return self._lift(other) / self

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __abs__(self) -> Expr:
        return call("hypot", self.real, self.imag)

    def __eq__(self, other: Any) -> Any:
        other = self._lift(other)
        return (self.real == other.real) & (self.imag == other.imag)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)


class Zero:
    """An element of a zero tensor: a term that sums drop, and that absorbs even NaN in products."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype

    def __add__(self, other: Any) -> Any:
        return other

    def __sub__(self, other: Any) -> Any:
        return -other

    def __mul__(self, other: Any) -> Zero:
        return self

    def __neg__(self) -> Zero:
        return self

    def __truediv__(self, other: Any) -> Any:
        return cast(0, self.dtype) / other if isinstance(other, Zero) else self

    def __rtruediv__(self, other: Any) -> Any:
        return other / cast(0, self.dtype)

    __radd__ = __rsub__ = __add__
    __rmul__ = __mul__


type Value = Expr | Complex


def parts(value: Value) -> tuple[Expr, ...]:
    return (value.real, value.imag) if isinstance(value, Complex) else (value,)


def from_parts(components: Sequence[Expr]) -> Any:
    return Complex(*components) if len(components) == 2 else components[0]


def cast(value: Value | Zero | complex, dtype: DType) -> Any:
    """A value or a literal in the type that ``dtype`` is computed in."""
    if isinstance(value, Zero):
        value = 0
    real = dtype.computed_as.to_real()
    if not isinstance(value, (Expr, Complex)):
        literals = (value.real, value.imag)[: 1 + dtype.is_complex]
        return from_parts([constant(literal, real) for literal in literals])
    if dtype is bool_:
        return value if value.dtype is bool_ else value != 0
    first, *second = (part.cast(real) for part in parts(value))
    return Complex(first, second[0] if second else 0.0) if dtype.is_complex else first


def choose(condition: Expr, if_true: Any, if_false: Any) -> Any:
    """``select`` for real and complex values alike."""
    for choice in (if_true, if_false):
        if isinstance(choice, Complex):
            a, b = choice._lift(if_true), choice._lift(if_false)
            return Complex(select(condition, a.real, b.real), select(condition, a.imag, b.imag))
    return select(condition, if_true, if_false)


def ordered_bits(value: Expr) -> Expr:
    """An integer as wide as a real value that orders as it does, with NaN last."""
    if not value.dtype.is_floating_point:
        return value
    magnitude, largest = abs(value).bitcast(), 2 ** (8 * value.dtype.itemsize - 1) - 1
    return select(value != value, largest, select(value < 0, -magnitude, magnitude))
