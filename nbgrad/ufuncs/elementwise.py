"""A routine over scalars as a member of the map family, and its derivatives as more of them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbgrad.backends.base import Launch
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import int64
from nbgrad.core.spec import Key, Spec
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.maps import Map
from nbgrad.graph.families.pointwise import Pointwise
from nbgrad.graph.instance import OUT
from nbgrad.graph.widening import recipes
from nbgrad.kernels.expr import Expr, require
from nbgrad.kernels.routines.cleaning import cleaned, pruned
from nbgrad.kernels.routines.statements import (
    Buffer,
    Check,
    Fault,
    Load,
    Repeat,
    Routine,
    Statement,
    Store,
    remade,
)
from nbgrad.kernels.routines.terms import TRUE, given, literal
from nbgrad.ufuncs.derivatives.slopes import applied, without_rules
from nbgrad.ufuncs.derivatives.tangents import scalar_tangent


def with_status(routine: Routine) -> Routine:
    """A last result takes the place of the checks: 0, or the number from 1 of the first fault."""
    status = Buffer(int64, ())

    def change(each: Statement) -> list[Statement]:
        so_far = given(int64)
        load = Load(TRUE, status, (), so_far)
        if isinstance(each, Check):
            number = literal(1 + routine.faults.index(each.fault))  # type: ignore[arg-type]
            return [load, Store(each.guard & (so_far == 0), status, (), number)]
        if isinstance(each, Repeat) and each.again is not TRUE:
            return [replace(each, body=[*each.body, load], again=each.again & (so_far == 0))]
        return [each]

    last = given(int64)
    body = [*remade(routine.body, change), Load(TRUE, status, (), last)]
    return cleaned(routine.but(body=body, results=(*routine.results, last)))


@dataclass(frozen=True, eq=False)
class _Definition(Pointwise):
    """Every rule takes all the operands, and the result too if it ``needs_result``."""

    needs_result: bool = False

    @functools.cached_property
    def operands(self) -> tuple[str, ...]:
        return tuple(self.exact)

    @functools.cached_property
    def needs(self) -> tuple[tuple[int, ...], ...]:
        every = (*range(len(self.exact)), *[OUT] * self.needs_result)
        return tuple(every if rule else () for rule in self.derivative)


class Elementwise:
    """Of a routine with one result, and its status after that if it has ``faults``.

    ``partial`` gives the operator for each partial derivative, if the user has written those.
    """

    def __init__(
        self,
        name: str,
        routine: Routine,
        dtype: DType,
        faults: Sequence[Fault] = (),
        partial: Callable[[int], Elementwise] | None = None,
    ) -> None:
        self.name, self.routine, self.dtype, self.faults = name, pruned(routine), dtype, faults
        self.partial, self.tangent = partial, functools.cache(self._tangent)
        rules = [
            functools.partial(self._rule, index) if each.dtype.is_floating_point else None
            for index, each in enumerate(routine.parameters)
        ]
        names = [f"x{index}" for index in range(len(rules))]
        self.definition = _Definition(
            self._body, name, rules, exact=names, needs_result=bool(partial)
        )
        self.primitive = Primitive(name, functools.partial(_Map, operator=self))

    def __call__(self, *operands: Any) -> Any:
        is_traced = isinstance(operands[0], Expr)
        return self._body(*operands) if is_traced else self.primitive.call(operands)

    def _body(self, *values: Expr) -> Expr:
        value, *status = applied(without_rules(self.routine), values)
        return require(status[0] == 0, value) if status else value

    def _rule(self, index: int, g: Any, *operands: Any) -> Any:
        if self.partial:
            return g * self.partial(index)(*operands)
        return self.tangent(index)(*operands, g)

    def _tangent(self, index: int) -> Elementwise:
        """It checks nothing, as the function itself has passed."""
        routine = scalar_tangent(self.routine.but(results=self.routine.results[:1]), index)
        return Elementwise(self.name, routine, self.dtype)

    @functools.cached_property
    def status(self) -> Elementwise:
        return Elementwise(self.name, self.routine.but(results=self.routine.results[1:]), int64)


class _Map(Map):
    def __init__(self, keys: tuple[Key, ...], result: Spec | None = None, *, operator: Elementwise):
        self.operator = operator
        super().__init__(keys, result, definition=operator.definition)

    def _infer(self) -> Spec:
        self.common = self.operator.dtype
        return super()._infer()

    def launch(self) -> Launch:
        launch = super().launch()
        if self.operator.faults:  # `_fail` needs operands that broadcast, so vmap takes no shortcut
            del recipes[launch]
        return launch

    def _fail(self, *operands: Any) -> None:
        raise self.operator.faults[self.operator.status(*operands).max().item() - 1].error()
