"""Forward mode: levels, nesting, and its compositions with reverse mode."""

import numpy as np
import pytest
from helpers import assert_close, cases, check_derivatives, double, leaf, make

import nbgrad
from nbgrad.autograd import grad
from nbgrad.autograd.forward_ad import dual_level, make_dual, unpack_dual


def jvp(function, x, direction):
    with dual_level():
        return unpack_dual(function(make_dual(x, direction))).tangent


def derivative(function):
    return lambda x: jvp(function, x, nbgrad.ones_like(x))


def test_tangents_end_with_their_level():
    with dual_level():
        x = double(3.0)
        y = make_dual(x, double(1.0)) ** 2
        assert unpack_dual(y) == (9, 6)
        assert unpack_dual(x).tangent is None and unpack_dual(y.detach()).tangent is None
        assert unpack_dual(unpack_dual(y).primal).tangent is None
    assert unpack_dual(y).tangent is None
    with dual_level():
        assert unpack_dual(y * 2).tangent is None


def test_no_grad_does_not_stop_tangents():
    with nbgrad.no_grad():
        assert derivative(lambda x: x * x)(double(3.0)) == 6


def test_nested_levels_give_higher_derivatives():
    assert derivative(derivative(derivative(lambda x: x**5)))(double(2.0)) == 240


def test_nested_levels_do_not_confuse_their_perturbations():
    one = double(1.0)
    assert derivative(lambda x: x * derivative(lambda y: x + y)(one))(one) == 1
    assert derivative(lambda x: x * derivative(lambda y: x * y)(one))(one) == 2


def test_misuse_is_refused():
    x = double([1.0, 2.0])
    with pytest.raises(RuntimeError, match="level"):
        make_dual(x, x)
    with dual_level():
        with pytest.raises(RuntimeError, match=r"\[1\].*\[2\]"):
            make_dual(x, x[:1])
        with pytest.raises(ValueError, match="int64"):
            make_dual(x.long(), x)


def with_writes(x):
    y = x * x
    row = y[0]
    y[:, 1:].mul_(x[:, :-1])
    y.t()[0] = x[1].exp()
    blank = nbgrad.zeros_like(x)
    blank[1].add_(row).sin_()
    return y * row + blank


each_function = cases(
    "function",
    {
        "pointwise": lambda x: x.tanh() / (2 + x.sin()),
        "product": lambda x: x @ x.t() @ x,
        "reductions": lambda x: x.prod(0) * x.amax(1) + x.var(0) + x.norm(),
        "softmax": lambda x: x.softmax(0) * x.log_softmax(1) + x.logsumexp(0),
        "scans": lambda x: x.cumprod(1).cumsum(0),
        "indexing": lambda x: nbgrad.cat([x[[2, 2, 0]] * x, x.flip(0)]).square(),
        "writes": with_writes,
    },
)


@each_function
def test_every_route_to_a_second_derivative_agrees(function, device, rng):
    x, u, v = (make(rng.standard_normal((3, 3)), device=device) for _ in range(3))
    x.requires_grad_()

    def scalar(x):
        return function(x).sin().sum()

    def gradient(x):
        return grad(scalar(x), x, create_graph=True)[0]

    (expected,) = grad(gradient(x), x, u)
    assert_close(jvp(gradient, x, u), expected, "forward over reverse")
    assert_close(grad(jvp(scalar, x, u), x)[0], expected, "reverse over forward")
    assert_close(jvp(lambda x: jvp(scalar, x, u), x, v), (expected * v).sum(), "forward twice")


@each_function
def test_a_tangent_is_differentiable_in_both_arguments(function, device, rng):
    inputs = [make(rng.standard_normal((3, 3)), device=device) for _ in range(2)]
    check_derivatives(lambda x, direction: jvp(function, x, direction), inputs, order=1)


def test_forward_over_a_backward_that_builds_no_graph():
    x = leaf([1.0, 2.0])
    found = jvp(lambda x: grad((x**3).sum(), x)[0], x, double([1.0, 10.0]))
    assert_close(found, np.array([6, 120]))
