import contextlib
import dataclasses
import gc
import weakref

import pytest
from helpers import assert_close, cases, check_derivatives, double, leaf

import nbgrad
from nbgrad import nn
from nbgrad.autograd import grad
from nbgrad.nn import functional as F
from nbgrad.utils.checkpoint import CheckpointError, checkpoint, checkpoint_sequential


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


class Cube(nbgrad.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return 3 * g * x * x


def with_slope(run, x, w):
    def part(x):
        y = (x * w).sin()
        return y * grad(y.sum(), x, create_graph=True)[0]

    return run(part, x)


def with_captured_result(run, x, w):
    h = (x * w).sin()
    h.register_hook(lambda g: g * 2)
    return run(lambda x: (h * x * w).sin(), x)


def with_structures(run, x, w):
    out = run(lambda xs, *, by: {"a": [(xs[0] * by).sin(), xs[0]], "n": 2}, [x], by=w)
    return out["a"][0] * out["a"][1] * out["n"]


def nested(run, x, w):
    def part(x):
        return run(lambda y: (y * w).sin(), run(lambda y: (y * w).sin(), x.sin())).sin()

    return run(part, run(part, x))


# From `checkpoint` or `directly`, and two leaves.
PROGRAMS = {
    "captured leaf": lambda run, x, w: run(lambda x: (x * w).sin().sin(), x),
    "no tracked argument": lambda run, x, w: run(lambda x: (x * w).sin(), x.detach()) + x,
    "captured result": with_captured_result,
    "structures": with_structures,
    "dropout": lambda run, x, w: F.dropout(run(lambda x: F.dropout(x * w).sin(), x)),
    "fused": lambda run, x, w: run(lambda x: F.layer_norm(x.sin(), (8,), w).softmax(0) * w, x),
    "in place": lambda run, x, w: run(lambda x: (x * w).relu_()[1:].sin(), x),
    "writes its argument": lambda run, x, w: run(lambda x: x.mul_(2).sin() * w, x.clone()),
    "function": lambda run, x, w: run(lambda x: Cube.apply(x * w), x),
    "gradient inside": with_slope,
    "nested": nested,
}


@cases("program", PROGRAMS)
def test_two_derivatives_are_as_without_it(program):
    def results(run):
        nbgrad.manual_seed(1)
        x, w = leaf([0.1 * i - 0.3 for i in range(8)]), leaf([0.5] * 8)
        y = program(run, x, w)
        first = grad(y.sum(), [x, w], create_graph=True)
        ((first[0] * first[1]).sum() + y.sum()).backward()
        return [y, *first, x.grad, w.grad, nbgrad.rand(2)]

    for got, expected in zip(results(checkpoint), results(directly)):
        assert_close(got, expected)


def test_every_mode():
    check_derivatives(lambda x, w: checkpoint(lambda x: (x * w).sin(), x), [double([0.3, 1.0])] * 2)


def test_transforms():
    def f(x):
        return checkpoint(lambda x: x.sin().sin(), x).sum()

    x = double([[0.3, 1.0], [0.5, 2.0]])
    expected = x.sin().cos() * x.cos()
    assert_close(nbgrad.func.grad(f)(x), expected)
    assert_close(nbgrad.vmap(nbgrad.func.grad(f))(x), expected)
    assert_close(grad(nbgrad.vmap(f)(x.requires_grad_()).sum(), x)[0], expected)
    jacobian = nbgrad.func.jacrev(lambda x: checkpoint(F.dropout, x, 0.0001).sin())(x[0])
    assert_close(jacobian.diagonal(), (x[0] / 0.9999).cos() / 0.9999)


class Watched:
    """A layer that knows how many of the tensors that it has saved still have memory."""

    def __init__(self):
        self.storages, self.peak = [], 0

    def alive(self):
        return sum(each() is not None for each in self.storages)

    def __call__(self, x):
        hidden = x * 2
        self.storages.append(weakref.ref(hidden._storage))
        self.peak = max(self.peak, self.alive())
        return hidden.sin()


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("retain", [False, True])
@pytest.mark.host
def test_memory_is_that_of_one_segment(retain, no_collection):
    layer, x = Watched(), leaf([0.5])
    y = checkpoint_sequential([layer] * 20, 5, x)
    assert layer.alive() == 4 and len(layer.storages) == 20
    y.backward(retain_graph=retain)
    assert layer.peak == (8 if retain else 4) and len(layer.storages) == 36
    del y
    assert layer.alive() == 0
    assert_close(x.grad, grad(nn.Sequential(*[Layer(layer)] * 20)(x), x)[0])


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.host
def test_an_outer_part_drops_the_arguments_of_inner_ones(no_collection):
    @dataclasses.dataclass
    class Result:
        value: nbgrad.Tensor

    def outer(x):
        hidden = x * 2
        storages.append(weakref.ref(hidden._storage))
        return Result(checkpoint(nbgrad.sin, hidden))

    storages, x = [], leaf(0.0)
    result = checkpoint(outer, x)
    assert storages[0]() is None and grad(result.value, x)[0].item() == 2


def test_a_result_that_escapes_has_gradients():
    def part(x):
        kept.append(x.sin().sin())
        return kept[0].sin() if len(kept) == 1 else kept[1].sin()

    kept, x = [], leaf(0.5)
    checkpoint(part, x)
    assert_close(grad(kept[0], x)[0], x.sin().cos() * x.cos())


@pytest.mark.parametrize("whole_step", [False, True])
def test_compiled(whole_step, traces):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 4)).double()
    x = double([0.1, 0.2, 0.3, 0.4])

    def loss():
        return checkpoint_sequential(model, 2, checkpoint(model, x, use_reentrant=False)).sum()

    def gradient(loss):
        return grad(loss(), model[0].weight)[0]

    compiled = nbgrad.compile((lambda: gradient(loss)) if whole_step else loss, fullgraph=True)
    for seed in range(3):
        nbgrad.manual_seed(seed)
        expected = gradient(loss)
        nbgrad.manual_seed(seed)
        assert_close(compiled() if whole_step else gradient(compiled), expected)
    assert len(traces) == 1


def test_around_a_compiled_function_and_under_anomaly_detection():
    x = leaf([0.1, 0.7])
    expected = x.sin().cos() * x.cos()
    y = checkpoint(nbgrad.compile(lambda x: x.sin().sin()), x)
    assert_close(grad(y.sum(), x)[0], expected)
    y, expected = checkpoint(F.layer_norm, x, (2,)), grad(F.layer_norm(x, (2,))[0], x)[0]
    with nbgrad.autograd.detect_anomaly():
        assert_close(grad(y[0], x)[0], expected)


def test_options():
    @contextlib.contextmanager
    def noting(name):
        log.append(name)
        yield

    log, x = [], nbgrad.ones(64, requires_grad=True)
    y = checkpoint(
        lambda x: x * nbgrad.rand(64),
        x,
        preserve_rng_state=False,
        context_fn=lambda: (noting("first"), noting("second")),
    )
    assert not grad(y.sum(), x)[0].equal(y) and log == ["first", "second"]
    with pytest.raises(ValueError, match="segments"):
        checkpoint_sequential([abs], 2, x)


def test_changes_before_the_backward_pass_are_refused():
    x, w, steps = leaf([1.0, 2.0]), leaf([3.0, 4.0]), [nbgrad.sin]
    for written in (x, w):
        y = checkpoint(lambda x: (x + 1) * w, x).sum()
        written.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            y.backward()
    y = checkpoint(lambda x: steps[0](x * 2), x).sum()
    steps[0] = lambda x: x[:1].sin()
    with pytest.raises(CheckpointError, match="saved other tensors"):
        y.backward()
    y = checkpoint(lambda x: (x + w).sin(), x).sum()
    w = leaf([5.0, 6.0])
    with pytest.raises(CheckpointError, match="other parameters"):
        y.backward()


def test_a_second_backward_pass_needs_retain_graph():
    y = checkpoint(nbgrad.sin, leaf(1.0))
    y.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()
