"""A routine in the making."""

import contextlib
import itertools
import linecache
import math
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from nbgrad.core.dtypes import bool_, int64
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.promotion import promote_types
from nbgrad.kernels.expr import Expr, select
from nbgrad.kernels.routines.bounds import Prover
from nbgrad.kernels.routines.logic import Logic
from nbgrad.kernels.routines.statements import Check, Fault, Repeat, Statement
from nbgrad.kernels.routines.terms import FALSE, TRUE, Term, given, literal, term
from nbgrad.ufuncs.language.constants import LARGEST_TABLE, Constants
from nbgrad.ufuncs.language.values import (
    Array,
    Memory,
    Mismatch,
    Table,
    arrays_in,
    blend,
    describe,
    is_scalar,
)

# A loop of a known count is spelled out, up to so many turns and so much work in all. Small arrays
# then have constant indices, and can live in registers.
UNROLLED_TURNS, UNROLLED_WORK = 8, 1000
_STORE_WORK = 10


class KernelError(TypeError):
    """A function uses something that the language of kernels does not have."""


class DeadEnd(Exception):
    """No element gets past this point."""


def place_in(code: types.CodeType, line: int) -> str:
    """As a traceback shows it."""
    source = linecache.getline(code.co_filename, line).strip()
    where = f'\n  File "{code.co_filename}", line {line}, in {code.co_name}'
    return f"{where}\n    {source}" if source else where


class Builder:
    def __init__(self, floats: DType, constants: Constants, has_arrays: bool) -> None:
        self.floats, self.constants, self.has_arrays = floats, constants, has_arrays
        self.logic = Logic()
        self.prover = Prover(self.logic)
        self.block: list[Statement] = []
        self.guard: Term = TRUE  # since the start of the innermost loop's turn
        self.in_loops: Term = TRUE  # that each loop around here takes a turn
        self.frames: list[Any] = []
        self.path: list[Any] = []  # the instructions and the unrolled turns that led here
        self.work = 0  # the size of the routine so far, in instructions of the source
        self.flows: dict[Any, Any] = {}  # by function
        self.scalar_inputs: set[Any] = set()
        self.uses_of_guard = 0  # by proofs
        self.allocations: dict[Any, Memory] = {}
        self.serials = itertools.count(1)
        self.on_store: Callable[[Memory, DType], None] = lambda memory, dtype: None
        self.on_return: Callable[[Any], None] = lambda value: None  # from the kernel itself

    # Errors.

    def _place(self) -> str:
        frame = next(each for each in self.frames[::-1] if each.is_users)
        return place_in(frame.code, frame.line)

    def refuse(self, problem: str) -> NoReturn:
        raise KernelError(problem + self._place())

    def check(self, is_bad: Any, kind: type[BaseException], *pieces: Any) -> None:
        """Every other piece of the message is an integer."""
        guard = self.logic(self.guard & self.truth(is_bad))
        if guard is not FALSE:
            fault = Fault(kind, (*pieces[:-1:2], pieces[-1] + self._place()))
            self.block.append(Check(guard, fault, tuple(self.cast(x, int64) for x in pieces[1::2])))

    # Scalars.

    def common(self, values: Sequence[Any], at_least: DType = bool_) -> DType:
        """A Python float takes the width of the floats beside it."""
        found = at_least
        for each in values:
            if not is_scalar(each):
                if isinstance(each, Array):
                    self.dtype_of(each)
                self.refuse(f"a number is needed here, not {describe(each)}{_advice(each)}")
            own = each.dtype if isinstance(each, Expr) else bool_ if type(each) is bool else int64
            found = promote_types(found, own)
        is_inexact = any(isinstance(each, float) for each in values)
        return self.floats if is_inexact and not found.is_floating_point else found

    def cast(self, value: Any, dtype: DType) -> Term:
        self.common([value])
        if isinstance(value, Expr):
            if value.dtype.is_floating_point and not dtype.is_floating_point and dtype is not bool_:
                value = select(abs(value) < 2.0**63, value, -(2.0**63)).cast(int64)  # NaN too
            return term(value.cast(dtype))
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            self.refuse("this integer is too large even for a float: write math.inf")
        if dtype is bool_:
            return literal(bool(value), dtype)
        if dtype.is_floating_point:
            with np.errstate(over="ignore"):  # too large for a float32 is infinite
                is_infinite = np.isinf(dtype.numpy.type(value))
            return literal(value * math.inf if is_infinite else value, dtype)
        if not (math.isfinite(value) and -(2**63) <= value < 2**63):
            self.refuse(f"{value} does not fit an int64: write it as a float, or wrap it yourself")
        return term(literal(value).cast(dtype))

    def alike(self, values: Sequence[Any], at_least: DType = bool_) -> list[Term]:
        dtype = self.common(values, at_least)
        return [self.cast(each, dtype) for each in values]

    def truth(self, value: Any) -> Term:
        is_constant = value is None or (
            isinstance(value, (tuple, str)) and type(value) is not Table
        )
        return self.cast(bool(value) if is_constant else value, bool_)

    def integer(self, value: Any, role: str) -> Term:
        if self.common([value]).is_floating_point:
            self.refuse(f"{role} must be an integer, not a float: write int(...), or // to divide")
        return self.cast(value, int64)

    def less(self, a: Any, b: Any) -> Term:
        """``a < b`` for integers, or a constant that agrees with it under the guard."""
        a, b = self.alike([a, b], int64)
        for guard in dict.fromkeys((TRUE, self.guard)):
            for opposite, answer in ((a < b, FALSE), (b <= a, TRUE)):
                if self.prover.rules_out(opposite, guard):
                    self.uses_of_guard += guard is not TRUE
                    return answer
        return term(a < b)

    def choose(self, options: Sequence[tuple[Expr, Any]], what: str) -> Any:
        """The value whose condition holds, of several that exclude each other."""
        conditions, rest = [], options[-1][0]
        for condition, _ in options[-2::-1]:
            rest = self.logic(condition | rest)
            conditions.append(self.logic(condition, assuming=rest))

        def selected(values: Sequence[Any]) -> Term:
            *others, value = self.alike(values)
            for condition, other in zip(conditions, others[::-1]):
                value = term(select(condition, other, value))
            return value

        return self.blend([value for _, value in options], selected, what)

    def blend(
        self, values: Sequence[Any], scalar: Callable[[Sequence[Any]], Any], what: str
    ) -> Any:
        try:
            return blend(values, scalar)
        except Mismatch as mismatch:
            problem = f"{what} is {mismatch}: give it one kind of value"
        for array in arrays_in(tuple(values)):
            self.dtype_of(array)
        self.refuse(problem)

    def dtype_of(self, array: Array) -> DType:
        """An output whose dtype is looked at cannot wait for its stores to decide that."""
        for memory in array.choices:
            self.on_store(memory, self.floats)
        return array.dtype

    # Loops.

    def first_of_unrolled(self, count: Any, turn: Callable[[], Any], always: bool = False) -> Any:
        """A list of what the first turn gives, if a loop is to be spelled out. If not, None."""
        if not isinstance(count, int) or count < 1 or (count > UNROLLED_TURNS and not always):
            return None
        length, work, guard = len(self.block), self.work, self.guard
        with self.unrolled_turn(0):
            found = turn()
        if always or count == 1 or (self.work - work) * count <= UNROLLED_WORK:
            return [found]
        del self.block[length:]
        self.work, self.guard = work, guard
        return None

    @contextlib.contextmanager
    def unrolled_turn(self, turn: int) -> Iterator[None]:
        self.path.append(turn)
        yield
        self.path.pop()

    def counter_below(self, count: Expr) -> Term:
        counter = given(int64)
        self.prover.counts[counter] = count
        return counter

    @contextlib.contextmanager
    def loop_body(self, guard: Expr, count: Expr) -> Iterator[list[Statement]]:
        outside = self.block, self.guard, self.in_loops
        self.block, self.guard, self.in_loops = [], TRUE, term(self.in_loops & guard & (count > 0))
        yield self.block
        self.block, self.guard, self.in_loops = outside

    def for_each(self, shape: Sequence[Any], action: Callable[..., None], *index: Any) -> None:
        """Do something at every index into a shape."""
        if not shape:
            self.work += _STORE_WORK
            action(*index)
        elif self.first_of_unrolled(shape[0], lambda: self.for_each(shape[1:], action, *index, 0)):
            for turn in range(1, shape[0]):
                with self.unrolled_turn(turn):
                    self.for_each(shape[1:], action, *index, turn)
        else:
            count = self.cast(shape[0], int64)
            counter = self.counter_below(count)
            with self.loop_body(self.guard, count) as body:
                self.for_each(shape[1:], action, *index, counter)
            self.block.append(Repeat(self.guard, count, counter, body))


def plain(value: Any) -> Any:
    """A term as a Python number if it is a constant integer or boolean."""
    if not isinstance(value, Expr):
        return value
    value = term(value)
    if value.op != "constant" or value.dtype not in (int64, bool_):
        return value
    return bool(value.detail) if value.dtype is bool_ else value.detail


def _advice(value: Any) -> str:
    if isinstance(value, (Array, Table)):
        return ": loop over its elements"
    if hasattr(value, "shape") or isinstance(value, list):
        return f": pass tensors and arrays of over {LARGEST_TABLE} elements as arguments"
    return ": use real numbers" if isinstance(value, complex) else ""
