import collections
import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbgrad
from nbgrad import optim

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "betas": (0.5, 0.3), "weight_decay": 0.1, "maximize": True}),
    ("AdamW", {"weight_decay": 0.1}),
    ("NAdam", {"weight_decay": 0.1}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "momentum_decay": 0.1}),
    ("ASGD", {"t0": 1, "lambd": 0.1, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "alpha": 0.8}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("Adadelta", {"rho": 0.5, "maximize": True}),
    ("LBFGS", {"max_iter": 4, "history_size": 2}),
    ("LBFGS", {"max_iter": 4, "line_search_fn": "strong_wolfe"}),
]
each_optimizer = pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=str)


def leaf(data=(1.0, 2.0), lib=nbgrad, **options):
    return lib.tensor(np.array(data), requires_grad=True, **options)


def train(optimizer, steps=1, loss_of=lambda p: (p.abs() ** 4).sum()):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(optimizer.param_groups[0]["params"][0])
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return optimizer


def state_of(optimizer):
    return optimizer.state_dict()["state"].get(0, {})


@each_optimizer
@pytest.mark.parametrize("data", [[0.5, -1.5], [0.5 + 1j, -0.2j]], ids=["real", "complex"])
def test_steps_and_state_match_torch(name, settings, data):
    torch = pytest.importorskip("torch")
    p, q = leaf(data), leaf(data, torch)
    ours = train(getattr(optim, name)([p], lr=0.05, **settings), 5)
    theirs = train(getattr(torch.optim, name)([q], lr=0.05, **settings), 5)
    assert_allclose(p.tolist(), q.tolist(), rtol=1e-7, atol=1e-12)
    assert_allclose(p.grad.tolist(), q.grad.tolist(), rtol=1e-6, atol=1e-12)
    assert repr(ours) == repr(theirs)
    assert state_of(ours).keys() == state_of(theirs).keys()
    for key, value in state_of(ours).items():
        if isinstance(value, nbgrad.Tensor):
            assert str(value.dtype) == str(state_of(theirs)[key].dtype)
            assert_allclose(value.tolist(), state_of(theirs)[key].tolist(), rtol=1e-6, atol=1e-12)


@each_optimizer
@pytest.mark.parametrize("data", [[0.5, -1.5], 0.5], ids=["vector", "0-dim"])
def test_resuming_continues_the_run(name, settings, data):
    p = leaf(data)
    first = train(getattr(optim, name)([p], lr=0.05, **settings), 2)
    q = leaf(p.tolist())
    second = getattr(optim, name)([q])
    second.load_state_dict(first.state_dict())
    train(second, 2)  # would spoil the first's state if it shared any
    train(first, 2)
    assert p.tolist() == q.tolist() != data


def test_momentum_by_hand():
    p, unused = leaf(), leaf()
    optimizer = optim.SGD([p, unused], lr=0.5, momentum=0.5)
    p.grad = nbgrad.ones_like(p)
    assert optimizer.step(lambda: "loss") == "loss"
    optimizer.step()
    assert p.tolist() == [-0.25, 0.75] and p.grad.tolist() == [1, 1]
    assert unused.tolist() == [1, 2] and len(optimizer.state) == 1
    optimizer.zero_grad(set_to_none=False)
    assert p.grad.tolist() == [0, 0] and unused.grad is None


def test_groups_have_their_own_settings():
    p, q = leaf(), leaf()
    optimizer = optim.Adam([{"params": p, "lr": nbgrad.tensor(0.5)}], lr=0.25)
    optimizer.add_param_group({"params": [q]})
    p.grad, q.grad = nbgrad.ones_like(p), nbgrad.ones_like(q)
    optimizer.step()
    assert_allclose([p.tolist(), q.tolist()], [[0.5, 1.5], [0.75, 1.75]])
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [q]})
    assert [group["params"] for group in optimizer.state_dict()["param_groups"]] == [[0], [1]]


def test_named_parameters():
    optimizer = optim.SGD([("weight", leaf())])
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["weight"]
    with pytest.raises(ValueError, match="names"):
        optimizer.add_param_group({"params": [leaf()]})


def rosenbrock(p):
    return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2


def test_lbfgs_solves_rosenbrock():
    p = leaf([-1.2, 1.0])
    train(optim.LBFGS([p], max_iter=100, line_search_fn="strong_wolfe"), 1, rosenbrock)
    assert_allclose(p.tolist(), [1, 1], atol=1e-4)


@pytest.mark.parametrize("lr", [0.01, 1, 30])
@pytest.mark.parametrize("max_iter", [2, 15])
def test_line_search_matches_torch(lr, max_iter):
    torch = pytest.importorskip("torch")
    results = []
    for lib in (nbgrad, torch):
        p = leaf([-1.2, 1.0], lib)
        optimizer = lib.optim.LBFGS([p], lr, max_iter, line_search_fn="strong_wolfe")
        results.append([state_of(train(optimizer, 2, rosenbrock))["func_evals"], *p.tolist()])
    assert_allclose(*results, rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda p: optim.SGD(p), TypeError, "iterable"),
        (lambda p: optim.SGD({p}), TypeError, "ordered"),
        (lambda p: optim.SGD([]), ValueError, "empty"),
        (lambda p: optim.SGD([1.0]), TypeError, "float"),
        (lambda p: optim.SGD([p * 2]), ValueError, "non-leaf"),
        (lambda p: optim.SGD([p], lr=-1), ValueError, "learning rate: -1"),
        (lambda p: optim.SGD([p], nesterov=True), ValueError, "Nesterov"),
        (lambda p: optim.SGD([p], differentiable=True), NotImplementedError, "differentiable"),
        (lambda p: optim.Adam([p], betas=(0.9, 1.0)), ValueError, "index 1: 1.0"),
        (lambda p: optim.Adam([p], fused=True, foreach=True), RuntimeError, "together"),
        (lambda p: optim.Adadelta([p], rho=2), ValueError, "rho value: 2"),
        (lambda p: optim.LBFGS([{"params": p}, {"params": leaf()}]), ValueError, "one parameter"),
        (lambda p: train(optim.LBFGS([p], line_search_fn="exact")), RuntimeError, "exact"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build(leaf())


def test_loading_places_buffers_and_leaves_scalars():
    saved = train(optim.NAdam([leaf()])).state_dict()
    pair = collections.namedtuple("pair", "counts norm")(
        nbgrad.tensor([1, 2]), leaf(1.0, device="cpu")
    )
    saved["state"][0].update(step=3, extra={"pair": pair, "phase": "warmup"})
    optimizer = optim.NAdam([leaf(dtype=nbgrad.float16, device="meta")])
    optimizer.load_state_dict(saved)
    state = state_of(optimizer)
    counts, norm = state["extra"]["pair"].counts, state["extra"]["pair"].norm
    assert [
        (str(t.device), t.dtype.name)
        for t in (state["exp_avg"], state["step"], state["mu_product"], counts, norm)
    ] == [
        ("meta", "float16"),
        ("cpu", "float32"),
        ("cpu", "float32"),
        ("meta", "int64"),
        ("cpu", "float64"),
    ]
    assert state["extra"]["phase"] == "warmup" and saved["state"][0]["step"] == 3
    saved["param_groups"][0]["capturable"] = True
    optimizer.load_state_dict(saved)
    assert state_of(optimizer)["step"].is_meta and state_of(optimizer)["mu_product"].is_meta


def test_loading_other_groups_changes_nothing():
    saved = train(optim.Adam([leaf()])).state_dict()
    for params in ([leaf(), leaf()], [{"params": leaf()}, {"params": leaf()}]):
        optimizer = optim.Adam(params, lr=0.5)
        with pytest.raises(ValueError, match="sizes"):
            optimizer.load_state_dict(saved)
        assert not optimizer.state and optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(duplicate):
    optimizer = train(optim.Adam([leaf()]))
    twin = train(duplicate(optimizer))
    assert (state_of(optimizer)["step"].item(), state_of(twin)["step"].item()) == (1, 2)


def test_a_numpy_bool_as_a_setting():
    w = nbgrad.zeros(1, requires_grad=True)
    w.grad = nbgrad.ones(1)
    nbgrad.optim.SGD([w], lr=1.0, maximize=np.True_).step()
    assert w.item() == 1
