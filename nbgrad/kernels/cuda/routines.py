"""A routine as what one thread does."""

import contextlib
from collections.abc import Sequence
from typing import Any

from nbgrad.core.dtypes import bool_, int64
from nbgrad.kernels.cuda import atomics
from nbgrad.kernels.cuda.program import Program
from nbgrad.kernels.expr import Expr, call, constant, select
from nbgrad.kernels.routines.statements import Buffer, Check, Clear, Load, Repeat, Routine, Store
from nbgrad.kernels.routines.terms import TRUE


def for_gpu(node: Expr, args: Sequence[Expr]) -> Expr:
    """The operation on other operands, in terms that a GPU has."""
    if node.op == "rarely":
        return select(*args)
    if node.op == "call" and node.detail == "sigmoid":
        return 1 / (1 + call("exp", -args[0]))
    return Expr(node.op, node.dtype, tuple(args), node.detail) if args else node


class Translator:
    """By itself it takes routines over scalars. A subclass says where buffers and sizes are."""

    def __init__(self, program: Program, routine: Routine) -> None:
        self.program, self.routine = program, routine
        self.values: dict[Expr, Any] = {}

    def start(self, buffer: Buffer) -> Expr:
        raise NotImplementedError

    def is_shared(self, buffer: Buffer) -> bool:
        raise NotImplementedError

    def report_failure(self) -> None:
        raise NotImplementedError

    def results(self, arguments: Sequence[Expr]) -> list[Expr]:
        self.values.update(zip(self.routine.parameters, arguments))
        self._block(None)
        return self._of(self.routine.results)

    def _of(self, terms: Sequence[Expr]) -> list[Any]:
        return [self.values[each] for each in terms]

    def _block(self, loop: Repeat | None) -> None:
        for step in self.routine.plan.steps[loop]:
            if isinstance(step, Expr):
                self.values[step] = self.term(step)
            else:
                getattr(self, f"_{type(step).__name__.lower()}")(step)

    def term(self, node: Expr) -> Any:
        args = self._of(node.args)
        if node.op == "read":
            return self._fetch(node.detail, node.args[1:], node.args[0])
        if node.op == "routine":
            return Translator(self.program, node.detail).results(args)
        return args[0][node.detail] if node.op == "item" else for_gpu(node, args)

    def _when(self, guard: Expr) -> Any:
        return contextlib.nullcontext() if guard is TRUE else self.program.when(self.values[guard])

    def _address(self, buffer: Buffer, row: Expr, offset: Expr) -> Expr:
        return self.start(buffer) + (row + offset) * buffer.dtype.itemsize

    def _fetch(self, buffer: Buffer, indices: Sequence[Expr], guard: Expr) -> Expr:
        value = self.program.variable([constant(0, buffer.dtype)])
        with self._when(guard):
            value.set(self.program.load(self._address(buffer, *self._of(indices)), buffer.dtype))
        return value.get()[0]

    def _load(self, load: Load) -> None:
        self.values[load.result] = self._fetch(load.buffer, load.indices, load.guard)

    def _store(self, store: Store) -> None:
        address = self._address(store.buffer, *self._of(store.indices))
        value = self.values[store.value]
        with self._when(store.guard):
            if store.adds and self.is_shared(store.buffer):
                old = Expr("old", value.dtype)
                atomics.update(self.program, address, old, old + value)
                return
            if store.adds:
                value = self.program.load(address, value.dtype)[0] + value
            self.program.store(address, [value])

    def _clear(self, clear: Clear) -> None:
        row, length, pitch = self._of(clear.indices)
        with self.program.counting(constant(0, int64), length, 1) as index:
            address = self._address(clear.buffer, row, index * pitch)
            self.program.store(address, [constant(0, clear.buffer.dtype)])

    def _check(self, check: Check) -> None:
        with self._when(check.guard):
            if check.fault:
                self.report_failure()
            self.program.do("exit")

    def _repeat(self, loop: Repeat) -> None:
        guard, count, *initial = self._of(loop.uses)
        state = self.program.variable([guard.cast(bool_), constant(0, int64), *initial])

        def goes_on() -> Expr:
            is_running, turn, *_ = state.get()
            return is_running & (turn < count)

        with self.program.repeat(goes_on):
            _, turn, *carried = state.get()
            self.values.update(zip(loop.carried, carried))
            self.values[loop.counter] = count - 1 - turn if loop.counts_down else turn
            self._block(loop)
            *following, again = self._of(loop.ends)
            state.set([again, turn + 1, *following])
        _, taken, *results = state.get()
        self.values.update(zip(loop.gives, (*results, taken)))
