"""Lay out a program's temporary values in one block, reusing the room of those that have died."""

from __future__ import annotations

import bisect

ALIGNMENT = 64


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
