"""Branches and loops. Blocks are visited in order, each under the condition that leads to it."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from nbgrad.core.dtypes import int64
from nbgrad.kernels.expr import Expr
from nbgrad.kernels.routines.statements import Repeat
from nbgrad.kernels.routines.terms import ENDLESS, FALSE, TRUE, Term, given, term
from nbgrad.ufuncs.language.builder import Builder, DeadEnd
from nbgrad.ufuncs.language.bytecode import Flow
from nbgrad.ufuncs.language.values import UNBOUND, Items, are_same, blank, is_scalar

type Variables = dict[str, Any]
_RETURNED = -1  # as a label


class Path(NamedTuple):
    guard: Term
    variables: Variables


type Paths = dict[int, list[Path]]  # by the block that they lead to


class Control:
    """One call of a function. A subclass says what a block's instructions do."""

    def __init__(self, builder: Builder, flow: Flow) -> None:
        self.builder, self.flow = builder, flow
        self.variables: Variables = {}
        self.next_item: Any = None  # what the header of a `for` loop is about to take
        self._waiting: Paths = {}

    def execute(self, label: int) -> None:
        """Run a block, and end with `go`, `branch`, `give` or `DeadEnd`."""
        raise NotImplementedError

    def locate(self, label: int) -> None:
        """Errors from here on are at the start of a block."""
        raise NotImplementedError

    def run(self) -> Any:
        guard = self.builder.guard
        paths = self._region(self.flow.order, {self.flow.order[0]: [Path(guard, {})]}, None)
        returns = paths.pop(_RETURNED, None)
        if paths:
            self.builder.refuse("this loop has several ways in: simplify its condition")
        self.builder.guard = guard
        if returns is None:
            raise DeadEnd
        return self.builder.choose(
            [(each.guard, each.variables[""]) for each in returns], "the result"
        )

    def give(self, value: Any) -> None:
        self._arrive(_RETURNED, Path(self.builder.guard, {"": value}))

    def go(self, label: int) -> None:
        self._arrive(label, Path(self.builder.guard, self.variables))

    def branch(self, condition: Expr, if_true: int, if_false: int) -> None:
        """A side that only raises is a check, which leaves the other side's guard as it was."""
        builder, guard, variables = self.builder, self.builder.guard, self.variables
        sides = [
            (if_true, builder.logic(guard & condition)),
            (if_false, builder.logic(guard & ~condition)),
        ]
        sides = [side for side in sides if side[1] is not FALSE]
        going_on = [side for side in sides if not self.flow.raises(side[0])]
        for label, own in sides:
            if self.flow.raises(label):
                self._visit(label, Path(own, variables))
            else:
                self._arrive(label, Path(own if len(going_on) > 1 else guard, variables))

    def _arrive(self, label: int, path: Path) -> None:
        if path.guard is not FALSE:
            self._waiting.setdefault(label, []).append(path)

    def _any(self, paths: Iterable[Path]) -> Term:
        return self.builder.logic(functools.reduce(operator.or_, [p.guard for p in paths], FALSE))

    def _joined(self, label: int, paths: Sequence[Path]) -> Path:
        self.locate(label)
        variables = {
            name: self._chosen(name, [(p.guard, p.variables.get(name, UNBOUND)) for p in paths])
            for name in self.flow.live[label]
        }
        return Path(self._any(paths), variables)

    def _chosen(self, name: str, options: Sequence[tuple[Expr, Any]]) -> Any:
        return self.builder.choose(options, _shown(name))

    def _visit(self, label: int, path: Path) -> None:
        builder = self.builder
        builder.guard, self.variables = path.guard, dict(path.variables)
        state = builder.block, builder.in_loops, builder.path[:], builder.frames[:]
        with contextlib.suppress(DeadEnd):
            self.execute(label)
        builder.block, builder.in_loops, builder.path, builder.frames = state

    def _region(self, labels: Iterable[int], waiting: Paths, header: int | None) -> Paths:
        """Follow some paths through some blocks. Those that leave them or go back are returned."""
        outside, self._waiting = self._waiting, waiting
        for label in labels:
            if label in waiting:
                path = self._joined(label, waiting.pop(label))
                is_loop = label in self.flow.loops and label != header
                (self._loop if is_loop else self._visit)(label, path)
        self._waiting = outside
        return waiting

    # Loops.

    def _turn(self, header: int, start: Path, items: Items | None, position: Any) -> Paths:
        self.builder.guard, self.variables = start
        with contextlib.suppress(DeadEnd):
            self.next_item = items and (items.at(position), True)
            labels = [label for label in self.flow.order if label in self.flow.loops[header]]
            return self._region(labels, {header: [start]}, header)
        return {}

    def _exhausted(self, header: int, path: Path) -> None:
        if path.guard is not FALSE:
            self.next_item = None, False
            self._visit(header, path)

    def _loop(self, header: int, entry: Path) -> None:
        name = self.flow.iterator_of(header)
        items = entry.variables[name] if name else None
        if items and isinstance(items.count, int) and items.count < 1:
            self._exhausted(header, entry)
            return
        first_turn = functools.partial(self._turn, header, entry, items, 0)
        first = items and self.builder.first_of_unrolled(items.count, first_turn, items.is_tuple)
        if not (items and first):
            self._repeat(header, entry, items)
            return
        (paths,) = first
        for turn in range(items.count):
            if turn:
                with self.builder.unrolled_turn(turn):
                    paths = self._turn(header, entry, items, turn)
            again = paths.pop(header, None)
            for label, leaving in paths.items():
                self._waiting.setdefault(label, []).extend(leaving)
            if again is None:
                return
            entry = self._joined(header, again)
        self._exhausted(header, entry)

    def _repeat(self, header: int, entry: Path, items: Items | None) -> None:
        """The body is lowered again until what it takes for granted holds at its end too."""
        builder = self.builder
        count = ENDLESS if items is None else builder.cast(items.count, int64)
        counter, state = builder.counter_below(count), _State(builder)
        assigned = set().union(*(self.flow.assigned[label] for label in self.flow.loops[header]))
        start = {
            name: state.carried(value) if name in assigned and is_scalar(value) else value
            for name, value in entry.variables.items()
        }
        work = builder.work
        while True:
            builder.work = work
            with builder.loop_body(entry.guard, count) as body:
                paths = self._turn(header, Path(TRUE, start), items, counter)
            self.locate(header)
            ends = self._at_the_end(paths, start)
            widened = {
                name: builder.blend([start[name], first, ends[name]], state.widened, _shown(name))
                for name, first in entry.variables.items()
            }
            if all(map(are_same, widened.values(), start.values())):
                break
            start = widened
        after = {}
        for name, end in ends.items():
            first = entry.variables.get(name, blank(end))
            after[name] = builder.blend(
                [start.get(name, first), first, end], state.result, _shown(name)
            )
        again, exits = self._any(paths.pop(header, ())), sorted(paths)
        rest = entry.guard
        for label in exits if items else exits[:-1]:
            taken = state.result([False, False, self._any(paths[label])])
            self._arrive(label, Path(builder.logic(rest & taken), after))
            rest = builder.logic(rest & ~taken)
        loop = Repeat(entry.guard, count, counter, body, again=again).carrying(state.entries)
        builder.block.append(loop)
        if items:
            self._exhausted(header, Path(rest, after))
        elif exits:
            self._arrive(exits[-1], Path(rest, after))
        elif again is not FALSE:
            builder.refuse("this loop never ends: give it a condition, a break or a return")

    def _at_the_end(self, paths: Paths, start: Variables) -> Variables:
        """What each variable that is still needed holds after a turn, whichever way that ends."""
        ends = dict(start)
        for name in dict.fromkeys(
            name for label in sorted(paths) for name in self.flow.live[label]
        ):
            options = [
                (path.guard, path.variables.get(name, UNBOUND), name in self.flow.live[label])
                for label in sorted(paths)
                for path in paths[label]
            ]
            needed = [value for _, value, is_live in options if is_live]
            spare = start.get(name, blank(needed[0]))
            chosen = [
                (guard, value if any(value is each for each in needed) else spare)
                for guard, value, _ in options
            ]
            ends[name] = self._chosen(name, chosen)
        return ends


def _shown(name: str) -> str:
    return "this value" if name.startswith("$") else repr(name)


class _State:
    """The values that a loop carries. Its methods take a scalar's value at the start of a turn,
    before the loop, and at the end of a turn."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.own: set[Expr] = set()
        self.entries: list[tuple[Expr, ...]] = []

    def carried(self, *values: Any) -> Term:
        carried = given(self.builder.common(values))
        self.own.add(carried)
        return carried

    def widened(self, values: Sequence[Any]) -> Term:
        start = values[0]
        fits = isinstance(start, Expr) and start in self.own
        return (
            term(start)
            if fits and start.dtype is self.builder.common(values)
            else self.carried(*values)
        )

    def result(self, values: Sequence[Any]) -> Term:
        carried = self.widened(values)
        result = given(carried.dtype)
        self.entries.append((carried, *self.builder.alike(values[1:], carried.dtype), result))
        return result
