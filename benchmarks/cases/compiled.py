"""The programs under each library's compiler, JAX's included, with five of other kinds."""

from functools import partial

import numpy as np

from . import Case, programs
from .programs import logsumexp, normal


def kalman_filter(xp, rng):
    """The likelihood of 30 observations of a four-dimensional linear system."""

    def loss(a, c, log_noise, q, mean, cov, ys):
        total = 0.0
        for t in range(30):
            mean, cov = a @ mean, a @ cov @ a.T + q
            spread, surprise = c @ cov @ c + xp.exp(log_noise), ys[t] - c @ mean
            gain = cov @ c / spread
            mean, cov = mean + gain * surprise, cov - gain[:, None] * gain * spread
            total = total + xp.log(spread) + surprise * surprise / spread
        return total

    wide = partial(normal, rng, dtype="float64")
    params = [wide(4, 4, scale=0.3), wide(4), np.array(-1.0)]
    return loss, params, [0.1 * np.eye(4), wide(4), np.eye(4), wide(30)]


def matrix_factorisation(xp, rng):
    def loss(users, items, who, what, ratings):
        u, v = users[who], items[what]
        return (((u * v).sum(-1) - ratings) ** 2).mean() + 0.01 * (u * u + v * v).mean()

    picks = [rng.integers(n, size=50_000) for n in (2000, 1000)]
    return loss, [normal(rng, 2000, 32), normal(rng, 1000, 32)], [*picks, normal(rng, 50_000)]


def periodic_wave(xp, rng):
    def loss(speed, u, target):
        before = u
        for _ in range(8):
            around = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)
            before, u = u, 2 * u - before + 0.1 * speed * speed * (around - 4 * u)
        return ((u - target) ** 2).mean()

    return loss, [1 + normal(rng, 256, 256, scale=0.1)], [normal(rng, 256, 256) for _ in range(2)]


def sinkhorn(xp, rng):
    """Entropic transport between two clouds of 400 points."""

    def loss(x, y):
        cost = ((x[:, None] - y) ** 2).sum(-1)
        g = 0 * cost[0]
        for _ in range(6):
            f = -logsumexp(xp, g - cost)
            g = -logsumexp(xp, f - cost.T)
        return (xp.exp(f[:, None] + g - cost) * cost).sum()

    return loss, [normal(rng, 400, 2)], [normal(rng, 400, 2)]


def neural_ode(xp, rng):
    """Five Runge-Kutta steps of a small network's vector field."""

    def loss(w1, b1, w2, x, target):
        def field(x):
            return xp.tanh(x @ w1 + b1) @ w2

        for _ in range(5):
            k1 = field(x)
            k2 = field(x + 0.05 * k1)
            k3 = field(x + 0.05 * k2)
            x = x + (k1 + 2 * k2 + 2 * k3 + field(x + 0.1 * k3)) / 60
        return ((x - target) ** 2).mean()

    params = [normal(rng, 2, 64), normal(rng, 64), normal(rng, 64, 2, scale=0.1)]
    return loss, params, [normal(rng, 256, 2), normal(rng, 256, 2)]


OTHERS = (kalman_filter, matrix_factorisation, periodic_wave, sinkhorn, neural_ode)
PROGRAMS = programs.PROGRAMS | {program.__name__: program for program in OTHERS}


def _with_jax(program, jax, device):
    loss, params, data = program(jax.numpy, np.random.default_rng(0))
    jax.config.update("jax_enable_x64", params[0].dtype == np.float64)
    params, data = jax.device_put((params, data), jax.devices(device)[0])
    step = jax.jit(jax.value_and_grad(lambda params, data: loss(*params, *data)))
    return lambda: jax.tree.leaves(jax.block_until_ready(step(params, data)))


def compiled(program, xp, device="cpu"):
    if xp.__name__ == "jax":
        return _with_jax(program, xp, device)
    if xp.__name__ == "torch":  # it compiles the backward pass along with the forward
        return programs.value_and_grad(program, xp, device, partial(xp.compile, dynamic=False))
    return xp.compile(programs.value_and_grad(program, xp, device), fullgraph=True)


CASES: dict[str, Case] = {name: partial(compiled, program) for name, program in PROGRAMS.items()}
