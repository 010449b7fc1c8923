"""Emit a routine for several elements at once, one in each lane of a vector.

A value that is the same in all lanes stays a scalar, and a loop whose course is stays a plain loop.
Any other loop runs under a mask until its last lane is done.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from nbgrad.core.dtypes import float32
from nbgrad.kernels import vecmath
from nbgrad.kernels.cpu.builder import WORD, Builder, suffix, vector_of, vector_type
from nbgrad.kernels.cpu.vectors import Vectors
from nbgrad.kernels.expr import Expr, call
from nbgrad.kernels.instructions import BASIC, EXACT_FUNCTIONS, element_type, emit_basic
from nbgrad.kernels.routines.statements import GUARDED, Repeat, Routine, influenced
from nbgrad.kernels.routines.terms import ENDLESS, TRUE, given

# LLVM knows these, and makes one call of a sine and a cosine.
_INTRINSICS = {*EXACT_FUNCTIONS, "exp", "exp2", "log", "log2", "log10", "sin", "cos", "pow"}
_MOST_INLINED = 8


def is_vector(value: Any) -> bool:
    return isinstance(value.type, ir.VectorType)


def _on_vectors(vectors: Vectors, node: Expr, args: Iterable[Any]) -> Any:
    vectors.values = dict(zip(map(id, node.args), args))
    return vectors.evaluate([vecmath.expand(node)])[0]


class Emitter:
    """By itself it takes routines over scalars, with a vector for each parameter."""

    def __init__(self, build: Builder, width: int, routine: Routine, mask: Any = None) -> None:
        self.build, self.code, self.width, self.routine = build, build.ir, width, routine
        self.mask = mask  # of the lanes that are running, unless all are
        self.values: dict[Expr, Any] = {}
        self.varying = influenced(
            routine, self.varies, lambda node: () if node.op == "pick" else node.args, controls=True
        )

    def varies(self, node: Expr) -> bool:
        """Whether a term differs between lanes, even if its arguments do not."""
        return any(node is each for each in self.routine.parameters)

    def results(self, arguments: Sequence[Any]) -> list[Any]:
        self.values.update(zip(self.routine.parameters, arguments))
        self.block(None)
        return [*map(self.spread, self.of(self.routine.results))]

    def of(self, terms: Sequence[Expr]) -> list[Any]:
        return [self.values[each] for each in terms]

    def spread(self, value: Any) -> Any:
        return value if is_vector(value) else self.build.splat(value, self.width)

    def held(self, node: Expr, value: Any) -> Any:
        return self.spread(value) if node in self.varying else value

    def block(self, loop: Repeat | None) -> None:
        for step in self.routine.plan.steps[loop]:
            if isinstance(step, Expr):
                self.values[step] = self.term(step)
            else:
                getattr(self, f"_{type(step).__name__.lower()}")(step)

    def term(self, node: Expr) -> Any:
        if node.op == "constant":
            return element_type(node.dtype)(node.detail)
        args = self.of(node.args)
        if node.op == "item":
            return args[0][node.detail]
        if node.op == "lane":
            return vector_of(WORD, range(self.width))
        if node.op == "pick":
            return self.code.extract_element(self.spread(args[0]), WORD(node.detail))
        if node.op == "routine":
            return self._nested(node, args)
        if node not in self.varying:
            return self._scalar(node, args)
        if node.op == "call":
            return self.code.call(self._function(node, self.width), [*map(self.spread, args)])
        return _on_vectors(Vectors(self.build, self.width), node, map(self.spread, args))

    def _function(self, node: Expr, width: int) -> Any:
        """One of our math functions. Many copies of it would take long to compile."""
        module, kind = self.code.module, vector_type(node.dtype, width)
        name = f"nbgrad.{node.detail}.{suffix(kind)}"
        if name not in module.globals:
            function = ir.Function(module, ir.FunctionType(kind, [kind] * len(node.args)), name)
            function.linkage = "internal"
            is_common = sum(each.op == "call" for each in self.routine.nodes) > _MOST_INLINED
            function.attributes.add("noinline" if is_common else "alwaysinline")
            inner = Builder(ir.IRBuilder(function.append_basic_block()))
            general = call(node.detail, *(given(node.dtype) for _ in node.args))
            inner.ir.ret(_on_vectors(Vectors(inner, width), general, function.args))
        return module.globals[name]

    def _nested(self, node: Expr, args: Sequence[Any]) -> list[Any]:
        inner = Emitter(self.build, self.width, node.detail, self.mask)
        if node in self.varying:
            return inner.results([*map(self.spread, args)])
        inner.varying, inner.mask = set(), None
        inner.values.update(zip(node.detail.parameters, args))
        inner.block(None)
        return inner.of(node.detail.results)

    def _scalar(self, node: Expr, args: Sequence[Any]) -> Any:
        kind = element_type(node.dtype)
        if node.op in BASIC:
            return emit_basic(self.code, node, args, element_type)
        if node.op == "rarely":
            return self.code.select(*args)
        guard = next((arg.args[0] for arg in node.args if arg.detail is GUARDED), TRUE)
        needed = [
            arg.args[1] if arg.detail is GUARDED and arg.args[0] is guard else arg
            for arg in node.args
        ]
        name = node.detail or node.op
        if node.op in EXACT_FUNCTIONS:
            guard, needed = TRUE, list(node.args)
        return self.value_if(guard, kind(0), lambda mask: self._call(name, node, self.of(needed)))

    def _call(self, name: str, node: Expr, args: Sequence[Any]) -> Any:
        """For one element the C library is quicker than our functions, whose chains are long."""
        kind = args[0].type
        if name in vecmath.NOT_IN_C:
            alone = [self.build.splat(each, 1) for each in args]
            return self.code.extract_element(
                self.code.call(self._function(node, 1), alone), WORD(0)
            )
        if name in _INTRINSICS:
            return self.build.call(f"llvm.{name}.{kind.intrinsic_name}", kind, *args)
        return self.build.call(name + "f" * (node.dtype is float32), kind, *args)

    def active(self, condition: Any) -> Any:
        """The running lanes in which a vector of conditions holds."""
        return condition if self.mask is None else self.code.and_(condition, self.mask)

    @contextlib.contextmanager
    def when(self, guard: Expr, likely: bool | None = None) -> Iterator[Any]:
        """Runs the caller's code if any lane needs it, and gives it their mask or None."""
        condition, mask = self.values[guard] if guard is not TRUE else None, self.mask
        if condition is None:
            yield mask
            return
        if is_vector(condition):
            mask = self.active(condition)
            condition = self.build.any_lane(mask)
        with self.code.if_then(condition, likely):
            yield mask

    def value_if(self, guard: Expr, otherwise: Any, compute: Callable[[Any], Any]) -> Any:
        if guard is TRUE:
            return compute(self.mask)
        result = self.build.variable(otherwise)
        with self.when(guard) as mask:
            self.code.store(compute(mask), result)
        return self.code.load(result)

    def _repeat(self, loop: Repeat) -> None:
        build, code, outside = self.build, self.code, self.mask
        diverges = loop in self.varying

        def each(value: Any) -> Any:
            return self.spread(value) if diverges else value

        def go_on(wanted: Any, turn: Any) -> None:
            if loop.count is not ENDLESS:
                wanted = code.and_(wanted, code.icmp_signed("<", each(turn), each(count)))
            code.store(wanted, running)
            code.cbranch(build.any_lane(wanted) if diverges else wanted, head, end)

        guard, count, *initial = self.of(loop.uses)
        starts = [*map(self.held, loop.carried, initial), each(WORD(0))]
        slots, turns = [*map(build.variable, starts)], build.variable(WORD(0))
        running = build.variable(each(guard))
        head, end = code.append_basic_block("turn"), code.append_basic_block("done")
        go_on(self.active(each(guard)) if diverges else guard, WORD(0))
        code.position_at_end(head)
        self.mask = code.load(running) if diverges else outside
        turn, old = code.load(turns), [*map(code.load, slots)]
        self.values.update(zip(loop.carried, old))
        later = code.add(turn, WORD(1), flags=["nsw"])
        self.values[loop.counter] = code.sub(each(count), each(later)) if loop.counts_down else turn
        self.block(loop)
        *following, again = self.of(loop.ends)
        new = [*map(self.held, loop.carried, following), each(later)]
        for slot, before, after in zip(slots, old, new):
            code.store(code.select(self.mask, after, before) if diverges else after, slot)
        code.store(later, turns)
        go_on(self.active(each(again)) if diverges else again, later)
        code.position_at_end(end)
        self.mask = outside
        self.values.update(zip(loop.gives, map(code.load, slots)))
