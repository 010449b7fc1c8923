"""The losses, distances, activations and layers that test_nn.py does not cover."""

import math

import numpy as np
import pytest
from helpers import assert_close, cases, double, leaf, make, values
from twins import assert_like_torch, assert_transforms

import nbgrad
from nbgrad import nn
from nbgrad.nn import functional as F

X, Y, Z = np.random.default_rng(0).normal(0, 2, (3, 2, 6))
P, Q = np.random.default_rng(1).uniform(0.1, 0.9, (2, 2, 6))
KINKS = np.array([[-800, -30, -3, -1, 0, 0.5], [1, 2, 3, 19, 30, 800]])


def weights(nn):
    return (nbgrad if nn is nbgrad.nn else pytest.importorskip("torch")).tensor(Q[0])


MODULES = {
    "mish": (lambda nn: nn.Mish(), [X]),
    "hardswish": (lambda nn: nn.Hardswish(), [X]),
    "hardsigmoid": (lambda nn: nn.Hardsigmoid(), [X]),
    "glu": (lambda nn: nn.GLU(), [X]),
    "prelu": (lambda nn: nn.PReLU(3), [X.reshape(2, 3, 2)]),
    "unflatten": (lambda nn: nn.Unflatten(1, (3, 2)), [X]),
    "l1": (lambda nn: nn.L1Loss(), [X, Y]),
    "smooth_l1": (lambda nn: nn.SmoothL1Loss(beta=2), [X, Y]),
    "huber": (lambda nn: nn.HuberLoss("none", 2), [X, Y]),
    "kl_div": (lambda nn: nn.KLDivLoss(reduction="batchmean"), [X, P]),
    "kl_div_of_logs": (lambda nn: nn.KLDivLoss(reduction="sum", log_target=True), [X, Y]),
    "bce": (lambda nn: nn.BCELoss(weights(nn)), [P, Q]),
    "bce_with_logits": (lambda nn: nn.BCEWithLogitsLoss(pos_weight=weights(nn)), [X, P]),
    "margin_ranking": (lambda nn: nn.MarginRankingLoss(0.5), [X, Y, np.sign(Z)]),
    "triplet": (lambda nn: nn.TripletMarginLoss(3, swap=True), [X, Y, Z]),
    "cosine": (lambda nn: nn.CosineSimilarity(), [X, Y]),
    "pairwise": (lambda nn: nn.PairwiseDistance(1, 0.1, True), [X, Y]),
}
# Those with derivative rules of their own.
WITH_RULES = ["mish", "hardswish", "prelu", "huber", "bce", "bce_with_logits"]


@cases("case", {name: case for name, case in MODULES.items() if name != "hardsigmoid"})
def test_module_matches_torch(case, torch):
    assert_like_torch(torch, *case)


@pytest.mark.parametrize("name", WITH_RULES)
def test_transforms(name):
    build, arrays = MODULES[name]
    assert_transforms(build(nn).double(), arrays)


@cases("case", MODULES)
def test_meta_gives_the_shape(case):
    build, arrays = case
    module, inputs = build(nn).double(), [make(array) for array in arrays]
    shape = module(*inputs).shape
    inferred = module.to("meta")(*(x.to("meta") for x in inputs))
    assert inferred.is_meta and inferred.shape == shape


@pytest.mark.parametrize("name", ["Mish", "Hardswish"])
def test_activation_in_place_at_kinks_and_extremes(name, torch):
    def in_place(lib, module, x):
        target = x.clone()
        assert module(target) is target
        return target

    assert_like_torch(torch, lambda nn: getattr(nn, name)(inplace=True), [KINKS], in_place)


def test_hardsigmoid():
    x = leaf([-4, -3, 0, 1.5, 3, 4])
    y = nn.Hardsigmoid()(x)
    y.sum().backward()
    assert y.tolist() == [0, 0, 0.5, 0.75, 1, 1]
    assert_close(x.grad, np.array([0, 0, 1, 1, 0, 0]) / 6)


def test_weighted_means():
    x, y, weight = double([1, 4]), double([0, 1]), double([3, 1])
    assert F.l1_loss(x, y, weight=weight).item() == (3 + 3) / 4
    assert F.huber_loss(x, y, weight=weight).item() == (1.5 + 2.5) / 2
    assert F.smooth_l1_loss(x, y, beta=0).item() == 2


def test_certain_predictions_stay_finite():
    x, target = leaf([0, 1, 0, 1]), leaf([0, 1, 1, 0])
    losses = F.binary_cross_entropy(x, target, reduction="none")
    losses.sum().backward()
    assert losses.tolist() == [0, 0, 100, 100]
    assert x.grad.isfinite().all() and target.grad.isfinite().all()
    logits = double([-800, 800, -800, 800])
    losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    assert losses.tolist() == [0, 0, 800, 800]


def test_zeros_give_no_nan():
    zeros, mass = leaf([[0, 0]]), leaf([[0, 1]])
    total = F.cosine_similarity(zeros, mass) + F.kl_div(zeros, mass, reduction="sum")
    total.backward()
    assert total.item() == 0 and zeros.grad.isfinite().all() and mass.grad.isfinite().all()


def test_one_hot():
    classes = nbgrad.tensor([[2], [0]])
    assert F.one_hot(classes).tolist() == [[[0, 0, 1]], [[1, 0, 0]]]
    compiled = nbgrad.compile(lambda classes: F.one_hot(classes, 3), fullgraph=True)
    assert compiled(classes).tolist() == F.one_hot(classes).tolist()
    assert nbgrad.vmap(lambda c: F.one_hot(c, 3))(classes).tolist() == compiled(classes).tolist()
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        compiled(classes + 1)


def test_embedding_with_a_sparse_gradient():
    layer, picks = nn.Embedding(4, 2, padding_idx=1, sparse=True), nbgrad.tensor([[2, 0], [2, 1]])
    layer(picks).sum().backward()
    assert layer.weight.grad.is_sparse and repr(layer).endswith("sparse=True)")
    assert layer.weight.grad.to_dense().tolist() == [[1, 1], [0, 0], [2, 2], [0, 0]]
    weight = layer.weight.detach()
    _, tangent = nbgrad.func.jvp(lambda w: F.embedding(picks, w, sparse=True), (weight,), (weight,))
    assert_close(tangent, weight[picks])


def test_dropout2d_drops_whole_channels():
    layer, x = nn.Dropout2d(0.75), nbgrad.ones(40, 50, 2, 3)
    channels = values(layer(x)).reshape(2000, 6)
    assert (channels == channels[:, :1]).all() and set(channels.flat) == {0, 4}
    assert abs(channels.mean() - 1) < 0.15
    assert layer.eval()(x) is x
    with pytest.warns(UserWarning, match="3D"):
        F.dropout2d(x[0])


REFUSED = {
    "probability": (lambda x: F.binary_cross_entropy(x * 2, x), RuntimeError, "between 0 and 1"),
    "nan": (lambda x: F.binary_cross_entropy(x * math.nan, x), RuntimeError, "between 0 and 1"),
    "target": (lambda x: F.binary_cross_entropy_with_logits(x, x[0]), ValueError, "Target size"),
    "weight": (lambda x: F.binary_cross_entropy(x[0], x[0], x), RuntimeError, "weight of shape"),
    "delta": (lambda x: F.huber_loss(x, x, delta=0), RuntimeError, "positive delta"),
    "beta": (lambda x: F.smooth_l1_loss(x, x, beta=-1), RuntimeError, "beta"),
    "batchmean": (lambda x: F.l1_loss(x, x, reduction="batchmean"), ValueError, "batchmean"),
    "ranks": (lambda x: F.margin_ranking_loss(x, x, x[0]), RuntimeError, "target 1D"),
    "margin": (lambda x: nn.TripletMarginLoss(0), ValueError, "margin"),
    "odd": (lambda x: F.glu(x[:, :3]), RuntimeError, "even"),
    "slopes": (lambda x: F.prelu(x, x[:, 0]), RuntimeError, "6 channels"),
    "classes": (lambda x: F.one_hot(x), RuntimeError, "int64"),
    "negative": (lambda x: F.one_hot(nbgrad.tensor([-1])), RuntimeError, "non-negative"),
}


@cases("case", REFUSED)
def test_bad_arguments(case):
    call, error, message = case
    with pytest.raises(error, match=message):
        call(make(P))
