"""The loop of a group."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from nbgrad.fusion.assembly import Assembly, Leaf, Parts, fixed, without
from nbgrad.fusion.grouping import Group
from nbgrad.fusion.inlining import TRIVIAL, Use
from nbgrad.fusion.nodes import Kind, Node, byte_range, cost_of
from nbgrad.fusion.values import SPELLED_OUT
from nbgrad.kernels.expr import Expr
from nbgrad.kernels.loop import Fold, Loop, Store


class Kernel(NamedTuple):
    loop: Loop
    places: Sequence[Node | None]  # by operand: whose memory it is in
    made: Sequence[Node]  # those that it writes
    names: Sequence[str]  # of the operators in it


def _spelled_out_dims(group: Group) -> list[int]:
    """Tiny dimensions, as of xyz, along which the kernel would otherwise repeat its work."""
    shape = group.first.shape
    found: list[int] = []
    inlined = [use for unit in group.units for use in unit.uses.values()]
    for dim, size in enumerate(shape):
        if size * math.prod(shape[each] for each in found) <= SPELLED_OUT < math.prod(shape):
            strides = ((use, use.operands[use.node.target].strides) for use in inlined)
            repeated = [use for use, each in strides if any(each) and not each[dim]]
            if sum(cost_of(use.node.loop.body) for use in repeated) > TRIVIAL:
                found.append(dim)
    return found


class _Builder(Assembly):
    def __init__(self, members: Mapping[Node, Use]) -> None:
        super().__init__()
        self.members = members
        self.index: Mapping[int, int] = {}
        self.known: dict[Any, Parts] = {}

    def leaves_of(self, use: Use) -> Leaf:
        def leaf(like: Expr, args: tuple[Expr, ...]) -> Expr:
            slot, offset = like.detail
            source, inner = use.node.sources[slot], use.inlined.get(slot)
            if slot == use.node.target:  # a scatter, which reads what it replaces
                source = use.node
            elif inner is None and source is not None:
                inner = self.members.get(source)
            if inner:
                return self.value(inner)[offset // like.dtype.itemsize]
            return self.access(like, args, source, fixed(use.operands[slot], self.index))

        return leaf

    def value(self, use: Use) -> Parts:
        """A map's element, as it would be stored."""
        at = fixed(use.operands[use.node.target], self.index)
        key = use.node, at.offset, at.strides
        if key not in self.known:
            values = [store.value for store in use.node.loop.body.stores]
            self.known[key] = self.copy(values, self.leaves_of(use))
        return self.known[key]

    def place_of(self, use: Use) -> int:
        return self.add(use.node, fixed(use.operands[use.node.target], self.index))


def kernel_of(group: Group, kept: Collection[Node]) -> Kernel:
    """Of its maps, it stores only those that are ``kept``."""
    node, units = group.first.node, group.units
    nodes = {use.node for unit in units for use in (unit.root, *unit.uses.values())}
    names = [each.name for each in sorted(nodes, key=lambda each: each.order)]
    if node.kind in (Kind.PRODUCT, Kind.CALL, Kind.EXCHANGE):
        places = [node if slot == node.target else at for slot, at in enumerate(node.sources)]
        return Kernel(node.loop, places, [node], names)
    builder = _Builder({unit.node: unit.root for unit in units})
    if node.kind is Kind.OTHER:
        body, leaves = node.loop.body, builder.leaves_of(group.first.root)
        copied = body.with_roots(builder.copy(body.roots(), leaves))
        body = builder.body(copied.stores, [(0, fold) for fold in copied.folds], scans=True)
        loop = node.loop._replace(body=body, operands=builder.operands, recurs=True)
        return Kernel(loop, builder.sources, [node], names)

    made = [unit for unit in units if unit.node in kept or not unit.node.is_plain_map]
    dims, shape = _spelled_out_dims(group), node.loop.shape
    folded = next((unit.node.loop.folded for unit in units if unit.node.loop.body.folds), ())
    if set(folded) <= set(dims) and folded:
        dims = []
    stores: list[Store] = []
    terms: dict[Any, tuple[int, Fold, list[Parts]]] = {}
    for index in itertools.product(*(range(shape[dim]) for dim in dims)):
        builder.index = dict(zip(dims, index))
        for unit in units:  # in order, so that no chain of members is followed far
            use, fold = unit.root, unit.node.loop.body.fold
            if fold is not None:
                term = builder.copy(fold.terms, builder.leaves_of(use))
                key = unit.node, fixed(unit.node.written, builder.index).offset
                if key not in terms:
                    terms[key] = builder.place_of(use), fold, []
                terms[key][2].append(term)
            elif (values := builder.value(use)) and unit in made:
                stores += builder.stores(builder.place_of(use), values)
    folds = [
        (slot, fold._replace(terms=tuple(builder.folded(fold, each))))
        for slot, fold, each in terms.values()
    ]
    left = without(range(len(shape)), dims)
    folded = tuple(left.index(dim) for dim in folded if dim in left)
    loop = Loop(builder.body(stores, folds), without(shape, dims), builder.operands, folded)
    return Kernel(loop._replace(recurs=True), builder.sources, [unit.node for unit in made], names)


def _job_kernel(node: Node, parts: Mapping[Any, Node]) -> Kernel:
    """A result that is not among the ``parts`` is written to memory that nothing reads."""
    results = [
        parts.get((node, slot)) or Node(Kind.EMPTY, node.device, byte_range((), operand)[1])
        for slot, operand in enumerate(node.loop.operands)
        if slot >= len(node.sources)
    ]
    return Kernel(node.loop, [*node.sources, *results], [node, *results], [node.name])


def kernels_of(groups: Sequence[Group], wanted: Collection[Node]) -> list[Kernel]:
    kept = set(wanted)
    for group in groups:
        members = {unit.node for unit in group.units}
        for unit in group.units:
            kept.update(source for source, _ in unit.loads if source not in members)
            kept.update([unit.node.base] if unit.node.base else [])
    heads = [group.first.node for group in groups]
    parts = {(node.sources[0], node.data): node for node in heads if node.kind is Kind.PART}
    kernels = (
        _job_kernel(node, parts) if node.kind is Kind.JOB else kernel_of(group, kept)
        for node, group in zip(heads, groups)
        if node.kind is not Kind.PART
    )
    return [kernel for kernel in kernels if kernel.made]
