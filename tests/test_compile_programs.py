"""Random programs give the same values, gradients and mutations compiled as they do eagerly."""

import random

import numpy as np
import pytest
from helpers import assert_close, dtype_name, make, values

import nbgrad
from nbgrad.autograd import grad

SIZES = (1, 2, 3, 6, 18)


def _dim(x, draw):
    return draw % x.ndim


def _window(x, draw):
    dim = _dim(x, draw)
    start = draw // 7 % x.shape[dim]
    return x[(slice(None),) * dim + (slice(start, None, 1 + draw // 64 % 2),)]


def _like(x, y, draw):
    """``y``, or something made from it that broadcasts to the shape of ``x``."""
    if y.ndim <= x.ndim and all(n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1])):
        return y
    flat = y.reshape(-1)
    return flat[: x.shape[-1]] if len(flat) >= x.shape[-1] else flat[draw % len(flat)]


def _picks(x, draw):
    return nbgrad.tensor([draw % len(x), 0, draw // 5 % len(x)], device=x.device)


# Each takes two tensors with dimensions, and a number to make its choices with.
VIEWS = {
    "window": lambda x, y, n: _window(x, n),
    "transpose": lambda x, y, n: x.transpose(0, _dim(x, n)),
    "select": lambda x, y, n: x.select(_dim(x, n), 0)[None],
    "unsqueeze": lambda x, y, n: x.unsqueeze(_dim(x, n)) if x.ndim < 4 else x,
    "reshape": lambda x, y, n: x.reshape(-1, 2 - x.numel() % 2),
    "detach": lambda x, y, n: x.detach(),
}
VALUES = {
    "add": lambda x, y, n: x + _like(x, y, n),
    "mul": lambda x, y, n: x * _like(x, y, n),
    "scale": lambda x, y, n: x * 0.5 - 1,
    "outer": lambda x, y, n: x.reshape(-1)[:9, None] - y.reshape(-1)[:7],
    "where": lambda x, y, n: nbgrad.where(x > 0, x, _like(x, y, n)),
    "abs": lambda x, y, n: x.abs(),
    "cast": lambda x, y, n: x.to([nbgrad.float32, nbgrad.float64][n % 2]),
    "count": lambda x, y, n: (x > 0).sum(_dim(x, n), True),
    "sum": lambda x, y, n: x.sum(_dim(x, n), True),
    "total": lambda x, y, n: x.sum()[None],
    "amax": lambda x, y, n: x.amax(_dim(x, n), True),
    "cumsum": lambda x, y, n: x.cumsum(_dim(x, n)),
    "flip": lambda x, y, n: x.flip(_dim(x, n)),
    "clone": lambda x, y, n: x.clone(),
    "zeros": lambda x, y, n: nbgrad.zeros_like(x),
    "expand": lambda x, y, n: x[:1].expand(5, *x.shape[1:]) + 1,
    "cat": lambda x, y, n: nbgrad.cat([x, x * 2], _dim(x, n)) if x.numel() < 999 else x,
    "gather": lambda x, y, n: x[_picks(x, n)],
    "scatter": lambda x, y, n: x.index_add(0, _picks(x, n), x[:1].expand(3, *x.shape[1:])),
    "matmul": lambda x, y, n: x.double().reshape(len(x), -1).T[:8] @ x.double().reshape(len(x), -1),
    "random": lambda x, y, n: x + nbgrad.randint(3, x.shape, device=x.device),
}
WRITES = {
    "add_": lambda x, y, n: x.add_(_like(x, y, n).to(x.dtype).clone()),
    "double_": lambda x, y, n: x.add_(x),
    "shift_": lambda x, y, n: x[1:].copy_(x[:-1] * 2) if len(x) > 1 else x,
    "assign_": lambda x, y, n: _window(x, n).copy_(_like(_window(x, n), y, n).clone()),
    "fill_": lambda x, y, n: _window(x, n).fill_(3),
    "index_add_": lambda x, y, n: x.index_add_(0, _picks(x, n), x.new_ones(3, *x.shape[1:])),
}
STEPS = VIEWS | VALUES | WRITES


def draw_program(seed, with_writes):
    chooser = random.Random(seed)
    names = [*VIEWS, *VALUES, *([*WRITES] * 3 if with_writes else [])]
    return [
        (chooser.choice(names), *(chooser.randrange(1, 5) for _ in "xy"), chooser.randrange(999))
        for _ in range(chooser.randrange(4, 18))
    ]


def draw_inputs(seed, device, special=False):
    """Small integers, so that no order of summing rounds differently."""
    rng = np.random.default_rng(seed)
    shape = rng.choice(SIZES, rng.integers(1, 4))
    arrays = [rng.integers(-2, 3, each).astype(float) for each in (shape, shape[-1:], shape, shape)]
    if special:
        arrays[0].flat[:3] = [np.nan, np.inf, -0.0]
    dtypes = ["float64", "float32", "int64", "float64"]
    return [make(array, dtype, device=device) for array, dtype in zip(arrays, dtypes)]


def run(program, *inputs):
    tensors = list(inputs)
    for name, first, second, number in program:
        tensors.append(STEPS[name](tensors[-first], tensors[-second], number))
    return [tensors[-1], tensors[-2], tensors[len(tensors) // 2]]


def assert_all_close(got, expected, note):
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours is None) == (theirs is None), note
        if ours is not None:
            assert (dtype_name(ours), ours.requires_grad) == (
                dtype_name(theirs),
                theirs.requires_grad,
            )
            assert_close(ours, theirs, note)


def compare(scenario, function, seed, **options):
    """The traced call and a replay, on different data. A program that raises must do so in both."""
    compiled = nbgrad.compile(function, **options)
    for _ in range(2):
        nbgrad.manual_seed(seed)
        try:
            expected = scenario(function)
        except RuntimeError as error:
            with pytest.raises(RuntimeError, match=str(error)[:20]):
                scenario(nbgrad.compile(function))
            return
        nbgrad.manual_seed(seed)
        assert_all_close(scenario(compiled), expected, seed)
        seed += 1


@pytest.mark.parametrize("seed", range(60))
def test_values_and_mutations(seed, device):
    program = draw_program(seed, with_writes=True)

    def scenario(function):
        inputs = draw_inputs(seed, device, special=seed % 2)
        inputs[3] = inputs[0][-1:] if seed % 3 == 0 else inputs[3].mul_(nbgrad.randint(3, ()))
        results = function(*inputs)
        seen = [make(values(each), dtype_name(each)) for each in (*results, *inputs)]
        results[0].add_(1)  # shows what shares its memory
        return [*seen, *results, *inputs]

    compare(scenario, lambda *inputs: run(program, *inputs), seed, fullgraph=True)


def tracked(seed, device):
    inputs = draw_inputs(seed, device)
    return [x.requires_grad_() for x in inputs if x.is_floating_point()], inputs


def loss_of(results):
    return sum((each * each).sum() for each in results if each.requires_grad)


@pytest.mark.parametrize("seed", range(100, 130))
def test_gradients_taken_inside(seed, device):
    program = draw_program(seed, with_writes=seed % 2)

    def function(leaves, inputs):
        results = run(program, *(x.clone() for x in inputs))
        (loss_of(results) + leaves[0].sum()).backward()
        return [each.detach() for each in results]

    def scenario(function):
        leaves, inputs = tracked(seed, device)
        results = [*function(leaves, inputs), *function(leaves, inputs)]
        return [*results, *(leaf.grad for leaf in leaves)]

    compare(scenario, function, seed, fullgraph=True)


@pytest.mark.parametrize("seed", range(200, 230))
def test_gradients_taken_outside(seed, device):
    program = draw_program(seed, with_writes=seed % 2)

    def scenario(function):
        leaves, inputs = tracked(seed, device)
        results = function(*inputs)
        loss = loss_of(results) + (leaves[0] ** 2).sum()
        first = grad(loss, leaves, retain_graph=True, allow_unused=True)
        again = grad(loss, leaves[0], create_graph=True)
        return [*results, *first, *grad(loss_of(again), leaves, allow_unused=True)]

    compare(scenario, lambda *inputs: run(program, *(x.clone() for x in inputs)), seed)
