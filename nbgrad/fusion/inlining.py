"""Choose which values are stored. The others are worked out inside the loops that read them.

No rule here depends on how large a dimension is, beyond its being tiny, so that another batch size
gives the same kernels.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from nbgrad.fusion.nodes import Kind, Node, can_overwrite, cost_of, footprint, seen_through
from nbgrad.fusion.values import SPELLED_OUT
from nbgrad.kernels.loop import Operand

# Costs are in additions.
TRIVIAL = 3  # cheaper to repeat than to store
MOST_REPEATED = 128  # for a value that is much larger than what it is made from
MOST_INLINED, MOST_NODES = 256, 96
# A chain that repeats itself is cut at this cost or after so many turns, and always at the same
# place in a turn. So its pieces share a kernel.
LONG_TURN, MOST_TURNS = 64, 8
_SIGNATURE_DEPTH = 3


class Use(NamedTuple):
    """A node's loop, as part of another's. An operand is either a use itself, or is loaded."""

    node: Node
    operands: Sequence[Operand]
    inlined: dict[int, Use]  # by slot


class Unit:
    """A stored node, with all that is inlined into it."""

    def __init__(self, node: Node, signature: int) -> None:
        self.node, self.signature, self.shape = node, signature, node.loop.shape
        self.uses: dict[Any, Use] = {}
        self.loads: list[tuple[Node, Operand]] = []
        self.root = Use(node, node.loop.operands, {})

    @property
    def cost(self) -> int:
        return sum(cost_of(use.node.loop.body) for use in (self.root, *self.uses.values()))


class _Tree(NamedTuple):
    """What inlining a node would bring along."""

    nodes: frozenset[Node]
    leaves: frozenset[Node]
    largest: int  # the most elements that it reads of any leaf
    streams: int  # operands that are as large as itself
    deadline: float  # when the first of its leaves is overwritten


class Inliner:
    def __init__(self, nodes: Sequence[Node], wanted: Collection[Node], given: Any) -> None:
        self.nodes, self.live = [n for n in nodes if n.sources and n not in given], set(nodes)
        self.stored = set(wanted)
        self.readers: dict[Node, list[tuple[Node, Operand]]] = defaultdict(list)
        self.trees: dict[Node, _Tree] = {}  # of those to inline
        self.cuts: set[Node] = set()
        self.signatures: dict[Node, tuple[int, ...]] = {}
        for node in self.nodes:
            for slot, source, operand in node.reads():
                self.readers[source].append((node, operand))
                if not _takes_inlined(node, slot, source):
                    self.stored.add(source)
            if node.base is not None:
                self.stored.add(node.base)
        for node in self.nodes:
            self._sign(node)
            if node.is_plain_map and node not in self.stored:
                tree = self._tree(node)
                if self._is_inlined(node, tree):
                    self.trees[node] = tree

    def _sign(self, node: Node) -> None:
        """Hashes of how a node is made, to each depth. They are equal for each turn of a loop."""
        flat = (0,) * _SIGNATURE_DEPTH
        below = [self.signatures.get(source, flat) for _, source, _ in node.reads()]
        own = id(node.loop.body)
        deeper = (hash((own, *[each[depth] for each in below])) for depth in range(len(flat) - 1))
        self.signatures[node] = (own, *deeper)

    def _tree(self, node: Node) -> _Tree:
        nodes, largest, streams, deadline = {node}, 1, 0, math.inf
        leaves: set[Node] = set()
        for _, source, operand in node.reads():
            touched, tree = footprint(node.loop.shape, operand), self.trees.get(source)
            if tree is None:
                ends = source.successor.order if source.successor in self.live else math.inf
                most = node.size if operand.reach else touched
                tree = _Tree(frozenset(), frozenset([source]), most, 1, ends)
            nodes |= tree.nodes
            leaves |= tree.leaves
            largest = max(largest, min(max(touched, operand.reach), tree.largest))
            streams += tree.streams if touched == node.size > 1 else 0
            deadline = min(deadline, tree.deadline)
        return _Tree(frozenset(nodes), frozenset(leaves), largest, streams, deadline)

    def _ends_a_piece(self, node: Node, tree: _Tree, cost: int) -> bool:
        signature = self.signatures[node][-1]
        turns = sum(self.signatures[each][-1] == signature for each in tree.nodes)
        if earlier := tree.leaves & self.cuts:
            is_in_phase = any(self.signatures[each][-1] == signature for each in earlier)
            if is_in_phase or turns < 2 * MOST_TURNS:
                return is_in_phase and (turns >= MOST_TURNS or cost >= LONG_TURN)
        return turns >= MOST_TURNS or (turns > 2 and cost >= LONG_TURN)

    def _is_inlined(self, node: Node, tree: _Tree) -> bool:
        readers, cost = self.readers[node], sum(cost_of(each.loop.body) for each in tree.nodes)
        if cost > MOST_INLINED or len(tree.nodes) > MOST_NODES:
            return False
        if any(reader.order > tree.deadline for reader, _ in readers):
            return False
        if cost <= TRIVIAL and tree.streams <= 1:
            return True
        if self._ends_a_piece(node, tree, cost):
            self.cuts.add(node)
            return False
        if node.size > SPELLED_OUT * tree.largest and cost <= MOST_REPEATED:
            repeats = (each.size // footprint(each.loop.shape, at) for each, at in readers)
            return max(repeats) <= SPELLED_OUT
        distinct = {(reader, at.offset, at.strides) for reader, at in readers}
        return sum(reader.size for reader, _, _ in distinct) <= node.size

    def units(self) -> list[Unit]:
        """Readers go first, as one that cannot inline a value has it stored after all."""
        units = []
        for node in reversed(self.nodes):
            if node in self.stored or node not in self.trees:
                unit = self._unit(node, inlines=True)
                if any(
                    source is node.base and not can_overwrite(unit.shape, node.written, operand)
                    for source, operand in unit.loads
                ):
                    unit = self._unit(node, inlines=False)
                self.stored.update(source for source, _ in unit.loads)
                units.append(unit)
        return units[::-1]

    def _unit(self, node: Node, inlines: bool) -> Unit:
        unit = Unit(node, self.signatures[node][-1])
        pending = [unit.root]
        for use in pending:
            for slot, source, _ in use.node.reads():
                operand = use.operands[slot]
                key = source, operand.offset, operand.strides, operand.dtype
                if inlines and source in self.trees and _takes_inlined(use.node, slot, source):
                    if key not in unit.uses and (
                        found := seen_through(source.loop, source.written, unit.shape, operand)
                    ):
                        unit.uses[key] = Use(source, found, {})
                        pending.append(unit.uses[key])
                    if key in unit.uses:
                        use.inlined[slot] = unit.uses[key]
                        continue
                unit.loads.append((source, operand))
        return unit


def _takes_inlined(reader: Node, slot: int, source: Node) -> bool:
    return (
        reader.kind not in (Kind.PRODUCT, Kind.CALL, Kind.EXCHANGE, Kind.JOB)
        and slot not in reader.loop.body.displaced
        and reader.device is source.device
    )
