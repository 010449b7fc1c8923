"""Where a program's values live. Temporary ones share one block, and reuse each other's room."""

import bisect
from collections.abc import Container, Sequence

from nbgrad.fusion.kernels import Kernel
from nbgrad.fusion.nodes import Node

ALIGNMENT = 64


def homes_of(
    nodes: Sequence[Node],
    kernels: Sequence[Kernel],
    outputs: Sequence[Node],
    given: Container[Node],
) -> dict[Node, Node]:
    """For each node, the one whose memory it is in.

    An update is in its base's. A map takes over that of an operand which dies with it, element by
    element, as that memory is in the cache already.
    """
    homes: dict[Node, Node] = {}
    for node in nodes:
        homes[node] = node if node.base is None or node in given else homes[node.base]
    heirs: dict[Node, Node] = {}
    needed_later = {homes[node] for node in outputs}
    for loop, places, made, _ in reversed(kernels):
        uses = [(homes[node], each[2:6]) for node, each in zip(places, loop.operands) if node]
        needed_later.update(homes[node] for node in made)
        for node in made if not loop.body.folds else ():
            for home, at in uses if node.is_plain_map else ():
                is_spent = home.sources and home not in needed_later and home not in given
                if is_spent and (home.nbytes, home.device) == (node.nbytes, node.device):  # noqa: SIM102
                    if {each for owner, each in uses if owner in (home, node)} == {at}:
                        heirs[home] = heirs.get(node, node)
                        needed_later.add(home)
                        break
        needed_later.update(home for home, _ in uses)
    return {node: heirs.get(home, home) for node, home in homes.items()}


class Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # starts and ends, in order

    def take(self, nbytes: int) -> tuple[int, int]:
        nbytes += -nbytes % ALIGNMENT
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= nbytes]
        if not fitting and self._gaps and self._gaps[-1][1] == self.size:
            fitting = self._gaps[-1:]  # and the block grows
        start = self.size
        if fitting:
            start, end = gap = min(fitting, key=lambda gap: gap[1] - gap[0])
            self._gaps.remove(gap)
            self.give_back((start + nbytes, end))
        self.size = max(self.size, start + nbytes)
        return start, start + nbytes

    def give_back(self, room: tuple[int, int]) -> None:
        start, end = room
        if start >= end:
            return
        at, gaps = bisect.bisect(self._gaps, room), self._gaps
        if at < len(gaps) and gaps[at][0] == end:
            end = gaps.pop(at)[1]
        if at and gaps[at - 1][1] == start:
            at -= 1
            start = gaps.pop(at)[0]
        gaps.insert(at, (start, end))
