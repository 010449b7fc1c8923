"""Whole programs: the time for a loss and its gradient with respect to every parameter.

A program returns (loss, params, data), the last two as NumPy arrays.
"""

from functools import partial

import numpy as np

from . import Case


def normal(rng, *shape, scale=1.0, dtype="float32"):
    return (scale * rng.standard_normal(shape)).astype(dtype)


def one_hot(rng, rows, classes):
    return np.eye(classes, dtype="float32")[rng.integers(classes, size=rows)]


def logsumexp(xp, x):
    top = xp.amax(x, -1)
    return top + xp.log(xp.exp(x - top[..., None]).sum(-1))


def sigmoid(xp, x):
    return 0.5 * xp.tanh(0.5 * x) + 0.5


def curve_fit(xp, rng):
    """A damped oscillator with four 0-dim parameters, fitted to 200 points."""

    def loss(gain, decay, rate, phase, t, y):
        return ((gain * xp.exp(-decay * t) * xp.sin(rate * t + phase) - y) ** 2).mean()

    params = [np.array(v) for v in (1.2, 0.3, 2.0, 0.1)]
    return loss, params, [np.linspace(0, 10, 200), normal(rng, 200, dtype="float64")]


def logistic_regression(xp, rng):
    def loss(w, b, x, y):
        z = x @ w + b
        return (xp.log1p(xp.exp(z)) - y * z).mean() + 1e-3 * (w * w).sum()

    labels = rng.integers(2, size=20_000).astype("float32")
    return loss, [normal(rng, 50, scale=0.1), normal(rng, 1)], [normal(rng, 20_000, 50), labels]


def mlp(batch, inputs, hidden, xp, rng):
    def loss(w1, b1, w2, b2, w3, b3, x, y):
        z = xp.tanh(xp.tanh(x @ w1 + b1) @ w2 + b2) @ w3 + b3
        return (logsumexp(xp, z) - (z * y).sum(-1)).mean()

    params = []
    for m, n in ((inputs, hidden), (hidden, hidden), (hidden, 10)):
        params += [normal(rng, m, n, scale=m**-0.5), normal(rng, n, scale=0.1)]
    return loss, params, [normal(rng, batch, inputs), one_hot(rng, batch, 10)]


def option_greeks(xp, rng):
    """Call prices with a logistic approximation of the normal distribution, a million at once."""

    def loss(spot, vol, strike, years):
        spread = vol * xp.sqrt(years)
        d1 = (xp.log(spot / strike) + (0.03 + 0.5 * vol * vol) * years) / spread
        paid = strike * xp.exp(-0.03 * years) * sigmoid(xp, 1.702 * (d1 - spread))
        return (spot * sigmoid(xp, 1.702 * d1) - paid).sum()

    ranges = ((50, 150), (0.1, 0.5), (50, 150), (0.2, 2))
    arrays = [rng.uniform(*r, 1_000_000).astype("float32") for r in ranges]
    return loss, arrays[:2], arrays[2:]


def gaussian_mixture(xp, rng):
    def loss(means, log_scales, logits, x):
        z = (x[:, None, :] - means) * xp.exp(-log_scales)
        log_density = logits - log_scales.sum(-1) - 0.5 * (z * z).sum(-1)
        return logsumexp(xp, logits) - logsumexp(xp, log_density).mean()

    params = [normal(rng, 20, 16), normal(rng, 20, 16, scale=0.1), normal(rng, 20)]
    return loss, params, [normal(rng, 10_000, 16)]


def pair_forces(xp, rng):
    """Softened Lennard-Jones energy of 1,000 particles; the gradient is the force."""

    def loss(x):
        d = x[:, None, :] - x[None, :, :]
        inverse6 = 1 / ((d * d).sum(-1) + 0.8) ** 3
        return (4 * (inverse6 * inverse6 - inverse6)).sum()

    return loss, [normal(rng, 1000, 3, scale=5, dtype="float64")], []


def pendulum_rollout(xp, rng):
    """100 integrator steps of 32 pendulums: a long graph of tiny operations."""

    def loss(angle, speed, drag):
        for _ in range(100):
            speed = speed - 0.02 * (9.8 * xp.sin(angle) + drag * speed)
            angle = angle + 0.02 * speed
        return (angle * angle + speed * speed).sum()

    return loss, [normal(rng, 32, dtype="float64") for _ in range(2)] + [np.array(0.1)], []


def heat_stencil(xp, rng):
    def loss(u, conductivity):
        for _ in range(4):
            centre = u[1:-1, 1:-1]
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            u = centre + conductivity * (around - 4 * centre)
        return (u * u).mean()

    return loss, [normal(rng, 512, 512), np.array(0.2, "float32")], []


def lstm(xp, rng):
    def loss(w, u, b, xs, h, c):
        for t in range(20):
            z = xs[t] @ w + h @ u + b
            c = sigmoid(xp, z[:, :64]) * c + sigmoid(xp, z[:, 64:128]) * xp.tanh(z[:, 128:192])
            h = sigmoid(xp, z[:, 192:]) * xp.tanh(c)
        return (h * h).mean()

    params = [normal(rng, *shape, scale=0.15) for shape in ((32, 256), (64, 256), (256,))]
    return loss, params, [normal(rng, 20, 16, 32), normal(rng, 16, 64), normal(rng, 16, 64)]


def transformer_block(xp, rng):
    batch, length, heads, width = 8, 64, 4, 128

    def norm(x):
        x = x - x.mean(-1)[..., None]
        return x / xp.sqrt((x * x).mean(-1)[..., None] + 1e-5)

    def loss(wq, wk, wv, wo, up, down, x, mask):
        n = norm(x)
        q, k, v = ((n @ w).reshape(batch, length, heads, -1).swapaxes(1, 2) for w in (wq, wk, wv))
        scores = q @ k.swapaxes(2, 3) * (width // heads) ** -0.5 + mask
        weights = xp.exp(scores - logsumexp(xp, scores)[..., None])
        x = x + (weights @ v).swapaxes(1, 2).reshape(batch, length, width) @ wo
        h = norm(x) @ up
        x = x + 0.5 * h * (1 + xp.tanh(0.7978846 * (h + 0.044715 * h * h * h))) @ down
        return (x * x).mean()

    shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    params = [normal(rng, *shape, scale=shape[0] ** -0.5) for shape in shapes]
    mask = np.triu(np.full((length, length), -1e4, "float32"), 1)
    return loss, params, [normal(rng, batch, length, width), mask]


def value_and_grad(program, xp, device="cpu", wrap=lambda loss: loss):
    loss, params, data = program(xp, np.random.default_rng(0))
    loss = wrap(loss)
    params = [xp.from_numpy(array).to(device).requires_grad_() for array in params]
    data = [xp.from_numpy(array).to(device) for array in data]

    def call():
        value = loss(*params, *data)
        return [value.detach(), *xp.autograd.grad(value, params)]

    return call


PROGRAMS = {
    "curve_fit": curve_fit,
    "logistic_regression": logistic_regression,
    "mlp_small": partial(mlp, 32, 64, 64),
    "mlp_large": partial(mlp, 256, 784, 512),
    "option_greeks": option_greeks,
    "gaussian_mixture": gaussian_mixture,
    "pair_forces": pair_forces,
    "pendulum_rollout": pendulum_rollout,
    "heat_stencil": heat_stencil,
    "lstm": lstm,
    "transformer_block": transformer_block,
}
CASES: dict[str, Case] = {
    name: partial(value_and_grad, program) for name, program in PROGRAMS.items()
}
