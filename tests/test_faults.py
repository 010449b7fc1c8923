"""Ctrl-C, hooks that raise and allocations that fail: nothing is lost, and all works afterwards."""

import itertools
import signal
import sys

import pytest
from helpers import cases
from interrupts import settings, sweep

import nbgrad
from nbgrad.backends.cpu import blas, memory
from nbgrad.core import critical
from nbgrad.graph.plans import clear_plans

pytestmark = pytest.mark.host
TOO_MANY = 2**57  # elements, for any address space


@pytest.fixture(params=[25, pytest.param(1000, marks=pytest.mark.slow)])
def points(request):
    return request.param


def lent_bytes():
    memory._pool.empty()
    return memory._pool.lent_bytes


def leaf(*values):
    return nbgrad.tensor(values, requires_grad=True)


class Double(nbgrad.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, g: g * 2)


def test_ctrl_c_while_plans_are_made(points):
    def prepare():
        def call():
            x = leaf(0.0, 0.0)
            (x.softmax(0) * weights).sum().backward()
            assert x.grad.tolist() == [-0.5, 0.5]

        weights = nbgrad.tensor([1.0, 3.0])
        clear_plans()
        return call, call

    sweep(prepare, 2 * points)


def test_ctrl_c_in_a_backward_pass(points):
    def prepare():
        def check():
            assert all(each.grad is None or each.grad.tolist() == [2.0, 4.0] for each in (x, y))
            x.grad = y.grad = None
            loss.backward()
            assert x.grad.tolist() == y.grad.tolist() == [2.0, 4.0]

        x, y = leaf(1.0, 2.0), leaf(1.0, 2.0)
        product = Double.apply(x * y)
        product.register_hook(lambda g: g * 1)
        loss = product[0] + product[1:].sum()
        return lambda: loss.backward(retain_graph=True), check

    sweep(prepare, 8 * points)


@cases(
    "transform",
    {
        "Function": Double.apply,
        "grad": nbgrad.func.grad(lambda x: (x * x).sum()),
        "jvp": lambda x: nbgrad.func.jvp(lambda y: y * 2, (x,), (x,))[1],
        "vmap": nbgrad.vmap(lambda x: x * 2),
    },
)
def test_ctrl_c_in_a_transform(transform, points):
    def call():
        assert transform(x).tolist() == [2.0, 4.0]

    x = leaf(1.0, 2.0)
    sweep(lambda: (call, call), 8 * points)


@pytest.mark.parametrize("earlier", [0, 1])
def test_ctrl_c_leaves_each_parameter_wholly_stepped_or_not(earlier, points):
    def prepare():
        def check():
            for param in params:
                held = optimizer.state[param].get("momentum_buffer")
                found = param.item(), None if held is None else held.item()
                assert found in [(0.0, None), (-1.0, 1.0), (-2.25, 1.25)][earlier : earlier + 2]

        params = [leaf(0.0), leaf(0.0)]
        optimizer = nbgrad.optim.SGD(params, lr=1, momentum=0.75, dampening=0.5)
        for param in params:
            param.grad = nbgrad.ones(1)
        for _ in range(earlier):
            optimizer.step()
        return optimizer.step, check

    sweep(prepare, 8 * points)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_write_that_ctrl_c_follows_is_still_counted(is_compiled):
    def prepare():
        def check():
            assert x.item() == 1 or x._version > 0

        x = nbgrad.ones(1)
        return lambda: write(x), check

    write = nbgrad.compile(lambda x: x.mul_(2), disable=not is_compiled)
    sweep(prepare, 1000)


@pytest.mark.parametrize("ending", ["replay", "item", "new state"])
def test_ctrl_c_in_a_trace(ending, points):
    def prepare():
        def step():
            optimizer.zero_grad()
            loss = (w * w).sum()
            loss.backward()
            optimizer.step()
            return loss.item() if ending == "item" else loss

        def check():
            held = optimizer.state[w].get("momentum_buffer")
            before = w.item(), 0.0 if held is None else held.item()
            assert before in ([(4.0, 0.0), (2.0, 8.0)] if is_new else [(2.0, 8.0), (0.0, 8.0)])
            assert w.grad is None or w.grad.item() in (8.0, 4.0)
            compiled()
            assert w.item() == before[0] / 2 - before[1] / 8

        w, compiled = leaf(4.0), nbgrad.compile(step)
        optimizer = nbgrad.optim.SGD([w], lr=0.25, momentum=0.5)
        if not (is_new := ending == "new state"):
            step()
        return compiled, check

    sweep(prepare, points)


def test_ctrl_c_while_a_users_kernel_is_lowered(points):
    def prepare():
        @nbgrad.guvectorize("(n)->()")
        def squares(x, out):
            out[0] = 0.0
            for each in x:
                out[0] += each * each

        def call():
            x = leaf(1.0, 2.0)
            squares(x).backward()
            assert x.grad.tolist() == [2.0, 4.0]

        return call, call

    sweep(prepare, points // 2)


def test_ctrl_c_while_a_kernel_is_compiled(monkeypatch, tmp_path, points):
    def prepare():
        def call():
            assert scaled(x).tolist() == [factor]

        factor = next(factors)
        scaled = nbgrad.vectorize(lambda x: x * factor)
        return call, call

    x, factors = nbgrad.ones(1), itertools.count(1000.0 + 1000 * points)
    monkeypatch.setenv("NBGRAD_CACHE_DIR", str(tmp_path))
    sweep(prepare, points // 10 + 4)
    assert not list(tmp_path.glob("*.tmp"))


def test_ctrl_c_leaves_blas_its_threads():
    def call():
        assert (z @ z)[0, 0].item() == 64

    def check():
        assert not blas.single_threaded.users
        assert {each.get_num_threads() for each in blas.controllers()} <= {2}
        call()

    import threadpoolctl

    z = nbgrad.ones(64, 64, dtype=nbgrad.complex128)
    blas.controllers()
    with threadpoolctl.threadpool_limits(2, "blas"):
        sweep(lambda: (call, check), 1000)


@pytest.mark.skipif(sys.platform != "linux", reason="uses a timer of processor time")
@cases("function", {"fft": lambda x: nbgrad.fft.rfft(x[-8:]), "scan": lambda x: x.cumsum(0)})
def test_a_signal_during_a_replay_is_raised(function):
    """Python code runs inside the native call: for a transform, and to free scratch memory."""
    compiled, x = nbgrad.compile(lambda x: function(x.cumsum(0))[1] * 2), nbgrad.ones(2**20)
    expected, lent = compiled(x).item(), lent_bytes()
    handler = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_PROF, 0.0005)
                for _ in range(500):
                    assert compiled(x).item() == expected
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    assert compiled(x).item() == expected and lent_bytes() <= lent


def test_ctrl_c_waits_unless_it_is_pressed_again_much_later(monkeypatch):
    @critical.uninterrupted
    def section():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
            seen.append("went on")

    seen = []
    handler = signal.signal(signal.SIGINT, lambda *_: seen.append("handled"))
    try:
        section()
        monkeypatch.setattr(critical, "PATIENCE", -1)
        section()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert seen == ["went on", "went on", "handled", "went on", "handled", "went on"]


@pytest.mark.parametrize("is_compiled", [False, True])
@cases(
    "register",
    {
        "gradient": lambda layer: layer.weight.register_hook,
        "accumulation": lambda layer: layer.weight.register_post_accumulate_grad_hook,
        "before forward": lambda layer: layer.register_forward_pre_hook,
        "after forward": lambda layer: layer.register_forward_hook,
        "before backward": lambda layer: layer.register_full_backward_pre_hook,
        "after backward": lambda layer: layer.register_full_backward_hook,
    },
)
def test_a_hook_that_raises(register, is_compiled):
    def step():
        optimizer.zero_grad()
        (layer(x) * 2).sum().backward()
        optimizer.step()

    def fail(*arguments):
        raise LookupError("from the hook")

    layer, x, before = nbgrad.nn.Linear(1, 1, bias=False), leaf(3.0), settings()
    nbgrad.nn.init.ones_(layer.weight)
    optimizer = nbgrad.optim.SGD(layer.parameters(), lr=1)
    run = nbgrad.compile(step, disable=not is_compiled)
    with register(layer)(fail), pytest.raises(LookupError, match="from the hook"):
        run()
    assert settings() == before and layer.weight.item() == 1
    assert layer.weight.grad is None or layer.weight.grad.item() == 6
    run(), run()
    assert layer.weight.item() == -11


@cases(
    "allocate",
    {
        "empty": lambda x: nbgrad.empty(TOO_MANY),
        "map": lambda x: x.expand(TOO_MANY) * 2,
        "fused": lambda x: x.expand(2, TOO_MANY // 2).softmax(0),
        "compiled": nbgrad.compile(lambda x: x.expand(TOO_MANY) * 2),
        "kernel": lambda x: nbgrad.vectorize(lambda x: x * 2)(x.expand(TOO_MANY)),
        "resize_": lambda x: x.resize_(TOO_MANY),
    },
)
def test_an_allocation_that_fails(allocate):
    x, before, lent = nbgrad.ones(1), settings(), lent_bytes()
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        allocate(x)
    assert settings() == before and lent_bytes() <= lent and (x * 2).tolist() == [2.0]


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_compiled_step_without_the_memory_can_be_tried_with_less(earlier):
    @nbgrad.compile
    def step(size):
        optimizer.zero_grad()
        (w * w).sum().backward()
        optimizer.step()
        kept.append(w.detach().expand(size) * 2)

    w, kept, before = leaf(4.0), [], settings()
    optimizer = nbgrad.optim.SGD([w], lr=0.25, momentum=0.5)
    for _ in range(earlier):
        step(2)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        step(TOO_MANY)
    assert settings() == before and w.item() == [4, 2][earlier] and w.grad is None
    with pytest.raises(NotImplementedError, match="meta"):
        kept[-1][:1].tolist()
    step(2)
    assert w.item() == [2, 0][earlier]


def test_a_first_step_without_the_memory_leaves_no_state(monkeypatch):
    def obtain(size):
        if next(calls):  # there is room for one of the two averages
            raise MemoryError
        return memory._map(size)

    w = nbgrad.zeros(memory.POOLED_FROM, requires_grad=True)
    w.grad, calls = nbgrad.ones_like(w), itertools.count()
    optimizer = nbgrad.optim.Adam([w], lr=1)
    memory._pool.empty()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="can't allocate"):
        patch.setattr(memory._pool, "obtain", obtain)
        optimizer.step()
    assert not optimizer.state[w] and not w.any()
    optimizer.step()
    assert optimizer.state[w]["step"] == 1 and w[-1].item() == pytest.approx(-1)
