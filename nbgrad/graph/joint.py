"""Operators with several results, whose gradients to all operands are found together."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.core.dtypes import FLOATING
from nbgrad.core.spec import BATCHED, DUAL, GRAD
from nbgrad.graph import anomaly, batching, forward
from nbgrad.graph.base import zero_tensor
from nbgrad.graph.engine import Slots
from nbgrad.graph.modes import mode
from nbgrad.graph.mutation import refreshed
from nbgrad.graph.node import Edge, Node, attach
from nbgrad.graph.validation import strided

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class Joint:
    """Operands are tensors, numbers or None. Derivatives are given by applying other operators."""

    name: str  # as a `grad_fn` shows it, less the "Backward0"

    def run(self, operands: Sequence[Any], tracked: tuple[int, ...]) -> tuple[Any, Sequence[Any]]:
        """The results, and what to keep for the gradients of the ``tracked`` operands."""
        raise NotImplementedError

    def pull(
        self,
        operands: Sequence[Any],
        kept: Sequence[Any],
        gradients: Slots,
        wanted: tuple[int, ...],
    ) -> Sequence[Any]:
        """A gradient or None for each wanted operand. Under vmap, nothing was kept."""
        raise NotImplementedError

    def push(self, operands: Sequence[Any], tangents: dict[int, Tensor]) -> Sequence[Any]:
        """A tangent or None for each result."""
        raise NotImplementedError

    def batch(self, size: int, operands: list[Any], batched: list[bool]) -> Sequence[Tensor]:
        raise NotImplementedError

    def __call__(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        flags, is_recorded = 0, mode.grad_enabled
        tracked: tuple[int, ...] = ()
        for index, operand in enumerate(operands):
            if hasattr(operand, "_spec"):
                own = refreshed(operand)._spec.flags
                flags |= own
                if own & GRAD and is_recorded:
                    tracked += (index,)
        level = batching.innermost(operands) if flags & BATCHED else None
        if level is None:
            results, kept = self.run(operands, tracked)
        else:
            wholes = self.batch(level.size, *batching.unwrap_at(level, operands))
            results, kept = [_as_sample(level, whole) for whole in wholes], ()
        if tracked:
            node = JointNode(self, operands, tracked, kept)
            attach_all(results, node)
            if anomaly.Settings.enabled:
                anomaly.note_origin(node)
        for each in forward.levels_of(operands) if flags & DUAL and mode.forward_enabled else ():
            if level is None or each.depth > level.depth:  # those outside went with the batch
                self._carry(each, operands, results)
        return results

    def _carry(self, level: forward.Level, operands: Sequence[Any], results: Any) -> None:
        given = enumerate(forward.tangent_at(operand, level) for operand in operands)
        tangents: Any = {index: each for index, each in given if not forward.is_absent(each)}
        primals = [forward.primal_at(operand, level) for operand in operands]
        for result, tangent in zip(results, self.push(primals, tangents) if tangents else ()):
            if tangent is not None:
                forward.set_tangent(result, level, forward.laid_out_for(result, tangent))


def _as_sample(level: batching.BatchLevel, whole: Tensor) -> Tensor:
    sample = whole._spec.form.viewed(whole._spec.shape[1:], None)  # type: ignore[arg-type]
    return batching.wrap_result(level, whole, sample.with_flags(BATCHED))


class JointNode(Node):
    __slots__ = ("count", "operator", "ways")

    def __init__(self, operator: Joint, operands: Any, tracked: Sequence[int], kept: Any) -> None:
        self._start([operands[index]._node for index in tracked], (*operands, *kept))
        self.operator, self.count = operator, len(operands)
        self.ways = [Edge(index, operands[index]._spec.form) for index in tracked]

    def name(self) -> str:
        return f"{self.operator.name}Backward0"

    def edges(self) -> Sequence[Edge]:
        return self.ways

    def pull(self, g: Any, unwanted: Container[Node]) -> Sequence[Any]:
        arrived = g.items() if type(g) is Slots else [(0, g)]
        gradients = Slots({i: strided(each) for i, each in arrived if not forward.is_absent(each)})
        if not gradients:
            return [zero_tensor(edge.form) for edge in self.ways]
        pairs = zip(self.ways, self.parents)
        wanted = tuple([edge.index for edge, parent in pairs if parent not in unwanted])
        found: dict[int, Any] = {}
        if wanted:
            operands, kept = self.saved[: self.count], self.saved[self.count :]
            found.update(zip(wanted, self.operator.pull(operands, kept, gradients, wanted)))
        return [found.get(edge.index) for edge in self.ways]


class Result(Node):
    """The node of one of several results."""

    __slots__ = ("index",)

    def __init__(self, call: Node, index: int) -> None:
        self._start([call])
        self.index = index

    def name(self) -> str:
        return self.parents[0].name()

    def edges(self) -> Sequence[Edge]:
        return _TO_CALL

    def pull(self, g: Any, unwanted: Container[Node]) -> Sequence[Any]:
        return [Slots({self.index: g})]


_TO_CALL: Any = [None]  # Slots need no edge


def attach_all(results: Sequence[Tensor], call: Node) -> None:
    """Make a node the history of those results that can have one."""
    for index, result in enumerate(results):
        if result._spec.dtype.kind >= FLOATING:
            attach(result, call if len(results) == 1 else Result(call, index))
