"""Compiled functions follow the Python state around them, and trace no more than they must."""

import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import types
import weakref

import numpy as np
import pytest
from helpers import assert_close, assert_equal, cases, double, leaf

import nbgrad
from nbgrad import nn
from nbgrad.fusion.program import Program
from nbgrad.graph.modes import mode


def strict(function):
    return nbgrad.compile(function, fullgraph=True)


# Never stale.


def test_a_compiled_module_inside_follows_its_state():
    model = nbgrad.compile(nn.Dropout(1.0))
    f, x = nbgrad.compile(lambda x: model(x) + 1), double([1])
    assert f(x).item() == 1
    model.eval()
    assert f(x).item() == 2


def test_a_compiled_module_inside_is_captured():
    model, x = nbgrad.compile(nn.Linear(2, 2)), nbgrad.ones(2)
    assert_close(strict(lambda x: model(x))(x), model(x))


def test_a_learning_rate_that_is_set_and_put_back_inside():
    w = leaf([0.0])
    optimizer = nbgrad.optim.SGD([w], lr=1.0)
    w.grad = double([1])

    @nbgrad.compile
    def step():
        for rate in (10.0, 1.0):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()

    for expected in (-11, -22):
        step()
        assert w.item() == expected


@cases(
    "read",
    {
        "by a variable": lambda optimizer, group, key="lr": group[key],
        "copy": lambda optimizer, group: max(v for v in group.values() if type(v) is float),
        "state_dict": lambda optimizer, group: optimizer.state_dict(),
    },
)
def test_a_learning_rate_that_is_read_indirectly(read):
    w = leaf([0.0])
    optimizer = nbgrad.optim.SGD([w], lr=1.0)
    w.grad, group = double([1]), optimizer.param_groups[0]
    step = nbgrad.compile(lambda: optimizer.step() or read(optimizer, group))
    for group["lr"] in (1.0, 0.5):
        assert step() == read(optimizer, group)


@cases(
    "read",
    {
        "a literal": lambda config, name: getattr(config, "scale", 1),
        "a variable": lambda config, name: getattr(config, name),
        "a variable, with a string for a default": lambda config, name: getattr(config, name, "no"),
        "a sum": lambda config, name, end="ale": getattr(config, "sc" + end),
    },
)
def test_an_attribute_that_is_named_by_a_string(read):
    config, name = types.SimpleNamespace(), "".join(["sc", "ale"])
    f = nbgrad.compile(lambda x: x * read(config, name))
    for config.scale in (2, 3):
        assert f(double([1])).item() == config.scale


def features_and_loss(w):
    h = w * 2
    return h, (h * h).sum()


@pytest.mark.parametrize("how", ["grad", "retain_grad", "hook"])
def test_one_result_depends_on_another(how):
    w = leaf([1.0])
    h, loss = nbgrad.compile(features_and_loss)(w)
    if how == "grad":
        assert nbgrad.autograd.grad(loss, h)[0].item() == 4
    elif how == "retain_grad":
        h.retain_grad(), loss.backward()
        assert h.grad is not None and h.grad.item() == 4
    else:
        h.register_hook(lambda g: -g), loss.backward()
        assert w.grad.item() == -8


def test_separate_results_have_separate_backward_passes():
    a, b = leaf([1.0]), leaf([2.0])
    first, second = nbgrad.compile(lambda: ((a * a).sum(), (b * b).sum()))()
    first.backward()
    with nbgrad.no_grad():
        a.sub_(a.grad)
    second.backward()
    assert b.grad.item() == 4


@pytest.mark.parametrize("ending", ["item", "new state", "twice"])
def test_ctrl_c_while_compiling_leaves_tensors_usable(ending, monkeypatch):
    w = leaf([1.0])
    optimizer = (nbgrad.optim.Adam if ending == "new state" else nbgrad.optim.SGD)([w])

    def step():
        loss = (w * w).sum()
        loss.backward(), optimizer.step()
        return loss.item() if ending == "item" else None

    presses, build = [KeyboardInterrupt] * (1 + (ending == "twice")), Program.__init__

    def interrupted(*args):
        if presses and mode.recorder is None:
            raise presses.pop()
        build(*args)

    monkeypatch.setattr(Program, "__init__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        nbgrad.compile(step)()
    state = [value for each in optimizer.state.values() for value in each.values()]
    for tensor in filter(lambda each: each is not None, [w, w.grad, *state]):
        tensor.tolist()
    step()


def test_what_a_cache_holds_is_followed():
    @functools.cache
    def config():
        return {"scale": 1.0, "log": []}

    f = nbgrad.compile(lambda x: x * config()["scale"])
    f(double(1))
    config()["scale"] = 2.0
    assert f(double(1)).item() == 2


def test_a_cleared_cache_takes_effect():
    settings = {"scale": 1.0}
    scale = functools.cache(lambda: settings["scale"])
    f = nbgrad.compile(lambda x: x * scale())
    scale(), f(double(1))
    settings["scale"] = 2.0
    scale.cache_clear()
    assert f(double(1)).item() == 2


def test_the_methods_of_an_enum_are_followed():
    settings, log = {"scale": 1.0}, []

    class Kind(enum.Enum):
        A = 1

        def apply(self, x):
            log.append(self)
            return x * settings["scale"]

    f = nbgrad.compile(lambda x: Kind.A.apply(x))
    f(double(1))
    settings["scale"] = 2.0
    assert (f(double(1)).item(), len(log)) == (2, 2)


def test_the_value_of_an_enum_is_followed():
    preset = enum.Enum("Preset", {"SMALL": {"scale": 1.0}}).SMALL
    f = nbgrad.compile(lambda x: x * preset.value["scale"])
    f(double(1))
    preset.value["scale"] = 2.0
    assert f(double(1)).item() == 2


def test_an_attribute_of_a_function():
    def count(x):
        count.calls = getattr(count, "calls", 0) + 1
        return x * count.calls

    f = nbgrad.compile(count)
    assert [f(double(1)).item() for _ in range(3)] == [1, 2, 3]


def test_a_library_class_that_is_patched(monkeypatch):
    compiled = nbgrad.compile(nn.ReLU())
    compiled(double(1))
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: -x)
    assert compiled(double(1)).item() == -1


def test_a_method_added_to_tensor_is_followed(monkeypatch):
    settings = {"scale": 1.0}
    monkeypatch.setattr(nbgrad.Tensor, "scaled", lambda x: x * settings["scale"], raising=False)
    f = nbgrad.compile(lambda x: x.scaled())
    f(double(1))
    settings["scale"] = 2.0
    assert f(double(1)).item() == 2


def test_a_table_keyed_by_id():
    a, b = double(1), double(1)
    scales = {id(a): 1.0, id(b): 2.0}
    f = nbgrad.compile(lambda x: x * scales[id(x)])
    assert [f(a).item(), f(b).item()] == [1, 2]


@cases(
    "read",
    {
        "format": lambda x, s: "{s.scale}".format_map({"s": s}),
        "repr": lambda x, s: repr(s),
        "equality": lambda x, s: s == types.SimpleNamespace(**{"scale": 1.0}),
    },
)
def test_attributes_that_native_code_reads(read):
    settings, f = types.SimpleNamespace(scale=1.0), nbgrad.compile(read)
    f(None, settings)
    settings.scale = 2.0
    assert f(None, settings) == read(None, settings)


def test_an_attribute_that_a_tensor_gains():
    def scaled(x):
        try:
            return x * x.scale
        except AttributeError:
            return x * 1

    f, x = nbgrad.compile(scaled), double(1)
    f(x)
    x.scale = 2.0
    assert f(x).item() == 2


def test_a_replay_that_fails_draws_no_random_numbers():
    def pick(table, index):
        return nbgrad.rand(1) + table[index]

    def after(function):
        nbgrad.manual_seed(0)
        function(double([1]), nbgrad.tensor([0]))
        with pytest.raises(IndexError):
            function(double([1]), nbgrad.tensor([9]))
        return nbgrad.rand(2)

    assert_equal(after(nbgrad.compile(pick)), after(pick))


def test_fullgraph_raises_through_a_handler():
    @strict
    def f(x):
        try:
            scale = x.item()
        except RuntimeError:
            scale = 0
        return x * scale

    with pytest.raises(nbgrad.CaptureError):
        f(double(2))


def test_a_copy_of_a_module_with_a_compiled_forward_uses_its_own_weights():
    model = nn.Linear(1, 1, bias=False)
    model.forward = nbgrad.compile(model.forward)
    twin = copy.deepcopy(model)
    twin.weight.data.zero_()
    assert twin(nbgrad.ones(1)).item() == 0


def test_explain_keeps_a_decorator_outside_compile():
    w = leaf([1.0])
    nbgrad.explain(nbgrad.no_grad()(nbgrad.compile(lambda: w.mul_(2))))()
    assert w.item() == 2


@pytest.mark.host
def test_a_trace_lets_its_inputs_go_without_the_collector():
    array = np.ones(3)
    reference, f = weakref.ref(array), nbgrad.compile(lambda x: x * 2)
    gc.disable()
    try:
        f(nbgrad.from_numpy(array))
        del array
        assert reference() is None
    finally:
        gc.enable()


# No needless trace, and no needless eager call.


def test_a_counter_that_shares_a_name_with_a_method(traces):
    w = leaf([1.0])
    trainer = types.SimpleNamespace(optimizer=nbgrad.optim.SGD([w]), step=0)
    train, w.grad = strict(lambda: trainer.optimizer.step()), double([1])
    for trainer.step in range(5):
        train()
    assert len(traces) == 1


@cases(
    "settings",
    {
        "NumPy's float": lambda k: {"lr": 0.1 * np.cos(k / 9)},
        "betas": lambda k: {"betas": (0.9 - k / 100, 0.99)},
    },
)
def test_a_schedule_needs_no_trace(settings, traces):
    w = leaf([1.0])
    optimizer, w.grad = nbgrad.optim.Adam([w]), double([1])
    step = strict(lambda: optimizer.step())
    for k in range(6):
        optimizer.param_groups[0].update(settings(k))
        step()
    assert len(traces) <= 2


def test_dataclasses_replace():
    state = dataclasses.make_dataclass("State", ["x", "dt"], frozen=True)(double(1), 0.5)
    assert strict(lambda s: dataclasses.replace(s, x=s.x + s.dt))(state).x.item() == 1.5


def test_a_cached_tensor_is_captured_once_it_is_made(traces):
    mask = functools.cache(lambda n: nbgrad.ones(n))
    mask(2)
    strict(lambda x: x * mask(2))(nbgrad.ones(2))


def test_a_cached_property_is_captured_once_it_is_made():
    class Grid:
        @functools.cached_property
        def weights(self):
            return nbgrad.ones(2)

    grid = Grid()
    assert_equal(grid.weights, strict(lambda x: x * grid.weights)(nbgrad.ones(2)))


def test_a_context_manager_as_a_decorator():
    @contextlib.contextmanager
    def nothing():
        yield

    strict(nothing()(lambda x: x * 2))(double(1))


def test_an_index_that_is_counted_up_first():
    table, at = double([5, 6, 7]), nbgrad.tensor([0])
    assert strict(lambda: table[at.add_(1)])().item() == 6
