"""Devices: their names, moves and defaults, added back ends, and gradients that cross them."""

import copy
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_equal, cases, double, leaf, outputs
from operator_table import OPS

import nbgrad
from nbgrad import float32, float64
from nbgrad.autograd import Function, grad
from nbgrad.autograd.forward_ad import dual_level, make_dual, unpack_dual
from nbgrad.backends import Backend, CpuBackend, register_backend
from nbgrad.testing import register_mock_device

register_mock_device("mock", count=2)

crossings = pytest.mark.parametrize(
    ("home", "away"), [("cpu", "mock:0"), ("mock:0", "cpu"), ("mock:0", "mock:1")]
)


class Bare(nbgrad.Tensor):
    pass


class Intercepting(nbgrad.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


class Inheriting(Intercepting):
    pass


ORDINARY_CLASSES = {
    "plain": lambda x: x,
    "parameter": nbgrad.nn.Parameter,
    "bare": lambda x: x.as_subclass(Bare),
}
CLASSES = ORDINARY_CLASSES | {"intercepting": lambda x: x.as_subclass(Intercepting)}


def place(tensor):
    return str(tensor.device)


def ones(*size, device="cpu"):
    return nbgrad.ones(size, dtype=float64, device=device)


def zero(*size, device="cpu"):
    return nbgrad.efficient_zeros(size, dtype=float64, device=device)


def assert_on(tensor, device, expected):
    assert (place(tensor), tensor.tolist()) == (device, expected)


def with_gradient(x, gradient):
    """A copy of ``x`` whose backward returns ``gradient``."""

    class Fixed(Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, _):
            return gradient

    return Fixed.apply(x)


# Names and moves


@pytest.mark.parametrize("arguments", [("cpu",), ("cpu", 0), ("cuda",), ("cuda:1",), ("cuda", 12)])
def test_names_match_torch(arguments, torch):
    ours, theirs = nbgrad.device(*arguments), torch.device(*arguments)
    assert (ours.type, ours.index) == (theirs.type, theirs.index)
    assert (str(ours), repr(ours)) == (str(theirs), repr(theirs))


def test_a_device_is_a_value():
    one = nbgrad.device("mock", 1)
    assert (one.type, one.index, str(one)) == ("mock", 1, "mock:1")
    twins = nbgrad.device("mock:1"), nbgrad.device(one), copy.deepcopy(one)
    assert {one, *twins, pickle.loads(pickle.dumps(one))} == {one}
    assert one not in map(nbgrad.device, ("mock", "mock:0", "cuda:1"))
    with pytest.raises(AttributeError):
        one.index = 0


@pytest.mark.parametrize(
    "arguments",
    [("",), ("CPU",), ("mock:",), ("mock:-1",), ("mock:01",), ("mock", -1), ("mock:0", 1)],
    ids=str,
)
def test_malformed_names_are_refused(arguments):
    with pytest.raises(RuntimeError, match="Invalid device string"):
        nbgrad.device(*arguments)


@pytest.mark.parametrize("arguments", [(None,), (1.5,), ("mock", 1.5)], ids=str)
def test_names_of_the_wrong_type_are_refused(arguments):
    with pytest.raises(TypeError):
        nbgrad.device(*arguments)


@pytest.mark.parametrize(
    ("name", "meant"), [("cpu:0", "cpu"), ("mock", "mock:0"), ("mock:1", "mock:1")]
)
def test_a_name_is_resolved_alike_everywhere(name, meant):
    for where in (name, nbgrad.device(name)):
        z = zero(2, device=where)
        assert z.is_zerotensor()
        for tensor in (ones(2, device=where), ones(2).to(where), z, z.clone(), z[1:]):
            assert tensor.device == nbgrad.device(meant)
            assert tensor.is_cpu == (meant == "cpu")


@pytest.mark.parametrize("name", ["absent", "mock:2", "cpu:1"])
def test_a_device_that_does_not_exist_is_named(name):
    for use in (ones(1).to, nbgrad.set_default_device, lambda name: zero(1, device=name)):
        with pytest.raises(RuntimeError, match=name):
            use(name)
    assert place(nbgrad.empty(1)) == "cpu"


@crossings
def test_a_move_copies_and_keeps_the_layout(home, away):
    x = double([[1, 2, 3], [4, 5, 6]], home).t()
    moved = x.to(away)
    assert_on(moved, away, [[1, 4], [2, 5], [3, 6]])
    assert (moved.stride(), moved.dtype) == (x.stride(), float64)
    moved.zero_()
    assert_on(x[1:, 1].to(away), away, [5, 6])
    assert_on(moved.copy_(x[0]), away, [[1, 4]] * 3)


@cases(
    "move",
    {
        "positional": lambda x: x.to("mock:1", float32),
        "keywords": lambda x: x.to(dtype=float32, device="mock:1", non_blocking=True),
        "like a tensor": lambda x: x.to(nbgrad.ones(1, device="mock:1")),
        "type_as": lambda x: x.type_as(nbgrad.ones(1, device="mock:1")),
        "as_tensor": lambda x: nbgrad.as_tensor(x, dtype=float32, device="mock:1"),
    },
)
def test_a_move_may_also_cast_and_is_differentiable(move):
    x = leaf([1.0, 2.0])
    moved = move(x)
    assert_on(moved, "mock:1", [1, 2])
    (moved * moved).sum().backward()
    assert_on(x.grad, "cpu", [2, 4])
    assert (moved.dtype, x.grad.dtype) == (float32, float64)


def test_a_move_to_the_same_device_returns_the_tensor():
    x = ones(2, device="mock:0")
    assert x.to("mock") is x and x.to(x.device) is x and x.to(x) is x
    x.to("mock", copy=True).zero_()
    assert_on(x.cpu(), "cpu", [1, 1])


@crossings
def test_a_tangent_moves_with_its_primal(home, away):
    with dual_level():
        moved = make_dual(double([1, 2], home), double([3, 4], home)).to(away)
        assert_on(unpack_dual(moved).tangent, away, [3, 4])


def test_accelerator_memory_reaches_numpy_only_by_force():
    x = double([1, 2], "mock")
    with pytest.raises(TypeError, match="cpu"):
        x.numpy()
    assert x.numpy(force=True).tolist() == [1, 2]


# The default device


@cases(
    "factory",
    {
        "tensor": lambda **where: nbgrad.tensor([1.0], **where),
        "empty": lambda **where: nbgrad.empty(2, **where),
        "full": lambda **where: nbgrad.full((2,), 1.0, **where),
        "arange": lambda **where: nbgrad.arange(2, **where),
        "linspace": lambda **where: nbgrad.linspace(0, 1, 2, **where),
        "eye": lambda **where: nbgrad.eye(2, **where),
        "randn": lambda **where: nbgrad.randn(2, **where),
        "randperm": lambda **where: nbgrad.randperm(2, **where),
        "efficient_zeros": lambda **where: nbgrad.efficient_zeros((2,), **where),
        "Linear": lambda **where: nbgrad.nn.Linear(2, 2, **where).weight,
    },
)
def test_factories_use_the_default_unless_told_otherwise(factory):
    assert place(factory()) == "cpu"
    with nbgrad.device("mock"):
        assert (place(factory()), place(factory(device="cpu"))) == ("mock:0", "cpu")
    nbgrad.set_default_device("mock:1")
    assert place(factory()) == "mock:1"
    nbgrad.set_default_device(None)
    assert place(factory()) == "cpu"


def test_blocks_nest_over_the_chosen_default_and_unwind_on_errors():
    nbgrad.set_default_device("mock:1")
    with nbgrad.device("cpu"):
        with pytest.raises(KeyError), nbgrad.device("mock"):
            assert nbgrad.get_default_device() == nbgrad.device("mock:0")
            raise KeyError
        assert nbgrad.get_default_device() == nbgrad.device("cpu")
    assert nbgrad.get_default_device() == nbgrad.device("mock:1")


def test_the_default_belongs_to_a_thread():
    def in_worker():
        before = place(nbgrad.empty(1))
        nbgrad.set_default_device("meta")
        return before, place(nbgrad.empty(1))

    nbgrad.set_default_device("mock:1")
    with nbgrad.device("mock:0"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_worker).result() == ("cpu", "meta")
        assert place(nbgrad.empty(1)) == "mock:0"
    assert place(nbgrad.empty(1)) == "mock:1"


def test_the_default_does_not_reach_what_is_made_from_a_tensor():
    with nbgrad.device("mock"):
        x = nbgrad.from_numpy(np.ones(2))
        for made in (x, nbgrad.zeros_like(x), x.new_ones(1), x.new_tensor([1.0]), x + 1, x[[0]]):
            assert place(made) == "cpu"


# Third-party back ends


def test_a_registered_back_end_holds_the_memory_and_runs_the_loops():
    host, calls = CpuBackend(), []

    def delegate(name):
        def method(self, *arguments):
            calls.append(name)
            return getattr(host, name)(*arguments)

        return method

    methods = {name: delegate(name) for name in Backend.__abstractmethods__}
    register_backend("plugin", type("Plugin", (Backend,), methods)())
    x = double([[1, 2], [3, 4]]).to("plugin").requires_grad_()
    scale = leaf(2.0)
    ((x @ x) * scale).sum().backward()
    assert_on(x.grad, "plugin", [[14, 22], [18, 26]])
    assert_on(scale.grad, "cpu", 54)
    assert {"compile", "download"} <= set(calls) and {"allocate", "upload"} & set(calls)
    with pytest.raises(RuntimeError, match="only one plugin device"):
        x.to("plugin:1")


@pytest.mark.parametrize(
    ("name", "backend", "error", "message"),
    [
        ("refused", CpuBackend, TypeError, "instance of Backend"),
        ("refused:0", CpuBackend(), ValueError, "no index"),
        ("Re fused", CpuBackend(), RuntimeError, "Invalid device string"),
        ("cpu", CpuBackend(), RuntimeError, "already has a back end"),
        ("mock", CpuBackend(), RuntimeError, "already has a back end"),
    ],
)
def test_a_refused_registration_changes_nothing(name, backend, error, message):
    with pytest.raises(error, match=message):
        register_backend(name, backend)
    with pytest.raises(RuntimeError, match=r"one of cpu.*mock.*refused"):
        ones(1, device="refused")
    assert place(ones(1, device="mock:1")) == "mock:1"


def test_mock_devices_of_another_type():
    for _ in range(2):
        register_mock_device("trio", count=3)
    with pytest.raises(RuntimeError, match="already"):
        register_mock_device("trio", count=4)
    with pytest.raises(ValueError, match="at least 1"):
        register_mock_device("none", count=0)
    assert_on(ones(1, device="mock").to("trio:2") * double(2), "trio:2", [2])
    with pytest.raises(RuntimeError, match="device"):
        ones(1, device="trio") + ones(1, device="mock")


# Operands on different devices


def test_a_cpu_scalar_may_meet_an_accelerator():
    x, two = double([1, 2], "mock:1"), double(2)
    for result in (x * two, two * x, nbgrad.addcmul(x, two - 1, x), x.clone().mul_(two)):
        assert_on(result, "mock:1", [2, 4])
    assert_on(two * x[1], "mock:1", 4)


@pytest.mark.parametrize("new", [ones, zero])
@pytest.mark.parametrize("compute", [operator.add, operator.mul, operator.truediv])
@cases(
    "mix",
    {
        "one element": ((1,), "cpu", "mock:0"),
        "accelerator scalar": ((), "mock:0", "cpu"),
        "two indices": ((), "mock:0", "mock:1"),
    },
)
def test_any_other_mix_is_refused_even_by_a_shortcut(mix, compute, new):
    size, first, second = mix
    for pair in (
        (new(*size, device=first), ones(3, device=second)),
        (new(3, device=second), ones(*size, device=first)),
    ):
        for operands in (pair, pair[::-1]):
            with pytest.raises(RuntimeError, match="device") as caught:
                compute(*operands)
            assert first in str(caught.value) and second in str(caught.value)


@pytest.mark.parametrize("new", [ones, zero])
@cases(
    "compute",
    {
        "mm": nbgrad.mm,
        "dot": lambda a, b: a[0].dot(b[0]),
        "outer": lambda a, b: a[0].outer(b[0]),
        "cat": lambda a, b: nbgrad.cat([a, b]),
        "out": lambda a, b: nbgrad.add(a, a, out=b),
        "in place": lambda a, b: b.add_(a),
    },
)
def test_other_operators_need_one_device(compute, new):
    other = ones(2, 2, device="mock")
    with pytest.raises(RuntimeError, match=r"cpu.*mock:0|mock:0.*cpu"):
        compute(new(2, 2), other)
    assert other.tolist() == [[1, 1], [1, 1]]


# Zero tensors


@crossings
def test_moving_a_zero_tensor_gives_an_ordinary_one(home, away):
    moved = zero(2, device=home).to(away)
    assert not moved.is_zerotensor()
    assert_on(moved.add_(1), away, [1, 1])
    assert_on(moved.copy_(zero(2, device=home)), away, [0, 0])


@pytest.mark.parametrize("compute", [operator.add, operator.mul])
def test_a_shortcut_has_the_device_of_its_dense_twin(compute):
    assert_on(compute(zero(), ones(2, device="mock:1")), "mock:1", [compute(0, 1)] * 2)
    assert_on(compute(double(2), zero(2, device="mock:1")), "mock:1", [compute(2, 0)] * 2)
    assert_on(compute(zero(), zero(2, device="mock:1")), "mock:1", [0, 0])


# Gradients that cross devices


def test_a_cpu_scalar_parameter_trains_against_an_accelerator():
    slope, offset = nbgrad.nn.Parameter(double(2)), nbgrad.nn.Parameter(double(1))
    x = double([1, 2, 3], "mock")
    for rounds in (1, 2):
        (offset + slope * x).sum().backward()
        assert_on(slope.grad, "cpu", 6 * rounds)
        assert_on(offset.grad, "cpu", 3 * rounds)
    nbgrad.optim.SGD([slope, offset], lr=0.5).step()
    assert_on(offset + slope * x, "mock:0", [-6, -10, -14])


@crossings
def test_a_gradient_is_summed_and_cast_before_its_device_is_checked(home, away):
    x = leaf(1.0, home)
    with_gradient(x, nbgrad.ones(3, dtype=float32, device=away)).backward()
    assert_on(x.grad, home, 3)
    assert x.grad.dtype is float64


@pytest.mark.parametrize("size", [(), (3,)])
@pytest.mark.parametrize("away", ["cpu", "mock"])
def test_a_wrong_shape_is_reported_before_a_wrong_device(size, away):
    with pytest.raises(RuntimeError, match=r"invalid gradient at index 0 - .*shape"):
        with_gradient(leaf([1.0, 2.0]), ones(*size, device=away)).sum().backward()


@crossings
@cases("as_gradient", CLASSES)
@cases("as_input", CLASSES)
def test_a_scalar_gradient_is_moved(as_input, as_gradient, home, away):
    x = as_input(double(1, home)).requires_grad_()
    with_gradient(x, as_gradient(double(5, away))).backward()
    assert_on(x.grad, home, 5)


@crossings
@cases("as_gradient", ORDINARY_CLASSES)
@cases("as_input", ORDINARY_CLASSES)
def test_a_gradient_with_dimensions_is_not(as_input, as_gradient, home, away):
    x = as_input(ones(1, device=home)).requires_grad_()
    message = f"invalid gradient at index 0 - expected device {home} but got {away}"
    with pytest.raises(RuntimeError, match=message):
        with_gradient(x, as_gradient(ones(1, device=away))).sum().backward()
    assert x.grad is None


@crossings
@pytest.mark.parametrize("cls", [Intercepting, Inheriting])
@pytest.mark.parametrize("side", ["input", "gradient"])
def test_a_class_that_intercepts_may_place_its_own_gradients(side, cls, home, away):
    x, gradient = ones(2, device=home), ones(2, device=away)
    if side == "input":
        x = x.as_subclass(cls)
    else:
        gradient = gradient.as_subclass(cls)
    loss = with_gradient(x.requires_grad_(), gradient).sum()
    assert_on(grad(loss, x, retain_graph=True)[0], away, [1, 1])
    for rounds in (1, 2):
        loss.backward(retain_graph=True)
        assert_on(x.grad, away, [rounds, rounds])


@crossings
def test_the_gradient_given_to_backward_obeys_the_same_rules(home, away):
    x = leaf([1.0, 2.0], home)
    with pytest.raises(RuntimeError, match=f"expected device {home} but got {away}"):
        (x * x).backward(ones(2, device=away))
    assert x.grad is None
    (x * x).sum().backward(nbgrad.tensor(3, device=away))
    assert_on(x.grad, home, [6, 12])
    assert x.grad.dtype is float64


def test_the_move_comes_before_hooks_and_is_differentiable():
    a, x, seen = leaf(2.0), leaf([1.0, 2.0, 3.0], "mock"), []
    a.register_hook(lambda g: seen.append(place(g)))
    (first,) = grad((x * a * a).sum(), a, create_graph=True)
    by_a, by_x = grad(first, (a, x))
    assert seen == ["cpu", "cpu"]
    assert_on(first, "cpu", 24)
    assert_on(by_a, "cpu", 12)
    assert_on(by_x, "mock:0", [4, 4, 4])


# Every operator


def results_and_gradients(op, arrays, device):
    sample = arrays.tensors(device=device)
    inputs = [x for x in sample.find() if x.is_floating_point() or x.is_complex()]
    if op.differentiable and op.name not in ("floor_divide", "//"):
        for x in inputs:
            x.requires_grad_()
    results = outputs(op(sample))
    tracked = [y for y in results if nbgrad.is_tensor(y) and y.requires_grad]
    if tracked:
        results += grad(tracked, inputs, list(map(nbgrad.ones_like, tracked)), allow_unused=True)
    return results


@pytest.mark.parametrize("op", OPS, ids=str)
def test_an_accelerator_computes_what_the_cpu_does_and_keeps_it(op):
    """The default is a third device, which shows up any temporary that is made there."""
    for arrays in op.arrays():
        expected = results_and_gradients(op, arrays, "cpu")
        with nbgrad.device("mock:0"):
            got = results_and_gradients(op, arrays, "mock:1")
        for ours, on_cpu in zip(got, expected, strict=True):
            if nbgrad.is_tensor(on_cpu):
                assert (place(ours), ours.dtype) == ("mock:1", on_cpu.dtype), arrays
                assert_equal(ours, on_cpu, arrays)
            else:
                assert ours == on_cpu, arrays
