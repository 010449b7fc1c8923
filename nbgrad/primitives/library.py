"""What the operators that call SciPy have in common: devices, batches, tracing and failure."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends import backend_of
from nbgrad.backends.base import Launch
from nbgrad.backends.cpu.lapack import Job
from nbgrad.core import layout
from nbgrad.core.devices import device
from nbgrad.core.dtypes import FLOATING, bool_, int32, int64
from nbgrad.core.promotion import common_device
from nbgrad.core.spec import Spec, spec_of
from nbgrad.graph.base import allocate, make
from nbgrad.graph.batching import BatchLevel, aligned
from nbgrad.graph.capture import Switch
from nbgrad.graph.families.maps import copy_into
from nbgrad.graph.instance import Instance, compile_loop
from nbgrad.kernels import loop as loops
from nbgrad.kernels.expr import constant, require
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Loop, Operand
from nbgrad.kernels.values import choose
from nbgrad.primitives.define import pointwise
from nbgrad.primitives.generated import arange
from nbgrad.primitives.logic import eq

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class LinAlgError(RuntimeError):
    """A matrix lacks what an operator needs of it, such as an inverse."""

    __module__ = "nbgrad.linalg"


def has_libraries(where: device) -> bool:
    return where.type == "meta" or backend_of(where).has_host_libraries


def check_device(name: str, where: device) -> None:
    if not has_libraries(where):
        raise NotImplementedError(
            f"{name} runs only on the CPU, but got a tensor on {where}. Move the tensor there with "
            ".cpu(), and the result back with .to(device): gradients flow through both."
        )


def check_matrices(name: str, spec: Spec, *, square: bool = False, argument: str = "A") -> None:
    if spec.ndim < 2:
        raise RuntimeError(
            f"{name}: The input tensor {argument} must have at least 2 dimensions, but has shape "
            f"{list(spec.shape)}"
        )
    if square and spec.shape[-2] != spec.shape[-1]:
        raise RuntimeError(
            f"{name}: {argument} must be batches of square matrices, but they are "
            f"{spec.shape[-2]} by {spec.shape[-1]} matrices"
        )


def check_inexact(name: str, spec: Spec) -> None:
    if spec.dtype.kind < FLOATING:
        raise RuntimeError(
            f"{name}: Expected a floating point or complex tensor as input. Got {spec.dtype}"
        )


def check_factorisable(name: str, spec: Spec, *, square: bool = False) -> None:
    check_matrices(name, spec, square=square)
    check_inexact(name, spec)
    if spec.dtype.computed_as is not spec.dtype:
        raise RuntimeError(
            f"{name}: Low precision dtypes not supported. Got {spec.dtype}: use .float()"
        )
    check_device(name, spec.device)


def check_right_side(name: str, a: Spec, b: Spec) -> None:
    check_matrices(name, b, argument="B")
    if a.dtype is not b.dtype:
        raise RuntimeError(
            f"{name}: Expected A and B to have the same dtype, but got {a.dtype} and {b.dtype}"
        )
    if a.shape[-2] != b.shape[-2]:
        raise RuntimeError(
            f"{name}: Incompatible shapes of A and B: an equation for each of A's "
            f"{a.shape[-2]} rows or columns, but {b.shape[-2]} right-hand values"
        )
    common_device((a, b))


class OverMatrices(Instance):
    """Each operand has some trailing dimensions of its own. The rest are a batch, and broadcast."""

    ranks: Sequence[int] = (2,)

    @functools.cached_property
    def batch_shape(self) -> layout.Shape:
        return layout.broadcast_shapes(key.shape[:-n] for key, n in zip(self.keys, self.ranks))

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        wholes = [
            aligned(operand, len(self.batch_shape) + rank) if is_batch else operand
            for operand, is_batch, rank in zip(operands, batched, self.ranks)
        ]
        return self.primitive.call(wholes, *self.parameters)


class Routine(OverMatrices):
    """An operator whose value is a `Job` of LAPACK calls."""

    def describe(self, job: Job) -> None:
        """Add the steps. The layouts are the job's, as a trace may have repacked the operands."""
        raise NotImplementedError

    def launch(self) -> Launch:
        result = self.result
        if not result.numel or result.device.type == "meta":
            return lambda *operands: allocate(result)
        return _JobSwitch(self, self.keys).launch()


class _JobSwitch(Switch):
    def __init__(self, routine: Routine, keys: Sequence[Spec]) -> None:
        super().__init__()
        self.routine, self.keys = routine, keys

    def build(self) -> Launch:
        job = Job(self.keys, self.routine.result)
        self.routine.describe(job)
        return job.launch(make(self.routine.result, None))

    def record(self, recorder: Any, operands: Sequence[Any]) -> Any:
        """A recorded call takes one tensor, so several are laid end to end."""
        name, result = self.routine.primitive.name, self.routine.result
        if len(operands) == 1:
            return recorder.call(name, self.run, operands[0], result)
        dense = _JobSwitch(self.routine, [key.fresh() for key in self.keys])
        *starts, total = itertools.accumulate((key.numel for key in dense.keys), initial=0)

        def pieces(packed: Tensor) -> list[Tensor]:
            return [
                make(key, packed._storage, packed._offset + start)
                for key, start in zip(dense.keys, starts)
            ]

        packed = allocate(spec_of((total,), None, result.dtype, result.device))
        for key, piece, operand in zip(self.keys, pieces(packed), operands):
            copy_into(key, piece._spec)(piece, operand)
        return recorder.call(name, lambda packed: dense.run(*pieces(packed)), packed, result)


type Condition = Callable[
    [Any, Any], Any
]  # of an element, and of its row's number less its column's


def guard(
    name: str, view: Spec, start: int, holds: Condition, problem: Callable[[int], str]
) -> Launch:
    """A launch that raises unless a condition holds over matrices within a tensor.

    ``problem`` describes a failure in a row, counted from 1. Being a check in a kernel, it raises
    in a compiled function just where it would without, even if the result is never used.
    """
    shape, zeros = view.shape, (0,) * view.ndim
    checking, marking = _bodies(holds, view.dtype, view.flags)
    read = [
        Operand(TENSOR, 0, view.dtype, view.strides, start),
        loops.position((*zeros[2:], 1, -1)),
    ]

    def fail(tensor: Tensor) -> None:
        marks = spec_of(shape, None, bool_, view.device)
        loop = Loop(marking, shape, [*read, Operand(TENSOR, RESULT, bool_, marks.strides)])
        *index, row, _ = compile_loop(loop, 1, marks)(tensor).nonzero()[0].tolist()
        number = sum(i * step for i, step in zip(index, layout.contiguous_strides(shape[:-2])))
        element = f"(Batch element {number}): " if index else ""
        raise LinAlgError(f"{name}: {element}{problem(row + 1)}")

    operands = [*read, Operand(TENSOR, RESULT, int32, zeros)]
    loop = Loop(checking, shape, operands, tuple(range(view.ndim)))
    return compile_loop(loop, 1, spec_of((), None, int32, view.device), fail)


@functools.cache
def _bodies(holds: Condition, dtype: Any, flags: int) -> tuple[Body, Body]:
    """One that requires a condition, and one that marks where it fails."""
    condition = holds(loops.read(0, dtype, flags), loops.read_position(1))
    fold = loops.fold(require(condition, constant(0, int32)), 0, operator.or_)
    return loops.totals([2], [fold]), Body(loops.write(2, ~condition, bool_))


def followed_by(run: Launch, check: Launch) -> Launch:
    def checked(*operands: Tensor) -> Tensor:
        result = run(*operands)
        check(result)
        return result

    return checked


@pointwise(
    derivative=[lambda g, row, column: _lower_half(g, row, column)],  # type: ignore[has-type]
    exact=["row", "column"],
)
def _lower_half(x: Any, row: Any, column: Any) -> Any:
    return choose(row == column, 0.5 * x, choose(row > column, x, 0))


def _rows_and_columns(matrices: Tensor) -> tuple[Tensor, Tensor]:
    spec = matrices._spec
    numbers = arange.primitive.call((0, 1), spec_of(spec.shape[-1:], None, int64, spec.device))
    return numbers.unsqueeze(1), numbers


def on_diagonal(matrices: Tensor) -> Tensor:
    """The mask of the diagonal of square matrices."""
    return eq(*_rows_and_columns(matrices))


def lower_half(matrices: Tensor) -> Tensor:
    """The lower triangle with its diagonal halved, which undoes ``T + T.mH``."""
    return _lower_half(matrices, *_rows_and_columns(matrices))
