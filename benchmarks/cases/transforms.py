"""The function transforms, each at a small and a large size."""

from functools import partial
from itertools import pairwise

import numpy as np

from . import Case

SIZES = ("small", "large")


def network(normal, *widths):
    """A perceptron as a function of its weights and input, and some weights."""
    weights = []
    for m, n in pairwise(widths):
        weights += [normal(m, n, scale=m**-0.5), normal(n, scale=0.1)]

    def apply(weights, x):
        for w, b in zip(weights[:-2:2], weights[1::2]):
            x = (x @ w + b).tanh()
        return x @ weights[-2] + weights[-1]

    return apply, weights


def jvp(xp, normal, is_large):
    """Most operators here have one dual operand and one constant."""
    x, direction, a, b, c = (normal(1_000_000 if is_large else 16) for _ in range(5))

    def function(x):
        return ((a * x + b).sin() * c - x / (2 + b * b)).tanh() * 3

    return lambda: xp.func.jvp(function, (x,), (direction,))


def jacobian(transform, xp, normal, is_large):
    width = 512 if is_large else 8
    apply, weights = network(normal, width, width, width, width)
    function, x = getattr(xp.func, transform)(partial(apply, weights)), normal(width)
    return lambda: function(x)


def hessian(xp, normal, is_large):
    """Of a regularised logistic regression's loss."""
    rows, columns = (2000, 200) if is_large else (20, 5)
    x, w = normal(rows, columns), normal(columns, scale=0.1)
    labels = (normal(rows) > 0).float()

    def loss(w):
        z = x @ w
        return (z.exp().log1p() - labels * z).mean() + 0.01 * (w * w).sum()

    function = xp.func.hessian(loss)
    return lambda: function(w)


def per_sample_gradients(xp, normal, is_large):
    batch, width = (256, 128) if is_large else (8, 8)
    apply, weights = network(normal, width, width, width, 4)
    x, y = normal(batch, width), normal(batch, 4)

    def loss(weights, x, y):
        return ((apply(weights, x) - y) ** 2).mean()

    function = xp.func.vmap(xp.func.grad(loss), in_dims=(None, 0, 0))
    return lambda: function(weights, x, y)


TRANSFORMS = {
    "jvp": jvp,
    "jacrev": partial(jacobian, "jacrev"),
    "jacfwd": partial(jacobian, "jacfwd"),
    "hessian": hessian,
    "per_sample_gradients": per_sample_gradients,
}


def case(build, size, xp, device="cpu"):
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return xp.from_numpy((scale * rng.standard_normal(shape)).astype("float32")).to(device)

    return build(xp, normal, size == "large")


CASES: dict[str, Case] = {
    f"{name}/{size}": partial(case, build, size)
    for name, build in TRANSFORMS.items()
    for size in SIZES
}
