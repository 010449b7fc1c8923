"""Reverse mode: the routine's steps in the opposite order, each sending its adjoint back.

An adjoint comes with a guard, which says whether the path that it took was really run. Without the
guard its value is garbage and is dropped, so a branch not taken cannot leak a NaN.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nbgrad.core.dtypes import bool_, int64
from nbgrad.kernels.expr import Expr, select
from nbgrad.kernels.routines.cleaning import sole_store
from nbgrad.kernels.routines.logic import Logic
from nbgrad.kernels.routines.statements import (
    Access,
    Buffer,
    Clear,
    Load,
    Repeat,
    Routine,
    Statement,
    Store,
    influenced,
    over_each,
    read,
)
from nbgrad.kernels.routines.terms import FALSE, TRUE, given, literal, term
from nbgrad.ufuncs.derivatives.slopes import (
    passes_derivative,
    reached,
    smooth_operands,
    times_slope,
)


class Guarded(NamedTuple):
    guard: Expr
    value: Expr


type Arriving = dict[Expr, list[Guarded]]  # by the term that they are adjoints of


class Ends(NamedTuple):
    """The buffers that a reverse routine has beyond the inputs of the forward one."""

    seeds: dict[Buffer, Buffer]  # a gradient for each floating output
    absent: Buffer  # a number, with a bit for each of those that is only a stand-in of zeros
    gradients: dict[Buffer, Buffer]  # for each tracked input; the routine adds to them

    @classmethod
    def of(cls, routine: Routine, tracked: Sequence[int]) -> Ends:
        seeds = {each: replace(each) for each in routine.outputs if each.dtype.is_floating_point}
        gradients = {routine.inputs[slot]: replace(routine.inputs[slot]) for slot in tracked}
        return cls(seeds, Buffer(int64, (), is_number=True), gradients)

    def is_given(self, output: Buffer) -> Expr:
        if not 1 < len(self.seeds) < 64:
            return TRUE
        return read(self.absent) & 1 << list(self.seeds).index(output) == 0


def cell_stores(routine: Routine, output: Buffer) -> list[Store] | None:
    """The stores of an output that lives in variables until the end."""
    accesses = [each for each in routine.of_kind(Access) if each.buffer is output]
    places = {each.indices for each in accesses}
    is_plain = all(
        type(each) is Store and each.guard is TRUE and each in routine.body for each in accesses
    )
    is_fixed = all(index.op == "constant" for place in places for index in place)
    return accesses if is_plain and is_fixed and len(places) == len(accesses) else None


def _useful(routine: Routine) -> set[Any]:
    """The terms and buffers that a floating output depends on smoothly."""
    sources: dict[Any, list[Any]] = {node: passes_derivative(node) for node in routine.nodes}
    for each in routine.statements:
        if isinstance(each, Repeat):
            for carried, initial, following, result in each.state:
                sources[carried], sources[result] = [initial, following], [carried]
        elif isinstance(each, Load):
            sources[each.result] = [each.buffer]
        elif isinstance(each, Store):
            sources.setdefault(each.buffer, []).append(each.value)
    outputs = (each for each in routine.outputs if each.dtype.is_floating_point)
    return reached(outputs, lambda each: sources.get(each, ()))


class Reversal:
    """Its ``body`` still names the forward routine's terms, wherever it needs their values."""

    def __init__(self, routine: Routine, ends: Ends) -> None:
        self.plan, self.ends, self.logic = routine.plan, ends, Logic()
        self.active = _useful(routine) & influenced(
            routine,
            lambda node: node.op == "read" and node.detail in ends.gradients,
            passes_derivative,
        )
        self.shadows: dict[Buffer, Buffer] = {}
        self.body: list[Statement] = []
        for buffer in (each for each in routine.buffers if each in self.active):
            seed = ends.seeds.get(buffer)
            if seed is None or not (sole_store(routine, buffer) or cell_stores(routine, buffer)):
                shadow = self.shadows[buffer] = replace(buffer)
                self.body.append(Clear(TRUE, shadow, ()) if seed is None else _copy(seed, shadow))
        self.body += self._block(None, defaultdict(list))

    def _total(self, arriving: Sequence[Guarded]) -> Guarded:
        guard = self.logic(functools.reduce(operator.or_, [each.guard for each in arriving]))
        terms = [select(self.logic(own, assuming=guard), value, 0) for own, value in arriving]
        return Guarded(guard, term(functools.reduce(operator.add, terms)))

    def _settled(self, node: Expr, arriving: Arriving) -> Guarded:
        """A term's adjoint with a value that is zero, not garbage, without the guard."""
        if node not in arriving:
            return Guarded(FALSE, literal(0, node.dtype))
        guard, value = self._total(arriving.pop(node))
        return Guarded(guard, term(select(guard, value, 0)))

    def _send(self, arriving: Arriving, node: Expr, guard: Expr, value: Expr) -> None:
        if node in self.active and (guard := self.logic(guard)) is not FALSE:
            arriving[node].append(Guarded(guard, value))

    def _block(self, loop: Repeat | None, arriving: Arriving) -> list[Statement]:
        made: list[Statement] = []
        for step in reversed(self.plan.steps[loop]):
            if isinstance(step, Expr):
                made += self._term(step, arriving) if step in arriving else []
            elif isinstance(step, Repeat):
                made.append(self._repeat(step, arriving))
            elif isinstance(step, Load) and step.result in arriving:
                guard, g = self._total(arriving.pop(step.result))
                made.append(
                    self._add(guard & step.guard, self.shadows[step.buffer], step.indices, g)
                )
            elif isinstance(step, Store) and step.buffer in self.active:
                made += self._store(step, arriving)
        return made

    def _add(self, guard: Expr, buffer: Buffer, indices: Sequence[Expr], g: Expr) -> Store:
        return Store(self.logic(guard), buffer, tuple(indices), g, adds=True)

    def _term(self, node: Expr, arriving: Arriving) -> list[Statement]:
        guard, g = self._total(arriving.pop(node))
        if node.op == "read":
            return [
                self._add(guard & node.args[0], self.ends.gradients[node.detail], node.args[1:], g)
            ]
        for index, operand in smooth_operands(node):
            if node.op == "select":
                self._send(arriving, operand, guard & (~node.args[0] if index else node.args[0]), g)
            elif operand in self.active:
                self._send(arriving, operand, guard, times_slope(node, index, g, operand.dtype))
        return []

    def _store(self, store: Store, arriving: Arriving) -> list[Statement]:
        """What it overwrote has no part in what follows, so that adjoint starts afresh."""
        guard, buffer, indices = store.guard, store.buffer, store.indices
        if buffer not in self.shadows:
            g = read(self.ends.seeds[buffer], indices)
            self._send(arriving, store.value, self.ends.is_given(buffer), g)
            return []
        shadow, g = self.shadows[buffer], given(buffer.dtype)
        self._send(arriving, store.value, guard, g)
        return [Load(guard, shadow, indices, g), Store(guard, shadow, indices, literal(0, g.dtype))]

    def _repeat(self, loop: Repeat, arriving: Arriving) -> Repeat:
        has_run = loop.turns > 0
        inside: Arriving = defaultdict(list)
        active = [each for each in loop.state if each[0] in self.active]
        lasts = [self._settled(result, arriving) for *_, result in active]
        adjoints = [given(each[0].dtype) for each in active]
        for (_, _, following, _), adjoint in zip(active, adjoints):
            self._send(inside, following, TRUE, adjoint)
        body, state = self._block(loop, inside), []
        for (carried, initial, _, _), last, adjoint in zip(active, lasts, adjoints):
            result = given(carried.dtype)
            state.append((adjoint, last.value, self._settled(carried, inside).value, result))
            self._send(arriving, initial, last.guard | has_run, result)
        for outer in list(inside):  # what the loop only reads gets a sum over the turns
            guard, g = self._settled(outer, inside)
            total, result, was_used = given(g.dtype), given(g.dtype), has_run
            state.append((total, literal(0, g.dtype), total + g, result))
            if guard is not TRUE:
                so_far, was_used = given(bool_), given(bool_)
                state.append((so_far, FALSE, so_far | guard, was_used))
            self._send(arriving, outer, was_used, result)
        return Repeat(TRUE, loop.turns, loop.counter, body, counts_down=True).carrying(state)


def _copy(source: Buffer, target: Buffer) -> Statement:
    return over_each(source.shape, lambda at: Store(TRUE, target, at, read(source, at)))
