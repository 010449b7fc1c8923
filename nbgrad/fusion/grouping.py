"""Join units that run over the same shape and share data, and put the groups in order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nbgrad.fusion.inlining import Unit
from nbgrad.fusion.nodes import Kind, Node, ancestors, can_overwrite, footprint
from nbgrad.kernels.loop import Operand

MOST_COST, MOST_LOADS, MOST_FOLDS = 512, 96, 6
_MOST_FOLLOWERS = 64  # that are searched for a cycle
_MOST_SIBLINGS = 8  # earlier readers of a value that are tried


class Group:
    """One kernel. Its units are oldest first."""

    def __init__(self, unit: Unit) -> None:
        self.units, self.cost, self.loads = [unit], unit.cost, list(unit.loads)
        self.before: set[Group] = set()
        self.after: set[Group] = set()

    @property
    def first(self) -> Unit:
        return self.units[0]

    def absorb(self, other: Group) -> None:
        self.units = sorted(self.units + other.units, key=lambda unit: unit.node.order)
        self.cost += other.cost
        self.loads += other.loads
        for group in other.before:
            group.after.remove(other)
            group.after.add(self)
        for group in other.after:
            group.before.remove(other)
            group.before.add(self)
        self.before = (self.before | other.before) - {self}
        self.after = (self.after | other.after) - {self}

    def leads_to(self, other: Group) -> bool:
        """Whether a third group may have to run between this and the other."""
        if not other.before - {self} - self.before:
            return False
        followers = list(self.after - {other})
        seen = set(followers)
        for group in followers:
            if other in group.after or len(followers) > _MOST_FOLLOWERS:
                return True
            followers += group.after - seen
            seen |= group.after
        return False


def _fit_together(a: Group, b: Group) -> bool:
    first, second = a.first.node, b.first.node
    if (
        (first.loop.shape, first.device) != (second.loop.shape, second.device)
        or not {first.kind, second.kind} <= {Kind.MAP, Kind.FOLD}
        or a.cost + b.cost > MOST_COST
        or len(a.loads) + len(b.loads) > MOST_LOADS
    ):
        return False
    nodes = {unit.node for unit in a.units + b.units}
    folded = [node.loop.folded for node in nodes if node.kind is Kind.FOLD]
    updates = {node.base: node for node in nodes if node.base is not None}
    if len(set(folded)) > 1 or len(folded) > MOST_FOLDS or (folded and updates):
        return False
    for source, operand in a.loads + b.loads:
        if source in nodes and not (source.is_plain_map and operand[2:6] == source.written[2:6]):
            return False
        if source in updates and not can_overwrite(
            first.loop.shape, updates[source].written, operand
        ):
            return False
    return nodes.isdisjoint(updates)


def _repeats_itself(units: Sequence[Unit]) -> bool:
    """Whether a unit follows from one that is made alike, as in two turns of a loop.

    Each turn gets its own kernel, so that all turns can share the code.
    """
    lineages: dict[Node, set[int]] = {}
    for unit in sorted(units, key=lambda unit: unit.node.order):
        lineage = set().union(*(lineages.get(source, ()) for source, _ in unit.loads))
        if unit.signature in lineage:
            return True
        lineages[unit.node] = lineage | {unit.signature}
    return False


def _can_join(a: Group, b: Group) -> bool:
    return (
        _fit_together(a, b)
        and not _repeats_itself(a.units + b.units)
        and not (a.leads_to(b) or b.leads_to(a))
    )


class _Grouper:
    def __init__(self, units: Sequence[Unit]) -> None:
        self.checked = set(ancestors([unit.node for unit in units if unit.node.is_check]))
        self.has_updates = any(
            unit.node.base is not None or unit.node.kind is Kind.EXCHANGE for unit in units
        )
        self.makers: dict[Node, Group] = {}
        self.readers: dict[Node, list[tuple[Node, Operand]]] = defaultdict(list)

    def place(self, unit: Unit) -> None:
        node, group = unit.node, Group(unit)
        earlier = [source for source, _ in unit.loads]
        if node.base is not None:
            earlier += [node.base, *(reader for reader, _ in self.readers[node.base])]
        if node.follows is not None:
            earlier.append(node.follows)
        group.before = {self.makers[each] for each in earlier if each in self.makers}
        for other in group.before:
            other.after.add(group)
        self.makers[node] = group
        for relative in self._relatives(unit):
            other = self.makers[relative]
            if other is not group and self._spares_checks(other, group) and _can_join(other, group):
                other.absorb(group)
                self.makers.update((each.node, other) for each in group.units)
                group = other
        for source, operand in unit.loads:
            self.readers[source].append((node, operand))

    def _spares_checks(self, a: Group, b: Group) -> bool:
        """What a check needs must not drag an update ahead of it, even by way of other groups."""
        units = a.units + b.units if self.checked and self.has_updates else []
        return len({unit.node in self.checked for unit in units}) < 2

    def _relatives(self, unit: Unit) -> Iterator[Node]:
        """What it reads, newest first, and then what reads the same as its largest operands."""
        made = {source for source, _ in unit.loads if source in self.makers}
        yield from sorted(made, key=lambda node: -node.order)
        sizes = [footprint(unit.shape, operand) for _, operand in unit.loads]
        for (source, operand), size in zip(unit.loads, sizes):
            if size == max(sizes) and source.kind is not Kind.NUMBER:
                readers = self.readers[source][-_MOST_SIBLINGS:]
                yield from (reader for reader, other in readers if other[2:] == operand[2:])


def grouped(units: Sequence[Unit]) -> list[Group]:
    """In an order that can run. Checks come as early as they can, before anything is changed."""
    grouper = _Grouper(units)
    for unit in units:
        grouper.place(unit)
    order, seen = [], set()
    roots = list(dict.fromkeys(grouper.makers.values()))
    roots.sort(key=lambda group: not group.first.node.is_check)
    stack = [(group, False) for group in reversed(roots)]
    while stack:
        group, is_ready = stack.pop()
        if is_ready:
            order.append(group)
        elif group not in seen:
            seen.add(group)
            earlier = sorted(group.before - seen, key=lambda each: -each.first.node.order)
            stack += [(group, True), *((each, False) for each in earlier)]
    return order
