"""What each thread of a kernel does: statements around scalar expressions.

Expressions are pure, and are worked out where they are first needed. Whatever reads changing state
is a statement, whose results are leaves for later expressions.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import int32
from nbgrad.kernels.expr import Expr, listing, walk

WIDEST_ACCESS = 16  # bytes


class Statement(NamedTuple):
    op: str
    args: tuple[Expr, ...] = ()
    results: tuple[Expr, ...] = ()
    detail: Any = None
    blocks: tuple[list[Statement], ...] = ()


class Program:
    """An int64 address is in global memory, and an int32 one in the block's shared memory."""

    def __init__(self, name: str, threads: int) -> None:
        self.name, self.threads = name, threads
        self.statements: list[Statement] = []
        self.parameters: list[Expr] = []
        self.shared_bytes = 0
        self.thread, self.block, self.blocks = (
            Expr("register", int32, (), name) for name in ("tid", "ctaid", "nctaid")
        )
        self._open = [self.statements]
        self._serial = itertools.count()

    def do(
        self, op: str, args: Sequence[Expr] = (), gives: Sequence[DType] = (), detail: Any = None
    ) -> tuple[Expr, ...]:
        results = tuple(Expr("given", dtype, (), next(self._serial)) for dtype in gives)
        self._open[-1].append(Statement(op, tuple(args), results, detail))
        return results

    def parameter(self, dtype: DType) -> Expr:
        self.parameters.append(Expr("given", dtype, (), next(self._serial)))
        return self.parameters[-1]

    def shared(self, nbytes: int) -> int:
        """The address of so much shared memory."""
        start = self.shared_bytes
        self.shared_bytes += nbytes + -nbytes % WIDEST_ACCESS
        return start

    def variable(self, initial: Sequence[Expr]) -> Variable:
        variable = Variable(self, next(self._serial), [value.dtype for value in initial])
        variable.set(initial)
        return variable

    def load(self, address: Expr, dtype: DType, count: int = 1) -> Sequence[Expr]:
        """``count`` neighbours in one access, to whose size the address must be aligned."""
        per_word = 4 // dtype.itemsize
        if not 1 < per_word <= count:
            return self.do("load", [address], [dtype] * count)
        words = self.load(address, int32, count // per_word)
        shifts = range(0, 32, 8 * dtype.itemsize)
        return [(word >> shift).cast(dtype) for word in words for shift in shifts]

    def store(self, address: Expr, values: Sequence[Expr]) -> None:
        bits = 8 * values[0].dtype.itemsize
        per_word = 32 // bits
        if 1 < per_word <= len(values):
            fields = [
                (value.cast(int32) & 2**bits - 1) << i % per_word * bits
                for i, value in enumerate(values)
            ]
            values = [
                sum(fields[i + 1 : i + per_word], fields[i])
                for i in range(0, len(fields), per_word)
            ]
        self.do("store", [address, *values])

    def barrier(self) -> None:
        self.do("barrier")

    @contextlib.contextmanager
    def _recording(self) -> Iterator[list[Statement]]:
        self._open.append([])
        yield self._open[-1]
        self._open.pop()

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._recording() as body:
            yield
        self._open[-1].append(Statement("when", (condition,), blocks=(body,)))

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Expr]) -> Iterator[None]:
        with self._recording() as head:
            holds = condition()
        with self._recording() as body:
            yield
        self._open[-1].append(Statement("repeat", (holds,), blocks=(head, body)))

    @contextlib.contextmanager
    def counting(self, counter: Expr | Variable, stop: Expr, step: Expr | int) -> Iterator[Expr]:
        """A counted loop. Given a variable rather than a start, it leaves that at the end."""
        variable = counter if isinstance(counter, Variable) else self.variable([counter])
        with self.repeat(lambda: variable.get()[0] < stop):
            (index,) = variable.get()
            yield index
            variable.set([index + step])

    def listing(self) -> str:
        """A text that is equal for two programs only if they do the same thing."""
        roots = list(self.parameters)

        def outline(statements: list[Statement]) -> list[Any]:
            roots.extend(value for each in statements for value in (*each.args, *each.results))
            return [
                (op, len(args), len(results), detail, *map(outline, blocks))
                for op, args, results, detail, blocks in statements
            ]

        header = self.name, self.threads, self.shared_bytes, len(self.parameters)
        return f"{header} {outline(self.statements)}\n{listing(roots)}"


class Variable(NamedTuple):
    """Several values that change together, as the parts of a complex number do."""

    program: Program
    serial: int
    dtypes: list[DType]

    def get(self) -> Sequence[Expr]:
        return self.program.do("get", gives=self.dtypes, detail=self.serial)

    def set(self, values: Sequence[Expr]) -> None:
        self.program.do("set", values, detail=self.serial)


class Reader:
    """Walks a program. A subclass says what each operation and each kind of statement means."""

    def __init__(self, program: Program, arguments: Sequence[Any]) -> None:
        self.program = program
        self.given = {each.detail: value for each, value in zip(program.parameters, arguments)}
        self.known: dict[int, Any] = {}

    def operation(self, node: Expr, args: list[Any]) -> Any:
        raise NotImplementedError

    def evaluate(self, roots: Sequence[Expr]) -> list[Any]:
        known = self.known
        for node in walk(roots, known):
            if node.op == "given":
                known[id(node)] = self.given[node.detail]
            else:
                known[id(node)] = self.operation(node, [known[id(arg)] for arg in node.args])
        return [known[id(root)] for root in roots]

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """What is worked out inside a branch or a loop is not known after it."""
        outside = dict(self.known)
        yield
        self.known = outside

    def run(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            perform = getattr(self, statement.op)
            if statement.blocks:
                perform(*statement.args, *statement.blocks)
            elif values := perform(statement, *self.evaluate(statement.args)):
                self.given.update(zip((each.detail for each in statement.results), values))
