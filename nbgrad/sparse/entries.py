"""The storage of a sparse tensor, and its place in the backward graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from nbgrad.core import formats
from nbgrad.core.dtypes import FLOATING
from nbgrad.core.spec import BATCHED, SPARSE, spec_of
from nbgrad.graph import anomaly, forward
from nbgrad.graph.base import make, ordinary
from nbgrad.graph.modes import mode
from nbgrad.graph.mutation import refreshed
from nbgrad.graph.node import Edge, Node, attach
from nbgrad.graph.plans import refuse_sparse
from nbgrad.sparse.pattern import Pattern

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class Entries(NamedTuple):
    pattern: Pattern
    values: Tensor  # a cell for each key, with no history

    @property
    def nbytes(self) -> NoReturn:
        refuse_sparse("access to memory")


class _NoOffset(int):
    """A sparse tensor's offset, which stops the few functions that find addresses with no plan."""

    def __mul__(self, itemsize: int) -> NoReturn:
        refuse_sparse("access to memory")


def layout_of(tensor: Tensor) -> formats.layout:
    """How the elements are stored: ``strided``, or one of the sparse layouts."""
    return tensor._storage.pattern.format.layout if tensor._spec.flags & SPARSE else formats.strided


def holding(pattern: Pattern, values: Tensor) -> Tensor:
    """A sparse tensor with no history."""
    shape = pattern.shape
    spec = spec_of(shape, (0,) * len(shape), values.dtype, values.device, SPARSE)
    return make(spec, Entries(pattern, ordinary(values.detach())), _NoOffset())


class _Linear(Node):
    """The record of a sparse operator. They are all linear, so none saves a tensor's values."""

    def __init__(self, name: str, sources: list[Any], rule: Callable[[Tensor], Tensor]) -> None:
        self._start([source._node for source in sources])
        self._name, self._rule = name, rule
        self._edges = [Edge(index, source._spec.form) for index, source in enumerate(sources)]

    def name(self) -> str:
        return f"{self._name}Backward0"

    def edges(self) -> Sequence[Edge]:
        return self._edges

    def pull(self, g: Tensor, unwanted: Container[Node]) -> Sequence[Any]:
        return [self._rule(g)] * len(self.parents)


def check_untransformed(tensor: Tensor) -> None:
    if tensor._spec.flags & BATCHED:
        raise NotImplementedError("vmap does not support sparse tensors")
    if mode.forward_enabled and forward.levels_of([refreshed(tensor)]):
        raise NotImplementedError("forward mode does not support sparse tensors")


def recorded(
    name: str, result: Tensor, sources: Sequence[Tensor], rule: Callable[[Tensor], Tensor]
) -> Tensor:
    """Give a new tensor its history. ``rule`` takes a gradient in any layout to each source's."""
    tracked = [source for source in sources if source.requires_grad]
    if tracked and mode.grad_enabled and result.dtype.kind >= FLOATING:
        node = _Linear(name, tracked, rule)
        if anomaly.Settings.enabled:
            anomaly.note_origin(node)
        attach(result, node)
    return result
