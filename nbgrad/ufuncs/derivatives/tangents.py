"""Forward mode: each value that varies gets a tangent beside it, and each such array a shadow."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

from nbgrad.kernels.expr import Expr, select
from nbgrad.kernels.routines.cleaning import cleaned, pruned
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
    read,
)
from nbgrad.kernels.routines.terms import TRUE, given, literal, term
from nbgrad.ufuncs.derivatives.slopes import (
    passes_derivative,
    reached,
    smooth_operands,
    times_slope,
)


class Tangents:
    """``seed`` gives the tangent of a parameter or a read, or None. ``body`` does both jobs.

    ``confine`` may change what an operand adds to a term's tangent.
    """

    def __init__(
        self,
        routine: Routine,
        seed: Callable[[Expr], Expr | None],
        confine: Callable[[Expr, Expr], Expr] = lambda operand, share: share,
    ) -> None:
        self._confine = confine
        sources = (each for each in routine.nodes if each.op in ("read", "given"))
        self._known = {each: t for each in sources if (t := seed(each)) is not None}
        self._varied = influenced(routine, self._known.__contains__, passes_derivative)
        self._varied -= set(routine.nodes) - reached(routine.roots, passes_derivative)
        self._plan = routine.plan
        self.shadows = {each: replace(each) for each in routine.buffers if each in self._varied}
        self.body = self._block(None)

    def of(self, node: Expr) -> Expr:
        return self._known.get(node, literal(0, node.dtype))

    def _new(self, node: Expr) -> Expr:
        self._known[node] = given(node.dtype)
        return self._known[node]

    def _term(self, node: Expr) -> Expr:
        if node.op == "select":
            return select(node.args[0], *map(self.of, node.args[1:]))
        varied = (pair for pair in smooth_operands(node) if pair[1] in self._varied)
        terms = [
            self._confine(each, times_slope(node, index, self.of(each), node.dtype))
            for index, each in varied
        ]
        return functools.reduce(operator.add, terms)

    def _block(self, loop: Repeat | None) -> list[Statement]:
        made: list[Statement] = []
        for step in self._plan.steps[loop]:
            if isinstance(step, Expr):
                if step in self._varied and step not in self._known:
                    self._known[step] = term(self._term(step))
            elif isinstance(step, Repeat):
                made.append(self._repeat(step))
            else:
                made.append(step)
                if isinstance(step, Access) and step.buffer in self.shadows:
                    made.append(self._shadowed(step))
        return made

    def _shadowed(self, step: Access) -> Access:
        shadow = replace(step, buffer=self.shadows[step.buffer])
        if isinstance(shadow, Load):
            return replace(shadow, result=self._new(shadow.result))
        return replace(shadow, value=self.of(shadow.value)) if isinstance(shadow, Store) else shadow

    def _repeat(self, loop: Repeat) -> Repeat:
        varied = [each for each in loop.state if each[0] in self._varied]
        carried = [self._new(each[0]) for each in varied]
        body = self._block(loop)
        state = [
            (tangent, self.of(initial), self.of(following), self._new(result))
            for tangent, (_, initial, following, result) in zip(carried, varied)
        ]
        return replace(loop, body=body).carrying(state)


@functools.lru_cache(maxsize=1024)
def scalar_tangent(routine: Routine, index: int) -> Routine:
    """From the parameters and then a tangent of one of them, to the results' tangents."""
    parameter = routine.parameters[index]
    tangent = given(parameter.dtype)
    found = Tangents(routine, lambda node: tangent if node is parameter else None)
    results = tuple(map(found.of, routine.results))
    return pruned(Routine(found.body, parameters=(*routine.parameters, tangent), results=results))


@functools.lru_cache(maxsize=1024)
def array_tangent(routine: Routine, slots: tuple[int, ...]) -> Routine:
    """From the inputs and then the tangents of some, to those of the floating outputs."""
    seeds = {routine.inputs[slot]: replace(routine.inputs[slot]) for slot in slots}

    def seed(node: Expr) -> Expr | None:
        is_seeded = node.op == "read" and node.detail in seeds
        return read(seeds[node.detail], node.args[1:], node.args[0]) if is_seeded else None

    found, body = Tangents(routine, seed), []
    outputs: list[Buffer] = []
    for output in routine.outputs:
        if output.dtype.is_floating_point:
            outputs.append(found.shadows.get(output) or replace(output))
            body += [] if output in found.shadows else [Clear(TRUE, outputs[-1], ())]
    return cleaned(
        Routine([*body, *found.body], (*routine.inputs, *seeds.values()), tuple(outputs))
    )
