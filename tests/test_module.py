"""Backward hooks, customised state dicts, containers, and the rest of `nn.init` and `nn.utils`."""

import copy
import math
from collections import OrderedDict

import numpy as np
import pytest
from helpers import assert_close, assert_equal, cases, check_derivatives, double, leaf, values
from scipy import stats

import nbgrad
from nbgrad import nn


def listed(gradients):
    return [None if each is None else each.tolist() for each in gradients]


def backward_hook_log(lib):
    class Pair(lib.nn.Module):
        def forward(self, x, label, y, scale):
            return x * y * scale, label, x + y

    module, log = Pair(), []

    def after(module, grad_input, grad_output):
        log.append([listed(grad_input), listed(grad_output)])

    module.register_full_backward_hook(after)
    module.register_full_backward_hook(lambda m, i, o: (i[0] * 10, None, None), prepend=True)
    module.register_full_backward_pre_hook(lambda m, o: (o[0] + 1, *o[1:]))
    x = lib.tensor([1.0, 2.0], requires_grad=True)
    product, label, _ = module(x, "text", lib.tensor([3.0, 4.0]), scale=2)
    assert label == "text"
    (product.sum() + x.sum()).backward()
    return log, x.grad.tolist()


def test_backward_hooks():
    log = [[[[120, 160], None, None], [[2, 2], None, None]]]
    assert backward_hook_log(nbgrad) == (log, [121, 161])


def test_backward_hooks_match_torch(torch):
    assert backward_hook_log(nbgrad) == backward_hook_log(torch)


def test_backward_hook_of_a_first_layer():
    layer, log = nn.Linear(2, 1), []
    handle = layer.register_full_backward_hook(lambda m, i, o: log.append((i, listed(o))))
    layer(nbgrad.ones(2)).relu_().mul(0).backward()
    with nbgrad.no_grad():
        layer(nbgrad.ones(2))
    handle.remove()
    layer(nbgrad.ones(2)).backward()
    assert log == [((None,), [[0]])]


def test_backward_hooks_are_checked():
    module = nn.Tanh()
    module.register_full_backward_hook(lambda m, i, o: (*i, None))
    with pytest.raises(RuntimeError, match="invalid number of grad_input"):
        module(leaf(1.0)).backward()
    with pytest.raises(TypeError, match="callable"):
        module.register_full_backward_pre_hook(1)
    module = nn.Identity()
    module.register_full_backward_hook(print)
    with pytest.warns(UserWarning, match="returned a list"):
        module([1])


def test_backward_hooks_leave_derivatives_alone():
    module = nn.Tanh()
    module.register_full_backward_hook(lambda m, i, o: None)
    check_derivatives(module, [double([0.3, -0.8])])


def test_backward_hooks_in_a_compiled_step():
    module = nn.Tanh()

    @nbgrad.compile(fullgraph=True)
    def slope(x):
        x = x.detach().requires_grad_()
        return nbgrad.autograd.grad(module(x).sum(), x)[0]

    assert slope(nbgrad.zeros(2)).tolist() == [1, 1]
    module.register_full_backward_hook(lambda m, i, o: (-i[0],))
    assert slope(nbgrad.zeros(2)).tolist() == slope(nbgrad.zeros(2)).tolist() == [-1, -1]


def test_paths():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2, bias=False)))
    model[0].register_buffer("count", nbgrad.ones(1))
    assert model.get_parameter("0.0.weight") is model[0][0].weight
    assert model.get_buffer("0.count") is model[0].count
    for get, path in [(model.get_parameter, "0.count"), (model.get_parameter, "0.0.bias")]:
        with pytest.raises(AttributeError, match=path[-4:]):
            get(path)
    model.set_submodule("0.0", new := nn.ReLU(), strict=True)
    model.set_submodule("0.extra", new)
    assert list(model[0]) == [new, new]
    for path, strict in [("0.count", False), ("0.other", True), ("1.0", False)]:
        with pytest.raises(AttributeError, match="no submodule"):
            model.set_submodule(path, new, strict)


def test_to_empty_and_type(device):
    model = nn.Sequential(nn.Linear(2, 2, device="meta"))
    model.register_buffer("count", nbgrad.ones(1, dtype=nbgrad.int64, device="meta"))
    weight = model[0].weight
    assert model.to_empty(device=device, recurse=False) is model and weight.is_meta
    model.to_empty(device=device).type(nbgrad.float64)
    assert {(str(t.device), t.dtype) for t in (weight, model.count)} == {(device, nbgrad.float64)}


def test_conversion_calls_overrides_once():
    class Cached(nn.Sequential):
        cache = nbgrad.ones(1)

        def _apply(self, fn):
            self.cache = fn(self.cache)
            return super()._apply(fn)

    inner = Cached(nn.Linear(1, 1))
    nn.init.ones_(inner[0].weight)
    nn.Sequential(Cached(nn.Sequential(inner)))._apply(lambda tensor: tensor * 2)
    assert inner.cache.item() == inner[0].weight.item() == 2


def test_buffers_by_assignment():
    module = nn.Module()
    module.kept = nn.Buffer(nbgrad.ones(1))
    module.scratch = nn.Buffer(nbgrad.ones(1), persistent=False)
    module = copy.deepcopy(module)
    assert nbgrad.compile(lambda: module.kept.add_(1) * 2, fullgraph=True)().item() == 4
    assert list(module.state_dict()) == ["kept"] and module.double().scratch.dtype is nbgrad.float64


def customised_state(lib):
    class Layer(lib.nn.Linear):
        note = "first"

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

        def state_dict(self, *args, **kwargs):
            state = super().state_dict(*args, **kwargs)
            state[kwargs["prefix"] + "old_bias"] = state.pop(kwargs["prefix"] + "bias")
            return state

        def _load_from_state_dict(self, state_dict, prefix, *rest):
            state_dict[prefix + "bias"] = state_dict.pop(prefix + "old_bias") * 0 + 7
            super()._load_from_state_dict(state_dict, prefix, *rest)
            log.append(self.bias.tolist())

    log, model = [], lib.nn.Sequential(Layer(1, 1), lib.nn.Linear(1, 1))
    model[1].register_state_dict_pre_hook(lambda m, prefix, keep_vars: log.append(prefix))
    model[1].register_state_dict_post_hook(lambda m, d, prefix, _: d.__delitem__(prefix + "bias"))
    model[1].register_load_state_dict_pre_hook(lambda m, d, *rest: log.append(list(d)))
    model[1].register_load_state_dict_post_hook(lambda m, keys: keys.missing_keys.clear())
    state = model.state_dict()
    given = {**state, "0._extra_state": "second", "1.weight.more": 1, "2.weight": 1}
    keys = model.load_state_dict(given, strict=False)
    assert "0.old_bias" in given
    return list(state), log, model[0].note, keys.missing_keys, keys.unexpected_keys


def test_customised_state():
    assert customised_state(nbgrad) == (
        ["0.weight", "0._extra_state", "0.old_bias", "1.weight"],
        ["1.", [7], ["1.weight", "1.weight.more"]],
        "second",
        [],
        ["2.weight", "1.weight.more"],
    )


def test_customised_state_matches_torch(torch):
    assert customised_state(nbgrad) == customised_state(torch)


def containers(lib):
    nn = lib.nn
    modules = nn.ModuleDict({"z": nn.Linear(1, 2), "a": nn.ReLU(), "gone": nn.Tanh()})
    modules.update([("b", nn.Linear(2, 1))])
    del modules["gone"]
    items = nn.ParameterList([lib.ones(2, 3), "text"]).append(nn.Parameter(lib.ones(1)))
    table = nn.ParameterDict({"z": lib.ones(2), "a": lib.ones(3, 1), "n": 1})
    table.update(OrderedDict(y=lib.ones(1), x=lib.ones(1)))
    table.pop("y")
    repeated = 2 * nn.Sequential(nn.Linear(1, 1), nn.ReLU())
    return nn.ModuleList([modules, items, items[:1], table, table.copy() | table, repeated])


@pytest.mark.host
def test_containers_match_torch(torch):
    ours, theirs = containers(nbgrad), containers(torch)
    assert repr(ours) == repr(theirs) and list(ours.state_dict()) == list(theirs.state_dict())


def test_dict_containers():
    modules, _, _, table, *_ = copy.deepcopy(containers(nbgrad))
    assert list(modules) == list(modules.keys()) == ["z", "a", "b"] and "gone" not in modules
    assert modules["z"] is modules.z is next(iter(modules.values())) is dict(modules.items())["z"]
    assert list(table) == ["a", "n", "z", "x"] and type(table["a"]) is nn.Parameter
    assert table.get("y") is None and table.setdefault("n", 2) == 1 and table.popitem()[0] == "x"
    for container, value in [(modules, nn.ReLU()), (table, nbgrad.ones(1))]:
        for bad in ("keys", "training", "a.b"):
            with pytest.raises(KeyError, match=bad):
                container[bad] = value
        with pytest.raises(KeyError, match="training"):
            container["training"]
        assert len(container) == 3
        container.clear()
        assert not container and not container.state_dict()


def test_parameter_list():
    items = nn.ParameterList([nbgrad.ones(1), nbgrad.ones(2)])
    items[-1] = nbgrad.ones(3)
    items += [nbgrad.ones(4)]
    assert [len(each) for each in items] == [len(p) for p in items.parameters()] == [1, 3, 4]
    with pytest.raises(IndexError, match="3"):
        items[3]
    with pytest.raises(TypeError, match="iterable"):
        items.extend(nbgrad.ones(2))


def test_compile_follows_containers(traces):
    items, table = nn.ParameterList([nbgrad.ones(1)]), nn.ParameterDict({"a": nbgrad.ones(1)})
    modules = nn.ModuleDict({"f": nn.Identity()})
    total = nbgrad.compile(lambda: modules["f"](sum(items) + sum(table.values())), fullgraph=True)
    assert total().item() == 2
    items[0], table["a"] = nbgrad.full((1,), 2.0), nbgrad.full((1,), -9.0)
    assert total().item() == -7 and len(traces) == 1
    items.append(nbgrad.ones(1))
    assert total().item() == -6
    modules["f"] = nn.ReLU()
    assert total().item() == 0


@pytest.mark.parametrize(
    ("a", "b"), [(-3, 5), (0, 2), (1.5, 3), (5, math.inf), (-80, -79), (-math.inf, math.inf)]
)
def test_trunc_normal(a, b):
    p = nn.Parameter(nbgrad.empty(50, 100, dtype=nbgrad.float64))
    assert nn.init.trunc_normal_(p, 1, 2, a, b) is p and p.is_leaf
    law = stats.truncnorm((a - 1) / 2, (b - 1) / 2, 1, 2)
    assert stats.kstest(values(p).ravel(), law.cdf).pvalue > 0.01


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (4, 2, 2)], ids=str)
def test_orthogonal(shape):
    p = nn.Parameter(nbgrad.empty(shape, dtype=nbgrad.float64))
    matrix = values(nn.init.orthogonal_(p, gain=2)).reshape(shape[0], -1)
    assert_close(np.linalg.svd(matrix, compute_uv=False), np.full(min(matrix.shape), 2.0))
    assert {bool(nn.init.orthogonal_(p).view(-1)[0] > 0) for _ in range(20)} == {False, True}


def test_eye_dirac_and_sparse():
    assert_equal(nn.init.eye_(nn.Parameter(nbgrad.ones(2, 3))), np.eye(2, 3))
    weight = nn.init.dirac_(nn.Parameter(nbgrad.ones(6, 2, 3, 4)), groups=2)
    assert weight.nonzero().tolist() == [[0, 0, 1, 2], [1, 1, 1, 2], [3, 0, 1, 2], [4, 1, 1, 2]]
    zeros = values(nn.init.sparse_(nn.Parameter(nbgrad.ones(10, 40)), 0.25)) == 0
    assert (zeros.sum(0) == 3).all() and zeros.any(1).all()


FILLS = {
    "trunc_normal": nn.init.trunc_normal_,
    "orthogonal": nn.init.orthogonal_,
    "sparse": lambda tensor, **options: nn.init.sparse_(tensor, 0.5, **options),
}


@cases("fill", FILLS)
def test_init_takes_generators_and_tensors_without_values(fill):
    first, second = (fill(nbgrad.empty(3, 4), generator=nbgrad.Generator()) for _ in range(2))
    assert first.tolist() == second.tolist()
    for tensor in (nbgrad.empty(0, 3), nbgrad.empty(3, 0), nbgrad.empty(2, 2, device="meta")):
        assert fill(tensor) is tensor


def test_init_refuses():
    vector = nbgrad.ones(3)
    for fill in (nn.init.eye_, nn.init.dirac_, nn.init.orthogonal_, FILLS["sparse"]):
        with pytest.raises(ValueError, match="dimensions"):
            fill(vector)
    for options in ({"std": 0}, {"a": 3}, {"mean": math.nan}, {"a": math.inf, "b": math.inf}):
        with pytest.raises(ValueError, match="trunc_normal_"):
            nn.init.trunc_normal_(vector, **options)
    assert vector.tolist() == [1, 1, 1]


def test_parameters_as_a_vector():
    layer = nn.Linear(2, 2)
    nn.utils.vector_to_parameters(nbgrad.arange(6.0), layer.parameters())
    assert layer.weight.tolist() == [[0, 1], [2, 3]] and layer.bias.tolist() == [4, 5]
    with pytest.raises(RuntimeError, match="6 elements"):
        nn.utils.vector_to_parameters(nbgrad.ones(5), layer.parameters())
    vector = nn.utils.parameters_to_vector(layer.parameters())
    vector.square().sum().backward()
    assert vector.tolist() == [0, 1, 2, 3, 4, 5] and layer.bias.grad.tolist() == [8, 10]
