"""A search for a step length that meets the strong Wolfe conditions.

It follows algorithms 3.5 and 3.6 of Nocedal and Wright, *Numerical Optimization*: lengthen the
step until an interval must hold a good one, then narrow that interval.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from nbgrad._tensor import Tensor

_DECREASE, _CURVATURE = 1e-4, 0.9


class Trial(NamedTuple):
    """The objective at one distance along the line."""

    distance: float
    loss: float
    slope: float
    gradient: Tensor


def _cubic_minimum(a: Trial, b: Trial, lower: float, upper: float) -> float:
    """Where the cubic through two trials is least, within bounds; without one, their middle."""
    a, b = (a, b) if a.distance <= b.distance else (b, a)
    width = b.distance - a.distance
    try:
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
        root = math.sqrt(bend * bend - a.slope * b.slope)
        best = b.distance - width * ((b.slope + root - bend) / (b.slope - a.slope + 2 * root))
    except ValueError, ZeroDivisionError:
        best = math.nan
    return (lower + upper) / 2 if math.isnan(best) else min(max(best, lower), upper)


class StrongWolfe:
    """One search from ``start``. After its first trial it makes at most ``budget`` more."""

    def __init__(
        self, evaluate: Callable[[float], Trial], start: Trial, budget: int, resolution: float
    ) -> None:
        self.evaluate, self.start, self.budget = evaluate, start, budget
        self.resolution = resolution  # distances closer than this are not worth telling apart

    def _is_too_high(self, trial: Trial) -> bool:
        """True for NaN too, so that the search backs away from it."""
        return not trial.loss <= self.start.loss + _DECREASE * trial.distance * self.start.slope

    def _is_flat(self, trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * self.start.slope

    def search(self, distance: float) -> Trial:
        previous, trial = self.start, self.evaluate(distance)
        for used in range(self.budget):
            if self._is_too_high(trial) or (used > 1 and trial.loss >= previous.loss):
                return self._narrow(previous, trial, self.budget - used)
            if self._is_flat(trial):
                return trial
            if trial.slope >= 0:
                return self._narrow(previous, trial, self.budget - used)
            nearest = trial.distance + 0.01 * (trial.distance - previous.distance)
            distance = _cubic_minimum(previous, trial, nearest, 10 * trial.distance)
            previous, trial = trial, self.evaluate(distance)
        return trial if trial.loss < self.start.loss else self.start

    def _narrow(self, best: Trial, other: Trial, budget: int) -> Trial:
        if other.loss < best.loss:
            best, other = other, best
        was_near_end = False
        for _ in range(budget):
            lower, upper = sorted((best.distance, other.distance))
            if upper - lower < self.resolution:
                break
            distance, margin = _cubic_minimum(best, other, lower, upper), 0.1 * (upper - lower)
            is_near_end = min(upper - distance, distance - lower) < margin
            # A trial near an end barely narrows the interval, so never make two in a row.
            if is_near_end and (was_near_end or not lower < distance < upper):
                distance, is_near_end = min(max(distance, lower + margin), upper - margin), False
            was_near_end = is_near_end
            trial = self.evaluate(distance)
            if self._is_too_high(trial) or trial.loss >= best.loss:
                best, other = (trial, best) if trial.loss < best.loss else (best, trial)
            elif self._is_flat(trial):
                return trial
            else:
                if trial.slope * (other.distance - best.distance) >= 0:
                    other = best
                best = trial
        return best
