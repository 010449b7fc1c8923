"""A loss and its gradients through each kernel of examples/recurrences.py.

The other libraries' versions are in `adjoints`, written by hand for Numba, and in `scans`, for JAX.
"""

import functools
import importlib
import runpy
from pathlib import Path

import numpy as np

from . import Case


def _filter_bank(rng):
    radius, angle = rng.uniform(0.5, 0.9, 32), rng.uniform(0.2, 3, 32)
    a = np.stack([-2 * radius * np.cos(angle), radius**2], -1)
    b, signal = rng.normal(size=(32, 3)), rng.normal(size=16_000)
    return [b.astype("float32"), a.astype("float32")], [signal.astype("float32")]


# The parameters, and then the data.
INPUTS = {
    "garch": lambda rng: ([*map(np.array, (0.05, 0.1, 0.85))], [rng.normal(size=100_000)]),
    "soft_dtw": lambda rng: ([rng.uniform(size=(200, 200))], []),
    "orbit": lambda rng: ([np.array([1.0, 0.0, 0.1, 1.1]), np.array(1.0)], []),
    "filter_bank": _filter_bank,
    "kepler": lambda rng: ([rng.uniform(0, 6.28, 100_000), rng.uniform(0, 0.9, 100_000)], []),
}
GAMMA, DT, STEPS = 0.1, 1e-3, 20_000


@functools.cache
def _losses():
    kernels = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "recurrences.py"))
    return {
        "garch": lambda *given: kernels["garch_loss"](given[3], *given[:3]),
        "soft_dtw": lambda cost: kernels["soft_dtw"](cost, GAMMA),
        "orbit": lambda start, mass: kernels["orbit"](start, mass, DT, STEPS).square().sum(),
        "filter_bank": lambda b, a, signal: kernels["biquad"](signal, b, a).square().mean(),
        "kepler": lambda mean, e: kernels["eccentric_anomaly"](mean, e).sum(),
    }


def _case(name, xp, device="cpu"):
    params, data = INPUTS[name](np.random.default_rng(0))
    if xp.__name__ != "nbgrad":
        module = {"numba": ".adjoints", "jax": ".scans"}[xp.__name__]
        return importlib.import_module(module, __package__).bound(name, params, data)
    params = [xp.tensor(each, device=device, requires_grad=True) for each in params]
    data, loss = [xp.tensor(each, device=device) for each in data], _losses()[name]

    def call():
        value = loss(*params, *data)
        return value, *xp.autograd.grad(value, params)

    return call


CASES: dict[str, Case] = {name: functools.partial(_case, name) for name in INPUTS}
