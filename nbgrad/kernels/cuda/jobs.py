"""The kernel for a routine over a batch: threads take elements in turn."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from nbgrad.core.dtypes import int32, int64
from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cuda.frame import Geometry, Passing
from nbgrad.kernels.cuda.program import Program
from nbgrad.kernels.cuda.routines import Translator
from nbgrad.kernels.expr import Expr, constant
from nbgrad.kernels.loop import NUMBER, Operand
from nbgrad.kernels.routines.jobs import (
    ELEMENT,
    WORKER,
    Arrangement,
    Pattern,
    flattened,
    private_bytes,
)
from nbgrad.kernels.routines.statements import Buffer, Routine
from nbgrad.kernels.routines.terms import size

SCRATCH_BYTES = 1 << 30  # for all threads' private arrays, unless one thread's are more


def arrange(
    routine: Routine, elements: int, sizes: Mapping[Any, int], geometry: Geometry
) -> Arrangement:
    threads = min(elements, geometry.fill, SCRATCH_BYTES // (private_bytes(routine, sizes) + 1))
    return Arrangement(lanes=1, workers=max(threads, 1), copies=1)


def _interleaving(is_tape: bool, length: Expr) -> tuple[Expr, Expr]:
    """Neighbouring threads have neighbouring addresses."""
    return (ELEMENT, size("elements")) if is_tape else (WORKER, size("workers"))


class JobKernel(Translator):
    """A block is one warp, so that a small batch of long loops spreads over the card.

    A size is passed as a constant whose ``datum`` is its name.
    """

    def __init__(self, pattern: Pattern, by_value: frozenset[int], geometry: Geometry) -> None:
        flat = flattened(pattern, _interleaving).but(parameters=(ELEMENT, WORKER))
        super().__init__(Program("routine", geometry.warp), flat)
        self.pattern, self.by_value = pattern, by_value
        self.passings: dict[Passing, Expr] = {}
        program = self.program
        worker = (program.block * program.threads + program.thread).cast(int64)
        elements, workers = self.term(size("elements")), self.term(size("workers"))
        with program.when(worker < workers), program.counting(worker, elements, workers) as element:
            self.results([element, worker])

    def _parameter(self, way: int, operand: int = -1, datum: Any = 0, dtype: Any = int64) -> Expr:
        passing = Passing(way, operand, datum)
        if passing not in self.passings:
            self.passings[passing] = self.program.parameter(dtype)
        return self.passings[passing]

    def start(self, buffer: Buffer) -> Expr:
        return self._parameter(t.AS_ADDRESS, self.routine.buffers.index(buffer))

    def is_shared(self, buffer: Buffer) -> bool:
        return self.routine.buffers.index(buffer) in self.pattern.shared

    def report_failure(self) -> None:
        self.program.store(self._parameter(t.AS_FLAG), [constant(1, int32)])

    def term(self, node: Expr) -> Any:
        if node.op == "size":
            return self._parameter(t.AS_CONSTANT, datum=node.detail)
        if node.op == "read" and (slot := self.routine.inputs.index(node.detail)) in self.by_value:
            return self._parameter(t.AS_VALUE, slot, dtype=node.dtype)
        return super().term(node)


_kernel = functools.lru_cache(maxsize=1024)(JobKernel)


def kernel_of(pattern: Pattern, operands: Sequence[Operand], geometry: Geometry) -> JobKernel:
    by_value = (i for i, each in enumerate(operands) if each.on_host or each.kind == NUMBER)
    return _kernel(pattern, frozenset(by_value), geometry)
