"""The reverse-mode engine: its options, its refusals, and the life of a graph."""

import gc
import threading
import weakref

import numpy as np
import pytest
from helpers import INF, assert_close, cases, check_derivatives, double, leaf, make, transposed

import nbgrad
from nbgrad.autograd import grad
from nbgrad.backends import launch
from nbgrad.graph import plans


def test_gradients_accumulate_over_paths_and_calls():
    x = leaf([1.0, 2.0])
    y = x * x
    (y * x + y).sum().backward()
    assert x.grad.tolist() == [5, 16]
    kept = x.grad
    x.sum().backward()
    assert x.grad is kept and kept.tolist() == [6, 17]


def test_history_attributes():
    x = leaf([1.0])
    y = x * 2
    assert (x.is_leaf, x.grad_fn, x.requires_grad) == (True, None, True)
    assert (y.is_leaf, y.requires_grad) == (False, True) and y.grad_fn is not None
    for untracked in (y.detach(), y.data, y > 0, y.long(), y.argmax(), y.detach_()):
        assert untracked.is_leaf and not untracked.requires_grad


def test_second_backward_needs_retain_graph():
    x = leaf(0.0)
    y = x.exp()
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
    assert x.grad == 2


def test_derivatives_of_any_order():
    x = leaf(2.0)
    y, found = x**5, []
    for _ in range(5):
        (y,) = grad(y, x, create_graph=True)
        found.append(y.item())
    assert found == [80, 160, 240, 240, 120]
    check_derivatives(
        lambda a, b: (a @ b).tanh().softmax(0), [double([[0.1, 0.7], [-0.4, 0.2]])] * 2, order=3
    )


def test_create_graph_decides_whether_a_gradient_has_history():
    x = leaf(3.0)
    assert not grad(x * x, x)[0].requires_grad
    (x * x).backward(create_graph=True)
    (x * x * x).backward(create_graph=True)
    assert grad(x.grad, x)[0] == 2 + 18


def test_retain_grad_follows_in_place_writes():
    x = leaf([1.0, 2.0])
    y = x * 2
    assert not y.retains_grad
    y.retain_grad()
    y.mul_(3)
    (y * 5).sum().backward()
    assert y.retains_grad and y.grad.tolist() == [5, 5] and x.grad.tolist() == [30, 30]


def test_hooks_run_in_order_on_the_total_gradient():
    x, seen = leaf([1.0]), []
    y = x * 2
    y.register_hook(lambda g: g + 1)
    y.register_hook(lambda g: seen.append(g.item()))
    y.register_hook(lambda g: g * 100).remove()
    x.register_hook(lambda g: g * 10)
    x.register_post_accumulate_grad_hook(lambda tensor: seen.append(tensor.grad.item()))
    (y * 3 + y * 4).backward()
    assert seen == [8, 160]


def test_hooks_apply_to_autograd_grad():
    x = leaf(1.0)
    y = x * 2
    for tensor in (x, y):
        tensor.register_hook(lambda g: g * 10)
    assert [g.item() for g in grad(y * 3, (x, y))] == [600, 30]
    assert x.grad is None


def test_a_gradient_kept_by_a_hook_is_not_overwritten():
    x, kept = leaf([1.0, 2.0]), []
    y = x + 0
    y.register_hook(kept.append)
    x.register_hook(kept.append)
    (x * 5 + y * 3 + x * 7).sum().backward()
    x.sum().backward()
    assert [g.tolist() for g in kept] == [[3, 3], [15, 15], [1, 1]]


def test_the_given_gradient_is_never_written():
    x, seed = leaf([1.0, 2.0]), double([1.0, 1.0])
    for _ in range(2):
        (x + x + x).backward(seed)
        x.backward(seed)
        y = x * 1
        y[0] = 0
        y.backward(seed)
    assert seed.tolist() == [1, 1] and x.grad.tolist() == [8, 10]


def test_an_error_in_a_hook_leaves_the_engine_usable():
    x = leaf(1.0)
    y = x * 2
    y.register_hook(lambda g: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.backward()
    assert x.grad is None and nbgrad.is_grad_enabled()
    assert grad(x * 3, x)[0] == 3


def test_backward_can_be_called_inside_backward():
    x, inner = leaf(1.0), leaf(2.0)
    y = x * 2

    @nbgrad.enable_grad()
    def scale(g):
        return g * grad(inner * inner, inner)[0]

    y.register_hook(scale)
    assert grad(y, x)[0] == 8


def test_inputs_limits_where_gradients_go():
    x, w, visited = leaf(2.0), leaf(3.0), []
    y, skipped = x * x, w * w
    skipped.register_hook(visited.append)
    (y * skipped).backward(inputs=[x, y])
    assert (x.grad, y.grad, w.grad, visited) == (36, 9, None, [])


def test_several_and_repeated_roots_and_inputs():
    x = leaf(2.0)
    y = x * x
    found = grad([y, y * 3, y], [x, y, x], retain_graph=True)
    assert [g.item() for g in found] == [20, 5, 20]
    nbgrad.autograd.backward([y, x], [double(2.0), None])
    assert x.grad == 9


def test_unused_inputs():
    x, unused = leaf(1.0), leaf([1.0, 2.0])
    with pytest.raises(RuntimeError, match="allow_unused"):
        grad(x * 2, [x, unused])
    assert grad(x * 2, [x, unused], allow_unused=True) == (2, None)
    assert grad(x * 2, unused, materialize_grads=True)[0].tolist() == [0, 0]


def test_a_gradient_has_its_leafs_dtype_and_layout():
    x = make(np.ones((2, 3)), "float32", transposed).requires_grad_()
    (x * double([1.0, 2.0, 3.0]) * (2 + 1j)).real.sum().backward()
    assert (x.grad.dtype, x.grad.stride()) == (x.dtype, x.stride())
    assert x.grad.tolist() == [[2, 4, 6]] * 2


def test_assigning_grad():
    x = leaf([1.0, 2.0])
    x.grad = given = double([1.0, 1.0])
    for wrong in (given.float(), given[:1], x):
        with pytest.raises(RuntimeError):
            x.grad = wrong
    x.sum().backward()
    assert x.grad is given and given.tolist() == [2, 2]
    del x.grad
    assert x.grad is None


@cases(
    "write",
    {
        "directly": lambda y: y.add_(1),
        "through a view": lambda y: y[:1].zero_(),
        "through detach": lambda y: y.detach().mul_(2),
        "by index": lambda y: y.__setitem__([0], 1.0),
        "as out": lambda y: nbgrad.neg(double([1.0, 1.0]), out=y.detach()),
        "randomly": lambda y: y.detach().uniform_(),
        "under no_grad": nbgrad.no_grad()(lambda y: y.add_(1)),
    },
)
@pytest.mark.parametrize("saved", ["input", "output"])
def test_modifying_a_saved_tensor_is_caught(write, saved):
    x = leaf([1.0, 2.0])
    for _ in range(2):  # the second call finds its plans cached
        y = x * 1 if saved == "input" else x.exp()
        loss = y.sin().sum() if saved == "input" else y.sum()
        write(y)
        with pytest.raises(RuntimeError, match=r"modified by an inplace operation.*version"):
            loss.backward()


def test_modifying_a_saved_index_is_caught():
    x, index = leaf([1.0, 2.0]), nbgrad.tensor([0])
    loss = x[index].sum()
    index += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_tensors_that_are_not_needed_may_be_modified():
    x = leaf([2.0])
    y = x * 1
    z = (y * 3 + y / double([4.0])).add_(1)
    y.zero_()
    assert grad(z, x)[0] == 3.25


def test_changing_the_shape_of_a_saved_tensor_is_right_or_refused():
    x, weights = leaf([[1.0, 1.0], [1.0, 1.0]]), double([[1.0, 2.0], [3.0, 4.0]])
    loss = (x * weights).sum()
    weights.t_()
    try:
        loss.backward()
    except RuntimeError as error:
        assert "inplace" in str(error)
    else:
        assert x.grad.tolist() == [[1, 2], [3, 4]]


def test_a_leaf_is_written_only_under_no_grad():
    x = leaf([1.0, 2.0])
    for target in (x, x[:1]):
        with pytest.raises(RuntimeError, match="leaf"):
            target.add_(1)
    assert x.tolist() == [1, 2]
    with nbgrad.no_grad():
        x[:1].add_(1)
    x.data.mul_(2)
    assert x.tolist() == [4, 4] and x.is_leaf


@cases(
    "case",
    {
        "no history": (lambda: double(1.0).backward(), "does not require grad"),
        "not a scalar": (lambda: leaf([1.0, 2.0]).backward(), "scalar"),
        "complex": (lambda: (leaf(1.0) * 1j).backward(), "real"),
        "wrong shape": (lambda: leaf([1.0, 2.0]).backward(double([1.0] * 3)), "shape"),
        "constant input": (lambda: grad(leaf(1.0) * 2, double(1.0)), "require grad"),
        "integer": (lambda: nbgrad.tensor(1).requires_grad_(), "floating point"),
        "hook on constant": (lambda: double(1.0).register_hook(print), "require"),
        "out": (lambda: nbgrad.neg(leaf(1.0), out=double(0.0)), "out="),
        "non-leaf flag": (lambda: (leaf(1.0) * 2).requires_grad_(False), "leaf"),
    },
)
def test_misuse_is_refused(case):
    action, message = case
    with pytest.raises(RuntimeError, match=message):
        action()


def test_grad_modes_nest_and_are_restored():
    x = leaf(1.0)
    with nbgrad.no_grad():
        assert not (x * 2).requires_grad
        with nbgrad.enable_grad():
            assert (x * 2).requires_grad
        assert not nbgrad.is_grad_enabled()
    with pytest.raises(KeyError), nbgrad.set_grad_enabled(False):
        raise KeyError
    with nbgrad.inference_mode():
        assert nbgrad.is_inference_mode_enabled() and not (x * 2).requires_grad
    assert (x * 2).requires_grad and not nbgrad.is_inference_mode_enabled()


def test_a_decorated_generator_keeps_its_mode_to_itself():
    @nbgrad.no_grad()
    def modes():
        yield nbgrad.is_grad_enabled()
        yield nbgrad.is_grad_enabled()

    assert [(inside, nbgrad.is_grad_enabled()) for inside in modes()] == [(False, True)] * 2


def test_grad_mode_belongs_to_a_thread():
    x, seen = leaf(1.0), []

    def work():
        seen.append((x * 2).requires_grad)
        nbgrad.set_grad_enabled(False)

    for mode in (nbgrad.no_grad, nbgrad.enable_grad):
        with mode():
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
            seen.append((x * 2).requires_grad)
    assert seen == [True, False, True, True]


@cases(
    "case",
    {
        "ties share": (lambda x: x.amax(), [3.0, 1.0, 3.0], [0.5, 0, 0.5]),
        "one zero in prod": (lambda x: x.prod(), [2.0, 0.0, 3.0], [0, 6, 0]),
        "two zeros in prod": (lambda x: x.prod(), [0.0, 0.0, 3.0], [0, 0, 0]),
        "zero in cumprod": (lambda x: x.cumprod(0), [2.0, 0.0, 3.0], [1, 8, 0]),
        "abs at zero": (lambda x: x.abs(), [0.0], [0]),
        "zeroth power": (lambda x: x**0, [0.0], [0]),
        "power of zero": (lambda x: double(0.0) ** x, [2.0], [0]),
        "masked softmax": (lambda x: x.softmax(0)[0], [0.0, 0.0, -INF], [0.25, -0.25, 0]),
        "large logsumexp": (lambda x: x.logsumexp(0), [1000.0, 1000.0], [0.5, 0.5]),
    },
)
def test_gradients_at_awkward_points(case):
    function, point, expected = case
    x = leaf(point)
    assert_close(grad(function(x).sum(), x)[0], expected)


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


class SavesOutput(nbgrad.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[1]


def written_through_view(y):
    y[:1].exp_()
    return y


def with_retained_grad(y):
    y.retain_grad()
    y.register_hook(lambda g: g)
    y.sum().backward(retain_graph=True)
    return y


@cases(
    "finish",
    {
        "saved output": nbgrad.exp,
        "in place": lambda y: y.tanh_(),
        "through a view": written_through_view,
        "custom function": SavesOutput.apply,
        "softmax": lambda y: y.softmax(0),
        "several outputs": lambda y: y.unbind()[0].exp(),
        "hooks": with_retained_grad,
    },
)
def test_graphs_are_freed_without_the_cycle_collector(finish, device, no_cycle_collector):
    def build():
        data = np.array([1.0, 2.0])
        result = finish((leaf([0.5, 0.25], "cpu") * nbgrad.from_numpy(data)).to(device))
        return weakref.ref(data), weakref.ref(result), result

    build()  # compiling may leave cycles
    data, reference, result = build()
    assert data() is not None
    del result
    assert data() is None and reference() is None


def test_a_leaf_is_freed_without_the_cycle_collector(no_cycle_collector):
    for _ in range(2):
        x = leaf([1.0])
        (x * x).backward()
        reference = weakref.ref(x)
        del x
    assert reference() is None


@pytest.mark.host
def test_backward_releases_saved_tensors(no_cycle_collector):
    for _ in range(2):
        data = np.array([1.0, 2.0])
        loss, reference = (leaf([0.5, 0.25]) * nbgrad.from_numpy(data)).sum(), weakref.ref(data)
        del data
        loss.backward()
    assert reference() is None


@pytest.fixture
def launches(monkeypatch):
    """A list that gains an entry whenever a CPU kernel runs."""
    seen, bind = [], launch.bind

    def counting_bind(*args, **kwargs):
        kernel = bind(*args, **kwargs)
        return lambda *arguments: (seen.append(kernel), kernel(*arguments))[1]

    monkeypatch.setattr(launch, "bind", counting_bind)
    plans.clear_plans()
    yield seen
    plans.clear_plans()


@pytest.mark.parametrize(
    "name", ["tanh", "sigmoid", "erf", "asin", "rsqrt", "log1p", "relu", "reciprocal", "tan"]
)
@pytest.mark.host
def test_a_pointwise_backward_is_one_launch(name, launches):
    x, seed = nbgrad.rand(2003, requires_grad=True), nbgrad.ones(2003)
    y = getattr(x, name)()
    launches.clear()
    grad(y, x, seed)
    assert len(launches) == 1


@pytest.mark.host
def test_zero_shortcuts_launch_nothing(launches):
    x, zero = nbgrad.ones(2003), nbgrad.efficient_zeros((2003,))
    launches.clear()
    assert (x * zero + zero).is_zerotensor() and not launches
