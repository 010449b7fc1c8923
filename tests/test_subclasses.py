"""Subclasses of Tensor: ``as_subclass``, ``__torch_function__``, and sparing plain tensors."""

import operator

import pytest
from helpers import assert_equal, cases, double, leaf, outputs
from operator_table import OPS
from processes import run

import nbgrad
from nbgrad import Tensor
from nbgrad.nn import Parameter, functional


class Bare(Tensor):
    pass


class Derived(Bare):
    pass


class Passing(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


class Answering(Tensor):
    """Returns what it was asked instead of computing it."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func, types, args, kwargs or {}


def vector(cls=Tensor):
    return double([1, 2]).as_subclass(cls)


def declining(name, asked, base=Tensor):
    def decline(cls, func, types, args=(), kwargs=None):
        asked.append(cls.__name__)
        return NotImplemented

    return type(name, (base,), {"__torch_function__": classmethod(decline)})


def test_as_subclass_shares_memory_and_history():
    x = leaf([1.0, 2.0])
    y = x * 1
    view = y.as_subclass(Bare)
    assert (type(view), type(y), type(view.as_subclass(Tensor))) == (Bare, Tensor, Tensor)
    view.mul_(3)
    assert y.tolist() == [3, 6]
    (view + y).sum().backward()
    assert x.grad.tolist() == [6, 6]


@pytest.mark.parametrize("cls", [int, None, "Bare"])
def test_as_subclass_needs_a_subclass(cls):
    with pytest.raises(TypeError, match="subclass of Tensor"):
        vector().as_subclass(cls)


@pytest.mark.parametrize("cls", [Bare, Passing])
def test_a_subclass_with_a_plain_tensor_gives_the_subclass_and_both_gradients(cls):
    x, y = vector(cls).requires_grad_(), leaf([5.0, 6.0])
    assert (type(y * y), type(x * y), type(y * x), type(y * y)) == (Tensor, cls, cls, Tensor)
    (x * y).sum().backward(nbgrad.tensor(1))
    assert (x.grad.tolist(), y.grad.tolist()) == ([5, 6], [1, 2])


@pytest.mark.parametrize("op", OPS, ids=str)
def test_every_operator_keeps_the_class_and_the_values(op):
    sample = next(op.arrays()).tensors()
    expected = outputs(op(sample))
    got = outputs(op(sample.map(Tensor, lambda x: x.as_subclass(Passing))))
    for ours, plain in zip(got, expected, strict=True):
        assert type(ours) is (Passing if nbgrad.is_tensor(plain) else type(plain))
        assert_equal(ours, plain)


def test_in_place_forms_and_named_results():
    x = vector(Bare)
    assert x.add_(1) is x and operator.imul(x, 2) is x and nbgrad.neg(x, out=x) is x
    found = x.max(0)
    assert (type(found.values), type(found.indices)) == (Bare, Bare)
    assert (found.values.item(), found.indices.item()) == (-4, 0)


@cases(
    "call",
    {
        "pointwise function": lambda x, plain: (nbgrad.add, (plain, x), {}),
        "pointwise option": lambda x, plain: (nbgrad.add, (x, plain), {"alpha": 2}),
        "other function": lambda x, plain: (nbgrad.sum, (x, 0), {"keepdim": True}),
        "functional": lambda x, plain: (functional.linear, (plain, x), {}),
        "pointwise method": lambda x, plain: (Tensor.exp, (x,), {}),
        "in-place method": lambda x, plain: (Tensor.mul_, (plain, x), {}),
        "other method": lambda x, plain: (Tensor.view, (x, 2, 1), {}),
        "list": lambda x, plain: (nbgrad.cat, ([plain, x],), {}),
        "tuple": lambda x, plain: (nbgrad.stack, ((plain, x),), {"dim": 1}),
        "list as a keyword": lambda x, plain: (nbgrad.cat, (), {"tensors": [plain, x]}),
        "keyword": lambda x, plain: (functional.linear, (plain, plain), {"bias": x}),
        "pointwise keyword": lambda x, plain: (nbgrad.clamp, (plain,), {"min": x}),
        "out": lambda x, plain: (nbgrad.mul, (plain, plain), {"out": x}),
    },
)
def test_the_class_is_given_the_function_and_the_arguments_as_written(call):
    function, args, kwargs = call(vector(Answering), vector())
    seen, types, seen_args, seen_kwargs = function(*args, **kwargs)
    assert seen is function and types == (Answering,)
    assert list(map(id, seen_args)) == list(map(id, args))
    assert {k: id(v) for k, v in seen_kwargs.items()} == {k: id(v) for k, v in kwargs.items()}


@cases(
    "case",
    {
        "x + 1": (lambda x: x + 1, "add"),
        "1 - x": (lambda x: 1 - x, "rsub"),
        "plain * x": (lambda x: vector() * x, "mul"),
        "x += 1": (lambda x: operator.iadd(x, 1), "add"),
        "-x": (operator.neg, "neg"),
        "x < 1": (lambda x: x < 1, "lt"),
        "x ** 2": (lambda x: x**2, "pow"),
        "2 ** x": (lambda x: 2**x, "pow"),
        "plain @ x": (lambda x: vector() @ x, "matmul"),
        "x[0]": (lambda x: x[0], "getitem"),
        "plain[x]": (lambda x: vector()[x], "getitem"),
    },
)
def test_python_operators_are_intercepted(case):
    compute, name = case
    x = vector(Answering)
    function, types, args, _ = compute(x)
    assert name in function.__name__ and types == (Answering,)
    assert any(each is x for each in args)


def test_one_call_is_intercepted_once_and_descriptions_not_at_all():
    seen = []

    class Logging(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    x = vector(Logging)
    assert (x.shape, x.size(), x.dim(), x.dtype) == ((2,), (2,), 1, nbgrad.float64)
    x.std()
    x[0] = 5
    assert seen == [Tensor.std, Tensor.__setitem__]
    assert x.tolist() == [5, 2]


def test_classes_are_asked_once_from_the_left_but_before_their_bases():
    asked = []
    first, second = declining("First", asked), declining("Second", asked)
    child = declining("Child", asked, second)
    with pytest.raises(TypeError, match=r"no implementation found for 'cat'.*First.*Child.*Second"):
        nbgrad.cat([vector(cls) for cls in (first, second, first, Tensor, child)])
    assert asked == ["First", "Child", "Second"]


def test_not_implemented_passes_the_call_on():
    asked = []
    shy = declining("Shy", asked)
    assert nbgrad.add(vector(shy), vector(Answering))[:2] == (nbgrad.add, (shy, Answering))
    assert asked == ["Shy"]
    with pytest.raises(TypeError, match="unsupported operand"):
        vector(shy) + 1


def test_the_most_derived_class_wins_and_unrelated_ones_do_not_mix():
    assert type(vector(Bare) + vector(Derived)) is type(vector(Derived) + vector(Bare)) is Derived
    with pytest.raises(TypeError, match="no implementation found for 'add'"):
        nbgrad.add(vector(Bare), vector(Passing))


def test_interception_resumes_after_an_error():
    with pytest.raises(RuntimeError):
        vector(Passing).view(3)
    assert type(vector(Passing) + 1) is Passing


def test_results_of_a_parameter_are_plain():
    weight = Parameter(double([[1, 2]]))
    for result in (weight * 2, weight.t(), weight[0], weight.data, nbgrad.cat([weight, weight])):
        assert type(result) is Tensor
    assert type(weight * vector(Bare)) is type(functional.linear(vector(Bare), weight)) is Bare


def test_a_subclass_goes_through_a_module():
    layer = nbgrad.nn.Linear(2, 1, dtype=nbgrad.float64)
    result = layer(vector(Passing))
    result.sum().backward()
    assert type(result) is Passing and layer.weight.grad.tolist() == [[1, 2]]


def test_no_code_changes_until_a_subclass_has_an_instance():
    def scenario():
        import inspect

        owners = nbgrad, nbgrad.nn.functional, nbgrad.Tensor
        members = [each for owner in owners for each in vars(owner).values()]
        codes = {each: each.__code__ for each in members if inspect.isfunction(each)}
        signatures = {each: inspect.signature(each) for each in codes}

        def changed():
            return {each for each, code in codes.items() if each.__code__ is not code}

        class Subclass(nbgrad.Tensor):
            pass

        x = nbgrad.nn.Parameter(nbgrad.empty(2))
        assert type(x.view(1, 2).as_subclass(nbgrad.Tensor)) is nbgrad.Tensor
        assert not changed()

        instance = x.as_subclass(Subclass)
        assert {nbgrad.sum, nbgrad.cat, nbgrad.Tensor.view} <= changed()
        assert type(instance.view(1, 2)) is Subclass
        pointwise = {each for each in codes if hasattr(each, "primitive")}
        assert {nbgrad.mul, nbgrad.exp} <= pointwise
        pointwise |= {each.in_place for each in pointwise if hasattr(each, "in_place")}
        for name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg", "lt"):
            pointwise.add(getattr(nbgrad.Tensor, f"__{name}__"))
        assert not pointwise & changed(), pointwise & changed()
        assert signatures == {each: inspect.signature(each) for each in codes}
        print("finished")

    assert run(scenario) == "finished"
