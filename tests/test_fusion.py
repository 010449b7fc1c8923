"""What the fuser makes of programs, as `explain` shows it."""

import numpy as np
import pytest
from helpers import assert_close, double, leaf

import nbgrad
import nbgrad.nn.functional as F
from nbgrad import nn
from nbgrad.autograd import grad
from nbgrad.kernels.cpu import jit


def kinds(function, *args):
    report = nbgrad.explain(function)(*args)
    assert report.reason is None
    return [kernel.kind for kernel in report.kernels]


def with_gradient(loss):
    return lambda x: (lambda value: (value.detach(), *grad(value, x)))(loss(x))


def test_a_loss_and_its_gradient_share_one_kernel():
    assert kinds(with_gradient(lambda x: (x.exp() * x.sin()).sum()), leaf(np.ones(99))) == [
        "reduce"
    ]


def test_values_that_meet_later_share_a_kernel():
    def f(x, y):
        a, b = x.exp(), y.sin()
        return a * b + a / b

    assert kinds(f, nbgrad.ones(9), nbgrad.ones(9)) == ["map"]


def test_a_map_reuses_the_memory_of_what_it_reads_last():
    assert nbgrad.explain(lambda x: x.softmax(1))(nbgrad.ones(4, 999)).scratch_bytes < 999


def test_dead_and_repeated_work_is_dropped():
    def f(x):
        x.log().sum()
        return x.exp()[1:] + x.exp()[1:]

    (kernel,) = nbgrad.explain(f)(nbgrad.ones(9)).kernels
    assert (kernel.operators, kernel.bytes_moved) == (("exp", "add"), 2 * 8 * 4)
    assert kernel.source.count("exp(") == 1


def pair_energy(x):
    d = x[:, None] - x
    return (1 / ((d * d).sum(-1) + 1)).sum()


def test_pairwise_values_are_not_stored():
    x = leaf(np.random.default_rng(0).random((300, 3)))
    report = nbgrad.explain(with_gradient(pair_energy))(x)
    assert report.scratch_bytes < 300 * 300
    assert_close(report.result[1], grad(pair_energy(x), x)[0])


def test_nor_are_they_kept_for_a_later_backward_pass():
    x = leaf(np.random.default_rng(0).random((300, 3)))
    value = nbgrad.compile(pair_energy)(x)
    assert sum(each.nbytes for each in value.grad_fn.saved) <= x.nbytes
    assert_close(grad(value, x)[0], grad(pair_energy(x), x)[0])


def test_buffers_are_reused():
    def chain(x):
        for _ in range(20):
            x = x @ x
        return x

    assert nbgrad.explain(chain)(nbgrad.eye(32)).scratch_bytes == 2 * 32 * 32 * 4


def test_an_optimizer_updates_a_parameter_in_one_pass():
    w = leaf(np.ones(99))
    w.grad, optimizer = w.detach() * 2, nbgrad.optim.AdamW([w])
    optimizer.step()
    report = nbgrad.explain(optimizer.step)()
    (update,) = [kernel for kernel in report.kernels if kernel.shape == (99,)]
    assert update.bytes_moved < 8 * w.nbytes


def test_writing_row_by_row_copies_nothing():
    def fill(x):
        rows = x.new_empty(30, 50)
        rows[0] = x
        for t in range(1, 30):
            rows[t] = rows[t - 1].flip(0) * 0.5 + rows[0]
        return rows

    x = nbgrad.rand(50)
    report = nbgrad.explain(fill)(x)
    assert sum(kernel.bytes_moved for kernel in report.kernels) < 8 * report.result.nbytes
    assert_close(report.result, fill(x))


@pytest.fixture
def kernels_of(monkeypatch):
    """The descriptions of the CPU kernels that a call needs, whether or not they are compiled."""
    from nbgrad.kernels.cpu import kernel

    seen, address = set(), jit.address
    monkeypatch.setattr(
        jit, "address", lambda text, *a, **k: seen.add(text) or address(text, *a, **k)
    )

    def run(function, *args):
        seen.clear(), kernel.address.cache_clear()
        function(*args)
        return set(seen)

    return run


@pytest.mark.host
@pytest.mark.parametrize("differentiates", [False, True])
def test_a_longer_rollout_needs_no_more_kernels(differentiates, kernels_of):
    def rollout(x, steps):
        v = x * 0
        for _ in range(steps):
            v = v - 0.1 * x.sin()
            x = x + 0.1 * v
        return grad(x.sum(), start) if differentiates else x.detach().sum()

    start, f = leaf([0.1, 0.2]), nbgrad.compile(rollout)
    f(start, 3)
    assert len(kernels_of(f, start, 300)) <= len(kernels_of(f, start, 30)) < 9


@pytest.mark.host
def test_new_floats_and_batch_sizes_need_no_new_kernels(kernels_of):
    model = nn.Sequential(nn.Linear(20, 40), nn.LayerNorm(40), nn.GELU(), nn.Linear(40, 10))

    @nbgrad.compile
    def step(x, labels, weight):
        return grad(F.cross_entropy(model(x), labels) * weight, list(model.parameters()))

    def kernels(batch, weight):
        return kernels_of(step, nbgrad.ones(batch, 20), nbgrad.zeros(batch, dtype=int), weight)

    first = kernels(64, 0.5)
    for batch, weight in [(65, 1.0), (100, 0.1), (1000, 3.0), (20_000, 0.5)]:
        assert kernels(batch, weight) <= first, batch


def test_a_report_can_be_read_and_drawn():
    x = double([[1, 2], [3, 4]])
    report = nbgrad.explain(lambda x: (x.add_(1) @ x).tanh())(x)
    assert x.tolist() == [[2, 3], [4, 5]]
    assert [(each.kind, each.after) for each in report.kernels][-2:] == [
        ("product", (0,)),
        ("map", (1,)),
    ]
    assert all(each.seconds >= 0 for each in report.kernels)
    assert "tanh" in repr(report).splitlines()[-1]
    assert "k1 -> k2" in report.to_graphviz()
    assert "k1 --> k2" in report.to_mermaid()


def test_a_report_gives_the_reason_for_running_eagerly():
    report = nbgrad.explain(lambda x: x * (x * 2).item())(double(3))
    assert report.result.item() == 18
    assert "reads a tensor's values" in repr(report)


def test_a_product_reads_a_slice_that_was_just_written():
    def function(x, weight):
        wide = x.new_zeros(4, 10)
        wide[:, :6] = 2 * x
        return wide[:, :6] @ weight

    x, weight = nbgrad.randn(4, 6), nbgrad.randn(6, 5)
    assert_close(nbgrad.compile(function, fullgraph=True)(x, weight), function(x, weight))
