"""Interned expressions. Equal terms are one object, and what is known of integers is folded."""

import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from nbgrad.core.dtypes import bool_, int64
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.expr import Expr, constant, select, walk


class Term(Expr):
    __slots__ = ("__weakref__",)


def _quotient(a: int, b: int) -> int:
    return b and abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


_ON_INTEGERS: dict[str, Callable[..., int]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "xor", "lt", "le", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "div": _quotient,
    "rem": lambda a, b: a - b * _quotient(a, b),
    "select": lambda condition, a, b: a if condition else b,
    "cast": int,
}
_interned: weakref.WeakValueDictionary[Any, Term] = weakref.WeakValueDictionary()


def value_of(expr: Expr) -> Any:
    """A constant's value, or None."""
    return expr.detail if expr.op == "constant" else None


def _is_whole(expr: Expr) -> bool:
    return expr.dtype is int64 or expr.dtype is bool_


def _computed(op: str, values: Iterable[int]) -> int:
    return (_ON_INTEGERS[op](*values) + 2**63) % 2**64 - 2**63


def _folded(op: str, dtype: DType, args: Sequence[Expr]) -> Expr | None:
    values = [value_of(arg) for arg in args]
    if op == "select":
        if values[0] is not None or args[1] is args[2]:
            return args[1] if values[0] else args[2]
    elif op in _ON_INTEGERS and all(map(_is_whole, args)):
        if None not in values and (dtype in (int64, bool_) or dtype.is_floating_point):
            return constant(_computed(op, values), dtype)
        if len(args) == 2:
            return _without_neutral(op, dtype, args)
    elif op == "mul" and 1 in values:
        return args[1 - values.index(1)]
    elif op == "neg" and values[0] is not None:
        return constant(-values[0], dtype)
    return None


def _without_neutral(op: str, dtype: DType, args: Sequence[Expr]) -> Expr | None:
    ones = 1 if dtype is bool_ else -1
    neutral = {"add": 0, "sub": 0, "or": 0, "xor": 0, "mul": 1, "div": 1, "and": ones}
    absorbing = {"mul": 0, "and": 0, "or": ones}
    for kept, other in [args] if op in ("sub", "div") else [args, args[::-1]]:
        if other.op == "constant" and other.detail == neutral.get(op):
            return kept
        if other.op == "constant" and other.detail == absorbing.get(op):
            return other
    return None


def build(op: str, dtype: DType, args: Sequence[Expr] = (), detail: Any = None) -> Term:
    """One operation on terms."""
    folded = _folded(op, dtype, args) if args else None
    if folded is not None:
        return term(folded)
    key = op, dtype, repr(detail) if op == "constant" else detail, *map(id, args)
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Term(op, dtype, tuple(args), detail)
    return found


class _Finished(dict[int, Term]):
    def of(self, expr: Expr) -> Term:
        if isinstance(expr, Term):
            return expr
        if id(expr) not in self:
            self[id(expr)] = build(expr.op, expr.dtype, [*map(self.of, expr.args)], expr.detail)
        return self[id(expr)]


def term(expr: Expr) -> Term:
    return _Finished().of(expr)


def literal(value: float, dtype: DType = int64) -> Term:
    return term(constant(value, dtype))


def given(dtype: DType) -> Term:
    """A value that a statement or the caller supplies. It equals no other."""
    return Term("given", dtype)


def size(name: Hashable) -> Term:
    """An integer that a launch supplies, and that is the same for its whole batch."""
    return build("size", int64, (), name)


def lane_number(count: int) -> Term:
    """From 0, in a vector of at least so many lanes that all belong to one element of a batch."""
    return build("lane", int64, (), 1 << (count - 1).bit_length())


def in_lane(value: Expr, number: int) -> Term:
    """One lane of a value that depends on a `lane_number`."""
    return build("pick", value.dtype, [term(value)], number)


TRUE, FALSE, ZERO = literal(True, bool_), literal(False, bool_), literal(0)
ENDLESS = literal(2**63 - 1)  # the count of a `while` loop


def at_least_zero(count: Expr) -> Term:
    if count.op == "select" and count is term(select(count.args[2] < 0, ZERO, count.args[2])):
        return count
    return term(select(count < 0, ZERO, count))


class Substitution:
    """Rebuilds terms, with some replaced and the others passed through ``change``."""

    def __init__(
        self, pairs: Iterable[tuple[Expr, Expr]] = (), change: Callable[[Term], Expr] = term
    ) -> None:
        self.change = change
        self._new: dict[int, Term] = {}
        self._old: list[Expr] = []  # so that their ids stay theirs
        for old, new in pairs:
            self[old] = new

    def __setitem__(self, old: Expr, new: Expr) -> None:
        self._old.append(old)
        self._new[id(old)] = term(new)

    def __call__(self, root: Expr) -> Term:
        for node in walk([root], self._new):
            args = [self._new[id(arg)] for arg in node.args]
            rebuilt = build(node.op, node.dtype, args, node.detail) if args else term(node)
            self[node] = self.change(rebuilt)
        return self._new[id(root)]


def is_static(expr: Expr) -> bool:
    """Whether sizes alone decide it, so that `evaluate` can."""
    known = (*_ON_INTEGERS, "size", "constant")
    return all(_is_whole(node) and node.op in known for node in walk([expr]))


def evaluate(expr: Expr, sizes: Mapping[Any, int]) -> int:
    values: dict[int, int] = {}
    for node in walk([expr]):
        if node.args:
            values[id(node)] = _computed(node.op, [values[id(arg)] for arg in node.args])
        else:
            values[id(node)] = sizes[node.detail] if node.op == "size" else node.detail
    return values[id(expr)]
