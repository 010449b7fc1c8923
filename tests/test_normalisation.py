import numpy as np
import pytest
from helpers import assert_close, assert_equal, cases, check_derivatives, make
from layer_checks import check_against, check_transforms, inputs

import nbgrad

nn, F = nbgrad.nn, nbgrad.nn.functional

AFFINE = [(2, 2, 3), (2,), (2,)]
BATCH = {"batch": (lambda F, x, w, b: F.batch_norm(x, None, None, w, b, True), AFFINE)}
OTHERS = {
    "evaluation": (
        lambda F, x, w, b: F.batch_norm(x, w.detach(), b.detach().abs(), w, b),
        AFFINE,
    ),
    "instance": (lambda F, x, w, b: F.instance_norm(x, weight=w, bias=b), AFFINE),
    "group": (lambda F, x, w, b: F.group_norm(x, 2, w, b), [(2, 4, 3), (4,), (4,)]),
    "rms": (lambda F, x, w: F.rms_norm(x, [5], w), [(2, 5), (5,)]),
    "normalize": (lambda F, x: F.normalize(x), [(2, 5)]),
}


@cases("case", BATCH | OTHERS)
def test_matches_pytorch(case, torch):
    check_against(torch, *case)


@cases("case", BATCH)
def test_derivatives_and_transforms(case, rng):
    check_derivatives(lambda *tensors: case[0](F, *tensors), inputs(rng, case[1]))
    check_transforms(*case, rng)


@pytest.mark.parametrize("compiled", [False, True])
def test_no_momentum_means_the_mean_of_all_batches(compiled, rng):
    layer, batches = nn.BatchNorm1d(3, momentum=None).double(), rng.standard_normal((3, 6, 3))
    run = nbgrad.compile(layer, fullgraph=True) if compiled else layer
    for batch in batches:
        run(make(batch))
    assert layer.num_batches_tracked.item() == 3
    assert_close(layer.running_mean, batches.mean((0, 1)))
    assert_close(layer.running_var, batches.var(1, ddof=1).mean(0))
    layer.eval()
    expected = (batches[0] - batches.mean((0, 1))) / np.sqrt(batches.var(1, ddof=1).mean(0) + 1e-5)
    assert_close(run(make(batches[0])), expected)
    assert layer.num_batches_tracked.item() == 3


def test_a_layer_may_run_again_before_its_backward_pass(rng):
    layer, (a, b) = nn.BatchNorm1d(3).double(), inputs(rng, [(6, 3)] * 2)
    total = layer.eval()(a) + layer.train()(a) + layer(b)
    total.mul_(2).sum().backward()
    assert_equal(layer.bias.grad, [3 * 6 * 2] * 3)


def test_a_refused_batch_changes_nothing():
    layer = nn.BatchNorm1d(3)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(nbgrad.ones(1, 3))
    assert_equal(layer.running_mean, [0, 0, 0])
    assert layer.num_batches_tracked.item() == 0


@cases(
    "case",
    {
        "no statistics": (lambda x: F.batch_norm(x, None, None), RuntimeError, "evaluation mode"),
        "channels": (lambda x: nn.BatchNorm1d(3)(x), RuntimeError, "should contain 4 elements"),
        "rank": (lambda x: nn.BatchNorm2d(4)(x), ValueError, "expected 4D input"),
        "integers": (lambda x: F.group_norm(x.long(), 2), NotImplementedError, "floating point"),
        "groups": (lambda x: F.group_norm(x, 3), RuntimeError, "divisible by num_groups"),
        "shape": (lambda x: F.rms_norm(x, [4]), RuntimeError, "normalized_shape"),
    },
)
def test_bad_arguments(case):
    call, error, message = case
    with pytest.raises(error, match=message):
        call(nbgrad.ones(2, 4, 3))
