"""Five models that are plain loops, and something to do with the gradient of each.

python examples/recurrences.py [garch | soft_dtw | orbit | filters | kepler]...
"""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nbgrad
from nbgrad import Tensor


@nbgrad.guvectorize("(n),(),(),()->()")
def garch_loss(returns: Any, omega: float, alpha: float, beta: float, out: Any) -> None:
    """The mean negative log-likelihood of a GARCH(1,1) model, less a constant."""
    variance, total = omega / (1 - alpha - beta), 0.0
    for r in returns:
        total += math.log(variance) + r * r / variance
        variance = omega + alpha * r * r + beta * variance
    out[0] = 0.5 * total / len(returns)


def soft_min(a: float, b: float, c: float, gamma: float) -> float:
    least, scale = min(a, b, c), 1 / gamma
    total = math.exp((least - a) * scale) + math.exp((least - b) * scale)
    return least - gamma * math.log(total + math.exp((least - c) * scale))


@nbgrad.guvectorize("(n,m),()->()")
def soft_dtw(cost: Any, gamma: float, out: Any) -> None:
    """The smoothed cost of the cheapest alignment of two series (Cuturi and Blondel, 2017)."""
    n, m = cost.shape
    row = np.full(m, math.inf)
    for i in range(n):
        corner, left = 0.0 if i == 0 else math.inf, math.inf
        for j in range(m):
            above = row[j]
            left = cost[i, j] + soft_min(corner, above, left, gamma)
            row[j], corner = left, above
    out[0] = row[m - 1]


@nbgrad.guvectorize("(4),(),(),()->(4)")
def orbit(start: Any, mass: float, dt: float, steps: int, out: Any) -> None:
    """A position and a velocity in a plane, after so many leapfrog steps around a mass."""
    x, y, vx, vy = start
    for _ in range(steps):
        x, y = x + 0.5 * dt * vx, y + 0.5 * dt * vy
        square = x * x + y * y
        kick = mass * dt / (square * math.sqrt(square))
        vx, vy = vx - kick * x, vy - kick * y
        x, y = x + 0.5 * dt * vx, y + 0.5 * dt * vy
    out[0], out[1], out[2], out[3] = x, y, vx, vy


@nbgrad.guvectorize("(n),(3),(2)->(n)")
def biquad(signal: Any, b: Any, a: Any, out: Any) -> None:
    """A second-order recursive filter. With a batch of coefficients it is a filter bank."""
    first = second = 0.0
    for t in range(len(signal)):
        y = b[0] * signal[t] + first
        first = b[1] * signal[t] - a[0] * y + second
        second = b[2] * signal[t] - a[1] * y
        out[t] = y


@nbgrad.vectorize
def eccentric_anomaly(mean: float, e: float) -> float:
    """The root of Kepler's equation, ``x - e sin(x) = mean``, by Newton's method."""
    x = mean + e * math.sin(mean)
    for _ in range(50):
        step = (x - e * math.sin(x) - mean) / (1 - e * math.cos(x))
        x -= step
        if abs(step) < 1e-12:
            break
    return x


@eccentric_anomaly.derivative
def _(mean: float, e: float, x: float) -> tuple[float, float]:
    """From the equation itself, which is cheaper than going through the iterations."""
    slope = 1 / (1 - e * math.cos(x))
    return slope, math.sin(x) * slope


def minimise(loss: Callable[..., Tensor], *starts: Any) -> list[Tensor]:
    parameters = [nbgrad.tensor(each, requires_grad=True) for each in starts]
    optimizer = nbgrad.optim.LBFGS(
        parameters, max_iter=200, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = loss(*parameters)
        value.backward()
        return value

    optimizer.step(closure)
    return [each.detach() for each in parameters]


@nbgrad.guvectorize("(n),(),(),()->(n)")
def garch_returns(noise: Any, omega: float, alpha: float, beta: float, out: Any) -> None:
    variance = omega / (1 - alpha - beta)
    for t in range(len(noise)):
        out[t] = math.sqrt(variance) * noise[t]
        variance = omega + alpha * out[t] ** 2 + beta * variance


type Outcome = tuple[str, Sequence[float], Sequence[float]]  # what was sought, found and true


def fit_garch() -> Outcome:
    true = [0.05, 0.1, 0.85]
    returns = garch_returns(nbgrad.randn(100_000), *true)

    def constrained(free: Tensor) -> list[Tensor]:
        alpha, beta, _ = free[1:].softmax(0)
        return [free[0].exp(), alpha, beta]

    (free,) = minimise(lambda free: garch_loss(returns, *constrained(free)), [0.0] * 4)
    return "omega, alpha and beta", [each.item() for each in constrained(free)], true


def match_a_warped_pulse() -> Outcome:
    t = nbgrad.linspace(0, 1, 200)

    def pulse(t: Tensor) -> Tensor:
        return (-50 * (t - 0.5) ** 2).exp()

    def loss(height: Tensor) -> Tensor:
        return soft_dtw((height * pulse(t)[:, None] - 3 * pulse(t**1.5)) ** 2, 0.001)

    return "the pulse's height", [minimise(loss, 1.0)[0].item()], [3.0]


def aim_an_orbit() -> Outcome:
    position, true = nbgrad.tensor([1.0, 0.0]), [0.1, 1.1]

    def end(velocity: Tensor) -> Tensor:
        return orbit(nbgrad.cat([position, velocity]), 1.0, 1e-4, 20_000)[:2]

    target = end(nbgrad.tensor(true))
    (velocity,) = minimise(lambda velocity: (end(velocity) - target).square().sum(), [0.0, 1.0])
    return "the launch velocity", velocity.tolist(), true


def tune_a_filter_bank() -> Outcome:
    noise, true = nbgrad.randn(16_000), nbgrad.linspace(0.5, 2.5, 4)

    def resonators(angles: Tensor) -> Tensor:
        a = nbgrad.stack([-1.4 * angles.cos(), nbgrad.full_like(angles, 0.49)], -1)
        return biquad(noise, nbgrad.tensor([1.0, 0.0, -1.0]), a)

    heard = resonators(true)
    (angles,) = minimise(lambda angles: (resonators(angles) - heard).square().mean(), [1.5] * 4)
    return "the filters' frequencies", angles.cos().acos().tolist(), true.tolist()


def find_an_eccentricity() -> Outcome:
    mean = nbgrad.linspace(0, 2 * math.pi, 1000)

    def distance(e: Any) -> Tensor:
        return 1 - e * eccentric_anomaly(mean, e).cos()

    seen = distance(0.6) + 0.01 * nbgrad.randn(len(mean))
    (free,) = minimise(lambda free: (distance(free.sigmoid()) - seen).square().mean(), -1.0)
    return "the eccentricity", [free.sigmoid().item()], [0.6]


TASKS = {
    "garch": fit_garch,
    "soft_dtw": match_a_warped_pulse,
    "orbit": aim_an_orbit,
    "filters": tune_a_filter_bank,
    "kepler": find_an_eccentricity,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", choices=TASKS, help="all of them by default")
    nbgrad.set_default_dtype(nbgrad.float64)
    nbgrad.manual_seed(0)
    for name in parser.parse_args().tasks or TASKS:
        sought, found, true = TASKS[name]()
        print(f"{name}: {sought}: found {np.round(found, 3)}, true {np.round(true, 3)}")


if __name__ == "__main__":
    main()
