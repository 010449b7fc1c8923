"""Choose what a compiled forward pass keeps, and what its backward pass works out again.

The backward pass may share with the caller only memory that eager autograd would have saved too.
Otherwise a write that is harmless in eager code would make it raise.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.spec import Spec, spec_of
from nbgrad.fusion.inlining import MOST_NODES, MOST_REPEATED
from nbgrad.fusion.nodes import Kind, Node, byte_range, cost_of, footprint
from nbgrad.fusion.values import SPELLED_OUT, Buffer, copy_of

CHEAP = 12  # additions, that cost less than a trip to memory and back


def flat_spec(node: Node, dtype: DType) -> Spec:
    return spec_of((node.nbytes // dtype.itemsize,), None, dtype, node.device)


class Kept(NamedTuple):
    """A flat tensor with a value's bytes from ``start``.

    It is over ``buffer``, which the caller sees too, or else is a new output of ``source``.
    """

    value: Node
    spec: Spec
    start: int
    buffer: Buffer | None
    source: Node


class Keeping:
    def __init__(
        self, saved: Mapping[Buffer, tuple[int, int]], visible: Collection[Buffer], all_inputs: bool
    ) -> None:
        """``saved`` has the bytes that autograd saved of each buffer."""
        self.recomputed: set[Node] = set()
        self._shared = {
            buffer.value: buffer
            for buffer in visible
            if buffer in saved or (all_inputs and buffer.is_external)
        }
        self._extents: dict[Node, tuple[int, int, DType]] = {}
        for buffer in sorted(saved, key=lambda buffer: buffer.value.order):
            if buffer.value in self._shared or not self._recompute(buffer.value):
                self._keep(buffer.value, *saved[buffer], buffer.dtype)
        self.recomputed -= self._extents.keys()
        self.kept = [self._kept(node, *extent) for node, extent in self._extents.items()]

    def _keep(self, node: Node, low: int, high: int, dtype: DType) -> None:
        before = self._extents.get(node, (low, high, dtype))
        narrowest = min(dtype, before[2], key=lambda each: each.itemsize)
        self._extents[node] = min(low, before[0]), max(high, before[1]), narrowest

    def _kept(self, node: Node, low: int, high: int, dtype: DType) -> Kept:
        buffer = self._shared.get(node)
        if buffer is None and node.kind is not Kind.INPUT and node.base is None:
            return Kept(node, flat_spec(node, dtype), 0, None, node)
        low -= low % dtype.itemsize
        source = copy_of(node, dtype, low, high + -high % dtype.itemsize)
        return Kept(node, flat_spec(source, dtype), low, buffer, source)

    def _recompute(self, value: Node) -> bool:
        """If it is cheap, and needs nothing large that is not at hand anyway."""
        if not value.is_plain_map:
            return False
        nodes, leaves, largest = [value], [], 1
        for node in nodes:
            for _, source, operand in node.reads():
                touched = operand.reach + footprint(node.loop.shape, operand)
                is_small = touched * SPELLED_OUT < value.size
                if source.kind is Kind.NUMBER and source.origin is None:
                    continue
                if source.successor is not None or source.kind is Kind.NUMBER:
                    return False
                if source in self._extents or source in self._shared or is_small:
                    leaves.append((source, *byte_range(node.loop.shape, operand), operand.dtype))
                    largest = max(largest, touched)
                elif not source.is_plain_map or len(nodes) > MOST_NODES:
                    return False
                elif source not in nodes:
                    nodes.append(source)
        is_expansion = largest * SPELLED_OUT < value.size
        if sum(cost_of(node.loop.body) for node in nodes) > (
            MOST_REPEATED if is_expansion else CHEAP
        ):
            return False
        self.recomputed.update(nodes)
        for leaf in leaves:
            self._keep(*leaf)
        return True
