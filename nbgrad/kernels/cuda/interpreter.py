"""Run a program as a `cuda.jit` kernel on Numba's simulator, with NumPy's scalars for registers."""

import contextlib
import math
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numba import cuda
from scipy import special

from nbgrad.core.dtypes import int32
from nbgrad.kernels.cuda.program import Program, Reader, Statement
from nbgrad.kernels.expr import Expr

type Memory = Callable[
    [int, int], Any
]  # from an address and a size to those bytes of global memory


def _fma(a: Any, b: Any, c: Any) -> Any:
    usual = np.float64(a) * np.float64(b) + np.float64(c)
    if not all(map(math.isfinite, (a, b, c))):
        return usual if math.isinf(a) or math.isinf(b) or math.isnan(a * b) else c
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    return float(exact) if 0 < abs(exact) <= sys.float_info.max else usual


def _divide(a: Any, b: Any) -> Any:
    return a / b if isinstance(a, np.floating) else (a - np.fmod(a, b)) // b


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg xor lt le eq ne".split()},  # noqa: SIM905
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "lshr": lambda a, b: a.view(f"u{a.itemsize}") >> b.view(f"u{a.itemsize}"),
    "div": _divide,
    "rem": np.fmod,
    "select": lambda condition, a, b: a if condition else b,
    "cast": lambda a: a,
    "fma": _fma,
    "erf": math.erf,
    "erfc": math.erfc,
    **{name: getattr(special, name) for name in ("erfcx", "erfinv", "erfcinv")},
    "lgamma": lambda a: abs(a) if math.isinf(a) else special.gammaln(a),
    "tgamma": special.gamma,
    "pow": lambda a, b: np.power([a, a], [b, b])[0],  # for one exponent, NumPy takes shortcuts
    "from_half": lambda bits: bits.view(np.float16),
    "to_half": lambda value: np.float16(value).view(np.int16),
}


class _Exit(Exception):
    """A thread ends early."""


class _Thread(Reader):
    _atomic = threading.Lock()

    def __init__(self, program: Program, arguments: Sequence[Any], context: dict[str, Any]) -> None:
        super().__init__(program, arguments)
        self.context = context
        self.variables: dict[int, Sequence[Any]] = {}

    def operation(self, node: Expr, args: list[Any]) -> Any:
        name, kind = node.detail if node.op == "call" else node.op, node.dtype.numpy
        if name == "bitcast":
            return args[0].view(kind)
        if name in ("constant", "register"):
            return kind.type(node.detail if name == "constant" else self.context[node.detail])
        value = (_OPERATIONS.get(name) or getattr(np, name))(*args)
        return value if type(value) is kind.type else np.asarray(value).astype(kind)[()]

    def when(self, condition: Expr, body: list[Statement]) -> None:
        if self.evaluate([condition])[0]:
            self.run(body)

    def repeat(self, condition: Expr, head: list[Statement], body: list[Statement]) -> None:
        while True:
            with self.scope():
                self.run(head)
                if not self.evaluate([condition])[0]:
                    return
                self.run(body)

    def get(self, statement: Statement) -> Sequence[Any]:
        return self.variables[statement.detail]

    def set(self, statement: Statement, *values: Any) -> None:
        self.variables[statement.detail] = values

    def _at(self, statement: Statement, address: Any, kind: Any, count: int = 1) -> Any:
        start, size = int(address), kind.itemsize * count
        if start % size:
            raise ValueError(f"an access of {size} bytes is misaligned")
        if statement.args[0].dtype is not int32:
            return self.context["memory"](start, size).view(kind)
        if not 0 <= start <= self.program.shared_bytes - size:
            raise ValueError("an access is outside shared memory")
        return self.context["shared"][start : start + size].view(kind)

    def load(self, statement: Statement, address: Any) -> list[Any]:
        results = statement.results
        return list(self._at(statement, address, results[0].dtype.numpy, len(results)))

    def store(self, statement: Statement, address: Any, *values: Any) -> None:
        self._at(statement, address, values[0].dtype, len(values))[:] = values

    def exit(self, statement: Statement) -> None:
        raise _Exit

    def barrier(self, statement: Statement) -> None:
        self.context["barrier"]()

    def shuffle(self, statement: Statement, value: Any, lane: Any) -> list[Any]:
        """The simulator has no warps, so this goes through shared memory."""
        lanes, thread, warp = (self.context[name] for name in ("lanes", "tid", "warp"))
        lanes[thread] = value
        self.barrier(statement)
        found = lanes[thread - thread % warp + lane % warp]
        self.barrier(statement)
        return [found]

    def atomic_add(self, statement: Statement, address: Any, value: Any) -> None:
        with self._atomic:
            self._at(statement, address, value.dtype)[:] += value

    def compare_swap(self, statement: Statement, address: Any, old: Any, new: Any) -> list[Any]:
        with self._atomic:
            place = self._at(statement, address, old.dtype)
            found = place[0]
            place[0] = new if found == old else found
        return [found]


@cuda.jit
def _kernel(program: Program, arguments: Sequence[Any], memory: Memory, warp: int) -> None:
    shared = cuda.shared.array(0, np.dtype(np.uint8))  # sized by the launch
    context = {
        "tid": cuda.threadIdx.x,
        "ctaid": cuda.blockIdx.x,
        "nctaid": cuda.gridDim.x,
        "barrier": cuda.syncthreads,
        "shared": shared,
        "lanes": shared[program.shared_bytes :].view(np.int32),
        "memory": memory,
        "warp": warp,
    }
    with np.errstate(all="ignore"), contextlib.suppress(_Exit):
        _Thread(program, arguments, context).run(program.statements)


_running = threading.Lock()  # the simulator keeps the current kernel in a global


def simulate(
    program: Program, blocks: int, arguments: Sequence[Any], memory: Memory, warp: int
) -> None:
    with _running:
        # The simulator spins while it waits, which at the usual interval starves the threads.
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-5)
        try:
            shared_bytes = program.shared_bytes + 4 * program.threads
            _kernel[blocks, program.threads, 0, shared_bytes](program, arguments, memory, warp)
        finally:
            sys.setswitchinterval(interval)
