import copy
import itertools
import math
import pickle

import numpy as np
import pytest
from helpers import values
from numpy.testing import assert_allclose

import nbgrad
from nbgrad import nn
from nbgrad.nn import functional as F


def tensor(data, lib=nbgrad, **options):
    return lib.tensor(np.array(data), **options)


def tied_model(lib=nbgrad):
    nn = lib.nn
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2, bias=False))
    model[2].weight = model[0].weight
    model.register_buffer("count", lib.tensor([1]))
    model.register_buffer("scratch", lib.tensor([1.0]), persistent=False)
    return model


def doubled(module, args, output):
    return output * 2


def test_parameter_shares_its_data():
    data = tensor([1.0, 2.0])
    p = nn.Parameter(data)
    data[0] = 5.0
    assert p.tolist() == [5, 2] and p.requires_grad and not data.requires_grad
    assert type(p * 2) is type(p.detach()) is type(p[0]) is nbgrad.Tensor
    (p * p).sum().backward()
    assert p.grad.tolist() == [10, 4]


def test_registration():
    model = tied_model()
    assert [name for name, _ in model.named_parameters()] == ["0.weight", "0.bias"]
    assert list(model.state_dict()) == ["count", "0.weight", "0.bias", "2.weight"]
    assert [name for name, _ in model.named_modules()] == ["", "0", "1", "2"]
    with pytest.raises(TypeError, match="as parameter 'weight'"):
        model[0].weight = nbgrad.ones(2, 2)
    with pytest.raises(KeyError, match="already exists"):
        model.register_buffer("training", None)
    model[0].bias = None
    model.count = nn.Parameter(tensor(1.0))
    del model.scratch
    assert [name for name, _ in model.named_parameters()] == ["count", "0.weight"]
    assert not list(model.buffers()) and not hasattr(model, "scratch")


def test_assignment_before_init():
    with pytest.raises(AttributeError, match="before Module"):
        nn.Module.__new__(nn.Module).weight = nn.Parameter()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_ties_and_hooks(duplicate):
    model, x = tied_model(), nbgrad.ones(2)
    model.register_forward_hook(doubled)
    twin = duplicate(model)
    assert twin[0].weight is twin[2].weight is next(twin.parameters()) is not model[0].weight
    assert type(twin[0].weight) is nn.Parameter and twin(x).tolist() == model(x).tolist()


def test_loading_is_all_or_nothing():
    model, saved = tied_model(), tied_model().state_dict()
    before = model[0].weight.tolist()
    for bad, message in [
        ({**saved, "extra": 1}, 'Unexpected key.*"extra"'),
        ({"0.weight": saved["0.weight"]}, 'Missing key.*"0.bias"'),
        ({**saved, "2.weight": nbgrad.ones(2)}, "size mismatch for 2.weight"),
        ({**saved, "2.weight": 1.0}, "float"),
        ({**saved, "2.weight": nbgrad.empty(2, 2, device="meta")}, "2.weight"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(bad)
        assert model[0].weight.tolist() == before
    assert model.load_state_dict({"x": 1}, strict=False) == (list(saved), ["x"])
    assert repr(model.load_state_dict(saved)) == "<All keys matched successfully>"
    assert model[0].weight.tolist() == saved["0.weight"].tolist() != before


def test_loading_by_assignment():
    layer, saved = nn.Linear(2, 2, device="meta"), nn.Linear(2, 2).state_dict()
    layer.load_state_dict(saved, assign=True)
    assert layer.weight.data_ptr() == saved["weight"].data_ptr() and layer.weight.requires_grad


def test_conversion_keeps_parameters_and_integers():
    model = tied_model()
    weight = model[0].weight
    model(nbgrad.ones(2)).sum().backward()
    assert model.double() is model and model[2].weight is weight
    assert weight.dtype is weight.grad.dtype is model.scratch.dtype is nbgrad.float64
    model(tensor([1.0, 2.0])).sum().backward()
    model.to("meta", nbgrad.float32)
    assert weight.is_meta and weight.dtype is nbgrad.float32
    assert model.count.is_meta and model.count.dtype is nbgrad.int64
    with pytest.raises(TypeError, match="int64"):
        model.to(nbgrad.int64)


def test_modes_reach_every_child():
    model, seen = tied_model().eval().requires_grad_(False), []
    model.apply(seen.append)
    assert seen == [*model, model] and not any(module.training for module in seen)
    assert not model(nbgrad.ones(2)).requires_grad


def test_hooks():
    module = nn.Identity()
    module.register_forward_pre_hook(lambda module, args: args[0] + 1)
    handle = module.register_forward_hook(doubled)
    module.register_forward_hook(lambda m, a, k, out: out + 10, prepend=True, with_kwargs=True)
    assert module(1) == 24
    handle.remove()
    assert module(1) == 12
    seen = []
    module.register_forward_hook(lambda m, a, out: seen.append(out), always_call=True)
    with pytest.raises(TypeError):
        module("text")
    assert seen == [None]


@pytest.mark.parametrize("container", [lambda items: nn.Sequential(*items), nn.ModuleList])
def test_containers_act_as_lists(container):
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Sigmoid()
    items = container([a, b]).append(c)
    assert items[-1] is c and list(items[1:].append(a)) == [b, c, a]
    items.insert(0, c)
    assert items.pop(1) is a and list(items + items) == [c, b, c] * 2
    with pytest.raises(IndexError, match="3"):
        items[3]
    with pytest.raises(TypeError, match="int"):
        items.extend([a, 1])
    assert list(items) == [c, b, c]


def test_repr_matches_torch():
    torch = pytest.importorskip("torch")

    def build(nn):
        names = "ReLU ReLU6 LeakyReLU ELU SELU GELU SiLU Softplus LogSigmoid Hardtanh Tanh Softmax"
        plain = [getattr(nn, name)() for name in [*names.split(), "Flatten", "MSELoss"]]
        nested = nn.Sequential(nn.Linear(2, 3), nn.ELU(inplace=True), nn.LogSoftmax(1))
        return nn.Sequential(*plain, nn.ModuleList([nested, nested, nn.ModuleList()]))

    assert repr(build(nn)) == repr(build(torch.nn))


def test_linear():
    nbgrad.manual_seed(0)
    layer, x = nn.Linear(100, 20, dtype=nbgrad.float64), np.ones((2, 3, 100))
    weight, bias = (np.array(p.tolist()) for p in layer.parameters())
    assert 0.099 < abs(weight).max() <= 0.1 and 0.05 < abs(bias).max() <= 0.1
    assert_allclose(layer(tensor(x)).tolist(), x @ weight.T + bias)
    with pytest.raises(RuntimeError, match="bias"):
        F.linear(tensor(x[0, 0]), layer.weight, tensor([[1.0], [2.0]]))


@pytest.mark.parametrize(
    ("fill", "std"),
    [
        (nn.init.xavier_uniform_, (2 / 400) ** 0.5),
        (nn.init.xavier_normal_, (2 / 400) ** 0.5),
        (nn.init.kaiming_uniform_, (2 / 100) ** 0.5),
        (lambda p: nn.init.kaiming_normal_(p, 0, "fan_out", "tanh"), 5 / 3 / 300**0.5),
        (nn.init.ones_, 0),
    ],
)
def test_init(fill, std):
    nbgrad.manual_seed(0)
    p = nn.Parameter(nbgrad.empty(150, 50, 2, dtype=nbgrad.float64))
    assert fill(p) is p and p.is_leaf
    assert_allclose(np.std(p.tolist()), std, rtol=0.03)


def check_against_torch(function, *arrays):
    """Compare ``function(lib, *tensors)`` and its gradients."""
    torch = pytest.importorskip("torch")
    results = []
    for lib in (nbgrad, torch):
        inputs = [tensor(array, lib, requires_grad=True) for array in arrays]
        output = function(lib, *inputs)
        output.backward(tensor(np.random.default_rng(1).random(tuple(output.shape)), lib))
        results.append([values(each) for each in (output, *(x.grad for x in inputs))])
    for ours, theirs in zip(*results):
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-14, strict=True)


POINTS = [-30.0, -2.0, -1.0, 0.0, 0.5, 1.0, 6.0, 30.0]
WRITABLE = [("ReLU",), ("ReLU6",), ("LeakyReLU", 0.2), ("ELU", 0.5), ("SELU",), ("SiLU",)]
WRITABLE += [("Hardtanh", -2, 1)]
OTHERS = [("GELU",), ("GELU", "tanh"), ("Softplus", 2, 1), ("LogSigmoid",), ("Sigmoid",), ("Tanh",)]
OTHERS += [("Softmax", 0), ("LogSoftmax", -1)]


@pytest.mark.parametrize("layer", WRITABLE + OTHERS, ids=str)
def test_activation_matches_torch(layer):
    check_against_torch(lambda lib, x: getattr(lib.nn, layer[0])(*layer[1:])(x), POINTS)


@pytest.mark.parametrize("layer", WRITABLE, ids=str)
def test_activation_in_place(layer):
    def apply(lib, x):
        target = x.clone()
        assert getattr(lib.nn, layer[0])(*layer[1:], inplace=True)(target) is target
        return target

    check_against_torch(apply, POINTS)


@pytest.mark.parametrize("shape", [(3,), (4, 3), (2, 3, 2)], ids=str)
@pytest.mark.parametrize("kind", ["nll", "indices", "probabilities"])
def test_class_losses_match_torch(shape, kind):
    rng = np.random.default_rng(0)
    logits, mass, weight = rng.normal(size=shape), rng.random(shape), rng.random(3)
    classes = np.array(rng.integers(3, size=shape[:1] + shape[2:] if shape[1:] else ()))
    classes.flat[1:2] = -100
    for reduction, weighted, smoothing in itertools.product(
        ["mean", "sum", "none"], [False, True], [0.0] if kind == "nll" else [0.0, 0.2]
    ):
        options = {"reduction": reduction} | ({"label_smoothing": smoothing} if smoothing else {})

        def loss(lib, x, *soft, options=options, weighted=weighted):
            module = lib.nn.NLLLoss if kind == "nll" else lib.nn.CrossEntropyLoss
            criterion = module(tensor(weight, lib) if weighted else None, **options)
            return criterion(x, *(soft or [tensor(classes, lib)]))

        check_against_torch(loss, logits, *([mass] if kind == "probabilities" else []))


@pytest.mark.parametrize("target", [[0], [[1.0, 0.0, 0.0]]], ids=["index", "probabilities"])
def test_impossible_classes_add_nothing(target):
    logits = tensor([[0.0, -math.inf, 0.0]], requires_grad=True)
    loss = F.cross_entropy(logits, tensor(target))
    loss.backward()
    assert_allclose([loss.item(), *logits.grad[0].tolist()], [math.log(2), -0.5, 0, 0.5])


@pytest.mark.parametrize("target", [[], [-100, -100]], ids=["empty", "ignored"])
def test_no_targets(target):
    logits = tensor(np.ones((len(target), 3)), requires_grad=True)
    loss = F.cross_entropy(logits, tensor(target, dtype=nbgrad.int64), tensor([1.0, 2.0, 3.0]))
    loss.backward()
    assert math.isnan(loss.item()) and not np.any(values(logits.grad))


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        ([0, 3], {}, IndexError, "Target 3 is out of bounds"),
        ([-1, -100], {}, IndexError, "Target -1 is out of bounds"),
        ([0], {}, ValueError, r"batch_size \(2\)"),
        ([0.0, 1.0], {}, RuntimeError, "float64"),
        ([0, 1], {"reduction": "all"}, ValueError, "'all'"),
        ([0, 1], {"label_smoothing": 2}, RuntimeError, "label_smoothing"),
        ([0, 1], {"weight": [1.0]}, RuntimeError, "3 classes"),
    ],
)
def test_cross_entropy_refuses(target, options, error, message):
    options = {key: tensor(each) if key == "weight" else each for key, each in options.items()}
    with pytest.raises(error, match=message):
        F.cross_entropy(tensor(np.ones((2, 3))), tensor(target), **options)


def test_mse_loss():
    x, y = tensor([1.0, 4.0]), tensor([0.0, 1.0])
    assert nn.MSELoss()(x, y).item() == 5
    assert F.mse_loss(x, y, reduction="none").tolist() == [1, 9]
    assert F.mse_loss(x, y, weight=tensor([3.0, 1.0])).item() == 3
    with pytest.warns(UserWarning, match="reduction='sum'"):
        assert F.mse_loss(x, y, size_average=False).item() == 10
    with pytest.warns(UserWarning, match="target size"):
        F.mse_loss(x, y[:, None])


def value_and_gradients(lib, function, *arrays):
    leaves = [tensor(each, lib, requires_grad=True) for each in arrays]
    out = function(lib, *leaves)
    weights = np.cos(np.arange(out.numel())).reshape(out.shape)
    return [values(each) for each in (out, *lib.autograd.grad(out, leaves, tensor(weights, lib)))]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda lib, x: lib.nn.functional.layer_norm(x, (5,)), [(3, 5)]),
        (
            lambda lib, x, w, b: lib.nn.functional.layer_norm(x, (4, 5), w, b, eps=0.1),
            [(3, 4, 5), (4, 5), (4, 5)],
        ),
        (lambda lib, w: lib.nn.functional.embedding(lib.tensor([[0, 2], [2, 3]]), w), [(4, 3)]),
        (lambda lib, w: lib.nn.functional.embedding(lib.tensor([0, 2, 3]), w, -2), [(4, 3)]),
        (
            lambda lib, w: lib.nn.functional.embedding(
                lib.tensor([0, 2, 2]), w, scale_grad_by_freq=True
            ),
            [(4, 3)],
        ),
    ],
)
def test_layer_norm_and_embedding_match_torch(function, shapes, torch):
    arrays = [np.random.default_rng(seed).normal(size=shape) for seed, shape in enumerate(shapes)]
    ours, theirs = (value_and_gradients(lib, function, *arrays) for lib in (nbgrad, torch))
    for actual, expected in zip(ours, theirs, strict=True):
        assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)


def test_embedding_from_pretrained():
    layer = nn.Embedding.from_pretrained(nbgrad.ones(3, 2))
    assert (layer(nbgrad.tensor(1)).tolist(), layer.weight.requires_grad) == ([1, 1], False)


def test_dropout_keeps_the_mean_and_its_gradient_has_the_same_mask():
    nbgrad.manual_seed(0)
    x = nbgrad.ones(20_000, requires_grad=True)
    out = F.dropout(x, 0.75)
    out.sum().backward()
    assert set(out.tolist()) == {0, 4} and abs(out.mean().item() - 1) < 0.05
    assert x.grad.tolist() == out.tolist()
    assert nn.Dropout(0.75).eval()(x).tolist() == x.tolist()


@pytest.mark.parametrize(("order", "norm"), [(2, 13), (1, 19), (math.inf, 12)])
def test_clipping_scales_all_gradients_by_their_joint_norm(order, norm):
    a, b = nn.Parameter(tensor([0.0, 0.0])), nn.Parameter(tensor(0.0))
    a.grad, b.grad = tensor([3.0, -4.0]), tensor(12.0)
    assert nn.utils.clip_grad_norm_([a, b], 100, order).item() == norm and b.grad.item() == 12
    nn.utils.clip_grad_norm_([a, b], 1, order)
    assert_allclose([*a.grad.tolist(), b.grad.item()], np.array([3, -4, 12]) / norm, rtol=1e-6)
