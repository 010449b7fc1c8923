"""Properties that every layer has, as checks on a function and its inputs' shapes."""

import numpy as np
from helpers import assert_close, make, outputs

import nbgrad


def inputs(rng, shapes, lib=nbgrad, **options):
    return [make(rng.standard_normal(shape), lib=lib, **options) for shape in shapes]


def with_gradients(function, tensors, lib=nbgrad):
    """The results, and then the inputs' gradients for a fixed cotangent."""
    leaves = [each.detach().requires_grad_() for each in tensors]
    results = outputs(function(lib.nn.functional, *leaves))
    first = results[0]
    g = lib.arange(first.numel(), device=first.device).view(first.shape) % 7 - 3
    return [
        *(each.detach() for each in results),
        *lib.autograd.grad(first, leaves, g.to(first.dtype)),
    ]


def check_against(torch, function, shapes, **options):
    ours, theirs = (
        with_gradients(function, inputs(np.random.default_rng(0), shapes, lib, **options), lib)
        for lib in (nbgrad, torch)
    )
    for got, expected in zip(ours, theirs, strict=True):
        assert_close(got, expected)


def check_transforms(function, shapes, rng):
    """On the meta device, compiled, and under vmap of each input and of all."""

    def call(*tensors):
        return outputs(function(nbgrad.nn.functional, *tensors))[0]

    tensors = inputs(rng, shapes)
    expected = with_gradients(function, tensors)
    on_meta = with_gradients(function, [each.to("meta") for each in tensors])
    assert [(x.shape, x.dtype) for x in on_meta] == [(x.shape, x.dtype) for x in expected]

    compiled = nbgrad.compile(lambda *tensors: with_gradients(function, tensors), fullgraph=True)
    compiled(*inputs(rng, shapes))
    for got, wanted in zip(compiled(*tensors), expected, strict=True):
        assert_close(got, wanted)

    others, count = inputs(rng, shapes), len(shapes)
    for chosen in dict.fromkeys([*((i,) for i in range(count)), tuple(range(count))]):
        second = [others[i] if i in chosen else x for i, x in enumerate(tensors)]
        both = [nbgrad.stack([x, others[i]]) if i in chosen else x for i, x in enumerate(tensors)]
        dims = tuple(0 if i in chosen else None for i in range(count))
        assert_close(
            nbgrad.func.vmap(call, dims)(*both), nbgrad.stack([call(*tensors), call(*second)])
        )
