"""What `compile` takes, when it replays, and that it is never stale."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import io
import math
import random
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_close, assert_equal, cases, check_derivatives, double, leaf, make

import nbgrad
import nbgrad.nn.functional as F
from nbgrad import func, nn
from nbgrad.fusion import progress


def strict(function):
    return nbgrad.compile(function, fullgraph=True)


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    x: object
    scale: float = 2.0


def test_containers_and_keywords_go_in_and_out(traces):
    @strict
    def f(pair, batch, *, extra):
        total = pair.first + pair.second[0] * batch.scale + extra["y"]
        return {
            "sum": total,
            "nested": [Pair(total, None), Batch(batch.x * 2, 3), "text", total.shape],
        }

    for k in (1.0, 2.0):
        x = double([k, 0])
        result = f(Pair(x + 0, [x + 1]), Batch(x), extra={"y": x * 2})
        pair, batch, *rest = result["nested"]
        assert result["sum"].tolist() == [5 * k + 2, 2]
        assert (type(pair), pair.first is result["sum"], rest) == (Pair, True, ["text", (2,)])
        assert (batch.x.tolist(), batch.scale) == ([2 * k, 0], 3)
    assert len(traces) == 1


def test_results_share_memory_as_they_do_eagerly():
    @strict
    def f(x):
        y = x * 2
        return x, x[1:], y, y[:1], x * 2, nbgrad.tensor([1.0, 2.0], dtype=x.dtype)

    for _ in range(2):
        x = double([1, 2])
        same, view, y, part, twin, constant = f(x)
        assert same is x
        view.zero_(), part.zero_()
        assert (x.tolist(), y.tolist(), twin.tolist()) == ([1, 0], [0, 4], [2, 4])
        assert constant.tolist() == [1, 2]
        constant.zero_()


# Never stale.

OFFSET = 1.0


class Colour(enum.Enum):
    RED, BLUE = 1, 2


class Settings:
    shared = 1.0

    def __init__(self):
        self.deep = types.SimpleNamespace(scales=[1.0, 2.0], table={"k": 1.0}, colour=Colour.RED)
        self.array, self.tensor, self.layer1, self.names = np.ones(2), double([1, 1]), 1.0, {"a"}

    @property
    def twice(self):
        return 2 * self.deep.scales[1]

    def method(self, x, by=1.0):
        return x + by


class Slotted:
    __slots__ = ("value",)


@contextlib.contextmanager
def scaled(settings):
    yield settings.layer1


def set_global(settings):
    global OFFSET
    OFFSET += 1


def imported(x, settings):
    import test_compile

    return x + test_compile.OFFSET


STALENESS = {
    "global": (lambda x, s: x + OFFSET, set_global),
    "import": (imported, set_global),
    "attribute": (lambda x, s: x * s.layer1, lambda s: setattr(s, "layer1", 3.0)),
    "type of number": (lambda x, s: x.long() * s.layer1, lambda s: setattr(s, "layer1", 1)),
    "sign of zero": (lambda x, s: x / (s.layer1 * 0), lambda s: setattr(s, "layer1", -1.0)),
    "list item": (lambda x, s: x * sum(s.deep.scales), lambda s: s.deep.scales.append(4.0)),
    "dict item": (lambda x, s: x * s.deep.table["k"], lambda s: s.deep.table.update(k=5.0)),
    "new key": (lambda x, s: x * s.deep.table.get("j", 1), lambda s: s.deep.table.update(j=5)),
    "set": (lambda x, s: x * ("b" in s.names), lambda s: s.names.add("b")),
    "property": (lambda x, s: x * s.twice, lambda s: s.deep.scales.reverse()),
    "class attribute": (lambda x, s: x * s.shared, lambda s: setattr(type(s), "shared", 3.0)),
    "shadowed": (lambda x, s: x * s.shared, lambda s: setattr(s, "shared", 3.0)),
    "method": (lambda x, s: s.method(x), lambda s: setattr(type(s), "method", lambda s, x: -x)),
    "missing": (lambda x, s: x * getattr(s, "late", 1), lambda s: setattr(s, "late", 3)),
    "computed name": (lambda x, s: x * getattr(s, f"layer{1}"), lambda s: setattr(s, "layer1", 3)),
    "vars": (lambda x, s: x * len(vars(s)), lambda s: setattr(s, "more", 3)),
    "enum": (
        lambda x, s: x * s.deep.colour.value,
        lambda s: setattr(s.deep, "colour", Colour.BLUE),
    ),
    "array": (lambda x, s: x * float(np.sqrt(s.array).sum()), lambda s: s.array.fill(9)),
    "tensor values": (lambda x, s: x * s.tensor, lambda s: s.tensor.add_(1)),
    "other tensor": (lambda x, s: x * s.tensor, lambda s: setattr(s, "tensor", double([5, 6]))),
    "context": (lambda x, s: x * scaled(s).__enter__(), lambda s: setattr(s, "layer1", 3.0)),
    "default dtype": (
        lambda x, s: x.long() / 3,
        lambda s: nbgrad.set_default_dtype(nbgrad.float64),
    ),
}


@cases("case", STALENESS)
@pytest.mark.parametrize("by", ["closure", "argument"])
def test_a_change_takes_effect(case, by, traces):
    function, change = case
    settings, x = type("Settings", (Settings,), {})(), double([1, 2])
    if by == "closure":
        compiled = functools.partial(strict(lambda x: function(x, settings)), x)
    else:
        compiled = functools.partial(strict(function), x, settings)
    before = compiled()
    assert_equal(compiled(), function(x, settings))
    assert len(traces) == 1
    change(settings)
    after, expected = compiled(), function(x, settings)
    assert_equal(after, expected)
    assert after.dtype is expected.dtype
    assert (after.dtype, after.tolist()) != (before.dtype, before.tolist())


def test_cells_slots_and_defaults_take_effect():
    scale, box = 1.0, Slotted()
    box.value = 0.0

    def helper(x, shift=0.0):
        return x * scale + box.value + shift

    f, x = strict(lambda x: helper(x)), double(1)
    results = [f(x).item()]
    scale = 2.0
    results.append(f(x).item())
    box.value = 10.0
    results.append(f(x).item())
    helper.__defaults__ = (100.0,)
    assert [*results, f(x).item()] == [1, 2, 12, 112]


def test_new_but_alike_arguments_need_no_trace(traces):
    f, data = strict(lambda function, batch: function(batch.x)), nbgrad.arange(9.0)
    for start in range(3):
        assert f(lambda x: x + 1, Batch(data[start : start + 2])).tolist() == [start + 1, start + 2]
    assert len(traces) == 1


def test_a_module_follows_its_state(traces):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0), nn.LayerNorm(3))
    compiled, x = strict(model), nbgrad.randn(4, 3)
    changes = [
        compiled.eval,
        lambda: model[0].weight.data.mul_(2),
        lambda: setattr(model[0], "bias", nn.Parameter(nbgrad.randn(3))),
        lambda: model[2].register_forward_hook(lambda module, args, output: output * 3),
        lambda: model.append(nn.Tanh()),
        lambda: model[0].weight.requires_grad_(False),
        model.train,
    ]
    for change in [lambda: None, *changes]:
        change()
        for _ in range(2):
            assert_close(compiled(x), model(x))
    assert len(traces) <= 6
    with nbgrad.no_grad():
        assert not compiled(x).requires_grad
    assert list(compiled.state_dict()) == [f"_orig_mod.{name}" for name in model.state_dict()]
    assert_close(copy.deepcopy(compiled)(x), model(x))


def overlapping(data, start):
    return data[:3], data[start : start + 3]


@cases(
    "arguments",
    {
        "apart": lambda data: (data[:3].clone(), data[3:]),
        "same": lambda data: (data[:3],) * 2,
        "one storage": lambda data: overlapping(data, 3),
        "partly": lambda data: overlapping(data, 1),
        "detached": lambda data: (data[:3], data[2:5].data),
    },
)
def test_aliasing_may_change_between_calls(arguments):
    def bump(target, other):
        before = other * 1
        target.add_(100)
        return target - other + before

    compiled = strict(bump)
    compiled(nbgrad.zeros(3), nbgrad.zeros(3)), compiled(*overlapping(nbgrad.zeros(6), 2))
    for _ in range(2):
        ours, theirs = nbgrad.arange(6.0), nbgrad.arange(6.0)
        assert_equal(compiled(*arguments(ours)), bump(*arguments(theirs)))
        assert_equal(ours, theirs)


@pytest.mark.host
def test_memory_shared_through_numpy_is_noticed():
    compiled = nbgrad.compile(lambda a, b: (b * 1, a.add_(10), b * 1)[::2])
    compiled(nbgrad.zeros(2), nbgrad.zeros(2))
    array = np.zeros(3, np.float32)
    before, after = compiled(nbgrad.from_numpy(array[:2]), nbgrad.from_numpy(array[1:]))
    assert (before.tolist(), after.tolist()) == ([0, 0], [10, 0])


def test_a_view_of_the_storage_follows_the_offset():
    f, data = strict(lambda x: x.as_strided((2,), (1,), 0) + 0), nbgrad.arange(9.0)
    assert f(data[3:5]).tolist() == f(data[5:7]).tolist() == [0, 1]


def test_a_write_is_seen_by_autograd():
    x, w = double([1, 2]), leaf([1, 1])
    bump = strict(lambda x: x.add_(1))
    for _ in range(2):
        loss = (x * w).sum()
        bump(x)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


# What cannot be captured.


def effects(log):
    counter, source = types.SimpleNamespace(calls=0), iter(range(99))

    def count(x):
        counter.calls += 1
        return x * counter.calls

    def keep(x):
        counter.last = x * 2
        return counter.last + 1

    return {
        "branch": lambda x: x * 2 if (x + 1).sum() > 4 else -x,
        "item": lambda x: x * x.add_(1).sum().item(),
        "mask": lambda x: x[x > 1] * 2,
        "append": lambda x: log.append(x * 2) or x + len(log),
        "counter": count,
        "kept tensor": keep,
        "print": lambda x: print(x + 1, file=sys.stdout) or x,
        "random": lambda x: x * random.random(),
        "numpy random": lambda x: x * np.random.rand(),
        "iterator": lambda x: x * next(source),
        "clock": lambda x: x * (time.time() > 0),
        "seed": lambda x: nbgrad.manual_seed(1) and x + nbgrad.rand(2),
        "requires_grad": lambda x: x.requires_grad_() * 2,
    }


@pytest.mark.parametrize("name", effects([]))
def test_what_cannot_be_captured_runs_once_and_right(name, capsys):
    def outcome(wrap):
        random.seed(0), np.random.seed(0)
        log = []
        function = wrap(effects(log)[name])
        inputs = [double([k, 1]) for k in range(5)]
        results = [function(x) for x in inputs]
        return [each.tolist() for each in (*results, *inputs, *log)], capsys.readouterr().out

    assert outcome(nbgrad.compile) == outcome(lambda function: function)
    assert nbgrad.explain(effects([])[name])(double([1, 2])).reason


@pytest.mark.parametrize("name", effects([]))
def test_fullgraph_raises_at_the_line(name):
    function = effects([])[name]
    line = function.__code__.co_firstlineno + (name in ("counter", "kept tensor"))
    with pytest.raises(nbgrad.CaptureError, match=rf"test_compile.py:{line}\)"):
        strict(function)(double([1, 2]))


def test_code_that_does_not_run_is_no_obstacle():
    @strict
    def f(x, is_loud):
        if is_loud:
            print(random.random())
        return x * math.sqrt(4)

    assert f(double(1), False).item() == 2


def test_a_function_that_never_replays_is_seldom_traced(traces):
    f = nbgrad.compile(lambda x: x.sum().item())
    assert [f(double([k, 1])) for k in range(200)] == list(range(1, 201))
    assert len(traces) < 8


def test_an_exception_keeps_the_earlier_effects():
    def f(x):
        x.add_(1)
        raise KeyError("mine")

    x = double([0])
    with pytest.raises(KeyError, match="mine"):
        strict(f)(x)
    assert x.item() == 1
    assert (x + 1).item() == 2


@pytest.mark.parametrize("bad_first", [False, True])
def test_a_bad_index_raises_with_the_effects_of_eager_code(bad_first):
    @strict
    def f(table, index, before, after):
        before.add_(1)
        picked = table[index * 1]
        after.add_(1)
        return picked

    table, before, after = double([5, 6]), double(0), double(0)
    for index in [2, 1] if bad_first else [1, 2]:
        with pytest.raises(IndexError, match="index 2") if index == 2 else contextlib.nullcontext():
            assert f(table, nbgrad.tensor([index]), before, after).tolist() == [6]
    assert (before.item(), after.item()) == (2, 1)


def test_a_bad_index_can_be_caught_inside():
    @nbgrad.compile
    def f(table, index):
        try:
            return table[index]
        except IndexError:
            return table[:1] * 0

    assert [f(double([5, 6]), nbgrad.tensor([i])).item() for i in (1, 7, 0)] == [6, 0, 5]


def test_a_long_chain_of_indices():
    def walk(table, at):
        for _ in range(60):
            at = (table[at] + at) % len(table)
        return at

    table, at = nbgrad.randperm(11), nbgrad.arange(4)
    assert_equal(strict(walk)(table, at), walk(table, at))


# Differentiation.


def smooth(x, w):
    h = (x[:, None] - w).tanh().softmax(1)
    return (h * h).sum(0) * w, h.T[1:], x[1:]


def test_results_are_differentiable_in_every_way():
    check_derivatives(strict(smooth), [double([0.1, 0.5, -0.3]), double([0.2, -0.4])])


def test_backward_shares_no_more_than_eager_code_saves():
    f = strict(lambda x: (x[:, None] + x).sin().sum(1) + 1)
    for _ in range(2):
        w = leaf(np.arange(9.0))
        x = w * 1
        y = f(x)
        x.add_(1), y.mul_(2)
        y.sum().backward()
        assert_close(w.grad, 4 * (w[:, None] + w).cos().sum(1))


def test_what_backward_needs_may_not_be_overwritten():
    y = strict(lambda x: x.exp())(leaf([1.0]))
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.backward()


class Cube(nbgrad.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g * OFFSET


def energy(x):
    return (x.sin() * x.flip(0)).sum()


@cases(
    "transformed",
    {
        "grad": func.grad(energy),
        "jvp": lambda x: func.jvp(energy, (x,), (x * 2,))[1],
        "hessian": func.hessian(energy),
        "jacfwd": func.jacfwd(lambda x: x.cumsum(0).exp()),
        "vmap": lambda x: func.vmap(func.grad(energy))(x[:, None] * x),
        "function": func.grad(lambda x: Cube.apply(x).sum()),
        "nested": lambda x: strict(energy)(x) * 2,
    },
)
def test_transforms_inside(transformed, traces):
    compiled = strict(transformed)
    for x in (double([0.1, 0.2, 0.7]), double([1, 2, 3])):
        got = compiled(x)
        assert sum(tracer.replay is not None for tracer in traces) <= 2
        assert_close(got, transformed(x))


def test_transforms_outside():
    x = double([[0.1, 0.2], [0.3, 0.5]])
    assert_close(func.vmap(func.hessian(strict(energy)))(x), func.vmap(func.hessian(energy))(x))


def test_zero_tensors_are_kept_apart_and_cost_no_kernel():
    f, x = strict(lambda a, b: a * b + 1), double([math.inf])
    assert f(nbgrad.efficient_zeros(1, dtype=x.dtype), x).tolist() == [1]
    assert math.isnan(f(double([0]), x).item())
    assert not nbgrad.explain(lambda x: x.exp() * nbgrad.efficient_zeros(1))(x).kernels


OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1},
    "Adam": {"lr": 0.1, "amsgrad": True},
    **{name: {"lr": 0.1} for name in ("AdamW", "NAdam", "ASGD", "RMSprop", "Adagrad", "Adadelta")},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_whole_training_step(name, traces):
    def train(wrap):
        nbgrad.manual_seed(0)
        layers = (
            nn.Embedding(7, 4, padding_idx=0),
            nn.LayerNorm(4),
            nn.Dropout(0.2),
            nn.Linear(4, 3),
        )
        model = nn.Sequential(*layers).double()
        optimizer = getattr(nbgrad.optim, name)(model.parameters(), **OPTIMIZERS[name])

        @wrap
        def step(x, labels):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss

        losses = []
        for _ in range(5):
            losses.append(step(nbgrad.randint(7, (9,)), nbgrad.randint(3, (9,))))
            optimizer.param_groups[0]["lr"] *= 0.7
        state = [value for each in optimizer.state.values() for value in each.values()]
        return [*losses, *model.parameters(), *(p.grad for p in model.parameters()), *state]

    for got, expected in zip(train(strict), train(lambda step: step), strict=True):
        assert_close(got, expected)
    assert len(traces) <= 2  # the first makes the optimizer's state


def test_a_learning_rate_that_the_function_reads_is_not_stale():
    w = leaf([0.0])
    optimizer = nbgrad.optim.SGD([w], lr=1.0)
    step = strict(lambda: optimizer.step() or w.detach() * 0 + optimizer.param_groups[0]["lr"])
    for rate in (1.0, 0.5):
        optimizer.param_groups[0]["lr"], w.grad = rate, double([1])
        assert step().item() == rate
    assert w.item() == -1.5


def test_updates_by_hand():
    a, b = leaf([1.0]), leaf([1.0])

    @strict
    def step():
        (a * a + b * b).sum().backward()
        with nbgrad.no_grad():
            a.sub_(0.25 * a.grad)
        b.data = b.data - 0.25 * b.grad
        a.grad.zero_()
        b.grad = None

    for expected in (0.5, 0.25, 0.125):
        step()
        assert (a.item(), b.item(), a.grad.item(), b.grad) == (expected, expected, 0, None)


def test_a_cpu_parameter_beside_an_accelerator(accel, traces):
    scale = leaf(2.0, "cpu")
    optimizer = nbgrad.optim.SGD([scale], lr=0.1)

    @strict
    def step(x):
        optimizer.zero_grad()
        (scale * x.to(accel) + nbgrad.tensor([1, 2], device=accel)).sum().backward()
        optimizer.step()

    for _ in range(3):
        step(double([1, 2], "cpu"))
    assert (scale.item(), scale.grad.device.type, len(traces)) == (pytest.approx(1.1), "cpu", 1)


def test_random_numbers_follow_the_eager_stream():
    def draw(x):
        nbgrad.rand(1)
        return x + nbgrad.randn(4) + nbgrad.randperm(4) + nbgrad.rand(4, generator=own)

    outcomes, own = [], nbgrad.Generator()
    for function in (draw, strict(draw)):
        nbgrad.manual_seed(1), own.manual_seed(2)
        outcomes.append(nbgrad.stack([function(nbgrad.zeros(4)) for _ in range(3)]))
    assert_close(*outcomes)


def test_threads_may_share_a_function(device):
    f = strict(lambda x: (x[:, None] * x).exp().sum(1))

    def work(k):
        x = make(np.full(200, k / 100), device=device)
        return {round(f(x)[0].item() + (x - x).sum().item(), 9) for _ in range(30)}

    expected = [{round(200 * math.exp((k / 100) ** 2), 9)} for k in range(6)]
    assert list(ThreadPoolExecutor(6).map(work, range(6))) == expected


def test_options():
    f = nbgrad.compile(backend="aot_eager", mode="max-autotune", dynamic=True)(energy)
    assert (f.__name__, nbgrad.compile(energy, disable=True)) == ("energy", energy)
    for option in ({"backend": "tvm"}, {"mode": "fast"}, {"options": {"x": 1}}, {"dynamic": 2}):
        with pytest.raises((ValueError, RuntimeError, TypeError)):
            nbgrad.compile(energy, **option)


def test_a_debugger_gets_its_hook_back():
    def hook(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(hook)
    try:
        strict(energy)(double([1]))
        assert sys.gettrace() is hook
    finally:
        sys.settrace(before)


def test_progress_shows_on_a_terminal_only(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    for is_terminal in (False, True):
        stream = type("Stream", (io.StringIO,), {"isatty": lambda self, it=is_terminal: it})()
        monkeypatch.setattr(sys, "stderr", stream)
        strict(energy)(double([1]))
        assert ("compiling kernel 1" in stream.getvalue()) is is_terminal
