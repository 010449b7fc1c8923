"""Carry the tangents of several directions through one run of a routine.

Both ways give a routine whose results are some values' tangents, direction after direction.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from nbgrad.kernels.expr import Expr, select
from nbgrad.kernels.routines.cleaning import pruned
from nbgrad.kernels.routines.statements import Buffer, Routine, influenced
from nbgrad.kernels.routines.terms import FALSE, TRUE, in_lane, lane_number, term
from nbgrad.ufuncs.derivatives.slopes import passes_derivative
from nbgrad.ufuncs.derivatives.tangents import Tangents


class Direction(NamedTuple):
    """One number of an input."""

    buffer: Buffer
    place: Sequence[int]

    def seed(self, node: Expr) -> Expr | None:
        if node.op != "read" or node.detail is not self.buffer:
            return None
        tests = (index == at for index, at in zip(node.args[1:], self.place))
        is_here = term(functools.reduce(operator.and_, tests, TRUE))
        return None if is_here is FALSE else term(is_here.cast(node.dtype))

    def reaches(self, node: Expr) -> bool:
        return self.seed(node) is not None


def in_turn(routine: Routine, directions: Sequence[Direction], values: Sequence[Expr]) -> Routine:
    for each in directions:
        found = Tangents(routine, each.seed)
        results = *routine.results, *map(found.of, values)
        routine = pruned(routine.but(body=found.body, results=results))
    return routine


def in_lanes(routine: Routine, directions: Sequence[Direction], values: Sequence[Expr]) -> Routine:
    """Each tangent is a vector, with a lane for each direction."""
    lane = lane_number(len(directions))
    reached = [influenced(routine, each.reaches, passes_derivative) for each in directions]

    def seed(node: Expr) -> Expr | None:
        units = ((i, each.seed(node)) for i, each in enumerate(directions))
        parts = [select(lane == i, unit, 0) for i, unit in units if unit is not None]
        return term(functools.reduce(operator.add, parts)) if parts else None

    def confine(operand: Expr, share: Expr) -> Expr:
        """An infinite slope must not make NaN in a direction that has no part in the operand."""
        others = [lane == i for i, each in enumerate(reached) if operand not in each]
        return select(functools.reduce(operator.or_, others), 0, share) if others else share

    found = Tangents(routine, seed, confine)
    results = (in_lane(found.of(each), i) for i in range(len(directions)) for each in values)
    return pruned(routine.but(body=found.body, results=(*results,)))
