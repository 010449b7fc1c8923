"""Scalar expressions: the language in which every kernel's arithmetic is written.

An expression is a graph of real or integer operations. Both operands of an operation have one
dtype and a Python literal takes the dtype of its neighbour, so nothing is ever widened unasked.
Integers wrap. Floating-point operations are IEEE's, and are neither fused nor reordered.
"""

from collections.abc import Callable, Container, Iterable
from typing import Any

from nbgrad.core.dtypes import bool_, float32, float64, int32, int64
from nbgrad.core.dtypes import dtype as DType

type Real = "Expr | float"

_SAME_WIDTH = {float32: int32, float64: int64, int32: float32, int64: float64}
_ON_BOOLEANS = {"add": "or", "mul": "and"}


def _operator(op: str, *, swap: bool = False, compares: bool = False) -> Callable[..., Expr]:
    def method(self: Expr, other: Real) -> Expr:
        if not isinstance(other, (Expr, int, float)):
            return NotImplemented
        operands = alike(other, self) if swap else alike(self, other)
        name = _ON_BOOLEANS.get(op, op) if self.dtype is bool_ else op
        return Expr(name, bool_ if compares else self.dtype, operands)

    return method


class Expr:
    """One operation on the values of ``args``; ``detail`` holds whatever else defines it."""

    __slots__ = ("args", "detail", "dtype", "op")

    def __init__(self, op: str, dtype: DType, args: tuple[Expr, ...] = (), detail: Any = None):
        self.op, self.dtype, self.args, self.detail = op, dtype, args, detail

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __rand__ = _operator("and"), _operator("and", swap=True)
    __or__, __ror__ = _operator("or"), _operator("or", swap=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swap=True)
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt", compares=True), _operator("lt", compares=True, swap=True)
    __le__, __ge__ = _operator("le", compares=True), _operator("le", compares=True, swap=True)
    __eq__: Any = _operator("eq", compares=True)
    __ne__: Any = _operator("ne", compares=True)
    __hash__ = object.__hash__

    # Shifts in zeros where >> repeats the sign. A shift by the width or more is undefined.
    shift_unsigned = _operator("lshr")
    # Integer division toward zero and its remainder. The divisor must not be 0, nor -1 under MIN.
    quotient, residue = _operator("div"), _operator("rem")
    copysign = _operator("copysign")

    def _unary(self, op: str) -> Expr:
        return Expr(op, self.dtype, (self,))

    def __neg__(self) -> Expr:
        return self._unary("neg") if self.dtype.is_floating_point else 0 - self

    def __abs__(self) -> Expr:
        return (
            self._unary("fabs") if self.dtype.is_floating_point else select(self < 0, -self, self)
        )

    def __invert__(self) -> Expr:
        return self ^ (True if self.dtype is bool_ else -1)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value while a kernel is traced: use select()")

    def sqrt(self) -> Expr:
        return self._unary("sqrt")

    def floor(self) -> Expr:
        return self._unary("floor")

    def ceil(self) -> Expr:
        return self._unary("ceil")

    def trunc(self) -> Expr:
        return self._unary("trunc")

    def rint(self) -> Expr:
        """The nearest whole number, ties to even."""
        return self._unary("rint")

    def conj(self) -> Expr:
        return self

    def cast(self, dtype: DType) -> Expr:
        if dtype is self.dtype:
            return self
        return self != 0 if dtype is bool_ else Expr("cast", dtype, (self,))

    def bitcast(self) -> Expr:
        """A float's bits as an integer of the same width, or the reverse."""
        return Expr("bitcast", _SAME_WIDTH[self.dtype], (self,))


def constant(value: float, dtype: DType) -> Expr:
    return Expr("constant", dtype, (), float(value) if dtype.is_floating_point else int(value))


def alike(*values: Real) -> tuple[Expr, ...]:
    """The values as expressions of the one dtype that those among them have."""
    found = {value.dtype for value in values if isinstance(value, Expr)}
    if len(found) != 1:
        raise TypeError(f"operands must have exactly one dtype, got {found}")
    (dtype,) = found
    return tuple(v if isinstance(v, Expr) else constant(v, dtype) for v in values)


def select(condition: Expr, if_true: Real, if_false: Real) -> Expr:
    choices = alike(if_true, if_false)
    return Expr("select", choices[0].dtype, (condition, *choices))


def rarely(condition: Expr, rare: Real, usual: Real) -> Expr:
    """``select`` for a condition that seldom holds: ``rare`` is computed only when it does."""
    choices = alike(rare, usual)
    return Expr("rarely", choices[0].dtype, (condition, *choices))


def fma(a: Real, b: Real, c: Real) -> Expr:
    """``a * b + c`` with a single rounding."""
    args = alike(a, b, c)
    return Expr("fma", args[0].dtype, args)


def call(name: str, *args: Real) -> Expr:
    """A function of C's math library. Each back end supplies its own implementation."""
    operands = alike(*args)
    return Expr("call", operands[0].dtype, operands, name)


def libm(name: str, *args: Real) -> Expr:
    """The host's own version of such a function, one element at a time."""
    operands = alike(*args)
    return Expr("libm", operands[0].dtype, operands, name)


def require(condition: Expr, value: Expr) -> Expr:
    """``value``, with the launch reported as failed if ``condition`` is false anywhere.

    The kernel carries on, so ``value`` must be safe to use either way.
    """
    return Expr("require", value.dtype, (condition, value))


def walk(roots: Iterable[Expr], known: Container[int] = (), *, rare: bool = True) -> list[Expr]:
    """The nodes under ``roots``, operands first, leaving out those whose ids are ``known``."""
    order: list[Expr] = []
    seen: set[int] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif id(node) not in seen and id(node) not in known:
            seen.add(id(node))
            stack.append((node, True))
            args = node.args[::2] if node.op == "rarely" and not rare else node.args
            stack.extend((arg, False) for arg in reversed(args))
    return order


def rewrite(roots: Iterable[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """Rebuild the graph from the leaves up, passing each node through ``change``."""
    roots = list(roots)
    rebuilt: dict[int, Expr] = {}
    for node in walk(roots):
        args = tuple(rebuilt[id(arg)] for arg in node.args)
        rebuilt[id(node)] = change(Expr(node.op, node.dtype, args, node.detail))
    return [rebuilt[id(root)] for root in roots]


def listing(roots: Iterable[Expr]) -> str:
    """A text that is equal for two graphs only if they compute the same thing."""
    roots = list(roots)
    numbers: dict[int, int] = {}
    lines = []
    for node in walk(roots):
        numbers[id(node)] = len(numbers)
        args = [numbers[id(arg)] for arg in node.args]
        lines.append(f"{node.op} {node.dtype.name} {args} {node.detail!r}")
    return "\n".join([*lines, str([numbers[id(root)] for root in roots])])
