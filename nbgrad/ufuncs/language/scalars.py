"""Python's operators, and functions of numbers."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

from nbgrad.core.dtypes import bool_, int64
from nbgrad.kernels.expr import Expr, select
from nbgrad.kernels.routines.statements import GUARDED
from nbgrad.kernels.routines.terms import FALSE, TRUE, Term, build, literal, term
from nbgrad.primitives import arithmetic, logic
from nbgrad.ufuncs.derivatives.slopes import supplied
from nbgrad.ufuncs.language.builder import Builder, plain
from nbgrad.ufuncs.language.values import describe

_LARGEST_SPELLED_POWER = 16
_CALL_WORK = 80  # as it is written out, with its derivative
_COMPARISONS = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne
_BITWISE = operator.and_, operator.or_, operator.xor
_SHIFTS = {operator.lshift: logic.bitwise_left_shift, operator.rshift: logic.bitwise_right_shift}


def floats(builder: Builder, *values: Any) -> list[Term]:
    dtype = builder.common(values)
    return builder.alike(values, dtype if dtype.is_floating_point else builder.floats)


def costly(function: Callable[..., Any]) -> Callable[..., Term]:
    """A function of floats that, on a path not taken, is skipped or given a harmless argument."""

    def apply(builder: Builder, *values: Any) -> Term:
        def guarded(x: Term) -> Term:
            if x.op == "constant":
                return x
            return build("select", x.dtype, [builder.guard, x, literal(0.5, x.dtype)], GUARDED)

        builder.work += _CALL_WORK
        return term(function(*map(guarded, floats(builder, *values))))

    return apply


class _RootPower:
    """A power of ``halves / 2`` for an odd number of halves, by way of a square root."""

    def __init__(self, halves: int) -> None:
        self.halves, self.name = halves, "pow"

    def __call__(self, x: Expr) -> Term:
        value = x.sqrt() * _spelled_power(x, abs(self.halves) // 2)
        return supplied(self, [x], value if self.halves > 0 else 1 / value)

    def partial(self, index: int, arguments: Sequence[Expr], out: Expr) -> Expr:
        if self.halves == 1:
            return 0.5 / out
        return self.halves / 2 * _RootPower(self.halves - 2)(arguments[0])


def _spelled_power(x: Expr, exponent: int) -> Expr:
    if exponent < 2:
        return x if exponent else literal(1, x.dtype)
    half = _spelled_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def power(builder: Builder, x: Any, y: Any) -> Any:
    is_whole = not builder.common([x, y]).is_floating_point
    if isinstance(y, (int, float)) and abs(y) <= _LARGEST_SPELLED_POWER and 2 * y == int(2 * y):
        (x,) = builder.alike([x], int64) if is_whole and y >= 0 else floats(builder, x)
        if y != int(y):
            return _RootPower(int(2 * y))(x)
        return _spelled_power(x, int(y)) if y >= 0 else 1 / _spelled_power(x, -int(y))
    if not is_whole or (isinstance(y, int) and y < 0):
        return costly(arithmetic.power)(builder, x, y)
    message = "an integer to a negative power is not an integer: write the base as a float"
    builder.check(builder.less(y, 0), ValueError, message)
    return arithmetic.power(*builder.alike([x, y], int64))


def divided(builder: Builder, x: Any, y: Any) -> tuple[Any, Any]:
    """``divmod``."""
    x, y = builder.alike([x, y], int64)
    if x.dtype is int64 and builder.less(y, 1) is FALSE:
        # A term may be worked out where its guard does not hold.
        divisor = y if y.op in ("constant", "size") else select(y < 1, 1, y)
        quotient, rest = x.quotient(divisor), x.residue(divisor)
        if builder.less(x, 0) is FALSE:
            return quotient, rest
        return select(rest < 0, quotient - 1, quotient), select(rest < 0, rest + y, rest)
    if x.dtype is int64:
        builder.check(y == 0, ZeroDivisionError, "integer division or modulo by zero")
    return arithmetic.floor_divide(x, y), arithmetic.remainder(x, y)


def binary(builder: Builder, function: Any, x: Any, y: Any) -> Any:
    if isinstance(x, (int, float)) and isinstance(y, (int, float)):
        grows_fast = function in (operator.pow, operator.lshift) and abs(y) > 1024
        with contextlib.suppress(ArithmeticError, ValueError, TypeError):
            if not grows_fast and not isinstance(found := function(x, y), complex):
                return found
    return plain(_binary(builder, function, x, y))


def _binary(builder: Builder, function: Any, x: Any, y: Any) -> Any:
    if function is operator.pow:
        return power(builder, x, y)
    if function in (operator.floordiv, operator.mod):
        return divided(builder, x, y)[function is operator.mod]
    if function is operator.truediv:
        return function(*floats(builder, x, y))
    if function in (operator.add, operator.sub, operator.mul, *_COMPARISONS):
        return function(*builder.alike([x, y], int64))
    if function not in (*_BITWISE, *_SHIFTS):
        builder.refuse(f"a kernel has no operator {describe(function)}: write it out as a loop")
    for each in (x, y):
        builder.integer(each, "an operand of a bitwise operator")
    if function in _BITWISE:
        return function(*builder.alike([x, y]))
    builder.check(builder.less(y, 0), ValueError, "negative shift count")
    return _SHIFTS[function](*builder.alike([x, y], int64))


def unary(builder: Builder, function: Any, x: Any) -> Any:
    if function is operator.not_:
        return plain(~builder.truth(x))
    if function is operator.invert:
        builder.integer(x, "the operand of ~")
        return plain(~builder.cast(x, builder.common([x])))
    if isinstance(x, (int, float)):
        return function(x)
    (x,) = builder.alike([x], int64)
    return x if function is operator.pos else plain(function(x))


def either(builder: Builder, condition: Any, if_true: Any, if_false: Any) -> Any:
    condition = builder.truth(condition)
    if condition is TRUE or condition is FALSE:
        return if_true if condition is TRUE else if_false
    return builder.choose([(condition, if_true), (~condition, if_false)], "the result")


def converted(builder: Builder, x: Any, dtype: Any) -> Any:
    """As a value of that dtype would be once it is read back."""
    if isinstance(x, (int, float)) and dtype is builder.floats:
        return float(x)
    x = builder.cast(x, dtype)
    return plain(x if dtype.is_floating_point or dtype is bool_ else x.cast(int64))
