"""Routines that tell the host about another: why it failed, and how large its local arrays get."""

import functools
from typing import Any

from nbgrad.core.dtypes import int64
from nbgrad.kernels.expr import select
from nbgrad.kernels.routines.cleaning import cleaned, pruned
from nbgrad.kernels.routines.statements import (
    Buffer,
    Check,
    Load,
    Reserve,
    Routine,
    Statement,
    Store,
    remade,
)
from nbgrad.kernels.routines.terms import TRUE, ZERO, given, literal
from nbgrad.ufuncs.derivatives.slopes import without_rules
from nbgrad.ufuncs.language.arrays import OutgrownError
from nbgrad.ufuncs.language.builder import KernelError

_REPORTED = 3


@functools.lru_cache(maxsize=256)
def diagnosing(routine: Routine) -> Routine:
    """Its one output has 0, or the number from 1 of the first fault and then that check's values.

    Elements after one that fails may be left out.
    """
    report = Buffer(int64, (literal(_REPORTED),))

    def change(each: Statement) -> list[Statement]:
        if not isinstance(each, Check) or each.fault is None:
            return [each]
        words = literal(1 + routine.faults.index(each.fault)), *each.values
        stores = [Store(each.guard, report, (literal(i),), word) for i, word in enumerate(words)]
        return [*stores, Check(each.guard, None)]

    body = [Store(TRUE, report, (ZERO,), ZERO), *remade(routine.body, change)]
    return pruned(routine.but(body=body, outputs=(report,)))


@functools.lru_cache(maxsize=1024)
def measuring(routine: Routine) -> tuple[Routine, list[Any]] | None:
    """If data decide the size of any local array: a routine whose one output has the largest that
    each of those sizes gets, and their names."""
    reserves = routine.of_kind(Reserve)
    extents = (n for each in reserves for n in each.buffer.shape if n.op == "size")
    names = list(dict.fromkeys(n.detail for n in extents if isinstance(n.detail, tuple)))
    if not names:
        return None
    largest = Buffer(int64, (literal(len(names)),))

    def change(each: Statement, checks: bool) -> list[Statement]:
        if isinstance(each, Check):
            return [each] if checks and each.fault and each.fault.kind is not OutgrownError else []
        if not isinstance(each, Reserve):
            return [each]
        made: list[Statement] = []
        for wanted, room in zip(each.indices, each.buffer.shape):
            if room.op == "size" and room.detail in names:
                at, old = (literal(names.index(room.detail)),), given(int64)
                larger = select(old < wanted, wanted, old)
                made += [Load(TRUE, largest, at, old), Store(each.guard, largest, at, larger)]
        return made

    for checks in (True, False):  # they stop a runaway loop, but may need the arrays themselves
        body = remade(routine.body, functools.partial(change, checks=checks))
        start = [Store(TRUE, largest, (literal(i),), ZERO) for i in range(len(names))]
        found = without_rules(cleaned(routine.but(body=[*start, *body], outputs=(largest,))))
        if not any(each.buffer in found.private for each in reserves):
            return found, names
    (place,) = next(each for each in routine.faults if each.kind is OutgrownError).pieces
    raise KernelError(
        "the size of a local array depends on the contents of another whose size varies: "
        "make one as large as it can ever be" + place[place.index("\n") :]
    )
