"""Join units that run over the same shape and share data, and put the groups in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from nbgrad.fusion.inlining import ONE_TURN, Unit
from nbgrad.fusion.nodes import Kind, Node, can_overwrite, footprint

MOST_COST, MOST_LOADS, MOST_FOLDS = 512, 96, 6
_MOST_FOLLOWERS = 64  # that are searched for a cycle


class Group:
    """One kernel."""

    def __init__(self, unit: Unit) -> None:
        self.units: list[Unit] = []
        self.first = unit
        self.before: set[Group] = set()
        self.after: set[Group] = set()
        self.cost = self.loads = self.folds = 0
        self.folded: tuple[int, ...] | None = None
        self.updates = False

    def add(self, unit: Unit, before: set[Group]) -> None:
        self.units.append(unit)
        self.cost += unit.cost
        self.loads += len(unit.loads)
        self.updates |= unit.node.base is not None
        if unit.node.kind is Kind.FOLD:
            self.folds, self.folded = self.folds + 1, unit.node.loop.folded
        for group in before - {self}:
            self.before.add(group)
            group.after.add(self)

    def has_room_for(self, unit: Unit) -> bool:
        node, first = unit.node, self.first.node
        if node.kind is Kind.FOLD:
            fits = self.folded in (None, node.loop.folded) and self.folds < MOST_FOLDS
            fits = fits and not self.updates
        else:
            fits = node.kind is Kind.MAP and not (node.base and self.folds)
        return (
            fits
            and first.kind in (Kind.MAP, Kind.FOLD)
            and (first.loop.shape, first.device) == (unit.shape, node.device)
            and self.cost + unit.cost <= MOST_COST
            and self.loads + len(unit.loads) <= MOST_LOADS
        )

    def can_follow(self, others: set[Group]) -> bool:
        """Whether none of them has to come after this."""
        new = others - self.before - {self}
        followers, seen = [self], set()
        for group in followers if new else ():
            later = group.after - seen
            if not new.isdisjoint(later) or len(followers) > _MOST_FOLLOWERS:
                return False
            seen |= later
            followers += later
        return True


class _Grouper:
    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.makers: dict[Node, Group] = {}
        self.readers: dict[Node, list[tuple[Group, Any]]] = defaultdict(list)

    def place(self, unit: Unit) -> None:
        base = unit.node.base
        before = {self.makers[source] for source, _ in unit.loads if source in self.makers}
        if base is not None:
            before |= {group for group, _ in self.readers[base]}
            before |= {self.makers[base]} if base in self.makers else set()
        fitting = (each for each in self._candidates(unit) if self._accepts(each, unit, before))
        group = next(fitting, None)
        if group is None:
            group = Group(unit)
            self.groups.append(group)
        group.add(unit, before)
        self.makers[unit.node] = group
        for source, operand in unit.loads:
            self.readers[source].append((group, operand))

    def _candidates(self, unit: Unit) -> Iterator[Group]:
        """Those that make what it reads, newest first, and then those that read the same."""
        made = {source for source, _ in unit.loads if source in self.makers}
        found = [self.makers[source] for source in sorted(made, key=lambda node: -node.order)]
        sizes = [footprint(unit.shape, operand) for _, operand in unit.loads]
        for (source, operand), size in zip(unit.loads, sizes):
            if size == max(sizes) and source.kind is not Kind.NUMBER:
                found += [g for g, other in self.readers[source][-8:] if other[2:] == operand[2:]]
        return iter(dict.fromkeys(found))

    def _accepts(self, group: Group, unit: Unit, before: set[Group]) -> bool:
        node = unit.node
        if not group.has_room_for(unit):
            return False
        for source, operand in unit.loads:
            if self.makers.get(source) is group and not (
                source.is_plain_map and operand[2:6] == source.written[2:6]
            ):
                return False
        if node.base is not None and (
            self.makers.get(node.base) is group
            or any(
                reader is group and not can_overwrite(unit.shape, node.written, operand)
                for reader, operand in self.readers[node.base]
            )
        ):
            return False
        is_next_turn = unit.signature == group.first.signature and group in before
        return not (is_next_turn and group.cost >= ONE_TURN) and group.can_follow(before)


def grouped(units: Sequence[Unit]) -> list[Group]:
    """In an order that can run. Checks come as early as they can, before anything is changed."""
    grouper = _Grouper()
    for unit in units:
        grouper.place(unit)
    order, seen = [], set()
    roots = sorted(grouper.groups, key=lambda group: group.first.node.kind is not Kind.CHECK)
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
