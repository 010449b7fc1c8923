"""Make a routine do less: drop what nothing needs, and keep small arrays in variables."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from nbgrad.kernels.expr import Expr, select, walk
from nbgrad.kernels.routines.statements import (
    Access,
    Buffer,
    Check,
    Clear,
    Load,
    Repeat,
    Routine,
    Statement,
    Store,
    everything_in,
    remade,
)
from nbgrad.kernels.routines.terms import (
    FALSE,
    TRUE,
    Substitution,
    at_least_zero,
    given,
    literal,
    term,
    value_of,
)

MOST_CELLS = 64  # elements of an array that is kept in variables


def pruned(routine: Routine) -> Routine:
    """Without what reaches no result, output or check."""
    live: set[Any] = set(routine.outputs)  # buffers and statements
    needed: set[int] = set()

    def need(roots: Sequence[Expr]) -> None:
        needed.update(map(id, walk(roots, needed)))

    def visit(block: Sequence[Statement]) -> None:
        for each in reversed(block):
            if each.guard is FALSE and not each.gives:
                continue
            is_read = not needed.isdisjoint(map(id, each.gives))
            if isinstance(each, Repeat):
                for carried, initial, following, result in each.state:
                    if id(carried) in needed or id(result) in needed:
                        need([carried, initial, following])
                visit(each.body)
                if is_read or not live.isdisjoint(each.body):
                    live.add(each)
                    need([each.guard, each.count, each.again])
            elif isinstance(each, Load):
                if is_read:
                    live.update((each, each.buffer))
                    need(each.uses)
            elif isinstance(each, Check) or (isinstance(each, Access) and each.buffer in live):
                live.add(each)
                need(each.uses)

    def kept(block: Sequence[Statement]) -> list[Statement]:
        return [shortened(s) if isinstance(s, Repeat) else s for s in block if s in live]

    def shortened(loop: Repeat) -> Repeat:
        state = [each for each in loop.state if id(each[0]) in needed]
        return dataclasses.replace(loop.with_state(state), body=kept(loop.body))

    need(routine.results)
    count = -1
    while count != len(live) + len(needed):
        count = len(live) + len(needed)
        visit(routine.body)
    return routine.but(body=kept(routine.body))


type Cell = tuple[Buffer, tuple[int, ...]]


def _cell(access: Access) -> Cell:
    return access.buffer, tuple(map(value_of, access.indices))


class _Promoter:
    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers, self.new = buffers, Substitution()
        self.values: dict[Cell, Expr] = {}

    def get(self, cell: Cell) -> Expr:
        return self.values.get(cell, literal(0, cell[0].dtype))

    def block(self, block: Sequence[Statement]) -> list[Statement]:
        made: list[Statement] = []
        for each in block:
            if isinstance(each, Repeat):
                made.append(self.repeat(each))
            elif not isinstance(each, Access) or each.buffer not in self.buffers:
                made.append(each.mapped(self.new))
            elif isinstance(each, Load):
                self.new[each.result] = select(self.new(each.guard), self.get(_cell(each)), 0)
            elif isinstance(each, Store):
                old, value = self.get(_cell(each)), self.new(each.value)
                stored = old + value if each.adds else value
                self.values[_cell(each)] = term(select(self.new(each.guard), stored, old))
        return made

    def repeat(self, loop: Repeat) -> Repeat:
        stores = (each for each in everything_in(loop.body) if isinstance(each, Store))
        cells = list(dict.fromkeys(_cell(each) for each in stores if each.buffer in self.buffers))
        initial = [*map(self.get, cells)]
        carried, results = ([given(cell[0].dtype) for cell in cells] for _ in range(2))
        self.values.update(zip(cells, carried))
        body = self.block(loop.body)
        state = list(zip(carried, initial, map(self.get, cells), results))
        self.values.update(zip(cells, results))
        return dataclasses.replace(loop.mapped(self.new), body=body).carrying(state)


def with_cells_in_variables(routine: Routine, spared: Sequence[Buffer] = ()) -> Routine:
    """For each small buffer whose indices are all constants."""
    indexed = {each.buffer for each in routine.of_kind(Access) if None in _cell(each)[1]} | {
        *spared
    }
    shapes = {each: [*map(value_of, each.shape)] for each in (*routine.outputs, *routine.private)}
    buffers = [
        buffer
        for buffer, shape in shapes.items()
        if buffer not in indexed and None not in shape and math.prod(shape) <= MOST_CELLS
    ]
    promoter = _Promoter(buffers)
    body = promoter.block(routine.body)
    for buffer in (each for each in buffers if each in routine.outputs):
        for index in itertools.product(*map(range, shapes[buffer])):
            body.append(Store(TRUE, buffer, (*map(literal, index),), promoter.get((buffer, index))))
    return routine.but(body=body, results=tuple(map(promoter.new, routine.results)))


def sole_store(routine: Routine, buffer: Buffer) -> Store | None:
    """The store that writes each element of a buffer just once, if nothing else touches that."""
    accesses = [each for each in routine.of_kind(Access) if each.buffer is buffer]
    store, *others = [each for each in accesses if not isinstance(each, Clear)] or [None]
    if others or not isinstance(store, Store) or store.guard is not TRUE:
        return None
    around = [loop for loop in routine.of_kind(Repeat) if store in everything_in(loop.body)]
    whole = {(loop.counter, loop.turns) for loop in around}
    wanted = set(zip(store.indices, map(at_least_zero, buffer.shape)))
    return store if whole == wanted and len(around) == len(buffer.shape) else None


def without_needless_clears(routine: Routine) -> Routine:
    stores = {each.buffer: sole_store(routine, each.buffer) for each in routine.of_kind(Clear)}

    def change(each: Statement) -> list[Statement]:
        if not isinstance(each, Access) or stores.get(each.buffer) is None:
            return [each]
        return [dataclasses.replace(each, adds=False)] if isinstance(each, Store) else []

    return routine.but(body=remade(routine.body, change))


def cleaned(routine: Routine) -> Routine:
    return pruned(with_cells_in_variables(pruned(routine)))
