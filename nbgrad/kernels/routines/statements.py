"""A routine: what is done for one element of a batch.

It has no branches. Values from both sides of one meet in a `select`, and a statement has a
``guard``, without which it does nothing. Terms are pure and always safe to work out, reads of
inputs among them. Anything else is a statement, whose results are `given` terms.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import int64
from nbgrad.kernels.expr import Expr, select, walk
from nbgrad.kernels.routines.terms import TRUE, ZERO, Term, at_least_zero, build, given, term

GUARDED = "guarded"  # the detail of a select that keeps garbage from a function that is not needed


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array. One that is neither an input nor an output of its routine is private."""

    dtype: DType
    shape: tuple[Expr, ...]
    is_number: bool = False  # for an input: whether it is a Python number, which cannot change


def read(buffer: Buffer, indices: Sequence[Expr] = (), guard: Expr = TRUE) -> Term:
    """An element of an input, or zero without the guard."""
    return build("read", buffer.dtype, [*map(term, (guard, *indices))], buffer)


class Fault(NamedTuple):
    """An error to raise. The values of a `Check` go between the pieces of the message."""

    kind: type[BaseException]
    pieces: tuple[str, ...]

    def error(self, values: Sequence[Any] = ()) -> BaseException:
        shown = [*map(str, values[: len(self.pieces) - 1]), *[""] * len(self.pieces)]
        return self.kind("".join(piece + value for piece, value in zip(self.pieces, shown)))


@dataclass(eq=False)
class Statement:
    guard: Expr

    def __post_init__(self) -> None:
        vars(self).update(self._changed(term))

    def _changed(self, change: Callable[[Expr], Expr]) -> dict[str, Any]:
        return {
            name: change(value) if isinstance(value, Expr) else tuple(map(change, value))
            for name, value in vars(self).items()
            if isinstance(value, Expr) or type(value) is tuple
        }

    def mapped(self, change: Callable[[Expr], Expr]) -> Self:
        return dataclasses.replace(self, **self._changed(change))

    @property
    def uses(self) -> Sequence[Expr]:
        """What must be known before it starts."""
        raise NotImplementedError

    @property
    def gives(self) -> Sequence[Expr]:
        return ()


@dataclass(eq=False)
class Access(Statement):
    buffer: Buffer
    indices: tuple[Expr, ...]

    @property
    def uses(self) -> Sequence[Expr]:
        return self.guard, *self.indices


@dataclass(eq=False)
class Load(Access):
    """Its result is zero without the guard."""

    result: Expr

    @property
    def gives(self) -> Sequence[Expr]:
        return (self.result,)


@dataclass(eq=False)
class Store(Access):
    value: Expr
    adds: bool = False

    @property
    def uses(self) -> Sequence[Expr]:
        return self.guard, *self.indices, self.value


class Clear(Access):
    """Fills a buffer with zeros, at the start of a routine."""


class Reserve(Access):
    """Notes that a buffer whose size depends on data needs the shape ``indices``."""


@dataclass(eq=False)
class Check(Statement):
    """With the guard, the kernel stops. It has failed, unless there is no fault."""

    fault: Fault | None
    values: tuple[Expr, ...] = ()

    @property
    def uses(self) -> Sequence[Expr]:
        return self.guard, *self.values


@dataclass(eq=False)
class Repeat(Statement):
    """Runs the body up to ``count`` times, while ``again`` holds at its end.

    ``carried`` start as ``initial``, become ``following`` after each turn, and end as ``results``.
    """

    count: Expr
    counter: Expr
    body: list[Statement]
    carried: tuple[Expr, ...] = ()
    initial: tuple[Expr, ...] = ()
    following: tuple[Expr, ...] = ()
    results: tuple[Expr, ...] = ()
    again: Expr = TRUE
    taken: Expr = dataclasses.field(default_factory=lambda: given(int64))  # turns, at the end
    counts_down: bool = False

    @property
    def uses(self) -> Sequence[Expr]:
        return self.guard, self.count, *self.initial

    @property
    def gives(self) -> Sequence[Expr]:
        return *self.results, self.taken

    @property
    def ends(self) -> Sequence[Expr]:
        """What must be known at the end of a turn."""
        return *self.following, self.again

    @property
    def turns(self) -> Term:
        """How many it takes, in terms of what is known before it if that can be."""
        if self.again is not TRUE:
            return term(self.taken)
        return term(select(self.guard, at_least_zero(self.count), ZERO))

    def carrying(self, more: Sequence[Sequence[Expr]]) -> Repeat:
        """With more values, each as its entries in the four lists."""
        return self.with_state([*self.state, *more])

    @property
    def state(self) -> list[tuple[Expr, ...]]:
        return list(zip(self.carried, self.initial, self.following, self.results))

    def with_state(self, state: Sequence[Sequence[Expr]]) -> Repeat:
        names = ("carried", "initial", "following", "results")
        lists: Any = {name: tuple(each[i] for each in state) for i, name in enumerate(names)}
        return dataclasses.replace(self, **lists)


def everything_in(block: Sequence[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, Repeat):
            yield from everything_in(statement.body)


def remade(
    block: Sequence[Statement], change: Callable[[Statement], Sequence[Statement]]
) -> list[Statement]:
    """Each statement replaced by what ``change`` makes of it, a loop's body before the loop."""
    made: list[Statement] = []
    for statement in block:
        if isinstance(statement, Repeat):
            statement = dataclasses.replace(statement, body=remade(statement.body, change))
        made += change(statement)
    return made


def over_each(
    shape: Sequence[Expr], inner: Callable[[tuple[Expr, ...]], Statement], guard: Expr = TRUE
) -> Statement:
    """A statement for every index into a shape."""
    counters = tuple(given(int64) for _ in shape)
    statement = inner(counters)
    for count, counter in zip(shape[::-1], counters[::-1]):
        statement = Repeat(TRUE, count, counter, [statement])
    return dataclasses.replace(statement, guard=guard)


@dataclass(frozen=True, eq=False, repr=False)
class Routine:
    """Over arrays, from ``inputs`` to ``outputs``; or over scalars, from ``parameters``."""

    body: Sequence[Statement]
    inputs: tuple[Buffer, ...] = ()
    outputs: tuple[Buffer, ...] = ()
    parameters: tuple[Expr, ...] = ()
    results: tuple[Expr, ...] = ()

    def __post_init__(self) -> None:
        vars(self)["results"] = tuple(map(term, self.results))

    def but(self, **changes: Any) -> Routine:
        return dataclasses.replace(self, **changes)

    def mapped(self, change: Callable[[Expr], Expr]) -> Routine:
        body = remade(self.body, lambda statement: [statement.mapped(change)])
        return self.but(body=body, results=tuple(map(change, self.results)))

    @functools.cached_property
    def statements(self) -> list[Statement]:
        return list(everything_in(self.body))

    def of_kind(self, kind: type[Any]) -> list[Any]:
        return [each for each in self.statements if isinstance(each, kind)]

    @functools.cached_property
    def roots(self) -> list[Expr]:
        ends = (root for loop in self.of_kind(Repeat) for root in loop.ends)
        return [*(root for each in self.statements for root in each.uses), *ends, *self.results]

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return walk(self.roots)

    @functools.cached_property
    def private(self) -> tuple[Buffer, ...]:
        used = dict.fromkeys(each.buffer for each in self.of_kind(Access))
        return tuple(each for each in used if each not in self.outputs)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return *self.inputs, *self.outputs, *self.private

    @functools.cached_property
    def faults(self) -> list[Fault]:
        return list(dict.fromkeys(each.fault for each in self.of_kind(Check) if each.fault))

    @functools.cached_property
    def plan(self) -> Plan:
        return Plan(self)

    @functools.cached_property
    def text(self) -> str:
        from nbgrad.kernels.routines.text import source_of

        return source_of(self)

    def __repr__(self) -> str:
        """Equal for two routines only if they do the same, as `expr.listing` needs."""
        return hashlib.sha256(self.text.encode()).hexdigest()


class Plan:
    """The order of work. Each term comes just before its first use, outside all the loops that it
    does not depend on. A block is known by its loop, and the outermost by None."""

    def __init__(self, routine: Routine) -> None:
        self.steps: dict[Repeat | None, list[Expr | Statement]] = {}
        self.home: dict[int, Repeat | None] = {}  # by a term's id
        self.depth: dict[Repeat | None, int] = {None: 0}
        self._block(None, routine.body, routine.results)

    def _place(self, roots: Sequence[Expr]) -> None:
        for node in walk(roots, self.home):
            homes = (self.home[id(arg)] for arg in node.args)
            home = self.home[id(node)] = max(homes, key=self.depth.__getitem__, default=None)
            if node.op != "given":
                self.steps[home].append(node)

    def _block(self, loop: Repeat | None, body: Sequence[Statement], ends: Sequence[Expr]) -> None:
        self.steps[loop] = []
        for statement in body:
            self._place(statement.uses)
            if isinstance(statement, Repeat):
                self.depth[statement] = self.depth[loop] + 1
                own = statement.counter, *statement.carried
                self.home.update((id(each), statement) for each in own)
                self._block(statement, statement.body, statement.ends)
            self.steps[loop].append(statement)
            self.home.update((id(each), loop) for each in statement.gives)
        self._place(ends)


def influenced(
    routine: Routine,
    sources: Callable[[Expr], bool],
    passes: Callable[[Expr], Sequence[Expr]] = lambda node: node.args,
    controls: bool = False,
) -> set[Any]:
    """The terms, buffers and loops that depend on some sources.

    A term depends on what it ``passes`` on. With ``controls``, guards, indices and counts matter.
    """
    found: set[Any] = {each for each in routine.parameters if sources(each)}

    def visit(loop: Repeat | None) -> None:
        for step in routine.plan.steps[loop]:
            if isinstance(step, Expr):
                if sources(step) or not found.isdisjoint(passes(step)):
                    found.add(step)
            elif isinstance(step, Repeat):
                if controls and not found.isdisjoint((step.guard, step.count, step.again)):
                    found.update((step, *step.carried, *step.gives))
                    found.update([step.counter] if step.counts_down else [])
                for carried, initial, following, result in step.state:
                    if initial in found or following in found:
                        found.update((carried, result))
                visit(step)
            elif isinstance(step, Load):
                is_steered = controls and not found.isdisjoint(step.uses)
                if step.buffer in found or is_steered or sources(step.result):
                    found.add(step.result)
            elif isinstance(step, Store) and step.value in found:
                found.add(step.buffer)

    count = -1
    while count != len(found):
        count = len(found)
        visit(None)
    return found
