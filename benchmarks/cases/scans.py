"""The recurrences in JAX, with lax.scan and lax.while_loop."""

import jax
import jax.numpy as jnp
from jax import lax

from .recurrences import DT, GAMMA, STEPS


def garch(omega, alpha, beta, returns):
    def step(variance, square):
        return omega + alpha * square + beta * variance, variance

    _, variances = lax.scan(step, omega / (1 - alpha - beta), returns**2)
    return 0.5 * (jnp.log(variances) + returns**2 / variances).mean()


def soft_dtw(cost):
    """Along the antidiagonals, each of which is one vector operation."""
    (n, m), far = cost.shape, 1e30
    rows = jnp.arange(n)
    columns = jnp.arange(n + m - 1)[:, None] - rows
    diagonals = jnp.where((columns >= 0) & (columns < m), cost[rows, columns.clip(0, m - 1)], far)

    def step(carried, costs):
        older, old = carried
        options = jnp.stack([older[:-1], old[:-1], old[1:]])
        new = costs - GAMMA * jax.nn.logsumexp(-options / GAMMA, 0)
        return (old, jnp.pad(new, (1, 0), constant_values=far)), None

    edge = jnp.full(n + 1, far)
    return lax.scan(step, (edge.at[0].set(0), edge), diagonals)[0][1][-1]


def orbit(start, mass):
    def step(state, _):
        x, y, vx, vy = state
        x, y = x + 0.5 * DT * vx, y + 0.5 * DT * vy
        square = x * x + y * y
        kick = mass * DT / (square * jnp.sqrt(square))
        vx, vy = vx - kick * x, vy - kick * y
        return (x + 0.5 * DT * vx, y + 0.5 * DT * vy, vx, vy), None

    return sum(each * each for each in lax.scan(step, tuple(start), length=STEPS)[0])


def filter_bank(b, a, signal):
    (b0, b1, b2), (a0, a1) = b.T, a.T

    def step(carried, x):
        first, second = carried
        y = b0 * x + first
        return (b1 * x - a0 * y + second, b2 * x - a1 * y), y

    return (lax.scan(step, (jnp.zeros_like(b0),) * 2, signal)[1] ** 2).mean()


@jax.custom_jvp
def _anomaly(mean, e):
    def newton(state):
        x, _, turn = state
        step = (x - e * jnp.sin(x) - mean) / (1 - e * jnp.cos(x))
        return x - step, jnp.abs(step).max(), turn + 1

    start = mean + e * jnp.sin(mean), jnp.inf, 0
    return lax.while_loop(lambda state: (state[1] >= 1e-12) & (state[2] < 50), newton, start)[0]


@_anomaly.defjvp
def _(primals, tangents):
    x = _anomaly(*primals)
    return x, (tangents[0] + jnp.sin(x) * tangents[1]) / (1 - primals[1] * jnp.cos(x))


def kepler(mean, e):
    return _anomaly(mean, e).sum()


def bound(name, params, data):
    jax.config.update("jax_enable_x64", params[0].dtype == "float64")
    loss, (params, data) = globals()[name], jax.device_put((params, data))
    step = jax.jit(jax.value_and_grad(lambda params, data: loss(*params, *data)))
    return lambda: jax.tree.leaves(jax.block_until_ready(step(params, data)))
