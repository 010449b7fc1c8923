"""Derivatives checked against central differences along random directions."""

import numpy as np
from helpers import make, outputs, values

import nbgrad
from nbgrad.autograd import forward_ad

STEP = 1e-6
TOLERANCE = {"rtol": 1e-6, "atol": 1e-6}


def check_derivatives(function, inputs, *, order=2, note=""):
    """Check reverse and forward mode of a function of float64 or complex128 tensors.

    Each further order checks the gradient, as a function of the inputs and of the cotangents.
    """
    rng, device = np.random.default_rng(0), inputs[0].device

    def direction(like):
        array = rng.standard_normal(like.shape)
        return array + 1j * rng.standard_normal(like.shape) if like.is_complex() else array

    def run(tensors):
        return [y for y in outputs(function(*tensors)) if y.is_floating_point() or y.is_complex()]

    def moved(index, offset):
        tensors = list(leaves)
        tensors[index] = make(values(leaves[index]) + offset, device=device).requires_grad_()
        return [values(y) for y in run(tensors)]

    def pull(*tensors):
        primals, weights = tensors[: len(inputs)], tensors[len(inputs) :]
        pairs = [(y, weight) for y, weight in zip(run(primals), weights) if y.requires_grad]
        if not pairs:
            return [nbgrad.zeros_like(x) for x in primals]
        ys, weights = zip(*pairs)
        found = nbgrad.autograd.grad(
            ys, primals, weights, create_graph=order > 1, allow_unused=True
        )
        return [nbgrad.zeros_like(x) if g is None else g for x, g in zip(primals, found)]

    leaves = [x.detach().requires_grad_() for x in inputs]
    cotangents = [make(direction(y), device=device) for y in run(leaves)]
    for index, (x, gradient) in enumerate(zip(leaves, pull(*leaves, *cotangents))):
        where = f"input {index} of {note}"
        along = direction(x)
        slopes = [
            (after - before) / (2 * STEP)
            for after, before in zip(moved(index, STEP * along), moved(index, -STEP * along))
        ]
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype), where
        np.testing.assert_allclose(
            np.vdot(values(gradient), along).real,
            sum(np.vdot(values(weight), slope).real for weight, slope in zip(cotangents, slopes)),
            err_msg=f"reverse mode, {where}",
            **TOLERANCE,
        )
        with forward_ad.dual_level():
            duals = list(leaves)
            duals[index] = forward_ad.make_dual(x, make(along, device=device))
            for y, slope in zip(run(duals), slopes):
                tangent = forward_ad.unpack_dual(y).tangent
                tangent = nbgrad.zeros_like(y) if tangent is None else tangent
                assert (tangent.shape, tangent.dtype) == (y.shape, y.dtype), where
                np.testing.assert_allclose(
                    values(tangent), slope, err_msg=f"forward mode, {where}", **TOLERANCE
                )
    if order > 1:
        check_derivatives(
            pull, [*leaves, *cotangents], order=order - 1, note=f"the gradient of {note}"
        )
