"""Operators whose derivatives the user writes, with autograd.Function."""

import pytest
from helpers import check_derivatives, double, leaf

import nbgrad
from nbgrad.autograd import Function, forward_ad, grad
from nbgrad.autograd.function import once_differentiable


def function(forward, backward=None, **others):
    methods = {"forward": forward, "backward": backward, **others}
    return type("Custom", (Function,), {k: staticmethod(v) for k, v in methods.items() if v}).apply


class SinCos(Function):
    """Two outputs, both saved."""

    @staticmethod
    def forward(ctx, x):
        results = x.sin(), x.cos()
        ctx.save_for_backward(*results)
        ctx.save_for_forward(*results)
        return results

    @staticmethod
    def backward(ctx, of_sin, of_cos):
        sin, cos = ctx.saved_tensors
        return of_sin * cos - of_cos * sin

    @staticmethod
    def jvp(ctx, tangent):
        sin, cos = ctx.saved_tensors
        return tangent * cos, -tangent * sin


class ScaledProduct(Function):
    """A separate setup_context, and an argument that is no tensor."""

    @staticmethod
    def forward(x, y, scale=2.0):
        return x * y * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        *tensors, ctx.scale = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return g * y * ctx.scale, g * x * ctx.scale, None

    @staticmethod
    def jvp(ctx, dx, dy, _):
        x, y = ctx.saved_tensors
        return (dx * y + x * dy) * ctx.scale


class Triple(Function):
    """In place."""

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)

    @staticmethod
    def backward(ctx, g):
        return g * 3

    @staticmethod
    def jvp(ctx, tangent):
        return tangent.mul_(3)


def test_saved_outputs_are_differentiated_to_any_order():
    check_derivatives(SinCos.apply, [double([0.3, -1.2])], order=3)
    check_derivatives(lambda x: SinCos.apply(x)[1], [double([0.3, -1.2])], order=3)


def test_setup_context_with_broadcast_inputs():
    inputs = [double([[0.3], [-1.2]]), double([0.5, 2.0, 1.5])]
    check_derivatives(ScaledProduct.apply, inputs)
    check_derivatives(lambda x, y: ScaledProduct.apply(x, y, 0.5), inputs)


@pytest.mark.parametrize("part", [None, slice(1, None)], ids=["whole", "view"])
def test_mark_dirty(part):
    def run(x):
        y = x * x
        earlier_view, target = y[:2], y if part is None else y[part]
        assert Triple.apply(target) is target
        return y, earlier_view

    check_derivatives(run, [double([0.3, -1.2, 2.0])])


def test_mark_dirty_refuses_a_leaf():
    with pytest.raises(RuntimeError, match="leaf"):
        Triple.apply(leaf([1.0]))


def test_forward_runs_untracked_and_knows_what_is_needed():
    def forward(ctx, x, y, name):
        return x * y, (nbgrad.is_grad_enabled(), ctx.needs_input_grad)

    result, seen = function(forward)(leaf(1.0), double(2.0), "name")
    assert seen == (False, (True, False, False))
    assert result.grad_fn.name() == "CustomBackward"
    with nbgrad.no_grad():
        assert not function(forward)(leaf(1.0), double(2.0), "name")[0].requires_grad


def test_returning_an_input_leaves_its_history_alone():
    x = leaf([1.0])
    y = function(lambda ctx, x: x, lambda ctx, g: -g)(x)
    assert y is not x and x.is_leaf and grad(y + x * 3, x)[0] == 2


def test_writing_to_an_input_that_was_returned_is_right_or_refused():
    x = leaf([1.0])
    base = x * 1
    same = function(lambda ctx, x: x, lambda ctx, g: g)(base)
    try:
        same.mul_(5)
        (found,) = grad(base, x)
    except RuntimeError as error:
        assert "inplace" in str(error).replace("-", "")
    else:
        assert found == base.item()  # base is x times a constant, and x is 1


@pytest.mark.parametrize("materialize", [True, False])
def test_absent_gradients(materialize):
    seen = []

    def forward(ctx, x):
        ctx.set_materialize_grads(materialize)
        constant = x * 3
        ctx.mark_non_differentiable(constant)
        return x * 1, x * 2, constant

    def backward(ctx, *gradients):
        seen.extend(None if g is None else g.tolist() for g in gradients)
        return gradients[0]

    first, second, constant = function(forward, backward)(leaf([1.0]))
    first.backward()
    assert second.requires_grad and not constant.requires_grad
    assert seen == [[1], *[[0] if materialize else None] * 2]


def test_saved_tensors_are_checked_and_freed():
    sin, cos = SinCos.apply(leaf(1.0))
    sin.backward()
    with pytest.raises(RuntimeError, match="second time"):
        cos.backward()
    sin, cos = SinCos.apply(leaf(1.0))
    cos.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        sin.backward()


def test_once_differentiable():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    square = function(forward, once_differentiable(lambda ctx, g: 2 * g * ctx.saved_tensors[0]))
    x = leaf(3.0)
    (first,) = grad(square(x), x, create_graph=True)
    assert first == 6
    with pytest.raises(RuntimeError, match="once_differentiable"):
        first.backward()


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda ctx, g: (g, g), RuntimeError, "expected 1, got 2"),
        (lambda ctx, g: g.new_ones(5), RuntimeError, r"invalid gradient at index 0.*5"),
        (lambda ctx, g: 1.0, TypeError, "float"),
        (None, NotImplementedError, "backward"),
    ],
)
def test_a_wrong_backward_is_reported(backward, error, message):
    x = leaf([1.0, 2.0])
    with pytest.raises(error, match=message):
        function(lambda ctx, x: x * 1, backward)(x).sum().backward()
    assert x.grad is None


def test_a_returned_gradient_is_cast_and_never_written():
    kept, x = nbgrad.ones(2), leaf([1.0, 2.0])
    constant_gradient = function(lambda ctx, x: x * 1, lambda ctx, g: kept)
    for target in (x, nbgrad.ones(2, requires_grad=True)):
        for _ in range(2):
            (constant_gradient(target) + constant_gradient(target)).sum().backward()
        assert (target.grad.tolist(), target.grad.dtype) == ([4, 4], target.dtype)
    assert kept.tolist() == [1, 1]


def test_forward_mode_needs_jvp():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        function(lambda ctx, x: x * 1)(forward_ad.make_dual(double(1.0), double(1.0)))
