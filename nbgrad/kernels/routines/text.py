"""A routine as text. People read it, and the kernel cache hashes it."""

from collections.abc import Iterable

from nbgrad.kernels.expr import Expr
from nbgrad.kernels.routines.statements import (
    GUARDED,
    Access,
    Check,
    Load,
    Repeat,
    Routine,
    Statement,
    Store,
)
from nbgrad.kernels.routines.terms import TRUE
from nbgrad.kernels.text import operation


class _Writer:
    def __init__(self, routine: Routine) -> None:
        self.plan = routine.plan
        self.buffers = {buffer: f"a{i}" for i, buffer in enumerate(routine.buffers)}
        self.names: dict[int, str] = {}
        self.lines = [f"{name}: {each.dtype.name}[]" for each, name in self.buffers.items()]
        if routine.parameters:
            self.lines.append(f"{self.new(routine.parameters)} = arguments")
        self.block(None, "")
        self.lines.append(f"return {self.of(routine.results)}".rstrip())

    def new(self, values: Iterable[Expr]) -> str:
        """Declare some values."""
        declared = []
        for each in values:
            self.names[id(each)] = f"v{len(self.names)}"
            declared.append(f"{self.names[id(each)]}: {each.dtype.name}")
        return ", ".join(declared)

    def of(self, values: Iterable[Expr]) -> str:
        return ", ".join(self.names[id(each)] for each in values)

    def block(self, loop: Repeat | None, indent: str) -> None:
        for step in self.plan.steps[loop]:
            if isinstance(step, Expr):
                self.lines.append(f"{indent}{self.new([step])} = {self.term(step)}")
            elif isinstance(step, Repeat):
                self.repeat(step, indent)
            else:
                self.lines.append(indent + self.statement(step) + self.when(step.guard))

    def when(self, guard: Expr) -> str:
        return "" if guard is TRUE else f" if {self.of([guard])}"

    def term(self, node: Expr) -> str:
        if node.op == "read":
            return f"{self.buffers[node.detail]}[{self.of(node.args[1:])}]{self.when(node.args[0])}"
        if node.op == "constant":
            return repr(node.detail)
        if node.op in ("size", "lane", "pick"):
            return f"{node.op}[{node.detail!r}]({self.of(node.args)})"
        spelled = operation(node, [self.names[id(arg)] for arg in node.args])
        return f"{spelled}  # {GUARDED}" if node.detail is GUARDED else spelled

    def statement(self, step: Statement) -> str:
        if isinstance(step, Check):
            return "fail" if step.fault else "stop"
        assert isinstance(step, Access)
        place = f"{self.buffers[step.buffer]}[{self.of(step.indices)}]"
        if isinstance(step, Load):
            return f"{self.new(step.gives)} = {place}"
        if isinstance(step, Store):
            return f"{place} {'+=' if step.adds else '='} {self.of([step.value])}"
        return f"{type(step).__name__.lower()} {place}"

    def repeat(self, loop: Repeat, indent: str) -> None:
        lines, inner = self.lines, indent + "    "
        lines += [f"{indent}{self.new([a])} = {self.of([b])}" for a, b, _, _ in loop.state]
        turns = f"{'reversed ' * loop.counts_down}range({self.of([loop.count])})"
        lines.append(f"{indent}for {self.new([loop.counter])} in {turns}{self.when(loop.guard)}:")
        self.block(loop, inner)
        if loop.carried:
            lines.append(f"{inner}{self.of(loop.carried)} = {self.of(loop.following)}")
        if loop.again is not TRUE:
            lines.append(f"{inner}break unless {self.of([loop.again])}")
        lines.append(f"{indent}{self.new(loop.gives)} = {self.of(loop.carried)}, turns")


def source_of(routine: Routine) -> str:
    return "\n".join(_Writer(routine).lines)
