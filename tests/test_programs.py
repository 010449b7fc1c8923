"""Random programs of views and in-place writes, differentiated in every mode.

A program is a list of steps that NumPy can run too, which gives the values. Its derivatives are
compared with finite differences, and with PyTorch.
"""

import numpy as np
import pytest
from helpers import assert_close, check_derivatives, contiguous, make, transposed

import nbgrad

SEEDS = range(60)


def _window(x, k):
    return x[(slice(None),) * (k % x.ndim) + (slice(k % 2, None, 1 + k // 2 % 2),)]


VIEWS = {
    "window": lambda x, k: _window(x, k) if x.ndim and min(x.shape) > 1 else x[...],
    "select": lambda x, k: x[..., k % x.shape[-1]] if x.ndim else x[None],
    "transpose": lambda x, k: x.swapaxes(0, -1) if x.ndim else x[None],
    "unsqueeze": lambda x, k: x[..., None],
    "first": lambda x, k: x[0, ...] if x.ndim else x[...],
}


def _like(target, source):
    """Fresh values of the target's shape, which depend on every element of the source."""
    return target * 0.5 + (source * 0.3).sum()


def _multiply(target, source):
    target *= _like(target, source)


def _add(target, source):
    target += (source * 1).mean()


def _assign(target, source):
    target[...] = _like(target, source) * (target * 0.1)


def _overwrite(target, source):
    target[...] = 0.25


def _scale(target, source):
    target *= -0.75


def _assign_by_list(target, source):
    target[None][[0]] = _like(target, source)


WRITES = {f.__name__: f for f in (_multiply, _add, _assign, _overwrite, _scale, _assign_by_list)}


def random_program(rng):
    steps, count = [], 3
    for _ in range(12):
        name = str(rng.choice(list(VIEWS if rng.random() < 0.55 else WRITES)))
        steps.append((name, int(rng.integers(count)), int(rng.integers(count))))
        count += name in VIEWS
    return steps


def run(steps, x, y, constant):
    """Every tensor that the program made, after all its writes. One starts with no history."""
    tensors = [x * 1, y * 1, constant * 1]
    for name, first, second in steps:
        if name in VIEWS:
            tensors.append(VIEWS[name](tensors[first], second))
        else:
            WRITES[name](tensors[first], tensors[second])
    return tensors


def prepare(seed):
    rng = np.random.default_rng(seed)
    arrays = [rng.uniform(-1, 1, shape) for shape in [(3, 4), (2, 3, 2), (4, 3)]]
    return random_program(rng), arrays, transposed if seed % 2 else contiguous


@pytest.mark.parametrize("seed", SEEDS)
def test_values_match_numpy(seed, device):
    steps, arrays, layout = prepare(seed)
    x, y, constant = (make(array, None, layout, device) for array in arrays)
    results = run(steps, x.requires_grad_(), y.requires_grad_(), constant)
    for got, expected in zip(results, run(steps, *arrays)):
        assert_close(got, expected, steps)


@pytest.mark.parametrize("seed", SEEDS)
def test_derivatives_match_finite_differences(seed, device):
    steps, arrays, layout = prepare(seed)
    x, y, constant = (make(array, None, layout, device) for array in arrays)
    check_derivatives(lambda x, y: run(steps, x, y, constant), [x, y], note=steps)


@pytest.mark.parametrize("seed", SEEDS[:15])
def test_complex_derivatives_match_finite_differences(seed, device):
    steps, arrays, layout = prepare(seed)
    x, y, constant = (make(array + 1j * array[::-1], None, layout, device) for array in arrays)

    def function(x, y):
        z = x * 1
        z.conj()[1:].mul_(0.5 + 1j)
        z.imag[0].mul_(y.real.sum())
        z.conj().imag[:, 1].add_(y.imag.sum())
        return run(steps, z, y, constant)

    check_derivatives(function, [x, y], note=steps)


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_match_torch(seed, device, torch):
    steps, arrays, layout = prepare(seed)

    def derivatives(lib, device):
        x, y, constant = (make(array, None, layout, device, lib) for array in arrays)
        results = run(steps, x.requires_grad_(), y.requires_grad_(), constant)
        loss = sum((each * each).sum() for each in [x, y, *results])
        first = lib.autograd.grad(loss, (x, y), create_graph=True)
        return *first, *lib.autograd.grad(sum((g * g).sum() for g in first), (x, y))

    for got, expected in zip(derivatives(nbgrad, device), derivatives(torch, "cpu")):
        assert_close(got, expected, steps)
