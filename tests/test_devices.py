"""Devices: their names, moves and defaults, added back ends, and gradients that cross them."""

import copy
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_close, assert_equal, cases, double, leaf, outputs
from operator_table import OPS

import nbgrad
from nbgrad import float32, float64
from nbgrad.autograd import Function, grad
from nbgrad.autograd.forward_ad import dual_level, make_dual, unpack_dual
from nbgrad.backends import Backend, CpuBackend, backend_of, register_backend
from nbgrad.testing import register_mock_device

crossings = pytest.mark.parametrize(
    ("home", "away"), [("cpu", "accel"), ("accel", "cpu"), ("accel", "accel2")], indirect=True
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
    ("name", "meant"), [("cpu:0", "cpu"), ("{type}", "{type}:0"), ("{full}", "{full}")]
)
def test_a_name_is_resolved_alike_everywhere(name, meant, last_accel):
    kind = nbgrad.device(last_accel).type
    name, meant = (each.format(type=kind, full=last_accel) for each in (name, meant))
    for where in (name, nbgrad.device(name)):
        z = zero(2, device=where)
        assert z.is_zerotensor()
        for tensor in (ones(2, device=where), ones(2).to(where), z, z.clone(), z[1:]):
            assert tensor.device == nbgrad.device(meant)
            assert tensor.is_cpu == (meant == "cpu")


@pytest.mark.parametrize("name", ["absent", "mock:2", "cpu:1"])
def test_a_device_that_does_not_exist_is_named(name, device):
    for use in (ones(1).to, nbgrad.set_default_device, lambda name: zero(1, device=name)):
        with pytest.raises(RuntimeError, match=name):
            use(name)
    assert place(nbgrad.empty(1)) == device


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
        "positional": lambda x, where: x.to(where, float32),
        "keywords": lambda x, where: x.to(dtype=float32, device=where, non_blocking=True),
        "like a tensor": lambda x, where: x.to(nbgrad.ones(1, device=where)),
        "type_as": lambda x, where: x.type_as(nbgrad.ones(1, device=where)),
        "as_tensor": lambda x, where: nbgrad.as_tensor(x, dtype=float32, device=where),
    },
)
def test_a_move_may_also_cast_and_is_differentiable(move, last_accel):
    x = leaf([1.0, 2.0], "cpu")
    moved = move(x, last_accel)
    assert_on(moved, last_accel, [1, 2])
    (moved * moved).sum().backward()
    assert_on(x.grad, "cpu", [2, 4])
    assert (moved.dtype, x.grad.dtype) == (float32, float64)


def test_a_move_to_the_same_device_returns_the_tensor(accel):
    kind = nbgrad.device(accel).type
    x = ones(2, device=f"{kind}:0")
    assert x.to(kind) is x and x.to(x.device) is x and x.to(x) is x
    x.to(kind, copy=True).zero_()
    assert_on(x.cpu(), "cpu", [1, 1])


@crossings
def test_a_tangent_moves_with_its_primal(home, away):
    with dual_level():
        moved = make_dual(double([1, 2], home), double([3, 4], home)).to(away)
        assert_on(unpack_dual(moved).tangent, away, [3, 4])


def test_accelerator_memory_reaches_numpy_only_by_force(accel):
    x = double([1, 2], accel)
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
@pytest.mark.host
def test_factories_use_the_default_unless_told_otherwise(factory, accel, last_accel):
    kind = nbgrad.device(accel).type
    assert place(factory()) == "cpu"
    with nbgrad.device(kind):
        assert (place(factory()), place(factory(device="cpu"))) == (f"{kind}:0", "cpu")
    nbgrad.set_default_device(last_accel)
    assert place(factory()) == last_accel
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


def test_the_default_does_not_reach_what_is_made_from_a_tensor(accel):
    with nbgrad.device(accel):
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
    x = double([[1, 2], [3, 4]], "cpu").to("plugin").requires_grad_()
    scale = leaf(2.0, "cpu")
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
    assert_on(ones(1, device="mock").to("trio:2") * double(2, "cpu"), "trio:2", [2])
    with pytest.raises(RuntimeError, match="device"):
        ones(1, device="trio") + ones(1, device="mock")


# Operands on different devices


def test_a_cpu_scalar_may_meet_an_accelerator(last_accel):
    x, two = double([1, 2], last_accel), double(2, "cpu")
    for result in (x * two, two * x, nbgrad.addcmul(x, two - 1, x), x.clone().mul_(two)):
        assert_on(result, last_accel, [2, 4])
    assert_on(two * x[1], last_accel, 4)


@pytest.mark.parametrize("new", [ones, zero])
@pytest.mark.parametrize("compute", [operator.add, operator.mul, operator.truediv])
@pytest.mark.parametrize(
    ("size", "home", "away"),
    [
        pytest.param((1,), "cpu", "accel", id="one element"),
        pytest.param((), "accel", "cpu", id="accelerator scalar"),
        pytest.param((), "accel", "accel2", id="two indices"),
    ],
    indirect=["home", "away"],
)
def test_any_other_mix_is_refused_even_by_a_shortcut(size, home, away, compute, new):
    for pair in (
        (new(*size, device=home), ones(3, device=away)),
        (new(3, device=away), ones(*size, device=home)),
    ):
        for operands in (pair, pair[::-1]):
            with pytest.raises(RuntimeError, match="device") as caught:
                compute(*operands)
            assert home in str(caught.value) and away in str(caught.value)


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
def test_other_operators_need_one_device(compute, new, accel):
    other = ones(2, 2, device=accel)
    with pytest.raises(RuntimeError, match=f"cpu.*{accel}|{accel}.*cpu"):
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
def test_a_shortcut_has_the_device_of_its_dense_twin(compute, last_accel):
    assert_on(compute(zero(), ones(2, device=last_accel)), last_accel, [compute(0, 1)] * 2)
    assert_on(
        compute(double(2, "cpu"), zero(2, device=last_accel)), last_accel, [compute(2, 0)] * 2
    )
    assert_on(compute(zero(), zero(2, device=last_accel)), last_accel, [0, 0])


# Gradients that cross devices


def test_a_cpu_scalar_parameter_trains_against_an_accelerator(accel):
    slope, offset = nbgrad.nn.Parameter(double(2, "cpu")), nbgrad.nn.Parameter(double(1, "cpu"))
    x = double([1, 2, 3], accel)
    for rounds in (1, 2):
        (offset + slope * x).sum().backward()
        assert_on(slope.grad, "cpu", 6 * rounds)
        assert_on(offset.grad, "cpu", 3 * rounds)
    nbgrad.optim.SGD([slope, offset], lr=0.5).step()
    assert_on(offset + slope * x, accel, [-6, -10, -14])


@crossings
def test_a_gradient_is_summed_and_cast_before_its_device_is_checked(home, away):
    x = leaf(1.0, home)
    with_gradient(x, nbgrad.ones(3, dtype=float32, device=away)).backward()
    assert_on(x.grad, home, 3)
    assert x.grad.dtype is float64


@pytest.mark.parametrize("size", [(), (3,)])
@pytest.mark.parametrize("away", ["cpu", "accel"], indirect=True)
def test_a_wrong_shape_is_reported_before_a_wrong_device(size, away):
    with pytest.raises(RuntimeError, match=r"invalid gradient at index 0 - .*shape"):
        with_gradient(leaf([1.0, 2.0], "cpu"), ones(*size, device=away)).sum().backward()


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


def test_the_move_comes_before_hooks_and_is_differentiable(accel):
    a, x, seen = leaf(2.0, "cpu"), leaf([1.0, 2.0, 3.0], accel), []
    a.register_hook(lambda g: seen.append(place(g)))
    (first,) = grad((x * a * a).sum(), a, create_graph=True)
    by_a, by_x = grad(first, (a, x))
    assert seen == ["cpu", "cpu"]
    assert_on(first, "cpu", 24)
    assert_on(by_a, "cpu", 12)
    assert_on(by_x, accel, [4, 4, 4])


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
def test_an_accelerator_computes_what_the_cpu_does_and_keeps_it(op, last_accel):
    """The default is a third device, which shows up any temporary that is made there.

    One that runs the CPU's kernels must agree to the bit. Any other rounds in its own way.
    """
    same_kernels = isinstance(backend_of(nbgrad.device(last_accel)), CpuBackend)
    compare = assert_equal if same_kernels else assert_close
    for arrays in op.arrays():
        expected = results_and_gradients(op, arrays, "cpu")
        with nbgrad.device("mock:0"):
            got = results_and_gradients(op, arrays, last_accel)
        for ours, on_cpu in zip(got, expected, strict=True):
            if nbgrad.is_tensor(on_cpu):
                assert (place(ours), ours.dtype) == (last_accel, on_cpu.dtype), arrays
                compare(ours, on_cpu, arrays)
            else:
                assert ours == on_cpu, arrays
