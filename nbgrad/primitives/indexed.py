"""Gather, scatter, and the positions of true elements."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Call, Launch
from nbgrad.core import layout
from nbgrad.core.devices import HOST
from nbgrad.core.dtypes import bool_, int64
from nbgrad.core.promotion import common_device
from nbgrad.core.spec import Spec, spec_of
from nbgrad.graph.base import zero_tensor
from nbgrad.graph.batching import BatchLevel, aligned, as_batch
from nbgrad.graph.capture import gated
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.indexed import Addressing, Style, trace_gather, trace_scatter
from nbgrad.graph.families.maps import copier
from nbgrad.graph.families.pointwise import Source
from nbgrad.graph.forward import is_absent
from nbgrad.graph.instance import Instance, Patch, compile_loop, operand_over
from nbgrad.graph.mutation import Writes
from nbgrad.kernels import loop as loops
from nbgrad.kernels.expr import select
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Loop, Operand

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class Gather(Instance):
    """The operands are a table, then its indices."""

    def __init__(self, keys: tuple[Any, ...], style: Style, dims: tuple[int, ...]) -> None:
        self.keys, self.parameters = keys, (style, dims)
        self.name = {Style.ADVANCED: "Index", Style.SELECT: "IndexSelect"}.get(style, "Gather")
        self.addressing = Addressing(keys[0], keys[1:], style, dims)
        self.result = spec_of(self.addressing.shape, None, keys[0].dtype, common_device(keys))

    def launch(self) -> Launch:
        at = self.addressing
        body = trace_gather(Source.of(at.table), *at.index_types)
        loop = Loop(body, at.shape, at.operands(0, self.result, RESULT, 1))
        return compile_loop(loop, len(self.keys), self.result, at.report)

    def saves(self, index: int) -> Sequence[int]:
        return range(1, len(self.keys))

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor | Patch:
        if is_absent(g):
            return zero_tensor(self.keys[0].form)
        indices = [saved[position] for position in self.saves(0)]
        return Patch(
            self.keys[0].form,
            lambda total: scatter_into.call(
                (total, total, g, *indices), *self.parameters, operator.add
            ),
            [g, *indices],
        )

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return gather.call((tangents[0], *operands[1:]), *self.parameters)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        at = self.addressing
        table = as_batch(level, operands[0], batched[0])
        table, indices, dims = at.batched(level, table, operands[1:], batched[1:])
        return gather.call((table, *indices), at.style, dims).movedim(*at.moved_dims())


class Scatter(Instance):
    """The operands are a table, the values, then the indices.

    Without ``combine``, one of the writes to a place stays: on the CPU, the last.
    """

    def __init__(self, keys: tuple[Any, ...], style: Style, dims: tuple[int, ...], combine: Any):
        self.keys, self.style, self.dims, self.combine = keys, style, dims, combine
        self.name = {Style.ADVANCED: "IndexPut", Style.SELECT: "IndexAdd"}.get(style, "Scatter")
        table, values, *indices = keys
        common_device([table, *indices])
        common_device([table, values], host_scalars=table.device is not HOST)
        self.result = table.fresh() if style is Style.ADVANCED else table.form
        self.addressing = Addressing(table, indices, style, dims)
        shape = self.addressing.shape
        if isinstance(values, Spec) and not layout.broadcasts_to(values.shape, shape):
            raise RuntimeError(
                f"shape mismatch: value tensor of shape {list(values.shape)} cannot be "
                f"broadcast to indexing result of shape {list(shape)}"
            )

    def launch(self) -> Launch:
        clone = copier(self.keys[0], self.result)
        write = self._write(self.result, None)  # after a bad index, the copy is just dropped

        def scatter(*operands: Any) -> Tensor:
            out = clone(operands[0])
            write(out, *operands)
            return out

        return scatter

    def _write(self, target: Spec, on_overlap: Launch | None) -> Launch:
        _, values, *indices = self.keys
        at = Addressing(target, indices, self.style, self.dims)
        body = trace_scatter(Source.of(target), Source.of(values), self.combine, *at.index_types)
        call = Call(1 + len(self.keys), None, at.report, on_overlap, target.device)
        return gated(Loop(body, at.shape, at.operands(0, values, 2, 3)), call)

    def launch_into(self, target: Spec, on_overlap: Launch) -> Launch:
        """The target must already hold the table's values."""
        run, check = self._write(target, on_overlap), self.addressing.checker()

        def write(*arguments: Any) -> None:
            check(arguments[3:])
            run(*arguments)

        return write

    def saves(self, index: int) -> Sequence[int]:
        return range(2, len(self.keys))

    def _check_differentiable(self) -> None:
        if self.combine is operator.mul:
            raise NotImplementedError(
                "the derivative of scatter(reduce='multiply') is not implemented"
            )

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        self._check_differentiable()
        indices = [saved[position] for position in self.saves(0)]
        if index == 1:
            return gather.call((g, *indices), self.style, self.dims)
        return g if self.combine else scatter.call((g, 0, *indices), self.style, self.dims, None)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        self._check_differentiable()
        values = 0 if tangents[1] is None else tangents[1]
        return scatter.call(
            (tangents[0], values, *operands[2:]), self.style, self.dims, self.combine
        )

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        at, values = self.addressing, operands[1]
        table = as_batch(level, operands[0], batched[0])
        table, indices, dims = at.batched(level, table, operands[2:], batched[2:])
        if isinstance(self.keys[1], Spec):
            values = aligned(as_batch(level, values, batched[1]), len(at.shape))
            values = values.movedim(*at.moved_dims()[::-1]).to(table.device)
        whole = scatter.call((table, values, *indices), self.style, dims, self.combine)
        return whole.movedim(dims[-len(self.dims) :], [dim + 1 for dim in self.dims])


def _trace_true_positions() -> Body:
    # A true position goes to the next free slot, and a false one to the spare.
    found = loops.read(0, bool_)
    count, spare = loops.accumulated(int64), loops.read_position(3)
    slot = select(found & (count <= spare), count - 1, spare)
    stores = loops.write(1, loops.read_position(2), int64, displacement=slot)
    return Body(stores, (loops.fold(found.cast(int64), 0, operator.add, regroupable=False),))


_TRUE_POSITIONS = _trace_true_positions()


class TruePositions(Instance):
    """Where a flat mask with ``count`` true elements has them, and then one spare element."""

    def __init__(self, keys: tuple[Any, ...], count: int) -> None:
        self.keys, self.count = keys, count
        self.result = spec_of((count + 1,), None, int64, keys[0].device)

    def launch(self) -> Launch:
        shape = self.keys[0].shape
        operands = [
            operand_over(shape, self.keys[0], 0),
            Operand(TENSOR, RESULT, int64, (0,), reach=self.count),
            loops.position((1,)),
            loops.position((0,), self.count),
        ]
        return compile_loop(
            Loop(_TRUE_POSITIONS, shape, operands, (0,), scans=True), 1, self.result
        )


gather = Primitive("gather", Gather)
scatter = Primitive("scatter", Scatter)
scatter_into = Writes(scatter)
true_positions = Primitive("nonzero", TruePositions).on_tensor()
