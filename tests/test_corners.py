"""Corners where two features meet."""

import copy
import gc
import weakref

import numpy as np
import pytest
from helpers import assert_close, assert_equal, double, leaf

import nbgrad
from nbgrad.autograd import functional
from nbgrad.func import functional_call, jacfwd, jvp, vmap


def test_a_hook_that_changes_one_grad_leaves_the_others_alone():
    x, y = leaf([1.0, 2.0]), leaf([1.0, 2.0])
    for each in (x, y):
        each.register_post_accumulate_grad_hook(lambda p: p.grad.mul_(10))
    ((x + y) * double([1, 2])).sum().backward()
    assert x.grad.tolist() == y.grad.tolist() == [10, 20]


def test_a_comparison_in_place_has_a_zero_gradient():
    x = leaf([1.0, 2.0])
    y = x.clone().eq_(1)
    y.sum().backward()
    assert y.tolist() == [1, 0] and x.grad.tolist() == [0, 0]


def test_a_float32_scalar_keeps_its_range_beside_float16():
    scale = nbgrad.tensor(1e5)
    assert_close(nbgrad.tensor([1000.0]).half() / scale, [0.01])
    assert_close(nbgrad.tensor([2.0**-10]).half() * scale, [1e5 / 1024])


def test_a_base_reshaped_after_a_write_is_refused():
    y = leaf(np.ones((3, 2))) * 1
    y[0] = 1
    y.data = double(np.ones((2, 2)))
    with pytest.raises(RuntimeError, match="invalid gradient"):
        (y * y).sum().backward()


def test_new_data_leaves_old_aliases_intact():
    x, w = leaf([1.0, 2.0]), leaf([1.0, 1.0])
    total = (x.detach() * w).sum()
    x.data = x.data.float()
    total.backward()
    assert_equal(w.grad, [1, 2])


def test_one_element_tensors_in_a_list_are_scalars():
    assert nbgrad.tensor([nbgrad.ones(1), nbgrad.zeros(1, 1)]).tolist() == [1, 0]


@pytest.mark.host
def test_float32_variance_survives_a_large_mean_and_a_large_spread():
    assert nbgrad.full((3000,), 1e8 / 3).var().item() == 0
    assert_close(nbgrad.tensor([1e20, 2e20, 3e20]).std(), 1e20)


def test_an_int_that_would_wrap_is_refused():
    small = nbgrad.ones(2, dtype=nbgrad.int8)
    for call in (
        lambda: small.where(small > 0, 1000),
        lambda: small.add(small, alpha=300),
        lambda: small**256,
    ):
        with pytest.raises(RuntimeError, match="without overflow"):
            call()


def test_jacobians_can_be_written():
    x, c = double([1, 2]), double([3, 4])
    hessian = functional.hessian(lambda a: (a * c).sum(), x)
    hessian.diagonal().add_(1)
    assert_equal(hessian, np.eye(2))
    assert_equal(functional.jacobian(lambda a: a.sum() * c, x).view(-1), [3, 3, 4, 4])
    assert_equal(jacfwd(nbgrad.sign)(x).add_(1), np.ones((2, 2)))


def test_a_view_returned_by_jvp_is_still_a_view():
    x = leaf([1.0, 1.0])
    y = x * 1
    jvp(lambda a: a[1:], (y,), (double([1, 1]),))[0].mul_(2)
    y.sum().backward()
    assert_equal(x.grad, [1, 2])


def test_functional_call_hands_back_a_reassigned_buffer():
    class Counter(nbgrad.nn.Module):
        def forward(self):
            self.count = self.count + 1

    module, state = Counter(), {"count": double(5.0)}
    module.register_buffer("count", double(0.0))
    functional_call(module, state)
    assert (state["count"].item(), module.count.item()) == (6, 0)


class Scaled(nbgrad.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor=2):
        ctx.factor = factor
        Scaled.last_context = weakref.ref(ctx)
        return x * factor

    @staticmethod
    def backward(ctx, g):
        return g * ctx.factor, None


def test_a_function_takes_keywords_and_shows_its_context():
    y = Scaled.apply(leaf(1.0), factor=3)
    assert y.item() == y.grad_fn.factor == 3


def test_a_function_under_vmap_is_freed_without_the_collector():
    gc.disable()
    try:
        vmap(Scaled.apply)(leaf([1.0, 2.0]))
        assert Scaled.last_context() is None
    finally:
        gc.enable()


def test_a_copied_parameter_has_no_grad():
    parameter = nbgrad.nn.Parameter(double([1.0]))
    parameter.sum().backward()
    assert copy.deepcopy(parameter).grad is None


def test_an_optimizer_takes_a_sparse_gradient():
    x = leaf([1.0, 2.0])
    x.grad = double([0, 1]).to_sparse()
    nbgrad.optim.SGD([x], lr=1).step()
    assert_equal(x, [1, 1])


def test_reverse_over_forward_through_an_in_place_function():
    x = leaf([0.0, 1.0])
    jvp(lambda a: a.clone().exp_(), (x,), (double([1, 2]),))[1].sum().backward()
    assert_close(x.grad, [1, 2 * np.e])


def test_a_shared_cotangent_meets_a_batched_cumprod():
    slopes = vmap(nbgrad.func.grad(lambda a: a.cumprod(0).sum()))(double([[1, 2, 3], [2, 0, 1]]))
    assert_equal(slopes, [[9, 4, 2], [1, 4, 0]])


def test_a_factor_does_not_tie_a_node_to_one_pass():
    x = leaf(1.0)
    y = x.add(x, alpha=2)
    y.backward()
    y.backward()
    assert x.grad.item() == 6


def test_map_location_matches_a_device_without_its_index(tmp_path, accel):
    kind = nbgrad.device(accel).type
    nbgrad.save(nbgrad.ones(1, device=kind), tmp_path / "file")
    assert nbgrad.load(tmp_path / "file", map_location={kind: "cpu"}).is_cpu


def test_an_in_place_function_checks_its_target():
    x = double([-1, 2])
    assert nbgrad.relu_(x) is x and x.tolist() == [0, 2]
    with pytest.raises(TypeError, match=r"relu_.*must be Tensor"):
        nbgrad.relu_(3)
