"""Running one piece of code on nbgrad and on PyTorch, and under each of nbgrad's transforms."""

import numpy as np
from helpers import assert_close, check_derivatives, make, values
from numpy.testing import assert_allclose

import nbgrad


def flat(result):
    """The tensors in nested tuples and lists."""
    if isinstance(result, (tuple, list)):
        return [tensor for each in result for tensor in flat(each)]
    return [] if result is None else [result]


def twins(build, torch):
    """``build(nn)`` from each library, in float64, with the same parameters, none of them zero."""
    ours, theirs = build(nbgrad.nn).double(), build(torch.nn).double()
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    rng = np.random.default_rng(0)
    for parameter in ours.parameters():
        parameter.detach().add_(make(rng.normal(0, 0.1, parameter.shape)))
    theirs.load_state_dict({k: make(values(v), lib=torch) for k, v in ours.state_dict().items()})
    return ours, theirs


def _with_gradients(lib, module, call, arrays):
    inputs = [make(array, lib=lib).requires_grad_() for array in arrays]
    results = flat(call(lib, module, *inputs))
    tracked = [each for each in results if each.requires_grad]
    rng = np.random.default_rng(1)
    seeds = [make(rng.normal(size=tuple(each.shape)), lib=lib) for each in tracked]
    return [*results, *lib.autograd.grad(tracked, [*inputs, *module.parameters()], seeds)]


def assert_like_torch(torch, build, arrays, call=lambda lib, module, *inputs: module(*inputs)):
    """Equal printed forms, state dict keys, results, and gradients to inputs and parameters."""
    ours, theirs = (
        _with_gradients(lib, module, call, arrays)
        for lib, module in zip((nbgrad, torch), twins(build, torch))
    )
    for got, expected in zip(ours, theirs, strict=True):
        assert_allclose(values(got), values(expected), rtol=1e-9, atol=1e-12, strict=True)


def assert_transforms(function, arrays, order=2):
    """Derivatives match differences, and vmap and compile match plain calls."""
    inputs = [make(array) for array in arrays]
    expected = flat(function(*inputs))
    check_derivatives(lambda *xs: flat(function(*xs)), inputs, order=order)
    halved = flat(function(*(x / 2 for x in inputs)))
    batched = flat(nbgrad.vmap(function)(*(nbgrad.stack([x, x / 2]) for x in inputs)))
    for got, *samples in zip(batched, expected, halved, strict=True):
        assert_close(got, nbgrad.stack(samples))
    compiled = nbgrad.compile(function, fullgraph=True)
    for given, wanted in ((inputs, expected), ([x / 2 for x in inputs], halved)):
        for got, each in zip(flat(compiled(*given)), wanted, strict=True):
            assert_close(got, each)
