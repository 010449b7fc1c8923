"""Prove what holds of integers, so that most indices need no check.

The opposite is assumed, beside what the loops and the branches around say, and Fourier-Motzkin
elimination looks for a contradiction. Arithmetic that might wrap is taken as an unknown.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from nbgrad.core.dtypes import int64
from nbgrad.kernels.expr import Expr, walk
from nbgrad.kernels.routines.logic import Logic
from nbgrad.kernels.routines.terms import Term, term, value_of

# A sum that is at least zero, as each unknown's factor. The constant is the factor of None.
type Sum = dict[Any, int]
type Cases = list[list[Sum]]  # of which at least one holds whole

_LARGEST_COUNT, _SAFE = 2**52, 2**62  # no loop runs, and no array is, longer than the first
_MOST_CASES, _MOST_SUMS = 64, 200


def _total(*scaled: tuple[int, Sum], plus: int = 0) -> Sum:
    total: Sum = {None: plus}
    for factor, each in scaled:
        for unknown, count in each.items():
            total[unknown] = total.get(unknown, 0) + factor * count
    return {unknown: count for unknown, count in total.items() if count or unknown is None}


def _gap(low: Sum, high: Sum, at_least: int = 0) -> Sum:
    return _total((1, high), (-1, low), plus=-at_least)


def _contradict(sums: Sequence[Sum]) -> bool:
    while len(sums) <= _MOST_SUMS:
        if any(len(each) == 1 and each[None] < 0 for each in sums):
            return True
        unknown = next((key for each in sums for key in each if key is not None), None)
        if unknown is None:
            break
        above, below = ([s for s in sums if s.get(unknown, 0) * sign > 0] for sign in (1, -1))
        pairs = [_total((-b[unknown], a), (a[unknown], b)) for a in above for b in below]
        sums = [each for each in sums if unknown not in each] + pairs
    return False


class Prover:
    def __init__(self, logic: Logic) -> None:
        self.logic = logic
        self.counts: dict[Expr, Expr] = {}  # by a loop's counter
        self.least: dict[Expr, int] = {}  # of sizes
        self._sums: dict[int, tuple[Sum, float, Expr]] = {}  # with a bound on the magnitude

    def rules_out(self, condition: Expr, guard: Expr) -> bool:
        """Whether a comparison is false wherever the guard holds."""
        condition = term(condition)
        if condition.op == "constant":
            return not condition.detail
        sums = self._compared(condition, True) + self._implied(guard)
        known: list[Cases] = [[sums]]
        seen: set[Expr] = set()
        for cases in known:
            for unknown in (key for case in cases for each in case for key in each):
                if unknown is not None and unknown not in seen:
                    seen.add(unknown)
                    more = self._meaning(unknown)
                    if math.prod(map(len, [*known, more])) <= _MOST_CASES:
                        known.append(more)
        return all(_contradict([*itertools.chain(*case)]) for case in itertools.product(*known))

    def _sum(self, root: Expr) -> Sum:
        for node in walk([root], self._sums):
            self._sums[id(node)] = *self._linear(node), node
        return self._sums[id(root)][0]

    def _linear(self, node: Expr) -> tuple[Sum, float]:
        itself: Sum = {None: 0, node: 1}
        if node.dtype is not int64:
            return itself, math.inf
        if node.op == "constant":
            return {None: node.detail}, abs(node.detail)
        if node.op == "size" or node in self.counts:
            return itself, _LARGEST_COUNT
        sums, bounds = ([self._sums[id(arg)][i] for arg in node.args] for i in (0, 1))
        bound: Any = math.inf
        if node.op in ("add", "sub") and (bound := bounds[0] + bounds[1]) < _SAFE:  # type: ignore[operator]
            return _total((1, sums[0]), (1 if node.op == "add" else -1, sums[1])), bound  # type: ignore[arg-type]
        if node.op == "mul" and (bound := bounds[0] * bounds[1]) < _SAFE:  # type: ignore[operator]
            for factor, other in zip(map(value_of, node.args), sums[::-1]):
                if factor is not None:
                    return _total((factor, other)), bound  # type: ignore[arg-type]
        if node.op in ("select", "div", "rem"):
            bound = max(bounds[1:]) if node.op == "select" else bounds[node.op == "rem"]  # type: ignore[type-var]
        return itself, bound

    def _compared(self, test: Term, outcome: bool) -> list[Sum]:
        if test.op not in ("lt", "le", "eq", "ne") or test.args[0].dtype is not int64:
            return []
        a, b = map(self._sum, test.args)
        if test.op in ("lt", "le"):
            return [_gap(a, b, test.op == "lt") if outcome else _gap(b, a, test.op == "le")]
        return [_gap(a, b), _gap(b, a)] if outcome == (test.op == "eq") else []

    def _implied(self, condition: Expr) -> list[Sum]:
        return [each for pair in self.logic.implied(condition) for each in self._compared(*pair)]

    def _meaning(self, unknown: Expr) -> Cases:
        own, nothing = {None: 0, unknown: 1}, {None: 0}
        if unknown in self.counts:
            return [[own, _gap(own, self._sum(self.counts[unknown]), 1)]]
        if unknown.op == "size":
            return [[_gap(nothing, own, self.least.get(unknown, 0))]]
        if unknown.op == "select":
            condition, *arms = unknown.args
            return [
                [*self._implied(taken), _gap(own, self._sum(arm)), _gap(self._sum(arm), own)]
                for taken, arm in zip((condition, ~condition), arms)
            ]
        if unknown.op in ("div", "rem"):
            return list(self._divided(unknown, own))
        return [[]]

    def _divided(self, unknown: Expr, own: Sum) -> Iterator[list[Sum]]:
        """What is left over has the dividend's sign, and is smaller than a positive divisor."""
        dividend, divisor = map(self._sum, unknown.args)
        factor = value_of(unknown.args[1])
        if factor is None and unknown.op == "div":
            yield []
            return
        left = own if unknown.op == "rem" else _total((1, dividend), (-factor, own))
        yield [_gap(divisor, {None: 0})]
        for sign in (1, -1):
            rest = _total((sign, left))
            yield [_total((sign, dividend), plus=-(sign < 0)), rest, _gap(rest, divisor, 1)]
