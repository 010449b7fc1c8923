"""The derivative transforms of nbgrad.func and autograd.functional."""

import numpy as np
import pytest
from helpers import assert_close, assert_equal, cases, double, leaf, make

import nbgrad
from nbgrad import nn
from nbgrad.func import (
    functional_call,
    grad,
    grad_and_value,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    trees,
    vjp,
    vmap,
)


def test_nested_gradients_keep_their_variables_apart():
    def outer(x):
        return x * grad(lambda y: x + y)(x)

    assert grad(outer)(double(3.0)).item() == 1
    assert (
        jvp(lambda x: x * jvp(lambda y: x + y, (x,), (x / x,))[1], (double(3.0),), (double(1.0),))[
            1
        ].item()
        == 1
    )
    assert grad(grad(grad(lambda x: x**4)))(double(2.0)).item() == 48


def test_results_have_a_graph_only_when_something_outside_is_tracked():
    x, w = double(2.0), leaf(3.0)
    gradient, value = grad_and_value(lambda x: x**2)(x)
    assert not (gradient.requires_grad or value.requires_grad or x.requires_grad)
    grad(lambda x: w * x**2)(x).backward()
    assert w.grad.item() == 4
    with nbgrad.no_grad():
        gradient = grad(lambda x: w * x**2)(x)
    assert gradient.item() == 12 and not gradient.requires_grad


def test_a_tangent_can_be_differentiated_through_an_inner_gradient():
    v = leaf([1.0, 1.0])
    jvp(grad(lambda x: (x**3).sum()), (double([1.0, 2.0]),), (v,))[1].sum().backward()
    assert_equal(v.grad, [6, 12])


def test_containers_argnums_and_aux():
    def function(params, scale, unused):
        return (params["a"] * params["b"][0]).sum() * scale, {"note": "kept", "a": params["a"] + 1}

    params = {"a": double([1, 2]), "b": [double([3, 4])]}
    (by_params, by_unused), aux = grad(function, (0, -1), has_aux=True)(params, 2.0, double([5]))
    assert_equal(by_params["a"], [6, 8])
    assert_equal(by_params["b"][0], [2, 4])
    assert_equal(by_unused, [0])
    assert aux["note"] == "kept" and not aux["a"].requires_grad


def test_jvp_gives_ordinary_zeros_for_constant_outputs():
    x = double([1, 2])
    _, (tangent, constant) = jvp(lambda x: (x.floor(), double(1.0)), (x,), (x,))
    assert_equal(tangent.add_(1), [1, 1])
    assert_equal(constant, 0)
    with pytest.raises(RuntimeError, match="independent"):
        jvp(lambda x: double(1.0), (x,), (x,), strict=True)


def two_by_two(lib):
    def function(x, y):
        z = x.new_zeros(3)
        z[1:] = x.sum(0)[:2] * y
        return (x @ x.T).tanh(), z.exp()

    return function


def scalar(x, y):
    return (x.sin() @ x.T * y).logsumexp((0, 1))


TRANSFORMS = {
    "jacrev": lambda lib, x, y: lib.func.jacrev(two_by_two(lib), (0, 1))(x, y),
    "jacrev in chunks": lambda lib, x, y: lib.func.jacrev(two_by_two(lib), chunk_size=3)(x, y),
    "jacfwd": lambda lib, x, y: lib.func.jacfwd(two_by_two(lib), (0, 1))(x, y),
    "jacfwd with aux": lambda lib, x, y: lib.func.jacfwd(two_by_two(lib), 1, has_aux=True)(x, y),
    "hessian": lambda lib, x, y: lib.func.hessian(scalar, (0, 1))(x, y),
    "third order": lambda lib, x, y: lib.func.jacrev(
        lib.func.jacfwd(lib.func.jacfwd(scalar, 1), 1)
    )(x, y),
    "vjp": lambda lib, x, y: lib.func.vjp(scalar, x, y)[1](y[0]),
    "functional jacobian": lambda lib, x, y: lib.autograd.functional.jacobian(
        two_by_two(lib), (x, y)
    ),
    "functional hessian": lambda lib, x, y: lib.autograd.functional.hessian(scalar, (x, y)),
    "functional vjp": lambda lib, x, y: lib.autograd.functional.vjp(scalar, (x, y), strict=True),
    "functional jvp": lambda lib, x, y: lib.autograd.functional.jvp(
        two_by_two(lib), (x, y), (x, y)
    ),
    "functional vhp": lambda lib, x, y: lib.autograd.functional.vhp(scalar, (x, y), (x, y)),
    "functional hvp": lambda lib, x, y: lib.autograd.functional.hvp(lambda x: scalar(x, y), x, x),
}


@cases("transform", TRANSFORMS)
def test_matches_torch(transform, rng, torch):
    arrays = rng.standard_normal((2, 3)), rng.standard_normal(2)
    got, expected = (
        transform(lib, *(make(each, lib=lib) for each in arrays)) for lib in (nbgrad, torch)
    )
    for ours, theirs in zip(
        trees.leaves(got), trees.matched(got, expected, "the result"), strict=True
    ):
        assert_close(ours, theirs)
        assert not ours.requires_grad


def test_jacobians_and_hessian_by_hand():
    x = double([1, 2])
    for transform in (jacrev, jacfwd):
        assert_close(transform(lambda x: x * x.sum())(x), [[4, 1], [2, 5]])
        assert transform(lambda x: x[:0])(x).shape == (0, 2)
        assert transform(lambda x: x.sum().view(1))(x[:0]).shape == (1, 0)
    assert_close(hessian(lambda x: x[0] ** 2 * x[1] ** 3)(x), [[16, 24], [24, 12]])


def test_functional_results_are_differentiable_on_request():
    x = leaf([1.0, 2.0])
    jacobian = nbgrad.autograd.functional.jacobian
    assert not jacobian(lambda x: x**3, x).requires_grad
    jacobian(lambda x: x**3, x, create_graph=True).sum().backward()
    assert_close(x.grad, [6, 12])
    with pytest.raises(RuntimeError, match="independent of input 1"):
        jacobian(lambda a, b: a * 2, (x, x), strict=True)


def test_per_sample_gradients_of_a_module(rng):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    params = {name: p.detach() for name, p in model.named_parameters()}
    x, labels = make(rng.standard_normal((5, 3))), nbgrad.tensor([0, 1, 1, 0, 1])

    def loss(params, sample, label):
        return nn.functional.cross_entropy(
            functional_call(model, params, sample[None]), label[None]
        )

    found = vmap(grad(loss), (None, 0, 0))(params, x, labels)
    for i in range(5):
        model.zero_grad()
        nn.functional.cross_entropy(model(x[i : i + 1]), labels[i : i + 1]).backward()
        for name, parameter in model.named_parameters():
            assert_close(found[name][i], parameter.grad)


def test_functional_call_ties_weights_and_restores_the_module():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    weight = model[1].weight = model[0].weight
    x, three = nbgrad.ones(1), nbgrad.full((1, 1), 3.0)
    assert functional_call(model, {"0.weight": three}, x, strict=True).item() == 9
    untied = functional_call(model, {"0.weight": three}, x, tie_weights=False)
    assert_close(untied, 3 * weight.detach()[0])
    for bad, error in (
        ({"0.weight": three, "1.weight": three + 1}, ValueError),
        ({"0.weight": nbgrad.ones(2, 2)}, RuntimeError),
        ({"0.weight": three, "2.weight": three}, AttributeError),
    ):
        with pytest.raises(error):
            functional_call(model, bad, x)
        assert model[0].weight is weight and list(map(id, model.parameters())) == [id(weight)]


@cases(
    "call",
    {
        "not a scalar": lambda x: grad(lambda x: x)(x),
        "integers": lambda x: grad(lambda x: x.sum())(x.long()),
        "argnums": lambda x: grad(lambda x: x.sum(), 1)(x),
        "no aux": lambda x: grad(lambda x: x.sum(), has_aux=True)(x),
        "cotangent shape": lambda x: vjp(lambda x: x, x)[1](x[:1]),
        "cotangent structure": lambda x: vjp(lambda x: x, x)[1]((x, x)),
        "bare primal": lambda x: jvp(lambda x: x, x, x),
        "complex": lambda x: jacrev(lambda x: x * 1j)(x),
    },
)
def test_misuse_is_refused(call):
    with pytest.raises(RuntimeError):
        call(double(np.ones(2)))


def test_an_input_is_a_leaf_even_if_the_caller_tracks_it():
    x = leaf([1.0]) * 1
    for write in (lambda a: a.mul_(2), lambda a: a[:].mul_(2)):
        with pytest.raises(RuntimeError, match="leaf"):
            jacrev(write)(x)
    assert_equal(x, [1])


def test_a_backward_that_reads_values_gets_a_loop():
    def function(x):
        y = x * x
        y.register_hook(lambda g: g * g.sum().item())
        return y

    x = double([1, 2])
    assert_equal(nbgrad.autograd.functional.jacobian(function, x), [[2, 0], [0, 4]])
    assert_equal(jacrev(function, chunk_size=1)(x), [[2, 0], [0, 4]])


def test_batched_grad_outputs():
    x = leaf([1.0, 2.0])
    (rows,) = nbgrad.autograd.grad(x * x, x, nbgrad.eye(2).double(), is_grads_batched=True)
    assert_equal(rows, [[2, 0], [0, 4]])


def test_an_ensemble_runs_as_one_batch():
    models, x = [nn.Linear(3, 2) for _ in range(4)], nbgrad.ones(3)
    state = nbgrad.func.stack_module_state(models)
    together = vmap(lambda each: functional_call(models[0], each, x))(state)
    assert_close(together, nbgrad.stack([model(x) for model in models]))
