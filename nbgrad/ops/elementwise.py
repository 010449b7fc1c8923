"""Pointwise functions whose arguments choose among several primitives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.core import dtypes, layout
from nbgrad.core.dtypes import FLOATING, INTEGER, bool_
from nbgrad.core.promotion import common_dtype
from nbgrad.fusion.recurring import recurring
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.naming import named
from nbgrad.graph.out import deliver
from nbgrad.graph.plans import as_operand, is_array, key_of
from nbgrad.ops.scalars import as_fill_value, as_real, check_fits, check_integer_operand
from nbgrad.primitives import arithmetic, logic, piecewise
from nbgrad.primitives.define import Operator

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _scaled(plain: Operator, scaled: Operator, doc: str) -> tuple[Callable[..., Tensor], ...]:
    plain_in_place = plain.in_place

    def function(input: Any, other: Any, *, alpha: Any = 1, out: Tensor | None = None) -> Tensor:
        if type(alpha) is int and alpha == 1:
            return plain(input, other, out=out)
        if type(alpha) is int:
            check_fits(alpha, result_type(input, other))
        return scaled(input, other, alpha, out=out)

    def in_place(self: Tensor, other: Any, *, alpha: Any = 1) -> Tensor:
        if type(alpha) is int and alpha == 1:
            return plain_in_place(self, other)
        if type(alpha) is int:
            check_fits(alpha, result_type(self, other))
        return scaled.in_place(self, other, alpha)

    return named(function, plain.__name__, doc), named(in_place, f"{plain.__name__}_", doc)


add, add_ = _scaled(arithmetic.add, arithmetic.add_scaled, "``input + alpha * other``.")
sub, sub_ = _scaled(arithmetic.sub, arithmetic.sub_scaled, "``input - alpha * other``.")


def check_add_in_place(target: Tensor, other: Any, alpha: Any) -> None:
    """Raise what ``target.add_(other, alpha=alpha)`` would, by planning it and no more."""
    operands = [target, target, as_operand(other)] + ([] if alpha == 1 else [as_operand(alpha)])
    if any(operand is None for operand in operands):
        raise TypeError(
            f"cannot add {type(other).__name__} times {type(alpha).__name__} to a tensor"
        )
    (arithmetic.add if alpha == 1 else arithmetic.add_scaled).writes.find(
        [key_of(o) for o in operands]
    )


_DIVISIONS = {
    None: arithmetic.true_divide,
    "trunc": arithmetic.trunc_divide,
    "floor": arithmetic.floor_divide,
}


def _division(rounding_mode: str | None) -> Operator:
    if rounding_mode not in _DIVISIONS:
        raise RuntimeError(
            "div expected rounding_mode to be one of None, 'trunc', or 'floor' but found "
            f"{rounding_mode!r}"
        )
    return _DIVISIONS[rounding_mode]


def div(
    input: Any, other: Any, *, rounding_mode: str | None = None, out: Tensor | None = None
) -> Tensor:
    """``input / other``, or with ``rounding_mode`` "trunc" or "floor", its whole part."""
    return _division(rounding_mode)(input, other, out=out)


def div_(self: Tensor, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    return _division(rounding_mode).in_place(self, other)


def _power(base: Any, exponent: Any) -> Operator:
    kind = type(exponent)
    if kind is not int and kind is not float:
        return arithmetic.power
    if kind is int and exponent < 0 and isinstance(base, AnyTensor) and base.dtype.kind <= INTEGER:
        raise RuntimeError(
            f"Integers to negative integer powers are not allowed, but got {exponent}"
        )
    if exponent in arithmetic.FIXED_POWERS:
        return arithmetic.FIXED_POWERS[exponent]
    check_integer_operand(exponent, base)
    return arithmetic.power


def pow(input: Any, exponent: Any, *, out: Tensor | None = None) -> Tensor:
    """``input ** exponent``."""
    return _power(input, exponent)(input, exponent, out=out)


def pow_(self: Tensor, exponent: Any) -> Tensor:
    return _power(self, exponent).in_place(self, exponent)


def power_operator(self: Tensor, exponent: Any) -> Tensor:
    operand = exponent if type(exponent) in dtypes.OF_NUMBER else as_operand(exponent)
    if operand is None:
        return arithmetic.power(self, exponent) if is_array(exponent) else NotImplemented
    return _power(self, operand)(self, operand)


@recurring
def float_power(input: Any, exponent: Any, *, out: Tensor | None = None) -> Tensor:
    """`pow` in double precision."""
    wide = dtypes.complex128 if result_type(input, exponent).is_complex else dtypes.float64
    operands = (x.to(wide) if isinstance(x, AnyTensor) else x for x in (input, exponent))
    return deliver("float_power", pow(*operands), out)


def rsub(input: Tensor, other: Any, *, alpha: Any = 1) -> Tensor:
    """``other - alpha * input``."""
    check_tensor(input, "rsub")
    return sub(other, input, alpha=alpha)


def square(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """``input ** 2``."""
    return pow(input, 2, out=out)


def square_(self: Tensor) -> Tensor:
    return pow_(self, 2)


def positive(input: Tensor) -> Tensor:
    """``+input``, which is the tensor itself."""
    check_tensor(input, "positive")
    if input.dtype is bool_:
        raise RuntimeError("The `+` operator, on a bool tensor is not supported.")
    return input


def sgn(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sign` for real elements; for complex ones, the nearest point on the unit circle, or 0."""
    check_tensor(input, "sgn")
    return deliver("sgn", arithmetic.direction(input), out)


def sgn_(self: Tensor) -> Tensor:
    return self.copy_(sgn(self.clone()))


def addcmul(
    input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1, out: Tensor | None = None
) -> Tensor:
    """``input + value * tensor1 * tensor2``."""
    return arithmetic.addcmul(input, tensor1, tensor2, value, out=out)


def addcmul_(self: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    return arithmetic.addcmul.in_place(self, tensor1, tensor2, value)


def addcdiv(
    input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1, out: Tensor | None = None
) -> Tensor:
    """``input + value * tensor1 / tensor2``."""
    return arithmetic.addcdiv(input, tensor1, tensor2, value, out=out)


def addcdiv_(self: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    return arithmetic.addcdiv.in_place(self, tensor1, tensor2, value)


def lerp(input: Tensor, end: Tensor, weight: Any, *, out: Tensor | None = None) -> Tensor:
    """``input + weight * (end - input)``."""
    return arithmetic.lerp(input, end, weight, out=out)


def lerp_(self: Tensor, end: Tensor, weight: Any) -> Tensor:
    return arithmetic.lerp.in_place(self, end, weight)


def _clamping(input: Tensor, low: Any, high: Any) -> tuple[Any, ...]:
    """The primitive and its bounds.

    One beyond an integer dtype's range is drawn in, not wrapped.
    """
    if low is None and high is None:
        raise RuntimeError("clamp(): At least one of 'min' or 'max' must not be None")
    check_tensor(input, "clamp")
    if input._spec.dtype.kind == INTEGER:
        limits = dtypes.iinfo(input._spec.dtype)
        low = max(low, limits.min) if type(low) is int else low
        high = min(high, limits.max) if type(high) is int else high
        low, high = (
            as_fill_value(n, input.dtype, "clamp") if type(n) is int else n for n in (low, high)
        )
    if low is None or high is None:
        return (piecewise.clamp_max, high) if low is None else (piecewise.clamp_min, low)
    return piecewise.clamp, low, high


def clamp(input: Tensor, min: Any = None, max: Any = None, *, out: Tensor | None = None) -> Tensor:
    """Each element brought within ``min`` and ``max``. Where those cross, it is ``max``."""
    operator, *bounds = _clamping(input, min, max)
    return operator(input, *bounds, out=out)


def clamp_(self: Tensor, min: Any = None, max: Any = None) -> Tensor:
    operator, *bounds = _clamping(self, min, max)
    return operator.in_place(self, *bounds)


def clamp_min(input: Tensor, min: Any, *, out: Tensor | None = None) -> Tensor:
    """`clamp` from below."""
    return clamp(input, min, None, out=out)


def clamp_max(input: Tensor, max: Any, *, out: Tensor | None = None) -> Tensor:
    """`clamp` from above."""
    return clamp(input, None, max, out=out)


def clamp_min_(self: Tensor, min: Any) -> Tensor:
    return clamp_(self, min, None)


def clamp_max_(self: Tensor, max: Any) -> Tensor:
    return clamp_(self, None, max)


def _rounding(decimals: int) -> tuple[Any, ...]:
    decimals = layout.as_int(decimals, "decimals")
    if not decimals:
        return (piecewise.round_even,)
    scale = 10.0 ** min(abs(decimals), 308)
    return (
        (piecewise.round_scaled, scale, 1.0)
        if decimals > 0
        else (piecewise.round_scaled, 1.0, scale)
    )


def round(input: Tensor, *, decimals: int = 0, out: Tensor | None = None) -> Tensor:
    """Round each element to ``decimals`` places, ties to even."""
    operator, *scales = _rounding(decimals)
    return operator(input, *scales, out=out)


def round_(self: Tensor, *, decimals: int = 0) -> Tensor:
    operator, *scales = _rounding(decimals)
    return operator.in_place(self, *scales)


def nan_to_num(
    input: Tensor,
    nan: Any = 0.0,
    posinf: Any = None,
    neginf: Any = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Replace NaN and the infinities, by default with zero and the dtype's extremes."""
    check_tensor(input, "nan_to_num")
    dtype = input._spec.dtype
    if dtype.kind < FLOATING:
        return deliver("nan_to_num", input.clone(), out)
    if dtype.is_complex:
        result = input.clone()
        for part in ("real", "imag"):
            getattr(result, part).copy_(nan_to_num(getattr(input, part), nan, posinf, neginf))
        return deliver("nan_to_num", result, out)
    largest = _largest(dtype)
    above, below = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return piecewise.nan_to_num(input, 0.0 if nan is None else nan, above, below, out=out)


@functools.cache
def _largest(dtype: dtypes.dtype) -> float:
    return dtypes.finfo(dtype).max


def nan_to_num_(self: Tensor, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    return self.copy_(nan_to_num(self.clone(), nan, posinf, neginf))


def where(
    condition: Tensor, input: Any = None, other: Any = None, *, out: Tensor | None = None
) -> Any:
    """``input`` where ``condition`` holds and ``other`` elsewhere.

    Alone, the indices where it holds.
    """
    if input is None and other is None:
        check_tensor(condition, "where", "condition")
        return condition.nonzero(as_tuple=True)
    if type(input) is int or type(other) is int:
        check_integer_operand(input, other)
        check_integer_operand(other, input)
    return logic.where(condition, input, other, out=out)


def where_method(self: Tensor, condition: Tensor, other: Any) -> Tensor:
    """This tensor where ``condition`` holds, and ``other`` elsewhere."""
    return where(condition, self, other)


def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    """The tensor with ``value`` wherever ``mask`` is true."""
    check_tensor(input, "masked_fill")
    return logic.masked_fill(input, mask, as_fill_value(value, input._spec.dtype, "masked_fill"))


def masked_fill_(self: Tensor, mask: Tensor, value: Any) -> Tensor:
    return logic.masked_fill.in_place(
        self, mask, as_fill_value(value, self._spec.dtype, "masked_fill_")
    )


def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether ``|input - other| <= atol + rtol * |other|``, element by element."""
    check_tensor(input, "isclose")
    check_tensor(other, "isclose", "other")
    if input.dtype is not other.dtype:
        raise RuntimeError(f"isclose(): {input.dtype} did not match {other.dtype}")
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not as_real(tolerance, name) >= 0:
            raise RuntimeError(f"{name} must be greater than or equal to zero, but got {tolerance}")
    return logic.is_within(input, other, float(rtol), float(atol), bool(equal_nan))


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere."""
    return isclose(input, other, rtol, atol, equal_nan).all().item()


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and the same elements."""
    check_tensor(input, "equal")
    check_tensor(other, "equal", "other")
    return input.shape == other.shape and logic.eq(input, other).all().item()


def result_type(tensor1: Any, tensor2: Any) -> dtypes.dtype:
    """The dtype that arithmetic on two tensors or numbers gives."""
    operands = [as_operand(tensor1), as_operand(tensor2)]
    if any(operand is None for operand in operands):
        raise TypeError("result_type() takes tensors and numbers")
    return common_dtype(map(key_of, operands))
