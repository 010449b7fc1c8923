"""Where a view lies within another tensor, and the gradients that follow from that."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad.core import layout
from nbgrad.core.spec import CONJ, NEG, Spec
from nbgrad.graph.node import Edge, Node

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class Region(NamedTuple):
    """``view`` as it lies in any tensor of the spec ``holder``, ``start`` bytes in.

    The view's flags are relative: CONJ here means conjugated once more than the holder.
    """

    holder: Spec
    view: Spec
    start: int

    @classmethod
    def between(cls, base: Tensor, view: Tensor) -> Region:
        outer, inner = base._spec, view._spec
        start = view._offset * inner.dtype.itemsize - base._offset * outer.dtype.itemsize
        flags = (outer.flags ^ inner.flags) & (CONJ | NEG)
        if outer.flags & CONJ and not inner.dtype.is_complex:
            # Reading an imaginary part has turned the base's conjugation into a sign.
            flags ^= CONJ | (NEG if start % outer.dtype.itemsize else 0)
        return cls(outer.with_flags(0), inner.with_flags(flags), start)

    def of(self, tensor: Tensor) -> Tensor:
        return tensor._restride(self.view, self.start)

    @property
    def is_inside(self) -> bool:
        """Whether the view stays between the holder's first element and its last."""
        end = self.start + self.view.span * self.view.dtype.itemsize
        return self.start >= 0 and end <= self.holder.span * self.holder.dtype.itemsize


class CopySlices(Node):
    """The history of a base after a write through one of its views."""

    __slots__ = ("base_is_tracked", "region", "value_is_tracked")

    def __init__(self, region: Region, value: Node | None, base: Node | None) -> None:
        self._start([node for node in (value, base) if node is not None])
        self.region = region
        self.value_is_tracked, self.base_is_tracked = value is not None, base is not None

    def name(self) -> str:
        return "CopySlices"

    def edges(self) -> Sequence[Edge]:
        edges = Edge(1, self.region.view.form), Edge(0, self.region.holder.form)
        return edges[1 - self.value_is_tracked : 1 + self.base_is_tracked]

    def pull(self, g: Any, unwanted: Container[Node]) -> Sequence[Any]:
        """``g`` is the engine's own and laid out as the base, so a write costs only its size."""
        written = self.region.of(g)
        gradients = [written.clone()] if self.value_is_tracked else []
        if self.base_is_tracked:
            written.zero_()
            gradients.append(g)
        return gradients


def overlaps_itself(spec: Spec) -> bool:
    if spec.contiguous or layout.is_nested(spec.shape, spec.strides):
        return False
    if math.prod(spec.shape) > spec.span:
        return True
    # Interleaved strides: mark every offset, as the bits of one integer.
    reached = 1
    for size, stride in zip(spec.shape, spec.strides):
        done = 1
        while done < size:
            more = min(done, size - done)
            reached |= reached << more * stride
            done += more
    return reached.bit_count() < spec.numel
